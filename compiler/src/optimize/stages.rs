//! Deals a rank's steps to blocks, so that they work on different tiles at once.
//!
//! A block takes all its steps on one tile before it starts the next tile, so a rank that has both an
//! early and a late step holds up a pipeline. *Stages* avoid that: the rank's steps are shared out in
//! order among several blocks. Each block takes a multiprocessor in every slice, and a call has few of
//! those. So a stage with most of the work gets several blocks, each with a part of its transfers.

use crate::Transfer;
use std::ops::Range;

/// More blocks mean more waits and smaller messages, so they must gain this much.
const LEAST_GAIN: f64 = 1.1;

/// How the staged and direct forms spread a rank's steps over blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stages {
    /// The most stages.
    pub most: u8,
    /// The blocks that all slices of a call may have together. With none, each stage is one block.
    pub budget: u32,
}

/// A multiprocessor stores at half the rate at which it loads.
pub(super) fn load_of(transfer: &Transfer) -> u32 {
    (transfer.sources.len() + 2 * transfer.destinations.len()) as u32
}

/// For each step of a rank, the load of each of its transfers.
pub(super) type Loads = Vec<Vec<u32>>;

/// For each step of a rank, the block of each of its transfers, in rising order.
pub(super) type Dealt = Vec<Vec<usize>>;

impl Stages {
    /// `waiting` is the blocks that a rank has besides, which move nothing.
    pub(super) fn deal(self, ranks: &[Loads], waiting: usize) -> Vec<Dealt> {
        let ranks: Vec<_> = ranks.iter().map(|steps| self.of_rank(steps)).collect();
        let fewest = ranks.iter().map(Vec::len).max().unwrap_or(0);
        let budget = if fewest > 1 { self.budget as usize } else { 0 };
        let time = |blocks: usize| {
            let heaviest = ranks.iter().flat_map(|stages| widen(stages, blocks));
            heaviest.map(|it| it.load()).fold(0.0, f64::max) / (budget / (blocks + waiting)) as f64
        };
        let mut blocks = fewest;
        for slices in (1..=budget / (fewest + waiting).max(1)).rev() {
            let more = budget / slices - waiting;
            if more > blocks && LEAST_GAIN * time(more) < time(blocks) {
                blocks = more;
            }
        }
        ranks.iter().map(|stages| assign(&widen(stages, blocks))).collect()
    }

    fn of_rank(self, steps: &Loads) -> Vec<Stage<'_>> {
        let count = steps.len().min(self.most.into());
        let start = |stage: usize| (stage * steps.len()).div_ceil(count);
        (0..count).map(|stage| Stage::new(&steps[start(stage)..start(stage + 1)])).collect()
    }
}

#[derive(Clone, Copy)]
struct Stage<'a> {
    steps: &'a [Vec<u32>],
    total: u32,
    /// The most transfers in one step.
    width: usize,
    blocks: usize,
}

impl<'a> Stage<'a> {
    fn new(steps: &'a [Vec<u32>]) -> Self {
        let width = steps.iter().map(Vec::len).max().unwrap_or(1);
        Stage { steps, total: steps.iter().flatten().sum(), width, blocks: 1 }
    }

    /// About the load of its busiest block.
    fn load(&self) -> f64 {
        f64::from(self.total) * self.width.div_ceil(self.blocks) as f64 / self.width as f64
    }
}

/// Gives one more block to the busiest stage, for as long as that lightens it and there are `blocks`.
fn widen<'a>(stages: &[Stage<'a>], blocks: usize) -> Vec<Stage<'a>> {
    let (mut stages, mut spare) = (stages.to_vec(), blocks.saturating_sub(stages.len()));
    while let Some(busiest) = stages.iter_mut().max_by(|a, b| a.load().total_cmp(&b.load())) {
        let each = busiest.width.div_ceil(busiest.blocks);
        let needed = busiest.width.div_ceil((each - 1).max(1)) - busiest.blocks;
        if needed == 0 || needed > spare {
            break;
        }
        (busiest.blocks, spare) = (busiest.blocks + needed, spare - needed);
    }
    stages
}

/// Neighbouring transfers stay together, since those for one peer cross the network as one message.
fn assign(stages: &[Stage<'_>]) -> Dealt {
    let (mut dealt, mut own): (Dealt, Range<usize>) = Default::default();
    for stage in stages {
        own = own.end..own.end + stage.blocks;
        for step in stage.steps {
            let block = |transfer| own.start + transfer * stage.blocks / step.len();
            dealt.push((0..step.len()).map(block).collect());
        }
    }
    dealt
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_busiest_stage_gets_the_spare_blocks() {
        let steps = [vec![vec![9], vec![9], vec![2; 14]]];
        let blocks_of = |most, budget| {
            let dealt = Stages { most, budget }.deal(&steps, 0).remove(0);
            Vec::from_iter(dealt.iter().map(|it| it[0]..=it[it.len() - 1]))
        };
        assert_eq!(blocks_of(64, 16), [0..=0, 1..=1, 2..=3]);
        assert_eq!(blocks_of(64, 0), [0..=0, 1..=1, 2..=2]);
        assert_eq!(blocks_of(2, 2), [0..=0, 0..=0, 1..=1]);
        assert_eq!(blocks_of(1, 16), [0..=0, 0..=0, 0..=0]);
    }
}
