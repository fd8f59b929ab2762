//! What the format has no attribute for: a root, and the sizes of a custom collective's buffers.

use super::gpu::Gpu;
use crate::{
    Buffer, Code, Collective, CollectiveKind, Custom, Operand, Placement, Program, Rank, Transfer,
    verify,
};
use std::sync::Arc;

/// Only the root has one of the two buffers, so it is the rank that uses that buffer, or else
/// declares it. Among equals it is the one that receives (or sends) least, since every other rank
/// must receive all its result (or send all its share). A wrong guess can only make the proof fail.
pub(super) fn root(kind: CollectiveKind, placements: &[Placement], gpus: &[Gpu]) -> Rank {
    use CollectiveKind::{Broadcast, Reduce, Scatter};
    if !kind.is_rooted() {
        return Rank(0);
    }
    let spreads = matches!(kind, Broadcast | Scatter);
    let roots_buffer = if spreads { Buffer::Input } else { Buffer::Output };
    let names_are_free = matches!(kind, Broadcast | Reduce) && placements == [Placement::InPlace];
    let uses_it = |transfer: &Transfer| {
        let mut operands = transfer.sources.iter().chain(&transfer.destinations);
        operands.any(|it| matches!(it, Operand::Chunks(slot) if slot.buffer == roots_buffer))
    };
    let traffic = |transfer: &Transfer| {
        let side = if spreads { &transfer.sources } else { &transfer.destinations };
        let links = side.iter().filter(|it| matches!(it, Operand::Link { .. })).count();
        links as u64 * u64::from(transfer.count)
    };
    let evidence_against = |gpu: &Gpu| {
        let steps = gpu.program.blocks.iter().flat_map(|block| &block.steps);
        let transfers = steps.flat_map(|step| &step.transfers);
        let unused = !names_are_free && !transfers.clone().any(uses_it);
        let undeclared = 0 == if spreads { gpu.input_chunks } else { gpu.output_chunks };
        (unused, undeclared, transfers.map(traffic).sum::<u64>())
    };
    Rank::new((0..gpus.len()).min_by_key(|&rank| evidence_against(&gpus[rank])).unwrap_or(0))
}

/// The larger buffer has `loop_chunks`, and the smaller is as large as some rank declares it.
pub(super) fn declared_sizes(loop_chunks: u32, gpus: &[Gpu]) -> Custom {
    let input = gpus.iter().map(|gpu| gpu.input_chunks).max().unwrap_or(0);
    let output = gpus.iter().map(|gpu| gpu.output_chunks).max().unwrap_or(0);
    let size = |own: u32, other: u32| if own >= other { loop_chunks } else { own.min(loop_chunks) };
    Custom {
        input_chunks: size(input, output),
        output_chunks: size(output, input),
        postcondition: None,
    }
}

/// In place, a step can reach past the smaller buffer under the larger one's name, and msccl-tools
/// declares the name that it does not use as empty. So `program`, which has two whole buffers, gets
/// the `declared` sizes only if its steps keep to them.
pub(super) fn narrow_in_place(program: &mut Program, declared: Custom) {
    let Custom { input_chunks, output_chunks, .. } = declared;
    if input_chunks == output_chunks || input_chunks.min(output_chunks) == 0 {
        return;
    }
    let writes_past_output = |transfer: &Transfer| {
        transfer.destinations.iter().any(|operand| match operand {
            Operand::Chunks(slot) if slot.buffer != Buffer::Scratch => {
                slot.offset + transfer.count > output_chunks
            }
            _ => false,
        })
    };
    if program.steps().flat_map(|(_, step)| &step.transfers).any(writes_past_output) {
        return;
    }
    let mut narrow = program.clone();
    narrow.header.shape.collective = Collective::Custom(Arc::new(declared));
    let collective = narrow.shape().collective.clone();
    let faults = verify(Arc::new(narrow), Placement::InPlace).err().unwrap_or_default();
    if faults.iter().all(|fault| fault.code != Code::Uninitialized) {
        program.header.shape.collective = collective;
    }
}
