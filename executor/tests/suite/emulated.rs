//! A stand-in GPU for tests: the kernel's own source, built by the host's C++ compiler.

// The path holds also where another test includes this file.
#[path = "shim.rs"]
pub(crate) mod shim;

use crate::timeline::{Step, Timeline};
use msccl_base::{Address, Error, Result, lock};
use msccl_devices::*;
use msccl_kernels::{Fp8Flavour, KernelSpec, Routine};
use std::ops::Range;
use std::sync::{Arc, Mutex};

/// Follows all that touches one device's memory.
pub(crate) trait Monitor: Send + Sync {
    fn allocated(&self, memory: Range<Address>, kind: MemoryKind);
    fn freed(&self, memory: Range<Address>);
    fn host_writes(&self, memory: Range<Address>);
    fn host_reads(&self, memory: Range<Address>);
    fn run(&self, launch: shim::Launch);
}

pub(crate) struct Emulated {
    pub info: DeviceInfo,
    /// Whether ranks on other devices may use its buffers where they are.
    pub is_reachable: bool,
    /// Whether LL128's lines arrive whole in its own memory, and in that of other devices.
    pub has_whole_lines: [bool; 2],
    /// Gives each launch the seed of its random delays.
    pub delays: Mutex<fastrand::Rng>,
    pub monitor: Option<Box<dyn Monitor>>,
    memory: HostMemory,
    gpu_info: GpuInfo,
    timeline: Arc<Mutex<Timeline>>,
}

/// A device with room for few blocks, which keeps the fibres few.
pub(crate) fn device(
    warp_lanes: u32,
    line_lanes: u32,
    multiprocessors: u32,
    fp8: Fp8Flavour,
) -> Device {
    Device::over(Arc::new(Emulated::new(warp_lanes, line_lanes, multiprocessors, fp8)))
}

/// A device for one test alone, and the record of its streams.
pub(crate) fn with_timeline() -> (Device, Arc<Mutex<Timeline>>) {
    let emulated = Emulated::new(32, 8, 16, Fp8Flavour::Ocp);
    let timeline = Arc::clone(&emulated.timeline);
    (Device::over(Arc::new(emulated)), timeline)
}

impl Emulated {
    pub fn new(warp_lanes: u32, line_lanes: u32, multiprocessors: u32, fp8: Fp8Flavour) -> Self {
        let gpu_info = GpuInfo {
            multiprocessors,
            warp_lanes,
            line_lanes,
            fp8,
            overlaps_launches: false,
            arch: None,
        };
        let memory = HostMemory::default();
        Emulated {
            info: memory.info().clone(),
            is_reachable: false,
            has_whole_lines: [true; 2],
            delays: Mutex::new(fastrand::Rng::with_seed(0)),
            monitor: None,
            memory,
            gpu_info,
            timeline: Arc::default(),
        }
    }

    /// # Safety
    /// As for [`Gpu::launch`].
    unsafe fn run(&self, step: Step) {
        let Step::Launch { function, blocks, threads, arguments } = step else { return };
        let seed = lock(&self.delays).u64(1..);
        // SAFETY: as the caller promises.
        let launch = unsafe { shim::Launch::new(function, (blocks, threads), arguments, seed) };
        match &self.monitor {
            Some(monitor) => monitor.run(launch),
            None => launch.run(None),
        }
    }
}

fn range(address: Address, bytes: usize) -> Range<Address> {
    address..address + bytes as u64
}

impl Driver for Emulated {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn gpu(&self) -> Option<&dyn Gpu> {
        Some(self)
    }

    /// Like a GPU's, fresh memory is not zero; only its start is dirtied, to keep tests quick.
    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<Address> {
        let address = self.memory.allocate(bytes, kind)?;
        // SAFETY: the range is inside the new allocation.
        unsafe { std::ptr::write_bytes(address as *mut u8, 0xee, bytes.min(DIRTY_BYTES)) };
        self.monitor.iter().for_each(|it| it.allocated(range(address, bytes), kind));
        Ok(address)
    }

    unsafe fn free(&self, address: Address, bytes: usize, kind: MemoryKind) {
        self.monitor.iter().for_each(|it| it.freed(range(address, bytes)));
        // SAFETY: as the caller promises.
        unsafe { self.memory.free(address, bytes, kind) }
    }

    unsafe fn write(&self, address: Address, data: &[u8]) -> Result<()> {
        self.monitor.iter().for_each(|it| it.host_writes(range(address, data.len())));
        // SAFETY: as the caller promises.
        unsafe { self.memory.write(address, data) }
    }

    unsafe fn read(&self, address: Address, data: &mut [u8]) -> Result<()> {
        self.monitor.iter().for_each(|it| it.host_reads(range(address, data.len())));
        // SAFETY: as the caller promises.
        unsafe { self.memory.read(address, data) }
    }

    unsafe fn zero_fresh(&self, address: Address, bytes: usize) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.memory.write(address, &vec![0; bytes.min(DIRTY_BYTES)]) }
    }

    fn export(&self, address: Address) -> Result<Export> {
        self.memory.export(address)
    }

    fn import(&self, export: &Export) -> Result<Address> {
        self.memory.import(export)
    }

    unsafe fn unimport(&self, address: Address, bytes: u64) {
        // SAFETY: as the caller promises.
        unsafe { self.memory.unimport(address, bytes) }
    }

    /// The number serves only to export memory to other processes, which such a device does not meet.
    fn plain_allocation(&self, address: Address) -> Option<u64> {
        self.is_reachable.then_some(address)
    }

    fn check_path(&self, peer: &DeviceInfo) -> Result<PeerAccess> {
        let whole_lines = self.has_whole_lines[usize::from(peer.identity != self.info.identity)];
        Ok(PeerAccess::Yes(Path { whole_lines, coherent: true }))
    }

    fn enable_peer(&self, _: &DeviceInfo) -> Result<()> {
        Ok(())
    }
}

const DIRTY_BYTES: usize = 16 << 10;

/// A launch or a replay has ended when it returns.
impl Gpu for Emulated {
    fn gpu_info(&self) -> &GpuInfo {
        &self.gpu_info
    }

    fn compile(&self, spec: &KernelSpec) -> Result<Vec<Vec<u8>>> {
        Ok(vec![shim::compile(spec, &self.gpu_info)])
    }

    fn load(&self, images: &[Vec<u8>]) -> Result<[Handle; Routine::ALL.len()]> {
        let timeline = &mut lock(&self.timeline);
        assert!(!timeline.is_busy, "a load would wait for the running kernel");
        timeline.loads += 1;
        Ok(shim::load(&images[0]))
    }

    fn occupancy(&self, _: Handle, threads: u32) -> Result<u32> {
        Ok(1024 / threads)
    }

    unsafe fn launch(
        &self,
        function: Handle,
        LaunchShape { blocks, threads, started, .. }: LaunchShape,
        arguments: &[u8],
        stream: Stream,
    ) -> Result<()> {
        lock(&self.timeline).argument_bytes.push(arguments.len());
        let arguments = arguments.chunks(8).map(bytemuck::pod_read_unaligned).collect();
        let now = lock(&self.timeline)
            .enqueue(Step::Launch { function, blocks, threads, arguments }, stream);
        // SAFETY: as the caller promises.
        now.into_iter().for_each(|it| unsafe { self.run(it) });
        started.map_or(Ok(()), |event| self.record(event, stream))
    }

    fn create_stream(&self) -> Result<Stream> {
        // SAFETY: to this device, any number is a stream.
        Ok(unsafe { Stream::from_raw(lock(&self.timeline).new_handle() as *mut _) })
    }

    fn synchronize(&self, _: Stream) -> Result<()> {
        Ok(())
    }

    fn create_event(&self, _: bool) -> Result<Handle> {
        Ok(lock(&self.timeline).new_handle())
    }

    fn destroy_event(&self, _: Handle) {}

    fn record(&self, event: Handle, stream: Stream) -> Result<()> {
        lock(&self.timeline).record(event, stream);
        Ok(())
    }

    fn wait_for(&self, event: Handle, stream: Stream) -> Result<()> {
        lock(&self.timeline).wait_for(event, stream);
        Ok(())
    }

    fn synchronize_event(&self, _: Handle) -> Result<()> {
        Ok(())
    }

    fn is_pending(&self, _: Handle) -> bool {
        lock(&self.timeline).is_busy
    }

    fn elapsed_ms(&self, _: Handle, _: Handle) -> Result<f32> {
        Err(Error::usage("the stand-in GPU has no clock"))
    }

    fn capture_id(&self, stream: Stream) -> Result<Option<u64>> {
        Ok(lock(&self.timeline).capture_id(stream).map(|it| it as u64))
    }

    fn wait_in_graph(&self, event: Handle, stream: Stream) -> Result<()> {
        assert!(lock(&self.timeline).enqueue(Step::Wait(event), stream).is_none(), "no capture");
        Ok(())
    }

    fn record_in_graph(
        &self,
        event: Handle,
        stream: Stream,
        earlier: Option<RecordNode>,
    ) -> Result<RecordNode> {
        Ok(lock(&self.timeline).record_in_graph(event, stream, earlier))
    }

    fn begin_capture(&self, stream: Stream) -> Result<()> {
        lock(&self.timeline).begin_capture(stream);
        Ok(())
    }

    fn end_capture(&self, stream: Stream) -> Result<Handle> {
        Ok(lock(&self.timeline).end_capture(stream))
    }

    fn launch_graph(&self, graph: Handle, stream: Stream) -> Result<()> {
        let steps = lock(&self.timeline).replay(graph, stream);
        // SAFETY: `Graph::launch` asks that of its caller.
        steps.into_iter().for_each(|it| unsafe { self.run(it) });
        Ok(())
    }

    fn destroy_graph(&self, _: Handle) {}
}
