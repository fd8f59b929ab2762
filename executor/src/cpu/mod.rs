//! The CPU back end. The calling thread interprets the same pages and launch records as the kernel,
//! and gives the same bits. Every message travels as in the Simple protocol.

mod flows;
mod handshake;
mod interpreter;
mod moves;
mod sends;
mod sort;
mod sums;
mod tally;

pub(crate) use flows::{Flows, scratch_bytes};
pub(crate) use handshake::{header_offset, tagged};
pub(crate) use interpreter::Interpreter;
pub(crate) use moves::accumulate;
pub(crate) use sends::Sends;
pub(crate) use sort::Sort;
pub(crate) use sums::Sums;
pub(crate) use tally::Tally;

use crate::Address;
use msccl_kernels::records::*;
use std::mem::offset_of;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

const NOTE_PERIOD: Duration = Duration::from_millis(10);

/// # Safety
/// `address` is an aligned word that outlives the result and is only ever accessed atomically.
pub(crate) unsafe fn word<'a>(address: Address) -> &'a AtomicU64 {
    // SAFETY: as the caller promises.
    unsafe { AtomicU64::from_ptr(address as *mut u64) }
}

/// # Safety
/// `count` values at `address` outlive the result, and nothing else writes them meanwhile.
pub(crate) unsafe fn list<'a, T>(address: Address, count: usize) -> &'a [T] {
    // SAFETY: as the caller promises.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(address as *const T, count) } }
}

/// # Safety
/// As for [`list`], and nothing else reads them either.
pub(crate) unsafe fn list_mut<'a, T>(address: Address, count: usize) -> &'a mut [T] {
    if count == 0 {
        &mut []
    } else {
        // SAFETY: as the caller promises.
        unsafe { std::slice::from_raw_parts_mut(address as *mut T, count) }
    }
}

/// # Safety
/// As for [`list`] and [`list_mut`].
pub(crate) unsafe fn copy(from: Address, to: Address, bytes: u64) {
    // SAFETY: as the caller promises.
    unsafe { list_mut::<u8>(to, bytes as usize).copy_from_slice(list(from, bytes as usize)) }
}

fn now_ns() -> u64 {
    static START: OnceLock<Instant> = OnceLock::new();
    START.get_or_init(Instant::now).elapsed().as_nanos() as u64 + 1
}

/// What to add to the addresses of an arena's first half, in the call of this epoch.
pub(crate) fn half(launch: &Launch, epoch: u64) -> u64 {
    (epoch & 1) * u64::from(launch.half_bytes)
}

/// Tells the log that one of the `RAN_` mechanisms runs, if it wants to know.
///
/// # Safety
/// The launch's report is live.
unsafe fn tell_mechanism(launch: &Launch, ran: u32) {
    if launch.flags & LAUNCH_TELLS != 0 {
        // SAFETY: as the caller promises.
        unsafe { word(launch.watch.report + u64::from(RAN_OFFSET + 8 * ran)) }
            .store(1, Ordering::Release);
    }
}

/// How a CPU rank waits for its peers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Polling {
    Spin,
    /// There are more ranks than cores, or polls are system calls anyway.
    Yield,
}

/// What became of an attempt to go on.
#[derive(Clone, Copy)]
pub(crate) enum Turn {
    Ended,
    Moved,
    /// With what to report if it stays so.
    Blocked(Report),
    Failed(Report),
}

impl Turn {
    /// Takes a turn of each of some independent parts. An error says what one waits for.
    fn of_all(turns: impl Iterator<Item = Result<Turn, Report>>) -> Turn {
        let mut outcome = Turn::Ended;
        for turn in turns.map(|it| it.unwrap_or_else(Turn::Blocked)) {
            match (turn, outcome) {
                (Turn::Failed(_), _) => return turn,
                (Turn::Moved, _) | (_, Turn::Ended) => outcome = turn,
                _ => {}
            }
        }
        outcome
    }
}

pub(crate) fn fault(cause: u32, peer: usize) -> Report {
    Report { cause: cause.into(), peer: peer as u64, ..Report::default() }
}

/// Work that never blocks the thread, so that one thread can drive several ranks.
pub(crate) trait Task {
    /// # Safety
    /// The memory that the task names is live.
    unsafe fn advance(&mut self) -> Turn;
    fn watch(&self) -> Watch;
    /// Names the peers that it waits for, besides the one that its latest turn named.
    ///
    /// # Safety
    /// As for `advance`.
    unsafe fn awaited(&self, peer: &mut dyn FnMut(usize));
}

/// Runs all tasks to their end. A task that fails leaves its communicator's report.
///
/// # Safety
/// As for [`Task::advance`].
pub(crate) unsafe fn drive<T: Task>(mut tasks: &mut [T], polling: Polling) {
    let (mut waiting, mut noted) = (Waiting::new(polling), Duration::ZERO);
    while !tasks.is_empty() {
        let (mut moved, idle) = (false, waiting.idle());
        let takes_notes = idle > noted + NOTE_PERIOD;
        if takes_notes || idle < noted {
            noted = idle;
        }
        for index in (0..tasks.len()).rev() {
            // SAFETY: as the caller promises.
            let turn = unsafe { tasks[index].advance() };
            moved |= !matches!(turn, Turn::Blocked(_));
            if let (Turn::Blocked(report), true) = (turn, takes_notes) {
                // SAFETY: as the caller promises.
                unsafe { note_waits(&tasks[index], report.peer as usize, idle) };
            }
            // SAFETY: the report lives as long as the communicator.
            if unsafe { is_over(turn, tasks[index].watch(), idle) } {
                let last = tasks.len() - 1;
                if index != last {
                    tasks.swap(index, last);
                }
                tasks = &mut tasks[..last];
            }
        }
        if moved { waiting = Waiting::new(polling) } else { waiting.pause() }
    }
}

/// As in `kernels/device/wait.h`, it tells the watchdog whom a call waits for.
///
/// # Safety
/// As for [`Task::advance`].
#[cold]
unsafe fn note_waits(task: &impl Task, first: usize, idle: Duration) {
    let watch = task.watch();
    // SAFETY: the report has a word for each rank.
    unsafe {
        let mut note = |peer: usize| {
            word(watch.report + u64::from(WAITS_OFFSET) + 8 * peer as u64)
                .store(idle.as_millis() as u64 + 1, Ordering::Relaxed)
        };
        note(first);
        task.awaited(&mut note);
        note_call(watch);
    }
}

/// # Safety
/// `watch` names live memory.
unsafe fn note_call(watch: Watch) {
    // SAFETY: as the caller promises.
    unsafe {
        let number =
            word(watch.counters + offset_of!(Counters, calls) as u64).load(Ordering::Relaxed);
        let note = WaitNote { call: watch.call, program: watch.program, number, fresh: 1 };
        let start = watch.report + size_of::<Report>() as u64;
        for (value, address) in
            bytemuck::cast::<_, [u64; 4]>(note).into_iter().zip((start..).step_by(8))
        {
            word(address).store(value, Ordering::Release);
        }
    }
}

/// Whether a task has ended, or has failed, which is then reported.
///
/// # Safety
/// `watch.report` is live.
#[inline]
unsafe fn is_over(turn: Turn, watch: Watch, idle: Duration) -> bool {
    let report = match turn {
        Turn::Ended => return true,
        Turn::Moved => return false,
        Turn::Failed(report) => report,
        // SAFETY: as the caller promises.
        Turn::Blocked(_) if unsafe { word(watch.report) }.load(Ordering::Relaxed) != 0 => {
            fault(CAUSE_ABORTED, 0)
        }
        Turn::Blocked(report) if idle > Duration::from_millis(watch.timeout_ms) => report,
        Turn::Blocked(_) => return false,
    };
    // SAFETY: as the caller promises.
    unsafe { publish(watch, report) };
    true
}

/// # Safety
/// `watch.report` is live.
unsafe fn publish(watch: Watch, report: Report) {
    // SAFETY: as the caller promises.
    unsafe { note_call(watch) };
    for (offset, value) in [
        (offset_of!(Report, block), report.block),
        (offset_of!(Report, step), report.step),
        (offset_of!(Report, peer), report.peer),
        (offset_of!(Report, detail), report.detail),
        (offset_of!(Report, more_detail), report.more_detail),
        (offset_of!(Report, cause), report.cause),
    ] {
        // SAFETY: as the caller promises.
        unsafe { word(watch.report + offset as u64) }.store(value, Ordering::Release);
    }
}

/// Spins while the peer is likely to be running, then yields, and at last sleeps.
struct Waiting {
    spins_left: u32,
    since: Option<Instant>,
}

impl Waiting {
    fn new(polling: Polling) -> Self {
        Waiting { spins_left: if polling == Polling::Spin { 2000 } else { 0 }, since: None }
    }

    fn idle(&self) -> Duration {
        self.since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn pause(&mut self) {
        if self.spins_left > 0 {
            self.spins_left -= 1;
            std::hint::spin_loop();
        } else if self.since.get_or_insert_with(Instant::now).elapsed() < Duration::from_millis(20)
        {
            std::thread::yield_now();
        } else {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}
