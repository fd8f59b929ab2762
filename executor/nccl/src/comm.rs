//! What an `ncclComm_t` stands for, and the table that leads there.
//!
//! A call holds a counted reference while it runs, so destroying or aborting the communicator from
//! another thread frees nothing under it. Each slot has its own lock: ranks share none.

use crate::background::Pending;
use crate::experts::Dispatchers;
use crate::memory::Registrations;
use crate::reductions::Scalars;
use crate::status::{Failure, Result};
use msccl_base::fork::PerProcess;
use msccl_base::lock;
use msccl_executor::internal::{Interrupt, Refused};
use msccl_executor::{Communicator, Stream, UniqueId};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

/// Communicators that one process can hold at a time.
pub const SLOTS: usize = 1 << 14;

#[derive(Default)]
pub struct Comm {
    /// Empty until the ranks have met. Dropped first, since that waits for its calls.
    made: OnceLock<Result<Communicator>>,
    /// Its calls that wait for other ranks do so in the background.
    pub non_blocking: bool,
    pub pending: Pending,
    pub interrupt: Interrupt,
    pub is_revoked: AtomicBool,
    /// The id with which new ranks are to join, if this rank has made one.
    pub growth_id: Mutex<Option<UniqueId>>,
    pub scalars: Scalars,
    pub dispatchers: Dispatchers,
    pub registrations: Registrations,
}

impl Comm {
    /// NCCL refuses a communicator that is still starting. Waiting serves the same callers, and more.
    #[inline]
    pub fn get(&self) -> Result<&Communicator> {
        if self.made.get().is_none() {
            self.pending.wait();
        }
        self.ready()
    }

    pub fn ready(&self) -> Result<&Communicator> {
        match self.made.get() {
            Some(Ok(communicator)) => Ok(communicator),
            Some(Err(failure)) => Err(failure.clone()),
            None => Err(Failure::usage("the group that makes this communicator has not ended")),
        }
    }

    /// Counts a call that will not be made, if it has a place in some `queue`.
    #[cold]
    pub fn refuse(&self, queue: Option<Refused>, stream: Stream, reason: &Failure) {
        if let Some((queue, communicator)) = queue.zip(self.get().ok()) {
            communicator.refuse(queue, stream, reason);
        }
    }

    pub fn complete(&self, outcome: Result<Communicator>) -> Result<()> {
        self.made.get_or_init(|| outcome);
        self.ready().map(drop)
    }
}

/// `ncclComm_t`: a slot in the low bits, and above them a serial number that is never used again.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Handle(usize);

#[repr(align(64))]
struct Slot(Mutex<(Handle, Option<Arc<Comm>>)>);

/// A forked child starts with an empty one, and never touches its parent's communicators.
struct Table {
    slots: Vec<Slot>,
    /// Earlier serial numbers are an ancestor's.
    first_serial: usize,
}

static SERIAL: AtomicUsize = AtomicUsize::new(1);
static TABLE: PerProcess<Table> = PerProcess::new();

impl Default for Table {
    fn default() -> Table {
        let slots = (0..SLOTS).map(|_| Slot(Mutex::new((Handle::NULL, None)))).collect();
        Table { slots, first_serial: SERIAL.load(Ordering::Relaxed) }
    }
}

impl Handle {
    pub const NULL: Handle = Handle(0);

    /// Enters a communicator that is yet to be completed.
    pub fn reserve(non_blocking: bool) -> Result<(Handle, Arc<Comm>)> {
        for (index, slot) in TABLE.get().slots.iter().enumerate() {
            let (handle, held) = &mut *lock(&slot.0);
            if held.is_none() {
                *handle = Handle(SERIAL.fetch_add(1, Ordering::Relaxed) * SLOTS + index);
                return Ok((
                    *handle,
                    Arc::clone(held.insert(Arc::new(Comm { non_blocking, ..Comm::default() }))),
                ));
            }
        }
        Err(Failure::usage(format_args!("a process can hold {SLOTS} communicators")))
    }

    pub fn is_inherited(self) -> bool {
        (1..TABLE.get().first_serial).contains(&(self.0 / SLOTS))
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
        let (handle, held) = &mut *lock(&TABLE.get().slots[self.0 % SLOTS].0);
        (*handle == self).then(|| take(held)).flatten().ok_or_else(|| match self {
            Handle::NULL => Failure::argument("the communicator is null"),
            _ if self.is_inherited() => {
                Failure::usage("a forked child cannot use its parent's communicator")
            }
            _ => {
                Failure::argument("the communicator was destroyed, or this library did not make it")
            }
        })
    }
}
