//! Which module runs a call: the one for its type and op once that is loaded, or else the general one.

use super::watch::Faults;
use super::world::World;
use crate::{Error, Options, Result};
use msccl_base::wait::Wait;
use msccl_devices::{Module, Modules, Obstacle};
use msccl_kernels::KernelSpec;
use rustc_hash::FxHashMap;
use std::time::{Duration, Instant};

/// The longest that a call waits for its module to compile, and for pending calls to end.
const TIMEOUT: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_micros(200);

/// What a call does while the module for its type and op is being compiled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Specialise {
    /// It waits briefly, and then runs the general module.
    #[default]
    InBackground,
    /// It waits, as a benchmark must.
    BeforeUse,
    /// None is compiled, which tests the general module.
    Never,
}

enum Special {
    Loaded(Box<Module>),
    /// Calls wait for it again at `next_wait`, and then ever more rarely.
    Wanted {
        next_wait: Instant,
        interval: Duration,
    },
}

pub(super) struct Kernels {
    pub general: Module,
    special: FxHashMap<KernelSpec, Special>,
    /// How many of those are not loaded yet.
    wanted: usize,
}

impl Kernels {
    pub fn new(modules: &Modules, general: KernelSpec, options: &Options) -> Result<Kernels> {
        let (wait, mut deadline) = (Wait::start(), Instant::now() + options.bounded_timeout());
        loop {
            wait.check_abort()?;
            match modules.try_load(general)? {
                Ok(general) => {
                    return Ok(Kernels { general, special: FxHashMap::default(), wanted: 0 });
                }
                Err(Obstacle::Compiling) => deadline = Instant::now() + options.bounded_timeout(),
                Err(Obstacle::PendingCalls) if Instant::now() < deadline => {}
                Err(Obstacle::PendingCalls) => {
                    return Err(Error::usage(
                        "cannot load a kernel while other calls on the GPU do not end",
                    ));
                }
            }
            std::thread::sleep(10 * POLL);
        }
    }

    #[inline]
    pub fn is_loaded(&self, spec: &KernelSpec) -> bool {
        spec.general || matches!(self.special.get(spec), Some(Special::Loaded(_)))
    }

    #[inline]
    pub fn module(&self, spec: &KernelSpec) -> &Module {
        match self.special.get(spec) {
            Some(Special::Loaded(module)) => module,
            _ => &self.general,
        }
    }

    #[inline]
    pub fn wants_any(&self) -> bool {
        self.wanted != 0
    }

    /// Loads the modules that earlier calls went without, if that can be done now. Their own calls may never find the GPU
    /// idle, as when each reduce-scatter of a training step is made while an all-gather is pending.
    #[cold]
    pub fn load_wanted(&mut self, modules: &Modules, world: &World) -> Result<()> {
        for (&spec, special) in
            self.special.iter_mut().filter(|it| matches!(it.1, Special::Wanted { .. }))
        {
            // If it cannot be compiled, a call that needs it gets the error.
            if let Ok(Ok(module)) = world.bounded(|| modules.try_load(spec)) {
                (*special, self.wanted) = (Special::Loaded(Box::new(module)), self.wanted - 1);
            }
        }
        Ok(())
    }

    /// Tries to load the module. A graph keeps the one that it is `captured` with, so it waits longer.
    #[cold]
    pub fn seek(
        &mut self,
        modules: &Modules,
        (world, faults): (&World, &Faults),
        spec: KernelSpec,
        captured: bool,
    ) -> Result<()> {
        if world.options.specialise == Specialise::Never {
            return Ok(());
        }
        let awaits_compiler = captured || world.options.specialise == Specialise::BeforeUse;
        let mut start = Instant::now();
        let special = self.special.entry(spec).or_insert_with(|| {
            self.wanted += 1;
            Special::Wanted { next_wait: start, interval: 4 * TIMEOUT }
        });
        let Special::Wanted { next_wait, interval } = special else { return Ok(()) };
        let timeout = if captured || start >= *next_wait { TIMEOUT } else { Duration::ZERO };
        let obstacle = loop {
            match world.bounded(|| modules.try_load(spec))? {
                Ok(module) => {
                    (*special, self.wanted) = (Special::Loaded(Box::new(module)), self.wanted - 1);
                    return Ok(());
                }
                Err(Obstacle::Compiling) if awaits_compiler => start = Instant::now(),
                Err(obstacle) if start.elapsed() >= timeout => break obstacle,
                Err(_) => {}
            }
            faults.fetch()?;
            std::thread::sleep(POLL);
        };
        if !timeout.is_zero() {
            (*next_wait, *interval) = (Instant::now() + *interval, 2 * *interval);
            let until = match obstacle {
                Obstacle::Compiling => "its own is compiled",
                Obstacle::PendingCalls => "no call is pending on the GPU",
            };
            let (KernelSpec { dtype, reduction, .. }, log) = (spec, &world.options.log);
            match captured {
                true => log.notice(world.rank, format_args!("a graph captures {dtype} {reduction:?} with the slow general kernel, since other calls are pending on the GPU")),
                false => log.info(world.rank, format_args!("{dtype} {reduction:?} runs the general kernel until {until}")),
            }
        }
        Ok(())
    }
}
