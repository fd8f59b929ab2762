//! Cuts a call into chunks, slices and tiles. Every rank must come to the same cut, so this depends
//! on nothing but the plan, the size and what the ranks agreed at start-up.

use super::{ArenaLayout, Plan};
use crate::{Error, Result};
use msccl_compiler::Protocol;
use msccl_kernels::records::{MAX_BLOCKS, MAX_THREADS, PAGE_ENTRIES, Run};

pub(crate) use msccl_kernels::THREAD_COUNTS;

/// Bytes for each full block to read and write, from which a call takes all the blocks that it may.
/// A smaller call takes half, so that the next can start beside it.
const LARGE_BLOCK_TRAFFIC: u64 = 192 << 10;

/// Up to this many steps, a call's time is mostly that of its launch.
const FEW_STEPS: u32 = 4;
const GPU_TILE_BYTES: u64 = 128 << 10;
/// Staging that one tile of a CPU rank may fill and still find in the cache.
const CPU_TILE_STAGING: u64 = 128 << 10;
/// Across hosts a tile pays for system calls and a credit. A GPU has many slices in flight, and the
/// CPU only one.
const GPU_NETWORK_TILE: u64 = 256 << 10;
const CPU_NETWORK_TILE: u64 = 2 << 20;

/// The largest block of a launch that overlaps its neighbours in the stream.
const OVERLAPPING_THREADS: u32 = 256;

/// The most blocks with which a launch may overlap the one before it and the one after, if a rank has
/// room for `resident` of that size.
///
/// A launch that starts early waits in its place, so two must fit. Where ranks share a GPU, the early
/// blocks of some must also leave gaps that are wide enough for a late rank's blocks of the call
/// before, or all would wait for ever. Small blocks can waste up to a large one's room on every
/// multiprocessor, so fewer of them are allowed.
pub(crate) fn overlapping_blocks(threads: u32, resident: u32) -> u32 {
    match threads {
        OVERLAPPING_THREADS => resident / 2,
        128 => resident / 3,
        ..128 => resident / 4,
        _ => 0,
    }
}

/// The length of a segment and of its chunks. The last chunks may be short, or empty.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Chunking {
    pub segment_bytes: u64,
    pub chunk_bytes: u64,
    pub ragged: bool,
}

impl Chunking {
    /// Rounds the original program's chunks up, so that they start aligned whatever the count, unless
    /// they must be `exact`. All forms of a schedule thus put an element in the same chunk, and so
    /// add it up in the same order.
    pub fn new(plan: &Plan, count: u64, element_bytes: u64, exact: bool) -> Self {
        let grain = u64::from(plan.variant.grain());
        let chunks = u64::from(plan.variant.program().shape().segment_chunks) * grain;
        let least = count.div_ceil(chunks) * element_bytes;
        let fine = least.next_multiple_of(match least {
            _ if exact || chunks == 1 => 1,
            ..=8 => 8,
            9..=4096 => 16,
            _ => 128,
        });
        let segment_bytes = count * element_bytes;
        Chunking {
            segment_bytes,
            chunk_bytes: fine * grain,
            ragged: fine * chunks != segment_bytes,
        }
    }
}

/// What every rank's GPU can give one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Budget {
    /// Blocks that can be resident, for each of [`THREAD_COUNTS`].
    pub resident: [u32; 5],
    /// Threads that a call should use for data, if its plan allows.
    pub threads: u32,
    pub warp_lanes: u32,
    pub line_lanes: u32,
}

impl Budget {
    pub fn resident(&self, threads: u32) -> u32 {
        self.resident[(threads / THREAD_COUNTS[0]).ilog2() as usize].min(MAX_BLOCKS)
    }
}

/// A protocol's smallest piece of a chunk.
#[derive(Clone, Copy)]
struct Granule {
    bytes: u64,
    wire_bytes: u64,
    lanes: u64,
}

impl Granule {
    fn new(protocol: Protocol, budget: Option<&Budget>) -> Self {
        match (protocol, budget) {
            (Protocol::Ll, _) => Granule { bytes: 64, wire_bytes: 128, lanes: 8 },
            (Protocol::Ll128, Some(budget)) => {
                let lanes = u64::from(budget.warp_lanes);
                let flags = lanes / u64::from(budget.line_lanes);
                Granule { bytes: lanes * 16 - flags * 8, wire_bytes: lanes * 16, lanes }
            }
            _ => Granule { bytes: 128, wire_bytes: 128, lanes: 8 },
        }
    }
}

impl Plan {
    fn is_large(&self, chunk_bytes: u64, budget: &Budget) -> bool {
        let traffic = chunk_bytes.saturating_mul(self.operands.into());
        traffic > u64::from(budget.resident(MAX_THREADS)) * LARGE_BLOCK_TRAFFIC
    }

    /// Whether the cache should drop what the call has touched before anything else.
    pub fn streams(&self, chunk_bytes: u64, budget: &Budget) -> bool {
        !self.pipelines && self.is_large(chunk_bytes, budget)
    }

    /// Threads in a block, and slices: a thread for each line that a step moves, as far as the
    /// budget goes.
    pub fn grid(&self, chunk_bytes: u64, budget: &Budget) -> Result<(u32, u32)> {
        let name = &self.variant.program().header.name;
        if self.page_entries > PAGE_ENTRIES {
            return Err(Error::usage(format!(
                "a step of `{name}` has over {} operands, which is more than a GPU block holds",
                PAGE_ENTRIES - 2
            )));
        }
        let granule = Granule::new(self.protocol, Some(budget));
        let granules = chunk_bytes.div_ceil(granule.bytes).max(1);
        let side_by_side = granule.lanes * u64::from(self.width.next_power_of_two());
        let lanes = granules * side_by_side;
        let large = self.is_large(chunk_bytes, budget);
        // System fences queue up across the GPU, so a few blocks with two lines a thread beat many.
        let few = u64::from(budget.resident(MAX_THREADS) / 4).max(1);
        let most_fenced = few.max(lanes.div_ceil(2 * u64::from(OVERLAPPING_THREADS)));
        let widest = match self.protocol {
            _ if large => MAX_THREADS,
            // A hop takes as long as the block's warps need to issue it, a launch as its blocks need.
            Protocol::Ll | Protocol::Ll128 if self.steps > FEW_STEPS && side_by_side <= 128 => 128,
            _ => OVERLAPPING_THREADS,
        };
        // Small blocks spread a small call over more multiprocessors, but linking wants a thread
        // for each entry.
        let spread = lanes * u64::from(self.blocks) / if self.fences { few.min(4) } else { 8 };
        let wanted = spread.max(self.page_entries.into()).max(side_by_side).max(64);
        let wanted = wanted.next_power_of_two().min(widest.into()) as u32;

        // The greeter takes one block.
        let room = |resident: u32| resident.saturating_sub(1) / self.blocks;
        let usable = |&threads: &u32| {
            (budget.warp_lanes..=wanted).contains(&threads) && room(budget.resident(threads)) > 0
        };
        let Some(threads) = THREAD_COUNTS.into_iter().rev().find(usable) else {
            return Err(Error::usage(format!(
                "`{name}` needs {} blocks resident on each rank, but there is room for {}; leave \
                 the optimiser on, or put fewer ranks on each GPU",
                self.blocks + 1,
                budget.resident(budget.warp_lanes),
            )));
        };
        let resident = budget.resident(threads);
        let most = room(if large { resident } else { overlapping_blocks(threads, resident) })
            .min(budget.threads / threads / self.blocks);
        let slices = lanes.div_ceil(threads.into()).min(granules).min(most.max(1).into());
        let slices = if self.fences && !large { slices.min(most_fenced) } else { slices };
        Ok((threads, slices as u32))
    }

    /// The most slices that the arena has slots and progress words for.
    pub fn most_slices(&self, layout: &ArenaLayout, budget: Option<&Budget>) -> Result<u32> {
        let slot_bytes = 2 * u64::from(self.slots) * Granule::new(self.protocol, budget).wire_bytes;
        let fit =
            |region: std::ops::Range<u64>, each: u64| (region.end - region.start) / each.max(1);
        let by_words = fit(layout.progress.clone(), u64::from(self.progress_words) * 8);
        match fit(layout.slots(self.protocol), slot_bytes).min(by_words) {
            0 => Err(Error::usage(format!(
                "`{}` has too many messages in flight for the {} staging memory",
                self.variant.program().header.name,
                self.protocol
            ))),
            slices => Ok(slices.min(MAX_BLOCKS.into()) as u32),
        }
    }

    /// Cuts tiles for a grid, which on the CPU is one slice. The caller fills in `plan`.
    pub fn run(
        &self,
        rank: usize,
        chunk_bytes: u64,
        (threads, slices): (u32, u32),
        layout: &ArenaLayout,
        budget: Option<&Budget>,
    ) -> Run {
        let granule = Granule::new(self.protocol, budget);
        let share = chunk_bytes.div_ceil(granule.bytes).div_ceil(slices.into()).max(1);
        let region = layout.slots(self.protocol);
        let slots = u64::from(self.slots).max(1);
        let room = (region.end - region.start) / (slots * u64::from(slices) * granule.wire_bytes);
        let preferred = match budget {
            _ if !self.pipelines => 1 << 30,
            None if layout.networked => CPU_NETWORK_TILE,
            Some(_) if layout.networked => GPU_NETWORK_TILE,
            None => (CPU_TILE_STAGING / slots).max(4096),
            Some(_) => GPU_TILE_BYTES,
        } / granule.bytes;
        let longest = match self.slots {
            0 => preferred,
            _ if share <= room.min(preferred) => share,
            _ => preferred.min(room / 2),
        };
        let tiles = share.div_ceil(longest);
        let tile = share.div_ceil(tiles);

        // With four lines for every thread, the whole block takes the moves one after the other.
        let least_team = if self.protocol == Protocol::Ll128 { granule.lanes } else { 1 };
        let team = (tile * granule.lanes / 4).max(least_team).min(threads.into());
        let plan = &self.ranks[rank];
        Run {
            plan: 0,
            page_entries: plan.page_entries,
            block_entries: plan.entries.len() as u32 / plan.blocks,
            blocks: plan.blocks,
            slices,
            tile_bytes: (tile * granule.bytes) as u32,
            tiles: tiles as u32,
            slot_bytes: (tile * granule.wire_bytes) as u32,
            slots: self.slots,
            progress_words: self.progress_words,
            team_log2: team.ilog2(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Early blocks are dealt evenly to the multiprocessors, which leaves the narrowest gaps.
    #[test]
    fn early_blocks_leave_room_for_a_late_rank() {
        const MULTIPROCESSORS: usize = 132;
        let pairs = THREAD_COUNTS.iter().flat_map(|&a| THREAD_COUNTS.map(|b| (a, b)));
        for (ranks, (running, early)) in (2..=16).flat_map(|n| pairs.clone().map(move |it| (n, it)))
        {
            let blocks = |threads: u32| {
                let resident = MULTIPROCESSORS as u32 * (2 * MAX_THREADS / threads).min(16);
                overlapping_blocks(threads, resident / ranks)
            };
            let mut free = [2 * MAX_THREADS; MULTIPROCESSORS];
            for (threads, launches) in [(running, ranks - 1), (early, ranks - 1), (running, 1)] {
                for _ in 0..launches * blocks(threads) {
                    let widest_gap = free.iter_mut().max().unwrap();
                    assert!(*widest_gap >= threads, "{ranks} ranks, {running} then {early}");
                    *widest_gap -= threads;
                }
            }
        }
    }
}
