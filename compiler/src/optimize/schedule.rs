//! Puts operations into steps, and adds the waits that messages do not imply.
//!
//! An operation's *level* is one more than its producers'. A rank's operations of one level are one
//! step, and every wait is for a lower level, so there is no deadlock.

use super::operations::{Operation, Operations};
use crate::attribution::Recorder;
use crate::{
    Block, BlockId, Buffer, Operand, Placement, Rank, RankProgram, Shape, Slot, Span, Step,
    StepRef, Transfer,
};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

pub(super) fn schedule(
    mut operations: Operations,
    shape: &Shape,
    in_place: bool,
    recorder: &Recorder,
) -> Vec<RankProgram> {
    let mut levels: Vec<u32> = Vec::with_capacity(operations.list.len());
    for operation in &operations.list {
        levels.push(1 + operation.producers.iter().map(|&p| levels[p]).max().unwrap_or(0));
    }
    if in_place {
        protect_inputs(&mut operations, &mut levels, shape);
    }

    let mut order: Vec<usize> = (0..levels.len()).collect();
    order.sort_by_key(|&index| {
        let operation = &operations.list[index];
        (levels[index], operation.rank, first_peer_distance(operation))
    });
    let mut steps = vec![Vec::new(); shape.ranks];
    let mut step_of = vec![None; levels.len()];
    let mut knowledge = touches_peers(&operations.list).then(|| Knowledge::new(shape.ranks));
    let same_step = |&a: &usize, &b: &usize| {
        (levels[a], operations.list[a].rank) == (levels[b], operations.list[b].rank)
    };
    for group in order.chunk_by(same_step) {
        let members = || group.iter().map(|&index| &operations.list[index]);
        let rank = operations.list[group[0]].rank;
        let at = step_ref(rank, steps[rank.index()].len());
        let mut step = Step {
            waits: smallvec![],
            transfers: members().map(|operation| operation.transfer.clone()).collect(),
            span: members()
                .find_map(|it| recorder.first_span(it.transfer.attribution))
                .unwrap_or_default(),
        };
        if let Some(knowledge) = &mut knowledge {
            let (mut senders, mut needed) = (Vec::new(), Vec::new());
            for operation in members() {
                for &producer in &operation.producers {
                    let sends = sends_to(&operations.list[producer], operation);
                    if sends { &mut senders } else { &mut needed }.extend(step_of[producer]);
                }
            }
            step.waits = knowledge.begin_step(rank, &senders, needed).into();
        }
        group.iter().for_each(|&index| step_of[index] = Some(at));
        steps[rank.index()].push(step);
    }
    if let Some(knowledge) = &mut knowledge {
        await_visitors(&mut steps, knowledge);
    }

    (steps.into_iter().zip(operations.scratch_chunks))
        .map(|(steps, scratch_chunks)| RankProgram {
            scratch_chunks,
            blocks: vec![Block { steps, span: Span::NONE }],
            span: Span::NONE,
        })
        .collect()
}

fn step_ref(rank: Rank, step: usize) -> StepRef {
    StepRef { rank, block: BlockId(0), step: step as u32 }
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
fn first_peer_distance(operation: &Operation) -> Option<u16> {
    let peers = operands(&operation.transfer).map(|operand| match operand {
        Operand::Chunks(slot) => slot.rank,
        Operand::Link { peer, .. } => peer,
    });
    peers.map(|peer| peer.0.wrapping_sub(operation.rank.0)).find(|&distance| distance != 0)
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
            }
            operations.list[writer].producers.push(first);
        }
    }
}

/// A rank's call may end only when no peer will touch its buffers any more.
fn await_visitors(steps: &mut [Vec<Step>], knowledge: &mut Knowledge) {
    let mut visitors = vec![Vec::new(); steps.len()];
    for (rank, steps) in steps.iter().enumerate() {
        for (index, step) in steps.iter().enumerate() {
            for slot in slots(step.transfers.iter().flat_map(operands)) {
                visitors[slot.rank.index()].push(step_ref(Rank::new(rank), index));
            }
        }
    }
    for (rank, visitors) in visitors.into_iter().enumerate() {
        let waits = knowledge.begin_step(Rank::new(rank), &[], visitors);
        if !waits.is_empty() {
            steps[rank].push(Step { waits: waits.into(), ..Step::default() });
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
        needed.sort_by_cached_key(|at| (std::cmp::Reverse(clock_of(at).iter().sum::<u32>()), *at));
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
