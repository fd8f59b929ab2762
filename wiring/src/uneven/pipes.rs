//! One rank's pipes for a schedule's routes, and where their rings lie.
//!
//! A flow has a *pipe* on each rank that it visits, and each pipe but its first has a ring of packets.
//! A packet waits for itself on the hop before, and for a credit: the next hop has taken the packet that
//! had its place in the ring. A warp serves one pipe, in rising order. So the lowest packet of a flow that
//! has not arrived can always go on, and no flow waits for another.
//!
//! A rank deals its warps anew once the first packets of all its pipes are through. Those fit any
//! ring, so they need no credit, and a packet that waits for them is a higher one.

use super::Routes;
use crate::{Budget, Path, Paths, overlapping_blocks};
use msccl_compiler::Protocol;
use msccl_kernels::records::*;
use std::ops::Range;

/// Up to this capacity, even shares of one hop are quicker as packets than when read in place.
pub const PIPED_BYTES: u64 = 128 << 10;
/// Enough for all of a rank's warps to work on one flow.
const LONGEST_RING: u64 = 1024;
/// A flow that is a small part of its source's traffic still has a ring of so many packets.
const SHORTEST_RING: u32 = 32;
/// A small call has warps for so many packets of each flow, whatever an even share is, and then needs no
/// second turn for its skew. More would slow it down with their polls.
const SPARE_PACKETS: u64 = 5;

/// The data in a packet, and the room that it takes with its flags.
#[derive(Clone, Copy, Debug)]
pub struct PacketSize {
    pub bytes: u32,
    pub room: u32,
}

impl PacketSize {
    /// `None` unless all ranks can send each other packets, beside a block that greets.
    pub fn on(budget: Option<&Budget>, paths: &Paths, ranks: usize) -> Option<Self> {
        let is_torn = |path: Path| path.protocol(Protocol::Ll128) != Protocol::Ll128;
        let is_fit = ranks <= MAX_PACKET_RANKS as usize && !paths.any(is_torn);
        budget.filter(|it| is_fit && it.resident(MAX_THREADS) > 1).map(|it| PacketSize {
            bytes: packet_payload(it.warp_lanes, it.line_lanes),
            room: packet_room(it.warp_lanes),
        })
    }
}

/// The blocks that serve a call's pipes.
#[derive(Clone, Copy, Debug)]
pub struct PipeGrid {
    pub workers: u32,
    pub threads: u32,
    /// The packets of each pipe that have a warp before any length is known.
    pub first_packets: u32,
}

#[derive(Clone, Debug)]
pub struct PipeTable {
    pub pipes: Vec<Pipe>,
    /// The most pipes of any rank.
    most_pipes: u32,
    /// The packets that each ring has room for: a power of two.
    pub ring_packets: u32,
    /// What a rank sends in equal shares whose longest flows are one packet.
    bytes_per_packet: u64,
    ranks: u32,
    budget: Budget,
}

/// How many pipes a rank has, and how many of them receive and send.
#[derive(Clone, Copy, Default)]
struct Counts {
    pipes: u32,
    rings: u32,
    senders: u32,
}

impl PipeTable {
    /// The rings and their credits lie in `memory`. `None`, for all ranks alike, if some rank has too
    /// many pipes for that, for the kernel or for the budget's warps.
    pub fn of(
        routes: &Routes,
        rank: usize,
        memory: Range<u64>,
        size: PacketSize,
        budget: Budget,
    ) -> Option<Self> {
        let (ranks, packet_room) = (routes.ranks() as u32, size.room);
        let (mut counts, mut pipes) = (vec![Counts::default(); routes.ranks()], Vec::new());
        let mut most_chunks = 1;
        routes.each_flow(|flow| {
            most_chunks = most_chunks.max(flow.chunks.len() as u64);
            let (source, destination) = flow.pair();
            let blank = Pipe {
                source: source.into(),
                destination: destination.into(),
                first_chunk: flow.chunks.start,
                end_chunk: flow.chunks.end,
                previous: NO_RANK,
                next: NO_RANK,
                ..Pipe::default()
            };
            let mut pipe = blank;
            for (hop, here) in flow.ranks.iter().map(|&it| usize::from(it)).enumerate() {
                let mut following = Pipe { previous: here as u32, ..blank };
                if let Some(next) = flow.ranks.get(hop + 1).map(|&it| usize::from(it)) {
                    let (ring, sender) = (counts[next].rings, counts[here].senders);
                    (pipe.next, pipe.departures, pipe.credits) = (next as u32, ring, sender);
                    (following.arrivals, following.returns) = (ring, sender);
                    counts[next].rings += 1;
                    counts[here].senders += 1;
                }
                counts[here].pipes += 1;
                pipes.extend((here == rank).then_some(pipe));
                pipe = following;
            }
        });
        let most = |of: fn(&Counts) -> u32| counts.iter().map(of).max().unwrap_or(0);
        let (most_pipes, rings) = (most(|it| it.pipes), most(|it| it.rings));
        let room = u64::from(rings) * u64::from(packet_room)
            + u64::from(most(|it| it.senders)) * u64::from(CREDIT_BYTES);
        let fitting = ((memory.end - memory.start) / room.max(1)).min(LONGEST_RING);
        let ring_packets = 1 << fitting.checked_ilog2().filter(|_| most_pipes <= MAX_PIPES)?;

        let ring = |number: u32| memory.start as u32 + number * ring_packets * packet_room;
        let credits = |number: u32| ring(rings) + number * ring_packets * CREDIT_BYTES;
        for it in &mut pipes {
            (it.arrivals, it.departures) = (ring(it.arrivals), ring(it.departures));
            (it.credits, it.returns) = (credits(it.credits), credits(it.returns));
        }
        let bytes_per_packet =
            u64::from(ranks) * u64::from(routes.chunks()) * u64::from(size.bytes) / most_chunks;
        let table = PipeTable { pipes, most_pipes, ring_packets, bytes_per_packet, ranks, budget };
        (table.grid(u64::MAX).first_packets > 0).then_some(table)
    }

    pub fn least_ring(&self) -> u32 {
        self.ring_packets.min(SHORTEST_RING)
    }

    /// For a call in which a rank sends about `bytes`.
    pub fn grid(&self, bytes: u64) -> PipeGrid {
        let (budget, even) = (&self.budget, bytes.div_ceil(self.bytes_per_packet).max(1));
        let with = |threads: u32, resident: u32, packets: u64| {
            // A block's last warp notes the counts, to one peer if there are blocks enough.
            let movers = threads / budget.warp_lanes - 1;
            let most = resident.saturating_sub(1).min(budget.threads / threads);
            let wanted = (packets * u64::from(self.most_pipes)).div_ceil(movers.into());
            let workers = wanted.max(self.ranks.into()).min(most.into()) as u32;
            let first_packets = (workers * movers / self.most_pipes).min(self.least_ring());
            PipeGrid { workers, threads, first_packets: packets.min(first_packets.into()) as u32 }
        };
        // Only small blocks can start beside the call before.
        let small = MAX_THREADS / 2;
        let whole = bytes.saturating_mul(self.ranks.into()).div_ceil(self.bytes_per_packet);
        let skewed = even.max(whole.min(SPARE_PACKETS));
        let overlapping = with(small, overlapping_blocks(small, budget.resident(small)), skewed);
        match u64::from(overlapping.first_packets) >= even {
            true => overlapping,
            false => with(MAX_THREADS, budget.resident(MAX_THREADS), skewed),
        }
    }
}
