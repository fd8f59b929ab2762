//! Sends what crosses the network through the outbox, and lists what the proxy must forward.
//!
//! A block writes a Simple message and, at that step or a later one, signals the receiver's rank.
//! So all that leaves a rank is a set of words, each with the chunks that must arrive before each
//! of its values does. LL messages have no signal, and leave at the step that writes them.

use super::zero_copy::Shortcuts;
use crate::wired::{Batch, Forwarded, LineRoute, Message, Place, ProxyRoute, Signal, Wired};
use msccl_compiler::{BlockId, Protocol, Rank};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// A chunk of a message that no signal has followed yet: its message, its number and its position.
type Unsent = (u32, u32, u32);

/// Gives out one rank's outbox slots.
struct Outbox<'a> {
    shortcuts: &'a Shortcuts,
    next_slot: u32,
}

impl Outbox<'_> {
    fn batch(&mut self, step: u32, due: &mut Vec<Unsent>, messages: &mut [Message]) -> Batch {
        // Chunks that are neighbours on the peer become neighbours in the outbox, and so can leave as one.
        due.sort_unstable();
        let forward = |(index, chunk, position): Unsent| {
            let message = &mut messages[index as usize];
            let first = *message.outbox_slot.get_or_insert(self.next_slot);
            self.next_slot += 1;
            Forwarded {
                outbox_slot: first + chunk,
                inbox_slot: message.slot + chunk,
                position,
                source: self.shortcuts.sources.get(&(index, chunk)).copied(),
                target: self.shortcuts.targets.get(&(index, chunk)).copied(),
            }
        };
        Batch { step, chunks: due.drain(..).map(forward).collect() }
    }
}

pub(super) fn add_routes(wired: &mut Wired, shortcuts: &Shortcuts) {
    let Wired { paths, ranks, messages, .. } = wired;
    for (rank, body) in ranks.iter_mut().enumerate() {
        let is_far = |peer| paths.between(Rank::new(rank), peer).is_network();
        let mut unsent: FxHashMap<Rank, Vec<Unsent>> = FxHashMap::default();
        let (mut route_of, mut routes) = (FxHashMap::default(), Vec::new());
        let mut outbox = Outbox { shortcuts, next_slot: 0 };
        let mut reroute = |signal: &mut Signal, credit, batch| {
            let Signal { rank: peer, word } = *signal;
            signal.word = *route_of.entry((peer, word)).or_insert_with(|| {
                routes.push(ProxyRoute { peer, word, credit, batches: Vec::with_capacity(1) });
                routes.len() as u32 - 1
            });
            routes[signal.word as usize].batches.push(batch);
        };
        for (block_id, block) in (0..).map(BlockId::new).zip(&mut body.blocks) {
            let mut line_batches = BTreeMap::<Rank, Vec<Batch>>::new();
            for (number, step) in (0..).zip(&mut block.steps) {
                let mut lines = BTreeMap::<Rank, Vec<Unsent>>::new();
                for it in &body.moves[step.moves.start as usize..step.moves.end as usize] {
                    for operand in &body.operands[it.operand_range()][it.sources as usize..] {
                        let Place::Message { index, chunk } = operand.place else { continue };
                        let Message { to, protocol, .. } = messages[index as usize];
                        let due = match protocol {
                            _ if !is_far(to.at.rank) => continue,
                            Protocol::Simple => unsent.entry(to.at.rank).or_default(),
                            _ => lines.entry(to.at.rank).or_default(),
                        };
                        due.push((index, chunk, it.position));
                    }
                }
                for (peer, mut due) in lines {
                    line_batches
                        .entry(peer)
                        .or_default()
                        .push(outbox.batch(number, &mut due, messages));
                }
                for signal in step.signals.iter_mut().filter(|it| is_far(it.rank)) {
                    let due = unsent.entry(signal.rank).or_default();
                    reroute(signal, false, outbox.batch(number, due, messages));
                }
            }
            for credit in block.credits.iter_mut().filter(|it| is_far(it.rank)) {
                reroute(credit, true, Batch { step: 0, chunks: Vec::new() });
            }
            let route = |(peer, batches)| LineRoute { peer, block: block_id, batches };
            body.line_routes.extend(line_batches.into_iter().map(route));
        }
        body.routes = routes;
    }
}
