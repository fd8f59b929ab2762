//! `msccl run` and `msccl bench` as ranks of a job, given the variables that each launcher sets.

use serde_json::Value;
use std::net::TcpListener;
use std::process::{Command, Output, Stdio};

const TORCHRUN: [&str; 3] = ["RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"];
const OPEN_MPI: [&str; 3] = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"];
const MPICH: [&str; 3] = ["PMI_RANK", "PMI_SIZE", "PMI_JOBID"];
const SRUN: [&str; 3] = ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID"];

fn rank_of(launcher: [&str; 3], rank: usize, ranks: usize, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_msccl"));
    command.args(arguments.split(' ')).args(["--backend", "cpu"]).env_clear();
    command.envs(
        launcher
            .into_iter()
            .zip([rank, ranks, std::process::id() as usize].map(|it| it.to_string())),
    );
    command.env("MSCCL_TIMEOUT", "120").env("NCCL_SOCKET_IFNAME", "lo");
    // Jobs that run at once need secrets, and so ports, of their own.
    command.env("MSCCL_SECRET", format!("{launcher:?} {arguments}"));
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Rank 0, for which the others wait, starts last. It alone reports.
fn report(launcher: [&str; 3], arguments: &str, variables: &[(&str, String)]) -> Value {
    let start =
        |rank| rank_of(launcher, rank, 3, arguments).envs(variables.to_vec()).spawn().unwrap();
    let ended = [2, 1, 0].map(start).map(|child| child.wait_with_output().unwrap());
    for Output { status, stderr, .. } in &ended {
        assert!(status.success(), "{}", String::from_utf8_lossy(stderr));
    }
    assert!(ended[0].stdout.is_empty() && ended[1].stdout.is_empty());
    serde_json::from_slice(&ended[2].stdout).unwrap()
}

#[test]
fn run_is_one_rank_under_torchrun() {
    let free = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let master = [("MASTER_ADDR", "localhost".into()), ("MASTER_PORT", (free - 1).to_string())];
    let report = report(TORCHRUN, "run allreduce_ring --bytes 1200 --json", &master);
    assert_eq!([&report["ranks"], &report["checked"], &report["wrong"]], [3, 900, 0]);
}

#[test]
fn run_is_one_rank_under_mpirun() {
    for (launcher, flag, form) in [(OPEN_MPI, "", "direct"), (MPICH, " --unregistered", "staged")] {
        let report = report(launcher, &format!("run alltoall_direct --bytes 3M --json{flag}"), &[]);
        assert_eq!([&report["ranks"], &report["checked"], &report["wrong"]], [3, 9 << 18, 0]);
        assert_eq!(report["form"], form);
    }
}

#[test]
fn bench_is_one_rank_under_srun() {
    let report = report(SRUN, "bench allgather -b 3K -e 300K -f 10 -n 2 --json", &[]);
    assert_eq!([&report["ranks"], &report["wrong"]], [3, 0]);
    let rows = report["rows"].as_array().unwrap();
    assert_eq!(rows.iter().map(|row| &row["in_place"]["wrong"]).collect::<Vec<_>>(), [0; 3]);
}

#[test]
fn a_job_that_does_not_fit_is_refused() {
    for (mut command, complaint) in [
        (rank_of(SRUN, 0, 2, "run tests/formats/plans/ring.xml"), "is for 3 ranks, not 2"),
        (rank_of(TORCHRUN, 2, 2, "run allreduce_ring"), "rank 2 is not one of 2 ranks"),
    ] {
        let Output { status, stderr, .. } = command.output().unwrap();
        let printed = String::from_utf8_lossy(&stderr);
        assert!(
            matches!(status.code(), Some(1 | 2)) && printed.contains(complaint),
            "{status}: {printed}"
        );
    }
}
