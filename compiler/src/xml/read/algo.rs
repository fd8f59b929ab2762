//! The `algo` element: which collective, in how many chunks, for which calls.

use super::ReadOptions;
use super::findings::{Fault, Findings};
use super::gpu::Gpu;
use super::infer;
use super::tags::{Element, Tag};
use crate::xml::UNBOUNDED_BYTES;
use crate::{
    Buffer, Code, Collective, CollectiveKind, Custom, Diagnostic, Header, Operand, Placement,
    Program, Protocol, Rank, RankProgram, Shape, SizeRange, Span, limits,
};
use std::sync::Arc;

pub(super) const ELEMENT: Element = Element {
    name: "algo",
    attributes: &[
        "name",
        "proto",
        "nchannels",
        "nchunksperloop",
        "ngpus",
        "coll",
        "inplace",
        "outofplace",
        "minBytes",
        "maxBytes",
        "root",
        // Shipped files have these, and they have no bearing on what a schedule computes.
        "nthreads",
        "maxcount",
        "nthreadblocks",
    ],
};

pub(super) struct Algo {
    pub ranks: usize,
    pub channels: Option<u64>,
    pub span: Span,
    name: String,
    kind: CollectiveKind,
    root: Option<Rank>,
    loop_chunks: u32,
    loop_chunks_span: Span,
    protocol: Protocol,
    placements: Vec<Placement>,
    sizes: SizeRange,
}

impl Algo {
    pub fn read(tag: &Tag<'_>, options: ReadOptions) -> Result<Self, Fault> {
        let ranks = positive(tag, "ngpus", limits::RANKS as u64)? as usize;
        let channels = tag.has("nchannels").then(|| tag.count("nchannels", u32::MAX.into()));
        let name = tag.has("name").then(|| tag.text("name")).transpose()?;
        Ok(Algo {
            ranks,
            channels: channels.transpose()?,
            span: tag.span,
            name: name.unwrap_or_default().into_owned(),
            kind: options.collective.map_or_else(|| kind(tag), Ok)?,
            root: stated_root(tag, options.root, ranks)?,
            loop_chunks: positive(tag, "nchunksperloop", limits::CHUNKS.into())? as u32,
            loop_chunks_span: tag.span_of("nchunksperloop"),
            protocol: tag.text("proto")?.parse().map_err(|cause: String| {
                Diagnostic::error(Code::Syntax, cause).label(tag.span_of("proto"), "here")
            })?,
            placements: placements(tag)?,
            sizes: sizes(tag)?,
        })
    }

    pub fn assemble(self, gpus: Vec<Gpu>, findings: &mut Findings) -> Result<Program, Fault> {
        let root = self.root.unwrap_or_else(|| infer::root(self.kind, &self.placements, &gpus));
        let declared = infer::declared_sizes(self.loop_chunks, &gpus);
        let shares_memory = self.placements.contains(&Placement::InPlace);
        let collective = Collective::standard(self.kind, root).unwrap_or_else(|| {
            let (input_chunks, output_chunks) = (self.loop_chunks, self.loop_chunks);
            let whole = Custom { input_chunks, output_chunks, postcondition: None };
            Collective::Custom(Arc::new(if shares_memory { whole } else { declared.clone() }))
        });
        let (segment_chunks, sizes) = self.chunking(&gpus)?;
        let shape = Shape { collective, ranks: self.ranks, segment_chunks };
        let in_place_only = self.placements == [Placement::InPlace];
        let ranks = shape.all_ranks().zip(gpus).map(|(rank, mut gpu)| {
            gpu.check_declared_sizes(rank, &shape, findings);
            if in_place_only {
                name_the_only_buffer(&mut gpu.program, rank, &shape.collective);
            }
            gpu.program
        });
        let ranks = ranks.collect();
        let Algo { name, protocol, span, placements, .. } = self;
        let mut program = Program {
            header: Header { name, shape, authored_chunks: None, stages: 1, protocol, sizes, span },
            placements,
            ranks,
            attributions: Default::default(),
        };
        if shares_memory && self.kind == CollectiveKind::Custom {
            infer::narrow_in_place(&mut program, declared);
        }
        Ok(program)
    }

    /// The chunks in a segment, and the size range in bytes of the larger buffer.
    fn chunking(&self, gpus: &[Gpu]) -> Result<(u32, SizeRange), Fault> {
        let (input, output) = self.kind.segments(self.ranks);
        let segments = input.max(output) as u32;
        // For these two, RCCL measures one rank's share while msccl-tools measures the root's
        // whole buffer. The declared sizes tell which is meant.
        let declared = gpus.iter().map(|gpu| gpu.input_chunks.max(gpu.output_chunks)).max();
        if matches!(self.kind, CollectiveKind::Gather | CollectiveKind::Scatter)
            && declared > Some(self.loop_chunks)
        {
            let whole = |share: u64| share.saturating_mul(segments.into());
            let sizes = SizeRange { min: whole(self.sizes.min), max: self.sizes.max.map(whole) };
            return Ok((self.loop_chunks, sizes));
        }
        if !self.loop_chunks.is_multiple_of(segments) {
            let message = format!(
                "`nchunksperloop`, {}, cannot be shared among {segments} ranks",
                self.loop_chunks
            );
            return Err(Diagnostic::error(Code::Shape, message)
                .label(self.loop_chunks_span, "not a multiple of `ngpus`")
                .help(format!("for {}, `nchunksperloop` counts every rank's share", self.kind))
                .into());
        }
        Ok((self.loop_chunks / segments, self.sizes))
    }
}

fn positive(tag: &Tag<'_>, name: &str, limit: u64) -> Result<u64, Fault> {
    match tag.count(name, limit)? {
        0 => Err(tag.error(Code::Shape, name, "must be at least 1").into()),
        value => Ok(value),
    }
}

fn kind(tag: &Tag<'_>) -> Result<CollectiveKind, Fault> {
    match &*tag.text("coll")? {
        // RCCL parses these names, but gives their files the buffers of a custom collective.
        "send" | "recv" | "alltoallv" => Ok(CollectiveKind::Custom),
        word => word.parse().map_err(|cause: String| {
            Diagnostic::error(Code::Syntax, cause).label(tag.span_of("coll"), "here").into()
        }),
    }
}

fn stated_root(tag: &Tag<'_>, given: Option<Rank>, ranks: usize) -> Result<Option<Rank>, Fault> {
    match given {
        Some(root) if root.index() >= ranks => {
            Err(Diagnostic::error(Code::Shape, format!("the root, {root}, is not a rank"))
                .label(tag.span_of("ngpus"), format!("the ranks are 0 to {}", ranks - 1))
                .into())
        }
        None if tag.has("root") => Ok(Some(Rank::new(tag.rank("root", ranks, Code::Shape)?))),
        _ => Ok(given),
    }
}

fn placements(tag: &Tag<'_>) -> Result<Vec<Placement>, Fault> {
    let in_place = tag.integer("inplace")? != 0;
    let out_of_place = tag.optional_integer("outofplace")?.map_or(!in_place, |flag| flag != 0);
    match (out_of_place, in_place) {
        (true, true) => Ok(Placement::ALL.to_vec()),
        (true, false) => Ok(vec![Placement::OutOfPlace]),
        (false, true) => Ok(vec![Placement::InPlace]),
        (false, false) => Err(tag
            .error(Code::Shape, "outofplace", "and `inplace=\"0\"` leave no call to serve")
            .help("set one of them, or both, to 1")
            .into()),
    }
}

fn sizes(tag: &Tag<'_>) -> Result<SizeRange, Fault> {
    let bytes = |name| if tag.has(name) { tag.count(name, u64::MAX) } else { Ok(0) };
    let min = bytes("minBytes")?;
    let max = Some(bytes("maxBytes")?).filter(|max| ![0, UNBOUNDED_BYTES].contains(max));
    if max.is_some_and(|max| max < min) {
        let fault = tag.error(Code::Shape, "maxBytes", format!("is below `minBytes`, {min}"));
        return Err(fault.help("no call could match; 0 means that there is no upper end").into());
    }
    Ok(SizeRange { min, max })
}

/// Away from the root, an in-place broadcast or reduce has one buffer that a file may call by
/// either name.
fn name_the_only_buffer(program: &mut RankProgram, rank: Rank, collective: &Collective) {
    let only = match *collective {
        Collective::Broadcast { root } if root != rank => Buffer::Output,
        Collective::Reduce { root } if root != rank => Buffer::Input,
        _ => return,
    };
    let steps = program.blocks.iter_mut().flat_map(|block| &mut block.steps);
    for transfer in steps.flat_map(|step| &mut step.transfers) {
        for operand in transfer.sources.iter_mut().chain(&mut transfer.destinations) {
            if let Operand::Chunks(slot) = operand
                && slot.buffer != Buffer::Scratch
            {
                slot.buffer = only;
            }
        }
    }
}
