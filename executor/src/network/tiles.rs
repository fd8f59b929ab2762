//! Watches the progress words that a kernel writes to the outbox, and forwards each tile once it is
//! complete.
//!
//! The kernel's own flow control is all that is needed. It fills a slot again only after a credit or a
//! call's header from the receiver, and so after the slot's bytes have left the outbox.

use super::Mailbox;
use super::links::Links;
use super::messages::{Item, Place, Region};
use crate::Address;
use crate::cpu::{half, word};
use msccl_compiler::Protocol;
use msccl_kernels::records::*;
use msccl_wiring::wired::{Batch, UserChunk};
use msccl_wiring::{Executable, Tile, progress};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

/// A smaller chunk is copied sooner than its receiver can say that it takes it with zero copy.
pub const LEAST_ZERO_COPY_BYTES: u64 = 64 << 10;
/// Neighbouring chunks leave as one if no more than this lies unused between them.
const BRIDGED_BYTES: u64 = 1024;

/// Bytes, and their place at the peer.
type Parcel = (Range<Address>, Place);

/// Where one slice has got to on one route.
pub(super) struct Cursor {
    /// Whether the route is one of those for LL messages.
    has_lines: bool,
    pub route: usize,
    pub slice: u32,
    pub tile: u32,
    tiles: u32,
    pub batch: usize,
    /// Of the batch, over all its chunks.
    pub packed_lines: u64,
}

impl Cursor {
    /// The route has so many `batches` in a tile.
    pub fn end_batch(&mut self, batches: usize) {
        self.batch = (self.batch + 1) % batches;
        self.tile += u32::from(self.batch == 0);
    }
}

/// The program that runs in one call.
pub(super) struct Tiles {
    /// Its first tiling is the program's.
    pub launch: Launch,
    pub executable: Arc<Executable>,
    pub epoch: u64,
    /// The call's number and header.
    pub call: (u64, CallHeader),
}

impl Tiles {
    pub fn cursors(&self) -> impl Iterator<Item = Cursor> {
        (0..self.launch.first.slices).flat_map(move |slice| {
            let tiles = Tile::count(&self.launch, &self.launch.first, slice);
            let in_flight = self.launch.first.in_flight.into();
            let cursor = move |has_lines, route, tiles| Cursor {
                has_lines,
                route,
                slice,
                tile: 0,
                tiles,
                batch: 0,
                packed_lines: 0,
            };
            let by_signal = self.executable.routes.iter().enumerate().map(move |(route, it)| {
                // The last tiles' slots are not used again, so they need no credit.
                cursor(
                    false,
                    route,
                    if it.credit { tiles.saturating_sub(in_flight) } else { tiles },
                )
            });
            (0..self.executable.line_routes.len())
                .map(move |it| cursor(true, it, tiles))
                .chain(by_signal)
        })
    }

    /// Forwards what the kernel has signalled, and drops the cursors that are at their ends. True if it sent anything.
    pub fn forward(&self, cursors: &mut Vec<Cursor>, mailbox: &Mailbox, links: &mut Links) -> bool {
        let mut sent = false;
        cursors.retain_mut(|cursor| {
            let forward = if cursor.has_lines { Self::forward_lines } else { Self::forward_batch };
            while cursor.tile < cursor.tiles && forward(self, cursor, mailbox, links) {
                sent = true;
            }
            cursor.tile < cursor.tiles
        });
        sent
    }

    fn forward_batch(&self, cursor: &mut Cursor, mailbox: &Mailbox, links: &mut Links) -> bool {
        let route = &self.executable.routes[cursor.route];
        let (batch, peer) = (&route.batches[cursor.batch], route.peer.index());
        let words = half(&self.launch, self.epoch) + mailbox.layout.progress.start;
        let offset = |number| words + Tile::word_offset(&self.launch.first, cursor.slice, number);
        let value = progress((self.epoch >> 8) + u64::from(cursor.tile), batch.step);
        // SAFETY: the launch's check has found its progress words within the outbox.
        if unsafe { word(mailbox.outbox + offset(cursor.route as u32)) }.load(Acquire) < value {
            return false;
        }
        let may_land = self.launch.chunk_bytes >= LEAST_ZERO_COPY_BYTES
            && batch.chunks.iter().any(|chunk| chunk.target.is_some());
        let Some(lands) = (if may_land { links.lends(peer, self.call.1) } else { Some(false) })
        else {
            return false;
        };
        let slot_to_slot = !may_land && self.launch.flags & LAUNCH_ZERO_COPY == 0;
        let mut parcels = self.parcels(batch, cursor, mailbox, lands).peekable();
        while let Some((mut bytes, place)) = parcels.next() {
            while let Some(next) =
                parcels.next_if(|next| slot_to_slot && adjoins((&bytes, place), next))
            {
                bytes.end = next.0.end;
            }
            // SAFETY: a parcel lies in the outbox, or in a buffer that is lent until it has left.
            unsafe { links.send(peer, bytes, place) };
        }
        drop(parcels);
        links.tell(
            peer,
            Item::Word(Place { region: Region::Inbox, offset: offset(route.word) }, value),
        );
        cursor.end_batch(route.batches.len());
        true
    }

    /// What the kernel has written of each chunk. `lands` says that the peer takes chunks straight
    /// into its output.
    fn parcels(
        &self,
        batch: &Batch,
        cursor: &Cursor,
        mailbox: &Mailbox,
        lands: bool,
    ) -> impl Iterator<Item = Parcel> {
        let launch = &self.launch;
        let tile = Tile::cut(launch, &launch.first, cursor.slice, cursor.tile);
        let slots = half(launch, self.epoch) + mailbox.layout.slots(Protocol::Simple).start;
        let (outbox, region) = mailbox.simple_boxes();
        let in_buffer = move |it: UserChunk| tile.buffer_offset(it.segment.into(), it.position);
        batch.chunks.iter().filter_map(move |chunk| {
            let start = match chunk.source.filter(|_| launch.flags & LAUNCH_ZERO_COPY != 0) {
                Some(source) if source.is_output => launch.output + in_buffer(source),
                Some(source) => launch.input + in_buffer(source),
                None => outbox + slots + tile.slot_offset(chunk.outbox_slot),
            };
            let place = match chunk.target.filter(|_| lands) {
                Some(target) => Place {
                    region: Region::Output { call: self.call.0 },
                    offset: in_buffer(target),
                },
                None => Place { region, offset: slots + tile.slot_offset(chunk.inbox_slot) },
            };
            let bytes = tile.extent(chunk.position);
            (bytes > 0).then_some((start..start + bytes, place))
        })
    }
}

/// Of two that go from slot to slot: whether `next` follows closely, and as closely on the peer.
fn adjoins((bytes, place): (&Range<Address>, Place), next: &Parcel) -> bool {
    next.0.start - bytes.end <= BRIDGED_BYTES
        && next.0.start - bytes.start == next.1.offset - place.offset
}
