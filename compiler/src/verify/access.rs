//! The rules for memory that each step must keep by itself: it stays in bounds, leaves a peer's
//! scratch and an out-of-place call's input alone, and does not race with itself.

use super::memory::{Access, Cell, Memory};
use super::report::{Report, Site, counted};
use crate::{Buffer, Code, Diagnostic, Placement, Program, Span, StepRef};
use std::ops::Range;

pub(super) struct Findings {
    pub in_bounds: bool,
    pub writes_input: bool,
    /// Steps whose operands overlap, so that what they write is unknown.
    pub overlapping: Vec<StepRef>,
}

pub(super) fn check(program: &Program, memory: &Memory, report: &mut Report) -> Findings {
    // A collective that does not say what it computes may mean to leave a result in its input.
    let keep_input = memory.placement == Placement::OutOfPlace && super::states_result(program);
    let mut findings = Findings { in_bounds: true, writes_input: false, overlapping: Vec::new() };
    let mut ranges = Vec::new();
    for (at, step) in program.steps() {
        let site = || Site::step(at, step.span);
        ranges.clear();
        for access in Access::all(step) {
            let buffer = access.slot.buffer;
            if buffer == Buffer::Scratch && access.slot.rank != at.rank {
                findings.in_bounds = false;
                report
                    .add(("peer's scratch", None), site(), || peer_scratch(at, step.span, access));
            } else if let Some(range) = memory.range(access) {
                ranges.push((range, access));
                let writes_input = access.writes && buffer == Buffer::Input;
                findings.writes_input |= writes_input;
                if writes_input && keep_input {
                    report.add(("clobber", None), site(), || clobber(at, step.span, access));
                }
            } else {
                findings.in_bounds = false;
                let describe = || out_of_bounds(memory, at, step.span, access);
                report.add(("bounds", Some(buffer)), site(), describe);
            }
        }
        if let Some(pair) = find_overlap(&mut ranges) {
            findings.overlapping.push(at);
            report.add(("overlap", None), site(), || overlap(at, step.span, pair));
        }
    }
    findings
}

/// Two accesses of one step that conflict.
fn find_overlap(ranges: &mut Vec<(Range<Cell>, Access)>) -> Option<[Access; 2]> {
    ranges.sort_unstable_by_key(|(range, it)| (range.start, range.end, it.transfer, !it.writes));
    // A source that is its transfer's destination is allowed, and the write stands for both.
    ranges.dedup_by(|(range, it), (kept_range, kept)| {
        !it.writes && range == kept_range && it.transfer == kept.transfer
    });
    // The read and the write that reach furthest so far.
    let mut furthest: [Option<(Cell, Access)>; 2] = [None; 2];
    for (range, access) in ranges.iter() {
        let conflicts =
            |(end, other): &&(Cell, Access)| *end > range.start && (other.writes || access.writes);
        if let Some((_, other)) = furthest.iter().flatten().find(conflicts) {
            return Some([*other, *access]);
        }
        let own = &mut furthest[usize::from(access.writes)];
        if own.is_none_or(|(end, _)| end < range.end) {
            *own = Some((range.end, *access));
        }
    }
    None
}

fn out_of_bounds(memory: &Memory, at: StepRef, span: Span, access: Access) -> Diagnostic {
    let (rank, buffer) = (access.slot.rank, access.slot.buffer);
    let size = memory.buffer(rank, buffer).len();
    let help = match buffer {
        Buffer::Scratch => "declare more scratch chunks, or correct the offset or the count",
        _ if size == 0 => "a call passes this rank no such buffer; keep the data in scratch",
        _ => "the offset plus the count must not pass the buffer's size",
    };
    let message =
        format!("{at} {access}, but rank {rank}'s {buffer} has {}", counted(size, "chunk"));
    Diagnostic::error(Code::OutOfBounds, message).label(span, access.to_string()).help(help)
}

fn peer_scratch(at: StepRef, span: Span, access: Access) -> Diagnostic {
    Diagnostic::error(Code::OutOfBounds, format!("{at} {access}, which is another rank's scratch"))
        .label(span, access.to_string())
        .help("scratch is private to its rank; send a message, or use the peer's input or output")
}

fn clobber(at: StepRef, span: Span, access: Access) -> Diagnostic {
    let message = format!("{at} {access}, but an out-of-place call must leave its input intact");
    Diagnostic::error(Code::ClobberedInput, message)
        .label(span, access.to_string())
        .help("write to the output or to scratch, or serve in-place calls only")
}

fn overlap(at: StepRef, span: Span, [first, second]: [Access; 2]) -> Diagnostic {
    let mut help = "a step moves all its chunks at once, so a destination may be exactly one of \
                    its sources but overlap nothing else; split the step, or go through scratch"
        .to_owned();
    help.push_str(super::races::aliasing_note(first, second));
    let message = format!("{at} {first} and {second}, which overlap");
    let fault = Diagnostic::error(Code::Race, message).label(span, "races with itself").help(help);
    Diagnostic { steps: vec![at, at], ..fault }
}
