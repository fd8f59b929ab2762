//! `msccl run` on several GPUs, over the stand-in CUDA driver that `.ci/cuda` builds.

use crate::msccl;
use tempfile::NamedTempFile;

const PAIRS: &str = "cuda_driver/two_pairs.toml";
const PCIE_PEERS: (&str, &str) = ("STAND_IN_PCIE_PEERS", "1");

/// Runs a command on this topology, and gives the status and all that it printed.
fn on(topology: &str, variables: &[(&str, &str)], line: &str) -> (i32, String) {
    let matrix = NamedTempFile::new().unwrap();
    std::fs::write(&matrix, msccl(&[], &format!("topology {topology}")).1).unwrap();
    let inherited = ["PATH", "LD_LIBRARY_PATH", "MSCCL_CACHE_DIR"];
    let inherited = inherited.map(|name| (name, std::env::var(name).expect(name)));
    let mut all =
        vec![("STAND_IN_MACHINE", matrix.path().to_str().unwrap()), ("NCCL_SOCKET_IFNAME", "lo")];
    all.extend(
        inherited.iter().map(|(name, value)| (*name, &**value)).chain(variables.iter().copied()),
    );
    let (status, stdout, stderr) = msccl(&all, line);
    (status, stdout + &stderr)
}

/// An all-reduce of four ranks, with the log.
fn sum(topology: &str, variables: &[(&str, &str)], options: &str) -> (i32, String) {
    let line = "run allreduce_allpairs -Dranks=4 --backend cuda --dtype u8 --bytes 5003";
    on(
        topology,
        &[variables, &[("NCCL_DEBUG", "INFO")]].concat(),
        format!("{line} {options}").trim_end(),
    )
}

/// The ranks that rank 0 reaches through host memory, in a sum that was right.
#[track_caller]
fn detours((status, printed): (i32, String)) -> String {
    assert!(status == 0 && printed.contains("right\nran on Stand-in"), "{printed}");
    let start = "[0] MSCCL INFO through host memory, without peer access: ranks ";
    printed.lines().find_map(|line| Some(line.split_once(start)?.1)).unwrap_or_default().into()
}

/// The same sum as four processes that each see one GPU. Gives rank 0's outcome.
fn sum_in_processes(topology: &str, variables: &[(&str, &str)], options: &str) -> (i32, String) {
    let free = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    // The job meets on the port after this one.
    let port = (free - 1).to_string();
    let run = |rank| {
        let job = [("WORLD_SIZE", "4"), ("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", &port)];
        let own = [("RANK", rank), ("LOCAL_RANK", "0"), ("CUDA_VISIBLE_DEVICES", rank)];
        sum(topology, &[&job, &own, variables].concat(), options)
    };
    let [first, others @ ..] = std::thread::scope(|scope| {
        ["0", "1", "2", "3"].map(|rank| scope.spawn(move || run(rank))).map(|it| it.join().unwrap())
    });
    others.into_iter().for_each(|outcome| assert_ends(outcome, 0, ""));
    first
}

#[track_caller]
fn assert_ends(outcome: (i32, String), status: i32, part: &str) {
    assert!(outcome.0 == status && outcome.1.contains(part), "{outcome:?}");
}

#[test]
#[ignore = "needs the stand-in CUDA driver"]
fn ll128_runs_where_any_pair_has_nvlink() {
    assert_ends(sum(PAIRS, &[], "--protocol LL128"), 0, "LL128 (Simple to 2 of its peers)");
    assert_ends(sum("pcie", &[PCIE_PEERS], "--protocol LL128"), 1, "it is not safe");
}

#[test]
#[ignore = "needs the stand-in CUDA driver"]
fn native_atomics_over_pcie_are_not_taken_for_nvlink() {
    let (atomics, far) = (("STAND_IN_PCIE_ATOMICS", "1"), ("NCCL_P2P_LEVEL", "SYS"));
    assert_ends(sum("pcie", &[PCIE_PEERS, atomics, far], "--protocol LL128"), 1, "it is not safe");
    assert_eq!(detours(sum(PAIRS, &[PCIE_PEERS, atomics], "")), "2, 3");
}

#[test]
#[ignore = "needs the stand-in CUDA driver"]
fn the_driver_and_nccls_variables_decide_who_has_peer_access() {
    let (across, far) = (("CUDA_VISIBLE_DEVICES", "0,1,4,5"), ("NCCL_P2P_LEVEL", "SYS"));
    for (topology, variables, expected) in [
        ("dgx1", &[across, far][..], "3"),
        ("pcie", &[far], "1, 2, 3"),
        (PAIRS, &[PCIE_PEERS], "2, 3"),
        (PAIRS, &[PCIE_PEERS, far], ""),
        ("dgx-h100", &[], ""),
        ("dgx-h100", &[("NCCL_P2P_DISABLE", "1")], "1, 2, 3"),
        ("dgx-h100", &[("MSCCL_TOPOLOGY", PAIRS)], "2, 3"),
    ] {
        assert_eq!(detours(sum(topology, variables, "")), expected, "{topology} {variables:?}");
    }
}

#[test]
#[ignore = "needs the stand-in CUDA driver"]
fn nccl_topo_file_corrects_the_tree_that_a_job_sees() {
    let gpu = |bus: &str| format!(r#"<pci busid="0000:{bus}:00.0" class="0x030200"/>"#);
    let switch =
        format!(r#"<pci busid="0000:01:00.0" class="0x060400">{}{}</pci>"#, gpu("1a"), gpu("1c"));
    let file = NamedTempFile::new().unwrap();
    std::fs::write(
        &file,
        format!(r#"<system version="1"><cpu numaid="0">{switch}</cpu></system>"#),
    )
    .unwrap();
    let variables = [PCIE_PEERS, ("NCCL_TOPO_FILE", file.path().to_str().unwrap())];
    assert_eq!(detours(sum("pcie", &variables, "")), "1, 3");
}

#[test]
#[ignore = "needs the stand-in CUDA driver"]
fn detection_finds_the_posed_nvlinks_and_tune_times_the_orders_that_follow_them() {
    let (_, matrix) = on("dgx1", &[], "topology");
    let row = matrix.lines().find(|line| line.starts_with("gpu0")).unwrap();
    let row = row.split_whitespace().take(10).collect::<Vec<_>>().join(" ");
    assert_eq!(row, "gpu0 - NVL 25 NVL 25 NVL 50 NVL 50");

    let folder = tempfile::tempdir().unwrap();
    let (table, timings) = (folder.path().join("table.json"), folder.path().join("timings.csv"));
    let variables =
        [("MSCCL_ALGO", "allgather_ring"), ("NCCL_PROTO", "LL"), ("MSCCL_MAX_BLOCKS", "1")];
    let files = format!("-o {} --measurements {}", table.display(), timings.display());
    let line = format!("tune allgather --backend cuda --ranks 8 -b 1K -e 1K {files}");
    assert_ends(on("dgx1", &variables, &line), 0, "wrote");
    assert!(std::fs::read_to_string(timings).unwrap().contains("allgather_ring(order="));
}

#[test]
#[ignore = "needs the stand-in CUDA driver"]
fn processes_that_each_see_one_gpu_share_memory_and_free_it_last() {
    for form in ["staged", "direct"] {
        let outcome =
            sum_in_processes("dgx-h100", &[], &format!("--protocol Simple --form {form}"));
        assert_ends(outcome, 0, &format!("right\nran on Stand-in in the {form} form"));
    }
}

#[test]
#[ignore = "needs the stand-in CUDA driver"]
fn processes_that_each_see_one_gpu_learn_their_paths_from_nvml() {
    let far = ("NCCL_P2P_LEVEL", "SYS");
    for options in ["--protocol LL128", "--protocol Simple --form direct"] {
        let outcome = sum_in_processes(PAIRS, &[far], options);
        assert!(!outcome.1.contains("WARN"), "{}", outcome.1);
        assert_eq!(detours(outcome), "2, 3");
    }
}

#[test]
#[ignore = "needs the stand-in CUDA driver"]
fn a_hidden_peer_that_cannot_be_read_is_reached_through_host_memory() {
    let outcome = sum_in_processes("dgx-h100", &[("STAND_IN_NO_PEER_READS", "1")], "");
    assert_eq!(detours(outcome), "1, 2, 3");
}

/// A library path on which NVML cannot be loaded, and the folder that hides it.
fn without_nvml() -> (String, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("libnvidia-ml.so.1"), "no library").unwrap();
    (format!("{}:{}", folder.path().display(), std::env::var("LD_LIBRARY_PATH").unwrap()), folder)
}

#[test]
#[ignore = "needs the stand-in CUDA driver"]
fn without_nvml_a_refused_import_leads_to_host_memory() {
    let (path, _folder) = without_nvml();
    let outcome =
        sum_in_processes(PAIRS, &[("NCCL_P2P_LEVEL", "SYS"), ("LD_LIBRARY_PATH", &path)], "");
    assert!(outcome.1.contains("peer access to rank 2 fails"), "{}", outcome.1);
    assert_eq!(detours(outcome), "2, 3");
}

#[test]
#[ignore = "needs the stand-in CUDA driver"]
fn without_nvml_peer_access_stays_and_ll128_goes() {
    let (path, _folder) = without_nvml();
    let variables = [("LD_LIBRARY_PATH", &*path)];
    let outcome = sum("dgx-h100", &variables, "");
    assert!(outcome.1.contains("LL128 is not used between GPUs"), "{}", outcome.1);
    assert_eq!(detours(outcome), "");
    assert_ends(sum("dgx-h100", &variables, "--protocol LL128"), 1, "it is not safe");
}
