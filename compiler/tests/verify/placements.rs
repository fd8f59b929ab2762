//! How a schedule reports the faults of its placements.

use crate::build::{input, output, program, ring, step};
use msccl_compiler::{Collective, Placement, Program, Schedule, Sources};

fn messages(programs: impl IntoIterator<Item = Program>) -> Vec<String> {
    let faults = Schedule::prove(programs, Sources::default()).map(drop).unwrap_err();
    faults.into_iter().map(|it| it.message).collect()
}

fn claiming(placements: &[Placement], program: Program) -> Program {
    Program { placements: placements.to_vec(), ..program }
}

/// Out of place, a step must copy the input.
fn idle() -> Program {
    program(Collective::AllReduce, 1, vec![Vec::new()])
}

#[test]
fn a_fault_of_one_placement_names_it() {
    let found = messages([claiming(&Placement::ALL, idle())]);
    assert!(
        matches!(&found[..], [it] if it.starts_with("in an out-of-place call, no step writes"))
    );
}

#[test]
fn a_fault_of_both_is_given_once() {
    let stray = vec![vec![vec![step(&[input(0, 1)], &[output(0, 0)])]]];
    let found = messages([claiming(&Placement::ALL, program(Collective::AllReduce, 1, stray))]);
    assert!(matches!(&found[..], [it] if it.starts_with("rank 0 block 0 step 0 reads")));
}

#[test]
fn claims_must_be_present_distinct_and_alike() {
    assert!(messages([claiming(&[], idle())])[0].contains("neither"));
    assert!(messages([ring(2), ring(2)])[0].contains("twice"));
    assert!(messages([idle(), ring(2)])[0].contains("differ"));
}
