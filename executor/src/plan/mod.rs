//! The encoded plan that every back end interprets, and how a call is cut to fit it.

mod arena;
mod encode;
mod geometry;
mod pages;
mod wiring;

pub(crate) use arena::ArenaLayout;
pub(crate) use geometry::{Budget, Chunking, THREAD_COUNTS, overlapping_blocks};

use crate::Address;
use msccl_compiler::{Protocol, Variant};
use msccl_kernels::records::{Entry, KIND_FLAGGED, KIND_PROGRESS, KIND_STAGING};
use std::sync::Arc;

/// A proved program as pages of entries, for all ranks. It holds no address yet.
pub(crate) struct Plan {
    pub variant: Arc<Variant>,
    pub protocol: Protocol,
    pub ranks: Vec<RankPlan>,
    /// The most that any rank needs of each: blocks, staging slots and progress words.
    pub blocks: u32,
    pub slots: u32,
    pub progress_words: u32,
    /// The most steps in any block, and the most moves in any step.
    pub steps: u32,
    pub width: u32,
    /// The most chunks that any rank reads and writes.
    pub operands: u32,
    /// The most entries in any page.
    pub page_entries: u32,
    /// Whether any step releases its writes to another rank.
    pub fences: bool,
    /// Whether data moves in several hops, which tiles can overlap.
    pub pipelines: bool,
    /// See [`msccl_compiler::Provenance`] for these three.
    pub keeps_positions: bool,
    pub sums_complete: bool,
    pub writes_every_output: bool,
    /// Equal for equal plans.
    pub fingerprint: u64,
}

/// Blocks of equal length, each of pages of equal length, so that a GPU block finds its first entry
/// without reading any.
pub(crate) struct RankPlan {
    pub entries: Vec<Entry>,
    pub blocks: u32,
    pub page_entries: u32,
}

/// An arena address before the arenas are known: a rank, and an offset into one of its regions.
pub(crate) fn unplaced(owner: usize, offset: u32) -> u64 {
    (owner as u64) << 32 | u64::from(offset)
}

impl Plan {
    /// `rank`'s entries, with the addresses at which it sees the arenas.
    pub fn place(&self, rank: usize, layout: &ArenaLayout, arenas: &[Address]) -> Vec<Entry> {
        let place = |entry: &Entry| {
            let region = match entry.kind {
                KIND_STAGING => layout.slots(Protocol::Simple).start,
                KIND_FLAGGED => layout.slots(self.protocol).start,
                KIND_PROGRESS => layout.progress.start,
                _ => return *entry,
            };
            let (owner, offset) = (entry.address >> 32, entry.address as u32);
            Entry { address: arenas[owner as usize] + region + u64::from(offset), ..*entry }
        };
        self.ranks[rank].entries.iter().map(place).collect()
    }
}
