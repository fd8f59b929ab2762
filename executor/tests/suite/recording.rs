//! MSCCL_RECORD: every call is counted once, and the samples tell waiting from moving.

use super::*;
use msccl_compiler::{Collective, CollectiveKind, Rank, Shape};
use msccl_executor::DataType;
use msccl_executor::internal::Specialise;
use msccl_harness::{Counts, ExpertTrial, ShareTrial, Turn};
use msccl_kernels::records::{CALLS_WITH_SHARES, TIMED_CALLS};
use msccl_record::{CallKind, Entry, Record};

const RANKS: usize = 3;
const ALL_REDUCE: CallKind = CallKind::Collective(CollectiveKind::AllReduce);

/// Runs `job` on a new communicator, and gives each rank's record.
fn recorded(
    target: Target,
    bytes: usize,
    options: Options,
    job: impl FnOnce(&[Rig]),
) -> Vec<Record> {
    let folder = tempfile::tempdir().unwrap();
    let options = changed(options, |it| it.record = Some(folder.path().into()));
    job(&target.rigs_with(RANKS, bytes, &options));
    let read = |file: std::io::Result<std::fs::DirEntry>| {
        Record::parse(&std::fs::read_to_string(file.unwrap().path()).unwrap()).unwrap()
    };
    let mut records: Vec<_> = std::fs::read_dir(&folder).unwrap().map(read).collect();
    records.sort_by_key(|it| it.rank);
    assert!(records.iter().map(|it| it.rank).eq(0..RANKS));
    records
}

/// The shim takes long to compile a module.
fn in_general_module(target: Target) -> Options {
    changed(target.options(None), |it| it.specialise = Specialise::Never)
}

/// Each rank's only entry of that kind and size. All have `calls`, and have timed the same of them.
#[track_caller]
fn entries(records: &[Record], kind: CallKind, bytes: Option<usize>, calls: u64) -> Vec<Entry> {
    let is_meant = |it: &&Entry| {
        it.class.kind == kind && bytes.is_none_or(|bytes| it.class.max_bytes == bytes as u64)
    };
    let all: Vec<_> = records.iter().flat_map(|it| &it.entries).filter(is_meant).cloned().collect();
    assert_eq!(all.len(), RANKS, "{kind} of {bytes:?} in {records:?}");
    for entry in &all {
        let expected = (calls, calls.min(TIMED_CALLS.into()));
        assert_eq!((entry.calls, entry.samples.len() as u64), expected, "{entry:?}");
        for (sample, first) in entry.samples.iter().zip(&all[0].samples) {
            assert_eq!(sample.call, first.call);
            assert!(sample.time_ns > Some(0) && sample.waited_ns <= sample.time_ns, "{entry:?}");
            assert!(sample.time_ns < Some(120_000_000_000), "{entry:?}");
        }
    }
    all
}

fn all_reduce(count: usize) -> Trial {
    Trial::new(builtin("allreduce_oneshot", RANKS).shape().clone(), count)
}

on_targets!(every_call_and_replay_is_counted_once: cpu, lanes32, gpu);
/// The small call has a short routine, and the large one several blocks and a gate.
fn every_call_and_replay_is_counted_once(target: Target) {
    let (small, large) = (Trial::of(&builtin("allreduce_oneshot", RANKS), 64), all_reduce(20_000));
    let replays = if target == Target::Gpu { 500 } else { 7 };
    let ways = target.ways().into_iter().filter(|it| it.0 != Form::Written);
    for way in ways {
        let options = changed(target.options(Some(way)), |it| it.gated_bytes = Some(50_000));
        let job = |rig: &Rig| {
            assert_eq!(rig.run_checked(&large, 0)?.first, None);
            assert_eq!(rig.run_checked(&small, 1)?.first, None);
            if target == Target::Cpu {
                rig.enqueue(&small, 5 * replays)?;
            } else {
                let replay = rig.capture(&small, 5)?;
                (0..replays).try_for_each(|_| replay())?;
                rig.wait()?;
            }
            assert_eq!(rig.run_checked(&large, 2)?.first, None);
            Ok(rig.comm.last_choice().unwrap())
        };
        let mut ran = Vec::new();
        let records =
            recorded(target, large.bytes(), options, |it| ran = on_each(it, job).unwrap());
        assert!(records.iter().all(|it| it.entries.len() == 2 && it.ranks == RANKS));
        let named = entries(&records, ALL_REDUCE, Some(small.bytes()), 1 + 5 * replays as u64);
        assert!(
            named[0].class.named && named[0].samples.last().unwrap().call >= TIMED_CALLS.into()
        );
        for (entry, ran) in entries(&records, ALL_REDUCE, Some(large.bytes()), 2).iter().zip(ran) {
            let choice = entry.choice.clone().unwrap();
            assert_eq!((choice.algorithm, choice.form), (ran.algorithm, Some(way.0.to_string())));
            assert!(!entry.class.named && !entry.in_place);
        }
    }
}

on_targets!(a_late_rank_shows_as_the_wait_of_the_others: cpu, lanes32, gpu, hosts);
/// It lasts over a second, so the file is also written while calls wait.
fn a_late_rank_shows_as_the_wait_of_the_others(target: Target) {
    const LATE_BY: Duration = Duration::from_millis(150);
    let (small, large) = (all_reduce(64), all_reduce(20_000));
    let options = changed(in_general_module(target), |it| it.gated_bytes = Some(50_000));
    let job = |rig: &Rig| {
        for trial in [&small, &large].repeat(4) {
            rig.comm.share(())?;
            if rig.comm.rank() == 1 {
                std::thread::sleep(LATE_BY);
            }
            rig.calls(trial)?.run()?;
        }
        Ok(())
    };
    let records = recorded(target, large.bytes(), options, |it| drop(on_each(it, job).unwrap()));
    for trial in [small, large] {
        // A busy machine may hold up any rank in some of the calls.
        let shows_it = |call: usize| {
            let all = entries(&records, ALL_REDUCE, Some(trial.bytes()), 4);
            let waits: Vec<_> = all.iter().map(|it| it.samples[call].waited_ns.unwrap()).collect();
            waits[0].min(waits[2]) > waits[1] + LATE_BY.as_nanos() as u64 / 2
        };
        assert!((0..4).any(shows_it), "{records:?}");
    }
}

on_targets!(uneven_calls_keep_their_shares: cpu, lanes32, gpu, hosts);
fn uneven_calls_keep_their_shares(target: Target) {
    let rows = |call: usize, from: usize, to: usize| (call + 2 * from) * to % 5;
    let trial = |call, on_device| {
        let even = ShareTrial::new(Counts::of(RANKS, |from, to| rows(call, from, to)));
        let (input_rows, capacity, row_elements, dtype) = (20, 20, 3, DataType::F32);
        ShareTrial { on_device, input_rows, capacity, row_elements, dtype, ..even }
    };
    let job = |rig: &Rig| {
        for (call, on_device) in (0..10).flat_map(|it| [(it, true), (it, false)]) {
            assert_eq!(trial(call, on_device).run_checked(rig, call as u64)?.first, None);
        }
        Ok(())
    };
    let options = in_general_module(target);
    let records = recorded(target, 1 << 16, options, |it| drop(on_each(it, job).unwrap()));
    for selected_bytes in [20 * 12, 4 << 20] {
        let all = entries(&records, CallKind::AllToAllV, Some(selected_bytes), 10);
        for (from, entry) in all.iter().enumerate() {
            for (call, sample) in entry.samples.iter().enumerate() {
                let sent = (0..RANKS).map(|to| 12 * rows(call, from, to) as u64);
                let kept = sent.filter(|_| call < CALLS_WITH_SHARES as usize);
                assert_eq!(sample.sent_bytes, Vec::from_iter(kept), "call {call} of rank {from}");
            }
        }
    }
}

on_targets!(a_dispatch_or_combine_is_one_call: cpu, lanes32, gpu);
/// On a GPU the three are eager, direct and relayed, which takes several launches.
fn a_dispatch_or_combine_is_one_call(target: Target) {
    let relaying = uneven::random_schedule(&mut fastrand::Rng::with_seed(1), RANKS);
    for (tokens, algorithm) in [(4, None), (40, None), (40, Some(&relaying))] {
        let trial = ExpertTrial::new(vec![tokens; RANKS], 64, 2, 6);
        let records = recorded(target, trial.bytes(), in_general_module(target), |rigs| {
            let dispatchers = experts::dispatchers(rigs, &trial.config(), algorithm);
            let job = |rig: &Rig| {
                let dispatcher = &dispatchers[rig.comm.rank()];
                assert_eq!(trial.run_checked(rig, dispatcher, 0)?.first, None);
                trial.calls(rig, dispatcher, Turn::Dispatch)?.run()
            };
            on_each(rigs, job).unwrap();
        });
        assert!(records.iter().all(|it| it.entries.len() == 2));
        entries(&records, CallKind::Dispatch, None, 2);
        let combines = entries(&records, CallKind::Combine, None, 1);
        if algorithm.is_some() {
            for (rank, entry) in combines.iter().enumerate() {
                let bytes = trial.arrivals(rank, 0).len() * trial.result_bytes();
                assert_eq!(entry.samples[0].sent_bytes.iter().sum::<u64>(), bytes as u64);
            }
        }
    }
}

on_targets!(a_group_of_sends_is_one_call: cpu, lanes32, gpu);
/// The large group has a gate.
fn a_group_of_sends_is_one_call(target: Target) {
    let options = changed(in_general_module(target), |it| it.gated_bytes = Some(50_000));
    let job = |rig: &Rig| {
        for bytes in [100, 40_000, 120, 40_000, 90] {
            assert_eq!(rig.exchange_checked(bytes, 0)?.first, None);
        }
        Ok(())
    };
    let records = recorded(target, 1 << 18, options, |it| drop(on_each(it, job).unwrap()));
    assert!(records.iter().all(|it| it.entries.len() == 2));
    entries(&records, CallKind::SendRecv, Some(256), 3);
    for entry in entries(&records, CallKind::SendRecv, Some(128 << 10), 2) {
        assert!(entry.samples.iter().all(|it| it.waited_ns.is_some() == (target != Target::Cpu)));
    }
}

#[test]
fn a_record_of_ever_new_sizes_stays_small_and_counts_every_call() {
    let mut trials: Vec<_> = (1..=300).map(all_reduce).collect();
    for root in (0..RANKS).map(Rank::new) {
        for collective in [Collective::Broadcast { root }, Collective::Reduce { root }] {
            let shape = Shape { collective, ..all_reduce(1).shape };
            trials.extend((0..14).map(|it| Trial::new(shape.clone(), 1 << it)));
        }
    }
    let job = |rig: &Rig| trials.iter().try_for_each(|it| rig.enqueue(it, 1));
    let options = Target::Cpu.options(None);
    let records = recorded(Target::Cpu, 1 << 16, options, |it| drop(on_each(it, job).unwrap()));
    let all = &records[0].entries;
    assert_eq!(all.iter().map(|it| it.calls).sum::<u64>(), trials.len() as u64);
    assert_eq!(all.iter().filter(|it| it.class.min_bytes == it.class.max_bytes).count(), 256);
    assert_eq!(entries(&records, ALL_REDUCE, Some(2048), 44)[0].class.min_bytes, 1025);
}
