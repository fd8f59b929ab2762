use crate::Machine;
use serde_json::Value;

/// Whether it was found, and the detail.
pub fn finding<'a>(report: &'a Value, backend: &str, item: &str) -> (bool, &'a str) {
    let findings = report["findings"].as_array().unwrap();
    let found = findings.iter().find(|it| it["backend"] == backend && it["item"] == item);
    let found = found.unwrap_or_else(|| panic!("no {backend} {item} in {report:#}"));
    (found["found"] == true, found["detail"].as_str().unwrap())
}

fn without_gpus(machine: Machine) -> Machine {
    machine.with("CUDA_VISIBLE_DEVICES", -1).with("HIP_VISIBLE_DEVICES", -1)
}

#[test]
fn a_machine_without_gpus_is_healthy() {
    let machine = without_gpus(Machine::new());
    let report = machine.json("doctor");
    assert_eq!((&report["ok"], &report["auto"]), (&true.into(), &"cpu".into()));
    let cache = machine.path(".cache/msccl");
    assert_eq!(finding(&report, "all", "kernel cache"), (true, cache.to_str().unwrap()));

    let printed = machine.printed("doctor");
    for it in report["findings"].as_array().unwrap() {
        assert!(printed.contains(it["detail"].as_str().unwrap()), "{it} is not in:\n{printed}");
    }
    assert!(printed.ends_with("--backend auto runs on cpu\n"), "{printed}");
}

#[test]
#[ignore = "needs a machine with no ROCm or CUDA on the loader's path"]
fn all_that_is_missing_says_what_to_install() {
    let report = Machine::bare().json("doctor");
    for (backend, item) in [("cuda", "driver"), ("cuda", "compiler"), ("hip", "gfx942 compiler")] {
        let (found, detail) = finding(&report, backend, item);
        assert!(!found && detail.contains("install"), "{backend} {item}: {detail}");
    }
}

#[test]
#[ignore = "needs NVRTC, and clang 22"]
fn compilers_are_given_with_their_versions() {
    let report = Machine::new().json("doctor");
    for (backend, item, name) in
        [("cuda", "compiler", "NVRTC 1"), ("hip", "gfx950 compiler", "clang 22.")]
    {
        let (found, detail) = finding(&report, backend, item);
        assert!(found && detail.starts_with(name), "{detail}");
    }
}

#[test]
#[ignore = "needs a HIP runtime on the loader's path"]
fn the_hip_runtime_without_a_gpu_leaves_the_cpu() {
    let machine = without_gpus(Machine::new());
    let report = machine.json("doctor");
    assert!(finding(&report, "hip", "driver").1.starts_with("HIP "), "{report:#}");
    assert!(finding(&report, "hip", "GPU").1.starts_with("none is visible"), "{report:#}");
    assert_eq!(machine.json("run allreduce_ring --bytes 1K")["backend"], "cpu");
    machine.assert_fails("run allreduce_ring --backend hip", 2, "no hip device 0; 0 found");
}
