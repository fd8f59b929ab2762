//! Ranks as processes of one host, on the CPU back end. Each test starts itself again for each rank.

#![allow(unsafe_code)]

mod cache;
mod containers;
mod crossing;
#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../suite/emulated.rs"]
mod emulated;
mod faults;
mod gpu_direct;
mod gpus;
mod holds;
mod logs;
mod meetings;
mod nvlink_domains;
#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../suite/ordering/mod.rs"]
mod ordering;
mod rdma;
mod recording;
mod registration;
mod secrets;
mod sites;
mod start;
#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../suite/timeline.rs"]
mod timeline;
mod ucx_faults;
mod uneven;

use msccl_executor::{
    Backend, Buffer, Communicator, DataType, Device, Operation, Options, ReduceOp, Result, Stream,
    UniqueId,
};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// Only a test that has gone wrong waits this long.
const TIMEOUT: Duration = Duration::from_secs(120);
/// Tells a rank that has come to its end from a process that found no test to run.
const PASSED: i32 = 42;
/// How the variables start that let a rank find its GPU and a compiler for it, set up UCX, and set a soak's length.
const INHERITED: [&str; 10] = [
    "PATH",
    "LD_LIBRARY_PATH",
    "MSCCL_CACHE_DIR",
    "MSCCL_SOAK_CALLS",
    "MSCCL_UCX_",
    "UCX_",
    "CUDA_",
    "ROCM_PATH",
    "STAND_IN_",
    "HOME",
];

struct Rank {
    rank: usize,
    ranks: usize,
    /// All ranks' working directory.
    folder: PathBuf,
}

/// Runs `body` in a process for each rank, and fails unless each returns or dies on purpose. Gives
/// what they wrote to standard error.
fn on_ranks(ranks: usize, body: impl FnOnce(Rank)) -> String {
    on_ranks_under(&["env"], ranks, body)
}

/// As [`on_ranks`], with each rank started by the command `wrapper`.
fn on_ranks_under(wrapper: &[&str], ranks: usize, body: impl FnOnce(Rank)) -> String {
    if let Ok(rank) = std::env::var("TEST_RANK") {
        body(Rank { rank: rank.parse().unwrap(), ranks, folder: std::env::current_dir().unwrap() });
        std::process::exit(PASSED);
    }
    let folder = tempfile::tempdir().unwrap();
    let start = |rank: usize| {
        let mut command = Command::new(wrapper[0]);
        command.args(&wrapper[1..]).arg(std::env::current_exe().unwrap());
        command.args([
            std::thread::current().name().unwrap(),
            "--exact",
            "--include-ignored",
            "--nocapture",
        ]);
        command.env_clear().env("TEST_RANK", rank.to_string()).env("NCCL_SOCKET_IFNAME", "lo");
        command.envs(
            std::env::vars().filter(|it| INHERITED.iter().any(|start| it.0.starts_with(start))),
        );
        // NVIDIA's MPS has too few hardware queues for four processes that each take 32.
        command.env("CUDA_DEVICE_MAX_CONNECTIONS", "16");
        command.current_dir(&folder).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let children: Vec<_> = (0..ranks).map(start).collect();
    let (mut failures, mut all_printed) = (String::new(), String::new());
    for (rank, child) in children.into_iter().enumerate() {
        let ended = child.wait_with_output().unwrap();
        let printed = String::from_utf8_lossy(&ended.stderr);
        all_printed += &printed;
        let has_said = |fate: &str| folder.path().join(format!("{rank}.{fate}")).exists();
        let is_as_meant = match ended.status.code() {
            Some(status) if has_said("is-ended") => status == 1,
            Some(status) => status == PASSED,
            None => has_said("dies"),
        };
        if !is_as_meant {
            failures += &format!("rank {rank}: {}\n{printed}", ended.status);
        }
    }
    assert!(failures.is_empty(), "{failures}");
    all_printed
}

fn cpu() -> Device {
    Device::open(Backend::Cpu, 0).unwrap()
}

fn options(variables: &[(&str, &str)]) -> Options {
    let lookup = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
    let mut options = Options::from_vars(lookup).unwrap();
    options.timeout = options.timeout.min(TIMEOUT);
    options
}

impl Rank {
    fn post(&self, name: &str, bytes: &[u8]) {
        let draft = self.folder.join(format!("{}.draft", self.rank));
        std::fs::write(&draft, bytes).unwrap();
        std::fs::rename(draft, self.folder.join(name)).unwrap();
    }

    fn await_post(&self, name: &str) -> Vec<u8> {
        let start = Instant::now();
        loop {
            match std::fs::read(self.folder.join(name)) {
                Ok(bytes) => return bytes,
                Err(_) => assert!(start.elapsed() < TIMEOUT, "nobody posted `{name}`"),
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// A barrier that does not depend on what is being tested.
    fn meet(&self, name: &str) {
        self.meet_among(name, self.ranks);
    }

    fn meet_among(&self, name: &str, first_ranks: usize) {
        self.post(&format!("{name}.{}", self.rank), &[]);
        (0..first_ranks).for_each(|rank| drop(self.await_post(&format!("{name}.{rank}"))));
    }

    /// Made by rank 0. All ranks are ready to join when this returns.
    fn id(&self, name: &str) -> UniqueId {
        if self.rank == 0 {
            self.post(name, &UniqueId::new().unwrap().to_bytes());
        }
        self.meet(name);
        UniqueId::from_bytes(&self.await_post(name).try_into().unwrap()).unwrap()
    }

    fn join(&self, name: &str, options: &Options) -> Result<Communicator> {
        Communicator::join(&self.id(name), self.rank, self.ranks, &cpu(), options)
    }

    fn die(&self) -> ! {
        self.post(&format!("{}.dies", self.rank), &[]);
        // SAFETY: the call has no pointers.
        unsafe { libc::raise(libc::SIGKILL) };
        unreachable!()
    }
}

/// All-reduces the first `count` numbers of `buffer` in place, and checks them.
fn sum(comm: &Communicator, buffer: &Buffer, count: usize) -> Result<()> {
    let value = |rank: usize, at: usize| (at * 31 + rank * 1009 + count) as u32;
    let mut numbers: Vec<_> = (0..count).map(|at| value(comm.rank(), at)).collect();
    buffer.write(0, bytemuck::cast_slice(&numbers))?;
    let at = buffer.address();
    let call = Operation::all_reduce(at, at, count, DataType::U32, ReduceOp::Sum);
    // SAFETY: the write has shown that the buffer is large enough, and it outlives the wait.
    unsafe { comm.enqueue(&call, Stream::DEFAULT) }.and_then(|()| comm.synchronize())?;
    buffer.read(0, bytemuck::cast_slice_mut(&mut numbers))?;
    let expected = (0..count).map(|at| (0..comm.ranks()).map(|rank| value(rank, at)).sum::<u32>());
    assert!(expected.eq(numbers), "the sum is wrong");
    Ok(())
}

fn small_sum(comm: &Communicator, count: usize) -> Result<()> {
    sum(comm, &cpu().allocate(4 * count)?, count)
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(outcome: Result<T>, parts: &[&str]) {
    let message = outcome.unwrap_err().to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}
