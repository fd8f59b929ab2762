//! The interpreter skips exactly the copies that the proxy spares it, and the proxy touches only
//! chunks that hold one value for a whole out-of-place call.

use super::{Verdict, each_rank, each_step, require};
use crate::wired::{Operand, Place, UserChunk, Wired};
use msccl_compiler::{Buffer, Rank, Slot};
use rustc_hash::FxHashMap;

pub(super) fn check(wired: &Wired) -> Verdict {
    let per_segment = wired.variant.program().shape().segment_chunks;
    let slot_of = |rank: Rank, chunk: UserChunk| Slot {
        rank,
        buffer: if chunk.is_output { Buffer::Output } else { Buffer::Input },
        offset: u32::from(chunk.segment) * per_segment + chunk.position,
    };
    // By rank and slot: the chunk that the proxy uses in place of an outbox or an inbox slot.
    let (mut sources, mut targets) = (FxHashMap::default(), FxHashMap::default());
    for (rank, body) in each_rank(wired) {
        for route in &body.routes {
            for chunk in route.batches.iter().flat_map(|batch| &batch.chunks) {
                sources
                    .extend(chunk.source.map(|it| ((rank, chunk.outbox_slot), slot_of(rank, it))));
                targets.extend(
                    chunk
                        .target
                        .map(|it| ((route.peer, chunk.inbox_slot), slot_of(route.peer, it))),
                );
            }
        }
    }
    let marked = wired.ranks.iter().flat_map(|it| &it.operands).any(|it| it.zero_copy);
    if !marked && sources.is_empty() && targets.is_empty() {
        return Ok(());
    }

    let mut writes: FxHashMap<Place, u32> = FxHashMap::default();
    for (_, body, step) in each_step(wired) {
        let written = body.moves_of(step).iter().flat_map(|it| body.operands_of(it).1);
        written.for_each(|it| *writes.entry(it.place).or_default() += 1);
    }
    let settled = |slot: Slot| {
        writes.get(&Place::Chunk(slot)).map_or(0, |&it| it)
            == u32::from(slot.buffer == Buffer::Output)
    };
    for (at, body, step) in each_step(wired) {
        let shortcut = |operand: &Operand, sends: bool| {
            let Place::Message { index, chunk } = operand.place else { return None };
            let message = &wired.messages[index as usize];
            match sends {
                true => sources.get(&(at.rank, message.outbox_slot? + chunk)).copied(),
                false => targets.get(&(at.rank, message.slot + chunk)).copied(),
            }
        };
        for it in body.moves_of(step) {
            let (read, written) = body.operands_of(it);
            let is_written = |slot| written.iter().any(|it| it.place == Place::Chunk(slot));
            let landed = read.iter().find_map(|it| shortcut(it, false));
            let mut sound = landed
                .is_none_or(|slot| read.len() == 1 && settled(slot) && is_written(slot))
                && read.iter().all(|it| it.zero_copy == landed.is_some());
            for operand in written {
                let source = shortcut(operand, true);
                let is_copied = |slot| read.len() == 1 && read[0].place == Place::Chunk(slot);
                sound &= source
                    .is_none_or(|slot| settled(slot) && (is_copied(slot) || is_written(slot)));
                sound &= operand.zero_copy
                    == (source.is_some() || landed.map(Place::Chunk) == Some(operand.place));
            }
            require!(
                sound,
                ZeroCopy,
                "{at} skips a copy that it needs, or makes one that it must not"
            );
        }
    }
    Ok(())
}
