//! The expressions that a program computes. Equal expressions are one node, so comparing two
//! programs is comparing node numbers.

use crate::{Buffer, Collective, Operand, Placement, Rank, Shape, Slot, StepRef, Verified};
use rustc_hash::FxHashMap;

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

#[derive(Clone, Default)]
pub(super) struct Graph {
    pub nodes: Vec<Node>,
    pub ranks: Vec<Rank>,
    /// The inputs are the first nodes. This has each rank's first, and then their end.
    first_inputs: Vec<u32>,
    /// For each value, the first node whose latest operand it is, or zero. Most values have no other,
    /// so most nodes are found without a hash table, close to their operands in memory.
    first_uses: Vec<u32>,
    later_uses: FxHashMap<Node, Value>,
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
    fn find(&self, node: Node) -> Option<Value> {
        let operand = match node {
            Node::Input(slot) => {
                let [first, end] = [0, 1].map(|next| self.first_inputs[slot.rank.index() + next]);
                return Some(Value(first + slot.offset)).filter(|it| it.0 < end);
            }
            Node::Moved(operand, _) | Node::Sum(_, operand) => operand,
        };
        match self.first_uses[operand.index()] {
            0 => None,
            first if self.nodes[first as usize] == node => Some(Value(first)),
            _ => self.later_uses.get(&node).copied(),
        }
    }

    fn add(&mut self, node: Node, rank: Rank) -> Value {
        let value = Value(self.nodes.len() as u32);
        self.nodes.push(node);
        self.ranks.push(rank);
        self.first_uses.push(0);
        if let Node::Moved(operand, _) | Node::Sum(_, operand) = node {
            match &mut self.first_uses[operand.index()] {
                first @ 0 => *first = value.0,
                _ => _ = self.later_uses.insert(node, value),
            }
        }
        value
    }

    fn intern(&mut self, node: Node, rank: Rank) -> Value {
        self.find(node).unwrap_or_else(|| self.add(node, rank))
    }

    /// All programs that one graph replays have the same inputs.
    fn add_inputs(&mut self, shape: &Shape) {
        for rank in shape.all_ranks() {
            self.first_inputs.push(self.nodes.len() as u32);
            for offset in 0..shape.input_chunks(rank) {
                self.add(Node::Input(Slot { rank, buffer: Buffer::Input, offset }), rank);
            }
        }
        self.first_inputs.push(self.nodes.len() as u32);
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
        let program = proof.program();
        let shape = Shape {
            segment_chunks: program.shape().segment_chunks * grain,
            ..program.shape().clone()
        };
        let chunks_of =
            |rank, buffer, count| (0..count).map(move |offset| Slot { rank, buffer, offset });
        if self.first_inputs.is_empty() {
            self.add_inputs(&shape);
        }
        let mut memory = Memory::new(proof, &shape, grain);
        for rank in shape.all_ranks() {
            let slots = chunks_of(rank, Buffer::Input, shape.input_chunks(rank));
            for (slot, value) in slots.zip(self.first_inputs[rank.index()]..) {
                memory.set(slot, (Value(value), None));
            }
        }

        // The results that were sent, and where each message's start.
        let (mut payloads, mut starts) = (Vec::new(), Vec::new());
        let mut sources = Vec::new();
        let mut first_payloads = vec![0; proof.messages().len()];
        let mut events = 0..;
        let (mut terms, mut sums, mut stored) = (Vec::new(), Vec::new(), Vec::new());
        let place = |slot: Slot, chunk| Slot { offset: slot.offset * grain + chunk, ..slot };
        for &at in proof.order() {
            let (mut sent, mut received) = proof.messages().of(at);
            for (index, transfer) in program.step(at).transfers.iter().enumerate() {
                starts.clear();
                starts.extend(transfer.sources.iter().map(|source| match source {
                    Operand::Link { .. } => {
                        first_payloads[received.next().expect("one for each link")]
                    }
                    Operand::Chunks(_) => 0,
                }));
                let first = payloads.len();
                for chunk in 0..transfer.count * grain {
                    sources.clear();
                    sources.extend(transfer.sources.iter().zip(&starts).map(|(source, &start)| {
                        match *source {
                            Operand::Chunks(slot) => {
                                memory.get(place(slot, chunk)).expect("the proof wrote it")
                            }
                            Operand::Link { .. } => payloads[(start + chunk) as usize],
                        }
                    }));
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
                    payloads.push((result, events.next()));
                }
                let mut kept = first;
                for destination in &transfer.destinations {
                    match *destination {
                        Operand::Link { .. } => {
                            first_payloads[sent.next().expect("one for each link")] = first as u32;
                            kept = payloads.len();
                        }
                        Operand::Chunks(slot) => {
                            for (chunk, &(result, event)) in (0..).zip(&payloads[first..]) {
                                memory.set(
                                    place(slot, chunk),
                                    (self.on_rank(result, slot.rank), event),
                                );
                            }
                        }
                    }
                }
                payloads.truncate(kept);
            }
        }

        (shape.all_ranks())
            .flat_map(|rank| chunks_of(rank, Buffer::Output, shape.output_chunks(rank)))
            .filter_map(|slot| Some((slot, memory.get(slot)?.0)))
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
            next.push(shifted.and_then(|node| self.find(node)));
        }
        // A standard collective keeps positions, so a run's inputs start where its outputs do.
        (outputs.windows(2))
            .filter(|pair| next[pair[0].1.index()] != Some(pair[1].1))
            .fold(shape.segment_chunks, |grain, pair| gcd(grain, pair[1].0.offset))
    }
}

/// What every chunk holds during a replay.
struct Memory<'a> {
    shape: &'a Shape,
    placement: Placement,
    /// For each rank and buffer, its first cell.
    starts: Vec<[usize; 3]>,
    /// The value and the event, each plus one. Zeros stand for none, so that cells which no step
    /// touches cost no memory.
    cells: Vec<[u32; 2]>,
}

impl<'a> Memory<'a> {
    fn new(proof: &Verified, shape: &'a Shape, grain: u32) -> Self {
        let mut cells = 0;
        let starts = shape.all_ranks().zip(&proof.program().ranks).map(|(rank, body)| {
            let scratch = body.scratch_chunks as usize * grain as usize;
            [shape.input_chunks(rank) as usize, shape.output_chunks(rank) as usize, scratch].map(
                |chunks| {
                    cells += chunks;
                    cells - chunks
                },
            )
        });
        let starts = starts.collect();
        Memory { shape, placement: proof.placement(), starts, cells: vec![[0; 2]; cells] }
    }

    fn cell(&self, slot: Slot) -> usize {
        let Slot { rank, buffer, offset } = self.shape.canonical(self.placement, slot);
        self.starts[rank.index()][buffer as usize] + offset as usize
    }

    fn get(&self, slot: Slot) -> Option<Held> {
        let [value, event] = self.cells[self.cell(slot)].map(|it| it.checked_sub(1));
        Some((Value(value?), event))
    }

    fn set(&mut self, slot: Slot, (value, event): Held) {
        let cell = self.cell(slot);
        self.cells[cell] = [value.0 + 1, event.map_or(0, |it| it + 1)];
    }
}

fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}
