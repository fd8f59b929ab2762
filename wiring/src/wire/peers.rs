//! Decides with which ranks each one swaps call headers, and which steps wait for those.
//!
//! `kernels/device/handshake.h` says what the headers are for.

use crate::wired::{Block, Place, Wired, WiredRank};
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
    for ((rank, body), peers) in (0..).map(Rank).zip(&mut wired.ranks).zip(peers) {
        body.peers = peers;
        for index in (0..body.blocks.len()).filter(|_| must_wait) {
            if let Some(step) = first_dependent_step(rank, body, &body.blocks[index]) {
                body.blocks[index].steps[step].awaits_headers = true;
            }
        }
    }
}

/// The first step that depends on more than the rank's input, if the block then still tells a peer anything.
fn first_dependent_step(rank: Rank, body: &WiredRank, block: &Block) -> Option<usize> {
    let operands =
        |step: usize| body.moves_of(&block.steps[step]).iter().map(|it| body.operands_of(it));
    let is_input =
        |place: Place| matches!(place, Place::Chunk(slot) if slot.buffer == Buffer::Input);
    let depends = |&step: &usize| {
        !block.steps[step].waits.is_empty()
            || operands(step).flat_map(|it| it.0).any(|it| !is_input(it.place))
    };
    let tells = |step: usize| {
        block.steps[step].signals.iter().any(|it| it.rank != rank)
            || operands(step)
                .flat_map(|it| it.1)
                .any(|it| matches!(it.place, Place::Message { .. }))
    };
    (0..block.steps.len()).find(depends).filter(|&first| (first..block.steps.len()).any(tells))
}
