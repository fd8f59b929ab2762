//! Moves trees off overfull links.
//!
//! A move cuts the edge into a rank and hangs its subtree elsewhere, by any of its ranks. The edges
//! between the old entry and the new one turn round. So a chunk can come to enter a host at another
//! GPU without ever entering it twice.

use super::{Forest, Layout, NO_EDGE, is_within};
use crate::congestion::{Congestion, Embedding};
use crate::effort::Effort;
use crate::network::{EdgeId, Network};
use fastrand::Rng;

/// One move in this many looks for a new entry in the whole subtree, and the others only at its top.
const THOROUGH_MOVES: u8 = 8;
/// The most edges that a move turns round.
const MOST_TURNS: usize = 64;

impl Embedding for Forest {
    fn edges(&self) -> impl Iterator<Item = EdgeId> {
        self.inlets.iter().copied().filter(|&inlet| inlet != NO_EDGE)
    }

    fn hops(&self, network: &Network) -> usize {
        let mut layout = Layout::default();
        let depth = |tree| {
            layout.measure(network, tree);
            layout.depth()
        };
        self.trees().map(depth).max().unwrap_or(0)
    }

    fn relieve(
        &mut self,
        congestion: &mut Congestion<'_>,
        hops: usize,
        rng: &mut Rng,
        effort: &mut Effort,
    ) {
        let (ranks, mut layout) = (self.ranks, Layout::default());
        let mut trees: Vec<_> = self.inlets.chunks_mut(ranks).collect();
        rng.shuffle(&mut trees);
        for tree in trees {
            let (first, mut is_measured) = (rng.usize(..ranks), false);
            effort.spend(ranks);
            for rank in (first..ranks).chain(0..first) {
                if tree[rank] == NO_EDGE || !congestion.is_overfull(tree[rank]) {
                    continue;
                }
                if !is_measured {
                    layout.measure(congestion.network, tree);
                    effort.spend(2 * ranks);
                }
                let mut mover =
                    Mover { tree, layout: &layout, top: rank, hops, congestion, rng, effort };
                is_measured = !mover.rehang();
            }
            if effort.left() == 0 {
                return;
            }
        }
    }
}

/// A move's penalty, whether its edge is new to all trees, the depth that the subtree then reaches,
/// a random number, and the edge. The least is the best.
type Move = (i64, bool, usize, u32, Option<EdgeId>);

/// Finds a new place for the subtree below `top`.
struct Mover<'a, 'n> {
    tree: &'a mut [EdgeId],
    layout: &'a Layout,
    top: usize,
    hops: usize,
    congestion: &'a mut Congestion<'n>,
    rng: &'a mut Rng,
    effort: &'a mut Effort,
}

impl Mover<'_, '_> {
    /// Makes the best move, and returns whether there is one that saves something.
    fn rehang(&mut self) -> bool {
        let network = self.congestion.network;
        let mut best = (self.congestion.remove(self.tree[self.top]), false, 0, 0, None);
        let turns = if self.rng.u8(..THOROUGH_MOVES) == 0 { MOST_TURNS } else { 1 };
        self.try_entries(self.top, 0, 0, turns, &mut best);
        let mut edge = best.4.unwrap_or(self.tree[self.top]);
        self.congestion.taken[edge as usize] = true;
        loop {
            let rank = network.edge(edge).to;
            self.congestion.add(edge);
            let old = std::mem::replace(&mut self.tree[rank], edge);
            if rank == self.top {
                return best.4.is_some();
            }
            self.congestion.remove(old);
            edge = network.edge(old).back;
        }
    }

    /// Tries `entry` and the ranks up to `turns` below it. Turning the edges above it round has cost
    /// `penalty`, and leads `above` edges away from it.
    fn try_entries(
        &mut self,
        entry: usize,
        penalty: i64,
        above: usize,
        turns: usize,
        best: &mut Move,
    ) {
        let (network, layout) = (self.congestion.network, self.layout);
        self.effort.spend(8 + 2 * network.incoming(entry).len());
        for edge in network.incoming(entry) {
            let parent = network.edge(edge).from;
            let reach = layout.depths[parent] + 1 + layout.heights[entry].max(above);
            let is_new = !self.congestion.taken[edge as usize];
            let is_barred =
                is_new && self.congestion.keeps_connections && network.edge(edge).joins_hosts;
            if reach <= self.hops && !is_barred {
                let it = (
                    penalty + self.congestion.penalty(edge),
                    is_new,
                    reach,
                    self.rng.u32(..),
                    Some(edge),
                );
                if it < *best && !is_within(network, self.tree, parent, self.top) {
                    *best = it;
                }
            }
        }
        if turns == 0 {
            return;
        }
        let tallest = layout.children(entry).max_by_key(|&child| layout.heights[child]);
        let others = layout.children(entry).filter(|&child| Some(child) != tallest);
        let without_tallest = others.map(|child| layout.heights[child] + 1).max().unwrap_or(0);
        for child in layout.children(entry) {
            let beside =
                if Some(child) == tallest { without_tallest } else { layout.heights[entry] };
            let (down, up) = (self.tree[child], network.edge(self.tree[child]).back);
            let turning = -self.congestion.remove(down) + self.congestion.add(up);
            self.try_entries(child, penalty + turning, 1 + above.max(beside), turns - 1, best);
            self.congestion.remove(up);
            self.congestion.add(down);
        }
    }
}
