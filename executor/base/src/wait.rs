//! What ends a wait on the host: a communicator's timeout, and its abort.
//!
//! Some waits lie far below the communicator, in the disk cache or in a driver's import of a peer's
//! memory, behind layers that know nothing of ranks. So a communicator states its limits for the
//! calling thread with [`bounded`], and the code that waits reads them with [`Wait::start`].

use crate::{Error, ErrorKind, Result};
use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

const ABORTED: u64 = 1 << 63;
/// For a thread that works for no communicator, such as that of `msccl kernel`.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// Frees a rank that waits on the host. Each rank of each communicator has one, and clones are the same.
#[derive(Clone, Debug, Default)]
pub struct Interrupt(Arc<AtomicU64>);

impl Interrupt {
    /// Ends the present wait, and every later one.
    pub fn abort(&self) {
        self.0.fetch_or(ABORTED, SeqCst);
    }

    /// Ends the present wait only, so that the ranks can still form a new communicator.
    pub fn revoke(&self) {
        self.0.fetch_add(1, SeqCst);
    }

    pub fn is_aborted(&self) -> bool {
        self.0.load(SeqCst) & ABORTED != 0
    }

    /// For a wait of `rank` that starts now.
    pub fn watch(&self, rank: usize) -> Watch {
        Watch { interrupt: self.clone(), revocations: self.0.load(SeqCst) & !ABORTED, rank }
    }
}

#[derive(Clone)]
pub struct Watch {
    interrupt: Interrupt,
    revocations: u64,
    rank: usize,
}

impl Watch {
    /// Fails once the wait is to end.
    pub fn check(&self) -> Result<()> {
        match self.interrupt.0.load(SeqCst) == self.revocations {
            true => Ok(()),
            false => Err(Error::new(ErrorKind::Aborted, format!("rank {} was aborted", self.rank))),
        }
    }
}

thread_local! {
    static LIMITS: RefCell<(Duration, Option<Watch>)> =
        const { RefCell::new((DEFAULT_TIMEOUT, None)) };
}

/// Runs `work`, in which each [`Wait`] of this thread ends after `timeout`, or when `watch` says so.
pub fn bounded<T>(timeout: Duration, watch: Option<Watch>, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<(Duration, Option<Watch>)>);
    impl Drop for Restore {
        fn drop(&mut self) {
            self.0.take().into_iter().for_each(|outer| LIMITS.set(outer));
        }
    }
    // A call from a handler of the process's exit finds the thread's variables destroyed.
    let _restore = Restore(LIMITS.try_with(|it| it.replace((timeout, watch))).ok());
    work()
}

/// One wait, within the limits that [`bounded`] has given this thread.
pub struct Wait {
    pub timeout: Duration,
    watch: Option<Watch>,
    start: Instant,
}

impl Wait {
    pub fn start() -> Wait {
        let limits = LIMITS.try_with(|it| it.borrow().clone());
        let (timeout, watch) = limits.unwrap_or((DEFAULT_TIMEOUT, None));
        Wait { timeout, watch, start: Instant::now() }
    }

    pub fn check_abort(&self) -> Result<()> {
        self.watch.as_ref().map_or(Ok(()), Watch::check)
    }

    pub fn has_timed_out(&self) -> bool {
        self.start.elapsed() > self.timeout
    }
}
