//! Warns where upstream's runtimes would not do what the file says.
//!
//! Here a dependency means "wait for that step", and steps mean what they say one by one. Upstream
//! signals only marked steps, folds `nop`s into the next step and merges runs of `re`, and each of
//! these goes wrong on some files.

use super::findings::Findings;
use super::gpu::MarkedBlock;
use crate::xml::step_type::StepType;
use crate::{Code, Diagnostic, Operand, Step};

pub(super) fn check(blocks: &[MarkedBlock], findings: &mut Findings) {
    for marked in blocks {
        for (position, step) in marked.block.steps.iter().enumerate() {
            check_signal(step, blocks, findings);
            match marked.marks[position].kind {
                StepType::Nop => check_nop(marked, position, findings),
                StepType::Reduce => check_merge(marked, position, findings),
                _ => {}
            }
        }
    }
}

fn check_signal(step: &Step, blocks: &[MarkedBlock], findings: &mut Findings) {
    let Some(wait) = step.waits.first() else { return };
    let Some(awaited) = blocks.get(wait.block.index()) else { return };
    let Some(marks) = awaited.marks.get(wait.step as usize) else { return };
    let cause = match (marks.kind, marks.publishes) {
        (StepType::Nop, _) => "is a `nop`",
        (_, false) => "has `hasdep=\"0\"`",
        (_, true) => return,
    };
    findings.add(cause, || {
        Diagnostic::warning(Code::Portability, format!("an awaited step {cause}"))
            .label(awaited.block.steps[wait.step as usize].span, "awaited")
            .label(step.span, "waits for it")
            .help(
                "MSCCL and RCCL signal only real steps with `hasdep=\"1\"`, \
                 so there the wait ends late or never",
            )
    });
}

fn check_nop(marked: &MarkedBlock, position: usize, findings: &mut Findings) {
    let (message, help) = match marked.marks.get(position + 1) {
        _ if !marked.marks[position].has_dependency => (
            "a `nop` has no dependency",
            "MSCCL and RCCL drop it, which shifts the steps that `deps` counts; remove it",
        ),
        None => ("a `nop` ends its block", "MSCCL and RCCL skip its wait"),
        Some(next) if !next.has_dependency && next.kind != StepType::Nop => (
            "the step after a `nop` has no dependency",
            "MSCCL and RCCL refuse the file or wait too late; move the dependency to that step",
        ),
        Some(_) => return,
    };
    findings.add(message, || {
        Diagnostic::warning(Code::Portability, message)
            .label(marked.block.steps[position].span, "this `nop`")
            .help(help)
    });
}

fn check_merge(marked: &MarkedBlock, position: usize, findings: &mut Findings) {
    let Some(before) = position.checked_sub(1) else { return };
    let (first, second) = (&marked.block.steps[before], &marked.block.steps[position]);
    let ([earlier], [later]) = (&first.transfers[..], &second.transfers[..]) else { return };
    let source_buffer = |operands: &[Operand]| match operands.last() {
        Some(Operand::Chunks(slot)) => Some(slot.buffer),
        _ => None,
    };
    let merged = marked.marks[before].kind == StepType::Reduce
        && !marked.marks[before].publishes
        && !marked.marks[position].has_dependency
        && earlier.destinations == later.destinations
        && source_buffer(&earlier.sources) == source_buffer(&later.sources);
    if merged && earlier.count != later.count {
        findings.add("merge", || {
            Diagnostic::warning(Code::Portability, "a run of `re` steps has unequal counts")
                .label(first.span, format!("`cnt` is {}", earlier.count))
                .label(second.span, format!("`cnt` is {}", later.count))
                .help(
                    "MSCCL and RCCL merge the run and use the last count for all of it; \
                     `hasdep=\"1\"` on the first step keeps them apart",
                )
        });
    }
}
