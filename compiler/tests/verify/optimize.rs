//! The optimiser and the routes on random programs that use the whole representation.

use crate::oracle::Oracle;
use crate::{accepted, random};
use msccl_compiler::{Form, Origin, Placement, Provenance, Slot, Verified, optimize};

fn random_proofs() -> impl Iterator<Item = (u64, Verified)> {
    let program = |seed| random::correct_program(&mut fastrand::Rng::with_seed(seed));
    (0..150).map(move |seed| (seed, accepted(&program(seed))))
}

#[test]
fn random_programs_have_both_forms_for_all_placements() {
    for (seed, proof) in random_proofs() {
        for form in [Form::Staged, Form::Direct] {
            for wish in [&Placement::ALL[..1], &Placement::ALL[1..], &Placement::ALL] {
                let variant = optimize(&proof, form, wish)
                    .unwrap_or_else(|faults| panic!("seed {seed}, {form} {wish:?}: {}", faults[0]));
                assert!(wish.iter().all(|&placement| variant.serves(placement)));
            }
        }
    }
}

fn inputs_of(routes: &Provenance, origin: Origin) -> Vec<Slot> {
    match origin {
        Origin::Input(slot) => vec![slot],
        Origin::Hop(hop) => {
            routes.hops[hop as usize].sources.iter().flat_map(|&it| inputs_of(routes, it)).collect()
        }
    }
}

#[test]
fn routes_lead_back_to_the_inputs_of_each_sum() {
    for (seed, proof) in random_proofs() {
        let (routes, oracle) = (Provenance::of(&proof), Oracle(proof.program()));
        let memory = oracle.run().unwrap();
        for &(output, origin) in &routes.outputs {
            let (mut found, mut expected) =
                (inputs_of(&routes, origin), memory[&oracle.home(output)].clone());
            found.sort();
            expected.sort();
            assert_eq!(found, expected, "seed {seed}: {output}");
        }
    }
}
