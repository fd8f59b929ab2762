//! What the executor needs of devices and buffers. `msccl-executor` exports those types but not these
//! traits, which keeps the methods out of its interface.

use crate::toolchain::Arch;
use crate::{Buffer, Device, Driver, Export, Function, Gpu, Import, MemoryKind, Module};
use msccl_base::{Result, lock};
use msccl_kernels::{Fp8Flavour, KernelSpec, Routine, THREAD_COUNTS};
use std::ops::Range;
use std::sync::Arc;

pub trait DeviceInternals {
    fn over(driver: Arc<dyn Driver>) -> Self;
    fn driver(&self) -> &dyn Driver;
    fn arch(&self) -> Option<Arch>;
    fn fp8(&self) -> Fp8Flavour;
    fn allocate_as(&self, bytes: usize, kind: MemoryKind) -> Result<Buffer>;
    fn import(&self, export: &Export) -> Result<Import>;
    /// Compiles the kernel for one type and op into the disk cache, without loading it.
    fn precompile(&self, spec: KernelSpec) -> Result<()>;
    /// `before_loading` runs if the module has to be loaded.
    fn module(
        &self,
        gpu: &dyn Gpu,
        spec: KernelSpec,
        before_loading: impl FnOnce() -> Result<()>,
    ) -> Result<Module>;
}

impl DeviceInternals for Device {
    fn over(driver: Arc<dyn Driver>) -> Device {
        Device { driver, modules: Arc::default() }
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
        Ok(Buffer { device: self.clone(), address, bytes, kind, registration: None })
    }

    fn import(&self, export: &Export) -> Result<Import> {
        let address = self.driver.import(export)?;
        Ok(Import { device: self.clone(), address, bytes: export.bytes })
    }

    fn precompile(&self, spec: KernelSpec) -> Result<()> {
        let Some(gpu) = self.driver.gpu() else { return Ok(()) };
        gpu.compile(&spec.in_flavour(self.fp8())).map(drop)
    }

    fn module(
        &self,
        gpu: &dyn Gpu,
        spec: KernelSpec,
        before_loading: impl FnOnce() -> Result<()>,
    ) -> Result<Module> {
        let spec = spec.in_flavour(self.fp8());
        if let Some(module) = lock(&self.modules).get(&spec) {
            return Ok(*module);
        }
        before_loading()?;
        let mut modules = lock(&self.modules);
        if let Some(module) = modules.get(&spec) {
            return Ok(*module);
        }
        let handles = gpu.load(&gpu.compile(&spec)?)?;
        let mut module =
            Routine::ALL.map(|it| Function { handle: handles[it as usize], resident: [0; 5] });
        for function in &mut module {
            for (resident, threads) in function.resident.iter_mut().zip(THREAD_COUNTS) {
                *resident =
                    gpu.occupancy(function.handle, threads)? * gpu.gpu_info().multiprocessors;
            }
        }
        modules.insert(spec, module);
        Ok(module)
    }
}

pub trait BufferInternals {
    /// Zeroes a part that has not been used since it was allocated.
    fn zero_fresh(&self, range: Range<u64>) -> Result<()>;
    fn export(&self) -> Result<Export>;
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
}
