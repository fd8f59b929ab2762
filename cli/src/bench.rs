//! `msccl bench`: a sweep over sizes, with the flags and columns of nccl-tests.

use crate::failure::{Failure, Outcome};
use crate::input::ScheduleArgs;
use crate::ranks::{self, RankArgs, Ranks, Timing};
use crate::{output, size};
use msccl_compiler::{Collective, CollectiveKind, Placement, Rank, Shape};
use msccl_executor::{Algorithm, Backend, DataType, ReduceOp};
use msccl_harness::Trial;
use serde::Serialize;
use std::sync::Arc;

const DEFAULT_RANKS: usize = 8;
const EAGER_ROUNDS: usize = 5;

#[derive(clap::Args)]
#[command(mut_arg("file", |it| it.help("A schedule, or a collective whose algorithm is selected for each size")))]
#[command(mut_arg("root", |it| it.short('r')))]
#[command(after_help = "Examples:
  msccl bench allreduce -b 1K -e 32M -f 2 -g 8
  msccl bench my_ring.msccl -b 4M -e 4M -d bf16")]
pub struct Args {
    #[command(flatten)]
    schedule: ScheduleArgs,
    #[command(flatten)]
    rank_args: RankArgs,
    /// How many ranks [default: the job's, the schedule's, the GPUs if there are several, or 8]
    #[arg(short = 'g', long, visible_alias = "ngpus")]
    ranks: Option<usize>,
    /// The smallest size of a rank's larger buffer
    #[arg(short = 'b', long, default_value = "32M", value_parser = size::parse)]
    minbytes: u64,
    /// The largest size [default: 32M, or the smallest if that is more]
    #[arg(short = 'e', long, value_parser = size::parse)]
    maxbytes: Option<u64>,
    /// Added to each size to give the next
    #[arg(short = 'i', long, default_value = "1M", value_parser = size::parse)]
    stepbytes: u64,
    /// Multiplies each size instead, if over 1
    #[arg(short = 'f', long, default_value_t = 1)]
    stepfactor: u64,
    /// Calls in each timed round
    #[arg(short = 'n', long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    iters: u32,
    /// Calls before the first round
    #[arg(short = 'w', long, alias = "warmup_iters", default_value_t = 1)]
    warmup_iters: usize,
    /// How often to run the sweep
    #[arg(short = 'N', long, alias = "run_cycles", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    run_cycles: u32,
    /// sum, prod, max, min, avg, mulsum or all
    #[arg(short = 'o', long, default_value = "sum")]
    op: String,
    /// A type, such as float or bf16, or all
    #[arg(short = 'd', long, visible_alias = "dtype", default_value = "float")]
    datatype: String,
    /// Calls whose every element is checked
    #[arg(short = 'c', long, default_value_t = 1)]
    check: u64,
    /// Whose time counts: 0 rank 0's, 1 the mean, 2 the least, 3 the greatest
    #[arg(short = 'a', long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(..4))]
    average: u8,
    /// Capture the calls in a graph, and replay it this many times
    #[arg(short = 'G', long, default_value_t = 0)]
    cudagraph: usize,
    /// Put an empty kernel before each call, as a model's layers do; its time is included
    #[arg(long)]
    chained: bool,
    /// Move the buffers off their alignment by this many elements
    #[arg(short = 'u', long, default_value_t = 0, value_parser = clap::value_parser!(u8).range(..32))]
    unalign: u8,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    bytes: usize,
    count: usize,
    dtype: &'static str,
    op: Option<&'static str>,
    root: Option<u16>,
    out_of_place: Option<Measure>,
    in_place: Option<Measure>,
}

#[derive(Serialize)]
struct Measure {
    time_us: f64,
    algbw: f64,
    busbw: f64,
    /// `None` if nothing was checked.
    wrong: Option<u64>,
    algorithm: String,
}

pub fn run(args: &Args) -> Outcome {
    let (subject, placements) = subject(args)?;
    let sizes = sizes(args)?;
    let dtypes = one_or_all(&args.datatype, DataType::ALL, str::parse)?;
    let ops = one_or_all(&args.op, &ranks::OPS.map(|it| it.1), ranks::parse_op)?;
    let ops = if subject.kind().reduces() { ops } else { vec![ReduceOp::Sum] };
    let options = args.rank_args.options(args.schedule.options.protocol)?;
    let ranks =
        args.rank_args.start(subject.shape.ranks, sizes[sizes.len() - 1] as usize, &options)?;
    let say = |line: String| if ranks.leads() && !args.json { output::line(line) } else { Ok(()) };

    say(header(args, &ranks, &subject))?;
    let mut rows = Vec::new();
    for _ in 0..args.run_cycles {
        for (&dtype, &op) in dtypes.iter().flat_map(|dtype| ops.iter().map(move |op| (dtype, op))) {
            for &bytes in &sizes {
                let mut trial = Trial { dtype, op, offset: args.unalign.into(), ..subject.clone() };
                trial.count = ranks::count_within(&trial, bytes);
                let row = measure_row(args, &ranks, &trial, &placements)?;
                say(row.to_string())?;
                rows.push(row);
            }
        }
    }

    let measures = || rows.iter().flat_map(|row| row.out_of_place.iter().chain(&row.in_place));
    let wrong: u64 = measures().filter_map(|it| it.wrong).sum();
    let mean_busbw = measures().map(|it| it.busbw).sum::<f64>() / measures().count() as f64;
    say(format!("# Out of bounds values : {wrong} {}", if wrong == 0 { "OK" } else { "FAILED" }))?;
    say(format!("# Avg bus bandwidth    : {mean_busbw:.4}"))?;
    if ranks.leads() && args.json {
        let (collective, device) = (subject.kind().name(), ranks.device().name());
        output::json(
            &serde_json::json!({ "collective": collective, "ranks": subject.shape.ranks, "device": device, "rows": rows, "wrong": wrong }),
        )?;
    }
    if wrong == 0 { Ok(()) } else { Err(Failure::Failed(format!("{wrong} elements were wrong"))) }
}

/// What to time, at no size yet, and in which placements.
fn subject(args: &Args) -> Outcome<(Trial, Vec<Placement>)> {
    let ranks = args.ranks.or(ranks::job()?.map(|job| job.ranks));
    let root = Rank(args.schedule.options.root.unwrap_or(0));
    let kind = args.schedule.file.parse::<CollectiveKind>().ok();
    if let Some(collective) = kind.and_then(|kind| Collective::standard(kind, root)) {
        let gpus = args.rank_args.backend().device_count()?;
        let ranks = ranks.unwrap_or(if gpus > 1 { gpus } else { DEFAULT_RANKS });
        return Ok((
            Trial::new(Shape { collective, ranks, segment_chunks: 1 }, 0),
            Placement::ALL.into(),
        ));
    }
    let schedule = args.schedule.load_for(ranks)?;
    let placements = schedule.proofs().iter().map(|proof| proof.placement()).collect();
    Ok((Trial::of(&Algorithm::of(Arc::new(schedule)), 0), placements))
}

fn sizes(args: &Args) -> Outcome<Vec<u64>> {
    const MOST_SIZES: usize = 100_000;
    let last = args.maxbytes.unwrap_or(args.minbytes.max(32 << 20));
    let next = |&size: &u64| match args.stepfactor {
        0 | 1 => size.checked_add(args.stepbytes),
        factor => size.checked_mul(factor).map(|it| it.max(1)),
    };
    let sweep = std::iter::successors(Some(args.minbytes), next).take_while(|&size| size <= last);
    let sizes: Vec<_> = sweep.take(MOST_SIZES + 1).collect();
    match sizes.len() {
        0 => Err(Failure::Usage(format!("-b is {} bytes, which is more than -e", args.minbytes))),
        1..=MOST_SIZES => Ok(sizes),
        _ => Err(Failure::Usage(format!("the sweep has over {MOST_SIZES} sizes; raise -i or -f"))),
    }
}

pub fn one_or_all<T: Copy>(
    word: &str,
    all: &[T],
    parse: impl Fn(&str) -> Result<T, String>,
) -> Outcome<Vec<T>> {
    if word == "all" { Ok(all.to_vec()) } else { Ok(vec![parse(word).map_err(Failure::Usage)?]) }
}

fn measure_row(
    args: &Args,
    ranks: &Ranks,
    trial: &Trial,
    placements: &[Placement],
) -> Outcome<Row> {
    let in_placement = |placement| {
        let served = placements.contains(&placement);
        served.then(|| measure(args, ranks, &Trial { placement, ..trial.clone() })).transpose()
    };
    Ok(Row {
        bytes: trial.bytes(),
        count: trial.count,
        dtype: trial.dtype.name(),
        op: trial.kind().reduces().then(|| ranks::op_name(trial.op)),
        root: trial.shape.collective.root().map(|root| root.0),
        out_of_place: in_placement(Placement::OutOfPlace)?,
        in_place: in_placement(Placement::InPlace)?,
    })
}

fn measure(args: &Args, ranks: &Ranks, trial: &Trial) -> Outcome<Measure> {
    // Checking comes first, so that the timed calls run on its data and not on zeros.
    let mut wrong = None;
    for salt in 0..args.check {
        let findings = ranks.check(trial, salt)?;
        wrong =
            (findings.checked > 0 || trial.count == 0).then(|| wrong.unwrap_or(0) + findings.wrong);
    }
    let graph = args.cudagraph > 0;
    let rounds = if graph { args.cudagraph } else { EAGER_ROUNDS };
    let timing = Timing {
        warm_ups: args.warmup_iters,
        calls: args.iters as usize,
        rounds,
        graph,
        chained: args.chained,
    };
    let times_us = ranks.time(trial, timing, |times| match args.average {
        0 => times[0],
        1 => times.iter().sum::<f64>() / times.len() as f64,
        2 => times.iter().copied().fold(f64::MAX, f64::min),
        _ => ranks::slowest(times),
    })?;
    let time_us = times_us[times_us.len() / 2];
    let algbw = trial.bytes() as f64 / time_us / 1e3;
    let others = (trial.shape.ranks - 1) as f64 / trial.shape.ranks as f64;
    let factor = match trial.kind() {
        CollectiveKind::AllReduce => 2.0 * others,
        CollectiveKind::Broadcast | CollectiveKind::Reduce | CollectiveKind::Custom => 1.0,
        _ => others,
    };
    Ok(Measure { time_us, algbw, busbw: algbw * factor, wrong, algorithm: ranks.choice() })
}

fn header(args: &Args, ranks: &Ranks, subject: &Trial) -> String {
    let mode = match ranks.device().backend() {
        Backend::Cpu => "calls",
        _ if args.cudagraph > 0 && args.chained => "chained calls in a graph",
        _ if args.cudagraph > 0 => "calls in a graph",
        _ if args.chained => "chained eager calls",
        _ => "eager calls",
    };
    let (names, units) = ("     time   algbw   busbw #wrong", "     (us)  (GB/s)  (GB/s)       ");
    format!(
        "# {} on {} ranks, {}, rounds of {} {mode}\n#\n#{:51}{:^32}{:^32}\n\
         #       size        count    type   redop  root {names}{names}  algorithm\n\
         #        (B)   (elements)                       {units}{}",
        subject.kind(),
        subject.shape.ranks,
        ranks.device().name(),
        args.iters,
        "",
        "out-of-place",
        "in-place",
        units.trim_end(),
    )
}

impl std::fmt::Display for Row {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (op, root) = (self.op.unwrap_or("none"), self.root.map_or(-1, i32::from));
        write!(f, "{:12} {:12} {:>7} {op:>7} {root:5} ", self.bytes, self.count, self.dtype)?;
        let mut algorithms = Vec::new();
        for measure in [&self.out_of_place, &self.in_place] {
            let Some(Measure { time_us, algbw, busbw, wrong, algorithm }) = measure else {
                write!(f, " {0:>8} {0:>7} {0:>7} {0:>6}", "N/A")?;
                continue;
            };
            let wrong = wrong.map_or("N/A".into(), |it| it.to_string());
            write!(f, " {time_us:8.2} {algbw:7.2} {busbw:7.2} {wrong:>6}")?;
            algorithms.push(algorithm.as_str());
        }
        algorithms.dedup();
        write!(f, "  {}", algorithms.join(","))
    }
}
