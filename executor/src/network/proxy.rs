//! All of a rank's work for the network, as one step that never blocks.

use super::calls::{Calls, Tables};
use super::links::Links;
use super::messages::Item;
use super::sends::Pair;
use super::{Alarm, Hosts, Mailbox};
use crate::{Address, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long a rank that leaves waits for its peers to confirm what it sent, and one that has failed.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
const CLOSE_TIMEOUT_AFTER_FAULT: Duration = Duration::from_millis(200);
/// Nothing wakes the proxy for a call that stays off the network, yet the fabric peers must hear if one fails.
const FAULT_POLL: Duration = Duration::from_millis(100);

pub(super) struct Proxy {
    pub links: Links,
    mailbox: Mailbox,
    alarm: Arc<dyn Alarm>,
    calls: Calls,
    /// Those with which this rank has had a send or a receive.
    pairs: Vec<Pair>,
    /// Those that have not left.
    fabric_peers: Vec<usize>,
    /// The peers have been told, and nothing more is forwarded.
    failed: bool,
}

impl Proxy {
    pub fn new(
        mut links: Links,
        mailbox: Mailbox,
        (domains, fabric_peers): (&Hosts, &[usize]),
        tables: Tables,
        alarm: Arc<dyn Alarm>,
    ) -> Proxy {
        let calls = Calls::new(&mut links, domains, tables);
        // No data will make these connections, and only they can tell that such a peer has left.
        fabric_peers.iter().for_each(|&it| _ = links.link_to(it));
        let fabric_peers = fabric_peers.into();
        Proxy { links, mailbox, alarm, calls, pairs: Vec::new(), fabric_peers, failed: false }
    }

    /// Comes once the two ranks have settled their places. Gives the address of this rank's, if data goes by puts.
    pub fn watch_pair(&mut self, peer: usize, memory: Address) -> Option<Address> {
        let places = (self.mailbox.gpu_slots)
            .and_then(|slots| self.links.places_with(peer).map(|it| (slots.inbox() + it.0, it.1)));
        self.pairs.push(Pair::new(peer, &self.mailbox.layout.network_pair, memory, places));
        places.map(|it| it.0)
    }

    /// True if anything of a call came or went.
    pub fn step(&mut self) -> bool {
        // A fault is read first, so that the header of the call that met it still goes out.
        let fault = self.alarm.check().err().filter(|it| it.kind() != ErrorKind::Aborted);
        let mut moved = false;
        if !self.failed {
            moved = self.calls.forward(&self.mailbox, &mut self.links);
            self.pairs.iter_mut().for_each(|it| moved |= it.forward(&mut self.links));
        }
        moved |= self.links.progress();
        if !self.failed
            && let Some(error) = fault.or_else(|| self.links.trouble(self.calls.started))
        {
            self.failed = true;
            self.links.tell_all(Item::Failure(&error.to_string()));
            self.links.flush();
            self.alarm.raise(error);
        }
        let departed = self.fabric_peers.extract_if(.., |it| self.links.is_gone(*it));
        departed.for_each(|peer| self.alarm.note_departure(peer));
        moved
    }

    /// How long it may go without a step while no launch needs it.
    pub fn longest_sleep(&self) -> Duration {
        if self.fabric_peers.is_empty() || self.failed { Duration::MAX } else { FAULT_POLL }
    }

    /// A peer that still needs something that a call has written. That may be in the call's own buffers.
    pub fn unsent(&self) -> Option<usize> {
        self.links
            .unsent()
            .or((self.calls.is_under_way() && !self.failed).then_some(self.links.rank))
    }

    /// Whether the kernel is yet to write to the outbox, given the calls and messages that have been `launched`.
    pub fn awaits_kernel(&self, launched: u64) -> bool {
        let seen = self.calls.started + self.pairs.iter().map(Pair::messages).sum::<u64>();
        (seen < launched || self.calls.is_under_way() || self.calls.owes_credits())
            && self.alarm.check().is_ok()
    }

    /// A kernel ends once its data is in the outbox, so peers may still need what is there.
    pub fn leave(mut self) {
        self.step();
        let rank = self.links.rank;
        if self.calls.is_under_way() && !self.failed {
            self.links.tell_all(Item::Failure(&format!("rank {rank} has left during a call")));
        } else if !self.failed {
            self.links.spread_departure(rank, self.calls.started);
        }
        let timeout =
            if self.alarm.check().is_ok() { CLOSE_TIMEOUT } else { CLOSE_TIMEOUT_AFTER_FAULT };
        let deadline = Instant::now() + timeout;
        while !self.links.all_gone() && Instant::now() < deadline {
            // A peer may connect even now.
            self.links.tell_all(Item::Goodbye);
            if !self.links.progress() {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }
}
