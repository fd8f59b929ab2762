//! Loops and calls, and the context that they add to a fault on its way out.

use super::Machine;
use super::value::{Fault, Result, Value, mismatch};
use crate::limits;
use crate::tree::{Body, Clause, Expression, Variable};
use msccl_compiler::{Calls, Code, Diagnostic, Span};
use std::ops::Range;

/// A fault names this many of the calls around it, and this many variables.
const CALLS_SHOWN: usize = 3;
const VARIABLES_SHOWN: usize = 8;
/// An assignment remembers this many of the calls around it, from the outermost on.
const CALLS_KEPT: usize = 8;

impl Machine<'_> {
    /// Runs `body` for each combination of the clauses' values that their filters let through.
    pub(super) fn repeat(
        &mut self,
        clauses: &[Clause],
        body: &mut dyn FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let Some((clause, inner)) = clauses.split_first() else { return body(self) };
        let (over, span) = (self.value(&clause.over)?, clause.over.span);
        let turns = over.length().ok_or_else(|| mismatch("a range or a list", &over, span))?;
        self.work.spend(turns, span)?;
        for turn in 0..turns {
            self.variables[clause.variable] = over.item(turn);
            let passes = clause.filter.as_ref().map_or(Ok(1), |filter| self.number(filter));
            passes
                .and_then(|passes| if passes == 0 { Ok(()) } else { self.repeat(inner, body) })
                .map_err(|fault| self.note(fault, clause.variable))?;
        }
        Ok(())
    }

    pub(super) fn procedure(
        &mut self,
        number: usize,
        arguments: &[Expression],
        span: Span,
    ) -> Result<()> {
        self.called_from(span, |this| this.call(number, arguments, span, Self::number)).map(drop)
    }

    /// The assignments that `run` makes remember the call at `span`.
    pub(super) fn called_from<T>(
        &mut self,
        span: Span,
        run: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let outer = self.callers.len();
        if outer < CALLS_KEPT && !self.callers.contains(&span) {
            self.callers.push(span);
        }
        let result = run(self)?;
        self.callers.truncate(outer);
        Ok(result)
    }

    /// Records the calls under way for the assignment that comes next.
    pub(super) fn note_callers(&mut self) {
        if self.calls.last().map_or(&[][..], |run| &run.spans) != self.callers {
            let spans = self.callers.as_slice().into();
            self.calls.push(Calls { first: self.assignments.len(), spans });
        }
    }

    /// `evaluate` works out a function's body. A procedure gives the number 0.
    pub(super) fn call<T: From<i64>>(
        &mut self,
        number: usize,
        arguments: &[Expression],
        span: Span,
        evaluate: impl FnOnce(&mut Self, &Expression) -> Result<T>,
    ) -> Result<T> {
        let routine = &self.tree.routines[number];
        if self.call_depth == limits::CALL_DEPTH {
            let message = format!("calls are nested more than {} deep", limits::CALL_DEPTH);
            let fault = Diagnostic::error(Code::Limit, message).label(span, "one call too many");
            return Err(fault.help("does the recursion have a case that stops it?").into());
        }
        let (base, own) = (self.stack.len(), routine.variables.clone());
        for argument in arguments {
            let value = self.value(argument)?;
            self.stack.push(value);
        }
        let parameters = own.start..own.start + arguments.len();
        self.variables[parameters.clone()].swap_with_slice(&mut self.stack[base..]);
        let recursive = std::mem::replace(&mut self.running[number], true);
        if recursive {
            self.stack.extend_from_slice(&self.variables[parameters.end..own.end]);
        }
        self.work.spend((1 + self.stack.len() - base) as u64, span)?;
        self.call_depth += 1;
        let result = match &routine.body {
            Body::Function(value) => evaluate(self, value),
            Body::Procedure(body) => self.block(body).map(|()| T::from(0)),
        };
        let result = result.map_err(|fault| self.note_call(fault, parameters, span));
        self.call_depth -= 1;
        self.running[number] = recursive;
        if recursive {
            self.variables[own.clone()].swap_with_slice(&mut self.stack[base..base + own.len()]);
        }
        self.stack.truncate(base);
        result
    }

    #[cold]
    fn note(&self, mut fault: Box<Fault>, variable: Variable) -> Box<Fault> {
        let name = &self.tree.variables[variable];
        if let Value::Number(value) = self.variables[variable]
            && fault.context.len() < VARIABLES_SHOWN
            && fault.context.iter().all(|(noted, _)| noted != name)
        {
            fault.context.push((name.clone(), value));
        }
        fault
    }

    #[cold]
    pub(super) fn note_call(
        &self,
        mut fault: Box<Fault>,
        parameters: Range<Variable>,
        span: Span,
    ) -> Box<Fault> {
        let labels = &fault.diagnostic.labels;
        if labels.len() <= CALLS_SHOWN && labels.iter().all(|label| label.span != span) {
            fault.diagnostic = fault.diagnostic.label(span, "in this call");
        }
        parameters.rev().fold(fault, |fault, parameter| self.note(fault, parameter))
    }
}
