//! `msccl check`.

use crate::failure::{Failure, Outcome};
use crate::input::LoadArgs;
use crate::{machine, output};
use msccl::{Diagnostic, Error, Machine, Summary};
use serde::Serialize;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  msccl check my_ring.msccl -D ranks=16
  msccl check rccl_files/*.xml --topology mi300x --strict")]
pub struct Args {
    /// .msccl sources, MSCCL XML, compiled plans, or names of built-ins
    #[arg(required = true, value_name = "FILE")]
    files: Vec<String>,
    #[command(flatten)]
    options: LoadArgs,
    /// Warn of transfers between ranks that have no direct path on this machine
    #[arg(long, value_name = "T", long_help = machine::HELP)]
    topology: Option<String>,
    /// Reject a schedule with such transfers, in place of the warnings
    #[arg(long, requires = "topology")]
    strict: bool,
    /// Print the verdicts and diagnostics as JSON
    #[arg(long)]
    json: bool,
}

/// One file's object in the JSON.
#[derive(Serialize)]
struct Verdict<'a> {
    file: &'a str,
    ok: bool,
    diagnostics: Vec<Diagnostic>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(flatten)]
    summary: Option<Summary>,
}

pub fn run(args: &Args) -> Outcome {
    let machine = args.topology.as_deref().map(machine::find).transpose()?;
    let (mut status, mut verdicts) = (0, Vec::new());
    for file in &args.files {
        let mut verdict =
            Verdict { file, ok: false, diagnostics: Vec::new(), error: None, summary: None };
        let line = match args.check(file, machine.as_ref()) {
            Ok((summary, warnings)) => {
                output::diagnostics(&warnings);
                (verdict.ok, verdict.diagnostics) = (true, warnings);
                format!("ok: {}", verdict.summary.insert(summary))
            }
            Err(error) => {
                match &error {
                    Error::Rejected(rejection) => verdict.diagnostics = rejection.diagnostics(),
                    other => verdict.error = Some(other.to_string()),
                }
                status = Failure::from(error).report().max(status);
                if verdict.error.is_some() { "not checked" } else { "rejected" }.to_owned()
            }
        };
        if args.json {
            verdicts.push(verdict);
        } else {
            output::line(format_args!("{file}: {line}"))?;
        }
    }
    if args.json {
        output::json(&verdicts)?;
    }
    if status == 0 { Ok(()) } else { Err(Failure::Reported(status)) }
}

impl Args {
    fn check(
        &self,
        file: &str,
        machine: Option<&Machine>,
    ) -> msccl::Result<(Summary, Vec<Diagnostic>)> {
        let schedule = self.options.load_silently(file, |source| match machine {
            Some(machine) => source.load_on(machine),
            None => source.load(),
        })?;
        let mut warnings = schedule.warnings();
        match machine {
            Some(machine) if self.strict => schedule.require_paths(machine)?,
            Some(machine) => warnings.extend(schedule.check_paths(machine)?),
            None => {}
        }
        Ok((schedule.summary(), warnings))
    }
}
