//! A forked child has its parent's memory, but none of its threads, and shares its sockets and GPU
//! contexts. So it must leave alone what the parent made, and take no lock that the parent used.

use std::sync::Once;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

static FORKS: AtomicU64 = AtomicU64::new(0);

/// The process that made something. Asking costs no system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin(u64);

impl Origin {
    pub fn here() -> Origin {
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static COUNTING: Once = Once::new();
        // SAFETY: the handler only changes an atomic.
        COUNTING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) });
        Origin(FORKS.load(Ordering::Relaxed))
    }

    /// Whether an ancestor of this process made it.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

/// A static of which a forked child gets a fresh one.
pub struct PerProcess<T>(AtomicPtr<(Origin, T)>);

impl<T: Default + Send + Sync> PerProcess<T> {
    #[allow(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        PerProcess(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn get(&'static self) -> &'static T {
        loop {
            let held = self.0.load(Ordering::Acquire);
            // SAFETY: only leaked boxes are ever stored.
            if let Some((origin, value)) = unsafe { held.as_ref() }
                && !origin.is_inherited()
            {
                return value;
            }
            let fresh = Box::into_raw(Box::new((Origin::here(), T::default())));
            if self.0.compare_exchange(held, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: no other thread has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
