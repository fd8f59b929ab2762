//! `msccl doctor --test`: starts the ranks of the [`sweep`], and reports what they found.
//!
//! Ranks run first as threads of one process and then as a process each, since peer access and IPC fail
//! in different ways. They are always children of the command, so that a crash still ends in a report.

use super::sweep::{self, Check, Team};
use crate::failure::{Failure, Outcome};
use crate::{output, progress, ranks};
use msccl::size;
use msccl_executor::Backend;
use serde::Serialize;
use serde_json::{Value, json};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Seek};
use std::path::PathBuf;
use std::process::{Command, Stdio};

/// How the variables start that steer us or the makers' runtimes.
const REPORTED_VARIABLES: [&str; 9] =
    ["MSCCL_", "NCCL_", "RCCL_", "CUDA_", "HIP_", "HSA_", "ROCM_", "ROCR_", "UCX_"];

#[derive(clap::Args)]
#[command(next_help_heading = "Testing the GPUs")]
pub struct TestArgs {
    /// Check every path, protocol and form between the visible GPUs, or a launcher's ranks
    #[arg(long)]
    test: bool,
    /// The back end [default: the GPUs', or the CPU on a machine without a GPU driver]
    #[arg(long, requires = "test", value_parser = ["cpu", "cuda", "hip"])]
    backend: Option<String>,
    /// The size of the largest call
    #[arg(long, requires = "test", default_value = "4M", value_name = "SIZE", value_parser = parse_bytes)]
    bytes: usize,
    /// Where the report goes
    #[arg(
        short,
        long,
        requires = "test",
        default_value = "msccl-report.json",
        value_name = "FILE"
    )]
    output: PathBuf,
    /// Be one of the command's own children, and print each check as a line of JSON
    #[arg(long, hide = true, requires = "test")]
    child: bool,
}

fn parse_bytes(text: &str) -> Result<usize, String> {
    let bytes = Some(size::parse(text)?).filter(|it| (4 << 10..=1 << 30).contains(it));
    bytes.map(|it| it as usize).ok_or_else(|| "the size must be from 4K to 1G".into())
}

/// A GPU that cannot be used must fail the test with its cause, and not leave it to pass on the CPU.
fn backend_of_this_machine() -> Backend {
    let present = [Backend::Cuda, Backend::Hip].into_iter().find(|it| it.has_kernel_driver());
    Some(Backend::detect()).filter(|&it| it != Backend::Cpu).or(present).unwrap_or(Backend::Cpu)
}

#[derive(Serialize)]
pub struct Stage {
    ranks_are: &'static str,
    pub passed: bool,
    checks: Vec<Check>,
    /// How a process ended, if not by itself.
    crash: Option<String>,
    /// What the ranks wrote to standard error.
    log: String,
}

impl Stage {
    fn new(
        ranks_are: &'static str,
        checks: Vec<Check>,
        crash: Option<String>,
        log: String,
    ) -> Stage {
        let passed =
            crash.is_none() && !checks.is_empty() && checks.iter().all(|it| it.failure.is_none());
        Stage { ranks_are, passed, checks, crash, log }
    }
}

pub enum Tested {
    No,
    Yes(Vec<Stage>),
    /// Another process writes the report.
    Elsewhere,
}

impl TestArgs {
    pub fn run(&self) -> Outcome<Tested> {
        if !self.test {
            return Ok(Tested::No);
        }
        let backends = [Backend::Cpu, Backend::Cuda, Backend::Hip];
        let named = backends.into_iter().find(|it| Some(it.to_string()) == self.backend);
        let (backend, job) = (named.unwrap_or_else(backend_of_this_machine), ranks::job()?);
        // One GPU serves two ranks. Without any, the children's start-up says why.
        let ranks = backend.device_count().unwrap_or(0).max(2);
        let (team, leads) =
            (job.map_or(Team::Threads(ranks), Team::Job), job.is_none_or(|it| it.rank == 0));
        if self.child {
            let mut print = |check| if leads { output::line(json!(check)) } else { Ok(()) };
            return sweep::run(backend, team, self.bytes, &mut print).map(|()| Tested::Elsewhere);
        }
        if leads {
            output::check_free(&self.output)?;
        }
        let names = match job {
            Some(_) => vec![("the launcher's processes", None)],
            None => vec![("threads", None), ("processes", Some(ranks))],
        };
        let stage = |(name, processes)| {
            let outcome = progress::during(name, |_| self.in_children(name, backend, processes));
            outcome.map_err(|error| Failure::Failed(format!("cannot start the ranks: {error}")))
        };
        let stages = names.into_iter().map(stage).collect::<Outcome<Vec<_>>>()?;
        if leads {
            return Ok(Tested::Yes(stages));
        }
        // If this process failed, the launcher would end rank 0 before that has written the report.
        for Stage { log, crash, .. } in &stages {
            log.lines().chain(crash.as_deref()).for_each(output::note);
        }
        Ok(Tested::Elsewhere)
    }

    /// Starts so many `processes` as a job. Otherwise one child has all ranks, or this process's rank
    /// in the launcher's job.
    fn in_children(
        &self,
        name: &'static str,
        backend: Backend,
        processes: Option<usize>,
    ) -> io::Result<Stage> {
        // Unlike pipes, files never make a rank wait for this process.
        let [mut printed, mut log] = [tempfile::tempfile()?, tempfile::tempfile()?];
        let secret = [0, 1].map(|it| format!("{:016x}", RandomState::new().hash_one(it))).concat();
        let start = |rank: usize| {
            let mut command = Command::new(std::env::current_exe()?);
            command.args(["doctor", "--test", "--child"]);
            command.args([format!("--backend={backend}"), format!("--bytes={}", self.bytes)]);
            command.env("NCCL_DEBUG", std::env::var_os("NCCL_DEBUG").unwrap_or("WARN".into()));
            if let Some(count) = processes {
                let job = [
                    ("RANK", rank),
                    ("LOCAL_RANK", rank),
                    ("WORLD_SIZE", count),
                    ("LOCAL_WORLD_SIZE", count),
                ];
                command.envs(job.map(|(name, value)| (name, value.to_string())));
                command
                    .env("MSCCL_SECRET", &secret)
                    .env_remove("MASTER_ADDR")
                    .env_remove("MASTER_PORT");
            }
            command
                .stdin(Stdio::null())
                .stdout(printed.try_clone()?)
                .stderr(log.try_clone()?)
                .spawn()
        };
        let children: Vec<_> = (0..processes.unwrap_or(1)).map(start).collect();
        let mut crash = None;
        for (rank, child) in children.into_iter().enumerate() {
            let status = child?.wait()?;
            crash = crash
                .or((!status.success()).then(|| format!("process {rank} ended with {status}")));
        }
        let [printed, log] = [&mut printed, &mut log].map(|file| {
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut bytes))?;
            io::Result::Ok(String::from_utf8_lossy(&bytes).into_owned())
        });
        // A maker's runtime may print to standard output too.
        let (mut checks, mut log) = (Vec::new(), log?);
        for line in printed?.lines() {
            match serde_json::from_str(line) {
                Ok(check) => checks.push(check),
                Err(_) => log.extend([line, "\n"]),
            }
        }
        Ok(Stage::new(name, checks, crash, log))
    }

    /// Adds the test to the survey's `report`, and writes that to the file.
    pub fn write_report(&self, report: &mut Value, stages: &[Stage]) -> Outcome {
        let is_reported = |name: &str| {
            REPORTED_VARIABLES.iter().any(|start| name.starts_with(start))
                && ["SECRET", "TOKEN", "KEY"].iter().all(|word| !name.contains(word))
        };
        let mut variables = msccl_base::variables::all();
        variables.retain(|name, _| is_reported(name));
        report["version"] = json!(1);
        report["msccl"] = json!(env!("CARGO_PKG_VERSION"));
        report["kernel"] = json!(
            std::fs::read_to_string("/proc/sys/kernel/osrelease").ok().as_deref().map(str::trim)
        );
        report["variables"] = json!(variables);
        report["stages"] = json!(stages);
        output::to_file(&self.output, |out| writeln!(out, "{report:#}"))
    }

    pub fn show(&self, stages: &[Stage]) -> Outcome {
        output::to_stdout(|out| {
            for Stage { ranks_are, checks, crash, log, .. } in stages {
                writeln!(out, "\nranks as {ranks_are}")?;
                for pass in checks.chunk_by(|a, b| a.pass == b.pass) {
                    let right = pass.iter().filter(|it| it.failure.is_none()).count();
                    let (Check { pass: name, ran, .. }, all) = (&pass[0], pass.len());
                    writeln!(out, "  {name}: {right} of {all} checks passed. {ran}")?;
                    for (call, cause) in
                        pass.iter().filter_map(|it| Some((&it.call, it.failure.as_ref()?)))
                    {
                        writeln!(out, "    FAILED {call}: {cause}")?;
                    }
                }
                crash.iter().try_for_each(|it| writeln!(out, "  FAILED: {it}"))?;
                if !log.is_empty() {
                    writeln!(
                        out,
                        "  the report has the {} lines that the ranks logged",
                        log.lines().count()
                    )?;
                }
            }
            writeln!(out, "\nwrote {}", self.output.display())
        })
    }
}
