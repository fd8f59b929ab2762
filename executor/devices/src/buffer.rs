//! Device memory that is freed when it is dropped.

use super::{Address, Device, DeviceInternals, MemoryKind};
use crate::registration::{Exposure, recall_allocation};
use crate::{Error, Registration, Result};
use msccl_base::fork::PerProcess;
use msccl_base::lock;
use std::sync::{Arc, Mutex, RwLock};

/// Memory on a device. Dropping it waits for the device's running work.
#[warn(missing_docs)]
pub struct Buffer {
    pub(crate) device: Device,
    pub(crate) address: Address,
    pub(crate) bytes: usize,
    pub(crate) kind: MemoryKind,
    pub(crate) registration: Option<Registration>,
    /// Keeps two threads' copies from racing.
    pub(crate) copying: RwLock<()>,
}

#[warn(missing_docs)]
impl Device {
    /// Allocates uninitialised memory on this device.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.allocate_as(bytes, MemoryKind::Private)
    }

    /// Allocates uninitialised memory that ranks in other processes can reach directly, like
    /// `ncclMemAlloc`.
    pub fn allocate_shared(&self, bytes: usize) -> Result<Buffer> {
        let mut buffer = self.allocate_as(bytes, MemoryKind::Shared)?;
        buffer.registration = Some(Registration::new(buffer.address, bytes));
        Ok(buffer)
    }
}

#[warn(missing_docs)]
impl Buffer {
    /// The address of its first byte, as operations take it.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.bytes
    }

    /// Whether its size is zero.
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// Copies `data` in at `offset`. It waits for no stream.
    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        let address = self.range(offset, data.len())?;
        let _alone = self.copying.write();
        // SAFETY: the range is inside this allocation.
        unsafe { self.device.driver.write(address, data) }
    }

    /// Fills `data` from `offset` on. It waits for no stream.
    pub fn read(&self, offset: usize, data: &mut [u8]) -> Result<()> {
        let address = self.range(offset, data.len())?;
        let _unchanging = self.copying.read();
        // SAFETY: the range is inside this allocation.
        unsafe { self.device.driver.read(address, data) }
    }

    pub(crate) fn range(&self, offset: usize, bytes: usize) -> Result<Address> {
        if offset.checked_add(bytes).is_none_or(|end| end > self.bytes) {
            let size = self.bytes;
            return Err(Error::argument(format!(
                "{bytes} bytes at {offset} overrun a buffer of {size}"
            )));
        }
        Ok(self.address + offset as u64)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.registration = None;
        let Buffer { ref device, address, bytes, kind, .. } = *self;
        if device.driver.gpu().is_none() {
            // SAFETY: this owns the allocation, and whoever enqueued work on it promised to keep it.
            return unsafe { device.driver.free(address, bytes.max(1), kind) };
        }
        let (device, exposures) = (device.clone(), recall_allocation(address));
        let is_due = |it: &mut Dropped| {
            Arc::ptr_eq(&it.device.driver, &self.device.driver)
                && !it.exposures.iter().any(|it| it.is_mapped())
        };
        let mut dropped = lock(DROPPED.get());
        dropped.push(Dropped { device, address, bytes, kind, exposures });
        let due: Vec<_> = dropped.extract_if(.., is_due).collect();
        // Freeing waits for the GPU, so it must not happen under the lock.
        drop(dropped);
        for Dropped { device, address, bytes, kind, .. } in due {
            // SAFETY: as above, and no other process maps it.
            unsafe { device.driver.free(address, bytes.max(1), kind) }
        }
    }
}

/// A GPU's buffer that another process may still map. Then the device's later drops free it.
struct Dropped {
    device: Device,
    address: Address,
    bytes: usize,
    kind: MemoryKind,
    exposures: Vec<Arc<dyn Exposure>>,
}

static DROPPED: PerProcess<Mutex<Vec<Dropped>>> = PerProcess::new();

/// Another process's memory, mapped here.
pub struct Import {
    pub(crate) device: Device,
    pub address: Address,
    pub bytes: u64,
}

impl Drop for Import {
    fn drop(&mut self) {
        // SAFETY: this owns the mapping, and its holder drops it only when no call uses it.
        unsafe { self.device.driver.unimport(self.address, self.bytes) }
    }
}
