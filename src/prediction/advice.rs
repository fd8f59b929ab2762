//! What to try when a predicted time is far above its bound.
//!
//! A call is slow in one of three ways, which its simulation tells apart: some link carries more
//! than the bound needs; the critical path waits, hop after hop; or it works, while the links idle.

use super::Prediction;
use crate::selection::Launch;
use crate::size;
use msccl_compiler::Form;
use msccl_cost::Simulation;
use msccl_synthesis::COLLECTIVES;

/// Below this many times the bound, the simulator's own error is a large part of the gap.
const LARGE_GAP: f64 = 2.0;
/// A link is overloaded if it is busy for this many times the bound, and for this share of the call.
const OVERLOAD: f64 = 1.5;
const LARGE_SHARE: f64 = 0.4;

pub(super) fn for_gap(
    prediction: &Prediction,
    launch: &Launch<'_>,
    simulation: &Simulation,
) -> Vec<String> {
    let Some(bound_us) = prediction.bound_us().filter(|_| prediction.gap >= Some(LARGE_GAP)) else {
        return Vec::new();
    };
    let Prediction { collective, topology, time_us, .. } = prediction;
    let mut advice = Vec::new();

    let overloaded = (prediction.busiest_link.as_ref())
        .filter(|link| link.busy_us > (OVERLOAD * bound_us).max(LARGE_SHARE * time_us));
    if let Some(link) = overloaded {
        let (name, times) = (&link.name, link.busy_us / bound_us);
        advice.push(format!(
            "{name} alone is busy for {times:.1} times the bound: send each chunk over it once, \
             or spread its traffic over other links"
        ));
    }

    let waiting_us: f64 = prediction.critical_path.iter().map(|line| line.latency_us).sum();
    let in_first_tile = simulation.critical_path.iter().filter(|step| step.tile == 0);
    let steps = in_first_tile.count();
    let is_bound_by_latency = prediction.latency_bound_us >= prediction.bandwidth_bound_us;
    if is_bound_by_latency && steps > 2 {
        advice.push(format!(
            "the call is small, and its critical path has {steps} steps one after another: \
             take fewer hops, even if they move more bytes"
        ));
    } else if overloaded.is_none() && !is_bound_by_latency {
        let stages = launch.schedule.header().stages;
        let percent = 100.0 * waiting_us / time_us;
        advice.push(if waiting_us > LARGE_SHARE * time_us {
            format!(
                "the critical path waits for {percent:.0}% of the time: take fewer hops, \
                 or overlap them with `stages` above {stages}"
            )
        } else {
            format!(
                "no link is overloaded, so links take turns or stay unused: send to several peers \
                 at once, or overlap the phases with `stages` above {stages}"
            )
        });
    }

    if prediction.form == Form::Written && !is_bound_by_latency {
        advice.push("it runs as it is written: compare --form staged and --form direct".into());
    }
    let call = format!("{collective} --topology {topology} --bytes {}", size::format(launch.bytes));
    let fills_machine = prediction.ranks == launch.group.topology.ranks();
    if !prediction.is_selected {
        let ranks =
            if fills_machine { String::new() } else { format!(" -D ranks={}", prediction.ranks) };
        advice.push(format!("`msccl simulate {call}{ranks}` shows what selection would run"));
    }
    if fills_machine && COLLECTIVES.contains(collective) {
        advice.push(format!("`msccl synth {call} -o OUT` searches for a faster schedule"));
    }
    advice
}
