//! Calls are safe from each other, and from ranks that are in another call.
//!
//! A rank writes to a half of another's arena only on that rank's credit, which says that it has ended the
//! call that last used the half. The handshake gives a rank that credit from each of its *peers*. So each
//! rank must touch only its peers, and must be a peer of theirs, since they send their headers only to those.
//!
//! A rank that has succeeded has found its own peers in the same call, but not theirs. So a peer must have done
//! the same before it passes on anything that a rank in another call could have written: a message, a flag or
//! scratch. And the peers must join all ranks, so that any two calls that differ meet in some handshake.
//!
//! A peer writes either the rank's arena or its inbox. A block that has read only the arena therefore need not hear
//! the others. One that has read the inbox hears all before it tells even a block of its own rank, so that no block
//! depends on the inbox without knowing it.

use super::{Verdict, each_rank, require, steps_of};
use crate::wired::{Headers, Place, Wired};
use msccl_compiler::{Buffer, Form, Rank};

pub(super) fn check(wired: &Wired) -> Verdict {
    let lists: Vec<_> = wired.ranks.iter().map(|it| it.peers.as_slice()).collect();
    check_graph(&lists)?;
    // The kernel hears the peers of a direct call before its first step.
    let needs_no_wait =
        wired.variant.form() == Form::Direct || lists.iter().all(|it| it.len() == lists.len());
    for (rank, body) in each_rank(wired) {
        let is_peer = |other: Rank| body.peers.binary_search(&other).is_ok();
        let mut credits = body.blocks.iter().flat_map(|it| &it.credits);
        require!(
            credits.all(|it| is_peer(it.rank)),
            Credit,
            "rank {rank} gives a credit to no peer"
        );
        let writes_inbox =
            |other: Rank| other != rank && wired.paths.between(other, rank).uses_inbox();
        let (mut heard, mut is_exposed, mut has_read_inbox) = Default::default();
        for (at, step) in steps_of(rank, body) {
            if at.step == 0 {
                (heard, is_exposed, has_read_inbox) = (Headers::None, false, false);
            }
            heard = step.awaits_headers.max(heard);
            is_exposed |= !step.waits.is_empty();
            has_read_inbox |=
                step.waits.iter().any(|it| writes_inbox(body.words[it.word as usize].rank));
            let (mut touched, mut tells_peer) = (true, false);
            let mut tells_anybody = !step.signals.is_empty();
            let mut touch = |other: Rank, is_told: bool| {
                touched &= other == rank || is_peer(other);
                tells_peer |= is_told && other != rank;
            };
            step.signals.iter().for_each(|it| touch(it.rank, true));
            for it in body.moves_of(step) {
                for (side, operand) in (0..).zip(&body.operands[it.operand_range()]) {
                    let is_written = side >= it.sources;
                    match operand.place {
                        Place::Chunk(slot) => {
                            is_exposed |= !is_written && slot.buffer != Buffer::Input;
                            touch(slot.rank, is_written);
                        }
                        Place::Message { index, .. } => {
                            let message = &wired.messages[index as usize];
                            is_exposed |= !is_written;
                            has_read_inbox |= !is_written && writes_inbox(message.from.at.rank);
                            tells_anybody |= is_written;
                            touch(message.to.at.rank, is_written);
                        }
                    }
                }
            }
            require!(touched, Credit, "{at} touches a rank that is not its peer");
            let needed = if has_read_inbox && (tells_peer || tells_anybody) {
                Headers::All
            } else if is_exposed && tells_peer {
                Headers::OfArenaPeers
            } else {
                Headers::None
            };
            let is_safe = needs_no_wait || heard >= needed;
            require!(
                is_safe,
                Handshake,
                "{at} may pass on what a rank in another call has written"
            );
        }
    }
    Ok(())
}

/// Each rank's peers are in order, include itself and have it as a peer, and together they join all ranks.
pub(crate) fn check_graph(lists: &[&[Rank]]) -> Verdict {
    for (rank, own) in (0..).map(Rank).zip(lists) {
        let is_mutual =
            |peer: &Rank| lists.get(peer.index()).is_some_and(|it| it.binary_search(&rank).is_ok());
        let is_sound =
            own.is_sorted_by(|a, b| a < b) && own.contains(&rank) && own.iter().all(is_mutual);
        require!(is_sound, Handshake, "rank {rank} awaits a header that is never sent");
    }
    let (mut reached, mut is_reached) = (vec![0], vec![false; lists.len()]);
    is_reached[0] = true;
    let mut next = 0;
    while let Some(&rank) = reached.get(next) {
        reached.extend(
            lists[rank]
                .iter()
                .map(|it| it.index())
                .filter(|&it| !std::mem::replace(&mut is_reached[it], true)),
        );
        next += 1;
    }
    require!(
        reached.len() == lists.len(),
        Handshake,
        "some ranks could be in another call than rank 0, and never know"
    );
    Ok(())
}
