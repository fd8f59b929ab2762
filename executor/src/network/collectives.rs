//! Follows a rank's collectives in its outbox, and forwards each tile as it is finished.
//!
//! The kernel's own flow control is all that is needed. It fills a slot again only after a credit
//! or a greeting from the receiver, and so after the slot's bytes have left the outbox.

use super::Mailbox;
use super::links::{Links, Parcel};
use crate::Address;
use msccl_compiler::Protocol;
use msccl_kernels::records::*;
use msccl_wiring::wired::{Batch, UserChunk};
use msccl_wiring::{Executable, Tile, progress};
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

/// A smaller chunk is copied sooner than its receiver can say that it takes it with zero copy.
pub const LEAST_ZERO_COPY_BYTES: u64 = 64 << 10;
/// Neighbouring chunks leave as one if no more than this lies unused between them.
const BRIDGED_BYTES: u64 = 1024;

/// Where one slice has got to on one route.
struct Cursor {
    route: usize,
    slice: u32,
    tile: u32,
    tiles: u32,
    batch: usize,
}

struct Call {
    launch: Launch,
    executable: Arc<Executable>,
    /// What runs instead if a rank withholds its buffers, until the kernel has said whether one does.
    fallback: Option<Arc<Executable>>,
    first_round: u64,
    half: u64,
}

#[derive(Default)]
pub(super) struct Collectives {
    pub started: u64,
    /// The kernel's epoch at the latest call.
    epoch: u64,
    call: Option<Call>,
    /// Those of the call that have more to forward.
    cursors: Vec<Cursor>,
}

impl Collectives {
    pub fn is_under_way(&self) -> bool {
        !self.cursors.is_empty() || self.call.as_ref().is_some_and(|it| it.fallback.is_some())
    }

    /// True if it sent anything. `executable_at` takes the address of some pages.
    pub fn forward(
        &mut self,
        mailbox: &Mailbox,
        links: &mut Links,
        executable_at: impl Fn(Address) -> Arc<Executable>,
    ) -> bool {
        let mut sent = false;
        loop {
            self.learn_outcome(mailbox);
            if let Some(call) = &self.call {
                self.cursors.retain_mut(|cursor| {
                    while cursor.tile < cursor.tiles && call.forward(cursor, mailbox, links) {
                        sent = true;
                    }
                    cursor.tile < cursor.tiles
                });
            }
            // A greeting says that all of the call before it has been sent.
            if self.is_under_way() || !self.start_next(mailbox, links, &executable_at) {
                return sent;
            }
            sent = true;
        }
    }

    fn start_next(
        &mut self,
        mailbox: &Mailbox,
        links: &mut Links,
        executable_at: impl Fn(Address) -> Arc<Executable>,
    ) -> bool {
        let parity = self.started % 2;
        let notice = mailbox.notices + parity * size_of::<Notice>() as u64;
        let epoch = mailbox.word(notice).load(Acquire);
        if epoch <= self.epoch {
            return false;
        }
        // SAFETY: the notice is whole, and stays so until our peers have heard this call's greeting.
        let (mut launch, program, stamp) = unsafe {
            let notice = notice as *const Notice;
            ((*notice).launch, (*notice).program, (*notice).stamp)
        };
        (self.epoch, self.started) = (epoch, self.started + 1);
        let half = parity * launch.half_bytes;
        let seat = u64::from(launch.rank) * size_of::<Greeting>() as u64;
        if launch.flags & (LAUNCH_DIRECT | LAUNCH_OFFERS_BUFFERS) == LAUNCH_DIRECT {
            launch.first = std::mem::take(&mut launch.second);
        }
        // An uneven call has no pages. Its messages leave through FIFOs, and only its greeting here.
        let [executable, fallback] = [launch.first.pages, launch.second.pages]
            .map(|it| (it != 0).then(|| executable_at(it)));
        let last_target = executable.iter().chain(&fallback).filter_map(|it| it.last_target).max();
        let last_target = last_target.filter(|_| launch.flags & LAUNCH_ZERO_COPY != 0);
        let lent = last_target.map(|it| launch.output..launch.output + it.end(&launch));
        // SAFETY: a call that lends ends only when its messages have landed, or the links are gone.
        unsafe {
            links.greet(
                half + seat,
                (launch.watch.call << 8 | epoch & 0xff | 0x80, program),
                stamp,
                lent,
            )
        };

        let first_round = epoch >> 8;
        self.call =
            executable.map(|executable| Call { launch, executable, fallback, first_round, half });
        let decided = self.call.iter().filter(|it| it.fallback.is_none());
        self.cursors.extend(decided.flat_map(Call::cursors));
        true
    }

    /// Only the kernel hears the offers of this host's ranks, so it says which program runs.
    fn learn_outcome(&mut self, mailbox: &Mailbox) {
        let Some(call) = self.call.as_mut().filter(|it| it.fallback.is_some()) else { return };
        let notice = mailbox.notices + (self.started - 1) % 2 * size_of::<Notice>() as u64;
        let outcome = mailbox.word(notice + offset_of!(Notice, outcome) as u64).load(Acquire);
        let Some(fallback) = call.fallback.take_if(|_| outcome >> 1 >= self.epoch) else { return };
        // If a later call has taken the notice over, the peers have ended this one, and so needed
        // nothing of it.
        if outcome >> 1 == self.epoch {
            if outcome & 1 == 0 {
                (call.launch.first, call.executable) = (call.launch.second, fallback);
            }
            self.cursors.extend(call.cursors());
        }
    }
}

impl Call {
    fn cursors(&self) -> impl Iterator<Item = Cursor> {
        (0..self.launch.first.slices).flat_map(move |slice| {
            let tiles = Tile::count(&self.launch, &self.launch.first, slice);
            self.executable.routes.iter().enumerate().map(move |(route, it)| {
                // The last tiles' slots are not used again, so they need no credit.
                let tiles = if it.credit { tiles.saturating_sub(TILES_IN_FLIGHT) } else { tiles };
                Cursor { route, slice, tile: 0, tiles, batch: 0 }
            })
        })
    }

    /// Forwards the cursor's batch if the kernel has signalled it.
    fn forward(&self, cursor: &mut Cursor, mailbox: &Mailbox, links: &mut Links) -> bool {
        let route = &self.executable.routes[cursor.route];
        let (batch, peer) = (&route.batches[cursor.batch], route.peer.index());
        let words = self.half + mailbox.layout.progress.start;
        let word = |number| words + Tile::word_offset(&self.launch.first, cursor.slice, number);
        let value = progress(self.first_round + u64::from(cursor.tile), batch.step);
        if mailbox.word(mailbox.outbox + word(cursor.route as u32)).load(Acquire) < value {
            return false;
        }
        let may_land = self.launch.chunk_bytes >= LEAST_ZERO_COPY_BYTES
            && batch.chunks.iter().any(|chunk| chunk.target.is_some());
        let Some(lands) = (if may_land { links.lends(peer) } else { Some(false) }) else {
            return false;
        };
        let slot_to_slot = !may_land && self.launch.flags & LAUNCH_ZERO_COPY == 0;
        // SAFETY: a parcel lies in the outbox, or in a buffer that is lent until it has left.
        let mut send = |parcel, flag| unsafe { links.send(peer, parcel, flag) };
        let mut last = Parcel::default();
        for parcel in self.parcels(batch, cursor, mailbox, lands) {
            if last.bytes.is_empty() {
                last = parcel;
            } else if slot_to_slot && last.adjoins(&parcel) {
                last.bytes.end = parcel.bytes.end;
            } else {
                send(std::mem::replace(&mut last, parcel), None);
            }
        }
        send(last, Some((word(route.word), value)));
        cursor.batch = (cursor.batch + 1) % route.batches.len();
        cursor.tile += u32::from(cursor.batch == 0);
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
        let slots = self.half + mailbox.layout.slots(Protocol::Simple).start;
        let in_buffer = move |it: UserChunk| tile.buffer_offset(it.segment.into(), it.position);
        batch.chunks.iter().filter_map(move |chunk| {
            let start = match chunk.source.filter(|_| launch.flags & LAUNCH_ZERO_COPY != 0) {
                Some(source) if source.is_output => launch.output + in_buffer(source),
                Some(source) => launch.input + in_buffer(source),
                None => mailbox.outbox + slots + tile.slot_offset(chunk.outbox_slot),
            };
            let (bytes, target) = (tile.extent(chunk.position), chunk.target.filter(|_| lands));
            (bytes > 0).then(|| Parcel {
                bytes: start..start + bytes,
                offset: target.map_or(slots + tile.slot_offset(chunk.inbox_slot), in_buffer),
                for_output: target.is_some(),
            })
        })
    }
}

impl Parcel {
    /// Of two that go from slot to slot: whether `next` follows closely, and as closely on the peer.
    fn adjoins(&self, next: &Parcel) -> bool {
        next.bytes.start - self.bytes.end <= BRIDGED_BYTES
            && next.bytes.start - self.bytes.start == next.offset - self.offset
    }
}
