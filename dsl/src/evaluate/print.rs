//! `print`, and values as text.

use super::Machine;
use super::value::{Result, Value, range_text};
use crate::limits;
use crate::tree::Text;
use msccl_compiler::{Code, Diagnostic, Span};
use std::fmt::Write;

/// A value's text stops growing past this many bytes.
const VALUE_BYTES: usize = 1000;

impl Machine<'_> {
    pub(super) fn print(&mut self, pieces: &[Text], span: Span) -> Result<()> {
        let line = match self.printed.len() {
            count if count < limits::PRINTED_LINES => self.text(pieces)?,
            limits::PRINTED_LINES => format!("only {} lines are printed", limits::PRINTED_LINES),
            // The values are still worked out, so that a fault in one does not depend on the count.
            _ => {
                return pieces.iter().try_for_each(|piece| match piece {
                    Text::Value(value) => self.value(value).map(drop),
                    Text::Plain(_) => Ok(()),
                });
            }
        };
        self.printed.push(Diagnostic::note(Code::Print, line).label(span, "printed here"));
        Ok(())
    }

    pub(super) fn text(&mut self, pieces: &[Text]) -> Result<String> {
        let mut text = String::new();
        for piece in pieces {
            match piece {
                Text::Plain(plain) => text.push_str(plain),
                Text::Value(expression) => {
                    let (value, end) = (self.value(expression)?, text.len() + VALUE_BYTES);
                    self.spell(&value, &mut text, end);
                }
            }
        }
        Ok(text)
    }

    /// Adds `value` as the author could write it, leaving out the items that start past `end`.
    fn spell(&self, value: &Value, text: &mut String, end: usize) {
        let mut series = |items: &mut dyn Iterator<Item = Value>,
                          [open, joint, close]: [&str; 3]| {
            text.push_str(open);
            for (index, item) in items.enumerate() {
                text.push_str(if index == 0 { "" } else { joint });
                if text.len() > end {
                    text.push_str("...");
                    break;
                }
                self.spell(&item, text, end);
            }
            text.push_str(close);
        };
        match value {
            Value::List(list) => series(&mut list.items.iter().cloned(), ["[", ", ", "]"]),
            Value::Sum(views) => {
                series(&mut views.iter().copied().map(Value::Chunks), ["", " + ", ""])
            }
            Value::Number(number) => _ = write!(text, "{number}"),
            Value::Range(start, end) => text.push_str(&range_text(*start, *end)),
            Value::Chunks(view) => text.push_str(&self.name(*view)),
            Value::Buffer(id) => text.push_str(match (&self.buffers, *id) {
                (Some((buffers, _)), _) => buffers.buffer_name(*id),
                (None, super::BufferId::INPUT) => "input",
                (None, _) => "output",
            }),
        }
    }
}
