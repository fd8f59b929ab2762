//! Carries messages between hosts, over UCX.
//!
//! Kernels know nothing of the network. What they would write to the arena of a rank on another host
//! goes to an *outbox*, and what that rank would write to theirs they read from an *inbox*, both in
//! host memory. A *proxy* watches the outbox's flags and sends each finished tile or piece, with its flag,
//! to the peer's inbox, while the kernel works on the next. With GPUDirect the boxes' Simple slots are in the
//! GPU's memory instead. The proxy then has the NIC put each tile into the peer's slots, and sends the flag behind it.
//!
//! A rank connects to a peer when the two first have something to say to each other. From the start it is also
//! connected to its neighbours in a binary tree of all ranks, along which a failure reaches every host.
//!
//! Ranks of different hosts in one NVLink domain, which are *fabric peers*, store to each other's arenas. Their
//! connections carry no data, and only tell of a failure or a departure. If all ranks are in one domain, there
//! is no inbox or outbox, and the proxy hears nothing of calls.

mod calls;
mod gpu_slots;
mod hosts;
mod lines;
mod links;
mod mailbox;
mod messages;
mod pair_pool;
mod port;
mod proxy;
mod rings;
mod sends;
mod tags;
mod thread;
mod tiles;
mod trial;

pub(crate) use calls::Table;
pub(crate) use gpu_slots::GpuSlots;
pub(crate) use hosts::Hosts;
pub use links::Traffic;
pub(crate) use mailbox::Mailbox;
pub(crate) use port::{Port, PortSettings};
pub use tiles::LEAST_ZERO_COPY_BYTES;

use crate::cpu::{Turn, fault};
use crate::{Address, Device, Error, Result, Stream};
use calls::Tables;
use msccl_base::lock;
use msccl_devices::{DeviceInternals, Gpu};
use msccl_kernels::records::CAUSE_SEND_STALLED;
use port::PortMemory;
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

pub(crate) struct Network {
    pub mailbox: Mailbox,
    device: Device,
    tables: Tables,
    progress: Arc<Progress>,
    alarm: Arc<dyn Alarm>,
    /// The host's addresses of the pairs' memory that the device may use.
    pinned: Mutex<Vec<Address>>,
    memory: PortMemory,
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
    /// for the pair and of the outbox that stands for the peer's, and then of the two that have the slots.
    ///
    /// With GPUDirect it may wait for an answer from the peer's proxy, though never for a call of the peer.
    pub fn open_pair(&self, peer: usize) -> Result<[[Address; 2]; 2]> {
        if self.progress.with_proxy(|it| it.links.offer_place(peer)) == Some(true) {
            self.step_until(|it| !it.links.awaits_place(peer))?;
        }
        let (memory, bytes) = (self.mailbox.pair(peer)?, self.mailbox.layout.network_pair.bytes);
        // SAFETY: the mailbox keeps the memory for longer than this keeps it pinned.
        let on_device = unsafe { self.device.driver().pin(memory, 2 * bytes as usize) }?;
        lock(&self.pinned).push(memory);
        let on_gpu = self.progress.with_proxy(|it| it.watch_pair(peer, memory)).flatten();
        Ok([on_device, on_gpu.unwrap_or(on_device)].map(|inbox| [inbox, inbox + bytes]))
    }

    /// Does the proxy's work on the calling thread until `is_over`, or until the communicator fails.
    fn step_until(&self, is_over: impl Fn(&Proxy) -> bool) -> Result<()> {
        let step = |proxy: &mut Proxy| {
            proxy.step();
            is_over(proxy)
        };
        while self.progress.with_proxy(step) == Some(false) {
            self.alarm.check()?;
            std::thread::sleep(Duration::from_micros(200));
        }
        Ok(())
    }

    /// Comes before a GPU's launch of so many collectives, or sends and receives across the network.
    pub fn expect(&self, count: usize, gpu: &dyn Gpu, stream: Stream) -> Result<()> {
        match gpu.capture_id(stream)? {
            Some(capture) => self.progress.expect_in_replays(count as u64, capture, |work| {
                gpu.run_with_replays(stream, work)
            }),
            None => self.progress.expect(count as u64),
        }
        Ok(())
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

    /// What it has allocated of the GPU's own memory.
    pub fn gpu_bytes(&self) -> u64 {
        self.memory.on_gpu.as_ref().map_or(0, |it| it.len() as u64)
    }

    pub fn traffic(&self) -> Option<Traffic> {
        self.progress
            .with_proxy(|it| Traffic { announced: self.progress.launched(), ..it.links.traffic() })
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
