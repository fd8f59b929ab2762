//! Narrows a file's size range to the sizes at which its target runs it to the end.
//!
//! Upstream packs as many chunks into a piece as fit, and a connection holds a fixed number of
//! pieces. So larger calls fit fewer chunks in flight, and a program that sends ahead of its
//! receives can hang from some size on. Once a piece holds one chunk, larger calls only repeat the
//! program tile by tile, which changes nothing.

use super::target::Fifo;
use super::{Document, Fault, Target};
use crate::{Code, Diagnostic, Program, Role, SizeRange, Span, StepRef, Verified};

/// The `maxBytes` that MSCCL assumes for a file without one.
const MSCCL_DEFAULT_BYTES: u64 = 128 << 20;

/// `proof` is that of the document's own text, which spells `program`.
pub(super) fn safe_range(
    document: &Document,
    program: &Program,
    proof: &Verified,
    warnings: &mut Vec<Diagnostic>,
) -> Result<SizeRange, Fault> {
    let Document { target, header, .. } = document;
    let mut sizes = header.sizes;
    let fifo = target.fifo(header.protocol, header.shape.collective.kind());
    if let Some(fifo) = fifo
        && let Some((hang, piece_chunks)) = first_hang(document, proof, &fifo)
    {
        let explained = |fault| explain(fault, (document, program, proof), &fifo, piece_chunks);
        if hang <= sizes.min.max(1) {
            let message = format!("{target} would hang on this schedule from its smallest size on");
            return Err(explained(Diagnostic::error(Code::Deadlock, message)).into());
        }
        sizes.max = Some(hang - 1);
        let message =
            format!("the file stops at {} bytes: above that, {target} would hang", hang - 1);
        warnings.push(explained(Diagnostic::warning(Code::Portability, message)));
    }
    let has_scratch = document.gpus.iter().any(|gpu| gpu.scratch_chunks > 0);
    if *target == Target::Msccl && has_scratch && sizes.max.is_none() {
        let max = MSCCL_DEFAULT_BYTES.max(sizes.min.saturating_mul(2));
        sizes.max = Some(max);
        let message = format!("the file stops at {max} bytes: msccl needs an upper end");
        let help = "it allocates scratch for the largest size at start-up; state a size range";
        warnings.push(Diagnostic::warning(Code::Portability, message).help(help));
    }
    Ok(sizes)
}

/// Adds the connection that fills up, the lines at its two ends, and what to change.
fn explain(
    fault: Diagnostic,
    (document, program, proof): (&Document, &Program, &Verified),
    fifo: &Fifo,
    piece_chunks: u32,
) -> Diagnostic {
    let Some(jam) = proof.jam(piece_chunks, fifo.pieces) else { return fault };
    let block = |at: StepRef| &document.gpus[at.rank.index()].blocks[at.block.index()];
    let line = |element: StepRef, role: Role| -> Span {
        let at = StepRef { step: block(element).steps[element.step as usize].step, ..element };
        let step = program.step(at);
        let mut statements = (0..step.transfers.len()).flat_map(|it| program.statements(at, it));
        statements.find(|it| it.role == role).map_or(step.span, |it| program.accountable(&it))
    };
    let (from, to) = (jam.sender.rank, jam.receiver.rank);
    let channel = block(jam.sender).send.map(|it| it.channel).unwrap_or_default();
    let (send, stuck) = (line(jam.sender, Role::Sends), line(jam.stuck, Role::Sends));
    let (full, waiting) = (
        format!("rank {from} finds its connection to rank {to} full"),
        format!("rank {to} is held up here, and does not receive"),
    );
    let fault = match send == stuck {
        true => fault.label(send, format!("{full}, while {waiting}")),
        false => fault.label(send, full).label(stuck, waiting),
    };
    let (target, protocol) = (document.target, document.header.protocol);
    fault.help(format!(
        "the connection from rank {from} to rank {to} on channel {channel} holds {} pieces of {} bytes \
         ({protocol} on {target}), and rank {from} sends more than that before rank {to} receives\n\
         send fewer chunks ahead of their receives, or spread them over more connections with \
         --instances or `channel`; another --protocol has other pieces",
        fifo.pieces, fifo.piece_bytes,
    ))
}

/// The smallest size in the document's range at which the target hangs, and a piece's chunks there.
fn first_hang(document: &Document, proof: &Verified, fifo: &Fifo) -> Option<(u64, u32)> {
    let header = &document.header;
    let chunks = u64::from(header.shape.loop_chunks());
    let ops = document.gpus.iter().flat_map(|gpu| &gpu.blocks).flat_map(|block| &block.steps);
    let longest = ops.filter(|op| op.kind.sends()).map(|op| op.count).max()?;
    // The largest size at which a piece holds this many chunks.
    let largest = |piece_chunks: u32| fifo.piece_bytes / u64::from(piece_chunks) * chunks;
    (1..=longest).rev().find_map(|piece_chunks| {
        let from = if piece_chunks == longest { 0 } else { largest(piece_chunks + 1) + 1 };
        let from = from.max(header.sizes.min);
        let occurs =
            header.sizes.contains(from) && (piece_chunks == 1 || from <= largest(piece_chunks));
        (occurs && !proof.ends_with_fifos(piece_chunks, fifo.pieces))
            .then_some((from, piece_chunks))
    })
}
