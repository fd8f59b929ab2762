//! Dispatch and combine where only some pairs have a window. Those read each other's rows in place.

use super::experts::{FEWEST_PACKED_TOKENS, ran, telling_options};
use super::experts::{assert_experts, dispatchers, random_trial, replay, replayed_trials};
use super::experts_across_hosts::with_crossing;
use super::*;
use fastrand::Rng;
use msccl_executor::internal::Mechanism::*;
use msccl_harness::{ExpertTrial, Turn};
use msccl_kernels::records::{ChoiceRow, handle_choices};

/// Some pairs among the first six GPUs of a DGX-1 have no peer access.
const RANKS: usize = 6;

/// Even the smallest call goes by reference under these.
fn options(target: Target, topology: Option<&str>) -> Options {
    let variable = topology.map(|it| ("MSCCL_TOPOLOGY", it));
    changed(telling_options(target, variable.as_slice()), |it| it.copied_bytes = Some(0))
}

/// With a second host if the test poses as two, and otherwise with pairs that lack peer access.
fn mixed_options(target: Target) -> Options {
    options(target, (!hosts::POSING.get()).then_some("dgx1"))
}

fn has_windows(target: Target) -> bool {
    target != Target::Cpu && target.allows((Form::Direct, Protocol::Simple))
}

on_targets!(random_shapes_match_the_reference: lanes32, lanes64, gpu, hosts);
fn random_shapes_match_the_reference(target: Target) {
    let (shapes, tokens) = if target.is_emulated() { (6, 30) } else { (24, 600) };
    let (mut random, mut checked) = (Rng::with_seed(31), 0);
    let draw = |k: usize| {
        let mut trial = random_trial(&mut random, RANKS, tokens + k / 2, 2500);
        trial.tokens[k % RANKS] += FEWEST_PACKED_TOKENS;
        with_crossing(trial, k, if hosts::POSING.get() { RANKS / 2 } else { RANKS })
    };
    let trials: Vec<_> = (0..shapes).map(draw).collect();
    let bytes = trials.iter().map(ExpertTrial::bytes).max().unwrap();
    let rigs = target.rigs_with(RANKS, bytes, &mixed_options(target));
    for (index, trial) in trials.iter().enumerate() {
        let algorithm = (index % 4 == 3).then(|| uneven::random_schedule(&mut random, RANKS));
        checked += assert_experts(&rigs, trial, algorithm.as_ref());
    }
    assert!(checked > 10_000);
    assert_eq!(ran(&rigs, [ReferringDispatch, ReferringCombine]), [has_windows(target); 2]);
}

on_targets!(a_graph_replays_with_new_routing: lanes32, gpu);
/// Bruck's routes relay some shares, and leave the others their windows.
fn a_graph_replays_with_new_routing(target: Target) {
    let options = changed(options(target, None), |it| it.jitter = target == Target::Gpu);
    for trial in replayed_trials(40) {
        replay(target, &options, &trial, if target.is_emulated() { 2 } else { 200 });
    }
}

on_targets!(only_large_calls_go_by_reference: lanes32, gpu);
fn only_large_calls_go_by_reference(target: Target) {
    let options = changed(mixed_options(target), |it| it.copied_bytes = None);
    for (tokens, is_large) in [(FEWEST_PACKED_TOKENS, false), (128, true)] {
        let mut by_rank = vec![1; RANKS];
        by_rank[0] = tokens;
        let trial = ExpertTrial::new(by_rank, 7168, 8, 24);
        let rigs = target.rigs_with(RANKS, trial.bytes(), &options);
        assert_experts(&rigs, &trial, None);
        let refers = is_large && has_windows(target);
        let found = ran(&rigs, [PackedDispatch, ReferringDispatch, ReferringCombine]);
        assert_eq!(found, [true, refers, refers]);
    }
}

on_targets!(a_handle_cannot_lead_past_a_share_that_is_read_in_place: cpu, lanes32, gpu);
/// Every token goes to rank 0. Rank 1's handle then names the row after its own, which is one of rank 2's results.
fn a_handle_cannot_lead_past_a_share_that_is_read_in_place(target: Target) {
    const TOKENS: u32 = FEWEST_PACKED_TOKENS as u32;
    let trial = ExpertTrial::new(vec![TOKENS as usize; RANKS], 64, 1, 1);
    let rigs = target.rigs_with(RANKS, trial.bytes(), &mixed_options(target));
    let dispatchers = dispatchers(&rigs, &trial.config(), None);
    let run = |rig: &Rig| {
        let call = |turn| trial.calls(rig, &dispatchers[rig.comm.rank()], turn)?.run();
        trial.fill(rig, 0).and_then(|()| call(Turn::Dispatch))?;
        let choices = trial.arguments(rig)?.0.handle + 8 * u64::from(handle_choices(RANKS as u32));
        if rig.comm.rank() == 1 {
            let past = ChoiceRow { rank: 0, row: TOKENS };
            // SAFETY: the handle is in the rig's buffer.
            unsafe { rig.comm.device().driver().write(choices, bytemuck::bytes_of(&past)) }?;
        }
        Ok(call(Turn::Combine).err().map(|it| it.to_string()).unwrap_or_default())
    };
    let found = on_each(&rigs, run).unwrap();
    assert!(found[1].starts_with("the handle of rank 1 is not that of a dispatch"), "{found:?}");
}
