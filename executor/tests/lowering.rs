//! Lowered dataflows give, on the CPU back end, the bits that their sequential reading gives.

// These are the compiler's test cases, of which only some are used here.
#[allow(dead_code)]
#[path = "../../compiler/tests/lower/floats.rs"]
mod floats;
#[allow(dead_code)]
#[path = "../../compiler/tests/lower/flows.rs"]
mod flows;
#[path = "../../compiler/tests/lower/random.rs"]
mod random;

use msccl_compiler::{Dataflow, LowerOptions, Placement, Program, Schedule, Sources, lower_each};
use msccl_executor::{Algorithm, Backend, Communicator, Device, Options};
use msccl_harness::Trial;

/// Runs both placements, with one float in each chunk.
fn assert_sequential(dataflow: &Dataflow, programs: Vec<Program>) {
    let algorithm = Algorithm::of(Schedule::prove(programs, Sources::default()).unwrap().into());
    let shape = algorithm.shape();
    let inputs = floats::inputs(shape, 1);
    let parts = shape.segment_chunks / dataflow.header.shape.segment_chunks;
    let expected = floats::read_in_order(dataflow, parts, &inputs);

    let call = Trial::of(&algorithm, shape.segment_chunks as usize);
    let devices = vec![Device::open(Backend::Cpu, 0).unwrap(); shape.ranks];
    let communicators = Communicator::local(&devices, &Options::default()).unwrap();
    let rigs = msccl_harness::rigs(communicators, call.bytes(), false).unwrap();
    for placement in Placement::ALL {
        let call = Trial { placement, ..call.clone() };
        let outputs = msccl_harness::on_each(&rigs, |rig| {
            let own = inputs.iter().filter(|(slot, _)| slot.rank.index() == rig.comm.rank());
            rig.run(&call, &Vec::from_iter(own.flat_map(|(_, value)| value.to_ne_bytes())))
        });
        let outputs = outputs.unwrap_or_else(|error| panic!("{algorithm:?}, {placement}: {error}"));
        for (slot, value) in &expected {
            let found = outputs[slot.rank.index()].as_chunks().0[slot.offset as usize];
            assert_eq!(found, value.to_ne_bytes(), "{algorithm:?}, {placement}: {slot}");
        }
    }
}

#[test]
fn random_dataflows_keep_their_sequential_reading() {
    let mut ran = 0;
    for (dataflow, options) in (0..120).map(random::case) {
        // Some random block hints clash, and are refused.
        if let Ok(programs) = lower_each(&dataflow, &Placement::ALL, &options) {
            assert_sequential(&dataflow, programs);
            ran += 1;
        }
    }
    assert!(ran > 100, "only {ran} dataflows ran");
}

fn assert_sequential_with_instances(dataflow: &Dataflow) {
    for instances in 1..=3 {
        let options = LowerOptions { instances, ..LowerOptions::default() };
        assert_sequential(dataflow, lower_each(dataflow, &Placement::ALL, &options).unwrap());
    }
}

#[test]
fn a_reduce_on_receive_is_right_out_of_place() {
    assert_sequential_with_instances(&flows::reduce_on_receive());
}

#[test]
fn instances_of_moves_of_several_chunks_are_right() {
    assert_sequential_with_instances(&flows::growing_moves());
}

/// These move no chunk to another position, but treat a buffer's chunks differently.
#[test]
fn a_custom_collective_keeps_the_borders_of_its_chunks() {
    for (dataflow, options) in [172, 200].map(random::case) {
        assert_sequential(&dataflow, lower_each(&dataflow, &Placement::ALL, &options).unwrap());
    }
}
