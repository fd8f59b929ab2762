//! The source text of a page. The lines of all files are numbered through from 0.

use msccl_compiler::{FileId, Sources, Span};
use serde::Serialize;
use std::collections::BTreeMap;

/// A larger file is left out.
const FILE_BYTES: usize = 32 << 20;
/// A longer line is cut.
const LINE_CHARS: usize = 400;

#[derive(Default, Serialize)]
pub struct Listing {
    files: Vec<File>,
    lines: Vec<String>,
    /// The characters that were cut from each long line.
    cut: BTreeMap<usize, usize>,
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

    /// Says so if `file` is too large to be shown.
    pub fn omission(&self, file: FileId) -> Option<String> {
        let is_large = self.sources.text(file)?.len() > FILE_BYTES;
        is_large.then(|| format!("The source is left out: it has over {} MiB.", FILE_BYTES >> 20))
    }

    fn add(&mut self, id: FileId) -> Option<usize> {
        let text = self.sources.text(id).filter(|text| text.len() <= FILE_BYTES)?.trim_end();
        let (name, first) = (self.sources.name(id)?.to_owned(), self.lines.len());
        let breaks = text.match_indices('\n').map(|(at, _)| at).collect();
        for line in text.split('\n').map(str::trim_end) {
            let end = line.char_indices().nth(LINE_CHARS).map_or(line.len(), |(at, _)| at);
            if end < line.len() {
                self.cut.insert(self.lines.len(), line[end..].chars().count());
            }
            self.lines.push(line[..end].to_owned());
        }
        self.files.push(File { name, first, id, breaks });
        Some(self.files.len() - 1)
    }
}
