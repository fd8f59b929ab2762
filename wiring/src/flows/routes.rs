//! Follows each chunk of a proved all-to-all from its input to its output.

use msccl_compiler::{Buffer, Channel, Collective, Operand, Rank, Slot, Verified};
use rustc_hash::{FxHashMap, FxHasher};
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::hash::{Hash, Hasher};
use std::ops::Range;

/// The route of every part of every pair's share.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Routes {
    ranks: usize,
    chunks: u32,
    /// The flows that some rank relays or that split a share, by destination, source and chunk.
    /// Every other share goes whole and in one hop.
    listed: Vec<Listed>,
    /// The ranks on their ways, one after the other.
    visits: Vec<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Listed {
    chunks: Range<u32>,
    visits: Range<usize>,
}

/// Neighbouring chunks of one share that take the same way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flow<'a> {
    pub chunks: Range<u32>,
    /// From the source to the destination. No rank follows itself.
    pub ranks: &'a [u16],
}

/// A chunk, as it is on some rank.
#[derive(Clone, Copy)]
struct Visit {
    rank: Rank,
    /// The visit before, or `None` on the chunk's own rank.
    previous: Option<u32>,
}

/// What each place holds while the program runs: a visit, or `None` for a sum, which no output of an
/// all-to-all can stem from.
#[derive(Default)]
struct Trace {
    visits: Vec<Visit>,
    memory: FxHashMap<Slot, Option<u32>>,
    messages: FxHashMap<(Rank, Rank, Channel), VecDeque<Option<u32>>>,
}

impl Trace {
    fn visit(&mut self, rank: Rank, previous: Option<u32>) -> u32 {
        self.visits.push(Visit { rank, previous });
        self.visits.len() as u32 - 1
    }

    fn carried(&mut self, value: Option<u32>, to: Rank) -> Option<u32> {
        value.map(|it| if self.visits[it as usize].rank == to { it } else { self.visit(to, value) })
    }

    /// The proof lets a step read an unwritten place only if that is an input.
    fn read(&mut self, slot: Slot) -> Option<u32> {
        self.memory.get(&slot).copied().unwrap_or_else(|| Some(self.visit(slot.rank, None)))
    }

    /// The program has no races, so any order that its waits allow gives the same.
    fn of(proof: &Verified) -> Trace {
        let (program, mut trace) = (proof.program(), Trace::default());
        let place = |slot: Slot, k| program.shape().canonical(proof.placement(), slot.plus(k));
        let mut values = Vec::new();
        for (at, transfer) in proof
            .order()
            .iter()
            .flat_map(|&at| program.step(at).transfers.iter().map(move |it| (at, it)))
        {
            for &source in &transfer.sources {
                values.clear();
                for k in 0..transfer.count {
                    let value = match source {
                        Operand::Chunks(slot) => trace.read(place(slot, k)),
                        Operand::Link { peer, channel } => {
                            let queue = trace.messages.entry((peer, at.rank, channel));
                            queue.or_default().pop_front().flatten()
                        }
                    };
                    let value = value.filter(|_| transfer.sources.len() == 1);
                    values.push(trace.carried(value, at.rank));
                }
            }
            for &destination in &transfer.destinations {
                for (k, &value) in (0..).zip(&values) {
                    match destination {
                        Operand::Chunks(slot) => {
                            let value = trace.carried(value, slot.rank);
                            trace.memory.insert(place(slot, k), value);
                        }
                        Operand::Link { peer, channel } => {
                            let queue = trace.messages.entry((at.rank, peer, channel));
                            queue.or_default().push_back(value);
                        }
                    }
                }
            }
        }
        trace
    }

    fn way(&mut self, output: Slot) -> Vec<u16> {
        let last = self.read(output);
        let back = std::iter::successors(last, |&it| self.visits[it as usize].previous);
        let mut ranks: Vec<_> = back.map(|it| self.visits[it as usize].rank.0).collect();
        ranks.reverse();
        ranks
    }
}

impl Routes {
    /// Fails unless the program is an all-to-all, each of whose ways joins the right two ranks.
    pub fn of(proof: &Verified) -> Result<Routes, String> {
        let shape = proof.program().shape();
        if shape.collective != Collective::AllToAll {
            return Err(format!("it computes {}, not alltoall", shape.collective.kind()));
        }
        let (mut trace, chunks) = (Trace::of(proof), shape.segment_chunks);
        let mut routes =
            Routes { ranks: shape.ranks, chunks, listed: Vec::new(), visits: Vec::new() };
        let pairs = shape.all_ranks().flat_map(|to| shape.all_ranks().map(move |from| (from, to)));
        for (source, rank) in pairs {
            let offset = |chunk| u32::from(source.0) * chunks + chunk;
            let output = |chunk| Slot { rank, buffer: Buffer::Output, offset: offset(chunk) };
            let ways: Vec<_> = (0..chunks).map(|chunk| trace.way(output(chunk))).collect();
            if ways.iter().any(|it| (it.first(), it.last()) != (Some(&source.0), Some(&rank.0))) {
                return Err(format!("no way leads from rank {source} to rank {rank}"));
            }
            if ways.iter().all(|it| it.len() <= 2) {
                continue;
            }
            let mut first = 0;
            for alike in ways.chunk_by(|one, other| one == other) {
                let (end, start) = (first + alike.len() as u32, routes.visits.len());
                routes.visits.extend(&alike[0]);
                routes
                    .listed
                    .push(Listed { chunks: first..end, visits: start..routes.visits.len() });
                first = end;
            }
        }
        Ok(routes)
    }

    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// The chunks that a share is cut into.
    pub fn chunks(&self) -> u32 {
        self.chunks
    }

    /// Whether no rank relays anything.
    pub fn is_one_hop(&self) -> bool {
        self.listed.is_empty()
    }

    /// Whether the flow is all of a share, and takes it to another rank in one hop.
    pub fn is_whole_in_one_hop(&self, flow: &Flow<'_>) -> bool {
        flow.ranks.len() == 2 && flow.chunks == (0..self.chunks)
    }

    /// Equal for equal routes, in every process.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = FxHasher::default();
        self.hash(&mut hasher);
        hasher.finish()
    }

    /// Visits all flows, by destination, source and chunk.
    pub fn each_flow(&self, mut visit: impl FnMut(Flow<'_>)) {
        let flow = |it: &Listed| Flow {
            chunks: it.chunks.clone(),
            ranks: &self.visits[it.visits.clone()],
        };
        let mut listed = self.listed.iter().map(flow).peekable();
        for destination in 0..self.ranks as u16 {
            for source in 0..self.ranks as u16 {
                let mut is_listed = false;
                while let Some(flow) = listed.next_if(|it| it.pair() == (source, destination)) {
                    is_listed = true;
                    visit(flow);
                }
                if !is_listed {
                    let ranks = &[source, destination][..1 + usize::from(source != destination)];
                    visit(Flow { chunks: 0..self.chunks, ranks });
                }
            }
        }
    }

    /// The bytes of a share of `bytes` that some of its chunks stand for.
    pub fn part(bytes: u64, chunks: Range<u32>, of: u32) -> Range<u64> {
        let chunk = bytes.div_ceil(of.into()).next_multiple_of(16);
        let border = |index: u32| (u64::from(index) * chunk).min(bytes);
        border(chunks.start)..border(chunks.end)
    }
}

impl Flow<'_> {
    /// The source and the destination.
    pub fn pair(&self) -> (u16, u16) {
        (self.ranks[0], self.ranks[self.ranks.len() - 1])
    }
}
