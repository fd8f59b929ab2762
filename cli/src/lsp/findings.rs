//! Diagnostics in the editor's terms.

use super::analysis::SourceRange;
use super::positions::{Lines, Range};
use super::workspace::Workspace;
use msccl_compiler::{Diagnostic, FileId, Severity, Sources, Span};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The lines shown of what one `print` wrote.
const PRINTED_LINES: usize = 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Finding {
    range: Range,
    /// 1 for an error, 2 for a warning and 3 for information.
    severity: u8,
    code: Option<String>,
    message: String,
    related: Vec<(SourceRange, String)>,
}

impl Finding {
    /// Says, at the top of the file, why something was not worked out.
    pub fn obstacle(message: String) -> Self {
        Finding { severity: 2, message, ..Finding::default() }
    }

    pub fn to_json(&self, workspace: &Workspace) -> Value {
        let related = self.related.iter().filter_map(|(place, message)| {
            let location = json!({"uri": workspace.uri_of(&place.name)?, "range": place.range});
            Some(json!({"location": location, "message": message}))
        });
        let mut finding = json!({
            "range": self.range, "severity": self.severity, "source": "msccl",
            "message": self.message, "relatedInformation": related.collect::<Value>(),
        });
        if let Some(code) = &self.code {
            finding["code"] = json!(code);
        }
        finding
    }
}

/// Puts each diagnostic at its first label in `file`. One that lies wholly in an imported file goes
/// where `stand_in` says that the file is used.
pub fn findings(
    diagnostics: &[Diagnostic],
    (sources, file): (&Sources, FileId),
    stand_in: impl Fn(Span) -> Option<Span>,
) -> Vec<Finding> {
    let lines = Lines::new(sources.text(file).map_or("", |it| it));
    let finding = |diagnostic: &Diagnostic| {
        let spans = || diagnostic.labels.iter().map(|it| it.span);
        let own = spans().find(|it| it.file == file);
        let span = own.or_else(|| spans().find_map(&stand_in));
        let others = diagnostic.labels.iter().filter(|_| spans().count() > 1 || own.is_none());
        Finding {
            range: span.map(|it| lines.range(it.bytes())).unwrap_or_default(),
            severity: match diagnostic.severity {
                Severity::Error => 1,
                Severity::Warning => 2,
                Severity::Note => 3,
            },
            code: Some(diagnostic.code.to_string()),
            message: match &diagnostic.help {
                Some(help) => format!("{}\n{help}", diagnostic.message),
                None => diagnostic.message.clone(),
            },
            related: others
                .filter_map(|it| Some((SourceRange::of(sources, it.span)?, it.text.clone())))
                .collect(),
        }
    };
    let (mut printed, mut found): (Vec<_>, Vec<_>) =
        diagnostics.iter().map(finding).partition(|it| it.severity == 3);
    printed.sort_by_key(|it| it.range);
    for run in printed.chunk_by(|one, other| one.range == other.range) {
        let mut shown: Vec<_> =
            run.iter().take(PRINTED_LINES).map(|it| it.message.clone()).collect();
        shown.extend(
            (run.len() > PRINTED_LINES)
                .then(|| format!("and {} more lines", run.len() - PRINTED_LINES)),
        );
        found.push(Finding { message: shown.join("\n"), ..run[0].clone() });
    }
    found
}

/// The `import` of `file` through which the file of `span` came in.
pub fn import_of(imports: &[(Span, FileId)], file: FileId, span: Span) -> Option<Span> {
    let importer = |span: &Span| imports.iter().find(|it| it.1 == span.file).map(|it| it.0);
    std::iter::successors(Some(span), importer).take(imports.len() + 1).find(|it| it.file == file)
}
