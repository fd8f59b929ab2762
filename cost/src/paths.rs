//! Finds the transfers between ranks that no link, switch or network joins.

use crate::Topology;
use msccl_compiler::{Code, Diagnostic, Operand, Program, Rank, StepRef};
use std::collections::BTreeMap;

/// Pairs that get a warning of their own.
const SHOWN: usize = 8;

/// A warning for each two ranks that exchange data which a CPU or a third GPU has to pass on.
/// `topology` must hold the program's ranks.
pub fn check_paths(program: &Program, topology: &Topology) -> Vec<Diagnostic> {
    let mut pairs = BTreeMap::new();
    for (at, step) in program.steps() {
        let operands =
            step.transfers.iter().flat_map(|it| it.sources.iter().chain(&it.destinations));
        for operand in operands {
            let (Operand::Chunks(msccl_compiler::Slot { rank: peer, .. })
            | Operand::Link { peer, .. }) = *operand;
            pairs.entry((at.rank.min(peer), at.rank.max(peer))).or_insert(at);
        }
    }
    let mut routes = topology.routes_from(topology.gpus()[0]);
    let mut relayed = pairs.into_iter().filter_map(|((one, other), at)| {
        if routes.source() != topology.part_of(one) {
            routes = topology.routes_from(topology.part_of(one));
        }
        Some((one, other, at, &topology.graph()[routes.relay(topology.part_of(other))?].name))
    });
    let warn = |(one, other, at, relay): (Rank, Rank, StepRef, &String)| {
        let message = format!("ranks {one} and {other} have no direct path");
        let warning = Diagnostic::warning(Code::Topology, message)
            .label(program.step(at).span, format!("this passes through {relay}"))
            .help(
                "forward the data over ranks that are linked, or number the ranks along the links",
            );
        Diagnostic { steps: vec![at], ..warning }
    };
    let mut warnings: Vec<_> = relayed.by_ref().take(SHOWN).map(warn).collect();
    if let more @ 1.. = relayed.count() {
        let pairs = if more == 1 { "pair of ranks has" } else { "pairs of ranks have" };
        warnings.push(Diagnostic::warning(
            Code::Topology,
            format!("{more} more {pairs} no direct path"),
        ));
    }
    warnings
}
