//! A check that the kernel orders its memory accesses as separate GPUs need.
//! docs/internals/verifier.md says what it sees.
//!
//! The host keeps more order than a GPU, so a missing fence gives no wrong data here. Instead the shim
//! reports each operation, and [`model`] works out which accesses a GPU would be free to reorder.
//!
//! ```ignore
//! let machine = Machine::new(32, seed);
//! let comms = Communicator::local(&machine.gpus(ranks), &options)?;
//! // ... any calls ...
//! machine.assert_ordered();
//! ```

mod clock;
mod history;
pub(crate) mod model;
pub(crate) mod pollers;
pub(crate) mod stand_in;

use crate::emulated::shim::{self, Event, Operation, Site};
use crate::emulated::{Emulated, Monitor};
use model::{Grid, Model, Outcome, Scope, scope_of};
use msccl_base::{Address, lock};
use msccl_devices::{Device, DeviceInternals, MemoryKind};
use msccl_kernels::{Fp8Flavour, Routine};
use pollers::{Crowd, Pollers};
use rustc_hash::FxHashMap;
use std::collections::{BTreeSet, HashSet};
use std::ops::Range;
use std::sync::{Arc, Mutex};

/// A call of a primitive in the device source.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Call {
    pub file: String,
    pub line: u32,
    pub operation: Operation,
}

/// An ordering that the model takes to have another scope, or none. The kernel runs as it is.
#[derive(Clone)]
pub(crate) struct Mutant {
    pub call: Call,
    pub scope: Option<Scope>,
}

/// Sees, and may change, each launch before it runs.
type Tap = Box<dyn FnMut(&mut shim::Launch) + Send>;

#[derive(Default)]
struct State {
    model: Model,
    /// The first fault. The model stops there.
    fault: Option<String>,
    mutant: Option<Mutant>,
    tap: Option<Tap>,
    routines: HashSet<Routine>,
    gpu_memory: Vec<Range<Address>>,
    /// `None` unless a test has asked for it.
    crowd: Option<Crowd>,
    /// The calls that have been made, but for plain accesses, with the scope that the model gives each.
    scopes: FxHashMap<(Site, Operation), Option<Scope>>,
}

impl Call {
    fn at(site: Site, operation: Operation) -> Call {
        Call { file: site.file().to_owned(), line: site.line, operation }
    }
}

impl State {
    fn check(&mut self, step: impl FnOnce(&mut Model) -> Outcome) {
        if self.fault.is_none() {
            self.fault = step(&mut self.model).err().map(|it| self.model.describe(&it));
        }
    }

    fn scope(&mut self, &Event { site, operation, .. }: &Event) -> Option<Scope> {
        if site.line == 0 || matches!(operation, Operation::LoadPlain | Operation::StorePlain) {
            return None;
        }
        *self.scopes.entry((site, operation)).or_insert_with(|| {
            let mutant = self.mutant.as_ref().filter(|it| it.call == Call::at(site, operation));
            mutant.map_or(scope_of(operation), |it| it.scope)
        })
    }
}

/// Emulated GPUs of one process, with random delays, whose accesses are checked.
pub(crate) struct Machine {
    warp_lanes: u32,
    seeds: Mutex<fastrand::Rng>,
    state: Arc<Mutex<State>>,
}

/// How a GPU appears to the executor. The model takes every one for a GPU of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pose {
    Separate,
    /// Its buffers are out of its peers' reach, as those of a memory pool are.
    Unreachable,
    /// All that pose like this appear as one GPU, for which some calls have a mode of their own.
    Shared,
    /// It has peer access, over a link that may tear LL128's lines.
    OnPcie,
    /// They may also tear in its own memory, as on AMD's consumer GPUs.
    WithoutLl128,
}

impl Machine {
    /// Its GPUs pose as NVIDIA's with warps of 32 lanes, and as gfx942 with 64. The seed picks the delays.
    pub fn new(warp_lanes: u32, seed: u64) -> Machine {
        Machine {
            warp_lanes,
            seeds: Mutex::new(fastrand::Rng::with_seed(seed)),
            state: Arc::default(),
        }
    }

    /// New GPUs, one for each rank.
    pub fn gpus(&self, count: usize) -> Vec<Device> {
        (0..count).map(|_| self.gpu(Pose::Separate)).collect()
    }

    pub fn gpu(&self, pose: Pose) -> Device {
        let warp_lanes = self.warp_lanes;
        let (line_lanes, fp8) = match warp_lanes {
            32 => (8, Fp8Flavour::Ocp),
            64 => (4, Fp8Flavour::Fnuz),
            _ => panic!("no GPU has warps of {warp_lanes} lanes"),
        };
        let mut device = Emulated::new(warp_lanes, line_lanes, 16, fp8);
        let checked = self.add_gpu();
        if pose != Pose::Shared {
            device.info.identity = format!("GPU {}", checked.gpu);
        }
        device.is_reachable = pose != Pose::Unreachable;
        device.has_whole_lines = match pose {
            Pose::OnPcie => [true, false],
            Pose::WithoutLl128 => [false; 2],
            _ => [true; 2],
        };
        device.delays = Mutex::new(lock(&self.seeds).fork());
        device.monitor = Some(Box::new(checked));
        Device::over(Arc::new(device))
    }

    fn add_gpu(&self) -> Checked {
        let gpu = lock(&self.state).model.add_gpu();
        Checked { gpu, warp_lanes: self.warp_lanes, state: Arc::clone(&self.state) }
    }

    /// The first two accesses that lacked an order. A call that fails gives up its waits, so after one
    /// this means nothing.
    pub fn fault(&self) -> Option<String> {
        lock(&self.state).fault.clone()
    }

    #[track_caller]
    pub fn assert_ordered(&self) {
        if let Some(fault) = self.fault() {
            panic!("{fault}");
        }
    }

    pub fn has_run(&self, routine: Routine) -> bool {
        lock(&self.state).routines.contains(&routine)
    }

    pub fn calls_made(&self) -> BTreeSet<Call> {
        lock(&self.state)
            .scopes
            .keys()
            .map(|&(site, operation)| Call::at(site, operation))
            .collect()
    }

    /// The most warps that have polled one sector of host memory in a launch, since this was last asked.
    pub fn take_crowd(&self) -> Crowd {
        lock(&self.state).crowd.replace(Crowd::default()).unwrap_or_default()
    }

    pub fn with_mutant(self, mutant: Mutant) -> Machine {
        lock(&self.state).mutant = Some(mutant);
        self
    }

    pub fn tap(&self, tap: impl FnMut(&mut shim::Launch) + Send + 'static) {
        lock(&self.state).tap = Some(Box::new(tap));
    }

    /// Plays the proxy or the watchdog, which acquire flags and then read `data` without waiting for a stream.
    pub fn poll_from_host(&self, gpu: usize, flags: &[Address], data: Range<Address>) {
        lock(&self.state).check(|model| model.poll_from_host(gpu, flags, data));
    }
}

/// A missing order may also give wrong data or a timeout, on which the test fails first.
impl Drop for Machine {
    fn drop(&mut self) {
        if let Some(fault) = self.fault().filter(|_| std::thread::panicking()) {
            eprintln!("the check of memory ordering has found that {fault}");
        }
    }
}

/// Feeds the model with all that happens on one GPU.
struct Checked {
    gpu: usize,
    warp_lanes: u32,
    state: Arc<Mutex<State>>,
}

impl Monitor for Checked {
    fn allocated(&self, memory: Range<Address>, kind: MemoryKind) {
        lock(&self.state).gpu_memory.extend((kind != MemoryKind::Host).then(|| memory.clone()));
        if matches!(kind, MemoryKind::Polled | MemoryKind::Host) {
            lock(&self.state).model.history.add_uncached(memory);
        }
    }

    fn freed(&self, memory: Range<Address>) {
        let state = &mut *lock(&self.state);
        state.gpu_memory.retain(|it| *it != memory);
        state.model.history.forget(memory);
    }

    fn host_writes(&self, memory: Range<Address>) {
        lock(&self.state).check(|model| model.copy(self.gpu, memory, true));
    }

    fn host_reads(&self, memory: Range<Address>) {
        lock(&self.state).check(|model| model.copy(self.gpu, memory, false));
    }

    /// A launch holds the lock except while it pauses, so the model knows which store each load reads.
    fn run(&self, mut launch: shim::Launch) {
        let mut state = lock(&self.state);
        state.tap.iter_mut().for_each(|tap| tap(&mut launch));
        let (routine, blocks, threads) = (launch.routine(), launch.blocks, launch.threads);
        state.routines.insert(routine);
        // Whether the others start early depends on the GPU and the grid, so each must be ready to.
        let starts_early = routine != Routine::Accumulate;
        let grid = Grid { routine, blocks, threads, warp_lanes: self.warp_lanes };
        let mut running = state.model.start(self.gpu, grid, starts_early);
        let mut pollers = state.crowd.is_some().then(Pollers::default);
        let mut held = Some(state);
        launch.run(Some(&mut |event| match (event.operation, &mut held) {
            (Operation::Pause, _) => held = None,
            (_, None) => held = Some(lock(&self.state)),
            (_, Some(state)) => {
                pollers.iter_mut().for_each(|it| it.see(event, self.warp_lanes));
                let scope = state.scope(event);
                state.check(|model| model.apply(&mut running, event, scope));
            }
        }));
        let state = &mut *held.expect("a launch resumes after each pause");
        state.check(|model| model.end(&mut running));
        if let Some((pollers, largest)) = pollers.zip(state.crowd.as_mut()) {
            let crowd = pollers.largest_crowd(&state.gpu_memory);
            *largest = std::cmp::max_by_key(largest.clone(), crowd, |it| it.warps);
        }
    }
}
