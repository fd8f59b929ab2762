//! Floating-point addition is not associative, so ranks agree only if they add in the same order.

use crate::{calls, proved};
use msccl_algorithms::Builtin;
use msccl_compiler::{Buffer, CollectiveKind, Operand, Slot, Verified};
use std::collections::{HashMap, VecDeque};

/// Runs a program on text, where a sum shows its brackets. Gives each rank's output.
fn bracketed_outputs(proof: &Verified) -> Vec<Vec<String>> {
    let (program, shape) = (proof.program(), proof.program().shape());
    let place = |slot: Slot| shape.canonical(proof.placement(), slot);
    let buffer =
        |rank, buffer| (0..shape.segment_chunks).map(move |offset| Slot { rank, buffer, offset });
    let inputs = shape.all_ranks().flat_map(|rank| buffer(rank, Buffer::Input));
    let mut memory: HashMap<_, _> = inputs.map(|slot| (place(slot), slot.to_string())).collect();
    let mut links: HashMap<_, VecDeque<String>> = HashMap::new();
    for &at in proof.order() {
        for transfer in &program.step(at).transfers {
            for chunk in 0..transfer.count {
                let terms = transfer.sources.iter().map(|source| match *source {
                    Operand::Chunks(slot) => memory[&place(slot.plus(chunk))].clone(),
                    Operand::Link { peer, channel } => {
                        links.get_mut(&(peer, at.rank, channel)).unwrap().pop_front().unwrap()
                    }
                });
                let sum =
                    terms.reduce(|a, b| format!("({} + {})", (&a).min(&b), (&a).max(&b))).unwrap();
                for destination in &transfer.destinations {
                    match *destination {
                        Operand::Chunks(slot) => {
                            _ = memory.insert(place(slot.plus(chunk)), sum.clone())
                        }
                        Operand::Link { peer, channel } => {
                            links
                                .entry((at.rank, peer, channel))
                                .or_default()
                                .push_back(sum.clone());
                        }
                    }
                }
            }
        }
    }
    let output = |rank| buffer(rank, Buffer::Output).map(|slot| memory[&slot].clone()).collect();
    shape.all_ranks().map(output).collect()
}

#[test]
fn every_allreduce_gives_all_ranks_the_same_bits() {
    let is_allreduce = |it: &&Builtin| it.signature().collective == CollectiveKind::AllReduce;
    for builtin in Builtin::all().iter().filter(is_allreduce) {
        for call in calls(builtin) {
            let schedule = proved(builtin.name, &call);
            let outputs: Vec<_> = schedule.proofs().iter().flat_map(bracketed_outputs).collect();
            assert!(outputs.iter().all(|it| *it == outputs[0]), "{} {call:?}", builtin.name);
        }
    }
}
