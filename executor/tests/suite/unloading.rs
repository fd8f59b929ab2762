//! The device memory of an algorithm is used again once the program has dropped it, and no sooner.

use super::*;
use msccl_executor::Dispatcher;
use msccl_executor::internal::Lifecycle;
use msccl_harness::{Counts, ExpertTrial, ShareTrial};

const NAMES: [&str; 3] = ["alltoall_bruck", "alltoall_direct", "alltoall_pivot"];

fn run_and_drop(rigs: &[Rig], turn: usize) {
    assert_right(rigs, &[Trial::of(&builtin(NAMES[turn % 3], rigs.len()), 5 + turn)]);
}

/// Each program's pages take 190 KiB, and the memory grows by 2 MiB at a time.
#[test]
fn dropped_algorithms_leave_their_device_memory_to_the_next() {
    let text = "algorithm long: allreduce {
        ranks 1
        chunks 4000
        for c in 0..4000 { output[0][c] = input[0][c] }
    }";
    let schedule = from_text(".msccl", text).schedule;
    let rigs = Target::Cpu.rigs(1, 1 << 16, Some((Form::Written, Protocol::Simple)));
    let memory_after = |algorithms: &[Algorithm]| {
        algorithms.iter().for_each(|it| assert_right(&rigs, &[Trial::of(it, 8000)]));
        rigs[0].comm.memory_use().persistent
    };
    let new = |_| Algorithm::of(schedule.clone());
    let first = memory_after(&[new(0)]);
    assert!((0..15).all(|turn| memory_after(&[new(turn)]) == first));
    assert!(memory_after(&(0..15).map(new).collect::<Vec<_>>()) > first);
}

on_targets!(later_algorithms_take_over_the_pages_of_dropped_ones: cpu, lanes32, gpu, hosts);
fn later_algorithms_take_over_the_pages_of_dropped_ones(target: Target) {
    let rigs = target.rigs(4, 4096, None);
    (0..6).for_each(|turn| run_and_drop(&rigs, turn));
}

on_targets!(a_graph_and_a_dispatcher_outlive_their_algorithms: lanes32, gpu);
fn a_graph_and_a_dispatcher_outlive_their_algorithms(target: Target) {
    let experts = ExpertTrial::new(vec![3; 4], 8, 2, 8);
    let rigs = target.rigs(4, experts.bytes().max(4096), None);
    let run = |rig: &Rig| {
        let named = Trial::of(&builtin("allreduce_ring", 4), 100);
        let shares = ShareTrial::new(Counts::of(4, |from, to| from + to));
        let routed = ShareTrial { algorithm: Some(builtin(NAMES[0], 4)), ..shares.clone() };
        let replays =
            (rig.calls(&named)?.capture(1, false)?, routed.calls(rig)?.capture(1, false)?);
        let dispatcher = Dispatcher::along(&rig.comm, &experts.config(), &builtin(NAMES[0], 4))?;
        let plain = Trial { algorithm: None, ..named.clone() };
        drop((named, routed));

        let mut findings = Findings::default();
        for (salt, name) in (0..).zip(NAMES) {
            findings.add(rig.run_checked(&Trial::of(&builtin(name, 4), 7), salt)?);
        }
        findings.add(rig.run_checked_by(&plain, 5, &replays.0)?);
        shares.fill(rig, 6).and_then(|()| replays.1()).and_then(|()| rig.wait())?;
        findings.add(shares.check(rig, 6)?);
        findings.add(experts.run_checked(rig, &dispatcher, 7)?);
        rig.comm.share(()).map(|_| findings.first)
    };
    assert_eq!(on_each(&rigs, run).unwrap(), [None, None, None, None]);
}
