//! The built-ins' offers.

use super::offer::{Builder, Candidate, Offer, Standing, Written};
use super::tuning::Tuned;
use super::{BUILT_IN, forecast};
use crate::{Builtin, LoadOptions, load};
use msccl_compiler::{CollectiveKind, Form, Placement, Rank};
use std::sync::Arc;

pub(super) fn of_kind(kind: CollectiveKind) -> impl Iterator<Item = &'static Builtin> {
    // The name says as much as the signature, without parsing the other collectives' sources.
    Builtin::all().iter().filter(move |it| it.name.split('_').next() == Some(kind.name()))
}

/// `ban` says why the settings rule a name out, if they do.
pub(super) fn offers(
    kind: CollectiveKind,
    root: Rank,
    builder: &Builder<'_>,
    ban: impl Fn(&str) -> Option<String>,
    tuned: Option<&Tuned>,
) -> Vec<Offer> {
    let allowed: Vec<_> = of_kind(kind).filter(|it| ban(it.name).is_none()).collect();
    let mut hopeless = forecast::hopeless(&allowed, builder);
    hopeless.retain(|&name| tuned.is_none_or(|it| it.algorithms().all(|winner| winner != name)));
    let offer = |builtin: &Builtin| Offer {
        name: builtin.name.to_owned(),
        source: BUILT_IN.to_owned(),
        standing: Standing::Pool,
        candidates: match ban(builtin.name) {
            Some(reason) => Err(reason),
            None if hopeless.contains(&builtin.name) => {
                Err("by its growth on fewer ranks it wins at no size, so it was not built".into())
            }
            None => candidates(builtin, root, builder),
        },
    };
    of_kind(kind).map(offer).collect()
}

pub(super) fn candidates(
    builtin: &Builtin,
    root: Rank,
    builder: &Builder<'_>,
) -> Result<Vec<Candidate>, String> {
    let (signature, fabric) = (builtin.signature(), builder.fabric);
    let kind = signature.collective;
    if signature.declares("nodes") && fabric.nodes == 1 {
        return Err("it is for several nodes".into());
    }
    let written = match kind {
        _ if kind.is_rooted() => Written::Never,
        CollectiveKind::AllToAll if fabric.nodes > 1 => Written::Competes,
        _ if builder.settings.form == Some(Form::Written) => Written::WhenBound,
        _ => Written::Never,
    };
    let options = LoadOptions {
        ranks: Some(fabric.ranks),
        nodes: Some(fabric.nodes),
        root: kind.is_rooted().then_some(root),
        placement: Some(match written {
            Written::Never => Placement::OutOfPlace,
            _ => builder.placement,
        }),
        ..LoadOptions::default()
    };
    let schedule = load(builtin.name, &options).map_err(|cause| cause.to_string())?.schedule;
    builder.candidates(&Arc::new(schedule), &builder.widest_placements(kind), written)
}
