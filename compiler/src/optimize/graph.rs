//! The expressions that a program computes. Equal expressions are one node, so comparing two
//! programs is comparing node numbers.

use crate::{Buffer, Collective, Operand, Rank, Shape, Slot, StepRef, Verified};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::collections::VecDeque;

/// A node's number, which is greater than its operands'.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Value(pub u32);

impl Value {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Node {
    Input(Slot),
    /// A value of another rank, arrived on this one.
    Moved(Value, Rank),
    /// The lesser number comes first, since every op is commutative.
    Sum(Value, Value),
}

#[derive(Default)]
pub(super) struct Graph {
    pub nodes: Vec<Node>,
    pub ranks: Vec<Rank>,
    numbers: FxHashMap<Node, Value>,
}

/// A value, and the number of the [`Event`] that put it where it is read: `None` for an input that
/// nothing has overwritten.
pub(super) type Held = (Value, Option<u32>);

/// One chunk of one transfer, as a replay meets it.
pub(super) struct Event<'a> {
    pub at: StepRef,
    pub transfer: usize,
    pub chunk: u32,
    pub sources: &'a [Held],
    /// Each source as a value of the step's rank.
    pub terms: &'a [Value],
    /// The partial sums, from the first two terms to all of them.
    pub sums: &'a [Value],
    pub result: Value,
    /// The result as a value of each peer whose buffer the transfer writes.
    pub stored: &'a [Value],
    /// How many values the graph has by now.
    pub values: usize,
}

impl Graph {
    fn intern(&mut self, node: Node, rank: Rank) -> Value {
        *self.numbers.entry(node).or_insert_with(|| {
            self.nodes.push(node);
            self.ranks.push(rank);
            Value(self.nodes.len() as u32 - 1)
        })
    }

    fn on_rank(&mut self, value: Value, rank: Rank) -> Value {
        if self.ranks[value.index()] == rank {
            return value;
        }
        self.intern(Node::Moved(value, rank), rank)
    }

    /// Gives what each output chunk ends with, in order of slot. Each of the program's chunks
    /// counts as `grain` chunks.
    pub fn replay(&mut self, proof: &Verified, grain: u32) -> Vec<(Slot, Value)> {
        self.replay_watching(proof, grain, |_| {})
    }

    pub fn replay_watching(
        &mut self,
        proof: &Verified,
        grain: u32,
        mut watch: impl FnMut(Event),
    ) -> Vec<(Slot, Value)> {
        let (program, placement) = (proof.program(), proof.placement());
        let shape = Shape {
            segment_chunks: program.shape().segment_chunks * grain,
            ..program.shape().clone()
        };
        let chunks_of =
            |rank, buffer, count| (0..count).map(move |offset| Slot { rank, buffer, offset });
        let mut memory = FxHashMap::default();
        for rank in shape.all_ranks() {
            for slot in chunks_of(rank, Buffer::Input, shape.input_chunks(rank)) {
                let value = self.intern(Node::Input(slot), rank);
                memory.insert(shape.canonical(placement, slot), (value, None));
            }
        }

        let mut in_flight: FxHashMap<_, VecDeque<Vec<Held>>> = FxHashMap::default();
        let mut events = 0..;
        let (mut terms, mut sums, mut stored) = (Vec::new(), Vec::new(), Vec::new());
        let place = |slot: Slot, chunk| {
            shape.canonical(placement, Slot { offset: slot.offset * grain + chunk, ..slot })
        };
        for &at in proof.order() {
            let step = program.step(at);
            for (index, transfer) in step.transfers.iter().enumerate() {
                let messages: SmallVec<[_; 2]> = (transfer.sources.iter())
                    .map(|source| match *source {
                        Operand::Link { peer, channel } => {
                            in_flight.get_mut(&(peer, at.rank, channel))?.pop_front()
                        }
                        Operand::Chunks(_) => None,
                    })
                    .collect();
                let mut results = Vec::new();
                for chunk in 0..transfer.count * grain {
                    let sources: SmallVec<[_; 8]> = (transfer.sources.iter().zip(&messages))
                        .map(|(source, message)| match (*source, message) {
                            (Operand::Chunks(slot), _) => memory[&place(slot, chunk)],
                            (_, Some(message)) => message[chunk as usize],
                            (_, None) => unreachable!("the proof has a send for every receive"),
                        })
                        .collect();
                    let result = self.fold(&sources, at.rank, &mut terms, &mut sums);
                    stored.clear();
                    for destination in &transfer.destinations {
                        if let Operand::Chunks(slot) = destination
                            && slot.rank != at.rank
                        {
                            stored.push(self.on_rank(result, slot.rank));
                        }
                    }
                    watch(Event {
                        at,
                        transfer: index,
                        chunk,
                        sources: &sources,
                        terms: &terms,
                        sums: &sums,
                        result,
                        stored: &stored,
                        values: self.nodes.len(),
                    });
                    results.push((result, events.next()));
                }
                for destination in &transfer.destinations {
                    match *destination {
                        Operand::Link { peer, channel } => {
                            let queue = in_flight.entry((at.rank, peer, channel)).or_default();
                            queue.push_back(results.clone());
                        }
                        Operand::Chunks(slot) => {
                            for (chunk, &(result, event)) in (0..).zip(&results) {
                                let value = self.on_rank(result, slot.rank);
                                memory.insert(place(slot, chunk), (value, event));
                            }
                        }
                    }
                }
            }
        }

        (shape.all_ranks())
            .flat_map(|rank| chunks_of(rank, Buffer::Output, shape.output_chunks(rank)))
            .filter_map(|slot| Some((slot, memory.get(&shape.canonical(placement, slot))?.0)))
            .collect()
    }

    /// Adds `sources` on `rank`, and leaves the values on the way in `terms` and `sums`.
    fn fold(
        &mut self,
        sources: &[Held],
        rank: Rank,
        terms: &mut Vec<Value>,
        sums: &mut Vec<Value>,
    ) -> Value {
        let mut sum = self.on_rank(sources[0].0, rank);
        terms.clear();
        sums.clear();
        terms.push(sum);
        for &(source, _) in &sources[1..] {
            let term = self.on_rank(source, rank);
            sum = self.intern(Node::Sum(sum.min(term), sum.max(term)), rank);
            terms.push(term);
            sums.push(sum);
        }
        sum
    }

    /// The largest number of neighbouring chunks that every expression treats alike.
    pub fn grain(&self, shape: &Shape, outputs: &[(Slot, Value)]) -> u32 {
        if matches!(shape.collective, Collective::Custom(_)) {
            return 1;
        }
        // For each value, the same expression of the next input chunks, if it exists.
        let mut next: Vec<Option<Value>> = Vec::with_capacity(self.nodes.len());
        for node in &self.nodes {
            let shifted = match *node {
                Node::Input(slot) => Some(Node::Input(slot.plus(1))),
                Node::Moved(value, rank) => next[value.index()].map(|it| Node::Moved(it, rank)),
                Node::Sum(a, b) => {
                    next[a.index()].zip(next[b.index()]).map(|(a, b)| Node::Sum(a.min(b), a.max(b)))
                }
            };
            next.push(shifted.and_then(|node| self.numbers.get(&node).copied()));
        }
        // A standard collective keeps positions, so a run's inputs start where its outputs do.
        (outputs.windows(2))
            .filter(|pair| next[pair[0].1.index()] != Some(pair[1].1))
            .fold(shape.segment_chunks, |grain, pair| gcd(grain, pair[1].0.offset))
    }
}

fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}
