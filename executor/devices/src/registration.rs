//! The memory that this process has agreed to let other processes map.

use msccl_base::fork::PerProcess;
use msccl_base::{Address, lock};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

static REGISTERED: PerProcess<Mutex<Vec<Arc<Range<Address>>>>> = PerProcess::new();
/// Spares the calls of a process that registers nothing from looking.
static EVER_REGISTERED: AtomicBool = AtomicBool::new(false);

/// While it lives, every communicator of this process may let other processes map the memory.
/// Drop it after the calls that use the memory have ended, and before freeing that.
#[derive(Debug)]
pub struct Registration(Arc<Range<Address>>);

impl Registration {
    /// Memory that cannot be mapped, such as the CPU's heap, stays on the staged path.
    pub fn new(address: Address, bytes: usize) -> Registration {
        let range = Arc::new(address..address.saturating_add(bytes as u64));
        lock(REGISTERED.get()).push(Arc::clone(&range));
        EVER_REGISTERED.store(true, SeqCst);
        Registration(range)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        lock(REGISTERED.get()).retain(|range| !Arc::ptr_eq(range, &self.0));
    }
}

/// The process's live registrations.
pub struct Registered;

impl Registered {
    pub fn ever() -> bool {
        EVER_REGISTERED.load(SeqCst)
    }

    /// A registered range that holds all of `buffer`. Its last strong reference is its registration's.
    pub fn holding(buffer: &Range<Address>) -> Option<Arc<Range<Address>>> {
        let holds =
            |range: &&Arc<Range<Address>>| range.start <= buffer.start && buffer.end <= range.end;
        lock(REGISTERED.get()).iter().find(holds).cloned()
    }
}
