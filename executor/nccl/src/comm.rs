//! What an `ncclComm_t` stands for, and the table that leads there.
//!
//! A call holds a counted reference while it runs, so destroying or aborting the communicator from
//! another thread frees nothing under it. Each slot has its own lock: ranks share none.

use crate::lock;
use crate::memory::Registrations;
use crate::reductions::Scalars;
use crate::status::{Failure, Result};
use msccl_executor::Communicator;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

/// Communicators that one process can hold at a time.
pub const SLOTS: usize = 1 << 14;

#[derive(Default)]
pub struct Comm {
    /// Empty until the group that makes it ends. Dropped first, since that waits for its calls.
    made: OnceLock<Result<Communicator>>,
    pub scalars: Scalars,
    pub registrations: Registrations,
}

impl Comm {
    pub fn get(&self) -> Result<&Communicator> {
        match self.made.get() {
            Some(Ok(communicator)) => Ok(communicator),
            Some(Err(failure)) => Err(failure.clone()),
            None => Err(Failure::usage("the group that makes this communicator has not ended")),
        }
    }

    pub fn complete(&self, outcome: Result<Communicator>) -> Result<()> {
        self.made.get_or_init(|| outcome);
        self.get().map(drop)
    }
}

/// `ncclComm_t`: a slot in the low bits, and above them a serial number that is never used again.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Handle(usize);

#[repr(align(64))]
struct Slot(Mutex<(Handle, Option<Arc<Comm>>)>);

static TABLE: [Slot; SLOTS] = [const { Slot(Mutex::new((Handle::NULL, None))) }; SLOTS];

impl Handle {
    pub const NULL: Handle = Handle(0);

    /// Enters a communicator that is yet to be completed.
    pub fn reserve() -> Result<(Handle, Arc<Comm>)> {
        static SERIAL: AtomicUsize = AtomicUsize::new(1);
        for (index, slot) in TABLE.iter().enumerate() {
            let (handle, held) = &mut *lock(&slot.0);
            if held.is_none() {
                *handle = Handle(SERIAL.fetch_add(1, Ordering::Relaxed) * SLOTS + index);
                return Ok((*handle, Arc::clone(held.insert(Arc::default()))));
            }
        }
        Err(Failure::usage(format_args!("a process can hold {SLOTS} communicators")))
    }

    pub fn find(self) -> Result<Arc<Comm>> {
        self.look_up(|held| held.clone())
    }

    /// The handle is stale from now on.
    pub fn remove(self) -> Result<Arc<Comm>> {
        self.look_up(Option::take)
    }

    fn look_up(
        self,
        take: impl FnOnce(&mut Option<Arc<Comm>>) -> Option<Arc<Comm>>,
    ) -> Result<Arc<Comm>> {
        if self == Handle::NULL {
            return Err(Failure::argument("the communicator is null"));
        }
        let (handle, held) = &mut *lock(&TABLE[self.0 % SLOTS].0);
        (*handle == self).then(|| take(held)).flatten().ok_or_else(|| {
            Failure::argument("the communicator was destroyed, or this library did not make it")
        })
    }
}
