//! The file formats, and the commands that read and write them.
//!
//! A file in `reader/` or `plans/` is a case. To add one, run with `INSTA_UPDATE=always`.

mod commands;
mod emit;
mod fuse;
mod outputs;
mod plans;
mod reader;
mod released;
mod round_trip;
mod upstream;

use msccl_algorithms::{LoadError, LoadOptions, Loaded};
use msccl_compiler::{Schedule, plan};
use std::path::{Path, PathBuf};
use std::process::Command;

struct Run {
    status: i32,
    stdout: String,
    stderr: String,
}

fn msccl(folder: &Path, args: &[&str]) -> Run {
    let mut command = Command::new(env!("CARGO_BIN_EXE_msccl"));
    let run = command.args(args).current_dir(folder).env_clear().output().unwrap();
    let [stdout, stderr] = [run.stdout, run.stderr].map(|it| String::from_utf8(it).unwrap());
    Run { status: run.status.code().expect("no signal ends it"), stdout, stderr }
}

fn case(name: &str) -> String {
    format!("{}/tests/formats/{name}", env!("CARGO_MANIFEST_DIR"))
}

fn case_text(name: &str) -> String {
    std::fs::read_to_string(case(name)).unwrap()
}

fn load(name: &str, options: &LoadOptions) -> Schedule {
    msccl_algorithms::load(name, options).unwrap_or_else(|error| panic!("{name}: {error}")).schedule
}

fn load_bytes(bytes: impl AsRef<[u8]>, options: &LoadOptions) -> Result<Loaded, LoadError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    msccl_algorithms::load(file.path().to_str().unwrap(), options)
}

/// The schedule of a text that must load without a warning.
fn load_clean(bytes: impl AsRef<[u8]>) -> Schedule {
    let loaded = load_bytes(bytes, &LoadOptions::default()).unwrap_or_else(|it| panic!("{it}"));
    assert_eq!(loaded.warnings, []);
    loaded.schedule
}

fn listing(schedule: &Schedule) -> String {
    plan::listing(schedule.proofs()).to_string()
}

fn assert_snapshot(name: &str, text: &str) {
    insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
        insta::assert_snapshot!(name, text);
    });
}

/// The files of the corpus that are correct.
fn corpus() -> Vec<String> {
    let folder = PathBuf::from(std::env::var_os("MSCCL_CORPUS").expect("MSCCL_CORPUS is set"));
    let table = std::fs::read_to_string(folder.join("expected.tsv")).unwrap();
    let files = table.lines().filter_map(|row| row.split_once("\tok\t"));
    let files: Vec<_> = files.map(|(file, _)| folder.join(file).display().to_string()).collect();
    assert!(!files.is_empty());
    files
}
