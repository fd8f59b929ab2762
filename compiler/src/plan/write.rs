//! Writes a JSON plan.

use super::stored::{self, OperandKind};
use crate::{Block, Buffer, Collective, Custom, Operand, Placement, Program, Slot, Step, Verified};
use serde::{Serialize, Serializer};
use std::io::{self, Write};

/// Streams the plan of a schedule's proofs, or of some of them.
pub fn write_json(out: &mut dyn Write, proofs: &[Verified]) -> io::Result<()> {
    let first = proofs.first().ok_or_else(|| io::Error::other("a plan needs a program"))?;
    let header = &first.program().header;
    let plan = stored::Plan {
        format: stored::FORMAT.to_owned(),
        version: stored::VERSION,
        name: header.name.clone(),
        collective: header.shape.collective.kind().name().to_owned(),
        root: header.shape.collective.root().map(|root| root.0),
        ranks: header.shape.ranks,
        protocol: header.protocol.name().to_owned(),
        min_bytes: header.sizes.min,
        max_bytes: header.sizes.max,
        stages: Some(header.stages).filter(|&it| it > 1),
        programs: super::programs(proofs).into_iter().map(program).collect(),
    };
    // The serializer makes many tiny writes, which a buffer of known type takes without a call.
    let mut out = io::BufWriter::new(out);
    plan.serialize(&mut serde_json::Serializer::with_formatter(&mut out, StepPerLine::default()))?;
    writeln!(out)?;
    out.flush()
}

fn program((program, placements): (&Program, Vec<Placement>)) -> stored::Program<Steps<'_>> {
    let placements = placements.into_iter().map(|placement| match placement {
        Placement::OutOfPlace => stored::Placement::OutOfPlace,
        Placement::InPlace => stored::Placement::InPlace,
    });
    let ranks = program.ranks.iter().map(|rank| stored::Rank {
        scratch_chunks: rank.scratch_chunks,
        blocks: rank.blocks.iter().map(Steps).collect(),
    });
    stored::Program {
        placements: placements.collect(),
        segment_chunks: program.shape().segment_chunks,
        authored_chunks: program.header.authored_chunks.and_then(|it| it.try_into().ok()),
        custom: match &program.shape().collective {
            Collective::Custom(it) => Some(custom(it)),
            _ => None,
        },
        ranks: ranks.collect(),
    }
}

fn custom(custom: &Custom) -> stored::Custom {
    let chunk = |slot: &Slot| (slot.rank.0, slot.offset);
    let sum = |(output, inputs): &(Slot, Vec<Slot>)| stored::Sum {
        output: chunk(output),
        inputs: inputs.iter().map(chunk).collect(),
    };
    stored::Custom {
        input_chunks: custom.input_chunks,
        output_chunks: custom.output_chunks,
        postcondition: custom.postcondition.as_ref().map(|sums| sums.iter().map(sum).collect()),
    }
}

struct Steps<'a>(&'a Block);

impl Serialize for Steps<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.steps.iter().map(step))
    }
}

fn step(step: &Step) -> stored::Step {
    let transfers = step.transfers.iter().map(|transfer| stored::Transfer {
        n: transfer.count,
        src: transfer.sources.iter().map(operand).collect(),
        dst: transfer.destinations.iter().map(operand).collect(),
    });
    stored::Step {
        after: step.waits.iter().map(|wait| (wait.rank.0, wait.block.0, wait.step)).collect(),
        transfers: transfers.collect(),
    }
}

fn operand(operand: &Operand) -> stored::Operand {
    match *operand {
        Operand::Link { peer, channel } => (OperandKind::Link, peer.0, channel.0),
        Operand::Chunks(Slot { rank, buffer, offset }) => {
            let place = match buffer {
                Buffer::Input => OperandKind::Input,
                Buffer::Output => OperandKind::Output,
                Buffer::Scratch => OperandKind::Scratch,
            };
            (place, rank.0, offset)
        }
    }
}

/// Compact JSON in which each program, rank and step starts a line, for diffs and diagnostics.
#[derive(Default)]
struct StepPerLine {
    open_objects: usize,
}

impl serde_json::ser::Formatter for StepPerLine {
    fn begin_object<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open_objects += 1;
        out.write_all(if (2..=4).contains(&self.open_objects) { b"\n{" } else { b"{" })
    }

    fn end_object<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open_objects -= 1;
        out.write_all(b"}")
    }
}
