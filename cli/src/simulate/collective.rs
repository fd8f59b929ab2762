//! A collective's name in place of a schedule: whatever selection would run on the machine.

use super::RunArgs;
use crate::failure::{Failure, Outcome};
use crate::input::LoadArgs;
use crate::topology::Machine;
use crate::{embedded, output, progress};
use msccl_compiler::{CollectiveKind, Placement, Rank};
use msccl_cost::Topology;
use msccl_selection::{Fabric, Selection, Selector, Settings};
use std::path::Path;

/// The ranks on a machine that has no size of its own.
pub const DEFAULT_RANKS: usize = 8;

/// A file of that name wins.
pub fn named(argument: &str) -> Option<CollectiveKind> {
    let kind = argument.parse().ok().filter(|it| *it != CollectiveKind::Custom)?;
    (!Path::new(argument).is_file() && embedded::given(argument).is_none()).then_some(kind)
}

/// The rank count that `-D` asks for. Selection settles all else about the schedule.
pub fn ranks(options: &LoadArgs) -> Outcome<Option<usize>> {
    let count = |(name, value): &(String, msccl_algorithms::Argument)| {
        usize::try_from(value.number()?).ok().filter(|&it| name == "ranks" && it > 0)
    };
    let counts: Option<Vec<_>> = options.defines.iter().map(count).collect();
    match counts.filter(|_| options.instances.is_none() && options.collective.is_none()) {
        Some(counts) => Ok(counts.last().copied()),
        None => Err(Failure::Usage(
            "a collective takes -D ranks=N, with N above 0, and no other -D, --instances or \
             --collective; for those, name a schedule"
                .into(),
        )),
    }
}

/// The candidates under the environment's settings, as the runtime would have them.
pub fn select(
    kind: CollectiveKind,
    machine: &Machine,
    options: &LoadArgs,
    run: &RunArgs,
) -> Outcome<(Placement, Selection, Topology)> {
    let whole = machine.whole().map_err(Failure::Usage)?.ranks();
    let ranks = ranks(options)?.unwrap_or(if whole > 1 { whole } else { DEFAULT_RANKS });
    let topology = machine.holding(ranks).map_err(Failure::Usage)?;
    let settings =
        Settings::from_env()?.with_form(run.bound_form()).with_protocol(options.protocol);
    let mut fabric = Fabric::on(&topology, ranks);
    if !fabric.cpu {
        fabric.blocks = Fabric::shared_gpu(fabric.ranks_per_gpu).blocks;
    }
    let selector = Selector::on_topology(&settings, fabric, topology.clone())?;
    selector.warnings().iter().for_each(|line| output::note(format_args!("warning: {line}")));
    let selection = progress::during(kind.name(), |bar| {
        bar.set_message("comparing candidates");
        selector.select(kind, Rank(options.root.unwrap_or(0)), run.placement())
    })?;
    Ok((run.placement(), selection, topology))
}
