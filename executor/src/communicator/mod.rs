//! One rank's end of a group of ranks.

mod arenas;
mod collective;
mod control;
mod cpu_queue;
mod cut;
mod experts;
mod group;
mod kernels;
mod launcher;
mod lifecycle;
mod mechanisms;
mod order;
mod overlap;
mod programs;
mod recorder;
mod refusals;
mod registration;
mod routes;
mod sends;
mod setup;
mod team;
mod trace;
mod uneven;
mod unloading;
mod watch;
mod world;

pub use collective::Choice;
pub(crate) use experts::DispatcherState;
pub use group::Group;
pub use kernels::Specialise;
pub use lifecycle::{Lifecycle, MemoryUse, Start};
pub use refusals::Refused;
pub use trace::{Trace, TraceEvent};

use crate::cpu::{self, Interpreter};
use crate::network::{Network, Traffic};
use crate::operation::{Action, Call};
use crate::{Device, Error, Operation, Options, Result, Stream, UniqueId};
use msccl_base::lock;
use msccl_devices::DeviceInternals;
use msccl_selection::Selector;
use msccl_transport::bootstrap::{Bootstrap, Interrupt, share};
use msccl_wiring::Path;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::sync::{Arc, Mutex, MutexGuard};
use world::{Context, Resources, World};

/// One rank's end of a group of ranks, like an `ncclComm_t`.
///
/// All ranks make the same collective calls in the same order. After an error that a peer caused,
/// every call fails; make a new communicator.
///
/// A call that fails on a GPU holds back its stream's later work until the program has been given the
/// error, or has aborted. [`check`](Self::check), [`synchronize`](Self::synchronize), the next call and
/// [`OwnedStream::synchronize`](crate::OwnedStream::synchronize) all give it. A process that has asked
/// for none of them after 30 seconds is ended, with the error's message.
///
/// Dropping it waits for its calls to end, which [`Communicator::abort`] hastens. If one of them has
/// failed unnoticed, that ends the process too.
pub struct Communicator {
    world: World,
    bootstrap: Mutex<Bootstrap>,
    // The rest is dropped in this order: the first waits for the calls that use the others.
    state: Mutex<State>,
    /// `None` if all ranks are on this host.
    network: Option<Network>,
    faults: watch::Watched,
    mapped: arenas::Arenas,
    team: Arc<team::Team>,
}

/// What calls change.
struct State {
    resources: Resources,
    calls: Calls,
    is_suspended: bool,
}

/// What a rank keeps for each kind of call.
#[derive(Default)]
struct Calls {
    collectives: collective::Collectives,
    uneven: routes::Uneven,
    sends: sends::Sends,
    named: unloading::Named,
}

impl Communicator {
    /// Makes one rank, like `ncclCommInitRank`. It returns when all `ranks` have joined with the same id.
    pub fn join(
        id: &UniqueId,
        rank: usize,
        ranks: usize,
        device: &Device,
        options: &Options,
    ) -> Result<Communicator> {
        let start = Start { options: options.clone(), interrupt: Interrupt::default() };
        Self::start(id, (rank, ranks), device, &start)
    }

    /// Makes all ranks in this process, one for each device. A device may appear many times.
    pub fn local(devices: &[Device], options: &Options) -> Result<Vec<Communicator>> {
        setup::check_rank(0, devices.len())?;
        let seats = Bootstrap::local(devices.len(), options.bounded_timeout())?;
        let outcomes: Vec<_> = std::thread::scope(|scope| {
            let start = |(seat, device)| {
                let set_up = move || setup::set_up(seat, device, options);
                std::thread::Builder::new().spawn_scoped(scope, set_up)
            };
            let threads: Vec<_> = seats.into_iter().zip(devices).map(start).collect();
            let finish = |thread: std::io::Result<std::thread::ScopedJoinHandle<_>>| {
                let ended = thread.map_err(Error::system("start a thread"))?.join();
                ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            threads.into_iter().map(finish).collect()
        });
        outcomes.into_iter().collect()
    }

    /// Called by all ranks. Those that give one `color` form a new communicator, in order of `key`
    /// and then of rank.
    pub fn split(&self, color: Option<u32>, key: i32) -> Result<Option<Communicator>> {
        let start = Start { options: self.world.options.clone(), interrupt: Interrupt::default() };
        self.split_with(color, key, &start)
    }

    fn bootstrap(&self) -> Result<MutexGuard<'_, Bootstrap>> {
        if self.faults.is_inherited() {
            self.check()?;
        }
        Ok(lock(&self.bootstrap))
    }

    fn parts<'a>(&'a self, state: &'a mut State) -> (Context<'a>, &'a mut Calls) {
        let (Communicator { world, faults, network, team, .. }, State { resources, calls, .. }) =
            (self, state);
        (Context { world, faults, network: network.as_ref(), team, resources, tally: 0 }, calls)
    }

    /// The parts for a new call, which may name an algorithm.
    fn begin<'a>(
        &'a self,
        state: &'a mut State,
        algorithm: Option<&crate::Algorithm>,
    ) -> Result<(Context<'a>, &'a mut Calls)> {
        if state.is_suspended {
            return Err(Error::usage("the communicator is suspended; resume it first"));
        }
        let (mut cx, calls) = self.parts(state);
        algorithm.into_iter().for_each(|it| calls.make_room_for(&mut cx, it));
        Ok((cx, calls))
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.world.rank
    }

    /// How many ranks the communicator has.
    pub fn ranks(&self) -> usize {
        self.world.ranks
    }

    /// The device that this rank's calls run on.
    pub fn device(&self) -> &Device {
        &self.world.device
    }

    /// Puts a call on `stream`, after this communicator's earlier calls on any stream. On the CPU it
    /// returns when the call has ended.
    ///
    /// # Safety
    /// The operation's buffers are of the sizes that it implies and on this rank's device. Until the
    /// call has ended they stay allocated, and nothing else writes them or reads its output.
    pub unsafe fn enqueue(&self, operation: &Operation, stream: Stream) -> Result<()> {
        let on_this_thread = self.world.budget().is_none() && self.network.is_none();
        // SAFETY: as the caller promises.
        unsafe {
            match &operation.0 {
                Action::Collective(call) if on_this_thread && call.bias.is_none() => {
                    self.interpret(operation, call)
                }
                _ => group::submit(&[(self, operation, stream)]),
            }
        }
    }

    /// Runs a collective on this thread. A group's lists would take longer than a small call does.
    ///
    /// # Safety
    /// As for [`Communicator::enqueue`].
    unsafe fn interpret(&self, operation: &Operation, call: &Call) -> Result<()> {
        self.check()?;
        // Holding the lock keeps another thread's call out of the arena.
        let mut state = lock(&self.state);
        let parts = self.begin(&mut state, call.algorithm.as_ref());
        let (config, launch) = match parts
            .and_then(|(mut cx, calls)| calls.collectives.prepare(&mut cx, call, Stream::DEFAULT))
        {
            Ok(Some(prepared)) => prepared,
            Ok(None) => return Ok(()),
            Err(error) => {
                drop(state);
                return Err(group::refuse_all(&[(self, operation, Stream::DEFAULT)], error));
            }
        };
        if self.faults.notes_mechanisms() {
            self.note_mechanisms(&launcher::Work::Collective(config, launch), true);
        }
        // SAFETY: as the caller promises, and the tally is the communicator's own.
        unsafe {
            let tally = cpu::Tally::of(&launch.watch, launch.flags).inspect(|it| it.open());
            cpu::drive(&mut [Interpreter::new(&launch, config.spec)], self.world.polling);
            tally.filter(|_| self.peek().is_ok()).inspect(|it| it.close());
        }
        self.check()
    }

    /// Waits for the calls so far, and gives their error. Replays of graphs count too, unless
    /// NCCL_GRAPH_MIXING_SUPPORT is 0.
    pub fn synchronize(&self) -> Result<()> {
        if !self.faults.is_inherited() {
            self.faults.asking(|| lock(&self.state).resources.launcher.synchronize())?;
        }
        self.check()
    }

    /// Waits for the calls so far, and gives the error of one that has failed without the program's
    /// knowing.
    #[doc(hidden)]
    pub fn finish(&self) -> Result<()> {
        let wait = || _ = lock(&self.state).resources.launcher.synchronize();
        self.faults.unseen_fault(wait).map_or(Ok(()), Err)
    }

    /// Gives the error, if any, of the calls that have run so far. It does not wait, like
    /// `ncclCommGetAsyncError`.
    pub fn check(&self) -> Result<()> {
        self.faults.fetch()
    }

    /// As [`Communicator::check`], but a failed call goes on holding its stream back.
    #[doc(hidden)]
    pub fn peek(&self) -> Result<()> {
        self.faults.peek()
    }

    /// [`Communicator::check`] on the thread that made the latest call, and otherwise `peek`. Another
    /// thread is likely a framework's watchdog, beside which the caller may be about to read the output.
    #[doc(hidden)]
    pub fn poll(&self) -> Result<()> {
        if self.faults.is_latest_caller() { self.check() } else { self.peek() }
    }

    /// Frees every call that waits for a peer, from any thread. All later calls fail.
    pub fn abort(&self) {
        self.faults.abort();
        self.world.interrupt.abort();
    }

    /// Gives every rank's `value` on the host. It is also a barrier.
    #[doc(hidden)]
    pub fn share<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        share(&mut *self.bootstrap()?, Ok(value))
    }

    /// Stands for a model's layer between timed calls. The CPU back end does nothing.
    #[doc(hidden)]
    pub fn enqueue_empty_kernel(&self, stream: crate::Stream) -> Result<()> {
        let gpu = self.world.device.driver().gpu();
        gpu.map_or(Ok(()), |gpu| lock(&self.state).resources.launcher.launch_empty(gpu, stream))
    }

    #[doc(hidden)]
    pub fn path_to(&self, peer: usize) -> Path {
        self.world.path_to(peer)
    }

    /// What the latest collective ran.
    #[doc(hidden)]
    pub fn last_choice(&self) -> Option<Choice> {
        lock(&self.state).calls.collectives.last_choice()
    }

    /// The name of the schedule that was last chosen for an uneven call or a dispatcher.
    #[doc(hidden)]
    pub fn last_routes(&self) -> Option<String> {
        lock(&self.state).calls.uneven.latest.as_ref().map(|it| it.name.clone())
    }

    /// `None` if all ranks are on one host.
    #[doc(hidden)]
    pub fn network_traffic(&self) -> Option<Traffic> {
        self.network.as_ref()?.traffic()
    }

    #[doc(hidden)]
    pub fn selector(&self) -> &Selector {
        &self.world.selector
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if let Some(error) = self.finish().err().filter(|_| !std::thread::panicking()) {
            self.faults.end_process(&error, "drops the communicator without asking for the error");
        }
    }
}

impl std::fmt::Debug for Communicator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rank {} of {} on {:?}", self.world.rank, self.world.ranks, self.world.device)
    }
}
