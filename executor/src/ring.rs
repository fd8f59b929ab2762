//! The ring, for the CPU back end and the proxy. It is the twin of `kernels/device/ring.h`, which describes the
//! protocol. Every ring here is a Simple one, whose addresses are those of the round's own half.

use crate::Address;
use crate::cpu::{copy, fault, word};
use msccl_kernels::records::*;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};

/// The upper half of both words of an LL line.
fn flag(round: u64) -> u64 {
    u64::from(round as u32 | 1 << 31) << 32
}

/// A word of a ring's header, as the LL line that carries it.
pub(crate) fn header_line(value: u64, round: u64) -> [u64; 2] {
    [value & u64::from(u32::MAX), value >> 32].map(|half| half | flag(round))
}

/// # Safety
/// `line` is that of a live header.
pub(crate) unsafe fn post_word(line: Address, value: u64, round: u64) {
    for (offset, half) in [0, 8].into_iter().zip(header_line(value, round)) {
        // SAFETY: as the caller promises.
        unsafe { word(line + offset) }.store(half, Release);
    }
}

/// `None` until the word of this round has arrived.
///
/// # Safety
/// As for [`post_word`].
pub(crate) unsafe fn posted_word(line: Address, round: u64) -> Option<u64> {
    // SAFETY: as the caller promises.
    let [low, high] =
        [0, 8].map(|offset| unsafe { word(line + offset) }.load(Acquire) ^ flag(round));
    ((low | high) >> 32 == 0).then_some(low | high << 32)
}

/// What a flag, a credit or a done word holds.
pub(crate) fn mark(round: u64, number: u64) -> u64 {
    (round << STEP_BITS) | (number % (1 << STEP_BITS))
}

/// Whether all of a receiver's teams have said that they are done with `round`, as in `kernels/device/window.h`.
///
/// # Safety
/// `words` are a pair's live done words.
pub(crate) unsafe fn is_done(words: Address, round: u64) -> bool {
    // SAFETY: as the caller promises.
    let said = |team: u64| unsafe { word(words + 8 * team) }.load(Acquire);
    let first = said(0);
    let (latest, earlier_rounds) =
        (first >> STEP_BITS, (first % (1 << STEP_BITS)) >> ACCESSOR_BITS);
    let teams = (first % (1 << ACCESSOR_BITS)).min(MAX_QUEUE_TEAMS.into());
    latest > round + earlier_rounds
        || (latest >= round && (1..teams).all(|team| said(team) >> STEP_BITS >= round))
}

/// Where a piece comes from, or where it goes.
#[derive(Clone, Copy)]
pub(crate) enum End {
    Buffer(Address),
    Ring(RingEnd),
}

/// Some bytes on their way through this rank, in one round.
#[derive(Clone, Copy)]
pub(crate) struct Flow {
    bytes: u64,
    round: u64,
    piece_bytes: u64,
    /// Each piece stands for two to the power of this many, in as many slots.
    growth: u32,
}

impl Flow {
    pub fn new(pieces: Pieces, bytes: u64, round: u64) -> Flow {
        let growth = pieces.growth(bytes);
        Flow { bytes, round, piece_bytes: u64::from(pieces.bytes) << growth, growth }
    }

    /// `None` past the last piece.
    pub fn piece(&self, number: u64) -> Option<Range<u64>> {
        let start = number * self.piece_bytes;
        (start < self.bytes).then(|| start..self.bytes.min(start + self.piece_bytes))
    }

    pub fn slots(&self, ring: &RingEnd) -> u64 {
        (ring.slot_count >> self.growth).into()
    }

    pub fn slot(&self, ring: &RingEnd, number: u64) -> Address {
        ring.slots + number % self.slots(ring) * (u64::from(ring.slot_bytes) << self.growth)
    }

    pub fn flag(&self, ring: &RingEnd, number: u64) -> Address {
        ring.flags + number % self.slots(ring) * u64::from(ring.mark_bytes)
    }

    pub fn credit(&self, ring: &RingEnd, number: u64) -> Address {
        ring.credits + number % self.slots(ring) * u64::from(ring.mark_bytes)
    }

    /// Whether a later piece takes this one's slot.
    pub fn needs_credit(&self, ring: &RingEnd, number: u64) -> bool {
        self.piece(number + self.slots(ring)).is_some()
    }

    /// Moves a piece, or says what it waits for. Gives false past the last piece.
    ///
    /// # Safety
    /// The rings are live, and a buffer holds the flow's bytes.
    pub unsafe fn move_piece(&self, from: End, to: End, number: u64) -> Result<bool, Report> {
        let Some(piece) = self.piece(number) else { return Ok(false) };
        // SAFETY: as the caller promises. A slot is one side's alone until its flag or its credit changes.
        unsafe {
            let has_come = |at: Address, number| word(at).load(Acquire) == mark(self.round, number);
            let source = match from {
                End::Buffer(start) => start + piece.start,
                End::Ring(ring) if has_come(self.flag(&ring, number), number) => {
                    self.slot(&ring, number)
                }
                End::Ring(ring) => return Err(fault(CAUSE_RECEIVE_STALLED, ring.peer as usize)),
            };
            let target = match to {
                End::Buffer(start) => start + piece.start,
                End::Ring(ring) => match number.checked_sub(self.slots(&ring)) {
                    Some(earlier) if !has_come(self.credit(&ring, number), earlier) => {
                        return Err(fault(CAUSE_SEND_STALLED, ring.peer as usize));
                    }
                    _ => self.slot(&ring, number),
                },
            };
            copy(source, target, piece.end - piece.start);
            if let End::Ring(ring) = to {
                word(self.flag(&ring, number)).store(mark(self.round, number), Release);
            }
            if let End::Ring(ring) = from
                && self.needs_credit(&ring, number)
            {
                word(self.credit(&ring, number)).store(mark(self.round, number), Release);
            }
        }
        Ok(true)
    }
}

#[test]
fn a_round_is_done_once_a_later_launch_has_started_on_more_teams() {
    let done = |round, earlier: u64, teams: u64| mark(round, earlier << ACCESSOR_BITS | teams);
    // SAFETY: the words outlive the call, and cover the teams that the first names.
    let is_second_done = |words: [u64; 2]| unsafe { is_done(words.as_ptr() as Address, 2) };
    assert!(is_second_done([done(3, 0, 2), 0]));
    assert!(is_second_done([done(3, 1, 2), done(2, 0, 2)]));
    assert!(!is_second_done([done(3, 1, 2), done(1, 0, 2)]));
    assert!(!is_second_done([done(1, 0, 1), 0]));
}
