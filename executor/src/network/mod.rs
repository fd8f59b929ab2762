//! Carries messages between hosts, over UCX.
//!
//! Kernels know nothing of the network. What they would write to the arena of a rank on another host
//! goes to an *outbox*, and what that rank would write to theirs they read from an *inbox*, both in
//! host memory. A *courier* watches the outbox's flags and sends each finished tile, with its flag,
//! to the peer's inbox, while the kernel works on the next.

mod collectives;
mod courier;
mod hosts;
mod itinerary;
mod lanes;
mod links;
mod loans;
mod mailbox;
mod thread;

pub(crate) use hosts::Hosts;
pub(crate) use itinerary::{Itinerary, reroute};
pub use loans::LEAST_LENT_BYTES;
pub(crate) use mailbox::Mailbox;

use crate::cpu::{Turn, fault};
use crate::plan::ArenaLayout;
use crate::{Address, Buffer, Device, Error, Result};
use courier::{Courier, Itineraries};
use links::Links;
use msccl_base::lock;
use msccl_devices::DeviceInternals;
use msccl_devices::MemoryKind;
use msccl_kernels::records::{CAUSE_SEND_STALLED, Message};
use std::sync::Arc;
use std::time::Duration;
use thread::Progress;

/// A communicator's first fault.
pub(crate) trait Alarm: Send + Sync {
    fn check(&self) -> Result<()>;
    /// Fails the communicator, and frees every call that waits.
    fn raise(&self, error: Error);
}

/// A rank's end of the network, before any message moves.
pub(crate) struct Port {
    pub mailbox: Mailbox,
    rank: usize,
    for_gpu: bool,
    // Dropped before the memory that it uses.
    links: Links,
    memory: Buffer,
}

impl Port {
    /// `token` is the same on all ranks, and a secret of theirs.
    pub fn open(
        device: &Device,
        layout: &ArenaLayout,
        rank: usize,
        token: u64,
        timeout: Duration,
    ) -> Result<Port> {
        let memory = device.allocate_as(Mailbox::bytes(layout), MemoryKind::Host)?;
        // SAFETY: the memory is new, and is kept for longer than the links.
        unsafe {
            let mailbox = Mailbox::new(memory.address(), layout);
            let links = Links::open(&mailbox, rank, token, timeout)?;
            Ok(Port { mailbox, rank, for_gpu: device.driver().gpu().is_some(), links, memory })
        }
    }

    pub fn address(&self) -> Result<Vec<u8>> {
        self.links.address()
    }

    /// Peers are added in the order of their ranks.
    ///
    /// # Safety
    /// `address` is what that rank's port gave.
    pub unsafe fn connect(&mut self, peer: usize, host: &str, address: &[u8]) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.links.connect(peer, host, address) }
    }

    /// Called by all ranks. It returns when every peer has been heard.
    pub fn start(self, alarm: Arc<dyn Alarm>) -> Result<Network> {
        let Port { mailbox, rank, for_gpu, links, memory } = self;
        let itineraries = Itineraries::default();
        let courier =
            Courier::new(links, rank, mailbox.clone(), itineraries.clone(), alarm.clone());
        let progress = Progress::start(courier, for_gpu)?;
        let network = Network { mailbox, itineraries, progress, _memory: memory };
        let all_heard = |courier: &mut Courier| {
            courier.step();
            courier.links.all_heard()
        };
        while network.progress.with_courier(all_heard) == Some(false) {
            alarm.check()?;
            std::thread::sleep(Duration::from_micros(200));
        }
        Ok(network)
    }
}

pub(crate) struct Network {
    pub mailbox: Mailbox,
    itineraries: Itineraries,
    progress: Arc<Progress>,
    _memory: Buffer,
}

impl Network {
    /// Comes before any launch of the plan at that address.
    pub fn learn(&self, plan: Address, itinerary: Arc<Itinerary>) {
        lock(&self.itineraries).insert(plan, itinerary);
    }

    /// Comes before a GPU's launch of a collective, or else of these messages.
    pub fn expect(&self, messages: Option<&[Message]>, captured: bool) {
        let pieces =
            |it: &Message| it.bytes.div_ceil(lanes::piece_bytes(it.bytes, &self.mailbox.layout));
        let far_pieces = |all: &[Message]| all.iter().filter(|it| it.far != 0).map(pieces).sum();
        self.progress.expect(messages.map_or(1, far_pieces), captured);
    }

    /// Does the network's part after a turn of the CPU back end, whose calls thus need no second
    /// thread. They end only when all that they wrote has left.
    pub fn after(&self, turn: Turn) -> Turn {
        let outcome = self.progress.with_courier(|it| (it.step(), it.links.unsent()));
        match (turn, outcome.unwrap_or_default()) {
            (Turn::Blocked(_), (true, _)) | (Turn::Ended, (true, Some(_))) => Turn::Moved,
            (Turn::Ended, (_, Some(peer))) => Turn::Blocked(fault(CAUSE_SEND_STALLED, peer)),
            _ => turn,
        }
    }

    /// Says goodbye to the peers. When it returns, the network touches no memory any more.
    pub fn leave(&self) {
        self.progress.leave();
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.leave();
    }
}
