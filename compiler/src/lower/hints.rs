//! The author's channel and block hints: fills in what they leave open, and refuses those that ask
//! a block for more than one connection each way, or a connection for more than one block.

use super::{Connection, Lane, Move};
use crate::attribution::{Recorder, Set};
use crate::{Assignment, Channel, Code, Dataflow, Diagnostic, Rank};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};

pub(super) fn moves(dataflow: &Dataflow, instances: u16, recorder: &mut Recorder) -> Vec<Move> {
    let channels = block_channels(&dataflow.assignments);
    let mut moves = Vec::with_capacity(dataflow.assignments.len());
    let (mut runs, mut caller) = (dataflow.calls.iter().peekable(), Set::default());
    let assignments = dataflow.assignments.iter().enumerate().filter(|(_, it)| it.count > 0);
    moves.extend(assignments.map(|(index, assignment)| {
        while let Some(run) = runs.next_if(|run| run.first <= index) {
            caller =
                run.spans.iter().fold(Set::default(), |outer, &it| recorder.statement(it, outer));
        }
        let Assignment { destination, count, hints, span, .. } = *assignment;
        let of_block = || Some(channels[&hinted_message(assignment)?.0]);
        let lane = Lane {
            channel: hints.channel.map(channel).or_else(of_block).unwrap_or_default(),
            block: hints.block,
            instances: hints.instances.unwrap_or(1) * instances,
            instance: 0,
        };
        let sources = smallvec::SmallVec::from_slice(&assignment.sources);
        let statements = recorder.statement(span, caller);
        Move { destination, sources, count, lane, span, statements, absorbed: Set::default() }
    }));
    moves
}

fn channel(hint: u16) -> Channel {
    Channel(hint.into())
}

/// The block and the two ranks of a message that has a block hint. In a sum of several messages
/// the hint places only the addition, since no block could receive them all.
fn hinted_message(assignment: &Assignment) -> Option<(u16, Rank, Rank)> {
    let (block, to) = (assignment.hints.block?, assignment.destination.rank);
    let mut senders = assignment.sources.iter().map(|it| it.rank).filter(|&rank| rank != to);
    let from = senders.next()?;
    senders.next().is_none().then_some((block, from, to))
}

/// The channel for each block's messages that name none: one that the block names elsewhere, or
/// else the first above those of all blocks that join the same ranks.
fn block_channels(assignments: &[Assignment]) -> FxHashMap<u16, Channel> {
    let mut channels = FxHashMap::default();
    let mut first_free: FxHashMap<(Rank, Rank), u32> = FxHashMap::default();
    let take = |free: &mut u32, channel: Channel| *free = (channel.0 + 1).max(*free);
    let mut open: BTreeMap<u16, BTreeSet<(Rank, Rank)>> = BTreeMap::new();
    for assignment in assignments {
        let Some((block, from, to)) = hinted_message(assignment) else { continue };
        if let Some(channel) = assignment.hints.channel.map(channel) {
            channels.entry(block).or_insert(channel);
            take(first_free.entry((from, to)).or_default(), channel);
        } else {
            open.entry(block).or_default().insert((from, to));
        }
    }
    let mut open = Vec::from_iter(open);
    open.sort_by_key(|(block, _)| !channels.contains_key(block));
    for (block, pairs) in open {
        let free = pairs.iter().filter_map(|pair| first_free.get(pair)).max();
        let channel = *channels.entry(block).or_insert(Channel(free.copied().unwrap_or(0)));
        pairs.into_iter().for_each(|pair| take(first_free.entry(pair).or_default(), channel));
    }
    channels
}

/// The block number that holds both ends of a connection, for those that a hint places.
pub(super) type Owners = FxHashMap<Connection, u16>;

pub(super) fn owners(moves: &[Move]) -> Result<Owners, Vec<Diagnostic>> {
    let mut owners: FxHashMap<Connection, (u16, &Move)> = FxHashMap::default();
    let mut blocks: FxHashMap<_, Vec<(Connection, &Move)>> = FxHashMap::default();
    for new in moves {
        let Some(block) = new.lane.block else { continue };
        let Some(connection) = new.connection() else { continue };
        let Connection { from, to, channel } = connection;
        if let Some(&(other, old)) = owners.get(&connection) {
            if other == block {
                continue;
            }
            let message = format!(
                "blocks {other} and {block} cannot both send from rank {from} to rank {to} on \
                 channel {channel}"
            );
            return Err(conflict(message, old, new, "give each block a channel of its own"));
        }
        owners.insert(connection, (block, new));
        for rank in [from, to] {
            let held = blocks.entry((rank, block, new.lane.instance)).or_default();
            for &(other, old) in held.iter() {
                if let Some(clash) = clash(other, connection, rank) {
                    let message = format!("block {block} of rank {rank} cannot {clash}");
                    let help = "a block sends to one rank and receives from one, on one channel: \
                                use another block number, or leave the hint out";
                    return Err(conflict(message, old, new, help));
                }
            }
            held.push((connection, new));
        }
    }
    Ok(owners.into_iter().map(|(connection, (block, _))| (connection, block)).collect())
}

/// Why one block of `rank` cannot hold two different connections.
fn clash(old: Connection, new: Connection, rank: Rank) -> Option<String> {
    if old.channel != new.channel {
        Some(format!("use both channel {} and channel {}", old.channel, new.channel))
    } else if old.from == rank && new.from == rank {
        Some(format!("send to both rank {} and rank {}", old.to, new.to))
    } else if old.to == rank && new.to == rank {
        Some(format!("receive from both rank {} and rank {}", old.from, new.from))
    } else {
        None
    }
}

fn conflict(message: String, old: &Move, new: &Move, help: &str) -> Vec<Diagnostic> {
    let fault = Diagnostic::error(Code::Connection, message).help(help);
    vec![if old.span == new.span {
        fault.label(new.span, "the hints on this assignment ask for both")
    } else {
        fault.label(old.span, "the first is here").label(new.span, "the second is here")
    }]
}
