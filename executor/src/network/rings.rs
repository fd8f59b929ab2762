//! Carries a ring across the network: its header and its pieces one way, and its credits the other.

use super::lines::take_line;
use super::links::Links;
use super::messages::{Item, Place, Region};
use crate::Address;
use crate::cpu::word;
use crate::ring::{Flow, header_line, mark, posted_word};
use msccl_kernels::records::*;
use msccl_wiring::flows::Routes;
use std::sync::atomic::Ordering::Acquire;

/// One end of a ring, in one round.
pub(super) struct RingCursor {
    /// In this rank's outbox and inbox.
    ours: RingEnd,
    /// Offsets in the peer's region.
    theirs: (Region, RingEnd),
    /// The peer's region that has the slots.
    slots_region: Region,
    round: u64,
    /// With the bytes of a row and the chunks of a share, this gives the flow that a header stands for.
    part: (FlowPart, u64, u32),
    /// Known once the header is.
    flow: Option<Flow>,
    /// The next piece, or the piece of the next credit.
    next: u64,
}

impl RingCursor {
    pub fn new(
        ours: RingEnd,
        theirs: (Region, RingEnd),
        round: u64,
        part: (FlowPart, u64, u32),
    ) -> Self {
        RingCursor { ours, theirs, slots_region: theirs.0, round, part, flow: None, next: 0 }
    }

    /// The same outgoing ring, with its slots at this address and the peer's in this place.
    pub fn with_slots(mut self, ours: Address, theirs: Place) -> Self {
        (self.ours.slots, self.theirs.1.slots) = (ours, theirs.offset);
        RingCursor { slots_region: theirs.region, ..self }
    }

    fn header(&self) -> Option<(u64, Flow)> {
        // SAFETY: a checked ring lies within the mailbox.
        let header = unsafe { posted_word(self.ours.header, self.round) }?;
        let (part, row_bytes, chunks) = self.part;
        let bytes = (header % (1 << MESSAGE_SIZE_BITS)).saturating_mul(row_bytes);
        let range = Routes::part(bytes, part.first_chunk..part.end_chunk, chunks);
        Some((header, Flow::new(part.pieces, range.end - range.start, self.round)))
    }

    fn is_marked(&self, at: u64) -> bool {
        // SAFETY: as in `header`.
        unsafe { word(at) }.load(Acquire) == mark(self.round, self.next)
    }

    fn store(&self, links: &mut Links, offset: u64, value: u64) {
        links.tell(
            self.ours.peer as usize,
            Item::Word(Place { region: self.theirs.0, offset }, value),
        );
    }

    pub fn peer(&self) -> usize {
        self.ours.peer as usize
    }

    /// Of an outgoing ring: whether its header and its first piece are there, or have left.
    pub fn has_started(&self) -> bool {
        let has_first =
            |flow: Flow| flow.piece(0).is_none() || self.is_marked(flow.flag(&self.ours, 0));
        self.flow.is_some() || self.header().is_some_and(|it| has_first(it.1))
    }

    pub fn has_sent_all(&self) -> bool {
        self.flow.is_some_and(|it| it.piece(self.next).is_none())
    }

    /// For an outgoing ring that has started. True if it sent anything.
    pub fn forward_pieces(&mut self, links: &mut Links) -> bool {
        let (theirs, mut sent) = (self.theirs.1, false);
        if self.flow.is_none()
            && let Some((header, flow)) = self.header()
        {
            // SAFETY: as in `header`. The kernel writes it again only once the peer has had this one.
            unsafe { take_line(self.ours.header, self.round) };
            // The second line says that no window is on offer.
            let words = [header, 0].into_iter().flat_map(|it| header_line(it, self.round));
            (theirs.header..)
                .step_by(8)
                .zip(words)
                .for_each(|(offset, it)| self.store(links, offset, it));
            (self.flow, sent) = (Some(flow), true);
        }
        while let Some(flow) = self.flow
            && let Some(piece) = flow.piece(self.next)
            && self.is_marked(flow.flag(&self.ours, self.next))
        {
            let (start, offset) = (flow.slot(&self.ours, self.next), flow.slot(&theirs, self.next));
            // SAFETY: the slot is in the outbox, and is filled again only after the peer's credit.
            unsafe {
                links.send(
                    self.peer(),
                    start..start + (piece.end - piece.start),
                    Place { region: self.slots_region, offset },
                )
            };
            self.store(links, flow.flag(&theirs, self.next), mark(self.round, self.next));
            (self.next, sent) = (self.next + 1, true);
        }
        sent
    }

    /// Of an incoming ring: whether the kernel is known to have more credits to give.
    pub fn owes_credits(&self) -> bool {
        self.flow.is_some_and(|it| it.needs_credit(&self.ours, self.next))
    }

    /// For an incoming ring. True if it sent anything.
    pub fn forward_credits(&mut self, links: &mut Links) -> bool {
        self.flow = self.flow.or_else(|| Some(self.header()?.1));
        let first = self.next;
        while let Some(flow) = self
            .flow
            .filter(|it| self.owes_credits() && self.is_marked(it.credit(&self.ours, self.next)))
        {
            self.store(links, flow.credit(&self.theirs.1, self.next), mark(self.round, self.next));
            self.next += 1;
        }
        self.next != first
    }
}
