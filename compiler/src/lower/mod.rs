//! Lowering: from the author's list of assignments to blocks of steps.
//!
//! The first passes rewrite the list and keep its sequential reading: [`simplify`] removes copies,
//! [`merge`] joins neighbours, [`split`] cuts sums into the shapes that steps have, and
//! [`instances`] cuts chunks into parts. [`order`] then puts all sends, receives and local work in
//! one order that respects every hazard of that reading. From there each rank is lowered alone:
//! [`memory`] resolves aliasing and packs scratch, [`blocks`] deals out the work, and [`waits`]
//! keeps the order wherever two blocks touch one chunk.
//!
//! Every block runs its steps in the one order, and every wait and message points back in it, so
//! no assignment of work to blocks can deadlock. Nothing here is trusted: the verifier judges the
//! result. Time and memory grow with the chunks that the assignments read and write.

mod blocks;
mod check;
mod chunk_map;
mod hints;
mod instances;
mod local_work;
mod memory;
mod merge;
mod order;
mod replicate;
mod simplify;
mod split;
mod waits;

pub use replicate::replicate;

use crate::attribution::{Recorder, Set};
use crate::{
    Attributions, Channel, Dataflow, Diagnostic, Operand, Placement, Program, Rank, RankProgram,
    Slot, Span, Transfer, parallel,
};
use smallvec::SmallVec;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LowerOptions {
    /// Cuts each chunk in this many parts, each with blocks and channels of its own. It multiplies
    /// the instance hints.
    pub instances: u16,
    /// The most blocks on one rank. A rank with more peers than that gets blocks with several
    /// connections each way, which MSCCL XML cannot express.
    pub block_budget: usize,
}

impl Default for LowerOptions {
    fn default() -> Self {
        // One block for each multiprocessor of an H100, which has 132, in round figures.
        LowerOptions { instances: 1, block_budget: 128 }
    }
}

/// Makes a program for one placement that computes what the assignments do when read in order.
///
/// Whether that is the collective's result is for the verifier to say.
pub fn lower(
    dataflow: &Dataflow,
    placement: Placement,
    options: &LowerOptions,
) -> Result<Program, Vec<Diagnostic>> {
    let parts = check::check(dataflow, options)?;
    let shape = &dataflow.header.shape;

    let mut recorder = Recorder::extending(&Attributions::default());
    let mut moves = hints::moves(dataflow, options.instances, &mut recorder);
    simplify::simplify(&mut moves, shape, placement, &mut recorder);
    merge::merge(&mut moves, &mut recorder);
    let moves = split::split(moves, shape, placement);
    check::size(dataflow, &moves, parts)?;
    let moves = instances::cut(moves, parts);
    let shape = instances::scale_shape(shape, parts);
    let owners = hints::owners(&moves)?;
    let order = order::Order::new(&moves, &owners, shape.ranks);

    let span = dataflow.header.span;
    let mut ranks = Vec::with_capacity(shape.ranks);
    for rank in shape.all_ranks() {
        let mut work = order.work(rank, &moves, &mut recorder);
        let memory = memory::place(&mut work, &shape, placement, rank);
        let homes = blocks::assign(&work, &memory, options.block_budget)?;
        let blocks = waits::synchronise(work, &homes, &memory, rank);
        ranks.push(RankProgram { scratch_chunks: memory.scratch_chunks, blocks, span });
    }
    let header = dataflow.header.rechunked(shape);
    Ok(Program { header, placements: vec![placement], ranks, attributions: recorder.finish() })
}

/// As [`lower`], for several placements at the same time.
pub fn lower_each(
    dataflow: &Dataflow,
    placements: &[Placement],
    options: &LowerOptions,
) -> Result<Vec<Program>, Vec<Diagnostic>> {
    parallel::map(placements, |&it| lower(dataflow, it, options)).into_iter().collect()
}

/// An assignment with its hints settled.
#[derive(Clone, Debug)]
struct Move {
    destination: Slot,
    sources: SmallVec<[Slot; 2]>,
    count: u32,
    lane: Lane,
    span: Span,
    /// The statement at `span`, with each chain of calls that ran it.
    statements: Set,
    /// The statements whose copies were dropped in favour of this move.
    absorbed: Set,
}

/// Where a move runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Lane {
    channel: Channel,
    /// The author's number for the block.
    block: Option<u16>,
    instances: u16,
    /// Which of the instances this is, once the move has been cut.
    instance: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Connection {
    from: Rank,
    to: Rank,
    channel: Channel,
}

impl Move {
    /// The statements that count for whichever move takes this one's place.
    fn all_statements(&self, recorder: &mut Recorder) -> Set {
        let mut all = self.statements;
        recorder.add(&mut all, self.absorbed);
        all
    }

    fn is_remote(&self, source: Slot) -> bool {
        source.rank != self.destination.rank
    }

    fn remote_sources(&self) -> impl Iterator<Item = Slot> {
        self.sources.iter().copied().filter(|&source| self.is_remote(source))
    }

    /// The source of a copy within one rank.
    fn local_copy(&self) -> Option<Slot> {
        match self.sources[..] {
            [source] if !self.is_remote(source) => Some(source),
            _ => None,
        }
    }

    /// The connection of a split move's one message.
    fn connection(&self) -> Option<Connection> {
        let from = self.remote_sources().next()?.rank;
        Some(Connection { from, to: self.destination.rank, channel: self.lane.channel })
    }

    fn slots(&self) -> impl Iterator<Item = Slot> {
        self.sources.iter().copied().chain([self.destination])
    }
}

/// A step of one rank that has no block and no waits yet.
#[derive(Clone, Debug)]
struct Work {
    transfer: Transfer,
    /// The round of the global order. A message sent in one round is received in the next.
    round: u32,
    lane: Lane,
    span: Span,
}

fn local_slots(operands: &[Operand]) -> impl Iterator<Item = Slot> {
    operands.iter().filter_map(|operand| match *operand {
        Operand::Chunks(slot) => Some(slot),
        Operand::Link { .. } => None,
    })
}

/// Whether `count` chunks from each slot on have any in common.
fn overlap(a: Slot, b: Slot, count: u32) -> bool {
    (a.rank, a.buffer) == (b.rank, b.buffer) && a.offset.abs_diff(b.offset) < count
}
