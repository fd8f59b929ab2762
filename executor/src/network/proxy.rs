//! All of a rank's work for the network, as one step that never blocks.

use super::collectives::Collectives;
use super::fifos::Fifos;
use super::links::Links;
use super::relay::Relay;
use super::{Alarm, Mailbox};
use crate::{Address, ErrorKind};
use msccl_base::lock;
use msccl_wiring::Executable;
use rustc_hash::FxHashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// How long a rank that leaves waits for its peers to confirm what it sent, and one that has failed.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
const CLOSE_TIMEOUT_AFTER_FAULT: Duration = Duration::from_millis(200);

/// By the address of their pages.
pub(super) type Executables = Arc<Mutex<FxHashMap<Address, Arc<Executable>>>>;

pub(super) struct Proxy {
    pub links: Links,
    rank: usize,
    mailbox: Mailbox,
    executables: Executables,
    alarm: Arc<dyn Alarm>,
    collectives: Collectives,
    /// Those of sends and receives, and those of a collective's shares.
    fifos: [Fifos; 2],
    relay: Relay,
    /// The peers have been told, and nothing more is forwarded.
    failed: bool,
}

impl Proxy {
    pub fn new(
        links: Links,
        rank: usize,
        mailbox: Mailbox,
        executables: Executables,
        alarm: Arc<dyn Alarm>,
    ) -> Proxy {
        let queues = [mailbox.layout.transfers, mailbox.layout.shares];
        let fifos = queues.map(|it| Fifos::new(rank, links.peers(), it));
        let relay = Relay::new(rank, links.peers(), mailbox.layout.relay.slices);
        let collectives = Collectives::default();
        Proxy { links, rank, mailbox, executables, alarm, collectives, fifos, relay, failed: false }
    }

    /// True if anything of a call came or went.
    pub fn step(&mut self) -> bool {
        // A fault is read first, so that the greeting of the call that met it still goes out.
        let fault = self.alarm.check().err().filter(|it| it.kind() != ErrorKind::Aborted);
        let moved = self.forward() | self.links.progress();
        if !self.failed
            && let Some(error) = fault.or_else(|| self.links.trouble())
        {
            self.failed = true;
            self.links.tell_failure(&error.to_string());
            self.alarm.raise(error);
        }
        moved
    }

    fn forward(&mut self) -> bool {
        let Proxy { links, mailbox, executables, .. } = self;
        let executable_at = |pages| Arc::clone(&lock(executables)[&pages]);
        !self.failed
            && self.collectives.forward(mailbox, links, executable_at)
                | self.fifos[0].forward(mailbox, links)
                | self.fifos[1].forward(mailbox, links)
                | self.relay.forward(mailbox, links)
    }

    /// Whether the kernel is yet to write to the outbox, given the calls, pieces, receipts and slices that
    /// have been `launched`.
    pub fn awaits_kernel(&self, launched: u64) -> bool {
        let pieces: u64 = self.fifos.iter().map(|it| it.forwarded).sum();
        let seen = self.collectives.started + pieces + self.relay.ended;
        (seen < launched || self.collectives.is_under_way()) && self.alarm.check().is_ok()
    }

    /// A kernel ends once its data is in the outbox, so peers may still need what is there.
    pub fn leave(mut self) {
        self.step();
        if self.collectives.is_under_way() && !self.failed {
            self.links.tell_failure(&format!("rank {} has left during a call", self.rank));
        }
        self.links.say_goodbye();
        let timeout =
            if self.alarm.check().is_ok() { CLOSE_TIMEOUT } else { CLOSE_TIMEOUT_AFTER_FAULT };
        let deadline = Instant::now() + timeout;
        while !self.links.all_gone() && Instant::now() < deadline {
            if !self.links.progress() {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }
}
