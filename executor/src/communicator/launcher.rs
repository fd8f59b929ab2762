//! Launches one communicator's kernels, one after the other whatever streams they are on.

use super::Communicator;
use crate::cpu::Waiting;
use crate::operation::PerCall;
use crate::{DataType, Device, Error, Options, Result, Stream};
use bytemuck::bytes_of;
use msccl_devices::DeviceInternals;
use msccl_devices::{Event, Gpu, Grid, Handle, Module};
use msccl_kernels::records::*;
use msccl_kernels::{Combine, KernelSpec, Routine, THREAD_COUNTS};
use msccl_wiring::{Budget, overlapping_blocks};
use rustc_hash::FxHashMap;

/// Where work goes. The CPU needs only `spec`.
#[derive(Clone, Copy)]
pub(super) struct Routing {
    pub spec: KernelSpec,
    function: Handle,
    grid: Grid,
}

impl Routing {
    /// Blocks and threads for `elements` that need no peer.
    pub fn spread(elements: u64, budget: Option<&Budget>) -> (u32, u32) {
        let most = budget.map_or(1, |it| it.resident(MAX_THREADS).max(1));
        (elements.div_ceil(MAX_THREADS.into()).min(most.into()) as u32, MAX_THREADS)
    }
}

#[allow(clippy::large_enum_variant, reason = "boxing a launch would allocate in every call")]
pub(super) enum Work {
    Collective(Routing, Launch),
    Accumulate(Routing, Accumulate),
    Exchange(Routing, Exchange, PerCall<Message>),
}

/// The latest launch outside any capture, or within the latest one.
struct Tail {
    event: Event,
    /// Its stream and its capture.
    place: Option<(Stream, Option<u64>)>,
}

pub(super) struct Launcher {
    device: Device,
    bytes: KernelSpec,
    modules: FxHashMap<KernelSpec, Module>,
    /// Eager, then captured. Empty on the CPU.
    tails: Vec<Tail>,
    /// Ranks of this process on this GPU.
    neighbours: Vec<usize>,
}

impl Launcher {
    pub fn new(device: &Device, options: &Options) -> Result<Self> {
        let bytes = KernelSpec {
            trace: options.trace,
            jitter: options.jitter,
            ..KernelSpec::new(DataType::U8, Combine::Sum)
        };
        let mut launcher = Launcher {
            device: device.clone(),
            bytes,
            modules: FxHashMap::default(),
            tails: Vec::new(),
            neighbours: Vec::new(),
        };
        if let Some(gpu) = device.driver().gpu() {
            launcher.modules.insert(bytes, device.module(gpu, bytes, || Ok(()))?);
            for _ in 0..2 {
                launcher.tails.push(Tail { event: Event::new(device, gpu, false)?, place: None });
            }
        }
        Ok(launcher)
    }

    pub fn beside(mut self, neighbours: Vec<usize>) -> Self {
        self.neighbours = neighbours;
        self
    }

    /// The module that copies, which every communicator loads at start-up.
    pub fn byte_module(&self) -> Option<&Module> {
        self.modules.get(&self.bytes)
    }

    pub fn spec(&self, dtype: DataType, combine: Combine) -> KernelSpec {
        KernelSpec { dtype, combine, ..self.bytes }
    }

    /// Loads the routine if need be, and refuses a grid that would not be resident.
    pub fn route(
        &mut self,
        comm: &Communicator,
        spec: KernelSpec,
        routine: Routine,
        (blocks, threads): (u32, u32),
    ) -> Result<Routing> {
        let mut grid = Grid { blocks, threads, starts_early: false };
        let Some(gpu) = self.device.driver().gpu() else {
            return Ok(Routing { spec, function: 0, grid });
        };
        if !self.modules.contains_key(&spec) {
            let module = self.device.module(gpu, spec, || self.await_neighbours(comm))?;
            self.modules.insert(spec, module);
        }
        let function = self.modules[&spec][routine as usize];
        let size = THREAD_COUNTS.iter().take_while(|&&it| it < threads).count();
        let room = function.resident[size] / comm.fabric.ranks_per_gpu as u32;
        if blocks > room && routine != Routine::Accumulate {
            return Err(Error::usage(format!(
                "the call needs {blocks} resident blocks on each rank, and there is room for {room}; put fewer ranks on each GPU"
            )));
        }
        let collective = matches!(routine, Routine::Ll | Routine::Ll128 | Routine::Simple);
        grid.starts_early = collective
            && gpu.gpu_info().overlaps_launches
            && blocks <= overlapping_blocks(threads, room);
        Ok(Routing { spec, function: function.handle, grid })
    }

    /// Loading a module waits for running kernels and meanwhile holds up every launch in the
    /// process, so the launches that our kernels wait for must come first.
    fn await_neighbours(&self, comm: &Communicator) -> Result<()> {
        let mut waiting = Waiting::new(true);
        let behind = |&peer: &usize| comm.team.launches(peer) < comm.team.launches(comm.rank);
        while self.neighbours.iter().any(behind) && waiting.idle() < comm.options.timeout {
            comm.check()?;
            waiting.pause();
        }
        Ok(())
    }

    /// # Safety
    /// The memory that the work names outlives it.
    pub unsafe fn launch(&mut self, gpu: &dyn Gpu, work: &Work, stream: Stream) -> Result<()> {
        // SAFETY: each routine takes the record that it is given here; the rest is the caller's.
        self.in_order(gpu, stream, || unsafe {
            match work {
                Work::Collective(to, launch) => {
                    let admits = if to.grid.starts_early { LAUNCH_ADMITS_NEXT } else { 0 };
                    let launch = Launch { flags: launch.flags | admits, ..*launch };
                    gpu.launch(to.function, to.grid, bytes_of(&launch), stream)
                }
                Work::Accumulate(to, arguments) => {
                    gpu.launch(to.function, to.grid, bytes_of(arguments), stream)
                }
                Work::Exchange(to, exchange, messages) => {
                    let mut words = [0u64;
                        (size_of::<Exchange>() + MAX_MESSAGES as usize * size_of::<Message>()) / 8];
                    let arguments: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
                    let (head, tail) = arguments.split_at_mut(size_of::<Exchange>());
                    head.copy_from_slice(bytes_of(exchange));
                    tail[..size_of_val(&messages[..])]
                        .copy_from_slice(bytemuck::cast_slice(messages));
                    gpu.launch(to.function, to.grid, arguments, stream)
                }
            }
        })
    }

    /// Makes `stream` wait for this communicator's latest launch, and the next for `stream`.
    pub fn join(&mut self, gpu: &dyn Gpu, stream: Stream) -> Result<()> {
        self.in_order(gpu, stream, || Ok(()))
    }

    /// The event is recorded at once, since the stream may be gone when the next call comes.
    fn in_order(
        &mut self,
        gpu: &dyn Gpu,
        stream: Stream,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let capture = gpu.capture_id(stream)?;
        let tail = &mut self.tails[usize::from(capture.is_some())];
        if tail.place.is_some_and(|(last, last_capture)| last != stream && last_capture == capture)
        {
            gpu.wait_for(tail.event.handle, stream)?;
        }
        enqueue()?;
        tail.place = Some((stream, capture));
        gpu.record(tail.event.handle, stream)
    }

    /// Waits for the calls that were not captured.
    pub fn synchronize(&self) -> Result<()> {
        let latest = self.device.driver().gpu().zip(self.tails.first());
        latest.map_or(Ok(()), |(gpu, tail)| gpu.synchronize_event(tail.event.handle))
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        let _ = self.synchronize();
    }
}
