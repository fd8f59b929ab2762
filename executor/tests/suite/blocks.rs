//! A call keeps within its limit on blocks, and a large one holds a single block while its peers are late.

use super::*;
use crate::emulated::{Emulated, Monitor, shim};
use msccl_base::lock;
use msccl_compiler::CollectiveKind;
use msccl_devices::MemoryKind;
use msccl_executor::internal::{Mechanism, Specialise};
use msccl_executor::{Address, DataType, Dispatcher, ErrorKind, Group, Operation, Result};
use msccl_harness::{Counts, ExpertTrial, ShareTrial};
use msccl_kernels::Routine;
use std::ops::Range;
use std::sync::{Arc, Mutex};

/// The routine and the blocks of each launch that a GPU has started.
#[derive(Clone, Default)]
struct Launches(Arc<Mutex<Vec<(Routine, u32)>>>);

impl Monitor for Launches {
    fn allocated(&self, _: Range<Address>, _: MemoryKind) {}
    fn freed(&self, _: Range<Address>) {}
    fn host_writes(&self, _: Range<Address>) {}
    fn host_reads(&self, _: Range<Address>) {}

    fn run(&self, launch: shim::Launch) {
        lock(&self.0).push((launch.routine(), launch.blocks));
        launch.run(None);
    }
}

impl Launches {
    fn take_blocks(&self) -> Vec<u32> {
        lock(&self.0).drain(..).map(|it| it.1).collect()
    }
}

/// Ranks on separate GPUs of an H100's size, and the launches of the first.
fn watched_rigs(ranks: usize, bytes: usize, options: &Options) -> (Vec<Rig>, Launches) {
    let launches = Launches::default();
    let gpu = |rank| {
        let mut gpu = Emulated::new(32, 8, 132, Ocp);
        (gpu.info.identity, gpu.is_reachable) = (format!("GPU {rank}"), true);
        gpu.monitor = (rank == 0).then(|| Box::new(launches.clone()) as _);
        Device::over(Arc::new(gpu))
    };
    let comms = Communicator::local(&(0..ranks).map(gpu).collect::<Vec<_>>(), options);
    (rigs(comms.unwrap(), bytes, false).unwrap(), launches)
}

fn under(variables: &[(&str, &str)]) -> Options {
    let var = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.into());
    changed(Options::from_vars(var).unwrap(), |it| it.specialise = Specialise::Never)
}

fn assert_found_right(rigs: &[Rig], call: impl Fn(&Rig) -> Result<Findings> + Sync) {
    for findings in on_each(rigs, call).unwrap() {
        assert_eq!((findings.first, findings.checked > 0), (None, true));
    }
}

fn selected(kind: CollectiveKind, ranks: usize, count: usize) -> Trial {
    let name = if kind == CollectiveKind::AllReduce { "allreduce_ring" } else { "alltoall_direct" };
    Trial { algorithm: None, ..Trial::of(&builtin(name, ranks), count) }
}

#[test]
fn every_kind_of_call_keeps_within_each_kind_of_limit() {
    let limits = [("NCCL_MAX_NCHANNELS", 1), ("NCCL_MAX_CTAS", 2), ("MSCCL_MAX_BLOCKS", 5)];
    for (name, limit) in limits {
        let (rigs, launches) = watched_rigs(3, 4 << 20, &under(&[(name, &limit.to_string())]));
        let kinds = [CollectiveKind::AllReduce, CollectiveKind::AllToAll];
        assert_right(&rigs, &kinds.map(|kind| selected(kind, 3, 30_000)));
        assert_found_right(&rigs, |rig| rig.exchange_checked(100_000, 0));
        let shares = ShareTrial::new(Counts::of(3, |from, to| 9000 * from + to));
        assert_found_right(&rigs, |rig| shares.run_checked(rig, 0));
        for tokens in [4, 40] {
            let trial = ExpertTrial::new(vec![tokens; 3], 256, 2, 6);
            let made = on_each(&rigs, |rig| Dispatcher::new(&rig.comm, &trial.config())).unwrap();
            assert_found_right(&rigs, |rig| trial.run_checked(rig, &made[rig.comm.rank()], 0));
        }
        let routines: Vec<_> = lock(&launches.0).iter().map(|it| it.0).collect();
        for routine in [Routine::Sends, Routine::OneHopFlows, Routine::Dispatch, Routine::Combine] {
            assert!(routines.contains(&routine), "{name}: {routine:?}");
        }
        assert_eq!(launches.take_blocks().into_iter().max(), Some(limit), "{name}");
    }
}

#[test]
fn a_written_form_may_pass_the_default_but_no_limit() {
    let options =
        msccl_algorithms::LoadOptions { ranks: Some(2), instances: Some(20), ..Default::default() };
    let ring =
        Algorithm::of(msccl_algorithms::load("allreduce_ring", &options).unwrap().schedule.into());
    let trial = Trial::of(&ring, 400);
    let (rigs, launches) = watched_rigs(2, 4000, &under(&[("MSCCL_OPTIMIZE", "0")]));
    assert_right(&rigs, std::slice::from_ref(&trial));
    assert_eq!(launches.take_blocks(), [1, 20]);

    let (rigs, launches) =
        watched_rigs(2, 4000, &under(&[("MSCCL_OPTIMIZE", "0"), ("NCCL_MAX_CTAS", "19")]));
    let error = rigs[0].enqueue(&trial, 1).unwrap_err().to_string();
    assert!(error.contains("needs 20 resident blocks on a rank, and 19 fit"), "{error}");
    assert!(launches.take_blocks().iter().all(|&it| it == 1));
}

/// Rank 0 sends `bytes` to rank 1 from `buffer`, or the reverse.
fn transfer(rig: &Rig, buffer: &msccl_executor::Buffer, sender: usize) -> Result<()> {
    let (rank, at, bytes) = (rig.comm.rank(), buffer.address(), buffer.len());
    let make = if rank == sender { Operation::send } else { Operation::receive };
    // SAFETY: the buffer outlives the wait.
    unsafe { rig.comm.enqueue(&make(at, bytes, DataType::U8, 1 - rank), rig.stream.stream()) }?;
    rig.wait()
}

#[test]
fn a_large_call_holds_one_block_until_its_peer_comes() {
    const BYTES: usize = 4 << 20;
    let (rigs, launches) = watched_rigs(2, 2 * BYTES, &under(&[]));
    let buffers = [0, 1].map(|rank| rigs[rank].comm.device().allocate(BYTES).unwrap());
    let sum = selected(CollectiveKind::AllReduce, 2, BYTES / 4);
    let shares = ShareTrial::new(Counts::of(2, |_, _| BYTES / 8));
    let right = |findings: Findings| assert_eq!(findings.first, None);
    type Call<'a> = &'a (dyn Fn(&Rig) -> Result<()> + Sync);
    let calls: [Call<'_>; 4] = [
        &|rig| rig.run_checked(&sum, 0).map(right),
        &|rig| shares.run_checked(rig, 0).map(right),
        &|rig| transfer(rig, &buffers[rig.comm.rank()], 0),
        &|rig| transfer(rig, &buffers[rig.comm.rank()], 1),
    ];
    for (number, call) in calls.into_iter().enumerate() {
        let late = |rig: &Rig| {
            while rig.comm.rank() == 1 && lock(&launches.0).is_empty() {
                std::thread::sleep(Duration::from_millis(5));
            }
            if rig.comm.rank() == 1 {
                std::thread::sleep(Duration::from_millis(100));
                assert_eq!(lock(&launches.0).len(), 1, "call {number}");
            }
            call(rig)
        };
        on_each(&rigs, late).unwrap();
        // A send that its peer reads in place only waits.
        assert_eq!(
            launches.take_blocks(),
            if number == 2 { &[1][..] } else { &[1, 16] },
            "call {number}"
        );
    }
}

/// A trainer first dispatches empty rows, to learn how many will come. That call too may wait long for a peer.
#[test]
fn a_dispatch_has_a_gate_from_the_same_size_and_one_worker_if_it_moves_little() {
    for (hidden, expected) in [(4096, [1, 16]), (8, [2, 2])] {
        let trial = ExpertTrial::new(vec![256, 1], hidden, 2, 4);
        let (rigs, launches) = watched_rigs(2, trial.bytes(), &under(&[]));
        let made = on_each(&rigs, |rig| Dispatcher::new(&rig.comm, &trial.config())).unwrap();
        launches.take_blocks();
        assert_found_right(&rigs, |rig| trial.run_checked(rig, &made[rig.comm.rank()], 0));
        assert_eq!(launches.take_blocks()[..2], expected, "rows of {hidden}");
    }
}

fn gating(target: Target, way: Option<Way>) -> Options {
    let (options, _log) = uneven::telling(target);
    changed(options, |it| {
        (it.settings.form, it.settings.protocol) = way.unzip();
        (it.gated_bytes, it.usual_blocks) = (Some(1), Some(8));
    })
}

on_targets!(a_gate_times_out_and_is_aborted: lanes32, gpu);
fn a_gate_times_out_and_is_aborted(target: Target) {
    drop(target.rigs(1, 0, None));
    let trial = Trial { dtype: DataType::U8, ..Trial::of(&builtin("allreduce_allpairs", 2), 64) };
    for (sender, aborts) in [None, Some(1)].into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let timeout = Duration::from_millis(if aborts { 60_000 } else { 300 });
        let rigs =
            target.rigs_with(2, 1 << 16, &changed(gating(target, None), |it| it.timeout = timeout));
        let buffer = rigs[0].comm.device().allocate(1 << 16).unwrap();
        let call = || match sender {
            Some(sender) => transfer(&rigs[0], &buffer, sender),
            None => rigs[0].enqueue(&trial, 1).and_then(|()| rigs[0].wait()),
        };
        let error = std::thread::scope(|scope| {
            let waiting = scope.spawn(call);
            if aborts {
                std::thread::sleep(Duration::from_millis(100));
                rigs[0].comm.abort();
            }
            waiting.join().unwrap().unwrap_err()
        });
        assert_eq!(
            error.kind(),
            if aborts { ErrorKind::Aborted } else { ErrorKind::Remote },
            "{error}"
        );
        assert!(aborts || error.to_string().contains("rank 1"), "{error}");
        let gate = if sender.is_some() { Mechanism::SendGate } else { Mechanism::Gate };
        assert!(aborts || rigs[0].comm.take_mechanisms().contains(&gate), "{gate:?}");
    }
}

on_targets!(a_group_goes_on_while_one_partner_awaits_another: lanes32, gpu);
/// Rank 0 sends to 1 and receives from 2 in one group. Rank 2 sends only what rank 1 has passed on to it.
fn a_group_goes_on_while_one_partner_awaits_another(target: Target) {
    const BYTES: usize = 100_000;
    let rigs = target.rigs_with(3, 0, &gating(target, None));
    let data: Vec<u8> = (0..BYTES).map(|it| (it % 251) as u8).collect();
    let buffers = [0, 1, 2].map(|rank| rigs[rank].comm.device().allocate(2 * BYTES).unwrap());
    buffers[0].write(BYTES, &data).unwrap();
    let pass_on = |rig: &Rig| {
        let (rank, stream) = (rig.comm.rank(), rig.stream.stream());
        let at = buffers[rank].address();
        let receive = Operation::receive(at, BYTES, DataType::U8, (rank + 2) % 3);
        let from = if rank == 0 { at + BYTES as u64 } else { at };
        let mut groups = [Group::new(), Group::new()];
        groups[0].push(&rig.comm, receive, stream);
        groups[rank.min(1)].push(
            &rig.comm,
            Operation::send(from, BYTES, DataType::U8, (rank + 1) % 3),
            stream,
        );
        // SAFETY: the buffers outlive the wait.
        groups.into_iter().try_for_each(|it| unsafe { it.submit() }).and_then(|()| rig.wait())
    };
    on_each(&rigs, pass_on).unwrap();
    let mut returned = vec![0; BYTES];
    buffers[0].read(0, &mut returned).unwrap();
    assert!(returned == data && rigs[0].comm.take_mechanisms().contains(&Mechanism::SendGate));
}

on_targets!(communicators_that_call_in_opposite_orders_all_end: gpu);
fn communicators_that_call_in_opposite_orders_all_end(target: Target) {
    const COMMUNICATORS: usize = 4;
    let trial = selected(CollectiveKind::AllReduce, 2, 1 << 22);
    let all: Vec<_> = (0..COMMUNICATORS).map(|_| target.rigs(2, trial.bytes(), None)).collect();
    all.iter().for_each(|rigs| assert_right(rigs, std::slice::from_ref(&trial)));
    for salt in 1..5 {
        let rigs_in_order = || all.iter().map(|it| &it[0]).chain(all.iter().rev().map(|it| &it[1]));
        rigs_in_order().for_each(|rig| rig.fill_with_data(&trial, salt).unwrap());
        rigs_in_order().for_each(|rig| rig.enqueue(&trial, 3).unwrap());
        for rig in rigs_in_order() {
            assert_eq!(rig.wait().and_then(|()| rig.check(&trial, salt)).unwrap().first, None);
        }
    }
}

on_targets!(a_message_may_have_more_teams_than_those_before: lanes32, gpu, hosts);
/// Its sender awaits a credit that only the earlier teams give, while the first of the new ones may already be done.
fn a_message_may_have_more_teams_than_those_before(target: Target) {
    let options = changed(target.options(Some((Form::Staged, Protocol::Simple))), |it| {
        it.usual_blocks = Some(4)
    });
    let rigs = target.rigs_with(3, 1 << 20, &options);
    for (salt, bytes) in (0..).zip([8, 8, 8].into_iter().chain((1..=12).map(|it| it * 4096))) {
        assert_found_right(&rigs, |rig| rig.exchange_checked(bytes, salt));
    }
}
