//! One source as it stands, with its imports and the outline of its names.

use super::positions::{Lines, Range};
use super::workspace::Texts;
use msccl_compiler::{FileId, Sources, Span};
use msccl_dsl::{Outline, Symbol};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

pub struct Analysis {
    pub text: Arc<str>,
    pub sources: Sources,
    pub file: FileId,
    pub outline: Outline,
}

/// A stretch of the file that [`Texts`] knows by `name`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SourceRange {
    pub name: String,
    pub range: Range,
}

impl SourceRange {
    pub fn of(sources: &Sources, span: Span) -> Option<Self> {
        let range = Lines::new(sources.text(span.file)?).range(span.bytes());
        Some(SourceRange { name: sources.name(span.file)?.to_owned(), range })
    }
}

impl Analysis {
    pub fn new(name: &str, text: Arc<str>, texts: &Texts) -> Self {
        let mut sources = Sources::default();
        let file = sources.add(name, Arc::clone(&text));
        let outline = Outline::of(&mut sources, file, &|request| texts.import(request));
        Analysis { text, sources, file, outline }
    }

    /// The name at `offset`, and what it stands for.
    pub fn symbol_at(&self, offset: usize) -> Option<(Span, &Symbol)> {
        let (span, index) = self.outline.mention_at(self.file, offset)?;
        Some((span, &self.outline.symbols[index]))
    }

    pub fn place(&self, span: Span) -> Option<SourceRange> {
        SourceRange::of(&self.sources, span)
    }

    /// The file's name and the offset, which mean the same in the analysis of any file.
    pub fn identity(&self, symbol: &Symbol) -> (&str, u32) {
        (self.sources.name(symbol.span.file).unwrap_or_default(), symbol.span.start)
    }

    /// The names of the files that it imports, directly or not.
    pub fn imports(&self) -> Vec<String> {
        let names = self.outline.imports.iter().filter_map(|&(_, file)| self.sources.name(file));
        names.map(str::to_owned).collect()
    }
}
