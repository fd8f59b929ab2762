//! Pairs each send with its receive, and gives the message its protocol and its slots.

use crate::Paths;
use crate::wired::{End, Message};
use msccl_compiler::{Channel, Operand, Program, Protocol, Rank, Transfer};

/// One end of a message.
struct Link {
    end: End,
    peer: Rank,
    channel: Channel,
    chunks: u32,
}

/// Gives the messages in the order of their receives, and their indices in the order of their sends.
pub(super) fn pair(
    program: &Program,
    protocol: Protocol,
    paths: &Paths,
) -> (Vec<Message>, Vec<u32>) {
    let mut messages = Vec::new();
    let mut next_slots: Vec<u32> = program.ranks.iter().map(|rank| rank.scratch_chunks).collect();
    let mut receives = vec![Vec::new(); program.ranks.len()];
    each_link(
        program,
        |it| &it.sources,
        |Link { end, peer, channel, chunks }| {
            let rank = end.at.rank;
            receives[rank.index()].push((peer, channel, messages.len() as u32));
            let (slot, protocol) =
                (next_slots[rank.index()], paths.between(peer, rank).protocol(protocol));
            messages.push(Message {
                from: end,
                to: end,
                chunks,
                protocol,
                slot,
                outbox_slot: None,
            });
            next_slots[rank.index()] += chunks;
        },
    );
    // Senders come in the order of their ranks, so each takes the next receives of a sorted list.
    receives.iter_mut().for_each(|list| list.sort_unstable());
    let mut receives: Vec<_> = receives.into_iter().map(Vec::into_iter).collect();

    let mut sends = Vec::with_capacity(messages.len());
    each_link(
        program,
        |it| &it.destinations,
        |Link { end, peer, channel, .. }| {
            sends.push((peer, channel, sends.len() as u32, end));
        },
    );
    let mut sent = vec![0; sends.len()];
    for own in sends.chunk_by_mut(|a, b| a.3.at.rank == b.3.at.rank) {
        own.sort_unstable_by_key(|&(peer, channel, number, _)| (peer, channel, number));
        for &mut (peer, _, number, end) in own {
            let (.., index) =
                receives[peer.index()].next().expect("the proof has a receive for it");
            (messages[index as usize].from, sent[number as usize]) = (end, index);
        }
    }
    (messages, sent)
}

/// Visits the links on one side of every transfer, in the order in which connections match them.
fn each_link(
    program: &Program,
    side: impl Fn(&Transfer) -> &[Operand],
    mut visit: impl FnMut(Link),
) {
    for (at, step) in program.steps() {
        for (transfer, it) in (0..).zip(&step.transfers) {
            for operand in side(it) {
                if let Operand::Link { peer, channel } = *operand {
                    visit(Link { end: End { at, transfer }, peer, channel, chunks: it.count });
                }
            }
        }
    }
}
