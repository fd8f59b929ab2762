//! An operation of UCX that fails on one rank, while its connection lives, fails all ranks at once
//! with UCX's reason.

use crate::*;
use msccl_wiring::Path;

/// Builds `faulty_ucx.c` into a folder, under the name of the library that it stands in front of.
fn faulty_ucx() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let real = Command::new("cc").arg("-print-file-name=libucp.so.0").output().unwrap().stdout;
    let real = PathBuf::from(String::from_utf8(real).unwrap().trim()).canonicalize();
    let mut compile = Command::new("cc");
    compile.args(["-shared", "-fPIC", "-Wall", "-Werror"]);
    compile.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/processes/faulty_ucx.c"));
    compile.arg(format!("-DREAL_UCX={:?}", real.expect("UCX is not installed")));
    assert!(compile.arg("-o").arg(folder.path().join("libucp.so.0")).status().unwrap().success());
    folder
}

#[test]
#[ignore = "needs UCX"]
fn hosts_are_told_why_an_operation_of_ucx_fails() {
    let folder = std::env::var("TEST_RANK").is_err().then(faulty_ucx);
    let path = folder.as_ref().map(|it| it.path().display().to_string()).unwrap_or_default();
    // Over RDMA a large body waits with its sender until it is received. This has TCP do the same.
    let wrapper = ["env", &format!("LD_LIBRARY_PATH={path}"), "MSCCL_UCX_RNDV_THRESH=1024"];
    on_ranks_under(&wrapper, 2, |me| {
        let options = options(&[("NCCL_HOSTID", ["a", "b"][me.rank]), ("MSCCL_TIMEOUT", "60")]);
        for (fault, action) in [
            ("receive", "receive from rank 0 on a"),
            ("completion", "receive from rank 0 on a"),
            ("send", "send to rank 0 on a"),
            ("arm", "wait for messages"),
        ] {
            let (comm, file) = (me.join(fault, &options).unwrap(), format!("{fault}.1-fails"));
            small_sum(&comm, 10_000).unwrap();
            me.meet(&format!("{fault}-works"));
            if me.rank == 1 {
                me.post(&file, &[]);
            }
            // Only a rank that is idle arms its worker.
            let start = Instant::now();
            while fault == "arm" && comm.check().is_ok() && start.elapsed() < TIMEOUT / 2 {
                std::thread::sleep(Duration::from_millis(5));
            }
            // Rank 0 may have all that it needs for the first call.
            let outcome = small_sum(&comm, 10_000).and_then(|()| small_sum(&comm, 10_000));
            assert_says(outcome, &[&format!("UCX on rank 1 cannot {action}: Out of memory")]);
            me.meet(&format!("{fault}-failed"));
            if me.rank == 1 {
                std::fs::remove_file(file).unwrap();
            }
        }
    });
}

/// Ranks 0 and 2 share a host, and rank 2 is no neighbour of rank 1 in the tree.
fn options_for_puts(me: &Rank, name: &str) -> Options {
    let log = format!("{name}{}.log", me.rank);
    let host = ["a", "b", "a"][me.rank];
    let mut options = options(&[("NCCL_HOSTID", host), ("NCCL_DEBUG_FILE", &log)]);
    options.puts_to_host_memory = true;
    options
}

#[test]
#[ignore = "needs UCX"]
fn hosts_all_stage_their_data_if_puts_fail_at_the_start_and_all_fail_if_they_do_later() {
    let folder = std::env::var("TEST_RANK").is_err().then(faulty_ucx);
    let path = folder.as_ref().map(|it| it.path().display().to_string()).unwrap_or_default();
    on_ranks_under(&["env", &format!("LD_LIBRARY_PATH={path}")], 3, |me| {
        for (fault, reason) in [
            ("register", "rank 1 on b: UCX cannot register the GPU's memory: Out of memory"),
            ("put", "UCX on rank 1 cannot send to rank 0 on a: Out of memory"),
            ("lose", "rank 0 on a: what rank 1 wrote has not reached its GPU"),
        ] {
            let file = format!("{fault}.1-fails");
            (me.rank == 1).then(|| me.post(&file, &[]));
            let comm = me.join(fault, &options_for_puts(&me, fault)).unwrap();
            (me.rank == 1).then(|| std::fs::remove_file(file).unwrap());
            small_sum(&comm, 10_000).unwrap();
            assert!((0..3).all(|peer| comm.path_to(peer) != Path::GPU_DIRECT));
            assert_eq!(comm.network_traffic().unwrap().put_bytes, 0);
            let log =
                std::fs::read_to_string(format!("{fault}{}.log", me.rank)).unwrap_or_default();
            let warns = log.contains("WARN data for other hosts is staged") && log.contains(reason);
            assert_eq!(warns, me.rank < 2, "{log}");
        }
        let comm = me.join("later", &options_for_puts(&me, "later")).unwrap();
        small_sum(&comm, 10_000).unwrap();
        me.meet("works");
        (me.rank == 1).then(|| me.post("put.1-fails", &[]));
        let outcome = small_sum(&comm, 10_000).and_then(|()| small_sum(&comm, 10_000));
        assert_says(outcome, &["UCX on rank 1 cannot send to rank", "Out of memory"]);
        me.meet("failed");
    });
}
