//! Processes that pose as hosts and put data into each other's GPU memory, through a UCX that has its CUDA module.
//!
//! On a real GPU, and on the stand-in driver, UCX's `cuda_ipc` takes the place of a NIC. `rdma` runs the same checks
//! over Soft-RoCE.

use crate::gpus::join_with;
use crate::*;
use msccl_compiler::Protocol;
use msccl_executor::Algorithm;
use msccl_executor::internal::{Lifecycle, Mechanism, Specialise};
use msccl_harness::{Counts, Rig, ShareTrial, Trial};
use msccl_wiring::{Crossing, Path};

const BY_IPC: [&str; 2] = ["env", "MSCCL_UCX_TLS=tcp,cuda_ipc"];
pub(super) const STAGED: Path = Path::Network(Crossing::Staged);
/// Nothing shows how far a posed host's GPU is from its NIC.
const ANY_DISTANCE: (&str, &str) = ("NCCL_NET_GDR_LEVEL", "SYS");

/// Each rank is a host. Its log goes to a file.
pub(super) fn join(me: &Rank, name: &str, variables: &[(&str, &str)]) -> Communicator {
    let (host, log) = (format!("host{}", me.rank), format!("{name}{}.log", me.rank));
    let own = [("NCCL_HOSTID", &*host), ("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_FILE", &log)];
    let mut options = options(&[variables, &own, &[ANY_DISTANCE]].concat());
    options.settings.protocol = Some(Protocol::Simple);
    options.specialise = Specialise::Never;
    join_with(me, name, options)
}

pub(super) fn log(me: &Rank, name: &str) -> String {
    std::fs::read_to_string(format!("{name}{}.log", me.rank)).unwrap()
}

pub(super) fn gpu_sum(comm: &Communicator, count: usize) -> Result<()> {
    sum(comm, &comm.device().allocate(4 * count)?, count)
}

/// Even and uneven calls are right, and exactly their data goes by puts. Sends are right beside them.
pub(super) fn check_puts(me: &Rank, comm: Communicator, counts: &[usize]) {
    assert_eq!(comm.path_to(1 - me.rank), Path::GPU_DIRECT, "{}", log(me, "id"));
    assert!(log(me, "id").contains("goes from GPU memory to GPU memory"));
    let priced = msccl_cost::paths_on(comm.selector().topology(), 2);
    assert!(priced.any(|it| it == Path::GPU_DIRECT));

    let most = counts.iter().copied().max().unwrap();
    let rig = Rig::new(comm, 16 * most + 4096, false).unwrap();
    let gather = Algorithm::load("allgather_direct", Some(2)).unwrap();
    // Both proxies have sent all that a call needs once both ranks have ended it.
    let put_bytes =
        || rig.comm.share(()).map(|_| rig.comm.network_traffic().unwrap().put_bytes).unwrap();
    let put_by = |call: &dyn Fn() -> Result<msccl_harness::Findings>| {
        let before = put_bytes();
        rig.comm.share(()).unwrap();
        let findings = call().unwrap();
        assert!(findings.first.is_none() && findings.checked > 0, "{findings:?}");
        (put_bytes() - before) as usize
    };
    for (salt, &count) in (0..).zip(counts) {
        let (even, uneven) =
            (Trial::of(&gather, count), ShareTrial::new(Counts::of(2, |_, _| count)));
        assert_eq!(put_by(&|| rig.run_checked(&even, salt)), count * even.dtype.size());
        assert_eq!(put_by(&|| uneven.run_checked(&rig, salt)), count * uneven.dtype.size());
    }
    assert!(rig.comm.take_mechanisms().contains(&Mechanism::GpuDirect));
    assert_eq!(put_by(&|| rig.exchange_checked(3000, 0)), 0);
    assert!(!rig.comm.take_mechanisms().contains(&Mechanism::GpuDirect));

    let trial = Trial::of(&gather, counts[0]);
    let replay = rig.capture(&trial, 1).unwrap();
    rig.comm.suspend().and_then(|()| rig.comm.resume()).unwrap();
    assert!(put_by(&|| rig.run_checked_by(&trial, 9, &replay)) > 0);
    me.meet("end");
}

pub(super) fn check_a_killed_rank(me: &Rank, comm: &Communicator) {
    assert_eq!(comm.path_to(1 - me.rank), Path::GPU_DIRECT);
    gpu_sum(comm, 1000).unwrap();
    me.meet("summed");
    if me.rank == 1 {
        me.die();
    }
    assert_says(gpu_sum(comm, 20_000), &["rank 0 lost rank 1 on host1"]);
}

#[test]
#[ignore = "needs a GPU, and UCX 1.21 with its CUDA module on LD_LIBRARY_PATH"]
fn puts_cross_between_processes_on_a_gpu() {
    // The last takes each slot many times.
    let counts = [5003, 1, 300_001, 40_000_003];
    on_ranks_under(&BY_IPC, 2, |me| check_puts(&me, join(&me, "id", &[]), &counts));
}

#[test]
#[ignore = "needs the stand-in CUDA driver, and UCX with its CUDA module"]
fn posed_gpus_put_to_each_other() {
    on_ranks_under(&BY_IPC, 2, |me| check_puts(&me, join(&me, "id", &[]), &[5003, 1, 1_000_003]));
}

/// Most pairs are no neighbours in the tree, so their proxies connect them during the call.
#[test]
#[ignore = "needs the stand-in CUDA driver, and UCX with its CUDA module"]
fn posed_gpus_put_to_peers_that_start_up_has_not_tried() {
    on_ranks_under(&BY_IPC, 4, |me| {
        let trial = Trial::of(&Algorithm::load("alltoall_direct", Some(4)).unwrap(), 1000);
        let rig = Rig::new(join(&me, "id", &[]), trial.bytes(), false).unwrap();
        assert_eq!(rig.run_checked(&trial, 0).unwrap().first, None);
        me.meet("end");
        let put_bytes = rig.comm.network_traffic().unwrap().put_bytes as usize;
        assert!(put_bytes >= 3 * 1000 * trial.dtype.size(), "{}", log(&me, "id"));
    });
}

#[test]
#[ignore = "needs the stand-in CUDA driver, and UCX with its CUDA module"]
fn posed_gpus_all_stage_their_data_if_one_cannot_take_puts() {
    on_ranks_under(&BY_IPC, 2, |me| {
        for (name, value, reason) in [
            ("NCCL_NET_GDR_LEVEL", "LOC", "NCCL_NET_GDR_LEVEL is LOC"),
            ("NCCL_NET_GDR_LEVEL", "PHB", "the way from the GPU to its NIC is not known"),
            ("STAND_IN_NEEDS_FLUSH", "1", "the GPU sees a NIC's writes only after a flush"),
            ("STAND_IN_COHERENT_CPU_LINK", "1", "the GPU reads flags over its link to the CPU"),
        ] {
            let (id, variable) =
                (format!("{name}{value}"), (me.rank == 1).then_some((name, value)));
            // SAFETY: the rank has no communicator now, and so no thread that reads variables.
            variable.iter().for_each(|it| unsafe { std::env::set_var(it.0, it.1) });
            let comm = join(&me, &id, variable.as_slice());
            assert_eq!(comm.path_to(1 - me.rank), STAGED);
            gpu_sum(&comm, 5003).unwrap();
            let log = log(&me, &id);
            let says = format!("since rank 1 on host1 has no GPUDirect: {reason}");
            assert!(log.contains(&says) && !log.contains("WARN"), "{log}");
            drop(comm);
            // SAFETY: as above.
            unsafe { std::env::remove_var(name) };
        }
    });
}

#[test]
#[ignore = "needs the stand-in CUDA driver, and a UCX before 1.21"]
fn an_old_ucx_stages_data_with_a_warning() {
    on_ranks_under(&BY_IPC, 2, |me| {
        let comm = join(&me, "id", &[]);
        assert_eq!(comm.path_to(1 - me.rank), STAGED);
        gpu_sum(&comm, 5003).unwrap();
        let (log, says) =
            (log(&me, "id"), ["WARN data for other hosts is staged", "UCX is of version 1."]);
        assert!(says.iter().all(|it| log.contains(it)), "{log}");
    });
}

#[test]
#[ignore = "needs the stand-in CUDA driver, and UCX with its CUDA module"]
fn posed_gpus_announce_each_replay_to_their_proxies() {
    on_ranks(2, |me| {
        let rig = Rig::new(join(&me, "id", &[]), 1 << 16, false).unwrap();
        let trial = Trial::of(&Algorithm::load("allgather_direct", Some(2)).unwrap(), 1000);
        let announced = || rig.comm.network_traffic().unwrap().announced;
        let replays = [3, 2].map(|calls| rig.capture(&trial, calls).unwrap());
        assert_eq!(announced(), 0);
        for (salt, (graph, total)) in (0..).zip([(0, 3), (1, 5), (0, 8)]) {
            assert_eq!(rig.run_checked_by(&trial, salt, &replays[graph]).unwrap().first, None);
            assert_eq!(announced(), total);
        }
        me.meet("end");
    });
}
