//! The evaluator without a source. A program in another language runs the loops itself, and hands
//! over one statement at a time. It gets the same checks, limits and messages.

use super::Machine;
use super::buffers::{BufferId, View};
use super::header::within;
use super::value::{self, OPEN_END, Value, mismatch};
use crate::tree::{Definition, Dimension, Tree};
use msccl_compiler::{Code, CollectiveKind, Dataflow, Diagnostic, Hints, Span, limits};
use std::sync::LazyLock;

type Result<T> = std::result::Result<T, Diagnostic>;

static NO_STATEMENTS: LazyLock<Tree> = LazyLock::new(|| Tree {
    constants: Vec::new(),
    main: Definition::default(),
    imported: Vec::new(),
    routines: Vec::new(),
    variables: vec!["input".into(), "output".into()],
});

/// The settings that a source would state.
pub struct Declaration {
    pub collective: CollectiveKind,
    pub ranks: i64,
    pub chunks: i64,
    pub output_chunks: Option<i64>,
    pub root: Option<i64>,
    pub stages: i64,
    /// The least and the greatest size to serve.
    pub sizes: (i64, Option<i64>),
    pub span: Span,
}

/// A buffer, or chunks of it on one rank. It means something only to the recorder that gave it.
#[derive(Clone, Copy, Debug)]
pub struct BufferView(Extent);

#[derive(Clone, Copy, Debug)]
enum Extent {
    Buffer(BufferId),
    Chunks(View),
}

impl BufferView {
    pub const INPUT: BufferView = BufferView(Extent::Buffer(BufferId::INPUT));
    pub const OUTPUT: BufferView = BufferView(Extent::Buffer(BufferId::OUTPUT));

    fn view(self, span: Span) -> value::Result<View> {
        match self.0 {
            Extent::Buffer(id) => Err(mismatch("chunks", &Value::Buffer(id), span).into()),
            Extent::Chunks(view) => Ok(view),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Index {
    At(i64),
    /// The start, and the first position past the end.
    Range(i64, i64),
}

pub struct Recorder {
    machine: Machine<'static>,
    ranks: usize,
    span: Span,
}

impl Recorder {
    pub fn new(declaration: &Declaration) -> Result<Self> {
        let Declaration { ranks, span, .. } = *declaration;
        let machine = Machine::new(&NO_STATEMENTS, declaration.collective);
        let mut recorder = Recorder { machine, ranks: ranks as usize, span };
        recorder.at(span, |machine| machine.declare(declaration))?;
        Ok(recorder)
    }

    /// Runs one statement. What the evaluator blames on the algorithm's first line goes to ours.
    fn at<T>(
        &mut self,
        span: Span,
        statement: impl FnOnce(&mut Machine<'static>) -> value::Result<T>,
    ) -> Result<T> {
        statement(&mut self.machine).map_err(|fault| {
            let mut fault = fault.finish();
            fault
                .labels
                .iter_mut()
                .filter(|it| it.span == Span::NONE)
                .for_each(|it| it.span = span);
            fault
        })
    }

    pub fn scratch(&mut self, name: &str, lengths: &[i64], span: Span) -> Result<BufferView> {
        self.at(span, |machine| {
            let length =
                |&it| Ok(within("a length", (it, span), 0..=limits::CHUNKS.into())? as u32);
            let lengths = lengths.iter().map(length).collect::<value::Result<Vec<_>>>()?;
            Ok(BufferView(Extent::Buffer(machine.buffers(span)?.declare(name, &lengths, span)?)))
        })
    }

    /// The items along a place's first axis, which for a buffer are the ranks.
    pub fn length(&self, place: BufferView) -> usize {
        match place.0 {
            Extent::Buffer(_) => self.ranks,
            Extent::Chunks(view) => view.length() as usize,
        }
    }

    /// The place as the language writes it.
    pub fn name(&self, place: BufferView) -> String {
        match (place.0, &self.machine.buffers) {
            (Extent::Buffer(id), Some((buffers, _))) => buffers.buffer_name(id).to_owned(),
            (Extent::Buffer(_), None) => String::new(),
            (Extent::Chunks(view), _) => self.machine.name(view),
        }
    }

    pub fn index(&mut self, place: BufferView, index: Index, span: Span) -> Result<BufferView> {
        let index = match index {
            Index::At(position) => Value::Number(position),
            Index::Range(start, end) => Value::Range(start, end),
        };
        let view = self.at(span, |machine| match place.0 {
            Extent::Buffer(id) => machine.buffers(span)?.on_rank(id, &index, span),
            Extent::Chunks(view) => machine.buffers(span)?.index(view, &index, span),
        });
        Ok(BufferView(Extent::Chunks(view?)))
    }

    /// `destination` gets the sum of `terms`. `callers` led to this statement, outermost first.
    pub fn assign(
        &mut self,
        destination: BufferView,
        terms: &[BufferView],
        hints: Hints,
        (span, callers): (Span, &[Span]),
    ) -> Result<()> {
        self.at(span, |machine| {
            let place = destination.view(span)?;
            machine.check_writable(place, span)?;
            let sum = machine.sum_of(terms, span)?;
            (machine.hints, machine.callers) = (hints, callers.to_vec());
            machine.record((place, span), (&sum, span), span, span)
        })
    }

    pub fn ensure(&mut self, output: BufferView, terms: &[BufferView], span: Span) -> Result<()> {
        self.at(span, |machine| {
            machine.check_custom(span)?;
            let sum = machine.sum_of(terms, span)?;
            machine.postulate((output.view(span)?, span), (&sum, span), span)
        })
    }

    /// All that was recorded so far. More may follow.
    pub fn dataflow(&mut self, name: &str) -> Result<Dataflow> {
        let postcondition = self.machine.postcondition.clone();
        let mut dataflow = self.at(self.span, |machine| machine.finish(name))?;
        dataflow.header.span = self.span;
        self.machine.postcondition = postcondition;
        self.machine.assignments.clone_from(&dataflow.assignments);
        self.machine.calls.clone_from(&dataflow.calls);
        Ok(dataflow)
    }
}

impl Machine<'_> {
    fn declare(&mut self, declaration: &Declaration) -> value::Result<()> {
        let Declaration { collective, ranks, chunks, output_chunks, root, stages, sizes, span } =
            *declaration;
        let refuse = |message: String| {
            Err(Diagnostic::error(Code::Shape, message).label(span, "here").into())
        };
        if root.is_some() && !collective.is_rooted() {
            return refuse(format!("{collective} has no root"));
        }
        if output_chunks.is_some() && collective != CollectiveKind::Custom {
            return refuse(format!("the output's size follows from the input's in {collective}"));
        }
        let settings = &mut self.settings;
        settings.set(Dimension::Ranks, ranks, span)?;
        settings.set(Dimension::Chunks, chunks, span)?;
        settings.set(Dimension::Root, root.unwrap_or(0), span)?;
        output_chunks.into_iter().for_each(|it| settings.set_output_chunks(it, span));
        settings.set_sizes(sizes.0, sizes.1.map_or(OPEN_END, |it| it.saturating_add(1)), span)?;
        settings.stages =
            Some(within("`stages`", (stages, span), 1..=limits::STAGES.into())? as u8);
        self.buffers(span).map(drop)
    }

    fn sum_of(&mut self, terms: &[BufferView], span: Span) -> value::Result<Value> {
        terms.iter().try_fold(Value::Number(0), |sum, term| {
            self.add(sum, span, Value::Chunks(term.view(span)?), span)
        })
    }
}
