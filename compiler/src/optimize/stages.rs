//! Deals a rank's steps to blocks, so that they work on different tiles at once.
//!
//! A block takes all its steps on one tile before it starts the next tile, so a rank that has both an
//! early and a late step holds up a pipeline. *Stages* avoid that: the rank's steps are shared out in
//! order among several blocks. Each block takes a multiprocessor in every slice, and a call has few of
//! those. So a stage with most of the work gets several blocks, each with a part of its transfers.

use crate::Transfer;

/// A call's blocks can make many slices of few blocks, or few slices of many. Any division whose busiest
/// block is within this factor of the best one's counts as equally fast. Of those we take the one with the
/// fewest blocks in a slice, since they wait for each other. Across a network we take the one with
/// the fewest slices instead, since each slice sends its own messages and a network needs long ones.
const TOLERANCE: f64 = 1.1;

/// How the staged and direct forms spread a rank's steps over blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stages {
    /// The most stages.
    pub most: u8,
    /// The blocks that all slices of a call may have together. With none, each stage is one block.
    pub budget: u32,
    /// Whether any message crosses a network.
    pub crosses_network: bool,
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
            f64::from(heaviest.max().unwrap_or(0)) / (budget / (blocks + waiting)) as f64
        };
        let by_slices = (1..=budget / (fewest + waiting).max(1)).map(|it| budget / it - waiting);
        let times = Vec::from_iter(by_slices.map(|blocks| (blocks, time(blocks))));
        let least = times.iter().map(|it| it.1).fold(f64::INFINITY, f64::min);
        let chosen = match self.crosses_network {
            true => times.iter().find(|it| it.1 <= TOLERANCE * least),
            false => times.iter().rfind(|it| it.1 <= TOLERANCE * least),
        };
        let blocks = chosen.map_or(fewest, |it| it.0);
        ranks.iter().map(|stages| assign(stages, blocks)).collect()
    }

    fn of_rank(self, steps: &Loads) -> Vec<Stage<'_>> {
        let count = steps.len().min(self.most.into());
        let start = |stage: usize| (stage * steps.len()).div_ceil(count);
        let spare = if self.most > 1 { (self.budget as usize).saturating_sub(count) } else { 0 };
        (0..count).map(|it| Stage::new(&steps[start(it)..start(it + 1)], 1 + spare)).collect()
    }
}

/// Steps that share their blocks. Each step's transfers are spread in order over the same *columns*, and
/// a block takes neighbouring columns, since transfers for one peer cross the network as one message.
struct Stage<'a> {
    steps: &'a [Vec<u32>],
    /// The load of all columns before each one, and then the total.
    sums: Vec<u32>,
    /// The load of its busiest block if it has one block, if it has two, and so on.
    busiest: Vec<u32>,
}

impl<'a> Stage<'a> {
    fn new(steps: &'a [Vec<u32>], most_blocks: usize) -> Self {
        let columns = steps.iter().map(Vec::len).max().unwrap_or(1);
        let mut sums = vec![0; columns + 1];
        for step in steps {
            (0..step.len()).for_each(|it| sums[1 + it * columns / step.len()] += step[it]);
        }
        let heaviest = sums.iter().copied().max().unwrap_or(0);
        (0..columns).for_each(|it| sums[it + 1] += sums[it]);
        let mut stage = Stage { steps, busiest: vec![sums[columns]], sums };
        for blocks in 2..=most_blocks.min(columns) {
            let mut loads = heaviest..stage.busiest[blocks - 2];
            while !loads.is_empty() {
                let load = loads.start.midpoint(loads.end);
                let fits = stage.ends(load).nth(blocks).is_none();
                loads = if fits { loads.start..load } else { load + 1..loads.end };
            }
            stage.busiest.push(loads.start);
        }
        stage
    }

    /// The column before which each block ends, if each takes as many as `load` allows.
    fn ends(&self, load: u32) -> impl Iterator<Item = usize> {
        let next = move |&start: &usize| {
            let end = self.sums.partition_point(|&it| it <= self.sums[start] + load) - 1;
            (end > start).then_some(end)
        };
        std::iter::successors(next(&0), next)
    }
}

/// Gives more blocks to the busiest stage, for as long as that lightens it and there are `blocks`.
/// The result is the load of each stage's busiest block.
fn widen(stages: &[Stage<'_>], blocks: usize) -> Vec<u32> {
    let (mut loads, mut spare) =
        (Vec::from_iter(stages.iter().map(|it| &it.busiest[..])), blocks - stages.len());
    while let Some(busiest) = loads.iter_mut().max_by_key(|it| it[0]) {
        match busiest.iter().position(|&it| it < busiest[0]) {
            Some(needed) if needed <= spare => {
                (*busiest, spare) = (&busiest[needed..], spare - needed);
            }
            _ => break,
        }
    }
    loads.iter().map(|it| it[0]).collect()
}

fn assign(stages: &[Stage<'_>], blocks: usize) -> Dealt {
    let (mut dealt, mut first) = (Dealt::new(), 0);
    for (stage, load) in stages.iter().zip(widen(stages, blocks)) {
        let (ends, columns) = (Vec::from_iter(stage.ends(load)), stage.sums.len() - 1);
        for step in stage.steps {
            let column = |transfer| transfer * columns / step.len();
            let block = |transfer| first + ends.partition_point(|&end| end <= column(transfer));
            dealt.push((0..step.len()).map(block).collect());
        }
        first += ends.len();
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
            let dealt = Stages { most, budget, crosses_network: false }.deal(&steps, 0).remove(0);
            Vec::from_iter(dealt.iter().map(|it| it[0]..=it[it.len() - 1]))
        };
        assert_eq!(blocks_of(64, 16), [0..=0, 1..=1, 2..=3]);
        assert_eq!(blocks_of(64, 0), [0..=0, 1..=1, 2..=2]);
        assert_eq!(blocks_of(2, 2), [0..=0, 0..=0, 1..=1]);
        assert_eq!(blocks_of(1, 16), [0..=0, 0..=0, 0..=0]);
    }

    #[test]
    fn across_a_network_an_equally_good_deal_has_fewer_slices() {
        let steps = [vec![vec![3; 8], vec![3; 8]]];
        let blocks = |crosses_network| {
            1 + Stages { most: 64, budget: 16, crosses_network }.deal(&steps, 0)[0][1][7]
        };
        assert_eq!([false, true].map(blocks), [2, 16]);
    }

    #[test]
    fn a_step_is_cut_by_the_load_of_its_transfers() {
        let steps = [vec![vec![18], [vec![17], vec![3; 12]].concat()]];
        let dealt =
            Stages { most: 64, budget: 4, crosses_network: false }.deal(&steps, 0).remove(0);
        assert_eq!(dealt[1], [vec![1], vec![2; 6], vec![3; 6]].concat());
    }
}
