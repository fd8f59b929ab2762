//! Modules, launches, streams, events and graphs on AMD GPUs.

use super::{Hip, library, sys};
use crate::toolchain::Family;
use crate::toolchain::{Arch, Compiler};
use crate::{Error, Result};
use crate::{Gpu, GpuInfo, Handle, LaunchShape, RecordNode, Stream};
use msccl_kernels::records::MAX_THREADS;
use msccl_kernels::{KernelSpec, Routine};
use std::ffi::{CString, c_int, c_void};
use std::ptr::{null, null_mut};

/// # Safety
/// `value` is the box that `keep_with_graph` gave the runtime, which gives it back once.
unsafe extern "C" fn drop_kept(value: *mut c_void) {
    // SAFETY: as the caller promises.
    drop(unsafe { Box::from_raw(value.cast::<Box<dyn Send>>()) });
}

impl Hip {
    pub(super) fn create_stream_at(&self, priority: c_int) -> Result<Stream> {
        let (mut stream, flags) = (null_mut(), sys::hipStreamNonBlocking);
        self.beside_capture(|| hip!(hipStreamCreateWithPriority(&mut stream, flags, priority)))?;
        // SAFETY: the caller owns the new stream.
        Ok(unsafe { Stream::from_raw(stream.cast()) })
    }

    /// The graph that `stream` is being captured in, and the nodes that its next work would follow.
    fn captured(&self, stream: Stream) -> Result<(sys::hipGraph_t, Vec<Handle>)> {
        let mut status = sys::hipStreamCaptureStatusNone;
        let (mut graph, mut ends, mut count) = (null_mut(), null(), 0);
        self.on(stream, |stream| {
            hip!(hipStreamGetCaptureInfo_v2(
                stream,
                &mut status,
                &mut 0,
                &mut graph,
                &mut ends,
                &mut count
            ))
        })?;
        // SAFETY: the runtime's list has that many nodes, and is good until the next call.
        Ok((graph, (0..count).map(|at| unsafe { ends.add(at).read() } as Handle).collect()))
    }

    /// The default stream is that of the thread's device, so every call on a stream sets the device.
    fn on(&self, stream: Stream, call: impl FnOnce(sys::hipStream_t) -> Result<()>) -> Result<()> {
        self.within(|| call(stream.as_raw().cast()))
    }
}

impl Gpu for Hip {
    fn gpu_info(&self) -> &GpuInfo {
        &self.gpu_info
    }

    fn compile(&self, spec: &KernelSpec) -> Result<Vec<Vec<u8>>> {
        Compiler::find(Arch::Amd(self.gpu))?.images(spec)
    }

    fn load(&self, images: &[Vec<u8>]) -> Result<[Handle; Routine::ALL.len()]> {
        let mut functions = Routine::ALL.map(|_| null_mut());
        self.beside_capture(|| {
            functions.iter_mut().zip(Routine::ALL).zip(images).try_for_each(
                |((function, routine), image)| {
                    // HIP does not promise to copy the image, and the module stays until the process ends.
                    let (image, mut module) = (image.clone().leak(), null_mut());
                    let symbol = CString::new(routine.symbol()).map_err(Error::device)?;
                    hip!(hipModuleLoadData(&mut module, image.as_ptr().cast()))?;
                    hip!(hipModuleGetFunction(function, module, symbol.as_ptr()))
                },
            )
        })?;
        Ok(functions.map(|function| function as Handle))
    }

    fn occupancy(&self, function: Handle, threads: u32) -> Result<u32> {
        // The kernel's launch bounds are lower on these, which HIP's answer leaves out.
        if threads > MAX_THREADS / 2
            && matches!(self.gpu_info.arch, Some(Arch::Amd(it)) if it.family == Family::Vega)
        {
            return Ok(0);
        }
        let (mut blocks, of, size) = (0, function as _, threads as c_int);
        self.within(|| {
            hip!(hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(&mut blocks, of, size, 0))
        })?;
        Ok(blocks as u32)
    }

    unsafe fn launch(
        &self,
        function: Handle,
        LaunchShape { blocks, threads, started, .. }: LaunchShape,
        arguments: &[u8],
        stream: Stream,
    ) -> Result<()> {
        // A capture copies what this points to, with the size that the code object gives.
        let mut parameters = [arguments.as_ptr().cast_mut().cast()];
        let (function, parameters, extra) = (function as _, parameters.as_mut_ptr(), null_mut());
        self.on(stream, |on| {
            hip!(hipModuleLaunchKernel(
                function, blocks, 1, 1, threads, 1, 1, 0, on, parameters, extra
            ))
        })?;
        started.map_or(Ok(()), |event| self.record(event, stream))
    }

    fn create_stream(&self) -> Result<Stream> {
        self.create_stream_at(0)
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        self.on(stream, |stream| hip!(hipStreamSynchronize(stream)))
    }

    fn create_event(&self, timed: bool) -> Result<Handle> {
        let flags = if timed { sys::hipEventDefault } else { sys::hipEventDisableTiming };
        let mut event = null_mut();
        self.within(|| hip!(hipEventCreateWithFlags(&mut event, flags))).map(|()| event as Handle)
    }

    fn destroy_event(&self, event: Handle) {
        let _ = self.within(|| hip!(hipEventDestroy(event as _)));
    }

    fn record(&self, event: Handle, stream: Stream) -> Result<()> {
        self.on(stream, |stream| hip!(hipEventRecord(event as _, stream)))
    }

    fn wait_for(&self, event: Handle, stream: Stream) -> Result<()> {
        self.on(stream, |stream| hip!(hipStreamWaitEvent(stream, event as _, 0)))
    }

    fn synchronize_event(&self, event: Handle) -> Result<()> {
        self.beside_capture(|| hip!(hipEventSynchronize(event as _)))
    }

    fn is_pending(&self, event: Handle) -> bool {
        self.beside_capture(|| hip!(hipEventQuery(event as _), unless hipErrorNotReady))
            .unwrap_or(false)
    }

    fn elapsed_ms(&self, start: Handle, end: Handle) -> Result<f32> {
        let mut elapsed = 0.0;
        self.within(|| hip!(hipEventElapsedTime(&mut elapsed, start as _, end as _)))?;
        Ok(elapsed)
    }

    fn capture_id(&self, stream: Stream) -> Result<Option<u64>> {
        // It cannot be captured, and some releases fail when they are asked.
        if stream == Stream::DEFAULT {
            return Ok(None);
        }
        let none = sys::hipStreamCaptureStatusNone;
        let (mut status, mut id) = (none, 0);
        self.on(stream, |stream| hip!(hipStreamGetCaptureInfo(stream, &mut status, &mut id)))?;
        Ok((status != none).then_some(id))
    }

    /// Older releases have no flag that makes `hipStreamWaitEvent` add this node.
    fn wait_in_graph(&self, event: Handle, stream: Stream) -> Result<()> {
        let ((graph, after), mut node) = (self.captured(stream)?, null_mut());
        self.on(stream, |stream| {
            hip!(hipGraphAddEventWaitNode(
                &mut node,
                graph,
                after.as_ptr().cast(),
                after.len(),
                event as _
            ))?;
            hip!(hipStreamUpdateCaptureDependencies(
                stream,
                &mut node,
                1,
                sys::hipStreamSetCaptureDependencies
            ))
        })
    }

    fn record_in_graph(
        &self,
        event: Handle,
        stream: Stream,
        earlier: Option<RecordNode>,
    ) -> Result<RecordNode> {
        let (graph, after) = self.captured(stream)?;
        let mut node = earlier.as_ref().map_or(null_mut(), |it| it.node as sys::hipGraphNode_t);
        self.within(|| {
            match earlier {
                Some(earlier) => earlier.after.iter().try_for_each(|&from| {
                    hip!(hipGraphRemoveDependencies(graph, &(from as _), &node, 1))
                }),
                None => hip!(hipGraphAddEventRecordNode(&mut node, graph, null(), 0, event as _)),
            }?;
            after
                .iter()
                .try_for_each(|&from| hip!(hipGraphAddDependencies(graph, &(from as _), &node, 1)))
        })?;
        Ok(RecordNode { node: node as Handle, after })
    }

    fn keep_with_graph(&self, stream: Stream, value: Box<dyn Send>) -> Result<()> {
        // RCCL trusts user objects only from this release on. Before it, the value stays for ever.
        if super::version()? < (6, 1) {
            std::mem::forget(value);
            return Ok(());
        }
        let (graph, mut object) = (self.captured(stream)?.0, null_mut());
        let (value, flags) = (Box::into_raw(Box::new(value)), sys::hipUserObjectNoDestructorSync);
        self.within(|| {
            hip!(hipUserObjectCreate(&mut object, value.cast(), Some(drop_kept), 1, flags))?;
            hip!(hipGraphRetainUserObject(graph, object, 1, sys::hipGraphUserObjectMove))
                .inspect_err(|_| _ = hip!(hipUserObjectRelease(object, 1)))
        })
    }

    fn begin_capture(&self, stream: Stream) -> Result<()> {
        let mode = sys::hipStreamCaptureModeThreadLocal;
        self.on(stream, |stream| hip!(hipStreamBeginCapture(stream, mode)))
    }

    fn end_capture(&self, stream: Stream) -> Result<Handle> {
        let (mut graph, mut ready) = (null_mut(), null_mut());
        self.on(stream, |stream| {
            hip!(hipStreamEndCapture(stream, &mut graph))?;
            let made = hip!(hipGraphInstantiate(&mut ready, graph, null_mut(), null_mut(), 0));
            hip!(hipGraphDestroy(graph)).and(made)
        })?;
        Ok(ready as Handle)
    }

    fn launch_graph(&self, graph: Handle, stream: Stream) -> Result<()> {
        self.on(stream, |stream| hip!(hipGraphLaunch(graph as _, stream)))
    }

    fn destroy_graph(&self, graph: Handle) {
        let _ = self.within(|| hip!(hipGraphExecDestroy(graph as _)));
    }
}
