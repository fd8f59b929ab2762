//! What an executor must know about the values that a proved program moves.

use super::graph::{Graph, Node};
use crate::{Buffer, Operand, StepRef, Verified};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// One chunk of one transfer.
#[derive(Clone, Debug, Default)]
pub struct ChunkFacts {
    /// The sources, by index, that are first reads: inputs that a pre-multiplied sum must scale.
    pub fresh_sources: SmallVec<[u16; 4]>,
    /// Whether this is where a sum gets its last term, so that an average must divide.
    pub completes_sum: bool,
    /// The chunk's place in its segment, which says how long it is when chunks are ragged.
    pub position: u32,
}

#[derive(Debug)]
pub struct Provenance {
    /// For each step, its transfers' chunks one after the other.
    steps: FxHashMap<StepRef, Vec<ChunkFacts>>,
    /// No value is ever put at another position of a segment than the one it came from, so the
    /// last chunks of a segment may be short.
    pub keeps_positions: bool,
    /// Every output is written, and is a sum of as many terms as there are ranks, finished at one
    /// place. Only then can integers be averaged.
    pub sums_complete: bool,
    /// No output is an input that nothing has read, which a pre-multiplied sum would leave unscaled.
    pub writes_every_output: bool,
}

impl Provenance {
    pub fn of(proof: &Verified) -> Self {
        let (program, shape) = (proof.program(), proof.program().shape());
        let mut graph = Graph::default();
        let mut events = Vec::new();
        let outputs = graph.replay_watching(proof, 1, |event| {
            let fresh = (0..).zip(event.sources).filter(|(_, source)| source.1.is_none());
            let fresh: SmallVec<[u16; 4]> = fresh.map(|(index, _)| index).collect();
            events.push((event.at, event.transfer, event.chunk, event.result, fresh));
        });

        let mut keeps_positions = true;
        let mut summaries: Vec<(u32, usize)> = Vec::with_capacity(graph.nodes.len());
        for node in &graph.nodes {
            summaries.push(match *node {
                Node::Input(slot) => (slot.offset % shape.segment_chunks, 1),
                Node::Moved(value, _) => summaries[value.index()],
                Node::Sum(a, b) => {
                    let (a, b) = (summaries[a.index()], summaries[b.index()]);
                    keeps_positions &= a.0 == b.0;
                    (a.0, a.1.saturating_add(b.1))
                }
            });
        }

        let mut steps: FxHashMap<_, Vec<_>> = FxHashMap::default();
        let mut written = rustc_hash::FxHashSet::default();
        for (at, transfer, chunk, result, fresh_sources) in events {
            let transfer = &program.step(at).transfers[transfer];
            let (position, terms) = summaries[result.index()];
            for destination in &transfer.destinations {
                let Operand::Chunks(slot) = *destination else { continue };
                if slot.buffer != Buffer::Scratch {
                    keeps_positions &= (slot.offset + chunk) % shape.segment_chunks == position;
                    written.insert(shape.canonical(proof.placement(), slot.plus(chunk)));
                }
            }
            let completes_sum = transfer.sources.len() > 1 && terms == shape.ranks;
            steps.entry(at).or_default().push(ChunkFacts {
                fresh_sources,
                completes_sum,
                position,
            });
        }
        Provenance {
            steps,
            keeps_positions,
            sums_complete: outputs
                .iter()
                .all(|(_, value)| summaries[value.index()].1 == shape.ranks),
            writes_every_output: (outputs.iter())
                .all(|&(slot, _)| written.contains(&shape.canonical(proof.placement(), slot))),
        }
    }

    /// The facts of a step's transfers, chunk by chunk.
    pub fn step(&self, at: StepRef) -> &[ChunkFacts] {
        self.steps.get(&at).map_or(&[], Vec::as_slice)
    }
}
