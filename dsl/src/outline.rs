//! What an editor needs to know of a source: its names, and where each is defined, used and seen.

use crate::{Importer, Signature, on_large_stack, resolve};
use msccl_compiler::{Diagnostic, FileId, Sources, Span};
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SymbolKind {
    /// Of the algorithm.
    Parameter,
    /// `ranks`, `chunks` or `root`, as its statement defines it.
    Setting,
    /// From a `let`, a loop, or the parameters of a function or procedure.
    Variable,
    Scratch,
    Function,
    Procedure,
}

/// A name that the author defined.
#[derive(Clone, Debug)]
pub struct Symbol {
    pub name: String,
    pub kind: SymbolKind,
    /// The name in its definition.
    pub span: Span,
    /// Whether a file that imports its file gets it.
    pub is_exported: bool,
    /// The bytes of the outlined file in which it is in sight, unless a later name hides it.
    pub sight: Range<usize>,
}

/// The names of a source and its imports, as far as they can be read. A file without an algorithm
/// has an outline too, since others may import it.
#[derive(Clone, Debug, Default)]
pub struct Outline {
    pub symbols: Vec<Symbol>,
    /// Every definition and use, with its index in `symbols`.
    pub mentions: Vec<(Span, usize)>,
    /// What each `import` names, and the file that this is.
    pub imports: Vec<(Span, FileId)>,
    /// The statements that could not be read.
    pub gaps: Vec<Span>,
    pub signature: Option<Signature>,
    pub faults: Vec<Diagnostic>,
}

pub fn covers(span: Span, file: FileId, offset: usize) -> bool {
    span.file == file && (span.start as usize..=span.bytes().end).contains(&offset)
}

impl Outline {
    /// Reads `file`, and adds what it imports to `sources`.
    pub fn of(sources: &mut Sources, file: FileId, importer: Importer<'_>) -> Self {
        on_large_stack(|| Ok(resolve::resolve(sources, file, importer).0))
            .unwrap_or_else(|faults| Outline { faults, ..Outline::default() })
    }

    /// The name that holds or ends at `offset`, and its index in `symbols`.
    pub fn mention_at(&self, file: FileId, offset: usize) -> Option<(Span, usize)> {
        self.mentions.iter().copied().find(|&(span, _)| covers(span, file, offset))
    }

    /// The file that the `import` at `offset` brings in.
    pub fn import_at(&self, file: FileId, offset: usize) -> Option<FileId> {
        self.imports.iter().find(|&&(span, _)| covers(span, file, offset)).map(|it| it.1)
    }

    /// The symbols in sight at an offset of the outlined file. Of two with one name, the one that
    /// hides the other comes first.
    pub fn in_sight(&self, offset: usize) -> Vec<&Symbol> {
        let mut seen: Vec<_> =
            self.symbols.iter().filter(|it| it.sight.contains(&offset)).collect();
        seen.sort_by_key(|it| it.sight.start);
        seen.reverse();
        seen
    }
}

/// The names that a statement seems to define, though it cannot be parsed.
pub fn likely_definitions(statement: &str) -> Vec<&str> {
    let tokens = crate::recover::tokens(statement);
    let defined = tokens.windows(2).filter_map(|pair| match (pair[0].1, pair[1].1) {
        ("let" | "scratch" | "procedure", name) | (name, "in") => Some(name),
        _ => None,
    });
    defined.filter(|name| crate::is_name(name)).collect()
}
