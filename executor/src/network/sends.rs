//! Forwards the sends to one peer, and says for each receive from it that this rank is done.

use super::links::Links;
use super::messages::{Item, Place, Region};
use super::rings::RingCursor;
use crate::Address;
use crate::ring::{is_done, mark};
use msccl_kernels::records::*;
use msccl_wiring::flows::PairMemory;

pub(super) struct Pair {
    peer: usize,
    shape: SendRing,
    inbox: Address,
    outbox: Address,
    /// If data goes by puts: the address of this rank's place in the GPU's memory, and the offset of the peer's.
    places: Option<(Address, u64)>,
    /// The messages that have been dealt with so far, and the ring of the next.
    sends: (u64, Option<RingCursor>),
    receives: (u64, Option<RingCursor>),
}

impl Pair {
    /// `inbox` is the start of the mailbox's memory for the pair.
    pub fn new(
        peer: usize,
        memory: &PairMemory,
        inbox: Address,
        places: Option<(Address, u64)>,
    ) -> Pair {
        let (shape, outbox) = (memory.rings[RING_SIMPLE as usize], inbox + memory.bytes);
        Pair { peer, shape, inbox, outbox, places, sends: (0, None), receives: (0, None) }
    }

    /// The ring has its data in `data`, and its credits in `credits`.
    fn ring(&self, round: u64, data: Address, credits: Address) -> RingCursor {
        let half = round % 2 * u64::from(self.shape.half_bytes);
        let offsets = RingEnd { peer: self.peer as u32, ..self.shape.offsets }.placed(half, half);
        let whole = FlowPart { end_chunk: 1, pieces: self.shape.pieces, ..FlowPart::default() };
        RingCursor::new(
            offsets.placed(data, credits),
            (Region::Pair, offsets),
            round,
            (whole, 1, 1),
        )
    }

    fn outgoing(&self, round: u64) -> RingCursor {
        let ring = self.ring(round, self.outbox, self.inbox);
        let Some((ours, theirs)) = self.places else { return ring };
        let slots = round % 2 * u64::from(self.shape.half_bytes) + self.shape.offsets.slots;
        let outbox = ours + (self.outbox - self.inbox);
        ring.with_slots(outbox + slots, Place { region: Region::GpuInbox, offset: theirs + slots })
    }

    pub fn messages(&self) -> u64 {
        self.sends.0 + self.receives.0
    }

    /// True if it sent anything.
    pub fn forward(&mut self, links: &mut Links) -> bool {
        let mut sent = false;
        loop {
            let mut ring = self.sends.1.take().unwrap_or_else(|| self.outgoing(self.sends.0 + 1));
            sent |= ring.has_first_run() && ring.forward_pieces(links);
            if !ring.has_sent_all() {
                self.sends.1 = Some(ring);
                break;
            }
            self.sends.0 += 1;
        }
        // SAFETY: the pair's outbox starts with the done words.
        while unsafe { is_done(self.outbox, self.receives.0 + 1) } {
            (self.receives, sent) = ((self.receives.0 + 1, None), true);
            links.tell(
                self.peer,
                Item::Word(Place { region: Region::Pair, offset: 0 }, mark(self.receives.0, 1)),
            );
        }
        let ring = self
            .receives
            .1
            .take()
            .unwrap_or_else(|| self.ring(self.receives.0 + 1, self.inbox, self.outbox));
        self.receives.1.insert(ring).forward_credits(links) || sent
    }
}
