//! What each collective computes, and how its buffers are cut into chunks.

use crate::{Buffer, Rank, Slot};
use std::fmt;
use std::sync::Arc;

/// Whether a call's input and output share memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[warn(missing_docs)]
pub enum Placement {
    /// They are separate buffers.
    OutOfPlace,
    /// They are one buffer, or the smaller is the rank's own part of the larger, as in NCCL.
    InPlace,
}

#[warn(missing_docs)]
impl Placement {
    /// Both placements.
    pub const ALL: [Placement; 2] = [Placement::OutOfPlace, Placement::InPlace];
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Placement::OutOfPlace => "out-of-place",
            Placement::InPlace => "in-place",
        })
    }
}

/// A collective without its root or postcondition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[warn(missing_docs)]
pub enum CollectiveKind {
    /// Every rank gets the reduction of all ranks' inputs.
    AllReduce,
    /// Every rank gets all ranks' inputs, one after the other.
    AllGather,
    /// Each rank gets its own part of the reduction of all ranks' inputs.
    ReduceScatter,
    /// Each rank sends a different part of its input to each rank.
    AllToAll,
    /// Every rank gets the root's input.
    Broadcast,
    /// The root gets the reduction of all ranks' inputs.
    Reduce,
    /// The root gets all ranks' inputs, one after the other.
    Gather,
    /// Each rank gets its own part of the root's input.
    Scatter,
    /// A collective that the schedule's author defines.
    Custom,
}

#[warn(missing_docs)]
impl CollectiveKind {
    /// Every kind.
    pub const ALL: [Self; 9] = [
        Self::AllReduce,
        Self::AllGather,
        Self::ReduceScatter,
        Self::AllToAll,
        Self::Broadcast,
        Self::Reduce,
        Self::Gather,
        Self::Scatter,
        Self::Custom,
    ];

    /// The word for it in sources and on the command line, such as `allreduce`.
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "allreduce",
            Self::AllGather => "allgather",
            Self::ReduceScatter => "reducescatter",
            Self::AllToAll => "alltoall",
            Self::Broadcast => "broadcast",
            Self::Reduce => "reduce",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::Custom => "custom",
        }
    }

    /// Whether a call names a root.
    pub fn is_rooted(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    /// Whether a call names a reduce op.
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::Reduce | Self::Custom)
    }

    /// How many times a call's `count` the input and the output hold.
    pub fn segments(self, ranks: usize) -> (usize, usize) {
        match self {
            Self::AllReduce | Self::Broadcast | Self::Reduce | Self::Custom => (1, 1),
            Self::AllGather | Self::Gather => (1, ranks),
            Self::ReduceScatter | Self::Scatter => (ranks, 1),
            Self::AllToAll => (ranks, ranks),
        }
    }
}

impl fmt::Display for CollectiveKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl std::str::FromStr for CollectiveKind {
    type Err = String;

    /// Takes `reduce_scatter`, `all-reduce` and `AllToAll` too, since every tool has its spelling.
    fn from_str(word: &str) -> Result<Self, String> {
        let plain = word.replace(['_', '-'], "").to_ascii_lowercase();
        Self::ALL.into_iter().find(|kind| kind.name() == plain).ok_or_else(|| {
            let valid = Self::ALL.map(Self::name).join(", ");
            format!("`{word}` is not a collective; the collectives are {valid}")
        })
    }
}

/// A collective that the schedule itself defines.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Custom {
    pub input_chunks: u32,
    pub output_chunks: u32,
    /// Output chunks, each with the input chunks whose sum it must hold. `None` leaves the result
    /// unchecked.
    pub postcondition: Option<Vec<(Slot, Vec<Slot>)>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Broadcast { root: Rank },
    Reduce { root: Rank },
    Gather { root: Rank },
    Scatter { root: Rank },
    Custom(Arc<Custom>),
}

impl Collective {
    /// `None` for [`CollectiveKind::Custom`], which a kind and a root do not describe.
    pub fn standard(kind: CollectiveKind, root: Rank) -> Option<Self> {
        Some(match kind {
            CollectiveKind::AllReduce => Self::AllReduce,
            CollectiveKind::AllGather => Self::AllGather,
            CollectiveKind::ReduceScatter => Self::ReduceScatter,
            CollectiveKind::AllToAll => Self::AllToAll,
            CollectiveKind::Broadcast => Self::Broadcast { root },
            CollectiveKind::Reduce => Self::Reduce { root },
            CollectiveKind::Gather => Self::Gather { root },
            CollectiveKind::Scatter => Self::Scatter { root },
            CollectiveKind::Custom => return None,
        })
    }

    pub fn kind(&self) -> CollectiveKind {
        match self {
            Self::AllReduce => CollectiveKind::AllReduce,
            Self::AllGather => CollectiveKind::AllGather,
            Self::ReduceScatter => CollectiveKind::ReduceScatter,
            Self::AllToAll => CollectiveKind::AllToAll,
            Self::Broadcast { .. } => CollectiveKind::Broadcast,
            Self::Reduce { .. } => CollectiveKind::Reduce,
            Self::Gather { .. } => CollectiveKind::Gather,
            Self::Scatter { .. } => CollectiveKind::Scatter,
            Self::Custom(_) => CollectiveKind::Custom,
        }
    }

    pub fn root(&self) -> Option<Rank> {
        match *self {
            Self::Broadcast { root }
            | Self::Reduce { root }
            | Self::Gather { root }
            | Self::Scatter { root } => Some(root),
            _ => None,
        }
    }
}

/// A collective at one rank count and one chunking.
///
/// A *segment* is a call's `count` elements: the whole buffer of an all-reduce, one rank's share of
/// an all-gather, one peer's share of an all-to-all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    pub collective: Collective,
    pub ranks: usize,
    /// Chunks in one segment. For a custom collective, in the larger buffer.
    pub segment_chunks: u32,
}

impl Shape {
    pub fn all_ranks(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.ranks).map(Rank::new)
    }

    /// Chunks in the larger of input and output: MSCCL's `nchunksperloop`.
    pub fn loop_chunks(&self) -> u32 {
        let (input, output) = self.collective.kind().segments(self.ranks);
        self.segment_chunks.saturating_mul(input.max(output) as u32)
    }

    /// Zero where the caller passes no input, as on all but the root of a broadcast.
    pub fn input_chunks(&self, rank: Rank) -> u32 {
        match &self.collective {
            Collective::Custom(custom) => custom.input_chunks,
            Collective::Broadcast { root } | Collective::Scatter { root } if *root != rank => 0,
            other => self.segment_chunks.saturating_mul(other.kind().segments(self.ranks).0 as u32),
        }
    }

    /// Zero where the caller passes no output, as on all but the root of a reduce.
    pub fn output_chunks(&self, rank: Rank) -> u32 {
        match &self.collective {
            Collective::Custom(custom) => custom.output_chunks,
            Collective::Reduce { root } | Collective::Gather { root } if *root != rank => 0,
            other => self.segment_chunks.saturating_mul(other.kind().segments(self.ranks).1 as u32),
        }
    }

    /// The one name of the memory at `slot`. In place, the smaller of a rank's two buffers is a
    /// window of the larger; of two equal ones, the input is a window of the output.
    pub fn canonical(&self, placement: Placement, slot: Slot) -> Slot {
        if placement == Placement::OutOfPlace || slot.buffer == Buffer::Scratch {
            return slot;
        }
        let (input, output) = (self.input_chunks(slot.rank), self.output_chunks(slot.rank));
        let buffer = if input > output { Buffer::Input } else { Buffer::Output };
        if slot.buffer == buffer {
            return slot;
        }
        let (input_segments, output_segments) = self.collective.kind().segments(self.ranks);
        let own_segment = if input_segments == output_segments { 0 } else { slot.rank.0 };
        Slot { buffer, ..slot }.plus(u32::from(own_segment) * self.segment_chunks)
    }

    /// The input chunks, in rank order, whose sum a standard collective leaves in chunk `chunk` of
    /// `rank`'s output. A custom collective has its own [`Custom::postcondition`], and none here.
    pub fn contributions(&self, rank: Rank, chunk: u32) -> impl Iterator<Item = Slot> + use<> {
        let (segment, position) = (chunk / self.segment_chunks, chunk % self.segment_chunks);
        let own_share = u32::from(rank.0) * self.segment_chunks + position;
        let only = |rank: usize| rank..rank + 1;
        let (ranks, offset) = match self.collective {
            Collective::AllReduce | Collective::Reduce { .. } => (0..self.ranks, position),
            Collective::ReduceScatter => (0..self.ranks, own_share),
            Collective::AllGather | Collective::Gather { .. } => (only(segment as usize), position),
            Collective::AllToAll => (only(segment as usize), own_share),
            Collective::Broadcast { root } => (only(root.index()), position),
            Collective::Scatter { root } => (only(root.index()), own_share),
            Collective::Custom(_) => (0..0, 0),
        };
        ranks.map(move |rank| Slot { rank: Rank::new(rank), buffer: Buffer::Input, offset })
    }
}
