//! Carries messages between hosts, over UCX.
//!
//! Kernels know nothing of the network. What they would write to the arena of a rank on another host
//! goes to an *outbox*, and what that rank would write to theirs they read from an *inbox*, both in
//! host memory. A *proxy* watches the outbox's flags and sends each finished tile, with its flag,
//! to the peer's inbox, while the kernel works on the next.

mod collectives;
mod fifos;
mod hosts;
mod links;
mod mailbox;
mod proxy;
mod relay;
mod tags;
mod thread;

pub use collectives::LEAST_ZERO_COPY_BYTES;
pub(crate) use hosts::Hosts;
pub(crate) use mailbox::Mailbox;

use crate::cpu::{Turn, fault};
use crate::inbox::Inbox;
use crate::{Address, Buffer, Device, Error, Result};
use links::Links;
use msccl_base::lock;
use msccl_devices::DeviceInternals;
use msccl_devices::MemoryKind;
use msccl_kernels::records::{
    CAUSE_SEND_STALLED, Exchange, FAR_BY_NETWORK, LAUNCH_GREETS, Message,
};
use msccl_transport::Signer;
use msccl_transport::ucx::Rdma;
use msccl_wiring::{ArenaLayout, Executable};
use proxy::{Executables, Proxy};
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
    memory: (Buffer, Arc<Inbox>),
}

impl Port {
    /// `signer` has the same key on all ranks, which is a secret of theirs.
    pub fn open(
        device: &Device,
        (layout, inbox): (&ArenaLayout, &Arc<Inbox>),
        rdma: &Rdma,
        rank: usize,
        signer: Signer,
        timeout: Duration,
    ) -> Result<Port> {
        let memory = device.allocate_as(Mailbox::bytes(layout), MemoryKind::Host)?;
        // SAFETY: the memory is new, and is kept for longer than the links.
        unsafe {
            let mailbox = Mailbox::new(inbox.on_host(), memory.address(), layout);
            let links = Links::open(&mailbox, (device.ordinal(), rdma), rank, signer, timeout)?;
            let memory = (memory, Arc::clone(inbox));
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
        let executables = Executables::default();
        let proxy = Proxy::new(links, rank, mailbox.clone(), executables.clone(), alarm.clone());
        let progress = Progress::start(proxy, for_gpu)?;
        let network = Network { mailbox, executables, progress, _memory: memory };
        let all_heard = |proxy: &mut Proxy| {
            proxy.step();
            proxy.links.all_heard()
        };
        while network.progress.with_proxy(all_heard) == Some(false) {
            alarm.check()?;
            std::thread::sleep(Duration::from_micros(200));
        }
        Ok(network)
    }
}

pub(crate) struct Network {
    pub mailbox: Mailbox,
    executables: Executables,
    progress: Arc<Progress>,
    _memory: (Buffer, Arc<Inbox>),
}

impl Network {
    /// Comes before any launch of the pages at that address.
    pub fn learn(&self, pages: Address, executable: Arc<Executable>) {
        lock(&self.executables).insert(pages, executable);
    }

    /// Comes once all launches of the pages at these addresses have ended.
    pub fn forget(&self, pages: &[Address]) {
        // A kernel can end before the proxy has read its notice, and looked its pages up.
        self.progress.with_proxy(Proxy::step);
        lock(&self.executables).retain(|address, _| !pages.contains(address));
    }

    /// Comes before a GPU's launch that greets, and that ends so many of the relay's `slices`.
    pub fn expect_call(&self, slices: u32, captured: bool) {
        self.progress.expect(1 + u64::from(slices), captured);
    }

    /// Comes before a GPU's launch of these messages.
    pub fn expect_messages(&self, exchange: &Exchange, messages: &[Message], captured: bool) {
        let Exchange { fifos, slot_bytes, flags, .. } = *exchange;
        let pieces = |it: &Message| {
            it.bytes.div_ceil(fifos::piece_bytes(it.bytes, fifos, slot_bytes)).max(1)
        };
        let far: u64 = messages.iter().filter(|it| it.far == FAR_BY_NETWORK).map(pieces).sum();
        self.progress.expect(far + u64::from(flags & u64::from(LAUNCH_GREETS) != 0), captured);
    }

    /// Does the network's part after a turn of the CPU back end, whose calls thus need no second
    /// thread. They end only when all that they wrote has left.
    pub fn after(&self, turn: Turn) -> Turn {
        let outcome = self.progress.with_proxy(|it| (it.step(), it.links.unsent()));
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
