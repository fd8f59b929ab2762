//! Collects the mechanisms that a rank's calls have run by, and logs each once.
//!
//! The host knows most of them when it launches. Where the ranks agree on one within the kernel, the
//! kernel stores to a word of the report. All of this happens only if the log shows such lines.

use super::Faults;
use crate::mechanism::Mechanism;
use msccl_kernels::records::RAN_OFFSET;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Each has a bit for each mechanism.
#[derive(Default)]
pub(super) struct Mechanisms {
    logged: AtomicU64,
    untaken: AtomicU64,
}

impl Faults {
    #[inline]
    pub fn notes_mechanisms(&self) -> bool {
        self.log.shows_info()
    }

    pub fn note(&self, mechanism: Mechanism) {
        if !self.notes_mechanisms() {
            return;
        }
        let bit = 1 << mechanism as u32;
        self.mechanisms.untaken.fetch_or(bit, Relaxed);
        if self.mechanisms.logged.fetch_or(bit, Relaxed) & bit == 0 {
            self.log.info(self.rank, format_args!("a call has run by {mechanism}"));
        }
    }

    /// Notes what the kernels have told so far.
    pub(super) fn note_from_device(&self) {
        for &(mechanism, word) in Mechanism::ON_DEVICE.iter().filter(|_| !self.is_inherited()) {
            let word = self.field((RAN_OFFSET + 8 * word) as usize);
            // The word is cleared only once it is noted, so that no other thread misses both.
            if word.load(Relaxed) != 0 {
                self.note(mechanism);
                word.store(0, std::sync::atomic::Ordering::Release);
            }
        }
    }

    /// Those since the last time.
    pub fn take_mechanisms(&self) -> Vec<Mechanism> {
        self.note_from_device();
        let bits = self.mechanisms.untaken.swap(0, Relaxed);
        Mechanism::ALL.iter().copied().filter(|&it| bits >> it as u32 & 1 == 1).collect()
    }
}
