//! Cuts a group's sends and receives into launches, and shares each launch's blocks among its queues.
//!
//! A *queue* is the sends to one peer, or the receives from it. A send and a receive are of one *phase* if they
//! go equally far round the ring of ranks, and have equally many messages before them in their queues. Their
//! partners are then in the same phase on the peers. So ranks that take phases in order cannot deadlock,
//! however they cut them into launches.

use crate::{Budget, Processor, overlapping_blocks};
use msccl_kernels::records::*;
use smallvec::SmallVec;

/// Up to this many bytes on a rank, a call is short enough to gain from starting beside the one before.
pub const SHORT_BYTES: u64 = 1 << 20;
const THREADS: u32 = MAX_THREADS / 2;

type Messages = SmallVec<[Message; 16]>;

fn queue_of(message: &Message) -> (u8, u16) {
    (message.kind, message.peer)
}

/// Calls `launch` for each launch in order, with its messages in the order of their queues, and its blocks and
/// threads. `offer` may first set the offers of those messages. `rank` is one of `ranks`.
pub fn plan_messages<E>(
    messages: &[Message],
    (rank, ranks): (usize, usize),
    (processor, rings): (Processor, &[SendRing]),
    mut offer: impl FnMut(&mut [Message]) -> Result<(), E>,
    mut launch: impl FnMut(Messages, (u32, u32)) -> Result<(), E>,
) -> Result<(), E> {
    // Each has its place in the group, and then in its queue.
    let mut numbered: SmallVec<[(usize, Message); 16]> =
        messages.iter().copied().enumerate().collect();
    numbered.sort_unstable_by_key(|(number, it)| (queue_of(it), *number));
    let Processor::Gpu(budget) = processor else {
        return launch(numbered.iter().map(|it| it.1).collect(), (1, THREADS));
    };
    for queue in numbered.chunk_by_mut(|a, b| queue_of(&a.1) == queue_of(&b.1)) {
        queue.iter_mut().enumerate().for_each(|(number, it)| it.0 = number);
    }
    let phase = |(number, it): &(usize, Message)| match it.kind {
        MESSAGE_RECEIVE => (*number, (rank + ranks - usize::from(it.peer)) % ranks),
        _ => (*number, (usize::from(it.peer) + ranks - rank) % ranks),
    };
    numbered.sort_unstable_by_key(phase);

    let mut rest = &mut numbered[..];
    while !rest.is_empty() {
        let (mut taken, mut queues) = (0, 0);
        for more in rest.chunk_by(|a, b| phase(a) == phase(b)) {
            let is_new = |it: &&(usize, Message)| {
                rest[..taken].iter().all(|old| queue_of(&old.1) != queue_of(&it.1))
            };
            queues += more.iter().filter(is_new).count() as u32;
            if taken > 0
                && (taken + more.len() > MAX_MESSAGES as usize || queues > budget.resident(THREADS))
            {
                break;
            }
            taken += more.len();
        }
        let batch;
        (batch, rest) = rest.split_at_mut(taken);
        batch.sort_unstable_by_key(|(number, it)| (queue_of(it), *number));
        let mut batch: Messages = batch.iter().map(|it| it.1).collect();
        offer(&mut batch)?;
        let blocks = deal_blocks(&mut batch, &budget, rings);
        launch(batch, (blocks, THREADS))?;
    }
    Ok(())
}

/// Each queue has a block, and a part of the others by its bytes, so that one huge message is not left to the
/// few of an even share. Gives the number of blocks.
fn deal_blocks(messages: &mut [Message], budget: &Budget, rings: &[SendRing]) -> u32 {
    let same_queue = |one: &Message, other: &Message| queue_of(one) == queue_of(other);
    // A send that is read in place only waits, and a store has no bytes to move.
    let moved = |it: &Message| if it.offer == 0 && it.kind != MESSAGE_STORE { it.bytes } else { 0 };
    let bytes_of = |queue: &[Message]| queue.iter().map(moved).sum::<u64>();
    let (all_bytes, queues) = (bytes_of(messages), messages.chunk_by(same_queue).count() as u32);
    let waiting = messages.chunk_by(same_queue).filter(|it| bytes_of(it) == 0).count() as u32;
    let resident = budget.resident(THREADS);
    let room =
        if all_bytes <= SHORT_BYTES { overlapping_blocks(THREADS, resident) } else { resident };
    let spare = room.min((budget.threads / THREADS).saturating_add(waiting)).saturating_sub(queues);

    let mut first_block = 0;
    for queue in messages.chunk_by_mut(same_queue) {
        let pieces =
            |it: &Message| moved(it).div_ceil(rings[usize::from(it.ring)].pieces.bytes.into());
        let useful = queue
            .iter()
            .map(pieces)
            .max()
            .unwrap_or(0)
            .div_ceil((THREADS / budget.warp_lanes).into());
        let share = 1 + u64::from(spare) * bytes_of(queue) / all_bytes.max(1);
        let blocks = share.min(useful).clamp(1, MAX_QUEUE_BLOCKS.into()) as u16;
        queue.iter_mut().for_each(|it| (it.first_block, it.blocks) = (first_block, blocks));
        first_block += blocks;
    }
    first_block.into()
}
