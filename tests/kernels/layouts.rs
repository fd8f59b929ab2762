//! A process has one HIP runtime, however PyTorch brings its own and whichever of the two comes first.
//! The libraries are the mocks of `tests/hip_runtime/layouts.c`.

use crate::{Machine, built_library};
use std::process::Command;

const SDK: &str = "site/_rocm_sdk_core/lib";
const TORCH: &str = "site/torch/lib";

/// Builds `file` in the machine's folder. A library's soname is its file's name.
fn build(machine: &Machine, file: &str, options: &[&str]) {
    let (folder, name) = file.rsplit_once('/').unwrap_or((".", ""));
    std::fs::create_dir_all(machine.path(folder)).unwrap();
    let mut compiler = Command::new("cc");
    compiler.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hip_runtime/layouts.c"));
    if name.starts_with("lib") {
        compiler.args(["-shared", "-fPIC", &format!("-Wl,-soname,{name}")]);
    }
    compiler.args(options).args(["-ldl", "-o", file]).current_dir(&machine.home);
    assert!(compiler.status().unwrap().success());
}

/// It has a system ROCm, which the loader finds by every name, and a PyTorch whose runtime is `runtime`.
fn with_pytorch(runtime: &str, rccl: &str) -> Machine {
    let machine = Machine::new();
    build(&machine, "rocm/lib/libamdhip64.so.6", &["-DRUNTIME=\"the system's\""]);
    std::os::unix::fs::symlink("libamdhip64.so.6", machine.path("rocm/lib/libamdhip64.so"))
        .unwrap();
    if !runtime.starts_with("rocm/") {
        build(&machine, runtime, &["-DRUNTIME=\"the wheel's\""]);
    }
    build(&machine, rccl, &["-DRCCL"]);
    let path = "-Wl,--disable-new-dtags,-rpath,$ORIGIN:$ORIGIN/../../_rocm_sdk_core/lib";
    build(&machine, &format!("{TORCH}/libtorch_hip.so"), &["-DTORCH", path, runtime, rccl]);
    build(&machine, "./python", &[]);
    let [rocm, libraries] = ["rocm", "rocm/lib"].map(|it| machine.path(it).display().to_string());
    machine.with("ROCM_PATH", rocm).with("LD_LIBRARY_PATH", libraries).with("MSCCL_BACKEND", "hip")
}

/// `runtime` is loaded once, and both PyTorch and the library ask it. RCCL's mock aborts if it is called.
fn assert_one_runtime(machine: Machine, runtime: &str) {
    let (library, torch) = (built_library("librccl.so"), format!("{TORCH}/libtorch_hip.so"));
    let run = |machine: &Machine, steps: String| {
        let printed =
            machine.printed(&format!("exec --library {} ./python {steps}", library.display()));
        let (first, rest) = printed.split_once('\n').unwrap();
        assert_eq!(first, format!("loaded {runtime}"), "{steps}");
        let asked = format!("asked {runtime}");
        assert!(
            rest.lines().count() >= 2 && rest.lines().all(|it| it == asked),
            "{steps}:\n{printed}"
        );
    };
    // The library needs no hint of where PyTorch is, once that is loaded.
    run(&machine, format!("{torch} communicate"));
    let site = machine.path("site").display().to_string();
    run(&machine.with("PYTHONPATH", site), format!("communicate {torch}"));
}

#[test]
fn wheels_that_bundle_rocm_under_bare_names() {
    let machine = with_pytorch(&format!("{TORCH}/libamdhip64.so"), &format!("{TORCH}/librccl.so"));
    assert_one_runtime(machine, "the wheel's");
}

#[test]
fn wheels_that_need_amds_packages() {
    let machine = with_pytorch(&format!("{SDK}/libamdhip64.so.7"), &format!("{SDK}/librccl.so.1"));
    assert_one_runtime(machine, "the wheel's");
}

#[test]
fn builds_against_the_systems_rocm() {
    let machine = with_pytorch("rocm/lib/libamdhip64.so.6", "rocm/lib/librccl.so.1");
    assert_one_runtime(machine, "the system's");
}

#[test]
fn exec_picks_the_library_by_the_back_end() {
    let machine = Machine::new();
    // A link would lead the command back to its own folder.
    let mut copy = Command::new("cp");
    assert!(
        copy.arg(env!("CARGO_BIN_EXE_msccl")).arg(machine.path("")).status().unwrap().success()
    );
    for (backend, name, soname) in
        [("hip", "librccl.so", "librccl.so.1"), ("cuda", "libnccl.so", "libnccl.so.2")]
    {
        std::os::unix::fs::symlink(built_library(name), machine.path(name)).unwrap();
        build(&machine, "./python", &[]);
        // No file has the soname for its name, so only the preloaded library can answer to it.
        let mut command = machine.program(machine.path("msccl"));
        command.args(["exec", "sh", "-c", "./python $0 && echo $LD_PRELOAD", soname]);
        let printed = command.env("MSCCL_BACKEND", backend).output().unwrap().stdout;
        assert!(printed.ends_with(format!("/{name}\n").as_bytes()), "{backend}");
    }
}
