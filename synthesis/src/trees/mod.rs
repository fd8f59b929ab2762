//! Spanning trees of the ranks, one for each chunk.
//!
//! A chunk spreads from its tree's root in an all-gather or a broadcast, and is summed on its way to
//! the root in the collectives that reduce. [`grow`] makes the first trees, [`pack`] fits them into
//! the links for throughput, and [`rounds`] evens out each hop for calls too small to pipeline.

pub(crate) mod grow;
mod pack;
pub(crate) mod rounds;

use crate::network::{Direction, EdgeId, Network};

/// The edge into a root.
const NO_EDGE: EdgeId = EdgeId::MAX;
const NO_RANK: usize = usize::MAX;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Forest {
    ranks: usize,
    /// For each tree in turn, the edge from each rank's parent.
    inlets: Vec<EdgeId>,
}

impl Forest {
    pub fn trees(&self) -> impl ExactSizeIterator<Item = &[EdgeId]> {
        self.inlets.chunks(self.ranks)
    }

    /// From `has` trees for each root to `wants`, by taking each root's in turn.
    #[must_use]
    pub fn repeated(&self, has: usize, wants: usize) -> Self {
        let roots = self.inlets.chunks(has * self.ranks);
        let inlets = roots.flat_map(|trees| trees.iter().copied().cycle().take(wants * self.ranks));
        Forest { ranks: self.ranks, inlets: inlets.collect() }
    }

    /// Every edge with the hop at which it carries its chunk, counted from 0.
    pub fn sends(&self, network: &Network) -> Vec<(usize, EdgeId)> {
        let (mut layout, mut sends) = (Layout::default(), Vec::new());
        for tree in self.trees() {
            layout.measure(network, tree);
            let inlets = tree.iter().enumerate().filter(|(_, inlet)| **inlet != NO_EDGE);
            sends.extend(
                inlets.flat_map(|(rank, &inlet)| layout.sends(network, rank, inlet)).flatten(),
            );
        }
        sends
    }

    /// For each tree, each rank that has children followed by those, parents before their children.
    pub fn families(&self, network: &Network) -> Vec<Vec<Vec<usize>>> {
        let mut layout = Layout::default();
        let families = |tree| {
            layout.measure(network, tree);
            let family = |&rank: &usize| [rank].into_iter().chain(layout.children(rank)).collect();
            layout.order.iter().filter(|&&rank| layout.heights[rank] > 0).map(family).collect()
        };
        self.trees().map(families).collect()
    }
}

/// Where each rank stands in one tree.
#[derive(Clone, Default)]
struct Layout {
    /// The ranks in breadth-first order, from the root.
    order: Vec<usize>,
    depths: Vec<usize>,
    /// The edges from a rank down to its farthest leaf.
    heights: Vec<usize>,
    first_child: Vec<usize>,
    next_sibling: Vec<usize>,
}

impl Layout {
    fn measure(&mut self, network: &Network, tree: &[EdgeId]) {
        let Layout { order, depths, heights, first_child, next_sibling } = self;
        for (list, blank) in
            [(&mut *depths, 0), (heights, 0), (first_child, NO_RANK), (next_sibling, NO_RANK)]
        {
            list.clear();
            list.resize(tree.len(), blank);
        }
        order.clear();
        for (rank, &inlet) in tree.iter().enumerate().rev() {
            if inlet == NO_EDGE {
                order.push(rank);
            } else {
                next_sibling[rank] =
                    std::mem::replace(&mut first_child[network.edge(inlet).from], rank);
            }
        }
        for place in 0..tree.len() {
            let parent = order[place];
            let mut child = first_child[parent];
            while child != NO_RANK {
                depths[child] = depths[parent] + 1;
                order.push(child);
                child = next_sibling[child];
            }
        }
        for &rank in order[1..].iter().rev() {
            let parent = network.edge(tree[rank]).from;
            heights[parent] = heights[parent].max(heights[rank] + 1);
        }
    }

    fn children(&self, rank: usize) -> impl Iterator<Item = usize> {
        let some = |rank: usize| (rank != NO_RANK).then_some(rank);
        std::iter::successors(some(self.first_child[rank]), move |&it| some(self.next_sibling[it]))
    }

    fn depth(&self) -> usize {
        self.heights[self.order[0]]
    }

    /// The hops at which a chunk goes up and down the edge into `rank`. The compiler sends everything
    /// as early as it can, so a sum leaves a rank when its farthest leaf's term has arrived.
    fn sends(&self, network: &Network, rank: usize, inlet: EdgeId) -> [Option<(usize, EdgeId)>; 2] {
        let up = Some((self.heights[rank], network.edge(inlet).back));
        let down = |start: usize| Some((start + self.depths[rank] - 1, inlet));
        match network.direction {
            Direction::FromRoot => [None, down(0)],
            Direction::ToRoot => [up, None],
            Direction::Both => [up, down(self.depth())],
        }
    }
}

/// Whether `rank` is `top` or lies below it.
fn is_within(network: &Network, tree: &[EdgeId], mut rank: usize, top: usize) -> bool {
    while rank != top && tree[rank] != NO_EDGE {
        rank = network.edge(tree[rank]).from;
    }
    rank == top
}
