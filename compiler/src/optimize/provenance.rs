//! The way that each output chunk took through a proved program.

use super::graph::{Graph, Held, Node};
use crate::{Operand, Slot, StepRef, Verified};
use rustc_hash::FxHashMap;

/// Where a value was last handled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// Nowhere yet: it lies where the caller put it.
    Input(Slot),
    /// An index into [`Provenance::hops`].
    Hop(u32),
}

/// One chunk of one transfer.
#[derive(Clone, Debug)]
pub struct Hop {
    pub at: StepRef,
    /// Which of the step's transfers.
    pub transfer: usize,
    /// One for each of the transfer's sources.
    pub sources: Vec<Origin>,
}

/// Following [`Hop::sources`] back from an output visits exactly the steps that it depends on for
/// its data.
#[derive(Clone, Debug)]
pub struct Provenance {
    /// Each comes after those that it reads from.
    pub hops: Vec<Hop>,
    /// Every output chunk that holds a value at the end, in order of slot.
    pub outputs: Vec<(Slot, Origin)>,
}

impl Provenance {
    pub fn of(proof: &Verified) -> Self {
        let program = proof.program();
        let memory = |slot| program.shape().canonical(proof.placement(), slot);
        let (mut graph, mut events, mut writers) =
            (Graph::default(), Vec::new(), FxHashMap::default());
        let outputs = graph.replay_watching(proof, 1, |event| {
            for destination in &program.step(event.at).transfers[event.transfer].destinations {
                if let Operand::Chunks(slot) = destination {
                    writers.insert(memory(slot.plus(event.chunk)), events.len() as u32);
                }
            }
            events.push((event.at, event.transfer, event.sources.to_vec()));
        });
        let origin = |(value, writer): Held| match (writer, graph.nodes[value.index()]) {
            (Some(hop), _) => Origin::Hop(hop),
            (None, Node::Input(slot)) => Origin::Input(slot),
            (None, _) => unreachable!("only an input is there before anything writes it"),
        };
        let hops = events.into_iter().map(|(at, transfer, sources)| Hop {
            at,
            transfer,
            sources: sources.into_iter().map(origin).collect(),
        });
        let outputs = (outputs.into_iter())
            .map(|(slot, value)| (slot, origin((value, writers.get(&memory(slot)).copied()))));
        Provenance { hops: hops.collect(), outputs: outputs.collect() }
    }
}
