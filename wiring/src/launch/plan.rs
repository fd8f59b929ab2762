//! Chooses the grid and the tiles of a launch.

use super::{Elements, LaunchPlan, LaunchPrograms, Site};
use crate::{Capacity, Footprint, Grid, Unfit};
use msccl_compiler::{Form, Protocol};
use msccl_kernels::Routine;
use msccl_kernels::records::*;

/// `blank` has what all of a communicator's launches share, and the call's signature.
pub fn plan_launch(
    blank: Launch,
    LaunchPrograms { first, fallback, peers }: LaunchPrograms<'_>,
    site: &Site<'_>,
    elements: Elements,
) -> Result<LaunchPlan, Unfit> {
    let (executable, capacity) = (first.executable, site.layout.capacity());
    let budget = capacity.processor.gpu();
    let (footprint, chunking) =
        (executable.footprint, executable.chunking(elements.count, elements.bytes_each));
    let (segment_bytes, chunk_bytes) = (chunking.segment_bytes, chunking.chunk_bytes);
    let mut launch = Launch {
        segment_bytes,
        chunk_bytes,
        peers: peers.1,
        peer_count: peers.0.len() as u32,
        ..blank
    };
    if executable.form == Form::Direct {
        launch.flags |= LAUNCH_DIRECT | LAUNCH_OFFERS_BUFFERS;
    }
    if budget.is_some_and(|it| footprint.streams(chunk_bytes, &it)) {
        launch.flags |= LAUNCH_STREAMS;
    }

    let mut grid = footprint.grid(chunk_bytes, &capacity)?;
    if let Some(fallback) = fallback {
        let staged = fallback.executable.footprint;
        let own = staged.grid(chunk_bytes, &capacity)?;
        if staged.blocks > grid.workers {
            // The fallback's one slice may need the handshake's block, or smaller blocks.
            (grid.threads, grid.is_gated) =
                (grid.threads.min(own.threads), grid.is_gated || own.is_gated);
        }
        let workers = workers_within(&staged, grid.workers, &capacity)?;
        let tiles = staged.tiles(chunk_bytes, Grid { workers, ..grid }, &capacity);
        launch.second = fallback.executable.tiling(fallback.pages, tiles);
    }
    let tiles = footprint.tiles(chunk_bytes, grid, &capacity);
    launch.first = executable.tiling(first.pages, tiles);

    let routine = match footprint.protocol {
        Protocol::Ll => Routine::Ll,
        Protocol::Ll128 => Routine::Ll128,
        Protocol::Simple => Routine::Simple,
    };
    // This rank's programs may have fewer blocks than the footprint, which has the most of any rank.
    let workers = |it: Tiling| it.blocks * it.slices;
    grid.workers = workers(launch.first).max(workers(launch.second));
    let link = || executable.link_short(site.layout, site.arenas, &launch, grid.threads);
    Ok(LaunchPlan { launch, routine, grid, short: tiles.short.then(link).flatten() })
}

/// The fallback takes as many slices as fit in the direct form's `workers`, so that a call which does
/// run directly launches no more blocks than it must.
fn workers_within(staged: &Footprint, workers: u32, capacity: &Capacity) -> Result<u32, Unfit> {
    let most = staged.most_slices(capacity)?;
    Ok(staged.blocks
        * capacity.processor.gpu().map_or(1, |_| (workers / staged.blocks).clamp(1, most)))
}
