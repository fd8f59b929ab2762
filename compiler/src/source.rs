//! The text that a schedule came from, and places in it.

use std::sync::Arc;

/// A file's position in [`Sources`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileId(u16);

/// A stretch of source text. It is small enough for every step to carry one through every pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span {
    pub file: FileId,
    pub start: u32,
    pub len: u16,
}

impl Span {
    /// Marks what no source text stands for.
    pub const NONE: Span = Span { file: FileId(u16::MAX), start: 0, len: 0 };

    /// A range too long to record is cut short: its start is what a reader needs.
    pub fn new(file: FileId, bytes: std::ops::Range<usize>) -> Self {
        let len = u16::try_from(bytes.len()).unwrap_or(u16::MAX);
        Span { file, start: bytes.start as u32, len }
    }
}

impl Default for Span {
    fn default() -> Self {
        Span::NONE
    }
}

/// The files that spans point into.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    files: Vec<(String, Arc<str>)>,
}

impl Sources {
    pub fn add(&mut self, name: impl Into<String>, text: impl Into<Arc<str>>) -> FileId {
        self.files.push((name.into(), text.into()));
        FileId((self.files.len() - 1) as u16)
    }

    pub fn name(&self, file: FileId) -> Option<&str> {
        self.files.get(usize::from(file.0)).map(|(name, _)| name.as_str())
    }

    pub fn text(&self, file: FileId) -> Option<&Arc<str>> {
        self.files.get(usize::from(file.0)).map(|(_, text)| text)
    }
}
