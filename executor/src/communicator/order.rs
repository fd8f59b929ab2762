//! Keeps a communicator's launches in order, whatever streams and graphs they are on.
//!
//! One event follows the latest launch. A graph waits for it before its first call, and records it
//! after its last, so replays take their place among eager calls and other graphs' replays.
//!
//! With NCCL_LAUNCH_ORDER_IMPLICIT, all communicators on a GPU share one more order. Its event follows the start of
//! the latest launch, so calls get their multiprocessors in the order in which they were made, and still overlap.

use crate::{Device, Result, Stream};
use msccl_base::{fork::PerProcess, lock};
use msccl_devices::{DeviceInternals, Event, Gpu, Handle, RecordNode};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};

/// Captures that can be under way at once on one communicator.
const OPEN_CAPTURES: usize = 16;

struct Capture {
    id: u64,
    /// Follows the latest launch within the capture, which was on `stream`.
    event: Event,
    stream: Stream,
    record: Option<RecordNode>,
}

pub(super) struct Order {
    device: Device,
    pub latest: Arc<Event>,
    /// The stream of the latest eager launch.
    stream: Option<Stream>,
    mixes_graphs: bool,
    /// The latest, of which most have ended. Nothing tells when one does.
    captures: VecDeque<Capture>,
}

impl Order {
    pub fn new(device: &Device, gpu: &dyn Gpu, mixes_graphs: bool) -> Result<Order> {
        let latest = Arc::new(Event::new(device, gpu, false)?);
        Ok(Order {
            device: device.clone(),
            latest,
            stream: None,
            mixes_graphs,
            captures: VecDeque::new(),
        })
    }

    /// The order in which the launches of all communicators on `device` start. It does not see replays.
    pub fn of_starts(device: &Device, gpu: &dyn Gpu) -> Result<Arc<Mutex<Order>>> {
        type OrderOnGpu = (Device, Weak<Mutex<Order>>);
        static SHARED: PerProcess<Mutex<Vec<OrderOnGpu>>> = PerProcess::new();
        let mut all = lock(SHARED.get());
        all.retain(|it| it.1.strong_count() > 0);
        let is_same = |it: &Device| std::ptr::addr_eq(it.driver(), device.driver());
        if let Some(order) = all.iter().filter(|it| is_same(&it.0)).find_map(|it| it.1.upgrade()) {
            return Ok(order);
        }
        let order = Arc::new(Mutex::new(Order::new(device, gpu, false)?));
        all.push((device.clone(), Arc::downgrade(&order)));
        Ok(order)
    }

    /// Puts what `enqueue` launches on `stream` after the end of all earlier launches. The event is recorded at
    /// once, since the stream may be gone when the next call comes.
    pub fn then(
        &mut self,
        gpu: &dyn Gpu,
        stream: Stream,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.after_event(gpu, stream, |event| enqueue().and_then(|()| gpu.record(event, stream)))
    }

    /// Makes `stream` wait for the latest event, and gives `enqueue` the next to record.
    pub fn after_event(
        &mut self,
        gpu: &dyn Gpu,
        stream: Stream,
        enqueue: impl FnOnce(Handle) -> Result<()>,
    ) -> Result<()> {
        if let Some(id) = gpu.capture_id(stream)? {
            return self.captured(gpu, (id, stream), enqueue);
        }
        // The host does not see replays, so one may have come since.
        let may_have_replayed = self.mixes_graphs && !self.captures.is_empty();
        if may_have_replayed || self.stream.is_some_and(|last| !is_same(last, stream)) {
            gpu.wait_for(self.latest.handle, stream)?;
        }
        enqueue(self.latest.handle)?;
        self.stream = Some(stream);
        Ok(())
    }

    fn captured(
        &mut self,
        gpu: &dyn Gpu,
        (id, stream): (u64, Stream),
        enqueue: impl FnOnce(Handle) -> Result<()>,
    ) -> Result<()> {
        let known =
            self.captures.iter().position(|it| it.id == id).and_then(|at| self.captures.remove(at));
        let capture = match known {
            Some(capture) if is_same(capture.stream, stream) => capture,
            Some(capture) => gpu
                .wait_for(capture.event.handle, stream)
                .map(|()| Capture { stream, ..capture })?,
            None => {
                if self.mixes_graphs {
                    gpu.wait_in_graph(self.latest.handle, stream)?;
                }
                self.captures.truncate(OPEN_CAPTURES - 1);
                Capture { id, event: Event::new(&self.device, gpu, false)?, stream, record: None }
            }
        };
        self.captures.push_front(capture);
        let capture = &mut self.captures[0];
        enqueue(capture.event.handle)?;
        if self.mixes_graphs {
            capture.record =
                Some(gpu.record_in_graph(self.latest.handle, stream, capture.record.take())?);
        }
        Ok(())
    }
}

/// The handle of the per-thread default stream means another stream on each thread.
fn is_same(one: Stream, other: Stream) -> bool {
    const PER_THREAD: usize = 2;
    one == other && one.as_raw() as usize != PER_THREAD
}
