//! Whole-number arithmetic. A result that does not fit is an error, never a wrapped value.
//!
//! Most of an evaluation is the arithmetic of indices, so where only a number will do, it is worked
//! out here without a [`Value`] for each step.

use super::Machine;
use super::value::{Fault, Result, Value, mismatch};
use crate::tree::{Body, Expression, ExpressionKind, Intrinsic, Operator, Prefix};
use msccl_compiler::{Code, Diagnostic, Span};

impl Machine<'_> {
    #[inline(always)]
    pub(super) fn number(&mut self, expression: &Expression) -> Result<i64> {
        match expression.kind {
            ExpressionKind::Number(number) => return Ok(number),
            ExpressionKind::Variable(variable) => {
                if let Value::Number(number) = self.variables[variable] {
                    return Ok(number);
                }
            }
            _ => {}
        }
        self.compound_number(expression)
    }

    fn compound_number(&mut self, expression: &Expression) -> Result<i64> {
        match &expression.kind {
            ExpressionKind::Operations(first, rest) => {
                let first = self.number(first)?;
                self.fold(first, rest)
            }
            ExpressionKind::Call(routine, arguments) => {
                self.call(*routine, arguments, expression.span, Self::number)
            }
            _ => match self.value(expression)? {
                Value::Number(number) => Ok(number),
                other => Err(mismatch("a number", &other, expression.span).into()),
            },
        }
    }

    /// The value of an index. One that ends in an operator is no range, so it must be a number.
    #[inline(always)]
    pub(super) fn index(&mut self, expression: &Expression) -> Result<Value> {
        let mut last = expression;
        if let ExpressionKind::Call(routine, _) = last.kind
            && let Body::Function(body) = &self.tree.routines[routine].body
        {
            last = body;
        }
        match last.kind {
            ExpressionKind::Operations(..) => self.compound_number(expression).map(Value::Number),
            _ => self.value(expression),
        }
    }

    #[inline(always)]
    pub(super) fn fold(&mut self, mut left: i64, rest: &[(Operator, Expression)]) -> Result<i64> {
        for (operator, right) in rest {
            self.work.spend(1, right.span)?;
            left = match operator {
                Operator::And if left == 0 => 0,
                Operator::Or if left != 0 => 1,
                _ => apply(*operator, left, self.number(right)?, right.span)?,
            };
        }
        Ok(left)
    }
}

/// `span` is the right operand's.
#[inline(always)]
pub fn apply(operator: Operator, left: i64, right: i64, span: Span) -> Result<i64> {
    let shift = || u32::try_from(right).ok();
    let result = match operator {
        Operator::Or => Some(i64::from(left != 0 || right != 0)),
        Operator::And => Some(i64::from(left != 0 && right != 0)),
        Operator::Equal => Some(i64::from(left == right)),
        Operator::Unequal => Some(i64::from(left != right)),
        Operator::Less => Some(i64::from(left < right)),
        Operator::AtMost => Some(i64::from(left <= right)),
        Operator::Greater => Some(i64::from(left > right)),
        Operator::AtLeast => Some(i64::from(left >= right)),
        Operator::BitOr => Some(left | right),
        Operator::BitXor => Some(left ^ right),
        Operator::BitAnd => Some(left & right),
        Operator::ShiftLeft => {
            shift().and_then(|by| left.checked_shl(by)).filter(|shifted| shifted >> right == left)
        }
        Operator::ShiftRight => shift().map(|by| left >> by.min(63)),
        Operator::Add => left.checked_add(right),
        Operator::Subtract => left.checked_sub(right),
        Operator::Multiply => left.checked_mul(right),
        Operator::Divide => divide(left, right).map(|(quotient, _)| quotient),
        Operator::Remainder => divide(left, right).map(|(_, remainder)| remainder),
        Operator::Power => power(left, right),
    };
    result.ok_or_else(|| undefined(operator, right, span))
}

/// Rounds down, so that `(rank - 1) % ranks` is a rank.
#[inline]
fn divide(left: i64, right: i64) -> Option<(i64, i64)> {
    let (quotient, remainder) = (left.checked_div(right)?, left.checked_rem(right)?);
    let rounded_up = remainder != 0 && (remainder < 0) != (right < 0);
    Some(if rounded_up { (quotient - 1, remainder + right) } else { (quotient, remainder) })
}

fn power(base: i64, exponent: i64) -> Option<i64> {
    // Past 64, only the powers of -1, 0 and 1 fit, and those depend on no more than the parity.
    let exponent = if exponent > 64 { 64 + exponent % 2 } else { exponent };
    base.checked_pow(exponent.try_into().ok()?)
}

#[cold]
fn undefined(operator: Operator, right: i64, span: Span) -> Box<Fault> {
    let message = match operator {
        Operator::Divide | Operator::Remainder if right == 0 => "division by zero",
        Operator::ShiftLeft | Operator::ShiftRight if right < 0 => "a shift by a negative number",
        Operator::Power if right < 0 => "a negative power is not a whole number",
        _ => "the result does not fit in 64 bits",
    };
    Diagnostic::error(Code::Arithmetic, message).label(span, format!("this is {right}")).into()
}

pub fn prefix(prefix: Prefix, operand: i64, span: Span) -> Result<i64> {
    match prefix {
        Prefix::Negate => apply(Operator::Subtract, 0, operand, span),
        Prefix::Complement => Ok(!operand),
        Prefix::Not => Ok(i64::from(operand == 0)),
    }
}

/// The intrinsics that take a number.
pub fn function(intrinsic: Intrinsic, operand: i64, span: Span) -> Result<i64> {
    match intrinsic {
        Intrinsic::Abs => apply(Operator::Multiply, operand.signum(), operand, span),
        Intrinsic::Popcount => Ok(operand.count_ones().into()),
        _ if operand < 1 => {
            let fault = Diagnostic::error(Code::Arithmetic, "a logarithm needs a positive number");
            Err(fault.label(span, format!("this is {operand}")).into())
        }
        Intrinsic::CeilLog2 => Ok(operand.unsigned_abs().next_power_of_two().ilog2().into()),
        _ => Ok(operand.ilog2().into()),
    }
}
