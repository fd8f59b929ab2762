//! Launches one communicator's kernels, one after the other whatever streams they are on.

use super::kernels::Kernels;
use super::order::Order;
use super::watch::Faults;
use super::world::World;
use crate::operation::PerCall;
use crate::{DataType, Device, Error, Options, Result, Stream};
use bytemuck::{Pod, bytes_of};
use msccl_devices::DeviceInternals;
use msccl_devices::{Gpu, Grid, Module};
use msccl_kernels::records::*;
use msccl_kernels::{KernelSpec, Reduction, Routine, THREAD_COUNTS};
use msccl_wiring::{Budget, Linked, overlapping_blocks};

/// Where work goes. The CPU needs only `spec`.
#[derive(Clone, Copy)]
pub(super) struct LaunchConfig {
    pub spec: KernelSpec,
    pub routine: Routine,
    pub grid: Grid,
    /// What runs in place of `routine` once the module for the type and op is loaded.
    pub short: Option<Linked>,
}

impl LaunchConfig {
    /// The flags that its launch must have.
    pub fn flags(&self) -> u32 {
        if self.grid.starts_early { LAUNCH_ADMITS_NEXT } else { 0 }
    }

    /// The routine that runs, given whether the module for the type and op is loaded.
    pub fn routine_in(&self, is_specialised: bool) -> Routine {
        match self.short.as_ref().filter(|_| is_specialised) {
            Some(&Linked::Messages(routine, _)) => routine,
            Some(Linked::Direct(_)) => Routine::ShortDirect,
            None => self.routine,
        }
    }

    /// Blocks and threads for `elements` that need no peer.
    pub fn spread(elements: u64, budget: Option<&Budget>) -> (u32, u32) {
        let most = budget.map_or(1, |it| it.resident(MAX_THREADS).max(1));
        (elements.div_ceil(MAX_THREADS.into()).min(most.into()) as u32, MAX_THREADS)
    }
}

#[allow(clippy::large_enum_variant, reason = "boxing a launch would allocate in every call")]
pub(super) enum Work {
    Collective(LaunchConfig, Launch),
    Accumulate(LaunchConfig, Accumulate),
    Sends(LaunchConfig, SendLaunch, PerCall<Message>),
    /// With counts on the host, it has the shares of each peer.
    Flows(LaunchConfig, FlowLaunch, PerCall<HostShare>),
    Dispatch(LaunchConfig, DispatchLaunch),
    Combine(LaunchConfig, CombineLaunch),
}

impl Work {
    fn config(&self) -> &LaunchConfig {
        let (Work::Collective(to, _)
        | Work::Accumulate(to, _)
        | Work::Sends(to, ..)
        | Work::Flows(to, ..)
        | Work::Dispatch(to, _)
        | Work::Combine(to, _)) = self;
        to
    }
}

const SENDS_BYTES: usize = size_of::<SendLaunch>() + MAX_MESSAGES as usize * size_of::<Message>();
const FLOWS_BYTES: usize =
    size_of::<FlowLaunch>() + MAX_INLINE_SHARES as usize * size_of::<HostShare>();

/// The arguments of a routine that takes a record and then an array, of which `list` is the start.
fn with_list<const BYTES: usize>(record: &impl Pod, list: &[impl Pod]) -> [u8; BYTES] {
    let mut arguments = [0; BYTES];
    let (head, tail) = arguments.split_at_mut(size_of_val(record));
    head.copy_from_slice(bytes_of(record));
    tail[..size_of_val(list)].copy_from_slice(bytemuck::cast_slice(list));
    arguments
}

pub(super) struct Launcher {
    device: Device,
    pub general: KernelSpec,
    /// `None` on the CPU.
    on_gpu: Option<(Kernels, Order)>,
}

impl Launcher {
    pub fn new(device: &Device, options: &Options) -> Result<Self> {
        let general =
            KernelSpec { trace: options.trace, jitter: options.jitter, ..KernelSpec::general() };
        let mut on_gpu = None;
        if let Some((gpu, modules)) = device.driver().gpu().zip(device.modules()) {
            let order = Order::new(device, gpu, options.mixes_graphs.unwrap_or(true))?;
            modules.defer_to(&order.latest);
            on_gpu = Some((Kernels::new(&modules, general, options)?, order));
        }
        Ok(Launcher { device: device.clone(), general, on_gpu })
    }

    pub fn general_module(&self) -> Option<&Module> {
        self.on_gpu.as_ref().map(|it| &it.0.general)
    }

    pub fn spec(&self, dtype: DataType, reduction: Reduction) -> KernelSpec {
        KernelSpec { dtype, reduction, general: false, ..self.general }
            .in_flavour(self.device.fp8())
    }

    /// Refuses a grid that would not be resident, whichever module runs it.
    pub fn configure(
        &self,
        world: &World,
        spec: KernelSpec,
        routine: Routine,
        (blocks, threads): (u32, u32),
    ) -> Result<LaunchConfig> {
        let mut grid = Grid { blocks, threads, starts_early: false };
        let Some((gpu, general)) = self.device.driver().gpu().zip(self.general_module()) else {
            return Ok(LaunchConfig { spec, routine, grid, short: None });
        };
        let size = THREAD_COUNTS.iter().take_while(|&&it| it < threads).count();
        // Modules differ only in registers, which their launch bounds limit.
        let by_registers = gpu.gpu_info().multiprocessors * (2 * MAX_THREADS / threads);
        let room = general[routine as usize].resident[size].min(by_registers)
            / world.fabric.ranks_per_gpu as u32;
        if blocks > room && routine != Routine::Accumulate {
            return Err(Error::usage(format!(
                "the call needs {blocks} resident blocks on each rank, and there is room for {room}; put fewer ranks on each GPU"
            )));
        }
        grid.starts_early = routine != Routine::Accumulate
            && gpu.gpu_info().overlaps_launches
            && blocks <= overlapping_blocks(threads, room);
        Ok(LaunchConfig { spec, routine, grid, short: None })
    }

    /// False if the general module stands in for the one for the work's type and op.
    pub fn is_specialised(&self, work: &Work) -> bool {
        self.on_gpu.iter().all(|(kernels, _)| kernels.is_loaded(&work.config().spec))
    }

    /// Loads the module for the work's type and op, if it is not loaded and that can be done soon.
    #[inline]
    pub fn seek_module(
        &mut self,
        comm: (&World, &Faults),
        work: &Work,
        stream: Stream,
    ) -> Result<()> {
        let spec = work.config().spec;
        match (&mut self.on_gpu, self.device.driver().gpu().zip(self.device.modules())) {
            (Some((kernels, _)), Some((gpu, modules))) if !kernels.is_loaded(&spec) => {
                kernels.seek(&modules, comm, spec, gpu.capture_id(stream)?.is_some())
            }
            _ => Ok(()),
        }
    }

    /// # Safety
    /// The memory that the work names outlives it.
    pub unsafe fn launch(&mut self, gpu: &dyn Gpu, work: &Work, stream: Stream) -> Result<()> {
        let Some((kernels, order)) = &mut self.on_gpu else { return Ok(()) };
        let LaunchConfig { spec, grid, ref short, .. } = *work.config();
        let is_specialised = kernels.is_loaded(&spec);
        let short = short.as_ref().filter(|_| is_specialised);
        let routine = work.config().routine_in(is_specialised);
        let function = kernels.module(&spec)[routine as usize].handle;
        let (element, reduction) = (spec.dtype as u32, spec.reduction as u32);
        // SAFETY: each routine takes the record that it is given below; the rest is the caller's.
        let launch = |arguments: &[u8]| unsafe { gpu.launch(function, grid, arguments, stream) };
        let _no_loads = self.device.modules().map(|it| it.hold_off_loads());
        order.then(gpu, stream, || match work {
            Work::Collective(_, it) => {
                let call =
                    Launch { flags: it.flags | work.config().flags(), element, reduction, ..*it };
                match short {
                    Some(&Linked::Messages(_, plan)) => {
                        launch(bytes_of(&ShortLaunch { launch: call, plan }))
                    }
                    Some(&Linked::Direct(plan)) => {
                        launch(bytes_of(&DirectLaunch { launch: call, plan }))
                    }
                    None => launch(bytes_of(&call)),
                }
            }
            Work::Accumulate(_, it) => launch(bytes_of(&Accumulate { element, reduction, ..*it })),
            Work::Dispatch(_, it) => launch(bytes_of(it)),
            Work::Combine(_, it) => launch(bytes_of(it)),
            Work::Sends(_, it, list) => launch(&with_list::<SENDS_BYTES>(it, list)),
            Work::Flows(_, it, list) => launch(&with_list::<FLOWS_BYTES>(it, list)),
        })
    }

    /// Launches a kernel that does nothing, and that no launch overlaps.
    pub fn launch_empty(&self, gpu: &dyn Gpu, stream: Stream) -> Result<()> {
        let Some(general) = self.general_module() else { return Ok(()) };
        let grid = Grid { blocks: 1, threads: gpu.gpu_info().warp_lanes, starts_early: false };
        let (function, nothing) =
            (general[Routine::Accumulate as usize].handle, Accumulate::default());
        // SAFETY: with no bytes, it touches no memory.
        unsafe { gpu.launch(function, grid, bytes_of(&nothing), stream) }
    }

    /// Makes `stream` wait for this communicator's latest launch, and the next for `stream`.
    pub fn join(&mut self, gpu: &dyn Gpu, stream: Stream) -> Result<()> {
        self.on_gpu.iter_mut().try_for_each(|(_, order)| order.then(gpu, stream, || Ok(())))
    }

    /// Whether the launches that the communicator's order knows of have ended.
    pub fn is_idle(&self) -> bool {
        let latest = self.device.driver().gpu().zip(self.on_gpu.as_ref());
        latest.is_none_or(|(gpu, (_, order))| !gpu.is_pending(order.latest.handle))
    }

    /// Waits for the launches that the communicator's order knows of.
    pub fn synchronize(&self) -> Result<()> {
        let latest = self.device.driver().gpu().zip(self.on_gpu.as_ref());
        latest.map_or(Ok(()), |(gpu, (_, order))| gpu.synchronize_event(order.latest.handle))
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        let _ = self.synchronize();
    }
}
