//! The greeting with which every collective call starts, on the CPU: `kernels/device/greeting.h`.

use super::{Task, Turn, fault, word};
use crate::Address;
use msccl_kernels::records::*;
use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub(super) struct Greeter<'a> {
    launch: &'a Launch,
    /// The epoch of this call, once it has started.
    epoch: Option<u64>,
    /// What this rank has told its peers, besides the signature.
    refusals: u64,
    stamp: u64,
    /// Ranks before this one have been heard.
    heard: usize,
}

impl<'a> Greeter<'a> {
    pub fn new(launch: &'a Launch) -> Self {
        Greeter { launch, epoch: None, refusals: 0, stamp: 0, heard: 0 }
    }

    /// Greets the peers, unless that is done, and gives the epoch of this call.
    ///
    /// # Safety
    /// The memory that the launch names is live.
    #[inline]
    pub unsafe fn start(&mut self) -> u64 {
        // SAFETY: as the caller promises.
        let epoch = self.epoch.unwrap_or_else(|| unsafe { self.greet() });
        *self.epoch.insert(epoch)
    }

    unsafe fn greet(&mut self) -> u64 {
        let launch = self.launch;
        // SAFETY: as for `start`.
        unsafe {
            let epoch = word(launch.epochs).load(Relaxed);
            let rounds = u64::from(launch.first.tiles.max(launch.second.tiles));
            word(launch.epochs).store(((epoch >> 8) + rounds) << 8 | (epoch + 1) & 0xff, Relaxed);
            let [calls, refused] = [offset_of!(Counters, calls), offset_of!(Counters, refused)]
                .map(|offset| word(launch.watch.counters + offset as u64));
            calls.store(calls.load(Relaxed) + 1, Relaxed);
            self.refusals = refused.load(Relaxed).min(MOST_REFUSALS.into());
            refused.store(0, Relaxed);
            if launch.stamp != 0 {
                self.stamp = word(launch.stamp).load(Relaxed) << 8 >> 8;
            }
            let offer = u64::from(launch.flags & LAUNCH_OFFERS_BUFFERS);
            let program = launch.watch.program | offer | self.refusals << REFUSALS_BIT;
            if launch.notices != 0 {
                let notice = (launch.notices as *mut Notice).add(epoch as usize & 1);
                (*notice).launch = *launch;
                ((*notice).program, (*notice).stamp) = (program, self.stamp);
                word(notice as Address).store(epoch, Release);
            }
            // Greeting itself would take the line from a peer that is writing its own there.
            for peer in (0..launch.ranks).filter(|&peer| peer != launch.rank).map(u64::from) {
                let entry = |table: Address| {
                    if table == 0 { 0 } else { word(table + peer * 8).load(Relaxed) }
                };
                let at = entry(launch.arenas)
                    + (epoch & 1) * launch.half_bytes
                    + u64::from(launch.rank) * size_of::<Greeting>() as u64;
                let output = match launch.stamp {
                    0 => launch.output.wrapping_add(entry(launch.output_peer_offsets)),
                    _ => self.stamp,
                };
                let input = launch.input.wrapping_add(entry(launch.input_peer_offsets));
                word(at + 8).store(program << 8, Relaxed);
                word(at + 16).store(input << 8, Relaxed);
                word(at + 24).store(output << 8, Relaxed);
                word(at).store(launch.watch.call << 8 | epoch & 0xff | 0x80, Release);
            }
            epoch
        }
    }

    /// A peer's greeting for this call, without its tags, once it has come.
    #[inline]
    unsafe fn greeting(&self, peer: usize) -> Option<Greeting> {
        let (launch, epoch) = (self.launch, self.epoch?);
        let inbox = match launch.inboxes {
            0 => launch.arena,
            // SAFETY: as for `start`.
            table => unsafe { word(table + peer as u64 * 8) }.load(Relaxed),
        };
        let at = inbox + (epoch & 1) * launch.half_bytes + (peer * size_of::<Greeting>()) as u64;
        // SAFETY: as for `start`.
        let field = |offset| unsafe { word(at + offset) }.load(Acquire);
        let call = field(0);
        (call & 0xff == epoch & 0xff | 0x80).then(|| Greeting {
            call: call >> 8,
            program: field(8) >> 8,
            input: field(16) >> 8,
            output: field(24) >> 8,
        })
    }

    /// Hands each rank's greeting to `take` in turn, or `None` for this rank's own. Gives `None` once
    /// all have come and agree with this call.
    ///
    /// # Safety
    /// As for [`Greeter::start`].
    #[inline]
    pub unsafe fn hear(&mut self, mut take: impl FnMut(Option<Greeting>)) -> Option<Turn> {
        while self.heard < self.launch.ranks as usize {
            if self.heard == self.launch.rank as usize {
                take(None);
            } else {
                // SAFETY: as the caller promises.
                let Some(heard) = (unsafe { self.greeting(self.heard) }) else {
                    return Some(Turn::Blocked(fault(CAUSE_ABSENT, self.heard)));
                };
                if let Some((cause, detail, more_detail)) = self.disagreement(heard) {
                    let report = Report { detail, more_detail, ..fault(cause, self.heard) };
                    return Some(Turn::Failed(report));
                }
                take(Some(heard));
            }
            self.heard += 1;
        }
        None
    }

    /// The cause, and the two details of its report.
    #[inline]
    fn disagreement(&self, heard: Greeting) -> Option<(u32, u64, u64)> {
        let Watch { call, program, .. } = self.launch.watch;
        let refusals = heard.program >> REFUSALS_BIT & u64::from(MOST_REFUSALS);
        if refusals != self.refusals {
            Some((CAUSE_REFUSED, refusals, self.refusals))
        } else if heard.call != call || (heard.program ^ program) >> PROGRAM_OWN_BITS != 0 {
            Some((CAUSE_MISMATCH, heard.call, heard.program))
        } else {
            let differs = self.launch.stamp != 0 && heard.output != self.stamp;
            differs.then_some((CAUSE_OTHER_DISPATCH, heard.output, self.stamp))
        }
    }

    /// Names the peers whose greetings have yet to come.
    ///
    /// # Safety
    /// As for [`Greeter::start`].
    pub unsafe fn awaited(&self, peer: &mut dyn FnMut(usize)) {
        let Launch { rank, ranks, .. } = *self.launch;
        let others = (self.heard..ranks as usize).filter(|&it| it != rank as usize);
        // SAFETY: as the caller promises.
        others.filter(|&it| unsafe { self.greeting(it) }.is_none()).for_each(peer);
    }
}

/// A task that needs nothing from its peers' greetings, and runs while they travel.
pub(crate) struct Greeted<'a, T> {
    /// `None` for sends and receives, which only their two ranks know of.
    greeter: Option<Greeter<'a>>,
    task: T,
    /// How the task has ended. If it failed, a greeting may still give a better reason.
    outcome: Option<Turn>,
}

impl<'a, T> Greeted<'a, T> {
    pub fn new(greeting: Option<&'a Launch>, task: T) -> Self {
        Greeted { greeter: greeting.map(Greeter::new), task, outcome: None }
    }
}

impl<T: Task> Task for Greeted<'_, T> {
    fn watch(&self) -> Watch {
        self.task.watch()
    }

    unsafe fn awaited(&self, peer: &mut dyn FnMut(usize)) {
        // SAFETY: as the caller promises.
        unsafe {
            self.greeter.iter().for_each(|it| it.awaited(peer));
            if self.outcome.is_none() {
                self.task.awaited(peer);
            }
        }
    }

    unsafe fn advance(&mut self) -> Turn {
        // SAFETY: as the caller promises.
        let (turn, unheard) = unsafe {
            let Some(greeter) = &mut self.greeter else { return self.task.advance() };
            greeter.start();
            (self.outcome.unwrap_or_else(|| self.task.advance()), greeter.hear(drop))
        };
        self.outcome = matches!(turn, Turn::Ended | Turn::Failed(_)).then_some(turn);
        match (unheard, turn) {
            (Some(failed @ Turn::Failed(_)), _) => failed,
            (None, _) | (_, Turn::Moved) => turn,
            (Some(absent), _) => absent,
        }
    }
}
