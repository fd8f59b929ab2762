//! `msccl topology`, `msccl check --strict`, topology files of earlier releases, and the choice of
//! NVIDIA's libraries.

mod libraries;
mod stand_in;

use serde_json::{Value, json};
use std::process::Command;
use tempfile::TempDir;

/// Hides any GPU that the machine under the tests may have.
const NO_GPUS: [(&str, &str); 2] = [("CUDA_VISIBLE_DEVICES", ""), ("ROCR_VISIBLE_DEVICES", "")];

/// The exit status, standard output and standard error.
fn msccl(variables: &[(&str, &str)], line: &str) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_msccl"));
    command.args(line.split(' ')).env_clear().envs(variables.iter().copied());
    let output =
        command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests")).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (output.status.code().unwrap(), stdout, stderr)
}

fn report(variables: &[(&str, &str)], line: &str) -> Value {
    let (status, stdout, stderr) = msccl(variables, &format!("{line} --json"));
    assert_eq!(status, 0, "{stderr}");
    serde_json::from_str(&stdout).unwrap()
}

#[track_caller]
fn assert_fails(variables: &[(&str, &str)], line: &str, status: i32, complaint: &str) {
    let (found, _, stderr) = msccl(variables, line);
    assert!(found == status && stderr.contains(complaint), "status {found}: {stderr}");
}

#[test]
fn the_manual_shows_the_true_matrix() {
    let command = "$ msccl topology tests/selection/data/nccl-dump.xml\n";
    let shown = include_str!("../../docs/internals/topology.md").split(command).nth(1).unwrap();
    let (status, stdout, stderr) = msccl(&[], "topology selection/data/nccl-dump.xml");
    let printed = (stderr + &stdout).replace("selection/", "tests/selection/");
    assert_eq!((status, &*printed), (0, shown.split("```").next().unwrap()));
}

#[test]
fn json_counts_the_whole_cluster_and_has_the_paths_of_a_host() {
    let cluster = report(&[], "topology dgx1:3");
    assert_eq!([&cluster["nodes"], &cluster["gpus"], &cluster["nics"]], [3, 24, 12]);
    assert_eq!(cluster["paths"].as_array().unwrap().len(), 8 * (7 + 4));
    let path = json!({"from": "node0/gpu0", "to": "node0/gpu3", "kind": "NVL", "gb_per_s": 50.0, "latency_us": 0.7});
    assert_eq!(cluster["paths"][2], path);
}

#[test]
fn the_variable_replaces_detection_and_an_argument_replaces_both() {
    let variables = [("MSCCL_TOPOLOGY", "mi250:2")];
    assert_eq!(report(&variables, "topology")["gpus"], 32);
    assert_eq!(report(&variables, "topology pcie")["gpus"], 8);
    assert_fails(
        &[("MSCCL_TOPOLOGY", "dgx2")],
        "topology",
        2,
        "MSCCL_TOPOLOGY `dgx2`: cannot read",
    );
}

#[test]
fn a_machine_without_a_gpu_is_shown_but_not_written() {
    let bare = report(&[NO_GPUS[0], NO_GPUS[1], ("NCCL_TOPO_FILE", "absent.xml")], "topology");
    assert_eq!(
        (&bare["gpus"], &bare["nics"]),
        (&json!(0), &json!(bare["parts"].as_array().unwrap().len()))
    );
    assert!(bare["notes"].to_string().contains("ignored NCCL_TOPO_FILE `absent.xml`"));
    assert!(msccl(&NO_GPUS, "topology").1.starts_with("this machine: no GPU"));
    let folder = TempDir::new().unwrap();
    assert_fails(&NO_GPUS, &format!("topology -o {}/a.toml", folder.path().display()), 2, "no GPU");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_written_machine_predicts_what_its_source_does() {
    let folder = TempDir::new().unwrap();
    let (source, written) = ("selection/data/nccl-dump.xml:2", folder.path().join("a.toml"));
    let written = written.to_str().unwrap();
    assert_eq!(msccl(&[], &format!("topology {source} -o {written}")).0, 0);
    let time = |name| {
        report(&[], &format!("simulate alltoall_direct --bytes 6M --topology {name}"))["time_us"]
            .as_f64()
    };
    assert_eq!(time(written).unwrap(), time(source).unwrap());
}

#[test]
fn strict_makes_a_missing_path_an_error() {
    assert_fails(
        &[],
        "check allreduce_ring --topology dgx1 --strict",
        1,
        "ranks 0 and 7 have no direct path",
    );
    let verdicts = msccl(&[], "check allreduce_ring --topology dgx1 --strict --json").1;
    let verdict = &serde_json::from_str::<Value>(&verdicts).unwrap()[0];
    assert_eq!(
        (&verdict["ok"], &verdict["diagnostics"][0]["severity"]),
        (&json!(false), &json!("error"))
    );
    assert_eq!(msccl(&[], "check allreduce_ring --topology dgx-b200 --strict").0, 0);
    assert_fails(&[], "check allreduce_ring --strict", 2, "--topology");
}

#[test]
fn a_schedule_in_another_tools_json_is_named() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("a.json");
    for (text, format) in [
        (r#"{"name": "a", "collective": "allreduce", "protocol": "LL", "gpus": []}"#, "MSCCL++"),
        (r#"{"msccl_type": "algorithm", "name": "a", "steps": []}"#, "msccl ncclize"),
    ] {
        std::fs::write(&path, text).unwrap();
        assert_fails(&[], &format!("check {}", path.display()), 1, format);
    }
}

#[test]
fn a_description_of_version_1_reads_as_it_did() {
    let machine = report(&[], "topology machine/version-1.toml");
    assert_eq!([&machine["nodes"], &machine["gpus"], &machine["ranks"]], [2, 8, 16]);
    let paths = machine["paths"].as_array().unwrap()[..5].iter();
    let paths: Vec<_> =
        paths.map(|it| format!("{} {}", it["gb_per_s"], it["latency_us"])).collect();
    assert_eq!(paths, ["50.0 0.7", "40.0 0.7", "20.0 1.5", "20.0 0.75", "20.0 1.25"]);

    let call = report(
        &[],
        "simulate allgather_direct --topology machine/version-1.toml --bytes 16M --protocol Simple",
    );
    assert_eq!(call["latency_bound_us"], 12.5);
    let warnings =
        msccl(&[], "check allreduce_ring --topology machine/version-1.toml -D ranks=8").2;
    assert!(
        warnings.contains("ranks 0 and 7 have no direct path") && warnings.contains("node0/cpu")
    );
}

#[test]
fn predictions_take_nvlink_between_trays_unless_a_variable_forbids_it() {
    assert_eq!(report(&[], "topology nvl72:20")["nvlink_domains"], json!([18, 2]));
    let time_us = |variables: &[(&str, &str)], machine: &str| {
        let line =
            format!("simulate allreduce_allpairs -Dranks=8 --bytes 64M --topology {machine}");
        report(variables, &format!("{line} --form staged"))["time_us"].as_f64().unwrap()
    };
    // Two trays have the GPUs and the NVLinks of one DGX B200.
    let (trays, one_host) = (time_us(&[], "nvl72:2"), time_us(&[], "dgx-b200"));
    assert!((trays / one_host - 1.0).abs() < 0.01, "{trays} against {one_host}");
    assert!(time_us(&[("NCCL_MNNVL_ENABLE", "0")], "nvl72:2") > 3.0 * trays);
}
