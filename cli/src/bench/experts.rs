//! `msccl bench dispatch`: dispatch and combine, with experts that are chosen at random and do nothing.

use super::Args;
use crate::counts;
use crate::failure::{Failure, Outcome};
use crate::ranks::Ranks;
use crate::simulate::{Sizes, parse_sizes};
use msccl_executor::{Algorithm, DataType, Dispatcher, RowLayout};
use msccl_harness::{ExpertTrial, Rig, Turn};
use serde::Serialize;

/// The fp8 values that share one f32 scale.
const SCALED_TOGETHER: usize = 128;
/// Keeps the sizes of a trial's buffers from overflowing before the dispatcher has judged them.
const MOST: i64 = 1 << 20;

/// The defaults are DeepSeek-V3's, in decoding.
#[derive(clap::Args)]
#[command(next_help_heading = "Dispatch and combine")]
pub struct ExpertArgs {
    /// The tokens of each rank; or several, as 1,128; or a range to double through, as 1..4K [default: 128]
    #[arg(long, value_name = "COUNTS", value_parser = parse_sizes, conflicts_with_all = ["minbytes", "maxbytes"])]
    tokens: Option<Sizes>,
    /// The elements of a token [default: 7168]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=MOST))]
    hidden: Option<u32>,
    /// The experts that each token chooses [default: 8]
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u16).range(1..=512))]
    top_k: Option<u16>,
    /// The experts of all ranks together [default: 256]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MOST))]
    experts: Option<u32>,
    /// Dispatch a byte for each element, with a scale for each 128; the results keep their type
    #[arg(long)]
    fp8: bool,
    /// Group the received rows by expert, each group from a multiple of this power of two
    #[arg(long, value_name = "ALIGNMENT", value_parser = clap::value_parser!(u32).range(1..=1024))]
    by_expert: Option<u32>,
}

impl ExpertArgs {
    pub fn are_given(&self) -> bool {
        self.tokens.is_some()
            || self.hidden.or(self.experts).or(self.by_expert).is_some()
            || self.top_k.is_some()
            || self.fp8
    }

    fn trial(&self, tokens: Vec<usize>, dtype: DataType) -> ExpertTrial {
        let hidden = self.hidden.unwrap_or(7168) as usize;
        let (row_bytes, scale_bytes) = if self.fp8 {
            (hidden, 4 * hidden.div_ceil(SCALED_TOGETHER))
        } else {
            (hidden * dtype.size(), 0)
        };
        let (top_k, experts) =
            (self.top_k.unwrap_or(8).into(), self.experts.unwrap_or(256) as usize);
        ExpertTrial {
            row_bytes,
            scale_bytes,
            dtype,
            layout: self
                .by_expert
                .map_or(RowLayout::BySender, |it| RowLayout::ByExpert { alignment: it as usize }),
            ..ExpertTrial::new(tokens, hidden, top_k, experts)
        }
    }
}

pub fn is_named(word: &str) -> bool {
    ["dispatch", "combine"].contains(&word) && !std::path::Path::new(word).is_file()
}

#[derive(Serialize)]
struct Row {
    tokens: usize,
    /// The mean that a rank receives.
    rows: f64,
    dispatch_us: f64,
    combine_us: f64,
    both_us: f64,
    /// Of a rank's rows both ways, over the time of both.
    algbw: f64,
    wrong: Option<u64>,
    algorithm: String,
}

pub fn run(args: &Args) -> Outcome {
    if args.counts.is_some() || args.minbytes.or(args.maxbytes).is_some() {
        return Err(Failure::Usage(
            "dispatch and combine take --tokens, and no sizes or counts".into(),
        ));
    }
    let dtype = match args.datatype.as_deref().map_or(Ok(DataType::Bf16), str::parse) {
        Ok(dtype @ (DataType::F32 | DataType::F16 | DataType::Bf16)) => dtype,
        _ => {
            return Err(Failure::Usage(
                "combine adds f32, f16 or bf16; --fp8 dispatches fp8".into(),
            ));
        }
    };
    let counts = args.experts.tokens.as_ref().map_or(&[128][..], |it| &it.0);
    let most = counts[counts.len() - 1];
    if most > MOST as u64 {
        return Err(Failure::Usage(format!("{most} tokens are past the limit of {MOST}")));
    }
    let wanted = (args.ranks, args.default_ranks()?);
    let (algorithm, count) =
        counts::subject(&args.schedule, wanted, is_named(&args.schedule.file))?;
    let trial = |tokens: u64| ExpertTrial {
        offset: args.unalign.into(),
        ..args.experts.trial(vec![tokens as usize; count], dtype)
    };
    let options = args.rank_args.options(args.schedule.options.protocol)?;
    let largest @ ExpertTrial { hidden, top_k, experts, .. } = &trial(most);
    let ranks = args.rank_args.start(count, largest.bytes(), &options)?;

    let sent = if args.experts.fp8 { ", sent as fp8" } else { "" };
    let setting = args.setting(&ranks);
    args.say(&ranks, format_args!("# dispatch and combine of {hidden} {dtype}{sent}, {top_k} of {experts} experts, {setting}\n#"))?;
    args.say(
        &ranks,
        "#  tokens      rows  dispatch   combine      both   algbw #wrong  algorithm",
    )?;
    args.say(&ranks, "#                        (us)      (us)      (us)  (GB/s)")?;
    let mut rows = Vec::new();
    for &tokens in (0..args.run_cycles).flat_map(|_| counts) {
        let row = measure(args, &ranks, &trial(tokens), algorithm.as_ref())?;
        args.say(&ranks, &row)?;
        rows.push(row);
    }
    let wrong = rows.iter().filter_map(|it| it.wrong).sum();
    args.say_verdict(&ranks, wrong)?;
    args.finish(&ranks, "dispatch", &rows, wrong)
}

fn measure(
    args: &Args,
    ranks: &Ranks,
    trial: &ExpertTrial,
    algorithm: Option<&Algorithm>,
) -> Outcome<Row> {
    let dispatchers = msccl_harness::on_each(&ranks.rigs, |rig| match algorithm {
        Some(algorithm) => Dispatcher::along(&rig.comm, &trial.config(), algorithm),
        None => Dispatcher::new(&rig.comm, &trial.config()),
    })?;
    let own = |rig: &Rig| &dispatchers[rig.comm.rank() - ranks.rigs[0].comm.rank()];
    // The ids are in the buffers, so those are filled even if nothing is checked.
    if args.check == 0 {
        ranks.gather(|rig| trial.fill(rig, 0))?;
    }
    let wrong = args.wrong(ranks, |rig, salt| trial.run_checked(rig, own(rig), salt))?;
    let time_us = |turn| {
        args.time_us(ranks, |rig| args.timing().rounds_of(rig, &trial.calls(rig, own(rig), turn)?))
    };
    let (dispatch_us, combine_us, both_us) =
        (time_us(Turn::Dispatch)?, time_us(Turn::Combine)?, time_us(Turn::Echo)?);
    let salt = args.check.saturating_sub(1);
    let arrivals = ranks.gather(|rig| Ok(trial.arrivals(rig.comm.rank(), salt).len()))?;
    let rows = arrivals.iter().sum::<usize>() as f64 / arrivals.len() as f64;
    let algbw =
        rows * (trial.row_bytes + trial.scale_bytes + trial.result_bytes()) as f64 / both_us / 1e3;
    let (tokens, algorithm) = (trial.tokens[0], ranks.routes());
    Ok(Row { tokens, rows, dispatch_us, combine_us, both_us, algbw, wrong, algorithm })
}

impl std::fmt::Display for Row {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Row { tokens, rows, dispatch_us, combine_us, both_us, algbw, wrong, algorithm } = self;
        let wrong = wrong.map_or("N/A".into(), |it| it.to_string());
        write!(
            f,
            "{tokens:9} {rows:9.1} {dispatch_us:9.2} {combine_us:9.2} {both_us:9.2} {algbw:7.2} {wrong:>6}  {algorithm}"
        )
    }
}
