//! Turns one rank's work into steps, with the waits that keep its order where it matters.
//!
//! A step must follow the last writer of each chunk that it touches, and the readers since then of
//! each chunk that it writes. It waits for such a step only if its block does not already know,
//! through earlier waits, that the step has ended.

use super::Work;
use super::memory::Memory;
use crate::{Block, BlockId, Rank, Step, StepRef};
use smallvec::SmallVec;
use std::rc::Rc;

/// For each block, how many of its steps are known to have ended. Steps share a clock until the
/// next wait, so only waits cost more than a constant.
type Clock = Rc<Vec<u32>>;

#[derive(Clone, Default)]
struct Users {
    writer: Option<u32>,
    readers: SmallVec<[u32; 4]>,
}

pub(super) fn synchronise(
    work: Vec<Work>,
    homes: &[BlockId],
    memory: &Memory,
    rank: Rank,
) -> Vec<Block> {
    let mut blocks = empty_blocks(&work, homes);
    let mut clocks: Vec<Clock> = vec![Rc::new(vec![0; blocks.len()]); blocks.len()];
    let mut users = vec![Users::default(); memory.len()];
    let mut done: Vec<(StepRef, Clock)> = Vec::with_capacity(work.len());
    let mut earlier = Vec::new();
    for ((Work { transfer, span, .. }, &block), index) in work.into_iter().zip(homes).zip(0..) {
        for chunk in memory.reads(&transfer) {
            earlier.extend(users[chunk].writer);
            users[chunk].readers.push(index);
        }
        for chunk in memory.writes(&transfer) {
            earlier.extend(users[chunk].writer.replace(index));
            earlier.extend(users[chunk].readers.drain(..));
        }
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
