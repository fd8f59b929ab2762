//! Runs a tree from first to last, and records what it assigns.
//!
//! No data exists here: a value is a number or names places, and an assignment is written down
//! instead of done. The first use of a buffer fixes the shape. Every loop, call and operation is
//! paid for from a budget, and a loop pays for all its turns before the first, so evaluation ends,
//! and a loop that is far too long is refused at once. The first fault stops it.

mod arithmetic;
mod buffers;
mod chunks;
mod expression;
mod header;
mod parameters;
mod value;

use crate::tree::{
    Body, Clause, Dimension, Expression, Hint, Statement, StatementKind, Text, Tree, Variable,
};
use crate::{Algorithm, limits, tree};
use buffers::{BufferId, Buffers};
use header::{Settings, within};
use msccl_compiler::{
    Assignment, Code, Collective, CollectiveKind, Dataflow, Diagnostic, Header, Hints, Slot, Span,
};
use std::collections::BTreeMap;
use std::sync::Arc;
use value::{Budget, Fault, Result, Value, mismatch};

/// A fault names this many of the calls around it, and this many variables.
const CALLS_SHOWN: usize = 3;
const VARIABLES_SHOWN: usize = 8;

pub fn evaluate(
    Algorithm { signature, tree }: &Algorithm,
    arguments: &[(String, i64)],
) -> std::result::Result<Dataflow, Diagnostic> {
    let run = || {
        let mut machine = Machine::new(tree, signature.collective);
        machine.block(&tree.constants)?;
        machine.bind(signature, arguments)?;
        machine.block(&tree.body)?;
        machine.finish(&signature.name)
    };
    run().map_err(|fault| fault.finish())
}

struct Machine<'t> {
    tree: &'t Tree,
    collective: CollectiveKind,
    variables: Vec<Value>,
    /// Arguments on their way to a call, and the variables that recursive calls saved.
    stack: Vec<Value>,
    /// Whether each routine is under way.
    running: Vec<bool>,
    call_depth: usize,
    settings: Settings,
    /// With the place whose use of a buffer fixed the shape.
    buffers: Option<(Buffers, Span)>,
    hints: Hints,
    assignments: Vec<Assignment>,
    postcondition: BTreeMap<Slot, Vec<Slot>>,
    work: Budget,
    items: Budget,
    operands: Budget,
    accesses: Budget,
}

impl<'t> Machine<'t> {
    fn new(tree: &'t Tree, collective: CollectiveKind) -> Self {
        let mut variables = vec![Value::Number(0); tree.variables.len()];
        variables[tree::INPUT] = Value::Buffer(BufferId::INPUT);
        variables[tree::OUTPUT] = Value::Buffer(BufferId::OUTPUT);
        Machine {
            tree,
            collective,
            variables,
            stack: Vec::new(),
            running: vec![false; tree.routines.len()],
            call_depth: 0,
            settings: Settings::default(),
            buffers: None,
            hints: Hints::default(),
            assignments: Vec::new(),
            postcondition: BTreeMap::new(),
            work: Budget::new(limits::WORK, "steps of evaluation"),
            items: Budget::new(limits::ITEMS, "items in its lists and sums"),
            operands: Budget::new(limits::OPERANDS, "sources and destinations"),
            accesses: Budget::new(msccl_compiler::limits::CHUNK_ACCESSES, "chunk reads and writes"),
        }
    }

    fn finish(mut self, name: &str) -> Result<Dataflow> {
        let span = self.tree.span;
        let buffers = self.buffers(span)?;
        let (mut shape, scratch_chunks) = (buffers.shape.clone(), buffers.scratch_chunks);
        if let Collective::Custom(custom) = &mut shape.collective {
            Arc::make_mut(custom).postcondition = Some(self.postcondition.into_iter().collect());
        }
        let Settings { protocol, sizes, .. } = self.settings;
        let header = Header { name: name.to_owned(), shape, protocol, sizes, span };
        Ok(Dataflow { header, scratch_chunks, assignments: self.assignments })
    }

    #[inline]
    fn buffers(&mut self, span: Span) -> Result<&mut Buffers> {
        match self.buffers {
            Some((ref mut buffers, _)) => Ok(buffers),
            None => self.fix_shape(span),
        }
    }

    #[cold]
    fn fix_shape(&mut self, span: Span) -> Result<&mut Buffers> {
        let shape = self.settings.shape(self.collective, self.tree.span)?;
        Ok(&mut self.buffers.insert((Buffers::new(shape, self.tree.span)?, span)).0)
    }

    /// Hints end with the block that gives them.
    fn block(&mut self, statements: &[Statement]) -> Result<()> {
        let outer_hints = self.hints;
        for statement in statements {
            self.work.spend(1, statement.span)?;
            self.statement(statement)?;
        }
        self.hints = outer_hints;
        Ok(())
    }

    fn statement(&mut self, &Statement { ref kind, span }: &Statement) -> Result<()> {
        match kind {
            StatementKind::Let(variable, value) => self.variables[*variable] = self.value(value)?,
            StatementKind::For(clauses, body) => self.repeat(clauses, &mut |it| it.block(body))?,
            StatementKind::If(branches, otherwise) => {
                let chosen = self.choose(branches)?;
                self.block(chosen.unwrap_or(otherwise))?;
            }
            StatementKind::Call(routine, arguments) => _ = self.call(*routine, arguments, span)?,
            StatementKind::Assign { destination, accumulate, source } => {
                self.assign(destination, *accumulate, source, span)?;
            }
            StatementKind::Ensure { place, sum } => self.ensure(place, sum, span)?,
            StatementKind::Require(condition, message) => self.require(condition, message)?,
            StatementKind::Scratch(variable, lengths) => self.scratch(*variable, lengths, span)?,
            StatementKind::Dimension(dimension, variable, value) => {
                self.variables[*variable] = Value::Number(self.dimension(*dimension, value, span)?);
            }
            StatementKind::UnequalChunks(input, output) => {
                self.unequal_chunks(input, output, span)?
            }
            StatementKind::Protocol(protocol) => {
                self.settings.claim("protocol", span)?;
                self.settings.protocol = *protocol;
            }
            StatementKind::Sizes(range) => self.sizes(range, span)?,
            StatementKind::Hint(hint, value) => self.hint(*hint, value)?,
        }
        Ok(())
    }

    /// Runs `body` for each combination of the clauses' values that their filters let through.
    fn repeat(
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

    fn call(&mut self, number: usize, arguments: &[Expression], span: Span) -> Result<Value> {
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
        self.work.spend((self.stack.len() - base) as u64, span)?;
        self.call_depth += 1;
        let result = match &routine.body {
            Body::Function(value) => self.value(value),
            Body::Procedure(body) => self.block(body).map(|()| Value::Number(0)),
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
    fn note_call(
        &self,
        mut fault: Box<Fault>,
        parameters: std::ops::Range<Variable>,
        span: Span,
    ) -> Box<Fault> {
        let labels = &fault.diagnostic.labels;
        if labels.len() <= CALLS_SHOWN && labels.iter().all(|label| label.span != span) {
            fault.diagnostic = fault.diagnostic.label(span, "in this call");
        }
        parameters.rev().fold(fault, |fault, parameter| self.note(fault, parameter))
    }

    fn require(&mut self, condition: &Expression, pieces: &[Text]) -> Result<()> {
        if self.number(condition)? != 0 {
            return Ok(());
        }
        let piece = |piece: &Text| match piece {
            Text::Plain(text) => Ok(text.clone()),
            Text::Value(value) => self.number(value).map(|number| number.to_string()),
        };
        let mut message = pieces.iter().map(piece).collect::<Result<String>>()?;
        if message.is_empty() {
            message = "a requirement does not hold".to_owned();
        }
        Err(Diagnostic::error(Code::Require, message).label(condition.span, "this is false").into())
    }

    fn scratch(&mut self, variable: Variable, lengths: &[Expression], span: Span) -> Result<()> {
        let allowed = 0..=msccl_compiler::limits::CHUNKS.into();
        let length = |length: &Expression| {
            Ok(within("a length", (self.number(length)?, length.span), allowed.clone())? as u32)
        };
        let lengths = lengths.iter().map(length).collect::<Result<Vec<_>>>()?;
        let name = &self.tree.variables[variable];
        self.variables[variable] =
            Value::Buffer(self.buffers(span)?.declare(name, &lengths, span)?);
        Ok(())
    }

    fn dimension(&mut self, dimension: Dimension, value: &Expression, span: Span) -> Result<i64> {
        let (name, number) = (dimension.name(), self.number(value)?);
        self.settings.claim(name, span)?;
        if let Some((_, first_use)) = self.buffers {
            let message = format!("`{name}` must come before any buffer is used");
            let fault = Diagnostic::error(Code::Shape, message).label(span, "too late");
            return Err(fault.label(first_use, "a buffer is used here").into());
        }
        if dimension == Dimension::Root && !self.collective.is_rooted() {
            let fault = Diagnostic::error(Code::Shape, format!("{} has no root", self.collective));
            return Err(fault.label(span, "stated here").into());
        }
        self.settings.set(dimension, number, value.span);
        Ok(number)
    }

    fn unequal_chunks(
        &mut self,
        input: &Expression,
        output: &Expression,
        span: Span,
    ) -> Result<()> {
        if self.collective != CollectiveKind::Custom {
            let message =
                format!("the output's size follows from the input's in {}", self.collective);
            let label = "only a `custom` collective states this";
            return Err(Diagnostic::error(Code::Shape, message).label(output.span, label).into());
        }
        let chunks = self.number(output)?;
        self.settings.set_output_chunks(chunks, output.span);
        self.dimension(Dimension::Chunks, input, span).map(drop)
    }

    fn sizes(&mut self, range: &Expression, span: Span) -> Result<()> {
        self.settings.claim("sizes", span)?;
        match self.value(range)? {
            Value::Range(start, end) => self.settings.set_sizes(start, end, range.span),
            other => Err(mismatch("a range of sizes", &other, range.span).into()),
        }
    }

    fn hint(&mut self, hint: Hint, value: &Expression) -> Result<()> {
        let number = (self.number(value)?, value.span);
        let (name, least, field) = match hint {
            Hint::Channel => ("`channel`", 0, &mut self.hints.channel),
            Hint::Block => ("`block`", 0, &mut self.hints.block),
            Hint::Instances => ("`instances`", 1, &mut self.hints.instances),
        };
        *field = Some(within(name, number, least..=u16::MAX.into())? as u16);
        Ok(())
    }
}
