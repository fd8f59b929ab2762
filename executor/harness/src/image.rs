//! What a rig's buffer should hold, for calls with many arrays: each array between guards.

use crate::{Findings, GUARD_BYTES, POISON};
use msccl_executor::{Buffer, Result};
use std::ops::Range;

/// Deals out a buffer's room.
pub(crate) struct Room {
    pub end: usize,
}

impl Room {
    pub fn new() -> Room {
        Room { end: GUARD_BYTES }
    }

    /// `skew` moves the array off its alignment.
    pub fn take(&mut self, bytes: usize, skew: usize) -> Range<usize> {
        let start = self.end + skew;
        self.end = (start + bytes).next_multiple_of(GUARD_BYTES) + GUARD_BYTES;
        start..start + bytes
    }
}

pub(crate) struct Image(pub Vec<u8>);

impl Image {
    pub fn poisoned(bytes: usize) -> Image {
        Image(vec![POISON; bytes])
    }

    pub fn put<T: bytemuck::Pod>(&mut self, at: usize, values: &[T]) {
        self.0[at..][..size_of_val(values)].copy_from_slice(bytemuck::cast_slice(values));
    }

    /// Compares the buffer with this, in units of `unit` bytes. `arrays` name the places of faults,
    /// and the bytes of `ignored` may be anything.
    pub fn compare(
        mut self,
        buffer: &Buffer,
        (rank, unit): (usize, usize),
        arrays: &[(&str, &Range<usize>)],
        ignored: Range<usize>,
    ) -> Result<Findings> {
        let mut found = vec![0; self.0.len()];
        buffer.read(0, &mut found)?;
        self.put(ignored.start, &found[ignored]);
        if found == self.0 {
            return Ok(Findings::default());
        }
        let units = found.chunks(unit).zip(self.0.chunks(unit));
        let first = found.iter().zip(&self.0).position(|(a, b)| a != b).unwrap_or(0);
        let first = match arrays.iter().find(|it| it.1.contains(&first)) {
            Some((name, array)) => format!(
                "byte {} of rank {rank}'s {name} is {:#04x}, not {:#04x}",
                first - array.start,
                found[first],
                self.0[first]
            ),
            None => format!("rank {rank} wrote outside its arrays"),
        };
        Ok(Findings {
            checked: 0,
            wrong: units.filter(|(a, b)| a != b).count() as u64,
            first: Some(first),
        })
    }
}

/// SplitMix64: the same numbers for the same seeds on every host.
pub(crate) struct Noise(u64);

impl Noise {
    pub fn new(seeds: [u64; 4]) -> Noise {
        Noise(seeds.into_iter().fold(0, |state, seed| Noise(state ^ seed).word()))
    }

    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.word() % limit as u64) as usize
    }

    /// From -1 to 1, with all of an f32's bits, so that a sum depends on its order.
    pub fn fraction(&mut self) -> f32 {
        self.word() as i32 as f32 / i32::MAX as f32
    }

    pub fn fill(&mut self, bytes: &mut [u8]) {
        let (words, rest) = bytes.as_chunks_mut::<8>();
        words.iter_mut().for_each(|it| *it = self.word().to_le_bytes());
        rest.copy_from_slice(&self.word().to_le_bytes()[..rest.len()]);
    }
}
