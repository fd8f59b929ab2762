//! Evens out each hop of the trees, for calls too small to pipeline.
//!
//! Such a call takes its hops one after another, each at the pace of its busiest link. The search
//! shares a shorter total out among the hops at random, near what each takes now, and negotiates the
//! trees into the rooms that this gives each hop. It keeps whatever is best on the way.

use super::{Forest, Layout, NO_EDGE, is_within};
use crate::congestion::Congestion;
use crate::demand::room;
use crate::effort::Effort;
use crate::network::{Direction, EdgeId, Network};
use fastrand::Rng;

/// Passes without a new lowest excess, after which a sharing is given up.
const PATIENCE: usize = 25;
/// Sharings in a row that may gain nothing.
const FAILURES: usize = 24;
/// How often one sharing is tried.
const REPEATS: usize = 2;
/// A rank whose chunk has room moves in one pass of this many, since that may make way for others.
const IDLE_MOVES: usize = 6;
/// Draws to find a sharing that the cuts allow.
const DRAWS: usize = 200;

/// An edge that carries a chunk at a hop.
type Send = (usize, EdgeId);

pub(crate) struct Rounds<'a> {
    /// The network that the trees span, and the same with each edge loading its own route.
    pub network: &'a Network,
    pub outward: &'a Network,
    /// The most edges from a root to a leaf.
    pub depth: usize,
    /// No total is shorter than this.
    pub least: f64,
    /// Whether the cuts have room for all chunks in hops of these times.
    pub allows: &'a dyn Fn(&[f64]) -> bool,
}

impl Rounds<'_> {
    /// The best of up to `descents` searches from `start`, each of which may end in a dead end.
    pub fn shorten(&self, start: &Forest, descents: u64, effort: &mut Effort) -> Forest {
        let mut best = self.descend(start.clone(), 0, effort);
        for seed in 1..descents {
            if best.0 > self.least * (1.0 + 1e-9) {
                let other = self.descend(start.clone(), seed, effort);
                best = if other.0 < best.0 { other } else { best };
            }
        }
        best.1
    }

    /// Gives the sum of the hops' times with the trees.
    fn descend(&self, forest: Forest, seed: u64, effort: &mut Effort) -> (f64, Forest) {
        let mut rng = Rng::with_seed(seed);
        let mut best = (self.peaks(&forest).iter().sum::<f64>(), forest);
        let (mut failures, mut tried) = (0, Vec::new());
        while failures < FAILURES && best.0 > self.least * (1.0 + 1e-9) && !effort.is_spent() {
            let (before, peaks) = (best.0, self.peaks(&best.1));
            let mut draws = (0..DRAWS).map(|_| self.draw(&peaks, &mut rng));
            let is_fresh =
                |times: &Vec<f64>| tried.iter().filter(|it| *it == times).count() < REPEATS;
            let Some(times) = draws.find(|it| is_fresh(it) && (self.allows)(it)) else { break };
            self.negotiate(&mut best, &times, &mut rng, effort);
            tried.push(times);
            failures = if best.0 < before { 0 } else { failures + 1 };
        }
        best
    }

    /// By hop, then link.
    fn loads(&self, forest: &Forest) -> Vec<Vec<u32>> {
        let hops = self.depth * if self.network.direction == Direction::Both { 2 } else { 1 };
        let mut loads = vec![vec![0; self.network.rates.len()]; hops];
        for (hop, edge) in forest.sends(self.network) {
            self.network.edge(edge).route.iter().for_each(|&link| loads[hop][link as usize] += 1);
        }
        loads
    }

    fn peaks(&self, forest: &Forest) -> Vec<f64> {
        self.loads(forest).iter().map(|loads| self.network.peak(loads)).collect()
    }

    /// Times for the hops that add up to less than `peaks` do.
    fn draw(&self, peaks: &[f64], rng: &mut Rng) -> Vec<f64> {
        let now: f64 = peaks.iter().sum();
        let mut left = self.least + (now - self.least) * rng.f64();
        let noise = 4.0 * rng.f64() * now / peaks.len() as f64;
        let mut times: Vec<f64> = peaks.iter().map(|peak| peak + noise * rng.f64()).collect();
        let mut weight: f64 = times.iter().sum();
        for time in &mut times {
            // Time in which no link fits another chunk passes on to the later hops.
            let share = left * (*time / weight).min(1.0);
            let rates = self.network.rates.iter().filter(|rate| rate.is_normal());
            weight -= *time;
            *time = rates.map(|&rate| f64::from(room(share, rate)) / rate).fold(0.0, f64::max);
            left -= *time;
        }
        times
    }

    fn negotiate(
        &self,
        best: &mut (f64, Forest),
        times: &[f64],
        rng: &mut Rng,
        effort: &mut Effort,
    ) {
        let mut forest = best.1.clone();
        let hops = self.loads(&forest).into_iter().zip(times);
        let hops = hops.map(|(loads, &time)| Congestion::new(self.outward, loads, time)).collect();
        let (layout, trial, changes) = Default::default();
        let mut mover =
            Mover { network: self.network, depth: self.depth, hops, layout, trial, changes };
        let (mut lowest_excess, mut idle) = (u32::MAX, 0);
        while lowest_excess > 0 && idle < PATIENCE && !effort.is_spent() {
            let mut trees: Vec<_> = forest.inlets.chunks_mut(forest.ranks).collect();
            rng.shuffle(&mut trees);
            trees.into_iter().for_each(|tree| mover.relieve(tree, rng, effort));
            let excess = mover.hops.iter_mut().map(Congestion::raise_prices).sum();
            idle = if excess < lowest_excess { 0 } else { idle + 1 };
            lowest_excess = lowest_excess.min(excess);
            let total: f64 = mover.hops.iter().map(Congestion::peak).sum();
            if total < best.0 * (1.0 - 1e-9) {
                *best = (total, forest.clone());
            }
        }
    }
}

struct Mover<'a> {
    network: &'a Network,
    depth: usize,
    hops: Vec<Congestion<'a>>,
    /// Of the tree in hand, and of that tree after a move.
    layout: Layout,
    trial: Layout,
    /// The sends that the move replaces, each with its replacement.
    changes: Vec<(Send, Send)>,
}

impl Mover<'_> {
    /// Gives each rank whose chunk meets an overfull link the parent that saves most, or
    /// another that is as good.
    fn relieve(&mut self, tree: &mut [EdgeId], rng: &mut Rng, effort: &mut Effort) {
        let (network, ranks, first) = (self.network, tree.len(), rng.usize(..tree.len()));
        self.layout.measure(network, tree);
        effort.spend(3 * ranks);
        for rank in (first..ranks).chain(0..first) {
            let is_overfull = |(hop, edge): Send| self.hops[hop].is_overfull(edge);
            let is_stuck = || {
                self.layout.sends(network, rank, tree[rank]).into_iter().flatten().any(is_overfull)
            };
            if tree[rank] == NO_EDGE || !(is_stuck() || rng.usize(..IDLE_MOVES) == 0) {
                continue;
            }
            let (old, mut best) = (tree[rank], ((0, u32::MAX), None));
            for edge in network.incoming(rank).filter(|&edge| edge != old) {
                let parent = network.edge(edge).from;
                let reach = self.layout.depths[parent] + 1 + self.layout.heights[rank];
                if reach <= self.depth && !is_within(network, tree, parent, rank) {
                    effort.spend(16 + 3 * ranks);
                    let score = (self.rehang(tree, rank, edge), rng.u32(..));
                    best = best.min((score, Some(edge)));
                    for &(before, after) in &self.changes {
                        self.hops[after.0].remove(after.1);
                        self.hops[before.0].add(before.1);
                    }
                    tree[rank] = old;
                }
            }
            if let Some(edge) = best.1 {
                self.rehang(tree, rank, edge);
                std::mem::swap(&mut self.layout, &mut self.trial);
            }
        }
    }

    /// Makes `edge` the one into `rank`, and gives the penalty that this adds.
    fn rehang(&mut self, tree: &mut [EdgeId], rank: usize, edge: EdgeId) -> i64 {
        let old = std::mem::replace(&mut tree[rank], edge);
        self.trial.measure(self.network, tree);
        self.changes.clear();
        for (other, &inlet) in tree.iter().enumerate().filter(|(_, inlet)| **inlet != NO_EDGE) {
            let before =
                self.layout.sends(self.network, other, if other == rank { old } else { inlet });
            let after = self.trial.sends(self.network, other, inlet);
            let pairs = before.into_iter().flatten().zip(after.into_iter().flatten());
            self.changes.extend(pairs.filter(|(before, after)| before != after));
        }
        let replace = |&(before, after): &(Send, Send)| {
            -self.hops[before.0].remove(before.1) + self.hops[after.0].add(after.1)
        };
        self.changes.iter().map(replace).sum()
    }
}
