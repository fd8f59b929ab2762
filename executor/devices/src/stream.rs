//! Streams, events and graphs. On the CPU a call ends before it returns, so a stream is nothing.

use super::{Device, Gpu, Handle};
use msccl_base::{Error, Result, lock};
use std::ffi::c_void;
use std::time::{Duration, Instant};

/// A `cudaStream_t` or `hipStream_t` that someone else owns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[warn(missing_docs)]
pub struct Stream(usize);

#[warn(missing_docs)]
impl Stream {
    /// The device's default stream, and the only one of the CPU.
    pub const DEFAULT: Stream = Stream(0);

    /// Wraps a `cudaStream_t` or a `hipStream_t`.
    ///
    /// # Safety
    /// `raw` is null or a stream, and stays one for as long as the result is used.
    pub unsafe fn from_raw(raw: *mut c_void) -> Stream {
        Stream(raw as usize)
    }

    /// The `cudaStream_t` or `hipStream_t` that it wraps.
    pub fn as_raw(self) -> *mut c_void {
        self.0 as *mut c_void
    }
}

/// A stream that is given up when it is dropped.
#[warn(missing_docs)]
pub struct OwnedStream {
    device: Device,
    stream: Stream,
}

/// A stream that was given up. Safe code may still hold its [`Stream`], so it is never destroyed,
/// and serves the next owner once the work before the event has ended.
pub(crate) struct Spare(Stream, Handle);

#[warn(missing_docs)]
impl Device {
    /// Creates a stream that does not wait for the default one.
    pub fn create_stream(&self) -> Result<OwnedStream> {
        let find = |gpu: &dyn Gpu| {
            let mut spares = lock(&self.spare_streams);
            let Some(idle) = spares.iter().position(|it| !gpu.is_pending(it.1)) else {
                return gpu.create_stream();
            };
            let Spare(stream, event) = spares.swap_remove(idle);
            gpu.destroy_event(event);
            Ok(stream)
        };
        let stream = self.driver.gpu().map_or(Ok(Stream::DEFAULT), find)?;
        Ok(OwnedStream { device: self.clone(), stream })
    }
}

#[warn(missing_docs)]
impl OwnedStream {
    /// The stream to pass to calls. It stays a live stream after this is dropped, but may then be another
    /// owner's.
    pub fn stream(&self) -> Stream {
        self.stream
    }

    /// Waits for all work on the stream. If a call on it has failed, this gives the error, unless the
    /// program has been given that before.
    pub fn synchronize(&self) -> Result<()> {
        let Some(gpu) = self.device.driver.gpu() else { return Ok(()) };
        self.device.asking(self.stream, || gpu.synchronize(self.stream))
    }

    /// How long the work that `enqueue` puts on the stream takes, by the device's clock.
    #[doc(hidden)]
    pub fn time(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let Some(gpu) = self.device.driver.gpu() else {
            let start = Instant::now();
            return enqueue().map(|()| start.elapsed());
        };
        let (start, end) =
            (Event::new(&self.device, gpu, true)?, Event::new(&self.device, gpu, true)?);
        gpu.record(start.handle, self.stream)?;
        enqueue()?;
        gpu.record(end.handle, self.stream)?;
        self.device.asking(self.stream, || gpu.synchronize_event(end.handle))?;
        Ok(Duration::from_secs_f64(f64::from(gpu.elapsed_ms(start.handle, end.handle)?) / 1e3))
    }

    /// Records the work that `enqueue` puts on the stream, without running it.
    #[doc(hidden)]
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph<'_>> {
        let gpu = self.device.driver.gpu().ok_or_else(|| Error::usage("the CPU has no graphs"))?;
        gpu.begin_capture(self.stream)?;
        let enqueued = enqueue();
        let graph = gpu.end_capture(self.stream).map(|handle| Graph { gpu, handle, owner: self });
        enqueued.and(graph)
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        if let Some(gpu) = self.device.driver.gpu()
            && let Ok(event) = gpu.create_event(false)
            && gpu.record(event, self.stream).is_ok()
        {
            lock(&self.device.spare_streams).push(Spare(self.stream, event));
        }
    }
}

#[doc(hidden)]
pub struct Graph<'a> {
    gpu: &'a dyn Gpu,
    handle: Handle,
    owner: &'a OwnedStream,
}

impl Graph<'_> {
    /// # Safety
    /// As for enqueueing the captured calls again.
    pub unsafe fn launch(&self) -> Result<()> {
        let OwnedStream { ref device, stream } = *self.owner;
        device.asking(stream, || self.gpu.launch_graph(self.handle, stream))
    }
}

impl Drop for Graph<'_> {
    fn drop(&mut self) {
        self.gpu.destroy_graph(self.handle);
    }
}

pub struct Event {
    device: Device,
    pub handle: Handle,
}

impl Event {
    pub fn new(device: &Device, gpu: &dyn Gpu, timed: bool) -> Result<Event> {
        Ok(Event { device: device.clone(), handle: gpu.create_event(timed)? })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Some(gpu) = self.device.driver.gpu() {
            gpu.destroy_event(self.handle);
        }
    }
}
