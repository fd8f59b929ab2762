//! The memory that a rank has for the sends between it and one peer.
//!
//! It starts with the done words of the rank's own sends. Then come two halves, for even and odd messages.
//! Each has the header, the flags and the slots of the peer's sends, and the credits of the rank's own. The first
//! also has the words at [`STARTED_RECEIVES`] and [`STARTED_SENDS`].

use super::check::check_ring;
use super::{LONGEST_STAGED, Lengths, RingShape, ring_protocol, rings};
use crate::check::{Verdict, require};
use crate::{Fault, Processor};
use msccl_compiler::Protocol;
use msccl_kernels::records::*;

const DONE_BYTES: u32 = 8 * MAX_QUEUE_TEAMS;
/// A header has a cache line to itself.
const HEADER_BYTES: u32 = 128;

/// The kernel for sends has the GPU's as a constant.
fn mark_bytes(processor: Processor) -> u32 {
    if processor == Processor::Cpu { 8 } else { SECTOR_BYTES }
}

#[derive(Clone, Copy, Debug)]
pub struct PairMemory {
    pub bytes: u64,
    /// By protocol. LL128 and Simple share their slots, since a pair only ever uses one of the two. LL has
    /// its own, so that no data is taken for its flags. One that the memory lacks is all zeros.
    pub rings: [SendRing; 3],
}

impl PairMemory {
    /// `room` is for the slots of one message, in any of the `protocols`.
    pub(crate) fn new(processor: Processor, protocols: &[Protocol], room: u32) -> PairMemory {
        // No piece is smaller than this, so no ring has more slots.
        const LEAST_PIECE_BYTES: u32 = 512;
        let words = (room / LEAST_PIECE_BYTES).min(MAX_RING_WORDS);
        let ll_room = if protocols.contains(&Protocol::Ll) {
            rings::ll_room(processor, LONGEST_STAGED)
        } else {
            0
        };
        let flags = DONE_BYTES + HEADER_BYTES;
        let mark_bytes = mark_bytes(processor);
        let ll_slots = flags + 2 * mark_bytes * words;
        let half_bytes = ll_slots + ll_room + room - DONE_BYTES;
        let mut rings = [SendRing::default(); 3];
        for &protocol in protocols {
            let (slots, room) = if protocol == Protocol::Ll {
                (ll_slots, ll_room)
            } else {
                (ll_slots + ll_room, room)
            };
            let (pieces, shapes) =
                rings::cut(processor, &[(protocol, room)], words, Lengths::Any).unwrap_or_default();
            let RingShape { slot_bytes, slot_count } = shapes[protocol as usize];
            let [header, slots, flags, credits] =
                [DONE_BYTES, slots, flags, flags + mark_bytes * words].map(u64::from);
            let offsets = RingEnd {
                header,
                slots,
                flags,
                credits,
                slot_bytes,
                slot_count,
                peer: 0,
                protocol: ring_protocol(protocol),
                mark_bytes: mark_bytes as u16,
            };
            rings[protocol as usize] = SendRing { offsets, pieces, half_bytes, unused: 0 };
        }
        PairMemory { bytes: u64::from(DONE_BYTES + 2 * half_bytes).next_multiple_of(4096), rings }
    }

    /// The longest message that leaves its sender in `protocol` before its receive has started.
    pub fn buffered_bytes(&self, protocol: Protocol) -> u64 {
        let SendRing { offsets, pieces, .. } = self.rings[protocol as usize];
        u64::from(offsets.slot_count) * u64::from(pieces.bytes)
    }

    /// Checks each ring as [`super::check_flows`] does, and that the parts of the memory lie apart.
    pub fn check(&self, processor: Processor) -> Result<(), Fault> {
        let present =
            Protocol::ALL.into_iter().zip(self.rings).filter(|it| it.1 != SendRing::default());
        present
            .into_iter()
            .try_for_each(|(protocol, ring)| self.check_one(processor, protocol, ring))
    }

    fn check_one(&self, processor: Processor, protocol: Protocol, ring: SendRing) -> Verdict {
        let SendRing { offsets: it, pieces, half_bytes, .. } = ring;
        let (words, slots) = (
            u64::from(it.mark_bytes) * u64::from(it.slot_count),
            u64::from(it.slot_count) * u64::from(it.slot_bytes),
        );
        let ll = self.rings[Protocol::Ll as usize].offsets;
        let ll_end = if protocol == Protocol::Ll {
            0
        } else {
            ll.slots + u64::from(ll.slot_count * ll.slot_bytes)
        };
        // A receiver that expects another size must find the header all the same.
        let is_apart = it.header == u64::from(8 * MAX_QUEUE_TEAMS)
            && it.header + u64::from(RING_HEADER_BYTES) <= STARTED_RECEIVES.into()
            && u64::from(STARTED_SENDS + 8) <= it.flags
            && u32::from(it.mark_bytes) == mark_bytes(processor)
            && it.flags + words <= it.credits
            && (it.credits + words).max(ll_end) <= it.slots
            && it.slots + slots <= it.header + u64::from(half_bytes)
            && it.header + 2 * u64::from(half_bytes) <= self.bytes
            && (it.slots | u64::from(half_bytes)).is_multiple_of(128);
        require!(is_apart, Slots, "the parts of a pair's {protocol} ring overlap");
        let shape = RingShape { slot_bytes: it.slot_bytes, slot_count: it.slot_count };
        // The kernel loads a sender's first piece as one packet.
        let packet = processor.gpu().map_or(0, |it| packet_payload(it.warp_lanes, it.line_lanes));
        let is_packet = pieces.most_growth == 0
            && pieces.bytes <= packet / PACKET_FRAMES * u32::from(pieces.packet_frames);
        require!(
            protocol == Protocol::Simple || is_packet,
            Tiles,
            "a {protocol} piece is more than a packet"
        );
        check_ring(
            processor,
            (protocol, shape),
            pieces,
            (half_bytes, MAX_RING_WORDS),
            Some(LONGEST_STAGED),
        )
    }
}
