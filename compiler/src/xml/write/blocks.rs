//! Turns one rank's blocks into `tb` elements.
//!
//! Upstream gives a step one dependency, takes more only from `nop`s straight before a step that
//! has one too, and cannot wait for a `nop`. So a step that only waits is dissolved: its waits go
//! to the next step of its block, and to every step that waited for it.

use super::expand::Expander;
use super::{Aliases, Fault, Gpu, Link, Op, Target, Tb, chunks_of, scratch};
use crate::xml::step_type::StepType;
use crate::{Block, Channel, Code, Diagnostic, Operand, Rank, RankProgram, Span, Step};
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;

/// The most `re` steps that upstream merges safely.
const MERGED_REDUCES: usize = 16;

pub(super) fn gpu(
    rank: Rank,
    program: &RankProgram,
    aliases: Aliases<'_>,
    target: Target,
) -> Result<Gpu, Fault> {
    let mut gpu =
        Gpu { scratch_chunks: program.scratch_chunks, blocks: Vec::new(), span: program.span };
    // For each step of each block, the position of its last element.
    let mut ends = Vec::new();
    for (id, block) in program.blocks.iter().enumerate() {
        let (send, receive) = links(rank, block)?;
        let mut expander = Expander {
            aliases,
            fused_steps: target.runs_fused_steps(),
            most_chunks: target.limits().count,
            spare: scratch(rank, gpu.scratch_chunks),
            spare_chunks: 0,
            ops: Vec::new(),
        };
        ends.push(expand_block(&program.blocks, id, &mut expander));
        gpu.scratch_chunks = gpu.scratch_chunks.saturating_add(expander.spare_chunks);
        let steps = expander.ops;
        gpu.blocks.push(Tb { send, receive, channel: Channel(0), steps, span: block.span });
    }
    renumber_dependencies(&mut gpu.blocks, &ends);
    if target != Target::Native {
        gpu.blocks.iter_mut().for_each(|block| part_reduces(&mut block.steps, aliases));
    }
    Ok(gpu)
}

/// The block's one connection each way.
fn links(rank: Rank, block: &Block) -> Result<(Option<Link>, Option<Link>), Fault> {
    let (mut send, mut receive) = (None, None);
    for step in &block.steps {
        check_stays_on_rank(rank, step)?;
        for transfer in &step.transfers {
            for (operands, own) in
                [(&transfer.destinations, &mut send), (&transfer.sources, &mut receive)]
            {
                for operand in operands {
                    let Operand::Link { peer, channel } = *operand else { continue };
                    if peer == rank {
                        return Err(inexpressible("a message from a rank to itself", step.span));
                    }
                    if *own.get_or_insert(Link { peer, channel }) != (Link { peer, channel }) {
                        let what = "a block with several connections in one direction";
                        let help = "each connection needs a block, and the target must have room for them all: \
                                    use fewer peers, channels or instances, or emit a JSON plan";
                        return Err(inexpressible(what, step.span).help(help).into());
                    }
                }
            }
        }
    }
    Ok((send, receive))
}

fn check_stays_on_rank(rank: Rank, step: &Step) -> Result<(), Fault> {
    let operands = step.transfers.iter().flat_map(|it| it.sources.iter().chain(&it.destinations));
    if operands.filter_map(chunks_of).any(|slot| slot.rank != rank) {
        Err(inexpressible("an access to another rank's buffer", step.span))
    } else if step.waits.iter().any(|wait| wait.rank != rank) {
        Err(inexpressible("a wait for another rank's step", step.span))
    } else {
        Ok(())
    }
}

fn inexpressible(what: &str, span: Span) -> Fault {
    Diagnostic::error(Code::Portability, format!("MSCCL XML cannot express {what}"))
        .label(span, "here")
        .help("emit a JSON plan")
        .into()
}

/// Leaves dependencies in the program's numbering, and gives the position where each step ends.
fn expand_block(blocks: &[Block], id: usize, expander: &mut Expander<'_>) -> Vec<usize> {
    let mut ends = Vec::new();
    let mut awaited = BTreeMap::new();
    for (position, step) in (0..).zip(&blocks[id].steps) {
        let before = expander.ops.len();
        collect_waits(blocks, step, &mut awaited);
        if !step.transfers.is_empty() {
            awaited.remove(&id);
            let last = awaited.pop_last();
            let nop = Op::new(StepType::Nop, None, None, 0);
            let others = std::mem::take(&mut awaited).into_iter();
            expander.ops.extend(others.map(|wait| Op { dependency: Some(wait), ..nop }));
            let first = expander.ops.len();
            step.transfers.iter().for_each(|transfer| expander.transfer(transfer));
            expander.ops[first].dependency = last;
        }
        expander.ops[before..].iter_mut().for_each(|op| op.step = position);
        ends.push(expander.ops.len().saturating_sub(1));
    }
    ends
}

/// Adds to `awaited` the latest step with transfers that `step` waits for in each block.
fn collect_waits(blocks: &[Block], step: &Step, awaited: &mut BTreeMap<usize, usize>) {
    let waits = |step: &Step| -> Vec<(usize, usize)> {
        step.waits.iter().map(|wait| (wait.block.index(), wait.step as usize)).collect()
    };
    let (mut pending, mut dissolved) = (waits(step), FxHashSet::default());
    while let Some((block, position)) = pending.pop() {
        let step = &blocks[block].steps[position];
        if !step.transfers.is_empty() {
            let latest = awaited.entry(block).or_default();
            *latest = position.max(*latest);
        } else if dissolved.insert((block, position)) {
            pending.extend(waits(step));
            pending.extend(position.checked_sub(1).map(|before| (block, before)));
        }
    }
}

fn renumber_dependencies(blocks: &mut [Tb], ends: &[Vec<usize>]) {
    let mut awaited = Vec::new();
    for op in blocks.iter_mut().flat_map(|block| &mut block.steps) {
        op.dependency = op.dependency.map(|(block, step)| (block, ends[block][step]));
        awaited.extend(op.dependency);
    }
    for (block, position) in awaited {
        blocks[block].steps[position].publishes = true;
    }
}

/// Upstream merges a `re` with the one before unless that one publishes. This makes it publish
/// where the merge would change the result or overflow upstream's list of sources.
fn part_reduces(ops: &mut [Op], aliases: Aliases<'_>) {
    let mut run = 1;
    for position in 1..ops.len() {
        let (before, op) = (ops[position - 1], ops[position]);
        let merges = [before.kind, op.kind] == [StepType::Reduce; 2]
            && before.destination == op.destination
            && before.source.map(|it| it.buffer) == op.source.map(|it| it.buffer)
            && !before.publishes
            && op.dependency.is_none();
        let reads_sum = || {
            let sides = op.source.zip(op.destination);
            sides.is_some_and(|(source, sum)| aliases.may_overlap(source, sum, op.count))
        };
        let parts = merges && (run == MERGED_REDUCES || before.count != op.count || reads_sum());
        ops[position - 1].publishes |= parts;
        run = if merges && !parts { run + 1 } else { 1 };
    }
}
