//! Follows the data through the moves, for what ragged chunks, averages and scaled sums must know.

use crate::wired::{Place, Values, Wired};
use msccl_compiler::{Buffer, Slot};

/// What a chunk of memory holds.
#[derive(Clone, Copy, Default)]
struct Value {
    position: u32,
    /// The inputs that it is the sum of. Zero if it holds nothing.
    terms: u16,
    written: bool,
}

pub(super) fn follow(wired: &mut Wired) {
    let Wired { variant, ranks, messages, .. } = wired;
    let (proof, shape) = (&variant.proofs()[0], variant.program().shape());
    let per_segment = shape.segment_chunks;

    // The cells of all inputs, outputs and scratch, and then those of the messages.
    let mut cells = 0;
    let mut take = |chunks: u32| {
        cells += chunks as usize;
        cells - chunks as usize
    };
    let sizes = shape.all_ranks().zip(&variant.program().ranks).map(|(rank, program)| {
        [shape.input_chunks(rank), shape.output_chunks(rank), program.scratch_chunks]
    });
    let buffers: Vec<[usize; 3]> = sizes.map(|sizes| sizes.map(&mut take)).collect();
    let first_cells: Vec<usize> = messages.iter().map(|it| take(it.chunks)).collect();
    let cell = |place: Place| match place {
        Place::Chunk(slot) => {
            let Slot { rank, buffer, offset } = shape.canonical(proof.placement(), slot);
            buffers[rank.index()][buffer as usize] + offset as usize
        }
        Place::Message { index, chunk } => first_cells[index as usize] + chunk as usize,
    };
    let mut memory = vec![Value::default(); cells];
    for rank in shape.all_ranks() {
        for offset in 0..shape.input_chunks(rank) {
            memory[cell(Place::Chunk(Slot { rank, buffer: Buffer::Input, offset }))] =
                Value { position: offset % per_segment, terms: 1, written: false };
        }
    }

    let mut keep_positions = true;
    for at in proof.order() {
        let rank = &mut ranks[at.rank.index()];
        for index in rank.blocks[at.block.index()].steps[at.step as usize].moves.clone() {
            let it = &mut rank.moves[index as usize];
            let (sources, destinations) =
                rank.operands[it.operand_range()].split_at_mut(it.sources as usize);
            let mut result = Value { terms: 0, written: true, ..memory[cell(sources[0].place)] };
            for source in sources {
                let term = memory[cell(source.place)];
                (source.fresh, source.summed) = (!term.written, term.terms > 1);
                keep_positions &= term.position == result.position;
                result.terms = result.terms.saturating_add(term.terms);
            }
            for destination in destinations {
                if let Place::Chunk(Slot {
                    buffer: Buffer::Input | Buffer::Output, offset, ..
                }) = destination.place
                {
                    keep_positions &= offset % per_segment == result.position;
                }
                memory[cell(destination.place)] = result;
            }
            it.position = result.position;
            it.completes_sum = it.sources > 1 && usize::from(result.terms) == shape.ranks;
        }
    }

    let mut values = Values { keep_positions, sums_complete: true, outputs_written: true };
    for rank in shape.all_ranks() {
        for offset in 0..shape.output_chunks(rank) {
            let output = memory[cell(Place::Chunk(Slot { rank, buffer: Buffer::Output, offset }))];
            if output.terms > 0 {
                values.sums_complete &= usize::from(output.terms) == shape.ranks;
                values.outputs_written &= output.written;
            }
        }
    }
    wired.values = values;
}
