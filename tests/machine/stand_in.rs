//! `msccl run` on several GPUs, over the stand-in CUDA driver that `.ci/cuda` builds.

use crate::msccl;
use tempfile::NamedTempFile;

const PAIRS: &str = "cuda_driver/two_pairs.toml";
const PCIE_PEERS: (&str, &str) = ("STAND_IN_PCIE_PEERS", "1");

/// Runs an all-reduce of four ranks on this topology, and gives the status and all that it printed.
fn sum(topology: &str, variables: &[(&str, &str)], options: &str) -> (i32, String) {
    let matrix = NamedTempFile::new().unwrap();
    std::fs::write(&matrix, msccl(&[], &format!("topology {topology}")).1).unwrap();
    let inherited = ["PATH", "LD_LIBRARY_PATH", "MSCCL_CACHE_DIR"];
    let inherited = inherited.map(|name| (name, std::env::var(name).expect(name)));
    let mut all =
        vec![("STAND_IN_MACHINE", matrix.path().to_str().unwrap()), ("NCCL_SOCKET_IFNAME", "lo")];
    all.extend(
        inherited.iter().map(|(name, value)| (*name, &**value)).chain(variables.iter().copied()),
    );
    let line = format!(
        "run allreduce_allpairs -Dranks=4 --backend cuda --dtype u8 --bytes 5003 {options}"
    );
    let (status, stdout, stderr) = msccl(&all, &line);
    (status, stdout + &stderr)
}

#[track_caller]
fn assert_ends(outcome: (i32, String), status: i32, part: &str) {
    assert!(outcome.0 == status && outcome.1.contains(part), "{outcome:?}");
}

#[test]
#[ignore = "needs the stand-in CUDA driver"]
fn ll128_runs_only_where_nvlink_joins_every_pair() {
    let half = ("CUDA_VISIBLE_DEVICES", "0,1,2,3");
    assert_ends(sum("dgx1", &[half], "--protocol LL128"), 0, "right\nran on Stand-in");
    assert_ends(sum(PAIRS, &[PCIE_PEERS], "--protocol LL"), 0, "right\nran on Stand-in");
    assert_ends(sum(PAIRS, &[PCIE_PEERS], "--protocol LL128"), 1, "it is not safe");
}

#[test]
#[ignore = "needs the stand-in CUDA driver"]
fn a_pair_without_peer_access_is_named() {
    let across = ("CUDA_VISIBLE_DEVICES", "0,1,4,5");
    for (topology, variables) in [("dgx1", &[across][..]), (PAIRS, &[]), ("pcie", &[])] {
        assert_ends(sum(topology, variables, "--protocol Simple"), 1, "has no peer access to GPU");
    }
}

#[test]
#[ignore = "needs the stand-in CUDA driver"]
fn processes_that_each_see_one_gpu_share_memory_and_free_it_last() {
    for form in ["staged", "direct"] {
        let free = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        // The job meets on the port after this one.
        let port = (free - 1).to_string();
        let run = |rank| {
            let job = [("WORLD_SIZE", "4"), ("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", &port)];
            let own = [("RANK", rank), ("LOCAL_RANK", "0"), ("CUDA_VISIBLE_DEVICES", rank)];
            sum("dgx-h100", &[job, own].concat(), &format!("--protocol Simple --form {form}"))
        };
        let [first, others @ ..] = std::thread::scope(|scope| {
            ["0", "1", "2", "3"]
                .map(|rank| scope.spawn(move || run(rank)))
                .map(|it| it.join().unwrap())
        });
        others.into_iter().for_each(|outcome| assert_ends(outcome, 0, ""));
        assert_ends(first, 0, &format!("right\nran on Stand-in in the {form} form"));
    }
}
