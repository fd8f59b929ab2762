//! Numbers every chunk of every rank, so that two names for the same memory get the same *cell*.

use crate::{Buffer, Operand, Placement, Program, Rank, Slot, Step};
use std::fmt;
use std::ops::Range;

const BUFFERS: [Buffer; 3] = [Buffer::Input, Buffer::Output, Buffer::Scratch];

pub(super) type Cell = u32;

pub(super) struct Memory {
    pub placement: Placement,
    /// By rank and buffer. In place, one of input and output lies within the other.
    buffers: Vec<[Range<Cell>; 3]>,
    cells: u32,
}

impl Memory {
    pub fn new(program: &Program, placement: Placement) -> Self {
        let shape = program.shape();
        let mut cells = 0;
        let lay_out = |(rank, body): (Rank, &crate::RankProgram)| {
            let sizes = [shape.input_chunks(rank), shape.output_chunks(rank), body.scratch_chunks];
            let starts = [cells, cells + sizes[0], cells + sizes[0] + sizes[1]];
            cells = starts[2] + sizes[2];
            BUFFERS.map(|buffer| {
                let size = sizes[buffer as usize];
                let home = shape.canonical(placement, Slot { rank, buffer, offset: 0 });
                let start = starts[home.buffer as usize] + if size == 0 { 0 } else { home.offset };
                start..start + size
            })
        };
        let buffers = shape.all_ranks().zip(&program.ranks).map(lay_out).collect();
        Memory { placement, buffers, cells }
    }

    pub fn cells(&self) -> usize {
        self.cells as usize
    }

    pub fn buffer(&self, rank: Rank, buffer: Buffer) -> &Range<Cell> {
        &self.buffers[rank.index()][buffer as usize]
    }

    /// For a slot that is in bounds.
    pub fn cell(&self, slot: Slot) -> Cell {
        self.buffer(slot.rank, slot.buffer).start + slot.offset
    }

    /// `None` if the access leaves its buffer.
    pub fn range(&self, access: Access) -> Option<Range<Cell>> {
        let Access { slot, count, .. } = access;
        let end = u64::from(slot.offset) + u64::from(count);
        let fits = end <= self.buffer(slot.rank, slot.buffer).len() as u64;
        fits.then(|| self.cell(slot)..self.cell(slot) + count)
    }

    /// `access`, cut down to `cell` if it includes that.
    pub fn narrow(&self, access: Access, cell: Cell) -> Option<Access> {
        let cells = self.range(access).filter(|cells| cells.contains(&cell))?;
        Some(Access { slot: access.slot.plus(cell - cells.start), count: 1, ..access })
    }

    /// The input chunk that a call puts in `cell`, for a cell that gets one.
    pub fn input_at(&self, cell: Cell) -> Slot {
        let rank = Rank::new(self.buffers.partition_point(|[.., scratch]| scratch.end <= cell));
        Slot { rank, buffer: Buffer::Input, offset: cell - self.buffer(rank, Buffer::Input).start }
    }
}

/// One operand in memory, under the name that its step gives it.
#[derive(Clone, Copy)]
pub(super) struct Access {
    pub slot: Slot,
    pub count: u32,
    pub writes: bool,
    /// The transfer's position in the step.
    pub transfer: usize,
}

impl Access {
    /// Each transfer's reads, then its writes.
    pub fn all(step: &Step) -> impl Iterator<Item = Access> {
        step.transfers.iter().enumerate().flat_map(|(transfer, it)| {
            let reads = it.sources.iter().map(|operand| (operand, false));
            let writes = it.destinations.iter().map(|operand| (operand, true));
            reads.chain(writes).filter_map(move |(operand, writes)| match *operand {
                Operand::Chunks(slot) => Some(Access { slot, count: it.count, writes, transfer }),
                Operand::Link { .. } => None,
            })
        })
    }
}

/// `reads input[0][2]`, or `writes output[1][0..4]`.
impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = if self.writes { "writes" } else { "reads" };
        let Slot { rank, buffer, offset } = self.slot;
        match u64::from(self.count) {
            1 => write!(f, "{verb} {}", self.slot),
            count => write!(f, "{verb} {buffer}[{rank}][{offset}..{}]", u64::from(offset) + count),
        }
    }
}
