//! A stand-in GPU for tests: the kernel's own source, built by the host's C++ compiler.

use crate::timeline::{Step, Timeline};
use msccl_base::{Address, Error, Result, cache, lock};
use msccl_devices::*;
use msccl_kernels::{Fp8Flavour, KernelSpec, Routine};
use std::process::Command;
use std::sync::{Arc, Mutex};

pub(crate) struct Emulated {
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
    device_on(Arc::default(), (warp_lanes, line_lanes), multiprocessors, fp8)
}

/// A device for one test alone, and the record of its streams.
pub(crate) fn with_timeline() -> (Device, Arc<Mutex<Timeline>>) {
    let timeline = Arc::default();
    (device_on(Arc::clone(&timeline), (32, 8), 16, Fp8Flavour::Ocp), timeline)
}

fn device_on(
    timeline: Arc<Mutex<Timeline>>,
    (warp_lanes, line_lanes): (u32, u32),
    multiprocessors: u32,
    fp8: Fp8Flavour,
) -> Device {
    let gpu_info = GpuInfo {
        multiprocessors,
        warp_lanes,
        line_lanes,
        fp8,
        overlaps_launches: false,
        arch: None,
    };
    Device::over(Arc::new(Emulated { memory: HostMemory::default(), gpu_info, timeline }))
}

impl Driver for Emulated {
    fn info(&self) -> &DeviceInfo {
        self.memory.info()
    }

    fn gpu(&self) -> Option<&dyn Gpu> {
        Some(self)
    }

    /// Like a GPU's, fresh memory is not zero; only its start is dirtied, to keep tests quick.
    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<Address> {
        let address = self.memory.allocate(bytes, kind)?;
        // SAFETY: the range is inside the new allocation.
        unsafe { std::ptr::write_bytes(address as *mut u8, 0xee, bytes.min(DIRTY_BYTES)) };
        Ok(address)
    }

    unsafe fn free(&self, address: Address, bytes: usize, kind: MemoryKind) {
        // SAFETY: as the caller promises.
        unsafe { self.memory.free(address, bytes, kind) }
    }

    unsafe fn write(&self, address: Address, data: &[u8]) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.memory.write(address, data) }
    }

    unsafe fn read(&self, address: Address, data: &mut [u8]) -> Result<()> {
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

    fn check_path(&self, _: &DeviceInfo) -> Result<PeerAccess> {
        Ok(PeerAccess::Yes(Path::IDEAL))
    }

    fn enable_peer(&self, _: &DeviceInfo) -> Result<()> {
        Ok(())
    }
}

const DIRTY_BYTES: usize = 16 << 10;

/// # Safety
/// As for [`Gpu::launch`].
unsafe fn run(step: Step) {
    if let Step::Launch { function, blocks, threads, arguments } = step {
        // SAFETY: the shim gives every routine this signature.
        unsafe {
            let routine: unsafe extern "C" fn(*const u64, u32, u32) = std::mem::transmute(function);
            routine(arguments.as_ptr(), blocks, threads);
        }
    }
}

/// A launch or a replay has ended when it returns.
impl Gpu for Emulated {
    fn gpu_info(&self) -> &GpuInfo {
        &self.gpu_info
    }

    fn compile(&self, spec: &KernelSpec) -> Result<Vec<Vec<u8>>> {
        let GpuInfo { warp_lanes, line_lanes, .. } = self.gpu_info;
        let options = format!(
            "-std=c++17 -O1 -shared -fPIC -fno-strict-aliasing -ffp-contract=off -w \
             -DSHIM_WARP_LANES={warp_lanes} -DSHIM_LINE_LANES={line_lanes}"
        );
        let source = spec.host_source();
        let library = cache::cached(&["c++", &options, &source], || {
            let folder = tempfile::tempdir().unwrap();
            let (input, output) =
                (folder.path().join("kernel.cc"), folder.path().join("kernel.so"));
            std::fs::write(&input, &source).unwrap();
            let built = Command::new("c++")
                .args(options.split(' '))
                .arg(input)
                .arg("-o")
                .arg(&output)
                .output();
            let built = built.expect("these tests need a C++ compiler");
            assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
            Ok(std::fs::read(output).unwrap())
        });
        Ok(vec![library?])
    }

    fn load(&self, images: &[Vec<u8>]) -> Result<[Handle; Routine::ALL.len()]> {
        let timeline = &mut lock(&self.timeline);
        assert!(!timeline.is_busy, "a load would wait for the running kernel");
        timeline.loads += 1;
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, &images[0]).unwrap();
        // SAFETY: the library is the kernel, and is never unloaded.
        unsafe {
            let library = Box::leak(Box::new(libloading::Library::new(file.path()).unwrap()));
            Ok(Routine::ALL.map(|it| *library.get::<usize>(it.symbol()).unwrap()))
        }
    }

    fn occupancy(&self, _: Handle, threads: u32) -> Result<u32> {
        Ok(1024 / threads)
    }

    unsafe fn launch(
        &self,
        function: Handle,
        Grid { blocks, threads, .. }: Grid,
        arguments: &[u8],
        stream: Stream,
    ) -> Result<()> {
        lock(&self.timeline).argument_bytes.push(arguments.len());
        let arguments = arguments.chunks(8).map(bytemuck::pod_read_unaligned).collect();
        let now = lock(&self.timeline)
            .enqueue(Step::Launch { function, blocks, threads, arguments }, stream);
        // SAFETY: as the caller promises.
        now.into_iter().for_each(|it| unsafe { run(it) });
        Ok(())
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
        steps.into_iter().for_each(|it| unsafe { run(it) });
        Ok(())
    }

    fn destroy_graph(&self, _: Handle) {}
}
