//! Removes the moves that the result does not need.
//!
//! Each rewrite keeps the final contents of every output. Writes to an input stay, so that the
//! verifier can report them.

use super::Move;
use super::chunk_map::{ChunkMap, Extents, MoveId};
use crate::attribution::{Recorder, Set};
use crate::{Buffer, Placement, Shape, Slot};

pub(super) fn simplify(
    moves: &mut Vec<Move>,
    shape: &Shape,
    placement: Placement,
    recorder: &mut Recorder,
) {
    let extents = Extents::of(moves);
    let inputs_are_constant = moves.iter().all(|it| it.destination.buffer != Buffer::Input);
    moves.retain(|it| it.local_copy() != Some(it.destination));
    // In place, a copy may be all that saves an input from being overwritten.
    if inputs_are_constant && placement == Placement::OutOfPlace {
        read_inputs_directly(moves, &extents, recorder);
    }
    drop_dead(moves, &extents);
    write_destinations_directly(moves, &extents, recorder);
    if inputs_are_constant && placement == Placement::InPlace {
        drop_aliased_copies(moves, &extents, shape);
    }
}

/// Turns a read of a rank's copy of its own input into a read of that input.
fn read_inputs_directly(moves: &mut [Move], extents: &Extents, recorder: &mut Recorder) {
    let copied_input = |it: &Move| it.local_copy().filter(|source| source.buffer == Buffer::Input);
    if !moves.iter().any(|it| copied_input(it).is_some()) {
        return;
    }
    // For each chunk that holds a copy of an input: the input's offset, and who copied it.
    let mut origins = extents.map(None::<(u32, Set)>);
    for it in moves {
        for source in &mut it.sources {
            let origins = origins.get(*source, it.count);
            if let Some((offset, _)) = origins[0]
                && origins
                    .iter()
                    .zip(offset..)
                    .all(|(origin, next)| origin.is_some_and(|it| it.0 == next))
            {
                *source = Slot { buffer: Buffer::Input, offset, ..*source };
                origins
                    .iter()
                    .flatten()
                    .for_each(|origin| recorder.add(&mut it.absorbed, origin.1));
            }
        }
        let input = copied_input(it).map(|input| (input.offset, it.all_statements(recorder)));
        for (origin, chunk) in origins.get_mut(it.destination, it.count).iter_mut().zip(0..) {
            *origin = input.map(|(offset, statements)| (offset + chunk, statements));
        }
    }
}

fn drop_dead(moves: &mut Vec<Move>, extents: &Extents) {
    // What the moves after this one do first to each chunk.
    #[derive(Clone, Copy, PartialEq)]
    enum Next {
        Nothing,
        Read,
        Write,
    }
    let mut next = extents.map(Next::Nothing);
    for it in moves.iter_mut().rev() {
        let chunks = next.get_mut(it.destination, it.count);
        let is_live = match it.destination.buffer {
            Buffer::Input => true,
            Buffer::Output => chunks.iter().any(|&next| next != Next::Write),
            Buffer::Scratch => chunks.contains(&Next::Read),
        };
        if !is_live {
            it.count = 0;
            continue;
        }
        chunks.fill(Next::Write);
        for &source in &it.sources {
            next.get_mut(source, it.count).fill(Next::Read);
        }
    }
    moves.retain(|it| it.count > 0);
}

/// Where scratch is written only to be copied to a fresh place on the same rank, writes there.
fn write_destinations_directly(moves: &mut Vec<Move>, extents: &Extents, recorder: &mut Recorder) {
    let copied_scratch = |it: &Move| {
        let source = it.local_copy()?;
        (source.buffer == Buffer::Scratch && it.destination.buffer != Buffer::Input)
            .then_some(source)
    };
    if !moves.iter().any(|it| copied_scratch(it).is_some()) {
        return;
    }
    let mut reads = chunk_reads(moves, &mut extents.map(None));
    let mut writers = extents.map(None::<MoveId>);
    for index in 0..moves.len() {
        let Move { destination, count, .. } = moves[index];
        let mut writer = index;
        if let Some(source) = copied_scratch(&moves[index])
            && writers.max(destination, count).is_none()
        {
            let runs = writers.get(source, count).chunk_by(|a, b| a == b);
            let runs = runs.filter_map(|run| Some((run[0]?.index(), run.len() as u32)));
            if runs.clone().all(|(run, len)| moves[run].count == len && reads[run] == len) {
                let copy = moves[index].all_statements(recorder);
                for (run, len) in runs {
                    recorder.add(&mut moves[run].absorbed, copy);
                    let place = &mut moves[run].destination;
                    *place = destination.plus(place.offset - source.offset);
                    // A sole writer takes the copy's place in full, so a chain of copies goes too.
                    if len == count {
                        (writer, reads[run]) = (run, reads[index]);
                    }
                }
                moves[index].count = 0;
            }
        }
        writers.get_mut(destination, count).fill(Some(MoveId::new(writer)));
    }
    moves.retain(|it| it.count > 0);
}

/// For each move, how many times a chunk of its result is read. Leaves each chunk's last writer.
pub(super) fn chunk_reads(moves: &[Move], writers: &mut ChunkMap<Option<MoveId>>) -> Vec<u32> {
    let mut reads = vec![0; moves.len()];
    for (index, it) in moves.iter().enumerate() {
        for &source in &it.sources {
            for writer in writers.get(source, it.count).iter().flatten() {
                reads[writer.index()] += 1;
            }
        }
        writers.get_mut(it.destination, it.count).fill(Some(MoveId::new(index)));
    }
    reads
}

/// Drops copies from an input to the output that is the same memory, if that is still untouched.
fn drop_aliased_copies(moves: &mut Vec<Move>, extents: &Extents, shape: &Shape) {
    let memory = |slot| shape.canonical(Placement::InPlace, slot);
    let mut written = extents.map(false);
    moves.retain(|it| {
        let chunks = written.get_mut(it.destination, it.count);
        let is_aliased = it.local_copy().is_some_and(|from| memory(from) == memory(it.destination));
        let is_needed = !is_aliased || chunks.contains(&true);
        if is_needed {
            chunks.fill(true);
        }
        is_needed
    });
}
