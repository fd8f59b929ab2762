//! Strided ranges, joins and searches.

use super::Machine;
use super::expression::list;
use super::value::{List, Result, Value, mismatch};
use crate::tree::Expression;
use msccl_compiler::{Code, Diagnostic, Span};
use std::rc::Rc;

impl Machine<'_> {
    /// `start..end by stride`
    pub(super) fn strided(
        &mut self,
        start: Option<&Expression>,
        end: &Expression,
        inclusive: bool,
        stride: &Expression,
        span: Span,
    ) -> Result<Value> {
        let start = i128::from(start.map_or(Ok(0), |start| self.number(start))?);
        let (end, step) = (i128::from(self.number(end)?), i128::from(self.number(stride)?));
        if step == 0 {
            let fault = Diagnostic::error(Code::Arithmetic, "a stride of 0 never reaches the end");
            return Err(fault.label(stride.span, "this is 0").into());
        }
        let distance = (end - start) * step.signum() + i128::from(inclusive);
        let count = distance.max(0).unsigned_abs().div_ceil(step.unsigned_abs());
        self.items.spend(count.try_into().unwrap_or(u64::MAX), span)?;
        list((0..count as i128).map(|at| Value::Number((start + at * step) as i64)).collect(), span)
    }

    /// `left` is a list or a range, and `span` is that of `right`. A list that nothing else holds
    /// grows in place, so that joining many takes linear time.
    pub(super) fn join(&mut self, left: Value, right: &Value, span: Span) -> Result<Value> {
        let not_a_list =
            || mismatch("a list or a range", right, span).help("a list of one is `[item]`");
        let added = right.length().ok_or_else(not_a_list)?;
        let mut joined = match left {
            Value::List(own) if Rc::strong_count(&own) == 1 => own,
            shared => {
                let length = shared.length().unwrap_or(0);
                self.items.spend(length, span)?;
                let items = (0..length).map(|at| shared.item(at)).collect();
                Rc::new(List { items, depth: depth_of(&shared) })
            }
        };
        self.items.spend(added, span)?;
        let grown = Rc::make_mut(&mut joined);
        grown.items.extend((0..added).map(|at| right.item(at)));
        grown.depth = grown.depth.max(depth_of(right));
        Ok(Value::List(joined))
    }

    /// `item in collection`
    pub(super) fn is_among(&mut self, item: &Expression, collection: &Expression) -> Result<bool> {
        let (wanted, all, span) = (self.value(item)?, self.value(collection)?, collection.span);
        let length = all.length().ok_or_else(|| mismatch("a list or a range", &all, span))?;
        check_comparable(&wanted, item.span)?;
        if let Value::Range(start, end) = all {
            return Ok(matches!(wanted, Value::Number(number) if (start..end).contains(&number)));
        }
        for at in 0..length {
            if self.are_equal(&wanted, &all.item(at), span)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn are_equal(&mut self, one: &Value, other: &Value, span: Span) -> Result<bool> {
        self.work.spend(1, span)?;
        check_comparable(one, span).and(check_comparable(other, span))?;
        if let (Value::Number(one), Value::Number(other)) = (one, other) {
            return Ok(one == other);
        }
        let Some(length) = one.length().filter(|_| one.length() == other.length()) else {
            return Ok(false);
        };
        for at in 0..length {
            if !self.are_equal(&one.item(at), &other.item(at), span)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn depth_of(collection: &Value) -> usize {
    if let Value::List(list) = collection { list.depth } else { 1 }
}

/// Chunks have no data yet, so it cannot be told whether two are equal.
fn check_comparable(value: &Value, span: Span) -> Result<()> {
    match value {
        Value::Number(_) | Value::Range(..) | Value::List(_) => Ok(()),
        other => Err(mismatch("a number or a list", other, span).into()),
    }
}
