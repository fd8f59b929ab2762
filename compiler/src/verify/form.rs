//! Checks that a program is well formed and within the limits.
//!
//! A program may come from an edited plan file, so this pass assumes nothing and allocates nothing
//! that depends on a number in it. Afterwards every wait and link names something that exists, and
//! steps, chunks and messages can be numbered in 32 bits.

use super::report::{Report, Site, counted};
use crate::{
    Buffer, Code, Collective, Custom, Diagnostic, Operand, Program, Rank, Shape, Slot, Step,
    StepRef, limits,
};

/// Gives `None` if it reported a fault.
pub(super) fn check(program: &Program, report: &mut Report) -> Option<()> {
    if let Err(fault) = check_header(program).and_then(|()| check_sizes(program)) {
        report.single(*fault);
        return None;
    }
    for (at, step) in program.steps() {
        check_waits(program, at, step, report);
        check_transfers(program, at, step, report);
    }
    report.is_empty().then_some(())
}

type Checked = Result<(), Box<Diagnostic>>;

fn check_header(program: &Program) -> Checked {
    let shape = program.shape();
    at_most(program, shape.ranks as u64, limits::RANKS as u64, || "ranks".into())?;
    let authored = program.header.authored_chunks.unwrap_or(0);
    at_most(program, authored.into(), limits::CHUNKS.into(), || "authored chunks".into())?;
    let ranks = counted(shape.ranks, "rank");
    let fault = if shape.ranks == 0 {
        Some("the schedule has no ranks".into())
    } else if program.ranks.len() != shape.ranks {
        Some(format!("the schedule declares {ranks} but describes {}", program.ranks.len()))
    } else if shape.segment_chunks == 0 {
        Some("the schedule cuts its buffers into no chunks".into())
    } else if let Collective::Custom(custom) = &shape.collective {
        custom_fault(shape, custom)
    } else {
        let root = shape.collective.root().filter(|root| root.index() >= shape.ranks);
        root.map(|root| format!("the root is rank {root}, but the schedule has {ranks}"))
    };
    fault.map_or(Ok(()), |message| {
        Err(Diagnostic::error(Code::Shape, message)
            .label(program.header.span, "declared here")
            .into())
    })
}

fn custom_fault(shape: &Shape, custom: &Custom) -> Option<String> {
    let (larger, declared) = (custom.input_chunks.max(custom.output_chunks), shape.segment_chunks);
    if larger > declared {
        return Some(format!("a buffer has {larger} chunks, but the schedule declares {declared}"));
    }
    let stray = |slot: &Slot, buffer, chunks| {
        let exists =
            slot.buffer == buffer && slot.rank.index() < shape.ranks && slot.offset < chunks;
        (!exists).then(|| format!("the postcondition names {slot}, which is no {buffer} chunk"))
    };
    custom.postcondition.iter().flatten().find_map(|(output, inputs)| {
        stray(output, Buffer::Output, custom.output_chunks)
            .or_else(|| inputs.iter().find_map(|it| stray(it, Buffer::Input, custom.input_chunks)))
            .or_else(|| {
                inputs.is_empty().then(|| format!("the postcondition gives {output} no input"))
            })
    })
}

fn check_sizes(program: &Program) -> Checked {
    let shape = program.shape();
    let mut chunks = 0;
    for (rank, body) in shape.all_ranks().zip(&program.ranks) {
        let blocks = body.blocks.len() as u64;
        at_most(program, blocks, limits::BLOCKS as u64, || format!("blocks on rank {rank}"))?;
        let longest = body.blocks.iter().map(|block| block.steps.len() as u64).max().unwrap_or(0);
        at_most(program, longest, limits::STEPS as u64, || {
            format!("steps in a block of rank {rank}")
        })?;
        for size in [shape.input_chunks(rank), shape.output_chunks(rank), body.scratch_chunks] {
            let what = || format!("chunks in a buffer of rank {rank}");
            at_most(program, size.into(), limits::CHUNKS.into(), what)?;
            chunks += u64::from(size);
        }
    }
    at_most(program, chunks, limits::TOTAL_CHUNKS, || "chunks in all its buffers".into())?;

    let (mut accesses, mut steps_and_waits) = (0u64, 0);
    for (_, step) in program.steps() {
        steps_and_waits += 1 + step.waits.len() as u64;
        for transfer in &step.transfers {
            let operands = (transfer.sources.len() + transfer.destinations.len()) as u64;
            accesses = accesses.saturating_add(operands.saturating_mul(transfer.count.into()));
        }
    }
    at_most(program, steps_and_waits, limits::CHUNK_ACCESSES, || "steps and waits".into())?;
    at_most(program, accesses, limits::CHUNK_ACCESSES, || "reads and writes of chunks".into())
}

fn at_most(program: &Program, found: u64, limit: u64, what: impl Fn() -> String) -> Checked {
    if found <= limit {
        return Ok(());
    }
    let message = format!("the schedule has {found} {}; the limit is {limit}", what());
    Err(Diagnostic::error(Code::Limit, message).label(program.header.span, "this schedule").into())
}

fn check_waits(program: &Program, at: StepRef, step: &Step, report: &mut Report) {
    for &target in &step.waits {
        let Some(reason) = why_absent(program, target) else { continue };
        report.add(("absent step", None), Site::step(at, step.span), || {
            Diagnostic::error(
                Code::Deadlock,
                format!("{at} waits for {target}, which does not exist"),
            )
            .label(step.span, reason.clone())
            .help("ranks, blocks and steps count from 0, and a step that only waits counts too")
        });
    }
}

fn why_absent(program: &Program, StepRef { rank, block, step }: StepRef) -> Option<String> {
    let Some(body) = program.ranks.get(rank.index()) else {
        return Some(format!("the schedule has {}", counted(program.ranks.len(), "rank")));
    };
    let Some(steps) = body.blocks.get(block.index()).map(|it| it.steps.len()) else {
        return Some(format!("rank {rank} has {}", counted(body.blocks.len(), "block")));
    };
    (step as usize >= steps).then(|| format!("block {block} has {}", counted(steps, "step")))
}

fn check_transfers(program: &Program, at: StepRef, step: &Step, report: &mut Report) {
    let mut fault = |rule, code, what: &str| {
        report.add((rule, None), Site::step(at, step.span), || {
            Diagnostic::error(code, format!("{at} {what}")).label(step.span, "this step")
        });
    };
    for transfer in &step.transfers {
        if transfer.count == 0 {
            fault("no chunks", Code::Shape, "has a transfer of no chunks");
        }
        if transfer.sources.is_empty() {
            fault("no source", Code::Shape, "has a transfer without a source");
        }
        if transfer.destinations.is_empty() {
            fault("no destination", Code::Shape, "has a transfer without a destination");
        }
        for operand in transfer.sources.iter().chain(&transfer.destinations) {
            let (rank, rule, code): (Rank, _, _) = match *operand {
                Operand::Link { peer, .. } => (peer, "absent peer", Code::Connection),
                Operand::Chunks(slot) => (slot.rank, "absent owner", Code::OutOfBounds),
            };
            if rank.index() >= program.ranks.len() {
                let ranks = counted(program.ranks.len(), "rank");
                fault(rule, code, &format!("names rank {rank}, but the schedule has {ranks}"));
            }
        }
    }
}
