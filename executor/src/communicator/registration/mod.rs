//! Decides in each call whether the peers can reach this rank's buffers. If they can, the rank *offers* the
//! buffers in its handshake, and the kernels run the direct form if all ranks make an offer.
//!
//! Within a process, peer access covers plain allocations. For other processes, the owner publishes a
//! registered buffer's IPC handle in its [`directory`]; each peer maps it ([`mappings`]), and writes back
//! where. A call that is captured in a graph publishes its buffers itself, for as long as the graph lives.

mod directory;
mod mappings;

pub(super) use directory::{Directory, Neighbour};

use super::Communicator;
use super::control::Control;
use super::world::{BufferAccess, Context, Resources, World};
use crate::{Address, Error, Result, Stream};
use directory::{IpcHandle, MAX_HANDLES};
use mappings::Mappings;
use msccl_base::lock;
use msccl_devices::{DeviceInternals, Exposure, Gpu, Registered, Registration};
use std::ops::Range;
use std::sync::{Arc, Weak};

/// Withdraws an IPC handle when the last graph that uses it is gone.
struct GraphHold(Arc<IpcHandle>);

impl Drop for GraphHold {
    fn drop(&mut self) {
        self.0.withdraw();
    }
}

/// What keeps a buffer in the directory.
enum Holder {
    Registration(Weak<Range<Address>>),
    /// A graph can outlive its memory, whose addresses a new allocation may then take. So it goes by
    /// the allocation's number. `capture` is the latest that has the hold.
    Graphs {
        allocation: u64,
        hold: Weak<GraphHold>,
        capture: u64,
    },
}

/// One place in the directory.
struct Posted {
    holder: Holder,
    /// `None` if the memory cannot be exported.
    handle: Option<Arc<IpcHandle>>,
    /// Whether its table of peer offsets is filled in.
    mapped: bool,
}

impl Posted {
    fn is_held(&self) -> bool {
        match &self.holder {
            Holder::Registration(range) => range.strong_count() > 0,
            Holder::Graphs { hold, .. } => hold.strong_count() > 0,
        }
    }
}

pub(super) struct Windows {
    /// All ranks have registered memory together, so selection counts on the direct path.
    pub expected: bool,
    directory: Arc<Directory>,
    mappings: Mappings,
    posted: Vec<Posted>,
    /// On the device: for each IPC handle, a peer offset for each rank.
    tables: Option<Address>,
}

impl Windows {
    pub fn new(directory: Directory) -> Result<Self> {
        let directory = Arc::new(directory);
        let mappings = Mappings::new(&directory)?;
        Ok(Windows { expected: false, directory, mappings, posted: Vec::new(), tables: None })
    }

    pub fn end_export(&self) {
        self.directory.end_export();
    }

    /// What `peer` adds to our addresses, by a table that an offer gave. `None` if that is withdrawn.
    fn peer_offset(&self, table: Address, peer: usize, ranks: usize) -> Option<u64> {
        let place = (table - self.tables?) as usize / (8 * ranks);
        self.posted[place].handle.as_ref()?.peer_offset(peer)
    }

    /// The table for a buffer that every peer has mapped. One that may be is posted if it is not yet.
    fn peer_offsets(
        &mut self,
        world: &World,
        control: &mut Control,
        buffer: &Range<Address>,
        capture: Option<&Capture<'_>>,
    ) -> Result<Option<Address>> {
        if buffer.is_empty() {
            return Ok(Some(0));
        }
        let mut place = self.post_registered(world, buffer);
        if let Some(capture) = capture.filter(|_| place.is_none() && world.options.graphs_register)
        {
            place = self.post_for_graph(world, buffer, capture)?;
        }
        let Some(place) = place else { return Ok(None) };
        let Posted { handle: Some(handle), mapped, .. } = &mut self.posted[place] else {
            return Ok(None);
        };
        let tables = match self.tables {
            Some(tables) => tables,
            None => *self.tables.insert(control.store(&vec![0u64; MAX_HANDLES * world.ranks])?),
        };
        let table = tables + (place * world.ranks * 8) as u64;
        if !*mapped {
            // A graph keeps the path that it was captured with, so that is worth a wait.
            capture.into_iter().for_each(|_| handle.await_replies());
            let Some(peer_offsets) = handle.peer_offsets(world.ranks) else { return Ok(None) };
            // SAFETY: the table is part of `tables`, and the calls that used it before have ended.
            unsafe { world.device.driver().write(table, bytemuck::cast_slice(&peer_offsets)) }?;
            *mapped = true;
        }
        Ok((!handle.is_withdrawn()).then_some(table))
    }

    fn post_registered(&mut self, world: &World, buffer: &Range<Address>) -> Option<usize> {
        if !Registered::ever() {
            return None;
        }
        let holds = |range: &Range<Address>| range.start <= buffer.start && buffer.end <= range.end;
        let known = self.posted.iter().position(|it| {
            matches!(&it.holder, Holder::Registration(it) if it.upgrade().is_some_and(|it| holds(&it)))
        });
        known.or_else(|| {
            let (range, place) = (Registered::holding(buffer)?, self.free_place()?);
            let handle = self.post(world, place, &range, Arc::downgrade(&range));
            Some(self.put(place, Holder::Registration(Arc::downgrade(&range)), handle))
        })
    }

    fn post_for_graph(
        &mut self,
        world: &World,
        buffer: &Range<Address>,
        &Capture { gpu, stream, id }: &Capture<'_>,
    ) -> Result<Option<usize>> {
        let Some(wanted) = world.device.driver().plain_allocation(buffer.start) else {
            return Ok(None);
        };
        for (place, posted) in self.posted.iter_mut().enumerate() {
            if let Holder::Graphs { allocation, hold, capture } = &mut posted.holder
                && *allocation == wanted
                && let Some(hold) = hold.upgrade()
            {
                if *capture != id {
                    gpu.keep_with_graph(stream, Box::new(hold))?;
                    *capture = id;
                }
                return Ok(Some(place));
            }
        }
        let Some(place) = self.free_place() else { return Ok(None) };
        let Some(handle) = self.post(world, place, buffer, Weak::new()) else { return Ok(None) };
        let kept = Arc::new(GraphHold(Arc::clone(&handle)));
        let holder =
            Holder::Graphs { allocation: wanted, hold: Arc::downgrade(&kept), capture: id };
        self.put(place, holder, Some(handle));
        gpu.keep_with_graph(stream, Box::new(kept)).map(|()| Some(place))
    }

    fn free_place(&self) -> Option<usize> {
        let place = self.posted.iter().take_while(|it| it.is_held()).count();
        // Its holder may be ending on another thread just now.
        self.posted.get(place).iter().flat_map(|it| &it.handle).for_each(|it| it.withdraw());
        (place < MAX_HANDLES).then_some(place)
    }

    fn put(&mut self, place: usize, holder: Holder, handle: Option<Arc<IpcHandle>>) -> usize {
        let posted = Posted { holder, handle, mapped: false };
        self.posted.splice(place..self.posted.len().min(place + 1), [posted]);
        place
    }

    /// Posts the allocation that holds `range`. One peer offset serves all of that, so it must lie in one.
    fn post(
        &self,
        world: &World,
        place: usize,
        range: &Range<Address>,
        registration: Weak<Range<Address>>,
    ) -> Option<Arc<IpcHandle>> {
        let export = world.device.driver().export(range.start).and_then(|export| {
            let is_whole = range.end <= export.base + export.bytes;
            is_whole.then_some(export).ok_or(Error::usage("it goes past the end of its allocation"))
        });
        let warn = |error: &Error| {
            let line = format_args!("a registered buffer stays on the staged path: {error}");
            world.options.log.warn(world.rank, line);
        };
        let export = export.inspect_err(warn).ok()?;
        let handle = Arc::new(self.directory.post(place, &export));
        let allocation = export.base..export.base + export.bytes;
        Registered::expose(allocation, registration, Arc::clone(&handle) as _);
        Some(handle)
    }
}

/// The application may free its buffers as soon as the communicator is gone.
impl Drop for Windows {
    fn drop(&mut self) {
        if self.directory.origin.is_inherited() {
            return;
        }
        let handles = || self.posted.iter().flat_map(|it| &it.handle);
        handles().for_each(|it| it.withdraw());
        self.mappings.end();
        handles().for_each(|it| it.await_unmapping());
        Registered::forget_unmapped();
    }
}

/// The graph that a call is captured into.
struct Capture<'a> {
    gpu: &'a dyn Gpu,
    stream: Stream,
    id: u64,
}

impl Context<'_> {
    /// Whether a call on `stream` is captured, and so lets its peers map its buffers. As in NCCL, all ranks capture a
    /// call or none does.
    pub(super) fn registers_in_graph(&self, stream: Stream) -> Result<bool> {
        let device = &self.world.device;
        let gpu = device.driver().gpu().filter(|_| {
            self.world.options.graphs_register && device.backend() == crate::Backend::Cuda
        });
        Ok(gpu.map(|it| it.capture_id(stream)).transpose()?.flatten().is_some())
    }

    /// For each of `buffers`, the table of what each peer adds to its addresses, or zero if nothing.
    /// `None` if a peer with a direct path cannot reach them all in a call on `stream`.
    pub(super) fn offer<const N: usize>(
        &mut self,
        buffers: [Range<Address>; N],
        stream: Stream,
    ) -> Result<Option<[Address; N]>> {
        let (world, Resources { windows, control, .. }) = (self.world, &mut *self.resources);
        let driver = world.device.driver();
        let is_plain =
            |it: &Range<Address>| it.is_empty() || driver.plain_allocation(it.start).is_some();
        if world.access == BufferAccess::OfferedIfPlain && !buffers.iter().all(is_plain) {
            return Ok(None);
        }
        let mut tables = [0; N];
        let Some(windows) = windows.as_mut().filter(|it| !it.directory.neighbours.is_empty())
        else {
            return Ok(Some(tables));
        };
        world.bounded(|| windows.mappings.refresh());
        let capture = match driver.gpu() {
            Some(gpu) => gpu.capture_id(stream)?.map(|id| Capture { gpu, stream, id }),
            None => None,
        };
        let mut is_reached = true;
        // All are posted, even if one is not mapped yet.
        for (table, buffer) in tables.iter_mut().zip(&buffers) {
            let found = windows.peer_offsets(world, control, buffer, capture.as_ref())?;
            (*table, is_reached) = (found.unwrap_or(0), is_reached && found.is_some());
        }
        Ok(is_reached.then_some(tables))
    }

    pub(super) fn offer_one(
        &mut self,
        buffer: Range<Address>,
        stream: Stream,
    ) -> Result<Option<Address>> {
        Ok(self.offer([buffer], stream)?.map(|[table]| table))
    }

    /// The buffer's address as `peer` maps it, or zero if that cannot reach it.
    pub(super) fn offer_to(
        &mut self,
        peer: usize,
        buffer: Range<Address>,
        stream: Stream,
    ) -> Result<Address> {
        let Some(table) = self.offer_one(buffer.clone(), stream)? else { return Ok(0) };
        let windows = self.resources.windows.as_ref().filter(|_| table != 0);
        let offset = windows.map_or(Some(0), |it| it.peer_offset(table, peer, self.world.ranks));
        Ok(offset.map_or(0, |it| buffer.start.wrapping_add(it)))
    }
}

impl Communicator {
    /// Lets the peers reach this memory directly, like `ncclCommWindowRegister`. All ranks call it, each
    /// with memory of its own. Unlike after [`Registration::new`] alone, the very next call can reach the
    /// memory, and selection counts on that.
    pub fn register_window(&self, address: Address, bytes: usize) -> Result<Registration> {
        self.check()?;
        let registration = Registration::new(address, bytes);
        let each = |act: &dyn Fn(&mut Windows)| {
            lock(&self.state)
                .resources
                .windows
                .iter_mut()
                .filter(|_| self.world.paths.may_share_buffers())
                .for_each(act);
            self.share(())
        };
        each(&|windows| {
            _ = windows
                .post_registered(&self.world, &(address..address.saturating_add(bytes as u64)))
        })?;
        each(&|windows| {
            self.world.bounded(|| windows.mappings.refresh());
            windows.expected = true;
        })?;
        Ok(registration)
    }
}
