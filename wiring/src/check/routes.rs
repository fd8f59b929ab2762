//! The proxy forwards every signal that crosses the network, and each chunk once, ahead of a signal
//! that its sender gives after writing it. An LL chunk needs no signal, and leaves at the step that writes it.

use super::{Verdict, each_rank, refuse, require, steps_of};
use crate::wired::{Batch, Forwarded, Place, Scope, Signal, Wired, WiredRank, Word};
use msccl_compiler::{BlockId, Protocol, Rank};

/// Gives for each message the step of its sender whose signal says that all of it has arrived.
pub(super) fn check(wired: &Wired) -> Verdict<Vec<u32>> {
    let mut announced: Vec<u32> = wired.messages.iter().map(|it| it.from.at.step).collect();
    for (rank, body) in each_rank(wired) {
        check_signals(wired, rank, body)?;
        check_chunks(wired, rank, body, &mut announced)?;
    }
    Ok(announced)
}

/// A route's batches are the signals to its word, so the proxy misses none and awaits no other.
fn check_signals(wired: &Wired, rank: Rank, body: &WiredRank) -> Verdict {
    let mut batches: Vec<_> = body.routes.iter().map(|route| route.batches.iter()).collect();
    let mut follow = |signal: &Signal, credit: bool, step: u32, release: Scope| {
        require!(signal.rank.index() < wired.ranks.len(), Flag, "rank {rank} signals no rank");
        if wired.paths.between(rank, signal.rank).is_network() {
            let route = body.routes.get(signal.word as usize);
            let route = route.filter(|it| (it.peer, it.credit) == (signal.rank, credit));
            let batch = route.and_then(|_| batches[signal.word as usize].next());
            let Some(batch) = batch.filter(|it| it.step == step) else {
                refuse!(Route, "rank {rank} does not forward a signal to rank {}", signal.rank)
            };
            let seen = release == Scope::System || batch.chunks.is_empty();
            require!(
                seen,
                Fence,
                "step {step} of rank {rank} does not release its writes to the proxy"
            );
        }
        Ok(())
    };
    for (at, step) in steps_of(rank, body) {
        step.signals.iter().try_for_each(|it| follow(it, false, at.step, step.release))?;
    }
    for credit in body.blocks.iter().flat_map(|block| &block.credits) {
        follow(credit, true, 0, Scope::None)?;
    }
    let all_given = batches.iter().all(|rest| rest.len() == 0);
    require!(all_given, Route, "the proxy of rank {rank} awaits a signal that is never given");

    // Two routes to one word could overtake each other.
    let mut words: Vec<_> = body.routes.iter().map(|it| (it.peer, it.word)).collect();
    words.sort_unstable();
    require!(
        words.windows(2).all(|it| it[0] != it[1]),
        Route,
        "rank {rank} has two routes to a word"
    );
    Ok(())
}

/// What tells the proxy that a batch is due.
#[derive(Clone, Copy)]
enum Trigger {
    /// The signal for this word of the peer.
    Signal(u32),
    /// The flags in the lines that this block writes.
    Lines(BlockId),
}

fn check_chunks(wired: &Wired, rank: Rank, body: &WiredRank, announced: &mut [u32]) -> Verdict {
    for route in &body.line_routes {
        // Waiting for a later step's lines first could hold up the very message that leads to them.
        let is_in_order = route.batches.is_sorted_by(|a, b| a.step < b.step);
        let has_lines =
            !route.batches.is_empty() && route.batches.iter().all(|it| !it.chunks.is_empty());
        require!(is_in_order && has_lines, Route, "rank {rank} awaits lines out of order, or none");
    }
    let by_signal = body.routes.iter().map(|it| (it.peer, Trigger::Signal(it.word), &it.batches));
    let by_lines =
        body.line_routes.iter().map(|it| (it.peer, Trigger::Lines(it.block), &it.batches));
    let mut carried: Vec<Option<(Rank, Trigger, &Batch, &Forwarded)>> = Vec::new();
    for (peer, trigger, batches) in by_signal.chain(by_lines) {
        for batch in batches {
            // The proxy joins neighbours into one send, with whatever lies between them.
            let ascends = batch.chunks.windows(2).all(|it| {
                it[0].outbox_slot.checked_add(1) == Some(it[1].outbox_slot)
                    && it[0].inbox_slot < it[1].inbox_slot
            });
            require!(ascends, Route, "rank {rank} forwards slots out of order");
            for chunk in &batch.chunks {
                let slot = chunk.outbox_slot as usize;
                require!(
                    slot < wired.footprint.slots as usize,
                    Route,
                    "rank {rank} forwards no slot"
                );
                carried.resize(carried.len().max(slot + 1), None);
                let once = carried[slot].replace((peer, trigger, batch, chunk)).is_none();
                require!(once, Route, "rank {rank} forwards slot {slot} twice");
            }
        }
    }
    for (at, step) in steps_of(rank, body) {
        let own_word = Word { rank, block: at.block, credit: false };
        for it in body.moves_of(step) {
            for operand in body.operands_of(it).1 {
                let Place::Message { index, chunk } = operand.place else { continue };
                let message = &wired.messages[index as usize];
                let Some(first) = message.outbox_slot else { continue };
                let found = carried.get_mut((first + chunk) as usize).and_then(Option::take);
                let is_simple = message.protocol == Protocol::Simple;
                let found = found.filter(|&(peer, trigger, batch, forwarded)| {
                    let is_due = || match trigger {
                        Trigger::Signal(word) => {
                            let word = wired.ranks[peer.index()].words.get(word as usize);
                            is_simple && word == Some(&own_word) && batch.step >= at.step
                        }
                        Trigger::Lines(block) => {
                            !is_simple && (block, batch.step) == (at.block, at.step)
                        }
                    };
                    peer == message.to.at.rank
                        && is_due()
                        && (forwarded.inbox_slot, forwarded.position)
                            == (message.slot + chunk, it.position)
                });
                let Some((_, _, batch, _)) = found else {
                    refuse!(Route, "what {at} sends does not reach {}", message.to.at)
                };
                announced[index as usize] = announced[index as usize].max(batch.step);
            }
        }
    }
    require!(
        carried.iter().all(Option::is_none),
        Route,
        "rank {rank} forwards a slot that nothing fills"
    );
    Ok(())
}
