//! Gives one rank's work its final places in memory.
//!
//! The order was made for separate buffers. In place, an input that is read after the output over
//! it was written is saved to scratch first, and read from there; nothing else is staged. Scratch
//! is then packed: chunks that no step touches go, and a stretch that has served is used again.

use super::{Lane, Work, local_slots, overlap};
use crate::{Buffer, Operand, Placement, Rank, Shape, Slot, Transfer};
use rustc_hash::FxHashMap;
use smallvec::smallvec;
use std::collections::VecDeque;
use std::ops::Range;

/// Numbers one rank's chunks, with one number for two names of the same memory.
pub(super) struct Memory {
    /// The number of each buffer's first chunk.
    starts: [usize; 3],
    pub scratch_chunks: u32,
}

impl Memory {
    fn new(shape: &Shape, placement: Placement, rank: Rank) -> Self {
        let (input, output) = (shape.input_chunks(rank), shape.output_chunks(rank));
        let start = |buffer| {
            let first = shape.canonical(placement, Slot { rank, buffer, offset: 0 });
            (first.offset + [0, input, input + output][first.buffer as usize]) as usize
        };
        Memory {
            starts: [Buffer::Input, Buffer::Output, Buffer::Scratch].map(start),
            scratch_chunks: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.starts[Buffer::Scratch as usize] + self.scratch_chunks as usize
    }

    fn range(&self, slot: Slot, count: u32) -> Range<usize> {
        let start = self.starts[slot.buffer as usize] + slot.offset as usize;
        start..start + count as usize
    }

    pub fn reads(&self, transfer: &Transfer) -> impl Iterator<Item = usize> {
        local_slots(&transfer.sources).flat_map(|slot| self.range(slot, transfer.count))
    }

    pub fn writes(&self, transfer: &Transfer) -> impl Iterator<Item = usize> {
        local_slots(&transfer.destinations).flat_map(|slot| self.range(slot, transfer.count))
    }
}

pub(super) fn place(
    work: &mut Vec<Work>,
    shape: &Shape,
    placement: Placement,
    rank: Rank,
) -> Memory {
    if placement == Placement::InPlace {
        save_inputs(work, shape, rank);
    }
    Memory { scratch_chunks: pack_scratch(work), ..Memory::new(shape, placement, rank) }
}

fn slots_in(buffer: Buffer, transfer: &mut Transfer) -> impl Iterator<Item = &mut Slot> {
    let operands = transfer.sources.iter_mut().chain(&mut transfer.destinations);
    operands.filter_map(move |operand| match operand {
        Operand::Chunks(slot) if slot.buffer == buffer => Some(slot),
        _ => None,
    })
}

/// The scratch that each step touches, with the step's position.
fn scratch_ranges(work: &[Work]) -> impl Iterator<Item = (Range<u32>, usize)> {
    work.iter().enumerate().flat_map(|(index, Work { transfer, .. })| {
        let slots = local_slots(&transfer.sources).chain(local_slots(&transfer.destinations));
        let scratch = slots.filter(|slot| slot.buffer == Buffer::Scratch);
        scratch.map(move |slot| (slot.offset..slot.offset + transfer.count, index))
    })
}

fn save_inputs(work: &mut Vec<Work>, shape: &Shape, rank: Rank) {
    let memory = |slot| shape.canonical(Placement::InPlace, slot);
    let destination = |it: &Work| local_slots(&it.transfer.destinations).next();
    // The saved chunks keep the input's layout, so that a range of them is still a range.
    let offset = scratch_ranges(work).map(|(range, _)| range.end).max().unwrap_or(0);
    let shelf = Slot { rank, buffer: Buffer::Scratch, offset };
    // Such writes must not reach the output, so the whole input moves to scratch.
    let writes_input = work.iter().filter_map(destination).any(|it| it.buffer == Buffer::Input);
    let chunks = shape.input_chunks(rank).max(shape.output_chunks(rank)) as usize;
    let (mut overwritten, mut saved) = (vec![writes_input; chunks], vec![false; chunks]);
    let range = |slot: Slot, count| slot.offset as usize..(slot.offset + count) as usize;

    let mut saves = Vec::new();
    for it in work.iter_mut() {
        let Transfer { count, attribution, .. } = it.transfer;
        let written = destination(it).filter(|slot| slot.buffer == Buffer::Output).map(memory);
        for input in slots_in(Buffer::Input, &mut it.transfer) {
            let place = memory(*input);
            let is_shifted = written.is_some_and(|to| to != place && overlap(to, place, count));
            if !is_shifted && !overwritten[range(place, count)].contains(&true) {
                continue;
            }
            let mut first = *input;
            for run in saved[range(*input, count)].chunk_by_mut(|a, b| a == b) {
                if !run[0] {
                    let transfer = Transfer {
                        sources: smallvec![Operand::Chunks(first)],
                        destinations: smallvec![Operand::Chunks(shelf.plus(first.offset))],
                        count: run.len() as u32,
                        attribution,
                    };
                    let lane = Lane { block: None, ..it.lane };
                    saves.push(Work { transfer, round: 0, lane, span: it.span });
                    run.fill(true);
                }
                first = first.plus(run.len() as u32);
            }
            *input = shelf.plus(input.offset);
        }
        if let Some(place) = written {
            overwritten[range(place, count)].fill(true);
        }
    }
    work.splice(..0, saves);
}

/// Chunks of scratch that must stay together because steps take them together.
struct Stretch {
    chunks: Range<u32>,
    /// The first and last steps that touch it.
    first: usize,
    last: usize,
    /// Where it starts once packed.
    offset: u32,
}

/// Returns the chunks of scratch that the work needs.
fn pack_scratch(work: &mut [Work]) -> u32 {
    let mut stretches: Vec<_> = scratch_ranges(work)
        .map(|(chunks, step)| Stretch { chunks, first: step, last: step, offset: 0 })
        .collect();
    stretches.sort_unstable_by_key(|it| it.chunks.start);
    stretches.dedup_by(|next, kept| {
        let joins = next.chunks.start < kept.chunks.end;
        if joins {
            kept.chunks.end = kept.chunks.end.max(next.chunks.end);
            (kept.first, kept.last) = (kept.first.min(next.first), kept.last.max(next.last));
        }
        joins
    });
    let chunks = allocate(&mut stretches, work);
    for slot in work.iter_mut().flat_map(|it| slots_in(Buffer::Scratch, &mut it.transfer)) {
        let stretch = &stretches[stretches.partition_point(|it| it.chunks.end <= slot.offset)];
        slot.offset = stretch.offset + (slot.offset - stretch.chunks.start);
    }
    chunks
}

/// Reuse makes a step wait for the last user. So that it holds up nothing that could run side by
/// side, a stretch passes only to a later round of the same instance.
fn allocate(stretches: &mut [Stretch], work: &[Work]) -> u32 {
    let by = |key: fn(&Stretch) -> usize| {
        let mut order = Vec::from_iter(0..stretches.len());
        order.sort_by_key(|&index| work[key(&stretches[index])].round);
        order.into_iter().peekable()
    };
    let (by_first, mut by_last) = (by(|it| it.first), by(|it| it.last));
    let kind = |it: &Stretch| (it.chunks.len(), work[it.first].lane.instance);
    let mut free: FxHashMap<_, VecDeque<u32>> = FxHashMap::default();
    let mut chunks = 0;
    for index in by_first {
        let round = work[stretches[index].first].round;
        while let Some(done) = by_last.next_if(|&it| work[stretches[it].last].round < round) {
            free.entry(kind(&stretches[done])).or_default().push_back(stretches[done].offset);
        }
        let stretch = &mut stretches[index];
        let reused = free.get_mut(&kind(stretch)).and_then(VecDeque::pop_front);
        stretch.offset = reused.unwrap_or(chunks);
        chunks = chunks.max(stretch.offset + stretch.chunks.len() as u32);
    }
    chunks
}
