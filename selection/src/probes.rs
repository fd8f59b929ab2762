//! Predicts a built-in on many ranks without compiling it for them.
//!
//! Most built-ins grow with the square of the ranks. So each is compiled for *probes*: small machines
//! of the same make, each twice the one before. If those show that the real program is small too, it
//! is compiled. Otherwise the last three probes are extrapolated.

use super::Fabric;
use super::candidate::{Demands, Prediction, Predictions, Time};
use super::invariance::{Class, NOT_INVARIANT};
use msccl_compiler::{Code, LowerOptions, limits};
use msccl_cost::Extrapolation;
use std::sync::Arc;

/// Up to this many ranks, every built-in is compiled for the real machine.
pub(super) const FEW_RANKS: usize = 64;
/// With more GPUs in a node, probes of as many nodes as GPUs would not be small.
const MOST_GPUS: usize = 16;
/// A program with this many accesses is compiled in about a tenth of a second.
const QUICK_ACCESSES: f64 = 160_000.0;

/// `predict` compiles the built-in for a machine. `knows_nodes` says that it has a parameter `nodes`.
pub(super) fn predict(
    fabric: Fabric,
    knows_nodes: bool,
    predict: impl Fn(Fabric) -> Predictions,
) -> Predictions {
    let mut probes: Vec<Vec<Prediction>> = Vec::new();
    // One that knows of nodes is compiled in stages too, and has more steps for its size.
    let quick_accesses = QUICK_ACCESSES / if knows_nodes { 4.0 } else { 1.0 };
    for probe in machines(fabric, knows_nodes) {
        let predictions = match predict(probe) {
            Ok(predictions) => predictions,
            // More ranks will not make it invariant, and are slow to compile for.
            Err(reason) if reason == NOT_INVARIANT => return Err(reason),
            Err(_) => break,
        };
        probes.push(predictions);
        let [.., before, last] = &probes[..] else { continue };
        let scale = fabric.ranks as f64 / probe.ranks as f64;
        let accesses = |scale| grown(before[0].demands.accesses, last[0].demands.accesses, scale);
        if accesses(scale) > 2.0 * limits::CHUNK_ACCESSES as f64 {
            return Err(too_large(accesses(scale) as u64));
        } else if accesses(scale) <= quick_accesses {
            break;
        }
        if let Some(three) = probes.last_chunk().filter(|it| are_alike(it)) {
            return Ok((0..last.len())
                .map(|index| extrapolate(three, index, (fabric, scale)))
                .collect());
        }
    }
    predict(fabric)
}

pub(super) fn too_large(accesses: u64) -> String {
    let millions = accesses / 1_000_000;
    format!("{}: its program would read and write about {millions} million chunks", Code::Limit)
}

/// What grows is the number of nodes if there are several, and otherwise that of ranks.
fn machines(fabric: Fabric, knows_nodes: bool) -> impl Iterator<Item = Fabric> {
    let several = fabric.nodes > 1;
    let units = if several { fabric.nodes } else { fabric.ranks };
    let gpus = fabric.ranks / fabric.nodes;
    let first = if knows_nodes && fabric.nodes > gpus && (3..=MOST_GPUS).contains(&gpus) {
        // It may deal the other nodes out to a node's GPUs, whose load then grows in steps.
        if gpus.is_multiple_of(2) { gpus / 2 } else { gpus }
    } else {
        // A hypercube takes more steps where the ranks are no power of two.
        (if units.is_power_of_two() { 2 } else { 3 }) * if several { 1 } else { 4 }
    };
    let sizes = std::iter::successors(Some(first), |size| Some(size * 2));
    sizes.take_while(move |&size| size < units && fabric.ranks > FEW_RANKS).map(move |size| {
        Fabric {
            ranks: size * (fabric.ranks / units),
            nodes: if several { size } else { 1 },
            direct: false,
            ..fabric
        }
    })
}

fn are_alike([first, others @ ..]: &[Vec<Prediction>; 3]) -> bool {
    let kinds = |it: &Vec<Prediction>| {
        it.iter().map(|it| (it.form, it.protocol, it.is_pipelined)).collect::<Vec<_>>()
    };
    others.iter().all(|other| kinds(other) == kinds(first))
}

/// A count that went from `before` to `last` at one doubling, on a machine `scale` times as large.
fn grown(before: u64, last: u64, mut scale: f64) -> f64 {
    let (mut count, factor) = (last as f64, (last as f64 / before.max(1) as f64).max(1.0));
    while scale > 2.0 {
        (count, scale) = (count * factor, scale / 2.0);
    }
    count * (1.0 + (factor - 1.0) * (scale - 1.0))
}

fn extrapolate(
    probes: &[Vec<Prediction>; 3],
    index: usize,
    (fabric, scale): (Fabric, f64),
) -> Prediction {
    let small = probes.each_ref().map(|probe| match &probe[index].time {
        Time::Estimated(estimate) => estimate.as_ref().clone(),
        _ => unreachable!("a probe is compiled"),
    });
    let [_, before, last] = probes.each_ref().map(|probe| probe[index].demands);
    let wider = last.width.saturating_sub(before.width) as f64;
    let most_blocks = match probes[2][index].is_pipelined {
        true => fabric.blocks as u64,
        false => LowerOptions::default().block_budget as u64,
    };
    let demands = Demands {
        accesses: grown(before.accesses, last.accesses, scale) as u64,
        blocks: (grown(before.blocks, last.blocks, scale) as u64).min(last.blocks.max(most_blocks)),
        width: last.width + (2.0 * wider * (scale - 1.0)).ceil() as u64,
    };
    let time = Time::Extrapolated(Arc::new(Extrapolation::new(small, scale)));
    let class = if probes[2][index].class == Class::Any { Class::Any } else { Class::Presumed };
    Prediction { demands, time, class, variant: None, ..probes[2][index] }
}
