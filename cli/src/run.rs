//! `msccl run`: runs a schedule once, and checks every element or keeps the user's result.

mod uneven;

use crate::failure::{Failure, Outcome};
use crate::input::ScheduleArgs;
use crate::ranks::{self, RankArgs, Ranks};
use crate::{counts, npy, output, trace};
use msccl::size;
use msccl_compiler::{Placement, Schedule};
use msccl_executor::{DataType, ReduceOp};
use msccl_harness::{Findings, Trial};
use std::path::PathBuf;

const DEFAULT_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  msccl run allreduce_ring --bytes 4M --dtype bf16 --op avg
  msccl run my_ring.msccl --input in.npy --output out.npy
  msccl run alltoall_bruck --counts counts.npy
  msccl run allreduce_ring --trace ring.json")]
pub struct Args {
    #[command(flatten)]
    schedule: ScheduleArgs,
    #[command(flatten)]
    ranks: RankArgs,
    /// The size of a rank's larger buffer, rounded down to whole elements for every rank [default: 1M, or that of a file of --counts]
    #[arg(long, value_name = "SIZE", value_parser = size::parse, conflicts_with = "input")]
    bytes: Option<u64>,
    #[arg(long, value_name = "FILE|SKEW", help = counts::HELP, conflicts_with_all = ["input", "trace", "in_place", "op"])]
    counts: Option<String>,
    /// Give the counts on the host, as ncclAllToAllv does, and not in device memory
    #[arg(long, requires = "counts")]
    host_counts: bool,
    /// i8, u8, i32, u32, i64, u64, f16, bf16, f32, f64, f8e4m3[ocp|fnuz] or f8e5m2[ocp|fnuz] [default: f32, or that of --input]
    #[arg(long, value_name = "TYPE")]
    dtype: Option<DataType>,
    /// sum, prod, max, min, avg or mulsum, in which rank r multiplies by r % 3 + 1
    #[arg(long, default_value = "sum", value_parser = ranks::parse_op)]
    op: ReduceOp,
    /// Let input and output share memory
    #[arg(long)]
    in_place: bool,
    /// Run on this array, which has one row for each rank
    #[arg(long, value_name = "IN.npy", requires = "output")]
    input: Option<PathBuf>,
    /// Where the result of --input goes
    #[arg(long, value_name = "OUT.npy", requires = "input")]
    output: Option<PathBuf>,
    /// Record when each step of one more call ran, for Perfetto or `msccl view`
    #[arg(long, value_name = "TRACE.json")]
    trace: Option<PathBuf>,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Outcome {
    if let Some(name) = &args.counts {
        return uneven::run(args, name);
    }
    let bytes = args.bytes.unwrap_or(DEFAULT_BYTES);
    let schedule = args.schedule.load_for(ranks::job()?.map(|job| job.ranks))?;
    let placement = placement(schedule.proved(), args.in_place)?;
    let algorithm = schedule.algorithm();
    let input = args.input.as_ref().map(|path| npy::read(path, args.dtype)).transpose()?;
    let dtype = input.as_ref().map(|it| it.dtype).or(args.dtype).unwrap_or(DataType::F32);
    let mut trial = Trial { placement, dtype, op: args.op, ..Trial::of(&algorithm, 0) };
    trial.count = match &input {
        Some(input) => count_of_rows(&trial, input)?,
        None => ranks::count_within(&trial, bytes),
    };
    if trial.count == 0 && bytes > 0 && input.is_none() {
        return Err(Failure::Usage(format!(
            "{bytes} bytes are too few for one {dtype} in every part of `{}`",
            algorithm.name()
        )));
    }

    let mut options = args.ranks.options(args.schedule.options.protocol)?;
    options.trace = args.trace.is_some();
    let ranks = args.ranks.start(algorithm.ranks(), trial.bytes(), &options)?;
    let findings = match input.zip(args.output.as_ref()) {
        None => ranks.check(&trial, 0)?,
        Some((input, path)) => {
            let rows = ranks.gather(|rig| {
                let rank = rig.comm.rank();
                rig.run(&trial, &input.rows[rank][..trial.lengths(rank).0 * dtype.size()])
            })?;
            if ranks.leads() {
                npy::write(path, &npy::Rows { dtype, rows })?;
            }
            Findings::default()
        }
    };
    if ranks.leads() {
        report(args, &ranks, &trial, &findings)?;
    }
    if let Some(path) = &args.trace {
        trace::record(&ranks, &trial, schedule.proved().sources(), path)?;
    }
    verdict(findings)
}

fn verdict(findings: Findings) -> Outcome {
    match findings.first {
        Some(first) => {
            Err(Failure::Failed(format!("{} elements are wrong: {first}", findings.wrong)))
        }
        None => Ok(()),
    }
}

/// A schedule that serves one placement runs in that one.
fn placement(schedule: &Schedule, in_place: bool) -> Outcome<Placement> {
    let wanted = if in_place { Placement::InPlace } else { Placement::OutOfPlace };
    match schedule.for_placement(wanted) {
        Some(_) => Ok(wanted),
        None if in_place => Err(Failure::Usage(format!(
            "`{}` serves only out-of-place calls",
            schedule.header().name
        ))),
        None => Ok(Placement::InPlace),
    }
}

fn count_of_rows(trial: &Trial, input: &npy::Rows) -> Outcome<usize> {
    let shape = &trial.shape;
    if input.rows.len() != shape.ranks {
        return Err(Failure::Usage(format!(
            "the input has {} rows, and the schedule {} ranks",
            input.rows.len(),
            shape.ranks
        )));
    }
    let columns = input.rows[0].len() / input.dtype.size();
    let root = shape.collective.root().unwrap_or_default();
    let chunks = shape.input_chunks(root).max(1) as usize;
    let count = columns * shape.segment_chunks as usize / chunks;
    if (Trial { count, ..trial.clone() }).lengths(root.index()).0 != columns {
        let parts = chunks.div_ceil(shape.segment_chunks as usize);
        return Err(Failure::Usage(format!(
            "the input's rows of {columns} elements do not divide into {parts} equal shares"
        )));
    }
    Ok(count)
}

fn report(args: &Args, ranks: &Ranks, trial: &Trial, findings: &Findings) -> Outcome {
    let (kind, device, op) = (trial.kind(), ranks.device(), ranks::op_name(trial.op));
    let Trial { dtype, placement, count, .. } = *trial;
    let Some(choice) = ranks.rigs[0].comm.last_choice() else { return Ok(()) };
    if args.json {
        return output::json(&serde_json::json!({
            "algorithm": choice.algorithm,
            "form": choice.form.name(),
            "protocol": choice.protocol.name(),
            "collective": kind.name(),
            "ranks": trial.shape.ranks,
            "backend": device.backend().to_string(),
            "device": device.name(),
            "bytes": trial.bytes(),
            "count": count,
            "dtype": dtype.name(),
            "op": kind.reduces().then_some(op),
            "in_place": placement == Placement::InPlace,
            "checked": findings.checked,
            "wrong": findings.wrong,
        }));
    }
    let op = if kind.reduces() { format!(" {op}") } else { String::new() };
    let verdict = match (&args.output, findings.checked, findings.wrong) {
        (Some(path), ..) => format!("wrote {}", path.display()),
        (None, 0, 0) if count > 0 => {
            "result not checked: the schedule does not say what it computes".into()
        }
        (None, checked, 0) => format!("all {checked} elements right"),
        (None, checked, wrong) => format!("{wrong} of {checked} elements WRONG"),
    };
    let (name, ranks, bytes) = (&choice.algorithm, trial.shape.ranks, trial.bytes());
    output::line(format_args!(
        "{name}: {kind} on {ranks} ranks, {bytes} bytes of {dtype}{op}, {placement}: {verdict}"
    ))?;
    output::line(format_args!(
        "ran on {} in the {} form, with {}",
        device.name(),
        choice.form,
        choice.protocol
    ))
}
