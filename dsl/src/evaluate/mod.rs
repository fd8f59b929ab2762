//! Runs a tree from first to last, and records what it assigns.
//!
//! No data exists here: a value is a number or names places, and an assignment is written down
//! instead of done. The first use of a buffer fixes the shape. Every loop, call and operation is
//! paid for from a budget, and a loop pays for all its turns before the first, so evaluation ends,
//! and a loop that is far too long is refused at once. The first fault stops it.

mod arithmetic;
mod buffers;
mod chunks;
mod composition;
mod control;
mod expression;
mod header;
mod lists;
mod parameters;
mod print;
mod recorder;
mod value;

pub use recorder::{BufferView, Declaration, Index, Recorder};

use crate::tree::{Expression, Statement, StatementKind, Text, Tree, Variable};
use crate::{Algorithm, Argument, Evaluation, limits, tree};
use buffers::{BufferId, Buffers};
use header::{Settings, within};
use msccl_compiler::{
    Assignment, Calls, Code, Collective, CollectiveKind, Dataflow, Diagnostic, Header, Hints, Slot,
    Span,
};
use std::collections::BTreeMap;
use std::mem::take;
use std::sync::Arc;
use value::{Budget, Result, Value};

pub fn evaluate(
    Algorithm { signature, tree }: &Algorithm,
    arguments: &[(String, Argument)],
) -> Evaluation {
    let mut machine = Machine::new(tree, signature.collective);
    let mut run = || {
        machine.block(&tree.constants)?;
        machine.bind(signature, &tree.main, arguments)?;
        machine.block(&tree.main.body)?;
        machine.finish(&signature.name)
    };
    let dataflow = run().map_err(|fault| vec![fault.finish()]);
    let buffers = machine.buffers.map(|(buffers, _)| buffers.shapes()).unwrap_or_default();
    Evaluation { dataflow, printed: machine.printed, buffers }
}

struct Machine<'t> {
    tree: &'t Tree,
    /// Of the algorithm that is running, which may be an imported one, and its first line.
    collective: CollectiveKind,
    heading: Span,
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
    /// The statements that called the procedures under way, outermost first and each only once.
    callers: Vec<Span>,
    calls: Vec<Calls>,
    postcondition: BTreeMap<Slot, Vec<Slot>>,
    printed: Vec<Diagnostic>,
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
            heading: tree.main.span,
            variables,
            stack: Vec::new(),
            running: vec![false; tree.routines.len()],
            call_depth: 0,
            settings: Settings::default(),
            buffers: None,
            hints: Hints::default(),
            assignments: Vec::new(),
            callers: Vec::new(),
            calls: Vec::new(),
            postcondition: BTreeMap::new(),
            printed: Vec::new(),
            work: Budget::new(limits::WORK, "steps of evaluation"),
            items: Budget::new(limits::ITEMS, "items in its lists and sums"),
            operands: Budget::new(limits::OPERANDS, "sources and destinations"),
            accesses: Budget::new(msccl_compiler::limits::CHUNK_ACCESSES, "chunk reads and writes"),
        }
    }

    fn finish(&mut self, name: &str) -> Result<Dataflow> {
        let span = self.heading;
        let buffers = self.buffers(span)?;
        let (mut shape, scratch_chunks) = (buffers.shape.clone(), buffers.scratch_chunks);
        if let Collective::Custom(custom) = &mut shape.collective {
            if self.postcondition.is_empty() && !self.assignments.is_empty() {
                let message = "a custom collective must say what it computes";
                return Err(Diagnostic::error(Code::Shape, message)
                    .label(span, "this runs no `ensure`")
                    .help("state each result, as in `ensure output[1][0] == input[0][0]`")
                    .into());
            }
            Arc::make_mut(custom).postcondition =
                Some(take(&mut self.postcondition).into_iter().collect());
        }
        let Settings { protocol, sizes, .. } = self.settings;
        let header = Header {
            name: name.to_owned(),
            shape,
            authored_chunks: None,
            stages: self.settings.stages.unwrap_or(1),
            protocol,
            sizes,
            span,
        };
        Ok(Dataflow {
            header,
            scratch_chunks,
            assignments: take(&mut self.assignments),
            calls: take(&mut self.calls),
        })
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
        let shape = self.settings.shape(self.collective, self.heading)?;
        Ok(&mut self.buffers.insert((Buffers::new(shape, self.heading)?, span)).0)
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
            StatementKind::Call(routine, arguments) => self.procedure(*routine, arguments, span)?,
            StatementKind::Compose(call) => self.compose(call, span)?,
            StatementKind::Assign { destination, accumulate, source } => {
                self.assign(destination, *accumulate, source, span)?;
            }
            StatementKind::Ensure { place, sum } => self.ensure(place, sum, span)?,
            StatementKind::Require(condition, message) => self.require(condition, message)?,
            StatementKind::Print(pieces) => self.print(pieces, span)?,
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
            StatementKind::Stages(count) => self.stages(count, span)?,
            StatementKind::Sizes(range) => self.sizes(range, span)?,
            StatementKind::Hint(hint, value) => self.hint(*hint, value)?,
        }
        Ok(())
    }

    fn require(&mut self, condition: &Expression, pieces: &[Text]) -> Result<()> {
        if self.number(condition)? != 0 {
            return Ok(());
        }
        let mut message = self.text(pieces)?;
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
}
