//! Short programs that send chunks of the input, make one move, and receive chunks of the output, by
//! flagged messages alone.
//!
//! One thread runs a line of all their chunks, in that order. The launch's check confirms
//! that the steps allow it.

use super::{EncodedMove, Encoder, Words, whole_chunks};
use crate::wired::{Headers, Move, Operand, Place, Wired, WiredRank};
use msccl_compiler::{Buffer, Protocol};
use msccl_kernels::records::*;
use serde::{Deserialize, Serialize};

/// A rank's moves by their part, each with the number of its step.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::encode) struct Hops<M> {
    sends: Vec<(u32, M)>,
    middle: Option<(u32, M)>,
    receives: Vec<(u32, M)>,
}

impl Hops<Move> {
    /// `None` if the rank's program is not short.
    pub(super) fn of(wired: &Wired, rank: &WiredRank) -> Option<Self> {
        let most = SHORT_MESSAGES as usize;
        if rank.blocks.len() > 1 {
            return None;
        }
        // How many operands are flagged messages, and how many chunks of `buffer`, if all are either.
        let count = |operands: &[Operand], buffer| {
            operands.iter().try_fold((0, 0), |(messages, chunks), it| match it.place {
                Place::Chunk(slot) => (slot.buffer == buffer).then_some((messages, chunks + 1)),
                Place::Message { index, .. } => {
                    let flagged = wired.messages[index as usize].protocol != Protocol::Simple;
                    flagged.then_some((messages + 1, chunks))
                }
            })
        };
        let (mut short, mut sent) = (Hops { sends: vec![], middle: None, receives: vec![] }, 0);
        for (number, step) in (0..).zip(rank.blocks.iter().flat_map(|it| &it.steps)) {
            let waits = step.awaits_headers != Headers::None || !step.waits.is_empty();
            if waits || !step.signals.is_empty() {
                return None;
            }
            // The moves of one step have no order, so only earlier steps rule a part out.
            let may_move = short.receives.is_empty();
            let may_send = may_move && short.middle.is_none();
            for &it in rank.moves_of(step) {
                let (sources, destinations) = rank.operands_of(&it);
                let fits = may_move && short.middle.is_none() && it.sources <= BATCH_SOURCES;
                match (count(sources, Buffer::Input)?, count(destinations, Buffer::Output)?) {
                    ((0, 1), (messages, 0)) if may_send => {
                        sent += messages;
                        short.sends.push((number, it));
                    }
                    ((1, 0), (0, 1)) => short.receives.push((number, it)),
                    ((_, 0..=1), (messages, 0..=1)) if fits && messages <= most => {
                        short.middle = Some((number, it));
                    }
                    _ => return None,
                }
            }
        }
        (sent <= most && short.receives.len() <= most).then_some(short)
    }

    pub(super) fn encode(&self, encoder: &Encoder) -> Hops<EncodedMove> {
        let encode = |(step, it): &(u32, Move)| (*step, EncodedMove::new(encoder, it));
        Hops {
            sends: self.sends.iter().map(encode).collect(),
            middle: self.middle.as_ref().map(encode),
            receives: self.receives.iter().map(encode).collect(),
        }
    }
}

impl Hops<EncodedMove> {
    /// `place` gives an entry its address. `None` if the buffers are too long for the plan's offsets.
    pub(super) fn link(
        &self,
        launch: &Launch,
        place: impl Fn(&Words) -> Entry,
    ) -> Option<ShortPlan> {
        let tile = whole_chunks(launch);
        let slot = |it: Entry| it.address + tile.slot_offset(it.index);
        let mut whole = (launch.segment_bytes | launch.chunk_bytes).is_multiple_of(8);
        let mut span = |it: Entry, of: &EncodedMove| {
            let offset = i32::try_from(tile.buffer_offset(it.address, it.index)).ok()?;
            whole &= tile.extent(of.position) == launch.chunk_bytes;
            Some(Span { offset: offset as u32, bytes: tile.extent(of.position) as u32 })
        };
        let expect = |arrivals: &mut Arrivals, index: usize, message: Entry, step: u32| {
            (arrivals.slots[index], arrivals.peers[index]) = (slot(message), message.peer);
            (arrivals.present, arrivals.step) = (arrivals.present | 1 << index, step);
        };

        let mut plan = ShortPlan {
            chunk_bytes: launch.chunk_bytes as u32,
            tile_lines: launch.first.slot_bytes / LINE_BYTES,
            slice_bytes: launch.first.slots * launch.first.slot_bytes,
            ..ShortPlan::default()
        };
        for (_, it) in &self.sends {
            for message in &it.destinations {
                plan.sends[plan.send_count as usize] = slot(place(message));
                plan.sent[plan.send_count as usize] = span(place(&it.sources[0]), it)?;
                plan.send_count += 1;
            }
        }
        if let Some((step, it)) = &self.middle {
            (plan.term_count, plan.move_flags) = (it.sources.len() as u32, it.flags.into());
            for (index, source) in it.sources.iter().map(&place).enumerate() {
                plan.term_flags[index] = source.flags;
                match source.kind {
                    KIND_FLAGGED => expect(&mut plan.terms, index, source, *step),
                    _ => plan.own = span(source, it)?,
                }
            }
            for destination in it.destinations.iter().map(&place) {
                if destination.kind == KIND_FLAGGED {
                    plan.forwards[plan.forward_count as usize] = slot(destination);
                    plan.forward_count += 1;
                } else {
                    plan.result = span(destination, it)?;
                }
            }
        }
        for (index, (step, it)) in self.receives.iter().enumerate() {
            expect(&mut plan.receives, index, place(&it.sources[0]), *step);
            plan.received[index] = span(place(&it.destinations[0]), it)?;
        }
        let sends_own = plan.sent[..plan.send_count as usize].iter().all(|&it| it == plan.own);
        Some(ShortPlan { whole: whole.into(), sends_own: sends_own.into(), ..plan })
    }
}
