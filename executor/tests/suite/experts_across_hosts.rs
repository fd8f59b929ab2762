//! Dispatch and combine where hosts have several ranks, which pass tokens on and may sum their results.

use super::experts::{BY_EXPERT, FEWEST_PACKED_TOKENS, assert_experts, dispatchers, random_trial};
use super::*;
use fastrand::Rng;
use msccl_executor::{Crossing, RowLayout};
use msccl_harness::{ExpertTrial, Turn};

const CROSSINGS: [Crossing; 3] =
    [Crossing::OncePerHost, Crossing::SummedPerHost, Crossing::OncePerRank];

/// The trial with the crossing whose turn it is, and without weights if that cannot take them.
pub(super) fn with_crossing(trial: ExpertTrial, turn: usize, node_ranks: usize) -> ExpertTrial {
    let crossing = CROSSINGS[turn % CROSSINGS.len()];
    let may_weigh = crossing != Crossing::SummedPerHost || trial.layout != RowLayout::BySender;
    ExpertTrial {
        crossing,
        node_ranks,
        applies_weights: trial.applies_weights && may_weigh,
        ..trial
    }
}

fn rigs_on(target: Target, hosts: &str, bytes: usize) -> Vec<Rig> {
    rigs(hosts::join(target, hosts, &target.options(None)).unwrap(), bytes, false).unwrap()
}

on_targets!(every_crossing_matches_the_reference: hosts);
fn every_crossing_matches_the_reference(target: Target) {
    let (mut random, mut checked) = (Rng::with_seed(21), 0);
    let (shapes, tokens) = if target.is_emulated() { (3, 40) } else { (9, 600) };
    for (hosts, node_ranks) in [("aaabbb", 3), ("aabbaa", 2), ("abab", 1)] {
        let draw = |k: usize| {
            let trial = random_trial(&mut random, hosts.len(), tokens + k, 700);
            with_crossing(trial, k, node_ranks)
        };
        let trials: Vec<_> = (0..shapes).map(draw).collect();
        let rigs = rigs_on(target, hosts, trials.iter().map(ExpertTrial::bytes).max().unwrap());
        for (index, trial) in trials.iter().enumerate() {
            let algorithm =
                (index % 4 == 3).then(|| uneven::random_schedule(&mut random, hosts.len()));
            checked += assert_experts(&rigs, trial, algorithm.as_ref());
        }
    }
    assert!(checked > 10_000);
}

on_targets!(the_network_carries_a_row_for_each_host: hosts);
/// Every token has an expert on each rank, and so three on the other host.
fn the_network_carries_a_row_for_each_host(target: Target) {
    const TOKENS: usize = FEWEST_PACKED_TOKENS;
    let trial = ExpertTrial {
        layout: BY_EXPERT,
        node_ranks: 3,
        ..ExpertTrial::new(vec![TOKENS; 6], 4096, 6, 6)
    };
    let rigs = rigs_on(target, "aaabbb", trial.bytes());
    let sent = || rigs.iter().map(|it| it.comm.network_traffic().unwrap().bytes).sum::<u64>();
    for (crossing, expected) in CROSSINGS.into_iter().zip([[1, 3], [1, 1], [3, 3]]) {
        let trial = ExpertTrial { crossing, ..trial.clone() };
        let dispatchers = dispatchers(&rigs, &trial.config(), None);
        on_each(&rigs, |rig| trial.fill(rig, 0)).unwrap();
        let copies = [Turn::Dispatch, Turn::Combine].map(|turn| {
            let before = sent();
            on_each(&rigs, |rig| trial.calls(rig, &dispatchers[rig.comm.rank()], turn)?.run())
                .unwrap();
            // Ids, headers and credits add a few percent.
            (sent() - before) as f64 / (6 * TOKENS * trial.row_bytes) as f64
        });
        let is_near =
            |(copies, expected): (&f64, u8)| (1.0..1.1).contains(&(copies / f64::from(expected)));
        assert!(copies.iter().zip(expected).all(is_near), "{crossing:?}: {copies:?}");
        let findings =
            on_each(&rigs, |rig| trial.check(rig, &dispatchers[rig.comm.rank()], 0)).unwrap();
        assert!(findings.iter().all(|it| it.first.is_none()), "{crossing:?}");
    }
}
