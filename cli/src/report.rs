//! Diagnostics for people (miette) and for programs (JSON).

use crate::embedded::{self, Remark};
use crate::output;
use miette::{
    GraphicalReportHandler, GraphicalTheme, LabeledSpan, MietteDiagnostic, MietteError,
    MietteSpanContents, Report, SourceCode, SourceSpan, SpanContents,
};
use msccl_compiler::{Diagnostic, FileId, Severity, Sources, Span};
use serde_json::{Value, json};
use std::io::IsTerminal;
use std::ops::Range;

/// Bytes of a line shown on each side of a label, so that a file of one line stays readable.
const MARGIN: usize = 160;
/// Labels further apart than this get an excerpt each.
const EXCERPT: usize = 1000;
/// miette knows one text, so each file gets its own stretch of offsets.
const FILE_STRIDE: usize = 1 << 32;

/// Prints diagnostics on standard error.
pub fn show(diagnostics: &[Diagnostic], sources: &Sources) {
    if embedded::is_active() {
        let remarks = diagnostics.iter().map(|it| Remark::of(it, sources));
        return embedded::record(|it| it.remarks.extend(remarks));
    }
    let terminal = std::io::stderr().is_terminal();
    diagnostics.iter().for_each(|it| output::note(render(it, sources, terminal)));
}

/// Only a terminal gets colour and wrapped lines.
pub fn render(diagnostic: &Diagnostic, sources: &Sources, terminal: bool) -> String {
    if diagnostic.severity == Severity::Note {
        let place = diagnostic.labels.first().and_then(|it| sources.locate(it.span));
        let place = place.map(|at| format!("{}:{}: ", at.file, at.line)).unwrap_or_default();
        return format!("{place}{}", diagnostic.message);
    }
    let plain = !terminal || std::env::var_os("NO_COLOR").is_some_and(|it| !it.is_empty());
    let theme = if plain { GraphicalTheme::unicode_nocolor() } else { GraphicalTheme::unicode() };
    let handler = GraphicalReportHandler::new_themed(theme)
        .with_context_lines(0)
        .with_wrap_lines(terminal)
        .with_width(100);
    let mut text = String::new();
    let rendered = handler.render_report(&mut text, to_report(diagnostic, sources).as_ref());
    rendered.map_or_else(|_| diagnostic.to_string(), |()| text)
}

pub fn to_json(diagnostics: &[Diagnostic], sources: &Sources) -> Value {
    let one = |diagnostic: &Diagnostic| {
        let labels = diagnostic.labels.iter().filter_map(|label| {
            let at = sources.locate(label.span)?;
            Some(json!({"file": at.file, "line": at.line, "column": at.column, "text": label.text}))
        });
        let steps = diagnostic.steps.iter();
        let steps = steps.map(|at| json!({"rank": at.rank, "block": at.block, "step": at.step}));
        json!({
            "code": diagnostic.code.to_string(),
            "severity": diagnostic.severity.name(),
            "message": diagnostic.message,
            "help": diagnostic.help,
            "labels": labels.collect::<Value>(),
            "steps": steps.collect::<Value>(),
        })
    };
    diagnostics.iter().map(one).collect()
}

fn to_report(diagnostic: &Diagnostic, sources: &Sources) -> Report {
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
