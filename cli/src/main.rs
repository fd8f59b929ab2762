//! The `msccl` command. Each subcommand has a file, with an `Args` and a `run`.
//!
//! The commands for authors only read arguments, call the library `msccl` and print its reports.

mod advise;
mod bench;
mod check;
mod compile;
mod completions;
mod counts;
mod doctor;
mod exec;
mod failure;
mod fmt;
mod input;
mod kernel;
mod list;
mod lsp;
mod machine;
mod npy;
mod output;
mod progress;
mod ranks;
mod run;
mod select;
mod simulate;
mod synth;
mod topology;
mod trace;
mod tune;
mod view;

use clap::{Parser, Subcommand};
use std::process::ExitCode;

/// A compiler and GPU executor for custom collective schedules.
#[derive(Parser)]
#[command(version, after_help = failure::EXIT_STATUS)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Prove that schedules give the right result, without deadlock, race or stray access
    Check(check::Args),
    /// Prove a schedule and write it as a plan listing, a JSON plan or MSCCL XML
    Compile(compile::Args),
    /// Run a schedule on a GPU or the CPU, and check every element
    Run(run::Args),
    /// Time a schedule or a collective over a range of sizes
    Bench(bench::Args),
    /// Time every candidate on this machine, and write a table of the fastest
    Tune(tune::Args),
    /// Run a program with msccl's library in place of NCCL
    Exec(exec::Args),
    /// Compile the kernel for a GPU that need not be present, and report registers and spills
    Kernel(kernel::Args),
    /// Say which drivers, compilers and GPUs are here, and what to install
    Doctor(doctor::Args),
    /// Show the built-in algorithms, and those that the environment loads
    List(list::Args),
    /// Say what would run for a call under this environment, and why nothing else would
    Select(select::Args),
    /// Show the GPUs and NICs of this machine or another, and the paths between them
    Topology(topology::Args),
    /// Predict how long schedules take on a topology, and why
    Simulate(simulate::Args),
    /// Derive the best schedule for a machine, and write it as a source
    Synth(synth::Args),
    /// Say where a job's communication time goes, and write schedules that shorten it
    Advise(advise::Args),
    /// Write a page that shows what a schedule does, or why it was rejected
    View(view::Args),
    /// Lay out .msccl sources in the standard way
    Fmt(fmt::Args),
    /// Serve an editor, by the Language Server Protocol
    Lsp(lsp::Args),
    /// Print a script that completes this command in a shell
    Completions(completions::Args),
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    // Only ranks that are threads need these settings. Another program must not inherit them, and under
    // MPS a launcher's processes would use up the GPU's hardware queues after three of them.
    let is_one_rank = matches!(command, Command::Run(_) | Command::Bench(_))
        && msccl_executor::Job::is_launched();
    if !is_one_rank && !matches!(command, Command::Exec(_)) {
        // SAFETY: no thread has been started.
        #[allow(unsafe_code)]
        unsafe {
            ranks::prepare_drivers()
        };
    }
    ExitCode::from(run(command))
}

/// Gives the exit status.
fn run(command: Command) -> u8 {
    let outcome = match command {
        Command::Check(args) => check::run(&args),
        Command::Compile(args) => compile::run(&args),
        Command::Run(args) => run::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Tune(args) => tune::run(&args),
        Command::Exec(args) => exec::run(&args),
        Command::Kernel(args) => kernel::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::List(args) => list::run(&args),
        Command::Select(args) => select::run(&args),
        Command::Topology(args) => topology::run(&args),
        Command::Simulate(args) => simulate::run(&args),
        Command::Synth(args) => synth::run(&args),
        Command::Advise(args) => advise::run(&args),
        Command::View(args) => view::run(&args),
        Command::Fmt(args) => fmt::run(&args),
        Command::Lsp(args) => lsp::run(&args),
        Command::Completions(args) => completions::run(&args),
    };
    outcome.map_or_else(|failure| failure.report(), |()| 0)
}
