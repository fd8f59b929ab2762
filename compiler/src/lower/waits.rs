//! Turns one rank's work into steps, with the waits that keep its order where it matters.
//!
//! A step must follow the last writer of each chunk that it touches, and the readers since then of
//! each chunk that it writes. It waits for such a step only if its block does not already know,
//! through earlier waits, that the step has ended.

use super::Work;
use super::memory::Memory;
use crate::{Block, BlockId, Rank, Step, StepRef, Transfer};
use smallvec::SmallVec;
use std::rc::Rc;

/// For each block, how many of its steps are known to have ended. Steps share a clock until the
/// next wait, so only waits cost more than a constant.
type Clock = Rc<Vec<u32>>;

/// Each chunk's last write and the reads since, as lists that end with the write.
struct Hazards {
    /// By chunk, its list's entries for the newest access and for the write. Zero is none.
    chunks: Vec<[u32; 2]>,
    /// A piece of work, and the next entry.
    entries: Vec<(u32, u32)>,
}

impl Hazards {
    /// Records the accesses of piece `index`, and adds to `earlier` the pieces that it must follow.
    fn record(&mut self, index: u32, transfer: &Transfer, memory: &Memory, earlier: &mut Vec<u32>) {
        for chunk in memory.reads(transfer) {
            let [newest, write] = self.chunks[chunk];
            earlier.extend((write != 0).then(|| self.entries[write as usize].0));
            self.chunks[chunk][0] = self.entries.len() as u32;
            self.entries.push((index, newest));
        }
        let write = self.entries.len() as u32;
        self.entries.push((index, 0));
        for chunk in memory.writes(transfer) {
            let [mut entry, _] = std::mem::replace(&mut self.chunks[chunk], [write; 2]);
            while entry != 0 {
                let (other, next) = self.entries[entry as usize];
                earlier.push(other);
                entry = next;
            }
        }
    }
}

pub(super) fn synchronise(
    work: Vec<Work>,
    homes: &[BlockId],
    memory: &Memory,
    rank: Rank,
) -> Vec<Block> {
    let mut blocks = empty_blocks(&work, homes);
    let start: Clock = Rc::new(vec![0; blocks.len()]);
    let mut clocks = vec![start; blocks.len()];
    let mut hazards = Hazards { chunks: vec![[0; 2]; memory.len()], entries: vec![(0, 0)] };
    let mut done: Vec<(StepRef, Clock)> = Vec::with_capacity(work.len());
    let mut earlier = Vec::new();
    for ((Work { transfer, span, .. }, &block), index) in work.into_iter().zip(homes).zip(0..) {
        hazards.record(index, &transfer, memory, &mut earlier);
        earlier.retain(|&other| homes[other as usize] != block);
        earlier.sort_unstable();

        let clock = &mut clocks[block.index()];
        let mut waits = SmallVec::<[StepRef; 2]>::new();
        // Newest first, since only a newer step can vouch for an older one.
        for other in earlier.drain(..).rev() {
            let (awaited, known) = &done[other as usize];
            if clock[awaited.block.index()] <= awaited.step {
                let clock = Rc::make_mut(clock);
                clock.iter_mut().zip(known.iter()).for_each(|(own, &it)| *own = it.max(*own));
                clock[awaited.block.index()] = awaited.step + 1;
                waits.push(*awaited);
            }
        }
        waits.sort_unstable();
        let steps = &mut blocks[block.index()].steps;
        done.push((StepRef { rank, block, step: steps.len() as u32 }, Rc::clone(clock)));
        steps.push(Step { waits, transfers: SmallVec::from_buf([transfer]), span });
    }
    blocks
}

/// Blocks with exactly the room that their steps need, since steps are most of a plan's memory.
fn empty_blocks(work: &[Work], homes: &[BlockId]) -> Vec<Block> {
    let count = homes.iter().max().map_or(0, |last| last.index() + 1);
    let mut blocks = vec![Block::default(); count];
    let mut sizes = vec![0; count];
    for (it, home) in work.iter().zip(homes).rev() {
        blocks[home.index()].span = it.span;
        sizes[home.index()] += 1;
    }
    blocks.iter_mut().zip(sizes).for_each(|(block, size)| block.steps.reserve_exact(size));
    blocks
}
