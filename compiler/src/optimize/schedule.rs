//! Puts operations into steps, and adds the waits that messages do not imply.
//!
//! An operation's *level* is one more than its producers'. A rank's operations of one level are one
//! step, and every wait is for a lower level, so there is no deadlock.
//! [`Stages`] decide which block takes a step, and may cut it in several.

use super::operations::{Operation, Operations};
use super::stages::{Loads, Stages, load_of};
use crate::attribution::Recorder;
use crate::{
    Block, BlockId, Buffer, Operand, Placement, Rank, RankProgram, Shape, Slot, Span, Step,
    StepRef, Transfer,
};
use rustc_hash::FxHashMap;
use smallvec::smallvec;
use std::cmp::Reverse;

pub(super) fn schedule(
    mut operations: Operations,
    shape: &Shape,
    stages: Stages,
    in_place: bool,
    recorder: &Recorder,
) -> Vec<RankProgram> {
    let mut levels: Vec<u32> = Vec::with_capacity(operations.list.len());
    for operation in &operations.list {
        levels.push(1 + operation.producers.iter().map(|&p| levels[p]).max().unwrap_or(0));
    }
    let is_pipelined = stages.most > 1;
    if is_pipelined {
        postpone(&operations.list, &mut levels);
    }
    if in_place {
        protect_inputs(&mut operations, &mut levels, shape);
    }

    let mut order: Vec<usize> = (0..levels.len()).collect();
    order.sort_by_cached_key(|&index| {
        let operation = &operations.list[index];
        let (transfer, rank) = (&operation.transfer, operation.rank);
        // A block takes neighbouring transfers. Heavy ones fill blocks best when they come first, and
        // those that one block sends to one peer cross the network as one message.
        let for_dealing = (is_pipelined && stages.budget > 0).then(|| {
            let destinations = transfer.destinations.iter().copied();
            (Reverse(load_of(transfer)), first_peer_distance(rank, destinations))
        });
        (levels[index], rank, for_dealing, first_peer_distance(rank, operands(transfer)))
    });
    let mut blocks = vec![vec![Block::default()]; shape.ranks];
    let mut step_of = vec![None; levels.len()];
    let visits = touches_peers(&operations.list);
    let mut knowledge = (visits && !is_pipelined).then(|| Knowledge::new(shape.ranks));
    let same_step = |&a: &usize, &b: &usize| {
        (levels[a], operations.list[a].rank) == (levels[b], operations.list[b].rank)
    };
    let mut loads = vec![Loads::new(); shape.ranks];
    for group in order.chunk_by(same_step) {
        let load = |&index: &usize| load_of(&operations.list[index].transfer);
        loads[operations.list[group[0]].rank.index()].push(group.iter().map(load).collect());
    }
    let dealt = stages.deal(&loads, visits.into());
    let mut dealt: Vec<_> = dealt.iter().map(|steps| steps.iter().flatten()).collect();
    let mut block_of = vec![0; levels.len()];
    for &index in &order {
        let own = &mut dealt[operations.list[index].rank.index()];
        block_of[index] = *own.next().expect("each transfer has a load");
    }
    for group in order.chunk_by(|a, b| same_step(a, b) && block_of[*a] == block_of[*b]) {
        let members = || group.iter().map(|&index| &operations.list[index]);
        let (rank, block) = (operations.list[group[0]].rank, block_of[group[0]]);
        let own = &mut blocks[rank.index()];
        own.resize(own.len().max(block + 1), Block::default());
        let at = StepRef { rank, block: BlockId::new(block), step: own[block].steps.len() as u32 };
        let mut step = Step {
            waits: smallvec![],
            transfers: members().map(|operation| operation.transfer.clone()).collect(),
            span: members()
                .find_map(|it| recorder.first_span(it.transfer.attribution))
                .unwrap_or_default(),
        };
        if visits || is_pipelined {
            let (mut senders, mut needed) = (Vec::new(), Vec::new());
            for operation in members() {
                for &producer in &operation.producers {
                    let sends = sends_to(&operations.list[producer], operation);
                    if sends { &mut senders } else { &mut needed }.extend(step_of[producer]);
                }
            }
            step.waits = match &mut knowledge {
                Some(knowledge) => knowledge.begin_step(rank, &senders, needed),
                None => latest_in_other_blocks(needed, at),
            }
            .into();
        }
        group.iter().for_each(|&index| step_of[index] = Some(at));
        own[block].steps.push(step);
    }
    if visits {
        await_visitors(&mut blocks, knowledge.as_mut());
    }

    (blocks.into_iter().zip(operations.scratch_chunks))
        .map(|(blocks, scratch_chunks)| RankProgram { scratch_chunks, blocks, span: Span::NONE })
        .collect()
}

/// Moves each operation to the level just before its first consumer. A sender may be only a few
/// tiles ahead of its receiver, so a message that waited several levels would hold up its whole stage.
fn postpone(operations: &[Operation], levels: &mut [u32]) {
    let mut needed_at = vec![u32::MAX; levels.len()];
    for (index, operation) in operations.iter().enumerate().rev() {
        if needed_at[index] != u32::MAX {
            levels[index] = needed_at[index] - 1;
        }
        operation.producers.iter().for_each(|&it| needed_at[it] = needed_at[it].min(levels[index]));
    }
}

/// Those of `needed` that the order of steps within a block does not imply for the step `at`.
fn latest_in_other_blocks(mut needed: Vec<StepRef>, at: StepRef) -> Vec<StepRef> {
    needed.retain(|it| (it.rank, it.block) != (at.rank, at.block));
    needed.sort_unstable_by_key(|it| (it.rank, it.block, Reverse(it.step)));
    needed.dedup_by_key(|it| (it.rank, it.block));
    needed
}

fn operands(transfer: &Transfer) -> impl Iterator<Item = Operand> {
    transfer.sources.iter().chain(&transfer.destinations).copied()
}

fn slots(operands: impl IntoIterator<Item = Operand>) -> impl Iterator<Item = Slot> {
    operands.into_iter().filter_map(|operand| match operand {
        Operand::Chunks(slot) => Some(slot),
        Operand::Link { .. } => None,
    })
}

/// Orders a step's transfers so that at any moment each rank is busy with a different peer.
fn first_peer_distance(rank: Rank, operands: impl Iterator<Item = Operand>) -> Option<u16> {
    let peers = operands.map(|operand| match operand {
        Operand::Chunks(slot) => slot.rank,
        Operand::Link { peer, .. } => peer,
    });
    peers.map(|peer| peer.0.wrapping_sub(rank.0)).find(|&distance| distance != 0)
}

fn touches_peers(operations: &[Operation]) -> bool {
    operations.iter().any(|it| slots(operands(&it.transfer)).any(|slot| slot.rank != it.rank))
}

fn sends_to(producer: &Operation, consumer: &Operation) -> bool {
    producer.transfer.destinations.iter().any(|destination| match *destination {
        Operand::Link { peer, channel } if peer == consumer.rank => {
            consumer.transfer.sources.contains(&Operand::Link { peer: producer.rank, channel })
        }
        _ => false,
    })
}

/// In place, writing an output destroys an input. Its readers go first; one that cannot reads a
/// copy that is taken at level zero.
fn protect_inputs(operations: &mut Operations, levels: &mut Vec<u32>, shape: &Shape) {
    let memory = |slot| shape.canonical(Placement::InPlace, slot);
    let mut writers = FxHashMap::default();
    for (index, operation) in operations.list.iter().enumerate() {
        let written = slots(operation.transfer.destinations.iter().copied());
        writers.extend(written.map(|slot| (memory(slot), index)));
    }
    let mut copies = FxHashMap::default();
    for reader in 0..operations.list.len() {
        for source in 0..operations.list[reader].transfer.sources.len() {
            let rank = operations.list[reader].rank;
            let read = operations.list[reader].transfer.sources[source];
            let Operand::Chunks(slot @ Slot { buffer: Buffer::Input, .. }) = read else { continue };
            let Some(&writer) = writers.get(&memory(slot)).filter(|&&it| it != reader) else {
                continue;
            };
            let mut first = reader;
            if levels[reader] >= levels[writer] {
                first = *copies.entry((rank, slot)).or_insert_with(|| {
                    let destinations = smallvec![Operand::Chunks(operations.new_scratch(rank))];
                    let attribution = operations.list[reader].transfer.attribution;
                    let transfer =
                        Transfer { sources: smallvec![read], destinations, count: 1, attribution };
                    operations.list.push(Operation { rank, transfer, producers: smallvec![] });
                    levels.push(0);
                    levels.len() - 1
                });
                let copy = operations.list[first].transfer.destinations[0];
                operations.list[reader].transfer.sources[source] = copy;
                operations.list[reader].producers.push(first);
            }
            operations.list[writer].producers.push(first);
        }
    }
}

/// A rank's call may end only when no peer will touch its buffers any more. There is no `knowledge`
/// of a program in stages, and there the wait gets a block of its own, so that it holds up no stage.
fn await_visitors(blocks: &mut [Vec<Block>], mut knowledge: Option<&mut Knowledge>) {
    let mut visitors = vec![Vec::new(); blocks.len()];
    for (rank, blocks) in blocks.iter().enumerate() {
        for (block, Block { steps, .. }) in blocks.iter().enumerate() {
            for (step, Step { transfers, .. }) in (0..).zip(steps) {
                let at = StepRef { rank: Rank::new(rank), block: BlockId::new(block), step };
                let hosts = slots(transfers.iter().flat_map(operands)).map(|it| it.rank.index());
                hosts.filter(|&host| host != rank).for_each(|host| visitors[host].push(at));
            }
        }
    }
    for (rank, (visitors, blocks)) in visitors.into_iter().zip(blocks).enumerate() {
        let rank = Rank::new(rank);
        let (waits, block) = match &mut knowledge {
            Some(knowledge) => (knowledge.begin_step(rank, &[], visitors), 0),
            None => {
                let block = blocks.iter().filter(|it| !it.steps.is_empty()).count();
                let at = StepRef { rank, block: BlockId::new(block), step: 0 };
                (latest_in_other_blocks(visitors, at), block)
            }
        };
        if !waits.is_empty() {
            blocks.resize(block + 1, Block::default());
            blocks[block].steps.push(Step { waits: waits.into(), ..Step::default() });
        }
    }
}

/// Vector clocks: for each step, how many steps of each rank are known to have ended when it ends.
struct Knowledge {
    clocks: Vec<Vec<Vec<u32>>>,
}

impl Knowledge {
    fn new(ranks: usize) -> Self {
        Knowledge { clocks: vec![Vec::new(); ranks] }
    }

    /// Adds `rank`'s next step, and gives those of `needed` that it must wait for itself.
    fn begin_step(
        &mut self,
        rank: Rank,
        senders: &[StepRef],
        mut needed: Vec<StepRef>,
    ) -> Vec<StepRef> {
        let clock_of = |at: &StepRef| &self.clocks[at.rank.index()][at.step as usize];
        let own = &self.clocks[rank.index()];
        let mut clock = own.last().cloned().unwrap_or_else(|| vec![0; self.clocks.len()]);
        let learn = |clock: &mut [u32], at: &StepRef| {
            clock
                .iter_mut()
                .zip(clock_of(at))
                .for_each(|(ours, &theirs)| *ours = theirs.max(*ours));
        };
        senders.iter().for_each(|sender| learn(&mut clock, sender));
        // A step that knows more cannot come before one that knows less.
        needed.sort_by_cached_key(|at| (Reverse(clock_of(at).iter().sum::<u32>()), *at));
        needed.retain(|at| {
            let news = clock[at.rank.index()] <= at.step;
            if news {
                learn(&mut clock, at);
            }
            news
        });
        needed.sort();
        clock[rank.index()] += 1;
        self.clocks[rank.index()].push(clock);
        needed
    }
}
