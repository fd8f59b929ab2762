//! The author's view of a schedule: assignments to chunks, read from first to last.
//!
//! The reading is always that of an out-of-place call. Lowering for an in-place call keeps it,
//! whatever the aliasing.

use crate::{Header, Slot, Span};
use smallvec::SmallVec;

/// Wishes about where work runs. They never change the result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Hints {
    pub channel: Option<u16>,
    /// Work of one rank with the same number shares a block.
    pub block: Option<u16>,
    /// Cuts each chunk in this many parts, each with blocks and channels of its own.
    pub instances: Option<u16>,
}

/// `destination = sources[0] + sources[1] + ...` over `count` consecutive chunks.
///
/// All sources are read before the destination is written. Sources on other ranks travel to the
/// destination's rank, and are added there from left to right.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    pub destination: Slot,
    pub sources: SmallVec<[Slot; 2]>,
    pub count: u32,
    pub hints: Hints,
    pub span: Span,
}

/// The calls of procedures that made a run of assignments. The run ends where the next begins.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Calls {
    /// The index of the run's first assignment.
    pub first: usize,
    /// Outermost first, and none for assignments outside any procedure.
    pub spans: SmallVec<[Span; 2]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dataflow {
    pub header: Header,
    /// Chunks of scratch that each rank may name; lowering keeps only what it needs.
    pub scratch_chunks: u32,
    pub assignments: Vec<Assignment>,
    /// In order. It may be empty, since it only says which lines the work counts for.
    pub calls: Vec<Calls>,
}
