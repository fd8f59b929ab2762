//! Frees a rank that waits for others on the host.

use msccl_base::{Error, ErrorKind, Result};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

const ABORTED: u64 = 1 << 63;

/// One for each rank of each communicator. Clones are the same.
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

    /// A check that fails once a wait that starts now is to end.
    pub(super) fn watch(&self, rank: usize) -> impl Fn() -> Result<()> {
        let before = self.0.load(SeqCst) & !ABORTED;
        move || match self.0.load(SeqCst) == before {
            true => Ok(()),
            false => Err(Error::new(ErrorKind::Aborted, format!("rank {rank} was aborted"))),
        }
    }
}
