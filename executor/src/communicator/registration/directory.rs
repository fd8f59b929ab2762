//! The shared memory in which a rank publishes its buffers' IPC handles, and in which its host's other
//! processes answer with the addresses at which they have mapped them. Each answers under its *number* among the
//! host's ranks.

use crate::communicator::arenas::CLOSE_TIMEOUT;
use crate::communicator::watch::Presence;
use crate::log::Log;
use crate::{Address, Backend, Buffer, Device, Result};
use msccl_base::fork::Origin;
use msccl_compiler::DIRECT_RANKS;
use msccl_devices::{BufferInternals, DeviceInternals, Export, Exposure, Import, MemoryKind};
use rustix::thread::futex;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// Buffers that one rank can have posted at a time. More than these stay on the staged path.
pub(super) const MAX_HANDLES: usize = 256;
/// How long a capture waits for its peers to map a buffer. Their threads need no call for that.
const MAPPING: Duration = Duration::from_secs(5);

#[repr(C)]
pub(super) struct Entry {
    /// Zero while the rest is not valid.
    pub serial: AtomicU64,
    bytes: AtomicU64,
    handle_bytes: AtomicU64,
    handle: [AtomicU64; 8],
    /// From each peer: the serial that it answers, and where it has mapped that, or zero if it cannot.
    pub replies: [[AtomicU64; 2]; DIRECT_RANKS],
}

#[repr(C)]
pub(super) struct Page {
    pub changes: AtomicU64,
    /// Peers ring it when their own directories change.
    pub bell: AtomicU32,
    /// From each peer: it maps nothing that was withdrawn in so many changes.
    pub unmapped: [AtomicU64; DIRECT_RANKS],
    pub entries: [Entry; MAX_HANDLES],
}

impl Page {
    pub fn ring(&self) {
        self.bell.fetch_add(1, SeqCst);
        let _ = futex::wake(&self.bell, futex::Flags::empty(), 1);
    }
}

impl Entry {
    /// `None` if it has been withdrawn since it had this serial.
    pub fn export(&self, serial: u64) -> Option<Export> {
        let handle = self.handle.iter().flat_map(|word| word.load(SeqCst).to_ne_bytes());
        let handle = handle.take(self.handle_bytes.load(SeqCst) as usize).collect();
        let export = Export { handle, base: 0, bytes: self.bytes.load(SeqCst) };
        (self.serial.load(SeqCst) == serial).then_some(export)
    }
}

/// A rank in another process, to which the path is direct.
pub(in crate::communicator) struct Neighbour {
    pub(super) rank: usize,
    number: usize,
    directory: Import,
    presence: Arc<Presence>,
}

impl Neighbour {
    pub fn new(
        (rank, number): (usize, usize),
        directory: &Export,
        presence: Arc<Presence>,
    ) -> Result<Neighbour> {
        Ok(Neighbour {
            rank,
            number,
            directory: Device::open(Backend::Cpu, 0)?.import(directory)?,
            presence,
        })
    }

    pub(super) fn page(&self) -> &Page {
        // SAFETY: this owns the mapping, and a page is all atomics, for which zeros are valid.
        unsafe { &*(self.directory.address as *const Page) }
    }
}

pub(in crate::communicator) struct Directory {
    memory: Buffer,
    pub(super) rank: usize,
    pub(super) number: usize,
    pub(super) device: Device,
    pub(super) neighbours: Vec<Neighbour>,
    pub(super) log: Log,
    pub(super) origin: Origin,
    serials: AtomicU64,
    /// The latest change for which a wait has run out. None waits again until the peers are past it.
    overdue: AtomicU64,
}

impl Directory {
    pub fn new(device: &Device, (rank, number): (usize, usize), log: &Log) -> Result<Directory> {
        let host = Device::open(Backend::Cpu, 0)?;
        Ok(Directory {
            memory: host.allocate_as(size_of::<Page>(), MemoryKind::Shared)?,
            rank,
            number,
            device: device.clone(),
            neighbours: Vec::new(),
            log: log.clone(),
            origin: Origin::here(),
            serials: AtomicU64::new(1),
            overdue: AtomicU64::new(0),
        })
    }

    pub fn add(&mut self, neighbour: Neighbour) {
        self.neighbours.push(neighbour);
    }

    pub fn export(&self) -> Result<Export> {
        self.memory.export()
    }

    pub(super) fn end_export(&self) {
        self.memory.end_export();
    }

    pub(super) fn page(&self) -> &Page {
        // SAFETY: this owns the memory, and a page is all atomics, for which zeros are valid.
        unsafe { &*(self.memory.address() as *const Page) }
    }

    /// The entry at `place` must be withdrawn.
    pub(super) fn post(self: &Arc<Self>, place: usize, export: &Export) -> IpcHandle {
        let (entry, serial) = (&self.page().entries[place], self.serials.fetch_add(1, SeqCst));
        let mut handle = [0u64; 8];
        bytemuck::bytes_of_mut(&mut handle)[..export.handle.len()].copy_from_slice(&export.handle);
        entry.handle.iter().zip(handle).for_each(|(word, value)| word.store(value, SeqCst));
        entry.handle_bytes.store(export.handle.len() as u64, SeqCst);
        entry.bytes.store(export.bytes, SeqCst);
        entry.serial.store(serial, SeqCst);
        self.announce();
        let (withdrawal, awaited) = Default::default();
        IpcHandle {
            directory: Arc::clone(self),
            place,
            serial,
            base: export.base,
            withdrawal,
            awaited,
        }
    }

    /// Gives the number of the change.
    fn announce(&self) -> u64 {
        let change = self.page().changes.fetch_add(1, SeqCst) + 1;
        self.neighbours.iter().for_each(|it| it.page().ring());
        change
    }

    /// A peer that may still map what was withdrawn by this change. The CPU's memory outlives its
    /// owner's mapping, so there none counts.
    fn laggard(&self, change: u64) -> Option<usize> {
        let lags = |it: &&Neighbour| {
            self.page().unmapped[it.number].load(SeqCst) < change && !it.presence.has_ended()
        };
        self.device.driver().gpu().and_then(|_| self.neighbours.iter().find(lags)).map(|it| it.rank)
    }
}

/// Gives the rank that `awaited` still names after `timeout`.
fn outwait(timeout: Duration, awaited: impl Fn() -> Option<usize>) -> Option<usize> {
    let start = Instant::now();
    loop {
        let rank = awaited()?;
        if start.elapsed() > timeout {
            return Some(rank);
        }
        std::thread::sleep(Duration::from_micros(100));
    }
}

/// An allocation of ours that is in the directory, or has been.
pub(super) struct IpcHandle {
    directory: Arc<Directory>,
    place: usize,
    serial: u64,
    base: Address,
    /// The change that took it out.
    withdrawal: OnceLock<u64>,
    awaited: AtomicBool,
}

impl IpcHandle {
    fn reply(&self, peer: &Neighbour) -> Option<Address> {
        let [serial, address] = &self.directory.page().entries[self.place].replies[peer.number];
        (serial.load(SeqCst) == self.serial).then(|| address.load(SeqCst))
    }

    /// What a neighbour adds to our addresses. `None` unless it has mapped the allocation.
    fn offset_of(&self, peer: &Neighbour) -> Option<u64> {
        Some(self.reply(peer).filter(|&it| it != 0)?.wrapping_sub(self.base))
    }

    /// The same for any rank. One that is no neighbour adds nothing.
    pub fn peer_offset(&self, rank: usize) -> Option<u64> {
        let neighbour = self.directory.neighbours.iter().find(|it| it.rank == rank);
        neighbour.map_or(Some(0), |it| self.offset_of(it))
    }

    /// That of each of the `ranks`, once all neighbours have mapped the allocation.
    pub fn peer_offsets(&self, ranks: usize) -> Option<Vec<u64>> {
        let mut peer_offsets = vec![0; ranks];
        for peer in &self.directory.neighbours {
            peer_offsets[peer.rank] = self.offset_of(peer)?;
        }
        Some(peer_offsets)
    }

    /// Only the first call waits.
    pub fn await_replies(&self) {
        let Directory { neighbours, log, rank, .. } = &*self.directory;
        let is_silent = |it: &&Neighbour| self.reply(it).is_none() && it.presence.maps_its_peers();
        if !self.awaited.swap(true, SeqCst)
            && let Some(peer) =
                outwait(MAPPING, || neighbours.iter().find(is_silent).map(|it| it.rank))
        {
            let cause = format_args!("rank {peer} has not mapped its buffer in {MAPPING:?}");
            log.warn(*rank, format_args!("a captured call stays on the staged path: {cause}"));
        }
    }

    pub fn is_withdrawn(&self) -> bool {
        self.withdrawal.get().is_some()
    }
}

impl Exposure for IpcHandle {
    fn withdraw(&self) {
        if !self.directory.origin.is_inherited() {
            self.withdrawal.get_or_init(|| {
                self.directory.page().entries[self.place].serial.store(0, SeqCst);
                self.directory.announce()
            });
        }
    }

    fn await_unmapping(&self) {
        let directory = &*self.directory;
        if let Some(&change) = self.withdrawal.get()
            && directory.laggard(directory.overdue.load(SeqCst)).is_none()
            && let Some(peer) = outwait(CLOSE_TIMEOUT, || directory.laggard(change))
        {
            directory.overdue.fetch_max(change, SeqCst);
            let line = format_args!(
                "rank {peer} still maps a buffer that was deregistered {CLOSE_TIMEOUT:?} ago"
            );
            directory.log.warn(directory.rank, line);
        }
    }

    fn is_mapped(&self) -> bool {
        self.withdrawal.get().is_none_or(|&change| self.directory.laggard(change).is_some())
    }
}
