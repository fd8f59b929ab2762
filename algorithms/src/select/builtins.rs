//! The built-ins' offers.

use super::offer::{Builder, Candidate, Written};
use crate::{Builtin, LoadOptions, load};
use msccl_compiler::{CollectiveKind, Form, Placement, Rank};
use std::sync::Arc;

pub(super) fn of_kind(kind: CollectiveKind) -> impl Iterator<Item = &'static Builtin> {
    // The name says as much as the signature, without parsing the other collectives' sources.
    Builtin::all().iter().filter(move |it| it.name.split('_').next() == Some(kind.name()))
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
