//! What lowering refuses: chunks that do not exist or hold nothing yet, and plans past the limits.
//! The passes rely on these checks, and index their tables without any.

use super::chunk_map::Extents;
use super::instances::channels;
use super::{LowerOptions, Move};
use crate::{Assignment, Buffer, Code, Collective, Dataflow, Diagnostic, Header, Slot, limits};
use rustc_hash::FxHashSet;

/// Moves in one program, after the cut into instances. Each makes one or two steps.
const MOVES: u64 = 1 << 24;
/// Inputs named in a custom collective's postcondition, after the cut into instances.
const POSTCONDITION_TERMS: u64 = 1 << 26;
/// Faults reported at once.
const FAULTS: usize = 20;

/// Returns how many parts each chunk is cut in, so that every instance count divides it.
pub(super) fn check(dataflow: &Dataflow, options: &LowerOptions) -> Result<u32, Vec<Diagnostic>> {
    let header = &dataflow.header;
    at_most(header, "ranks", header.shape.ranks as u64, limits::RANKS as u64)?;
    if !(1..=limits::BLOCKS).contains(&options.block_budget) {
        let message = format!("the block budget must be from 1 to {}", limits::BLOCKS);
        return Err(vec![Diagnostic::error(Code::Limit, message)]);
    }
    let parts = parts(dataflow, options.instances).map_err(|fault| vec![*fault])?;
    buffers(header, |_| dataflow.scratch_chunks.into(), parts)?;
    each_line(dataflow, |assignment| malformed(dataflow, assignment))?;
    let accesses = dataflow.assignments.iter().map(|it| accesses(it.sources.len(), it.count));
    at_most(header, "chunk accesses", accesses.sum(), limits::CHUNK_ACCESSES)?;
    initialised(dataflow)?;
    Ok(parts)
}

/// Refuses moves that would be too many or too wide once each chunk is cut in `parts`.
pub(super) fn size(dataflow: &Dataflow, moves: &[Move], parts: u32) -> Result<(), Vec<Diagnostic>> {
    let header = &dataflow.header;
    let accesses: u64 = moves.iter().map(|it| accesses(it.sources.len(), it.count)).sum();
    at_most(header, "chunk accesses", accesses * u64::from(parts), limits::CHUNK_ACCESSES)?;
    let channels = u64::from(channels(moves)) * u64::from(parts);
    at_most(header, "channels", channels, u32::MAX.into())?;
    at_most(header, "moves", moves.iter().map(|it| u64::from(it.lane.instances)).sum(), MOVES)
}

fn accesses(sources: usize, count: u32) -> u64 {
    (sources as u64 + 1) * u64::from(count)
}

/// Refuses buffers, or a postcondition, that would be too large once each chunk is cut in `parts`.
pub(super) fn buffers(
    header: &Header,
    scratch_chunks: impl Fn(usize) -> u64,
    parts: u32,
) -> Result<(), Vec<Diagnostic>> {
    let shape = &header.shape;
    let sizes = shape.all_ranks().flat_map(|rank| {
        let (input, output) = (shape.input_chunks(rank), shape.output_chunks(rank));
        [input.into(), output.into(), scratch_chunks(rank.index())]
    });
    let sizes: Vec<u64> = sizes.map(|chunks| chunks * u64::from(parts)).collect();
    let largest = sizes.iter().copied().max().unwrap_or(0);
    at_most(header, "chunks in one buffer", largest, limits::CHUNKS.into())?;
    at_most(header, "chunks in all", sizes.iter().sum(), limits::TOTAL_CHUNKS)?;
    let Collective::Custom(custom) = &shape.collective else { return Ok(()) };
    let terms = custom.postcondition.iter().flatten().map(|(_, inputs)| inputs.len() as u64);
    let terms = terms.sum::<u64>() * u64::from(parts);
    at_most(header, "terms in its postcondition", terms, POSTCONDITION_TERMS)
}

pub(super) fn at_most(
    header: &Header,
    what: &str,
    needed: u64,
    limit: u64,
) -> Result<(), Vec<Diagnostic>> {
    if needed <= limit {
        return Ok(());
    }
    let message = format!("the plan needs {needed} {what}, and the limit is {limit}");
    let fault = Diagnostic::error(Code::Limit, message).label(header.span, "in this schedule");
    Err(vec![fault.help("use fewer ranks, chunks or instances")])
}

pub(super) fn no_instances() -> Diagnostic {
    Diagnostic::error(Code::Shape, "the number of instances must be at least 1")
}

pub(super) fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}

fn parts(dataflow: &Dataflow, instances: u16) -> Result<u32, Box<Diagnostic>> {
    if instances == 0 {
        return Err(Box::new(no_instances()));
    }
    let mut multiple = 1;
    for assignment in &dataflow.assignments {
        let Some(hint) = assignment.hints.instances.map(u32::from) else { continue };
        let here = |fault: Diagnostic| Box::new(fault.label(assignment.span, "with this hint"));
        if hint == 0 {
            return Err(here(no_instances()));
        }
        multiple *= hint / gcd(multiple, hint);
        let (parts, limit) = (u64::from(multiple) * u64::from(instances), u16::MAX);
        if parts > limit.into() {
            let message = format!("a chunk needs {parts} parts, and the limit is {limit}");
            let help = "use smaller instance counts, or counts that divide one another";
            return Err(here(Diagnostic::error(Code::Limit, message).help(help)));
        }
    }
    Ok(multiple * u32::from(instances))
}

/// Reports the first fault of each line, since a loop repeats its mistake many times.
fn each_line(
    dataflow: &Dataflow,
    mut find: impl FnMut(&Assignment) -> Option<Diagnostic>,
) -> Result<(), Vec<Diagnostic>> {
    let mut lines = FxHashSet::default();
    let found = dataflow.assignments.iter().filter_map(|assignment| {
        let fault = find(assignment).filter(|_| lines.insert(assignment.span))?;
        Some(fault.label(assignment.span, "in this assignment"))
    });
    let faults: Vec<_> = found.take(FAULTS).collect();
    if faults.is_empty() { Ok(()) } else { Err(faults) }
}

fn slots(assignment: &Assignment) -> impl Iterator<Item = Slot> {
    assignment.sources.iter().copied().chain([assignment.destination])
}

fn malformed(dataflow: &Dataflow, assignment: &Assignment) -> Option<Diagnostic> {
    if assignment.sources.is_empty() {
        return Some(Diagnostic::error(Code::Shape, "an assignment needs at least one source"));
    }
    let shape = &dataflow.header.shape;
    let message = slots(assignment).find_map(|slot| {
        let Slot { rank, buffer, offset } = slot;
        if rank.index() >= shape.ranks {
            return Some(format!("{slot} does not exist: there are {} ranks", shape.ranks));
        }
        let chunks = match buffer {
            Buffer::Input => shape.input_chunks(rank),
            Buffer::Output => shape.output_chunks(rank),
            Buffer::Scratch => dataflow.scratch_chunks,
        };
        (offset.saturating_add(assignment.count) > chunks).then(|| {
            let first = Slot { offset: offset.max(chunks), ..slot };
            format!("{first} does not exist: the {buffer} of rank {rank} has {chunks} chunks")
        })
    })?;
    Some(Diagnostic::error(Code::OutOfBounds, message))
}

/// The verifier would find these too, but not in dead code, nor where in-place aliasing happens to
/// put an input under the unwritten output.
fn initialised(dataflow: &Dataflow) -> Result<(), Vec<Diagnostic>> {
    let ranges = dataflow.assignments.iter().flat_map(|it| slots(it).map(|slot| (slot, it.count)));
    let extents = Extents::covering(ranges);
    let mut written = extents.map(false);
    each_line(dataflow, |assignment| {
        let mut sources = assignment.sources.iter().filter(|it| it.buffer != Buffer::Input);
        let empty = sources.find_map(|&source| {
            let chunk = written.get(source, assignment.count).iter().position(|&it| !it)?;
            Some(source.plus(chunk as u32))
        });
        written.get_mut(assignment.destination, assignment.count).fill(true);
        let message = format!("{} is read before anything is written to it", empty?);
        let help = "assignments are read in order: move the one that writes it earlier";
        Some(Diagnostic::error(Code::Uninitialized, message).help(help))
    })
}
