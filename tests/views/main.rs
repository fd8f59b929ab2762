//! What shows an author a schedule: its optimised forms, the page, traces, and the help.

mod browser;
mod forms;
mod pages;
mod traces;

use std::path::Path;
use std::process::Command;

struct Run {
    status: i32,
    stdout: String,
    stderr: String,
}

/// Runs a command line whose words hold no spaces.
fn msccl(folder: &Path, line: &str) -> Run {
    let mut command = Command::new(env!("CARGO_BIN_EXE_msccl"));
    let run = command.args(line.split(' ')).current_dir(folder).env_clear().output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Run { status: run.status.code().unwrap(), stdout: text(&run.stdout), stderr: text(&run.stderr) }
}

/// The standard output of a command that must succeed.
fn printed(folder: &Path, line: &str) -> String {
    let run = msccl(folder, line);
    assert_eq!(run.status, 0, "msccl {line}: {}", run.stderr);
    run.stdout
}
