//! `msccl run --counts`: one uneven all-to-all, of which every element is checked.

use super::{Args, DEFAULT_BYTES};
use crate::counts;
use crate::failure::Outcome;
use crate::output;
use msccl_executor::DataType;
use msccl_harness::ShareTrial;

/// The ranks of a skew that is left to selection.
const DEFAULT_RANKS: usize = 8;

pub fn run(args: &Args, name: &str) -> Outcome {
    let traffic = counts::find(name)?;
    let (algorithm, count) =
        counts::subject(&args.schedule, (traffic.ranks(), DEFAULT_RANKS), false)?;
    let dtype = args.dtype.unwrap_or(DataType::F32);
    let counts = traffic.counts(count, dtype, (args.bytes, DEFAULT_BYTES))?;
    let trial =
        ShareTrial { algorithm, dtype, on_device: !args.host_counts, ..ShareTrial::new(counts) };
    let options = args.ranks.options(args.schedule.options.protocol)?;
    let ranks = args.ranks.start(count, trial.bytes(), &options)?;
    let findings = ranks.findings(|rig| trial.run_checked(rig, 0))?;

    let (algorithm, device, checked, wrong) =
        (ranks.routes(), ranks.device(), findings.checked, findings.wrong);
    let bytes = trial.input_rows.max(trial.capacity) * dtype.size();
    if ranks.leads() && args.json {
        output::json(&serde_json::json!({
            "algorithm": algorithm,
            "collective": "alltoallv",
            "counts": name,
            "host_counts": args.host_counts,
            "ranks": count,
            "backend": device.backend().to_string(),
            "device": device.name(),
            "bytes": bytes,
            "dtype": dtype.name(),
            "checked": checked,
            "wrong": wrong,
        }))?;
    } else if ranks.leads() {
        let verdict = match wrong {
            0 => format!("all {checked} elements right"),
            _ => format!("{wrong} of {checked} elements WRONG"),
        };
        let place = if args.host_counts { "host" } else { "device" };
        output::line(format_args!(
            "{algorithm}: alltoallv of {name} on {count} ranks, up to {bytes} bytes of {dtype} a rank: {verdict}"
        ))?;
        output::line(format_args!("ran on {}, with the counts on the {place}", device.name()))?;
    }
    super::verdict(findings)
}
