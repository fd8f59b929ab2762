//! The memory that this process has agreed to let other processes map.

use msccl_base::fork::PerProcess;
use msccl_base::{Address, lock};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};

static REGISTERED: PerProcess<Mutex<Vec<Arc<Range<Address>>>>> = PerProcess::new();
/// Spares the calls of a process that registers nothing from looking.
static EVER_REGISTERED: AtomicBool = AtomicBool::new(false);

static EXPOSED: PerProcess<Mutex<Vec<Exposed>>> = PerProcess::new();

/// An allocation that one communicator has offered to other processes. A GPU's driver leaves it
/// undefined to free one that they have mapped.
pub trait Exposure: Send + Sync {
    /// Asks them to unmap it.
    fn withdraw(&self);
    /// Waits a short while for that.
    fn await_unmapping(&self);
    /// False once it is withdrawn, and safe to free.
    fn is_mapped(&self) -> bool;
}

struct Exposed {
    allocation: Range<Address>,
    /// That of a graph has none.
    registration: Weak<Range<Address>>,
    exposure: Arc<dyn Exposure>,
}

/// Has other processes unmap the memory that `concerns` picks. Gives what they still map.
fn recall(concerns: impl Fn(&Exposed) -> bool) -> Vec<Arc<dyn Exposure>> {
    let pick = |it: &Exposed| concerns(it).then(|| Arc::clone(&it.exposure));
    let mut recalled: Vec<_> = lock(EXPOSED.get()).iter().filter_map(pick).collect();
    recalled.iter().for_each(|it| it.withdraw());
    recalled.iter().for_each(|it| it.await_unmapping());
    Registered::forget_unmapped();
    recalled.retain(|it| it.is_mapped());
    recalled
}

/// Comes before the allocation at `address` is freed, which must wait while any of the result is mapped.
pub(crate) fn recall_allocation(address: Address) -> Vec<Arc<dyn Exposure>> {
    recall(|it| it.allocation.contains(&address))
}

/// While it lives, every communicator of this process may let other processes map the memory.
/// Drop it after the calls that use the memory have ended, and before freeing that.
/// On a GPU, dropping it waits up to two seconds for the others to unmap the memory.
#[derive(Debug)]
#[warn(missing_docs)]
pub struct Registration(Arc<Range<Address>>);

#[warn(missing_docs)]
impl Registration {
    /// Registers `bytes` of memory from `address` on, like `ncclCommRegister`. Calls on memory that cannot
    /// be mapped, such as the CPU's heap, still work, but are staged.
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
        recall(|it| it.registration.as_ptr() == Arc::as_ptr(&self.0));
    }
}

/// The process's live registrations.
pub struct Registered;

impl Registered {
    pub fn ever() -> bool {
        EVER_REGISTERED.load(SeqCst)
    }

    /// `exposure` is withdrawn when the registration ends, or a [`crate::Buffer`] is freed there.
    pub fn expose(
        allocation: Range<Address>,
        registration: Weak<Range<Address>>,
        exposure: Arc<dyn Exposure>,
    ) {
        Self::forget_unmapped();
        lock(EXPOSED.get()).push(Exposed { allocation, registration, exposure });
    }

    pub fn forget_unmapped() {
        // Dropping one may free a buffer, which takes the lock too.
        let gone: Vec<_> =
            lock(EXPOSED.get()).extract_if(.., |it| !it.exposure.is_mapped()).collect();
        drop(gone);
    }

    /// A registered range that holds all of `buffer`. Its last strong reference is its registration's.
    pub fn holding(buffer: &Range<Address>) -> Option<Arc<Range<Address>>> {
        let holds =
            |range: &&Arc<Range<Address>>| range.start <= buffer.start && buffer.end <= range.end;
        lock(REGISTERED.get()).iter().find(holds).cloned()
    }
}
