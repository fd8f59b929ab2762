//! The happens-before graph, in flat arrays.
//!
//! Its nodes are the steps. Its edges lead to the next step of a block, to the steps that wait for
//! a step, and to those that receive from it. Nothing leads from a receiver back to its sender: a
//! send ends whether or not its message is taken, and a full FIFO promises no order.

use super::connections::{Matching, Messages};
use super::report::{Report, Site};
use crate::{Program, Span, Step, StepRef};
use std::ops::{Deref, Range};

/// A step's position in [`Program::steps`], so a block's steps are consecutive.
pub(super) type Node = u32;

/// Numbers a program's steps and blocks.
pub(super) struct Steps<'p> {
    pub program: &'p Program,
    places: Vec<StepRef>,
    /// By rank.
    first_block: Vec<u32>,
    /// By block, and one more at the end.
    first_node: Vec<Node>,
}

impl<'p> Steps<'p> {
    fn new(program: &'p Program) -> Self {
        let (mut first_block, mut first_node, mut nodes) = (Vec::new(), Vec::new(), 0);
        for rank in &program.ranks {
            first_block.push(first_node.len() as u32);
            for block in &rank.blocks {
                first_node.push(nodes);
                nodes += block.steps.len() as Node;
            }
        }
        first_node.push(nodes);
        let mut places = Vec::with_capacity(nodes as usize);
        places.extend(program.steps().map(|(at, _)| at));
        Steps { program, places, first_block, first_node }
    }

    pub fn len(&self) -> usize {
        self.places.len()
    }

    pub fn at(&self, node: Node) -> StepRef {
        self.places[node as usize]
    }

    pub fn node(&self, at: StepRef) -> Node {
        self.first_node[self.block_at(at)] + at.step
    }

    pub fn step(&self, node: Node) -> &'p Step {
        self.program.step(self.at(node))
    }

    pub fn span(&self, node: Node) -> Span {
        self.step(node).span
    }

    pub fn site(&self, node: Node) -> Site<StepRef> {
        Site::step(self.at(node), self.span(node))
    }

    /// Blocks of all ranks together.
    pub fn blocks(&self) -> usize {
        self.first_node.len() - 1
    }

    pub fn block(&self, node: Node) -> usize {
        self.block_at(self.at(node))
    }

    fn block_at(&self, at: StepRef) -> usize {
        self.first_block[at.rank.index()] as usize + at.block.index()
    }

    pub fn nodes_of(&self, block: usize) -> Range<Node> {
        self.first_node[block]..self.first_node[block + 1]
    }

    fn next_in_block(&self, node: Node) -> Option<Node> {
        self.places.get(node as usize + 1).is_some_and(|next| next.step > 0).then_some(node + 1)
    }
}

/// Which edges count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Edges {
    /// Program order and waits.
    Explicit,
    /// Messages too.
    All,
}

pub(super) struct Graph<'p> {
    steps: Steps<'p>,
    pub messages: Messages,
    /// The steps that wait for each step, at `first_waiter`.
    waiters: Vec<Node>,
    first_waiter: Vec<u32>,
}

impl<'p> Deref for Graph<'p> {
    type Target = Steps<'p>;

    fn deref(&self) -> &Steps<'p> {
        &self.steps
    }
}

impl<'p> Graph<'p> {
    /// For a well-formed program. Gives `None` if it reported a faulty connection.
    pub fn build(program: &'p Program, report: &mut Report) -> Option<Self> {
        let steps = Steps::new(program);
        let messages = Messages::pair(&steps, report)?;
        let mut waits = Vec::new();
        for (waiter, (_, step)) in (0..).zip(program.steps()) {
            waits.extend(step.waits.iter().map(|&target| (steps.node(target), waiter)));
        }
        waits.sort_unstable();
        let mut first_waiter = vec![0; steps.len() + 1];
        waits.iter().for_each(|&(target, _)| first_waiter[target as usize + 1] += 1);
        (0..steps.len()).for_each(|node| first_waiter[node + 1] += first_waiter[node]);
        let waiters = waits.iter().map(|&(_, waiter)| waiter).collect();
        Some(Graph { steps, messages, waiters, first_waiter })
    }

    pub fn into_matching(self) -> Matching {
        self.messages.into_matching(self.steps.first_block, self.steps.first_node)
    }

    pub fn waiters(&self, node: Node) -> &[Node] {
        let [start, end] = [0, 1].map(|next| self.first_waiter[node as usize + next] as usize);
        &self.waiters[start..end]
    }

    pub fn receivers(&self, node: Node) -> impl Iterator<Item = Node> {
        self.messages.all[self.messages.sent_by(node)].iter().map(|message| message.receiver)
    }

    pub fn successors(&self, node: Node, edges: Edges) -> impl Iterator<Item = Node> {
        let receivers = self.receivers(node).take(if edges == Edges::All { usize::MAX } else { 0 });
        receivers.chain(self.waiters(node).iter().copied()).chain(self.next_in_block(node))
    }

    /// How many edges lead to each step.
    pub fn in_degrees(&self, edges: Edges) -> Vec<u32> {
        let mut degrees = vec![0; self.len()];
        for node in 0..self.len() as Node {
            self.successors(node, edges).for_each(|next| degrees[next as usize] += 1);
        }
        degrees
    }

    /// The steps that can run, in an order in which they can: all of them, unless there is a cycle.
    /// Blocks advance in lockstep, which keeps short the stretch that a search must cover.
    pub fn run_order(&self) -> Vec<Node> {
        let mut pending = self.in_degrees(Edges::All);
        let mut order = Vec::with_capacity(self.len());
        order.extend((0..self.len() as Node).filter(|&node| pending[node as usize] == 0));
        let mut done = 0;
        while let Some(&node) = order.get(done) {
            done += 1;
            for next in self.successors(node, Edges::All) {
                pending[next as usize] -= 1;
                if pending[next as usize] == 0 {
                    order.push(next);
                }
            }
        }
        order
    }
}
