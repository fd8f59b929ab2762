//! Tells which built-ins are not worth compiling for many ranks.
//!
//! Some take a time cubic in the ranks to compile. So each is first compiled for three small
//! machines of the same make, each twice the last, and its latency and its time for a large call are
//! carried on from there. That is exact for costs of the forms a + b n^k and a + b log n.

use super::offer::{Builder, Candidate};
use super::{Fabric, builtins};
use crate::Builtin;
use msccl_compiler::Rank;

/// Up to here, compiling everything is about as quick as the forecast.
const FEW_RANKS: usize = 64;
const PROBES: u32 = 3;
const LARGE_BYTES: u64 = 1 << 32;
/// How much slower than the best, at every size, a forecast must be to be believed.
const MARGIN: f64 = 1.15;

/// A candidate's time for an empty call, and for a large one.
type Line = [f64; 2];

pub(super) fn hopeless(allowed: &[&'static Builtin], builder: &Builder<'_>) -> Vec<&'static str> {
    let Some((fabrics, doublings)) = probes(builder.fabric).filter(|_| allowed.len() > 1) else {
        return Vec::new();
    };
    let forecasts: Vec<_> = (allowed.iter())
        .filter_map(|it| Some((it.name, forecast(it, &fabrics, doublings, builder)?)))
        .collect();
    let best = |lines: &[Line], bytes: u64| {
        let share = bytes as f64 / LARGE_BYTES as f64;
        lines.iter().map(|[empty, large]| empty + (large - empty) * share).fold(f64::MAX, f64::min)
    };
    let loses = |lines: &[Line], bytes| {
        forecasts.iter().any(|(_, rival)| best(rival, bytes) * MARGIN < best(lines, bytes))
    };
    let always_loses = |lines| (0..=LARGE_BYTES.ilog2()).all(|power| loses(lines, 1 << power));
    forecasts.iter().filter(|(_, lines)| always_loses(lines)).map(|&(name, _)| name).collect()
}

/// The small machines, and how often the last must double to be about as large as `fabric`.
fn probes(fabric: Fabric) -> Option<(Vec<Fabric>, u32)> {
    // What grows is the number of nodes if there are several, and otherwise that of ranks.
    let several = fabric.nodes > 1;
    let (units, least) = if several { (fabric.nodes, 2) } else { (fabric.ranks, 5) };
    let halvings = (units / least).checked_ilog2()?;
    let probe = |doubled: u32| {
        let scaled = units.div_ceil(1 << halvings) << doubled;
        let nodes = if several { scaled } else { 1 };
        Fabric { ranks: scaled * (fabric.ranks / units), nodes, direct: false, ..fabric }
    };
    let worthwhile = fabric.ranks > FEW_RANKS && halvings >= PROBES;
    worthwhile.then(|| ((0..PROBES).map(probe).collect(), halvings + 1 - PROBES))
}

/// `None` if the built-in does not have the same candidates on all the small machines.
fn forecast(
    builtin: &Builtin,
    fabrics: &[Fabric],
    doublings: u32,
    builder: &Builder<'_>,
) -> Option<Vec<Line>> {
    let measure = |&fabric: &Fabric| {
        let builder = Builder { fabric, topology: &fabric.topology().ok()?, ..*builder };
        let line = |it: &Candidate| [0, LARGE_BYTES].map(|bytes| it.predicted_us(bytes));
        Some(builtins::candidates(builtin, Rank(0), &builder).ok()?.iter().map(line).collect())
    };
    let lines: Vec<Vec<Line>> = fabrics.iter().map(measure).collect::<Option<_>>()?;
    let [a, b, c] = &lines[..] else { return None };
    let carried = |index: usize| {
        [0, 1].map(|end| carry_on([a, b, c].map(|lines| lines[index][end]), doublings))
    };
    (a.len() == c.len() && b.len() == c.len()).then(|| (0..c.len()).map(carried).collect())
}

/// Continues a sequence whose differences grow by a fixed factor.
fn carry_on([a, b, c]: [f64; 3], steps: u32) -> f64 {
    let factor = if b > a { ((c - b) / (b - a)).clamp(0.0, 4.0) } else { 1.0 };
    let next = |(value, rise): (f64, f64), _| (value + rise * factor, rise * factor);
    (0..steps).fold((c, (c - b).max(0.0)), next).0
}
