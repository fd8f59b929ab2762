//! The `step` element.

use super::findings::{Fault, Findings};
use super::tags::{Element, Tag};
use crate::xml::step_type::{StepType, buffer_letter};
use crate::{
    BlockId, Buffer, Code, Diagnostic, Operand, Rank, Slot, Span, Step, StepRef, Transfer, limits,
};
use smallvec::SmallVec;

pub(super) const ELEMENT: Element = Element {
    name: "step",
    attributes: &[
        "s", "type", "srcbuf", "srcoff", "dstbuf", "dstoff", "cnt", "depid", "deps", "hasdep",
    ],
};

/// What a step takes from its block.
pub(super) struct Context {
    pub rank: Rank,
    pub block: BlockId,
    pub send: Option<Operand>,
    pub receive: Option<Operand>,
    pub span: Span,
}

/// What matters to upstream's runtimes only.
#[derive(Clone, Copy)]
pub(super) struct Marks {
    pub kind: StepType,
    pub has_dependency: bool,
    pub publishes: bool,
}

pub(super) fn read(
    tag: &Tag<'_>,
    context: &Context,
    position: u32,
    findings: &mut Findings,
) -> Result<(Step, Marks), Fault> {
    let kind = step_type(tag)?;
    if let Some(number) = tag.optional_integer("s")?.filter(|it| *it != i64::from(position)) {
        findings.add("s", || {
            let message = format!("step {position} of its block is numbered {number}");
            Diagnostic::warning(Code::Ignored, message)
                .label(tag.span_of("s"), "ignored")
                .help("steps run in the order of the file, and `deps` counts them in that order")
        });
    }
    let dependency = dependency(tag, context.rank)?;
    let publishes = tag.optional_integer("hasdep")?.is_some_and(|flag| flag != 0);
    let marks = Marks { kind, has_dependency: dependency.is_some(), publishes };
    // A block's own earlier steps have always ended.
    let wait = dependency.filter(|it| it.block != context.block || it.step >= position);
    let mut step = Step { waits: wait.into_iter().collect(), span: tag.span, ..Step::default() };
    if kind != StepType::Nop {
        step.transfers.push(transfer(tag, kind, context)?);
    }
    Ok((step, marks))
}

fn step_type(tag: &Tag<'_>) -> Result<StepType, Fault> {
    let word = tag.text("type")?;
    StepType::ALL.into_iter().find(|kind| kind.name() == word).ok_or_else(|| {
        let help = if word == "ra" {
            "only MSCCL parses `ra` (residual add), and its kernel silently ends the block there; \
             use `re` to add two chunks"
                .to_owned()
        } else {
            format!("the types are {}", StepType::ALL.map(StepType::name).join(", "))
        };
        tag.error(Code::Syntax, "type", "is no step that can run").help(help).into()
    })
}

fn dependency(tag: &Tag<'_>, rank: Rank) -> Result<Option<StepRef>, Fault> {
    if tag.integer("depid")? < 0 {
        return Ok(None);
    }
    let block = BlockId(tag.count("depid", limits::BLOCKS as u64 - 1)? as u16);
    let step = tag.count("deps", limits::STEPS as u64)? as u32;
    Ok(Some(StepRef { rank, block, step }))
}

fn transfer(tag: &Tag<'_>, kind: StepType, context: &Context) -> Result<Transfer, Fault> {
    let count = tag.count("cnt", limits::CHUNKS.into())? as u32;
    if count == 0 {
        return Err(tag
            .error(Code::Shape, "cnt", format!("makes this `{}` step move nothing", kind.name()))
            .help("MSCCL and RCCL silently skip it; give a count, or make the step a `nop`")
            .into());
    }
    let link = |link: Option<Operand>, verb: &str, name: &str| {
        link.ok_or_else(|| {
            let message = format!("a step {verb}, but its block has no peer for that");
            let fault = Diagnostic::error(Code::Connection, message)
                .label(context.span, format!("`{name}` is -1"))
                .label(tag.span, format!("`{}` {verb}", kind.name()));
            Box::new(fault.help(format!("set `{name}`, or move the step to a block that has it")))
        })
    };
    let (mut sources, mut destinations) = (SmallVec::new(), SmallVec::new());
    if kind.writes_destination() {
        destinations.push(chunks(tag, context.rank, "dstbuf", "dstoff")?);
    }
    if kind == StepType::Reduce {
        sources.extend_from_slice(&destinations);
    }
    if kind.receives() {
        sources.push(link(context.receive, "receives", "recv")?);
    }
    if kind.reads_source() {
        sources.push(chunks(tag, context.rank, "srcbuf", "srcoff")?);
    }
    if kind.sends() {
        destinations.push(link(context.send, "sends", "send")?);
    }
    Ok(Transfer { sources, destinations, count, attribution: Default::default() })
}

fn chunks(tag: &Tag<'_>, rank: Rank, buffer: &str, offset: &str) -> Result<Operand, Fault> {
    let letter = tag.text(buffer)?;
    let buffers = [Buffer::Input, Buffer::Output, Buffer::Scratch];
    let buffer = buffers.into_iter().find(|it| buffer_letter(*it) == letter).ok_or_else(|| {
        tag.error(Code::Syntax, buffer, "is not a buffer")
            .help("the buffers are `i` (input), `o` (output) and `s` (scratch)")
    })?;
    match u32::try_from(tag.integer(offset)?) {
        Ok(offset) if offset < limits::CHUNKS => Ok(Operand::Chunks(Slot { rank, buffer, offset })),
        _ => Err(tag
            .error(Code::OutOfBounds, offset, format!("is outside the {buffer} buffer"))
            .help("offsets count chunks from 0; -1 is only for a side that the step does not use")
            .into()),
    }
}
