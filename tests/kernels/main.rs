//! `msccl kernel`, `msccl doctor` and the HIP back end. `.ci/kernels` and `.ci/hip` run the
//! ignored tests.

mod doctor;
mod hip;
mod kernel;
mod layouts;
mod spills;
mod sweep;

use serde_json::Value;
use std::path::PathBuf;
use std::process::Command;
use tempfile::TempDir;

/// A home, a working directory and an environment, in which the command runs.
struct Machine {
    home: TempDir,
    variables: Vec<(&'static str, String)>,
}

struct Run {
    status: i32,
    stdout: String,
    stderr: String,
}

fn built_library(name: &str) -> PathBuf {
    std::env::current_exe().unwrap().with_file_name(name)
}

impl Machine {
    /// It has the compilers that the tests have.
    fn new() -> Self {
        Machine { home: TempDir::new().unwrap(), variables: Vec::new() }
    }

    /// It finds no compiler but those on the loader's own path.
    fn bare() -> Self {
        let nowhere = ["PATH", "CUDA_HOME", "ROCM_PATH", "LD_LIBRARY_PATH"];
        nowhere.into_iter().fold(Machine::new(), |it, name| it.with(name, "/nonexistent"))
    }

    /// For the stand-in driver or runtime that the tests were started with, whose kernels it shares.
    fn posing_as(topology: &str) -> Self {
        let machine = Machine::new().with("NCCL_SOCKET_IFNAME", "lo").with("MSCCL_MAX_BLOCKS", 2);
        let matrix = machine.path("machine.txt");
        std::fs::write(&matrix, machine.printed(&format!("topology {topology}"))).unwrap();
        let cache = std::env::var("MSCCL_CACHE_DIR").unwrap();
        machine.with("STAND_IN_MACHINE", matrix.display()).with("MSCCL_CACHE_DIR", cache)
    }

    fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.variables.push((name, value.to_string()));
        self
    }

    fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// No word of `line` holds a space.
    fn command(&self, line: &str) -> Command {
        let mut command = self.program(env!("CARGO_BIN_EXE_msccl").into());
        command.args(line.split(' '));
        command
    }

    fn program(&self, file: PathBuf) -> Command {
        let mut command = Command::new(file);
        command.current_dir(&self.home).env("HOME", self.home.path());
        command.env_remove("XDG_CACHE_HOME").env_remove("MSCCL_CACHE_DIR");
        command.envs(self.variables.iter().cloned());
        command
    }

    fn run(&self, line: &str) -> Run {
        let ended = self.command(line).output().unwrap();
        let [stdout, stderr] =
            [ended.stdout, ended.stderr].map(|it| String::from_utf8(it).unwrap());
        Run { status: ended.status.code().unwrap(), stdout, stderr }
    }

    #[track_caller]
    fn printed(&self, line: &str) -> String {
        let run = self.run(line);
        assert_eq!(run.status, 0, "msccl {line}: {}{}", run.stdout, run.stderr);
        run.stdout
    }

    #[track_caller]
    fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.printed(&format!("{line} --json"))).unwrap()
    }

    #[track_caller]
    fn assert_fails(&self, line: &str, status: i32, message: &str) {
        let run = self.run(line);
        assert!(run.stderr.contains(message), "msccl {line}: {}", run.stderr);
        assert_eq!(run.status, status, "msccl {line}: {}", run.stderr);
    }
}
