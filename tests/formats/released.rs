//! Files that msccl 0.1.0 wrote, which must go on opening whole. They are never written again.

use crate::{case, case_text, listing, load, msccl};
use msccl_algorithms::LoadOptions;
use serde_json::Value;
use std::path::Path;
use std::process::Command;

fn printed(line: &str) -> String {
    let run = msccl(Path::new(&case("released")), &line.split(' ').collect::<Vec<_>>());
    assert_eq!(run.status, 0, "msccl {line}: {}", run.stderr);
    run.stdout
}

#[test]
fn a_plan_keeps_every_step_and_runs() {
    for name in ["plan.json", "plan-staged.json"] {
        let schedule = load(&case(&format!("released/{name}")), &LoadOptions::default());
        crate::assert_snapshot(&format!("released-{name}"), &listing(&schedule));
        for placement in ["", " --in-place"] {
            let report = printed(&format!("run {name} --backend cpu --bytes 3K{placement}"));
            assert!(report.contains("elements right"), "{report}");
        }
    }
}

#[test]
fn a_tuning_table_decides_in_each_of_its_ranges() {
    let table: Value = serde_json::from_str(&case_text("released/tuning.json")).unwrap();
    for tuned in table["collectives"].as_array().unwrap() {
        for range in tuned["ranges"].as_array().unwrap() {
            let (kind, bytes) = (tuned["collective"].as_str().unwrap(), &range["max_bytes"]);
            let line = format!("select {kind} --ranks 2 --cpu --json --bytes {bytes}");
            let mut command = Command::new(env!("CARGO_BIN_EXE_msccl"));
            command.args(line.split(' ')).env_clear();
            let run = command.env("MSCCL_TUNING_FILE", case("released/tuning.json")).output();
            let chosen: Value = serde_json::from_slice(&run.unwrap().stdout).unwrap();
            for field in ["algorithm", "form", "protocol"] {
                assert_eq!(chosen[field], range["choices"][0][field], "{line}");
            }
        }
    }
}

#[test]
fn a_trace_is_shown_with_the_time_of_every_step() {
    let trace: Value = serde_json::from_str(&case_text("released/trace.json")).unwrap();
    let page = printed("view allreduce_ring -D ranks=3 --trace trace.json");
    let events = trace["traceEvents"].as_array().unwrap().iter();
    let steps: Vec<_> = events.filter(|event| event["cat"] == "step").collect();
    assert!(!steps.is_empty());
    for step in steps {
        assert!(page.contains(&step["ts"].to_string()), "{step}");
    }
}
