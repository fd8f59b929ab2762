//! Where one tile of a launch lies. The CPU back end and the proxy both take it from here.
//!
//! `cut_tile` and `link` in `kernels/device/interpreter.h` are the device's twin. The suite's runs
//! of that source on posed hosts hold the two together, since there the proxy forwards from these
//! addresses what the kernel has written at its own.

use crate::wired::UserChunk;
use msccl_kernels::records::{LL_LINE_PAYLOAD, Launch, STEP_BITS, Tiling};

/// The value of a progress word once `step` has ended in `round`, which counts a communicator's
/// tiles. It only ever grows, so no word needs clearing.
#[inline]
pub fn progress(round: u64, step: u32) -> u64 {
    (round << STEP_BITS) + u64::from(step) + 1
}

#[derive(Clone, Copy, Debug)]
pub struct Tile {
    /// Where it starts in every chunk.
    column: u64,
    bytes: u64,
    first_slot: u64,
    slot_bytes: u64,
    chunk_bytes: u64,
    segment_bytes: u64,
}

impl Tile {
    /// Tile `index` of `slice`.
    #[inline]
    pub fn cut(launch: &Launch, tiling: &Tiling, slice: u32, index: u32) -> Tile {
        let (slices, slice) = (u64::from(tiling.slices), u64::from(slice));
        let column = (u64::from(index) * slices + slice) * u64::from(tiling.tile_bytes);
        Tile {
            column,
            bytes: launch.chunk_bytes.saturating_sub(column).min(tiling.tile_bytes.into()),
            first_slot: (u64::from(index % u32::from(tiling.in_flight)) * slices + slice)
                * u64::from(tiling.slots),
            slot_bytes: tiling.slot_bytes.into(),
            chunk_bytes: launch.chunk_bytes,
            segment_bytes: launch.segment_bytes,
        }
    }

    /// How many tiles of `slice` start inside a chunk. The kernel runs no other.
    pub fn count(launch: &Launch, tiling: &Tiling, slice: u32) -> u32 {
        let all = launch.chunk_bytes.div_ceil(tiling.tile_bytes.into());
        all.saturating_sub(slice.into()).div_ceil(tiling.slices.into()) as u32
    }

    /// Where a progress word of `slice` lies among those of a half.
    pub fn word_offset(tiling: &Tiling, slice: u32, word: u32) -> u64 {
        (u64::from(slice) * u64::from(tiling.progress_words) + u64::from(word))
            * size_of::<u64>() as u64
    }

    /// Where a slot lies among those of its protocol in a half.
    #[inline]
    pub fn slot_offset(&self, slot: u32) -> u64 {
        (self.first_slot + u64::from(slot)) * self.slot_bytes
    }

    /// The lines of one chunk of an LL message. They span the whole tile, even where the chunk is cut short.
    pub fn ll_lines(&self) -> u64 {
        self.bytes.div_ceil(LL_LINE_PAYLOAD.into())
    }

    /// Where its part of a chunk starts in the chunk's buffer.
    #[inline]
    pub fn buffer_offset(&self, segment: u64, position: u32) -> u64 {
        segment * self.segment_bytes + self.in_segment(position)
    }

    /// Its bytes of the chunk at `position`, which the segment's end may cut short.
    #[inline]
    pub fn extent(&self, position: u32) -> u64 {
        self.segment_bytes.saturating_sub(self.in_segment(position)).min(self.bytes)
    }

    #[inline]
    fn in_segment(&self, position: u32) -> u64 {
        u64::from(position) * self.chunk_bytes + self.column
    }
}

impl UserChunk {
    /// Where the chunk ends in its buffer.
    pub fn end(self, launch: &Launch) -> u64 {
        let in_segment = (u64::from(self.position) + 1) * launch.chunk_bytes;
        u64::from(self.segment) * launch.segment_bytes + in_segment.min(launch.segment_bytes)
    }
}
