//! The memory of a rank that its peers write to. One arena serves every plan of a communicator.

use msccl_compiler::Protocol;
use msccl_kernels::records::{Greeting, Lane};
use std::ops::Range;

const MIB: u64 = 1 << 20;
const PAGE: u64 = 4096;
const LANE_HEAD_BYTES: u64 = size_of::<Lane>().next_power_of_two() as u64;

/// Two halves, for even and odd calls, and then the lanes of sends and receives. A half starts with
/// the greetings. Each protocol has its own slots, so that no data is ever taken for a flag.
#[derive(Clone, Debug)]
pub(crate) struct ArenaLayout {
    pub progress: Range<u64>,
    ll: Range<u64>,
    ll128: Range<u64>,
    plain: Range<u64>,
    pub half_bytes: u64,
    pub lanes: u32,
    pub lane_heads: Range<u64>,
    pub lane_slot_bytes: u32,
    pub bytes: u64,
    /// The ranks are on several hosts.
    pub networked: bool,
}

impl ArenaLayout {
    /// `gpu_blocks` is how many blocks of the largest size a rank may launch; `None` on the CPU.
    pub fn new(ranks: usize, gpu_blocks: Option<u32>, networked: bool) -> Self {
        let ranks = ranks as u64;
        let (flagged, plain, lane_memory, largest_lane_slot) = match gpu_blocks {
            // Only Simple crosses a network, and each rank pins two more arenas in host memory.
            _ if networked => (0, 16 * MIB, 16 * MIB, MIB),
            Some(_) => (8 * MIB, 32 * MIB, 32 * MIB, MIB),
            None => (0, 16 * MIB, 8 * MIB, MIB / 8),
        };
        let mut end = ranks * size_of::<Greeting>() as u64;
        let mut take = |bytes| {
            let start = end.next_multiple_of(PAGE);
            end = start + bytes;
            start..end
        };
        let (progress, ll, ll128, plain) =
            (take(MIB / 2), take(flagged), take(flagged), take(plain));
        let half_bytes = plain.end;

        let lanes = (u64::from(gpu_blocks.unwrap_or(1)) / (2 * ranks - 1)).clamp(1, 32);
        let lane_heads = 2 * half_bytes
            ..2 * half_bytes + (ranks * lanes * LANE_HEAD_BYTES).next_multiple_of(PAGE);
        let slots = 2 * ranks * lanes;
        let lane_slot_bytes = (lane_memory / slots / PAGE * PAGE).clamp(PAGE, largest_lane_slot);
        ArenaLayout {
            progress,
            ll,
            ll128,
            plain,
            half_bytes,
            lanes: lanes as u32,
            bytes: lane_heads.end + slots * lane_slot_bytes,
            lane_heads,
            lane_slot_bytes: lane_slot_bytes as u32,
            networked,
        }
    }

    /// Within a half.
    pub fn slots(&self, protocol: Protocol) -> Range<u64> {
        match protocol {
            Protocol::Ll => self.ll.clone(),
            Protocol::Ll128 => self.ll128.clone(),
            Protocol::Simple => self.plain.clone(),
        }
    }

    /// The parts that hold flags, which must start as zeros.
    pub fn flags(&self) -> [Range<u64>; 3] {
        let second = self.half_bytes;
        [0..self.plain.start, second..second + self.plain.start, self.lane_heads.clone()]
    }

    /// The offset of a lane's head, and of its first slot. Each peer's lanes are numbered in turn.
    pub fn lane(&self, number: usize) -> (u64, u64) {
        let slots = 2 * u64::from(self.lane_slot_bytes) * number as u64;
        (self.lane_heads.start + number as u64 * LANE_HEAD_BYTES, self.lane_heads.end + slots)
    }
}
