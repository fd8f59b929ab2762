//! Modules, launches, streams, events and graphs on NVIDIA GPUs.

use super::{Cuda, attribute};
use crate::toolchain::Compiler;
use crate::{Error, Result};
use crate::{Gpu, GpuInfo, Handle, LaunchShape, RecordNode, Stream};
use cudarc::driver::sys;
use msccl_kernels::{KernelSpec, Routine};
use std::ffi::{CString, c_void};
use std::ptr::{null, null_mut};

/// Shared memory is set aside for this many blocks: as many of 128 threads as have registers.
const BLOCKS_PER_MULTIPROCESSOR: u64 = 8;

type Functions = [sys::CUfunction; Routine::ALL.len()];

/// What a routine's handle points to. Like its module, it is never freed.
#[derive(Clone, Copy)]
struct Padded {
    function: sys::CUfunction,
    /// The shared memory that each launch asks for beyond the routine's own.
    unused_bytes: u32,
}

fn padded(routine: Handle) -> Padded {
    // SAFETY: every routine's handle comes from `share_one_carveout`.
    unsafe { *(routine as *const Padded) }
}

fn raw(stream: Stream) -> sys::CUstream {
    stream.as_raw().cast()
}

/// Those that the launch needs come first, and are counted.
fn attributes(shape: LaunchShape) -> ([sys::CUlaunchAttribute; 4], u32) {
    use sys::{CUlaunchAttributeID::*, CUlaunchAttributeValue as Value};
    let mut cluster = Value { pad: [0; 64] };
    (cluster.clusterDim.x, cluster.clusterDim.y, cluster.clusterDim.z) = (shape.cluster, 1, 1);
    let early = Value { programmaticStreamSerializationAllowed: 1 };
    let remote =
        Value { memSyncDomain: sys::CUlaunchMemSyncDomain::CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE };
    let mut started = Value { pad: [0; 64] };
    started.launchCompletionEvent.event = shape.started.unwrap_or(0) as _;
    let mut all = [
        (shape.started.is_some(), CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT, started),
        (shape.starts_early, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, early),
        (shape.is_remote, CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN, remote),
        (shape.cluster > 1, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, cluster),
    ];
    all.sort_by_key(|it| !it.0);
    let count = all.iter().filter(|it| it.0).count() as u32;
    (all.map(|(_, id, value)| sys::CUlaunchAttribute { id, pad: [0; 4], value }), count)
}

impl Cuda {
    fn within<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        let _entered = self.enter()?;
        calls()
    }

    /// Left alone, the driver splits a multiprocessor's memory between cache and shared memory to
    /// suit each launch. A launch that wants another split waits for an idle multiprocessor and holds
    /// up all launches behind it, among them one that the running blocks may be waiting for. So all
    /// routines ask for the same split, and for equally much shared memory, which it still depends on.
    fn share_one_carveout(&self, functions: Functions) -> Result<[Handle; Routine::ALL.len()]> {
        use sys::{CUdevice_attribute::*, CUfunction_attribute::*};
        let mut used = functions.map(|_| 0);
        for (used, function) in used.iter_mut().zip(functions) {
            cu!(cuFuncGetAttribute(used, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))?;
        }
        let most = used.into_iter().max().unwrap_or(0);
        let of_device = |name| attribute(self.device, name).map(u64::from);
        let block = most as u64 + of_device(CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK)?;
        let all = of_device(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?;
        let percent = (100 * BLOCKS_PER_MULTIPROCESSOR * block).div_ceil(all).min(100) as i32;
        let carveout = CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
        functions.iter().try_for_each(|&it| cu!(cuFuncSetAttribute(it, carveout, percent)))?;
        Ok(std::array::from_fn(|at| {
            let padded = Padded { function: functions[at], unused_bytes: (most - used[at]) as u32 };
            Box::into_raw(Box::new(padded)) as Handle
        }))
    }
}

/// The graph into which `stream` is being captured. The device's context must be current.
fn captured_graph(stream: Stream) -> Result<sys::CUgraph> {
    let (mut status, mut graph) =
        (sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, null_mut());
    cu!(cuStreamGetCaptureInfo_v3(
        raw(stream),
        &mut status,
        null_mut(),
        &mut graph,
        null_mut(),
        null_mut(),
        null_mut()
    ))
    .map(|()| graph)
}

impl Gpu for Cuda {
    fn gpu_info(&self) -> &GpuInfo {
        &self.gpu_info
    }

    fn compile(&self, spec: &KernelSpec) -> Result<Vec<Vec<u8>>> {
        Compiler::for_this_driver(self.arch)?.images(spec)
    }

    fn load(&self, images: &[Vec<u8>]) -> Result<[Handle; Routine::ALL.len()]> {
        self.beside_capture(|| {
            let mut functions = Routine::ALL.map(|_| null_mut());
            for ((function, routine), image) in functions.iter_mut().zip(Routine::ALL).zip(images) {
                let mut module = null_mut();
                let symbol = CString::new(routine.symbol()).map_err(Error::device)?;
                cu!(cuModuleLoadData(&mut module, image.as_ptr().cast()))?;
                cu!(cuModuleGetFunction(function, module, symbol.as_ptr()))?;
            }
            self.share_one_carveout(functions)
        })
    }

    fn occupancy(&self, function: Handle, threads: u32) -> Result<u32> {
        let (mut blocks, Padded { function, unused_bytes }) = (0, padded(function));
        self.within(|| {
            cu!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
                &mut blocks,
                function,
                threads as i32,
                unused_bytes as usize
            ))
        })?;
        Ok(blocks as u32)
    }

    unsafe fn launch(
        &self,
        function: Handle,
        shape: LaunchShape,
        arguments: &[u8],
        stream: Stream,
    ) -> Result<()> {
        let Padded { function, unused_bytes } = padded(function);
        let (mut attributes, count) = attributes(shape);
        let config = sys::CUlaunchConfig {
            gridDimX: shape.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: shape.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: unused_bytes,
            hStream: raw(stream),
            attrs: attributes.as_mut_ptr(),
            numAttrs: count,
        };
        let mut parameters = [arguments.as_ptr().cast_mut().cast()];
        self.within(|| {
            cu!(cuLaunchKernelEx(&config, function, parameters.as_mut_ptr(), null_mut()))
        })
    }

    fn create_stream(&self) -> Result<Stream> {
        let mut stream = null_mut();
        self.within(|| {
            cu!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))
        })?;
        // SAFETY: the caller owns the new stream.
        Ok(unsafe { Stream::from_raw(stream.cast()) })
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        self.within(|| cu!(cuStreamSynchronize(raw(stream))))
    }

    fn create_event(&self, timed: bool) -> Result<Handle> {
        let flags = if timed { 0 } else { sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32 };
        let mut event = null_mut();
        self.within(|| cu!(cuEventCreate(&mut event, flags))).map(|()| event as Handle)
    }

    fn destroy_event(&self, event: Handle) {
        let _ = self.within(|| cu!(cuEventDestroy_v2(event as _)));
    }

    fn record(&self, event: Handle, stream: Stream) -> Result<()> {
        self.within(|| cu!(cuEventRecord(event as _, raw(stream))))
    }

    fn wait_for(&self, event: Handle, stream: Stream) -> Result<()> {
        self.within(|| cu!(cuStreamWaitEvent(raw(stream), event as _, 0)))
    }

    fn synchronize_event(&self, event: Handle) -> Result<()> {
        self.beside_capture(|| cu!(cuEventSynchronize(event as _)))
    }

    fn is_pending(&self, event: Handle) -> bool {
        let query = || cu_code!(cuEventQuery(event as _));
        self.beside_capture(query).is_ok_and(|it| it == sys::CUresult::CUDA_ERROR_NOT_READY)
    }

    fn elapsed_ms(&self, start: Handle, end: Handle) -> Result<f32> {
        let mut elapsed = 0.0;
        self.within(|| cu!(cuEventElapsedTime_v2(&mut elapsed, start as _, end as _)))
            .map(|()| elapsed)
    }

    fn capture_id(&self, stream: Stream) -> Result<Option<u64>> {
        let (none, mut id) = (sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, 0);
        let mut status = none;
        self.within(|| {
            cu!(cuStreamGetCaptureInfo_v3(
                raw(stream),
                &mut status,
                &mut id,
                null_mut(),
                null_mut(),
                null_mut(),
                null_mut()
            ))
        })?;
        Ok((status != none).then_some(id))
    }

    fn wait_in_graph(&self, event: Handle, stream: Stream) -> Result<()> {
        let external = sys::CUevent_wait_flags::CU_EVENT_WAIT_EXTERNAL as u32;
        self.within(|| cu!(cuStreamWaitEvent(raw(stream), event as _, external)))
    }

    fn record_in_graph(
        &self,
        event: Handle,
        stream: Stream,
        earlier: Option<RecordNode>,
    ) -> Result<RecordNode> {
        let _entered = self.enter()?;
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut graph, mut ends, mut edges, mut count) = (null_mut(), null(), null(), 0);
        cu!(cuStreamGetCaptureInfo_v3(
            raw(stream),
            &mut status,
            null_mut(),
            &mut graph,
            &mut ends,
            &mut edges,
            &mut count
        ))?;
        // SAFETY: the driver's list has that many nodes, and is good until the next call.
        let after: Vec<_> = (0..count).map(|at| unsafe { ends.add(at).read() } as Handle).collect();
        let mut node = earlier.as_ref().map_or(null_mut(), |it| it.node as sys::CUgraphNode);
        match earlier {
            Some(earlier) => earlier.after.iter().try_for_each(|&from| {
                cu!(cuGraphRemoveDependencies_v2(graph, &(from as _), &node, null(), 1))
            }),
            None => cu!(cuGraphAddEventRecordNode(&mut node, graph, null(), 0, event as _)),
        }?;
        after.iter().try_for_each(|&from| {
            cu!(cuGraphAddDependencies_v2(graph, &(from as _), &node, null(), 1))
        })?;
        Ok(RecordNode { node: node as Handle, after })
    }

    fn keep_with_graph(&self, stream: Stream, value: Box<dyn Send>) -> Result<()> {
        unsafe extern "C" fn release(value: *mut c_void) {
            // SAFETY: the driver gives back the box below, once.
            drop(unsafe { Box::from_raw(value.cast::<Box<dyn Send>>()) });
        }
        let _entered = self.enter()?;
        let (graph, mut object) = (captured_graph(stream)?, null_mut());
        let value = Box::into_raw(Box::new(value)).cast();
        let unwaited = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        cu!(cuUserObjectCreate(&mut object, value, Some(release), 1, unwaited))?;
        let moved = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        cu!(cuGraphRetainUserObject(graph, object, 1, moved))
            .inspect_err(|_| _ = cu!(cuUserObjectRelease(object, 1)))
    }

    fn run_with_replays(&self, stream: Stream, work: Box<dyn Fn() + Send + Sync>) -> Result<()> {
        unsafe extern "C" fn run(work: *mut c_void) {
            // SAFETY: the graph keeps the work below alive.
            unsafe { (*work.cast::<Box<dyn Fn() + Send + Sync>>())() }
        }
        let work = std::sync::Arc::new(work);
        let params = sys::CUDA_HOST_NODE_PARAMS {
            fn_: Some(run),
            userData: std::sync::Arc::as_ptr(&work).cast_mut().cast(),
        };
        self.keep_with_graph(stream, Box::new(work))?;
        // A node that is added to the graph itself, and not through a stream, need not be joined before the capture ends.
        self.within(|| {
            cu!(cuGraphAddHostNode(&mut null_mut(), captured_graph(stream)?, null(), 0, &params))
        })
    }

    fn begin_capture(&self, stream: Stream) -> Result<()> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        self.within(|| cu!(cuStreamBeginCapture_v2(raw(stream), mode)))
    }

    fn end_capture(&self, stream: Stream) -> Result<Handle> {
        self.within(|| {
            let (mut graph, mut ready) = (null_mut(), null_mut());
            cu!(cuStreamEndCapture(raw(stream), &mut graph))?;
            let instantiated = cu!(cuGraphInstantiateWithFlags(&mut ready, graph, 0));
            cu!(cuGraphDestroy(graph)).and(instantiated)?;
            cu!(cuGraphUpload(ready, raw(stream))).map(|()| ready as Handle)
        })
    }

    fn launch_graph(&self, graph: Handle, stream: Stream) -> Result<()> {
        self.within(|| cu!(cuGraphLaunch(graph as _, raw(stream))))
    }

    fn destroy_graph(&self, graph: Handle) {
        let _ = self.within(|| cu!(cuGraphExecDestroy(graph as _)));
    }
}
