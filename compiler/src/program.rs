//! The thread-block program: what the verifier proves and the executors run.
//!
//! Blocks run side by side, and the steps of one block run in order. A step starts when the steps
//! that it waits for have ended and all its messages have arrived. It then does its transfers, in
//! no order, and its messages leave when it ends. A send never blocks.

use crate::{Attribution, Attributions, Channel, Placement, Rank, Shape, Span, StepRef};
use smallvec::SmallVec;
use std::fmt;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Buffer {
    Input,
    Output,
    Scratch,
}

impl fmt::Display for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Buffer::Input => "input",
            Buffer::Output => "output",
            Buffer::Scratch => "scratch",
        })
    }
}

/// The place of one chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot {
    pub rank: Rank,
    pub buffer: Buffer,
    pub offset: u32,
}

impl Slot {
    #[must_use]
    pub fn plus(self, chunks: u32) -> Slot {
        Slot { offset: self.offset + chunks, ..self }
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}][{}]", self.buffer, self.rank, self.offset)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Operand {
    /// Consecutive chunks from this slot on, on the step's own rank or on a peer.
    Chunks(Slot),
    /// The next message from `peer` as a source, or to `peer` as a destination. Messages of one
    /// connection match in order: by step, then transfer, then operand. A rank may be its own peer.
    Link { peer: Rank, channel: Channel },
}

/// Reduces the sources from left to right, chunk by chunk, and writes the result to every
/// destination. A destination may be exactly one of the sources, but may overlap no operand of the
/// step in any other way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transfer {
    pub sources: SmallVec<[Operand; 2]>,
    pub destinations: SmallVec<[Operand; 2]>,
    /// Chunks in each operand.
    pub count: u32,
    pub attribution: Attribution,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Step {
    /// Steps of any rank that must end before this one starts.
    pub waits: SmallVec<[StepRef; 2]>,
    /// None in a step that only waits; several only in optimised programs.
    pub transfers: SmallVec<[Transfer; 1]>,
    /// Where a fault of the step is shown. [`Program::statements`] has all that it stems from.
    pub span: Span,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Block {
    pub steps: Vec<Step>,
    pub span: Span,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RankProgram {
    pub scratch_chunks: u32,
    pub blocks: Vec<Block>,
    pub span: Span,
}

/// How a message's arrival is made known.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
)]
/// How a receiver learns that a message has arrived. These are NCCL's three protocols.
#[warn(missing_docs)]
pub enum Protocol {
    /// A flag beside every four bytes. It has the least latency, and half the bandwidth.
    Ll,
    /// A flag in every cache line. It needs links that deliver a line whole.
    Ll128,
    /// Plain data, then a fence and a flag. It has the full bandwidth, and the most latency.
    #[default]
    Simple,
}

#[warn(missing_docs)]
impl Protocol {
    /// Every protocol.
    pub const ALL: [Protocol; 3] = [Protocol::Ll, Protocol::Ll128, Protocol::Simple];

    /// The word for it in reports, such as `LL128`.
    pub fn name(self) -> &'static str {
        match self {
            Protocol::Ll => "LL",
            Protocol::Ll128 => "LL128",
            Protocol::Simple => "Simple",
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl std::str::FromStr for Protocol {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        Self::ALL
            .into_iter()
            .find(|protocol| protocol.name().eq_ignore_ascii_case(word))
            .ok_or_else(|| {
                format!("`{word}` is not a protocol; the protocols are LL, LL128, Simple")
            })
    }
}

/// The sizes that a schedule serves, in bytes of a rank's larger buffer. Both ends count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SizeRange {
    pub min: u64,
    pub max: Option<u64>,
}

impl SizeRange {
    pub fn contains(self, bytes: u64) -> bool {
        self.min <= bytes && self.max.is_none_or(|max| bytes <= max)
    }
}

/// What a schedule says about itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    pub name: String,
    pub shape: Shape,
    /// The chunks that the author cut a segment into, if instances have since split them or the
    /// optimiser has merged them. Their borders decide the order in which an element is summed.
    pub authored_chunks: Option<u32>,
    /// The author's preference.
    pub protocol: Protocol,
    pub sizes: SizeRange,
    /// The most blocks that the optimiser shares a rank's steps among, so that tiles pipeline.
    pub stages: u8,
    pub span: Span,
}

impl Header {
    /// The header of the same schedule in finer or coarser chunks.
    pub(crate) fn rechunked(&self, shape: Shape) -> Header {
        let authored = self.authored_chunks.unwrap_or(self.shape.segment_chunks);
        let authored_chunks = Some(authored).filter(|&it| it != shape.segment_chunks);
        Header { shape, authored_chunks, ..self.clone() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Program {
    pub header: Header,
    /// The placements that the program claims to serve.
    pub placements: Vec<Placement>,
    pub ranks: Vec<RankProgram>,
    pub attributions: Arc<Attributions>,
}

impl Program {
    pub fn shape(&self) -> &Shape {
        &self.header.shape
    }

    pub fn step(&self, at: StepRef) -> &Step {
        &self.ranks[at.rank.index()].blocks[at.block.index()].steps[at.step as usize]
    }

    /// Whether any rank reads or writes another's buffers, as in a plan of the direct form.
    pub fn touches_peers(&self) -> bool {
        self.steps().any(|(at, step)| {
            let mut operands =
                step.transfers.iter().flat_map(|it| it.sources.iter().chain(&it.destinations));
            operands.any(|it| matches!(it, Operand::Chunks(slot) if slot.rank != at.rank))
        })
    }

    /// Every step, by rank, then block, then position.
    pub fn steps(&self) -> impl Iterator<Item = (StepRef, &Step)> {
        self.ranks.iter().enumerate().flat_map(|(rank, program)| {
            program.blocks.iter().enumerate().flat_map(move |(block, body)| {
                let (rank, block) = (Rank::new(rank), crate::BlockId::new(block));
                (0..).zip(&body.steps).map(move |(step, it)| (StepRef { rank, block, step }, it))
            })
        })
    }
}
