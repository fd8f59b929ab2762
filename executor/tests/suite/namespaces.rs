//! Ranks as processes in the network namespaces of `scripts/cluster/hosts 3`, one test at a time.
//! Each test starts itself again for each rank, as a launcher would.

use super::*;
use msccl_compiler::{Collective, CollectiveKind, Placement, Rank, Shape};
use msccl_executor::{DataType, ErrorKind, Job, Operation, UniqueId};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

const BYTES: usize = 6 << 20;
const FOLDER: &str = "MSCCL_TEST_FOLDER";

/// The ranks, and a folder in which they leave word. Dropping it ends them.
struct Processes {
    ranks: Vec<Child>,
    folder: tempfile::TempDir,
}

impl Processes {
    /// A rank for each digit, on the host of that number. The first must be 0.
    fn start(hosts: &str, timeout_s: u32) -> Processes {
        let folder = tempfile::tempdir().unwrap();
        let (program, test) = (std::env::current_exe().unwrap(), std::thread::current());
        let start = |(rank, host): (usize, char)| {
            Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/cluster/on"))
                .arg(format!("host{host}"))
                .arg(format!(
                    "exec '{}' --ignored --nocapture --exact {}",
                    program.display(),
                    test.name().unwrap()
                ))
                .envs([("RANK", rank.to_string()), ("WORLD_SIZE", hosts.len().to_string())])
                .envs([
                    ("MASTER_ADDR", "192.0.2.1"),
                    ("NCCL_SOCKET_IFNAME", "eth"),
                    ("HOSTS", hosts),
                ])
                .env("MSCCL_TIMEOUT", timeout_s.to_string())
                .env(FOLDER, folder.path())
                .stdout(Stdio::null())
                .spawn()
                .unwrap()
        };
        Processes { ranks: hosts.char_indices().map(start).collect(), folder }
    }

    fn await_word(&self, name: &str, rank: usize) -> String {
        String::from_utf8(await_file(&self.folder.path().join(format!("{name}{rank}")))).unwrap()
    }

    fn assert_passed(&mut self, rank: usize) {
        assert!(self.ranks[rank].wait().unwrap().success(), "rank {rank}");
        self.await_word("checked", rank);
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        for process in &mut self.ranks {
            let _ = process.kill().and(process.wait());
        }
    }
}

fn await_file(path: &Path) -> Vec<u8> {
    let start = Instant::now();
    while !path.exists() {
        assert!(start.elapsed() < Duration::from_secs(120), "there is no {path:?}");
        std::thread::sleep(Duration::from_millis(10));
    }
    std::fs::read(path).unwrap()
}

fn word(name: &str, rank: usize) -> PathBuf {
    Path::new(&std::env::var(FOLDER).unwrap()).join(format!("{name}{rank}"))
}

fn leave_word(name: &str, rank: usize, bytes: &[u8]) {
    std::fs::write(word("draft", rank), bytes).unwrap();
    std::fs::rename(word("draft", rank), word(name, rank)).unwrap();
}

fn join(id: &UniqueId, rank: usize, ranks: usize) -> Rig {
    let (device, options) = (Device::open(Backend::Cpu, 0).unwrap(), Options::from_env().unwrap());
    Rig::new(Communicator::join(id, rank, ranks, &device, &options).unwrap(), BYTES, false).unwrap()
}

fn join_job() -> Option<Rig> {
    let job = Job::from_env().unwrap()?;
    Some(join(&job.unique_id().unwrap(), job.rank, job.ranks))
}

fn call_of(kind: CollectiveKind, ranks: usize, count: usize) -> Trial {
    let collective = Collective::standard(kind, Rank::new(ranks - 1)).unwrap();
    Trial::new(Shape { collective, ranks, segment_chunks: 1 }, count)
}

fn run_every_collective(rig: &Rig) {
    let (rank, ranks) = (rig.comm.rank(), rig.comm.ranks());
    for kind in CollectiveKind::ALL.into_iter().filter(|&it| it != CollectiveKind::Custom) {
        let (input, output) = kind.segments(ranks);
        for (salt, count) in (0..).zip([1, 1009, BYTES / 4 / input.max(output) - 1]) {
            for placement in Placement::ALL {
                let trial = Trial { placement, ..call_of(kind, ranks, count) };
                let findings = rig.run_checked(&trial, salt).unwrap();
                assert_eq!(findings.first, None, "{trial:?}");
                assert_eq!(findings.checked as usize, trial.lengths(rank).1, "{trial:?}");
            }
        }
    }

    const ROOM: usize = 2_500_000;
    let count = |from: usize, to: usize| [0, 1, 40_001, ROOM][(2 * from + to) % 4];
    let byte = |from: usize, at: usize| ((at + 7 * from) % 251) as u8;
    let [input, output] = [(); 2].map(|()| rig.comm.device().allocate(ranks * ROOM).unwrap());
    let mut bytes: Vec<_> = (0..ranks * ROOM).map(|at| byte(rank, at)).collect();
    input.write(0, &bytes).unwrap();
    let sent: Vec<_> = (0..ranks).map(|peer| (peer * ROOM, count(rank, peer))).collect();
    let received: Vec<_> = (0..ranks).map(|peer| (peer * ROOM, count(peer, rank))).collect();
    let call =
        Operation::all_to_all_v(input.address(), &sent, output.address(), &received, DataType::U8);
    // SAFETY: on the CPU the call has ended when this returns.
    unsafe { rig.comm.enqueue(&call, rig.stream.stream()) }.unwrap();
    output.read(0, &mut bytes).unwrap();
    for (peer, &(start, count)) in received.iter().enumerate() {
        let expected = (0..count).map(|at| byte(peer, rank * ROOM + at));
        assert!(bytes[start..][..count].iter().copied().eq(expected), "from rank {peer}");
    }
}

#[test]
#[ignore = "needs UCX and network namespaces"]
fn every_collective_is_right() {
    if let Some(rig) = join_job() {
        run_every_collective(&rig);
        leave_word("checked", rig.comm.rank(), &[]);
        // A rank that ends with its communicator alive must not fail those that are still at work.
        return std::mem::forget(rig);
    }
    for hosts in ["0011", "001122", "0111", "01201"] {
        let mut processes = Processes::start(hosts, 60);
        (0..hosts.len()).for_each(|rank| processes.assert_passed(rank));
    }
}

/// Makes calls, all right, until one fails. Then joins the ranks that `stay_together` with this one.
fn survive(rig: Rig, stay_together: impl Fn(usize) -> bool) {
    let (rank, ranks) = (rig.comm.rank(), rig.comm.ranks());
    let calls =
        [(CollectiveKind::AllReduce, BYTES / 4), (CollectiveKind::AllToAll, BYTES / 4 / ranks)];
    let failure = (0..).find_map(|salt| {
        let (kind, count) = calls[salt % 2];
        let trial = call_of(kind, ranks, count);
        // With many calls for each check, the fault is likely to fall within one.
        let outcome = rig.run_checked_by(&trial, salt as u64, || rig.enqueue(&trial, 10));
        if salt == 1 {
            leave_word("running", rank, &[]);
        }
        outcome.map(|findings| assert_eq!(findings.first, None)).err()
    });
    let failure = failure.unwrap();
    assert_eq!(failure.kind(), ErrorKind::Remote);
    leave_word("error", rank, failure.to_string().as_bytes());
    drop(rig);

    let members: Vec<_> = (0..ranks).filter(|&peer| stay_together(peer)).collect();
    if members[0] == rank {
        leave_word("id", rank, &UniqueId::new().unwrap().to_bytes());
    }
    let id =
        UniqueId::from_bytes(&await_file(&word("id", members[0])).try_into().unwrap()).unwrap();
    run_every_collective(&join(&id, members.binary_search(&rank).unwrap(), members.len()));
    leave_word("checked", rank, &[]);
}

#[test]
#[ignore = "needs UCX and network namespaces"]
fn a_killed_rank_is_named_and_the_rest_go_on() {
    // In the smaller job it is the rank through which the others met.
    let victim = |ranks: usize| ranks - 4;
    if let Some(rig) = join_job() {
        let victim = victim(rig.comm.ranks());
        return survive(rig, |peer| peer != victim);
    }
    for hosts in ["0011", "001122"] {
        // No error could come from a timeout this long.
        let (mut processes, victim) = (Processes::start(hosts, 3600), victim(hosts.len()));
        (0..hosts.len()).for_each(|rank| _ = processes.await_word("running", rank));
        processes.ranks[victim].kill().unwrap();
        for rank in (0..hosts.len()).filter(|&rank| rank != victim) {
            let error = processes.await_word("error", rank);
            assert!(
                error.contains(&format!("lost rank {victim} on host{}", victim / 2)),
                "{error}"
            );
            processes.assert_passed(rank);
        }
    }
}

#[test]
#[ignore = "needs UCX and network namespaces"]
fn a_cut_link_is_named_and_each_side_goes_on() {
    let is_cut_off = |rank: usize| rank / 2 == 1;
    if let Some(rig) = join_job() {
        let rank = rig.comm.rank();
        return survive(rig, |peer| is_cut_off(peer) == is_cut_off(rank));
    }
    let set_port = |words: &[&str]| {
        let status = Command::new("ip").args(["link", "set", "port1"]).args(words).status();
        assert!(status.unwrap().success());
    };
    for hosts in ["0011", "001122"] {
        let mut processes = Processes::start(hosts, 8);
        (0..hosts.len()).for_each(|rank| _ = processes.await_word("running", rank));
        // Packets vanish, and no host is told.
        set_port(&["nomaster"]);
        let errors: Vec<_> =
            (0..hosts.len()).map(|rank| processes.await_word("error", rank)).collect();
        set_port(&["master", "switch"]);
        for (rank, error) in errors.iter().enumerate() {
            let mut beyond = (0..hosts.len()).filter(|&peer| is_cut_off(peer) != is_cut_off(rank));
            assert!(beyond.any(|it| error.contains(&format!("lost rank {it} on host"))), "{error}");
            processes.assert_passed(rank);
        }
    }
}
