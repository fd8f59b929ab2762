//! An uneven all-to-all on the CPU: the twin of `kernels/device/flows.h` and `shares.h`, without windows.
//! Each leg moves a piece in turn.

use super::handshake::Handshake;
use super::{Task, Turn, copy, fault, list, list_mut};
use crate::ring::{End, Flow, post_word, posted_word};
use msccl_kernels::records::*;
use msccl_wiring::flows::Routes;

/// In place of a leg's next piece.
const UNOPENED: u64 = u64::MAX;
const ENDED: u64 = u64::MAX - 1;

/// The room that a call needs at its `host_shares`: a share for each rank, and each leg's next piece.
pub(crate) fn scratch_bytes(ranks: usize, legs: usize) -> usize {
    ranks * size_of::<HostShare>() + legs * size_of::<u64>()
}

pub(crate) struct Flows<'a> {
    call: &'a FlowLaunch,
    /// Empty if the counts are in the caller's memory.
    given: &'a [HostShare],
    handshake: Handshake<'a>,
    /// So many sources' shares have their place in the output, and take so many rows. `None` before the call starts.
    placed: Option<(usize, u64)>,
}

fn failure(cause: u32, peer: usize, detail: u64, more_detail: u64) -> Report {
    Report { detail, more_detail, ..fault(cause, peer) }
}

impl<'a> Flows<'a> {
    pub fn new(call: &'a FlowLaunch, given: &'a [HostShare]) -> Self {
        Flows { call, given, handshake: Handshake::new(&call.launch), placed: None }
    }

    /// The legs, each one's next piece, and the shares.
    unsafe fn tables(&self) -> (&'a [Leg], &'a mut [u64], &'a mut [HostShare]) {
        let (call, legs) = (self.call, self.call.leg_count as usize);
        let ranks = if legs == 0 { 0 } else { call.launch.ranks as usize };
        // SAFETY: as for `advance`, and no other call uses the scratch meanwhile.
        unsafe {
            (
                list(call.legs, legs),
                list_mut(call.host_shares + scratch_bytes(ranks, 0) as u64, legs),
                list_mut(call.host_shares, ranks),
            )
        }
    }

    unsafe fn find_sent_shares(&self, shares: &mut [HostShare]) -> Result<(), Report> {
        let (call, ranks, mut next) = (self.call, shares.len(), 0);
        if call.sent_counts == 0 {
            shares.copy_from_slice(self.given);
            return Ok(());
        }
        // SAFETY: as for `advance`.
        let listed = |at, peer: usize| unsafe { list::<u64>(at, ranks)[peer] };
        for (peer, share) in shares.iter_mut().enumerate() {
            let count = listed(call.sent_counts, peer);
            let offset =
                if call.sent_offsets == 0 { next } else { listed(call.sent_offsets, peer) };
            if count != 0 && (count > call.input_rows || offset > call.input_rows - count) {
                return Err(failure(CAUSE_SHARE, peer, count, offset));
            }
            share.sent_address =
                call.launch.input.wrapping_add(offset.wrapping_mul(call.launch.chunk_bytes));
            share.sent_bytes = count * call.launch.chunk_bytes;
            next = offset.wrapping_add(count);
        }
        Ok(())
    }

    /// Goes on with the sources in order, as far as their counts have come. Gives the number that have their place.
    unsafe fn place_received_shares(
        &mut self,
        shares: &mut [HostShare],
        epoch: u64,
    ) -> Result<usize, Report> {
        let (call, ranks, row_bytes) = (self.call, shares.len(), self.call.launch.chunk_bytes);
        let (source, offset) = self.placed.get_or_insert_default();
        while let Some(share) = shares.get_mut(*source) {
            // SAFETY: as for `advance`.
            unsafe {
                let rows = match list::<[u64; 2]>(call.count_headers, ranks)[*source] {
                    _ if *source == call.launch.rank as usize => Some(share.sent_bytes / row_bytes),
                    [header, _] => {
                        posted_word(header + super::half(&call.launch, epoch), epoch >> 8)
                    }
                };
                let Some(rows) = rows else { break };
                if call.sent_counts == 0 && rows != share.received_bytes {
                    return Err(failure(CAUSE_MESSAGE_SIZE, *source, rows, share.received_bytes));
                } else if call.sent_counts != 0 {
                    list_mut(call.received_counts, ranks)[*source] = rows;
                    if call.received_offsets != 0 {
                        list_mut(call.received_offsets, ranks)[*source] = *offset;
                    }
                    if *offset + rows > call.capacity {
                        return Err(Report {
                            step: call.launch.rank.into(),
                            ..failure(CAUSE_CAPACITY, *source, rows, *offset)
                        });
                    }
                    share.received_address = call.launch.output + *offset * row_bytes;
                    if call.received_addresses != 0 {
                        list_mut(call.received_addresses, ranks)[*source] = share.received_address;
                    }
                }
                (*source, *offset) = (*source + 1, *offset + rows);
            }
        }
        Ok(*source)
    }

    /// Moves the leg's next piece. `placed` are the shares that have their place in the output.
    unsafe fn serve(
        &self,
        leg: &Leg,
        next: &mut u64,
        (shares, placed): (&[HostShare], usize),
        epoch: u64,
    ) -> Result<Turn, Report> {
        let (launch, part, round) = (&self.call.launch, leg.part, epoch >> 8);
        let half = super::half(launch, epoch);
        let [incoming, outgoing] =
            [leg.incoming, leg.outgoing].map(|it| (it.header != 0).then(|| it.placed(half, half)));
        let (source, sent) = (usize::from(part.source), &shares[usize::from(part.destination)]);
        // SAFETY: as for `advance`. The shares have been checked against their buffers.
        unsafe {
            let rows = incoming.map_or(Some(sent.sent_bytes / launch.chunk_bytes), |it| {
                posted_word(it.header, round)
            });
            let rows = rows.ok_or(fault(CAUSE_RECEIVE_STALLED, part.previous.into()))?;
            if outgoing.is_none() && source >= placed {
                let awaited = list::<[u64; 2]>(self.call.count_headers, shares.len())[placed][1];
                return Err(fault(CAUSE_RECEIVE_STALLED, awaited as usize));
            }
            if *next == UNOPENED {
                outgoing.into_iter().for_each(|it| post_word(it.header, rows, round));
                *next = 0;
            }
            let range = Routes::part(
                rows * launch.chunk_bytes,
                part.first_chunk..part.end_chunk,
                self.call.chunks,
            );
            let end = |ring: Option<RingEnd>, buffer: u64| {
                ring.map_or(End::Buffer(buffer.wrapping_add(range.start)), End::Ring)
            };
            let flow = Flow::new(part.pieces, range.end - range.start, round);
            *next = match (
                end(incoming, sent.sent_address),
                end(outgoing, shares[source].received_address),
            ) {
                (End::Buffer(from), End::Buffer(to)) => {
                    copy(from, to, range.end - range.start);
                    ENDED
                }
                (from, to)
                    if flow.move_piece(from, to, *next)? && flow.piece(*next + 1).is_some() =>
                {
                    *next + 1
                }
                _ => ENDED,
            };
        }
        Ok(Turn::Moved)
    }

    /// Until the peers are known to be in this call, what they have sent means nothing, and only the sources go on.
    unsafe fn serve_all(&mut self, epoch: u64, is_agreed: bool) -> Result<Turn, Report> {
        // SAFETY: as for `advance`.
        unsafe {
            let (legs, next_pieces, shares) = self.tables();
            if self.placed.is_none() {
                self.placed = Some((0, 0));
                next_pieces.fill(UNOPENED);
                self.find_sent_shares(shares)?;
            }
            let placed = if is_agreed { self.place_received_shares(shares, epoch)? } else { 0 };
            let may_go_on = |(leg, next): &(&Leg, &mut u64)| {
                **next != ENDED && (is_agreed || leg.incoming.header == 0)
            };
            let legs = legs.iter().zip(next_pieces).filter(may_go_on);
            Ok(Turn::of_all(legs.map(|(leg, next)| self.serve(leg, next, (shares, placed), epoch))))
        }
    }
}

impl Task for Flows<'_> {
    fn watch(&self) -> Watch {
        self.call.launch.watch
    }

    unsafe fn awaited(&self, peer: &mut dyn FnMut(usize)) {
        // SAFETY: as the caller promises.
        unsafe { self.handshake.awaited(peer) }
    }

    unsafe fn advance(&mut self) -> Turn {
        // SAFETY: as the caller promises.
        unsafe {
            let epoch = self.handshake.start();
            match self.handshake.hear(|_, _| {}) {
                None => self.serve_all(epoch, true).unwrap_or_else(Turn::Failed),
                Some(absent @ Turn::Blocked(_)) if !self.handshake.lacks_credits() => {
                    match self.serve_all(epoch, false) {
                        Ok(Turn::Moved) => Turn::Moved,
                        Ok(_) => absent,
                        Err(report) => Turn::Failed(report),
                    }
                }
                Some(turn) => turn,
            }
        }
    }
}
