//! Forwards the pieces of sends, and the receipts for received ones, from the outbox's FIFOs.

use super::Mailbox;
use super::links::{Links, Parcel};
use msccl_kernels::records::{Fifo, LABEL_BITS, LEAST_PIECE_BYTES, MESSAGE_SIZE_BITS};
use msccl_wiring::MessageQueues;
use std::mem::offset_of;
use std::sync::atomic::Ordering::Acquire;

/// The length of all but the last piece of a message, as `exchange.h` cuts it.
pub(crate) fn piece_bytes(message_bytes: u64, fifos: u32, slot_bytes: u32) -> u64 {
    let share = (message_bytes / u64::from(fifos) + 1).next_multiple_of(LEAST_PIECE_BYTES.into());
    share.min(slot_bytes.into())
}

#[derive(Default)]
struct Watched {
    peer: usize,
    fifo: usize,
    /// Pieces and receipts that have been forwarded.
    sent: u64,
    taken: u64,
    /// This FIFO's pieces of the current message that have been forwarded.
    of_message: u64,
}

pub(super) struct Fifos {
    /// Pieces and receipts, on all FIFOs.
    pub forwarded: u64,
    rank: usize,
    queues: MessageQueues,
    watched: Vec<Watched>,
}

impl Fifos {
    pub fn new(rank: usize, peers: impl Iterator<Item = usize>, queues: MessageQueues) -> Fifos {
        let of_peer = |peer| {
            (0..queues.fifos as usize).map(move |fifo| Watched { peer, fifo, ..Watched::default() })
        };
        Fifos { forwarded: 0, rank, queues, watched: peers.flat_map(of_peer).collect() }
    }

    /// True if it sent anything.
    pub fn forward(&mut self, mailbox: &Mailbox, links: &mut Links) -> bool {
        let (queues, before) = (&self.queues, self.forwarded);
        let fifos = queues.fifos as usize;
        for it in &mut self.watched {
            // The outbox has the FIFO under the peer's number, and the peer's inbox under ours.
            let (head, slots) = queues.fifo(it.peer * fifos + it.fifo);
            let (their_head, their_slots) = queues.fifo(self.rank * fifos + it.fifo);
            let read =
                |field: usize| mailbox.word(mailbox.outbox + head + field as u64).load(Acquire);

            let taken = read(offset_of!(Fifo, taken));
            if taken > it.taken {
                let flag = their_head + offset_of!(Fifo, taken) as u64;
                // SAFETY: the parcel is empty or in the outbox.
                unsafe { links.send(it.peer, Parcel::default(), Some((flag, taken))) };
                self.forwarded += taken - std::mem::replace(&mut it.taken, taken);
            }
            loop {
                let field =
                    [offset_of!(Fifo, even_flag), offset_of!(Fifo, odd_flag)][it.sent as usize % 2];
                let flag = read(field);
                let message_bytes = flag & ((1 << MESSAGE_SIZE_BITS) - 1);
                if (flag ^ (it.sent + 1) << LABEL_BITS) >> LABEL_BITS != 0 {
                    break;
                }
                let piece = piece_bytes(message_bytes, queues.fifos, queues.slot_bytes);
                let left = message_bytes - (it.of_message * fifos as u64 + it.fifo as u64) * piece;
                let slot = it.sent % 2 * u64::from(queues.slot_bytes);
                let start = mailbox.outbox + slots + slot;
                let parcel = Parcel {
                    bytes: start..start + left.min(piece),
                    offset: their_slots + slot,
                    for_output: false,
                };
                // SAFETY: the parcel is empty or in the outbox.
                unsafe { links.send(it.peer, parcel, Some((their_head + field as u64, flag))) };
                it.of_message = if left > fifos as u64 * piece { it.of_message + 1 } else { 0 };
                it.sent += 1;
                self.forwarded += 1;
            }
        }
        self.forwarded != before
    }
}
