//! `msccl synth`, and what the other commands make of its output.

use serde_json::Value;
use std::process::{Command, Output};

const DAMAGED_TORUS: &str = r#"gpus = 9
link = [{ torus = [3, 3], gb_per_s = 25, latency_us = 0.7 }]
dead = [{ between = ["gpu0", "gpu1"] }]"#;
/// Two GPUs under one CPU, and four under the other.
const UNEVEN_PAIRS: &str = r#"gpus = 6
switches = ["s0", "s1", "s2"]
cpus = ["c0", "c1"]
link = [
    { between = ["gpu*", "s*"], gb_per_s = 15.75, latency_us = 0.3 },
    { between = ["s*", "c0 c1 c1"], gb_per_s = 15.75, latency_us = 0.3 },
    { between = ["c0", "c1"], gb_per_s = 9, latency_us = 0.5 },
]"#;
const COLLECTIVES: [&str; 6] =
    ["allgather", "reducescatter", "allreduce", "alltoall", "broadcast", "reduce"];

/// A working folder that holds `torus.toml`.
struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Folder(tempfile::tempdir().unwrap());
        folder.write("torus.toml", DAMAGED_TORUS);
        folder
    }

    fn write(&self, name: &str, text: &str) {
        std::fs::write(self.0.path().join(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    /// Runs a command line whose words hold no spaces.
    fn msccl(&self, line: &str, variables: &[(&str, &str)]) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_msccl"));
        command.args(line.split(' ')).current_dir(&self.0).envs(variables.iter().copied());
        command.output().unwrap()
    }

    fn succeed(&self, line: &str, variables: &[(&str, &str)]) -> String {
        let run = self.msccl(line, variables);
        assert!(run.status.success(), "{line}: {}", String::from_utf8_lossy(&run.stderr));
        String::from_utf8(run.stdout).unwrap()
    }

    fn json(&self, line: &str, variables: &[(&str, &str)]) -> Value {
        serde_json::from_str(&self.succeed(&format!("{line} --json"), variables)).unwrap()
    }
}

/// Runs the schedule for large calls of each collective, with sizes that do not divide into its chunks.
fn assert_right_data(topology: &str, backend: &str, runs: &[&str]) {
    let folder = Folder::new();
    for collective in COLLECTIVES {
        let report = folder
            .json(&format!("synth {collective} --topology {topology} --bytes 1G -o s.msccl"), &[]);
        assert!(report["builtin"].is_null(), "{report}");
        for options in runs {
            let report = folder.json(&format!("run s.msccl --backend {backend} {options}"), &[]);
            assert!(
                report["wrong"] == 0 && report["checked"].as_u64() > Some(0),
                "{collective} {options}: {report}"
            );
        }
    }
}

const CPU_RUNS: [&str; 3] = [
    "--bytes 2880288 --form staged",
    "--bytes 2880288 --form direct --in-place",
    "--bytes 3744 --form written",
];

#[test]
fn the_dgx1s_schedules_give_the_right_data_on_the_cpu() {
    assert_right_data("dgx1", "cpu", &CPU_RUNS);
}

#[test]
fn a_damaged_toruss_schedules_give_the_right_data_on_the_cpu() {
    assert_right_data("torus.toml", "cpu", &CPU_RUNS);
}

#[test]
#[ignore = "needs a GPU"]
fn the_dgx1s_schedules_give_the_right_data_on_a_gpu() {
    let runs = [
        "--bytes 3744 --form staged --protocol LL",
        "--bytes 2880288 --form staged --protocol LL128 --in-place",
        "--bytes 100000032 --form staged --protocol Simple",
        "--bytes 100000032 --form direct",
    ];
    assert_right_data("dgx1", "cuda", &runs);
}

#[test]
fn the_report_is_the_simulators_and_the_source_converts() {
    let folder = Folder::new();
    let call = "--topology torus.toml --bytes 64M";
    let report = folder.json(&format!("synth allgather {call} -o s.msccl"), &[]);
    let simulated = folder.json(&format!("simulate s.msccl {call}"), &[]);
    assert_eq!((&report["time_us"], &report["gap"]), (&simulated["time_us"], &simulated["gap"]));
    assert_eq!(report["lower_bound_us"], simulated["bandwidth_bound_us"]);

    let own = folder.json(&format!("simulate allgather {call}"), &[]);
    assert_eq!(report["best_builtin_us"], own["time_us"]);

    folder.succeed("check s.msccl --topology torus.toml --strict", &[]);
    folder.succeed("compile s.msccl --target rccl -o s.xml", &[]);
    folder.succeed("check s.xml --topology torus.toml --strict", &[]);
}

#[test]
fn the_baseline_is_what_the_library_would_run_and_the_file_is_no_slower() {
    let folder = Folder::new();
    folder.write("pairs.toml", UNEVEN_PAIRS);
    for call in
        ["alltoall --topology dgx1 --bytes 1G", "allreduce --topology pairs.toml --bytes 4M"]
    {
        let time = |report: &Value, key: &str| report[key].as_f64().unwrap();
        let own = folder.json(&format!("simulate {call}"), &[]);
        let report = folder.json(&format!("synth {call} -o s.msccl"), &[]);
        let with_file = folder.json(&format!("simulate {call}"), &[("MSCCL_XML_FILES", "s.msccl")]);
        assert!(report["best_builtin"].as_str().unwrap().contains('('), "{report}");
        assert!(time(&report, "best_builtin_us") <= 1.001 * time(&own, "time_us"), "{call}");
        assert!(time(&with_file, "time_us") <= 1.001 * time(&own, "time_us"), "{call}");
        folder.succeed("fmt --check s.msccl", &[]);
    }
}

#[test]
fn a_file_serves_only_groups_of_the_shape_that_it_was_made_for() {
    let folder = Folder::new();
    let call = |group| format!("allgather --topology dgx-h100:4 --group {group} --bytes 1M");
    let (spread, packed) = (call("0-31/8"), call("0,1,8-9"));
    let report = folder.json(&format!("synth {spread} -o s.msccl"), &[]);
    let vars = [("MSCCL_XML_FILES", "s.msccl")];
    assert_eq!(folder.json(&format!("select {spread}"), &vars)["source"], "s.msccl");
    assert_eq!(folder.json(&format!("simulate {spread}"), &vars)["time_us"], report["time_us"]);
    let refusal = folder.succeed(&format!("select {packed}"), &vars);
    assert!(refusal.contains("it is for 4 nodes, not 2"), "{refusal}");
    folder.succeed("run s.msccl --backend cpu", &[]);
    for (group, cause) in [("0-32", "0 to 31"), ("3,1", "must rise"), ("0-8/0", "such as")] {
        let run = folder.msccl(&format!("select {}", call(group)), &[]);
        let message = String::from_utf8_lossy(&run.stderr);
        assert!(run.status.code() == Some(2) && message.contains(cause), "{group}: {message}");
    }
}

#[test]
fn a_stored_plan_keeps_its_stages() {
    let folder = Folder::new();
    folder.succeed("synth broadcast --root 4 --topology torus.toml --bytes 1G -o s.msccl", &[]);
    folder.succeed("compile s.msccl -o s.json", &[]);
    let staged = |file: &str| folder.succeed(&format!("compile {file} --form staged"), &[]);
    assert!(staged("s.msccl").contains("\nstages "));
    assert_eq!(staged("s.msccl"), staged("s.json"));
}

#[test]
fn this_machine_gives_the_same_bytes_as_its_description() {
    let folder = Folder::new();
    let text =
        folder.succeed("synth allreduce --bytes 16M -o one.msccl --topology torus.toml", &[]);
    for word in ["predicted time", "lower bound", "gap", "best built-in"] {
        assert!(text.contains(word), "{text}");
    }
    folder
        .succeed("synth allreduce --bytes 16M -o other.msccl", &[("MSCCL_TOPOLOGY", "torus.toml")]);
    assert_eq!(folder.read("one.msccl"), folder.read("other.msccl"));
}

#[test]
fn a_range_of_sizes_fills_a_folder_that_selection_loads() {
    let folder = Folder::new();
    let report = folder.json("synth allgather --topology dgx1 --bytes 1K..256M -o out", &[]);
    let mut rows: Vec<_> = report["results"].as_array().unwrap().iter().collect();
    rows.dedup_by_key(|row| &row["file"]);
    assert!(rows.len() > 1, "{report}");
    let mut next = 1 << 10;
    for row in rows {
        assert_eq!(row["min_bytes"], next);
        next = row["max_bytes"].as_u64().unwrap() + 1;
        for bytes in [&row["min_bytes"], &row["max_bytes"]] {
            let select = format!("select allgather --ranks 8 --bytes {bytes}");
            assert_eq!(folder.json(&select, &[("MSCCL_ALGO_DIR", "out")])["source"], row["file"]);
        }
    }
    assert_eq!(next, (256 << 20) + 1);

    let again = folder.msccl("synth allgather --topology dgx1 --bytes 2K,4K -o out", &[]);
    assert!(
        String::from_utf8_lossy(&again.stderr)
            .contains("allgather_synth_1K.msccl` is from an earlier run")
    );
}

#[test]
fn bad_requests_are_refused_and_write_nothing() {
    let folder = Folder::new();
    folder.write(
        "apart.toml",
        "gpus = 4\nlink = [{ between = [\"gpu0 gpu2\", \"gpu1 gpu3\"], gb_per_s = 1, latency_us = 1 }]",
    );
    for (request, cause) in [
        ("allgather --topology apart.toml --bytes 1M", "gpu2"),
        ("gather --topology dgx1 --bytes 1M", "the collectives that can are allgather"),
        ("allgather --topology dgx1 --bytes 1M --root 1", "allgather has none"),
        ("reduce --topology dgx1 --bytes 1M --root 8", "has 8 ranks"),
        ("allgather --topology torus.toml --bytes 1M --max-hops 1", "2 hops apart"),
        ("allgather --topology dgx1 --bytes 1M --max-chunks 0", "--max-chunks"),
        ("allgather --topology dgx1 --bytes 1M --time-limit soon", "not a number of seconds"),
        ("allgather --topology dgx1 --bytes 1K..1M", "need a folder"),
    ] {
        let run = folder.msccl(&format!("synth {request} -o s.msccl"), &[]);
        let message = String::from_utf8_lossy(&run.stderr);
        assert!(run.status.code() == Some(2) && message.contains(cause), "{request}: {message}");
        assert!(!folder.0.path().join("s.msccl").exists());
    }
    let run = folder.msccl("synth allgather --topology torus.toml --bytes 1M -o torus.toml", &[]);
    assert_eq!((run.status.code(), &*folder.read("torus.toml")), (Some(2), DAMAGED_TORUS));
}
