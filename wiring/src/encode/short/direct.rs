//! Short programs of the direct form: one step that makes one move or a few copies, all on the ranks'
//! own buffers, and then a wait for the peers' steps.

use super::{EncodedMove, Encoder, Words, whole_chunks};
use crate::encode::release_flags;
use crate::wired::{Move, Operand, Place, Step, WiredRank};
use bytemuck::cast;
use msccl_compiler::Buffer;
use msccl_kernels::records::*;
use serde::{Deserialize, Serialize};

const MOST: usize = BATCH_SOURCES as usize;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::encode) struct Visits {
    moves: Vec<EncodedMove>,
    signals: Vec<Words>,
    step_flags: u8,
    waits: Vec<Words>,
    wait_step: u32,
}

/// The step that moves and signals, and the step that waits. One step may be both, if it only waits.
fn steps(rank: &WiredRank) -> Option<(&Step, &Step)> {
    let only_waits = |it: &Step| it.moves.is_empty() && it.signals.is_empty();
    let [block] = &rank.blocks[..] else { return None };
    match &block.steps[..] {
        [step] if step.waits.is_empty() || only_waits(step) => Some((step, step)),
        [first, last] if first.waits.is_empty() && only_waits(last) => Some((first, last)),
        _ => None,
    }
}

/// How many chunks the rank reads, if its program is short.
pub(super) fn loads(rank: &WiredRank) -> Option<u32> {
    let (first, last) = steps(rank)?;
    let in_buffer =
        |it: &Operand| matches!(it.place, Place::Chunk(slot) if slot.buffer != Buffer::Scratch);
    let is_copy = |it: &Move| (it.sources, it.destinations) == (1, 1);
    let fits = match &rank.moves[..] {
        [it] => it.sources.max(it.destinations) <= BATCH_SOURCES,
        moves => moves.len() <= MOST && moves.iter().all(is_copy),
    };
    let flags = first.signals.len().max(last.waits.len());
    (fits && flags <= MOST && rank.operands.iter().all(in_buffer))
        .then(|| rank.moves.iter().map(|it| it.sources).sum())
}

impl Visits {
    pub(super) fn of(encoder: &Encoder) -> Option<Visits> {
        let rank = encoder.body;
        let (first, last) = loads(rank).and(steps(rank))?;
        Some(Visits {
            moves: rank.moves.iter().map(|it| EncodedMove::new(encoder, it)).collect(),
            signals: first.signals.iter().map(|&it| cast(encoder.signal(it, 0))).collect(),
            step_flags: release_flags(first.release),
            waits: last.waits.iter().map(|it| cast(encoder.wait(it.word, it.step))).collect(),
            wait_step: rank.blocks[0].steps.len() as u32 - 1,
        })
    }

    /// `None` unless the chunks are whole lines of one length, at offsets that the plan can hold, and
    /// a block of `threads` has one for each visit and each rank.
    pub(super) fn link(
        &self,
        launch: &Launch,
        threads: u32,
        place: impl Fn(&Words) -> Entry,
    ) -> Option<DirectPlan> {
        let tile = whole_chunks(launch);
        let in_lines = |bytes: u64| {
            let bytes = i32::try_from(bytes).ok()? as u32;
            bytes.is_multiple_of(LINE_BYTES).then_some(bytes)
        };
        let extents = || self.moves.iter().map(|it| tile.extent(it.position));
        let bytes = in_lines(extents().next().unwrap_or(0))?;
        if extents().any(|it| it != u64::from(bytes)) || VISITS + launch.ranks > threads {
            return None;
        }
        let mut plan = DirectPlan {
            bytes,
            tile_bytes: launch.first.tile_bytes,
            word_bytes: launch.first.progress_words * size_of::<u64>() as u32,
            copies: (self.moves.len() > 1).into(),
            signal_count: self.signals.len() as u8,
            wait_count: self.waits.len() as u8,
            step_flags: self.step_flags,
            wait_step: self.wait_step,
            ..DirectPlan::default()
        };
        let visit = |words: &Words| {
            let Entry { address: segment, index, peer, kind, flags } = place(words);
            let offset = in_lines(tile.buffer_offset(segment, index))?;
            Some(Visit { offset, peer, is_output: (kind == KIND_OUTPUT).into(), flags })
        };
        for it in &self.moves {
            plan.move_flags = it.flags;
            for source in &it.sources {
                plan.visits[plan.sources as usize] = visit(source)?;
                plan.sources += 1;
            }
            for destination in &it.destinations {
                plan.visits[MOST + plan.destinations as usize] = visit(destination)?;
                plan.destinations += 1;
            }
        }
        plan.signals.iter_mut().zip(&self.signals).for_each(|(to, it)| *to = place(it));
        plan.waits.iter_mut().zip(&self.waits).for_each(|(to, it)| *to = place(it));
        Some(plan)
    }
}
