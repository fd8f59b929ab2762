//! Reads a JSON plan. What it gives is as untrusted as any other program.

use super::stored::{self, FORMAT, OperandKind, VERSION};
use crate::{
    Block, BlockId, Buffer, Channel, Code, Collective, CollectiveKind, Custom, Diagnostic, FileId,
    Header, Operand, Placement, Program, Rank, RankProgram, Shape, SizeRange, Slot, Span, Step,
    StepRef, Transfer, limits,
};
use serde::Deserialize;
use serde_json::value::RawValue;
use std::sync::Arc;

type Fault = Box<Diagnostic>;
/// Steps stay text at first, which gives each its span.
type RawBlock<'a> = Vec<&'a RawValue>;

/// The programs of a plan, still to be proved.
pub fn read(text: &str, file: FileId) -> Result<Vec<Program>, Vec<Diagnostic>> {
    Reader { text, file }.programs().map_err(|fault| vec![*fault])
}

struct Reader<'a> {
    text: &'a str,
    file: FileId,
}

impl<'a> Reader<'a> {
    fn programs(&self) -> Result<Vec<Program>, Fault> {
        let mut plan: stored::Plan<RawBlock<'a>> = self.parse(self.text).map_err(|fault| {
            if let Some(format) = msccl_topology::foreign_json(self.text) {
                let help = "msccl reads .msccl sources, MSCCL XML and its own JSON plans";
                return self.header_fault(format!("this is {format}")).help(help).into();
            }
            // Another version's records need not parse, and its number is the better explanation.
            let envelope = self.parse::<stored::Envelope>(self.text);
            envelope.ok().and_then(|it| self.check(&it.format, it.version).err()).unwrap_or(fault)
        })?;
        self.check(&plan.format, plan.version)?;
        let programs = std::mem::take(&mut plan.programs);
        programs.into_iter().map(|program| self.program(&plan, program)).collect()
    }

    fn check(&self, format: &str, version: u64) -> Result<(), Fault> {
        if format != FORMAT {
            return Err(self.header_fault(format!("the format is `{format}`, not `{FORMAT}`")));
        }
        if version == VERSION {
            return Ok(());
        }
        let message = format!("the plan has version {version}; this msccl reads version {VERSION}");
        let help = "use a newer msccl, or compile the schedule again with this one";
        Err(self.header_fault(message).help(help).into())
    }

    fn program(
        &self,
        plan: &stored::Plan<RawBlock<'a>>,
        program: stored::Program<RawBlock<'a>>,
    ) -> Result<Program, Fault> {
        let collective = collective(&plan.collective, plan.root, program.custom);
        let stages = plan.stages.unwrap_or(1);
        if !(1..=limits::STAGES).contains(&stages) {
            return Err(self.header_fault(format!("`stages` must be from 1 to {}", limits::STAGES)));
        }
        let header = Header {
            name: plan.name.clone(),
            shape: Shape {
                collective: collective.map_err(|cause| self.header_fault(cause))?,
                ranks: plan.ranks,
                segment_chunks: program.segment_chunks,
            },
            authored_chunks: program.authored_chunks.map(u32::from),
            stages,
            protocol: plan.protocol.parse().map_err(|cause| self.header_fault(cause))?,
            sizes: SizeRange { min: plan.min_bytes, max: plan.max_bytes },
            span: self.header_span(),
        };
        if !header.sizes.contains(plan.min_bytes) {
            return Err(self.header_fault("`max_bytes` is below `min_bytes`".to_owned()));
        }
        let placements = program.placements.iter().map(|placement| match placement {
            stored::Placement::OutOfPlace => Placement::OutOfPlace,
            stored::Placement::InPlace => Placement::InPlace,
        });
        let ranks = program.ranks.into_iter().map(|rank| self.rank(rank));
        let ranks = ranks.collect::<Result<_, _>>()?;
        Ok(Program {
            header,
            placements: placements.collect(),
            ranks,
            attributions: Default::default(),
        })
    }

    fn rank(&self, rank: stored::Rank<RawBlock<'a>>) -> Result<RankProgram, Fault> {
        let blocks = rank.blocks.into_iter().map(|block| self.block(&block));
        let blocks: Vec<Block> = blocks.collect::<Result<_, _>>()?;
        let span = blocks.first().map_or(Span::NONE, |block| block.span);
        Ok(RankProgram { scratch_chunks: rank.scratch_chunks, blocks, span })
    }

    fn block(&self, block: &[&'a RawValue]) -> Result<Block, Fault> {
        let mut steps = Vec::with_capacity(block.len());
        for text in block.iter().map(|raw| raw.get()) {
            steps.push(step(&self.parse(text)?, self.span(text)));
        }
        Ok(Block { span: steps.first().map_or(Span::NONE, |step| step.span), steps })
    }

    /// `piece` is a part of the file's text.
    fn parse<T: Deserialize<'a>>(&self, piece: &'a str) -> Result<T, Fault> {
        serde_json::from_str(piece).map_err(|error| {
            let lines = piece.split_inclusive('\n').take(error.line().saturating_sub(1));
            let end = lines.map(str::len).sum::<usize>() + error.column();
            let at = (0..end.min(piece.len())).rfind(|at| piece.is_char_boundary(*at));
            let message = error.to_string();
            // The error's own line and column count from the piece, not from the file.
            let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
            let fault = if error.is_eof() {
                Diagnostic::error(Code::Syntax, "the plan ends early").help("it may be cut short")
            } else {
                Diagnostic::error(Code::Syntax, format!("not a valid plan: {cause}"))
            };
            fault.label(self.span(&piece[at.unwrap_or(0)..][..0]), "here").into()
        })
    }

    fn span(&self, piece: &str) -> Span {
        let start = piece.as_ptr().addr() - self.text.as_ptr().addr();
        Span::new(self.file, start..start + piece.len())
    }

    fn header_span(&self) -> Span {
        self.span(self.text.trim_start().lines().next().unwrap_or(self.text))
    }

    fn header_fault(&self, message: String) -> Fault {
        Diagnostic::error(Code::Syntax, message).label(self.header_span(), "this plan").into()
    }
}

fn collective(
    name: &str,
    root: Option<u16>,
    custom: Option<stored::Custom>,
) -> Result<Collective, String> {
    let kind: CollectiveKind = name.parse()?;
    let mismatch = |field: &str, needed: bool| {
        format!("a plan for {kind} {} `{field}`", if needed { "needs" } else { "cannot have" })
    };
    if root.is_some() != kind.is_rooted() {
        return Err(mismatch("root", kind.is_rooted()));
    }
    match (Collective::standard(kind, Rank(root.unwrap_or(0))), custom) {
        (Some(standard), None) => Ok(standard),
        (None, Some(it)) => Ok(Collective::Custom(Arc::new(custom_collective(&it)))),
        (standard, _) => Err(mismatch("custom", standard.is_none())),
    }
}

fn custom_collective(custom: &stored::Custom) -> Custom {
    let slot = |buffer, (rank, offset)| Slot { rank: Rank(rank), buffer, offset };
    let sum = |sum: &stored::Sum| {
        let inputs = sum.inputs.iter().map(|input| slot(Buffer::Input, *input));
        (slot(Buffer::Output, sum.output), inputs.collect())
    };
    Custom {
        input_chunks: custom.input_chunks,
        output_chunks: custom.output_chunks,
        postcondition: custom.postcondition.as_ref().map(|sums| sums.iter().map(sum).collect()),
    }
}

fn step(step: &stored::Step, span: Span) -> Step {
    let wait = |&(rank, block, step)| StepRef { rank: Rank(rank), block: BlockId(block), step };
    let transfer = |transfer: &stored::Transfer| Transfer {
        sources: transfer.src.iter().map(operand).collect(),
        destinations: transfer.dst.iter().map(operand).collect(),
        count: transfer.n,
        attribution: Default::default(),
    };
    Step {
        waits: step.after.iter().map(wait).collect(),
        transfers: step.transfers.iter().map(transfer).collect(),
        span,
    }
}

fn operand(&(place, rank, number): &stored::Operand) -> Operand {
    let buffer = match place {
        OperandKind::Link => return Operand::Link { peer: Rank(rank), channel: Channel(number) },
        OperandKind::Input => Buffer::Input,
        OperandKind::Output => Buffer::Output,
        OperandKind::Scratch => Buffer::Scratch,
    };
    Operand::Chunks(Slot { rank: Rank(rank), buffer, offset: number })
}
