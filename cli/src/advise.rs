//! `msccl advise`.

use crate::failure::{Failure, Outcome};
use crate::synth::parse_seconds;
use crate::{machine, output, progress};
use msccl::{Advice, AdviceOptions, Job};
use std::path::{Path, PathBuf};
use std::time::Duration;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  MSCCL_RECORD=record torchrun --nproc-per-node 8 train.py
  msccl advise record -o schedules
  msccl advise traces/*.json.gz --topology dgx-a100
  msccl advise nccl.log --topology dgx-h100 --json")]
pub struct Args {
    /// A folder from MSCCL_RECORD, PyTorch profiler traces, or logs from NCCL_DEBUG=INFO with NCCL_DEBUG_SUBSYS=INIT,COLL
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[arg(long, value_name = "T", help = format!("{} [default: the record's machine, or dgx-h100]", machine::HELP))]
    topology: Option<String>,
    /// Write the faster schedules to this folder, for MSCCL_ALGO_DIR
    #[arg(short, long, value_name = "FOLDER")]
    output: Option<PathBuf>,
    /// Seek schedules for this many entries, the costliest first
    #[arg(long, value_name = "N", default_value_t = AdviceOptions::DEFAULT_TOP)]
    top: usize,
    /// Stop searching after this long, and take the best so far
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    time_limit: Option<Duration>,
    /// Print the report as JSON, with every entry
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Outcome {
    let mut options = AdviceOptions::default().with_environment()?;
    options.machine = args.topology.as_deref().map(machine::find).transpose()?;
    (options.top, options.time_limit) = (args.top, args.time_limit);
    let job = progress::during("msccl", |bar| {
        bar.set_message("reading");
        Job::open(&args.paths)
    })?;
    args.output.iter().try_for_each(|folder| check_folder(folder, &job))?;
    let advice = progress::during("msccl", |bar| {
        job.advise_with_progress(&options, &|stage| bar.set_message(stage.to_owned()))
    })?;
    output::remarks("note", &advice.notes);
    if let Some(folder) = &args.output {
        output::to_folder(folder, &advice.files, "")?;
    }
    output::report(&advice, args.json)?;
    match next_step(&advice, args.output.as_deref()) {
        Some(line) if args.json => output::note(line),
        Some(line) => output::line(line)?,
        None => {}
    }
    Ok(())
}

/// A job takes every JSON file in MSCCL_ALGO_DIR for a plan, and would not start.
fn check_folder(folder: &Path, job: &Job) -> Outcome {
    let place = folder.canonicalize().ok();
    let is_inside = |file: &String| {
        Path::new(file).canonicalize().is_ok_and(|it| it.parent() == place.as_deref())
    };
    let problem = match job.files().iter().find(|it| it.ends_with(".json") && is_inside(it)) {
        Some(file) => format!("a job would take `{file}` for a schedule"),
        None if folder.is_file() => "it is a file".into(),
        None => return Ok(()),
    };
    Err(Failure::Usage(format!(
        "`{}` cannot be the folder of schedules: {problem}",
        folder.display()
    )))
}

fn next_step(advice: &Advice, folder: Option<&Path>) -> Option<String> {
    if advice.files.is_empty() {
        return None;
    }
    let Some(folder) = folder else { return Some("`-o FOLDER` writes them.".into()) };
    // Ranks may start in another working directory.
    let path = std::path::absolute(folder).unwrap_or(folder.into()).display().to_string();
    let is_plain = path.chars().all(|it| it.is_alphanumeric() || "/._-+:,@".contains(it));
    let quoted = if is_plain { path } else { format!("'{}'", path.replace('\'', r"'\''")) };
    Some(format!("Start the job with:\n\n    MSCCL_ALGO_DIR={quoted}"))
}
