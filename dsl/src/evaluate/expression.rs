//! The values of expressions.

use super::buffers::{View, out_of_bounds, positions};
use super::value::{List, OPEN_END, Result, Value, mismatch};
use super::{Machine, arithmetic};
use crate::limits;
use crate::syntax::too_deep;
use crate::tree::{Expression, ExpressionKind, Intrinsic, Operator};
use msccl_compiler::{Code, Diagnostic, Span};
use std::rc::Rc;

impl Machine<'_> {
    /// Most expressions are leaves, which are worth reading without a call.
    #[inline(always)]
    pub(super) fn value(&mut self, expression: &Expression) -> Result<Value> {
        match expression.kind {
            ExpressionKind::Number(number) => Ok(Value::Number(number)),
            ExpressionKind::Variable(variable) => Ok(self.variables[variable].clone()),
            _ => self.compound(expression),
        }
    }

    fn compound(&mut self, expression: &Expression) -> Result<Value> {
        let span = expression.span;
        self.work.spend(1, span)?;
        match &expression.kind {
            ExpressionKind::Number(_) | ExpressionKind::Variable(_) => self.value(expression),
            ExpressionKind::Prefix(prefix, operand) => {
                arithmetic::prefix(*prefix, self.number(operand)?, operand.span).map(Value::Number)
            }
            ExpressionKind::Operations(first, rest) => self.operations(first, rest),
            ExpressionKind::Choice(branches, otherwise) => {
                let chosen = self.choose(branches)?;
                self.value(chosen.unwrap_or(otherwise))
            }
            ExpressionKind::Range { start, end: Some(end), inclusive, stride: Some(stride) } => {
                self.strided(start.as_deref(), end, *inclusive, stride, span)
            }
            ExpressionKind::Range { start, end, inclusive, .. } => {
                self.range(start.as_deref(), end.as_deref(), *inclusive)
            }
            ExpressionKind::Membership { item, collection, negated } => {
                Ok(Value::Number(i64::from(self.is_among(item, collection)? != *negated)))
            }
            ExpressionKind::Index(base, indices) => self.indexed(base, indices),
            ExpressionKind::List(items) => {
                self.items.spend(items.len() as u64, span)?;
                list(items.iter().map(|item| self.value(item)).collect::<Result<_>>()?, span)
            }
            ExpressionKind::Comprehension(item, clauses) => {
                let mut items = Vec::new();
                self.repeat(clauses, &mut |this| {
                    items.push(this.value(item)?);
                    this.items.spend(1, span)
                })?;
                list(items, span)
            }
            ExpressionKind::Call(routine, arguments) => {
                self.call(*routine, arguments, span, Self::value)
            }
            ExpressionKind::Intrinsic(intrinsic, argument) => self.intrinsic(*intrinsic, argument),
        }
    }

    /// What stands beside the first condition that holds.
    pub(super) fn choose<'t, T>(
        &mut self,
        branches: &'t [(Expression, T)],
    ) -> Result<Option<&'t T>> {
        for (condition, chosen) in branches {
            self.work.spend(1, condition.span)?;
            if self.number(condition)? != 0 {
                return Ok(Some(chosen));
            }
        }
        Ok(None)
    }

    fn range(
        &mut self,
        start: Option<&Expression>,
        end: Option<&Expression>,
        inclusive: bool,
    ) -> Result<Value> {
        let start = start.map_or(Ok(0), |start| self.number(start))?;
        let end = end.map_or(Ok(OPEN_END), |end| {
            arithmetic::apply(Operator::Add, inclusive.into(), self.number(end)?, end.span)
        })?;
        Ok(Value::Range(start, end))
    }

    fn operations(&mut self, first: &Expression, rest: &[(Operator, Expression)]) -> Result<Value> {
        let mut left = self.value(first)?;
        for (at, (operator, right)) in rest.iter().enumerate() {
            left = match (left, operator) {
                // Only 0, the empty sum, can be followed by chunks.
                (Value::Number(left), _) if left != 0 || *operator != Operator::Add => {
                    return self.fold(left, &rest[at..]).map(Value::Number);
                }
                (left, Operator::Add) => {
                    self.work.spend(1, right.span)?;
                    let term = self.value(right)?;
                    self.add(left, first.span, term, right.span)?
                }
                (other @ (Value::List(_) | Value::Range(..)), _) => {
                    let help = "lists can only be joined, by `+`, and searched, by `in`";
                    return Err(mismatch("a number", &other, first.span).help(help).into());
                }
                (other, _) => {
                    let help = "chunks can only be added: `+` is the call's reduce op";
                    return Err(mismatch("a number", &other, first.span).help(help).into());
                }
            };
        }
        Ok(left)
    }

    /// Adds numbers, or joins sums of chunks or lists. 0 is the empty sum of numbers and of chunks.
    pub(super) fn add(
        &mut self,
        left: Value,
        left_span: Span,
        right: Value,
        span: Span,
    ) -> Result<Value> {
        let mut sum = match (left, &right) {
            (Value::Number(left), &Value::Number(right)) => {
                return arithmetic::apply(Operator::Add, left, right, span).map(Value::Number);
            }
            (Value::Number(0), Value::Chunks(_) | Value::Sum(_)) => return Ok(right),
            (left @ (Value::Chunks(_) | Value::Sum(_)), Value::Number(0)) => return Ok(left),
            (Value::Number(_), _) => return Err(mismatch("a number", &right, span).into()),
            (left @ (Value::List(_) | Value::Range(..)), _) => {
                return self.join(left, &right, span);
            }
            (Value::Sum(sum), _) if Rc::strong_count(&sum) == 1 => sum,
            (left, _) => {
                let earlier = terms(&left, left_span)?;
                self.items.spend(earlier.len() as u64, span)?;
                let mut sum = Vec::with_capacity(earlier.len() + 1);
                sum.extend_from_slice(earlier);
                Rc::new(sum)
            }
        };
        let more = terms(&right, span)?;
        if sum[0].count() != more[0].count() {
            return Err(self.unequal("added", (sum[0], left_span), (more[0], span)));
        }
        self.items.spend(more.len() as u64, span)?;
        Rc::make_mut(&mut sum).extend_from_slice(more);
        Ok(Value::Sum(sum))
    }

    fn indexed(&mut self, base: &Expression, indices: &[Expression]) -> Result<Value> {
        self.work.spend(indices.len() as u64 - 1, base.span)?;
        let mut value = self.value(base)?;
        for expression in indices {
            let (index, span) = (self.index(expression)?, expression.span);
            value = match value {
                Value::Buffer(id) => {
                    Value::Chunks(self.buffers(base.span)?.on_rank(id, &index, span)?)
                }
                Value::Chunks(view) => {
                    Value::Chunks(self.buffers(span)?.index(view, &index, span)?)
                }
                other => self.pick(&other, base.span, &index, span)?,
            };
        }
        Ok(value)
    }

    /// An item, a stretch or the listed items of a list or a range.
    fn pick(&mut self, from: &Value, from_span: Span, index: &Value, span: Span) -> Result<Value> {
        let length =
            from.length().ok_or_else(|| mismatch("a buffer or a list", from, from_span))?;
        match *index {
            Value::Number(at) if u64::try_from(at).is_ok_and(|at| at < length) => {
                return Ok(from.item(at.unsigned_abs()));
            }
            Value::Range(start, end) => {
                if let Some(range) = positions(start, end, length) {
                    self.items.spend(range.len() as u64, span)?;
                    return list(range.map(|at| from.item(at as u64)).collect(), span);
                }
            }
            Value::List(ref indices) => {
                self.items.spend(indices.items.len() as u64, span)?;
                let items =
                    indices.items.iter().map(|index| self.pick(from, from_span, index, span));
                return list(items.collect::<Result<_>>()?, span);
            }
            _ => {}
        }
        Err(out_of_bounds(index, "the list", length, "item", span).into())
    }

    fn intrinsic(&mut self, intrinsic: Intrinsic, argument: &Expression) -> Result<Value> {
        let span = argument.span;
        if !intrinsic.folds() && !matches!(intrinsic, Intrinsic::Len | Intrinsic::Reverse) {
            return arithmetic::function(intrinsic, self.number(argument)?, span)
                .map(Value::Number);
        }
        let value = self.value(argument)?;
        let length = match (intrinsic, &value) {
            (Intrinsic::Len, Value::Chunks(view)) => view.length().into(),
            _ => value.length().ok_or_else(|| mismatch("a list or a range", &value, span))?,
        };
        if intrinsic == Intrinsic::Len {
            return Ok(Value::Number(length.try_into().unwrap_or(i64::MAX)));
        }
        self.work.spend(length, span)?;
        let mut items = (0..length).map(|at| value.item(at));
        match intrinsic {
            Intrinsic::Reverse => {
                self.items.spend(length, span)?;
                list(items.rev().collect(), span)
            }
            Intrinsic::Sum => {
                let joins = length > 0 && value.item(0).length().is_some();
                let empty = if joins { Value::Range(0, 0) } else { Value::Number(0) };
                items.try_fold(empty, |sum, it| self.add(sum, span, it, span))
            }
            Intrinsic::Min => extreme(items, i64::min, span),
            _ => extreme(items, i64::max, span),
        }
    }
}

/// The places that a value adds up: at least one.
pub fn terms(value: &Value, span: Span) -> Result<&[View]> {
    match value {
        Value::Chunks(view) => Ok(std::slice::from_ref(view)),
        Value::Sum(views) => Ok(views),
        other => Err(mismatch("chunks", other, span).into()),
    }
}

pub fn list(items: Vec<Value>, span: Span) -> Result<Value> {
    let depth_of = |item: &Value| if let Value::List(list) = item { list.depth } else { 0 };
    let depth = 1 + items.iter().map(depth_of).max().unwrap_or(0);
    if depth > limits::NESTING {
        return Err(Diagnostic { help: None, ..too_deep(span) }.into());
    }
    Ok(Value::List(Rc::new(List { items, depth })))
}

fn extreme(
    items: impl Iterator<Item = Value>,
    pick: fn(i64, i64) -> i64,
    span: Span,
) -> Result<Value> {
    let mut best = None;
    for item in items {
        let Value::Number(number) = item else {
            return Err(mismatch("a number", &item, span).into());
        };
        best = Some(pick(best.unwrap_or(number), number));
    }
    let empty =
        || Diagnostic::error(Code::Arithmetic, "an empty list has no least or greatest item");
    best.map(Value::Number).ok_or_else(|| empty().label(span, "this is empty").into())
}
