//! What the built-ins bring to a comparison.

use super::builder::{Builder, Written, without_programs};
use super::candidate::{Origin, Predictions, Recipe};
use super::comparison::{Contender, Priority};
use super::probes::{self, FEW_RANKS};
use super::{BUILT_IN, Fabric, SelectError};
use crate::{Builtin, LoadOptions, cache};
use msccl_compiler::{CollectiveKind, Form, Placement, Rank, limits, parallel};
use msccl_cost::paths_on;
use std::sync::Arc;

/// A larger program takes a minute and several gigabytes to compile. It competes only if no other
/// that may run is much smaller.
const AFFORDABLE_ACCESSES: u64 = 1 << 25;

pub(super) fn of_kind(kind: CollectiveKind) -> impl Iterator<Item = &'static Builtin> {
    // The name says as much as the signature, without parsing the other collectives' sources.
    Builtin::all().iter().filter(move |it| it.name.split('_').next() == Some(kind.name()))
}

/// `ban` says why the settings rule a name out, if they do. Also says whether any that is left is
/// small enough to compile at start-up.
pub(super) fn contenders(
    kind: CollectiveKind,
    root: Rank,
    builder: &Builder<'_>,
    ban: impl Fn(&str) -> Option<String>,
) -> Result<(Vec<Contender>, bool), SelectError> {
    let predict = |(builtin, ban): &(&'static Builtin, Option<String>)| match ban {
        Some(reason) => Ok(Arc::new(Err(reason.clone()))),
        None => predictions(builtin, root, builder),
    };
    let builtins: Vec<_> = of_kind(kind).map(|it| (it, ban(it.name))).collect();
    let all: Result<Vec<_>, _> = if builder.fabric.ranks > cache::RANKS_WITHOUT_DISK {
        parallel::map(&builtins, predict).into_iter().collect()
    } else {
        builtins.iter().map(predict).collect()
    };
    let all = all?;
    let size = |it: &Predictions| Some(it.as_ref().ok()?[0].demands.accesses);
    let smallest = all.iter().filter_map(|it| size(it)).min();
    let most = (smallest.unwrap_or(0) / 2 * 3).clamp(AFFORDABLE_ACCESSES, limits::CHUNK_ACCESSES);
    let contender = |(builtin, predictions): (&'static Builtin, &Arc<Predictions>)| {
        let oversize = size(predictions).filter(|&it| it > most).map(probes::too_large).map(Err);
        let recipe = recipe(builtin, root, written(kind, builder), builder);
        let predictions = oversize.as_ref().unwrap_or(predictions);
        Contender::new(builtin.name, BUILT_IN, Priority::Pool, recipe, predictions)
    };
    let affordable = smallest.is_some_and(|it| it <= AFFORDABLE_ACCESSES);
    Ok((of_kind(kind).zip(&all).map(contender).collect(), affordable))
}

fn predictions(
    builtin: &'static Builtin,
    root: Rank,
    builder: &Builder<'_>,
) -> Result<Arc<Predictions>, SelectError> {
    // Another root only turns the ranks round, so a large communicator predicts for one root.
    let root = if builder.fabric.ranks > FEW_RANKS { Rank(0) } else { root };
    let (written, knows_nodes) =
        (written(builtin.signature().collective, builder), builtin.signature().declares("nodes"));
    let compile_for = |fabric: Fabric| {
        if knows_nodes && fabric.nodes == 1 {
            return Err("it is for several nodes".into());
        }
        let small = (fabric != builder.fabric).then(|| fabric.topology());
        let small = small.transpose().map_err(|error| error.to_string())?;
        let topology = small.as_ref().unwrap_or(builder.topology);
        let builder = Builder { fabric, topology, ..*builder };
        let recipe = recipe(builtin, root, written, &builder);
        builder.predict(&recipe, &*recipe.schedule()?, written)
    };
    let key = builder.key(&recipe(builtin, root, written, builder));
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

fn recipe(
    builtin: &'static Builtin,
    root: Rank,
    written: Written,
    builder: &Builder<'_>,
) -> Recipe {
    let (kind, fabric) = (builtin.signature().collective, builder.fabric);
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
        ..LoadOptions::default()
    };
    let origin = Origin::BuiltIn(builtin.name, options);
    Recipe {
        origin,
        kind,
        ranks: fabric.ranks,
        placement,
        placements,
        paths: paths_on(builder.topology, fabric.ranks),
    }
}
