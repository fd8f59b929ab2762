//! Frees what a rank keeps for the algorithms that calls have named, once the program has dropped them.

use super::Calls;
use super::world::Context;
use crate::{Algorithm, Result, Stream};
use msccl_devices::DeviceInternals;
use std::sync::{Arc, Weak};

/// The algorithms that a rank has programs or routes of.
#[derive(Default)]
pub(super) struct Named {
    known: Vec<(u64, Weak<u64>)>,
    /// Those in graphs that cannot tell when they are destroyed.
    captured: Vec<Algorithm>,
}

impl Calls {
    /// Comes before each call that names `algorithm`. The first is when room is wanted, so it is
    /// also when the room of dropped ones is freed.
    pub(super) fn make_room_for(
        &mut self,
        cx: &mut Context<'_>,
        Algorithm { number, .. }: &Algorithm,
    ) {
        let known = &mut self.named.known;
        if known.iter().any(|it| it.0 == **number) {
            return;
        }
        known.push((**number, Arc::downgrade(number)));
        // An algorithm that is gone can have no further call. Asked in this order, it has none pending either.
        let is_dropped = |it: &&(u64, Weak<u64>)| it.1.strong_count() == 0;
        let dropped: Vec<_> = known.iter().filter(is_dropped).map(|it| it.0).collect();
        if dropped.is_empty() || !cx.resources.launcher.is_idle() {
            return;
        }
        known.retain(|it| !dropped.contains(&it.0));
        let stays = |algorithm: Option<u64>| algorithm.is_none_or(|it| !dropped.contains(&it));
        self.collectives.prepared.retain(|key, _| stays(key.algorithm));
        self.uneven.retain(stays);
        cx.team.retain_selections(|key| stays(key.algorithm));
        let freed = cx.resources.control.free(|owner| dropped.contains(&owner));
        cx.network.iter().for_each(|network| network.forget(&freed));
    }

    /// A graph replays the pages of an algorithm that the program may have dropped long before.
    pub(super) fn keep_if_captured(
        &mut self,
        cx: &Context<'_>,
        algorithm: &Algorithm,
        stream: Stream,
    ) -> Result<()> {
        let Some(gpu) = cx.world.device.driver().gpu() else { return Ok(()) };
        let captured = &mut self.named.captured;
        if gpu.capture_id(stream)?.is_some()
            && gpu.keep_with_graph(stream, Box::new(algorithm.clone())).is_err()
            && captured.iter().all(|it| it.number != algorithm.number)
        {
            captured.push(algorithm.clone());
        }
        Ok(())
    }
}
