//! Which of NVIDIA's libraries are used where a machine has several, each a few lines of `libraries.c`.

use crate::{msccl, report};
use std::path::Path;
use std::process::Command;
use tempfile::TempDir;

/// A GPU that only these libraries know, so that none that is really installed is chosen for it.
const MADE_UP: &str = "sm_990";

struct Machine(TempDir);

impl Machine {
    fn new() -> Machine {
        Machine(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    /// `release` is that of CUDA, as in 12080. Without one the library is the toolkit's stub.
    fn install(&self, file: &str, release: Option<u32>) -> &Machine {
        let file = self.path(file);
        std::fs::create_dir_all(Path::new(&file).parent().unwrap()).unwrap();
        let mut compile = Command::new("cc");
        compile.args(["-shared", "-fPIC", "-Wall", "-Werror", "-o", &file]);
        compile.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/machine/libraries.c"));
        assert!(
            compile.arg(format!("-DRELEASE={}", release.unwrap_or(0))).status().unwrap().success()
        );
        self
    }

    fn library_path(&self, folders: &[&str]) -> String {
        folders.iter().map(|it| self.path(it)).collect::<Vec<_>>().join(":")
    }

    /// What `msccl doctor` says of CUDA's driver and compiler.
    fn doctor(&self, folders: &[&str]) -> [String; 2] {
        let report = report(&[("LD_LIBRARY_PATH", &self.library_path(folders))], "doctor");
        let findings = report["findings"].as_array().unwrap();
        ["driver", "compiler"].map(|item| {
            let found = findings.iter().find(|it| it["backend"] == "cuda" && it["item"] == item);
            found.unwrap()["detail"].as_str().unwrap().to_owned()
        })
    }

    /// These compilers fail whatever they are given, and the error names the one that was run.
    #[track_caller]
    fn assert_compiles_with(&self, variables: &[(&str, &str)], arch: &str, compiler: &str) {
        let line = format!("kernel --arch {arch} -o {}", self.path("out"));
        let (_, _, printed) = msccl(variables, &line);
        assert!(printed.contains(&format!("{compiler} cannot compile the kernel")), "{printed}");
    }
}

#[test]
fn the_toolkits_stubs_are_passed_over() {
    let machine = Machine::new();
    machine.install("stubs/libcuda.so", None).install("stubs/libnvrtc.so", None);
    machine.install("real/libcuda.so.1", Some(12080)).install("real/libnvrtc.so.12", Some(12080));
    assert_eq!(machine.doctor(&["stubs", "real"]), ["CUDA 12.8", "NVRTC 12.8"]);

    // Images for containers often give the stub the driver's name, in order to link against it.
    let [driver, _] = machine.install("stubs/libcuda.so.1", None).doctor(&["stubs", "real"]);
    assert!(driver.contains("is the toolkit's stub; take its `stubs` folder off"), "{driver}");
}

#[test]
fn nvrtc_suits_the_driver_and_the_gpu() {
    let machine = Machine::new();
    machine.install("13/libnvrtc.so", Some(13000)).install("13/libnvrtc.so.13", Some(13000));
    machine.install("12/libnvrtc.so.12", Some(12080));
    for (driver, release) in [("new", 13000), ("old", 12080), ("ancient", 11080)] {
        machine.install(&format!("{driver}/libcuda.so.1"), Some(release));
    }
    assert_eq!(machine.doctor(&["new", "13", "12"])[1], "NVRTC 13.0");
    assert_eq!(machine.doctor(&["old", "13", "12"])[1], "NVRTC 12.8");
    let [_, complaint] = machine.doctor(&["ancient", "13"]);
    assert!(
        complaint.contains("` is too new for the driver, which is that of CUDA 11.8"),
        "{complaint}"
    );

    for (folders, arch, compiler) in [
        (["new", "13", "12"], "sm_70", "NVRTC 12.8"),
        (["old", "13", "12"], "sm_90", "NVRTC 12.8"),
        // The kernel may be meant for another machine.
        (["old", "13", "none"], MADE_UP, "NVRTC 13.0"),
    ] {
        let path = machine.library_path(&folders);
        machine.assert_compiles_with(&[("LD_LIBRARY_PATH", &path)], arch, compiler);
    }
}

#[test]
fn pips_nvrtc_is_found_without_running_python() {
    for (python, packages) in [
        ("venv/bin", "venv/lib/python3.12/site-packages"),
        ("usr/bin", "usr/local/lib/python3.11/dist-packages"),
        ("usr/bin", "home/.local/lib/python3.11/site-packages"),
        ("pyenv/shims", "pyenv/versions/3.13.1/lib/python3.13/site-packages"),
        ("usr/bin", "listed"),
    ] {
        let machine = Machine::new();
        machine.install(&format!("{packages}/nvidia/cuda_nvrtc/lib/libnvrtc.so.12"), Some(12080));
        std::fs::create_dir_all(machine.path(python)).unwrap();
        std::fs::write(machine.path(&format!("{python}/python3")), "no program").unwrap();
        let [path, home, listed] = [python, "home", "listed"].map(|it| machine.path(it));
        let variables = [("PATH", &*path), ("HOME", &home), ("PYTHONPATH", &listed)];
        machine.assert_compiles_with(&variables, MADE_UP, "NVRTC 12.8");
    }
}
