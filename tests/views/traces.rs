//! `msccl run --trace`, and `msccl view` on what it writes.

use crate::pages::data_of;
use crate::{msccl, printed};
use serde_json::{Value, json};
use std::fs;
use std::path::Path;
use std::process::Command;

fn read(folder: &Path) -> Value {
    serde_json::from_slice(&fs::read(folder.join("trace.json")).unwrap()).unwrap()
}

fn step_events(trace: &Value) -> Vec<&Value> {
    trace["traceEvents"].as_array().unwrap().iter().filter(|it| it["cat"] == "step").collect()
}

#[test]
fn a_trace_has_every_step_with_its_source_line() {
    let folder = tempfile::tempdir().unwrap();
    let schedule = "allreduce_ring -D ranks=3";
    for way in ["--form written", "--form staged --in-place", "--form direct"] {
        printed(
            folder.path(),
            &format!("run {schedule} --backend cpu --bytes 3K {way} --trace trace.json"),
        );
        let trace = read(folder.path());
        let (metadata, events) = (&trace["metadata"], step_events(&trace));
        assert_eq!(metadata["form"], way.split(' ').nth(1).unwrap());
        assert_eq!([&metadata["version"], &metadata["bytes"], &metadata["clocks"]], [1, 3072, 1]);
        let source = events[0]["args"]["source"].as_str().unwrap();
        assert!(source.starts_with("allreduce_ring:"), "{source}");

        let page = data_of(&printed(folder.path(), &format!("view {schedule} --trace trace.json")));
        let count = |list: &Value| list.as_array().unwrap().len();
        let (chart, tracks) = (&page["chart"], &page["chart"]["tracks"]);
        assert_eq!([&tracks[0]["clock"], &tracks[1]["clock"]], ["predicted", "measured"]);
        assert_eq!([count(&chart["steps"]), count(&tracks[1]["bars"])], [events.len(); 2]);
        assert_eq!(tracks[1]["bars"][0][3], events[0]["ts"]);
    }
}

#[test]
fn a_trace_counts_a_librarys_work_for_its_call_and_no_events_of_a_thread_overlap() {
    let folder = tempfile::tempdir().unwrap();
    printed(
        folder.path(),
        "run allgather_ring -D ranks=3 --backend cpu --form staged --bytes 768K --trace trace.json",
    );
    let trace = read(folder.path());
    for event in step_events(&trace) {
        let (args, is_first) = (&event["args"], event["args"]["step"] == 0);
        let mut lines: Vec<_> =
            ["source", "other_sources"].iter().filter_map(|it| args[it].as_str()).collect();
        lines.sort_unstable();
        assert_eq!(lines, ["allgather_ring:6", "allgather_ring:7"][usize::from(!is_first)..]);
    }
    // Perfetto drops an event that starts within another of its thread and ends after it.
    let mut ends = std::collections::HashMap::new();
    for event in trace["traceEvents"].as_array().unwrap().iter().filter(|it| it["ph"] == "X") {
        let [start, length] =
            ["ts", "dur"].map(|it| (event[it].as_f64().unwrap() * 1e3).round() as i64);
        let before = ends.insert(event["tid"].as_u64().unwrap(), start + length);
        assert!(length >= 0 && start >= before.unwrap_or(0), "{event}");
    }
    assert!(ends.len() >= 3);
}

#[test]
fn the_ranks_of_a_job_share_one_file() {
    let folder = tempfile::tempdir().unwrap();
    let free = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    // Rank 0 listens on the port after MASTER_PORT.
    let port = free - 1;
    for (flags, form) in [("", "direct"), (" --unregistered", "staged")] {
        let line =
            format!("run allreduce_ring --backend cpu --form direct --trace trace.json{flags}");
        let start = |rank: &str| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_msccl"));
            command.args(line.split(' ')).current_dir(&folder).env_clear();
            command.envs([("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", "2")]);
            command.envs([("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", &port.to_string())]);
            command.env("MSCCL_TIMEOUT", "60").stdout(std::process::Stdio::null()).spawn().unwrap()
        };
        assert_eq!(["0", "1"].map(start).map(|mut it| it.wait().unwrap().success()), [true; 2]);
        let trace = read(folder.path());
        assert_eq!(
            [&trace["metadata"]["form"], &trace["metadata"]["clocks"]],
            [&json!(form), &json!(2)]
        );
        assert_eq!(step_events(&trace).last().unwrap()["args"]["rank"], 1);
        let page = printed(folder.path(), "view allreduce_ring --trace trace.json");
        assert_eq!(printed(folder.path(), "view allreduce --trace trace.json"), page);
        assert!(page.contains("The 2 clocks of the trace are not aligned."));
    }
}

#[test]
fn a_trace_that_does_not_fit_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    printed(folder.path(), "run allreduce_ring -D ranks=3 --backend cpu --trace trace.json");
    let text = fs::read_to_string(folder.path().join("trace.json")).unwrap();
    let view = |schedule: &str, text: &str| {
        fs::write(folder.path().join("edited.json"), text).unwrap();
        msccl(folder.path(), &format!("view {schedule} --trace edited.json -o page.html"))
    };
    let ring = "allreduce_ring -D ranks=3";
    for (schedule, text, complaint) in [
        ("allreduce_tree -D ranks=3", text.clone(), "another program"),
        ("allreduce_ring -D ranks=4", text.clone(), "another program"),
        ("allgather", text.clone(), "the trace is of allreduce, not of allgather"),
        (ring, text.replace("\"version\":1", "\"version\":2"), "version 2"),
        (ring, text.replace("\"step\":0", "\"step\":99"), "step 99"),
        (ring, text[..text.len() / 2].to_owned(), "line"),
        (ring, "{\"traceEvents\": []}".to_owned(), "is not a trace of"),
    ] {
        let run = view(schedule, &text);
        assert!(run.status == 2 && run.stderr.contains(complaint), "{complaint}: {}", run.stderr);
        assert!(!folder.path().join("page.html").exists());
    }
    assert_eq!(view(ring, &format!("\u{feff}{}", text.replace('\n', "\r\n"))).status, 0);
}
