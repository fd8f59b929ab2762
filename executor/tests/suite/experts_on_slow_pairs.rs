//! Dispatch and combine of a few tokens stay eager where some pairs cannot carry LL128.

use super::experts::{assert_experts, assert_faults_are_named, random_trial, replay};
use super::experts::{ran, replayed_trials, telling_options};
use super::*;
use crate::ordering::{Machine, Pose};
use fastrand::Rng;
use msccl_executor::Crossing;
use msccl_executor::internal::Mechanism::{self, *};
use msccl_harness::ExpertTrial;
use msccl_kernels::records::TERMS_AT_ONCE;

/// Among the first six GPUs of a DGX-1, each has a peer that it has no access to, and at least three that it has.
const RANKS: usize = 6;

/// The slow pairs are those with a second host if the test poses as two, and otherwise those without peer access.
fn options(target: Target) -> Options {
    let dgx1 = [("MSCCL_TOPOLOGY", "dgx1"), ("NCCL_P2P_LEVEL", "NVL")];
    telling_options(target, if crate::hosts::POSING.get() { &[] } else { &dgx1 })
}

fn straight(trial: ExpertTrial) -> ExpertTrial {
    ExpertTrial { crossing: Crossing::OncePerRank, ..trial }
}

/// The CPU has no LL128, and neither have some of the GPUs that the stand-ins pose as.
fn may_be_eager(target: Target, rigs: &[Rig]) -> bool {
    target != Target::Cpu && !rigs[0].comm.path_to(0).is_slow()
}

on_targets!(random_shapes_match_the_reference: lanes32, lanes64, gpu, hosts);
fn random_shapes_match_the_reference(target: Target) {
    let (mut random, mut checked) = (Rng::with_seed(41), 0);
    let draw = |k: usize| random_trial(&mut random, RANKS, [32, 4, 6][k % 3], 4000);
    let mut trials: Vec<_> = (0..if target.is_emulated() { 3 } else { 60 }).map(draw).collect();
    // The metadata takes five packets, and the combine has too many terms to be eager.
    trials.push(ExpertTrial::new(vec![32; RANKS], 8, 16, 16));
    // A token takes several packets, and so do its scales.
    let wide = ExpertTrial::new(vec![3, 0, 1, 2, 3, 3], 2000, 2, 9);
    trials.push(ExpertTrial { scale_bytes: 1800, applies_weights: true, ..wide });
    trials.push(ExpertTrial::new(vec![0; RANKS], 8, 2, 9));
    trials.push(ExpertTrial::new(vec![2; RANKS], 0, 2, 9));
    let bytes = trials.iter().map(ExpertTrial::bytes).max().unwrap();
    let rigs = target.rigs_with(RANKS, bytes, &options(target));
    let direct = builtin("alltoall_direct", RANKS);
    for trial in trials.into_iter().map(straight) {
        checked += assert_experts(&rigs, &trial, Some(&direct));
        let is_eager = may_be_eager(target, &rigs);
        let sums_eagerly = is_eager && trial.top_k <= TERMS_AT_ONCE as usize && trial.hidden > 0;
        let found = ran(&rigs, [SlowPairDispatch, SlowPairCombine, PackedDispatch]);
        assert_eq!(found, [is_eager, sums_eagerly, !is_eager], "{trial:?}");
    }
    assert!(checked > 10_000);
}

on_targets!(a_graph_replays_with_new_routing: lanes32, gpu);
fn a_graph_replays_with_new_routing(target: Target) {
    let options = telling_options(target, &[("NCCL_P2P_DISABLE", "1")]);
    let options = changed(options, |it| {
        (it.jitter, it.first_round) = (target == Target::Gpu, (1 << 32) - 10);
    });
    for trial in replayed_trials(20).map(straight) {
        replay(target, &options, &trial, if target.is_emulated() { 2 } else { 200 });
    }
}

on_targets!(faults_on_the_device_are_named: lanes32, gpu);
fn faults_on_the_device_are_named(target: Target) {
    assert_faults_are_named(target, &telling_options(target, &[("NCCL_P2P_DISABLE", "1")]), 7);
}

/// For each rank: its kinds of dispatch and combine, for rows of so many elements.
fn calls_made(poses: &[Pose], hidden: usize) -> Vec<Vec<Mechanism>> {
    let machine = Machine::new(32, 0);
    let gpus: Vec<_> = poses.iter().map(|&it| machine.gpu(it)).collect();
    let trial = ExpertTrial::new(vec![16; poses.len()], hidden, 2, 8);
    let comms = Communicator::local(&gpus, &telling_options(Target::Lanes32, &[])).unwrap();
    let rigs = rigs(comms, trial.bytes(), false).unwrap();
    assert!(assert_experts(&rigs, &trial, None) > 0);
    machine.assert_ordered();
    let is_of_experts = |it: &Mechanism| (EagerDispatch..=ReferringCombine).contains(it);
    let of_rank =
        |rig: &Rig| rig.comm.take_mechanisms().into_iter().filter(is_of_experts).collect();
    rigs.iter().map(of_rank).collect()
}

#[test]
fn a_pair_on_pcie_is_eager_too_and_keeps_its_window_for_a_large_combine() {
    let poses = [Pose::Separate, Pose::OnPcie, Pose::Separate];
    assert_eq!(calls_made(&poses, 64), [[SlowPairDispatch, SlowPairCombine]; 3]);
    assert_eq!(calls_made(&poses, 5600), [[SlowPairDispatch, DirectCombine]; 3]);
}

#[test]
fn no_call_is_eager_with_a_gpu_whose_own_stores_may_tear() {
    let direct = [DirectDispatch, DirectCombine];
    assert_eq!(calls_made(&[Pose::Separate, Pose::WithoutLl128], 64), [direct; 2]);
    assert_eq!(calls_made(&[Pose::WithoutLl128], 64), [direct]);
}

on_targets!(ranks_without_a_slow_pair_run_the_usual_routines: lanes32, gpu);
fn ranks_without_a_slow_pair_run_the_usual_routines(target: Target) {
    let path = "../benches/one_slow_pair.toml";
    let variables = [("MSCCL_TOPOLOGY", path), ("NCCL_P2P_LEVEL", "NVL")];
    let trial = ExpertTrial::new(vec![3; 8], 1000, 8, 16);
    let rigs = target.rigs_with(8, trial.bytes(), &telling_options(target, &variables));
    assert!(assert_experts(&rigs, &trial, None) > 0);
    let has_slow_pair = |rig: &Rig| (0..8).any(|peer| rig.comm.path_to(peer).is_slow());
    let slow_ranks: Vec<_> = (0..8).filter(|&it| has_slow_pair(&rigs[it])).collect();
    // A stand-in's own machine may have more such pairs.
    assert!(slow_ranks == [0, 7] || target == Target::StandIn, "{slow_ranks:?}");
    for (rank, rig) in rigs.iter().enumerate() {
        let eager = match slow_ranks.contains(&rank) {
            true => [SlowPairDispatch, SlowPairCombine],
            false => [EagerDispatch, EagerCombine],
        };
        assert_eq!(ran(std::slice::from_ref(rig), eager), [may_be_eager(target, &rigs); 2]);
    }
}

mod hosts {
    use super::*;

    #[test]
    #[ignore = "needs UCX"]
    fn a_graph_replays_on_emulated_gpus() {
        crate::hosts::POSING.set(true);
        a_graph_replays_with_new_routing(Target::Lanes32);
    }

    #[test]
    #[ignore = "needs UCX and a GPU"]
    fn a_graph_replays_on_the_device() {
        let _alone = gpu::alone();
        crate::hosts::POSING.set(true);
        a_graph_replays_with_new_routing(Target::Gpu);
    }

    /// A proxy that is not woken finds a call only at its next heartbeat, so the results alone would not show it.
    #[test]
    #[ignore = "needs UCX"]
    fn proxies_are_woken_for_eager_calls() {
        crate::hosts::POSING.set(true);
        let trial = straight(ExpertTrial::new(vec![2; 2], 8, 2, 4));
        let rigs = Target::Lanes32.rigs_with(2, trial.bytes(), &options(Target::Lanes32));
        assert_experts(&rigs, &trial, None);
        assert_eq!(ran(&rigs, [SlowPairDispatch, SlowPairCombine]), [true; 2]);
        assert!(rigs.iter().all(|it| it.comm.network_traffic().unwrap().announced == 4));
    }
}
