//! Reroutes a plan through the mailbox, and lists what must then be forwarded.
//!
//! In the Simple protocol a block writes a message and, at that step or a later one, raises its
//! progress word on the receiver. So all that leaves a rank is a set of words, each with the chunks
//! that must arrive before each of its values does.

use super::Hosts;
use super::loans::{Loans, Place};
use crate::plan::{Plan, RankPlan, unplaced};
use bytemuck::cast;
use msccl_kernels::records::*;
use rustc_hash::FxHashMap;

pub(crate) struct Itinerary {
    /// One for each of the outbox's progress words, in their order.
    pub(super) tracks: Vec<Track>,
    /// The last chunk of the output in which a message may land.
    pub(super) last_target: Option<Place>,
}

/// A progress word on a rank of another host.
pub(super) struct Track {
    pub peer: usize,
    /// Where the peer has the word, in bytes from its first.
    pub offset: u32,
    pub credit: bool,
    /// The values that the word takes in each tile.
    pub stops: Vec<Stop>,
}

pub(super) struct Stop {
    pub step: u32,
    /// In the order of their slots.
    pub chunks: Vec<Chunk>,
}

pub(super) struct Chunk {
    pub outbox_slot: u32,
    pub peer_slot: u32,
    /// In its segment, whose end may cut it short.
    pub position: u32,
    /// Where this rank has it, and where the peer wants it, if they lend their buffers.
    pub source: Option<Place>,
    pub target: Option<Place>,
}

/// Gives each rank's itinerary. The plan then takes the arena of every rank on another host to be
/// the outbox, and the arena after the last rank's to be the inbox.
pub(crate) fn reroute(plan: &mut Plan, hosts: &Hosts, cpu: bool) -> Vec<Itinerary> {
    let inbox = plan.ranks.len();
    let find = |(rank, entries)| match cpu {
        true => Loans::find(entries, |peer| hosts.apart(rank, peer)),
        false => Loans::default(),
    };
    let loans: &[_] = &plan.ranks.iter_mut().enumerate().map(find).collect::<Vec<_>>();
    let reroute_rank = |(rank, entries)| {
        let mut router = Router { rank, hosts, loans, inbox, tracks: Vec::new(), slots: 0 };
        router.reroute(entries);
        plan.slots = plan.slots.max(router.slots);
        let words = (router.tracks.len() as u32).next_multiple_of(16);
        plan.progress_words = plan.progress_words.max(words);
        Itinerary {
            tracks: router.tracks,
            last_target: loans[rank].targets.values().copied().max(),
        }
    };
    plan.ranks.iter_mut().enumerate().map(reroute_rank).collect()
}

struct Router<'a> {
    rank: usize,
    hosts: &'a Hosts,
    loans: &'a [Loans],
    inbox: usize,
    tracks: Vec<Track>,
    /// Of the outbox, so far.
    slots: u32,
}

fn owner(entry: &Entry) -> usize {
    (entry.address >> 32) as usize
}

impl Router<'_> {
    fn is_far(&self, peer: usize) -> bool {
        self.hosts.apart(self.rank, peer)
    }

    fn reroute(&mut self, plan: &mut RankPlan) {
        let entries = &mut plan.entries;
        let mut track_of = FxHashMap::default();
        // For each peer: the destinations that no signal has followed yet, with their positions.
        let mut written: FxHashMap<usize, Vec<(usize, u32)>> = FxHashMap::default();
        let mut first_credit = 0;
        for at in 0..entries.len() {
            let (entry, page) = (entries[at], at - at % plan.page_entries as usize);
            match entry.kind {
                KIND_STEP => {
                    let step: StepEntry = cast(entry);
                    first_credit = page + usize::from(step.first_signal + step.signals);
                }
                KIND_MOVE => {
                    let it: MoveEntry = cast(entry);
                    let first = page + usize::from(it.first + it.sources);
                    for (to, entry) in (first..).zip(&entries[first..][..it.destinations.into()]) {
                        if entry.kind == KIND_STAGING && self.is_far(owner(entry)) {
                            written.entry(owner(entry)).or_default().push((to, it.extent));
                        }
                    }
                }
                KIND_PROGRESS if self.is_far(owner(&entry)) => {
                    let (peer, offset, credit) =
                        (owner(&entry), entry.address as u32, at >= first_credit);
                    let track = *track_of.entry(entry.address).or_insert_with(|| {
                        self.tracks.push(Track { peer, offset, credit, stops: Vec::new() });
                        self.tracks.len() - 1
                    });
                    let destinations = written.remove(&peer).unwrap_or_default();
                    let chunks = self.give_slots(destinations, entries);
                    self.tracks[track].stops.push(Stop { step: entry.index, chunks });
                    entries[at].address = unplaced(peer, track as u32 * 8);
                }
                KIND_STAGING | KIND_PROGRESS
                    if owner(&entry) == self.rank && self.is_far(entry.peer.into()) =>
                {
                    entries[at].address = unplaced(self.inbox, entry.address as u32);
                }
                _ => {}
            }
        }
        assert!(written.is_empty(), "a signal follows every message");
    }

    /// Chunks that are neighbours on the peer become neighbours in the outbox, to leave as one.
    fn give_slots(
        &mut self,
        mut destinations: Vec<(usize, u32)>,
        entries: &mut [Entry],
    ) -> Vec<Chunk> {
        destinations.sort_by_key(|&(at, _)| entries[at].index);
        let give = |(at, position): (usize, u32)| {
            let outbox_slot = self.slots;
            self.slots += 1;
            let peer = owner(&entries[at]);
            let peer_slot = std::mem::replace(&mut entries[at].index, outbox_slot);
            let source = self.loans[self.rank].sources.get(&at).copied();
            let target = self.loans[peer].targets.get(&peer_slot).copied();
            Chunk { outbox_slot, peer_slot, position, source, target }
        };
        destinations.into_iter().map(give).collect()
    }
}
