//! What the moves claim about their data is true in each placement: which sources are first reads,
//! where a sum ends, and each chunk's position.

use super::{Verdict, each_rank, require};
use crate::wired::{Move, Place, Wired};
use msccl_compiler::{Buffer, Slot, Verified};

/// What a move left in a place: its position, and the number of inputs in its sum.
type Content = Option<(u32, std::num::NonZeroU32)>;

struct Memory<'a> {
    wired: &'a Wired,
    proof: &'a Verified,
    /// By rank: what has been written to its input, its output and its slots.
    written: Vec<[Vec<Content>; 3]>,
}

impl Memory<'_> {
    #[inline]
    fn at(&mut self, place: Place) -> &mut Content {
        let slot = match place {
            Place::Chunk(slot) => {
                self.proof.program().shape().canonical(self.proof.placement(), slot)
            }
            Place::Message { index, chunk } => {
                let message = &self.wired.messages[index as usize];
                Slot {
                    rank: message.to.at.rank,
                    buffer: Buffer::Scratch,
                    offset: message.slot + chunk,
                }
            }
        };
        let (buffer, offset) =
            (&mut self.written[slot.rank.index()][slot.buffer as usize], slot.offset as usize);
        if buffer.len() <= offset {
            buffer.resize(offset + 1, None);
        }
        &mut buffer[offset]
    }
}

pub(super) fn check(wired: &Wired) -> Verdict {
    for (index, proof) in wired.variant.proofs().iter().enumerate() {
        let memory = check_moves(wired, proof)?;
        // An output that only a later placement fills is an input showing through, and no result.
        if index == 0 {
            check_outputs(memory)?;
        }
    }
    Ok(())
}

fn check_moves<'a>(wired: &'a Wired, proof: &'a Verified) -> Verdict<Memory<'a>> {
    let shape = proof.program().shape();
    let mut memory = Memory { wired, proof, written: vec![Default::default(); shape.ranks] };
    let position_of = |place| match place {
        Place::Chunk(slot) if slot.buffer != Buffer::Scratch => {
            Some(slot.offset % shape.segment_chunks)
        }
        _ => None,
    };
    let visits = each_rank(wired).any(|(rank, body)| {
        body.operands.iter().any(|it| matches!(it.place, Place::Chunk(slot) if slot.rank != rank))
    });
    for &at in proof.order() {
        let body = &wired.ranks[at.rank.index()];
        for it in body.moves_of(wired.step(at)) {
            let Move { position, completes_sum, unseen, .. } = *it;
            let ((sources, destinations), mut terms) = (body.operands_of(it), 0u32);
            let mut same_position = true;
            for source in sources {
                let content = *memory.at(source.place);
                require!(source.fresh == content.is_none(), Values, "{at} misstates a first read");
                let summed = content.is_some_and(|it| it.1.get() > 1);
                require!(source.summed == summed, Values, "{at} misstates which source is a sum");
                same_position &=
                    content.map(|it| it.0).or(position_of(source.place)) == Some(position);
                terms = terms.saturating_add(content.map_or(1, |it| it.1.get()));
            }
            for destination in destinations {
                same_position &= position_of(destination.place).is_none_or(|it| it == position);
                let sends = matches!(destination.place, Place::Message { .. });
                require!(!(unseen && (sends || visits)), Values, "a peer can see a move of {at}");
                *memory.at(destination.place) =
                    terms.try_into().ok().map(|terms| (position, terms));
            }
            let has_length = if wired.values.keep_positions {
                same_position
            } else {
                position < shape.segment_chunks
            };
            require!(has_length, Values, "{at} misstates a chunk's position");
            let completes = sources.len() > 1 && terms as usize == shape.ranks;
            require!(completes_sum == completes, Values, "{at} misstates where a sum ends");
        }
    }
    Ok(memory)
}

fn check_outputs(mut memory: Memory) -> Verdict {
    let (wired, proof, shape) = (memory.wired, memory.proof, memory.proof.program().shape());
    for rank in shape.all_ranks() {
        let inputs =
            shape.canonical(proof.placement(), Slot { rank, buffer: Buffer::Input, offset: 0 });
        for offset in 0..shape.output_chunks(rank) {
            let slot = Slot { rank, buffer: Buffer::Output, offset };
            let home = shape.canonical(proof.placement(), slot);
            let is_input = home.buffer == inputs.buffer
                && (inputs.offset..inputs.offset + shape.input_chunks(rank)).contains(&home.offset);
            let terms = match *memory.at(Place::Chunk(slot)) {
                Some((_, terms)) => terms.get() as usize,
                None if is_input => {
                    require!(!wired.values.outputs_written, Values, "nothing writes {slot}");
                    1
                }
                None => continue,
            };
            let complete = terms == shape.ranks || !wired.values.sums_complete;
            require!(complete, Values, "{slot} is not a sum over all ranks");
        }
    }
    Ok(())
}
