//! Whatever its peers did, no call takes the data of another: it is right, or it says what differs.

use super::*;
use msccl_executor::{
    Combine, Crossing, DataType, Dispatcher, Operation, ReduceOp, Result as Outcome, RowLayout,
};
use msccl_harness::{Counts, ExpertTrial, ShareTrial};
use uneven::{errors, every_carrier};

fn enqueue(rig: &Rig, operation: &Operation) -> Outcome<()> {
    // SAFETY: these tests keep their buffers until the rig has waited.
    unsafe { rig.comm.enqueue(operation, rig.stream.stream()) }
}

fn run(rig: &Rig, operation: &Operation) -> Outcome<()> {
    enqueue(rig, operation).and_then(|()| rig.wait())
}

/// Each rank's error, or nothing.
fn errors_of(rigs: &[Rig], work: impl Fn(&Rig) -> Outcome<()> + Sync) -> Vec<String> {
    on_each(rigs, |rig| Ok(work(rig).err().map(|it| it.to_string()).unwrap_or_default())).unwrap()
}

/// Ranks of other hosts may pass on the first rank's error in place of their own, so any rank may tell.
#[track_caller]
fn assert_all_fail(found: &[String], parts: &[&str]) {
    let tells = |error: &String| parts.iter().all(|part| error.contains(part));
    assert!(found.iter().all(|it| !it.is_empty()) && found.iter().any(tells), "{found:#?}");
}

fn on_host(algorithm: &Option<Algorithm>, counts: Counts) -> ShareTrial {
    ShareTrial { algorithm: algorithm.clone(), on_device: false, ..ShareTrial::new(counts) }
}

on_targets!(a_share_that_is_empty_at_one_end_names_both_counts: cpu, lanes32, gpu, hosts);
fn a_share_that_is_empty_at_one_end_names_both_counts(target: Target) {
    let counts = [(4, 0), (0, 4), (50_000, 0), (0, 50_000)];
    for ((algorithm, way), (sent, expected)) in
        every_carrier().zip(counts).chain(counts.into_iter().rev().map(|it| ((None, None), it)))
    {
        let trial = |rank| {
            let count = if rank == 0 { sent } else { expected };
            let counts = Counts::of(4, |from, to| if (from, to) == (0, 3) { count } else { 0 });
            ShareTrial { input_rows: 50_000, capacity: 50_000, ..on_host(&algorithm, counts) }
        };
        let error = &errors(&target.rigs(4, trial(0).bytes(), way), trial)[3];
        let (sent, expected) = (4 * sent, 4 * expected);
        assert_eq!(error, &format!("rank 0 sent {sent} bytes, and rank 3 receives {expected}"));
    }
}

on_targets!(an_empty_message_must_meet_an_empty_one: cpu, lanes32, gpu, hosts);
fn an_empty_message_must_meet_an_empty_one(target: Target) {
    for (sent, expected) in [(0, 0), (4, 0), (0, 4)] {
        let rigs = target.rigs(2, 0, None);
        let buffers = [0, 1].map(|rank| rigs[rank].comm.device().allocate(4).unwrap());
        let calls = [
            Operation::send(buffers[0].address(), sent, DataType::U8, 1),
            Operation::receive(buffers[1].address(), expected, DataType::U8, 0),
        ];
        let found = errors_of(&rigs, |rig| run(rig, &calls[rig.comm.rank()]));
        let error = format!("rank 0 sent {sent} bytes, and rank 1 receives {expected}");
        assert_eq!(found[1], if sent == expected { "" } else { &error });
    }
}

on_targets!(a_pending_send_is_no_share: cpu, lanes32, gpu, hosts);
fn a_pending_send_is_no_share(target: Target) {
    // The second is long enough for a window, but fits its ring.
    for bytes in [16, 40_000] {
        let trial =
            ShareTrial { dtype: DataType::U8, ..on_host(&None, Counts::of(2, |_, _| bytes)) };
        let rigs = target.rigs(2, trial.bytes(), None);
        let buffers = [0, 1].map(|rank| rigs[rank].comm.device().allocate(bytes).unwrap());
        buffers[0].write(0, &vec![7; bytes]).unwrap();
        let work = |rig: &Rig| {
            let (rank, at) = (rig.comm.rank(), buffers[rig.comm.rank()].address());
            if rank == 0 {
                run(rig, &Operation::send(at, bytes, DataType::U8, 1))?;
            }
            let findings = trial.run_checked(rig, 1)?;
            if rank == 1 {
                run(rig, &Operation::receive(at, bytes, DataType::U8, 0))?;
            }
            Ok(findings.first)
        };
        assert_eq!(on_each(&rigs, work).unwrap(), [None, None]);
        let mut received = vec![0; bytes];
        buffers[1].read(0, &mut received).unwrap();
        assert!(received == vec![7; bytes]);
    }
}

on_targets!(uneven_calls_of_other_types_or_kinds_fail_at_once: cpu, lanes32, gpu, hosts);
fn uneven_calls_of_other_types_or_kinds_fail_at_once(target: Target) {
    let even = Trial::of(&builtin("alltoall_direct", 4), 5);
    for ((algorithm, way), on_device) in every_carrier().zip([false, true, false, false]) {
        let trial = ShareTrial { on_device, ..on_host(&algorithm, Counts::of(4, |_, _| 5)) };
        let dtype = |rank| if rank == 2 { DataType::I32 } else { DataType::F32 };
        let of_rank = |rank| ShareTrial { dtype: dtype(rank), ..trial.clone() };
        assert_all_fail(&errors(&target.rigs(4, 4096, way), of_rank), &["type i32", "type f32"]);

        let found = errors_of(&target.rigs(4, 4096, way), |rig| match rig.comm.rank() {
            2 => rig.run_checked(&even, 0).map(drop),
            _ => trial.run_checked(rig, 0).map(drop),
        });
        assert_all_fail(&found, &["in a different call", "collective alltoallv"]);
    }
}

on_targets!(a_rank_in_another_call_is_named_to_ranks_that_never_talk_to_it: cpu, lanes32, gpu, hosts);
fn a_rank_in_another_call_is_named_to_ranks_that_never_talk_to_it(target: Target) {
    let options = changed(target.options(Some((Form::Staged, Protocol::Simple))), |it| {
        it.timeout = Duration::from_secs(3600)
    });
    let [ring, tree] = ["allreduce_ring", "allreduce_tree"].map(|it| builtin(it, 6));
    // In the second case, the odd rank also has other peers than the rest expect of it.
    for odd in [&ring, &tree] {
        let rigs = target.rigs_with(6, 4096, &options);
        assert_right(&rigs, &[Trial::of(&ring, 60)]);
        let found = errors_of(&rigs, |rig| {
            let trial =
                if rig.comm.rank() == 4 { Trial::of(odd, 61) } else { Trial::of(&ring, 60) };
            rig.run_checked(&trial, 0).map(drop)
        });
        assert!(
            found.iter().all(|error| error.contains("count 61") && error.contains("count 60")),
            "{found:#?}"
        );
    }
}

on_targets!(a_sum_that_leaves_its_host_early_carries_nothing_of_another_call: hosts);
/// Each rank passes its host's sum on before it has heard the other host. Only the odd rank's host and rail hear it.
fn a_sum_that_leaves_its_host_early_carries_nothing_of_another_call(target: Target) {
    let options =
        msccl_algorithms::LoadOptions { ranks: Some(4), nodes: Some(2), ..Default::default() };
    let rails = msccl_algorithms::load("allreduce_rails", &options).unwrap();
    let rails = Algorithm::of(rails.schedule.into());
    for way in target.ways().into_iter().filter(|it| it.0 == Form::Staged) {
        let rigs = target.rigs(4, 4096, Some(way));
        assert_right(&rigs, &[Trial::of(&rails, 64)]);
        let found = errors_of(&rigs, |rig| {
            rig.run_checked(&Trial::of(&rails, 64 - usize::from(rig.comm.rank() == 3)), 1).map(drop)
        });
        assert!(found.iter().all(|error| error.contains("count 63")), "{way:?}: {found:#?}");
    }
}

/// Both ranks refuse a call and make a good one. Then rank 1 alone refuses one, and both make another.
fn assert_refusal_is_told(
    rigs: &[Rig],
    bad: &Operation,
    good: impl Fn(&Rig) -> Outcome<()> + Sync,
) {
    let found = errors_of(rigs, |rig| {
        let reason = enqueue(rig, bad).unwrap_err().to_string();
        good(rig).unwrap();
        rig.comm.share(()).unwrap();
        if rig.comm.rank() == 1 {
            assert_eq!(enqueue(rig, bad).unwrap_err().to_string(), reason);
        }
        good(rig).inspect_err(|error| {
            let is_refuser = error.to_string().starts_with("rank 1 refused a call");
            assert!(!is_refuser || error.to_string().ends_with(&reason), "{error}");
        })
    });
    assert!(found.iter().all(|it| it.starts_with("rank 1 refused ")), "{found:#?}");
}

fn right(findings: Outcome<Findings>) -> Outcome<()> {
    findings.map(|it| assert_eq!(it.first, None))
}

fn null_sum() -> Operation {
    Operation::all_reduce(0, 0, 50, DataType::F32, ReduceOp::Sum)
}

on_targets!(a_refused_call_is_not_answered_by_the_next: cpu, lanes32, gpu, hosts);
fn a_refused_call_is_not_answered_by_the_next(target: Target) {
    let even = Trial::of(&builtin("allreduce_allpairs", 2), 50);
    for way in target.ways() {
        let rigs = target.rigs(2, 4096, Some(way));
        assert_refusal_is_told(&rigs, &null_sum(), |rig| right(rig.run_checked(&even, 0)));
    }
    for on_device in [false, true] {
        let trial = ShareTrial { on_device, ..ShareTrial::new(Counts::of(2, |_, _| 5)) };
        let rigs = target.rigs(2, 4096, None);
        assert_refusal_is_told(&rigs, &null_sum(), |rig| right(trial.run_checked(rig, 0)));
    }
}

on_targets!(a_refused_call_is_not_answered_by_a_replay: lanes32, gpu);
fn a_refused_call_is_not_answered_by_a_replay(target: Target) {
    let (rigs, trial) = (target.rigs(2, 4096, None), Trial::of(&builtin("allreduce_ring", 2), 50));
    let found = errors_of(&rigs, |rig| {
        let replay = rig.capture(&trial, 1)?;
        if rig.comm.rank() == 1 {
            enqueue(rig, &null_sum()).unwrap_err();
        }
        let outcome = rig.run_checked_by(&trial, 0, &replay).map(drop);
        // Destroying a graph may wait for the device, and so for a rank that is still at work.
        rig.comm.share(()).and(outcome)
    });
    assert!(found[0].starts_with("rank 1 refused call 1 (allreduce of 50 f32"), "{found:#?}");
}

on_targets!(a_refused_message_is_not_answered_by_the_next: cpu, lanes32, gpu, hosts);
fn a_refused_message_is_not_answered_by_the_next(target: Target) {
    let cases: [(&[usize], _); 3] = [
        (&[0, 1], ""),
        (&[0], "rank 0 refused the send that rank 1 receives"),
        (&[1], "rank 1 refused a receive that rank 0 has sent"),
    ];
    for ((refusers, told), bytes) in cases.into_iter().flat_map(|it| [(it, 8), (it, 40_000)]) {
        let rigs = target.rigs(2, 0, None);
        let buffers = [0, 1].map(|rank| rigs[rank].comm.device().allocate(bytes).unwrap());
        let found = errors_of(&rigs, |rig| {
            let rank = rig.comm.rank();
            let at =
                |it| [Operation::send, Operation::receive][rank](it, bytes, DataType::U8, 1 - rank);
            if refusers.contains(&rank) {
                enqueue(rig, &at(0)).unwrap_err();
            }
            run(rig, &at(buffers[rank].address()))
        });
        assert!(found[1].starts_with(told) && found[1].is_empty() == told.is_empty(), "{found:#?}");
    }
}

/// Two dispatchers alike, and room for a second handle.
struct Experts {
    trial: ExpertTrial,
    dispatchers: [Vec<Dispatcher>; 2],
    rigs: Vec<Rig>,
    handles: Vec<msccl_executor::Buffer>,
}

impl Experts {
    /// The first is eager on a GPU, the second reads in place, and the others are relayed. Every second groups its rows.
    fn each_kind(target: Target) -> impl Iterator<Item = Experts> {
        let (bruck, staged) =
            (Some(builtin("alltoall_bruck", 4)), Some((Form::Staged, Protocol::Ll)));
        let kinds = [(7, None, None), (70, None, None), (7, bruck, None), (7, None, staged)];
        let layouts =
            [RowLayout::BySender, RowLayout::ByExpert { alignment: 2 }].into_iter().cycle();
        kinds.into_iter().zip(layouts).map(move |((tokens, algorithm, way), layout)| {
            // Across hosts, only tokens that go straight are eager. The last kind brings its results back in two exchanges.
            let crossing = match (tokens, &algorithm, way) {
                (7, None, None) => Crossing::OncePerRank,
                (.., None) => Crossing::OncePerHost,
                _ => Crossing::SummedPerHost,
            };
            let trial =
                ExpertTrial { layout, crossing, ..ExpertTrial::new(vec![tokens; 4], 8, 2, 8) };
            let rigs = target.rigs(4, trial.bytes(), way);
            let make = |()| experts::dispatchers(&rigs, &trial.config(), algorithm.as_ref());
            let dispatchers = [(); 2].map(make);
            let room = |rig: &Rig| rig.comm.device().allocate(dispatchers[0][0].handle_bytes());
            let handles = rigs.iter().map(|it| room(it).unwrap()).collect();
            Experts { trial, dispatchers, rigs, handles }
        })
    }

    /// Dispatches twice by the first dispatcher, and then makes the call that `combine` gives.
    fn errors(&self, combine: impl Fn(usize, [Combine; 2]) -> Operation + Sync) -> Vec<String> {
        errors_of(&self.rigs, |rig| {
            let (rank, (dispatch, first)) = (rig.comm.rank(), self.trial.arguments(rig)?);
            let second = changed(first, |it| it.handle = self.handles[rank].address());
            self.trial.fill(rig, 0)?;
            for handle in [first.handle, second.handle] {
                let call =
                    self.dispatchers[0][rank].dispatch(&changed(dispatch, |it| it.handle = handle));
                run(rig, &call).unwrap();
            }
            rig.comm.share(())?;
            run(rig, &combine(rank, [first, second]))
        })
    }
}

on_targets!(a_combine_needs_the_same_dispatch_on_all_ranks: cpu, lanes32, gpu, hosts);
fn a_combine_needs_the_same_dispatch_on_all_ranks(target: Target) {
    for it in Experts::each_kind(target) {
        let own = &it.dispatchers[0];
        for handle in [1, 0] {
            assert_eq!(it.errors(|rank, calls| own[rank].combine(&calls[handle])), [""; 4]);
        }
        let found = it.errors(|rank, calls| own[rank].combine(&calls[usize::from(rank == 2)]));
        assert_all_fail(
            &found,
            &["the handle of rank ", " dispatch than that of rank ", "combine"],
        );
    }
}

on_targets!(a_combine_needs_a_handle_of_its_own_dispatcher: cpu, lanes32, gpu);
fn a_combine_needs_a_handle_of_its_own_dispatcher(target: Target) {
    for it in Experts::each_kind(target) {
        let found = it.errors(|rank, calls| it.dispatchers[1][rank].combine(&calls[0]));
        assert_all_fail(&found, &["is not that of a dispatch of its", "by this dispatcher"]);
    }
}

on_targets!(a_combine_of_empty_rows_is_still_a_call: cpu, lanes32, gpu);
fn a_combine_of_empty_rows_is_still_a_call(target: Target) {
    let it = Experts::each_kind(target).next().unwrap();
    let of_width = |rank: usize, row_elements, call| {
        it.dispatchers[0][rank].combine(&changed(call, |it| it.row_elements = row_elements))
    };
    assert_eq!(it.errors(|rank, calls| of_width(rank, 0, calls[0])), [""; 4]);
    let found = it.errors(|rank, calls| of_width(rank, if rank == 2 { 0 } else { 8 }, calls[0]));
    assert_all_fail(&found, &["row length 0", "row length 8"]);
}

on_targets!(a_dispatch_of_too_many_tokens_is_not_answered_by_the_next: cpu, lanes32, gpu);
fn a_dispatch_of_too_many_tokens_is_not_answered_by_the_next(target: Target) {
    for it in Experts::each_kind(target) {
        let Experts { trial, dispatchers, rigs, .. } = &it;
        let found = errors_of(rigs, |rig| {
            let (dispatcher, (call, _)) = (&dispatchers[0][rig.comm.rank()], trial.arguments(rig)?);
            if rig.comm.rank() == 1 {
                enqueue(rig, &dispatcher.dispatch(&changed(call, |it| it.tokens += 1)))
                    .unwrap_err();
            }
            trial.fill(rig, 0).and_then(|()| run(rig, &dispatcher.dispatch(&call)))
        });
        assert_all_fail(&found, &["rank 1 refused dispatch ("]);
    }
}

on_targets!(a_late_peer_does_not_read_what_a_failed_call_had_offered: lanes32, gpu);
fn a_late_peer_does_not_read_what_a_failed_call_had_offered(target: Target) {
    const BYTES: usize = 80 << 20;
    let shares = ShareTrial {
        capacity: 1 << 16,
        ..ShareTrial::new(Counts::of(2, |from, to| if (from, to) == (0, 1) { 50_000 } else { 0 }))
    };
    // Without that, a share is staged, and what has left the buffer stays right.
    if !target.allows((Form::Direct, Protocol::Simple)) {
        return;
    }
    for sends in [false, true] {
        let rigs = target.rigs(2, shares.bytes(), None);
        let buffers = [0, 1].map(|rank| rigs[rank].comm.device().allocate(BYTES).unwrap());
        let call = |rank: usize| match (sends, buffers[rank].address()) {
            (false, _) => shares.run_checked(&rigs[rank], 0).map(drop),
            (true, at) => {
                let transfer = [Operation::send, Operation::receive][rank];
                run(&rigs[rank], &transfer(at, BYTES, DataType::U8, 1 - rank))
            }
        };
        std::thread::scope(|scope| {
            let early = scope.spawn(|| call(0));
            std::thread::sleep(Duration::from_millis(300));
            rigs[0].comm.abort();
            early.join().unwrap().unwrap_err();
        });
        let error = call(1).unwrap_err().to_string();
        assert!(error.contains("lost rank 0"), "{error}");
    }
}
