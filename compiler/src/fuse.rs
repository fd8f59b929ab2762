//! Merges neighbouring steps of a block where the result cannot change.
//!
//! A step joins the next one of its block only if it sends nothing and no step waits for it. That
//! next step is then its only successor, so the merge makes no cycle and loses no order, even
//! though the second step's waits move to the front. Two kinds of step join:
//!
//! - a step that only waits;
//! - a local transfer, when the next one adds more local chunks to its destination. The sum keeps
//!   its order, and takes one pass over the destination.
//!
//! The pass assumes a program that the verifier accepts, and takes linear time.

use crate::attribution::Recorder;
use crate::{Block, BlockId, Operand, Program, Rank, RankProgram, Slot, Step, StepRef, Transfer};
use rustc_hash::FxHashSet;

/// The program with fewer steps, or `None` if there is nothing to merge.
pub fn fuse(program: &Program) -> Option<Program> {
    let awaited = program.steps().flat_map(|(_, step)| step.waits.iter().copied()).collect();
    let pass = Pass { program, awaited };
    let mut recorder = Recorder::extending(&program.attributions);
    let (mut ranks, mut positions, mut merged) = (Vec::new(), Vec::new(), false);
    for (rank, body) in program.shape().all_ranks().zip(&program.ranks) {
        let blocks = body.blocks.iter().enumerate();
        let (blocks, moved): (Vec<Block>, Vec<Vec<u32>>) = blocks
            .map(|(id, block)| pass.block(rank, BlockId::new(id), block, &mut recorder))
            .unzip();
        merged |= blocks.iter().zip(&moved).any(|(new, old)| new.steps.len() < old.len());
        ranks.push(RankProgram { blocks, ..*body });
        positions.push(moved);
    }
    if !merged {
        return None;
    }
    for block in ranks.iter_mut().flat_map(|rank| &mut rank.blocks) {
        block.steps.iter_mut().for_each(|step| renumber_waits(step, &positions));
    }
    let (header, placements) = (program.header.clone(), program.placements.clone());
    Some(Program { header, placements, ranks, attributions: recorder.finish() })
}

/// Of several waits for one block, only the latest says anything.
fn renumber_waits(step: &mut Step, positions: &[Vec<Vec<u32>>]) {
    for wait in &mut step.waits {
        wait.step = positions[wait.rank.index()][wait.block.index()][wait.step as usize];
    }
    step.waits.sort_unstable_by_key(|wait| (wait.rank, wait.block, std::cmp::Reverse(wait.step)));
    step.waits.dedup_by_key(|wait| (wait.rank, wait.block));
}

struct Pass<'a> {
    program: &'a Program,
    awaited: FxHashSet<StepRef>,
}

impl Pass<'_> {
    /// The merged block, and where in it each old step that is awaited ends.
    fn block(
        &self,
        rank: Rank,
        id: BlockId,
        block: &Block,
        recorder: &mut Recorder,
    ) -> (Block, Vec<u32>) {
        let mut steps: Vec<Step> = Vec::new();
        let mut positions = Vec::with_capacity(block.steps.len());
        let mut pending = Step::default();
        // The latest old step that is part of the last new one, unless it is awaited.
        let mut open: Option<&Step> = None;
        for (position, step) in (0..).zip(&block.steps) {
            let is_awaited = self.awaited.contains(&StepRef { rank, block: id, step: position });
            // The block's own earlier steps have ended anyway, and may be about to merge with this.
            let waits = step.waits.iter().filter(|it| (it.rank, it.block) != (rank, id));
            pending.waits.extend(waits.copied());
            pending.span = step.span;
            if is_awaited || !step.transfers.is_empty() {
                pending.transfers.clone_from(&step.transfers);
                let next = std::mem::take(&mut pending);
                match steps.last_mut() {
                    Some(last) if open.is_some_and(|it| self.continues_sum(rank, it, step)) => {
                        last.waits.extend(next.waits);
                        let (sum, more) = (&mut last.transfers[0], &next.transfers[0]);
                        let mut roles = recorder.roles(sum, rank, last.span);
                        let added = recorder.roles(more, rank, next.span);
                        recorder.merge(&mut roles, added);
                        sum.attribution = recorder.attribute(roles);
                        sum.sources.extend_from_slice(&more.sources[1..]);
                    }
                    _ => steps.push(next),
                }
                open = (!is_awaited).then_some(step);
            }
            positions.push(steps.len().saturating_sub(1) as u32);
        }
        if !pending.waits.is_empty() {
            steps.push(pending);
        }
        (Block { steps, span: block.span }, positions)
    }

    /// Whether `second` only adds, to what `first` wrote, chunks that `first` left alone.
    fn continues_sum(&self, rank: Rank, first: &Step, second: &Step) -> bool {
        let ([first], [second]) = (&first.transfers[..], &second.transfers[..]) else {
            return false;
        };
        let Some(sum) = local_destination(rank, second) else { return false };
        let is_apart = |source: &Operand| matches!(*source, Operand::Chunks(slot) if !self.overlap(slot, sum, second.count));
        first.count == second.count
            && second.sources.first() == Some(&Operand::Chunks(sum))
            && second.sources[1..].iter().all(is_apart)
            && local_destination(rank, first) == Some(sum)
    }

    fn overlap(&self, one: Slot, other: Slot, count: u32) -> bool {
        self.program.placements.iter().any(|&placement| {
            let [one, other] = [one, other].map(|it| self.program.shape().canonical(placement, it));
            one.buffer == other.buffer && one.offset.abs_diff(other.offset) < count
        })
    }
}

/// The one destination of a transfer that stays on its rank.
fn local_destination(rank: Rank, transfer: &Transfer) -> Option<Slot> {
    let is_local = |operand: &Operand| matches!(operand, Operand::Chunks(it) if it.rank == rank);
    match transfer.destinations[..] {
        [Operand::Chunks(slot)] if slot.rank == rank && transfer.sources.iter().all(is_local) => {
            Some(slot)
        }
        _ => None,
    }
}
