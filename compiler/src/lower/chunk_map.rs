//! A flat table with one entry for each chunk that a list of moves can touch.

use super::Move;
use crate::{Buffer, Slot};
use std::ops::Range;

const BUFFERS: usize = 3;

/// Where each buffer of each rank starts in a table. Several tables can share one.
pub(super) struct Extents {
    starts: Vec<usize>,
}

fn row(slot: Slot) -> usize {
    slot.rank.index() * BUFFERS + slot.buffer as usize
}

impl Extents {
    pub fn of(moves: &[Move]) -> Self {
        Self::covering(moves.iter().flat_map(|it| it.slots().map(|slot| (slot, it.count))))
    }

    pub fn covering(ranges: impl Iterator<Item = (Slot, u32)>) -> Self {
        let mut starts = vec![0];
        ranges.for_each(|(slot, count)| {
            let next = row(slot) + 1;
            if starts.len() <= next {
                starts.resize((slot.rank.index() + 1) * BUFFERS + 1, 0);
            }
            starts[next] = starts[next].max((slot.offset + count) as usize);
        });
        for next in 1..starts.len() {
            starts[next] += starts[next - 1];
        }
        Extents { starts }
    }

    pub fn map<T: Clone>(&self, fill: T) -> ChunkMap<'_, T> {
        ChunkMap { starts: &self.starts, cells: vec![fill; self.starts[self.starts.len() - 1]] }
    }
}

pub(super) struct ChunkMap<'a, T> {
    starts: &'a [usize],
    cells: Vec<T>,
}

impl<T> ChunkMap<'_, T> {
    fn range(&self, slot: Slot, count: u32) -> Range<usize> {
        let start = self.starts[row(slot)] + slot.offset as usize;
        start..start + count as usize
    }

    pub fn get(&self, slot: Slot, count: u32) -> &[T] {
        &self.cells[self.range(slot, count)]
    }

    pub fn get_mut(&mut self, slot: Slot, count: u32) -> &mut [T] {
        let range = self.range(slot, count);
        &mut self.cells[range]
    }

    /// The entries of one buffer on all ranks.
    pub fn buffer(&self, buffer: Buffer) -> impl Iterator<Item = &T> {
        let rows = self.starts.windows(2).skip(buffer as usize).step_by(BUFFERS);
        rows.flat_map(|ends| &self.cells[ends[0]..ends[1]])
    }
}

impl<T: Copy + Ord + Default> ChunkMap<'_, T> {
    pub fn max(&self, slot: Slot, count: u32) -> T {
        self.get(slot, count).iter().copied().max().unwrap_or_default()
    }

    pub fn raise(&mut self, slot: Slot, count: u32, least: T) {
        for cell in self.get_mut(slot, count) {
            *cell = least.max(*cell);
        }
    }
}

/// A move's position in its list, in four bytes even as an `Option`. `None` sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct MoveId(std::num::NonZeroU32);

impl MoveId {
    pub fn new(index: usize) -> Self {
        MoveId(std::num::NonZeroU32::MIN.saturating_add(index as u32))
    }

    pub fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}
