//! The memory of a rank that its peers write to. One arena serves every program of a communicator.

use crate::flows::PairMemory;
use crate::geometry::FEWEST_TILES_IN_FLIGHT;
use crate::{Capacity, Crossing, Processor};
use msccl_compiler::Protocol;
use msccl_kernels::records::CallHeader;
use std::ops::Range;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const PAGE: u64 = 4096;

const GPU_TILE_BYTES: u64 = 256 << 10;
/// Across hosts a tile pays for a message and a credit.
const GPU_NETWORK_TILE_BYTES: u64 = 512 << 10;
/// Over TCP the proxy's copies set the pace, and two such tiles in flight keep it busy. With more bytes under
/// way, which only wait in the sockets, a large all-to-all was slower.
const GPU_TCP_TILE_BYTES: u64 = 256 << 10;
/// A tile this short is still in the core's cache when the network stack copies it.
const CPU_NETWORK_TILE_BYTES: u64 = 128 << 10;
/// While the sender fills one tile and the receiver empties another, a third is on the network and the
/// credit for a fourth is on its way back.
const NETWORK_TILES_IN_FLIGHT: u32 = 4;
/// Over TCP the processor copies each byte into a ring or out of it, which is quicker while the rings stay in its cache.
const LONGEST_TCP_RING: u32 = 1 << 20;

/// Two halves, for even and odd calls, and then the memory for sends from each rank of the same host.
/// Hosts that share an NVLink domain count as one here, since they map each other's arenas.
/// A half starts with the call headers. Each protocol has its own slots, so that no data is ever taken for
/// a flag.
#[derive(Clone, Debug)]
pub struct ArenaLayout {
    pub processor: Processor,
    /// `None` unless some ranks reach each other only through the network.
    pub(crate) crossing: Option<Crossing>,
    pub progress: Range<u64>,
    /// On the CPU it has only the headers of rings.
    ll: Range<u64>,
    ll128: Range<u64>,
    plain: Range<u64>,
    pub half_bytes: u64,
    pub host_pair: PairMemory,
    /// For a rank of another host. It is no part of the arena, and comes with the pair's first message.
    pub network_pair: PairMemory,
    pub bytes: u64,
}

impl ArenaLayout {
    /// `host_ranks` is the most ranks that any host has. `crossing` counts only if those are not all.
    pub fn new(ranks: usize, host_ranks: usize, processor: Processor, crossing: Crossing) -> Self {
        let crossing = (host_ranks < ranks).then_some(crossing);
        let (ranks, host_ranks) = (ranks as u64, host_ranks as u64);
        let (ll, ll128, plain) = match (processor, crossing) {
            (Processor::Gpu(_), None) => (8 * MIB, 8 * MIB, 32 * MIB),
            // A slot stays taken through a put, its confirmation, its flag and its credit, so it takes more
            // slots to keep a NIC busy. A tile has a slot or two for every rank, so with many ranks it
            // takes still more to keep the puts long.
            (Processor::Gpu(_), Some(Crossing::GpuDirect)) => {
                (4 * MIB, 4 * MIB, if ranks > 8 { 64 * MIB } else { 32 * MIB })
            }
            // Each rank pins two more arenas in host memory, as its inbox and its outbox.
            (Processor::Gpu(_), Some(_)) => (4 * MIB, 4 * MIB, 16 * MIB),
            (Processor::Cpu, _) => (MIB, 0, 16 * MIB),
        };
        let mut end = ranks * size_of::<CallHeader>() as u64;
        let mut take = |bytes| {
            let start = end.next_multiple_of(PAGE);
            end = start + bytes;
            start..end
        };
        let (progress, ll, ll128, plain) = (take(MIB / 2), take(ll), take(ll128), take(plain));
        let half_bytes = plain.end;

        let room = |all: u64, pairs: u64, bounds: Range<u64>| {
            1 << (all / pairs).clamp(bounds.start, bounds.end).ilog2()
        };
        let host_pair = match processor {
            Processor::Gpu(_) => PairMemory::new(
                processor,
                &Protocol::ALL,
                room(16 * MIB, host_ranks, 64 * KIB..2 * MIB),
            ),
            Processor::Cpu => PairMemory::new(
                processor,
                &[Protocol::Simple],
                room(4 * MIB, host_ranks, 4 * KIB..256 * KIB),
            ),
        };
        let longest_send_ring =
            if crossing == Some(Crossing::Tcp) { LONGEST_TCP_RING.into() } else { 2 * MIB };
        let network_pair = PairMemory::new(
            processor,
            &[Protocol::Simple],
            room(64 * MIB, ranks, 128 * KIB..longest_send_ring),
        );
        let bytes = 2 * half_bytes + host_ranks * host_pair.bytes;
        ArenaLayout {
            processor,
            crossing,
            progress,
            ll,
            ll128,
            plain,
            half_bytes,
            host_pair,
            network_pair,
            bytes,
        }
    }

    pub fn is_networked(&self) -> bool {
        self.crossing.is_some()
    }

    /// Within a half.
    pub fn slots(&self, protocol: Protocol) -> Range<u64> {
        match protocol {
            Protocol::Ll => self.ll.clone(),
            Protocol::Ll128 => self.ll128.clone(),
            Protocol::Simple => self.plain.clone(),
        }
    }

    /// For an uneven call. More than this under way on one ring gains nothing, and on the CPU would leave the cache.
    pub(crate) fn longest_ring(&self) -> u32 {
        match (self.processor, self.crossing) {
            (Processor::Gpu(_), Some(Crossing::Tcp)) => LONGEST_TCP_RING,
            (Processor::Gpu(_), _) => 4 << 20,
            (Processor::Cpu, Some(_)) => 2 << 20,
            (Processor::Cpu, None) => 256 << 10,
        }
    }

    /// Where the memory is for the peer that has this number among the ranks of its host.
    pub fn pair_offset(&self, number_on_host: usize) -> u64 {
        2 * self.half_bytes + number_on_host as u64 * self.host_pair.bytes
    }

    /// What this arena and its processor give a call.
    pub fn capacity(&self) -> Capacity {
        let length = |range: Range<u64>| range.end - range.start;
        let (tile_bytes, most_in_flight) = match (self.processor, self.crossing) {
            (Processor::Gpu(_), None) => (Some(GPU_TILE_BYTES), FEWEST_TILES_IN_FLIGHT),
            (Processor::Gpu(_), Some(Crossing::Tcp)) => {
                (Some(GPU_TCP_TILE_BYTES), FEWEST_TILES_IN_FLIGHT)
            }
            (Processor::Gpu(_), Some(_)) => (Some(GPU_NETWORK_TILE_BYTES), NETWORK_TILES_IN_FLIGHT),
            (Processor::Cpu, None) => (None, FEWEST_TILES_IN_FLIGHT),
            (Processor::Cpu, Some(_)) => (Some(CPU_NETWORK_TILE_BYTES), NETWORK_TILES_IN_FLIGHT),
        };
        Capacity {
            processor: self.processor,
            slot_bytes: Protocol::ALL.map(|protocol| length(self.slots(protocol))),
            progress_bytes: length(self.progress.clone()),
            tile_bytes,
            most_in_flight,
            crossing: self.crossing,
        }
    }

    /// The parts that hold flags, which must start as zeros.
    pub fn flags(&self) -> [Range<u64>; 3] {
        let second = self.half_bytes;
        [0..self.plain.start, second..second + self.plain.start, 2 * second..self.bytes]
    }
}
