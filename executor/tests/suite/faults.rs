//! A peer that is missing or disagrees gives an error, never a hang or wrong data.

use super::*;
use msccl_executor::{DataType, ErrorKind, Operation, ReduceOp, Stream};

fn impatient(target: Target, way: Way) -> Vec<Rig> {
    target.rigs_with(
        2,
        1 << 16,
        &changed(target.options(Some(way)), |it| it.timeout = Duration::from_millis(400)),
    )
}

fn call(rig: &Rig, trial: &Trial) -> msccl_executor::Result<()> {
    rig.enqueue(trial, 1).and_then(|()| rig.wait())
}

fn small_sum(count: usize) -> Trial {
    Trial { dtype: DataType::U8, ..Trial::of(&builtin("allreduce_allpairs", 2), count) }
}

on_targets!(an_absent_peer_is_named: cpu, lanes32, gpu);
fn an_absent_peer_is_named(target: Target) {
    // The first communicator compiles the kernel, which must not count against a short timeout.
    drop(target.rigs(1, 0, None));
    for way in target.ways() {
        let rigs = impatient(target, way);
        let error = call(&rigs[0], &small_sum(64)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Remote, "{way:?}");
        assert!(
            error.to_string().contains("for rank 1") && error.to_string().contains("step"),
            "{error}"
        );
        assert_eq!(call(&rigs[0], &small_sum(64)).unwrap_err().to_string(), error.to_string());
    }
}

on_targets!(another_count_fails_on_both_ranks: cpu, lanes32, gpu);
fn another_count_fails_on_both_ranks(target: Target) {
    for way in target.ways() {
        let rigs = target.rigs(2, 1 << 16, Some(way));
        let errors = on_each(&rigs, |rig| {
            Ok(call(rig, &small_sum([64, 4000][rig.comm.rank()])).unwrap_err())
        })
        .unwrap();
        for (error, (peer, own, other)) in errors.iter().zip([(1, 64, 4000), (0, 4000, 64)]) {
            let error = error.to_string();
            let parts = [
                format!("rank {peer} in a different call, with count {other}"),
                format!("has count {own}, in call 1 ("),
            ];
            assert!(parts.iter().all(|part| error.contains(part)), "{error}");
        }
    }
}

on_targets!(abort_frees_a_waiting_call: cpu, lanes32, gpu, hosts);
fn abort_frees_a_waiting_call(target: Target) {
    for way in target.ways() {
        let options =
            changed(target.options(Some(way)), |it| it.timeout = Duration::from_secs(3600));
        let rigs = target.rigs_with(2, 1 << 16, &options);
        let trial = small_sum(64);
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| call(&rigs[0], &trial));
            std::thread::sleep(Duration::from_millis(50));
            rigs[0].comm.abort();
            assert_eq!(waiting.join().unwrap().unwrap_err().kind(), ErrorKind::Aborted);
        });
    }
}

on_targets!(a_peer_that_has_left_is_named_long_before_the_timeout: cpu, lanes32, gpu);
fn a_peer_that_has_left_is_named_long_before_the_timeout(target: Target) {
    for way in target.ways() {
        let options =
            changed(target.options(Some(way)), |it| it.timeout = Duration::from_secs(3600));
        let mut rigs = target.rigs_with(2, 1 << 16, &options);
        assert_right(&rigs, &[small_sum(64)]);
        rigs.pop();
        let error = call(&rigs[0], &small_sum(64)).unwrap_err().to_string();
        let parts = [
            "in call 2 (allreduce of 64 u8, sum; schedule allreduce_allpairs",
            "lost rank 1 on ",
            "has destroyed",
        ];
        assert!(parts.iter().all(|part| error.contains(part)), "{error}");
    }
}

on_targets!(a_slow_call_is_logged_once_and_goes_on: cpu, lanes32, gpu);
fn a_slow_call_is_logged_once_and_goes_on(target: Target) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let variables = [("NCCL_DEBUG_FILE", file.path().to_str().unwrap()), ("NCCL_HOSTID", "here")];
    let mut options =
        Options::from_vars(|name| variables.iter().find(|it| it.0 == name).map(|it| it.1.into()))
            .unwrap();
    (options.slow_call, options.usual_blocks) = (Duration::from_millis(300), Some(3));
    options.specialise = msccl_executor::internal::Specialise::Never;
    let rigs = target.rigs_with(4, 1 << 16, &options);
    let trial = Trial::of(&builtin("allreduce_oneshot", 4), 5);
    let lines = || {
        let log = std::fs::read_to_string(&file).unwrap();
        log.lines().filter(|it| it.contains(" [0] ")).map(str::to_owned).collect::<Vec<_>>()
    };
    let run = |rig: &Rig| {
        let start = std::time::Instant::now();
        if rig.comm.rank() > 0 {
            while lines().is_empty() && start.elapsed() < Duration::from_secs(60) {
                std::thread::sleep(Duration::from_millis(20));
            }
            std::thread::sleep(Duration::from_millis(500));
        }
        rig.run_checked(&trial, 0)
    };
    assert!(on_each(&rigs, run).unwrap().iter().all(|it| it.checked == 5 && it.wrong == 0));
    let [line] = &lines()[..] else { panic!("{:?}", lines()) };
    let parts = [
        "call 1 (allreduce of 5 f32, sum; schedule allreduce_oneshot",
        "on communicator ",
        "has waited 300ms for ranks 1-3 on here",
    ];
    assert!(parts.iter().all(|part| line.contains(part)), "{line}");
}

on_targets!(a_send_carries_what_its_buffer_held_before_a_receive: lanes32, gpu);
fn a_send_carries_what_its_buffer_held_before_a_receive(target: Target) {
    let (rigs, share) =
        (target.rigs(3, 0, None), if target == Target::Gpu { 5_000_003 } else { 50_003 });
    let buffers = [0, 1, 2].map(|rank| rigs[rank].comm.device().allocate(3 * share).unwrap());
    let byte = |rank: usize, at: usize| (at % 251 + rank) as u8;
    let run = |rig: &Rig| {
        let (rank, shares) = (rig.comm.rank(), [0, 1, 2].map(|peer| (peer * share, share)));
        let mut data: Vec<_> = (0..3 * share).map(|at| byte(rank, at)).collect();
        buffers[rank].write(0, &data)?;
        let at = buffers[rank].address();
        // SAFETY: the buffer outlives the wait.
        unsafe {
            rig.comm.enqueue(
                &Operation::all_to_all_v(at, &shares, at, &shares, DataType::U8),
                rig.stream.stream(),
            )
        }?;
        rig.wait().and_then(|()| buffers[rank].read(0, &mut data))?;
        Ok((0..3 * share).all(|at| data[at] == byte(at / share, rank * share + at % share)))
    };
    assert_eq!(on_each(&rigs, run).unwrap(), [true; 3]);
}

on_targets!(a_message_of_another_size_is_refused: cpu, lanes32, gpu);
fn a_message_of_another_size_is_refused(target: Target) {
    let rigs = target.rigs(2, 0, None);
    let buffers = [0, 1].map(|rank| rigs[rank].comm.device().allocate(64).unwrap());
    let operations = [
        Operation::send(buffers[0].address(), 40, DataType::U8, 1),
        Operation::receive(buffers[1].address(), 24, DataType::U8, 0),
    ];
    let outcomes = [0, 1].map(|rank| {
        // SAFETY: the buffers outlive the waits.
        unsafe { rigs[rank].comm.enqueue(&operations[rank], rigs[rank].stream.stream()) }
            .and_then(|()| rigs[rank].wait())
    });
    assert!(outcomes[0].is_ok());
    assert_eq!(
        outcomes[1].clone().unwrap_err().to_string(),
        "rank 0 sent 40 bytes, and rank 1 receives 24"
    );
}

#[test]
fn bad_arguments_are_refused_and_leave_the_communicator_usable() {
    let rigs = Target::Cpu.rigs(1, 4096, None);
    let buffer = rigs[0].comm.device().allocate(4096).unwrap();
    let (at, float, sum) = (buffer.address(), DataType::F32, ReduceOp::Sum);
    for (operation, complaint) in [
        (Operation::all_reduce(0, at, 4, float, sum), "the input is at 0x0"),
        (Operation::all_reduce(at, at + 66, 4, float, sum), "not aligned for f32"),
        (Operation::all_reduce(at, at + 4, 4, float, sum), "overlap"),
        (Operation::all_reduce(at, at, usize::MAX, float, sum), "past the limit"),
        (Operation::broadcast(at, at, 4, float, 1), "root 1 is not one of the 1 ranks"),
        (Operation::send(at, 4, float, 7), "peer 7"),
        (Operation::send(at, 4, float, 0), "needs a receive"),
        (Operation::run(&builtin("allreduce_ring", 2), at, at, 4, float, sum), "2 ranks"),
    ] {
        // SAFETY: nothing runs.
        let error = unsafe { rigs[0].comm.enqueue(&operation, Stream::DEFAULT) }.unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
    assert_right(&rigs, &[Trial::of(&builtin("allreduce_ring", 1), 5)]);
}

#[test]
fn a_plan_that_cannot_be_resident_is_refused_before_launch() {
    let device = emulated::device(32, 8, 1, Ocp);
    let options = Target::Lanes32.options(Some((Form::Written, Protocol::Simple)));
    let rigs = rigs(Communicator::local(&vec![device; 6], &options).unwrap(), 4096, false).unwrap();
    let error = rigs[0].enqueue(&Trial::of(&builtin("alltoall_direct", 6), 4), 1).unwrap_err();
    assert!(error.to_string().contains("resident"), "{error}");
}

/// Rank 0 is no peer of the absent rank 3, and its first block waits only for another of its own.
#[test]
fn a_rank_names_the_peer_that_it_waits_for_and_not_itself() {
    let leaders = "algorithm leaders: alltoall {
        ranks 4
        scratch leaving[2][2]
        scratch arrived[2][2]
        for n in 0..2, g in 0..2 { leaving[2 * n][g] = input[2 * n + g][2 - 2 * n..4 - 2 * n] }
        for n in 0..2 { arrived[2 - 2 * n] = leaving[2 * n] }
        for n in 0..2, g in 0..2, h in 0..2 {
            output[2 * n + h][2 * n + g] = input[2 * n + g][2 * n + h]
            output[2 * n + h][2 - 2 * n + g] = arrived[2 * n][g][h]
        }
    }";
    let trial = Trial::of(&from_text(".msccl", leaders), 8);
    let options = changed(Target::Cpu.options(Some((Form::Written, Protocol::Simple))), |it| {
        it.timeout = Duration::from_secs(5)
    });
    let rigs = Target::Cpu.rigs_with(4, trial.bytes(), &options);
    assert_right(&rigs, std::slice::from_ref(&trial));
    let errors = on_each(&rigs[..3], |rig| Ok(rig.run_checked(&trial, 1).unwrap_err().to_string()));
    let of_rank_0 = &errors.unwrap()[0];
    assert!(of_rank_0.contains("rank 2") && !of_rank_0.contains("for rank 0"), "{of_rank_0}");
}
