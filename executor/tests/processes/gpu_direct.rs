//! Processes that pose as hosts and put data into each other's GPU memory, through a UCX that has its CUDA module.
//!
//! On a real GPU, and on the stand-in driver, UCX's `cuda_ipc` takes the place of a NIC. `rdma` runs the same checks
//! over Soft-RoCE.

use crate::gpus::join_with;
use crate::*;
use msccl_compiler::Protocol;
use msccl_executor::internal::{Lifecycle, Mechanism, Specialise};
use msccl_executor::{Algorithm, Dispatcher};
use msccl_harness::{Counts, ExpertTrial, Rig, ShareTrial, Trial};
use msccl_wiring::{Crossing, Path};

const BY_IPC: [&str; 2] = ["env", "MSCCL_UCX_TLS=tcp,cuda_ipc"];
pub(super) const STAGED: Path = Path::Network(Crossing::Staged);
/// Nothing shows how far a posed host's GPU is from its NIC.
const ANY_DISTANCE: (&str, &str) = ("NCCL_NET_GDR_LEVEL", "SYS");

/// Each rank is a host. Its log goes to a file.
pub(super) fn join(me: &Rank, name: &str, variables: &[(&str, &str)]) -> Communicator {
    join_with(me, name, options_of(me, name, variables))
}

fn options_of(me: &Rank, name: &str, variables: &[(&str, &str)]) -> Options {
    let (host, log) = (format!("host{}", me.rank), format!("{name}{}.log", me.rank));
    let own = [("NCCL_HOSTID", &*host), ("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_FILE", &log)];
    let mut options = options(&[variables, &own, &[ANY_DISTANCE]].concat());
    options.settings.protocol = Some(Protocol::Simple);
    options.specialise = Specialise::Never;
    options
}

pub(super) fn log(me: &Rank, name: &str) -> String {
    std::fs::read_to_string(format!("{name}{}.log", me.rank)).unwrap()
}

pub(super) fn gpu_sum(comm: &Communicator, count: usize) -> Result<()> {
    sum(comm, &comm.device().allocate(4 * count)?, count)
}

/// The bytes that this rank has put while all ranks ran `work`.
fn put_during(comm: &Communicator, work: impl FnOnce()) -> usize {
    // Every proxy has sent all that a call needs once all ranks have ended it.
    let put_bytes = || comm.share(()).map(|_| comm.network_traffic().unwrap().put_bytes).unwrap();
    let before = put_bytes();
    comm.share(()).unwrap();
    work();
    (put_bytes() - before) as usize
}

/// Messages of one length from rank 0 to rank 1. Other ranks take no part.
struct OneWay<'a> {
    rig: &'a Rig,
    buffer: Buffer,
    bytes: usize,
}

impl OneWay<'_> {
    fn new(rig: &Rig, bytes: usize) -> OneWay<'_> {
        OneWay { rig, buffer: rig.comm.device().allocate(bytes).unwrap(), bytes }
    }

    fn enqueue(&self) -> Result<()> {
        let call = match self.rig.comm.rank() {
            0 => Operation::send(self.buffer.address(), self.bytes, DataType::U8, 1),
            1 => Operation::receive(self.buffer.address(), self.bytes, DataType::U8, 0),
            _ => return Ok(()),
        };
        // SAFETY: the buffer has that length, and `check` waits for the call.
        unsafe { self.rig.comm.enqueue(&call, self.rig.stream.stream()) }
    }

    /// One message arrives whole. It differs in every byte from those of other salts.
    fn check(&self, salt: u8, enqueue: impl FnOnce() -> Result<()>) {
        let (rank, mut found) = (self.rig.comm.rank(), vec![0; self.bytes]);
        let sent: Vec<_> = (0..self.bytes).map(|at| (at % 251) as u8 ^ salt).collect();
        self.buffer.write(0, if rank == 0 { &sent } else { &found }).unwrap();
        enqueue().and_then(|()| self.rig.wait()).unwrap();
        self.buffer.read(0, &mut found).unwrap();
        assert!(rank > 1 || found == sent, "message {salt} is wrong");
    }
}

/// Even calls, uneven calls and sends are right, and exactly their data goes by puts.
pub(super) fn check_puts(me: &Rank, comm: Communicator, counts: &[usize]) {
    assert_eq!(comm.path_to(1 - me.rank), Path::GPU_DIRECT, "{}", log(me, "id"));
    assert!(log(me, "id").contains("goes from GPU memory to GPU memory"));
    let priced = msccl_cost::paths_on(comm.selector().topology(), 2);
    assert!(priced.any(|it| it == Path::GPU_DIRECT));

    let most = counts.iter().copied().max().unwrap();
    let rig = Rig::new(comm, 16 * most + 4096, false).unwrap();
    let gather = Algorithm::load("allgather_direct", Some(2)).unwrap();
    let put_by = |call: &dyn Fn() -> Result<msccl_harness::Findings>| {
        put_during(&rig.comm, || {
            let findings = call().unwrap();
            assert!(findings.first.is_none() && findings.checked > 0, "{findings:?}");
        })
    };
    for (salt, &count) in (0..).zip(counts) {
        let (even, uneven) =
            (Trial::of(&gather, count), ShareTrial::new(Counts::of(2, |_, _| count)));
        assert_eq!(put_by(&|| rig.run_checked(&even, salt)), count * even.dtype.size());
        assert_eq!(put_by(&|| uneven.run_checked(&rig, salt)), count * uneven.dtype.size());
    }
    assert!(rig.comm.take_mechanisms().contains(&Mechanism::GpuDirect));

    // The pair's first two sends end before rank 1 has made any receive.
    let one_way = OneWay::new(&rig, 3001);
    let twice_one_way = if me.rank == 0 { 2 * one_way.bytes } else { 0 };
    let send_early = || {
        (me.rank == 1).then(|| me.await_post("sent"));
        [1, 2].into_iter().for_each(|salt| one_way.check(salt, || one_way.enqueue()));
        (me.rank == 0).then(|| me.post("sent", &[]));
    };
    assert_eq!(put_during(&rig.comm, send_early), twice_one_way);
    for (salt, bytes) in (0..).zip(counts.iter().map(|it| 4 * it + 1)) {
        assert_eq!(put_by(&|| rig.exchange_checked(bytes, salt)), bytes);
    }
    assert!(rig.comm.take_mechanisms().contains(&Mechanism::GpuDirectSend));
    let says = format!("sends to and from rank {0} on host{0} go from GPU memory", 1 - me.rank);
    assert!(log(me, "id").contains(&says));

    let trial = Trial::of(&gather, counts[0]);
    let replay = rig.capture(&trial, 1).unwrap();
    let graph = rig.stream.capture(|| one_way.enqueue()).unwrap();
    rig.comm.suspend().and_then(|()| rig.comm.resume()).unwrap();
    assert!(put_by(&|| rig.run_checked_by(&trial, 9, &replay)) > 0);
    // SAFETY: the graph's buffer outlives it.
    let replay_send = |salt| one_way.check(salt, || unsafe { graph.launch() });
    assert_eq!(put_during(&rig.comm, || [3, 4].into_iter().for_each(replay_send)), twice_one_way);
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

/// The second send is longer than its ring, so it cannot end without its receive.
pub(super) fn check_a_killed_receiver(me: &Rank, comm: Communicator) {
    let rig = Rig::new(comm, 1 << 16, false).unwrap();
    let [short, long] = [1000, 5 << 20].map(|bytes| OneWay::new(&rig, bytes));
    assert_eq!(put_during(&rig.comm, || short.check(1, || short.enqueue())), [1000, 0][me.rank]);
    if me.rank == 1 {
        me.await_post("sending");
        me.die();
    }
    long.enqueue().unwrap();
    me.post("sending", &[]);
    assert_says(rig.wait(), &["rank 0 lost rank 1 on host1"]);
}

/// Each rank has three tokens of two packets for the other, and a dispatch has one more packet for their ids.
fn check_eager_puts(me: &Rank) {
    const PACKET_BYTES: usize = 1792;
    let mut options = options_of(me, "id", &[]);
    options.settings.protocol = None;
    let trial = ExpertTrial::new(vec![3; 2], 1000, 2, 2);
    let rig = Rig::new(join_with(me, "id", options), trial.bytes(), false).unwrap();
    let dispatcher = Dispatcher::new(&rig.comm, &trial.config()).unwrap();
    for salt in 0..3 {
        let both = || assert_eq!(trial.run_checked(&rig, &dispatcher, salt).unwrap().first, None);
        assert_eq!(put_during(&rig.comm, both), (1 + 2 * 3 * 2) * PACKET_BYTES);
    }
    let ran = rig.comm.take_mechanisms();
    assert!(
        ran.contains(&Mechanism::SlowPairDispatch) && ran.contains(&Mechanism::SlowPairCombine)
    );
    me.meet("end");
}

#[test]
#[ignore = "needs a GPU, and UCX 1.21 with its CUDA module on LD_LIBRARY_PATH"]
fn eager_puts_cross_between_processes_on_a_gpu() {
    on_ranks_under(&BY_IPC, 2, |me| check_eager_puts(&me));
}

#[test]
#[ignore = "needs the stand-in CUDA driver, and UCX with its CUDA module"]
fn posed_gpus_put_the_packets_of_eager_calls() {
    on_ranks_under(&BY_IPC, 2, |me| check_eager_puts(&me));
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

/// Each rank has room for one pair, and ranks 0 and 1 give that to each other.
#[test]
#[ignore = "needs the stand-in CUDA driver, and UCX with its CUDA module"]
fn posed_gpus_stage_the_sends_of_pairs_past_the_pool() {
    const BYTES: usize = 5003;
    on_ranks_under(&BY_IPC, 3, |me| {
        let mut options = options_of(&me, "id", &[]);
        options.pair_pool_bytes = 1;
        let rig = Rig::new(join_with(&me, "id", options), 1 << 16, false).unwrap();
        // The first use of a pair may be in a capture.
        let one_way = OneWay::new(&rig, BYTES);
        let graph = rig.stream.capture(|| one_way.enqueue()).unwrap();
        // SAFETY: the graph's buffer outlives it.
        one_way.check(1, || unsafe { graph.launch() });

        let exchange = || assert_eq!(rig.exchange_checked(BYTES, 0).unwrap().first, None);
        assert_eq!(put_during(&rig.comm, exchange), [BYTES, BYTES, 0][me.rank]);
        assert_eq!(rig.comm.take_mechanisms().contains(&Mechanism::GpuDirectSend), me.rank < 2);
        let (peer, full) = [(2, 0), (2, 1), (0, 0)][me.rank];
        let says =
            format!("rank {peer} on host{peer} are staged in host memory, since rank {full} ");
        assert!(log(&me, "id").contains(&says), "{}", log(&me, "id"));
        me.meet("end");
    });
}

/// A stopped process keeps its connections, so only its silence tells.
#[test]
#[ignore = "needs UCX"]
fn hosts_name_a_peer_that_does_not_answer_a_first_send() {
    on_ranks(2, |me| {
        let mut options = options_of(&me, "id", &[("MSCCL_TIMEOUT", "10")]);
        options.puts_to_host_memory = true;
        let rig = Rig::new(me.join("id", &options).unwrap(), 1 << 16, false).unwrap();
        me.meet("joined");
        if me.rank == 1 {
            me.post("1.dies", std::process::id().to_string().as_bytes());
            // SAFETY: the call has no pointers.
            unsafe { libc::raise(libc::SIGSTOP) };
        }
        let peer: i32 = String::from_utf8(me.await_post("1.dies")).unwrap().parse().unwrap();
        while !std::fs::read_to_string(format!("/proc/{peer}/stat")).unwrap().contains(") T ") {
            std::thread::sleep(Duration::from_millis(2));
        }
        let outcome = OneWay::new(&rig, 1000).enqueue();
        // SAFETY: as above.
        unsafe { libc::kill(peer, libc::SIGKILL) };
        assert_says(outcome, &["rank 0 lost rank 1 on host1: nothing has come"]);
    });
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
