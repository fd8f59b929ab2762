//! An uneven all-to-all on made-up data.

use crate::image::{Image, Noise, Room};
use crate::{Calls, Findings, Rig};
use msccl_executor::{Algorithm, DataType, DeviceCounts, Operation, Result};
use std::ops::Range;

/// The rows that each rank sends to each: a list for each sender.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counts(pub Vec<Vec<usize>>);

impl Counts {
    pub fn of(ranks: usize, mut count: impl FnMut(usize, usize) -> usize) -> Counts {
        Counts((0..ranks).map(|from| (0..ranks).map(|to| count(from, to)).collect()).collect())
    }

    pub fn received(&self, rank: usize) -> Vec<usize> {
        self.0.iter().map(|sent| sent[rank]).collect()
    }

    pub fn most_sent(&self) -> usize {
        self.0.iter().map(|sent| sent.iter().sum()).max().unwrap_or(0)
    }

    pub fn most_received(&self) -> usize {
        (0..self.0.len()).map(|rank| self.received(rank).iter().sum()).max().unwrap_or(0)
    }

    pub fn total(&self) -> usize {
        self.0.iter().flatten().sum()
    }
}

/// One call, as all ranks make it. With counts on the device, one graph serves all that fit.
#[derive(Clone, Debug)]
pub struct ShareTrial {
    pub counts: Counts,
    pub algorithm: Option<Algorithm>,
    pub on_device: bool,
    pub dtype: DataType,
    pub row_elements: usize,
    pub input_rows: usize,
    pub capacity: usize,
    /// The sent shares lie in the input from the last rank's to the first's.
    pub reversed: bool,
    /// Elements by which the buffers are moved off their alignment.
    pub offset: usize,
}

struct Addresses {
    /// The lists are the counts and then the offsets.
    sent_lists: Range<usize>,
    input: Range<usize>,
    received_lists: Range<usize>,
    output: Range<usize>,
    ends: [usize; 2],
}

/// Where each share starts, if they follow each other.
fn packed(counts: &[usize], reversed: bool) -> Vec<usize> {
    let (mut before, total) = (0, counts.iter().sum::<usize>());
    let start = |&count| {
        before += count;
        if reversed { total - before } else { before - count }
    };
    counts.iter().map(start).collect()
}

impl ShareTrial {
    /// In elements of f32, with counts on the device, and buffers that just hold them.
    pub fn new(counts: Counts) -> Self {
        let (input_rows, capacity) = (counts.most_sent(), counts.most_received());
        let (algorithm, dtype) = (None, DataType::F32);
        ShareTrial {
            counts,
            algorithm,
            on_device: true,
            dtype,
            row_elements: 1,
            input_rows,
            capacity,
            reversed: false,
            offset: 0,
        }
    }

    fn row_bytes(&self) -> usize {
        self.row_elements * self.dtype.size()
    }

    fn places(&self) -> Addresses {
        let [(sent_lists, input, first), (received_lists, output, second)] =
            [self.input_rows, self.capacity].map(|rows| {
                let mut room = Room::new();
                let lists = room.take(16 * self.counts.0.len(), 0);
                (
                    lists,
                    room.take(rows * self.row_bytes(), self.offset * self.dtype.size()),
                    room.end,
                )
            });
        Addresses { sent_lists, input, received_lists, output, ends: [first, second] }
    }

    /// What a rig needs for it.
    pub fn bytes(&self) -> usize {
        let [first, second] = self.places().ends;
        first.max(second)
    }

    fn put_share(&self, image: &mut Image, at: usize, (from, to): (usize, usize), salt: u64) {
        let share = &mut image.0[at..][..self.counts.0[from][to] * self.row_bytes()];
        Noise::new([salt, from as u64, to as u64, 0]).fill(share);
    }

    /// Writes the counts and the data of `salt`, and poisons the output.
    pub fn fill(&self, rig: &Rig, salt: u64) -> Result<()> {
        let (rank, places) = (rig.comm.rank(), self.places());
        let (counts, mut image) = (&self.counts.0[rank], Image::poisoned(places.ends[0]));
        let offsets = packed(counts, self.reversed);
        image.put(places.sent_lists.start, &[&counts[..], &offsets].concat());
        for (peer, offset) in offsets.into_iter().enumerate() {
            self.put_share(
                &mut image,
                places.input.start + offset * self.row_bytes(),
                (rank, peer),
                salt,
            );
        }
        rig.buffers()[0].write(0, &image.0)?;
        rig.buffers()[1].write(0, &Image::poisoned(places.ends[1]).0)
    }

    pub fn operation(&self, rig: &Rig) -> Result<Operation> {
        let (rank, places, list_bytes) =
            (rig.comm.rank(), self.places(), 8 * self.counts.0.len() as u64);
        // A read of nothing at the end shows that the trial fits.
        rig.buffers()[0].read(self.bytes(), &mut [])?;
        let at = |buffer: usize, place: &Range<usize>| {
            rig.buffers()[buffer].address() + place.start as u64
        };
        let (input, output) = (at(0, &places.input), at(1, &places.output));
        let shares = |counts: &[usize], reversed| -> Vec<_> {
            let in_elements = |(offset, count): (usize, &usize)| {
                (offset * self.row_elements, count * self.row_elements)
            };
            packed(counts, reversed).into_iter().zip(counts).map(in_elements).collect()
        };
        let operation = if self.on_device {
            Operation::all_to_all_v_device(&DeviceCounts {
                input,
                input_rows: self.input_rows,
                sent_counts: at(0, &places.sent_lists),
                sent_offsets: self.reversed.then_some(at(0, &places.sent_lists) + list_bytes),
                output,
                capacity: self.capacity,
                received_counts: at(1, &places.received_lists),
                received_offsets: Some(at(1, &places.received_lists) + list_bytes),
                row_elements: self.row_elements,
                dtype: self.dtype,
            })
        } else {
            let (sent, received) = (
                shares(&self.counts.0[rank], self.reversed),
                shares(&self.counts.received(rank), false),
            );
            Operation::all_to_all_v(input, &sent, output, &received, self.dtype)
        };
        Ok(self.algorithm.iter().fold(operation, Operation::along))
    }

    /// The same shares as plain sends, and as receives. They are checked as with counts on the host.
    pub fn transfers(&self, rig: &Rig) -> Result<[Vec<Operation>; 2]> {
        let (rank, places) = (rig.comm.rank(), self.places());
        rig.buffers()[0].read(self.bytes(), &mut [])?;
        let sides = [
            (self.counts.0[rank].clone(), self.reversed, places.input.start),
            (self.counts.received(rank), false, places.output.start),
        ];
        Ok([0, 1].map(|side| {
            let ((counts, reversed, start), buffer) = (&sides[side], &rig.buffers()[side]);
            let transfer = |(peer, offset): (usize, usize)| {
                let at = buffer.address() + (start + offset * self.row_bytes()) as u64;
                let make = [Operation::send, Operation::receive][side];
                make(at, counts[peer] * self.row_elements, self.dtype, peer)
            };
            packed(counts, *reversed).into_iter().enumerate().map(transfer).collect()
        }))
    }

    pub fn calls<'a>(&self, rig: &'a Rig) -> Result<Calls<'a>> {
        Ok(Calls::one(rig, self.operation(rig)?))
    }

    /// Compares the whole output buffer, guards and all, with what a plain copy of each share gives.
    pub fn check(&self, rig: &Rig, salt: u64) -> Result<Findings> {
        let (rank, places) = (rig.comm.rank(), self.places());
        let (counts, mut image) = (self.counts.received(rank), Image::poisoned(places.ends[1]));
        let offsets = packed(&counts, false);
        if self.on_device {
            image.put(places.received_lists.start, &[&counts[..], &offsets].concat());
        }
        for (peer, offset) in offsets.into_iter().enumerate() {
            self.put_share(
                &mut image,
                places.output.start + offset * self.row_bytes(),
                (peer, rank),
                salt,
            );
        }
        let arrays = [("counts and offsets", &places.received_lists), ("output", &places.output)];
        let findings =
            image.compare(&rig.buffers()[1], (rank, self.dtype.size()), &arrays, 0..0)?;
        Ok(Findings {
            checked: (counts.iter().sum::<usize>() * self.row_elements) as u64,
            ..findings
        })
    }

    /// Whether a call that has failed kept within its output and its lists.
    pub fn kept_in_bounds(&self, rig: &Rig) -> Result<bool> {
        let places = self.places();
        let mut found = vec![0; places.ends[1]];
        rig.buffers()[1].read(0, &mut found)?;
        let is_inside = |at| places.output.contains(&at) || places.received_lists.contains(&at);
        Ok(found.into_iter().enumerate().all(|(at, byte)| byte == crate::POISON || is_inside(at)))
    }

    pub fn run_checked(&self, rig: &Rig, salt: u64) -> Result<Findings> {
        self.fill(rig, salt)?;
        self.calls(rig)?.run()?;
        self.check(rig, salt)
    }
}
