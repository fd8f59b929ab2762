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
        assert!(
            errors[0].to_string().contains("rank 1 in a different call, with count 4000"),
            "{}",
            errors[0]
        );
        assert!(
            errors[1].to_string().contains("rank 0 in a different call, with count 64"),
            "{}",
            errors[1]
        );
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
