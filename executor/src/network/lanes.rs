//! Forwards the pieces of sends, and the receipts for received ones, from the outbox's lanes.

use super::Mailbox;
use super::links::{Links, Parcel};
use msccl_kernels::records::{LEAST_PIECE_BYTES, Lane, MESSAGE_SIZE_BITS};
use msccl_wiring::ArenaLayout;
use std::mem::offset_of;
use std::sync::atomic::Ordering::Acquire;

/// The length of all but the last piece of a message, as `exchange.h` cuts it.
pub(crate) fn piece_bytes(message_bytes: u64, layout: &ArenaLayout) -> u64 {
    let share =
        (message_bytes / u64::from(layout.lanes) + 1).next_multiple_of(LEAST_PIECE_BYTES.into());
    share.min(layout.lane_slot_bytes.into())
}

#[derive(Default)]
struct Watched {
    peer: usize,
    lane: usize,
    /// Pieces and receipts that have been forwarded.
    sent: u64,
    taken: u64,
    /// This lane's pieces of the current message that have been forwarded.
    of_message: u64,
}

pub(super) struct Lanes {
    /// Pieces and receipts, on all lanes.
    pub forwarded: u64,
    rank: usize,
    watched: Vec<Watched>,
}

impl Lanes {
    pub fn new(rank: usize, peers: impl Iterator<Item = usize>, lanes: u32) -> Lanes {
        let of_peer = |peer| {
            (0..lanes as usize).map(move |lane| Watched { peer, lane, ..Watched::default() })
        };
        Lanes { forwarded: 0, rank, watched: peers.flat_map(of_peer).collect() }
    }

    /// True if it sent anything.
    pub fn forward(&mut self, mailbox: &Mailbox, links: &mut Links) -> bool {
        let (layout, before) = (&mailbox.layout, self.forwarded);
        let lanes = layout.lanes as usize;
        for it in &mut self.watched {
            // The outbox has the lane under the peer's number, and the peer's inbox under ours.
            let (head, slots) = layout.lane(it.peer * lanes + it.lane);
            let (their_head, their_slots) = layout.lane(self.rank * lanes + it.lane);
            let read =
                |field: usize| mailbox.word(mailbox.outbox + head + field as u64).load(Acquire);

            let taken = read(offset_of!(Lane, taken));
            if taken > it.taken {
                let flag = their_head + offset_of!(Lane, taken) as u64;
                // SAFETY: the parcel is empty or in the outbox.
                unsafe { links.send(it.peer, Parcel::default(), Some((flag, taken))) };
                self.forwarded += taken - std::mem::replace(&mut it.taken, taken);
            }
            loop {
                let field =
                    [offset_of!(Lane, even_flag), offset_of!(Lane, odd_flag)][it.sent as usize % 2];
                let flag = read(field);
                let message_bytes = flag & ((1 << MESSAGE_SIZE_BITS) - 1);
                // A flag that was never written has no size.
                if flag - message_bytes != (it.sent + 1) << MESSAGE_SIZE_BITS || message_bytes == 0
                {
                    break;
                }
                let piece = piece_bytes(message_bytes, layout);
                let left = message_bytes - (it.of_message * lanes as u64 + it.lane as u64) * piece;
                let slot = it.sent % 2 * u64::from(layout.lane_slot_bytes);
                let start = mailbox.outbox + slots + slot;
                let parcel = Parcel {
                    bytes: start..start + left.min(piece),
                    offset: their_slots + slot,
                    for_output: false,
                };
                // SAFETY: the parcel is empty or in the outbox.
                unsafe { links.send(it.peer, parcel, Some((their_head + field as u64, flag))) };
                it.of_message = if left > lanes as u64 * piece { it.of_message + 1 } else { 0 };
                it.sent += 1;
                self.forwarded += 1;
            }
        }
        self.forwarded != before
    }
}
