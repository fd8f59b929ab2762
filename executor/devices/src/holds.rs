//! Lets a thread wait for a stream that a failed call may hold back.
//!
//! A kernel that fails does not end until the program has its error, so that later work cannot take
//! the output for a result. A thread that waits here will be given that error, so the kernel may end.

use crate::{Device, Stream};
use msccl_base::{Result, lock};
use std::sync::{Arc, Mutex, Weak};

/// A communicator, as far as it holds streams back.
pub trait Holder: Send + Sync {
    /// Whether its calls have been launched or captured on `stream`.
    fn uses(&self, stream: Stream) -> bool;
    /// From now on, a call that fails does not hold its stream back. False if none would have, in
    /// which case [`Holder::end_asking`] must not follow.
    fn begin_asking(&self) -> bool;
    /// Gives the error of any call that has failed.
    fn end_asking(&self) -> Result<()>;
}

#[derive(Default)]
pub(crate) struct Holders(Mutex<Vec<Weak<dyn Holder>>>);

impl Holders {
    pub fn add(&self, holder: Weak<dyn Holder>) {
        let mut holders = lock(&self.0);
        holders.retain(|it| it.strong_count() > 0);
        holders.push(holder);
    }
}

impl Device {
    /// Runs a driver's call that may wait for `stream`. A failed call's error comes before its own.
    pub(crate) fn asking<T>(&self, stream: Stream, wait: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut asked: Vec<Arc<_>> = lock(&self.holders.0).iter().flat_map(Weak::upgrade).collect();
        asked.retain(|it| it.uses(stream) && it.begin_asking());
        let outcome = wait();
        asked.iter().map(|it| it.end_asking()).fold(Ok(()), Result::and).and(outcome)
    }
}
