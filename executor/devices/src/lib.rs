//! One interface to CUDA, HIP and the CPU: devices, memory, IPC handles, streams, graphs, and the compiling
//! and launching of kernels.
//!
//! The drivers and their compilers are loaded at run time, so one build serves machines with either maker's
//! GPUs or with none. All calls of a driver are in this crate, behind types that own what they allocate. It
//! knows nothing of communicators or schedules.

#![allow(unsafe_code)]
#![deny(clippy::print_stdout, clippy::print_stderr, clippy::exit)]

mod buffer;
mod cuda;
mod descriptors;
mod hip;
mod holds;
mod host_memory;
mod internals;
mod modules;
mod registration;
mod stream;
pub mod toolchain;

pub use buffer::{Buffer, Import};
pub use hip::{AmdLink, xgmi_direct};
pub use holds::Holder;
pub use host_memory::HostMemory;
pub use internals::{BufferInternals, DeviceInternals};
pub use modules::{Modules, Obstacle};
pub use registration::{Exposure, Registered, Registration};
pub use stream::{Event, Graph, OwnedStream, Stream};

use msccl_base::fork::{Origin, PerProcess};
use msccl_base::{Address, Error, Result, lock};
use msccl_kernels::{Fp8Flavour, KernelSpec, Routine, THREAD_COUNTS};
use serde::{Deserialize, Serialize};
use std::ffi::{CStr, c_char};
use std::fmt;
use std::sync::{Arc, Mutex};
use toolchain::Arch;

/// The kinds of device that calls can run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
#[warn(missing_docs)]
pub enum Backend {
    /// The host's own processor. It needs no driver, and gives the same bits as a GPU.
    Cpu,
    /// NVIDIA GPUs, through the CUDA driver.
    Cuda,
    /// AMD GPUs, through the HIP runtime.
    Hip,
}

#[warn(missing_docs)]
impl Backend {
    /// The first back end that has a GPU, or else the CPU.
    pub fn detect() -> Backend {
        let has_gpu = |backend: &Backend| backend.device_count().is_ok_and(|count| count > 0);
        let hip = std::iter::once(Backend::Hip).filter(|_| hip::may_have_gpus());
        std::iter::once(Backend::Cuda).chain(hip).find(has_gpu).unwrap_or(Backend::Cpu)
    }

    /// Whether the maker's driver is in the system's kernel, whatever libraries are installed.
    #[doc(hidden)]
    pub fn has_kernel_driver(self) -> bool {
        match self {
            Backend::Cpu => false,
            Backend::Cuda => std::path::Path::new("/dev/nvidiactl").exists(),
            Backend::Hip => std::path::Path::new("/dev/kfd").exists(),
        }
    }

    /// How many devices of this kind the process can see. The CPU counts as one.
    pub fn device_count(self) -> Result<usize> {
        match self {
            Backend::Cpu => Ok(1),
            Backend::Cuda => cuda::device_count(),
            Backend::Hip => hip::device_count(),
        }
    }

    /// The release of CUDA that NVIDIA's driver serves, or that of the HIP runtime.
    #[doc(hidden)]
    pub fn driver_version(self) -> Result<String> {
        let (platform, (major, minor)) = match self {
            Backend::Cpu => return Err(Error::argument("the CPU has no driver")),
            Backend::Cuda => ("CUDA", cuda::version()?),
            Backend::Hip => ("HIP", hip::version()?),
        };
        Ok(format!("{platform} {major}.{minor}"))
    }

    /// The device that the calling thread has selected through the vendor's runtime.
    pub fn current_device(self) -> Result<Device> {
        let ordinal = match self {
            Backend::Cpu => 0,
            Backend::Cuda => cuda::current_ordinal()?,
            Backend::Hip => hip::current_ordinal()?,
        };
        Device::open(self, ordinal)
    }
}

/// A GPU's driver cannot serve a forked child, whose calls might even harm the parent.
fn check_not_forked(opened_in: Origin) -> Result<()> {
    match opened_in.is_inherited() {
        true => Err(Error::usage("a forked child cannot use its parent's GPU")),
        false => Ok(()),
    }
}

fn c_text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
}

/// What a driver writes into a buffer of the given size.
fn text(fill: impl FnOnce(*mut c_char, i32) -> Result<()>) -> Result<String> {
    let mut bytes = [0u8; 256];
    fill(bytes.as_mut_ptr().cast(), bytes.len() as i32 - 1).map(|()| c_text(&bytes))
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Backend::Cpu => "cpu",
            Backend::Cuda => "cuda",
            Backend::Hip => "hip",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceInfo {
    pub backend: Backend,
    pub ordinal: usize,
    pub name: String,
    /// The same for one GPU in every process of a host.
    pub identity: String,
}

/// What a driver says of another device of its host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerAccess {
    Yes(Path),
    /// The device is reached, but the driver does not say by what link, so lines may not arrive whole.
    /// Without native atomics the link is not NVLink; with them it may still be PCIe.
    ByUnknownLink {
        has_native_atomics: bool,
    },
    /// The device is hidden from this process. If its memory can be imported, at least this holds.
    Unknown(Path),
    No,
}

/// What holds between a device and the memory of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Path {
    /// LL128's lines arrive whole.
    pub whole_lines: bool,
    /// Release and acquire order accesses to users' buffers too, as the direct form needs.
    pub coherent: bool,
}

impl Path {
    pub const IDEAL: Path = Path { whole_lines: true, coherent: true };
}

#[derive(Clone, Debug)]
pub struct GpuInfo {
    pub multiprocessors: u32,
    pub warp_lanes: u32,
    /// See `LINE_LANES` in the kernel.
    pub line_lanes: u32,
    pub fp8: Fp8Flavour,
    /// Whether a launch can start before the stream's previous one has ended. Such a GPU has the rest of [`LaunchShape`] too.
    pub overlaps_launches: bool,
    /// `None` for a stand-in.
    pub arch: Option<Arch>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    /// Other processes need not map it.
    Private,
    Shared,
    /// Shared, and written by peers while a kernel polls it.
    Polled,
    /// Polled, and exported by a fabric handle, which the other hosts of an NVLink domain can import too.
    Fabric,
    /// The host and the device both use it, at one address.
    Host,
}

/// What another process needs to map an allocation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Export {
    /// At most 64 bytes, but for memory of [`MemoryKind::Fabric`].
    pub handle: Vec<u8>,
    /// Where the allocation starts for its owner.
    pub base: Address,
    pub bytes: u64,
}

/// One device. Every method may be called from any thread, and leaves the thread's device as it was.
pub trait Driver: Send + Sync {
    fn info(&self) -> &DeviceInfo;
    /// `None` on the CPU, where the calling thread interprets plans itself.
    fn gpu(&self) -> Option<&dyn Gpu>;

    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<Address>;
    /// # Safety
    /// The arguments are those of a live allocation that nothing uses any more.
    unsafe fn free(&self, address: Address, bytes: usize, kind: MemoryKind);
    /// Like the two after it, this ends before it returns, waits for none of the user's streams, and
    /// may be called during a graph capture.
    ///
    /// # Safety
    /// The range lies in a live allocation.
    unsafe fn write(&self, address: Address, data: &[u8]) -> Result<()>;
    /// # Safety
    /// As for `write`.
    unsafe fn read(&self, address: Address, data: &mut [u8]) -> Result<()>;
    /// Zeroes memory that has not been used since it was allocated.
    ///
    /// # Safety
    /// As for `write`.
    unsafe fn zero_fresh(&self, address: Address, bytes: usize) -> Result<()>;

    /// Of the allocation that holds `address`.
    fn export(&self, address: Address) -> Result<Export>;
    /// Gives the address of the export's `base` in this process.
    fn import(&self, export: &Export) -> Result<Address>;
    /// # Safety
    /// The arguments are those of a live import that nothing uses any more.
    unsafe fn unimport(&self, address: Address, bytes: u64);
    /// No further process will import the allocation, so what lets one do so is closed.
    fn end_export(&self, _address: Address) {}
    /// Whether [`MemoryKind::Polled`] memory can be released. It is then also safe to free it while
    /// another process has it mapped.
    fn releases_pages(&self) -> bool {
        false
    }
    /// Gives back the pages of a polled allocation or its import, and keeps its addresses. It does
    /// nothing unless `releases_pages`.
    ///
    /// # Safety
    /// The arguments are those of a live one that nothing uses until it is restored.
    unsafe fn release(&self, _address: Address, _bytes: usize) -> Result<()> {
        Ok(())
    }
    /// Puts fresh pages at a released address: those of `export`, if it is an import.
    fn restore(&self, _address: Address, _export: Option<&Export>) -> Result<()> {
        Ok(())
    }
    /// Lets this process's GPUs use host memory that is mapped here, and gives their address for it.
    ///
    /// # Safety
    /// The range stays mapped until it is unpinned.
    unsafe fn pin(&self, address: Address, _bytes: usize) -> Result<Address> {
        Ok(address)
    }
    /// # Safety
    /// `address` was pinned, and nothing uses the memory any more.
    unsafe fn unpin(&self, _address: Address) {}
    /// A number for the allocation that holds `address`, which no other one of this process ever has.
    /// `None` unless it is known to be ordinary memory of this device, which peer access and
    /// [`Driver::export`] cover. That of a pool, or of the virtual memory calls, is not.
    fn plain_allocation(&self, _address: Address) -> Option<u64> {
        None
    }
    /// Fails, with the reason, unless a NIC can write this device's [`MemoryKind::Shared`] memory so that a running
    /// kernel sees the bytes once it sees a later flag in host memory.
    fn check_gpu_direct(&self) -> Result<()> {
        Err(Error::device("msccl has GPUDirect only for NVIDIA's GPUs"))
    }
    /// Runs `work` with this device as the thread's own, for a library that calls the driver by itself.
    fn as_current(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        work()
    }
    fn check_path(&self, peer: &DeviceInfo) -> Result<PeerAccess>;
    /// Lets this device reach the memory of another one that this process has opened.
    fn enable_peer(&self, peer: &DeviceInfo) -> Result<()>;
}

/// A driver's name for a function, an event or a graph.
pub type Handle = usize;

#[derive(Clone, Copy, Debug)]
pub struct LaunchShape {
    pub blocks: u32,
    pub threads: u32,
    /// So many blocks at a time go on neighbouring multiprocessors. It divides `blocks`.
    pub cluster: u32,
    /// See [`GpuInfo::overlaps_launches`].
    pub starts_early: bool,
    /// It runs in the memory synchronisation domain for remote writes, so that the fences of the application's
    /// kernels do not wait for its traffic.
    pub is_remote: bool,
    /// An event to record once all blocks have started, or where the driver cannot tell that, once they have ended.
    pub started: Option<Handle>,
}

impl LaunchShape {
    /// It asks for nothing that only some GPUs have.
    pub fn plain(blocks: u32, threads: u32) -> Self {
        LaunchShape {
            blocks,
            threads,
            cluster: 1,
            starts_early: false,
            is_remote: false,
            started: None,
        }
    }
}

/// A [`Stream`] or [`Handle`] given to these must be a live one of this device.
pub trait Gpu {
    fn gpu_info(&self) -> &GpuInfo;
    /// Gives an image of each of [`Routine::ALL`], from the disk cache if they are there.
    fn compile(&self, spec: &KernelSpec) -> Result<Vec<Vec<u8>>>;
    /// Takes what `compile` gave. It may wait for every kernel that is running on the device.
    fn load(&self, images: &[Vec<u8>]) -> Result<[Handle; Routine::ALL.len()]>;
    /// Blocks that one multiprocessor can hold.
    fn occupancy(&self, function: Handle, threads: u32) -> Result<u32>;
    /// # Safety
    /// `arguments` is the function's one parameter, and the memory that it names outlives the launch.
    unsafe fn launch(
        &self,
        function: Handle,
        shape: LaunchShape,
        arguments: &[u8],
        stream: Stream,
    ) -> Result<()>;

    fn create_stream(&self) -> Result<Stream>;
    fn synchronize(&self, stream: Stream) -> Result<()>;

    fn create_event(&self, timed: bool) -> Result<Handle>;
    fn destroy_event(&self, event: Handle);
    fn record(&self, event: Handle, stream: Stream) -> Result<()>;
    fn wait_for(&self, event: Handle, stream: Stream) -> Result<()>;
    fn synchronize_event(&self, event: Handle) -> Result<()>;
    /// Whether the work before the event has yet to end.
    fn is_pending(&self, event: Handle) -> bool;
    fn elapsed_ms(&self, start: Handle, end: Handle) -> Result<f32>;

    /// The number of the capture that `stream` is in, if any.
    fn capture_id(&self, stream: Stream) -> Result<Option<u64>>;
    /// During a capture: what follows on `stream` waits in each replay for the event as it is then.
    fn wait_in_graph(&self, event: Handle, stream: Stream) -> Result<()>;
    /// During a capture: each replay records the event after the work so far on `stream`. An
    /// `earlier` record of this capture is moved there, since every node adds to a replay's cost.
    fn record_in_graph(
        &self,
        event: Handle,
        stream: Stream,
        earlier: Option<RecordNode>,
    ) -> Result<RecordNode>;
    /// During a capture: `value` lives as long as the graph or any copy or replay of it. It is dropped
    /// on a thread of the driver's, and must then neither wait nor call the driver.
    fn keep_with_graph(&self, _stream: Stream, _value: Box<dyn Send>) -> Result<()> {
        Err(Error::device("this driver's graphs can own nothing"))
    }
    /// During a capture: `work` runs at the start of each replay, and no launch waits for it. It runs on a thread of
    /// the driver's, and must neither wait nor call the driver.
    fn run_with_replays(&self, _stream: Stream, _work: Box<dyn Fn() + Send + Sync>) -> Result<()> {
        Err(Error::device("this driver's graphs can call nothing"))
    }
    fn begin_capture(&self, stream: Stream) -> Result<()>;
    /// Gives the graph, ready to launch.
    fn end_capture(&self, stream: Stream) -> Result<Handle>;
    fn launch_graph(&self, graph: Handle, stream: Stream) -> Result<()>;
    fn destroy_graph(&self, graph: Handle);
}

/// A graph's node that records an event, and the nodes that it follows.
#[derive(Clone, Debug)]
pub struct RecordNode {
    pub node: Handle,
    pub after: Vec<Handle>,
}

/// A loaded routine.
#[derive(Clone, Copy, Debug)]
pub struct Function {
    pub handle: Handle,
    /// Blocks that the whole GPU can hold, for each of [`THREAD_COUNTS`].
    pub resident: [u32; THREAD_COUNTS.len()],
}

/// Indexed by [`Routine`].
pub type Module = [Function; Routine::ALL.len()];

/// A GPU, or the CPU. Clones are the same device.
#[derive(Clone)]
#[warn(missing_docs)]
pub struct Device {
    driver: Arc<dyn Driver>,
    modules: Arc<modules::Table>,
    holders: Arc<holds::Holders>,
    spare_streams: Arc<Mutex<Vec<stream::Spare>>>,
}

#[warn(missing_docs)]
impl Device {
    /// Opens the back end's device with this number, counted as `cudaSetDevice` and `hipSetDevice` count.
    pub fn open(backend: Backend, ordinal: usize) -> Result<Device> {
        static OPENED: PerProcess<Mutex<Vec<Device>>> = PerProcess::new();
        let mut opened = lock(OPENED.get());
        if let Some(device) =
            opened.iter().find(|it| (it.backend(), it.ordinal()) == (backend, ordinal))
        {
            return Ok(device.clone());
        }
        let count = backend.device_count()?;
        if ordinal >= count {
            return Err(Error::argument(format!(
                "there is no {backend} device {ordinal}; {count} found"
            )));
        }
        let device = Device::over(match backend {
            Backend::Cpu => Arc::new(host_memory::HostMemory::default()),
            Backend::Cuda => Arc::new(cuda::Cuda::open(ordinal)?),
            Backend::Hip => hip::open(ordinal)?,
        });
        opened.push(device.clone());
        Ok(device)
    }

    /// The kind of device that it is.
    pub fn backend(&self) -> Backend {
        self.driver.info().backend
    }

    /// The number that it was opened by.
    pub fn ordinal(&self) -> usize {
        self.driver.info().ordinal
    }

    /// Its name for people, which for a GPU is its model.
    pub fn name(&self) -> &str {
        &self.driver.info().name
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} device {} ({})", self.backend(), self.ordinal(), self.name())
    }
}
