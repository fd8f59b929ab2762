//! Times `msccl check` as a whole process: evaluation, then lowering and proof of both placements.
//! It needs GNU time, which reports the peak memory.

use serde_json::Value;
use std::process::{Command, Output};
use std::time::Instant;

const MSCCL: &str = env!("CARGO_BIN_EXE_msccl");
const RUNS: usize = 5;
const SCHEDULES: [&str; 12] = [
    "allreduce_ring -D ranks=64",
    "allreduce_ring -D ranks=128",
    "allreduce_ring -D ranks=256",
    "allreduce_ring -D ranks=512",
    "allreduce_ring -D ranks=1024",
    "allreduce_allpairs -D ranks=8 --instances 8",
    "alltoall_two_step -D nodes=8 -D gpus=8",
    "alltoall_two_step -D nodes=16 -D gpus=8",
    "alltoall_two_step -D nodes=32 -D gpus=8",
    "alltoall_two_step -D nodes=64 -D gpus=8",
    "alltoall_two_step -D nodes=128 -D gpus=8",
    "alltoall_direct -D ranks=1024",
];

fn check(mut command: Command, schedule: &str) -> Output {
    let output = command.args(schedule.split(' ')).output().expect("the command starts");
    assert!(output.status.success(), "{schedule}: {}", String::from_utf8_lossy(&output.stderr));
    output
}

/// Wall seconds, CPU seconds and peak megabytes of one run.
fn measure(schedule: &str) -> [f64; 3] {
    let mut command = Command::new("time");
    command.args(["--format", "%U %S %M", MSCCL, "check"]);
    let start = Instant::now();
    let report = check(command, schedule).stderr;
    let wall = start.elapsed().as_secs_f64();
    let report = String::from_utf8_lossy(&report);
    let figures: Vec<f64> = report.split_whitespace().map_while(|it| it.parse().ok()).collect();
    let [user, system, kibibytes] = figures[..] else { panic!("time printed {report}") };
    [wall, user + system, kibibytes * 1024.0 / 1e6]
}

/// The steps of the out-of-place plan, on all ranks together.
fn steps(schedule: &str) -> f64 {
    let mut command = Command::new(MSCCL);
    command.args(["check", "--json"]);
    let verdicts: Value = serde_json::from_slice(&check(command, schedule).stdout).expect("JSON");
    verdicts[0]["programs"][0]["steps"].as_f64().expect("a count of steps")
}

fn main() {
    println!("| Schedule | Steps | Wall (s) | CPU (s) | CPU per step (µs) | Peak memory (MB) |");
    println!("|---|--:|--:|--:|--:|--:|");
    for schedule in SCHEDULES {
        let mut runs = [(); RUNS].map(|()| measure(schedule));
        let [wall, cpu, memory] = [0, 1, 2].map(|figure| {
            runs.sort_by(|a, b| a[figure].total_cmp(&b[figure]));
            runs[RUNS / 2][figure]
        });
        let steps = steps(schedule);
        let each = cpu * 1e6 / steps;
        println!("| `{schedule}` | {steps} | {wall:.3} | {cpu:.2} | {each:.1} | {memory:.0} |");
    }
}
