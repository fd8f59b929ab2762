//! The one thread that looks at all of a process's communicators. It runs while there are any, and
//! never calls a GPU's driver, so it cannot wait behind the kernel that it is to free.

use super::Faults;
use crate::{Error, Result};
use msccl_base::fork::PerProcess;
use msccl_base::lock;
use msccl_devices::DeviceInternals;
use std::ops::Deref;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

const PERIOD: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Watchdog {
    /// `None` while the thread does not run.
    watched: Mutex<Option<Vec<Arc<Faults>>>>,
    emptied: Condvar,
}

static WATCHDOG: PerProcess<Watchdog> = PerProcess::new();

/// Watched until it is dropped, which tells the peers that the rank has left.
pub(in crate::communicator) struct Watched(Arc<Faults>);

impl Watched {
    pub fn new(faults: Faults) -> Result<Watched> {
        let (faults, mut watched) = (Arc::new(faults), lock(&WATCHDOG.get().watched));
        if watched.is_none() {
            let thread = std::thread::Builder::new().name("msccl-watchdog".into());
            thread.spawn(|| run(WATCHDOG.get())).map_err(Error::system("start a thread"))?;
        }
        faults.device.add_holder(Arc::downgrade(&faults) as _);
        watched.get_or_insert_default().push(Arc::clone(&faults));
        Ok(Watched(faults))
    }
}

impl Deref for Watched {
    type Target = Arc<Faults>;

    fn deref(&self) -> &Arc<Faults> {
        &self.0
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.0.leave();
        let watchdog = WATCHDOG.get();
        if let Some(all) = &mut *lock(&watchdog.watched) {
            all.retain(|it| !Arc::ptr_eq(it, &self.0));
            watchdog.emptied.notify_all();
        }
    }
}

/// Visits the ranks of all of this process's communicators.
pub(super) fn for_each(mut visit: impl FnMut(&Faults)) {
    lock(&WATCHDOG.get().watched).iter().flatten().for_each(|it| visit(it));
}

/// It looks under the lock, so it is never the last owner, which would free device memory.
fn run(watchdog: &Watchdog) {
    let mut watched = lock(&watchdog.watched);
    while let Some(all) = watched.as_ref().filter(|all| !all.is_empty()) {
        all.iter().for_each(|faults| faults.look());
        let has_any =
            |watched: &mut Option<Vec<_>>| watched.as_ref().is_some_and(|all| !all.is_empty());
        watched = watchdog
            .emptied
            .wait_timeout_while(watched, PERIOD, has_any)
            .unwrap_or_else(PoisonError::into_inner)
            .0;
    }
    *watched = None;
}
