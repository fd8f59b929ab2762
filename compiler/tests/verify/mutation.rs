//! Correct programs are accepted, and their mutants get the oracle's verdict.

use crate::build::{ring, step_mut, two_step_alltoall};
use crate::oracle::Oracle;
use crate::random::correct_program;
use crate::verdict;
use fastrand::Rng;
use msccl_compiler::Code::{Connection, Deadlock, OutOfBounds, Race, Uninitialized, WrongResult};
use msccl_compiler::{Code, Operand, Program, Step, StepRef, Verified};
use std::collections::BTreeSet;

/// Gives `None` if the program has nothing of the kind to change.
type Mutation = fn(&mut Program, &mut Rng) -> Option<()>;

const MUTATIONS: [Mutation; 7] =
    [drop_wait, add_wait, swap_sends, swap_steps, shift_offset, move_link, change_count];

fn pick(
    program: &Program,
    rng: &mut Rng,
    fits: impl Fn(StepRef, &Step) -> bool,
) -> Option<StepRef> {
    let fitting: Vec<_> =
        program.steps().filter(|(at, step)| fits(*at, step)).map(|it| it.0).collect();
    rng.choice(fitting)
}

fn pick_operand<'a>(
    program: &'a mut Program,
    rng: &mut Rng,
    link: bool,
) -> Option<&'a mut Operand> {
    let steps = program.ranks.iter_mut().flat_map(|it| &mut it.blocks).flat_map(|it| &mut it.steps);
    let transfers = steps.flat_map(|it| &mut it.transfers);
    let operands = transfers.flat_map(|it| it.sources.iter_mut().chain(&mut it.destinations));
    rng.choice(operands.filter(|it| matches!(it, Operand::Link { .. }) == link).collect::<Vec<_>>())
}

fn swap(program: &mut Program, one: StepRef, other: StepRef) {
    let steps = &mut program.ranks[one.rank.index()].blocks[one.block.index()].steps;
    steps.swap(one.step as usize, other.step as usize);
}

fn drop_wait(program: &mut Program, rng: &mut Rng) -> Option<()> {
    let at = pick(program, rng, |_, step| !step.waits.is_empty())?;
    let waits = &mut step_mut(program, at).waits;
    waits.remove(rng.usize(..waits.len()));
    Some(())
}

fn add_wait(program: &mut Program, rng: &mut Rng) -> Option<()> {
    let (at, awaited) = (pick(program, rng, |_, _| true)?, pick(program, rng, |_, _| true)?);
    step_mut(program, at).waits.push(awaited);
    Some(())
}

fn swap_sends(program: &mut Program, rng: &mut Rng) -> Option<()> {
    let sends = |step: &Step| {
        step.transfers
            .iter()
            .flat_map(|it| &it.destinations)
            .any(|it| matches!(it, Operand::Link { .. }))
    };
    let one = pick(program, rng, |_, step| sends(step))?;
    let beside = |at: StepRef| at != one && (at.rank, at.block) == (one.rank, one.block);
    let other = pick(program, rng, |at, step| beside(at) && sends(step))?;
    swap(program, one, other);
    Some(())
}

fn swap_steps(program: &mut Program, rng: &mut Rng) -> Option<()> {
    let at = pick(program, rng, |at, _| at.step > 0)?;
    swap(program, at, StepRef { step: at.step - 1, ..at });
    Some(())
}

fn shift_offset(program: &mut Program, rng: &mut Rng) -> Option<()> {
    let Operand::Chunks(slot) = pick_operand(program, rng, false)? else { return None };
    slot.offset = if slot.offset > 0 && rng.bool() { slot.offset - 1 } else { slot.offset + 1 };
    Some(())
}

fn move_link(program: &mut Program, rng: &mut Rng) -> Option<()> {
    let Operand::Link { channel, .. } = pick_operand(program, rng, true)? else { return None };
    channel.0 ^= 1;
    Some(())
}

fn change_count(program: &mut Program, rng: &mut Rng) -> Option<()> {
    let at = pick(program, rng, |_, step| !step.transfers.is_empty())?;
    let count = &mut step_mut(program, at).transfers[0].count;
    *count = if *count == 1 { 2 } else { 1 };
    Some(())
}

/// Gives the codes that the oracle and the verifier agree on.
fn compare(program: &Program) -> BTreeSet<Code> {
    let oracle = Oracle(program);
    let expected = oracle.faults();
    match verdict(program) {
        Ok(proof) => {
            assert!(expected.is_empty(), "missed {expected:?} in {program:#?}");
            check_proof(program, &proof);
        }
        Err(faults) => {
            let found: BTreeSet<_> = faults.iter().map(|it| it.code).collect();
            let agree = !expected.is_empty() && expected.is_subset(&found);
            assert!(agree, "expected {expected:?}, got {faults:#?} for {program:#?}");
            if expected == [Race].into() && oracle.step_faults().is_empty() {
                let races = oracle.races(&oracle.order(true));
                for fault in faults.iter().filter(|it| it.code == Race) {
                    let [one, other] = fault.steps[..] else { continue };
                    assert!(races.contains(&(one, other)) || races.contains(&(other, one)));
                }
            }
        }
    }
    expected
}

/// The order is one that can run, and the implied waits are all needed and together enough.
fn check_proof(program: &Program, proof: &Verified) {
    let (full, explicit) = (Oracle(program).order(true), Oracle(program).order(false));
    assert_eq!(proof.order().iter().collect::<BTreeSet<_>>().len(), program.steps().count());
    for (index, &step) in proof.order().iter().enumerate() {
        assert!(proof.order()[..index].iter().all(|&before| !full.holds(step, before)));
    }
    assert!(proof.implied_waits().iter().all(|(earlier, later)| earlier.rank == later.rank));
    let mut fenced = program.clone();
    for &(earlier, later) in proof.implied_waits().iter().chain(proof.implied_peer_waits()) {
        assert!(full.holds(earlier, later) && !explicit.holds(earlier, later));
        step_mut(&mut fenced, later).waits.push(earlier);
    }
    let oracle = Oracle(&fenced);
    let without_messages = oracle.order(false);
    assert!(oracle.races(&without_messages).is_empty());
    assert!(oracle.outliving(&without_messages).is_empty());
}

/// Compares `program` and one mutant of each kind, and adds their faults to `seen`.
fn compare_mutants(program: &Program, rng: &mut Rng, seen: &mut BTreeSet<Code>) {
    assert_eq!(compare(program), BTreeSet::new());
    for mutate in MUTATIONS {
        let mut mutant = program.clone();
        if mutate(&mut mutant, rng).is_some() {
            seen.extend(compare(&mutant));
        }
    }
}

#[test]
fn random_programs_and_their_mutants_get_the_oracles_verdict() {
    let mut seen = BTreeSet::new();
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        compare_mutants(&correct_program(&mut rng), &mut rng, &mut seen);
    }
    assert!(seen.is_superset(
        &[Connection, OutOfBounds, Deadlock, Race, Uninitialized, WrongResult].into()
    ));
}

#[test]
fn mutants_of_standard_collectives_get_the_oracles_verdict() {
    let (mut rng, mut seen) = (Rng::with_seed(1), BTreeSet::new());
    for program in [ring(2), ring(4), two_step_alltoall(2, 2)] {
        (0..30).for_each(|_| compare_mutants(&program, &mut rng, &mut seen));
    }
    assert!(seen.is_superset(&[Deadlock, Race, WrongResult].into()));
}

#[test]
fn no_mutant_of_a_schedule_without_slack_is_accepted() {
    let mut rng = Rng::with_seed(2);
    let (alltoall, ring) = (two_step_alltoall(4, 4), ring(16));
    let cases: [(_, Mutation); 5] = [
        (&alltoall, drop_wait),
        (&alltoall, swap_sends),
        (&alltoall, shift_offset),
        (&ring, swap_sends),
        (&ring, shift_offset),
    ];
    for (program, mutate) in cases {
        for _ in 0..40 {
            let mut mutant = program.clone();
            while mutate(&mut mutant, &mut rng).is_none() {}
            assert!(verdict(&mutant).is_err());
        }
    }
}
