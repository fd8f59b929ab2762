//! Narrows a file's size range to the sizes at which its target runs it to the end.
//!
//! Upstream packs as many chunks into a piece as fit, and a connection holds a fixed number of
//! pieces. So larger calls fit fewer chunks in flight, and a program that sends ahead of its
//! receives can hang from some size on. Once a piece holds one chunk, larger calls only repeat the
//! program tile by tile, which changes nothing.

use super::target::Fifo;
use super::{Document, Fault, Target};
use crate::{Code, Diagnostic, SizeRange, Verified};

/// The `maxBytes` that MSCCL assumes for a file without one.
const MSCCL_DEFAULT_BYTES: u64 = 128 << 20;

/// `proof` is that of the document's own text.
pub(super) fn safe_range(
    document: &Document,
    proof: &Verified,
    warnings: &mut Vec<Diagnostic>,
) -> Result<SizeRange, Fault> {
    let Document { target, header, .. } = document;
    let mut sizes = header.sizes;
    let fifo = target.fifo(header.protocol, header.shape.collective.kind());
    if let Some(fifo) = fifo
        && let Some(hang) = first_hang(document, proof, &fifo)
    {
        let cause = format!(
            "a {} connection of {target} holds {} pieces of {} bytes, and the program sends \
             further ahead than that",
            header.protocol, fifo.pieces, fifo.piece_bytes,
        );
        let advice = "send less before the matching receives, spread the chunks over more \
                      channels, or try another --protocol";
        let help = format!("{cause}; {advice}");
        if hang <= sizes.min.max(1) {
            let message = format!("{target} would hang on this schedule from its smallest size on");
            return Err(Diagnostic::error(Code::Deadlock, message).help(help).into());
        }
        sizes.max = Some(hang - 1);
        let message =
            format!("the file stops at {} bytes: above that, {target} would hang", hang - 1);
        warnings.push(Diagnostic::warning(Code::Portability, message).help(help));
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

/// The smallest size in the document's range at which the target hangs.
fn first_hang(document: &Document, proof: &Verified, fifo: &Fifo) -> Option<u64> {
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
        (occurs && !proof.ends_with_fifos(piece_chunks, fifo.pieces)).then_some(from)
    })
}
