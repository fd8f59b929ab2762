//! The values of the language, and the faults of evaluation.

use super::buffers::{BufferId, View};
use crate::suggest::counted;
use msccl_compiler::{Code, Diagnostic, Span};
use std::rc::Rc;

/// The end of a range that was written without one.
pub const OPEN_END: i64 = i64::MAX;

#[derive(Clone, Debug)]
pub enum Value {
    Number(i64),
    /// The start, and the first number past the end.
    Range(i64, i64),
    List(Rc<List>),
    /// A buffer whose rank is not yet chosen.
    Buffer(BufferId),
    Chunks(View),
    /// Places of equal length whose contents an assignment will add.
    Sum(Rc<Vec<View>>),
}

#[derive(Clone, Debug)]
pub struct List {
    pub items: Vec<Value>,
    /// Lists within lists, this one included. It is bounded, since freeing a list recurs.
    pub depth: usize,
}

impl From<i64> for Value {
    fn from(number: i64) -> Self {
        Value::Number(number)
    }
}

impl Value {
    pub fn describe(&self) -> String {
        match self {
            Value::Number(number) => format!("the number {number}"),
            Value::Range(start, end) => format!("the range {}", range_text(*start, *end)),
            Value::List(list) => format!("a list of {}", counted(list.items.len(), "item")),
            Value::Buffer(_) => "a buffer without a rank".to_owned(),
            Value::Chunks(view) => counted(view.count(), "chunk"),
            Value::Sum(_) => "a sum of chunks".to_owned(),
        }
    }

    /// How many items a range or a list has.
    pub fn length(&self) -> Option<u64> {
        match self {
            Value::Range(start, end) => Some(end.max(start).abs_diff(*start)),
            Value::List(list) => Some(list.items.len() as u64),
            _ => None,
        }
    }

    /// An item of a range or a list, below its [`length`](Self::length).
    pub fn item(&self, position: u64) -> Value {
        match self {
            Value::Range(start, _) => Value::Number(start.wrapping_add_unsigned(position)),
            Value::List(list) => list.items[position as usize].clone(),
            _ => unreachable!("only ranges and lists have a length"),
        }
    }
}

pub fn range_text(start: i64, end: i64) -> String {
    if end == OPEN_END { format!("{start}..") } else { format!("{start}..{end}") }
}

/// A diagnostic on its way out of the loops and calls around it.
#[derive(Debug)]
pub struct Fault {
    pub diagnostic: Diagnostic,
    /// The loop variables and arguments that led here, innermost first.
    pub context: Vec<(String, i64)>,
}

pub type Result<T> = std::result::Result<T, Box<Fault>>;

impl From<Diagnostic> for Box<Fault> {
    #[cold]
    fn from(diagnostic: Diagnostic) -> Self {
        Box::new(Fault { diagnostic, context: Vec::new() })
    }
}

impl Fault {
    pub fn finish(self) -> Diagnostic {
        let Fault { mut diagnostic, context } = self;
        if !context.is_empty() {
            let values = context.iter().rev().map(|(name, value)| format!("{name} = {value}"));
            let when = format!("this happens when {}", values.collect::<Vec<_>>().join(", "));
            diagnostic.help = Some(match diagnostic.help {
                Some(help) => format!("{help}\n{when}"),
                None => when,
            });
        }
        diagnostic
    }
}

#[cold]
pub fn mismatch(wanted: &str, found: &Value, span: Span) -> Diagnostic {
    let found_text = found.describe();
    let mut fault = Diagnostic::error(Code::Type, format!("expected {wanted}, found {found_text}"));
    if matches!(found, Value::Buffer(_)) {
        fault = fault.help("a chunk is named `buffer[rank][chunk]`");
    }
    fault.label(span, format!("this is {found_text}"))
}

/// What is left of one of the [`crate::limits`].
pub struct Budget {
    left: u64,
    limit: u64,
    unit: &'static str,
}

impl Budget {
    pub fn new(limit: u64, unit: &'static str) -> Self {
        Budget { left: limit, limit, unit }
    }

    #[inline]
    pub fn spend(&mut self, amount: u64, span: Span) -> Result<()> {
        self.left = self.left.checked_sub(amount).ok_or_else(|| self.exhausted(span))?;
        Ok(())
    }

    #[cold]
    fn exhausted(&self, span: Span) -> Box<Fault> {
        let message = format!("the schedule needs more than {} {}", self.limit, self.unit);
        Diagnostic::error(Code::Limit, message).label(span, "the limit is passed here").into()
    }
}
