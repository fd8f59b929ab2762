//! Seeded random dataflows that are right by construction, with random hints.

use fastrand::Rng;
use msccl_compiler::{
    Assignment, Buffer, Collective, CollectiveKind, Custom, Dataflow, Header, Hints, LowerOptions,
    Rank, Shape, Slot, Span,
};
use std::collections::BTreeMap;
use std::sync::Arc;

const SCRATCH: u32 = 6;
/// Keeps repeated doubling from making the postcondition huge.
const MOST_TERMS: usize = 24;

/// Even seeds give arbitrary assignments as a custom collective. Odd seeds go on from there to a
/// standard collective's result, which brings in each kind of in-place aliasing.
pub fn case(seed: u64) -> (Dataflow, LowerOptions) {
    let mut rng = Rng::with_seed(seed);
    let shape =
        if seed.is_multiple_of(2) { custom_shape(&mut rng) } else { standard_shape(&mut rng) };
    let hints = [0, 0, 1, 2, 3, 4][rng.usize(..6)];
    let mut writer = Writer { rng, shape, hints, sums: BTreeMap::new(), assignments: Vec::new() };
    for rank in writer.shape.all_ranks() {
        for offset in 0..writer.shape.input_chunks(rank) {
            let slot = Slot { rank, buffer: Buffer::Input, offset };
            writer.sums.insert(slot, vec![slot]);
        }
    }
    for _ in 0..writer.rng.usize(1..40) {
        writer.anything();
    }
    writer.finish();

    let Writer { mut rng, shape, assignments, .. } = writer;
    let header = Header {
        name: format!("random_{seed}"),
        shape,
        authored_chunks: None,
        stages: [1, 1, 2, 5][seed as usize % 4],
        protocol: Default::default(),
        sizes: Default::default(),
        span: Span::NONE,
    };
    let instances = [1, 1, 2, 3][rng.usize(..4)];
    let block_budget = if hints < 3 && rng.u8(..4) == 0 { rng.usize(1..5) } else { 1024 };
    let dataflow = Dataflow { header, scratch_chunks: SCRATCH, assignments, calls: Vec::new() };
    (dataflow, LowerOptions { instances, block_budget })
}

fn custom_shape(rng: &mut Rng) -> Shape {
    let (input_chunks, output_chunks) = (rng.u32(1..6), rng.u32(1..6));
    let custom = Custom { input_chunks, output_chunks, postcondition: None };
    let collective = Collective::Custom(Arc::new(custom));
    Shape { collective, ranks: rng.usize(1..6), segment_chunks: input_chunks.max(output_chunks) }
}

fn standard_shape(rng: &mut Rng) -> Shape {
    let ranks = rng.usize(1..5);
    let (kind, root) = (CollectiveKind::ALL[rng.usize(..8)], Rank::new(rng.usize(..ranks)));
    let collective = Collective::standard(kind, root).expect("custom comes last");
    Shape { collective, ranks, segment_chunks: rng.u32(1..4) }
}

struct Writer {
    rng: Rng,
    shape: Shape,
    /// 0: none; 1: channels; 2: instances too; 3: blocks that fit too; 4: any blocks.
    hints: u8,
    /// The sequential reading so far: the inputs that each chunk is the sum of.
    sums: BTreeMap<Slot, Vec<Slot>>,
    assignments: Vec<Assignment>,
}

impl Writer {
    fn rank(&mut self) -> Rank {
        Rank::new(self.rng.usize(..self.shape.ranks))
    }

    fn destination(&mut self, count: u32) -> Slot {
        let rank = self.rank();
        let (buffer, chunks) = match self.shape.output_chunks(rank) {
            chunks if chunks >= count && self.rng.bool() => (Buffer::Output, chunks),
            _ => (Buffer::Scratch, SCRATCH),
        };
        Slot { rank, buffer, offset: self.rng.u32(..=chunks - count) }
    }

    /// Often the last result, so that chains form and steps fuse.
    fn source(&mut self, count: u32) -> Option<Slot> {
        let last = self.assignments.last().filter(|it| it.count == count);
        if let Some(last) = last.filter(|_| self.rng.u8(..3) == 0) {
            return Some(last.destination);
        }
        let is_written = |slot: &Slot| {
            self.sums.contains_key(&slot.plus(count - 1))
                && (1..count).all(|chunk| self.sums.contains_key(&slot.plus(chunk)))
        };
        self.rng.choice(self.sums.keys().copied().filter(is_written).collect::<Vec<_>>())
    }

    fn anything(&mut self) {
        let count = [1, 1, 2, 3][self.rng.usize(..4)];
        let operands = [1, 1, 1, 2, 2, 3, 5][self.rng.usize(..7)];
        let sources: Option<Vec<_>> = (0..operands).map(|_| self.source(count)).collect();
        let destination = self.destination(count);
        if let Some(sources) = sources {
            self.assign(destination, &sources, count);
        }
    }

    /// Writes a range whole, or as a loop over its chunks would.
    fn assign(&mut self, destination: Slot, sources: &[Slot], count: u32) {
        let hints = self.hints(destination, sources);
        let count_each = if self.rng.bool() { count } else { 1 };
        for first in (0..count).step_by(count_each as usize) {
            let sources = sources.iter().map(|source| source.plus(first)).collect();
            let destination = destination.plus(first);
            let span = Span::NONE;
            self.push(Assignment { destination, sources, count: count_each, hints, span });
        }
    }

    fn push(&mut self, assignment: Assignment) {
        let sum = |chunk| -> Vec<Slot> {
            assignment.sources.iter().flat_map(|it| self.sums[&it.plus(chunk)].clone()).collect()
        };
        let sums: Vec<_> = (0..assignment.count).map(sum).collect();
        if sums.iter().all(|sum| sum.len() <= MOST_TERMS) {
            self.sums.extend((0..).map(|chunk| assignment.destination.plus(chunk)).zip(sums));
            self.assignments.push(assignment);
        }
    }

    fn hints(&mut self, destination: Slot, sources: &[Slot]) -> Hints {
        let mut maybe = |level, most: u16| {
            (self.hints >= level && self.rng.u8(..3) == 0).then(|| self.rng.u16(..=most))
        };
        let (channel, instances) = (maybe(1, 2), maybe(2, 2).map(|more| more + 1));
        let block = maybe(3, 7);
        if self.hints != 3 || block.is_none() {
            return Hints { channel, block, instances };
        }
        // Numbered by distance, a block has one peer each way, as in a ring.
        let ranks = self.shape.ranks;
        let distances =
            sources.iter().map(|it| (destination.rank.index() + ranks - it.rank.index()) % ranks);
        Hints { channel: None, block: distances.max().map(|it| it as u16), instances }
    }

    fn finish(&mut self) {
        if let Collective::Custom(custom) = &mut self.shape.collective {
            let outputs = self.sums.iter().filter(|(slot, _)| slot.buffer == Buffer::Output);
            Arc::make_mut(custom).postcondition =
                Some(outputs.map(|(slot, sum)| (*slot, sum.clone())).collect());
            return;
        }
        let count = self.shape.segment_chunks;
        let mut segments = Vec::new();
        for rank in self.shape.all_ranks() {
            let offsets = (0..self.shape.output_chunks(rank)).step_by(count as usize);
            segments.extend(offsets.map(|offset| Slot { rank, buffer: Buffer::Output, offset }));
        }
        self.rng.shuffle(&mut segments);
        for output in segments {
            self.deliver(output, count);
        }
    }

    /// Sums a segment's inputs in random order, with stops in scratch on the way.
    fn deliver(&mut self, output: Slot, count: u32) {
        let mut terms: Vec<_> = self.shape.contributions(output.rank, output.offset).collect();
        self.rng.shuffle(&mut terms);
        for stop in 0..self.rng.u32(..4) {
            let offset = stop % 2 * count;
            let scratch = Slot { rank: self.rank(), buffer: Buffer::Scratch, offset };
            let taken: Vec<_> = terms.drain(..self.rng.usize(1..=terms.len().min(3))).collect();
            self.assign(scratch, &taken, count);
            terms.insert(0, scratch);
        }
        self.rng.shuffle(&mut terms);
        self.assign(output, &terms, count);
    }
}
