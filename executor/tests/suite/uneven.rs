//! Uneven all-to-alls: random schedules with random counts, graphs, and counts that are wrong.

use super::*;
use fastrand::Rng;
use msccl_executor::internal::Mechanism;
use msccl_executor::{DataType, DeviceCounts, Group, Operation};
use msccl_harness::{Counts, ShareTrial};
use msccl_kernels::records::MAX_INLINE_SHARES;
use msccl_wiring::flows::{LONGEST_STAGED, STAGED_CAPACITY};
use std::fmt::Write;

/// Each chunk takes its own way over up to three relays, which may lead back to where it has been.
pub(super) fn random_schedule(random: &mut Rng, ranks: usize) -> Algorithm {
    let chunks = random.usize(1..=3);
    let mut text = format!(
        "algorithm wander: alltoall {{\nranks {ranks}\nchunks {chunks}\nscratch held[{}]\n",
        3 * ranks * ranks * chunks
    );
    for number in 0..ranks * ranks * chunks {
        let (from, to, chunk) = (number / chunks / ranks, number / chunks % ranks, number % chunks);
        let mut place = format!("input[{from}][{}]", to * chunks + chunk);
        for hop in 0..random.usize(..=3) {
            let next = format!("held[{}][{}]", random.usize(..ranks), 3 * number + hop);
            writeln!(text, "{next} = {place}").unwrap();
            place = next;
        }
        writeln!(text, "output[{to}][{}] = {place}", from * chunks + chunk).unwrap();
    }
    from_text(".msccl", &(text + "}"))
}

/// Of every order of size up to `most`: many are zero, or one pair has nearly all.
pub(super) fn random_counts(random: &mut Rng, ranks: usize, most: usize) -> Counts {
    let (kind, huge) = (random.u8(..4), (random.usize(..ranks), random.usize(..ranks)));
    Counts::of(ranks, |from, to| match kind {
        0 if (from, to) == huge => most,
        0 => random.usize(..3),
        1 if random.bool() => 0,
        2 => random.usize(..=most.min(40)),
        _ => random.usize(..=most) >> random.u32(..10),
    })
}

pub(super) fn random_trial(random: &mut Rng, ranks: usize, most_bytes: usize) -> ShareTrial {
    let dtype = [DataType::U8, DataType::Bf16, DataType::F32, DataType::I64][random.usize(..4)];
    let row_elements = [1, 1, 3, 64][random.usize(..4)];
    let counts = random_counts(random, ranks, most_bytes / row_elements / dtype.size());
    let (on_device, reversed, offset) = (random.bool(), random.bool(), random.usize(..4) / 3);
    ShareTrial { dtype, row_elements, on_device, reversed, offset, ..ShareTrial::new(counts) }
}

/// Runs the trials with no barrier between them, and with an even call after every other one.
fn assert_shares(rigs: &[Rig], trials: &[ShareTrial]) {
    let even = Trial::of(&builtin("allreduce_oneshot", rigs.len()), 50);
    let run = |rig: &Rig| {
        let mut checked = 0;
        for (salt, trial) in (0..).zip(trials) {
            let mut findings = trial.run_checked(rig, salt)?;
            checked += findings.checked;
            if salt % 2 == 1 {
                findings.add(rig.run_checked(&even, salt)?);
            }
            if let Some(first) = findings.first {
                return Err(msccl_executor::Error::usage(format!("{first} in {trial:?}")));
            }
        }
        Ok(checked)
    };
    let expected: usize = trials.iter().map(|it| it.counts.total() * it.row_elements).sum();
    assert_eq!(on_each(rigs, run).unwrap().into_iter().sum::<u64>(), expected as u64);
}

pub(super) fn run_trials(target: Target, way: Option<Way>, trials: &[ShareTrial]) {
    let bytes = trials.iter().map(ShareTrial::bytes).max().unwrap();
    assert_shares(&target.rigs(trials[0].counts.0.len(), bytes, way), trials);
}

on_targets!(random_schedules_carry_random_counts: cpu, lanes32, lanes64, gpu, hosts);
fn random_schedules_carry_random_counts(target: Target) {
    let (schedules, most_bytes) = if target.is_emulated() { (2, 3 << 19) } else { (8, 3 << 20) };
    let mut random = Rng::with_seed(5);
    for ranks in if target.is_emulated() { 3..=3 } else { 2..=5 } {
        let mut trials = Vec::new();
        for _ in 0..schedules {
            let algorithm = Some(random_schedule(&mut random, ranks));
            let trial = |_| ShareTrial {
                algorithm: algorithm.clone(),
                ..random_trial(&mut random, ranks, most_bytes)
            };
            trials.extend((0..4).map(trial));
        }
        run_trials(target, None, &trials);
        if target != Target::Cpu && !hosts::POSING.get() {
            run_trials(target, Some((Form::Staged, Protocol::Simple)), &trials);
        }
    }
}

on_targets!(shares_at_the_limits_of_rings: lanes32, lanes64, gpu);
/// The lengths are around those of a frame, a packet, the first packets, and the shortest and the
/// longest ring, for both widths of a warp.
fn shares_at_the_limits_of_rings(target: Target) {
    let packet = if target == Target::Lanes64 { 3072 } else { 1792 };
    let algorithm = Some(builtin("alltoall_bruck", 4));
    let limits = [packet / 4, packet, 2 * packet, 32 * packet, 1024 * packet];
    let trial = |(limit, on_device): (usize, bool)| {
        let is_sent = |from, to| limit < 1 << 20 || (from, to) == (0, 3);
        let length = |from: usize, to| limit - 16 + [0, 15, 16, 17, 32][(from + 2 * to + 2) % 5];
        let counts = Counts::of(4, |from, to| if is_sent(from, to) { length(from, to) } else { 1 });
        let algorithm = algorithm.clone();
        ShareTrial { algorithm, on_device, dtype: DataType::U8, ..ShareTrial::new(counts) }
    };
    let cases = limits.into_iter().flat_map(|it| [(it, true), (it, false)]);
    run_trials(target, None, &cases.map(trial).collect::<Vec<_>>());
}

on_targets!(every_builtin_carries_uneven_shares: cpu, lanes32, gpu, hosts);
fn every_builtin_carries_uneven_shares(target: Target) {
    let options = msccl_algorithms::LoadOptions {
        ranks: Some(4),
        nodes: Some(2),
        instances: Some(2),
        ..Default::default()
    };
    let (mut random, mut trials) = (Rng::with_seed(6), Vec::new());
    for builtin in
        msccl_algorithms::Builtin::all().iter().filter(|it| it.name.starts_with("alltoall"))
    {
        let schedule = msccl_algorithms::load(builtin.name, &options).unwrap().schedule;
        let algorithm = Some(Algorithm::of(schedule.into()));
        trials.extend([false, true].map(|on_device| ShareTrial {
            on_device,
            algorithm: algorithm.clone(),
            ..random_trial(&mut random, 4, 1 << 18)
        }));
    }
    assert_eq!(trials.len(), 12);
    run_trials(target, None, &trials);
}

on_targets!(selected_shares_are_right_in_every_form_and_protocol: cpu, lanes32, lanes64, gpu, hosts);
fn selected_shares_are_right_in_every_form_and_protocol(target: Target) {
    let (calls, most_bytes) = if target.is_emulated() { (8, 1 << 17) } else { (40, 6 << 20) };
    let mut random = Rng::with_seed(7);
    let ways = [
        (Form::Staged, Protocol::Ll),
        (Form::Staged, Protocol::Simple),
        (Form::Direct, Protocol::Simple),
    ];
    for (way, ranks) in [None, None].into_iter().chain(ways.map(Some)).zip([1, 4, 3, 2, 3]) {
        if way.is_none_or(|it| target.ways().contains(&it)) && (ranks > 1 || !hosts::POSING.get()) {
            let trials: Vec<_> =
                (0..calls).map(|_| random_trial(&mut random, ranks, most_bytes)).collect();
            run_trials(target, way, &trials);
        }
    }
}

on_targets!(shares_at_the_limit_of_windows: lanes32, gpu);
fn shares_at_the_limit_of_windows(target: Target) {
    let limit = LONGEST_STAGED as usize;
    let counts = Counts::of(2, |from, to| limit + 2 * from + to - 1);
    // A smaller capacity would keep all shares in their rings.
    let trial = |on_device| ShareTrial {
        on_device,
        capacity: 2 * STAGED_CAPACITY as usize,
        dtype: DataType::U8,
        ..ShareTrial::new(counts.clone())
    };
    run_trials(target, None, &[true, false, false, false, true].map(trial));
}

/// The mechanisms by which each rank ran the trial.
fn mechanisms_of(comms: Vec<Communicator>, trial: &ShareTrial) -> Vec<Vec<Mechanism>> {
    let rigs = rigs(comms, trial.bytes(), false).unwrap();
    assert_shares(&rigs, std::slice::from_ref(trial));
    rigs.iter().map(|it| it.comm.take_mechanisms()).collect()
}

/// Gives the log's file too.
pub(super) fn telling(target: Target) -> (Options, tempfile::NamedTempFile) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let variables = [("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_FILE", file.path().to_str().unwrap())];
    (
        target.options_under(
            |name| variables.iter().find(|it| it.0 == name).map(|it| it.1.into()),
            None,
        ),
        file,
    )
}

mod beside_other_hosts {
    use super::*;

    #[test]
    #[ignore = "needs UCX"]
    fn a_second_host_leaves_the_pairs_of_the_first_their_rings_and_windows() {
        let (options, log) = telling(Target::Lanes32);
        let counts = Counts::of(3, |from, to| if from < to { 100 } else { 40_000 });
        let comms = hosts::join(Target::Lanes32, "aab", &options).unwrap();
        let ran = &mechanisms_of(comms, &ShareTrial::new(counts))[0];
        for mechanism in [
            Mechanism::Ll128Share,
            Mechanism::WindowShare,
            Mechanism::SimpleShare,
            Mechanism::Network,
        ] {
            assert!(ran.contains(&mechanism), "{ran:?}");
        }
        let line =
            "in one hop; Simple rings to 1 of its peers; windows or LL128 rings to 1 of its peers";
        assert!(std::fs::read_to_string(&log).unwrap().contains(line));
    }
}

on_targets!(more_legs_than_warps_take_turns: lanes32, gpu);
fn more_legs_than_warps_take_turns(target: Target) {
    // One block has 30 warps for first pieces, and a rank has about 45 legs.
    let (options, _log) = telling(target);
    let options = changed(options, |it| it.max_blocks = Some(1));
    let mut random = Rng::with_seed(11);
    let algorithm = Some(random_schedule(&mut random, 8));
    let trial =
        |_| ShareTrial { algorithm: algorithm.clone(), ..random_trial(&mut random, 8, 1 << 18) };
    let trials: Vec<_> = (0..3).map(trial).collect();
    let bytes = trials.iter().map(ShareTrial::bytes).max().unwrap();
    let rigs = target.rigs_with(8, bytes, &options);
    assert_shares(&rigs, &trials);
    assert!(rigs[0].comm.take_mechanisms().contains(&Mechanism::FlowsInTurn));
}

#[test]
fn shares_that_do_not_fit_the_arguments_go_in_a_table() {
    let ranks = MAX_INLINE_SHARES as usize + 1;
    let device = emulated::device(32, 8, 2 * ranks as u32, Ocp);
    let options = changed(Target::Lanes32.options(None), |it| it.max_blocks = Some(1));
    // The second call must not find the first one's shares.
    let trials = [0, 1].map(|call| ShareTrial {
        on_device: false,
        ..ShareTrial::new(Counts::of(ranks, |from, to| (from + 2 * to + call) % 5))
    });
    let comms = Communicator::local(&vec![device; ranks], &options).unwrap();
    let rigs = rigs(comms, trials[0].bytes().max(trials[1].bytes()), false).unwrap();
    for (salt, trial) in (0..).zip(&trials) {
        let findings = on_each(&rigs, |rig| trial.run_checked(rig, salt)).unwrap();
        assert_eq!(findings.iter().find_map(|it| it.first.as_ref()), None);
        assert_eq!(findings.iter().map(|it| it.checked).sum::<u64>(), trial.counts.total() as u64);
    }
}

on_targets!(a_graph_replays_with_new_counts: lanes32, gpu);
fn a_graph_replays_with_new_counts(target: Target) {
    const MOST: usize = 20_000;
    let blank = ShareTrial {
        input_rows: 3 * MOST,
        capacity: 3 * MOST,
        ..ShareTrial::new(Counts::of(3, |_, _| 0))
    };
    let rigs = target.rigs(3, blank.bytes(), None);
    for algorithm in
        [None, Some(builtin("alltoall_bruck", 3)), Some(random_schedule(&mut Rng::with_seed(8), 3))]
    {
        let run = |rig: &Rig| {
            let (mut trial, mut random) =
                (ShareTrial { algorithm: algorithm.clone(), ..blank.clone() }, Rng::with_seed(9));
            let replay = trial.calls(rig)?.capture(2, false)?;
            let mut findings = Findings::default();
            for salt in 0..if target.is_emulated() { 4 } else { 100 } {
                trial.counts = random_counts(&mut random, 3, MOST);
                trial.fill(rig, salt)?;
                replay().and_then(|()| rig.wait())?;
                findings.add(trial.check(rig, salt)?);
            }
            rig.comm.share(()).map(|_| findings)
        };
        for findings in on_each(&rigs, run).unwrap() {
            assert_eq!((findings.first, findings.checked > 0), (None, true), "{algorithm:?}");
        }
    }
}

/// Each rank's error from one call, in which any may fail.
pub(super) fn errors(rigs: &[Rig], trial: impl Fn(usize) -> ShareTrial + Sync) -> Vec<String> {
    let run = |rig: &Rig| {
        let trial = trial(rig.comm.rank());
        let error = trial.run_checked(rig, 0).err().map(|it| it.to_string());
        assert!(trial.kept_in_bounds(rig)?);
        Ok(error.unwrap_or_default())
    };
    on_each(rigs, run).unwrap()
}

/// Schedules, each with LL128 and without.
pub(super) fn every_carrier() -> impl Iterator<Item = (Option<Algorithm>, Option<Way>)> {
    let ways = [None, Some((Form::Staged, Protocol::Ll))];
    [None, Some(builtin("alltoall_bruck", 4))]
        .into_iter()
        .flat_map(move |it| ways.map(|way| (it.clone(), way)))
}

on_targets!(passing_the_capacity_names_ranks_and_counts: cpu, lanes32, gpu, hosts);
fn passing_the_capacity_names_ranks_and_counts(target: Target) {
    for ((algorithm, way), rows) in every_carrier().flat_map(|it| [(it.clone(), 10), (it, 20_000)])
    {
        let counts = Counts::of(4, |from, to| if to == 1 { rows + from } else { 1 });
        let trial = ShareTrial { algorithm, capacity: 3 * rows, ..ShareTrial::new(counts) };
        let error = &errors(&target.rigs(4, trial.bytes(), way), |_| trial.clone())[1];
        let expected = format!(
            "rank 2 sends {} rows to rank 1, which gets {} from the ranks before that, and so passes its capacity of {}, in alltoallv",
            rows + 2,
            2 * rows + 1,
            3 * rows
        );
        assert!(error.starts_with(&expected), "{error}");
    }
}

on_targets!(ranks_that_disagree_are_told_how: cpu, lanes32, gpu);
fn ranks_that_disagree_are_told_how(target: Target) {
    for (algorithm, way) in every_carrier() {
        let trial = ShareTrial { algorithm, ..ShareTrial::new(Counts::of(4, |_, _| 5)) };
        let rigs = || target.rigs(4, 4096, way);
        let found = errors(&rigs(), |rank| ShareTrial { capacity: 20 + rank / 3, ..trial.clone() });
        assert!(
            found.iter().any(|it| it.contains("capacity 21") && it.contains("capacity 20")),
            "{found:?}"
        );

        let expects_more =
            |rank| Counts::of(4, |from, to| 5 + usize::from((rank, from, to) == (3, 0, 3)));
        let on_host = |rank| ShareTrial {
            on_device: false,
            capacity: 21,
            counts: expects_more(rank),
            ..trial.clone()
        };
        assert_eq!(errors(&rigs(), on_host)[3], "rank 0 sent 20 bytes, and rank 3 receives 24");
    }
}

on_targets!(a_share_outside_the_input_is_an_error: cpu, lanes32, gpu);
fn a_share_outside_the_input_is_an_error(target: Target) {
    let cases = [([3, -1], "-1 rows from row 3"), ([3, 8], "8 rows from row 3")];
    let ways = [None, Some((Form::Staged, Protocol::Ll))];
    for ((counts, expected), way) in cases.into_iter().flat_map(|it| ways.map(|way| (it, way))) {
        let rigs = target.rigs(2, 0, way);
        let memory = [0, 1].map(|rank| rigs[rank].comm.device().allocate(1024).unwrap());
        let run = |rig: &Rig| {
            let buffer = &memory[rig.comm.rank()];
            buffer.write(0, bytemuck::cast_slice::<i64, _>(&counts))?;
            let call = device_call(buffer.address());
            // SAFETY: the buffer outlives the wait.
            let ended = unsafe {
                rig.comm.enqueue(&Operation::all_to_all_v_device(&call), rig.stream.stream())
            };
            Ok(ended.and_then(|()| rig.wait()).unwrap_err().to_string())
        };
        let error = &on_each(&rigs, run).unwrap()[0];
        assert!(
            error.starts_with(&format!(
                "rank 0 sends {expected} on to rank 1, and those are not in its input"
            )),
            "{error}"
        );
    }
}

/// Ten rows each way, within 1024 bytes that start with the sent counts.
fn device_call(memory: u64) -> DeviceCounts {
    DeviceCounts {
        input: memory + 256,
        input_rows: 10,
        sent_counts: memory,
        sent_offsets: None,
        output: memory + 512,
        capacity: 10,
        received_counts: memory + 128,
        received_offsets: None,
        row_elements: 1,
        dtype: DataType::F32,
    }
}

#[test]
fn bad_arguments_fail_only_their_call() {
    let rigs = Target::Cpu.rigs(1, 4096, None);
    let good = device_call(1 << 20);
    let operation = |call| Operation::all_to_all_v_device(&call);
    for (operation, expected) in [
        (
            operation(DeviceCounts { output: good.input + 36, ..good }),
            "the output and the input overlap",
        ),
        (operation(DeviceCounts { sent_counts: 0, ..good }), "the sent counts cannot be at 0x0"),
        (operation(DeviceCounts { received_counts: 1 << 21 | 4, ..good }), "aligned to 8 bytes"),
        (operation(DeviceCounts { row_elements: 0, ..good }), "cannot have 0 elements"),
        (operation(DeviceCounts { capacity: usize::MAX, ..good }), "past the limit"),
        (operation(good).along(&builtin("allgather_direct", 1)), "is no all-to-all"),
        (operation(good).along(&builtin("alltoall_direct", 2)), "it is for 2 ranks"),
    ] {
        // SAFETY: the call is refused.
        let error = unsafe { rigs[0].comm.enqueue(&operation, rigs[0].stream.stream()) }
            .unwrap_err()
            .to_string();
        assert!(error.contains(expected), "{error}");
    }
    assert_shares(&rigs, &[ShareTrial::new(Counts(vec![vec![7]]))]);
}

on_targets!(relayed_shares_may_replace_their_input: cpu, lanes32, gpu);
fn relayed_shares_may_replace_their_input(target: Target) {
    let (rigs, algorithm) = (target.rigs(4, 0, None), builtin("alltoall_bruck", 4));
    let memory: Vec<_> = rigs.iter().map(|rig| rig.comm.device().allocate(4).unwrap()).collect();
    let run = |rig: &Rig| {
        let (rank, shares) = (rig.comm.rank(), [0, 1, 2, 3].map(|at| (at, 1)));
        let (buffer, mut values) = (&memory[rank], [0, 1, 2, 3].map(|to| 10 * rank as u8 + to));
        buffer.write(0, &values)?;
        let call = Operation::all_to_all_v(
            buffer.address(),
            &shares,
            buffer.address(),
            &shares,
            DataType::U8,
        );
        // SAFETY: the buffer outlives the wait.
        unsafe { rig.comm.enqueue(&call.along(&algorithm), rig.stream.stream()) }?;
        rig.wait()?;
        buffer.read(0, &mut values).map(|()| values)
    };
    assert_eq!(
        on_each(&rigs, run).unwrap(),
        [0, 1, 2, 3].map(|it| [it, 10 + it, 20 + it, 30 + it])
    );
}

on_targets!(one_thread_relays_for_all_ranks: cpu, stand_in, gpu);
fn one_thread_relays_for_all_ranks(target: Target) {
    let algorithm = Some(builtin("alltoall_pivot", 4));
    let trial =
        ShareTrial { algorithm, ..ShareTrial::new(Counts::of(4, |from, to| 9000 * from * to)) };
    let (rigs, mut group) = (target.rigs(4, trial.bytes(), None), Group::new());
    for rig in &rigs {
        trial.fill(rig, 1).unwrap();
        group.push(&rig.comm, trial.operation(rig).unwrap(), rig.stream.stream());
    }
    // SAFETY: the operations are on the rigs' buffers.
    unsafe { group.submit() }.unwrap();
    for rig in &rigs {
        assert_eq!(rig.wait().and_then(|()| trial.check(rig, 1)).unwrap().first, None);
    }
}

on_targets!(a_send_that_fits_its_ring_needs_no_receive_yet: cpu, lanes32, gpu);
fn a_send_that_fits_its_ring_needs_no_receive_yet(target: Target) {
    const BYTES: usize = 100_000;
    let rigs = target.rigs(2, 0, None);
    let memory = [0, 1].map(|rank| rigs[rank].comm.device().allocate(2 * BYTES).unwrap());
    let run = |rig: &Rig| {
        let (rank, mut received) = (rig.comm.rank(), vec![0; BYTES]);
        let (start, peer) = (memory[rank].address(), 1 - rank);
        memory[rank].write(0, &vec![rank as u8 + 1; BYTES])?;
        for call in [
            Operation::send(start, BYTES, DataType::U8, peer),
            Operation::receive(start + BYTES as u64, BYTES, DataType::U8, peer),
        ] {
            // SAFETY: the buffer outlives the wait.
            unsafe { rig.comm.enqueue(&call, rig.stream.stream()) }?;
        }
        rig.wait()?;
        memory[rank].read(BYTES, &mut received).map(|()| received)
    };
    assert!(on_each(&rigs, run).unwrap() == [vec![2; BYTES], vec![1; BYTES]]);
}

on_targets!(shares_go_through_host_memory_without_peer_access: lanes32, gpu);
fn shares_go_through_host_memory_without_peer_access(target: Target) {
    let options = target.options_under(|it| (it == "NCCL_P2P_DISABLE").then(|| "1".into()), None);
    let mut random = Rng::with_seed(10);
    let trials: Vec<_> = (0..6).map(|_| random_trial(&mut random, 3, 1 << 17)).collect();
    let bytes = trials.iter().map(ShareTrial::bytes).max().unwrap();
    assert_shares(&target.rigs_with(3, bytes, &options), &trials);
}
