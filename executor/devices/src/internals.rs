//! What the executor needs of devices and buffers. `msccl-executor` exports those types but not these
//! traits, which keeps the methods out of its interface.

use crate::toolchain::Arch;
use crate::{Buffer, Device, Driver, Export, Holder, Import, MemoryKind, Modules};
use msccl_base::Result;
use msccl_kernels::Fp8Flavour;
use std::ops::Range;
use std::sync::{Arc, Weak};

pub trait DeviceInternals {
    fn over(driver: Arc<dyn Driver>) -> Self;
    fn driver(&self) -> &dyn Driver;
    fn arch(&self) -> Option<Arch>;
    fn fp8(&self) -> Fp8Flavour;
    fn allocate_as(&self, bytes: usize, kind: MemoryKind) -> Result<Buffer>;
    fn import(&self, export: &Export) -> Result<Import>;
    /// `None` on the CPU.
    fn modules(&self) -> Option<Modules<'_>>;
    /// A wait for one of the holder's streams will give its error.
    fn add_holder(&self, holder: Weak<dyn Holder>);
}

impl DeviceInternals for Device {
    fn over(driver: Arc<dyn Driver>) -> Device {
        Device {
            driver,
            modules: Arc::default(),
            holders: Arc::default(),
            spare_streams: Arc::default(),
        }
    }

    fn driver(&self) -> &dyn Driver {
        &*self.driver
    }

    fn arch(&self) -> Option<Arch> {
        self.driver.gpu()?.gpu_info().arch
    }

    fn fp8(&self) -> Fp8Flavour {
        self.driver.gpu().map_or(Fp8Flavour::Ocp, |gpu| gpu.gpu_info().fp8)
    }

    fn allocate_as(&self, bytes: usize, kind: MemoryKind) -> Result<Buffer> {
        let address = self.driver.allocate(bytes.max(1), kind)?;
        Ok(Buffer {
            device: self.clone(),
            address,
            bytes,
            kind,
            registration: None,
            copying: Default::default(),
        })
    }

    fn import(&self, export: &Export) -> Result<Import> {
        let address = self.driver.import(export)?;
        Ok(Import { device: self.clone(), address, bytes: export.bytes })
    }

    fn modules(&self) -> Option<Modules<'_>> {
        self.driver.gpu().map(|gpu| Modules { device: self, gpu })
    }

    fn add_holder(&self, holder: Weak<dyn Holder>) {
        self.holders.add(holder);
    }
}

pub trait BufferInternals {
    /// Zeroes a part that has not been used since it was allocated.
    fn zero_fresh(&self, range: Range<u64>) -> Result<()>;
    fn export(&self) -> Result<Export>;
    /// Comes once every process that is to import it has done so, and frees a descriptor.
    fn end_export(&self);
}

impl BufferInternals for Buffer {
    fn zero_fresh(&self, range: Range<u64>) -> Result<()> {
        let bytes = (range.end - range.start) as usize;
        let address = self.range(range.start as usize, bytes)?;
        // SAFETY: the range is inside this allocation.
        unsafe { self.device.driver.zero_fresh(address, bytes) }
    }

    fn export(&self) -> Result<Export> {
        self.device.driver.export(self.address)
    }

    fn end_export(&self) {
        self.device.driver.end_export(self.address);
    }
}
