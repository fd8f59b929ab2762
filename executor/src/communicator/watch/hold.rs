//! Keeps a failed call's output from passing for a result.
//!
//! On a GPU, a call has long returned when it fails, and the stream's later work would read whatever
//! its output then holds. So the thread that reports a fault goes on spinning (`report` in
//! `kernels/device/wait.h`), and the stream stays blocked, until the host *releases* it. The host does
//! so once the program has been given the error, or has aborted. If neither happens, it ends the process.

use super::Faults;
use crate::{Error, Result, Stream};
use msccl_base::lock;
use msccl_devices::Holder;
use msccl_kernels::records::Report;
use std::collections::VecDeque;
use std::mem::offset_of;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

/// The bit of the report's `released` that stays. The bits below it count the threads that are asking.
const FOR_GOOD: u64 = 1 << 32;
/// PyTorch's pools have as many streams.
const REMEMBERED_STREAMS: usize = 128;

pub(super) struct Hold {
    /// How long a failed call waits for the program to ask.
    grace: Duration,
    /// The thread and the stream of the latest launch, and the streams before that.
    caller: AtomicUsize,
    stream: AtomicUsize,
    streams: Mutex<VecDeque<Stream>>,
    /// Some thread has seen the error without releasing the stream.
    is_seen: AtomicBool,
    /// When the watchdog first found the stream held.
    since: OnceLock<Instant>,
}

impl Hold {
    pub fn new(grace: Duration) -> Hold {
        Hold {
            grace,
            caller: AtomicUsize::default(),
            stream: AtomicUsize::new(usize::MAX),
            streams: Mutex::default(),
            is_seen: AtomicBool::default(),
            since: OnceLock::new(),
        }
    }
}

/// Differs between all threads that live at the same time.
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|it| std::ptr::from_ref(it) as usize)
}

impl Faults {
    fn released(&self) -> &AtomicU64 {
        self.field(offset_of!(Report, released))
    }

    pub(super) fn release(&self) {
        self.released().fetch_or(FOR_GOOD, SeqCst);
    }

    fn is_released(&self) -> bool {
        self.released().load(SeqCst) & FOR_GOOD != 0
    }

    /// Comes before each launch on a GPU.
    #[inline]
    pub fn note_launch(&self, stream: Stream) {
        let (hold, raw) = (&self.hold, stream.as_raw() as usize);
        hold.caller.store(this_thread(), Relaxed);
        if hold.stream.load(Relaxed) != raw {
            let mut streams = lock(&hold.streams);
            hold.stream.store(raw, Relaxed);
            streams.retain(|&it| it != stream);
            streams.truncate(REMEMBERED_STREAMS - 1);
            streams.push_front(stream);
        }
    }

    pub fn is_latest_caller(&self) -> bool {
        self.hold.caller.load(Relaxed) == this_thread()
    }

    /// Gives the fault to a caller that hands it on to the program, and lets the streams go on.
    #[inline]
    pub fn fetch(&self) -> Result<()> {
        self.check().inspect_err(|_| self.release_for_this_thread())
    }

    /// A thread that drives several ranks learns from one of them that their communicator has failed.
    #[cold]
    fn release_for_this_thread(&self) {
        if self.is_inherited() || self.is_released() {
            return;
        }
        self.release();
        super::watchdog::for_each(|other| {
            if other.log.communicator == self.log.communicator && other.is_latest_caller() {
                other.release();
            }
        });
    }

    /// Gives the fault, and leaves the streams held for the thread that reads the results.
    pub fn peek(&self) -> Result<()> {
        self.check().inspect_err(|_| self.hold.is_seen.store(true, SeqCst))
    }

    /// Runs a driver's call that may wait behind a failed call. That one's error comes before its own.
    #[inline]
    pub fn asking<T>(&self, wait: impl FnOnce() -> Result<T>) -> Result<T> {
        if !self.begin_asking() {
            return wait();
        }
        let outcome = wait();
        self.end_asking().and(outcome)
    }

    /// Runs `wait`, which lasts until all calls have ended. Gives the error of one that has failed on
    /// the GPU, unless the program has seen it.
    pub fn unseen_fault(&self, wait: impl FnOnce()) -> Option<Error> {
        if self.is_inherited() || !self.fails_unseen || !self.begin_asking() {
            return None;
        }
        wait();
        let is_news =
            self.has_failed_call() && !self.is_released() && !self.hold.is_seen.load(SeqCst);
        self.end_asking().err().filter(|_| is_news)
    }

    /// A peer may also be lost after this rank's last call, which spoils no result.
    fn has_failed_call(&self) -> bool {
        self.field(offset_of!(Report, cause)).load(SeqCst) != 0
    }

    /// The watchdog's turn, once the communicator has failed with `error`.
    pub(super) fn end_if_held_too_long(&self, error: &Error) {
        if !self.fails_unseen || !self.has_failed_call() || self.released().load(SeqCst) != 0 {
            return;
        }
        let Hold { grace, is_seen, since, .. } = &self.hold;
        // A framework's own watchdog may first write its diagnostics, and only then abort.
        let timeout = Duration::from_millis(self.watch.timeout_ms);
        let (limit, omission) = match is_seen.load(SeqCst) {
            true => (timeout.max(*grace), "aborted the communicator"),
            false => (*grace, "asked for the error"),
        };
        if since.get_or_init(Instant::now).elapsed() >= limit {
            self.end_process(error, &format!("has not {omission} within {limit:?}"));
        }
    }

    /// `omission` goes on from "the program".
    pub fn end_process(&self, error: &Error, omission: &str) -> ! {
        self.log.fatal(
            self.rank,
            format_args!(
                "the process is ended, since a call has failed and the program {omission}: {error}"
            ),
        );
        // SAFETY: the call has no pointers. Unlike `exit`, it runs no handler that waits for the GPU.
        unsafe { libc::_exit(1) }
    }
}

impl Holder for Faults {
    fn uses(&self, stream: Stream) -> bool {
        lock(&self.hold.streams).contains(&stream)
    }

    #[inline]
    fn begin_asking(&self) -> bool {
        let is_needed = !self.is_inherited() && !self.is_released();
        if is_needed {
            self.released().fetch_add(1, SeqCst);
        }
        is_needed
    }

    /// The kernel stores its fault before it reads the count, and this lowers the count before it reads
    /// the fault. So a kernel that has seen this thread asking has its error given to it.
    #[inline]
    fn end_asking(&self) -> Result<()> {
        self.released().fetch_sub(1, SeqCst);
        std::sync::atomic::fence(SeqCst);
        self.fetch()
    }
}
