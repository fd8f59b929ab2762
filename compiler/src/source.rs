//! The text that a schedule came from, and places in it.

use std::fmt;
use std::sync::{Arc, OnceLock};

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

    pub fn bytes(self) -> std::ops::Range<usize> {
        self.start as usize..self.start as usize + usize::from(self.len)
    }
}

impl Default for Span {
    fn default() -> Self {
        Span::NONE
    }
}

/// Where a span starts, counting lines and characters from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location<'a> {
    pub file: &'a str,
    pub line: usize,
    pub column: usize,
}

impl fmt::Display for Location<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.file, self.line, self.column)
    }
}

#[derive(Debug)]
struct File {
    name: String,
    text: Arc<str>,
    /// Found on first use, since most files never have a diagnostic.
    line_breaks: OnceLock<Vec<u32>>,
}

/// The files that spans point into.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    files: Vec<Arc<File>>,
}

impl Sources {
    pub fn add(&mut self, name: impl Into<String>, text: impl Into<Arc<str>>) -> FileId {
        let file = File { name: name.into(), text: text.into(), line_breaks: OnceLock::new() };
        self.files.push(Arc::new(file));
        FileId((self.files.len() - 1) as u16)
    }

    pub fn name(&self, file: FileId) -> Option<&str> {
        self.files.get(usize::from(file.0)).map(|file| file.name.as_str())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.files.iter().map(|file| file.name.as_str())
    }

    pub fn text(&self, file: FileId) -> Option<&Arc<str>> {
        self.files.get(usize::from(file.0)).map(|file| &file.text)
    }

    pub fn locate(&self, span: Span) -> Option<Location<'_>> {
        let File { name, text, line_breaks } = &**self.files.get(usize::from(span.file.0))?;
        let breaks =
            line_breaks.get_or_init(|| text.match_indices('\n').map(|(at, _)| at as u32).collect());
        let before = breaks.partition_point(|&at| at < span.start);
        let line_start = before.checked_sub(1).map_or(0, |last| breaks[last] as usize + 1);
        let column = text.get(line_start..span.start as usize)?.chars().count() + 1;
        Some(Location { file: name, line: before + 1, column })
    }
}
