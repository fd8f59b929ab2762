//! Counts and times calls on the CPU. It is the twin of `kernels/device/tally.h`.

use super::{now_ns, word};
use crate::Address;
use msccl_kernels::records::*;
use std::mem::offset_of;
use std::sync::atomic::Ordering::{Relaxed, Release};

/// A call's place in its tally.
#[derive(Clone, Copy)]
pub(crate) struct Tally {
    address: Address,
    call: u32,
    slot: Option<u32>,
}

impl Tally {
    /// `None` unless the launch is recorded.
    ///
    /// # Safety
    /// The communicator outlives the result, and makes no other call meanwhile.
    #[inline]
    pub unsafe fn of(watch: &Watch, flags: u32) -> Option<Tally> {
        let offset = Some((flags >> TALLY_BIT) * TALLY_ALIGNMENT).filter(|&it| it != 0)?;
        let address = watch.counters + u64::from(offset);
        // SAFETY: as the caller promises.
        let call = (unsafe { word(address) }.load(Relaxed) >> PARTIAL_COUNT_BITS) as u32;
        Some(Tally { address, call, slot: timing_slot(call) })
    }

    fn store(&self, offset: u32, value: u64) {
        // SAFETY: as the caller of `of` has promised.
        unsafe { word(self.address + u64::from(offset)) }.store(value, Release);
    }

    /// Stores the time to a field of the call's timing, if it has one.
    fn stamp(&self, field: usize) {
        if let Some(slot) = self.slot {
            self.store(timing_offset(slot) + field as u32, with_call_tag(now_ns(), self.call));
        }
    }

    pub fn open(&self) {
        self.slot.inspect(|&slot| self.store(timing_offset(slot), u64::from(self.call) + 1));
        self.stamp(offset_of!(Timing, began));
    }

    /// Some peer has still not started the call.
    pub fn note_wait(&self) {
        self.stamp(offset_of!(Timing, heard));
    }

    pub fn close(&self) {
        self.stamp(offset_of!(Timing, ended));
        self.store(0, (u64::from(self.call) + 1) << PARTIAL_COUNT_BITS);
    }

    /// `given` is empty if the counts are in the caller's memory.
    ///
    /// # Safety
    /// The memory that the launch names is live.
    pub unsafe fn keep_shares(&self, flows: &FlowLaunch, given: &[HostShare]) {
        let Some(slot) = self.slot.filter(|&it| it < CALLS_WITH_SHARES) else { return };
        let Launch { ranks, chunk_bytes, .. } = flows.launch;
        for peer in 0..ranks {
            let rows = match flows.sent_counts {
                0 => given[peer as usize].sent_bytes,
                // SAFETY: as the caller promises.
                counts => unsafe { super::list(counts, ranks as usize)[peer as usize] },
            };
            // A count that is out of range fails the call, which is then not counted.
            let bytes = with_call_tag(rows.wrapping_mul(chunk_bytes), self.call);
            self.store(shares_offset(slot, ranks) + 8 * peer, bytes);
        }
    }
}
