//! Checks that a launch runs its checked programs whole, and keeps them within the arena. It shares no
//! code with the planning.
//!
//! The wiring's check proves one tile of one slice. That stands for the whole call if the tiles cover
//! every chunk once, each slice has all of the program's blocks and slots of its own, and all blocks
//! are resident at once. This holds for the fallback as for the first program, since the device
//! chooses between them after the launch. The check takes no heap memory, as it runs within a call.

use super::{Elements, LaunchPlan, LaunchPrograms, Loaded, Site, short};
use crate::check::{Verdict, require};
use crate::{Executable, Processor};
use msccl_compiler::{Form, Protocol};
use msccl_kernels::records::*;
use msccl_kernels::{Routine, THREAD_COUNTS};

/// A launch that has passed [`check_launch`].
#[derive(Clone, Copy, Debug)]
pub struct CheckedLaunch(LaunchPlan);

impl std::ops::Deref for CheckedLaunch {
    type Target = LaunchPlan;

    fn deref(&self) -> &LaunchPlan {
        &self.0
    }
}

/// Gives the first fault, if there is one.
pub fn check_launch(
    plan: LaunchPlan,
    programs: LaunchPrograms<'_>,
    site: &Site<'_>,
    elements: Elements,
) -> Verdict<CheckedLaunch> {
    check_fallback(&plan.launch, programs, site)?;
    if let Processor::Gpu(budget) = site.layout.processor {
        let (blocks, threads) = (plan.grid.blocks(), plan.grid.threads);
        let is_resident = THREAD_COUNTS.contains(&threads)
            && threads >= budget.warp_lanes
            && blocks <= budget.room(threads);
        require!(is_resident, Grid, "{blocks} blocks of {threads} threads are not resident");
        let is_one_slice = plan.launch.first.slices.max(plan.launch.second.slices) == 1;
        require!(blocks <= budget.blocks || is_one_slice, Grid, "{blocks} blocks pass the budget");
    }
    let fallback = programs.fallback.map(|it| (it, &plan.launch.second));
    for (program, tiling) in [(programs.first, &plan.launch.first)].into_iter().chain(fallback) {
        check_peers(&plan.launch, programs, program.executable, site)?;
        check_chunks(&plan.launch, program.executable, elements)?;
        check_blocks(&plan, (program, tiling), site.layout.processor)?;
        check_tiles(&plan.launch, (program.executable, tiling), site)?;
    }
    if let Some(linked) = &plan.short {
        short::check(linked, &plan, programs.first.executable, site)?;
    }
    Ok(CheckedLaunch(plan))
}

fn check_fallback(launch: &Launch, programs: LaunchPrograms<'_>, site: &Site<'_>) -> Verdict {
    let (first, both) = (programs.first.executable, LAUNCH_DIRECT | LAUNCH_OFFERS_BUFFERS);
    let is_direct = first.form == Form::Direct;
    let is_flagged = launch.flags & both == if is_direct { both } else { 0 };
    require!(is_flagged, Fallback, "the launch's flags are not those of the {} form", first.form);
    let Some(fallback) = programs.fallback.map(|it| it.executable) else {
        let is_needless = !(is_direct && site.may_withhold) && launch.second == Tiling::default();
        require!(is_needless, Fallback, "nothing runs if a rank withholds its buffers");
        return Ok(());
    };
    require!(
        is_direct && fallback.form != Form::Direct,
        Fallback,
        "the {} form cannot stand in for the {} form",
        fallback.form,
        first.form
    );
    let is_twin = fallback.collective == first.collective
        && fallback.segment_chunks() == first.segment_chunks();
    require!(is_twin, Fallback, "the fallback is of another collective, or has other chunks");
    Ok(())
}

/// The handshake is with all the peers of the program. On one host it is also the vote on the direct form,
/// and then needs all ranks.
fn check_peers(
    launch: &Launch,
    programs: LaunchPrograms<'_>,
    program: &Executable,
    site: &Site<'_>,
) -> Verdict {
    let (listed, address) = programs.peers;
    let votes = program.form == Form::Direct && !site.layout.is_networked();
    let is_whole = (launch.peers, launch.peer_count as usize) == (address, listed.len())
        && program.peers.iter().all(|it| listed.binary_search(it).is_ok())
        && (!votes || launch.peer_count == launch.ranks);
    require!(is_whole, Handshake, "the launch lacks a peer of the {} form", program.form);
    Ok(())
}

/// The chunks hold whole elements and cover the segment, and the program suits the count and the op.
fn check_chunks(launch: &Launch, program: &Executable, elements: Elements) -> Verdict {
    let Launch { segment_bytes, chunk_bytes, .. } = *launch;
    let covered = chunk_bytes * u64::from(program.segment_chunks());
    let is_covered = segment_bytes == elements.count * elements.bytes_each
        && chunk_bytes.is_multiple_of(elements.bytes_each)
        && covered >= segment_bytes;
    require!(is_covered, Tiles, "chunks of {chunk_bytes} bytes do not make up the segment");
    let values = program.values;
    let serves = (values.keep_positions || covered == segment_bytes)
        && (values.outputs_written || !elements.scales_inputs)
        && (values.sums_complete || !elements.divides_sums);
    require!(serves, Values, "the {} form cannot serve this count or op", program.form);
    Ok(())
}

/// The routine can run the program's pages, and has a block for each of its blocks in each slice.
fn check_blocks(
    plan: &LaunchPlan,
    (program, tiling): (Loaded<'_>, &Tiling),
    processor: Processor,
) -> Verdict {
    let (Executable { form, footprint, .. }, pages) =
        (program.executable, &program.executable.pages);
    let is_whole = (tiling.pages, tiling.blocks, tiling.page_entries)
        == (program.pages, pages.blocks, pages.page_entries)
        && (tiling.blocks * tiling.block_entries) as usize == pages.entries.len();
    require!(is_whole, Grid, "the launch misstates the pages of the {form} form");
    let needed = tiling.blocks * tiling.slices;
    // Only Simple's interpreter leaves spare blocks idle. Elsewhere they would take another slice's tiles.
    let has_spare = needed < plan.grid.workers && plan.routine == Routine::Simple;
    require!(
        needed == plan.grid.workers || has_spare,
        Grid,
        "the {form} form needs {needed} blocks"
    );
    let interprets = matches!(
        (plan.routine, footprint.protocol),
        (Routine::Ll, Protocol::Ll)
            | (Routine::Ll128, Protocol::Ll128)
            | (Routine::Simple, Protocol::Simple)
    );
    require!(interprets, Grid, "{:?} does not interpret {}", plan.routine, footprint.protocol);
    let Processor::Gpu(budget) = processor else {
        let is_plain = tiling.slices == 1 && footprint.protocol == Protocol::Simple;
        require!(is_plain, Grid, "the CPU runs one slice, in Simple");
        return Ok(());
    };
    // An LL128 line arrives whole only if one warp stores it.
    let least_team = if footprint.protocol == Protocol::Ll128 { budget.warp_lanes } else { 1 };
    let fits = (least_team.ilog2()..=plan.grid.threads.ilog2()).contains(&tiling.team_log2.into())
        && tiling.page_entries <= PAGE_ENTRIES;
    require!(fits, Grid, "a block cannot hold a page or a team of the {form} form");
    Ok(())
}

/// The tiles cover a chunk, a slot holds a tile, and all slots and progress words lie in their room.
fn check_tiles(
    launch: &Launch,
    (program, tiling): (&Executable, &Tiling),
    site: &Site<'_>,
) -> Verdict {
    let (footprint, form) = (program.footprint, program.form);
    let [slices, tiles, tile_bytes, slot_bytes] =
        [tiling.slices, tiling.tiles, tiling.tile_bytes, tiling.slot_bytes].map(u64::from);
    // The CPU runs every tile that the launch counts, and a GPU all that start within the chunk.
    let covers = slices * tiles * tile_bytes >= launch.chunk_bytes
        && slices * tiles.saturating_sub(1) * tile_bytes < launch.chunk_bytes;
    require!(covers, Tiles, "the tiles of the {form} form do not make up a chunk");

    let (payload, on_wire) = match (footprint.protocol, site.layout.processor) {
        (Protocol::Ll, _) => (LL_LINE_PAYLOAD, LINE_BYTES),
        (Protocol::Ll128, Processor::Gpu(it)) => {
            (ll128_warp_payload(it.warp_lanes, it.line_lanes), it.warp_lanes * LINE_BYTES)
        }
        _ => (LINE_BYTES, LINE_BYTES),
    };
    let holds_tile = tiling.tile_bytes.is_multiple_of(payload)
        && tiling.slot_bytes.is_multiple_of(on_wire)
        && tiling.slot_bytes / on_wire >= tiling.tile_bytes / payload;
    require!(holds_tile, Tiles, "a slot of {slot_bytes} bytes is not one for {tile_bytes}");

    let is_reserved =
        (tiling.slots, tiling.progress_words) == (footprint.slots, footprint.progress_words);
    require!(is_reserved, Slots, "the launch misstates the slots or words of the {form} form");
    // The kernel finds a tile's slots by masking its number.
    let in_flight = tiling.in_flight;
    require!(in_flight.is_power_of_two(), Slots, "{in_flight} tiles cannot take turns at slots");
    let slots = tiles.min(in_flight.into()) * slices * u64::from(tiling.slots) * slot_bytes;
    let words = slices * u64::from(tiling.progress_words) * size_of::<u64>() as u64;
    let rooms = [
        (slots, site.layout.slots(footprint.protocol)),
        (slots, site.layout.slots(Protocol::Simple)),
        (words, site.layout.progress.clone()),
    ];
    let is_inside = rooms.into_iter().all(|(bytes, room)| bytes <= room.end - room.start);
    require!(is_inside, Slots, "the {form} form leaves its half of the arena");
    Ok(())
}
