//! Which device a call means.

use crate::status::{Failure, Result, Status};
use msccl_executor::{Backend, Device};

pub fn backend() -> Result<Backend> {
    let name = msccl_base::variables::get("MSCCL_BACKEND").unwrap_or_default();
    match name.trim().to_ascii_lowercase().as_str() {
        "" | "auto" => detected(),
        "cpu" => Ok(Backend::Cpu),
        "cuda" => Ok(Backend::Cuda),
        "hip" => Ok(Backend::Hip),
        other => Err(Failure::usage(format_args!(
            "MSCCL_BACKEND: `{other}` is not a back end; the back ends are auto, cpu, cuda, hip"
        ))),
    }
}

/// A program on a machine with a GPU passes that GPU's addresses, on which the CPU would crash.
fn detected() -> Result<Backend> {
    let backend = Backend::detect();
    let mut present = [Backend::Cuda, Backend::Hip].into_iter().filter(|it| it.has_kernel_driver());
    let Some(gpu) = present.next().filter(|_| backend == Backend::Cpu) else { return Ok(backend) };
    let cause = gpu.device_count().map_or_else(|error| error.to_string(), |_| "no device".into());
    Err(Failure::new(
        Status::Device,
        format_args!("cannot use the GPU: {cause}; MSCCL_BACKEND=cpu runs on host memory"),
    ))
}

/// The one that the calling thread has selected.
pub fn current() -> Result<Device> {
    Ok(backend()?.current_device()?)
}
