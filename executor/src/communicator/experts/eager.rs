//! Dispatch and combine for a few tokens, each in one launch that sends the rows through the pairs' rings.
//!
//! Where a pair has a window, that spares the fence, and the hops in which ranks tell each other that their arrays are
//! ready and have been read. Elsewhere it spares the launches that pack and unpack. It costs a copy, so it pays only
//! while the rows are few.

use super::Call;
use crate::Result;
use crate::communicator::launcher::{LaunchConfig, Work};
use crate::communicator::routes::{LoadedFlows, Routed};
use crate::communicator::world::Context;
use crate::experts::ExpertShape;
use msccl_kernels::Routine;
use msccl_kernels::records::*;
use msccl_wiring::flows::Lengths;
use msccl_wiring::{Budget, Grid, OVERLAPPING_THREADS};
use std::sync::Arc;

/// Where all pairs have windows, a dispatch or a combine is eager only if a rank can receive at most so many bytes of
/// rows, since a direct one is quicker above that. Packing gains nothing over eager calls, so elsewhere only the rings'
/// room limits them.
const DISPATCHED_BYTES: u64 = 2 << 20;
const COMBINED_BYTES: u64 = 512 << 10;
/// Only small blocks can start beside the call before, which is worth so many packets for each warp.
const SMALL_BLOCK_TURNS: u32 = 3;

/// What the eager calls of one dispatcher have in common. All ranks have the same, but for their parts of the flows.
pub(super) struct Eager {
    budget: Budget,
    ranks: u32,
    max_tokens: u32,
    top_k: u32,
    capacity: u32,
    loaded: Arc<LoadedFlows>,
    rings: PairRings,
}

impl Eager {
    /// `None` unless tokens go straight to their ranks, every token of every rank has a slot, and every choice a thread.
    /// `has_windows` says that all pairs have one.
    pub fn of(
        cx: &mut Context<'_>,
        routed: &Routed,
        shape: &ExpertShape,
        has_windows: bool,
    ) -> Result<Option<Eager>> {
        let (config, widest) = (&shape.config, shape.widest());
        let [ranks, max_tokens, top_k, capacity] =
            [shape.ranks, config.max_tokens, config.top_k, shape.capacity].map(|it| it as u32);
        let is_small = |budget: &Budget| {
            ranks <= MAX_EAGER_RANKS
                && max_tokens <= MAX_EAGER_TOKENS
                && max_tokens * top_k <= MAX_EAGER_CHOICES.min(budget.widest())
                && (u64::from(ranks * max_tokens) * widest.tokens <= DISPATCHED_BYTES
                    || !has_windows)
                && budget.widest() >= OVERLAPPING_THREADS / 2
                && budget.blocks > 1
        };
        let is_one_hop = routed.routes.is_one_hop() && shape.forwarding_nodes.is_none();
        let Some(budget) = cx.world.budget().filter(|it| is_one_hop && is_small(it)) else {
            return Ok(None);
        };
        let loaded = routed.load(cx, Lengths::Eager)?;
        let Some((rings, room)) = loaded.flows.eager_rings() else { return Ok(None) };
        let eager = Eager { budget, ranks, max_tokens, top_k, capacity, loaded, rings };
        let token_packets = eager.packets(widest.tokens) + eager.packets(widest.scales);
        Ok((eager.metadata_packets() + max_tokens * token_packets <= room).then_some(eager))
    }

    /// A slow pair's ring has a line for each word of a dispatch's metadata.
    fn metadata_packets(&self) -> u32 {
        self.packets(u64::from(self.ranks + self.max_tokens * self.top_k) * u64::from(LINE_BYTES))
    }

    /// For a call that may send so many `packets` to each. Even without any, a pair needs its header.
    fn slow_pairs(&self, packets: u32) -> SlowPairs {
        let blank = self.loaded.slow_pairs;
        SlowPairs { items: blank.count * packets.max(1), ..blank }
    }

    /// The first routine is for a rank that has LL128 to all its peers.
    fn launch(
        &self,
        call: &Call<'_, '_>,
        routines: [Routine; 2],
        grid: Grid,
    ) -> Result<(LaunchConfig, Launch)> {
        let routine = routines[usize::from(self.loaded.slow_pairs.count != 0)];
        let (config, mut launch) = call.launch((routine, true), grid)?;
        // The proxy finds its rings by the table, and takes each packet for a row.
        launch.first.pages = self.loaded.blank.legs;
        launch.chunk_bytes = self.packet_bytes().into();
        if call.cx.faults.notes_mechanisms() {
            call.cx.note_flows(&self.loaded);
        }
        Ok((config, launch))
    }

    fn packet_bytes(&self) -> u32 {
        packet_payload(self.budget.warp_lanes, self.budget.line_lanes)
    }

    fn packets(&self, bytes: u64) -> u32 {
        bytes.div_ceil(self.packet_bytes().into()) as u32
    }

    /// A warp for each packet of all rows, as far as the budget goes, beside some `other_workers`
    /// and each worker's `other_warps`. No block has fewer than `least_threads`.
    fn grid(
        &self,
        row_packets: u32,
        (other_workers, other_warps): (u32, u32),
        least_threads: u32,
    ) -> Grid {
        let (budget, largest) = (&self.budget, self.budget.largest_grid(0, other_workers + 1));
        let lanes = (self.ranks * self.max_tokens * row_packets).max(1) * budget.warp_lanes;
        let most = largest.workers - other_workers;
        let threads = match lanes.div_ceil(most) {
            each if each > SMALL_BLOCK_TURNS * OVERLAPPING_THREADS => MAX_THREADS,
            each if each > OVERLAPPING_THREADS / 2 => OVERLAPPING_THREADS,
            _ => OVERLAPPING_THREADS / 2,
        };
        let threads = threads.max(least_threads.next_power_of_two()).min(largest.threads);
        let workers = lanes.div_ceil(threads - other_warps * budget.warp_lanes).min(most);
        Grid { workers: workers + other_workers, threads, ..largest }
    }

    /// The eager form of a direct dispatch.
    pub fn dispatch(&self, call: &Call<'_, '_>, direct: DispatchLaunch) -> Result<Work> {
        let row_segments = self.packets(direct.widths.tokens);
        let segments = row_segments + self.packets(direct.widths.scales);
        let grid = self.grid(segments, (1, 0), self.max_tokens * self.top_k);
        let routines = [Routine::EagerDispatch, Routine::SlowPairDispatch];
        let (config, launch) = self.launch(call, routines, grid)?;
        let eager = DispatchLaunch {
            launch,
            row_segments,
            segments,
            by_segments: Divisor::of(segments),
            by_max_tokens: Divisor::of(self.max_tokens),
            metadata_packets: self.metadata_packets(),
            rings: self.rings,
            slow: self.slow_pairs(self.metadata_packets() + self.max_tokens * segments),
            ..direct
        };
        Ok(Work::Dispatch(config, eager))
    }

    pub fn suits_combine(&self, row_bytes: u64, has_windows: bool) -> bool {
        let bytes = u64::from(self.ranks * self.max_tokens) * row_bytes;
        self.top_k <= TERMS_AT_ONCE && (bytes <= COMBINED_BYTES || !has_windows)
    }

    /// Makes the eager form of a direct combine.
    pub fn combine(&self, call: &mut Call<'_, '_>, direct: CombineLaunch) -> Result<()> {
        let row_packets = self.packets(direct.row_bytes);
        let routines = [Routine::EagerCombine, Routine::SlowPairCombine];
        let launch = self.launch(call, routines, self.grid(row_packets, (0, 1), 0))?;
        let eager = CombineLaunch {
            rows: self.max_tokens,
            row_stride: row_packets * packet_room(self.budget.warp_lanes),
            row_packets,
            max_tokens: self.max_tokens,
            capacity: self.capacity,
            by_row_packets: Divisor::of(row_packets),
            by_pair_packets: Divisor::of(self.max_tokens * row_packets),
            rings: self.rings,
            slow: self.slow_pairs(self.max_tokens * row_packets),
            ..direct
        };
        call.emit_sum(launch, eager);
        Ok(())
    }
}
