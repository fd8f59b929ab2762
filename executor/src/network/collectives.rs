//! Follows a rank's collectives in its outbox, and forwards each tile as it is finished.
//!
//! The kernel's own flow control is all that is needed. It fills a slot again only after a credit
//! or a greeting from the receiver, and so after the slot's bytes have left the outbox.

use super::itinerary::{Stop, Track};
use super::links::{Links, Parcel};
use super::{Itinerary, LEAST_LENT_BYTES, Mailbox};
use crate::Address;
use crate::cpu::progress;
use msccl_compiler::Protocol;
use msccl_kernels::records::{Greeting, LAUNCH_LENDS, Launch, Notice};
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

/// Neighbouring chunks leave as one if no more than this lies unused between them.
const BRIDGED_BYTES: u64 = 1024;

/// Where one slice has got to on one track.
struct Cursor {
    track: usize,
    slice: u32,
    tile: u32,
    tiles: u32,
    stop: usize,
}

struct Call {
    launch: Launch,
    itinerary: Arc<Itinerary>,
    first_round: u64,
    half: u64,
}

#[derive(Default)]
pub(super) struct Collectives {
    pub started: u64,
    /// The kernel's clock at the latest call.
    clock: u64,
    call: Option<Call>,
    /// Those of the call that have more to forward.
    cursors: Vec<Cursor>,
}

impl Collectives {
    pub fn is_under_way(&self) -> bool {
        !self.cursors.is_empty()
    }

    /// True if it sent anything. `itinerary_of` takes a plan's address.
    pub fn forward(
        &mut self,
        mailbox: &Mailbox,
        links: &mut Links,
        itinerary_of: impl Fn(Address) -> Arc<Itinerary>,
    ) -> bool {
        let mut sent = false;
        loop {
            if let Some(call) = &self.call {
                self.cursors.retain_mut(|cursor| {
                    while cursor.tile < cursor.tiles && call.forward(cursor, mailbox, links) {
                        sent = true;
                    }
                    cursor.tile < cursor.tiles
                });
            }
            // A greeting says that all of the call before it has been sent.
            if self.is_under_way() || !self.start_next(mailbox, links, &itinerary_of) {
                return sent;
            }
            sent = true;
        }
    }

    fn start_next(
        &mut self,
        mailbox: &Mailbox,
        links: &mut Links,
        itinerary_of: impl Fn(Address) -> Arc<Itinerary>,
    ) -> bool {
        let parity = self.started % 2;
        let notice = mailbox.notices + parity * size_of::<Notice>() as u64;
        let clock = mailbox.word(notice).load(Acquire);
        if clock <= self.clock {
            return false;
        }
        // SAFETY: the notice is whole, and stays so until our peers have heard this call's greeting.
        let launch = unsafe { (*(notice as *const Notice)).launch };
        (self.clock, self.started) = (clock, self.started + 1);
        let half = parity * launch.half_bytes;
        let seat = u64::from(launch.rank) * size_of::<Greeting>() as u64;
        let (run, itinerary) = (launch.first, itinerary_of(launch.first.plan));
        let last_target = itinerary.last_target.filter(|_| launch.flags & LAUNCH_LENDS != 0);
        let lent = last_target
            .map(|it| launch.output..launch.output + it.offset(&launch, launch.chunk_bytes));
        // SAFETY: a call that lends ends only when its messages have landed, or the links are gone.
        unsafe { links.greet(half + seat, launch.signature << 8 | clock & 0xff | 0x80, lent) };

        let all_tiles = launch.chunk_bytes.div_ceil(run.tile_bytes.into());
        for slice in 0..run.slices {
            let tiles = all_tiles.saturating_sub(slice.into()).div_ceil(run.slices.into()) as u32;
            for (track, Track { credit, .. }) in itinerary.tracks.iter().enumerate() {
                // A credit is for the tile after next.
                let tiles = if *credit { tiles.saturating_sub(2) } else { tiles };
                self.cursors.push(Cursor { track, slice, tile: 0, tiles, stop: 0 });
            }
        }
        self.call = Some(Call { launch, itinerary, first_round: clock >> 8, half });
        true
    }
}

impl Call {
    /// Forwards the cursor's stop if the kernel has reached it.
    fn forward(&self, cursor: &mut Cursor, mailbox: &Mailbox, links: &mut Links) -> bool {
        let track = &self.itinerary.tracks[cursor.track];
        let stop = &track.stops[cursor.stop];
        let words = self.half
            + mailbox.layout.progress.start
            + u64::from(cursor.slice * self.launch.first.progress_words) * 8;
        let value = progress(self.first_round + u64::from(cursor.tile), stop.step);
        if mailbox.word(mailbox.outbox + words + cursor.track as u64 * 8).load(Acquire) < value {
            return false;
        }
        let may_lend = self.launch.chunk_bytes >= LEAST_LENT_BYTES
            && stop.chunks.iter().any(|chunk| chunk.target.is_some());
        let Some(peer_lends) = (if may_lend { links.lends(track.peer) } else { Some(false) })
        else {
            return false;
        };
        // SAFETY: a parcel lies in the outbox, or in a buffer that is lent until it has left.
        let mut send = |parcel, flag| unsafe { links.send(track.peer, parcel, flag) };
        let mut last = Parcel::default();
        for parcel in self.parcels(stop, cursor, mailbox, peer_lends) {
            if last.bytes.is_empty() {
                last = parcel;
            } else if !may_lend && self.launch.flags & LAUNCH_LENDS == 0 && last.adjoins(&parcel) {
                last.bytes.end = parcel.bytes.end;
            } else {
                send(std::mem::replace(&mut last, parcel), None);
            }
        }
        send(last, Some((words + u64::from(track.offset), value)));
        cursor.stop = (cursor.stop + 1) % track.stops.len();
        cursor.tile += u32::from(cursor.stop == 0);
        true
    }

    /// What the kernel has written of each chunk, as `link` in `interpreter.h` works it out.
    fn parcels(
        &self,
        stop: &Stop,
        cursor: &Cursor,
        mailbox: &Mailbox,
        peer_lends: bool,
    ) -> impl Iterator<Item = Parcel> {
        let (launch, run) = (&self.launch, &self.launch.first);
        let column = u64::from(cursor.tile * run.slices + cursor.slice) * u64::from(run.tile_bytes);
        let tile_bytes = (launch.chunk_bytes - column).min(run.tile_bytes.into());
        let first_slot = (cursor.tile % 2 * run.slices + cursor.slice) * run.slots;
        let slots = self.half + mailbox.layout.slots(Protocol::Simple).start;
        let offset = move |slot| slots + u64::from(first_slot + slot) * u64::from(run.slot_bytes);
        stop.chunks.iter().filter_map(move |chunk| {
            let in_segment = u64::from(chunk.position) * launch.chunk_bytes + column;
            let bytes = launch.segment_bytes.saturating_sub(in_segment).min(tile_bytes);
            let start = match chunk.source.filter(|_| launch.flags & LAUNCH_LENDS != 0) {
                Some(place) if place.is_output => launch.output + place.offset(launch, column),
                Some(place) => launch.input + place.offset(launch, column),
                None => mailbox.outbox + offset(chunk.outbox_slot),
            };
            let target = chunk.target.filter(|_| peer_lends);
            (bytes > 0).then(|| Parcel {
                bytes: start..start + bytes,
                offset: target
                    .map_or(offset(chunk.peer_slot), |place| place.offset(launch, column)),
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
