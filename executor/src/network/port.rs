//! A rank's end of the network during start-up, before its proxy runs.

use super::calls::Tables;
use super::links::Links;
use super::proxy::Proxy;
use super::thread::{Progress, Watch};
use super::{Alarm, GpuSlots, Hosts, Mailbox, Network, trial};
use crate::inbox::Inbox;
use crate::{Buffer, Device, Options, Result};
use msccl_devices::{BufferInternals, DeviceInternals, MemoryKind};
use msccl_transport::Signer;
use msccl_transport::ucx::{Devices, MemoryType};
use msccl_wiring::ArenaLayout;
use std::sync::{Arc, Mutex};

pub(crate) struct PortSettings {
    pub device: Device,
    pub devices: Devices,
    pub rank: usize,
    /// How many ranks this one reaches only through the network.
    pub network_peers: usize,
    /// It has the same key on all ranks, which is a secret of theirs.
    pub signer: Signer,
    pub options: Options,
}

pub(super) struct PortMemory {
    _outbox: Buffer,
    _inbox: Option<Arc<Inbox>>,
    /// That of the [`GpuSlots`]. It is kept even if GPUDirect is given up, because freeing it would wait for all of
    /// the GPU's kernels, and one of another communicator may be waiting for a rank that is in this start-up.
    pub on_gpu: Option<Buffer>,
    is_mapped_by_peers: bool,
}

/// CUDA forbids freeing memory that another process maps. That happens only where hosts are posed on one machine.
impl Drop for PortMemory {
    fn drop(&mut self) {
        std::mem::forget(self.on_gpu.take_if(|_| self.is_mapped_by_peers));
    }
}

pub(crate) struct Port {
    pub mailbox: Mailbox,
    settings: PortSettings,
    // Dropped before the memory that it uses.
    links: Links,
    memory: PortMemory,
}

impl PortSettings {
    /// # Safety
    /// The mailbox's memory outlives the result.
    unsafe fn links(&self, mailbox: &Mailbox, puts: Option<MemoryType>) -> Result<Links> {
        // A port that gives up on puts numbers its messages from zero again. With another key, nobody can repeat
        // the earlier ones in their place.
        let signer = Signer::new(&self.signer.sign(&[&[u8::from(puts.is_some())]]));
        let devices = (self.device.ordinal(), &self.devices);
        // SAFETY: as the caller promises.
        unsafe { Links::open(mailbox, devices, puts, (self.rank, signer), &self.options) }
    }

    /// # Safety
    /// The mailbox's memory and `on_gpu` outlive the result.
    unsafe fn links_with_puts(
        &self,
        mailbox: &mut Mailbox,
        on_gpu: &mut Option<Buffer>,
        kind: MemoryType,
    ) -> Result<Links> {
        let mut opened = None;
        self.device.driver().as_current(&mut || {
            // SAFETY: as the caller promises.
            let mut links = unsafe { self.links(mailbox, Some(kind)) }?;
            let slots =
                GpuSlots::new(&mailbox.layout, self.network_peers, self.options.pair_pool_bytes);
            let bytes = slots.bytes();
            let start = on_gpu
                .insert(self.device.allocate_as(bytes as usize, MemoryKind::Shared)?)
                .address();
            let slots = slots.at(start);
            // SAFETY: as above.
            unsafe { links.register(slots, start..start + bytes, kind) }?;
            (mailbox.gpu_slots, opened) = (Some(slots), Some(links));
            Ok(())
        })?;
        Ok(opened.expect("the work has succeeded"))
    }
}

impl Port {
    /// There is an inbox if the layout is networked. `puts` asks for GPUDirect, with the type of the device's memory.
    /// If UCX cannot register that, the port opens without it, and the second result says why.
    pub fn open(
        settings: PortSettings,
        (layout, inbox): (&ArenaLayout, Option<Arc<Inbox>>),
        puts: Option<MemoryType>,
    ) -> Result<(Port, Result<()>)> {
        let outbox = settings.device.allocate_as(Mailbox::bytes(layout), MemoryKind::Host)?;
        let notices = Mailbox::box_bytes(layout)..Mailbox::bytes(layout) as u64;
        let flags = layout.flags().into_iter().filter(|_| layout.is_networked());
        flags.chain([notices]).try_for_each(|it| outbox.zero_fresh(it))?;
        let on_host = inbox.as_ref().map_or(outbox.address(), |it| it.on_host());
        let mut mailbox = Mailbox::new(on_host, outbox.address(), layout);
        let is_mapped_by_peers = settings.devices.lets_peers_map_memory();
        let mut memory =
            PortMemory { _outbox: outbox, _inbox: inbox, on_gpu: None, is_mapped_by_peers };
        // SAFETY: the memory is kept for longer than the links.
        let (links, registered) = unsafe {
            let with_puts = |kind| settings.links_with_puts(&mut mailbox, &mut memory.on_gpu, kind);
            match puts.map(with_puts).transpose() {
                Ok(Some(links)) => (links, Ok(())),
                outcome => (settings.links(&mailbox, None)?, outcome.map(drop)),
            }
        };
        Ok((Port { mailbox, settings, links, memory }, registered))
    }

    /// Gives up GPUDirect, if it has that. Its address then changes, and it knows no rank.
    pub fn give_up_puts(&mut self) -> Result<()> {
        if self.mailbox.gpu_slots.take().is_some() {
            // SAFETY: the memory is kept for longer than the links.
            self.links = unsafe { self.settings.links(&self.mailbox, None) }?;
        }
        Ok(())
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

    /// Called by all ranks, if all have registered their slots. `nonce` is the same on all.
    pub fn try_puts(&mut self, nonce: u64) -> Result<()> {
        let Some(slots) = self.mailbox.gpu_slots else { return Ok(()) };
        trial::run(&mut self.links, (self.settings.device.driver(), slots), nonce)
    }

    /// Called by all ranks. It returns when the rank's neighbours in the tree and its fabric peers have been heard.
    pub fn start(
        self,
        (domains, fabric_peers): (&Hosts, &[usize]),
        alarm: Arc<dyn Alarm>,
    ) -> Result<Network> {
        let Port { mailbox, settings: PortSettings { device, .. }, memory, links } = self;
        let tables = Tables::default();
        let proxy = Proxy::new(
            links,
            mailbox.clone(),
            (domains, fabric_peers),
            Arc::clone(&tables),
            Arc::clone(&alarm),
        );
        let progress = Progress::start(proxy, Watch::of(&mailbox.layout.capacity()))?;
        let pinned = Mutex::default();
        let network = Network { mailbox, device, tables, progress, alarm, pinned, memory };
        network.step_until(|it| it.links.all_heard())?;
        Ok(network)
    }
}
