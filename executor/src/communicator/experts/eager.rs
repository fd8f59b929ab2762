//! Dispatch and combine for a few tokens, whose rows go through the pairs' LL128 rings.
//!
//! That spares the fence, and the hops in which ranks tell each other that their arrays are ready and
//! have been read. It costs a copy, so it pays only while the rows are few.

use super::handle_list;
use crate::experts::ExpertShape;
use msccl_kernels::records::*;
use msccl_wiring::{Budget, Grid, OVERLAPPING_THREADS};

/// The most bytes of rows on a rank, if all its rows are used, with which a dispatch is eager, and a combine.
const DISPATCHED_BYTES: u64 = 2 << 20;
const COMBINED_BYTES: u64 = 512 << 10;
/// Only small blocks can start beside the call before, which is worth so many packets for each warp.
const SMALL_BLOCK_TURNS: u32 = 3;

/// What the eager calls of one dispatcher have in common. All ranks have the same.
pub(super) struct Eager {
    budget: Budget,
    ranks: u32,
    max_tokens: u32,
    top_k: u32,
    capacity: u32,
}

impl Eager {
    /// `None` unless every token of every rank has a slot, and every choice a thread.
    pub fn of(budget: Budget, rings: PairRings, shape: &ExpertShape) -> Option<Eager> {
        let (config, widest) = (&shape.config, shape.widest());
        let [ranks, max_tokens, top_k, capacity] =
            [shape.ranks, config.max_tokens, config.top_k, shape.capacity].map(|it| it as u32);
        let eager = Eager { budget, ranks, max_tokens, top_k, capacity };
        let token_room = u64::from(eager.packets(widest.tokens) + eager.packets(widest.scales))
            * u64::from(packet_room(budget.warp_lanes));
        let fits = ranks <= MAX_EAGER_RANKS
            && max_tokens <= MAX_EAGER_TOKENS
            && max_tokens * top_k <= MAX_EAGER_CHOICES.min(budget.widest())
            && rings.slots_stride != 0
            && u64::from(max_tokens) * token_room <= rings.slots_stride.into()
            && u64::from(ranks * max_tokens) * widest.tokens <= DISPATCHED_BYTES
            && budget.widest() >= OVERLAPPING_THREADS / 2
            && budget.blocks > 1;
        fits.then_some(eager)
    }

    fn packets(&self, bytes: u64) -> u32 {
        bytes.div_ceil(packet_payload(self.budget.warp_lanes, self.budget.line_lanes).into()) as u32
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

    /// The eager form of a direct call, and its grid.
    pub fn dispatch(&self, call: DispatchLaunch) -> (DispatchLaunch, Grid) {
        let row_segments = self.packets(call.widths.tokens);
        let segments = row_segments + self.packets(call.widths.scales);
        let grid = self.grid(segments, (1, 0), self.max_tokens * self.top_k);
        let call = DispatchLaunch {
            row_segments,
            segments,
            by_segments: Divisor::of(segments),
            by_max_tokens: Divisor::of(self.max_tokens),
            ..call
        };
        (call, grid)
    }

    pub fn suits_combine(&self, row_bytes: u64) -> bool {
        self.top_k <= TERMS_AT_ONCE
            && u64::from(self.ranks * self.max_tokens) * row_bytes <= COMBINED_BYTES
    }

    pub fn combine_grid(&self, row_bytes: u64) -> Grid {
        self.grid(self.packets(row_bytes), (0, 1), 0)
    }

    /// The eager form of a direct call.
    pub fn combine(&self, call: CombineLaunch) -> CombineLaunch {
        let row_packets = self.packets(call.row_bytes);
        CombineLaunch {
            starts: handle_list(call.handle, handle_row_offset(self.ranks, 0)),
            rows: self.max_tokens,
            row_stride: row_packets * packet_room(self.budget.warp_lanes),
            row_packets,
            max_tokens: self.max_tokens,
            capacity: self.capacity,
            by_row_packets: Divisor::of(row_packets),
            by_max_tokens: Divisor::of(self.max_tokens),
            ..call
        }
    }
}
