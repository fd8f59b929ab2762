//! Makes the candidates with which the built-in schedules compete for a kind of call.

use super::arrange::Links;
use super::builder::{Builder, Written, without_programs};
use super::candidate::{Origin, Predictions, Recipe};
use super::comparison::{Contender, Priority};
use super::probes::{self, FEW_RANKS};
use super::{BUILT_IN, Fabric, SelectError};
use crate::cache;
use msccl_algorithms::invocation::Invocation;
use msccl_algorithms::{Builtin, LoadOptions};
use msccl_compiler::{CollectiveKind, Form, Placement, Rank, limits, parallel};
use msccl_cost::paths_on;
use std::convert::Infallible;
use std::sync::Arc;

/// A larger program takes a minute and several gigabytes to compile. It competes only if no other
/// that may run is much smaller.
const AFFORDABLE_ACCESSES: u64 = 1 << 25;

/// With more ranks than this, each built-in that competes adds seconds to the first call. So the
/// first of each pair gives way to the second, which loads the links about as much. The trees'
/// program also stays small, where the other all-reduces grow with the square of the ranks.
const MANY_RANKS: usize = 256;
const SUCCESSORS: [(&str, &str); 3] = [
    ("allreduce_hierarchical", "allreduce_rails_tree"),
    ("allreduce_rails", "allreduce_rails_tree"),
    ("alltoall_two_step", "alltoall_rails"),
];

pub(super) fn of_kind(kind: CollectiveKind) -> impl Iterator<Item = &'static Builtin> {
    // The name says as much as the signature, without parsing the other collectives' sources.
    Builtin::all().iter().filter(move |it| it.name.split('_').next() == Some(kind.name()))
}

/// Rules out the built-ins that others in `pool` make needless, unless MSCCL_ALGO names them. Each
/// comes with the reason why it is ruled out already, if it is.
pub(super) fn thin_out(
    pool: &mut [(Invocation, Option<String>)],
    fabric: Fabric,
    is_named: impl Fn(&str) -> bool,
) {
    let lacks_nodes = |it: &Invocation| {
        fabric.nodes == 1 && it.builtin.signature().declares("nodes") && !it.sets_groups()
    };
    let suitable = pool.iter().filter(|(it, ban)| ban.is_none() && !lacks_nodes(it));
    let suitable: Vec<_> = suitable.map(|(it, _)| it.builtin.name).collect();
    for (it, ban) in pool.iter_mut().filter(|it| it.1.is_none() && !is_named(it.0.builtin.name)) {
        let successor = SUCCESSORS.iter().find(|(name, successor)| {
            *name == it.builtin.name && fabric.ranks > MANY_RANKS && suitable.contains(successor)
        });
        if lacks_nodes(it) && !suitable.is_empty() {
            *ban = Some("it is for several nodes".into());
        } else if let Some((_, successor)) = successor {
            *ban = Some(format!("above {MANY_RANKS} ranks, `{successor}` takes its place"));
        }
    }
}

/// What else competes for a built-in on uneven hosts: groups within a host, and other orders of ranks.
pub(super) fn arrangements(
    builtin: &'static Builtin,
    root: Rank,
    builder: &Builder<'_>,
    links: &Links,
) -> Vec<Invocation> {
    let (plain, kind, fabric) =
        (Invocation::plain(builtin), builtin.signature().collective, builder.fabric);
    let root = if kind.is_rooted() { root } else { Rank(0) };
    let key = format!("arrangements {plain} {root} {fabric:?} {:?}", builder.topology_digest);
    let Ok(words) = cache::shared(&key, fabric.ranks, || {
        let knows_nodes = builtin.signature().declares("nodes");
        let groupings =
            if knows_nodes { links.groupings(&plain, fabric.nodes) } else { Vec::new() };
        let reordered = |it: &Invocation| {
            let schedule = recipe(it, Rank(0), Written::Never, builder).schedule().ok()?;
            links.reordered(it, schedule.proofs()[0].program(), root)
        };
        let plain = [&plain].into_iter().filter(|_| !knows_nodes || fabric.nodes > 1);
        let orders: Vec<_> = plain.chain(&groupings).filter_map(reordered).collect();
        Ok::<Vec<_>, Infallible>(
            groupings.iter().chain(&orders).map(Invocation::to_string).collect(),
        )
    });
    words.iter().filter_map(|word| Invocation::parse(word)?.ok()).collect()
}

/// Each of `builtins` comes with the reason why the settings rule it out, if they do. Also says
/// whether any that is left is small enough to compile at start-up.
pub(super) fn contenders(
    builtins: &[(Invocation, Option<String>)],
    root: Rank,
    builder: &Builder<'_>,
) -> Result<(Vec<Contender>, bool), SelectError> {
    let predict = |(invocation, ban): &(Invocation, Option<String>)| match ban {
        Some(reason) => Ok(Arc::new(Err(reason.clone()))),
        None => predictions(invocation, root, builder),
    };
    let all: Result<Vec<_>, _> = if builder.fabric.ranks > cache::RANKS_WITHOUT_DISK {
        parallel::map(builtins, predict).into_iter().collect()
    } else {
        builtins.iter().map(predict).collect()
    };
    let all = all?;
    let size = |it: &Predictions| Some(it.as_ref().ok()?[0].demands.accesses);
    let smallest = all.iter().filter_map(|it| size(it)).min();
    let most = (smallest.unwrap_or(0) / 2 * 3).clamp(AFFORDABLE_ACCESSES, limits::CHUNK_ACCESSES);
    let contender = |((invocation, _), predictions): (&(Invocation, _), &Arc<Predictions>)| {
        let oversize = size(predictions).filter(|&it| it > most).map(probes::too_large).map(Err);
        let recipe = recipe(
            invocation,
            root,
            written(invocation.builtin.signature().collective, builder),
            builder,
        );
        let predictions = oversize.as_ref().unwrap_or(predictions);
        Contender::new(&invocation.to_string(), BUILT_IN, Priority::Pool, recipe, predictions)
    };
    let affordable = smallest.is_some_and(|it| it <= AFFORDABLE_ACCESSES);
    Ok((builtins.iter().zip(&all).map(contender).collect(), affordable))
}

fn predictions(
    invocation: &Invocation,
    root: Rank,
    builder: &Builder<'_>,
) -> Result<Arc<Predictions>, SelectError> {
    // Another root only turns the ranks round, so a large communicator predicts for one root.
    let root = if builder.fabric.ranks > FEW_RANKS { Rank(0) } else { root };
    let written = written(invocation.builtin.signature().collective, builder);
    let knows_nodes = invocation.builtin.signature().declares("nodes");
    let compile_for = |fabric: Fabric| {
        // A probe runs on the first ranks of a given topology.
        let is_implied = builder.topology_digest.is_none();
        let small = (fabric != builder.fabric && is_implied).then(|| fabric.topology());
        let mut small = small.transpose().map_err(|error| error.to_string())?;
        small.iter_mut().for_each(|it| it.parameters = builder.topology.parameters);
        let topology = small.as_ref().unwrap_or(builder.topology);
        let paths = &match &small {
            Some(small) => paths_on(small, fabric.ranks),
            None => builder.paths.among_first(fabric.ranks),
        };
        // Only the formula can be carried on from a probe.
        let topology_digest = builder.topology_digest.filter(|_| fabric == builder.fabric);
        let builder = Builder { fabric, topology, paths, topology_digest, ..*builder };
        let recipe = recipe(invocation, root, written, &builder);
        builder.predict(&recipe, &*recipe.schedule()?, written)
    };
    let key = builder.key(&recipe(invocation, root, written, builder));
    cache::shared(&key, builder.fabric.ranks, || {
        let predictions = probes::predict(builder.fabric, knows_nodes, compile_for);
        Ok(predictions.and_then(|it| builder.without_misfits(it)).map(without_programs))
    })
}

pub(super) fn written(kind: CollectiveKind, builder: &Builder<'_>) -> Written {
    match kind {
        _ if kind.is_rooted() => Written::Never,
        _ if builder.settings.form == Some(Form::Written) => Written::WhenBound,
        CollectiveKind::AllToAll
            if builder.fabric.nodes > 1 && builder.fabric.ranks <= FEW_RANKS =>
        {
            Written::Competes
        }
        _ => Written::Never,
    }
}

fn recipe(invocation: &Invocation, root: Rank, written: Written, builder: &Builder<'_>) -> Recipe {
    let (kind, fabric) = (invocation.builtin.signature().collective, builder.fabric);
    let placements = builder.widest_placements(kind);
    // Where the written form cannot run, the call's placement makes no difference to the program.
    let (placement, lowered) = match written {
        Written::Never => (placements[0], Placement::OutOfPlace),
        _ => (builder.placement, builder.placement),
    };
    let options = LoadOptions {
        ranks: Some(fabric.ranks),
        nodes: Some(fabric.nodes),
        root: kind.is_rooted().then_some(root),
        placement: Some(lowered),
        // Blocks that never run only make the proof of a large program slower.
        block_budget: (written == Written::Never && fabric.ranks > FEW_RANKS).then_some(1),
        ..LoadOptions::default()
    };
    let origin = Origin::BuiltIn(invocation.to_string(), options);
    Recipe { origin, kind, fabric, placement, placements, paths: builder.paths.clone() }
}
