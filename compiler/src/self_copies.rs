//! Removes the copies that an in-place call turns into copies of a chunk onto itself.
//!
//! Generators write one program for both placements, and do not order such a copy with the steps
//! that read its chunk. It changes nothing, so it need not run, and then it cannot race.

use crate::{Buffer, Operand, Placement, Program, Shape, Slot, Transfer};

/// The in-place program without them, or `None` if there are none. Steps keep their numbers.
pub(crate) fn without_self_copies(program: &Program) -> Option<Program> {
    let shape = program.shape();
    let mut transfers = program.steps().flat_map(|(_, step)| &step.transfers);
    if !transfers.any(|it| is_self_copy(shape, it)) {
        return None;
    }
    let mut in_place = Program { placements: vec![Placement::InPlace], ..program.clone() };
    let blocks = in_place.ranks.iter_mut().flat_map(|rank| &mut rank.blocks);
    for step in blocks.flat_map(|block| &mut block.steps) {
        step.transfers.retain(|it| !is_self_copy(shape, it));
    }
    Some(in_place)
}

/// A copy that leaves its buffer stays, so that the verifier reports it.
fn is_self_copy(shape: &Shape, transfer: &Transfer) -> bool {
    let ([Operand::Chunks(from)], [Operand::Chunks(to)]) =
        (&transfer.sources[..], &transfer.destinations[..])
    else {
        return false;
    };
    let place = |slot: Slot| {
        let chunks = match slot.buffer {
            Buffer::Input => shape.input_chunks(slot.rank),
            Buffer::Output => shape.output_chunks(slot.rank),
            Buffer::Scratch => 0,
        };
        let fits = slot.rank.index() < shape.ranks
            && u64::from(slot.offset) + u64::from(transfer.count) <= u64::from(chunks);
        fits.then(|| shape.canonical(Placement::InPlace, slot))
    };
    transfer.count > 0 && place(*from).is_some() && place(*from) == place(*to)
}
