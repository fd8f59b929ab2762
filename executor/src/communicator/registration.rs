//! Lets ranks in other processes reach a user's buffers, with no call ever waiting for a peer's host.
//!
//! The owner posts a registered buffer in its *directory*, which its peers have mapped. Each peer maps
//! the buffer during its next large call, and writes back where. From then on the owner offers the
//! buffer in its greetings, and the kernels take the direct path if all ranks make such an offer.

use super::Communicator;
use super::control::Control;
use crate::operation::Call;
use crate::{Address, Backend, Buffer, Device, Error, Result};
use msccl_base::lock;
use msccl_compiler::DIRECT_RANKS;
use msccl_devices::BufferInternals;
use msccl_devices::DeviceInternals;
use msccl_devices::{Export, Import, MemoryKind, Registered, Registration};
use msccl_kernels::records::{LAUNCH_OFFERS_BUFFERS, Launch};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};

/// Buffers that one rank can have posted at a time. More than these stay on the staged path.
const POSTINGS: usize = 256;

#[repr(C)]
struct Posting {
    /// Zero while the rest is not valid.
    serial: AtomicU64,
    bytes: AtomicU64,
    handle_bytes: AtomicU64,
    handle: [AtomicU64; 8],
    /// From each peer: the serial that it has mapped, and where.
    replies: [[AtomicU64; 2]; DIRECT_RANKS],
}

#[repr(C)]
struct Postings {
    /// Counts changes, and gives the serials.
    changes: AtomicU64,
    list: [Posting; POSTINGS],
}

/// # Safety
/// `address` is a mapped directory that outlives the result.
unsafe fn postings<'a>(address: Address) -> &'a Postings {
    // SAFETY: a directory is all atomics, for which zeros are valid.
    unsafe { &*(address as *const Postings) }
}

#[derive(Clone)]
pub(super) struct Directory(Arc<Buffer>);

impl Directory {
    pub fn new() -> Result<Directory> {
        Device::open(Backend::Cpu, 0)?
            .allocate_as(size_of::<Postings>(), MemoryKind::Shared)
            .map(|buffer| Directory(Arc::new(buffer)))
    }

    pub fn export(&self) -> Result<Export> {
        self.0.export()
    }

    pub fn end_export(&self) {
        self.0.end_export();
    }

    fn postings(&self) -> &Postings {
        // SAFETY: this owns the directory.
        unsafe { postings(self.0.address()) }
    }
}

/// A buffer of ours that is in the directory.
struct Posted {
    registration: Weak<Range<Address>>,
    /// Its serial, and where its allocation starts. `None` if it cannot be exported.
    export: Option<(u64, Address)>,
    /// Whether its table of shifts is filled in.
    mapped: bool,
}

/// A rank in another process.
struct Peer {
    rank: usize,
    directory: Import,
    changes_seen: u64,
    imports: Vec<Option<(u64, Import)>>,
}

pub(super) struct Windows {
    /// All ranks have registered memory together, so selection counts on the direct path.
    pub expected: bool,
    directory: Directory,
    posted: Vec<Posted>,
    /// On the device: for each posting, a shift for each rank.
    tables: Option<Address>,
    peers: Vec<Peer>,
}

impl Windows {
    /// `directories` has those of the ranks in other processes.
    pub fn new(directory: Directory, directories: &[Option<&Export>]) -> Result<Self> {
        let host = Device::open(Backend::Cpu, 0)?;
        let mut peers = Vec::new();
        for (rank, export) in
            directories.iter().enumerate().filter(|_| directories.len() <= DIRECT_RANKS)
        {
            let directory = export.map(|export| host.import(export)).transpose()?;
            peers.extend(directory.map(|directory| Peer {
                rank,
                directory,
                changes_seen: 0,
                imports: Vec::new(),
            }));
        }
        Ok(Windows { expected: false, directory, posted: Vec::new(), tables: None, peers })
    }

    /// Fills in the launch's shifts, or withdraws its offer.
    pub fn offer(
        &mut self,
        comm: &Communicator,
        control: &mut Control,
        call: &Call,
        launch: &mut Launch,
    ) -> Result<()> {
        if self.peers.is_empty() {
            return Ok(());
        }
        self.map_peers(comm);
        if !Registered::ever() {
            launch.flags &= !LAUNCH_OFFERS_BUFFERS;
            return Ok(());
        }
        let (input_bytes, output_bytes) = call.buffer_bytes(comm.rank, comm.ranks);
        let input = self.shifts(comm, control, call.input..call.input + input_bytes)?;
        match input.zip(self.shifts(comm, control, call.output..call.output + output_bytes)?) {
            Some(tables) => (launch.input_shifts, launch.output_shifts) = tables,
            None => launch.flags &= !LAUNCH_OFFERS_BUFFERS,
        }
        Ok(())
    }

    /// The table for a buffer that every peer has mapped. A registered one is posted if it is not yet.
    fn shifts(
        &mut self,
        comm: &Communicator,
        control: &mut Control,
        buffer: Range<Address>,
    ) -> Result<Option<Address>> {
        if buffer.is_empty() {
            return Ok(Some(0));
        }
        let Some(index) = self.find_or_post(comm, buffer) else { return Ok(None) };
        let Some((serial, base)) = self.posted[index].export else { return Ok(None) };
        let tables = match self.tables {
            Some(tables) => tables,
            None => *self.tables.insert(control.store(&vec![0u64; POSTINGS * comm.ranks])?),
        };
        let table = tables + (index * comm.ranks * 8) as u64;
        if !self.posted[index].mapped {
            let mut shifts = [0u64; DIRECT_RANKS];
            for peer in &self.peers {
                let [mapped_serial, address] =
                    &self.directory.postings().list[index].replies[peer.rank];
                if mapped_serial.load(SeqCst) != serial {
                    return Ok(None);
                }
                shifts[peer.rank] = address.load(SeqCst).wrapping_sub(base);
            }
            // SAFETY: the table is part of `tables`, and the calls that used it before have ended.
            unsafe {
                comm.device.driver().write(table, bytemuck::cast_slice(&shifts[..comm.ranks]))
            }?;
            self.posted[index].mapped = true;
        }
        Ok(Some(table))
    }

    fn find_or_post(&mut self, comm: &Communicator, buffer: Range<Address>) -> Option<usize> {
        let holds = |range: &Range<Address>| range.start <= buffer.start && buffer.end <= range.end;
        let directory = self.directory.postings();
        for (posted, posting) in self.posted.iter_mut().zip(&directory.list) {
            if posted.registration.strong_count() == 0 && posted.export.take().is_some() {
                posting.serial.store(0, SeqCst);
                directory.changes.fetch_add(1, SeqCst);
            }
        }
        if let Some(index) =
            self.posted.iter().position(|it| it.registration.upgrade().is_some_and(|it| holds(&it)))
        {
            return Some(index);
        }
        let range = Registered::holding(&buffer)?;
        let index = self.posted.iter().take_while(|it| it.registration.strong_count() > 0).count();
        let posting = directory.list.get(index)?;
        let export = export_whole(&comm.device, &range).map(|export| {
            let mut handle = [0u64; 8];
            bytemuck::bytes_of_mut(&mut handle)[..export.handle.len()]
                .copy_from_slice(&export.handle);
            posting.handle.iter().zip(handle).for_each(|(word, value)| word.store(value, SeqCst));
            posting.handle_bytes.store(export.handle.len() as u64, SeqCst);
            posting.bytes.store(export.bytes, SeqCst);
            let serial = directory.changes.load(SeqCst) + 1;
            posting.serial.store(serial, SeqCst);
            directory.changes.store(serial, SeqCst);
            (serial, export.base)
        });
        let export = export.inspect_err(|error| {
            comm.options.log.warn(
                comm.rank,
                format_args!("a registered buffer stays on the staged path: {error}"),
            )
        });
        let posted =
            Posted { registration: Arc::downgrade(&range), export: export.ok(), mapped: false };
        self.posted.splice(index..self.posted.len().min(index + 1), [posted]);
        Some(index)
    }

    /// Maps what the peers have posted, and unmaps what they have taken down.
    fn map_peers(&mut self, comm: &Communicator) {
        for peer in &mut self.peers {
            // SAFETY: `peer` owns the mapping.
            let directory = unsafe { postings(peer.directory.address) };
            let changes = directory.changes.load(SeqCst);
            if std::mem::replace(&mut peer.changes_seen, changes) == changes {
                continue;
            }
            peer.imports.resize_with(POSTINGS, || None);
            for (posting, import) in directory.list.iter().zip(&mut peer.imports) {
                let serial = posting.serial.load(SeqCst);
                import.take_if(|it| it.0 != serial);
                if serial == 0 || import.is_some() {
                    continue;
                }
                let handle = posting.handle.iter().flat_map(|word| word.load(SeqCst).to_ne_bytes());
                let handle = handle.take(posting.handle_bytes.load(SeqCst) as usize).collect();
                let export = Export { handle, base: 0, bytes: posting.bytes.load(SeqCst) };
                if posting.serial.load(SeqCst) != serial {
                    continue;
                }
                match comm.device.import(&export) {
                    Ok(mapped) => {
                        posting.replies[comm.rank][1].store(mapped.address, SeqCst);
                        posting.replies[comm.rank][0].store(serial, SeqCst);
                        *import = Some((serial, mapped));
                    }
                    Err(error) => comm.options.log.warn(
                        comm.rank,
                        format_args!(
                            "a buffer of rank {} stays on the staged path: {error}",
                            peer.rank
                        ),
                    ),
                }
            }
        }
    }
}

/// One shift serves a whole registration, so that must lie in one allocation.
fn export_whole(device: &Device, range: &Range<Address>) -> Result<Export> {
    let export = device.driver().export(range.start)?;
    if range.end > export.base + export.bytes {
        return Err(Error::usage("it goes past the end of its allocation"));
    }
    Ok(export)
}

impl Communicator {
    /// Called by all ranks, each with memory of its own. Unlike after [`Registration::new`] alone,
    /// the next call can already reach the memory directly, and selection counts on that.
    pub fn register_window(&self, address: Address, bytes: usize) -> Result<Registration> {
        self.check()?;
        let registration = Registration::new(address, bytes);
        let each = |act: &dyn Fn(&mut Windows)| {
            lock(&self.state)
                .windows
                .iter_mut()
                .filter(|_| self.ranks <= DIRECT_RANKS)
                .for_each(act);
            self.share(())
        };
        each(&|windows| {
            _ = windows.find_or_post(self, address..address.saturating_add(bytes as u64))
        })?;
        each(&|windows| {
            windows.map_peers(self);
            windows.expected = true;
        })?;
        Ok(registration)
    }
}
