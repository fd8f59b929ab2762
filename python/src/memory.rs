//! Memory for tensors that ranks in other processes can reach directly.

use crate::device::gpu_backend;
use crate::raise;
use msccl_base::fork::PerProcess;
use msccl_base::lock;
use msccl_executor::internal::log_warning;
use msccl_executor::{Address, Backend, Buffer, Communicator, Device, Error, Result};
use pyo3::prelude::*;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;

type DeviceKey = (Backend, usize);

static BLOCKS: PerProcess<Mutex<BTreeMap<Address, (DeviceKey, Buffer)>>> = PerProcess::new();

fn allocate(place: DeviceKey, bytes: usize) -> Result<Address> {
    let buffer = Device::open(place.0, place.1)?.allocate_shared(bytes)?;
    let address = buffer.address();
    lock(BLOCKS.get()).insert(address, (place, buffer));
    Ok(address)
}

fn free(address: Address) {
    // Freeing waits for the GPU, so it must not happen under the lock.
    let block = lock(BLOCKS.get()).remove(&address);
    drop(block);
}

/// For PyTorch's pluggable allocator, to which null means that memory has run out.
#[unsafe(no_mangle)]
extern "C" fn pymsccl_allocate(bytes: usize, gpu: c_int, _stream: *mut c_void) -> Address {
    allocate((gpu_backend(), gpu as usize), bytes).unwrap_or_else(|error| {
        log_warning(format_args!("the memory pool cannot grow: {error}"));
        0
    })
}

#[unsafe(no_mangle)]
extern "C" fn pymsccl_free(address: Address, _bytes: usize, _gpu: c_int, _stream: *mut c_void) {
    free(address);
}

#[pyclass(frozen)]
pub struct HostBlock {
    #[pyo3(get)]
    address: Address,
}

#[pymethods]
impl HostBlock {
    #[new]
    fn new(bytes: usize) -> PyResult<Self> {
        Ok(HostBlock { address: allocate((Backend::Cpu, 0), bytes).map_err(raise)? })
    }
}

impl Drop for HostBlock {
    fn drop(&mut self) {
        free(self.address);
    }
}

/// Called by all ranks. It makes a window of each block on the communicator's device.
pub fn register(comm: &Communicator) -> Result<()> {
    let place = (comm.device().backend(), comm.device().ordinal());
    let own =
        |(&address, it): (_, &(DeviceKey, Buffer))| (it.0 == place).then(|| (address, it.1.len()));
    let blocks: Vec<_> = lock(BLOCKS.get()).iter().filter_map(own).collect();
    let counts = comm.share(blocks.len())?;
    if let Some(rank) = counts.iter().position(|&count| count == 0) {
        return Err(Error::argument(format!("rank {rank} has no shared memory on its device yet")));
    }
    // A rank with fewer blocks names some twice. Each block keeps a registration of its own.
    let mut turns = blocks.iter().cycle().take(counts.into_iter().max().unwrap_or(0));
    turns.try_for_each(|&(address, bytes)| comm.register_window(address, bytes).map(drop))
}
