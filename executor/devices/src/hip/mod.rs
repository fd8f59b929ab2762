//! AMD GPUs, through the HIP runtime.
//!
//! Only calls whose meaning is the same from ROCm 5.7 to 7 are used.

/// Calls the runtime, and names the call if it fails. With `unless`, that code is no failure, and the
/// result says whether it came.
///
/// Every use passes pointers to live values, and handles that [`Driver`] and [`Gpu`] require to be
/// live; that is all that the runtime's functions ask.
macro_rules! hip {
    ($function:ident($($argument:expr),*)) => {
        hip!($function($($argument),*), unless hipSuccess).map(drop)
    };
    ($function:ident($($argument:expr),*), unless $harmless:ident) => {
        library::runtime().and_then(|runtime| {
            let name = stringify!($function);
            let function = runtime.$function.ok_or_else(|| library::lacks(name))?;
            // SAFETY: see above.
            let code = runtime.sparing_last_error(|| unsafe { function($($argument),*) });
            match code == sys::$harmless {
                false if code != sys::hipSuccess => Err(runtime.failure(name, code)),
                came => Ok(came),
            }
        })
    };
}

mod launch;
mod library;
mod paths;
mod sys;

pub use paths::{Link as AmdLink, xgmi_direct};

use crate::toolchain::{AmdGpu, Arch, Family, rocm};
use crate::{Address, Backend, DeviceInfo, Driver, Export, Gpu, GpuInfo, MemoryKind, Stream};
use crate::{Error, PeerAccess, Result};
use crate::{c_text, text};
use msccl_base::fork::Origin;
use msccl_base::lock;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use sys::{hipDeviceAttributeMultiprocessorCount, hipMemcpyDeviceToHost, hipMemcpyHostToDevice};

/// The runtime takes long to load, so it is not tried unasked where it could find no GPU. On Windows'
/// subsystem for Linux, the GPU is behind `/dev/dxg`.
pub(super) fn may_have_gpus() -> bool {
    Backend::Hip.has_kernel_driver()
        || std::path::Path::new("/dev/dxg").exists()
        || std::env::var_os("ROCM_PATH").is_some()
        || rocm::loaded_file(rocm::RUNTIME).is_some()
}

/// The release of ROCm, as major and minor.
pub(super) fn version() -> Result<(u32, u32)> {
    let mut version = 0;
    hip!(hipRuntimeGetVersion(&mut version))?;
    Ok((version as u32 / 10_000_000, version as u32 / 100_000 % 100))
}

pub(super) fn device_count() -> Result<usize> {
    let mut count = 0;
    hip!(hipGetDeviceCount(&mut count), unless hipErrorNoDevice)?;
    Ok(count as usize)
}

pub(super) fn current_ordinal() -> Result<usize> {
    let mut device = 0;
    hip!(hipGetDevice(&mut device)).map(|()| device as usize)
}

fn bus_id(device: c_int) -> Result<String> {
    text(|text, room| hip!(hipDeviceGetPCIBusId(text, room, device)))
}

/// No attribute gives this.
fn amd_gpu(device: c_int) -> Result<&'static AmdGpu> {
    let mut properties = sys::hipDeviceProp_t([0; _]);
    hip!(hipGetDeviceProperties(&mut properties, device))?;
    let name = c_text(&properties.0[sys::ARCH_NAME_OFFSET..]);
    match name.parse().map_err(Error::device)? {
        Arch::Amd(gpu) => Ok(gpu),
        Arch::Nvidia(_) => Err(Error::device(format!("{name} is not an AMD GPU"))),
    }
}

pub(super) fn open(ordinal: usize) -> Result<Arc<dyn Driver>> {
    Ok(Arc::new(Hip::open(ordinal)?))
}

struct Hip {
    device: c_int,
    gpu: &'static AmdGpu,
    info: DeviceInfo,
    gpu_info: GpuInfo,
    /// For copies, which must not queue behind a kernel that waits for a peer.
    copies: Stream,
    /// Where each allocation that `hipMalloc` made for us starts, with its end and its number.
    plain: Mutex<BTreeMap<Address, (Address, u64)>>,
    origin: Origin,
}

impl Hip {
    fn open(ordinal: usize) -> Result<Self> {
        let (device, mut units) = (ordinal as c_int, 0);
        let gpu = amd_gpu(device)?;
        let name = text(|text, room| hip!(hipDeviceGetName(text, room, device)))?;
        let identity = bus_id(device)?;
        hip!(hipDeviceGetAttribute(&mut units, hipDeviceAttributeMultiprocessorCount, device))?;
        let mut hip = Hip {
            device,
            gpu,
            info: DeviceInfo { backend: Backend::Hip, ordinal, name, identity },
            gpu_info: GpuInfo {
                // Blocks are dealt in turn to dies and shader engines, which differ in size, so one
                // can be full while others have room. A quarter is left as a margin for that.
                multiprocessors: (units as u32 * 3).div_ceil(4),
                warp_lanes: if gpu.family == Family::Rdna { 32 } else { 64 },
                line_lanes: 4,
                fp8: gpu.fp8,
                overlaps_launches: false,
                arch: Some(Arch::Amd(gpu)),
            },
            copies: Stream::DEFAULT,
            plain: Mutex::default(),
            origin: Origin::here(),
        };
        // Streams share a few hardware queues, but each priority has queues of its own.
        let (mut lowest, mut highest) = (0, 0);
        hip.within(|| hip!(hipDeviceGetStreamPriorityRange(&mut lowest, &mut highest)))?;
        hip.copies = hip.create_stream_at(highest)?;
        Ok(hip)
    }

    /// Runs calls on this device, and puts the thread's own back.
    fn within<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        crate::check_not_forked(self.origin)?;
        let own = current_ordinal()? as c_int;
        if own == self.device {
            return calls();
        }
        hip!(hipSetDevice(self.device))?;
        let outcome = calls();
        hip!(hipSetDevice(own)).and(outcome)
    }

    /// Runs calls that a graph capture in this process would otherwise forbid.
    fn beside_capture<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        crate::check_not_forked(self.origin)?;
        let mut mode = sys::hipStreamCaptureModeRelaxed;
        hip!(hipThreadExchangeStreamCaptureMode(&mut mode))?;
        let outcome = self.within(calls);
        hip!(hipThreadExchangeStreamCaptureMode(&mut mode)).and(outcome)
    }

    fn copy(&self, enqueue: impl FnOnce(sys::hipStream_t) -> Result<()>) -> Result<()> {
        let stream = self.copies.as_raw().cast();
        self.beside_capture(|| enqueue(stream).and_then(|()| hip!(hipStreamSynchronize(stream))))
    }
}

/// Ordinary memory is coarse-grained: HIP shows a peer's writes to it only between kernels. Flags
/// need fine-grained memory, and since ROCm 5.7, whose gfx942 caches even that, uncached memory.
fn polled_flags() -> Result<u32> {
    Ok(if version()? >= (5, 7) {
        sys::hipDeviceMallocUncached
    } else {
        sys::hipDeviceMallocFinegrained
    })
}

/// ROCm has two mechanisms for IPC, and a kernel driver or a container may allow only one.
fn with_ipc_advice(error: Error) -> Error {
    const MODE: &str = "HSA_ENABLE_IPC_MODE_LEGACY";
    let now = std::env::var(MODE).map_or("unset".into(), |it| format!("`{it}`"));
    Error::device(format!(
        "{error}; the kernel's driver may need ROCm's other kind of IPC ({MODE} is {now}; 0 selects \
         dma-buf and 1 the legacy kind), and memory of the virtual memory calls, such as PyTorch's \
         expandable segments, has no IPC handle"
    ))
}

impl Driver for Hip {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn gpu(&self) -> Option<&dyn Gpu> {
        Some(self)
    }

    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<Address> {
        // Unless it is coherent, a running kernel may never see the host's abort.
        const HOST: u32 =
            sys::hipHostMallocPortable | sys::hipHostMallocMapped | sys::hipHostMallocCoherent;
        let (mut memory, polled) = (null_mut(), polled_flags()?);
        self.beside_capture(|| match kind {
            MemoryKind::Private | MemoryKind::Shared => hip!(hipMalloc(&mut memory, bytes)),
            MemoryKind::Polled => hip!(hipExtMallocWithFlags(&mut memory, bytes, polled)),
            MemoryKind::Fabric => Err(Error::device("HIP has no fabric handles")),
            MemoryKind::Host => hip!(hipHostMalloc(&mut memory, bytes, HOST)),
        })?;
        if memory.is_null() {
            return Err(Error::device(format!("HIP gave no memory for {bytes} bytes ({kind:?})")));
        }
        let address = memory as Address;
        if matches!(kind, MemoryKind::Private | MemoryKind::Shared) {
            static NUMBERS: AtomicU64 = AtomicU64::new(1);
            let entry = (address + bytes as u64, NUMBERS.fetch_add(1, Relaxed));
            lock(&self.plain).insert(address, entry);
        }
        Ok(address)
    }

    unsafe fn free(&self, address: Address, _: usize, kind: MemoryKind) {
        if !self.origin.is_inherited() {
            lock(&self.plain).remove(&address);
        }
        let _ = self.beside_capture(|| match kind {
            MemoryKind::Host => hip!(hipHostFree(address as _)),
            _ => hip!(hipFree(address as _)),
        });
    }

    unsafe fn write(&self, address: Address, data: &[u8]) -> Result<()> {
        let (to, from) = (address as _, data.as_ptr().cast());
        self.copy(|on| hip!(hipMemcpyAsync(to, from, data.len(), hipMemcpyHostToDevice, on)))
    }

    unsafe fn read(&self, address: Address, data: &mut [u8]) -> Result<()> {
        let (to, from) = (data.as_mut_ptr().cast(), address as _);
        self.copy(|on| hip!(hipMemcpyAsync(to, from, data.len(), hipMemcpyDeviceToHost, on)))
    }

    unsafe fn zero_fresh(&self, address: Address, bytes: usize) -> Result<()> {
        self.copy(|on| hip!(hipMemsetAsync(address as _, 0, bytes, on)))
    }

    fn export(&self, address: Address) -> Result<Export> {
        let (mut base, mut bytes) = (null_mut(), 0);
        let mut handle = sys::hipIpcMemHandle_t { reserved: [0; 64] };
        self.beside_capture(|| {
            hip!(hipMemGetAddressRange(&mut base, &mut bytes, address as _))?;
            hip!(hipIpcGetMemHandle(&mut handle, base)).map_err(with_ipc_advice)
        })?;
        let handle = bytemuck::bytes_of(&handle.reserved).to_vec();
        Ok(Export { handle, base: base as Address, bytes: bytes as u64 })
    }

    fn import(&self, export: &Export) -> Result<Address> {
        let reserved = bytemuck::try_pod_read_unaligned(&export.handle).map_err(Error::remote)?;
        let (handle, mut memory) = (sys::hipIpcMemHandle_t { reserved }, null_mut());
        // The flags must be `hipIpcMemLazyEnablePeerAccess`, which was 0 and has become 1.
        let mut open = |flags| hip!(hipIpcOpenMemHandle(&mut memory, handle, flags));
        self.beside_capture(|| {
            open(1).or_else(|error| open(0).map_err(|_| with_ipc_advice(error)))
        })?;
        Ok(memory as Address)
    }

    unsafe fn unimport(&self, address: Address, _: u64) {
        let _ = self.beside_capture(|| hip!(hipIpcCloseMemHandle(address as _)));
    }

    /// Registered memory is fine-grained unless it is asked not to be.
    unsafe fn pin(&self, address: Address, bytes: usize) -> Result<Address> {
        let flags = sys::hipHostRegisterPortable | sys::hipHostRegisterMapped;
        let mut on_device = null_mut();
        self.beside_capture(|| {
            hip!(hipHostRegister(address as _, bytes, flags))?;
            hip!(hipHostGetDevicePointer(&mut on_device, address as _, 0))
                .inspect_err(|_| _ = hip!(hipHostUnregister(address as _)))
        })?;
        Ok(on_device as Address)
    }

    unsafe fn unpin(&self, address: Address) {
        let _ = self.beside_capture(|| hip!(hipHostUnregister(address as _)));
    }

    /// Only our own allocations are known to be plain. HIP's attributes do not tell an application's
    /// `hipMalloc` from its pools and mappings in every release, and peer access covers neither.
    fn plain_allocation(&self, address: Address) -> Option<u64> {
        let plain = lock(&self.plain);
        let (_, &(end, number)) = plain.range(..=address).next_back()?;
        (address < end).then_some(number)
    }

    fn check_path(&self, peer: &DeviceInfo) -> Result<PeerAccess> {
        self.access_to(peer)
    }

    fn enable_peer(&self, peer: &DeviceInfo) -> Result<()> {
        let other = peer.ordinal as c_int;
        self.beside_capture(|| {
            hip!(hipDeviceEnablePeerAccess(other, 0), unless hipErrorPeerAccessAlreadyEnabled)
                .map(drop)
        })
    }
}
