//! NVIDIA GPUs, through the driver API, which is loaded at run time. Work goes to the device's
//! primary context, the one that the CUDA runtime uses.

/// Calls the driver, and gives its code. The error is that the driver or the function is missing.
///
/// Every use passes pointers to live values, and handles that [`Driver`] and [`Gpu`] require to be
/// live; that is all that the driver's functions ask.
macro_rules! cu_code {
    (@type $argument:expr) => { _ };
    ($function:ident($($argument:expr),*)) => {{
        use crate::cuda::library::Symbol;
        static SYMBOL: Symbol = Symbol::new(stringify!($function));
        let binding: unsafe fn($(cu_code!(@type $argument)),*) -> _ = sys::$function;
        // SAFETY: the binding has the symbol's name.
        match unsafe { SYMBOL.typed_as(binding) } {
            // SAFETY: see above.
            Ok(function) => Ok(unsafe { function($($argument),*) }),
            Err(error) => Err(error),
        }
    }};
}

/// Calls the driver, and names the call if it fails.
macro_rules! cu {
    ($function:ident($($argument:expr),*)) => {
        cu_code!($function($($argument),*))
            .and_then(|code| crate::cuda::checked(stringify!($function), code))
    };
}

mod launch;
mod library;
mod virtual_memory;

use crate::text;
use crate::toolchain::Arch;
use crate::{Address, Backend, DeviceInfo, Driver, Export, Gpu, GpuInfo, MemoryKind, Path, Stream};
use crate::{Error, PeerAccess, Result};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use msccl_base::fork::Origin;
use msccl_base::lock;
use msccl_kernels::Fp8Flavour;
use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock};
use virtual_memory::Sharing;

fn checked(call: &str, code: CUresult) -> Result<()> {
    match code {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_STUB_LIBRARY => Err(Error::device(
            "the libcuda.so.1 that was loaded is the toolkit's stub; take its `stubs` folder off \
             LD_LIBRARY_PATH, and install NVIDIA's driver if there is none",
        )),
        _ => Err(Error::device(format!("{call} failed with {code:?}"))),
    }
}

/// The release of CUDA that the driver serves, as major and minor.
pub(crate) fn version() -> Result<(u32, u32)> {
    let mut version = 0;
    cu!(cuDriverGetVersion(&mut version))?;
    Ok((version as u32 / 1000, version as u32 / 10 % 100))
}

fn start_driver() -> Result<()> {
    static STARTED: OnceLock<Result<()>> = OnceLock::new();
    let start = || {
        if version()? < (12, 8) {
            return Err(Error::device(
                "the NVIDIA driver is too old; msccl needs that of CUDA 12.8",
            ));
        }
        cu!(cuInit(0))
    };
    STARTED.get_or_init(start).clone()
}

pub(super) fn device_count() -> Result<usize> {
    start_driver()?;
    let mut count = 0;
    cu!(cuDeviceGetCount(&mut count))?;
    Ok(count as usize)
}

/// As in the CUDA runtime, a thread that has chosen no device has the first.
pub(super) fn current_ordinal() -> Result<usize> {
    start_driver()?;
    let (mut context, mut device) = (null_mut(), 0);
    cu!(cuCtxGetCurrent(&mut context))?;
    if !context.is_null() {
        cu!(cuCtxGetDevice(&mut device))?;
    }
    Ok(device as usize)
}

pub(crate) struct Cuda {
    device: sys::CUdevice,
    context: usize,
    info: DeviceInfo,
    gpu_info: GpuInfo,
    arch: Arch,
    /// For copies, which must not queue behind a kernel that waits for a peer.
    copies: Stream,
    has_virtual_memory: bool,
    reservations: Mutex<virtual_memory::Reservations>,
    origin: Origin,
}

/// Makes a context current, and puts the thread's own back when dropped.
struct Entered {
    pushed: bool,
}

impl Drop for Entered {
    fn drop(&mut self) {
        if self.pushed {
            let _ = cu!(cuCtxPopCurrent_v2(&mut null_mut()));
        }
    }
}

/// The context is kept until the process ends, as the CUDA runtime keeps it.
fn primary_context(device: sys::CUdevice) -> Result<sys::CUcontext> {
    let mut context = null_mut();
    cu!(cuDevicePrimaryCtxRetain(&mut context, device)).map(|()| context)
}

fn attribute(device: sys::CUdevice, name: Attribute) -> Result<u32> {
    let mut value = 0;
    cu!(cuDeviceGetAttribute(&mut value, name, device)).map(|()| value as u32)
}

impl Cuda {
    pub fn open(ordinal: usize) -> Result<Self> {
        start_driver()?;
        let mut device = 0;
        cu!(cuDeviceGet(&mut device, ordinal as i32))?;
        let attribute = |name| attribute(device, name);
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let name = text(|text, room| cu!(cuDeviceGetName(text, room, device)))?;
        if major < 7 {
            return Err(Error::device(format!(
                "{name} is too old; msccl needs compute capability 7.0"
            )));
        }
        let identity = text(|text, room| cu!(cuDeviceGetPCIBusId(text, room, device)))?;
        let arch = Arch::Nvidia(10 * major + minor);
        let mut cuda = Cuda {
            device,
            context: primary_context(device)? as usize,
            info: DeviceInfo { backend: Backend::Cuda, ordinal, name, identity },
            gpu_info: GpuInfo {
                multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
                warp_lanes: 32,
                line_lanes: 8,
                fp8: Fp8Flavour::Ocp,
                overlaps_launches: major >= 9,
                arch: Some(arch),
            },
            arch,
            copies: Stream::DEFAULT,
            has_virtual_memory: virtual_memory::is_usable(device),
            reservations: Mutex::default(),
            origin: Origin::here(),
        };
        cuda.copies = cuda.create_stream()?;
        Ok(cuda)
    }

    fn enter(&self) -> Result<Entered> {
        crate::check_not_forked(self.origin)?;
        let mut current = null_mut();
        cu!(cuCtxGetCurrent(&mut current))?;
        let pushed = current as usize != self.context;
        if pushed {
            cu!(cuCtxPushCurrent_v2(self.context as sys::CUcontext))?;
        }
        Ok(Entered { pushed })
    }

    /// Runs calls that a graph capture in this process would otherwise forbid.
    fn beside_capture<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        let _entered = self.enter()?;
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        cu!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
        let outcome = calls();
        cu!(cuThreadExchangeStreamCaptureMode(&mut mode)).and(outcome)
    }

    fn copy(&self, enqueue: impl FnOnce(sys::CUstream) -> Result<()>) -> Result<()> {
        let stream = self.copies.as_raw().cast();
        self.beside_capture(|| enqueue(stream).and_then(|()| cu!(cuStreamSynchronize(stream))))
    }
}

impl Driver for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn gpu(&self) -> Option<&dyn Gpu> {
        Some(self)
    }

    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<Address> {
        self.beside_capture(|| {
            let (mut host, mut device) = (null_mut(), 0);
            if kind == MemoryKind::Host {
                let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
                cu!(cuMemHostAlloc(&mut host, bytes, flags)).map(|()| host as Address)
            } else if kind == MemoryKind::Polled && self.has_virtual_memory {
                self.reserve_and_map(bytes, Sharing::Descriptor, None)
            } else if kind == MemoryKind::Fabric {
                self.check_fabric_handles()?;
                self.reserve_and_map(bytes, Sharing::Fabric, None)
            } else {
                cu!(cuMemAlloc_v2(&mut device, bytes)).map(|()| device)
            }
        })
    }

    unsafe fn free(&self, address: Address, _: usize, kind: MemoryKind) {
        let _ = self.beside_capture(|| match kind {
            MemoryKind::Host => cu!(cuMemFreeHost(address as *mut _)),
            _ if self.is_reserved(address) => {
                self.unreserve(address);
                Ok(())
            }
            _ => cu!(cuMemFree_v2(address)),
        });
    }

    unsafe fn write(&self, address: Address, data: &[u8]) -> Result<()> {
        self.copy(|stream| {
            cu!(cuMemcpyHtoDAsync_v2(address, data.as_ptr().cast(), data.len(), stream))
        })
    }

    unsafe fn read(&self, address: Address, data: &mut [u8]) -> Result<()> {
        self.copy(|stream| {
            cu!(cuMemcpyDtoHAsync_v2(data.as_mut_ptr().cast(), address, data.len(), stream))
        })
    }

    unsafe fn zero_fresh(&self, address: Address, bytes: usize) -> Result<()> {
        self.copy(|stream| cu!(cuMemsetD8Async(address, 0, bytes, stream)))
    }

    fn export(&self, address: Address) -> Result<Export> {
        self.beside_capture(|| {
            if let Some(export) = self.export_reserved(address)? {
                return Ok(export);
            }
            let (mut base, mut bytes) = (0, 0);
            let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
            cu!(cuMemGetAddressRange_v2(&mut base, &mut bytes, address))?;
            cu!(cuIpcGetMemHandle(&mut handle, base))?;
            Ok(Export {
                handle: bytemuck::bytes_of(&handle.reserved).to_vec(),
                base,
                bytes: bytes as u64,
            })
        })
    }

    fn import(&self, export: &Export) -> Result<Address> {
        // What is not an IPC handle is of virtual memory.
        let Ok(reserved) = bytemuck::try_pod_read_unaligned(&export.handle) else {
            let (bytes, sharing) = (export.bytes as usize, Sharing::of(export));
            return self.beside_capture(|| self.reserve_and_map(bytes, sharing, Some(export)));
        };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        self.beside_capture(|| {
            let mut address = 0;
            cu!(cuIpcOpenMemHandle_v2(&mut address, sys::CUipcMemHandle { reserved }, flags))
                .map(|()| address)
        })
    }

    unsafe fn unimport(&self, address: Address, _: u64) {
        let _ = self.beside_capture(|| {
            if !self.is_reserved(address) {
                return cu!(cuIpcCloseMemHandle(address));
            }
            self.unreserve(address);
            Ok(())
        });
    }

    fn end_export(&self, address: Address) {
        self.withdraw_offer(address);
    }

    fn releases_pages(&self) -> bool {
        self.has_virtual_memory
    }

    unsafe fn release(&self, address: Address, _: usize) -> Result<()> {
        self.beside_capture(|| self.unmap(address))
    }

    fn restore(&self, address: Address, export: Option<&Export>) -> Result<()> {
        self.beside_capture(|| self.map(address, export))
    }

    unsafe fn pin(&self, address: Address, bytes: usize) -> Result<Address> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        let (host, mut on_device) = (address as *mut _, 0);
        self.beside_capture(|| {
            cu!(cuMemHostRegister_v2(host, bytes, flags))?;
            cu!(cuMemHostGetDevicePointer_v2(&mut on_device, host, 0))
                .inspect_err(|_| _ = cu!(cuMemHostUnregister(host)))?;
            Ok(on_device)
        })
    }

    unsafe fn unpin(&self, address: Address) {
        let _ = self.beside_capture(|| cu!(cuMemHostUnregister(address as *mut _)));
    }

    fn plain_allocation(&self, address: Address) -> Option<u64> {
        use sys::CUpointer_attribute::*;
        let mut names = [
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_BUFFER_ID,
        ];
        // A narrower value fills the low bytes of its word.
        let mut values = [0u64; 4];
        let mut places = values.each_mut().map(|it| std::ptr::from_mut(it).cast());
        let _entered = self.enter().ok()?;
        cu!(cuPointerGetAttributes(4, names.as_mut_ptr(), places.as_mut_ptr(), address)).ok()?;
        let [exportable, pool, device, id] = values;
        (exportable != 0 && pool == 0 && device == self.device as u64).then_some(id)
    }

    fn check_gpu_direct(&self) -> Result<()> {
        use Attribute::*;
        let has = |name| attribute(self.device, name);
        let ordered = sys::CUGPUDirectRDMAWritesOrdering::CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
        let obstacle = if has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED)? == 0 {
            "the driver has no GPUDirect RDMA for the GPU"
        } else if has(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? < 9
            || has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)? < ordered as u32
        {
            // NCCL flushes before Hopper, whatever the driver says of the ordering.
            "the GPU sees a NIC's writes only after a flush, which msccl does not make"
        } else if has(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES)? != 0 {
            // Only a GPU that has a coherent link to its CPU, as beside Grace, shares the host's page tables.
            "the GPU reads flags over its link to the CPU, where they can overtake data on PCIe"
        } else {
            return Ok(());
        };
        Err(Error::device(obstacle))
    }

    fn as_current(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.beside_capture(work)
    }

    fn check_path(&self, peer: &DeviceInfo) -> Result<PeerAccess> {
        if peer.identity == self.info.identity {
            return Ok(PeerAccess::Yes(Path::IDEAL));
        }
        let bus_id = CString::new(peer.identity.as_str()).map_err(Error::remote)?;
        let (mut other, mut reaches, mut atomics) = (0, 0, 0);
        if cu!(cuDeviceGetByPCIBusId(&mut other, bus_id.as_ptr())).is_err() {
            return Ok(PeerAccess::Unknown(Path { whole_lines: false, coherent: true }));
        }
        cu!(cuDeviceCanAccessPeer(&mut reaches, self.device, other))?;
        if reaches == 0 {
            return Ok(PeerAccess::No);
        }
        let native = sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
        cu!(cuDeviceGetP2PAttribute(&mut atomics, native, self.device, other))?;
        Ok(PeerAccess::ByUnknownLink { has_native_atomics: atomics != 0 })
    }

    fn enable_peer(&self, peer: &DeviceInfo) -> Result<()> {
        let (mut other, _entered) = (0, self.enter()?);
        cu!(cuDeviceGet(&mut other, peer.ordinal as i32))?;
        match cu_code!(cuCtxEnablePeerAccess(primary_context(other)?, 0))? {
            CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => {}
            code => checked("cuCtxEnablePeerAccess", code)?,
        }
        // Ranks enable each other, so that device will reach this one's next arena too.
        lock(&self.reservations).readers.insert(other);
        Ok(())
    }
}
