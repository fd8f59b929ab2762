//! Forwards the messages of uneven all-to-alls, and the receipts for them, from the outbox's relay FIFOs.

use super::Mailbox;
use super::links::{Links, Parcel};
use msccl_kernels::records::{Fifo, MESSAGE_SIZE_BITS};
use std::mem::offset_of;
use std::sync::atomic::Ordering::Acquire;

#[derive(Default)]
struct Watched {
    peer: usize,
    slice: usize,
    /// Messages and receipts that have been forwarded.
    sent: u64,
    taken: u64,
}

pub(super) struct Relay {
    /// The slices of a GPU's calls that have ended, and whose messages have all been forwarded.
    pub ended: u64,
    rank: usize,
    watched: Vec<Watched>,
}

impl Relay {
    pub fn new(rank: usize, peers: impl Iterator<Item = usize>, slices: u32) -> Relay {
        let of_peer = |peer| {
            (0..slices as usize).map(move |slice| Watched { peer, slice, ..Watched::default() })
        };
        Relay { ended: 0, rank, watched: peers.flat_map(of_peer).collect() }
    }

    /// True if it sent anything.
    pub fn forward(&mut self, mailbox: &Mailbox, links: &mut Links) -> bool {
        let fifos = mailbox.layout.relay;
        let fifo = |rank: usize, slice| fifos.fifo(rank * fifos.slices as usize + slice);
        let read = |offset: u64| mailbox.word(mailbox.outbox + offset).load(Acquire);
        // Read first, so that the scan below finds all that those slices wrote.
        self.ended = (0..fifos.slices as usize).map(|slice| read(fifo(self.rank, slice).0)).sum();
        let mut moved = false;
        for it in &mut self.watched {
            // The outbox has the FIFO under the peer's number, and the peer's inbox under ours.
            let ((head, slots), (their_head, their_slots)) =
                (fifo(it.peer, it.slice), fifo(self.rank, it.slice));
            let field = offset_of!(Fifo, taken) as u64;
            let taken = read(head + field);
            if taken > it.taken {
                // SAFETY: the parcel is empty.
                unsafe {
                    links.send(it.peer, Parcel::default(), Some((their_head + field, taken)))
                };
                (it.taken, moved) = (taken, true);
            }
            loop {
                let field = [offset_of!(Fifo, even_flag), offset_of!(Fifo, odd_flag)]
                    [it.sent as usize % 2] as u64;
                let flag = read(head + field);
                let bytes = flag & ((1 << MESSAGE_SIZE_BITS) - 1);
                if flag - bytes != (it.sent + 1) << MESSAGE_SIZE_BITS || bytes == 0 {
                    break;
                }
                let slot = it.sent % 2 * u64::from(fifos.slot_bytes);
                let start = mailbox.outbox + slots + slot;
                let parcel = Parcel {
                    bytes: start..start + bytes,
                    offset: their_slots + slot,
                    for_output: false,
                };
                // SAFETY: the parcel is in the outbox.
                unsafe { links.send(it.peer, parcel, Some((their_head + field, flag))) };
                (it.sent, moved) = (it.sent + 1, true);
            }
        }
        moved
    }
}
