//! Shares a GPU's blocks among the queues of one launch of the exchange kernel.

use super::uneven::{SHORT_BYTES, THREAD_BYTES};
use crate::operation::PerCall;
use msccl_kernels::records::*;
use msccl_wiring::{Budget, overlapping_blocks};

#[derive(Clone, Copy, Default)]
struct Demand {
    least_blocks: u32,
    /// What any number of blocks could share.
    shared_bytes: u64,
    is_staged: bool,
}

/// Turns the queues' numbers into their blocks, and sorts the messages by those. Gives the grid,
/// in which block 0 has no queue if the launch `greets`.
///
/// A queue that may use the FIFOs needs a block for each. Those that copy in place get the other
/// blocks by their bytes, so that one huge message is not left to the few of an even share.
pub(super) fn deal_blocks(
    messages: &mut [Message],
    budget: &Budget,
    (fifos, eager_bytes): (u32, u32),
    greets: bool,
) -> (u32, u32) {
    messages.sort_by_key(|it| it.queue);
    let demand = |queue: &[Message]| {
        let mut demand = Demand { least_blocks: 1, ..Demand::default() };
        for it in queue.iter().filter(|it| it.far != 0 || it.bytes > eager_bytes.into()) {
            let is_staged = it.far != 0 || (it.kind == MESSAGE_SEND && it.offer == 0);
            if is_staged || it.kind == MESSAGE_RECEIVE {
                demand.least_blocks = fifos;
            }
            if !is_staged && it.kind != MESSAGE_SEND {
                demand.shared_bytes += it.bytes;
            }
            demand.is_staged |= is_staged;
        }
        demand
    };
    let same_queue = |one: &Message, other: &Message| one.queue == other.queue;
    let demands: PerCall<_> = messages.chunk_by(same_queue).map(demand).collect();
    let shared: u64 = demands.iter().map(|it| it.shared_bytes).sum();
    let threads = if demands.iter().any(|it| it.is_staged) { MAX_THREADS } else { MAX_THREADS / 2 };
    // A send that only waits takes a place, but none of the threads that a call may use for data.
    let waiting = demands.iter().filter(|it| it.shared_bytes == 0 && !it.is_staged).count() as u32;
    let resident = budget.resident(threads);
    let room = if shared <= SHORT_BYTES { overlapping_blocks(threads, resident) } else { resident };
    let room = room.saturating_sub(greets.into());
    let spare = room.saturating_sub(demands.iter().map(|it| it.least_blocks).sum());
    let allowed = (budget.threads / threads).saturating_add(waiting);
    let spare = spare.min(allowed.saturating_sub(demands.iter().map(|it| it.least_blocks).sum()));

    let mut first = u16::from(greets);
    let lengths: PerCall<_> = messages.chunk_by(same_queue).map(<[_]>::len).collect();
    let mut messages = messages.iter_mut();
    for (demand, length) in demands.into_iter().zip(lengths) {
        let more = u64::from(spare) * demand.shared_bytes / shared.max(1);
        let useful = demand.shared_bytes.div_ceil(u64::from(threads) * THREAD_BYTES);
        let blocks =
            (u64::from(demand.least_blocks) + more).min(useful).min(MAX_QUEUE_BLOCKS.into());
        let blocks = (blocks as u32).max(demand.least_blocks) as u16;
        messages.by_ref().take(length).for_each(|it| (it.queue, it.blocks) = (first, blocks));
        first += blocks;
    }
    (first.into(), threads)
}
