//! How a ring's room is cut into slots, and a flow into pieces that fit them.

use super::Lengths;
use crate::Processor;
use msccl_compiler::Protocol;
use msccl_kernels::records::*;

/// The CPU has no frames, and keeps its pieces on cache lines.
const CPU_FRAME_BYTES: u32 = 64;
/// One slot is filled while another is emptied, and the rest even out their paces.
const CPU_SLOTS: u32 = 4;
/// A GPU's Simple pieces start at two packets, and end at 32 times that.
const SIMPLE_FRAMES: u32 = 2 * PACKET_FRAMES;
const MOST_GROWTH: u32 = 5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RingShape {
    pub slot_bytes: u32,
    pub slot_count: u32,
}

/// The number by which a [`RingEnd`] names a protocol.
pub fn ring_protocol(protocol: Protocol) -> u16 {
    match protocol {
        Protocol::Ll => RING_LL,
        Protocol::Ll128 => RING_LL128,
        Protocol::Simple => RING_SIMPLE,
    }
}

/// The data in a frame, and the room that it takes in a slot.
fn frame(processor: Processor, protocol: Protocol) -> (u32, u32) {
    let Processor::Gpu(it) = processor else { return (CPU_FRAME_BYTES, CPU_FRAME_BYTES) };
    let bytes = packet_payload(it.warp_lanes, it.line_lanes) / PACKET_FRAMES;
    let lines = packet_room(it.warp_lanes) / PACKET_FRAMES;
    match protocol {
        Protocol::Ll => (bytes, 2 * lines),
        Protocol::Ll128 => (bytes, lines),
        Protocol::Simple => (bytes, bytes),
    }
}

/// The room for an LL ring that holds `bytes` in one lap.
pub(super) fn ll_room(processor: Processor, bytes: u64) -> u32 {
    let (frame_bytes, frame_room) = frame(processor, Protocol::Ll);
    let frames = PACKET_FRAMES / 2;
    (bytes as u32).div_ceil(frames * frame_bytes).next_power_of_two() * frames * frame_room
}

/// Cuts a flow whose hops have `rings`, each a protocol and its room, with `words` flags or credits. The
/// first is the slowest of them, and decides. Gives the pieces, and each ring's shape by its protocol.
/// `None` if some ring has no room for a frame.
pub(super) fn cut(
    processor: Processor,
    rings: &[(Protocol, u32)],
    words: u32,
    lengths: Lengths,
) -> Option<(Pieces, [RingShape; 3])> {
    let fitting = |&(protocol, room): &(Protocol, u32)| room / frame(processor, protocol).1;
    let has_ll = rings.iter().any(|it| it.0 == Protocol::Ll);
    let packet_frames = if has_ll { PACKET_FRAMES / 2 } else { PACKET_FRAMES };
    let (slowest, all_frames) = (rings[0].0, fitting(&rings[0]));
    let has_long_pieces = slowest == Protocol::Simple && lengths != Lengths::Eager;
    let wanted = match processor {
        Processor::Cpu => (all_frames / CPU_SLOTS.min(words)).max(1),
        _ if has_long_pieces => {
            (all_frames / words / PACKET_FRAMES * PACKET_FRAMES).max(SIMPLE_FRAMES)
        }
        _ => packet_frames,
    };
    let frames = rings.iter().map(fitting).fold(wanted, u32::min);
    let (mut shapes, mut fewest_slots) = ([RingShape::default(); 3], u32::MAX);
    for ring @ &(protocol, _) in rings {
        let slot_count = 1 << fitting(ring).checked_div(frames)?.min(words).ilog2();
        shapes[protocol as usize] =
            RingShape { slot_bytes: frames * frame(processor, protocol).1, slot_count };
        fewest_slots = fewest_slots.min(slot_count);
    }
    // Longer pieces take several slots each, and a ring must still have room for all first pieces.
    let growth = (fewest_slots / MAX_FIRST_PIECES).checked_ilog2().filter(|_| has_long_pieces);
    let pieces = Pieces {
        bytes: frames * frame(processor, slowest).0,
        packet_frames: packet_frames as u16,
        most_growth: growth.unwrap_or(0).min(MOST_GROWTH) as u16,
    };
    Some((pieces, shapes))
}
