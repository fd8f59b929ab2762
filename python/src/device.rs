//! Devices, and the streams and events of asynchronous calls. PyTorch's own cost more than a launch.

use crate::raise;
use msccl_devices::{DeviceInternals, Gpu};
use msccl_executor::{self as executor, Backend, OwnedStream};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static USES_HIP: AtomicBool = AtomicBool::new(false);

/// PyTorch for ROCm calls its GPUs "cuda" too, so the package says which kind they are.
#[pyfunction]
pub fn use_hip() {
    USES_HIP.store(true, Relaxed);
}

pub fn gpu_backend() -> Backend {
    if USES_HIP.load(Relaxed) { Backend::Hip } else { Backend::Cuda }
}

pub fn stream(raw: usize) -> executor::Stream {
    // SAFETY: the package passes only live streams.
    unsafe { executor::Stream::from_raw(raw as *mut _) }
}

#[pyclass(frozen)]
pub struct Device(pub executor::Device);

fn gpu(device: &executor::Device) -> PyResult<&dyn Gpu> {
    device.driver().gpu().ok_or_else(|| PyValueError::new_err("the CPU has no streams"))
}

#[pymethods]
impl Device {
    /// The GPU with this number, or else the CPU.
    #[new]
    fn new(gpu: Option<usize>) -> PyResult<Self> {
        let backend = if gpu.is_some() { gpu_backend() } else { Backend::Cpu };
        executor::Device::open(backend, gpu.unwrap_or(0)).map(Device).map_err(raise)
    }

    fn create_stream(&self) -> PyResult<Stream> {
        self.0.create_stream().map(Stream).map_err(raise)
    }

    fn is_capturing(&self, raw: usize) -> PyResult<bool> {
        Ok(gpu(&self.0)?.capture_id(stream(raw)).map_err(raise)?.is_some())
    }

    /// An event that follows the work on a stream so far.
    fn record(&self, raw: usize) -> PyResult<Event> {
        let gpu = gpu(&self.0)?;
        let event = msccl_devices::Event::new(&self.0, gpu, false).map_err(raise)?;
        gpu.record(event.handle, stream(raw)).map_err(raise)?;
        Ok(Event { event, device: self.0.clone() })
    }
}

#[pyclass(frozen)]
pub struct Stream(OwnedStream);

#[pymethods]
impl Stream {
    #[getter]
    fn raw(&self) -> usize {
        self.0.stream().as_raw() as usize
    }
}

#[pyclass(frozen)]
pub struct Event {
    event: msccl_devices::Event,
    device: executor::Device,
}

#[pymethods]
impl Event {
    /// Makes the stream's later work wait for this event.
    fn hold(&self, raw: usize) -> PyResult<()> {
        gpu(&self.device)?.wait_for(self.event.handle, stream(raw)).map_err(raise)
    }

    fn is_pending(&self) -> PyResult<bool> {
        Ok(gpu(&self.device)?.is_pending(self.event.handle))
    }
}
