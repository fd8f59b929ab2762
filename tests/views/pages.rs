//! What `msccl view` puts on a page, and `msccl completions`.

use crate::{msccl, printed};
use serde_json::{Value, json};
use std::path::Path;

pub fn data_of(page: &str) -> Value {
    let (_, rest) = page.split_once("type=\"application/json\">").unwrap();
    serde_json::from_str(rest.split_once("</script>").unwrap().0).unwrap()
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn the_page_agrees_with_the_simulator() {
    let call = "allreduce_ring --topology dgx-h100:2 --bytes 16K";
    let page = data_of(&printed(root(), &format!("view {call}")));
    let report: Value =
        serde_json::from_str(&printed(root(), &format!("simulate {call} --json"))).unwrap();
    let bars = page["chart"]["tracks"][0]["bars"].as_array().unwrap();
    let end_us = bars.iter().map(|bar| bar[4].as_f64().unwrap()).fold(0.0, f64::max);
    assert!((end_us - report["time_us"].as_f64().unwrap()).abs() < 1e-3);
    // Each of 16 ranks passes 30 chunks of 1K to the next.
    let cell = |rank| json!([rank, (rank + 1) % 16, 30.0 * 1024.0, u8::from(rank % 8 == 7)]);
    let ring: Value = (0..16).map(cell).collect();
    assert_eq!(page["traffic"], ring);
    assert_eq!([&page["paths"][0]["is_network"], &page["paths"][1]["is_network"]], [false, true]);
}

#[test]
fn a_collectives_name_stands_for_what_select_would_run() {
    let json = |line: String| serde_json::from_str::<Value>(&printed(root(), &line)).unwrap();
    let mut names = Vec::new();
    for bytes in ["1K", "64M"] {
        let call = format!("allreduce --topology dgx-h100 --bytes {bytes}");
        let [chosen, report] = ["select", "simulate"].map(|it| json(format!("{it} {call} --json")));
        for key in ["algorithm", "form", "protocol"] {
            assert_eq!(report[key], chosen[key], "{bytes}");
        }
        let page = data_of(&printed(root(), &format!("view {call}")));
        let total_us = page["times"]["total"].as_f64().unwrap();
        assert!((total_us / report["time_us"].as_f64().unwrap() - 1.0).abs() < 1e-9);
        let name = chosen["algorithm"].as_str().unwrap().to_owned();
        assert!(name.starts_with(page["name"].as_str().unwrap()));
        names.push(name);
    }
    let table = printed(root(), "simulate allreduce --topology dgx-h100 --bytes 1K,64M");
    assert!(names.iter().all(|name| table.contains(name)), "{table}");
    assert_eq!(data_of(&printed(root(), "view gather -D ranks=3 --root 2"))["traffic"][0][1], 2);
    for wrong in
        ["-D ranks=0", "-D pieces=2", "--instances 2", "--root 9", "-D ranks=9 --topology dgx1"]
    {
        assert_eq!(msccl(root(), &format!("view gather {wrong}")).status, 2, "{wrong}");
    }
}

#[test]
fn every_rejected_schedule_gets_a_page_with_its_faults() {
    let cases = ["tests/diagnostics/cases", "tests/formats/reader", "tests/language/diagnostics"];
    let files =
        cases.into_iter().flat_map(|folder| std::fs::read_dir(root().join(folder)).unwrap());
    let mut rejected = 0;
    for path in files.map(|file| file.unwrap().path()) {
        let name = path.strip_prefix(root()).unwrap().to_str().unwrap();
        if name.ends_with(".snap") || name.contains("endless") || path.is_dir() {
            continue;
        }
        let run = msccl(root(), &format!("view {name}"));
        let page = data_of(&run.stdout);
        assert_eq!(run.status, i32::from(page["rejected"] == true), "{name}: {}", run.stderr);
        for fault in page["faults"].as_array().unwrap() {
            assert!(run.stderr.contains(fault["code"].as_str().unwrap()), "{name}");
        }
        rejected += run.status;
    }
    assert!(rejected > 50);
}

#[test]
fn a_page_past_the_limit_is_refused() {
    let run = msccl(root(), "view alltoall_direct -D ranks=360");
    assert!(run.status == 2 && run.stderr.contains("250000 steps"), "{}", run.stderr);
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        let script = printed(root(), &format!("completions {shell}"));
        assert!(["simulate", "no-optimize"].iter().all(|word| script.contains(word)), "{shell}");
    }
    assert_eq!(msccl(root(), "completions ksh").status, 2);
}
