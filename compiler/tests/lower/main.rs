//! Lowering, judged by the verifier and against the sequential reading on floats.

mod faults;
mod floats;
mod flows;
mod optimize;
mod plans;
mod random;

use msccl_compiler::{
    Block, Code, Dataflow, LowerOptions, Operand, Placement, Program, Rank, lower, replicate,
    verify,
};
use std::collections::BTreeSet;
use std::sync::Arc;

fn instances(instances: u16) -> LowerOptions {
    LowerOptions { instances, ..LowerOptions::default() }
}

/// Checks that `program` is proved, and gives the bits that `dataflow` gives when read in order.
fn prove(dataflow: &Dataflow, program: Program) -> Arc<Program> {
    let (placement, program) = (program.placements[0], Arc::new(program));
    let (name, shape) = (&program.header.name, program.shape());
    let proof = verify(Arc::clone(&program), placement)
        .unwrap_or_else(|faults| panic!("{name}, {placement}: {}", faults[0]));
    let inputs = floats::inputs(shape, 1);
    let memory = floats::run(&proof, &inputs);
    let parts = shape.segment_chunks / dataflow.header.shape.segment_chunks;
    for (slot, expected) in floats::read_in_order(dataflow, parts, &inputs) {
        let found = memory[&shape.canonical(placement, slot)];
        assert_eq!(found.to_bits(), expected.to_bits(), "{name}, {placement}: {slot}");
    }
    program
}

fn proved(dataflow: &Dataflow, placement: Placement, options: &LowerOptions) -> Arc<Program> {
    prove(dataflow, lower(dataflow, placement, options).expect("the dataflow lowers"))
}

fn links<'a>(operands: impl Iterator<Item = &'a Operand>) -> BTreeSet<(Rank, u32)> {
    let links = operands.filter_map(|operand| match *operand {
        Operand::Link { peer, channel } => Some((peer, channel.0)),
        Operand::Chunks(_) => None,
    });
    links.collect()
}

/// Whether the block has one connection each way at most, on one channel, as XML needs.
fn has_plain_connections(block: &Block) -> bool {
    let transfers = || block.steps.iter().flat_map(|step| &step.transfers);
    let inward = links(transfers().flat_map(|it| &it.sources));
    let outward = links(transfers().flat_map(|it| &it.destinations));
    let channels: BTreeSet<_> = inward.iter().chain(&outward).map(|link| link.1).collect();
    inward.len() <= 1 && outward.len() <= 1 && channels.len() <= 1
}

/// Checks what the XML writer and the executors expect of every lowered step.
fn assert_msccl_steps(program: &Program) {
    for (at, step) in program.steps() {
        assert!(step.waits.iter().all(|wait| wait.rank == at.rank && wait.block != at.block));
        let [transfer] = &step.transfers[..] else { panic!("{at} has not one transfer") };
        let spell = |operands: &[Operand]| -> String {
            let letters = operands.iter().map(|operand| match *operand {
                Operand::Chunks(slot) if slot.rank == at.rank => 'c',
                Operand::Link { peer, .. } if peer != at.rank => 'l',
                _ => panic!("{at} has the operand {operand:?}"),
            });
            letters.collect()
        };
        let form = format!("{}>{}", spell(&transfer.sources), spell(&transfer.destinations));
        let with_messages = ["c>l", "l>c", "l>cl", "lc>l", "lc>c", "lc>cl"];
        assert!(form.trim_start_matches('c') == ">c" || with_messages.contains(&&*form), "{form}");
    }
}

#[test]
fn random_dataflows_keep_their_sequential_reading() {
    let (cases, mut refused) = (1500, 0);
    for seed in 0..cases {
        let (dataflow, options) = random::case(seed);
        for placement in Placement::ALL {
            let program = match lower(&dataflow, placement, &options) {
                Ok(program) => prove(&dataflow, program),
                Err(faults) => {
                    assert_eq!(faults[0].code, Code::Connection, "seed {seed}: {}", faults[0]);
                    assert!(dataflow.assignments.iter().any(|it| it.hints.block.is_some()));
                    refused += 1;
                    continue;
                }
            };
            assert_msccl_steps(&program);
            for rank in &program.ranks {
                assert!(rank.blocks.len() <= options.block_budget, "seed {seed}");
                let is_full = rank.blocks.len() == options.block_budget;
                assert!(is_full || rank.blocks.iter().all(has_plain_connections), "seed {seed}");
            }
            assert_eq!(lower(&dataflow, placement, &options).as_ref(), Ok(&*program));
        }
    }
    assert!(refused < cases / 4, "{refused} programs had hints that clash");
}

#[test]
fn copies_of_random_programs_are_proved() {
    for seed in 0..300 {
        let (dataflow, options) = random::case(seed);
        for program in Placement::ALL.into_iter().flat_map(|it| lower(&dataflow, it, &options)) {
            let copies = prove(&dataflow, replicate(&program, 3).unwrap());
            assert_eq!(copies.shape().segment_chunks, 3 * program.shape().segment_chunks);
            assert_eq!(copies.ranks[0].blocks.len(), 3 * program.ranks[0].blocks.len());
        }
    }
}

#[test]
fn what_msccl_tools_miscompiles_is_proved() {
    for dataflow in [flows::reduce_on_receive(), flows::growing_moves()] {
        for placement in Placement::ALL {
            let plain = proved(&dataflow, placement, &instances(1));
            for count in [2, 3] {
                proved(&dataflow, placement, &instances(count));
                prove(&dataflow, replicate(&plain, count).unwrap());
            }
        }
    }
}
