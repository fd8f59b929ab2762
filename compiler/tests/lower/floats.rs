//! Runs dataflows and programs on floats. The verifier takes sums as multisets, so only this shows
//! that lowering keeps their order.

use msccl_compiler::{Buffer, Dataflow, Operand, Shape, Slot, Verified};
use std::collections::{BTreeMap, VecDeque};

/// One float for each chunk.
pub type Chunks = BTreeMap<Slot, f32>;

/// Of such different magnitudes that most other orders of a sum round differently.
pub fn inputs(shape: &Shape, seed: u64) -> Chunks {
    let mut rng = fastrand::Rng::with_seed(seed);
    let slots = shape.all_ranks().flat_map(|rank| {
        (0..shape.input_chunks(rank)).map(move |offset| Slot {
            rank,
            buffer: Buffer::Input,
            offset,
        })
    });
    slots.map(|slot| (slot, (rng.f32() - 0.5) * 3f32.powi(rng.i32(0..6)))).collect()
}

/// The outputs that the sequential reading writes, with each chunk cut in `parts`.
pub fn read_in_order(dataflow: &Dataflow, parts: u32, inputs: &Chunks) -> Chunks {
    let mut memory = inputs.clone();
    for it in &dataflow.assignments {
        let results = (0..it.count * parts).map(|part| {
            let at = |slot: Slot| Slot { offset: slot.offset * parts + part, ..slot };
            let terms = it.sources.iter().map(|&source| memory[&at(source)]);
            (at(it.destination), terms.reduce(|sum, term| sum + term).unwrap())
        });
        let results: Vec<_> = results.collect();
        memory.extend(results);
    }
    memory.retain(|slot, _| slot.buffer == Buffer::Output);
    memory
}

/// The memory after a run, under canonical names.
pub fn run(proof: &Verified, inputs: &Chunks) -> Chunks {
    let name = |slot| proof.program().shape().canonical(proof.placement(), slot);
    let mut memory: Chunks = inputs.iter().map(|(&slot, &value)| (name(slot), value)).collect();
    let mut fifos: BTreeMap<_, VecDeque<f32>> = BTreeMap::new();
    for &at in proof.order() {
        let transfers = proof.program().step(at).transfers.iter();
        for (transfer, chunk) in transfers.flat_map(|it| (0..it.count).map(move |n| (it, n))) {
            let terms = transfer.sources.iter().map(|source| match *source {
                Operand::Chunks(slot) => memory[&name(slot.plus(chunk))],
                Operand::Link { peer, channel } => {
                    fifos.get_mut(&(peer, at.rank, channel)).unwrap().pop_front().unwrap()
                }
            });
            let sum = terms.reduce(|sum, term| sum + term).unwrap();
            for destination in &transfer.destinations {
                match *destination {
                    Operand::Chunks(slot) => memory.extend([(name(slot.plus(chunk)), sum)]),
                    Operand::Link { peer, channel } => {
                        fifos.entry((at.rank, peer, channel)).or_default().push_back(sum);
                    }
                }
            }
        }
    }
    memory
}
