//! Decides with which ranks each one swaps call headers, and which steps wait for those.
//!
//! `kernels/device/handshake.h` says what the headers are for.

use crate::wired::{Headers, Place, Step, Wired};
use msccl_compiler::{Buffer, Form, Rank};

/// A rank's parent, itself and its children, in a binary tree of all `ranks`. These are the peers that a
/// communicator starts with, so that ranks whose first calls differ find that out.
pub fn tree_peers(rank: usize, ranks: usize) -> impl Iterator<Item = usize> {
    let parent = rank.checked_sub(1).map(|it| it / 2);
    parent.into_iter().chain([rank, 2 * rank + 1, 2 * rank + 2]).filter(move |&it| it < ranks)
}

/// Each rank's peers, if these pairs talk. Groups that never talk to each other are joined too, or ranks of
/// different groups could be in different calls and never know.
pub(crate) fn of_pairs(ranks: usize, pairs: impl Iterator<Item = (Rank, Rank)>) -> Vec<Vec<Rank>> {
    let mut peers: Vec<_> = (0..ranks).map(|rank| vec![Rank::new(rank)]).collect();
    let join = |peers: &mut [Vec<Rank>], one: Rank, other: Rank| {
        for (rank, peer) in [(one, other), (other, one)] {
            if peers[rank.index()].last() != Some(&peer) {
                peers[rank.index()].push(peer);
            }
        }
    };
    pairs.for_each(|(one, other)| join(&mut peers, one, other));
    let mut is_reached = vec![false; ranks];
    for first in 0..ranks {
        if first > 0 && !is_reached[first] {
            join(&mut peers, Rank::new(first - 1), Rank::new(first));
        }
        let mut open = vec![first];
        while let Some(rank) = open.pop() {
            if !std::mem::replace(&mut is_reached[rank], true) {
                open.extend(peers[rank].iter().map(|it| it.index()).filter(|&it| !is_reached[it]));
            }
        }
    }
    for own in &mut peers {
        own.sort_unstable();
        own.dedup();
    }
    peers
}

pub(super) fn add(wired: &mut Wired) {
    let (ranks, is_direct) = (wired.ranks.len(), wired.variant.form() == Form::Direct);
    let mut pairs: Vec<_> =
        wired.messages.iter().map(|it| (it.from.at.rank, it.to.at.rank)).collect();
    for (rank, body) in (0..).map(Rank).zip(&wired.ranks) {
        pairs.extend(body.words.iter().map(|it| (rank, it.rank)));
        pairs.extend(body.operands.iter().filter_map(|it| match it.place {
            Place::Chunk(slot) if slot.rank != rank => Some((rank, slot.rank)),
            _ => None,
        }));
        // On one host, the headers are also the vote on whether all ranks offer their buffers.
        if is_direct && !wired.paths.any(|it| it.is_network()) {
            pairs.extend((0..rank.0).map(|peer| (rank, Rank(peer))));
        }
    }
    let peers = of_pairs(ranks, pairs.into_iter());
    // A rank that hears from all ranks itself need not trust any. The direct form awaits the headers first.
    let must_wait = !is_direct && peers.iter().any(|it| it.len() < ranks);
    for (rank, peers) in (0..).map(Rank).zip(peers) {
        // Where they are the same peers, the kernel waits for all with less work.
        let near = match peers.iter().any(|&it| uses_inbox(wired, it, rank)) {
            true => Headers::OfArenaPeers,
            false => Headers::All,
        };
        wired.ranks[rank.index()].peers = peers;
        for index in (0..wired.ranks[rank.index()].blocks.len()).filter(|_| must_wait) {
            let [any, by_inbox] = first_dependent_steps(wired, rank, index);
            let steps = &mut wired.ranks[rank.index()].blocks[index].steps;
            any.into_iter().for_each(|it| steps[it].awaits_headers = near);
            by_inbox.into_iter().for_each(|it| steps[it].awaits_headers = Headers::All);
        }
    }
}

fn uses_inbox(wired: &Wired, sender: Rank, receiver: Rank) -> bool {
    sender != receiver && wired.paths.between(sender, receiver).uses_inbox()
}

/// The two steps of a block that may have to wait for headers. The second is the first to depend on the inbox, if
/// the block then still tells anybody anything, another block of its rank included. The other is the first to depend
/// on more than the rank's input, if the block tells a peer anything between the two.
///
/// Only the second waits for other hosts. So the sum of a host's own inputs crosses the network beside the headers,
/// and not one trip after them.
fn first_dependent_steps(wired: &Wired, rank: Rank, block: usize) -> [Option<usize>; 2] {
    let body = &wired.ranks[rank.index()];
    let steps = &body.blocks[block].steps;
    let operands = |step: &Step| body.moves_of(step).iter().map(|it| body.operands_of(it));
    let sources = |step: &Step| operands(step).flat_map(|it| it.0).map(|it| it.place);
    let is_input =
        |place: Place| matches!(place, Place::Chunk(slot) if slot.buffer == Buffer::Input);
    let depends = |step: &Step| !step.waits.is_empty() || !sources(step).all(is_input);
    let depends_on_inbox = |step: &Step| {
        let senders = sources(step).filter_map(|place| match place {
            Place::Message { index, .. } => Some(wired.messages[index as usize].from.at.rank),
            Place::Chunk(_) => None,
        });
        let signallers = step.waits.iter().map(|it| body.words[it.word as usize].rank);
        senders.chain(signallers).any(|it| uses_inbox(wired, it, rank))
    };
    let sends = |step: &Step| {
        operands(step).flat_map(|it| it.1).any(|it| matches!(it.place, Place::Message { .. }))
    };
    let tells_peer = |step: &Step| sends(step) || step.signals.iter().any(|it| it.rank != rank);
    let tells_anybody = |step: &Step| sends(step) || !step.signals.is_empty();
    let by_inbox =
        steps.iter().position(depends_on_inbox).filter(|&it| steps[it..].iter().any(tells_anybody));
    let before = &steps[..by_inbox.unwrap_or(steps.len())];
    [before.iter().position(depends).filter(|&it| before[it..].iter().any(tells_peer)), by_inbox]
}
