//! Writes a proved program as MSCCL XML for one runtime.
//!
//! [`expand`] spells each transfer with the step types that the target runs, [`blocks`] adds the
//! dependencies in the one form that upstream reads correctly, and [`channels`] gives each block
//! one channel. The text is then read back and proved again, so nothing here is trusted, and that
//! proof decides at which [`sizes`] the target's fixed FIFOs would hang. If they would at
//! every size, a second attempt is made with the sends in blocks of their own ([`detach`]).

mod blocks;
mod channels;
mod detach;
mod expand;
mod fit;
mod print;
mod sizes;
mod target;

pub use target::Target;

use super::step_type::StepType;
use crate::self_copies::without_self_copies;
use crate::{
    Buffer, Channel, Code, CollectiveKind, Diagnostic, Header, Operand, Placement, Program, Rank,
    Schedule, Shape, Slot, Sources, Span, Verified, limits,
};

type Fault = Box<Diagnostic>;

/// The file as it will be printed.
struct Document {
    target: Target,
    header: Header,
    placements: Vec<Placement>,
    gpus: Vec<Gpu>,
}

struct Gpu {
    scratch_chunks: u32,
    blocks: Vec<Tb>,
    span: Span,
}

struct Tb {
    send: Option<Link>,
    receive: Option<Link>,
    channel: Channel,
    steps: Vec<Op>,
    span: Span,
}

/// One end of a connection of the program.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Link {
    peer: Rank,
    channel: Channel,
}

/// One `step` element.
#[derive(Clone, Copy)]
struct Op {
    kind: StepType,
    source: Option<Slot>,
    destination: Option<Slot>,
    count: u32,
    /// A block of the rank, and a position in it.
    dependency: Option<(usize, usize)>,
    publishes: bool,
    /// The position in the program's block of the step that it spells.
    step: u32,
}

impl Op {
    fn new(kind: StepType, source: Option<Slot>, destination: Option<Slot>, count: u32) -> Self {
        Op { kind, source, destination, count, dependency: None, publishes: false, step: 0 }
    }
}

/// Gives the XML for a schedule's proofs and the warnings about it, or says what the target cannot
/// take. Where one file cannot serve all of `proofs`, it serves the first, with a warning.
pub fn write(
    proofs: &[Verified],
    target: Target,
) -> Result<(String, Vec<Diagnostic>), Vec<Diagnostic>> {
    let mut warnings = Vec::new();
    let text = write_checked(proofs, target, &mut warnings).map_err(|fault| vec![*fault])?;
    Ok((text, warnings))
}

fn write_checked(
    proofs: &[Verified],
    target: Target,
    warnings: &mut Vec<Diagnostic>,
) -> Result<String, Fault> {
    let (program, placements) = choose(proofs, target, warnings)?;
    fit::check_collective(&program.header, &placements, target, warnings)?;
    let aliases = Aliases { shape: program.shape(), placements: &placements };
    let attempt = |program: &Program| {
        let mut warnings = Vec::new();
        convert(program, aliases, target, &mut warnings).map(|text| (text, warnings))
    };
    let (text, more_warnings) = match attempt(program) {
        Err(hang) if hang.code == Code::Deadlock => {
            attempt(&detach::detach_sends(program, aliases)).map_err(|_| hang)?
        }
        outcome => outcome?,
    };
    warnings.extend(more_warnings);
    Ok(text)
}

fn convert(
    program: &Program,
    aliases: Aliases<'_>,
    target: Target,
    warnings: &mut Vec<Diagnostic>,
) -> Result<String, Fault> {
    let ranks = program.shape().all_ranks().zip(&program.ranks);
    let gpus = ranks.map(|(rank, body)| blocks::gpu(rank, body, aliases, target));
    let gpus = gpus.collect::<Result<_, _>>()?;
    let placements = aliases.placements.to_vec();
    let mut document = Document { target, header: program.header.clone(), placements, gpus };
    fit::check_limits(&document)?;
    channels::assign(&mut document)?;

    let text = document.to_string();
    let proof = prove_text(&text, &document)?;
    let sizes = sizes::safe_range(&document, program, &proof, warnings)?;
    if sizes == document.header.sizes {
        return Ok(text);
    }
    document.header.sizes = sizes;
    let text = document.to_string();
    prove_text(&text, &document)?;
    Ok(text)
}

fn choose<'a>(
    proofs: &'a [Verified],
    target: Target,
    warnings: &mut Vec<Diagnostic>,
) -> Result<(&'a Program, Vec<Placement>), Fault> {
    let (first, others) =
        proofs.split_first().ok_or(Diagnostic::error(Code::Shape, "there is no program"))?;
    let cause = match others {
        [] => None,
        _ if target == Target::Msccl => Some("a file for msccl serves one placement"),
        _ if others.iter().all(|it| serves_as(first.program(), it)) => None,
        _ => Some("each placement has its own program"),
    };
    let Some(cause) = cause else {
        return Ok((first.program(), proofs.iter().map(Verified::placement).collect()));
    };
    let message = format!("the file serves {} calls only: {cause}", first.placement());
    let help = "choose with --in-place or --out-of-place, and write a file for each";
    warnings.push(Diagnostic::warning(Code::Portability, message).help(help));
    Ok((first.program(), vec![first.placement()]))
}

/// Whether a file with `program` is proved as `proof` in that proof's placement.
fn serves_as(program: &Program, proof: &Verified) -> bool {
    program.same_steps(proof.program())
        || proof.placement() == Placement::InPlace
            && without_self_copies(program).is_some_and(|it| it.same_steps(proof.program()))
}

/// Reads the text as any other file and proves it for each placement. Gives one of the proofs.
fn prove_text(text: &str, document: &Document) -> Result<Verified, Fault> {
    if text.len() as u64 > limits::FILE_BYTES {
        let message = format!("the XML would be past the limit of {} bytes", limits::FILE_BYTES);
        return Err(Diagnostic::error(Code::Limit, message).help("emit a JSON plan").into());
    }
    let unproved = |faults: Vec<Diagnostic>| {
        let cause = faults.first().map(ToString::to_string).unwrap_or_default();
        let message = format!("the XML for {} fails its own proof: {cause}", document.target);
        Box::new(Diagnostic::error(Code::Portability, message).help("emit a JSON plan"))
    };
    let collective = &document.header.shape.collective;
    // The spans are never shown, so the file needs no text.
    let file = Sources::default().add("", "");
    let (mut program, warnings) =
        super::read(text, file, super::ReadOptions::default()).map_err(unproved)?;
    if !warnings.is_empty() {
        return Err(unproved(warnings));
    }
    if !same_buffers(program.shape(), &document.header.shape) {
        return Err(unproved(vec![Diagnostic::error(
            Code::Shape,
            "it would be read with other buffers than the schedule has",
        )]));
    }
    // Only the postcondition can still differ.
    program.header.shape.collective = collective.clone();
    let schedule = Schedule::prove([program], Sources::default()).map_err(unproved)?;
    Ok(schedule.proofs()[0].clone())
}

fn same_buffers(one: &Shape, other: &Shape) -> bool {
    let outline = |it: &Shape| {
        let root = it.collective.root();
        let rank = root.unwrap_or_default();
        let chunks = [it.segment_chunks, it.input_chunks(rank), it.output_chunks(rank)];
        (it.collective.kind(), root, it.ranks, chunks)
    };
    outline(one) == outline(other)
}

/// Tells which names may stand for one memory, in the placements that the file serves.
#[derive(Clone, Copy)]
struct Aliases<'a> {
    shape: &'a Shape,
    placements: &'a [Placement],
}

impl Aliases<'_> {
    fn names(self, slots: [Slot; 2]) -> impl Iterator<Item = [Slot; 2]> {
        self.placements.iter().map(move |&it| slots.map(|slot| self.shape.canonical(it, slot)))
    }

    fn always_same(self, one: Slot, other: Slot) -> bool {
        self.names([one, other]).all(|[one, other]| one == other)
    }

    fn may_overlap(self, one: Slot, other: Slot, count: u32) -> bool {
        self.ranges_meet((one, count), (other, count))
    }

    fn ranges_meet(self, (one, chunks): (Slot, u32), (other, other_chunks): (Slot, u32)) -> bool {
        self.names([one, other]).any(|[one, other]| {
            one.buffer == other.buffer
                && one.offset < other.offset + other_chunks
                && other.offset < one.offset + chunks
        })
    }
}

/// How many of the units in which XML counts chunks and bytes make up the larger buffer. For gather
/// and scatter the unit is one rank's share.
fn units_per_buffer(shape: &Shape) -> u32 {
    let by_share = [CollectiveKind::Gather, CollectiveKind::Scatter];
    if by_share.contains(&shape.collective.kind()) { shape.ranks as u32 } else { 1 }
}

fn chunks_of(operand: &Operand) -> Option<Slot> {
    match *operand {
        Operand::Chunks(slot) => Some(slot),
        Operand::Link { .. } => None,
    }
}

fn scratch(rank: Rank, offset: u32) -> Slot {
    Slot { rank, buffer: Buffer::Scratch, offset }
}
