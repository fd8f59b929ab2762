//! The plan as text.
//!
//! It is made to be read in a diff. A transfer is a line, and only the steps that others wait for
//! are numbered, so a new step changes few other lines. Each block starts at the margin with its
//! rank, which is what `git diff` quotes above a hunk. Nothing depends on paths or source lines.

use crate::{
    BlockId, Collective, Header, Operand, Placement, Program, Rank, Step, StepRef, Transfer,
    Verified,
};
use rustc_hash::FxHashSet;
use std::fmt::{self, Display, Formatter};

/// The listing of a schedule's proofs, or of some of them. It is formatted as it is written.
pub fn listing(proofs: &[Verified]) -> impl Display {
    Listing(super::programs(proofs))
}

/// The listing of one program, which need not be a proved one.
pub fn list_program(program: &Program) -> impl Display {
    Listing(vec![(program, program.placements.clone())])
}

/// One step of `rank` as the listing has it: a line for each transfer, without margin or number.
pub fn list_step(rank: Rank, step: &Step) -> impl Display {
    StepListing(rank, step)
}

struct StepListing<'a>(Rank, &'a Step);

impl Display for StepListing<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write_step(f, self.0, self.1, "\n")
    }
}

struct Listing<'a>(Vec<(&'a Program, Vec<Placement>)>);

impl Display for Listing<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let Some((first, _)) = self.0.first() {
            write_header(f, &first.header)?;
        }
        for (program, placements) in &self.0 {
            write_summary(f, program, placements)?;
            write_postcondition(f, program)?;
            write_ranks(f, program)?;
        }
        Ok(())
    }
}

fn write_header(f: &mut Formatter<'_>, header: &Header) -> fmt::Result {
    writeln!(f, "plan {:?}", header.name)?;
    writeln!(f, "collective {}", header.shape.collective.kind())?;
    if let Some(root) = header.shape.collective.root() {
        writeln!(f, "root {root}")?;
    }
    writeln!(f, "ranks {}", header.shape.ranks)?;
    writeln!(f, "protocol {}", header.protocol)?;
    if header.stages > 1 {
        writeln!(f, "stages {}", header.stages)?;
    }
    match header.sizes.max {
        Some(max) => writeln!(f, "bytes {} to {max}", header.sizes.min),
        None => writeln!(f, "bytes {} and up", header.sizes.min),
    }
}

fn write_summary(f: &mut Formatter<'_>, program: &Program, served: &[Placement]) -> fmt::Result {
    write!(f, "\nprogram ")?;
    write_joined(f, served, " and ", |f, placement| placement.fmt(f))?;
    let blocks: usize = program.ranks.iter().map(|rank| rank.blocks.len()).sum();
    writeln!(f, ": blocks {blocks}, steps {}", program.steps().count())
}

fn write_postcondition(f: &mut Formatter<'_>, program: &Program) -> fmt::Result {
    let Collective::Custom(custom) = &program.shape().collective else { return Ok(()) };
    let Some(postcondition) = &custom.postcondition else {
        return writeln!(f, "  result not checked");
    };
    for (output, inputs) in postcondition {
        write!(f, "  ensure r{}.output[{}] = ", output.rank, output.offset)?;
        write_joined(f, inputs, " + ", |f, it| write!(f, "r{}.input[{}]", it.rank, it.offset))?;
        writeln!(f)?;
    }
    Ok(())
}

fn write_ranks(f: &mut Formatter<'_>, program: &Program) -> fmt::Result {
    let awaited: FxHashSet<StepRef> =
        program.steps().flat_map(|(_, step)| step.waits.iter().copied()).collect();
    let shape = program.shape();
    for (rank, body) in shape.all_ranks().zip(&program.ranks) {
        let (input, output) = (shape.input_chunks(rank), shape.output_chunks(rank));
        let scratch = body.scratch_chunks;
        writeln!(f, "\nrank {rank}: input {input}, output {output}, scratch {scratch}")?;
        for (id, block) in body.blocks.iter().enumerate() {
            writeln!(f, "rank {rank} block {id}")?;
            for (position, step) in (0..).zip(&block.steps) {
                let at = StepRef { rank, block: BlockId::new(id), step: position };
                if awaited.contains(&at) {
                    write!(f, "{position:>4}: ")?;
                } else {
                    f.write_str("      ")?;
                }
                write_step(f, rank, step, "\n    & ")?;
                f.write_str("\n")?;
            }
        }
    }
    Ok(())
}

fn write_step(f: &mut Formatter<'_>, rank: Rank, step: &Step, separator: &str) -> fmt::Result {
    match step.transfers.first() {
        Some(transfer) => write_transfer(f, rank, transfer)?,
        None => f.write_str("wait")?,
    }
    if !step.waits.is_empty() {
        f.write_str("  after ")?;
        write_joined(f, &step.waits, ", ", |f, wait| {
            write_owner(f, rank, wait.rank)?;
            write!(f, "b{}:{}", wait.block, wait.step)
        })?;
    }
    for transfer in step.transfers.iter().skip(1) {
        f.write_str(separator)?;
        write_transfer(f, rank, transfer)?;
    }
    Ok(())
}

fn write_transfer(f: &mut Formatter<'_>, rank: Rank, transfer: &Transfer) -> fmt::Result {
    let count = u64::from(transfer.count);
    let write_operand = |f: &mut Formatter<'_>, operand: &Operand, verb: &str| match *operand {
        Operand::Chunks(slot) => {
            write_owner(f, rank, slot.rank)?;
            write!(f, "{}[{}", slot.buffer, slot.offset)?;
            if count != 1 {
                write!(f, "..{}", u64::from(slot.offset) + count)?;
            }
            f.write_str("]")
        }
        Operand::Link { peer, channel } => {
            write!(f, "{verb}(r{peer}")?;
            if channel.0 != 0 {
                write!(f, ", channel {channel}")?;
            }
            f.write_str(")")
        }
    };
    write_joined(f, &transfer.destinations, ", ", |f, it| write_operand(f, it, "send"))?;
    f.write_str(" = ")?;
    write_joined(f, &transfer.sources, " + ", |f, it| write_operand(f, it, "recv"))?;
    // A message passed straight on has no range that shows its length.
    let mut operands = transfer.sources.iter().chain(&transfer.destinations);
    if count != 1 && operands.all(|it| matches!(it, Operand::Link { .. })) {
        write!(f, " ({count} chunks)")?;
    }
    Ok(())
}

fn write_owner(f: &mut Formatter<'_>, here: Rank, owner: Rank) -> fmt::Result {
    if owner == here { Ok(()) } else { write!(f, "r{owner}.") }
}

fn write_joined<T>(
    f: &mut Formatter<'_>,
    items: &[T],
    separator: &str,
    write_item: impl Fn(&mut Formatter<'_>, &T) -> fmt::Result,
) -> fmt::Result {
    for (index, item) in items.iter().enumerate() {
        if index > 0 {
            f.write_str(separator)?;
        }
        write_item(f, item)?;
    }
    Ok(())
}
