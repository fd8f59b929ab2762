//! The source text of a page. The lines of all files are numbered through from 0.

use msccl_compiler::{FileId, Sources, Span};
use serde::Serialize;

/// A larger file is left out.
const FILE_BYTES: usize = 32 << 20;
/// A longer line is cut.
const LINE_CHARS: usize = 400;

#[derive(Default, Serialize)]
pub struct Listing {
    files: Vec<File>,
    lines: Vec<String>,
    #[serde(skip)]
    sources: Sources,
}

#[derive(Serialize)]
struct File {
    name: String,
    /// The number of its first line.
    first: usize,
    #[serde(skip)]
    id: FileId,
    #[serde(skip)]
    breaks: Vec<usize>,
}

impl Listing {
    pub fn new(sources: &Sources) -> Self {
        Listing { sources: sources.clone(), ..Listing::default() }
    }

    /// The line where `span` starts. Its file joins the page if it is not yet on it.
    pub fn line(&mut self, span: Span) -> Option<usize> {
        let known = self.files.iter().position(|file| file.id == span.file);
        let index = known.or_else(|| self.add(span.file))?;
        let file = &self.files[index];
        Some(file.first + file.breaks.partition_point(|&at| at < span.start as usize))
    }

    fn add(&mut self, id: FileId) -> Option<usize> {
        let text = self.sources.text(id).filter(|text| text.len() <= FILE_BYTES)?.trim_end();
        let (name, first) = (self.sources.name(id)?.to_owned(), self.lines.len());
        let breaks = text.match_indices('\n').map(|(at, _)| at).collect();
        self.lines
            .extend(text.split('\n').map(|it| it.trim_end().chars().take(LINE_CHARS).collect()));
        self.files.push(File { name, first, id, breaks });
        Some(self.files.len() - 1)
    }
}
