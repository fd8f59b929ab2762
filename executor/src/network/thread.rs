//! The progress thread. It never calls a GPU's driver, so it cannot wait behind a kernel.
//!
//! A kernel cannot wake it, so it polls while a launch has yet to write to the outbox. Otherwise it sleeps
//! until a launch, a message or the next heartbeat. On the CPU the calling thread does the work, and this one
//! fills the gaps.
//!
//! The host does not see a graph being replayed, so each graph gets a node that announces its calls, and the thread
//! then polls closely until it has seen them. That node may be late, since the driver runs it in turn with the
//! application's host functions, and not every driver has it. So once a call has been captured, the thread also
//! polls for good.

use super::proxy::Proxy;
use crate::{Error, Result};
use msccl_base::fork::{Origin, PerProcess};
use msccl_base::lock;
use msccl_transport::ucx::Bell;
use msccl_wiring::{Capacity, Crossing, Processor};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Once, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How long it keeps polling closely after its latest work for a GPU, by spinning or with short naps.
const WATCH: Duration = Duration::from_millis(2);
/// The same while a replay has calls to come, between which it may compute for long.
const WATCH_IN_REPLAY: Duration = Duration::from_secs(1);
/// Over TCP it spins only for about the time of one hop, and then looks at short intervals. Linux tends to wake a
/// socket's reader on the core of its sender or of the interrupt. A thread that spins may stay stuck there behind a
/// busy one for many milliseconds, whereas one that naps is given an idle core when it wakes.
const SPIN_OVER_TCP: Duration = Duration::from_micros(50);
const NAP_OVER_TCP: Duration = Duration::from_micros(20);
/// Linux would otherwise let each nap end up to 50 µs late.
const TIMER_SLACK_NS: u64 = 1000;
/// Once it has stopped watching, it naps for a thousandth of the time that it has been idle, within these bounds.
const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// How long it stays out of the way of a calling thread.
const DEFERENCE: Duration = Duration::from_millis(4);

static RUNNING: PerProcess<Mutex<Vec<Weak<Progress>>>> = PerProcess::new();

/// How the thread polls during the [`WATCH`] that follows its latest work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Watch {
    /// On the CPU back end the calling thread moves the bytes, so this one sleeps at once.
    Never,
    Spinning,
    Napping,
}

/// What the thread does after a step that has found nothing.
#[derive(Debug, PartialEq, Eq)]
enum Pause {
    Yield,
    Nap,
    /// Until a message or the bell, or until it has to poll again.
    Sleep,
}

impl Watch {
    pub fn of(capacity: &Capacity) -> Watch {
        match (capacity.processor, capacity.crossing) {
            (Processor::Cpu, _) => Watch::Never,
            (Processor::Gpu(_), Some(Crossing::Tcp)) => Watch::Napping,
            (Processor::Gpu(_), _) => Watch::Spinning,
        }
    }

    fn pause(self, idle: Duration, is_in_replay: bool) -> Pause {
        match self {
            _ if idle >= if is_in_replay { WATCH_IN_REPLAY } else { WATCH } => Pause::Sleep,
            Watch::Never => Pause::Sleep,
            Watch::Napping if idle >= SPIN_OVER_TCP => Pause::Nap,
            Watch::Napping | Watch::Spinning => Pause::Yield,
        }
    }
}

pub(super) struct Progress {
    /// `None` once the rank has left.
    proxy: Mutex<Option<Proxy>>,
    thread: Mutex<Option<JoinHandle<()>>>,
    watch: Watch,
    /// See [`Proxy::awaits_kernel`].
    launched: AtomicU64,
    captured: AtomicBool,
    /// The latest capture, and what each replay of its graph adds to `launched`.
    capture: Mutex<Option<(u64, Arc<AtomicU64>)>>,
    /// Counts the times that another thread has had the proxy.
    borrowed: AtomicU64,
    leaving: AtomicBool,
    asleep: AtomicBool,
    bell: Arc<Bell>,
    origin: Origin,
}

/// Programs often end without destroying their communicators.
extern "C" fn leave_all() {
    let running = std::mem::take(&mut *lock(RUNNING.get()));
    running.iter().filter_map(Weak::upgrade).for_each(|it| it.leave());
}

impl Progress {
    pub fn start(proxy: Proxy, watch: Watch) -> Result<Arc<Progress>> {
        let progress = Arc::new(Progress {
            bell: Arc::clone(&proxy.links.channel.bell),
            proxy: Mutex::new(Some(proxy)),
            thread: Mutex::default(),
            watch,
            launched: AtomicU64::default(),
            captured: AtomicBool::default(),
            capture: Mutex::default(),
            borrowed: AtomicU64::default(),
            leaving: AtomicBool::default(),
            asleep: AtomicBool::default(),
            origin: Origin::here(),
        });
        let shared = Arc::clone(&progress);
        let thread = std::thread::Builder::new().name("msccl-network".into());
        let thread =
            thread.spawn(move || shared.serve()).map_err(Error::system("start a thread"))?;
        *lock(&progress.thread) = Some(thread);

        static AT_EXIT: Once = Once::new();
        // SAFETY: the function may run at any time.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(leave_all) });
        let mut running = lock(RUNNING.get());
        running.retain(|it| it.strong_count() > 0);
        running.push(Arc::downgrade(&progress));
        Ok(progress)
    }

    pub fn expect(&self, launched: u64) {
        self.launched.fetch_add(launched, SeqCst);
        self.wake();
    }

    /// As [`Progress::expect`], during a capture. `add_node` has its work run at each replay.
    pub fn expect_in_replays(
        self: &Arc<Self>,
        launched: u64,
        capture: u64,
        add_node: impl FnOnce(Box<dyn Fn() + Send + Sync>) -> Result<()>,
    ) {
        if launched == 0 {
            return;
        }
        let mut latest = lock(&self.capture);
        latest.take_if(|it| it.0 != capture);
        let (_, in_graph) = latest.get_or_insert_with(|| {
            let in_graph = Arc::<AtomicU64>::default();
            // A graph may outlive its communicator.
            let (progress, count) = (Arc::downgrade(self), Arc::clone(&in_graph));
            let announce =
                move || progress.upgrade().iter().for_each(|it| it.expect(count.load(SeqCst)));
            // Without the node, polling still finds the calls.
            let _ = add_node(Box::new(announce));
            (capture, in_graph)
        });
        in_graph.fetch_add(launched, SeqCst);
        self.captured.store(true, SeqCst);
        self.wake();
    }

    pub fn launched(&self) -> u64 {
        self.launched.load(SeqCst)
    }

    /// `None` once the rank has left.
    pub fn with_proxy<T>(&self, work: impl FnOnce(&mut Proxy) -> T) -> Option<T> {
        self.borrowed.fetch_add(1, SeqCst);
        let outcome = lock(&self.proxy).as_mut().map(work);
        self.wake();
        outcome
    }

    /// In a forked child it does nothing, and the absent thread's share keeps the connections open.
    pub fn leave(&self) {
        if self.origin.is_inherited() {
            return;
        }
        self.leaving.store(true, SeqCst);
        self.wake();
        // The lock makes a second caller wait too.
        let mut thread = lock(&self.thread);
        let _ = thread.take().map(JoinHandle::join);
    }

    fn wake(&self) {
        if self.asleep.swap(false, SeqCst) {
            self.bell.ring();
        }
    }

    fn serve(&self) {
        lock(&self.proxy).iter().for_each(|it| it.links.channel.move_this_thread_near());
        let _ = rustix::thread::set_current_timer_slack(TIMER_SLACK_NS.try_into().ok());
        let (mut worked, mut borrowed, mut launched) = (Instant::now(), 0, 0);
        while !self.leaving.load(SeqCst) {
            if std::mem::replace(&mut borrowed, self.borrowed.load(SeqCst)) != borrowed {
                std::thread::sleep(DEFERENCE);
                continue;
            }
            let mut guard = lock(&self.proxy);
            let Some(proxy) = &mut *guard else { return };
            let is_announced = std::mem::replace(&mut launched, self.launched()) != launched;
            if proxy.step() || is_announced {
                worked = Instant::now();
                continue;
            }
            let idle = worked.elapsed();
            let is_in_replay = self.captured.load(SeqCst) && proxy.awaits_kernel(launched);
            let pause = self.watch.pause(idle, is_in_replay);
            let armed = (pause == Pause::Sleep).then(|| proxy.links.arm()).flatten();
            let Some((network, until_beat)) = armed else {
                drop(guard);
                match pause {
                    Pause::Nap => std::thread::sleep(NAP_OVER_TCP),
                    Pause::Yield | Pause::Sleep => std::thread::yield_now(),
                }
                continue;
            };
            // From here on, whoever changes what is read below rings the bell.
            self.asleep.store(true, SeqCst);
            let awaited = if self.captured.load(SeqCst) { u64::MAX } else { launched };
            let (polls, longest) = (proxy.awaits_kernel(awaited), proxy.longest_sleep());
            drop(guard);
            let is_unchanged =
                (self.borrowed.load(SeqCst), self.launched()) == (borrowed, launched);
            if !self.leaving.load(SeqCst) && is_unchanged {
                let nap = (idle / 1000).clamp(SHORTEST_NAP, LONGEST_NAP);
                self.bell.sleep(&network, if polls { nap } else { until_beat.min(longest) });
            }
            if !self.asleep.swap(false, SeqCst) {
                worked = Instant::now();
            }
        }
        lock(&self.proxy).take().into_iter().for_each(Proxy::leave);
    }
}

#[test]
fn only_a_gpus_proxy_over_rdma_keeps_its_core_between_calls() {
    use Pause::*;
    use msccl_wiring::{ArenaLayout, Budget};
    let gpu = Processor::Gpu(Budget::of_gpu(132, 32, 8));
    let pauses = |processor, crossing| {
        let watch = Watch::of(&ArenaLayout::new(8, 4, processor, crossing).capacity());
        [(10, false), (500, false), (5_000, false), (5_000, true), (2_000_000, true)]
            .map(|(us, is_in_replay)| watch.pause(Duration::from_micros(us), is_in_replay))
    };
    assert_eq!(pauses(gpu, Crossing::GpuDirect), [Yield, Yield, Sleep, Yield, Sleep]);
    assert_eq!(pauses(gpu, Crossing::Staged), [Yield, Yield, Sleep, Yield, Sleep]);
    assert_eq!(pauses(gpu, Crossing::Tcp), [Yield, Nap, Sleep, Nap, Sleep]);
    assert_eq!(pauses(Processor::Cpu, Crossing::Tcp), [Sleep, Sleep, Sleep, Sleep, Sleep]);
}
