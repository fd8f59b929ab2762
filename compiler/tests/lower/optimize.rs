//! The optimiser on lowered random dataflows, judged on floats rather than by its own replay.

use crate::{floats, random};
use msccl_compiler::{Form, Placement, Slot, Variant, Verified, lower, optimize, verify};
use std::sync::Arc;

/// Gives each merged chunk the first of its original chunks.
fn merged(chunks: &floats::Chunks, grain: u32) -> floats::Chunks {
    let firsts = chunks.iter().filter(|(slot, _)| slot.offset % grain == 0);
    firsts.map(|(&slot, &value)| (Slot { offset: slot.offset / grain, ..slot }, value)).collect()
}

fn assert_bits(variant: &Variant, inputs: &floats::Chunks, expected: &floats::Chunks) {
    for proof in variant.proofs() {
        let (header, placement) = (&proof.program().header, proof.placement());
        let memory = floats::run(proof, &merged(inputs, variant.grain()));
        for (slot, expected) in merged(expected, variant.grain()) {
            let found = memory[&header.shape.canonical(placement, slot)];
            let (name, form) = (&header.name, variant.form());
            assert_eq!(found.to_bits(), expected.to_bits(), "{name}, {form}, {placement}: {slot}");
        }
    }
}

fn variants(proof: &Verified) -> impl Iterator<Item = Variant> {
    let wishes = [&Placement::ALL[..1], &Placement::ALL[1..], &Placement::ALL];
    let cases = [Form::Staged, Form::Direct].map(|form| wishes.map(|wish| (form, wish)));
    cases.into_iter().flatten().map(|(form, wish)| {
        let (name, from) = (&proof.program().header.name, proof.placement());
        optimize(proof, form, wish)
            .unwrap_or_else(|faults| panic!("{name} {from} to {form} {wish:?}: {}", faults[0]))
    })
}

#[test]
fn optimised_random_dataflows_keep_their_bits() {
    let mut merges = 0;
    for seed in 0..500 {
        let (dataflow, options) = random::case(seed);
        for program in Placement::ALL.into_iter().flat_map(|it| lower(&dataflow, it, &options)) {
            let inputs = floats::inputs(program.shape(), seed);
            let parts = program.shape().segment_chunks / dataflow.header.shape.segment_chunks;
            let expected = floats::read_in_order(&dataflow, parts, &inputs);
            let placement = program.placements[0];
            for variant in variants(&verify(Arc::new(program), placement).unwrap()) {
                assert_bits(&variant, &inputs, &expected);
                merges += usize::from(variant.grain() > 1);
            }
        }
    }
    assert!(merges > 100, "only {merges} cases merged chunks");
}
