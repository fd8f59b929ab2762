//! Cuts chunks into parts, and moves into instances.
//!
//! Chunk `c` becomes chunks `c * parts..(c + 1) * parts`, and each instance of a move takes one
//! stretch of the move's range. With moves of several chunks, one instance may then read what
//! another wrote. That is safe because the waits are worked out afterwards, from the chunks.

use super::{Lane, Move};
use crate::{Channel, Collective, Custom, Shape, Slot};
use std::sync::Arc;

pub(super) fn scale(slot: Slot, parts: u32, part: u32) -> Slot {
    // A postcondition may name any chunk. One that is out of bounds stays so, for the verifier.
    Slot { offset: slot.offset.saturating_mul(parts).saturating_add(part), ..slot }
}

/// The channels that one instance takes.
pub(super) fn channels(moves: &[Move]) -> u32 {
    moves.iter().map(|it| it.lane.channel.0 + 1).max().unwrap_or(1)
}

pub(super) fn cut(moves: Vec<Move>, parts: u32) -> Vec<Move> {
    if parts == 1 {
        return moves;
    }
    let channels = channels(&moves);
    let mut cut = Vec::with_capacity(moves.iter().map(|it| usize::from(it.lane.instances)).sum());
    for it in moves {
        let count = it.count * (parts / u32::from(it.lane.instances));
        cut.extend((0..it.lane.instances).map(|instance| {
            let stretch = |slot| scale(slot, parts, u32::from(instance) * count);
            let channel = Channel(it.lane.channel.0 + u32::from(instance) * channels);
            Move {
                destination: stretch(it.destination),
                sources: it.sources.iter().copied().map(stretch).collect(),
                count,
                lane: Lane { channel, instance, ..it.lane },
                ..it
            }
        }));
    }
    cut
}

pub(super) fn scale_shape(shape: &Shape, parts: u32) -> Shape {
    let collective = match &shape.collective {
        Collective::Custom(custom) if parts > 1 => {
            Collective::Custom(Arc::new(scale_custom(custom, parts)))
        }
        other => other.clone(),
    };
    Shape { collective, segment_chunks: shape.segment_chunks.saturating_mul(parts), ..*shape }
}

fn scale_custom(custom: &Custom, parts: u32) -> Custom {
    let postcondition = custom.postcondition.as_ref().map(|sums| {
        let scaled = sums.iter().flat_map(|(output, inputs)| {
            (0..parts).map(move |part| {
                let inputs = inputs.iter().map(|&input| scale(input, parts, part));
                (scale(*output, parts, part), inputs.collect())
            })
        });
        scaled.collect()
    });
    Custom {
        input_chunks: custom.input_chunks * parts,
        output_chunks: custom.output_chunks * parts,
        postcondition,
    }
}
