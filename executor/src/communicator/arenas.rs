//! A rank's *arena*, the device memory into which its peers write messages and flags, and its mappings of
//! the arenas of other processes, on its host or in its NVLink domain.

use super::watch::Presence;
use crate::{Address, Buffer, Device, Result};
use msccl_base::fork::{Origin, PerProcess};
use msccl_base::lock;
use msccl_devices::{BufferInternals, DeviceInternals, Export, Import, MemoryKind};
use msccl_wiring::ArenaLayout;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// How long a rank waits for its peers to unmap its arena, before it puts off freeing that.
pub(super) const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// The memory that a rank's peers write to.
pub(super) struct Arena {
    /// `None` only while it is dropped.
    buffer: Option<Buffer>,
    /// Those that map it, where freeing it under them is undefined.
    importers: Mutex<Vec<Arc<Presence>>>,
    origin: Origin,
}

/// Arenas that a peer still mapped when their communicator ended. Later communicators free them.
type Orphan = (Option<Buffer>, Vec<Arc<Presence>>);
static ORPHANS: PerProcess<Mutex<Vec<Orphan>>> = PerProcess::new();

fn free_orphans() {
    let unmapped = |orphan: &mut Orphan| !orphan.1.iter().any(|it| it.maps_its_peers());
    // Freeing waits for the GPU, so it must not happen under the lock.
    let freed: Vec<_> = lock(ORPHANS.get()).extract_if(.., unmapped).collect();
    drop(freed);
}

impl Arena {
    pub fn new(device: &Device, layout: &ArenaLayout, kind: MemoryKind) -> Result<Arena> {
        free_orphans();
        let buffer = Some(device.allocate_as(layout.bytes as usize, kind)?);
        let arena = Arena { buffer, importers: Mutex::default(), origin: Origin::here() };
        arena.zero_flags(layout).map(|()| arena)
    }

    pub fn buffer(&self) -> &Buffer {
        self.buffer.as_ref().expect("an arena has its memory until it is dropped")
    }

    fn zero_flags(&self, layout: &ArenaLayout) -> Result<()> {
        layout.flags().into_iter().try_for_each(|flags| self.buffer().zero_fresh(flags))
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return;
        }
        let (importers, start) = (std::mem::take(&mut *lock(&self.importers)), Instant::now());
        while importers.iter().any(|it| it.maps_its_peers()) && start.elapsed() < CLOSE_TIMEOUT {
            std::thread::sleep(Duration::from_millis(1));
        }
        lock(ORPHANS.get()).push((self.buffer.take(), importers));
        free_orphans();
    }
}

/// All that one rank has mapped.
pub(super) struct Arenas {
    device: Device,
    pub own: Arc<Arena>,
    /// With the rank of each.
    imports: Vec<(usize, Import)>,
    presence: Arc<Presence>,
}

impl Arenas {
    pub fn new(device: &Device, own: Arc<Arena>, presence: Arc<Presence>) -> Arenas {
        Arenas { device: device.clone(), own, imports: Vec::new(), presence }
    }

    /// Maps the arena of a rank in another process, which maps ours in turn.
    pub fn import(&mut self, rank: usize, export: &Export, presence: &Arc<Presence>) -> Result<()> {
        if !self.device.driver().releases_pages() {
            lock(&self.own.importers).push(Arc::clone(presence));
        }
        self.device.import(export).map(|import| self.imports.push((rank, import)))
    }

    pub fn imported(&self, rank: usize) -> Option<Address> {
        self.imports.iter().find(|it| it.0 == rank).map(|it| it.1.address)
    }

    /// Unmaps the arenas of all ranks but those that are `wanted`.
    pub fn retain(&mut self, wanted: impl Fn(usize) -> bool) {
        self.imports.retain(|it| wanted(it.0));
    }

    /// Gives the pages back, and keeps the addresses, which programs and graphs hold.
    ///
    /// # Safety
    /// No rank has a call running, or makes one until all have restored and remapped.
    pub unsafe fn release(&self) -> Result<()> {
        let own = (self.own.buffer().address(), self.own.buffer().len());
        let mut all =
            self.imports.iter().map(|it| (it.1.address, it.1.bytes as usize)).chain([own]);
        // SAFETY: as the caller promises.
        all.try_for_each(|(address, bytes)| unsafe { self.device.driver().release(address, bytes) })
    }

    /// Gives the arena new pages, and says how other processes can map them if they have to.
    pub fn restore(&self, layout: &ArenaLayout) -> Result<Option<Export>> {
        self.device.driver().restore(self.own.buffer().address(), None)?;
        self.own.zero_flags(layout)?;
        // On the CPU the file stays mapped.
        let is_remapped = !self.imports.is_empty() && self.device.driver().gpu().is_some();
        is_remapped.then(|| self.own.buffer().export()).transpose()
    }

    /// Takes what each rank's `restore` gave.
    pub fn remap(&self, exports: &[Option<Export>]) -> Result<()> {
        let remap = |(rank, import): &(usize, Import)| {
            self.device.driver().restore(import.address, exports[*rank].as_ref())
        };
        self.imports.iter().try_for_each(remap)
    }
}

impl Drop for Arenas {
    fn drop(&mut self) {
        self.imports.clear();
        if !self.own.origin.is_inherited() {
            self.presence.say_unmapped();
        }
    }
}
