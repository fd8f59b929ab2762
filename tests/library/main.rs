//! The crate `msccl` as authors use it, and its agreement with the command and the runtime.

mod advice;
mod composition;
mod counts;
mod one_answer;
mod predictions;
mod schedules;
mod short_listing;

use std::process::Command;

/// The standard output of a command that must succeed. Its words hold no spaces.
fn printed(variables: &[(&str, &str)], line: &str) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_msccl"));
    command.args(line.split_whitespace()).env_clear().envs(variables.iter().copied());
    let run = command.output().unwrap();
    assert!(run.status.success(), "msccl {line}: {}", String::from_utf8_lossy(&run.stderr));
    String::from_utf8(run.stdout).unwrap()
}

fn json(variables: &[(&str, &str)], line: &str) -> serde_json::Value {
    serde_json::from_str(&printed(variables, &format!("{line} --json"))).unwrap()
}

fn builtin(name: &str, ranks: usize) -> msccl::Schedule {
    msccl::Source::open(name).unwrap().for_ranks(ranks).load().unwrap()
}

#[track_caller]
fn assert_refused<T>(outcome: msccl::Result<T>, cause: &str) {
    let message = outcome.err().expect("it should be refused").to_string();
    assert!(message.contains(cause), "no `{cause}` in: {message}");
}
