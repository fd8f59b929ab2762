//! Carries messages between hosts, over UCX.
//!
//! Kernels know nothing of the network. What they would write to the arena of a rank on another host
//! goes to an *outbox*, and what that rank would write to theirs they read from an *inbox*, both in
//! host memory. A *proxy* watches the outbox's flags and sends each finished tile or piece, with its flag,
//! to the peer's inbox, while the kernel works on the next.
//!
//! A rank connects to a peer when the two first have something to say to each other. From the start it is also
//! connected to its neighbours in a binary tree of all ranks, along which a failure reaches every host.
//!
//! Ranks of different hosts in one NVLink domain, which are *fabric peers*, store to each other's arenas. Their
//! connections carry no data, and only tell of a failure or a departure. If all ranks are in one domain, there
//! is no inbox or outbox, and the proxy hears nothing of calls.

mod calls;
mod hosts;
mod links;
mod mailbox;
mod messages;
mod proxy;
mod rings;
mod sends;
mod tags;
mod thread;
mod tiles;

pub(crate) use calls::Table;
pub(crate) use hosts::Hosts;
pub use links::Traffic;
pub(crate) use mailbox::Mailbox;
pub use tiles::LEAST_ZERO_COPY_BYTES;

use crate::cpu::{Turn, fault};
use crate::inbox::Inbox;
use crate::{Address, Buffer, Device, Error, Options, Result};
use calls::Tables;
use links::Links;
use msccl_base::lock;
use msccl_devices::{BufferInternals, DeviceInternals, MemoryKind};
use msccl_kernels::records::CAUSE_SEND_STALLED;
use msccl_transport::Signer;
use msccl_transport::ucx::Devices;
use msccl_wiring::ArenaLayout;
use proxy::Proxy;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use thread::Progress;

/// A communicator's first fault.
pub(crate) trait Alarm: Send + Sync {
    fn check(&self) -> Result<()>;
    /// Fails the communicator, and frees every call that waits.
    fn raise(&self, error: Error);
    /// A fabric peer has left, so a call that waits for it must fail.
    fn note_departure(&self, peer: usize);
}

/// A rank's end of the network, before any message moves.
pub(crate) struct Port {
    pub mailbox: Mailbox,
    device: Device,
    // Dropped before the memory that it uses.
    links: Links,
    memory: (Buffer, Option<Arc<Inbox>>),
}

impl Port {
    /// `signer` has the same key on all ranks, which is a secret of theirs. There is an inbox if the layout is
    /// networked.
    pub fn open(
        device: &Device,
        (layout, inbox): (&ArenaLayout, Option<Arc<Inbox>>),
        devices: &Devices,
        (rank, signer): (usize, Signer),
        options: &Options,
    ) -> Result<Port> {
        let memory = device.allocate_as(Mailbox::bytes(layout), MemoryKind::Host)?;
        let notices = Mailbox::box_bytes(layout)..Mailbox::bytes(layout) as u64;
        let flags = layout.flags().into_iter().filter(|_| layout.networked);
        flags.chain([notices]).try_for_each(|it| memory.zero_fresh(it))?;
        let on_host = inbox.as_ref().map_or(memory.address(), |it| it.on_host());
        let mailbox = Mailbox::new(on_host, memory.address(), layout);
        // SAFETY: the memory is kept for longer than the links.
        let links =
            unsafe { Links::open(&mailbox, (device.ordinal(), devices), rank, signer, options) }?;
        Ok(Port { mailbox, device: device.clone(), links, memory: (memory, inbox) })
    }

    pub fn address(&self) -> Result<Vec<u8>> {
        self.links.channel.address()
    }

    /// Takes each rank's host and address in turn, and connects to none yet.
    ///
    /// # Safety
    /// `address` is what that rank's port gave.
    pub unsafe fn introduce(&mut self, host: &str, address: &[u8]) {
        // SAFETY: as the caller promises.
        unsafe { self.links.introduce(host, address) }
    }

    /// Called by all ranks. It returns when the rank's neighbours in the tree and its fabric peers have been heard.
    pub fn start(
        self,
        (domains, fabric_peers): (&Hosts, &[usize]),
        alarm: Arc<dyn Alarm>,
    ) -> Result<Network> {
        let Port { mailbox, device, links, memory } = self;
        let tables = Tables::default();
        let proxy = Proxy::new(
            links,
            mailbox.clone(),
            (domains, fabric_peers),
            Arc::clone(&tables),
            Arc::clone(&alarm),
        );
        let progress = Progress::start(proxy, device.driver().gpu().is_some())?;
        let network = Network {
            mailbox,
            device,
            tables,
            progress,
            pinned: Mutex::default(),
            _memory: memory,
        };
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
    device: Device,
    tables: Tables,
    progress: Arc<Progress>,
    /// The host's addresses of the pairs' memory that the device may use.
    pinned: Mutex<Vec<Address>>,
    _memory: (Buffer, Option<Arc<Inbox>>),
}

impl Network {
    /// Comes before any launch that names the table at that address.
    pub fn learn(&self, address: Address, table: Table) {
        lock(&self.tables).insert(address, table);
    }

    /// Comes once all launches that name the tables at these addresses have ended.
    pub fn forget(&self, addresses: &[Address]) {
        // A kernel can end before the proxy has read its notice, and looked its tables up.
        self.progress.with_proxy(Proxy::step);
        lock(&self.tables).retain(|address, _| !addresses.contains(address));
    }

    /// Comes before the first send to `peer` or receive from it. Gives the device's addresses of this rank's memory
    /// for the pair, and of the outbox that stands for the peer's.
    pub fn open_pair(&self, peer: usize) -> Result<[Address; 2]> {
        let (memory, bytes) = (self.mailbox.pair(peer)?, self.mailbox.layout.network_pair.bytes);
        // SAFETY: the mailbox keeps the memory for longer than this keeps it pinned.
        let on_device = unsafe { self.device.driver().pin(memory, 2 * bytes as usize) }?;
        lock(&self.pinned).push(memory);
        self.progress.with_proxy(|it| it.watch_pair(peer, memory));
        Ok([on_device, on_device + bytes])
    }

    /// Comes before a GPU's launch of so many collectives, or sends and receives across the network.
    pub fn expect(&self, count: usize, captured: bool) {
        self.progress.expect(count as u64, captured);
    }

    /// Does the network's part after a turn of the CPU back end, whose calls thus need no second
    /// thread. They end only when all that they wrote has left.
    pub fn after(&self, turn: Turn) -> Turn {
        let outcome = self.progress.with_proxy(|it| (it.step(), it.unsent()));
        match (turn, outcome.unwrap_or_default()) {
            (Turn::Blocked(_), (true, _)) | (Turn::Ended, (true, Some(_))) => Turn::Moved,
            (Turn::Ended, (_, Some(peer))) => Turn::Blocked(fault(CAUSE_SEND_STALLED, peer)),
            _ => turn,
        }
    }

    pub fn traffic(&self) -> Option<Traffic> {
        self.progress.with_proxy(|it| it.links.traffic())
    }

    /// Says goodbye to the peers. When it returns, the network touches no memory any more.
    pub fn leave(&self) {
        self.progress.leave();
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.leave();
        // SAFETY: each was pinned, and the communicator's launches have ended.
        lock(&self.pinned).iter().for_each(|&it| unsafe { self.device.driver().unpin(it) });
    }
}
