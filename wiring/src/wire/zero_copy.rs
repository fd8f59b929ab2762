//! Finds the messages that need not be copied through the outbox and the inbox.
//!
//! In an out-of-place call, a chunk of the input, or one of the output that is written only once, is
//! *settled*: no step gives it a second value. So the proxy can send from it until the call ends, or
//! receive into it as soon as the call starts.

use crate::wired::{Operand, Place, UserChunk, Wired};
use crate::{Crossing, Path};
use msccl_compiler::Rank;
use rustc_hash::FxHashMap;

/// Both are by message and chunk.
#[derive(Default)]
pub(super) struct Shortcuts {
    /// A settled chunk of the sender with the same bytes.
    pub sources: FxHashMap<(u32, u32), UserChunk>,
    /// The settled chunk that the receiver copies it to.
    pub targets: FxHashMap<(u32, u32), UserChunk>,
}

/// Marks the operands that the shortcuts stand for.
pub(super) fn mark(wired: &mut Wired) -> Shortcuts {
    const ZERO_COPY: Path = Path::Network(Crossing::ZeroCopy);
    let Wired { variant, paths, ranks, messages, .. } = wired;
    let mut shortcuts = Shortcuts::default();
    if !paths.any(|path| path == ZERO_COPY) {
        return shortcuts;
    }
    let mut writes = FxHashMap::default();
    for body in ranks.iter() {
        for destination in body.moves.iter().flat_map(|it| body.operands_of(it).1) {
            if let Place::Chunk(slot) = destination.place {
                *writes.entry(slot).or_insert(0) += 1;
            }
        }
    }
    let per_segment = variant.program().shape().segment_chunks;
    let crossing = |operand: &Operand| {
        let Place::Message { index, chunk } = operand.place else { return None };
        let message = &messages[index as usize];
        (paths.between(message.from.at.rank, message.to.at.rank) == ZERO_COPY)
            .then_some((index, chunk))
    };
    for (rank, body) in ranks.iter_mut().enumerate() {
        let settled = |operand: &Operand| {
            let Place::Chunk(slot) = operand.place else { return None };
            let writes = writes.get(&slot).copied().unwrap_or(0);
            UserChunk::of(slot, per_segment)
                .filter(|it| slot.rank == Rank::new(rank) && writes == u32::from(it.is_output))
        };
        for it in &body.moves {
            let (sources, destinations) =
                body.operands[it.operand_range()].split_at_mut(it.sources as usize);
            let kept = destinations.iter_mut().find_map(|it| Some((settled(it)?, it)));
            let mut same_bytes = kept.as_ref().map(|it| it.0);
            if let [copied] = sources {
                if let Some((message, (chunk, destination))) = crossing(copied).zip(kept) {
                    shortcuts.targets.insert(message, chunk);
                    (copied.zero_copy, destination.zero_copy) = (true, true);
                }
                same_bytes = same_bytes.or(settled(copied));
            }
            for destination in destinations {
                if let Some((message, chunk)) = crossing(destination).zip(same_bytes) {
                    shortcuts.sources.insert(message, chunk);
                    destination.zero_copy = true;
                }
            }
        }
    }
    shortcuts
}
