//! Puts all work in one order, and fuses receives with the sends that pass their result on.
//!
//! Each move gets the earliest *round* that its hazards allow, so independent chains advance side
//! by side however the author's loops were nested. A round does its local moves, then its
//! receives, then the sends of the next round's messages. Receives follow the order of their
//! sends, so the two ends of a connection always agree. And since a rank sends before it receives,
//! two ranks can swap chunks in place.

use super::chunk_map::{Extents, MoveId};
use super::hints::Owners;
use super::simplify::chunk_reads;
use super::{Connection, Move, Work, local_slots};
use crate::attribution::{Recorder, Roles};
use crate::{Buffer, Operand, Rank, Transfer};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::smallvec;
use std::cmp::Reverse;

#[derive(Clone, Copy)]
enum Task {
    Send(MoveId),
    /// What a move does on its destination's rank.
    Finish(MoveId),
}

#[derive(Clone, Copy, Default)]
struct Timing {
    round: u32,
    /// The move that wrote exactly this one's remote source, in the round before.
    feeder: Option<MoveId>,
    /// The move whose message leaves in the step that finishes this one.
    relay: Option<MoveId>,
    /// Whether the result has no more than one reader, and is not left in the caller's buffers.
    is_transient: bool,
}

pub(super) struct Order {
    timings: Vec<Timing>,
    tasks: Vec<Vec<Task>>,
}

impl Order {
    pub fn new(moves: &[Move], owners: &Owners, ranks: usize) -> Self {
        let extents = Extents::of(moves);
        let mut timings = rounds(moves, &extents);
        if fuse(moves, owners, &mut timings) {
            mark_transient(moves, &extents, &mut timings);
        }
        Order { tasks: sequence(moves, &timings, ranks), timings }
    }

    pub fn work(&self, rank: Rank, moves: &[Move], recorder: &mut Recorder) -> Vec<Work> {
        let work = self.tasks[rank.index()].iter().map(|&task| {
            let (Task::Send(id) | Task::Finish(id)) = task;
            let (it, timing) = (&moves[id.index()], self.timings[id.index()]);
            let (transfer, round) = match task {
                Task::Send(_) => (send(it, recorder), timing.round - 1),
                Task::Finish(_) => {
                    let relay = timing.relay.map(|relay| &moves[relay.index()]);
                    (finish(it, relay, timing.is_transient, recorder), timing.round)
                }
            };
            Work { transfer, round, lane: it.lane, span: it.span }
        });
        work.collect()
    }
}

fn link_to(it: &Move) -> Operand {
    Operand::Link { peer: it.destination.rank, channel: it.lane.channel }
}

fn send(it: &Move, recorder: &mut Recorder) -> Transfer {
    let sources = it.remote_sources().map(Operand::Chunks).collect();
    let attribution = recorder.attribute(sending(it));
    Transfer { sources, destinations: smallvec![link_to(it)], count: it.count, attribution }
}

fn sending(it: &Move) -> Roles {
    Roles { sends: it.statements, absorbs: it.absorbed, ..Roles::default() }
}

fn finish(
    it: &Move,
    relay: Option<&Move>,
    is_transient: bool,
    recorder: &mut Recorder,
) -> Transfer {
    let message = it.connection().map(|it| Operand::Link { peer: it.from, channel: it.channel });
    let locals = it.sources.iter().filter(|&&source| !it.is_remote(source));
    // A move with a message has two operands at most, and those commute.
    let sources = message.into_iter().chain(locals.copied().map(Operand::Chunks)).collect();
    let mut roles = relay.map(sending).unwrap_or_default();
    recorder.add(&mut roles.absorbs, it.absorbed);
    if message.is_some() {
        roles.receives = it.statements;
    }
    if message.is_none() || it.sources.len() > 1 {
        roles.computes = it.statements;
    }
    let attribution = recorder.attribute(roles);
    let mut transfer =
        Transfer { sources, destinations: smallvec![], count: it.count, attribution };
    // MSCCL has a step that adds and sends without storing, but none that only passes on.
    let adds = local_slots(&transfer.sources).next().is_some();
    if !(adds && is_transient && relay.is_some()) {
        transfer.destinations.push(Operand::Chunks(it.destination));
    }
    transfer.destinations.extend(relay.map(link_to));
    transfer
}

fn rounds(moves: &[Move], extents: &Extents) -> Vec<Timing> {
    let mut timings: Vec<Timing> = Vec::with_capacity(moves.len());
    let mut writers = extents.map(None::<MoveId>);
    let mut last_used = extents.map(0);
    for (index, it) in moves.iter().enumerate() {
        let producers = it.sources.iter().flat_map(|&source| writers.get(source, it.count));
        let ready = producers.flatten().map(|writer| timings[writer.index()].round).max();
        let round = 1 + last_used.max(it.destination, it.count).max(ready.unwrap_or(0));
        let feeder = it.remote_sources().next().and_then(|source| {
            let writers = writers.get(source, it.count);
            writers[0].filter(|&writer| {
                writers.iter().all(|&other| other == Some(writer))
                    && moves[writer.index()].count == it.count
                    && timings[writer.index()].round + 1 == round
            })
        });
        for slot in it.slots() {
            last_used.raise(slot, it.count, round - u32::from(it.is_remote(slot)));
        }
        writers.get_mut(it.destination, it.count).fill(Some(MoveId::new(index)));
        timings.push(Timing { round, feeder, ..Timing::default() });
    }
    timings
}

/// A fused step ties its two connections to one block, so each connection can be fused with only
/// one other. The pairs that save the most steps win. Returns whether any did.
fn fuse(moves: &[Move], owners: &Owners, timings: &mut [Timing]) -> bool {
    let joint = |index: usize, feeder: Option<MoveId>| -> Option<(Connection, Connection)> {
        let (inward, outward) = (moves[feeder?.index()].connection()?, moves[index].connection()?);
        (inward.channel == outward.channel && owners.get(&inward) == owners.get(&outward))
            .then_some((inward, outward))
    };
    let mut savings = FxHashMap::default();
    for joint in timings.iter().enumerate().filter_map(|(index, it)| joint(index, it.feeder)) {
        *savings.entry(joint).or_insert(0u32) += 1;
    }
    let mut savings = Vec::from_iter(savings);
    savings.sort_unstable_by_key(|&(joint, steps)| (Reverse(steps), joint));
    let (mut onward, mut fed) = (FxHashMap::default(), FxHashSet::default());
    for ((inward, outward), _) in savings {
        if !onward.contains_key(&inward) && fed.insert(outward) {
            onward.insert(inward, outward);
        }
    }
    for index in 0..timings.len() {
        if let Some(feeder) = timings[index].feeder
            && let Some((inward, outward)) = joint(index, Some(feeder))
            && onward.get(&inward) == Some(&outward)
        {
            timings[feeder.index()].relay.get_or_insert(MoveId::new(index));
        }
    }
    !onward.is_empty()
}

fn mark_transient(moves: &[Move], extents: &Extents, timings: &mut [Timing]) {
    let mut writers = extents.map(None);
    let reads = chunk_reads(moves, &mut writers);
    for ((timing, it), reads) in timings.iter_mut().zip(moves).zip(reads) {
        timing.is_transient = reads == it.count && it.destination.buffer != Buffer::Input;
    }
    for last in writers.buffer(Buffer::Output).flatten() {
        timings[last.index()].is_transient = false;
    }
}

/// Each rank's tasks, in the global order.
fn sequence(moves: &[Move], timings: &[Timing], ranks: usize) -> Vec<Vec<Task>> {
    #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
    enum Phase {
        // These go first: in place, they may save an input that the round goes on to overwrite.
        LocalToScratch,
        Local,
        Send,
    }
    // All else follows from these: a receive from its send, and a fused send from its receive.
    let mut starts = Vec::new();
    for (index, (it, timing)) in moves.iter().zip(timings).enumerate() {
        let id = MoveId::new(index);
        if timing.feeder.is_some_and(|feeder| timings[feeder.index()].relay == Some(id)) {
            continue;
        }
        starts.push(match it.connection() {
            Some(connection) => (timing.round - 1, Phase::Send, id, connection.from),
            None if it.destination.buffer == Buffer::Scratch => {
                (timing.round, Phase::LocalToScratch, id, it.destination.rank)
            }
            None => (timing.round, Phase::Local, id, it.destination.rank),
        });
    }
    starts.sort_by_key(|&(round, phase, ..)| (round, phase));

    let mut tasks = vec![Vec::new(); ranks];
    let mut starts = starts.into_iter().peekable();
    let mut in_flight: Vec<MoveId> = Vec::new();
    for round in 0..=timings.iter().map(|it| it.round).max().unwrap_or(0) {
        while let Some((.., id, rank)) = starts.next_if(|it| it.0 == round && it.1 != Phase::Send) {
            tasks[rank.index()].push(Task::Finish(id));
        }
        in_flight.retain_mut(|id| {
            tasks[moves[id.index()].destination.rank.index()].push(Task::Finish(*id));
            timings[id.index()].relay.map(|relay| *id = relay).is_some()
        });
        while let Some((.., id, rank)) = starts.next_if(|it| it.0 == round) {
            tasks[rank.index()].push(Task::Send(id));
            in_flight.push(id);
        }
    }
    tasks
}
