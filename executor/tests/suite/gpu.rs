//! What only a real GPU can show: graphs, streams, and memory ordering under load.

use super::*;
use msccl_executor::{Buffer, DataType, Operation, ReduceOp};
use msccl_harness::Data;
use std::sync::{Mutex, MutexGuard};

/// Kernels of two tests would compete for residency, and freeing memory waits for all of them.
pub(super) fn alone() -> MutexGuard<'static, ()> {
    static GPU: Mutex<()> = Mutex::new(());
    assert!(
        std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").is_ok(),
        "run the tests through cargo, which sets this"
    );
    msccl_base::lock(&GPU)
}

on_targets!(a_graph_replays_on_new_data: stand_in, gpu);
pub(super) fn a_graph_replays_on_new_data(target: Target) {
    let algorithm = builtin("allreduce_allpairs", 4);
    for way in target.ways() {
        let options = changed(target.options(Some(way)), |it| it.first_round = (1 << 32) - 20);
        let replay = |rig: &Rig| {
            let trial = Trial::of(&algorithm, 10_007);
            let replay = rig.capture(&trial, 3)?;
            (0..if target.is_emulated() { 8 } else { 50 })
                .map(|salt| rig.run_checked_by(&trial, salt, &replay))
                .collect::<msccl_executor::Result<Vec<_>>>()
        };
        let findings = on_each(&target.rigs_with(4, 1 << 16, &options), replay).unwrap();
        assert!(
            findings.iter().flatten().all(|it| it.checked == 10_007 && it.wrong == 0),
            "{way:?}"
        );
    }
}

on_targets!(calls_on_different_streams_keep_their_order: stand_in, gpu);
fn calls_on_different_streams_keep_their_order(target: Target) {
    let rigs = target.rigs(2, 0, None);
    let buffers = [0, 1].map(|rank| rigs[rank].comm.device().allocate(8 << 16).unwrap());
    let run = |rig: &Rig| {
        let (buffer, other) = (&buffers[rig.comm.rank()], rig.comm.device().create_stream()?);
        let mut values = vec![1u64; if target.is_emulated() { 1 << 8 } else { 1 << 16 }];
        buffer.write(0, bytemuck::cast_slice(&values))?;
        let double = Operation::all_reduce(
            buffer.address(),
            buffer.address(),
            values.len(),
            DataType::U64,
            ReduceOp::Sum,
        );
        for call in 0..60 {
            // SAFETY: the buffer outlives the wait.
            unsafe { rig.comm.enqueue(&double, [&rig.stream, &other][call % 2].stream()) }?;
        }
        rig.comm.synchronize()?;
        buffer.read(0, bytemuck::cast_slice_mut(&mut values)).map(|()| values)
    };
    assert!(on_each(&rigs, run).unwrap().iter().flatten().all(|&it| it == 1 << 60));
}

/// Every candidate of the collectives that applications call most.
fn candidates(rig: &Rig) -> Vec<Algorithm> {
    let of_kind = |kind: &str| {
        let (kind, placement) = (kind.parse().unwrap(), msccl_compiler::Placement::OutOfPlace);
        let selection =
            rig.comm.selector().select_all(kind, Default::default(), placement).unwrap();
        (0..selection.candidates().len()).map(move |it| Algorithm::pinned(&selection, it).unwrap())
    };
    let kinds = ["allreduce", "allgather", "reducescatter", "alltoall", "broadcast"];
    kinds.into_iter().flat_map(of_kind).collect()
}

on_targets!(a_late_rank_finds_room_whatever_the_others_launch: gpu);
fn a_late_rank_finds_room_whatever_the_others_launch(target: Target) {
    for ranks in [4, 8] {
        let rigs = target.rigs(ranks, 8 << 20, None);
        let algorithms = candidates(&rigs[0]);
        let run = |rig: &Rig| {
            let mut random = fastrand::Rng::with_seed(3);
            for _ in 0..1000 {
                let trials = [(); 3].map(|()| {
                    let algorithm = &algorithms[random.usize(..algorithms.len())];
                    Trial::of(algorithm, 1 << random.u32(4..=18))
                });
                let calls = trials.each_ref().map(|it| rig.operation(it).unwrap());
                if rig.comm.rank() == random.usize(..ranks) {
                    std::thread::sleep(Duration::from_micros(300));
                }
                // SAFETY: the rig's buffers outlive the wait.
                let enqueue = |call| unsafe { rig.comm.enqueue(call, rig.stream.stream()) };
                (calls.iter().try_for_each(enqueue).and_then(|()| rig.wait()))
                    .map_err(|it| msccl_executor::Error::usage(format!("{trials:?}: {it}")))?;
            }
            Ok(())
        };
        on_each(&rigs, run).unwrap();
    }
}

on_targets!(ranks_on_new_streams_do_not_hold_each_other_up: gpu);
fn ranks_on_new_streams_do_not_hold_each_other_up(target: Target) {
    let trial = Trial::of(&builtin("allreduce_oneshot", 2), 16);
    let mut comms = Communicator::local(&target.devices(2), &target.options(None)).unwrap();
    // A stream that was dropped would be used again.
    let mut streams = Vec::new();
    for _ in 0..1000 {
        let rigs = rigs(comms, trial.bytes(), false).unwrap();
        on_each(&rigs, |rig| rig.enqueue(&trial, 3).and_then(|()| rig.wait())).unwrap();
        let used: Vec<_>;
        (comms, used) = rigs.into_iter().map(|rig| (rig.comm, rig.stream)).unzip();
        streams.push(used);
    }
}

const SOAK_RANKS: usize = 4;
const SOAK_BATCH: usize = 250;

pub(super) fn soak_calls() -> usize {
    std::env::var("MSCCL_SOAK_CALLS").map_or(20_000, |it| it.parse().unwrap())
}

/// Calls follow each other with no host in between, each on data and memory of its own, while
/// blocks are held back at random. MSCCL_SOAK_CALLS sets how many each rank makes.
fn soak(target: Target) {
    let calls = soak_calls();
    let options = changed(target.options(None), |it| it.jitter = true);
    let rigs = target.rigs_with(SOAK_RANKS, 0, &options);
    let algorithms = candidates(&rigs[0]);
    let memory: Vec<_> = rigs
        .iter()
        .map(|rig| [(); 2].map(|()| rig.comm.device().allocate(SOAK_BATCH << 20).unwrap()))
        .collect();
    let run = |rig: &Rig| {
        let (mut random, mut findings) = (fastrand::Rng::with_seed(7), Findings::default());
        for batch in 0..calls / SOAK_BATCH {
            let trial = |_| {
                let most = if random.u8(..100) == 0 { 1 << 16 } else { 1 << random.u32(..11) };
                Trial::of(&algorithms[random.usize(..algorithms.len())], random.usize(..most))
            };
            let trials: Vec<_> = (0..SOAK_BATCH).map(trial).collect();
            let found =
                run_batch(rig, &memory[rig.comm.rank()], &trials, (batch * SOAK_BATCH) as u64)
                    .map_err(|it| {
                        msccl_executor::Error::usage(format!(
                            "batch {batch}, with {findings:?}: {it}"
                        ))
                    })?;
            findings.add(found);
        }
        Ok(findings)
    };
    for findings in on_each(&rigs, run).unwrap() {
        assert_eq!((findings.wrong, findings.first), (0, None));
        assert!(findings.checked > calls as u64);
    }
}
on_targets!(soak: gpu);

fn run_batch(
    rig: &Rig,
    [input, output]: &[Buffer; 2],
    trials: &[Trial],
    first_salt: u64,
) -> msccl_executor::Result<Findings> {
    let rank = rig.comm.rank();
    let (mut image, mut starts) = (Vec::new(), Vec::new());
    for (salt, trial) in (first_salt..).zip(trials) {
        let start = image.len();
        starts.push(start);
        image.extend(Data::new(trial, salt).input(rank));
        image.resize(start + trial.bytes().next_multiple_of(if salt % 4 == 0 { 4 } else { 16 }), 0);
    }
    input.write(0, &image)?;
    for (trial, &start) in trials.iter().zip(&starts) {
        let (from, to) = (input.address() + start as u64, output.address() + start as u64);
        let call = Operation::run(
            trial.algorithm.as_ref().unwrap(),
            from,
            to,
            trial.count,
            trial.dtype,
            trial.op,
        );
        // SAFETY: the buffers outlive the wait.
        unsafe { rig.comm.enqueue(&call, rig.stream.stream()) }?;
    }
    rig.wait()?;
    output.read(0, &mut image)?;
    let mut findings = Findings::default();
    for ((salt, trial), start) in (first_salt..).zip(trials).zip(starts) {
        findings.add(Data::new(trial, salt).check(rank, &image[start..]));
    }
    Ok(findings)
}
