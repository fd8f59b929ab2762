//! Byte offsets to and from the protocol's positions, which count lines and UTF-16 units from 0.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub line: usize,
    pub character: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Range {
    pub start: Position,
    pub end: Position,
}

pub struct Lines<'a> {
    text: &'a str,
    starts: Vec<usize>,
}

impl<'a> Lines<'a> {
    pub fn new(text: &'a str) -> Self {
        let ends =
            text.match_indices(['\n', '\r']).filter(|&(at, _)| !text[at..].starts_with("\r\n"));
        Lines { text, starts: [0].into_iter().chain(ends.map(|(at, _)| at + 1)).collect() }
    }

    /// Without its ending.
    pub fn line(&self, number: usize) -> &'a str {
        let start = |number: usize| self.starts.get(number).copied().unwrap_or(self.text.len());
        self.text[start(number)..start(number.saturating_add(1))].trim_end_matches(['\n', '\r'])
    }

    /// A position past the end of its line, or of the text, stands for that end.
    pub fn offset(&self, position: Position) -> usize {
        let Some(start) = self.starts.get(position.line) else { return self.text.len() };
        let (line, mut units) = (self.line(position.line), 0);
        let passed = line.char_indices().find(|(_, character)| {
            units += character.len_utf16();
            units > position.character
        });
        start + passed.map_or(line.len(), |(at, _)| at)
    }

    pub fn position(&self, offset: usize) -> Position {
        let line = self.starts.partition_point(|&start| start <= offset) - 1;
        let before =
            self.line(line).char_indices().take_while(|(at, _)| self.starts[line] + at < offset);
        Position { line, character: before.map(|(_, it)| it.len_utf16()).sum() }
    }

    pub fn range(&self, bytes: std::ops::Range<usize>) -> Range {
        Range { start: self.position(bytes.start), end: self.position(bytes.end) }
    }

    pub fn end_of(&self, line: usize) -> Position {
        Position { line, character: self.line(line).encode_utf16().count() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_count_utf16_units_and_every_line_ending() {
        let lines = Lines::new("a\r\n😀é=\rb\n");
        for (offset, line, character) in
            [(0, 0, 0), (3, 1, 0), (7, 1, 2), (9, 1, 3), (11, 2, 0), (13, 3, 0)]
        {
            assert_eq!(lines.position(offset), Position { line, character });
            assert_eq!(lines.offset(Position { line, character }), offset);
        }
        assert_eq!(lines.offset(Position { line: 0, character: 9 }), 1);
        assert_eq!(lines.offset(Position { line: 1, character: 1 }), 3);
        assert_eq!(lines.offset(Position { line: usize::MAX, character: 0 }), 13);
    }
}
