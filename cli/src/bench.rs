//! `msccl bench`: a sweep over sizes, with the flags and columns of nccl-tests.

mod experts;
mod uneven;

use crate::failure::{Failure, Outcome};
use crate::input::ScheduleArgs;
use crate::ranks::{self, RankArgs, Ranks, Timing};
use crate::{counts, output};
use msccl::size;
use msccl_compiler::{Collective, CollectiveKind, Placement, Rank, Shape};
use msccl_executor::{Backend, DataType, Error, ReduceOp};
use msccl_harness::{Findings, Rig, Trial};
use serde::Serialize;
use std::time::Duration;

const DEFAULT_RANKS: usize = 8;
const DEFAULT_BYTES: u64 = 32 << 20;
const EAGER_ROUNDS: usize = 5;

#[derive(clap::Args)]
#[command(mut_arg("file", |it| it.help("A schedule, a collective whose algorithm is selected for each size, or dispatch")))]
#[command(mut_arg("root", |it| it.short('r')))]
#[command(after_help = "Examples:
  msccl bench allreduce -b 1K -e 32M -f 2 -g 8
  msccl bench my_ring.msccl -b 4M -e 4M -d bf16
  msccl bench alltoall_bruck --counts zipf -b 1K -e 1M -f 4
  msccl bench dispatch --tokens 1,128 --hidden 2048")]
pub struct Args {
    #[command(flatten)]
    schedule: ScheduleArgs,
    #[command(flatten)]
    rank_args: RankArgs,
    /// How many ranks [default: the job's, the schedule's, the GPUs if there are several, or 8]
    #[arg(short = 'g', long, visible_alias = "ngpus")]
    ranks: Option<usize>,
    /// The smallest size of a rank's larger buffer [default: 32M, or that of a file of --counts]
    #[arg(short = 'b', long, value_parser = size::parse)]
    minbytes: Option<u64>,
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
    /// A type, such as float or bf16, or all [default: float, or bf16 for dispatch]
    #[arg(short = 'd', long, visible_alias = "dtype")]
    datatype: Option<String>,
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
    #[arg(long, value_name = "FILE|SKEW", help = counts::HELP, conflicts_with = "tokens")]
    counts: Option<String>,
    /// Give the counts on the host, as ncclAllToAllv does, and not in device memory
    #[arg(long, requires = "counts")]
    host_counts: bool,
    #[command(flatten)]
    experts: experts::ExpertArgs,
}

impl Args {
    fn timing(&self) -> Timing {
        let graph = self.cudagraph > 0;
        let rounds = if graph { self.cudagraph } else { EAGER_ROUNDS };
        let (warm_ups, calls) = (self.warmup_iters, self.iters as usize);
        Timing { warm_ups, calls, rounds, graph, chained: self.chained }
    }

    /// Microseconds in the median round, of those that `rounds` gives for each rank.
    fn time_us(
        &self,
        ranks: &Ranks,
        rounds: impl Fn(&Rig) -> Result<Vec<Duration>, Error> + Sync,
    ) -> Outcome<f64> {
        let times_us = ranks.time_by(rounds, self.timing(), |times| match self.average {
            0 => times[0],
            1 => times.iter().sum::<f64>() / times.len() as f64,
            2 => times.iter().copied().fold(f64::MAX, f64::min),
            _ => ranks::slowest(times),
        })?;
        Ok(times_us[times_us.len() / 2])
    }

    /// The wrong elements of all the checked calls, or `None` if there are none.
    fn wrong(
        &self,
        ranks: &Ranks,
        check: impl Fn(&Rig, u64) -> Result<Findings, Error> + Sync,
    ) -> Outcome<Option<u64>> {
        let of_call = |salt| ranks.findings(|rig| check(rig, salt)).map(|it| it.wrong);
        (self.check > 0).then(|| (0..self.check).map(of_call).sum()).transpose()
    }

    fn default_ranks(&self) -> Outcome<usize> {
        let gpus = self.rank_args.backend().device_count()?;
        Ok(if gpus > 1 { gpus } else { DEFAULT_RANKS })
    }

    /// What a table's first line ends with.
    fn setting(&self, ranks: &Ranks) -> String {
        let mode = match ranks.device().backend() {
            Backend::Cpu => "calls",
            _ if self.cudagraph > 0 && self.chained => "chained calls in a graph",
            _ if self.cudagraph > 0 => "calls in a graph",
            _ if self.chained => "chained eager calls",
            _ => "eager calls",
        };
        let (count, device) = (ranks.rigs[0].comm.ranks(), ranks.device().name());
        format!("on {count} ranks, {device}, rounds of {} {mode}", self.iters)
    }

    /// Prints a line of the table, unless another process does or JSON is asked for.
    fn say(&self, ranks: &Ranks, line: impl std::fmt::Display) -> Outcome {
        if ranks.leads() && !self.json { output::line(line) } else { Ok(()) }
    }

    fn say_verdict(&self, ranks: &Ranks, wrong: u64) -> Outcome {
        let verdict = if wrong == 0 { "OK" } else { "FAILED" };
        self.say(ranks, format_args!("# Out of bounds values : {wrong} {verdict}"))
    }

    /// Prints the JSON, if that is asked for, and fails if any element was wrong.
    fn finish(
        &self,
        ranks: &Ranks,
        collective: &str,
        rows: &[impl Serialize],
        wrong: u64,
    ) -> Outcome {
        if ranks.leads() && self.json {
            let (count, device) = (ranks.rigs[0].comm.ranks(), ranks.device().name());
            output::json(
                &serde_json::json!({ "collective": collective, "ranks": count, "device": device, "rows": rows, "wrong": wrong }),
            )?;
        }
        if wrong == 0 {
            Ok(())
        } else {
            Err(Failure::Failed(format!("{wrong} elements were wrong")))
        }
    }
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
    if args.experts.are_given() || experts::is_named(&args.schedule.file) {
        return experts::run(args);
    } else if let Some(name) = &args.counts {
        return uneven::run(args, name);
    }
    let (subject, placements) = subject(args)?;
    let sizes = sizes(args)?;
    let dtypes = dtypes(args)?;
    let ops = one_or_all(&args.op, &ranks::OPS.map(|it| it.1), ranks::parse_op)?;
    let ops = if subject.kind().reduces() { ops } else { vec![ReduceOp::Sum] };
    let options = args.rank_args.options(args.schedule.options.protocol)?;
    let ranks =
        args.rank_args.start(subject.shape.ranks, sizes[sizes.len() - 1] as usize, &options)?;
    let say = |line: String| args.say(&ranks, line);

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
    args.say_verdict(&ranks, wrong)?;
    say(format!("# Avg bus bandwidth    : {mean_busbw:.4}"))?;
    args.finish(&ranks, subject.kind().name(), &rows, wrong)
}

fn dtypes(args: &Args) -> Outcome<Vec<DataType>> {
    one_or_all(args.datatype.as_deref().unwrap_or("float"), DataType::ALL, str::parse)
}

/// What to time, at no size yet, and in which placements.
fn subject(args: &Args) -> Outcome<(Trial, Vec<Placement>)> {
    let ranks = args.ranks.or(ranks::job()?.map(|job| job.ranks));
    let root = Rank(args.schedule.options.root.unwrap_or(0));
    let kind = args.schedule.file.parse::<CollectiveKind>().ok();
    if let Some(collective) = kind.and_then(|kind| Collective::standard(kind, root)) {
        let ranks = ranks.unwrap_or(args.default_ranks()?);
        return Ok((
            Trial::new(Shape { collective, ranks, segment_chunks: 1 }, 0),
            Placement::ALL.into(),
        ));
    }
    let schedule = args.schedule.load_for(ranks)?;
    let placements = schedule.proved().proofs().iter().map(|proof| proof.placement()).collect();
    Ok((Trial::of(&schedule.algorithm(), 0), placements))
}

fn sizes(args: &Args) -> Outcome<Vec<u64>> {
    const MOST_SIZES: usize = 100_000;
    let first = args.minbytes.unwrap_or(DEFAULT_BYTES);
    let last = args.maxbytes.unwrap_or(first.max(DEFAULT_BYTES));
    let next = |&size: &u64| match args.stepfactor {
        0 | 1 => size.checked_add(args.stepbytes),
        factor => size.checked_mul(factor).map(|it| it.max(1)),
    };
    let sweep = std::iter::successors(Some(first), next).take_while(|&size| size <= last);
    let sizes: Vec<_> = sweep.take(MOST_SIZES + 1).collect();
    match sizes.len() {
        0 => Err(Failure::Usage(format!("-b is {first} bytes, which is more than -e"))),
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
    let time_us = args.time_us(ranks, |rig| args.timing().rounds_of(rig, &rig.calls(trial)?))?;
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
    let (names, units) = ("     time   algbw   busbw #wrong", "     (us)  (GB/s)  (GB/s)       ");
    format!(
        "# {} {}\n#\n#{:51}{:^32}{:^32}\n\
         #       size        count    type   redop  root {names}{names}  algorithm\n\
         #        (B)   (elements)                       {units}{}",
        subject.kind(),
        args.setting(ranks),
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
