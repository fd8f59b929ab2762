//! Launches one communicator's kernels, one after the other whatever streams they are on.

use super::kernels::Kernels;
use super::order::Order;
use super::watch::Faults;
use super::world::World;
use crate::operation::PerCall;
use crate::{DataType, Device, Error, Options, Result, Stream};
use bytemuck::{Pod, bytes_of};
use msccl_base::lock;
use msccl_devices::DeviceInternals;
use msccl_devices::{Gpu, LaunchShape, Module};
use msccl_kernels::records::*;
use msccl_kernels::{KernelSpec, Reduction, Routine};
use msccl_wiring::{Grid, Linked};
use std::sync::{Arc, Mutex};

/// It has a thread for each message of a group, and gets through a handshake's loops quickly.
const GATE_THREADS: u32 = 256;

/// With whom a call swaps headers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Handshake {
    None,
    SomeRanks,
    AllRanks,
}

impl Handshake {
    pub fn with(peers: usize, world: &World) -> Handshake {
        if peers == world.ranks { Handshake::AllRanks } else { Handshake::SomeRanks }
    }
}

/// Where work goes. The CPU needs only `spec`.
#[derive(Clone, Copy)]
pub(super) struct LaunchConfig {
    pub spec: KernelSpec,
    pub routine: Routine,
    pub grid: Grid,
    handshake: Handshake,
    /// What runs in place of `routine` once the module for the type and op is loaded.
    pub short: Option<Linked>,
}

impl LaunchConfig {
    pub fn has_handshake(&self) -> bool {
        self.handshake != Handshake::None
    }

    /// The routine that runs, given whether the module for the type and op is loaded.
    pub fn routine_in(&self, is_specialised: bool) -> Routine {
        match self.short.as_ref().filter(|_| is_specialised) {
            Some(&Linked::Messages(routine, _)) => routine,
            Some(Linked::Direct(_)) => Routine::ShortDirect,
            None => self.routine,
        }
    }

    fn parts(&self) -> &'static [Part] {
        match self.handshake {
            _ if self.grid.is_gated => &[Part::Gate, Part::AfterGate],
            Handshake::None => &[Part::Workers],
            _ => &[Part::Whole],
        }
    }
}

/// Which of a call's blocks one launch has.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    /// That of the handshake, and the workers.
    Whole,
    /// The workers of a call that has no handshake.
    Workers,
    Gate,
    AfterGate,
}

impl Part {
    fn of(self, call: &Launch, config: &LaunchConfig, is_early: bool) -> Launch {
        let flags = match self {
            // Once all ranks have started the call, it needs nothing that the next launch could keep from it.
            Part::Whole if is_early && config.handshake == Handshake::AllRanks => {
                LAUNCH_ADMITS_NEXT
            }
            Part::Whole | Part::Gate => 0,
            Part::Workers | Part::AfterGate => LAUNCH_WORKERS_ONLY,
        };
        // The first epoch is the gate's.
        let epochs = call.epochs + if self == Part::AfterGate { 8 } else { 0 };
        Launch { flags: call.flags | flags, epochs, workers: config.grid.workers, ..*call }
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
    Sort(LaunchConfig, SortLaunch),
}

impl Work {
    pub fn config(&self) -> &LaunchConfig {
        let (Work::Collective(to, _)
        | Work::Accumulate(to, _)
        | Work::Sends(to, ..)
        | Work::Flows(to, ..)
        | Work::Dispatch(to, _)
        | Work::Combine(to, _)
        | Work::Sort(to, _)) = self;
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
    /// See [`Order::of_starts`].
    starts: Option<Arc<Mutex<Order>>>,
}

impl Launcher {
    pub fn new(device: &Device, options: &Options) -> Result<Self> {
        let (&Options { trace, jitter, .. }, record) = (options, options.record.is_some());
        let general = KernelSpec { trace, jitter, record, ..KernelSpec::general() };
        let mut on_gpu = None;
        if let Some((gpu, modules)) = device.driver().gpu().zip(device.modules()) {
            let order = Order::new(device, gpu, options.mixes_graphs.unwrap_or(true))?;
            modules.defer_to(&order.latest);
            on_gpu = Some((Kernels::new(&modules, general, options)?, order));
        }
        Ok(Launcher { device: device.clone(), general, on_gpu, starts: None })
    }

    /// From now on its launches start in one order with those of the GPU's other communicators that have done this.
    pub fn order_starts(&mut self) -> Result<()> {
        let gpu = self.device.driver().gpu();
        self.starts = gpu.map(|gpu| Order::of_starts(&self.device, gpu)).transpose()?;
        Ok(())
    }

    pub fn general_module(&self) -> Option<&Module> {
        self.on_gpu.as_ref().map(|it| &it.0.general)
    }

    pub fn spec(&self, dtype: DataType, reduction: Reduction) -> KernelSpec {
        KernelSpec { dtype, reduction, general: false, ..self.general }
            .in_flavour(self.device.fp8())
    }

    /// Refuses a grid that would not be resident, or that passes the user's limit.
    pub fn configure(
        &self,
        world: &World,
        (spec, routine): (KernelSpec, Routine),
        grid: Grid,
        handshake: Handshake,
    ) -> Result<LaunchConfig> {
        let blocks = if handshake == Handshake::None { grid.workers } else { grid.blocks() };
        match world.budget().map(|it| it.room(grid.threads)) {
            Some(room) if blocks > room => Err(Error::usage(format!(
                "the call needs {blocks} resident blocks on each rank, and there is room for {room}; put fewer ranks on each GPU"
            ))),
            _ => Ok(LaunchConfig { spec, routine, grid, handshake, short: None }),
        }
    }

    fn shape(gpu: &dyn Gpu, world: &World, config: &LaunchConfig, part: Part) -> LaunchShape {
        let Grid { workers, threads, .. } = config.grid;
        let (blocks, threads) = match part {
            Part::Whole => (workers + 1, threads),
            Part::Workers | Part::AfterGate => (workers, threads),
            Part::Gate => (1, threads.min(GATE_THREADS)),
        };
        let Some(budget) = world.budget().filter(|_| gpu.gpu_info().overlaps_launches) else {
            return LaunchShape::plain(blocks, threads);
        };
        let starts_early = config.routine != Routine::Accumulate
            && (part == Part::AfterGate || budget.overlaps(blocks, threads));
        // A program has the same grid on all ranks. If they are all its peers, none can have gone on to a later call.
        let is_in_step = matches!(config.routine, Routine::Ll | Routine::Ll128 | Routine::Simple)
            && (part, config.handshake) == (Part::Whole, Handshake::AllRanks);
        LaunchShape {
            blocks,
            threads,
            cluster: budget.cluster(blocks, if is_in_step { blocks } else { budget.blocks }),
            starts_early,
            is_remote: true,
            started: None,
        }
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
            (Some((kernels, _)), Some((_, modules))) if kernels.wants_any() => {
                kernels.load_wanted(&modules, comm.0)
            }
            _ => Ok(()),
        }
    }

    /// # Safety
    /// The memory that the work names outlives it.
    pub unsafe fn launch(
        &mut self,
        (gpu, world): (&dyn Gpu, &World),
        work: &Work,
        stream: Stream,
    ) -> Result<()> {
        let Some((kernels, order)) = &mut self.on_gpu else { return Ok(()) };
        let config @ &LaunchConfig { spec, ref short, .. } = work.config();
        let is_specialised = kernels.is_loaded(&spec);
        let short = short.as_ref().filter(|_| is_specialised);
        let function = kernels.module(&spec)[config.routine_in(is_specialised) as usize].handle;
        let (element, reduction) = (spec.dtype as u16, spec.reduction as u16);
        let launch_part = |part: Part, started| {
            let shape = LaunchShape { started, ..Self::shape(gpu, world, config, part) };
            // SAFETY: each routine takes the record that it is given below; the rest is the caller's.
            let launch =
                |arguments: &[u8]| unsafe { gpu.launch(function, shape, arguments, stream) };
            let own = |call: &Launch| part.of(call, config, shape.starts_early);
            match work {
                Work::Collective(_, it) => {
                    let call = Launch { element, reduction, ..own(it) };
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
                Work::Accumulate(_, it) => launch(bytes_of(&Accumulate {
                    element: element.into(),
                    reduction: reduction.into(),
                    ..*it
                })),
                Work::Dispatch(_, it) => {
                    launch(bytes_of(&DispatchLaunch { launch: own(&it.launch), ..*it }))
                }
                Work::Combine(_, it) => {
                    launch(bytes_of(&CombineLaunch { launch: own(&it.launch), ..*it }))
                }
                Work::Sort(_, it) => {
                    launch(bytes_of(&SortLaunch { launch: own(&it.launch), ..*it }))
                }
                Work::Sends(_, it, list) => {
                    let flags = it.flags | if part == Part::Gate { SENDS_GATE } else { 0 };
                    launch(&with_list::<SENDS_BYTES>(&SendLaunch { flags, ..*it }, list))
                }
                Work::Flows(_, it, list) => launch(&with_list::<FLOWS_BYTES>(
                    &FlowLaunch { launch: own(&it.launch), ..*it },
                    list,
                )),
            }
        };
        let _no_loads = self.device.modules().map(|it| it.hold_off_loads());
        let launch_in_order = |&part: &Part| match &self.starts {
            // Workers start only once their peers have come, which no other communicator may wait for.
            Some(starts) if part != Part::AfterGate => {
                lock(starts).after_event(gpu, stream, |event| launch_part(part, Some(event)))
            }
            _ => launch_part(part, None),
        };
        order.then(gpu, stream, || config.parts().iter().try_for_each(launch_in_order))
    }

    /// Launches a kernel that does nothing, and that no launch overlaps.
    pub fn launch_empty(&self, gpu: &dyn Gpu, stream: Stream) -> Result<()> {
        let Some(general) = self.general_module() else { return Ok(()) };
        let shape = LaunchShape::plain(1, gpu.gpu_info().warp_lanes);
        let (function, nothing) =
            (general[Routine::Accumulate as usize].handle, Accumulate::default());
        // SAFETY: with no bytes, it touches no memory.
        unsafe { gpu.launch(function, shape, bytes_of(&nothing), stream) }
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
