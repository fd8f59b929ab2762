//! Carries a ring across the network: its header and its pieces one way, and its credits the other.

use super::lines::take_line;
use super::links::Links;
use super::messages::{Item, Place, Region};
use crate::Address;
use crate::cpu::word;
use crate::ring::{Flow, header_line, mark, posted_word};
use msccl_kernels::records::*;
use msccl_wiring::flows::Routes;
use std::ops::Range;
use std::sync::atomic::Ordering::Acquire;

/// A run of pieces leaves once it has this many bytes. The receiver sees none of its flags before all of it has come,
/// so a longer one would keep the two ends from working at once.
const RUN_BYTES: u64 = 192 << 10;
/// The credits for one lap of a ring leave in so many batches.
const CREDIT_BATCHES: u64 = 4;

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

    fn is_marked(&self, at: u64, piece: u64) -> bool {
        // SAFETY: as in `header`.
        unsafe { word(at) }.load(Acquire) == mark(self.round, piece)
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
        self.has_written(1)
    }

    /// As [`Self::has_started`], for all the pieces that leave together in the first message. Only a send may wait for
    /// those. In an uneven all-to-all, the kernel may write no more pieces until the peer has had the first.
    pub fn has_first_run(&self) -> bool {
        self.has_written(RUN_BYTES)
    }

    /// Whether the kernel has written the header and the pieces that start within `first_bytes`. Pieces past the
    /// ring's first lap do not count, since they wait for credits that come only after something has left.
    fn has_written(&self, first_bytes: u64) -> bool {
        let has_all = |flow: Flow| {
            let is_among =
                |&number: &u64| flow.piece(number).is_some_and(|it| it.start < first_bytes);
            let mut pieces = (0..flow.slots(&self.ours)).take_while(is_among);
            pieces.all(|it| self.is_marked(flow.flag(&self.ours, it), it))
        };
        self.flow.is_some() || self.header().is_some_and(|it| has_all(it.1))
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
            && let Some((pieces, bytes)) = self.ready_run(flow)
        {
            let (start, offset) = (flow.slot(&self.ours, self.next), flow.slot(&theirs, self.next));
            let place = Place { region: self.slots_region, offset };
            // SAFETY: the slots are in the outbox, and are filled again only after the peer's credits.
            unsafe { links.send(self.peer(), start..start + bytes, place) };
            for piece in self.next..self.next + pieces {
                self.store(links, flow.flag(&theirs, piece), mark(self.round, piece));
            }
            (self.next, sent) = (self.next + pieces, true);
        }
        sent
    }

    /// How many finished pieces, from the next on, follow each other without a gap at both ends, and their bytes.
    /// A piece is what one warp moves, which is far too little to repay a message of its own.
    fn ready_run(&self, flow: Flow) -> Option<(u64, u64)> {
        let (mut pieces, mut bytes) = (0, 0);
        while let Some(piece) = flow.piece(self.next + pieces).filter(|_| bytes < RUN_BYTES) {
            let number = self.next + pieces;
            let adjoins = |end| flow.slot(end, number) == flow.slot(end, self.next) + bytes;
            let is_ready = self.is_marked(flow.flag(&self.ours, number), number);
            if !(is_ready && adjoins(&self.ours) && adjoins(&self.theirs.1)) {
                break;
            }
            (pieces, bytes) = (pieces + 1, bytes + piece.end - piece.start);
        }
        (pieces > 0).then_some((pieces, bytes))
    }

    /// Of an incoming ring: whether the kernel is known to have more credits to give.
    pub fn owes_credits(&self) -> bool {
        self.flow.is_some_and(|it| it.needs_credit(&self.ours, self.next))
    }

    /// For an incoming ring. True if it sent anything.
    pub fn forward_credits(&mut self, links: &mut Links) -> bool {
        self.flow = self.flow.or_else(|| Some(self.header()?.1));
        let first = self.next;
        while let Some(flow) = self.flow
            && let Some(batch) = self.ready_credits(flow)
        {
            self.next = batch.end;
            batch.for_each(|it| {
                self.store(links, flow.credit(&self.theirs.1, it), mark(self.round, it))
            });
        }
        self.next != first
    }

    /// The pieces of the next credits, if the kernel has given them all. A credit may need a message of its own, so
    /// they wait for each other. The sender has credit for the whole batch already, and so cannot be waiting for it.
    fn ready_credits(&self, flow: Flow) -> Option<Range<u64>> {
        let most = (flow.slots(&self.ours) / CREDIT_BATCHES).max(1);
        let needed =
            (self.next..self.next + most).take_while(|&it| flow.needs_credit(&self.ours, it));
        let batch = self.next..self.next + needed.count() as u64;
        let is_given = |piece| self.is_marked(flow.credit(&self.ours, piece), piece);
        (!batch.is_empty() && batch.clone().rev().all(is_given)).then_some(batch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finished_pieces_leave_together_as_far_as_their_slots_adjoin() {
        const PIECE: u64 = 40 << 10;
        let run = |first: u64, finished: &[u64], their_slot_bytes: u64| {
            let mut flags = [0; 8];
            finished.iter().for_each(|&it| flags[it as usize % 8] = mark(1, it));
            let end = |slot_bytes: u64| RingEnd {
                flags: flags.as_ptr() as Address,
                slot_bytes: slot_bytes as u32,
                slot_count: 8,
                mark_bytes: 8,
                ..RingEnd::default()
            };
            let (theirs, part) = ((Region::Inbox, end(their_slot_bytes)), Default::default());
            let cursor = RingCursor { next: first, ..RingCursor::new(end(PIECE), theirs, 1, part) };
            let pieces = Pieces { bytes: PIECE as u32, ..Pieces::default() };
            cursor.ready_run(Flow::new(pieces, 10 * PIECE + 7, 1))
        };
        assert_eq!(run(0, &[1, 2], PIECE), None);
        assert_eq!(run(0, &[0, 1, 3], PIECE), Some((2, 2 * PIECE)));
        assert_eq!(run(0, &[0, 1, 2, 3, 4, 5, 6], PIECE), Some((5, 5 * PIECE)), "the limit");
        assert_eq!(run(6, &[6, 7, 8, 9], PIECE), Some((2, 2 * PIECE)), "the ring's end");
        assert_eq!(run(8, &[8, 1, 10], PIECE), Some((1, PIECE)), "a flag of the lap before");
        assert_eq!(run(9, &[9, 10], PIECE), Some((2, PIECE + 7)), "the flow's end");
        assert_eq!(run(0, &[0, 1], 2 * PIECE), Some((1, PIECE)), "a gap at the peer");
    }

    /// A ring of 8 slots, whose header tells of so many `pieces`. The `marked` ones have both their flags and credits.
    fn with_ring<T>(pieces: u64, marked: &[u64], check: impl Fn(RingCursor, Flow) -> T) -> T {
        const PIECE: u32 = 16 << 10;
        let (mut words, header) = ([0; 8], header_line(pieces * u64::from(PIECE), 1));
        marked.iter().for_each(|&it| words[it as usize % 8] = mark(1, it));
        let (words, header) = (words.as_ptr() as Address, header.as_ptr() as Address);
        let end = RingEnd {
            header,
            flags: words,
            credits: words,
            slot_count: 8,
            mark_bytes: 8,
            ..RingEnd::default()
        };
        let pieces = Pieces { bytes: PIECE, ..Pieces::default() };
        let whole = FlowPart { end_chunk: 1, pieces, ..FlowPart::default() };
        let cursor = RingCursor::new(end, (Region::Inbox, end), 1, (whole, 1, 1));
        let flow = cursor.header().unwrap().1;
        check(cursor, flow)
    }

    #[test]
    fn a_first_run_waits_for_no_piece_that_needs_a_credit() {
        let is_ready = |pieces, marked| {
            with_ring(pieces, marked, |it, _| [it.has_started(), it.has_first_run()])
        };
        assert_eq!(is_ready(0, &[]), [true, true]);
        assert_eq!(is_ready(3, &[1, 2]), [false, false]);
        assert_eq!(is_ready(3, &[0, 1]), [true, false]);
        assert_eq!(is_ready(3, &[0, 1, 2]), [true, true]);
        assert_eq!(is_ready(20, &[0, 1, 2, 3, 4, 5, 6, 7]), [true, true]);
    }

    #[test]
    fn credits_leave_in_batches_up_to_the_last_that_is_needed() {
        let batch = |next, given| {
            with_ring(11, given, |it, flow| RingCursor { next, ..it }.ready_credits(flow))
        };
        assert_eq!(batch(0, &[0]), None);
        assert_eq!(batch(0, &[1, 2]), None);
        assert_eq!(batch(0, &[0, 1, 2]), Some(0..2));
        assert_eq!(batch(2, &[2]), Some(2..3));
        assert_eq!(batch(3, &[3, 4]), None);
    }
}
