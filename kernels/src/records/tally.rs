//! The records in which a rank counts and times its calls, for MSCCL_RECORD.
//!
//! A *tally* belongs to one kind and size of call. It is a word with their count, then `TIMED_CALLS` of [`Timing`], and
//! for an uneven call `CALLS_WITH_SHARES` lists with a word for each rank.

use super::declare;
use bytemuck::{Pod, Zeroable};
use std::fmt::Write;

records! {
    formulas {
        /// Where in a tally the timing in a slot lies, and the bytes that its call sent to the first rank.
        timing_offset(slot) = TALLY_ALIGNMENT + slot * TALLY_ALIGNMENT;
        shares_offset(slot, ranks) = timing_offset(TIMED_CALLS) + slot * ranks * 8;
    }
    constants {
        /// From this bit on, a launch's flags say how far its tally lies after the communicator's counters, in
        /// units of `TALLY_ALIGNMENT`. They are zero if the launch is not recorded.
        TALLY_BIT: u32 = 10;
        TALLY_ALIGNMENT: u32 = 32;
        /// The blocks of one call together add 1 above these bits of the count, and each adds something. So
        /// every block finds the call's number there, whichever others have ended.
        /// The number wraps, and the host counts on.
        PARTIAL_COUNT_BITS: u32 = 32;
        TIMED_CALLS: u32 = 32;
        /// The calls in the first slots have their shares kept too.
        CALLS_WITH_SHARES: u32 = 8;
        /// Times and shares have the low bits of their call's number below them, by which the host tells that a slot
        /// is half overwritten.
        CALL_TAG_BITS: u32 = 16;
        SAMPLING_FACTOR: u32 = 0x9e37_79b1;
        SAMPLING_TERM: u32 = 0x85eb_ca6c;
    }

    /// One sampled call. The times are tagged nanoseconds of the device's clock.
    Timing {
        /// One more than the call's number, so that it is zero in an empty slot.
        started_calls: u64,
        began: u64,
        /// When all peers were known to have started the call. Sends have it only if they have a gate.
        heard: u64,
        ended: u64,
    }
}

const _: () = assert!(super::SENDS_GATE < 1 << TALLY_BIT);
const _: () = assert!(size_of::<Timing>() == TALLY_ALIGNMENT as usize);

/// The slot that a tally's call of this number takes over, if it is timed. This is reservoir sampling with a
/// hash for its random numbers, so all ranks time the same calls. `tally.h` has its twin.
pub fn timing_slot(call: u32) -> Option<u32> {
    let hash = call.wrapping_mul(call.wrapping_mul(SAMPLING_FACTOR).wrapping_add(SAMPLING_TERM));
    let drawn = ((u64::from(hash) * u64::from(call)) >> 32) as u32;
    (drawn < TIMED_CALLS).then_some(if call < TIMED_CALLS { call } else { drawn })
}

/// A time or a share as a tally has it. The tag is odd, so that a word which was never written has none.
pub fn with_call_tag(value: u64, call: u32) -> u64 {
    value << CALL_TAG_BITS | (2 * u64::from(call) + 1) & ((1 << CALL_TAG_BITS) - 1)
}

#[test]
fn timed_calls_are_few_and_spread_over_the_job_and_over_its_layers() {
    for calls in [1000, 30_000, 1_000_000] {
        let (mut slots, mut timed) = ([0; TIMED_CALLS as usize], 0);
        for (call, slot) in (0..calls).filter_map(|it| Some((it, timing_slot(it)?))) {
            (slots[slot as usize], timed) = (call, timed + 1);
        }
        assert!(timed < 500, "{timed} of {calls}");
        for quarter in 0..4 {
            assert!(slots.iter().any(|it| 4 * it / calls == quarter), "{slots:?}");
            assert!(slots.iter().any(|it| it % 4 == quarter), "{slots:?}");
        }
    }
}
