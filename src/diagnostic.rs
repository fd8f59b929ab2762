//! Faults and warnings with their places, for programs (the fields) and for people (miette).

use crate::by_name;
use miette::{
    GraphicalReportHandler, GraphicalTheme, LabeledSpan, MietteDiagnostic, MietteError,
    MietteSpanContents, Report, SourceCode, SourceSpan, SpanContents,
};
use msccl_compiler::{Code, FileId, Severity, Sources, Span, StepRef};
use serde::{Serialize, Serializer};
use std::fmt;
use std::ops::Range;

/// Bytes of a line shown on each side of a label, so that a file of one line stays readable.
const MARGIN: usize = 160;
/// Labels further apart than this get an excerpt each.
const EXCERPT: usize = 1000;
/// miette knows one text, so each file gets its own stretch of offsets.
const FILE_STRIDE: usize = 1 << 32;

/// A fault, a warning, or a line that a source printed. `Display` shows it at its source lines.
#[derive(Clone, Serialize)]
#[non_exhaustive]
pub struct Diagnostic {
    /// The kind of fault. Programs should test this, since the message may be reworded.
    #[serde(with = "by_name")]
    pub code: Code,
    /// Whether it is an error, which rejects the schedule, or only a warning or a note.
    #[serde(serialize_with = "severity_by_name")]
    pub severity: Severity,
    /// What is wrong, for people.
    pub message: String,
    /// How to mend it, if there is a likely way.
    pub help: Option<String>,
    /// The places in the source that it concerns.
    pub labels: Vec<Label>,
    /// The steps at fault: a race's two, or a deadlock's cycle in the order of waiting.
    pub steps: Vec<Step>,
    #[serde(skip)]
    with_spans: msccl_compiler::Diagnostic,
    #[serde(skip)]
    sources: Sources,
}

/// A place in a file, and what is said of it. Lines and columns count from 1.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Label {
    /// The file's path, or the name that its source was given.
    pub file: String,
    /// The line on which the place starts.
    pub line: usize,
    /// The column at which it starts.
    pub column: usize,
    /// What the diagnostic says of this place.
    pub text: String,
}

/// A step of a program, as its listing numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Step {
    /// The rank that runs it.
    pub rank: usize,
    /// The thread block, within that rank.
    pub block: usize,
    /// The step, within that block.
    pub step: usize,
}

#[doc(hidden)]
impl From<StepRef> for Step {
    fn from(at: StepRef) -> Self {
        Step { rank: at.rank.index(), block: at.block.index(), step: at.step as usize }
    }
}

fn severity_by_name<S: Serializer>(severity: &Severity, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(severity.name())
}

impl Diagnostic {
    pub(crate) fn all(found: &[msccl_compiler::Diagnostic], sources: &Sources) -> Vec<Diagnostic> {
        let locate = |label: &msccl_compiler::Label| {
            let at = sources.locate(label.span)?;
            let (file, text) = (at.file.to_owned(), label.text.clone());
            Some(Label { file, line: at.line, column: at.column, text })
        };
        let resolve = |diagnostic: &msccl_compiler::Diagnostic| Diagnostic {
            code: diagnostic.code,
            severity: diagnostic.severity,
            message: diagnostic.message.clone(),
            help: diagnostic.help.clone(),
            labels: diagnostic.labels.iter().filter_map(locate).collect(),
            steps: diagnostic.steps.iter().copied().map(Step::from).collect(),
            with_spans: diagnostic.clone(),
            sources: sources.clone(),
        };
        found.iter().map(resolve).collect()
    }

    /// Renders it as `Display` does, but with wrapped lines, and with colour if asked.
    pub fn for_terminal(&self, colour: bool) -> String {
        let theme =
            if colour { GraphicalTheme::unicode() } else { GraphicalTheme::unicode_nocolor() };
        self.render(theme, true)
    }

    fn render(&self, theme: GraphicalTheme, wrap: bool) -> String {
        if self.severity == Severity::Note {
            let place = self.labels.first().map(|at| format!("{}:{}: ", at.file, at.line));
            return format!("{}{}", place.unwrap_or_default(), self.message);
        }
        let handler = GraphicalReportHandler::new_themed(theme)
            .with_context_lines(0)
            .with_wrap_lines(wrap)
            .with_width(100);
        let (mut text, report) = (String::new(), to_report(&self.with_spans, &self.sources));
        let rendered = handler.render_report(&mut text, report.as_ref());
        rendered.map_or_else(|_| self.with_spans.to_string(), |()| text)
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.render(GraphicalTheme::unicode_nocolor(), false))
    }
}

impl fmt::Debug for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {:?}", self.with_spans, self.labels)
    }
}

fn to_report(diagnostic: &msccl_compiler::Diagnostic, sources: &Sources) -> Report {
    let mut excerpts = Excerpts { sources: sources.clone(), files: Vec::new() };
    let labels = diagnostic.labels.iter().filter_map(|label| {
        Some(LabeledSpan::new_with_span(Some(label.text.clone()), excerpts.add(label.span)?))
    });
    let mut report = MietteDiagnostic::new(&diagnostic.message)
        .with_code(diagnostic.code.to_string())
        .with_severity(match diagnostic.severity {
            Severity::Note => miette::Severity::Advice,
            Severity::Warning => miette::Severity::Warning,
            Severity::Error => miette::Severity::Error,
        })
        .with_labels(labels);
    report.help.clone_from(&diagnostic.help);
    Report::new(report).with_source_code(excerpts)
}

/// Gives miette the lines round a label without a scan of the file.
struct Excerpts {
    sources: Sources,
    files: Vec<FileId>,
}

impl Excerpts {
    /// The span's first line, in miette's offsets.
    fn add(&mut self, span: Span) -> Option<SourceSpan> {
        let text = self.sources.text(span.file)?;
        // The end of a file is shown at the end of its last line.
        let start = (span.start as usize).min(text.trim_end().len());
        let line = text.get(start..)?.lines().next().unwrap_or_default();
        let length = boundary(line, usize::from(span.len).min(2 * MARGIN));
        if !self.files.contains(&span.file) {
            self.files.push(span.file);
        }
        let index = self.files.iter().position(|file| *file == span.file)?;
        Some((index * FILE_STRIDE + start, length).into())
    }

    fn excerpt(&self, span: &SourceSpan) -> Option<MietteSpanContents<'_>> {
        let (file, start) = (self.files[span.offset() / FILE_STRIDE], span.offset() % FILE_STRIDE);
        let text = self.sources.text(file).filter(|_| span.len() <= EXCERPT)?;
        let shown = whole_lines(text, start..start + span.len())?;
        let at = self.sources.locate(Span::new(file, start..start))?;
        let place = (span.offset() - start + shown.start, shown.len()).into();
        let data = text[shown].as_bytes();
        // miette joins an excerpt with the next if that starts within this many lines.
        let reach = data.iter().filter(|byte| **byte == b'\n').count() + 2;
        let (name, line, column) = (at.file.to_owned(), at.line - 1, at.column - 1);
        Some(MietteSpanContents::new_named(name, data, place, line, column, reach))
    }
}

impl SourceCode for Excerpts {
    fn read_span<'a>(
        &'a self,
        span: &SourceSpan,
        _lines_before: usize,
        _lines_after: usize,
    ) -> Result<Box<dyn SpanContents<'a> + 'a>, MietteError> {
        Ok(Box::new(self.excerpt(span).ok_or(MietteError::OutOfBounds)?))
    }
}

fn whole_lines(text: &str, range: Range<usize>) -> Option<Range<usize>> {
    let from = boundary(text, range.start.saturating_sub(MARGIN));
    let to = boundary(text, range.end + MARGIN);
    let start = text.get(from..range.start)?.rfind('\n').map_or(from, |at| from + at + 1);
    let end = text.get(range.end..to)?.find(['\r', '\n']).map_or(to, |at| range.end + at);
    Some(start..end)
}

/// The last place at or before `offset` where `text` can be cut.
fn boundary(text: &str, offset: usize) -> usize {
    (0..=offset.min(text.len())).rfind(|at| text.is_char_boundary(*at)).unwrap_or(0)
}
