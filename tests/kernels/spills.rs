//! Every protocol's routine must fit the registers that two resident blocks leave it.

use crate::Machine;

/// MSCCL_ALL_KERNELS widens the check from `pairs` to every type and op.
fn assert_no_spills(arch: &str, compiler: &str, pairs: &[&str]) {
    let machine = Machine::new();
    let commands: Vec<_> = match std::env::var_os("MSCCL_ALL_KERNELS") {
        Some(_) => vec!["--dtype all --op all".into()],
        None => {
            pairs.iter().map(|it| format!("--dtype {} -o out", it.replace(' ', " --op "))).collect()
        }
    };
    let mut spills = Vec::new();
    for options in commands {
        let report = machine.json(&format!("kernel --arch {arch} {options}"));
        assert!(report["compiler"].as_str().unwrap().starts_with(compiler), "{report:#}");
        for module in report["modules"].as_array().unwrap() {
            let routines = module["routines"].as_array().unwrap();
            for protocol in ["msccl_ll", "msccl_ll128", "msccl_simple"] {
                let usage = routines.iter().find(|it| it["routine"] == protocol).unwrap();
                assert!(usage["registers"].as_u64().unwrap() > 16, "{usage}");
            }
            let spilling =
                routines.iter().filter(|it| it["spilled_bytes"] != 0 || it["stack_bytes"] != 0);
            spills.extend(spilling.map(|it| format!("{} {}: {it}", module["dtype"], module["op"])));
        }
    }
    assert!(spills.is_empty(), "on {arch}:\n{}", spills.join("\n"));
}

#[test]
#[ignore = "needs NVRTC"]
fn sm_90() {
    assert_no_spills("sm_90", "NVRTC", &["u8 sum", "f32 sum", "bf16 avg"]);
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
#[ignore = "needs hipRTC"]
fn gfx942_through_hiprtc() {
    assert_no_spills("gfx942", "hipRTC", &["f32 sum"]);
}
