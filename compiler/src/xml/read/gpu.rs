//! The `gpu` and `tb` elements: one rank's buffers and blocks.

use super::algo::Algo;
use super::findings::{Fault, Findings};
use super::portability;
use super::step::{self, Context, Marks};
use super::tags::{Element, Tag, Tags};
use crate::{
    Block, BlockId, Buffer, Channel, Code, Diagnostic, Operand, Rank, RankProgram, Shape, Slot,
    Span, Step, limits,
};

pub(super) const ELEMENT: Element =
    Element { name: "gpu", attributes: &["id", "i_chunks", "o_chunks", "s_chunks"] };
const BLOCK: Element = Element { name: "tb", attributes: &["id", "send", "recv", "chan"] };

pub(super) struct Gpu {
    pub program: RankProgram,
    pub input_chunks: u32,
    pub output_chunks: u32,
}

/// A block, with what the file says about each step beyond its meaning.
pub(super) struct MarkedBlock {
    pub id: BlockId,
    pub block: Block,
    pub marks: Vec<Marks>,
}

impl Gpu {
    pub fn read(
        tag: &Tag<'_>,
        rank: Rank,
        algo: &Algo,
        tags: &mut Tags<'_>,
        findings: &mut Findings,
    ) -> Result<Self, Fault> {
        let chunks = |name| tag.count(name, limits::CHUNKS.into()).map(|it| it as u32);
        let (input_chunks, output_chunks) = (chunks("i_chunks")?, chunks("o_chunks")?);
        let scratch_chunks = chunks("s_chunks")?;
        let mut blocks = Vec::new();
        while let Some(tag) = tags.child(&BLOCK, findings)? {
            if blocks.len() == limits::BLOCKS {
                return Err(too_many("blocks on one rank", limits::BLOCKS, tag.span));
            }
            blocks.push(block(&tag, context(&tag, rank, algo, findings)?, tags, findings)?);
        }
        blocks.sort_by_key(|block| block.id);
        check_numbering(&blocks, rank)?;
        check_dependencies_exist(&blocks, findings);
        portability::check(&blocks, findings);
        let blocks = blocks.into_iter().map(|marked| marked.block).collect();
        let program = RankProgram { scratch_chunks, blocks, span: tag.span };
        Ok(Gpu { program, input_chunks, output_chunks })
    }

    /// Finds accesses within the caller's buffer but past the size that the file declares. The
    /// verifier reports those that leave the buffer itself.
    pub fn check_declared_sizes(&self, rank: Rank, shape: &Shape, findings: &mut Findings) {
        let (input, output) = (shape.input_chunks(rank), shape.output_chunks(rank));
        let mut check = |step: &Step, slot: Slot, count: u32| {
            let (name, declared, real) = match slot.buffer {
                Buffer::Input => ("i_chunks", self.input_chunks, input),
                Buffer::Output => ("o_chunks", self.output_chunks, output),
                Buffer::Scratch => return,
            };
            let end = slot.offset + count;
            if declared < end && end <= real {
                findings.add(name, || {
                    let last = slot.plus(count - 1);
                    Diagnostic::error(Code::OutOfBounds, format!("{last} is past `{name}`"))
                        .label(self.program.span, format!("`{name}` is {declared}"))
                        .label(step.span, format!("uses {last}"))
                        .help(format!("correct the step, or set `{name}` to {real}"))
                });
            }
        };
        for step in self.program.blocks.iter().flat_map(|block| &block.steps) {
            for transfer in &step.transfers {
                // A `re` has its destination among its sources too.
                let sources = transfer.sources.iter();
                let sources = sources.filter(|it| !transfer.destinations.contains(it));
                for operand in sources.chain(&transfer.destinations) {
                    if let Operand::Chunks(slot) = *operand {
                        check(step, slot, transfer.count);
                    }
                }
            }
        }
    }
}

fn too_many(what: &str, limit: usize, span: Span) -> Fault {
    Diagnostic::error(Code::Limit, format!("there are more than {limit} {what}"))
        .label(span, "the first past the limit")
        .into()
}

fn context(
    tag: &Tag<'_>,
    rank: Rank,
    algo: &Algo,
    findings: &mut Findings,
) -> Result<Context, Fault> {
    let channel = tag.count("chan", u32::MAX.into())?;
    let link = |name| -> Result<Option<Operand>, Fault> {
        if tag.integer(name)? == -1 {
            return Ok(None);
        }
        let peer = Rank::new(tag.rank(name, algo.ranks, Code::Connection)?);
        if peer == rank {
            let fault = tag.error(Code::Connection, name, "names the block's own rank");
            return Err(fault.help("use a `cpy` step within a rank, and -1 for no peer").into());
        }
        Ok(Some(Operand::Link { peer, channel: Channel(channel as u32) }))
    };
    let (send, receive) = (link("send")?, link("recv")?);
    if send.or(receive).is_some() && algo.channels.is_some_and(|channels| channel >= channels) {
        findings.add("nchannels", || {
            Diagnostic::warning(Code::Portability, format!("channel {channel} is past `nchannels`"))
                .label(tag.span_of("chan"), "here")
                .help("MSCCL and RCCL connect only the channels below `nchannels`")
        });
    }
    let block = BlockId(tag.count("id", limits::BLOCKS as u64 - 1)? as u16);
    Ok(Context { rank, block, send, receive, span: tag.span })
}

fn block(
    tag: &Tag<'_>,
    context: Context,
    tags: &mut Tags<'_>,
    findings: &mut Findings,
) -> Result<MarkedBlock, Fault> {
    let (mut steps, mut marks) = (Vec::new(), Vec::new());
    while let Some(tag) = tags.child(&step::ELEMENT, findings)? {
        if steps.len() == limits::STEPS {
            return Err(too_many("steps in one block", limits::STEPS, tag.span));
        }
        let (step, mark) = step::read(&tag, &context, steps.len() as u32, findings)?;
        steps.push(step);
        marks.push(mark);
        tags.leave(findings)?;
    }
    steps.shrink_to_fit();
    Ok(MarkedBlock { id: context.block, block: Block { steps, span: tag.span }, marks })
}

fn check_numbering(sorted: &[MarkedBlock], rank: Rank) -> Result<(), Fault> {
    let Some(position) = (0..sorted.len()).find(|&at| sorted[at].id.index() != at) else {
        return Ok(());
    };
    let MarkedBlock { id, block, .. } = &sorted[position];
    let fault = if id.index() < position {
        Diagnostic::error(Code::Shape, format!("rank {rank} has two blocks with id {id}"))
            .label(sorted[position - 1].block.span, "here")
            .label(block.span, "and here")
    } else {
        Diagnostic::error(Code::Shape, format!("rank {rank} has no block with id {position}"))
            .label(block.span, format!("the next id is {id}"))
    };
    Err(fault.help("number a rank's blocks from 0, without gaps").into())
}

fn check_dependencies_exist(blocks: &[MarkedBlock], findings: &mut Findings) {
    for step in blocks.iter().flat_map(|marked| &marked.block.steps) {
        for wait in &step.waits {
            let steps = blocks.get(wait.block.index()).map(|marked| marked.block.steps.len());
            if steps.is_some_and(|steps| (wait.step as usize) < steps) {
                continue;
            }
            findings.add("dangling", || {
                let extent = match steps {
                    Some(steps) => format!("the step count of block {} is {steps}", wait.block),
                    None => format!("the block count of rank {} is {}", wait.rank, blocks.len()),
                };
                let message = format!("a step waits for {wait}, which does not exist");
                Diagnostic::error(Code::Deadlock, message)
                    .label(step.span, "would wait for ever")
                    .help(format!("{extent}; `depid` and `deps` count from 0"))
            });
        }
    }
}
