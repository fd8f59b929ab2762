//! Every protocol's routine must fit the registers that two resident blocks leave it. On NVIDIA GPUs
//! only LL's plain sums must, whose latency is the least; the others may spill a few words.

use crate::Machine;
use msccl_kernels::DataType;
use std::process::Command;

const NVIDIA_SPILLED_BYTES: u64 = 128;

/// LLVM can reserve a few bytes of stack that nothing touches, so on AMD the code decides.
fn amd_code_uses_stack(machine: &Machine) -> bool {
    let mut objdump = Command::new("llvm-objdump-22");
    let listing = objdump.arg("--disassemble").arg(machine.path("out")).output().unwrap().stdout;
    let listing = String::from_utf8(listing).unwrap();
    assert!(listing.contains("global_load_"), "{listing}");
    ["scratch_", "buffer_load_", "buffer_store_"].iter().any(|it| listing.contains(it))
}

/// MSCCL_ALL_KERNELS widens the check from `pairs` to every type and op.
fn assert_no_spills(arch: &str, compiler: &str, pairs: &[&str]) {
    assert_no_spills_on(&Machine::new(), arch, compiler, pairs);
}

fn assert_no_spills_on(machine: &Machine, arch: &str, compiler: &str, pairs: &[&str]) {
    let ops = ["sum", "prod", "max", "min", "avg", "mulsum"];
    let pairs: Vec<_> = match std::env::var_os("MSCCL_ALL_KERNELS") {
        Some(_) => DataType::ALL.iter().flat_map(|it| ops.map(|op| format!("{it} {op}"))).collect(),
        None => pairs.iter().map(|it| it.to_string()).collect(),
    };
    for pair in pairs {
        let options = pair.replace(' ', " --op ");
        let report = machine.json(&format!("kernel --arch {arch} --dtype {options} -o out"));
        assert!(report["compiler"].as_str().unwrap().starts_with(compiler), "{report:#}");
        let routines = report["modules"][0]["routines"].as_array().unwrap();
        for protocol in ["msccl_ll", "msccl_ll128", "msccl_simple"] {
            let usage = routines.iter().find(|it| it["routine"] == protocol).unwrap();
            assert!(usage["registers"].as_u64().unwrap() > 16, "{usage}");
        }
        for usage in routines {
            let is_narrow =
                pair.split(' ').any(|it| it.parse().is_ok_and(DataType::is_narrow_float));
            let is_ll = usage["routine"] == "msccl_short_ll"
                || (usage["routine"] == "msccl_ll" && !is_narrow);
            let quickest = is_ll && pair.ends_with(" sum");
            let exempt = arch.starts_with("sm") && !quickest;
            let allowed = if exempt { NVIDIA_SPILLED_BYTES } else { 0 };
            assert!(usage["spilled_bytes"].as_u64().unwrap() <= allowed, "{pair}: {usage}");
            if arch.starts_with("sm") {
                assert!(usage["stack_bytes"].as_u64().unwrap() <= allowed, "{pair}: {usage}");
            }
        }
        assert!(!(arch.starts_with("gfx") && amd_code_uses_stack(machine)), "{report:#}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn sm_90() {
    assert_no_spills("sm_90", "NVRTC", &["u8 sum", "f32 sum", "bf16 sum", "bf16 avg"]);
}

#[test]
#[ignore = "needs NVRTC, clang and lld"]
fn a_job_that_is_recorded() {
    let machine = Machine::new().with("MSCCL_RECORD", "record");
    assert_no_spills_on(&machine, "gfx942", "clang", &["f32 sum"]);
    assert_no_spills_on(&machine, "sm_90", "NVRTC", &["f32 sum"]);
}

#[test]
#[ignore = "needs clang and lld"]
fn gfx90a() {
    assert_no_spills("gfx90a", "clang", &["f32 sum"]);
}

#[test]
#[ignore = "needs clang and lld"]
fn gfx942() {
    assert_no_spills("gfx942", "clang", &["u8 sum"]);
}

#[test]
#[ignore = "needs clang and lld"]
fn gfx950() {
    assert_no_spills("gfx950", "clang", &["bf16 avg"]);
}

#[test]
#[ignore = "needs clang and lld"]
fn gfx1100() {
    assert_no_spills("gfx1100", "clang", &["f16 sum"]);
}

#[test]
#[ignore = "needs clang and lld"]
fn gfx1201() {
    assert_no_spills("gfx1201", "clang", &["u8 sum"]);
}

/// Sends, uneven calls and dispatch are only in the module that every communicator loads.
fn assert_general_module_compiles(arch: &str) {
    let report = Machine::new().json(&format!("kernel --arch {arch} --dtype u8"));
    let routines = report["modules"][1]["routines"].as_array().unwrap();
    let sends = routines.iter().find(|it| it["routine"] == "msccl_sends").unwrap();
    assert!(sends["registers"].as_u64().unwrap() > 16, "{report:#}");
}

#[test]
#[ignore = "needs clang and lld"]
fn the_general_module_for_gfx942() {
    assert_general_module_compiles("gfx942");
}

/// A kernel takes long to compile, so `.ci/kernels` leaves these out.
#[test]
#[ignore = "needs clang and lld, and some minutes"]
fn the_other_amd_targets() {
    for arch in ["gfx906", "gfx908", "gfx1030", "gfx1101", "gfx1102", "gfx1151", "gfx1200"] {
        assert_no_spills(arch, "clang", &["f32 sum"]);
        assert_general_module_compiles(arch);
    }
}

#[test]
#[ignore = "needs hipRTC"]
fn gfx942_through_hiprtc() {
    assert_no_spills("gfx942", "hipRTC", &["f32 sum"]);
}
