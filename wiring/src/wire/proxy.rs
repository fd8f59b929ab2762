//! Sends what crosses the network through the outbox, and lists what the proxy must forward.
//!
//! A block writes a Simple message and, at that step or a later one, signals the receiver's rank.
//! So all that leaves a rank is a set of words, each with the chunks that must arrive before each
//! of its values does.

use super::zero_copy::Shortcuts;
use crate::wired::{Batch, Forwarded, Place, ProxyRoute, Signal, Wired};
use msccl_compiler::Rank;
use rustc_hash::FxHashMap;

/// A chunk of a message that no signal has followed yet: its message, its number and its position.
type Unsent = (u32, u32, u32);

pub(super) fn add_routes(wired: &mut Wired, shortcuts: &Shortcuts) {
    let Wired { paths, ranks, messages, .. } = wired;
    for (rank, body) in ranks.iter_mut().enumerate() {
        let is_far = |peer| paths.between(Rank::new(rank), peer).is_network();
        let mut unsent: FxHashMap<Rank, Vec<Unsent>> = FxHashMap::default();
        let (mut route_of, mut routes, mut next_slot) = (FxHashMap::default(), Vec::new(), 0);
        let mut reroute = |signal: &mut Signal, credit, batch| {
            let Signal { rank: peer, word } = *signal;
            signal.word = *route_of.entry((peer, word)).or_insert_with(|| {
                routes.push(ProxyRoute { peer, word, credit, batches: Vec::with_capacity(1) });
                routes.len() as u32 - 1
            });
            routes[signal.word as usize].batches.push(batch);
        };
        for block in &mut body.blocks {
            for (number, step) in (0..).zip(&mut block.steps) {
                for it in &body.moves[step.moves.start as usize..step.moves.end as usize] {
                    for operand in &body.operands[it.operand_range()][it.sources as usize..] {
                        let Place::Message { index, chunk } = operand.place else { continue };
                        let peer = messages[index as usize].to.at.rank;
                        if is_far(peer) {
                            unsent.entry(peer).or_default().push((index, chunk, it.position));
                        }
                    }
                }
                for signal in step.signals.iter_mut().filter(|it| is_far(it.rank)) {
                    // Chunks that are neighbours on the peer become neighbours in the outbox, and
                    // so can leave as one.
                    let due = unsent.entry(signal.rank).or_default();
                    due.sort_unstable();
                    let forward = |(index, chunk, position): Unsent| {
                        let message = &mut messages[index as usize];
                        let first = *message.outbox_slot.get_or_insert(next_slot);
                        next_slot += 1;
                        Forwarded {
                            outbox_slot: first + chunk,
                            inbox_slot: message.slot + chunk,
                            position,
                            source: shortcuts.sources.get(&(index, chunk)).copied(),
                            target: shortcuts.targets.get(&(index, chunk)).copied(),
                        }
                    };
                    reroute(
                        signal,
                        false,
                        Batch { step: number, chunks: due.drain(..).map(forward).collect() },
                    );
                }
            }
            for credit in block.credits.iter_mut().filter(|it| is_far(it.rank)) {
                reroute(credit, true, Batch { step: 0, chunks: Vec::new() });
            }
        }
        body.routes = routes;
    }
}
