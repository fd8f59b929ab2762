//! `msccl bench --counts`: a sweep of uneven all-to-alls.

use super::{Args, DEFAULT_BYTES};
use crate::counts;
use crate::failure::Outcome;
use msccl_harness::ShareTrial;
use serde::Serialize;

#[derive(Serialize)]
struct Row {
    /// Of the largest buffer of any rank, and of all shares together.
    bytes: usize,
    total_bytes: usize,
    dtype: &'static str,
    time_us: f64,
    /// For the mean of what the ranks send.
    algbw: f64,
    wrong: Option<u64>,
    algorithm: String,
}

pub fn run(args: &Args, name: &str) -> Outcome {
    let traffic = counts::find(name)?;
    let wanted = (args.ranks.or(traffic.ranks()), args.default_ranks()?);
    let (algorithm, count) = counts::subject(&args.schedule, wanted, false)?;
    let sizes = match args.minbytes.or(args.maxbytes) {
        Some(_) => super::sizes(args)?.into_iter().map(Some).collect(),
        None => vec![None],
    };
    let trial = |dtype, size| -> Outcome<_> {
        let counts = traffic.counts(count, dtype, (size, DEFAULT_BYTES))?;
        let (algorithm, on_device, offset) =
            (algorithm.clone(), !args.host_counts, args.unalign.into());
        Ok(ShareTrial { algorithm, on_device, dtype, offset, ..ShareTrial::new(counts) })
    };
    let dtypes = super::dtypes(args)?;
    let cases = || dtypes.iter().flat_map(|&dtype| sizes.iter().map(move |&size| (dtype, size)));
    let room = cases()
        .try_fold(0, |most, (dtype, size)| trial(dtype, size).map(|it| it.bytes().max(most)))?;
    let options = args.rank_args.options(args.schedule.options.protocol)?;
    let ranks = args.rank_args.start(count, room, &options)?;

    let place = if args.host_counts { "host" } else { "device" };
    args.say(
        &ranks,
        format_args!(
            "# alltoallv of {name}, with counts on the {place}, {}\n#",
            args.setting(&ranks)
        ),
    )?;
    args.say(&ranks, "#    largest        total    type      time   algbw #wrong  algorithm")?;
    args.say(&ranks, "#        (B)          (B)              (us)  (GB/s)")?;
    let mut rows = Vec::new();
    for (dtype, size) in (0..args.run_cycles).flat_map(|_| cases()) {
        let trial = trial(dtype, size)?;
        // The counts are in the buffers, so those are filled even if nothing is checked.
        ranks.gather(|rig| trial.fill(rig, 0))?;
        let wrong = args.wrong(&ranks, |rig, salt| trial.run_checked(rig, salt))?;
        let time_us =
            args.time_us(&ranks, |rig| args.timing().rounds_of(rig, &trial.calls(rig)?))?;
        let [bytes, total_bytes] = [trial.input_rows.max(trial.capacity), trial.counts.total()]
            .map(|it| it * dtype.size());
        let (algbw, algorithm) =
            (total_bytes as f64 / count as f64 / time_us / 1e3, ranks.routes());
        let shown = wrong.map_or("N/A".into(), |it| it.to_string());
        let dtype = dtype.name();
        args.say(&ranks, format_args!("{bytes:12} {total_bytes:12} {dtype:>7} {time_us:9.2} {algbw:7.2} {shown:>6}  {algorithm}"))?;
        rows.push(Row { bytes, total_bytes, dtype, time_us, algbw, wrong, algorithm });
    }
    let wrong = rows.iter().filter_map(|it| it.wrong).sum();
    args.say_verdict(&ranks, wrong)?;
    args.finish(&ranks, "alltoallv", &rows, wrong)
}
