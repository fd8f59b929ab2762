//! `msccl check`.

use crate::failure::{Failure, Outcome};
use crate::input::{self, LoadArgs};
use crate::topology::{self, Machine};
use crate::{output, report, size};
use msccl_algorithms::{LoadError, LoadOptions, Loaded, Rejection};
use msccl_compiler::{CollectiveKind, Schedule, Severity, SizeRange, Verified};
use serde_json::{Value, json};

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
    #[arg(long, value_name = "T", long_help = topology::HELP)]
    topology: Option<String>,
    /// Reject a schedule with such transfers, in place of the warnings
    #[arg(long, requires = "topology")]
    strict: bool,
    /// Print the verdicts and diagnostics as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Outcome {
    let options = args.options.to_options();
    let machine = args.topology.as_deref().map(Machine::find).transpose()?;
    let (mut status, mut verdicts) = (0, Vec::new());
    for file in &args.files {
        let result = match &machine {
            Some(machine) => load_on(machine, file, &options, args.strict),
            None => input::load(file, &options),
        };
        if args.json {
            verdicts.push(verdict_json(file, &result));
        }
        let verdict = match result {
            Ok(Loaded { schedule, warnings }) => {
                report::show(&warnings, schedule.sources());
                format!("ok: {}", summary(&schedule))
            }
            Err(error) => {
                let verdict = verdict_word(&error).to_owned();
                status = Failure::Load(error).report().max(status);
                verdict
            }
        };
        if !args.json {
            output::line(format_args!("{file}: {verdict}"))?;
        }
    }
    if args.json {
        output::json(&verdicts)?;
    }
    if status == 0 { Ok(()) } else { Err(Failure::Reported(status)) }
}

fn load_on(
    machine: &Machine,
    file: &str,
    options: &LoadOptions,
    strict: bool,
) -> Result<Loaded, LoadError> {
    let (mut loaded, topology) = machine.load(file, options)?;
    let mut relayed = msccl_cost::check_paths(loaded.schedule.proofs()[0].program(), &topology);
    if strict && !relayed.is_empty() {
        relayed.iter_mut().for_each(|it| it.severity = Severity::Error);
        relayed.extend(loaded.warnings);
        let sources = loaded.schedule.sources().clone();
        return Err(LoadError::Rejected(
            Rejection { diagnostics: relayed, sources, program: None }.into(),
        ));
    }
    loaded.warnings.extend(relayed);
    Ok(loaded)
}

fn verdict_word(error: &LoadError) -> &'static str {
    if matches!(error, LoadError::Rejected(_)) { "rejected" } else { "not checked" }
}

fn result_is_checked(schedule: &Schedule) -> bool {
    schedule.proofs().iter().all(Verified::result_checked)
}

fn summary(schedule: &Schedule) -> String {
    let header = schedule.header();
    let (collective, ranks) = (&header.shape.collective, header.shape.ranks);
    let root = collective.root().map(|root| format!(" with root {root}")).unwrap_or_default();
    let placements: Vec<_> =
        schedule.proofs().iter().map(|it| it.placement().to_string()).collect();
    let sizes = match header.sizes {
        SizeRange { min: 0, max: None } => "any size".to_owned(),
        SizeRange { min, max: None } => format!("from {} bytes", size::format(min)),
        SizeRange { min, max: Some(max) } => {
            format!("{} to {} bytes", size::format(min), size::format(max))
        }
    };
    let caveat = if result_is_checked(schedule) {
        ""
    } else if schedule.proofs().iter().any(Verified::clobbers_input) {
        "; it overwrites its input, and its result was not checked (name what it computes with \
         --collective)"
    } else {
        "; its result was not checked (name what it computes with --collective)"
    };
    let invariance = match schedule.summation() {
        Some(_) => ", batch-invariant",
        None if may_be_invariant(schedule) => ", not batch-invariant",
        None => "",
    };
    format!(
        "{}{root} on {ranks} rank{}, {}, {}, {sizes}{invariance}{caveat}",
        collective.kind(),
        if ranks == 1 { "" } else { "s" },
        placements.join(" and "),
        header.protocol,
    )
}

fn may_be_invariant(schedule: &Schedule) -> bool {
    let kind = schedule.header().shape.collective.kind();
    matches!(kind, CollectiveKind::AllReduce | CollectiveKind::ReduceScatter)
}

fn verdict_json(file: &str, result: &Result<Loaded, LoadError>) -> Value {
    let Loaded { schedule, warnings } = match result {
        Ok(loaded) => loaded,
        Err(LoadError::Rejected(rejection)) => {
            let diagnostics = report::to_json(&rejection.diagnostics, &rejection.sources);
            return json!({"file": file, "ok": false, "diagnostics": diagnostics});
        }
        Err(error) => {
            return json!({"file": file, "ok": false, "diagnostics": [], "error": error.to_string()});
        }
    };
    let (header, summation) = (schedule.header(), schedule.summation());
    json!({
        "file": file,
        "ok": true,
        "diagnostics": report::to_json(warnings, schedule.sources()),
        "name": header.name,
        "collective": header.shape.collective.kind().name(),
        "root": header.shape.collective.root(),
        "ranks": header.shape.ranks,
        "protocol": header.protocol.name(),
        "min_bytes": header.sizes.min,
        "max_bytes": header.sizes.max,
        "result_checked": result_is_checked(schedule),
        "invariant": may_be_invariant(schedule).then_some(summation.is_some()),
        "summation": summation,
        "programs": schedule.proofs().iter().map(proof_json).collect::<Value>(),
    })
}

fn proof_json(proof: &Verified) -> Value {
    let ranks = &proof.program().ranks;
    json!({
        "placement": proof.placement().to_string(),
        "blocks": ranks.iter().map(|rank| rank.blocks.len()).max(),
        "steps": proof.program().steps().count(),
        "scratch_chunks": ranks.iter().map(|rank| rank.scratch_chunks).max(),
        "fifo_depth": proof.fifo_depth(),
    })
}
