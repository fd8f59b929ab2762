//! Answers whether one step happens before another.
//!
//! A clock over all blocks at every step would take quadratic space, so questions are answered by
//! a forward search. Three things keep it short:
//!
//! - Questions come grouped by the earlier step's block, last step first. What a later step of a
//!   block reaches, an earlier one reaches too, so the group shares one search, which visits no
//!   step twice.
//! - The search advances in run order, and rests when it has passed the target.
//! - Each step picks the predecessor that most likely gave it its data. In the forest that this
//!   makes, ancestry is one comparison, so the search is over when it meets any ancestor of the
//!   target. A chunk's whole trip round a ring costs nothing.
//!
//! The forest only saves time. At worst, each block's search covers the whole program.

use super::graph::{Edges, Graph, Node};
use crate::Rank;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

const NONE: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Target {
    Step(Node),
    /// Any step of this rank.
    Rank(Rank),
}

pub(super) struct Search<'a> {
    graph: &'a Graph<'a>,
    edges: Edges,
    order: &'a [Node],
    /// By node, its place in `order`; `NONE` for a step that never runs.
    position: Vec<u32>,
    /// By node, the numbers of its subtree in the forest, its own first.
    subtree: Vec<Range<u32>>,
    /// The block whose search is under way. The marks below count only if they carry it.
    origin: u32,
    seen: Vec<u32>,
    /// The earliest step reached in each block.
    in_block: Vec<(u32, Node)>,
    /// Some step reached on each rank.
    on_rank: Vec<(u32, Node)>,
    /// Positions of the steps that are seen but not yet followed.
    frontier: BinaryHeap<Reverse<u32>>,
    /// Edges followed so far.
    pub work: u64,
}

impl<'a> Search<'a> {
    pub fn new(graph: &'a Graph<'a>, order: &'a [Node], edges: Edges) -> Self {
        let mut position = vec![NONE; graph.len()];
        (0..).zip(order).for_each(|(place, &node)| position[node as usize] = place);
        Search {
            graph,
            edges,
            order,
            position,
            subtree: number_forest(order, &likely_parents(graph, order, edges)),
            origin: NONE,
            seen: vec![NONE; graph.len()],
            in_block: vec![(NONE, 0); graph.blocks()],
            on_rank: vec![(NONE, 0); graph.program.ranks.len()],
            frontier: BinaryHeap::new(),
            work: 0,
        }
    }

    /// A step of `target` that starts after `earlier` ends. From call to call `earlier` must not
    /// rise, and no target may be in its own block.
    pub fn find(&mut self, earlier: Node, target: Target) -> Option<Node> {
        let origin = self.graph.block(earlier) as u32;
        if origin != self.origin {
            self.origin = origin;
            self.frontier.clear();
        }
        self.visit(earlier);
        match target {
            Target::Step(later) => self.reaches_step(earlier, later).then_some(later),
            Target::Rank(rank) => self.reaches_rank(rank),
        }
    }

    fn reaches_step(&mut self, earlier: Node, later: Node) -> bool {
        let (block, number) = (self.graph.block(later), self.subtree[later as usize].start);
        let mut node = earlier;
        loop {
            let (origin, earliest) = self.in_block[block];
            let in_block = origin == self.origin && earliest <= later;
            if in_block || self.subtree[node as usize].contains(&number) {
                return true;
            }
            match self.advance(self.position[later as usize]) {
                Some(next) => node = next,
                None => return false,
            }
        }
    }

    fn reaches_rank(&mut self, rank: Rank) -> Option<Node> {
        while self.on_rank[rank.index()].0 != self.origin {
            self.advance(NONE)?;
        }
        Some(self.on_rank[rank.index()].1)
    }

    /// Follows the edges of the frontier's first step, if that comes before position `end`.
    fn advance(&mut self, end: u32) -> Option<Node> {
        let Reverse(place) = *self.frontier.peek().filter(|first| first.0 < end)?;
        self.frontier.pop();
        let (graph, node) = (self.graph, self.order[place as usize]);
        graph.successors(node, self.edges).for_each(|next| self.visit(next));
        Some(node)
    }

    fn visit(&mut self, node: Node) {
        self.work += 1;
        if std::mem::replace(&mut self.seen[node as usize], self.origin) == self.origin {
            return;
        }
        self.frontier.push(Reverse(self.position[node as usize]));
        self.on_rank[self.graph.at(node).rank.index()] = (self.origin, node);
        let mark = &mut self.in_block[self.graph.block(node)];
        if mark.0 != self.origin || node < mark.1 {
            *mark = (self.origin, node);
        }
    }
}

/// For each step its last sender, or else its last awaited step, or else the step before it.
fn likely_parents(graph: &Graph<'_>, order: &[Node], edges: Edges) -> Vec<Node> {
    let before = |node: Node| if graph.at(node).step == 0 { NONE } else { node - 1 };
    let mut parents: Vec<Node> = (0..graph.len() as Node).map(before).collect();
    for &node in order {
        graph.waiters(node).iter().for_each(|&waiter| parents[waiter as usize] = node);
    }
    if edges == Edges::All {
        for &node in order {
            graph.receivers(node).for_each(|receiver| parents[receiver as usize] = node);
        }
    }
    parents
}

/// Numbers the forest so that each subtree is a range. `order` has parents before their children.
fn number_forest(order: &[Node], parents: &[Node]) -> Vec<Range<u32>> {
    let mut sizes = vec![1; parents.len()];
    for &node in order.iter().rev().filter(|&&node| parents[node as usize] != NONE) {
        sizes[parents[node as usize] as usize] += sizes[node as usize];
    }
    // Each range starts with its own step, and grows as the step's children take their numbers.
    let mut subtrees = vec![0..0; parents.len()];
    let mut roots = 0..0;
    for &node in order {
        let parent = subtrees.get_mut(parents[node as usize] as usize).unwrap_or(&mut roots);
        let start = parent.end;
        parent.end += sizes[node as usize];
        subtrees[node as usize] = start..start + 1;
    }
    subtrees
}
