//! The kernels of one GPU: compiling them in the background, and loading them when that is safe.
//!
//! Loading waits for every running kernel, and holds up the process's launches meanwhile. A call of
//! ours may be running until this very thread makes another, so a module is loaded only while none is
//! pending. Until then calls run the general module, which start-up has loaded.

use crate::stream::Event;
use crate::{Device, Function, Gpu, Module};
use msccl_base::fork::PerProcess;
use msccl_base::wait::{self, Wait};
use msccl_base::{Error, Result, lock};
use msccl_kernels::{KernelSpec, THREAD_COUNTS};
use rustc_hash::FxHashMap;
use std::sync::{
    Arc, Mutex, Once, OnceLock, PoisonError, RwLock, RwLockReadGuard, TryLockError, Weak,
};
use std::thread::JoinHandle;

/// One for each routine.
type Images = Arc<OnceLock<Result<Vec<Vec<u8>>>>>;

#[derive(Default)]
pub(crate) struct Table {
    compiled: Mutex<FxHashMap<KernelSpec, Images>>,
    /// They stay until the process ends.
    loaded: Mutex<FxHashMap<KernelSpec, Module>>,
    /// The event that follows each communicator's latest call.
    latest_calls: Mutex<Vec<Weak<Event>>>,
    /// Launches share it, and a load has it alone.
    gate: RwLock<()>,
}

/// Why a module is not loaded yet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Obstacle {
    Compiling,
    PendingCalls,
}

pub struct Modules<'a> {
    pub(crate) device: &'a Device,
    pub(crate) gpu: &'a dyn Gpu,
}

impl<'a> Modules<'a> {
    /// No module is loaded while the work before `event` is pending.
    pub fn defer_to(&self, event: &Arc<Event>) {
        let mut events = lock(&self.device.modules.latest_calls);
        events.retain(|it| it.strong_count() > 0);
        events.push(Arc::downgrade(event));
    }

    /// To be held from a launch until its event has been recorded.
    pub fn hold_off_loads(&self) -> RwLockReadGuard<'a, ()> {
        self.device.modules.gate.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts to compile the module if nobody has, and loads it if that can be done now.
    pub fn try_load(&self, spec: KernelSpec) -> Result<std::result::Result<Module, Obstacle>> {
        let table = &self.device.modules;
        let loaded = || lock(&table.loaded).get(&spec).copied();
        if let Some(module) = loaded() {
            return Ok(Ok(module));
        }
        let compiled = self.compile(spec)?;
        let Some(images) = compiled.get() else { return Ok(Err(Obstacle::Compiling)) };
        // A later call tries again, since the cause may be mended by then.
        let images = images
            .as_ref()
            .map_err(Error::clone)
            .inspect_err(|_| _ = lock(&table.compiled).remove(&spec))?;
        let load = || {
            if let Some(module) = loaded() {
                return Ok(module);
            }
            self.load(images).inspect(|&module| _ = lock(&table.loaded).insert(spec, module))
        };
        Ok(self.while_idle(load).transpose()?.or_else(loaded).ok_or(Obstacle::PendingCalls))
    }

    /// Runs driver calls that wait for every kernel, unless a call of ours is pending.
    pub fn while_idle<T>(&self, calls: impl FnOnce() -> T) -> Option<T> {
        let table = &self.device.modules;
        // A launch blocks when its queue is full, perhaps until this thread has made its own.
        let _alone = match table.gate.try_write() {
            Err(TryLockError::WouldBlock) => return None,
            held => held,
        };
        let events: Vec<_> = lock(&table.latest_calls).iter().filter_map(Weak::upgrade).collect();
        (!events.iter().any(|it| self.gpu.is_pending(it.handle))).then(calls)
    }

    fn load(&self, images: &[Vec<u8>]) -> Result<Module> {
        let mut module = self
            .gpu
            .load(images)?
            .map(|handle| Function { handle, resident: [0; THREAD_COUNTS.len()] });
        for function in &mut module {
            for (resident, threads) in function.resident.iter_mut().zip(THREAD_COUNTS) {
                *resident = self.gpu.occupancy(function.handle, threads)?
                    * self.gpu.gpu_info().multiprocessors;
            }
        }
        Ok(module)
    }

    fn compile(&self, spec: KernelSpec) -> Result<Images> {
        let mut compiled = lock(&self.device.modules.compiled);
        if let Some(images) = compiled.get(&spec) {
            return Ok(Arc::clone(images));
        }
        let (device, images) = (self.device.clone(), Images::default());
        // Other communicators may want the module too, so this one's abort does not reach the thread.
        let (outcome, timeout) = (Arc::clone(&images), Wait::start().timeout);
        let compile = move || {
            let compile = || device.driver.gpu().map(|gpu| gpu.compile(&spec));
            let compile = std::panic::AssertUnwindSafe(|| wait::bounded(timeout, None, compile));
            let images = std::panic::catch_unwind(compile).ok().flatten();
            _ = outcome
                .set(images.unwrap_or_else(|| Err(Error::device("the kernel's compiler crashed"))));
        };
        let thread = std::thread::Builder::new().name("msccl-compile".into()).spawn(compile);
        finish_before_exit(thread.map_err(Error::system("start a thread"))?);
        compiled.insert(spec, Arc::clone(&images));
        Ok(images)
    }
}

/// A compiler crashes if its library's destructors run beneath it. Those that it registers later
/// run before our handler, but after the destructors of the exiting thread, so both wait.
fn finish_before_exit(thread: JoinHandle<()>) {
    static COMPILING: PerProcess<Mutex<Vec<JoinHandle<()>>>> = PerProcess::new();
    extern "C" fn finish() {
        let mut threads = lock(COMPILING.get());
        threads.drain(..).for_each(|it| _ = it.join());
    }
    struct FinishOnMainThread;
    impl Drop for FinishOnMainThread {
        fn drop(&mut self) {
            if rustix::thread::gettid() == rustix::process::getpid() {
                finish();
            }
        }
    }
    thread_local!(static GUARD: FinishOnMainThread = const { FinishOnMainThread });
    static AT_EXIT: Once = Once::new();
    let _ = GUARD.try_with(|_| ());
    // SAFETY: the function may run at any time.
    AT_EXIT.call_once(|| _ = unsafe { libc::atexit(finish) });
    lock(COMPILING.get()).push(thread);
}
