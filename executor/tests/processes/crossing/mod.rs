//! One test that crosses the runtime's features, since a fault may lie between two that each pass alone.
//!
//! It draws *jobs* from a seed. A job is a communicator: how its ranks are dealt to threads, processes
//! and hosts, its forms, protocols and paths, whose buffers are registered, and whether it is recorded. Its calls come in
//! batches with no wait inside: even ones on random, built-in and synthesised schedules, uneven ones,
//! experts and sends. Every output is compared with the harness's plain reference.
//!
//! The runtime says which mechanisms ran, and the test fails if any that its target has was never reached.

mod draw;
mod run;
mod schedules;

use crate::ordering::{Machine, Pose};
use crate::*;
use draw::{Batch, Call, Job};
use msccl_executor::internal::Mechanism::{self, *};
use msccl_executor::internal::Specialise;
use msccl_record::{CallKind, Record};
use std::collections::BTreeSet;
use std::path::PathBuf;

const PROCESSES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Target {
    Cpu,
    /// The kernel's own source, behind the host shim.
    Emulated,
    Gpu,
}

/// Whether the ranks of each job pose as one host, or as several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Hosts {
    One,
    Several,
}

impl Target {
    fn device(self, rank: usize) -> Device {
        static EMULATED: std::sync::LazyLock<Device> = std::sync::LazyLock::new(|| {
            emulated::device(32, 8, 132, msccl_kernels::Fp8Flavour::Ocp)
        });
        match self {
            Target::Cpu => cpu(),
            Target::Emulated => EMULATED.clone(),
            Target::Gpu => {
                let backend = Backend::detect();
                assert_ne!(backend, Backend::Cpu, "there is no GPU");
                Device::open(backend, rank % backend.device_count().unwrap()).unwrap()
            }
        }
    }

    /// The jobs, and the batches of each. On a GPU, MSCCL_SOAK_CALLS sets about how many calls that makes.
    fn length(self, hosts: Hosts) -> (u64, usize) {
        match (self, hosts) {
            (Target::Cpu, Hosts::One) => (24, 8),
            (Target::Cpu, Hosts::Several) => (8, 8),
            (Target::Emulated, Hosts::One) => (24, 5),
            (Target::Emulated, Hosts::Several) => (8, 5),
            (Target::Gpu, _) => {
                let calls = std::env::var("MSCCL_SOAK_CALLS").map_or(0, |it| it.parse().unwrap());
                (u64::max(24, calls / 400), if calls == 0 { 20 } else { 100 })
            }
        }
    }

    /// Whether calls on this target can run by `mechanism`.
    fn has(self, mechanism: Mechanism, hosts: Hosts) -> bool {
        let (is_gpu, is_one_host) = (self != Target::Cpu, hosts == Hosts::One);
        match mechanism {
            Simple | Direct | Fallback | Substitute | SeveralTiles => true,
            NewPeers | SimpleSend | SimpleShare | Relay | PackedDispatch | RelayedCombine => true,
            GroupAsAllToAll | RowsByExpert | TwoHalves => true,
            Network | ForwardedTokens | SumsPerHost => !is_one_host,
            // A real GPU has it only with an RDMA port, and `gpu_direct` has the tests for that.
            GpuDirect | GpuDirectSend => !is_one_host && self != Target::Gpu,
            NetworkLl | CutForTcp => !is_one_host && is_gpu,
            ZeroCopy => !is_one_host && !is_gpu,
            Ll | Ll128 | GeneralKernel | HostMemory | FlowsInTurn => is_gpu,
            Gate | SendGate | SendsByWarps => is_gpu,
            // A partner on another host rules the overlap out, and this test's groups have all ranks as partners. Only the
            // many jobs on a real GPU also draw a launch that has just some of them.
            OverlappedSends => self == Target::Gpu || (is_gpu && is_one_host),
            LlSend | Ll128Send | WindowSend | LlShare | Ll128Share | WindowShare => is_gpu,
            ReferringDispatch | ReferringCombine => is_gpu,
            ShortLl | ShortLl128 | ShortDirect | OneHopShares => is_gpu && is_one_host,
            EagerDispatch | DirectDispatch | EagerCombine | DirectCombine => is_gpu && is_one_host,
            SlowPairDispatch | SlowPairCombine => is_gpu,
            LentWorkspace => is_gpu,
        }
    }
}

fn record_folder(job: &Job, rank: usize) -> PathBuf {
    format!("record-{}-{rank}", job.number).into()
}

/// The rank's record has counted something, and each dispatch and combine once, however many launches it took.
fn check_record(job: &Job, rank: usize, batches: &[Batch]) {
    let file = std::fs::read_dir(record_folder(job, rank)).unwrap().next().unwrap().unwrap();
    let record = Record::parse(&std::fs::read_to_string(file.path()).unwrap()).unwrap();
    assert!(record.entries.iter().any(|it| it.calls > 0), "in {job:?}");
    let made_in = |batch: &Batch| {
        batch.turns()
            * batch.calls.iter().filter(|it| matches!(it, Call::Experts(..))).count() as u64
    };
    for kind in [CallKind::Dispatch, CallKind::Combine] {
        let counted: u64 =
            record.entries.iter().filter(|it| it.class.kind == kind).map(|it| it.calls).sum();
        assert_eq!(counted, batches.iter().map(made_in).sum::<u64>(), "{kind} in {job:?}");
    }
}

fn options_of(job: &Job, target: Target, rank: usize, log: &str) -> Options {
    let host = job.hosts[rank].to_string();
    let mut options = options(&[
        ("NCCL_DEBUG", "INFO"),
        ("NCCL_DEBUG_FILE", log),
        ("NCCL_HOSTID", &host),
        ("NCCL_P2P_DISABLE", if job.has_peer_access { "" } else { "1" }),
        ("NCCL_GRAPH_REGISTER", if job.graphs_register { "1" } else { "0" }),
    ]);
    (options.settings.form, options.settings.protocol) = job.way.unzip();
    options.specialise = if job.is_specialised { Specialise::BeforeUse } else { Specialise::Never };
    options.groups_are_all_to_alls = job.groups_are_all_to_alls;
    // The shim has delays of its own.
    options.jitter = target == Target::Gpu;
    options.usual_blocks = job.blocks.or((target != Target::Gpu).then_some(3));
    options.gated_bytes = job.gates_all.then_some(1);
    options.copied_bytes = job.refers_always.then_some(0);
    options.orders_launches = job.orders_launches;
    (options.puts_to_host_memory, options.cuts_as_for_rdma) = (job.puts, job.cuts_as_for_rdma);
    options.record = job.is_recorded.then(|| record_folder(job, rank));
    if target == Target::Gpu {
        options.timeout = Duration::from_secs(60);
    }
    options
}

/// Runs this process's ranks of the job, each on a thread.
fn run_ranks(me: &Rank, target: Target, job: &Job, id: UniqueId) -> BTreeSet<Mechanism> {
    let (ranks, log) = (job.processes.len(), format!("{}.log", me.rank));
    let batches = job.batches(target);
    // The check of memory ordering sees neither other processes nor the proxy.
    let is_seen_whole =
        job.processes.iter().all(|&it| it == me.rank) && job.hosts.iter().all(|&it| it == 0);
    let machine =
        (target == Target::Emulated && is_seen_whole).then(|| Machine::new(32, job.number));
    let run = |rank: usize| {
        let options = options_of(job, target, rank, &log);
        let device =
            machine.as_ref().map_or_else(|| target.device(rank), |it| it.gpu(Pose::Separate));
        let comm = Communicator::join(&id, rank, ranks, &device, &options);
        let outcome = comm.and_then(|comm| run::run_batches(comm, job.memory[rank], &batches));
        // The peers learn of a process that has ended, and not of a thread that has panicked.
        let reached = outcome.unwrap_or_else(|error| {
            eprintln!("rank {rank} of {job:?}: {error}");
            std::process::exit(1)
        });
        if job.is_recorded {
            check_record(job, rank, &batches);
        }
        reached
    };
    let reached = std::thread::scope(|scope| {
        let own = (0..ranks).filter(|&rank| job.processes[rank] == me.rank);
        let threads: Vec<_> = own.map(|rank| scope.spawn(move || run(rank))).collect();
        threads.into_iter().flat_map(|it| it.join().unwrap()).collect()
    });
    assert_eq!(machine.and_then(|it| it.fault()), None, "in {job:?}");
    reached
}

fn cross(target: Target, hosts: Hosts) {
    on_ranks(PROCESSES, |me| {
        let (jobs, batches) = target.length(hosts);
        let mut reached = BTreeSet::new();
        for job in (0..jobs).map(|number| Job::draw(number, batches, target, hosts)) {
            let id = me.id(&format!("job{}", job.number));
            if job.processes.contains(&me.rank) {
                reached.extend(run_ranks(&me, target, &job, id));
            }
        }
        let log = std::fs::read_to_string(format!("{}.log", me.rank)).unwrap();
        for mechanism in &reached {
            assert!(log.contains(&format!("a call has run by {mechanism}\n")), "{mechanism:?}");
        }

        let numbers: Vec<_> = reached.into_iter().map(|it| it as u8).collect();
        me.post(&format!("reached{}", me.rank), &numbers);
        let by_all: Vec<_> =
            (0..PROCESSES).flat_map(|it| me.await_post(&format!("reached{it}"))).collect();
        let is_amiss = |it: &&Mechanism| target.has(**it, hosts) != by_all.contains(&(**it as u8));
        let amiss: Vec<_> = Mechanism::ALL.iter().filter(is_amiss).collect();
        assert!(me.rank != 0 || amiss.is_empty(), "never reached, or unexpected: {amiss:?}");
    });
}

#[test]
fn cpu_ranks() {
    cross(Target::Cpu, Hosts::One);
}

#[test]
fn emulated_ranks() {
    cross(Target::Emulated, Hosts::One);
}

#[test]
#[ignore = "needs UCX"]
fn hosts_of_cpu_ranks() {
    cross(Target::Cpu, Hosts::Several);
}

#[test]
#[ignore = "needs UCX"]
fn hosts_of_emulated_ranks() {
    cross(Target::Emulated, Hosts::Several);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu() {
    cross(Target::Gpu, Hosts::One);
}

#[test]
#[ignore = "needs UCX and a GPU"]
fn gpu_across_a_network() {
    cross(Target::Gpu, Hosts::Several);
}

#[test]
fn some_test_without_a_gpu_has_each_mechanism() {
    let targets = [
        (Target::Cpu, Hosts::Several),
        (Target::Emulated, Hosts::One),
        (Target::Emulated, Hosts::Several),
    ];
    for &mechanism in Mechanism::ALL {
        assert!(targets.iter().any(|it| it.0.has(mechanism, it.1)), "{mechanism:?}");
    }
}
