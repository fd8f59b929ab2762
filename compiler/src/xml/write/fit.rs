//! Says which of a target's rules a program breaks, and what to change.

use super::target::Limits;
use super::{Document, Fault, Gpu, Target};
use crate::{Code, Collective, CollectiveKind, Diagnostic, Header, Placement, Rank, Span};

const FEWER_BLOCKS: &str = "use fewer instances or channels";

pub(super) fn check_collective(
    header: &Header,
    placements: &[Placement],
    target: Target,
    warnings: &mut Vec<Diagnostic>,
) -> Result<(), Fault> {
    let (collective, kind) = (&header.shape.collective, header.shape.collective.kind());
    let refuse = |message: String, help: String| {
        let fault = Diagnostic::error(Code::Portability, message);
        Err(fault.label(header.span, "this schedule").help(help).into())
    };
    if target.collective_name(kind).is_none() {
        let others = Target::ALL.into_iter().filter(|it| it.collective_name(kind).is_some());
        let others: Vec<_> = others.map(Target::name).collect();
        let help = format!("the targets that do are {}", others.join(", "));
        return refuse(format!("{target} runs no {kind} schedules"), help);
    }
    if (target, kind, placements)
        == (Target::Msccl, CollectiveKind::AllToAll, &[Placement::InPlace])
    {
        let help = "write the out-of-place program, or choose another target";
        return refuse("msccl runs no in-place alltoall".to_owned(), help.to_owned());
    }
    let (message, help) = match (collective, collective.root()) {
        (Collective::Custom(custom), _) if custom.postcondition.is_some() => (
            "XML has no place for the postcondition".to_owned(),
            "the file was proved against it now, but a later check cannot be; a JSON plan keeps it",
        ),
        (_, Some(root)) if target != Target::Native => (
            format!("{target} will use root {root}, whichever root a call names"),
            "load this file only in programs that use no other root",
        ),
        _ => return Ok(()),
    };
    warnings.push(Diagnostic::warning(Code::Portability, message).help(help));
    Ok(())
}

pub(super) fn check_limits(document: &Document) -> Result<(), Fault> {
    let (fit, header) = (Fit(document.target), &document.header);
    let has = |found| format!("the schedule has {found} ranks");
    fit.at_most(header.shape.ranks, |it| it.ranks, has, header.span, "use fewer ranks")?;
    let mut gpus = header.shape.all_ranks().zip(&document.gpus);
    gpus.try_for_each(|(rank, gpu)| fit.gpu(rank, gpu, header.shape.ranks))
}

struct Fit(Target);

impl Fit {
    fn gpu(&self, rank: Rank, gpu: &Gpu, ranks: usize) -> Result<(), Fault> {
        let has = |found| format!("rank {rank} has {found} blocks");
        self.at_most(gpu.blocks.len(), |it| it.blocks, has, gpu.span, FEWER_BLOCKS)?;
        for (id, block) in gpu.blocks.iter().enumerate() {
            let needs = |found| format!("rank {rank} block {id} needs {found} steps");
            let help = "spread the chunks over more channels or blocks, or use fewer chunks";
            self.at_most(block.steps.len(), |it| it.steps, needs, block.span, help)?;

            let slots = block.steps.iter().flat_map(|op| [op.source, op.destination]).flatten();
            let offset = slots.map(|slot| slot.offset as usize).max().unwrap_or(0);
            let uses = |found| format!("rank {rank} block {id} uses offset {found}");
            let help = "use fewer chunks or instances";
            self.at_most(offset, |it| it.offset as usize, uses, block.span, help)?;

            let awaited = block.steps.iter().filter_map(|op| op.dependency).max();
            let waits = |found| format!("rank {rank} block {id} has `depid` {found}");
            let awaited = awaited.map_or(0, |(block, _)| block);
            self.at_most(awaited, |it| it.awaited_block, waits, block.span, FEWER_BLOCKS)?;
        }
        let own: usize = gpu.blocks.iter().map(|block| 1 + block.steps.len()).sum();
        let needs = |found| format!("the parser would keep {found} elements for rank {rank}");
        self.at_most(
            1 + ranks + own,
            |it| it.elements,
            needs,
            gpu.span,
            "use fewer instances or chunks",
        )
    }

    fn at_most(
        &self,
        found: usize,
        limit_of: fn(&Limits) -> usize,
        describe: impl FnOnce(usize) -> String,
        span: Span,
        advice: &str,
    ) -> Result<(), Fault> {
        let limit = limit_of(&self.0.limits());
        if found <= limit {
            return Ok(());
        }
        let roomier = Target::ALL.into_iter().filter(|it| found <= limit_of(&it.limits()));
        let help = match roomier.map(Target::name).collect::<Vec<_>>().join(", ") {
            names if names.is_empty() => advice.to_owned(),
            names => format!("{advice}; or choose a target with room for it: {names}"),
        };
        let message = format!("{}, and the limit of {} is {limit}", describe(found), self.0);
        Err(Diagnostic::error(Code::Limit, message).label(span, "here").help(help).into())
    }
}
