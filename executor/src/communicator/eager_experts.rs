//! Dispatch and combine for a few tokens, whose rows go through the pairs' LL128 rings.
//!
//! That spares the fence, and the hops in which ranks tell each other that their arrays are ready and
//! have been read. It costs a copy, so it pays only while the rows are few.

use super::experts::handle_list;
use crate::experts::ExpertShape;
use msccl_kernels::records::*;
use msccl_wiring::{Budget, overlapping_blocks};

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
            && max_tokens * top_k <= MAX_THREADS
            && rings.slots_stride != 0
            && u64::from(max_tokens) * token_room <= rings.slots_stride.into()
            && u64::from(ranks * max_tokens) * widest.tokens <= DISPATCHED_BYTES
            && budget.resident(MAX_THREADS) > 2;
        fits.then_some(eager)
    }

    fn packets(&self, bytes: u64) -> u32 {
        bytes.div_ceil(packet_payload(self.budget.warp_lanes, self.budget.line_lanes).into()) as u32
    }

    /// A warp for each packet of all rows, as far as the budget goes, beside some `other_blocks`
    /// and each worker's `other_warps`.
    fn grid(&self, row_packets: u32, other_blocks: u32, other_warps: u32) -> (u32, u32) {
        let (budget, small) = (&self.budget, MAX_THREADS / 2);
        let lanes = (self.ranks * self.max_tokens * row_packets).max(1) * budget.warp_lanes;
        let workers = |threads: u32, resident: u32| {
            let most = resident.saturating_sub(other_blocks).min(budget.threads / threads);
            lanes.div_ceil(threads - other_warps * budget.warp_lanes).min(most)
        };
        let overlapping = workers(small, overlapping_blocks(small, budget.resident(small)));
        match overlapping * small * SMALL_BLOCK_TURNS >= lanes {
            true => (overlapping + other_blocks, small),
            false => {
                (workers(MAX_THREADS, budget.resident(MAX_THREADS)) + other_blocks, MAX_THREADS)
            }
        }
    }

    /// The eager form of a direct call, and its grid.
    pub fn dispatch(&self, call: DispatchLaunch) -> (DispatchLaunch, (u32, u32)) {
        let row_segments = self.packets(call.widths.tokens);
        let segments = row_segments + self.packets(call.widths.scales);
        let (blocks, threads) = self.grid(segments, 2, 0);
        let call = DispatchLaunch {
            mode: DISPATCH_EAGER,
            row_segments,
            segments,
            by_segments: Divisor::of(segments),
            by_max_tokens: Divisor::of(self.max_tokens),
            ..call
        };
        match call.max_tokens * call.top_k <= threads {
            true => (call, (blocks, threads)),
            false => (call, (blocks.min(self.budget.resident(MAX_THREADS)), MAX_THREADS)),
        }
    }

    pub fn suits_combine(&self, row_bytes: u64) -> bool {
        self.top_k <= TERMS_AT_ONCE
            && u64::from(self.ranks * self.max_tokens) * row_bytes <= COMBINED_BYTES
    }

    pub fn combine_grid(&self, row_bytes: u64) -> (u32, u32) {
        self.grid(self.packets(row_bytes), 1, 1)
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
