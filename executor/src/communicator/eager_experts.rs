//! Dispatch and combine for a few tokens, whose rows go as packets through the arenas.
//!
//! That spares the fence, and the hops in which ranks tell each other that their arrays are ready and
//! have been read. It costs a copy, so it pays only while the rows are few.

use super::Communicator;
use super::experts::handle_list;
use crate::experts::ExpertShape;
use msccl_compiler::Protocol;
use msccl_kernels::records::*;
use msccl_wiring::uneven::PacketSize;
use msccl_wiring::{Budget, overlapping_blocks};

/// The most bytes of results on a rank, if all its rows are used, with which a combine is eager.
const COMBINED_BYTES: u64 = 512 << 10;
/// Only small blocks can start beside the call before, which is worth so many packets for each warp.
const SMALL_BLOCK_TURNS: u32 = 3;

/// What the eager calls of one dispatcher have in common. All ranks have the same.
pub(super) struct Eager {
    size: PacketSize,
    budget: Budget,
    packets_offset: u32,
    dispatch_mode: u32,
    ranks: u32,
    max_tokens: u32,
    top_k: u32,
    capacity: u32,
}

impl Eager {
    /// `None` unless every token of every rank has a slot, and every choice a thread.
    pub fn of(comm: &Communicator, shape: &ExpertShape) -> Option<Eager> {
        let (size, budget, config) = (comm.packets?, comm.budget?, &shape.config);
        let (slots, widest) = (comm.layout.slots(Protocol::Ll128), shape.widest());
        let packets: u64 =
            [widest.tokens, widest.scales].map(|it| it.div_ceil(size.bytes.into())).iter().sum();
        let fits = config.max_tokens <= MAX_EAGER_TOKENS as usize
            && config.max_tokens * config.top_k <= MAX_THREADS as usize
            && (shape.ranks * config.max_tokens) as u64 * packets * u64::from(size.room)
                <= slots.end - slots.start
            && budget.resident(MAX_THREADS) > 2;
        // On one GPU a token is then stored once, and not for each of its ranks.
        let is_one_gpu = comm.fabric.ranks_per_gpu == shape.ranks;
        fits.then_some(Eager {
            size,
            budget,
            packets_offset: slots.start as u32,
            dispatch_mode: if is_one_gpu { DISPATCH_POSTED } else { DISPATCH_PUSHED },
            ranks: shape.ranks as u32,
            max_tokens: config.max_tokens as u32,
            top_k: config.top_k as u32,
            capacity: shape.capacity as u32,
        })
    }

    fn packets(&self, bytes: u64) -> u32 {
        bytes.div_ceil(self.size.bytes.into()) as u32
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
            mode: self.dispatch_mode,
            row_segments,
            segments,
            by_segments: Divisor::of(segments),
            packets_offset: self.packets_offset,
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
            starts: handle_list(call.handle, handle_shift(self.ranks, 0)),
            rows: self.ranks * self.max_tokens,
            row_stride: row_packets * self.size.room,
            packets_offset: self.packets_offset,
            row_packets,
            max_tokens: self.max_tokens,
            capacity: self.capacity,
            by_row_packets: Divisor::of(row_packets),
            by_max_tokens: Divisor::of(self.max_tokens),
            ..call
        }
    }
}
