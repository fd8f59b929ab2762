//! The schedule language as its users meet it: through the `msccl` command.

mod commands;
mod diagnostics;
mod imports;
mod manual;

use std::path::Path;
use std::process::Command;

/// Runs a shell command in `folder` with `msccl` on the path. Gives its status, and both of its
/// streams as a terminal would mix them.
fn shell(folder: &Path, command: &str) -> (i32, String) {
    let binaries = Path::new(env!("CARGO_BIN_EXE_msccl")).parent().unwrap();
    let path = format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap());
    let output = Command::new("sh")
        .args(["-c", &format!("exec 2>&1; {command}")])
        .env("PATH", path)
        .current_dir(folder)
        .output()
        .unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
}
