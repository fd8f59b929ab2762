//! Operands in another rank's buffers.

use crate::build::{after, at, input, link, output, program, scratch, step, step_mut};
use crate::{accepted, placed, rejected};
use msccl_compiler::{Code, Collective, Placement, Program, Rank, Step};

/// Each of two ranks sums both inputs, then waits until the other has done so too.
fn pull() -> Program {
    let rank = |me| {
        let sum = step(&[input(0, 0), input(1, 0)], &[output(me, 0)]);
        vec![vec![sum, after(&[at(1 - me, 0, 0)], Step::default())]]
    };
    program(Collective::AllReduce, 1, vec![rank(0), rank(1)])
}

fn broadcast(root: Vec<Step>, other: Vec<Step>) -> Program {
    program(Collective::Broadcast { root: Rank(0) }, 1, vec![vec![root], vec![other]])
}

fn push() -> Step {
    step(&[input(0, 0)], &[output(0, 0), output(1, 0)])
}

#[test]
fn reading_a_peer_is_sound_if_the_owner_waits_for_it() {
    let proof = accepted(&pull());
    assert!(proof.implied_waits().is_empty() && proof.implied_peer_waits().is_empty());
}

#[test]
fn the_owner_must_not_end_the_call_before_a_read() {
    let mut program = pull();
    step_mut(&mut program, at(1, 0, 1)).waits.clear();
    let fault = rejected(&program, Code::Race, "reads input[1][0], but rank 1 may have ended");
    assert_eq!(fault.steps, [at(0, 0, 0)]);
}

#[test]
fn the_owner_must_not_end_the_call_before_a_write() {
    rejected(&broadcast(vec![push()], vec![]), Code::Race, "writes output[1][0], but rank 1");
}

#[test]
fn a_wait_for_an_earlier_step_does_not_cover_the_access() {
    let wait = |step| vec![after(&[at(0, 0, step)], Step::default())];
    let root = vec![Step::default(), push(), Step::default()];
    rejected(&broadcast(root.clone(), wait(0)), Code::Race, "may have ended");
    accepted(&broadcast(root, wait(2)));
}

#[test]
fn a_message_that_stands_in_for_the_wait_is_listed() {
    let root = vec![push(), step(&[input(0, 0)], &[link(1, 0)])];
    let proof = accepted(&broadcast(root, vec![step(&[link(0, 0)], &[scratch(1, 0)])]));
    assert_eq!(proof.implied_peer_waits(), [(at(0, 0, 0), at(1, 0, 0))]);
    assert!(proof.implied_waits().is_empty());
}

#[test]
fn in_place_a_write_races_with_the_peers_read() {
    rejected(&placed(pull(), Placement::InPlace), Code::Race, "in no fixed order");
}

#[test]
fn a_peers_scratch_is_private() {
    let mut program = pull();
    step_mut(&mut program, at(0, 0, 0)).transfers[0].destinations.push(scratch(1, 0));
    rejected(&program, Code::OutOfBounds, "another rank's scratch");
}

#[test]
fn a_peers_input_stays_intact() {
    let sum = step(&[input(0, 0), input(1, 0)], &[output(0, 0), input(1, 0)]);
    let ranks = vec![vec![vec![sum]], vec![vec![after(&[at(0, 0, 0)], Step::default())]]];
    let reduce = program(Collective::Reduce { root: Rank(0) }, 1, ranks);
    rejected(&reduce, Code::ClobberedInput, "writes input[1][0]");
}

#[test]
fn bounds_are_the_owners() {
    let root = vec![step(&[input(1, 0)], &[output(0, 0)])];
    let other = vec![after(&[at(0, 0, 0)], Step::default())];
    rejected(&broadcast(root, other), Code::OutOfBounds, "rank 1's input has 0 chunks");
}

#[test]
fn waits_across_ranks_can_deadlock() {
    let mut program = pull();
    step_mut(&mut program, at(0, 0, 0)).waits.push(at(1, 0, 1));
    let fault = rejected(&program, Code::Deadlock, "2 blocks");
    assert_eq!(fault.steps, [at(0, 0, 0), at(1, 0, 1)]);
}
