//! Gives each block the one channel that XML allows it.
//!
//! A block's two connections and both ends of a connection must agree on the channel, so blocks
//! form chains and rings that each need one. A chain keeps the channel that it had if that fits,
//! and otherwise takes the lowest on which none of its pairs of ranks is connected yet and each of
//! its ranks has room.

use super::{Document, Fault, Tb};
use crate::{Channel, Code, Diagnostic, Rank};
use rustc_hash::{FxHashMap, FxHashSet};

/// Sender, receiver and channel.
type Connection = (Rank, Rank, Channel);

pub(super) fn assign(document: &mut Document) -> Result<(), Fault> {
    let limits = document.target.limits();
    let mut taken = Taken { most_blocks: limits.channel_blocks, ..Taken::default() };
    let mut chosen = FxHashMap::default();
    for chain in chains(document) {
        let pairs: FxHashSet<_> = chain.iter().map(|&(from, to, _)| (from, to)).collect();
        if pairs.len() < chain.len() {
            let message = "a chain of blocks connects two ranks twice, so it needs two channels";
            let help = "keep what a block receives and what it sends on one channel";
            return Err(Diagnostic::error(Code::Portability, message).help(help).into());
        }
        let own = Some(chain[0].2.0).filter(|own| *own < limits.channels);
        let mut candidates = own.into_iter().chain(0..limits.channels).map(Channel);
        let channel =
            candidates.find(|&channel| taken.claim(&chain, channel)).ok_or_else(|| {
                let message = format!(
                    "the connections need more than the {} channels of {}, each with at most {} \
                 sending and as many receiving blocks on a rank",
                    limits.channels, document.target, limits.channel_blocks,
                );
                Diagnostic::error(Code::Limit, message).help("use fewer instances or channels")
            })?;
        chosen.extend(chain.into_iter().map(|connection| (connection, channel)));
    }
    for (rank, gpu) in document.header.shape.all_ranks().zip(&mut document.gpus) {
        for block in &mut gpu.blocks {
            let [sent, received] = connections(rank, block);
            block.channel = sent.or(received).map_or(Channel(0), |it| chosen[&it]);
        }
    }
    Ok(())
}

fn connections(rank: Rank, block: &Tb) -> [Option<Connection>; 2] {
    [
        block.send.map(|link| (rank, link.peer, link.channel)),
        block.receive.map(|link| (link.peer, rank, link.channel)),
    ]
}

/// The connections, in the groups that blocks tie together.
fn chains(document: &Document) -> Vec<Vec<Connection>> {
    let (mut all, mut next, mut previous) =
        (Vec::new(), FxHashMap::default(), FxHashMap::default());
    for (rank, gpu) in document.header.shape.all_ranks().zip(&document.gpus) {
        for block in &gpu.blocks {
            let [sent, received] = connections(rank, block);
            all.extend(sent);
            if let (Some(sent), Some(received)) = (sent, received) {
                next.insert(received, sent);
                previous.insert(sent, received);
            }
        }
    }
    let mut seen = FxHashSet::default();
    let chain_of = |start: Connection| {
        let mut chain = Vec::new();
        for (mut cursor, links) in [(Some(&start), &next), (previous.get(&start), &previous)] {
            while let Some(connection) = cursor.filter(|it| seen.insert(**it)) {
                chain.push(*connection);
                cursor = links.get(connection);
            }
        }
        (!chain.is_empty()).then_some(chain)
    };
    all.into_iter().filter_map(chain_of).collect()
}

#[derive(Default)]
struct Taken {
    most_blocks: usize,
    connections: FxHashSet<Connection>,
    /// By channel, rank, and whether the blocks send.
    blocks: FxHashMap<(Channel, Rank, bool), usize>,
}

impl Taken {
    /// Puts the chain on the channel, if it fits.
    fn claim(&mut self, chain: &[Connection], channel: Channel) -> bool {
        let connections = chain.iter().map(|&(from, to, _)| (from, to, channel));
        let mut blocks = FxHashMap::default();
        for (from, to, _) in chain {
            for end in [(channel, *from, true), (channel, *to, false)] {
                *blocks.entry(end).or_insert_with(|| self.blocks.get(&end).map_or(0, |it| *it)) +=
                    1;
            }
        }
        let fits = blocks.values().all(|blocks| *blocks <= self.most_blocks)
            && connections.clone().all(|it| !self.connections.contains(&it));
        if fits {
            self.connections.extend(connections);
            self.blocks.extend(blocks);
        }
        fits
    }
}
