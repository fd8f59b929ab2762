//! A communicator's first fault, whoever finds it, and the way to make its calls give up.

use super::hold::Hold;
use super::mechanisms::Mechanisms;
use super::presence::Departure;
use super::waits::{CallId, Waits};
use super::{Presence, Signature};
use crate::log::Log;
use crate::network::Alarm;
use crate::{Address, Buffer, Device, Error, ErrorKind, Options, Result};
use msccl_base::fork::Origin;
use msccl_base::lock;
use msccl_devices::{DeviceInternals, MemoryKind};
use msccl_kernels::records::*;
use msccl_transport::bootstrap::Interrupt;
use rustc_hash::FxHashMap;
use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

/// A note may stem from a poll just before the peer's last store. One that is two looks later cannot.
const NOTES_AFTER_DEPARTURE: u32 = 3;

pub(in crate::communicator) struct Peer {
    pub host: Arc<str>,
    /// `None` for a rank across the network, whose loss the proxy finds.
    pub presence: Option<Arc<Presence>>,
}

pub(in crate::communicator) struct Faults {
    pub watch: Watch,
    /// See [`Watch::report`].
    report: Buffer,
    first: OnceLock<Error>,
    pub(super) device: Device,
    pub(super) hold: Hold,
    pub(super) mechanisms: Mechanisms,
    pub(super) rank: usize,
    /// By rank, this one included.
    pub(super) peers: Vec<Peer>,
    /// By the part of their fingerprints that a signature holds.
    pub(super) schedules: Mutex<FxHashMap<u64, String>>,
    pub(super) waits: Mutex<Waits>,
    /// Why this rank last refused a call.
    pub(super) refusal: Mutex<String>,
    slow_call: Duration,
    interrupt: Interrupt,
    /// A GPU's call has long returned when it fails, so only the log may tell.
    pub(super) fails_unseen: bool,
    pub(super) log: Log,
    origin: Origin,
}

impl Faults {
    /// `counters` is the rank's [`Counters`] on the device.
    pub fn new(
        device: &Device,
        (rank, peers): (usize, Vec<Peer>),
        counters: Address,
        options: &Options,
        interrupt: Interrupt,
    ) -> Result<Self> {
        let bytes = WAITS_OFFSET as usize + 8 * peers.len();
        let report = device.allocate_as(bytes, MemoryKind::Host)?;
        let timeout_ms = (options.bounded_timeout().as_millis() as u64).max(1);
        let faults = Faults {
            watch: Watch { counters, report: report.address(), timeout_ms, ..Watch::default() },
            report,
            first: OnceLock::new(),
            device: device.clone(),
            hold: Hold::new(options.fault_grace),
            mechanisms: Mechanisms::default(),
            rank,
            peers,
            schedules: Mutex::default(),
            waits: Mutex::default(),
            refusal: Mutex::default(),
            slow_call: options.slow_call,
            interrupt,
            fails_unseen: device.driver().gpu().is_some(),
            log: options.log.clone(),
            origin: Origin::here(),
        };
        (0..bytes).step_by(8).for_each(|offset| faults.field(offset).store(0, Ordering::Release));
        Ok(faults)
    }

    pub(super) fn field(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the report is host memory that this owns, and is made of aligned words.
        unsafe { AtomicU64::from_ptr((self.report.address() as usize + offset) as *mut u64) }
    }

    pub(super) fn read(&self, offset: usize) -> u64 {
        self.field(offset).load(Ordering::Acquire)
    }

    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// For the program's own abort, after which it expects no result of any call.
    pub fn abort(&self) {
        self.end_waits();
        if !self.is_inherited() {
            self.release();
        }
    }

    /// Makes every wait on the device give up.
    fn end_waits(&self) {
        if !self.is_inherited() {
            // A fault that came before the abort is the better explanation.
            let _ = self.check();
            self.field(offset_of!(Report, abort)).store(1, Ordering::Release);
            self.depart(Departure::Aborted, "");
        }
    }

    /// Comes after the rank's last call has ended.
    pub(super) fn leave(&self) {
        self.note_from_device();
        self.depart(Departure::Destroyed, "");
    }

    fn depart(&self, how: Departure, reason: &str) {
        let own = self.peers[self.rank].presence.iter().filter(|_| !self.is_inherited());
        own.for_each(|it| it.depart(how, reason));
    }

    /// For the runtime's own use: it does not count as the program's having [fetched](Self::fetch) the error.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.is_inherited() {
            return Err(Error::usage("a forked child cannot use its parent's communicator"));
        }
        match (self.read(offset_of!(Report, cause)), self.read(offset_of!(Report, abort))) {
            (0, 0) => Ok(()),
            (cause, _) => Err(self.first_fault(|| self.describe(cause as u32), None)),
        }
    }

    /// The peers hear `root_cause`, if this fault only follows from another rank's.
    #[cold]
    fn first_fault(&self, describe: impl FnOnce() -> Error, root_cause: Option<&str>) -> Error {
        let announce = || {
            let error = describe();
            if error.kind() == ErrorKind::Aborted {
                self.log.warn(self.rank, &error);
                return error;
            }
            (if self.fails_unseen { Log::notice } else { Log::warn })(&self.log, self.rank, &error);
            self.depart(Departure::Failed, root_cause.unwrap_or(&error.to_string()));
            error
        };
        self.first.get_or_init(announce).clone()
    }

    /// Fails the communicator, and with it every call that waits for a peer.
    pub fn fail(&self, error: Error) {
        self.raise_for(error, None);
    }

    fn raise_for(&self, error: Error, root_cause: Option<&str>) {
        if self.check().is_ok() {
            self.first_fault(|| error, root_cause);
        }
        self.end_waits();
    }

    pub(super) fn noted_call(&self) -> CallId {
        let note = |offset| self.read(size_of::<Report>() + offset);
        let signature = Signature {
            call: note(offset_of!(WaitNote, call)),
            program: note(offset_of!(WaitNote, program)),
        };
        (signature, note(offset_of!(WaitNote, number)))
    }

    /// Moves the call's notes into `waits`, and gives the peers that they name. `None` if it left none.
    pub(super) fn take_notes(&self, waits: &mut Waits) -> Option<Vec<usize>> {
        let take = |offset| self.field(offset).swap(0, Ordering::AcqRel);
        if take(size_of::<Report>() + offset_of!(WaitNote, fresh)) == 0 {
            return None;
        }
        let note = |peer| {
            let waited_ms = take(WAITS_OFFSET as usize + 8 * peer);
            (waited_ms != 0 && peer != self.rank)
                .then(|| (peer, Duration::from_millis(waited_ms - 1)))
        };
        let notes: Vec<_> = (0..self.peers.len()).filter_map(note).collect();
        waits.update(self.noted_call(), &notes);
        Some(notes.into_iter().map(|it| it.0).collect())
    }

    /// The watchdog's turn: logs a slow call, fails one that waits in vain, and ends a program that
    /// ignores a failed one.
    pub(super) fn look(&self) {
        self.note_from_device();
        if self.interrupt.is_aborted() {
            self.abort();
        }
        if let Err(error) = self.check() {
            return self.end_if_held_too_long(&error);
        }
        let mut waits = lock(&self.waits);
        let Some(noted) = self.take_notes(&mut waits) else { return };
        if waits.longest() < self.slow_call / 2 {
            waits.logged = false;
        } else if waits.longest() >= self.slow_call && !std::mem::replace(&mut waits.logged, true) {
            let (call, awaited) =
                (self.name_call(waits.call), self.name_ranks(waits.by_peer.keys().copied()));
            let limit = Duration::from_millis(self.watch.timeout_ms);
            let message = format_args!(
                "{call} has waited {:?} for {awaited}; it gives up after {limit:?} (MSCCL_TIMEOUT)",
                self.slow_call
            );
            self.log.notice(self.rank, message);
        }
        let Some((how, peer, presence)) = self.lost_peer(&mut waits, &noted) else { return };
        let (call, waited) = (self.name_call(waits.call), waits.longest());
        drop(waits);
        let (name, reason) = (self.name_ranks([peer].into_iter()), presence.reason());
        let fate = match how {
            Departure::Ended => format!("whose process {} has ended", presence.process().number),
            Departure::Left => "which has left".into(),
            Departure::Destroyed => "which has destroyed its communicator".into(),
            Departure::Aborted => "which has aborted or revoked its communicator".into(),
            Departure::Failed => format!("which has failed: {reason}"),
        };
        let error = Error::remote(format!(
            "rank {} waited {waited:?} in {call}, and lost {name}, {fate}",
            self.rank
        ));
        self.raise_for(error, (how == Departure::Failed).then_some(&reason));
    }

    /// A peer that leaves after its part is done harms nobody, so only a wait for that very peer
    /// counts. But once any rank has failed, what others were to pass on may never come.
    fn lost_peer(
        &self,
        waits: &mut Waits,
        noted: &[usize],
    ) -> Option<(Departure, usize, &Presence)> {
        let presence = |peer: usize| self.peers[peer].presence.as_deref();
        let mut gone = Vec::new();
        for (&peer, wait) in waits.by_peer.iter_mut().filter(|it| noted.contains(it.0)) {
            if let Some(how) = presence(peer).and_then(Presence::departure) {
                wait.outlasted += 1;
                gone.push((how, peer, wait.outlasted));
            }
        }
        let has_failed =
            |&peer: &usize| presence(peer).and_then(Presence::announced) == Some(Departure::Failed);
        let (how, peer) = match gone.into_iter().min() {
            Some((how, peer, outlasted)) => {
                (outlasted >= NOTES_AFTER_DEPARTURE).then_some((how, peer))?
            }
            None if waits.longest() < Duration::from_millis(500) => return None,
            None => (Departure::Failed, (0..self.peers.len()).find(has_failed)?),
        };
        Some((how, peer, presence(peer)?))
    }
}

impl Alarm for Faults {
    fn check(&self) -> Result<()> {
        Faults::check(self)
    }

    fn raise(&self, error: Error) {
        self.fail(error);
    }

    fn note_departure(&self, peer: usize) {
        self.peers[peer].presence.iter().for_each(|it| it.depart(Departure::Left, ""));
    }
}
