//! Ranks as processes on GPUs, or on a stand-in driver. That aborts if memory is freed
//! while another process maps it.

use crate::*;
use msccl_compiler::{Form, Protocol};
use msccl_devices::{DeviceInternals, MemoryKind};
use msccl_executor::internal::Mechanism;
use msccl_executor::{Algorithm, Crossing, Dispatcher, Registration, RowLayout};
use msccl_harness::{ExpertTrial, Rig, Trial};
use msccl_wiring::Path;

const COUNT: usize = 5003;

macro_rules! on_gpus {
    ($check:ident) => {
        mod $check {
            #[test]
            #[ignore = "needs the stand-in CUDA driver"]
            fn stand_in() {
                super::$check();
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() {
                super::$check();
            }
        }
    };
}

pub(super) use on_gpus;

pub(super) fn join_with(me: &Rank, name: &str, mut options: Options) -> Communicator {
    let backend = Backend::detect();
    assert_ne!(backend, Backend::Cpu, "there is no GPU");
    let device = Device::open(backend, me.rank % backend.device_count().unwrap()).unwrap();
    (options.usual_blocks, options.cuts_as_for_rdma) = (Some(3), true);
    Communicator::join(&me.id(name), me.rank, me.ranks, &device, &options).unwrap()
}

pub(super) fn join(me: &Rank, variables: &[(&str, &str)]) -> Communicator {
    join_with(me, "id", options(variables))
}

/// Its calls ask for the direct form, and this gives the form that they can have at best.
fn join_for_direct(me: &Rank, name: &str, variables: &[(&str, &str)]) -> (Communicator, Form) {
    let is_direct =
        join_with(me, &format!("{name}-first"), options(&[])).path_to(1 - me.rank).is_direct();
    let (form, mut options) =
        (if is_direct { Form::Direct } else { Form::Staged }, options(variables));
    options.settings.form = Some(form);
    (join_with(me, name, options), form)
}

on_gpus!(processes_share_host_memory);
fn processes_share_host_memory() {
    on_ranks(3, |me| {
        for protocol in [Protocol::Ll, Protocol::Simple] {
            let mut options = options(&[("NCCL_P2P_DISABLE", "1")]);
            options.settings.protocol = Some(protocol);
            let comm = join_with(&me, protocol.name(), options);
            assert_eq!(comm.path_to((me.rank + 1) % 3), Path::HostMemory);
            let buffer = comm.device().allocate(4 * COUNT).unwrap();
            [1, COUNT, 77].into_iter().for_each(|count| sum(&comm, &buffer, count).unwrap());
        }
    });
}

/// Captures a sum of a new buffer, replays it twice, and gives its form.
fn form_in_graph(me: &Rank, comm: &Communicator, turn: &str) -> Form {
    let (device, launched) = (comm.device(), format!("{turn}-launched"));
    let (buffer, stream) = (device.allocate(4 * COUNT).unwrap(), device.create_stream().unwrap());
    let at = buffer.address();
    let call = Operation::all_reduce(at, at, COUNT, DataType::U32, ReduceOp::Sum);
    let mut numbers = vec![me.rank as u32 + 1; COUNT];
    buffer.write(0, bytemuck::cast_slice(&numbers)).unwrap();
    // Rank 1 captures only when rank 0's first replay is waiting for it.
    if me.rank == 1 {
        me.await_post(&launched);
    }
    // SAFETY: the buffer outlives the graph.
    let graph = stream.capture(|| unsafe { comm.enqueue(&call, stream.stream()) }).unwrap();
    // SAFETY: as above.
    (0..2).for_each(|_| unsafe { graph.launch() }.unwrap());
    me.post(&launched, &[]);
    stream.synchronize().and_then(|()| comm.check()).unwrap();
    buffer.read(0, bytemuck::cast_slice_mut(&mut numbers)).unwrap();
    assert_eq!(numbers, [6; COUNT]);
    comm.last_choice().unwrap().form
}

on_gpus!(a_captured_call_registers_its_own_buffers);
fn a_captured_call_registers_its_own_buffers() {
    on_ranks(2, |me| {
        let (comm, best) = join_for_direct(&me, "id", &[]);
        sum(&comm, &comm.device().allocate(4 * COUNT).unwrap(), COUNT).unwrap();
        assert_eq!(comm.last_choice().unwrap().form, Form::Staged);
        // Each buffer is likely to have the addresses of the one before.
        for turn in ["first", "second", "third"] {
            assert_eq!(form_in_graph(&me, &comm, turn), best);
        }
        let (comm, _) = join_for_direct(&me, "off", &[("NCCL_GRAPH_REGISTER", "0")]);
        assert_eq!(form_in_graph(&me, &comm, "off"), Form::Staged);
    });
}

on_gpus!(deregistered_memory_may_be_freed_while_the_peer_makes_no_call);
fn deregistered_memory_may_be_freed_while_the_peer_makes_no_call() {
    on_ranks(2, |me| {
        let (comm, best) = join_for_direct(&me, "id", &[]);
        let device = comm.device().clone();
        // The driver's own calls stand for an application's allocator, which msccl does not see.
        let allocate = || device.driver().allocate(4 * COUNT, MemoryKind::Private).unwrap();
        // SAFETY: the memory is from `allocate`, and its calls have ended.
        let free =
            |address| unsafe { device.driver().free(address, 4 * COUNT, MemoryKind::Private) };
        let use_directly = |at| -> Registration {
            let window = comm.register_window(at, 4 * COUNT).unwrap();
            let call = Operation::all_reduce(at, at, COUNT, DataType::U32, ReduceOp::Sum);
            // SAFETY: the memory outlives the wait.
            unsafe { comm.enqueue(&call, Stream::DEFAULT) }
                .and_then(|()| comm.synchronize())
                .unwrap();
            assert_eq!(comm.last_choice().unwrap().form, best);
            window
        };
        let (first, second) = (allocate(), allocate());
        let (window, _lasting) = (use_directly(first), use_directly(second));
        me.meet("used");
        if me.rank == 1 {
            me.await_post("freed");
        }
        drop(window);
        free(first);
        drop(comm);
        free(second);
        me.post("freed", &[]);
    });
}

/// Freeing memory waits for every kernel on the GPU. So a rank that freed the workspace which it could not lend
/// would wait for its neighbour's first dispatch, which waits for it.
#[test]
#[ignore = "needs the stand-in CUDA driver"]
fn stand_in_threads_of_one_gpu_dispatch_though_no_workspace_can_be_mapped() {
    on_ranks_under(&["env", "STAND_IN_FAILS_TO_OPEN_HANDLES=1"], 2, |me| {
        // Up to 32 tokens would be eager, and not packed.
        let (id, trial) = (me.id("id"), ExpertTrial::new(vec![33; 4], 8, 2, 4));
        let run = |rank: usize| {
            let mut options = options(&[("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_FILE", "log")]);
            options.max_blocks = Some(1);
            let device = Device::open(Backend::detect(), 0)?;
            let comm = Communicator::join(&id, rank, 4, &device, &options)?;
            let (rig, mut dispatchers) = (Rig::new(comm, trial.bytes(), false)?, Vec::new());
            for salt in 0..12 {
                dispatchers.push(Dispatcher::new(&rig.comm, &trial.config())?);
                let findings = trial.run_checked(&rig, &dispatchers[salt], salt as u64)?;
                assert_eq!(findings.first, None);
            }
            assert!(rig.comm.take_mechanisms().contains(&Mechanism::PackedDispatch));
            rig.comm.share(())
        };
        std::thread::scope(|scope| {
            let threads = [0, 1].map(|thread| scope.spawn(move || run(2 * me.rank + thread)));
            threads.into_iter().for_each(|it| _ = it.join().unwrap().unwrap());
        });
    });
}

on_gpus!(a_second_host_leaves_a_dispatcher_the_windows_of_the_first);
fn a_second_host_leaves_a_dispatcher_the_windows_of_the_first() {
    on_ranks(4, |me| {
        let host = (me.rank / 2).to_string();
        let log = [("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_FILE", "log")];
        let comm = join(&me, &[log[0], log[1], ("NCCL_HOSTID", &host)]);
        let has_window = comm.path_to(me.rank ^ 1).is_direct();
        let (layout, node_ranks) = (RowLayout::ByExpert { alignment: 1 }, 2);
        let trial = ExpertTrial { layout, node_ranks, ..ExpertTrial::new(vec![6; 4], 8192, 4, 4) };
        let rig = Rig::new(comm, trial.bytes(), false).unwrap();
        for (name, relays) in
            [("alltoall_direct", false), ("alltoall_two_step(nodes = 2, gpus = 2)", true)]
        {
            let algorithm = Algorithm::load(name, Some(4)).unwrap();
            let dispatcher = Dispatcher::along(&rig.comm, &trial.config(), &algorithm).unwrap();
            // A buffer is offered once the peer has had a call in which to map it.
            for salt in 0..4 {
                assert_eq!(trial.run_checked(&rig, &dispatcher, salt).unwrap().first, None);
                me.meet(&format!("call{salt}-{relays}"));
            }
            let ran = rig.comm.take_mechanisms();
            let found = [Mechanism::WindowShare, Mechanism::Relay].map(|it| ran.contains(&it));
            assert_eq!(found, [has_window, relays], "{}", std::fs::read_to_string("log").unwrap());
        }
    });
}

on_gpus!(peers_read_rows_in_place_beside_a_second_host);
/// Tokens that are not registered are copied once, into the workspace.
fn peers_read_rows_in_place_beside_a_second_host() {
    use Mechanism::{LentWorkspace, ReferringCombine, ReferringDispatch};
    on_ranks(4, |me| {
        let host = (me.rank / 2).to_string();
        let log = [("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_FILE", "log")];
        let mut options = options(&[log[0], log[1], ("NCCL_HOSTID", &host)]);
        options.copied_bytes = Some(0);
        // Up to 32 tokens would be eager, and not packed.
        let trial = ExpertTrial::new(vec![33, 0, 4, 9], 1001, 3, 8);
        let trial = ExpertTrial { scale_bytes: 12, node_ranks: 2, ..trial };
        for is_registered in [false, true] {
            let comm = join_with(&me, &format!("{is_registered}"), options.clone());
            let has_window = comm.path_to(me.rank ^ 1).is_direct();
            let rig = Rig::new(comm, trial.bytes(), is_registered).unwrap();
            for crossing in [Crossing::OncePerRank, Crossing::OncePerHost] {
                let trial = ExpertTrial { crossing, ..trial.clone() };
                let dispatcher = Dispatcher::new(&rig.comm, &trial.config()).unwrap();
                // The first calls run while the peer maps the workspace, and only the last one counts.
                for salt in 0..4 {
                    rig.comm.take_mechanisms();
                    assert_eq!(trial.run_checked(&rig, &dispatcher, salt).unwrap().first, None);
                    me.meet(&format!("call{salt}-{is_registered}-{crossing:?}"));
                }
                let ran = rig.comm.take_mechanisms();
                let found = [ReferringDispatch, ReferringCombine, LentWorkspace]
                    .map(|it| ran.contains(&it));
                let is_copied = !is_registered && crossing == Crossing::OncePerRank && me.rank != 1;
                let expected = [true, is_registered, is_copied].map(|it| it && has_window);
                assert_eq!(found, expected, "{crossing:?}, registered: {is_registered}");
            }
        }
    });
}

on_gpus!(processes_leave_half_of_their_gpu_to_a_late_one);
fn processes_leave_half_of_their_gpu_to_a_late_one() {
    on_ranks(6, |me| {
        let log = format!("log{}", me.rank);
        let options = options(&[("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_FILE", &log)]);
        let device = Device::open(Backend::detect(), 0).unwrap();
        let multiprocessors = device.driver().gpu().unwrap().gpu_info().multiprocessors;
        let comm = Communicator::join(&me.id("id"), me.rank, me.ranks, &device, &options).unwrap();
        comm.share(()).unwrap();
        let log = std::fs::read_to_string("log0").unwrap();
        let (_, rest) = log.split_once("a call takes at most ").expect(&log);
        let blocks: u32 = rest.split(' ').next().unwrap().parse().unwrap();
        let leaves_half = |blocks| 2 * 5 * blocks < multiprocessors;
        assert!(
            leaves_half(blocks) && (blocks.is_multiple_of(16) || !leaves_half(blocks + 1)),
            "{log}"
        );
    });
}

on_gpus!(a_captured_call_gets_the_schedule_of_registered_buffers);
fn a_captured_call_gets_the_schedule_of_registered_buffers() {
    const BYTES: usize = 2 << 20;
    on_ranks(4, |me| {
        let (plain, registered) =
            (join_with(&me, "plain", options(&[])), join_with(&me, "registered", options(&[])));
        let trial = Trial::new(
            Algorithm::load("allreduce_ring", Some(4)).unwrap().shape().clone(),
            BYTES / 4,
        );
        let [plain, registered] =
            [(plain, false), (registered, true)].map(|it| Rig::new(it.0, BYTES, it.1).unwrap());
        assert_eq!(registered.run_checked(&trial, 0).unwrap().first, None);
        assert_eq!(plain.run_checked(&trial, 0).unwrap().first, None);
        let replay = plain.capture(&trial, 1).unwrap();
        assert_eq!(plain.run_checked_by(&trial, 1, &replay).unwrap().first, None);
        assert_eq!(plain.comm.last_choice(), registered.comm.last_choice());
        me.meet("end");
    });
}

on_gpus!(calls_in_an_implicit_order_still_overlap);
/// A receive on one communicator is pending across a sum on another, which its sender makes first.
fn calls_in_an_implicit_order_still_overlap() {
    on_ranks(2, |me| {
        let ordered = |name| join_with(&me, name, options(&[("NCCL_LAUNCH_ORDER_IMPLICIT", "1")]));
        let (first, second) = (ordered("first"), ordered("second"));
        let device = first.device();
        let (message, summed) = (device.allocate(8).unwrap(), device.allocate(4 * COUNT).unwrap());
        let stream = device.create_stream().unwrap();
        message.write(0, &[me.rank as u8; 8]).unwrap();
        sum(&second, &summed, COUNT).unwrap();
        let make = [Operation::receive, Operation::send][me.rank];
        // SAFETY: the buffer outlives the wait.
        let transfer = || unsafe {
            first.enqueue(&make(message.address(), 8, DataType::U8, 1 - me.rank), stream.stream())
        };
        // HIP cannot tell when a launch has started, so there each waits for the end of the one before, as in RCCL.
        let transfers_first = me.rank == 0 || device.backend() == Backend::Hip;
        transfers_first.then(transfer).transpose().unwrap();
        sum(&second, &summed, COUNT).unwrap();
        (!transfers_first).then(transfer).transpose().unwrap();
        let mut received = [0; 8];
        stream.synchronize().and_then(|()| message.read(0, &mut received)).unwrap();
        assert_eq!(received, [1; 8]);
    });
}
