//! Small calls that take each data path of the kernel.

use crate::emulated::shim::Operation;
use crate::ordering::{Machine, Pose};
use crate::*;
use msccl_base::{Address, lock};
use msccl_compiler::Placement;
use msccl_devices::MemoryKind;
use msccl_executor::{DataType, Group, RowLayout};
use msccl_harness::{Counts, ExpertTrial, ShareTrial, Turn};
use msccl_kernels::Routine;
use msccl_kernels::records::*;
use msccl_wiring::flows::{LONGEST_STAGED, STAGED_CAPACITY};
use std::mem::offset_of;
use std::sync::{Arc, Mutex};

pub struct Workload {
    pub name: &'static str,
    /// These two show that the path was taken: a routine, and primitives that it calls in some files.
    routine: Routine,
    calls: &'static [(&'static str, Operation)],
    make_calls: fn(&Machine),
}

impl Workload {
    pub fn run(&self, machine: &Machine) {
        (self.make_calls)(machine);
        let (name, made) = (self.name, machine.calls_made());
        assert!(machine.has_run(self.routine), "{name} did not run {:?}", self.routine);
        for &(file, operation) in self.calls {
            let was_made = made.iter().any(|it| it.file == file && it.operation == operation);
            assert!(was_made, "{name} made no {operation:?} in {file}");
        }
    }

    pub fn assert_ordered(&self, machine: &Machine) {
        // A test that fails shows this, and so names the workload.
        println!("running {}", self.name);
        self.run(machine);
        machine.assert_ordered();
    }
}

/// The quick ones come first, since a mutant's search ends with the first that catches it.
pub const ALL: &[Workload] = {
    use {Operation::*, Protocol::*};
    const fn workload(
        name: &'static str,
        routine: Routine,
        calls: &'static [(&'static str, Operation)],
        make_calls: fn(&Machine),
    ) -> Workload {
        Workload { name, routine, calls, make_calls }
    }
    &[
        workload("short LL", Routine::ShortLl, &[("short.h", LoadLine)], |it| {
            short(it, (Form::Staged, Ll))
        }),
        workload("short LL128", Routine::ShortLl128, &[("short.h", LoadLine)], |it| {
            short(it, (Form::Staged, Ll128))
        }),
        workload(
            "short direct",
            Routine::ShortDirect,
            &[("interpreter.h", StoreRelease), ("interpreter.h", StoreRelaxed)],
            |it| short(it, DIRECT),
        ),
        workload("Simple", Routine::Simple, &[("interpreter.h", StoreRelease)], |it| {
            interpreted(it, (Form::Written, Simple))
        }),
        workload(
            "LL",
            Routine::Ll,
            &[("flagged.h", LoadLine), ("interpreter.h", StoreReleaseDevice)],
            |it| interpreted(it, (Form::Written, Ll)),
        ),
        workload("LL128", Routine::Ll128, &[("flagged.h", LoadLine)], |it| {
            interpreted(it, (Form::Written, Ll128))
        }),
        workload("direct", Routine::Simple, &[("handshake.h", ReleaseEarlierLaunches)], |it| {
            interpreted(it, DIRECT)
        }),
        workload(
            "fallback of direct",
            Routine::Simple,
            &[("interpreter.h", StoreRelease)],
            fallback,
        ),
        workload("LL128 sends", Routine::Sends, &[("packet.h", LoadLine)], |it| {
            sends(it, Pose::Separate, None, 1000)
        }),
        workload("LL sends", Routine::Sends, &[("packet.h", LoadLine)], |it| {
            sends(it, Pose::Separate, Some((Form::Staged, Ll)), 1000)
        }),
        workload(
            "sends through windows",
            Routine::Sends,
            &[("window.h", ReleaseEarlierLaunches)],
            |it| sends(it, Pose::Separate, None, 70_001),
        ),
        workload("Simple sends", Routine::Sends, &[("ring.h", StoreRelease)], |it| {
            sends(it, Pose::Separate, Some(STAGED), 20_001)
        }),
        workload("sends out of reach", Routine::Sends, &[("packet.h", LoadLine)], |it| {
            sends(it, Pose::Unreachable, None, 20_001)
        }),
        workload(
            "shares in one hop",
            Routine::OneHopFlows,
            &[("packet.h", LoadLine), ("window.h", StoreRelaxed)],
            one_hop,
        ),
        workload(
            "relayed shares",
            Routine::Flows,
            &[("packet.h", LoadLine), ("ring.h", StoreRelaxed)],
            relayed_on_credit,
        ),
        workload("relayed LL shares", Routine::Flows, &[("packet.h", LoadLine)], |it| {
            shares(&rigs_of(&it.gpus(4), Some((Form::Staged, Ll))), &relayed())
        }),
        workload("relayed Simple shares", Routine::Flows, &[("ring.h", StoreRelease)], |it| {
            shares(&rigs_of(&it.gpus(4), Some(STAGED)), &relayed())
        }),
        workload(
            "shares with counts on the host",
            Routine::OneHopFlows,
            &[("window.h", ReleaseEarlierLaunches)],
            |it| {
                let counts = Counts::of(3, |from, to| [0, 300, 6000][(from + to) % 3]);
                shares(
                    &rigs_of(&it.gpus(3), None),
                    &ShareTrial { on_device: false, ..ShareTrial::new(counts) },
                )
            },
        ),
        workload("dispatch", Routine::Dispatch, &[("window.h", StoreRelease)], |it| {
            experts(&it.gpus(2), 40)
        }),
        workload("combine", Routine::Combine, &[("window.h", StoreRelaxed)], |it| {
            experts(&it.gpus(3), 33)
        }),
        workload(
            "experts through a workspace",
            Routine::Combine,
            &[("window.h", StoreRelease)],
            |it| experts(&[it.gpu(Pose::Unreachable), it.gpu(Pose::Separate)], 40),
        ),
        workload(
            "experts by reference",
            Routine::Sort,
            &[("window.h", ReleaseEarlierLaunches), ("packet.h", LoadLine)],
            experts_by_reference,
        ),
        workload(
            "eager dispatch on one GPU",
            Routine::EagerDispatch,
            &[("packet.h", LoadLine)],
            |it| experts(&[(); 2].map(|()| it.gpu(Pose::Shared)), 5),
        ),
        workload(
            "eager dispatch and combine",
            Routine::EagerCombine,
            &[("packet.h", LoadLine), ("eager_combine.h", LoadLine)],
            |it| experts(&it.gpus(3), 5),
        ),
        workload(
            "eager calls over slow pairs",
            Routine::SlowPairCombine,
            &[("ring.h", StoreRelease), ("eager_combine.h", LoadLine)],
            |it| {
                experts(&[Pose::Separate, Pose::OnPcie, Pose::Separate].map(|pose| it.gpu(pose)), 5)
            },
        ),
        workload(
            "host memory",
            Routine::Simple,
            &[("interpreter.h", StoreRelease), ("ring.h", StoreRelease)],
            host_memory,
        ),
        workload(
            "gates",
            Routine::Sends,
            &[("sends.h", LoadLine), ("sends.h", LoadRelaxed)],
            gates,
        ),
        workload("report of a fault", Routine::OneHopFlows, &[("wait.h", Claim)], report),
        workload("notice to the proxy", Routine::Simple, &[("handshake.h", StoreRelease)], notice),
        workload("Simple credits", Routine::Simple, &[("interpreter.h", StoreRelaxed)], |it| {
            tiles(it, Simple)
        }),
        workload("LL credits", Routine::Ll, &[("interpreter.h", StoreRelaxed)], |it| tiles(it, Ll)),
        workload("LL128 credits", Routine::Ll128, &[("interpreter.h", StoreRelaxed)], |it| {
            tiles(it, Ll128)
        }),
        workload("wipe of LL memory", Routine::ShortLl, &[("handshake.h", FenceSystem)], wipe),
    ]
};

const DIRECT: Way = (Form::Direct, Protocol::Simple);
const STAGED: Way = (Form::Staged, Protocol::Simple);
const RIG_BYTES: usize = 4 << 20;

/// With blocks enough that several share a message.
fn options(way: Option<Way>) -> Options {
    changed(Target::Lanes32.options(way), |it| it.usual_blocks = Some(4))
}

fn rigs_with(gpus: &[Device], options: &Options) -> Vec<Rig> {
    rigs(Communicator::local(gpus, options).unwrap(), RIG_BYTES, false).unwrap()
}

fn rigs_of(gpus: &[Device], way: Option<Way>) -> Vec<Rig> {
    rigs_with(gpus, &options(way))
}

/// Gives `calls` a salt for its data. The second round takes over the memory of the first.
fn twice(rigs: &[Rig], calls: impl Fn(&Rig, u64) -> msccl_executor::Result<Findings> + Sync) {
    let rounds = |rig: &Rig| Ok([calls(rig, 0)?, calls(rig, 1)?]);
    for findings in on_each(rigs, rounds).unwrap().into_iter().flatten() {
        assert_eq!((findings.first, findings.checked > 0), (None, true));
    }
}

fn collectives(rigs: &[Rig], names: &[&str], count: usize) {
    let trials = |name: &&str| {
        let trial = Trial::of(&builtin(name, rigs.len()), count);
        Placement::ALL.map(|placement| Trial { placement, ..trial.clone() })
    };
    assert_right(rigs, &names.iter().flat_map(trials).collect::<Vec<_>>());
}

fn short(machine: &Machine, way: Way) {
    let names = ["allreduce_allpairs", "reducescatter_direct", "allgather_direct"];
    collectives(&rigs_of(&machine.gpus(3), Some(way)), &names, 360);
}

fn interpreted(machine: &Machine, way: Way) {
    let names = ["allreduce_ring", "allreduce_tree", "alltoall_bruck"];
    collectives(&rigs_of(&machine.gpus(3), Some(way)), &names, 1001);
}

fn fallback(machine: &Machine) {
    let gpus = [Pose::Separate, Pose::Unreachable, Pose::Separate].map(|it| machine.gpu(it));
    let rigs = rigs_of(&gpus, Some(DIRECT));
    collectives(&rigs, &["allreduce_allpairs", "allreduce_ring"], 1000);
    assert_ne!(rigs[1].comm.last_choice().unwrap().form, Form::Direct);
}

/// Three tiles, of which the last takes over the slots of the first.
fn tiles(machine: &Machine, protocol: Protocol) {
    let options = changed(options(Some((Form::Staged, protocol))), |it| it.max_blocks = Some(1));
    let trial = Trial::of(&builtin("broadcast_ring", 2), 280_000);
    assert_right(&rigs_with(&machine.gpus(2), &options), &[trial]);
}

/// The first two calls each wipe the half of the arena that the next one uses.
fn wipe(machine: &Machine) {
    let options = changed(options(Some((Form::Staged, Protocol::Ll))), |it| {
        it.first_round = WIPE_ROUNDS.into()
    });
    let (rigs, trial) =
        (rigs_with(&machine.gpus(2), &options), Trial::of(&builtin("allreduce_allpairs", 2), 64));
    // The calls use only the start of it, and the rest would take seconds to check.
    let was_launched = tap(machine, |launch: &mut Launch| launch.ll_bytes = 64 << 10);
    assert_right(&rigs, &[trial.clone(), trial]);
    was_launched();
}

fn host_memory(machine: &Machine) {
    let mut options = Target::Lanes32
        .options_under(|it| (it == "NCCL_P2P_DISABLE").then(|| "1".into()), Some(STAGED));
    options.usual_blocks = Some(4);
    let rigs = rigs_with(&machine.gpus(4), &options);
    assert_eq!(rigs[0].comm.path_to(1), Path::HostMemory);
    collectives(&rigs, &["allreduce_ring"], 1001);
    pass_round(&rigs, 1000);
    shares(&rigs, &relayed());
}

/// Each kind of call waits for its peers in a launch of its own.
fn gates(machine: &Machine) {
    let options =
        changed(options(Some(DIRECT)), |it| (it.gated_bytes, it.usual_blocks) = (Some(1), Some(8)));
    let rigs = rigs_with(&machine.gpus(2), &options);
    collectives(&rigs, &["allreduce_allpairs", "allreduce_ring"], 1000);
    shares(&rigs, &ShareTrial::new(Counts::of(2, |from, to| 300 + from + to)));
    pass_round(&rigs, 70_001);
}

fn sends(machine: &Machine, pose: Pose, way: Option<Way>, bytes: usize) {
    let options = changed(options(way), |it| it.usual_blocks = Some(8));
    pass_round(&rigs_with(&[machine.gpu(pose), machine.gpu(pose)], &options), bytes);
}

/// Each rank sends to the next. A group has more messages than a pair has halves, and the second group
/// follows the first without a copy between them.
fn pass_round(rigs: &[Rig], bytes: usize) {
    const MESSAGES: usize = 4;
    let (ranks, all_bytes) = (rigs.len(), MESSAGES * bytes);
    let buffers: Vec<_> =
        rigs.iter().map(|it| it.comm.device().allocate(2 * all_bytes).unwrap()).collect();
    let data = |rank: usize, salt: u64| -> Vec<u8> {
        let mut random = fastrand::Rng::with_seed(salt << 8 | rank as u64);
        (0..all_bytes).map(|_| random.u8(..)).collect()
    };
    twice(rigs, |rig, salt| {
        let rank = rig.comm.rank();
        let (buffer, next, previous) =
            (&buffers[rank], (rank + 1) % ranks, (rank + ranks - 1) % ranks);
        buffer.write(0, &data(rank, salt))?;
        for _ in 0..2 {
            let mut group = Group::new();
            for from in (buffer.address()..).step_by(bytes).take(MESSAGES) {
                let send = msccl_executor::Operation::send(from, bytes, DataType::U8, next);
                let receive = msccl_executor::Operation::receive(
                    from + all_bytes as u64,
                    bytes,
                    DataType::U8,
                    previous,
                );
                [send, receive]
                    .into_iter()
                    .for_each(|it| group.push(&rig.comm, it, rig.stream.stream()));
            }
            // SAFETY: the buffers outlive the wait.
            unsafe { group.submit() }?;
        }
        let mut received = vec![0; all_bytes];
        rig.wait().and_then(|()| buffer.read(all_bytes, &mut received))?;
        let first =
            (received != data(previous, salt)).then(|| format!("rank {rank} got wrong data"));
        Ok(Findings { checked: all_bytes as u64, wrong: first.iter().count() as u64, first })
    });
}

/// The second call follows the first without a copy between them.
fn shares(rigs: &[Rig], trial: &ShareTrial) {
    twice(rigs, |rig, salt| {
        trial.fill(rig, salt)?;
        trial.calls(rig)?.enqueue(2, false)?;
        rig.wait().and_then(|()| trial.check(rig, salt))
    });
}

/// Some shares take their rings, and some are read through windows. With a smaller capacity none would be.
fn one_hop(machine: &Machine) {
    let counts = Counts::of(3, |from, to| [300, LONGEST_STAGED as usize / 4 + 7][(from + to) % 2]);
    let trial = ShareTrial { capacity: STAGED_CAPACITY as usize / 3, ..ShareTrial::new(counts) };
    shares(&rigs_of(&machine.gpus(3), None), &trial);
}

/// For four ranks. The shares for the rank before go in two hops.
fn relayed() -> ShareTrial {
    let counts = Counts::of(4, |from, to| 300 * from + 70 * to + 1);
    ShareTrial { algorithm: Some(builtin("alltoall_bruck", 4)), ..ShareTrial::new(counts) }
}

/// The last call has a share that is longer than its rings, and so needs credits. A ring is short
/// if its share is a small part of what the rank sends.
fn relayed_on_credit(machine: &Machine) {
    let rigs = rigs_of(&machine.gpus(4), None);
    shares(&rigs, &relayed());
    let counts = Counts::of(4, |from, to| if from == 0 { [400_000, 1, 1, 25_000][to] } else { 1 });
    let trial = ShareTrial { algorithm: relayed().algorithm, ..ShareTrial::new(counts) };
    assert!(
        on_each(&rigs, |rig| trial.run_checked(rig, 2))
            .unwrap()
            .iter()
            .all(|it| it.first.is_none())
    );
}

fn experts(gpus: &[Device], tokens: usize) {
    let trial = ExpertTrial::new(vec![tokens; gpus.len()], 64, 2, 6);
    dispatch_and_combine(&rigs_of(gpus, None), &trial, None);
}

/// Bruck's routes relay the shares for the rank before, and leave the others their windows.
fn experts_by_reference(machine: &Machine) {
    let options = changed(options(None), |it| it.copied_bytes = Some(0));
    let rigs = rigs_with(&machine.gpus(4), &options);
    for layout in [RowLayout::BySender, crate::experts::BY_EXPERT] {
        let trial =
            ExpertTrial { layout, scale_bytes: 4, ..ExpertTrial::new(vec![9; 4], 64, 3, 8) };
        dispatch_and_combine(&rigs, &trial, Some(&builtin("alltoall_bruck", 4)));
    }
}

fn dispatch_and_combine(rigs: &[Rig], trial: &ExpertTrial, algorithm: Option<&Algorithm>) {
    let dispatchers = crate::experts::dispatchers(rigs, &trial.config(), algorithm);
    twice(rigs, |rig, salt| {
        let dispatcher = &dispatchers[rig.comm.rank()];
        let call = |turn| trial.calls(rig, dispatcher, turn)?.run();
        trial.fill(rig, salt).and_then(|()| call(Turn::Dispatch))?;
        // This reads the rows as the experts would, before the combine's handshake can order anything.
        // Its findings mean nothing yet.
        trial.check(rig, dispatcher, salt)?;
        // The caller may also overwrite its tokens at once.
        let (dispatch, _) = trial.arguments(rig)?;
        let zeros = vec![0; dispatch.tokens * dispatch.row_bytes];
        // SAFETY: the tokens are in the rig's buffer.
        unsafe { rig.comm.device().driver().write(dispatch.sent.rows, &zeros) }?;
        call(Turn::Combine).and_then(|()| trial.check(rig, dispatcher, salt))
    });
}

/// Lets `change` see the first record of each launch's arguments. Gives what it returned for the latest.
fn tap<Record: bytemuck::Pod, T: Send + 'static>(
    machine: &Machine,
    change: impl Fn(&mut Record) -> T + Send + 'static,
) -> impl FnOnce() -> T {
    let latest = Arc::new(Mutex::new(None));
    let noted = Arc::clone(&latest);
    machine.tap(move |launch| {
        let bytes =
            &mut bytemuck::cast_slice_mut::<_, u8>(&mut launch.arguments)[..size_of::<Record>()];
        *lock(&noted) = Some(change(bytemuck::from_bytes_mut(bytes)));
    });
    move || lock(&latest).take().expect("nothing was launched")
}

fn field(record: Address, offset: usize, bytes: usize) -> std::ops::Range<Address> {
    record + offset as u64..record + (offset + bytes) as u64
}

/// The host that finds a cause in the report then reads which call has failed.
fn report(machine: &Machine) {
    let rigs = rigs_of(&machine.gpus(1), None);
    let report = tap(machine, |launch: &mut Launch| launch.watch.report);
    let trial = ShareTrial { capacity: 3, ..ShareTrial::new(Counts(vec![vec![4]])) };
    let error = trial.run_checked(&rigs[0], 0).unwrap_err();
    assert!(error.to_string().contains("passes its capacity"), "{error}");
    let report = report();
    let note = field(report, size_of::<Report>(), size_of::<WaitNote>());
    machine.poll_from_host(0, &[report + offset_of!(Report, cause) as u64], note);
}

/// A real proxy needs UCX, and reads memory unseen by the check. So a launch on one host is given a
/// place for its notice, and the test reads that as the proxy does.
fn notice(machine: &Machine) {
    let gpus = machine.gpus(1);
    let memory = gpus[0].allocate_as(NOTICES_READ as usize + 8, MemoryKind::Host).unwrap();
    let (rigs, notice) = (rigs_of(&gpus, Some(STAGED)), memory.address());
    let was_launched = tap(machine, move |launch: &mut Launch| launch.notices = notice);
    assert_right(&rigs, &[Trial::of(&builtin("allreduce_ring", 1), 100)]);
    was_launched();
    let flag = notice + offset_of!(Notice, epoch) as u64;
    machine.poll_from_host(0, &[flag], flag + 8..notice + size_of::<Notice>() as u64);
}

/// The test of the mutants does the same with warps of 32 lanes.
#[test]
fn no_ordering_is_missing_with_warps_of_64_lanes() {
    for (seed, workload) in (0..).zip(ALL) {
        workload.assert_ordered(&Machine::new(64, seed));
    }
}
