//! Calls keep their order across streams and graphs, and a first use waits for none of them.

use super::*;
use msccl_base::lock;
use msccl_executor::internal::{Lifecycle, Specialise};
use msccl_executor::{Buffer, DataType, Operation, OwnedStream, ReduceOp};

const COUNT: usize = 1 << 12;

fn doubling(buffer: &Buffer) -> Operation {
    Operation::all_reduce(buffer.address(), buffer.address(), COUNT, DataType::U64, ReduceOp::Sum)
}

/// Two graphs and eager calls, each on a stream of its own: 9 calls a turn.
fn mix(
    comm: &Communicator,
    buffer: &Buffer,
    streams: &[OwnedStream; 3],
    turns: usize,
) -> msccl_executor::Result<()> {
    // SAFETY: the buffer outlives the waits.
    let once = |on: usize| unsafe { comm.enqueue(&doubling(buffer), streams[on].stream()) };
    let call = |on, times| (0..times).try_for_each(|_| once(on));
    let graphs = [streams[0].capture(|| call(0, 5))?, streams[1].capture(|| call(1, 2))?];
    // Instantiating a graph may wait for the device, and so for a rank that replays already.
    comm.share(())?;
    for _ in 0..turns {
        call(2, 1)?;
        // SAFETY: as above.
        graphs.iter().try_for_each(|graph| unsafe { graph.launch() })?;
        call(2, 1)?;
    }
    streams.iter().try_for_each(OwnedStream::synchronize)?;
    // Destroying a graph may wait for the device, and so for ranks that are still at work.
    comm.share(()).map(drop)
}

#[test]
fn replays_are_ordered_by_two_nodes_a_graph_unless_mixing_is_off() {
    for (variable, nodes, is_ordered) in [("", [7, 4], true), ("0", [5, 2], false)] {
        let (device, timeline) = emulated::with_timeline();
        let options = Options::from_vars(|name| {
            (name == "NCCL_GRAPH_MIXING_SUPPORT").then(|| variable.into())
        });
        let options = changed(options.unwrap(), |it| it.specialise = Specialise::Never);
        let comm = Communicator::local(std::slice::from_ref(&device), &options).unwrap().remove(0);
        let streams = [(); 3].map(|()| device.create_stream().unwrap());
        mix(&comm, &device.allocate(8 * COUNT).unwrap(), &streams, 3).unwrap();
        let timeline = lock(&timeline);
        assert_eq!(
            (timeline.launches, timeline.nodes(), timeline.overlaps == 0),
            (27, nodes.into(), is_ordered)
        );
    }
}

/// A stream whose first kernel has run; see `Rig::new`.
fn used_stream(rig: &Rig, buffer: &Buffer) -> msccl_executor::Result<OwnedStream> {
    let (stream, rank, mut group) =
        (rig.comm.device().create_stream()?, rig.comm.rank(), msccl_executor::Group::new());
    group.push(
        &rig.comm,
        Operation::send(buffer.address(), 1, DataType::U8, rank),
        stream.stream(),
    );
    group.push(
        &rig.comm,
        Operation::receive(buffer.address(), 1, DataType::U8, rank),
        stream.stream(),
    );
    // SAFETY: the buffer outlives the wait.
    unsafe { group.submit() }.and(stream.synchronize()).map(|()| stream)
}

on_targets!(replays_beside_eager_calls_lose_no_step: gpu);
fn replays_beside_eager_calls_lose_no_step(target: Target) {
    let rigs = target.rigs(2, 0, None);
    let buffers = [0, 1].map(|rank| rigs[rank].comm.device().allocate(8 * COUNT).unwrap());
    let run = |rig: &Rig| {
        let (buffer, mut values) = (&buffers[rig.comm.rank()], vec![1u64; COUNT]);
        let streams = [(); 3].map(|()| used_stream(rig, buffer).unwrap());
        buffer.write(0, bytemuck::cast_slice(&values))?;
        rig.comm.share(())?;
        mix(&rig.comm, buffer, &streams, 7)?;
        buffer.read(0, bytemuck::cast_slice_mut(&mut values)).map(|()| values)
    };
    assert!(on_each(&rigs, run).unwrap().iter().flatten().all(|&it| it == 1 << 63));
}

fn byte_sum() -> Trial {
    Trial { dtype: DataType::U8, ..Trial::of(&builtin("allreduce_oneshot", 2), 1001) }
}

/// The stand-in panics at a load while it is busy.
#[test]
fn a_module_is_loaded_only_while_no_call_is_pending() {
    let (device, timeline) = emulated::with_timeline();
    let rigs = rigs(
        Communicator::local(&vec![device; 2], &Target::Lanes32.options(None)).unwrap(),
        4096,
        false,
    )
    .unwrap();
    for (is_busy, loads) in [(true, 1), (false, 2)] {
        lock(&timeline).is_busy = is_busy;
        assert_right(&rigs, &[byte_sum()]);
        assert_eq!(lock(&timeline).loads, loads);
    }
}

on_targets!(a_first_use_runs_beside_a_pending_receive: gpu);
fn a_first_use_runs_beside_a_pending_receive(target: Target) {
    // No other test loads a module with both of these.
    let options = changed(target.options(None), |it| (it.jitter, it.trace) = (true, true));
    let (sums, transfers) = (target.rigs_with(2, 4096, &options), target.rigs(2, 0, None));
    let buffers = [0, 1].map(|rank| transfers[rank].comm.device().allocate(8).unwrap());
    let start = |rank: usize, it| {
        // SAFETY: the buffers outlive the waits.
        unsafe { transfers[rank].comm.enqueue(&it, transfers[rank].stream.stream()) }.unwrap()
    };
    sums[0]
        .comm
        .device()
        .driver()
        .gpu()
        .unwrap()
        .compile(&msccl_kernels::KernelSpec {
            jitter: true,
            trace: true,
            ..msccl_kernels::KernelSpec::new(DataType::U8, msccl_kernels::Reduction::Sum)
        })
        .unwrap();
    start(0, Operation::receive(buffers[0].address(), 8, DataType::U8, 1));
    assert_right(&sums, &[byte_sum()]);
    start(1, Operation::send(buffers[1].address(), 8, DataType::U8, 0));
    transfers.iter().for_each(|rig| rig.wait().unwrap());
}

on_targets!(a_graph_outlives_a_suspension: gpu);
fn a_graph_outlives_a_suspension(target: Target) {
    let trial = Trial::of(&builtin("allreduce_allpairs", 4), 100_003);
    for way in target.ways() {
        let run = |rig: &Rig| {
            let replay = rig.capture(&trial, 3)?;
            let sleep_and_replay = |salt| {
                rig.comm.suspend().and_then(|()| rig.comm.resume())?;
                rig.run_checked_by(&trial, salt, &replay)
            };
            let findings = (0..3).map(sleep_and_replay).collect::<msccl_executor::Result<Vec<_>>>();
            rig.comm.share(()).and(findings)
        };
        let findings = on_each(&target.rigs(4, trial.bytes(), Some(way)), run).unwrap();
        assert!(findings.iter().flatten().all(|it| it.checked > 0 && it.wrong == 0), "{way:?}");
    }
}

#[test]
fn a_stream_stays_live_after_its_owner_and_is_used_again_once_idle() {
    let (device, timeline) = emulated::with_timeline();
    let first = device.create_stream().unwrap().stream();
    lock(&timeline).is_busy = true;
    let second = device.create_stream().unwrap();
    lock(&timeline).is_busy = false;
    assert!(second.stream() != first && device.create_stream().unwrap().stream() == first);
}

#[test]
fn threads_that_share_a_buffer_never_see_half_a_write() {
    let buffer = Target::Cpu.devices(1)[0].allocate(1 << 20).unwrap();
    let churn = |byte| {
        let mut seen = vec![0; buffer.len()];
        for _ in 0..200 {
            buffer.write(0, &vec![byte; buffer.len()]).unwrap();
            buffer.read(0, &mut seen).unwrap();
            assert!(seen[1..] == seen[..seen.len() - 1]);
        }
    };
    std::thread::scope(|scope| {
        [1, 2].into_iter().for_each(|byte| _ = scope.spawn(move || churn(byte)))
    });
}

/// As in NCCL, the calls of a group wait for all its streams, and all its streams wait for them.
#[test]
fn a_group_joins_all_its_streams() {
    let (device, timeline) = emulated::with_timeline();
    let options = changed(Options::default(), |it| it.specialise = Specialise::Never);
    let comm = Communicator::local(std::slice::from_ref(&device), &options).unwrap().remove(0);
    let (buffer, streams) =
        (device.allocate(8 * COUNT).unwrap(), [(); 3].map(|()| device.create_stream().unwrap()));
    let transfer = |half: fn(_, _, _, _) -> Operation| half(buffer.address(), 1, DataType::U8, 0);
    // The timeline counts a launch that is not sure to follow the one before it.
    for (busy, next) in (0..3).flat_map(|busy| (0..3).map(move |next| (busy, next))) {
        let calls = [doubling(&buffer), doubling(&buffer), transfer(Operation::send)];
        let mut group = msccl_executor::Group::new();
        calls.into_iter().zip(&streams).for_each(|(call, on)| group.push(&comm, call, on.stream()));
        group.push(&comm, transfer(Operation::receive), streams[2].stream());
        comm.enqueue_empty_kernel(streams[busy].stream()).unwrap();
        // SAFETY: the buffer outlives the calls, which have ended when this returns.
        unsafe { group.submit() }.unwrap();
        comm.enqueue_empty_kernel(streams[next].stream()).unwrap();
        assert_eq!(lock(&timeline).overlaps, 0, "stream {busy} before, and {next} after");
        // The next turn's first kernel must follow this one's last.
        let mut joined = msccl_executor::Group::new();
        streams.iter().for_each(|on| joined.push(&comm, doubling(&buffer), on.stream()));
        // SAFETY: as above.
        unsafe { joined.submit() }.unwrap();
    }
}
