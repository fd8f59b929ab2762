//! `msccl doctor --test`. `hip.rs` has its runs on AMD's stand-in.

use crate::Machine;
use serde_json::Value;
use std::process::Stdio;

const TEST: &str = "doctor --test --bytes 16K";

fn report_of(machine: &Machine) -> Value {
    serde_json::from_slice(&std::fs::read(machine.path("msccl-report.json")).unwrap()).unwrap()
}

fn checks(report: &Value) -> impl Iterator<Item = &Value> {
    report["stages"].as_array().unwrap().iter().flat_map(|it| it["checks"].as_array().unwrap())
}

/// The paths that each start-up found.
pub fn starts(report: &Value) -> Vec<&str> {
    checks(report)
        .filter(|it| it["call"] == "start-up")
        .map(|it| it["ran"].as_str().unwrap())
        .collect()
}

#[track_caller]
pub fn assert_passes(machine: &Machine, options: &str) -> Value {
    let run = machine.run(format!("{TEST} {options}").trim_end());
    let report = report_of(machine);
    assert!(run.status == 0 && report["ok"] == true, "{}{}{report:#}", run.stdout, run.stderr);
    assert!(
        checks(&report).all(|it| it["call"] == "start-up" || it["checked"].as_u64() > Some(0)),
        "{report:#}"
    );
    report
}

/// Both as threads and as processes.
pub fn assert_covers_an_ideal_path(report: &Value) {
    let ideal = "2 ranks on Stand-in; pairs: 1 by peer access with LL128 and the direct form";
    assert_eq!(
        starts(report),
        [ideal, ideal, "2 ranks on Stand-in; pairs: 1 by host memory"].repeat(2)
    );
    for way in ["direct/Simple", "staged/Simple", "staged/LL128", "staged/LL"] {
        let call = format!("allreduce, {}", way.replace('/', ", "));
        let same = checks(report).filter(|it| it["pass"] == "default" && it["call"] == *call);
        assert_eq!(
            same.filter(|it| it["ran"].as_str().unwrap().ends_with(way)).count(),
            2,
            "{way}: {report:#}"
        );
    }
    assert_eq!(checks(report).filter(|it| it["call"] == "allreduce, in a graph").count(), 6);
}

#[test]
fn it_passes_on_the_cpu_and_keeps_the_secret_out_of_the_report() {
    let machine = Machine::new().with("MSCCL_SECRET", "hidden").with("NCCL_SOCKET_IFNAME", "lo");
    let report = assert_passes(&machine, "--backend cpu");
    let stages: Vec<_> =
        report["stages"].as_array().unwrap().iter().map(|it| &it["ranks_are"]).collect();
    assert_eq!(stages, ["threads", "processes"]);
    for call in
        ["allreduce, direct", "allreduce, written", "broadcast", "sends", "alltoallv", "dispatch"]
    {
        assert!(checks(&report).any(|it| it["call"].as_str().unwrap().starts_with(call)), "{call}");
    }
    assert_eq!(report["variables"]["NCCL_SOCKET_IFNAME"], "lo");
    assert!(!report.to_string().contains("hidden"));
}

#[test]
fn a_launchers_ranks_test_together_and_the_first_reports() {
    let machines = [0, 1, 2].map(|rank| {
        let machine = Machine::new().with("WORLD_SIZE", 3).with("RANK", rank);
        machine.with("MSCCL_SECRET", std::process::id()).with("NCCL_SOCKET_IFNAME", "lo")
    });
    let line = format!("{TEST} --backend cpu");
    let others =
        [1, 2].map(|rank| machines[rank].command(&line).stdout(Stdio::piped()).spawn().unwrap());
    let report = assert_passes(&machines[0], "--backend cpu");
    assert!(starts(&report)[0].starts_with("3 ranks on"), "{report:#}");
    for ended in others.map(|it| it.wait_with_output().unwrap()) {
        assert!(ended.status.success() && ended.stdout.is_empty());
    }
    assert!(!machines[1].path("msccl-report.json").exists());
}

#[test]
fn a_failure_is_reported_with_its_cause() {
    let machine = Machine::new().with("MSCCL_MAX_BLOCKS", "many");
    let run = machine.run(&format!("{TEST} --backend cpu"));
    assert!(
        run.status == 1 && run.stdout.contains("FAILED start-up: MSCCL_MAX_BLOCKS"),
        "{}",
        run.stdout
    );
    assert_eq!(report_of(&machine)["ok"], false);
    machine.assert_fails("doctor --test --bytes 1", 2, "from 4K to 1G");
    machine.assert_fails("doctor --bytes 16K", 2, "--test");
}

/// The system ends a process that makes a file past the limit, as shared memory is.
#[test]
fn a_crash_of_the_ranks_still_ends_in_a_report() {
    let machine = Machine::new().with("MSCCL_TIMEOUT", 20);
    let mut shell = machine.program("sh".into());
    let script = format!("ulimit -c 0; ulimit -f 1000; exec $0 {TEST} --backend cpu");
    let ended = shell.args(["-c", &script, env!("CARGO_BIN_EXE_msccl")]).output().unwrap();
    let printed = String::from_utf8(ended.stdout).unwrap();
    assert!(printed.contains("FAILED: process 0 ended with signal"), "{printed}");
    assert_eq!((ended.status.code(), &report_of(&machine)["ok"]), (Some(1), &false.into()));
}

#[test]
#[ignore = "needs the stand-in CUDA driver"]
fn it_passes_on_nvidias_stand_in() {
    let machine = Machine::posing_as("dgx-h100").with("CUDA_VISIBLE_DEVICES", "0,1");
    assert_covers_an_ideal_path(&assert_passes(&machine, ""));
}
