//! Cuts each move into pieces that one step can finish: a message, a message plus one local
//! operand, or a sum of local operands. Every sum keeps its order, from left to right.
//!
//! A sum of up to two messages adds each as it arrives. More would queue behind one another, so
//! they arrive side by side in scratch and one step adds them all. Scratch is taken fresh each
//! time, and packed later.

use super::chunk_map::{ChunkMap, Extents};
use super::{Lane, Move, overlap};
use crate::{Buffer, Placement, Shape, Slot};
use smallvec::{SmallVec, smallvec};

pub(super) fn split(moves: Vec<Move>, shape: &Shape, placement: Placement) -> Vec<Move> {
    if moves.iter().all(is_one_step) {
        return moves;
    }
    let mut scratch = vec![0; shape.ranks];
    for it in moves.iter().filter(|it| it.destination.buffer == Buffer::Scratch) {
        let end = &mut scratch[it.destination.rank.index()];
        *end = (it.destination.offset + it.count).max(*end);
    }
    let memory = |slot| shape.canonical(placement, slot);
    let ranges = moves.iter().flat_map(|it| it.slots().map(|slot| (memory(slot), it.count)));
    let extents = Extents::covering(ranges);
    let mut is_sent = extents.map(false);
    for it in &moves {
        for input in it.remote_sources().filter(|source| source.buffer == Buffer::Input) {
            is_sent.get_mut(memory(input), it.count).fill(true);
        }
    }
    let mut splitter = Splitter { shape, placement, is_sent, scratch, pieces: Vec::new() };
    moves.into_iter().for_each(|it| splitter.split(it));
    splitter.pieces
}

/// Whether writing the destination would destroy part of `source` before it is read.
fn is_shifted(it: &Move, source: Slot) -> bool {
    source != it.destination && overlap(source, it.destination, it.count)
}

fn is_one_step(it: &Move) -> bool {
    let fits = match it.remote_sources().count() {
        0 => true,
        1 => it.sources.len() <= 2,
        _ => false,
    };
    fits && !it.sources.iter().any(|&source| is_shifted(it, source))
}

struct Splitter<'a> {
    shape: &'a Shape,
    placement: Placement,
    /// The memory of inputs that go to other ranks.
    is_sent: ChunkMap<'a, bool>,
    /// Each rank's first unused chunk of scratch.
    scratch: Vec<u32>,
    pieces: Vec<Move>,
}

impl Splitter<'_> {
    fn split(&mut self, mut it: Move) {
        let messages = it.remote_sources().count();
        let stages_messages = messages > 2 || (messages == 2 && it.lane.block.is_some());
        for index in 0..it.sources.len() {
            let source = it.sources[index];
            if is_shifted(&it, source) {
                it.sources[index] = self.stage(&it, source, it.lane);
            } else if stages_messages && it.is_remote(source) {
                it.sources[index] = self.stage(&it, source, Lane { block: None, ..it.lane });
            }
        }
        if is_one_step(&it) { self.pieces.push(it) } else { self.accumulate(&it) }
    }

    fn fresh(&mut self, it: &Move) -> Slot {
        let rank = it.destination.rank;
        let offset = self.scratch[rank.index()];
        self.scratch[rank.index()] += it.count;
        Slot { rank, buffer: Buffer::Scratch, offset }
    }

    fn stage(&mut self, it: &Move, source: Slot, lane: Lane) -> Slot {
        let destination = self.fresh(it);
        self.pieces.push(Move { destination, sources: smallvec![source], lane, ..*it });
        destination
    }

    fn accumulate(&mut self, it: &Move) {
        let first = piece_len(it, &it.sources);
        let mut rest = &it.sources[first..];
        let sum =
            if self.can_sum_in_destination(it, rest) { it.destination } else { self.fresh(it) };
        let mut sources = SmallVec::from_slice(&it.sources[..first]);
        while let Some(&next) = rest.first() {
            self.pieces.push(Move { destination: sum, sources, ..*it });
            let locals = rest.iter().take_while(|&&source| !it.is_remote(source)).count();
            let taken = if it.is_remote(next) { 1 } else { locals };
            sources = [sum].iter().chain(&rest[..taken]).copied().collect();
            rest = &rest[taken..];
        }
        self.pieces.push(Move { sources, ..*it });
    }

    /// Whether a partial sum in the destination spares the `later` operands and, in place, an
    /// input that may not have been sent yet.
    fn can_sum_in_destination(&self, it: &Move, later: &[Slot]) -> bool {
        let memory = |slot| self.shape.canonical(self.placement, slot);
        let destination = memory(it.destination);
        !self.is_sent.max(destination, it.count)
            && !later.iter().any(|&source| overlap(memory(source), destination, it.count))
    }
}

/// How many operands at the start of a sum one step can take.
fn piece_len(it: &Move, sources: &[Slot]) -> usize {
    match sources.iter().take_while(|&&source| !it.is_remote(source)).count() {
        0 if it.is_remote(sources[1]) => 1,
        0 | 1 => 2,
        locals => locals,
    }
}
