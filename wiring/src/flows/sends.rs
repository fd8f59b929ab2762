//! Cuts a group's sends and receives into launches, and shares each launch's blocks or warps among its queues.
//!
//! A *queue* is the sends to one peer, or the receives from it. A send and a receive are of one *phase* if they
//! go equally far round the ring of ranks, and have equally many messages before them in their queues. Their
//! partners are then in the same phase on the peers. So ranks that take phases in order cannot deadlock,
//! however they cut them into launches.

use crate::budget::blocks_for_links;
use crate::{Budget, Grid, Processor};
use msccl_kernels::records::*;
use smallvec::SmallVec;

/// Teams are blocks if the queues have so many each. One queue of single warps can fill no more.
const BLOCKS_FOR_QUEUE: u32 = 4;
/// The gate has a thread for each message.
const FEWEST_THREADS: u32 = MAX_MESSAGES.next_power_of_two();
const _: () = assert!(MAX_QUEUE_TEAMS <= u8::MAX as u32, "a message counts its teams in a byte");

#[derive(Clone, Copy, Debug)]
pub struct SendGrid {
    pub grid: Grid,
    /// Whether each team is one warp, and not one block.
    pub by_warps: bool,
}

type Messages = SmallVec<[Message; 16]>;

fn queue_of(message: &Message) -> (u8, u16) {
    (message.kind, message.peer)
}

/// Calls `launch` for each launch in order, with its messages in the order of their queues, and its
/// grid. `offer` may first set the offers of those messages. `rank` is one of `ranks`.
pub fn plan_messages<E>(
    messages: &[Message],
    (rank, ranks): (usize, usize),
    (processor, rings): (Processor, &[SendRing]),
    mut offer: impl FnMut(&mut [Message]) -> Result<(), E>,
    mut launch: impl FnMut(Messages, SendGrid) -> Result<(), E>,
) -> Result<(), E> {
    // Each has its place in the group, and then in its queue.
    let mut numbered: SmallVec<[(usize, Message); 16]> =
        messages.iter().copied().enumerate().collect();
    numbered.sort_unstable_by_key(|(number, it)| (queue_of(it), *number));
    let Processor::Gpu(budget) = processor else {
        return launch(
            numbered.iter().map(|it| it.1).collect(),
            SendGrid { grid: Grid::CPU, by_warps: false },
        );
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
                && (taken + more.len() > MAX_MESSAGES as usize
                    || queues > budget.blocks * budget.widest() / budget.warp_lanes)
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
        let grid = deal_teams(&mut batch, &budget, rings);
        launch(batch, grid)?;
    }
    Ok(())
}

fn same_queue(one: &Message, other: &Message) -> bool {
    queue_of(one) == queue_of(other)
}

/// A send that is read in place only waits, and a store has no bytes to move.
fn moved(it: &Message) -> u64 {
    if it.flags & MESSAGE_IS_OFFERED == 0 && it.kind != MESSAGE_STORE { it.bytes } else { 0 }
}

fn moved_by(messages: &[Message]) -> u64 {
    messages.iter().map(moved).sum()
}

/// A warp for each piece, and one for the header. More warps than the ring has slots would only poll the same flags,
/// which in host memory slows all transfers down.
fn useful_warps(message: &Message, rings: &[SendRing]) -> u64 {
    let (SendRing { offsets, pieces, .. }, bytes) =
        (rings[usize::from(message.ring)], moved(message));
    let wanted = 1 + pieces.count(bytes);
    match message.flags & MESSAGE_USES_INBOX {
        0 => wanted,
        _ => wanted.min((offsets.slot_count >> pieces.growth(bytes)).into()),
    }
}

/// Each queue has a team, and a part of the others by its bytes, so that one huge message is not left to the
/// few of an even share.
fn deal_teams(messages: &mut [Message], budget: &Budget, rings: &[SendRing]) -> SendGrid {
    let useful_warps =
        |queue: &[Message]| queue.iter().map(|it| useful_warps(it, rings)).fold(1, u64::max);
    let (all_bytes, queues) = (moved_by(messages), messages.chunk_by(same_queue).count() as u32);
    let on_network = messages.iter().filter(|it| it.ring == SEND_RING_NETWORK).map(moved).sum();
    let widest_warps = budget.widest() / budget.warp_lanes;
    let busy = blocks_for_links(all_bytes, on_network).max(queues.div_ceil(widest_warps));
    let most_blocks = budget.blocks.min(busy);
    let by_warps = queues > 1 && queues * BLOCKS_FOR_QUEUE > most_blocks;

    let most_each = if by_warps { MAX_QUEUE_TEAMS.into() } else { u64::MAX };
    let wanted = || messages.chunk_by(same_queue).map(|it| useful_warps(it).min(most_each));
    let block_warps = match by_warps {
        true => wanted().sum::<u64>().div_ceil(most_blocks.into()),
        false => wanted().max().unwrap_or(1).div_ceil((most_blocks / queues).into()),
    };
    let block_warps = block_warps.min(widest_warps.into()).next_power_of_two() as u32;
    let threads = (block_warps * budget.warp_lanes).max(FEWEST_THREADS);
    let block_warps = threads / budget.warp_lanes;
    let (team_warps, teams_in_block) = if by_warps { (1, block_warps) } else { (block_warps, 1) };

    let (spare, mut first_team) = (most_blocks * teams_in_block - queues, 0);
    let are_all_met = by_warps && wanted().sum::<u64>() <= u64::from(spare + queues);
    for queue in messages.chunk_by_mut(same_queue) {
        let useful = useful_warps(queue).div_ceil(team_warps.into());
        let share = 1 + u64::from(spare) * moved_by(queue) / all_bytes.max(1);
        let teams =
            if are_all_met { useful } else { share.min(useful) }.min(MAX_QUEUE_TEAMS.into()) as u8;
        queue.iter_mut().for_each(|it| (it.first_team, it.teams) = (first_team, teams));
        first_team += u16::from(teams);
    }
    let workers = u32::from(first_team).div_ceil(teams_in_block);
    let is_gated = workers > 1 && is_worth_a_gate(messages, budget, rings);
    SendGrid { grid: Grid { workers, threads, is_gated }, by_warps }
}

/// A gate waits for some queue's partner, so the launch must be one that cannot end without any. The start of a
/// receive is not told across the network.
fn is_worth_a_gate(messages: &[Message], budget: &Budget, rings: &[SendRing]) -> bool {
    let bytes = |kind| messages.iter().filter(|it| it.kind == kind).map(|it| it.bytes).sum::<u64>();
    let needs_partner = |it: &Message| {
        let SendRing { offsets, pieces, .. } = rings[usize::from(it.ring)];
        let buffered = u64::from(offsets.slot_count) * u64::from(pieces.bytes);
        it.kind == MESSAGE_RECEIVE
            || (it.kind == MESSAGE_SEND
                && (it.flags & MESSAGE_IS_OFFERED != 0 || it.bytes > buffered))
    };
    let is_untold = |it: &Message| (it.kind, it.ring) == (MESSAGE_SEND, SEND_RING_NETWORK);
    bytes(MESSAGE_SEND).max(bytes(MESSAGE_RECEIVE)) + bytes(MESSAGE_COPY) >= budget.gated_bytes
        && messages.chunk_by(same_queue).any(|queue| needs_partner(&queue[0]))
        && !messages.iter().any(is_untold)
}
