//! The files that the advice writes, judged by what selection then does with them.

use super::{entry, folder_of, job_of, record, uneven};
use crate::{json, printed};
use msccl::{AdviceOptions, Job, Machine};
use serde_json::{Value, json};

/// The JSON of `advise -o`, and the folder.
fn advised(job: &tempfile::TempDir, topology: &str) -> (Value, String) {
    let folder = job.path().join("schedules").display().to_string();
    (
        json(&[], &format!("advise {} --topology {topology} -o {folder}", job.path().display())),
        folder,
    )
}

#[test]
fn a_job_with_the_folder_runs_what_was_predicted_and_nothing_else_changes() {
    let job = job_of((8, 1), |_| {
        let mut named = entry("allgather", 128 << 20, 1, [(700, 1)]);
        named["named"] = json!(true);
        vec![
            entry("allgather", 64 << 20, 10, [(900, 1)]),
            named,
            entry("allgather", 64, 10, [(9, 1)]),
        ]
    });
    let (advice, folder) = advised(&job, "dgx1");
    let [large, named, small] = &advice["entries"].as_array().unwrap()[..] else {
        panic!("{advice}")
    };
    let simulated = |folder, size| {
        json(
            &[("MSCCL_ALGO_DIR", folder)],
            &format!("simulate allgather --topology dgx1 --bytes {size}"),
        )
    };
    let (before, after) = (simulated("", "64M"), simulated(&folder, "64M"));
    assert_eq!(
        (&large["selected"], &large["predicted_us"]),
        (&before["algorithm"], &before["time_us"])
    );
    assert_eq!(large["bound_us"], before["bandwidth_bound_us"]);
    assert_eq!(
        (&after["algorithm"], &after["time_us"]),
        (&json!("allgather_1x8_64M"), &large["best"]["time_us"])
    );
    assert_eq!(large["best"]["file"], "allgather_1x8_64M.msccl");
    assert!(
        large["gain"].as_f64().unwrap() > 1.3 && advice["saved_share"].as_f64().unwrap() > 0.2,
        "{advice}"
    );
    for (entry, size) in [(named, "128M"), (small, "64")] {
        assert_eq!((&entry["gain"], &entry["best"]["file"]), (&json!(1.0), &Value::Null));
        assert_eq!(simulated(&folder, size)["algorithm"], entry["selected"]);
    }
}

#[test]
fn the_command_prints_the_line_to_use_and_keeps_schedules_out_of_the_record() {
    let job = job_of((4, 1), |_| vec![entry("broadcast", 64 << 20, 10, [(900, 1)])]);
    let (record, topology) = (job.path().display(), "--topology dgx1");
    let text = printed(&[], &format!("advise {record} {topology} -o {record}/it's"));
    assert!(text.ends_with(&format!("MSCCL_ALGO_DIR='{record}/it'\\''s'\n")), "{text}");
    assert!(job.path().join("it's/broadcast_root0_1x4_64M.msccl").is_file());

    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_msccl"));
    let refused = command.arg("advise").arg(job.path()).arg("-o").arg(job.path()).output().unwrap();
    assert_eq!(refused.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&refused.stderr).contains("0.json` for a schedule"));
}

#[test]
fn the_limits_on_blocks_and_the_variables_for_gpu_direct_count() {
    let job = job_of((4, 2), |_| vec![entry("allgather", 64 << 20, 1, [])]);
    let advise = format!("advise {} --topology dgx-h100 --time-limit 1", job.path().display());
    let predicted_us = |variables: &[(&str, &str)]| {
        let advised_us = json(variables, &advise)["entries"][0]["predicted_us"].as_f64().unwrap();
        let simulate = "simulate allgather --topology dgx-h100:2 --group 0,1,8,9 --bytes 64M";
        let simulated_us = json(variables, simulate)["time_us"].as_f64().unwrap();
        assert!((advised_us / simulated_us - 1.0).abs() < 1e-12, "{variables:?}");
        advised_us
    };
    let unlimited_us = predicted_us(&[]);
    for variable in [("NCCL_MAX_CTAS", "2"), ("NCCL_NET_GDR_LEVEL", "LOC")] {
        assert!(predicted_us(&[variable]) > 1.1 * unlimited_us, "{variable:?}");
    }
}

#[test]
fn a_recorded_machine_has_the_ranks_on_their_gpus() {
    let description = Machine::find("dgx1").unwrap().to_toml().unwrap();
    let time_us = |gpus: [usize; 2]| {
        let mut first = record("c0ffee00", 0, (2, 1), vec![entry("allgather", 64 << 20, 1, [])]);
        first["machine"]["topology"] = json!({"description": description, "gpus": gpus});
        let second = record("c0ffee00", 1, (2, 1), vec![]);
        let advice = Job::open([folder_of([second, first])])
            .unwrap()
            .advise(&AdviceOptions::default())
            .unwrap();
        advice.entries[0].predicted_us.unwrap()
    };
    for gpus in [[0, 1], [3, 0], [5, 0]] {
        let group = format!("{},{}", gpus[0].min(gpus[1]), gpus[0].max(gpus[1]));
        let simulated =
            json(&[], &format!("simulate allgather --topology dgx1 --group {group} --bytes 64M"));
        let simulated_us = simulated["time_us"].as_f64().unwrap();
        assert!((time_us(gpus) / simulated_us - 1.0).abs() < 1e-12, "{gpus:?}");
    }
}

#[test]
fn uneven_calls_get_the_routes_that_suit_their_samples() {
    // No rank receives more than another, so the relays that selection expects to need are detours.
    let shares = |rank: usize| {
        (0..16).map(move |to| u64::from([1, 8].contains(&((to + 16 - rank) % 16))) << 21)
    };
    let job = job_of((16, 2), |rank| vec![uneven(&[1], shares(rank))]);
    // They cost much only where all data passes through host memory.
    let machines = tempfile::tempdir().unwrap();
    let staged = machines.path().join("staged.toml").display().to_string();
    let preset = include_str!("../../../topology/src/presets/dgx-h100.toml");
    std::fs::write(&staged, preset.replace("gpu_direct = true", "")).unwrap();
    let (advice, folder) = advised(&job, &staged);
    let line =
        format!("simulate alltoallv --topology {staged}:2 --counts {}", job.path().display());
    let [before, after] =
        ["", &folder].map(|it| json(&[("MSCCL_ALGO_DIR", it)], &line)["results"][0].clone());
    let entry = &advice["entries"][0];
    assert_eq!(
        (&entry["predicted_us"], &entry["best"]["time_us"]),
        (&before["time_us"], &after["time_us"])
    );
    assert_eq!(
        (&entry["best"]["algorithm"], &after["algorithm"]),
        (&json!("alltoall_direct"), &json!("alltoall_2x8_4M"))
    );
    // Nine shares of 2 MiB leave a host, through 8 NICs that reach 48 GB/s.
    assert!((entry["bound_us"].as_f64().unwrap() - 9.0 * 2097.152 / 384.0).abs() < 1e-6, "{entry}");

    let beside_even = job_of((16, 2), |rank| {
        vec![uneven(&[1], shares(rank)), super::entry("alltoall", 4 << 20, 1, [(1, 1)])]
    });
    let line = format!("advise {} --topology {staged} --top 1", beside_even.path().display());
    let advice = json(&[], &line);
    assert!(
        advice["entries"][0]["best"]["file"].is_null()
            && advice["notes"][0].as_str().unwrap().contains("gets no file"),
        "{advice}"
    );
}
