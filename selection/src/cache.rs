//! Work that is done once for a process's communicators, and once for a host's processes.
//!
//! A value must be a function of its key alone. Then a rank that finds an entry and one that makes
//! it go on alike, whatever the cache holds. The key also has the digest of this build's sources, so
//! a stale entry is never found, and the disk cache makes a damaged one again.

use msccl_base::fork::PerProcess;
use msccl_base::{Error, lock};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::any::Any;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

/// Up to this many ranks, compiling takes about as long as a file on a shared disk does.
pub(crate) const RANKS_WITHOUT_DISK: usize = 8;
/// A process remembers this many values, and then forgets the oldest.
const REMEMBERED: usize = 256;
const FORMAT: &str = concat!("msccl-plans 1 ", env!("MSCCL_BUILD"));

type Slot = Arc<Mutex<Option<Arc<dyn Any + Send + Sync>>>>;

/// The value for `key`, from this process, from the disk, or from `make`. While one thread or process
/// makes it, the others wait. An error is not kept. `ranks` is the size of the communicator.
pub(crate) fn shared<T, E>(
    key: &str,
    ranks: usize,
    make: impl FnOnce() -> Result<T, E>,
) -> Result<Arc<T>, E>
where
    T: Serialize + DeserializeOwned + Send + Sync + 'static,
{
    let slot = slot(key);
    let mut slot = lock(&slot);
    if let Some(value) = slot.clone().and_then(|it| it.downcast().ok()) {
        return Ok(value);
    }
    let value = Arc::new(if ranks > RANKS_WITHOUT_DISK { on_disk(key, make)? } else { make()? });
    *slot = Some(value.clone());
    Ok(value)
}

fn slot(key: &str) -> Slot {
    // A forked child would wait for ever for a slot that a thread of its parent was filling.
    static SLOTS: PerProcess<Mutex<VecDeque<(String, Slot)>>> = PerProcess::new();
    let mut slots = lock(SLOTS.get());
    if let Some((_, slot)) = slots.iter().find(|it| it.0 == key) {
        return Arc::clone(slot);
    }
    if slots.len() == REMEMBERED {
        slots.pop_front();
    }
    let slot = Slot::default();
    slots.push_back((key.to_owned(), Arc::clone(&slot)));
    slot
}

/// Without a cache that can be trusted, each process makes the value itself.
fn on_disk<T: Serialize + DeserializeOwned, E>(
    key: &str,
    make: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    let (mut make, mut made) = (Some(make), None);
    let stored = msccl_base::cache::cached(&[FORMAT, key], || {
        let value = made.insert(make.take().expect("it is made once")());
        let value = value.as_ref().map_err(|_| Error::usage("there is nothing to store"))?;
        postcard::to_allocvec(value).map_err(Error::usage)
    });
    made.or_else(|| postcard::from_bytes(&stored.ok()?).ok().map(Ok))
        .unwrap_or_else(|| make.expect("it has not been made")())
}

/// Why a communicator of `ranks` ranks cannot share its work with the host's other processes.
pub(crate) fn obstacle(ranks: usize) -> Option<String> {
    let error = (ranks > RANKS_WITHOUT_DISK).then(msccl_base::cache::private_directory)?.err()?;
    Some(format!("every process compiles its own plans: {error}"))
}
