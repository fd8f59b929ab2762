//! Dispatch and combine: random shapes and routing, graphs, the soak, and input that is wrong.

use super::*;
use fastrand::Rng;
use msccl_executor::Crossing;
use msccl_executor::internal::Mechanism;
use msccl_executor::{Combine, DataType, Dispatch, Dispatcher, DispatcherConfig, Error, RowLayout};
use msccl_harness::{Counts, ExpertTrial, ShareTrial, Turn};

pub(super) const BY_EXPERT: RowLayout = RowLayout::ByExpert { alignment: 1 };
/// A dispatcher for fewer may be eager.
pub(super) const FEWEST_PACKED_TOKENS: usize =
    msccl_kernels::records::MAX_EAGER_TOKENS as usize + 1;

pub(super) fn random_trial(
    random: &mut Rng,
    ranks: usize,
    most_tokens: usize,
    most_hidden: usize,
) -> ExpertTrial {
    let tokens =
        (0..ranks).map(|_| random.usize(..=most_tokens) >> (3 * random.u32(..3))).collect();
    let mut width = |unit: usize| (random.usize(..=most_hidden) >> random.u32(..6)) / unit * unit;
    let [hidden, row_bytes, scale_bytes] =
        [[1, 1, 1], [8, 16, 4], [8, 16, 16]][most_tokens % 3].map(&mut width);
    let (top_k, experts) = ([1, 2, 8, 11][random.usize(..4)], random.usize(1..=5 * ranks));
    ExpertTrial {
        row_bytes,
        scale_bytes: scale_bytes * random.usize(..2),
        id_type: [DataType::I32, DataType::I64][random.usize(..2)],
        dtype: [DataType::Bf16, DataType::F16, DataType::F32][random.usize(..3)],
        sends_weights: random.bool(),
        applies_weights: random.bool(),
        is_irregular: random.bool(),
        offset: random.usize(..4) / 3,
        layout: match random.bool() {
            true => RowLayout::ByExpert { alignment: 1 << random.u32(..5) },
            false => RowLayout::BySender,
        },
        moves_experts: random.bool(),
        has_halves: random.bool(),
        ..ExpertTrial::new(tokens, hidden, top_k, experts)
    }
}

pub(super) fn dispatchers(
    rigs: &[Rig],
    config: &DispatcherConfig,
    algorithm: Option<&Algorithm>,
) -> Vec<Dispatcher> {
    let make = |rig: &Rig| match algorithm {
        Some(algorithm) => Dispatcher::along(&rig.comm, config, algorithm),
        None => Dispatcher::new(&rig.comm, config),
    };
    on_each(rigs, make).unwrap()
}

/// With these `variables`, and with those that [`ran`] needs.
pub(super) fn telling_options(target: Target, variables: &[(&str, &str)]) -> Options {
    let all = [variables, &[("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_FILE", "/dev/null")]].concat();
    target.options_under(|name| all.iter().find(|it| it.0 == name).map(|it| it.1.into()), None)
}

/// Whether each rank has run by `mechanisms`, for each of those.
pub(super) fn ran<const N: usize>(rigs: &[Rig], mechanisms: [Mechanism; N]) -> [bool; N] {
    let by_rank: Vec<_> = rigs.iter().map(|it| it.comm.take_mechanisms()).collect();
    mechanisms.map(|it| by_rank.iter().all(|own| own.contains(&it)))
}

/// Gives the elements that it checked.
pub(super) fn assert_experts(
    rigs: &[Rig],
    trial: &ExpertTrial,
    algorithm: Option<&Algorithm>,
) -> u64 {
    let (dispatchers, mut all) =
        (dispatchers(rigs, &trial.config(), algorithm), Findings::default());
    let run = |rig: &Rig| {
        (0..2)
            .map(|salt| trial.run_checked(rig, &dispatchers[rig.comm.rank()], salt))
            .collect::<Result<Vec<_>, _>>()
    };
    on_each(rigs, run)
        .unwrap_or_else(|it| panic!("{it} in {trial:?}"))
        .into_iter()
        .flatten()
        .for_each(|it| all.add(it));
    assert_eq!(all.first, None, "{trial:?} along {algorithm:?}");
    all.checked
}

on_targets!(random_shapes_match_the_reference: cpu, lanes32, lanes64, gpu, hosts);
fn random_shapes_match_the_reference(target: Target) {
    let (shapes, tokens, hidden) =
        if target.is_emulated() { (6, 150, 2500) } else { (15, 1500, 3000) };
    let (mut random, mut checked) = (Rng::with_seed(11), 0);
    for ranks in [1, 3, 4].into_iter().filter(|&it| it > 1 || !hosts::POSING.get()) {
        let trials: Vec<_> =
            (0..shapes).map(|k| random_trial(&mut random, ranks, tokens + k, hidden)).collect();
        let rigs = target.rigs(ranks, trials.iter().map(ExpertTrial::bytes).max().unwrap(), None);
        for (index, trial) in trials.iter().enumerate() {
            let algorithm = (index % 4 == 3).then(|| uneven::random_schedule(&mut random, ranks));
            checked += assert_experts(&rigs, trial, algorithm.as_ref());
        }
    }
    assert!(checked > 100_000);
}

on_targets!(a_few_tokens_match_the_reference: lanes32, lanes64, gpu);
/// Such calls are eager, but for a combine of a large top-k or of many bytes.
fn a_few_tokens_match_the_reference(target: Target) {
    let (mut random, mut checked) = (Rng::with_seed(13), 0);
    for ranks in [1, 2, 5] {
        let trial = |k: usize| random_trial(&mut random, ranks, [32, 4, 6][k % 3], 9000);
        let mut trials: Vec<_> =
            (0..if target.is_emulated() { 3 } else { 60 }).map(trial).collect();
        // Every bit of a rank's word is set, and every thread of the clerk has a choice.
        trials.push(ExpertTrial::new(vec![32; ranks], 8, 16, 16));
        trials.push(ExpertTrial {
            applies_weights: true,
            ..ExpertTrial::new(vec![32; ranks], 224, 8, 8)
        });
        let rigs = target.rigs(ranks, trials.iter().map(ExpertTrial::bytes).max().unwrap(), None);
        checked += trials.iter().map(|it| assert_experts(&rigs, it, None)).sum::<u64>();
    }
    assert!(checked > 100_000);
}

on_targets!(a_late_rank_can_start_beside_its_waiting_peers: gpu);
/// Rank 0 has all the rows to check, so its peers' pipes are on every multiprocessor when it comes to
/// pack its tokens, with another routine.
fn a_late_rank_can_start_beside_its_waiting_peers(target: Target) {
    let trial = ExpertTrial::new(vec![90, 1200, 10, 0], 1024, 4, 1);
    let algorithm = builtin("alltoall_bruck", 4);
    assert_experts(&target.rigs(4, trial.bytes(), None), &trial, Some(&algorithm));
}

on_targets!(the_smallest_and_the_widest_shapes: cpu, lanes32, gpu);
fn the_smallest_and_the_widest_shapes(target: Target) {
    let rigs = target.rigs(2, 8 << 20, None);
    for (tokens, hidden, top_k) in [
        ([0, 0], 8, 2),
        ([0, 1], 0, 1),
        ([1, 0], 1, 1),
        ([3, 2], 5, 512),
        ([1, 1], 7168, 8),
        ([9000, 4097], 8, 2),
    ] {
        let trial = ExpertTrial {
            applies_weights: true,
            ..ExpertTrial::new(tokens.into(), hidden, top_k, 600)
        };
        assert_experts(&rigs, &trial, None);
        // A rank has more experts than the sort takes at once.
        assert_experts(&rigs, &ExpertTrial { layout: BY_EXPERT, ..trial }, None);
    }
}

/// The kernel takes the ranks 64 at a time.
#[test]
fn more_ranks_than_one_word_has_bits() {
    let trial = ExpertTrial {
        is_irregular: true,
        ..ExpertTrial::new((0..70).map(|it| it % 4).collect(), 8, 6, 140)
    };
    let options = Target::Lanes32.options(None);
    let crowded = emulated::device(32, 8, 70, Ocp);
    for device in [Target::Cpu.devices(1).remove(0), crowded] {
        let comms = Communicator::local(&vec![device; 70], &options).unwrap();
        assert!(assert_experts(&rigs(comms, trial.bytes(), false).unwrap(), &trial, None) > 0);
    }
}

#[test]
fn memory_does_not_grow_with_the_experts() {
    let rigs = Target::Cpu.rigs(2, 0, None);
    let bytes = |tokens, experts| {
        let dispatcher =
            &dispatchers(&rigs, &ExpertTrial::new(vec![tokens; 2], 512, 8, experts).config(), None)
                [0];
        dispatcher.workspace_bytes() + dispatcher.handle_bytes()
    };
    assert_eq!(bytes(100, 8), bytes(100, 1 << 20));
    assert!((19 * bytes(100, 8)..20 * bytes(100, 8)).contains(&bytes(2000, 8)));
}

/// Captures both calls, after an all-to-all with counts on the device, and replays that with new
/// routing and new counts each time.
pub(super) fn replay(target: Target, options: &Options, trial: &ExpertTrial, replays: u64) {
    const MOST: usize = 6000;
    let ranks = trial.tokens.len();
    let blank = ShareTrial {
        input_rows: ranks * MOST,
        capacity: ranks * MOST,
        ..ShareTrial::new(Counts::of(ranks, |_, _| 0))
    };
    let rigs = target.rigs_with(ranks, trial.bytes().max(blank.bytes()), options);
    for algorithm in [None, Some(builtin("alltoall_bruck", ranks))] {
        let dispatchers = dispatchers(&rigs, &trial.config(), algorithm.as_ref());
        let run = |rig: &Rig| {
            let (mut shares, mut random) =
                (ShareTrial { algorithm: algorithm.clone(), ..blank.clone() }, Rng::with_seed(12));
            let experts = trial.calls(rig, &dispatchers[rig.comm.rank()], Turn::Both)?;
            let graphs = [experts.capture(3, false)?, shares.calls(rig)?.capture(3, false)?];
            let launch = |graph: usize| graphs[graph]().and_then(|()| rig.wait());
            let mut findings = Findings::default();
            for salt in 0..replays {
                trial.fill(rig, salt).and_then(|()| launch(0))?;
                findings.add(trial.check(rig, &dispatchers[rig.comm.rank()], salt)?);
                shares.counts = uneven::random_counts(&mut random, ranks, MOST);
                shares.fill(rig, salt).and_then(|()| launch(1))?;
                findings.add(shares.check(rig, salt)?);
                findings.add(
                    ShareTrial { on_device: false, ..shares.clone() }.run_checked(rig, salt + 1)?,
                );
            }
            rig.comm.share(()).map(|_| findings)
        };
        for findings in on_each(&rigs, run).unwrap() {
            assert_eq!((findings.first, findings.checked > 0), (None, true), "{algorithm:?}");
        }
    }
}

/// The first groups its rows, moves its experts in each replay, and makes its calls in halves.
pub(super) fn replayed_trials(tokens: usize) -> [ExpertTrial; 2] {
    let trial = ExpertTrial::new(vec![tokens, 0, tokens / 2, 1], 136, 4, 10);
    let trial = ExpertTrial { scale_bytes: 8, applies_weights: true, is_irregular: true, ..trial };
    let layout = RowLayout::ByExpert { alignment: 4 };
    [ExpertTrial { layout, moves_experts: true, has_halves: true, ..trial.clone() }, trial]
}

on_targets!(a_graph_replays_with_new_routing: lanes32, gpu);
fn a_graph_replays_with_new_routing(target: Target) {
    let options = changed(target.options(None), |it| it.first_round = (1 << 32) - 10);
    for trial in [20, 40].into_iter().flat_map(replayed_trials) {
        replay(target, &options, &trial, if target.is_emulated() { 2 } else { 20 });
    }
}

#[test]
#[ignore = "needs UCX"]
fn a_graph_replays_across_hosts() {
    hosts::POSING.set(true);
    a_graph_replays_with_new_routing(Target::Lanes32);
}

on_targets!(soak: gpu);
/// The uneven calls' part of the soak, in which blocks are held back at random. A turn makes ten
/// calls on each of two schedules, with tokens few enough to go eagerly or with more.
fn soak(target: Target) {
    let options = changed(target.options(None), |it| it.jitter = true);
    for trial in [20, 150].into_iter().flat_map(replayed_trials) {
        replay(target, &options, &trial, gpu::soak_calls() as u64 / 40);
    }
}

/// Each rank's error, if any, from calls whose arguments or memory `spoil` has changed.
fn errors(
    target: Target,
    trial: &ExpertTrial,
    spoil: impl Fn(&Rig, &mut Dispatch, &mut Combine) + Sync,
) -> Vec<String> {
    errors_under(target, &target.options(None), trial, spoil)
}

fn errors_under(
    target: Target,
    options: &Options,
    trial: &ExpertTrial,
    spoil: impl Fn(&Rig, &mut Dispatch, &mut Combine) + Sync,
) -> Vec<String> {
    let rigs = target.rigs_with(trial.tokens.len(), trial.bytes(), options);
    let dispatchers = dispatchers(&rigs, &trial.config(), None);
    let run = |rig: &Rig| {
        let (dispatcher, (mut dispatch, mut combine)) =
            (&dispatchers[rig.comm.rank()], trial.arguments(rig)?);
        trial.fill(rig, 0)?;
        spoil(rig, &mut dispatch, &mut combine);
        // SAFETY: the operations are on the rig's buffers.
        let enqueue = |call| unsafe { rig.comm.enqueue(call, rig.stream.stream()) };
        let calls = [dispatcher.dispatch(&dispatch), dispatcher.combine(&combine)];
        let ended = calls.iter().try_for_each(enqueue);
        Ok(ended.and_then(|()| rig.wait()).err().as_ref().map(Error::to_string).unwrap_or_default())
    };
    on_each(&rigs, run).unwrap()
}

on_targets!(faults_on_the_device_are_named: cpu, lanes32, gpu);
fn faults_on_the_device_are_named(target: Target) {
    // The first is few enough to go eagerly.
    for tokens in [7, 70] {
        assert_faults_are_named(target, &target.options(None), tokens);
    }
}

pub(super) fn assert_faults_are_named(target: Target, options: &Options, tokens: usize) {
    let (trial, capacity) = (ExpertTrial::new(vec![5, tokens], 8, 2, 2), tokens + 4);
    let found = errors_under(
        target,
        options,
        &ExpertTrial { capacity: Some(capacity), ..trial.clone() },
        |_, _, _| {},
    );
    let full = "which gets 5 from the ranks before that, and so passes its capacity, in dispatch";
    let sender = format!("rank 1 sends {tokens} rows to rank");
    let is_full = |it: &String| {
        it.contains(&sender) && it.contains(full) && it.contains(&format!("capacity {capacity}"))
    };
    // A rank may fail before all its blocks have sent their counts. Its peer then quotes its error.
    let is_own = |it: &String| it.starts_with(&sender);
    assert!(found.iter().all(is_full) && found.iter().any(is_own), "{found:?}");

    for id in [2, -2] {
        let found = errors_under(target, options, &trial, |rig, dispatch, _| {
            let (driver, fourth_token) = (rig.comm.device().driver(), dispatch.sent.ids + 3 * 8);
            // SAFETY: the ids are in the rig's buffer.
            (rig.comm.rank() == 1)
                .then(|| unsafe { driver.write(fourth_token, &i32::to_ne_bytes(id)) }.unwrap());
        });
        assert!(
            found[1].starts_with(&format!("token 3 of rank 1 names {id}, which is no expert")),
            "{found:?}"
        );
    }
    let moved = ExpertTrial { moves_experts: true, ..trial.clone() };
    for slot in [4, -1] {
        let found = errors_under(target, options, &moved, |rig, dispatch, _| {
            let (driver, second_expert) = (rig.comm.device().driver(), dispatch.slots.unwrap() + 4);
            // SAFETY: the table is in the rig's buffer.
            (rig.comm.rank() == 1)
                .then(|| unsafe { driver.write(second_expert, &i32::to_ne_bytes(slot)) }.unwrap());
        });
        assert!(
            found[1].contains("of rank 1 names expert 1, whose entry in the table is no slot"),
            "{found:?}"
        );
    }
    let grouped = ExpertTrial { layout: RowLayout::ByExpert { alignment: 16 }, ..trial.clone() };
    let needed = (5 + tokens).next_multiple_of(16);
    let with_room = |rows| {
        move |_: &Rig, dispatch: &mut Dispatch, combine: &mut Combine| {
            (dispatch.grouped_rows, combine.grouped_rows) = (Some(rows), Some(rows));
        }
    };
    assert_eq!(errors_under(target, options, &grouped, with_room(needed)), ["", ""]);
    let found = errors_under(target, options, &grouped, with_room(needed - 1));
    let lacks = format!(
        "get at least {needed} rows with their padding, and it has room for {}",
        needed - 1
    );
    assert!(found.iter().all(|it| it.contains(&lacks)), "{found:?}");
    let found =
        errors_under(target, options, &grouped, |_, _, combine| combine.grouped_rows = Some(3));
    assert!(found.iter().all(|it| it.contains("is not that of a dispatch of its")), "{found:?}");

    let found = errors_under(target, options, &trial, |_, _, combine| combine.tokens = 4);
    assert!(
        found[0].starts_with("the handle of rank 0 is not that of a dispatch of its 4 tokens"),
        "{found:?}"
    );
    let found = errors_under(target, options, &trial, |rig, dispatch, _| {
        dispatch.row_bytes -= rig.comm.rank()
    });
    assert!(
        found.iter().any(|it| it.contains("row length 15") && it.contains("row length 16")),
        "{found:?}"
    );
}

#[test]
fn bad_arguments_are_refused() {
    let trial = ExpertTrial::new(vec![5], 8, 2, 2);
    type Spoil = fn(&Rig, &mut Dispatch, &mut Combine);
    let cases: [(Spoil, &str); 9] = [
        (
            |_, it, _| it.slots = Some(0),
            "dispatch: the slots cannot be at 0x0, which is no address",
        ),
        (
            |_, it, _| it.received_offsets = Some(8),
            "dispatch: it has offsets, and its dispatcher does not group by expert",
        ),
        (
            |_, _, it| it.grouped_rows = Some(5),
            "combine: it has grouped rows, and its dispatcher does not group by expert",
        ),
        (|_, it, _| it.tokens = 6, "dispatch: the tokens must be 0 to 5, not 6"),
        (|_, it, _| it.row_bytes = 17, "dispatch: the bytes of a row must be 0 to 16, not 17"),
        (|_, it, _| it.handle = 0, "dispatch: the handle cannot be at 0x0, which is no address"),
        (
            |_, it, _| it.received.rows = it.sent.rows,
            "dispatch: the received tokens and the tokens overlap",
        ),
        (|_, _, it| it.dtype = DataType::I32, "combine: results are f32, f16 or bf16, not i32"),
        (|_, _, it| it.output = it.results, "combine: the output and the results overlap"),
    ];
    for (spoil, expected) in cases {
        assert_eq!(errors(Target::Cpu, &trial, spoil), [expected]);
    }
    let ([one, other], config) =
        ([(); 2].map(|()| Target::Cpu.rigs(1, trial.bytes(), None).remove(0)), trial.config());
    for (config, expected) in [
        (changed(config, |it| it.top_k = 0), "top-k must be 1 to 512, not 0"),
        (changed(config, |it| it.id_type = DataType::F32), "ids are i32 or i64, not f32"),
        (
            changed(config, |it| (it.max_tokens, it.max_row_bytes) = (1 << 30, 1 << 22)),
            "past the limit",
        ),
        (changed(config, |it| it.slots_per_rank = Some(1)), "the slots of a rank must be 2 to"),
        (
            changed(config, |it| it.layout = RowLayout::ByExpert { alignment: 24 }),
            "a power of two up to 65536, not 24",
        ),
    ] {
        let error = Dispatcher::new(&one.comm, &config).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    let error =
        trial.run_checked(&other, &Dispatcher::new(&one.comm, &config).unwrap(), 0).unwrap_err();
    assert_eq!(error.to_string(), "the dispatcher was made for another communicator");
}

#[test]
fn sums_per_host_cannot_take_the_weights_of_the_tokens() {
    let trial = ExpertTrial::new(vec![5], 8, 2, 2);
    let trial = ExpertTrial { crossing: Crossing::SummedPerHost, applies_weights: true, ..trial };
    let found = errors(Target::Cpu, &trial, |_, _, _| {});
    assert!(found[0].contains("weight them before, or group them by expert"), "{found:?}");
}

on_targets!(the_most_grouped_rows_suffice_and_can_be_needed: cpu, lanes32, gpu);
/// Every token names both experts of rank 0, and each group then has one row in its last 4.
fn the_most_grouped_rows_suffice_and_can_be_needed(target: Target) {
    let layout = RowLayout::ByExpert { alignment: 4 };
    let trial = ExpertTrial { layout, ..ExpertTrial::new(vec![3; 3], 8, 2, 6) };
    let with_room = |less: usize| {
        errors(target, &trial, |rig, dispatch, combine| {
            let ids = [0i32, 1].repeat(3);
            // SAFETY: the ids are in the rig's buffer.
            unsafe {
                rig.comm.device().driver().write(dispatch.sent.ids, bytemuck::cast_slice(&ids))
            }
            .unwrap();
            dispatch.grouped_rows = (less != 0).then_some(24 - less);
            combine.grouped_rows = dispatch.grouped_rows;
        })
    };
    assert_eq!(
        dispatchers(&target.rigs(3, 0, None), &trial.config(), None)[0].most_grouped_rows(),
        24
    );
    assert_eq!(with_room(0), [""; 3]);
    assert!(with_room(1)[0].starts_with("the experts of rank 0 get at least 24 rows"));
}

on_targets!(a_stream_goes_on_between_the_halves_of_a_call: stand_in, gpu);
/// Rank 1 comes only when rank 0's stream has drained, which it could not if the first half held it.
fn a_stream_goes_on_between_the_halves_of_a_call(target: Target) {
    let trial = ExpertTrial { has_halves: true, ..ExpertTrial::new(vec![40; 2], 64, 2, 4) };
    let rigs = target.rigs(2, trial.bytes(), None);
    let (dispatchers, drained) =
        (dispatchers(&rigs, &trial.config(), None), std::sync::Barrier::new(2));
    let run = |rig: &Rig| {
        let (dispatcher, (dispatch, _)) = (&dispatchers[rig.comm.rank()], trial.arguments(rig)?);
        // SAFETY: the operations are on the rig's buffers.
        let enqueue = |call| unsafe { rig.comm.enqueue(&call, rig.stream.stream()) };
        trial.fill(rig, 0)?;
        rig.comm.share(())?;
        (rig.comm.rank() == 1).then(|| drained.wait());
        enqueue(dispatcher.dispatch(&dispatch)).and_then(|()| rig.stream.synchronize())?;
        (rig.comm.rank() == 0).then(|| drained.wait());
        enqueue(dispatcher.wait(dispatch.handle))?;
        let again = enqueue(dispatcher.wait(dispatch.handle)).unwrap_err().to_string();
        assert!(
            again.starts_with("wait: this dispatcher has no send-only call under way"),
            "{again}"
        );
        trial.calls(rig, dispatcher, Turn::Combine)?.run()?;
        trial.check(rig, dispatcher, 0)
    };
    for findings in on_each(&rigs, run).unwrap() {
        assert_eq!((findings.first, findings.checked > 0), (None, true));
    }
}
