//! Calls in two halves, between which the caller's stream does other work.
//!
//! The first half puts the whole call on a stream of the dispatcher's own, and the second makes the caller's
//! stream wait for it. A call takes few multiprocessors, so the two streams run side by side. Both halves
//! are only events, which a capture turns into the edges of its graph.

use crate::communicator::Communicator;
use crate::communicator::group::Item;
use crate::communicator::launcher::Work;
use crate::{Address, Device, Error, OwnedStream, Result, Stream};
use msccl_base::lock;
use msccl_devices::{DeviceInternals, Event};
use rustc_hash::FxHashMap;
use std::sync::{Arc, Mutex};

pub(in crate::communicator) struct Halves(Mutex<State>);

struct State {
    /// Made only when it is needed, since each stream takes one of the GPU's few hardware queues.
    stream: Option<OwnedStream>,
    /// The end of each call that has not been waited for, by its handle. The CPU has no events.
    started: FxHashMap<Address, Option<Arc<Event>>>,
}

impl Halves {
    /// NVIDIA's driver may queue the first kernels of two new streams one behind the other. Ranks that are threads
    /// on one GPU would then wait for each other until the timeout, so their streams first run an empty kernel.
    pub fn new(comm: &Communicator) -> Result<Halves> {
        let (device, mut stream) = (&comm.world.device, None);
        if comm.world.shares_context {
            let own = stream.insert(device.create_stream()?);
            comm.enqueue_empty_kernel(own.stream())?;
            own.synchronize()?;
        }
        Ok(Halves(Mutex::new(State { stream, started: FxHashMap::default() })))
    }

    /// Puts `works` beside the later work of `stream`, and after its earlier work.
    pub fn start(
        &self,
        device: &Device,
        (handle, stream): (Address, Stream),
        works: impl IntoIterator<Item = Work>,
        mut emit: impl FnMut(Item, Stream),
    ) -> Result<()> {
        let state = &mut *lock(&self.0);
        let own = match &state.stream {
            Some(own) => own.stream(),
            None => state.stream.insert(device.create_stream()?).stream(),
        };
        let new_event = || {
            let event = device.driver().gpu().map(|gpu| Event::new(device, gpu, false));
            event.transpose().map(|it| it.map(Arc::new))
        };
        let (ready, ended) = (new_event()?, new_event()?);
        if let Some(ready) = ready {
            emit(Item::Record(Arc::clone(&ready)), stream);
            emit(Item::Await(ready), own);
        }
        works.into_iter().for_each(|work| emit(Item::Work(work), own));
        ended.iter().for_each(|it| emit(Item::Record(Arc::clone(it)), own));
        state.started.insert(handle, ended);
        Ok(())
    }

    pub fn wait(&self, handle: Address) -> Result<Option<Item>> {
        let ended = lock(&self.0).started.remove(&handle).ok_or_else(|| {
            Error::argument(format!(
                "wait: this dispatcher has no send-only call under way with the handle at {handle:#x}"
            ))
        })?;
        Ok(ended.map(Item::Await))
    }
}
