//! The *budget*: how many thread blocks a call may launch.
//!
//! A GPU puts a launch's blocks on different multiprocessors, and a matrix product that runs meanwhile
//! cannot use one that holds any block of ours, however small. So what is limited is the number of blocks,
//! and a large call gives each block as many threads as it can.

use msccl_kernels::THREAD_COUNTS;
use msccl_kernels::records::{MAX_BLOCKS, MAX_THREADS};
use serde::{Deserialize, Serialize};

/// A call of this many bytes on a rank waits for its peers in a gate. That takes over a microsecond more, which a
/// smaller call would notice.
pub const GATED_BYTES: u64 = 4 << 20;
/// The largest block that leaves room for one of the stream's next launch.
pub const OVERLAPPING_THREADS: u32 = MAX_THREADS / 2;

/// A multiprocessor copies about 46 GB/s. An H100's NVLink takes eight times that, and staging copies all data twice.
const H100_BLOCKS: u32 = 16;
const H100_MULTIPROCESSORS: u32 = 132;
/// Blocks that fill a NIC or a PCIe link, if they do nothing else.
const SLOW_LINK_BLOCKS: u64 = 3;

/// What every rank's GPU can give one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Budget {
    /// The blocks that the rank's share of its GPU holds, for each of [`THREAD_COUNTS`].
    pub resident: [u32; THREAD_COUNTS.len()],
    /// The most blocks in a launch. Only a program that has more blocks of its own may pass it.
    pub blocks: u32,
    /// The user's limit, which no launch passes.
    pub limit: u32,
    /// A call of this many bytes on a rank has a gate.
    pub gated_bytes: u64,
    pub warp_lanes: u32,
    pub line_lanes: u32,
}

/// The blocks of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    /// Those that move data.
    pub workers: u32,
    pub threads: u32,
    /// Whether one block waits for the peers in a launch of its own, which the workers follow.
    pub is_gated: bool,
}

impl Grid {
    pub const CPU: Grid = Grid { workers: 1, threads: 1, is_gated: false };

    /// Of the workers' launch, in a call that has a handshake.
    pub fn blocks(self) -> u32 {
        self.workers + u32::from(!self.is_gated)
    }
}

impl Budget {
    /// A whole GPU, with as many resident blocks as the kernel's launch bounds promise for any type and op.
    pub fn of_gpu(multiprocessors: u32, warp_lanes: u32, line_lanes: u32) -> Budget {
        let resident = THREAD_COUNTS.map(|it| multiprocessors * (MAX_THREADS / it).min(16));
        // The GPUs with more multiprocessors than an H100 also have faster links.
        let blocks = H100_BLOCKS << u32::from(multiprocessors > H100_MULTIPROCESSORS);
        Budget {
            resident,
            blocks,
            limit: MAX_BLOCKS,
            gated_bytes: GATED_BYTES,
            warp_lanes,
            line_lanes,
        }
    }

    /// The share of each of so many ranks, which take `blocks` if they can.
    ///
    /// They keep within their shares of the multiprocessors even with small blocks. Those of some ranks could
    /// otherwise leave no multiprocessor empty for a late rank's full blocks.
    #[must_use]
    pub fn shared(self, ranks: u32, blocks: u32) -> Budget {
        let resident = self.resident.map(|it| it / ranks);
        let fullest = self.resident.iter().rposition(|&it| it > 0).unwrap_or(0);
        Budget { resident, blocks: blocks.min(resident[fullest]).clamp(1, self.limit), ..self }
    }

    /// The default limit on blocks for each of two or more `ranks`, if they are processes that share this whole GPU.
    ///
    /// All but one of them may wait in a call while the last still runs a matrix product. On Hopper that needs up to
    /// 8 free multiprocessors in one group of about 16 (a GPC), or it cannot start and all ranks wait for ever. Some
    /// group has those if over half of the GPU is free.
    pub fn blocks_beside_products(&self, ranks: u32) -> u32 {
        let multiprocessors = self.resident[THREAD_COUNTS.len() - 1];
        (multiprocessors.saturating_sub(1) / 2 / (ranks - 1)).clamp(1, self.blocks)
    }

    /// The most blocks of that size that a launch can have.
    pub fn room(&self, threads: u32) -> u32 {
        self.resident[(threads / THREAD_COUNTS[0]).ilog2() as usize].min(self.limit)
    }

    /// The most threads that a call's blocks can have.
    pub fn widest(&self) -> u32 {
        let fits = |&threads: &u32| self.room(threads) >= self.blocks;
        THREAD_COUNTS.into_iter().rfind(fits).unwrap_or(0).max(self.warp_lanes)
    }

    /// The most workers of a call of `bytes` that needs at least `fewest`. A gate leaves them the handshake's block too.
    pub fn largest_grid(&self, bytes: u64, fewest: u32) -> Grid {
        let is_gated = bytes >= self.gated_bytes || self.blocks <= fewest;
        let workers = (self.blocks - u32::from(!is_gated)).max(fewest);
        Grid { workers, threads: self.widest(), is_gated }
    }

    /// How many of a launch's blocks go on neighbouring multiprocessors. Hopper's matrix products take them in pairs,
    /// so 16 blocks cost one 22% in pairs and 29% singly.
    ///
    /// Such a launch starts only where both multiprocessors of a pair have room, and each single block of a waiting
    /// rank on the same GPU may hold one of another pair. So pairs are used only if the rank's share has one for each
    /// block of the `largest_waiting` launch of another rank, however small this launch is.
    pub fn cluster(&self, blocks: u32, largest_waiting: u32) -> u32 {
        let pairs = self.resident[THREAD_COUNTS.len() - 1] / 2;
        1 + u32::from(blocks.is_multiple_of(2) && blocks.max(largest_waiting) <= pairs)
    }

    /// Whether such a launch and the next can be resident together.
    pub fn overlaps(&self, blocks: u32, threads: u32) -> bool {
        threads <= OVERLAPPING_THREADS && blocks <= self.resident[THREAD_COUNTS.len() - 1]
    }
}

/// The most blocks that a rank can keep busy, if `slow` of `all` its reads and writes cross a NIC or a PCIe link.
pub fn blocks_for_links(all: u64, slow: u64) -> u32 {
    match slow {
        0 => MAX_BLOCKS,
        _ => (SLOW_LINK_BLOCKS * all).div_ceil(slow).min(MAX_BLOCKS.into()) as u32,
    }
}

#[test]
fn a_launch_in_pairs_finds_them_beside_the_single_blocks_of_all_other_ranks() {
    let (gpu, mut paired) = (Budget::of_gpu(H100_MULTIPROCESSORS, 32, 8), 0);
    for (ranks, most) in (1..=16).flat_map(|ranks| [4, 9, 16, 64].map(|most| (ranks, most))) {
        let budget = gpu.shared(ranks, most);
        for blocks in (1..=budget.blocks).filter(|&it| budget.cluster(it, budget.blocks) == 2) {
            let taken = (ranks - 1) * budget.blocks + blocks / 2;
            assert!(
                taken <= H100_MULTIPROCESSORS / 2,
                "{blocks} of {most} blocks on {ranks} ranks"
            );
            paired += 1;
        }
    }
    assert!(paired > 0);
}
