//! The command and the library on AMD GPUs, over the stand-in HIP runtime that `.ci/hip` builds.

use crate::doctor::finding;
use crate::sweep::{assert_passes, starts};
use crate::{Machine, built_library};
use std::process::Command;

const SUM: &str = "run allreduce_allpairs -Dranks=2 --bytes 5000";
const NEEDS_DIRECT: &str = "the direct form needs";

/// Two GPUs, with xGMI between them if the topology has it.
fn posing_as(topology: &str, arch: &str) -> Machine {
    Machine::posing_as(topology).with("STAND_IN_ARCH", arch).with("CUDA_VISIBLE_DEVICES", "0,1")
}

fn mi300x() -> Machine {
    posing_as("mi300x", "gfx942:sramecc+:xnack-")
}

#[test]
#[ignore = "needs the stand-in HIP runtime"]
fn the_doctor_passes_on_mi300x_in_every_form_and_protocol() {
    let report = assert_passes(&mi300x(), "");
    assert_eq!(finding(&report, "hip", "driver"), (true, "HIP 7.0"));
    assert_eq!(finding(&report, "hip", "GPU 1"), (true, "Stand-in (gfx942)"));
    assert_eq!(report["auto"], "hip");
    crate::sweep::assert_covers_an_ideal_path(&report);
}

#[test]
#[ignore = "needs the stand-in HIP runtime"]
fn a_failed_export_leads_to_host_memory_and_names_its_likely_cause() {
    let report = assert_passes(&mi300x().with("STAND_IN_NO_IPC", 1), "");
    let [threads, _, _, processes, _, _] = &starts(&report)[..] else { panic!("{report:#}") };
    assert!(
        threads.contains("peer access") && processes.ends_with("1 by host memory"),
        "{report:#}"
    );
    let log = report["stages"][1]["log"].as_str().unwrap();
    let warning = "so host memory is used: hipIpcGetMemHandle failed with hipErrorInvalidValue";
    assert!(log.contains(warning) && log.contains("HSA_ENABLE_IPC_MODE_LEGACY is unset"), "{log}");
}

#[test]
#[ignore = "needs the stand-in HIP runtime"]
fn the_direct_form_runs_only_between_the_newest_gpus_over_xgmi_and_has_a_switch() {
    let direct = format!("{SUM} --form direct");
    let on_pcie = posing_as("pcie", "gfx942").with("STAND_IN_PCIE_PEERS", 1);
    assert!(mi300x().printed(&direct).contains("in the direct form"));
    for machine in [mi300x().with("MSCCL_XGMI_DIRECT", 0), posing_as("mi250", "gfx90a"), on_pcie] {
        machine.assert_fails(&direct, 1, NEEDS_DIRECT);
    }
    mi300x().with("MSCCL_XGMI_DIRECT", "off").assert_fails(SUM, 1, "`off` is not valid");
}

#[test]
#[ignore = "needs the stand-in HIP runtime"]
fn what_select_chooses_for_mi300x_runs_there() {
    let machine = Machine::posing_as("mi300x");
    let chosen = machine.json("select allreduce --topology mi300x --ranks 8 --bytes 64M");
    let [algorithm, form] = ["algorithm", "form"].map(|it| chosen[it].as_str().unwrap());
    assert_eq!(form, "direct");
    let ran = machine.printed(&format!("run {algorithm} -Dranks=8 --form {form} --bytes 4K"));
    assert!(ran.contains("right\nran on Stand-in in the direct form"), "{ran}");
}

#[test]
#[ignore = "needs the stand-in HIP runtime"]
fn an_unknown_gpu_is_refused() {
    let old = posing_as("pcie", "gfx900").run("doctor");
    assert!(old.stdout.contains("the kernel is not for `gfx900`"), "{}", old.stdout);
    assert_eq!((old.status, old.stderr.trim()), (1, "error: 2 of 2 GPUs cannot be used"));
}

#[test]
#[ignore = "needs the stand-in HIP runtime"]
fn the_library_stands_in_for_rccl_and_spares_the_last_error() {
    let (library, rocm) = (built_library("librccl.so"), std::env::var("ROCM_PATH").unwrap());
    let machine = mi300x().with("LD_PRELOAD", library.display());
    let mut compiler = Command::new("c++");
    compiler.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hip_runtime/rccl_user.cc"));
    compiler
        .arg(library)
        .args([format!("{rocm}/lib/libamdhip64.so.7"), format!("-Wl,-rpath,{rocm}/lib")]);
    compiler.args(["-std=c++17", "-w", "-D__HIP_PLATFORM_AMD__", "-pthread", "-o", "user"]);
    assert!(compiler.current_dir(&machine.home).status().unwrap().success());
    let program = std::fs::read(machine.path("user")).unwrap();
    assert!(program.split(|&byte| byte == 0).any(|name| name == b"librccl.so.1"));

    let ended = machine.program(machine.path("user")).output().unwrap();
    let [printed, log] = [ended.stdout, ended.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(ended.status.success(), "{log}");
    assert_eq!(["GPU 0 has 41", "GPU 1 has 41"].map(|it| printed.matches(it).count()), [3, 3]);
}
