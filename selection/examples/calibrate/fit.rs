//! Finds the parameters that predict a set of timings best.
//!
//! The unknowns are the places of the values in their ranges, on a logarithmic scale. The search is
//! Levenberg-Marquardt from fixed starts, so the result depends on the timings alone.

use crate::timings::{Timing, by_call};
use msccl_compiler::{CollectiveKind, Form};
use msccl_cost::Parameters;
use std::collections::BTreeSet;

const STARTS: usize = 6;
const ROUNDS: usize = 40;
/// Errors in the logarithm beyond this count linearly, so that a stray timing has little pull.
const KNEE: f64 = 0.05;
/// How much more an error counts if it is not shared by the timings that compete with it.
const RIVALRY: f64 = 3.0;
/// How much more a wrong choice counts, and the gap in predictions within which either may win.
const REGRET: f64 = 25.0;
const BLUR: f64 = 0.02;
/// A model makes more calls of all-reduce than of all the others, and few that have a root.
const ALLREDUCE_REGRET: f64 = 50.0;
const ROOTED_REGRET: f64 = 10.0;
/// The pull to the middle of each range, which settles what the timings leave open.
const PRIOR: f64 = 0.05;

/// The values that are fitted, each with the range in which it makes physical sense. Sizes of
/// staging memory and of tiles are the executor's settings, and stay as they are.
fn knobs(it: &mut Parameters) -> Vec<(&mut f64, f64, f64)> {
    let mut knobs = vec![
        (&mut it.launch_us, 0.3, 6.0),
        (&mut it.gate_us, 0.5, 4.0),
        (&mut it.full_blocks_us, 0.1, 2.0),
        (&mut it.neighbour_us, 0.005, 1.0),
        (&mut it.greeting_us, 0.1, 5.0),
        (&mut it.overlap_weight, 0.02, 1.0),
        (&mut it.contention_weight, 0.05, 0.6),
        (&mut it.miss_us, 0.2, 1.5),
        (&mut it.fence_us, 0.2, 8.0),
        (&mut it.crowded_fence_us, 0.05, 1.5),
        (&mut it.cache_gb_per_s, 2500.0, 12_000.0),
        (&mut it.cache_bytes, 5e6, 5.3e7),
        (&mut it.memory_gb_per_s, 2000.0, 3050.0),
    ];
    // LL's moves run side by side. Eight ranks make too few to show that, and a cluster makes hundreds.
    knobs.extend(
        it.move_us.iter_mut().zip([0.02, 0.5, 0.5]).map(|(value, high)| (value, 0.001, high)),
    );
    for (values, low, high) in [
        (&mut it.flag_us, 0.15, 2.0),
        (&mut it.step_us, 0.15, 3.0),
        (&mut it.operand_us, 0.002, 0.5),
        (&mut it.short_launch_weight, 0.5, 1.3),
        (&mut it.short_flag_weight, 0.3, 2.0),
        (&mut it.short_threads_weight, 0.2, 2.0),
        (&mut it.short_step_weight, 0.1, 1.2),
        (&mut it.crowded_step_us, 0.02, 5.0),
        (&mut it.crowd_bytes, 1e4, 3e7),
        (&mut it.drift_steps, 0.1, 10.0),
        (&mut it.message_weight, 1.0, 2.5),
        (&mut it.store_weight, 0.05, 2.0),
        (&mut it.threads_gb_per_s, 1000.0, 30_000.0),
    ] {
        knobs.extend(values.iter_mut().map(|value| (value, low, high)));
    }
    knobs
}

fn placed(mut parameters: Parameters, places: &[f64]) -> Parameters {
    for ((value, low, high), place) in knobs(&mut parameters).into_iter().zip(places) {
        *value = low * (high / low).powf(1.0 / (1.0 + (-place).exp()));
    }
    parameters
}

/// `fixed` gives the values that are not fitted.
pub fn fit(mut fixed: Parameters, timings: &[&Timing]) -> Parameters {
    let (calls, unknowns) = (by_call(timings), knobs(&mut fixed).len());
    let residuals = |places: &[f64], care: f64| {
        let parameters = placed(fixed, places);
        let errors = calls.iter().flat_map(|rivals| errors(rivals, &parameters, care));
        errors.chain(places.iter().map(|place| PRIOR * place)).collect()
    };
    let start = |seed: usize| (0..unknowns).map(move |it| ((seed * (it + 1)) as f64).sin());
    let results = (0..STARTS).map(|seed| {
        // Wrong choices make cliffs, at which a search from afar would end. So they count only bit by bit.
        let from = (0.0, start(seed).collect());
        [0.0, 0.25, 1.0]
            .into_iter()
            .fold(from, |from, care| descend(from.1, &|it| residuals(it, care)))
    });
    let (_, places) = results.min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are starts");
    let mut best = placed(fixed, &places);
    for (value, ..) in knobs(&mut best) {
        *value = format!("{value:.2e}").parse().expect("a number that was printed reads back");
    }
    best
}

/// A choice depends on the candidates near the best, and on how their errors differ.
fn errors(rivals: &[&Timing], parameters: &Parameters, care: f64) -> Vec<f64> {
    let best_us = rivals.iter().map(|it| it.time_us).fold(f64::INFINITY, f64::min);
    let judge = |it: &&Timing| {
        ((it.estimated_us(parameters) / it.time_us).ln(), (best_us / it.time_us).powi(3))
    };
    let judged: Vec<_> = rivals.iter().map(judge).collect();
    let shared = judged.iter().map(|(error, nearness)| error * nearness).sum::<f64>()
        / judged.iter().map(|(_, nearness)| nearness).sum::<f64>();
    let soften = |error: f64| error / (1.0 + error.abs() / KNEE).sqrt();
    let both = |(error, nearness): (f64, f64)| {
        [
            soften(error) * (0.3 + nearness).sqrt(),
            soften(error - shared) * RIVALRY * nearness.sqrt(),
        ]
    };
    let regret_weight = match rivals[0].call().0 {
        CollectiveKind::AllReduce => ALLREDUCE_REGRET,
        kind if kind.is_rooted() => ROOTED_REGRET,
        _ => REGRET,
    };
    let regret = |competes: &dyn Fn(&Timing) -> bool| {
        let field = rivals.iter().zip(&judged).filter(|(it, _)| competes(it));
        let field: Vec<_> = field.map(|(it, &(error, _))| (it.time_us.ln(), error)).collect();
        care * regret_weight * soften(expected_loss(&field))
    };
    let mut regrets =
        vec![regret(&|_| true), regret(&|it| it.subject.variant.form() == Form::Staged) / 2.0];
    // A user's file competes with no other schedule.
    let names: BTreeSet<_> = rivals.iter().map(|it| &it.subject.name).collect();
    regrets.extend(names.into_iter().map(|name| regret(&|it| it.subject.name == *name) / 2.0));
    judged.iter().copied().flat_map(both).chain(regrets).collect()
}

/// What a choice loses, if it is blurred enough to have a slope. Each candidate has the logarithm of
/// its time, and the error of that.
fn expected_loss(field: &[(f64, f64)]) -> f64 {
    let best = field.iter().map(|it| it.0).fold(f64::INFINITY, f64::min);
    let favourite = field.iter().map(|it| it.0 + it.1).fold(f64::INFINITY, f64::min);
    let odds = |&(time, error): &(f64, f64)| ((favourite - time - error) / BLUR).exp();
    field.iter().map(|it| odds(it) * (it.0 - best)).sum::<f64>()
        / field.iter().map(odds).sum::<f64>().max(1.0)
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The least sum of squares that it finds, and where.
fn descend(mut point: Vec<f64>, residuals: &impl Fn(&[f64]) -> Vec<f64>) -> (f64, Vec<f64>) {
    const NUDGE: f64 = 0.01;
    let (mut here, mut damping) = (residuals(&point), 1.0);
    for _ in 0..ROUNDS {
        let slope = |axis: usize| -> Vec<f64> {
            let mut nudged = point.clone();
            nudged[axis] += NUDGE;
            residuals(&nudged).iter().zip(&here).map(|(to, from)| (to - from) / NUDGE).collect()
        };
        let slopes: Vec<_> = (0..point.len()).map(slope).collect();
        let row = |own: &Vec<f64>| slopes.iter().chain([&here]).map(|it| dot(own, it)).collect();
        let normal: Vec<Vec<f64>> = slopes.iter().map(row).collect();
        loop {
            let step = solve(normal.clone(), damping);
            let trial: Vec<_> = point.iter().zip(step).map(|(at, step)| at - step).collect();
            let there = residuals(&trial);
            if dot(&there, &there) < dot(&here, &here) {
                (point, here, damping) = (trial, there, damping / 3.0);
                break;
            }
            damping *= 4.0;
            if damping > 1e3 {
                return (dot(&here, &here), point);
            }
        }
    }
    (dot(&here, &here), point)
}

/// Each row ends with its right-hand side. The damped matrix is positive definite, so it needs no
/// pivoting.
fn solve(mut rows: Vec<Vec<f64>>, damping: f64) -> Vec<f64> {
    let count = rows.len();
    (0..count).for_each(|at| rows[at][at] += damping);
    for at in 0..count {
        let pivot: Vec<_> = rows[at].iter().map(|it| it / rows[at][at]).collect();
        for row in &mut rows {
            let factor = row[at];
            row.iter_mut().zip(&pivot).for_each(|(value, pivot)| *value -= factor * pivot);
        }
        rows[at] = pivot;
    }
    rows.iter().map(|row| row[count]).collect()
}

#[test]
fn the_search_finds_the_bottom_of_a_curved_valley() {
    let valley = |at: &[f64]| vec![3.0 * (at[1] - at[0] * at[0]), 2.0 - at[0]];
    let (_, bottom) = descend(vec![-1.0, 1.0], &valley);
    assert!((bottom[0] - 2.0).abs() < 1e-3 && (bottom[1] - 4.0).abs() < 1e-2, "{bottom:?}");
}
