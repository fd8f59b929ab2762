//! Gives each message a slot, and turns every ordering that the proof relies on into flags.
//!
//! A message has a slot of its own for a whole tile, so a sender never blocks within a tile: this is
//! the unbounded FIFO of the proof. A block has one *progress word* on each rank that waits for it.
//! Slots and scratch are used again two tiles later, after a *credit* from each block that used them.

use msccl_compiler::{
    BlockId, Buffer, Channel, Operand, Program, Protocol, Rank, StepRef, Variant,
};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

pub(super) type BlockRef = (Rank, BlockId);
/// Sender, receiver and channel.
pub(super) type Connection = (Rank, Rank, Channel);

pub(super) fn block_of(at: StepRef) -> BlockRef {
    (at.rank, at.block)
}

#[derive(Default)]
pub(super) struct Wiring {
    /// The first slot of each message, in the receiver's arena. Scratch comes before them.
    pub message_slots: FxHashMap<Connection, VecDeque<u32>>,
    pub slots: u32,
    /// For each step, the latest step of each other block that it must wait for.
    pub waits: FxHashMap<StepRef, Vec<StepRef>>,
    /// For each step, the steps that wait for it.
    pub waiters: FxHashMap<StepRef, Vec<StepRef>>,
    /// For each block, those whose credit it needs, and the ranks that need its credit.
    pub creditors: BTreeMap<BlockRef, BTreeSet<BlockRef>>,
    pub debtors: BTreeMap<BlockRef, BTreeSet<Rank>>,
    words: FxHashMap<(Rank, BlockRef, bool), u32>,
    word_counts: Vec<u32>,
}

impl Wiring {
    pub fn new(variant: &Variant, protocol: Protocol) -> Self {
        let program = variant.program();
        let mut wiring = Wiring { word_counts: vec![0; program.ranks.len()], ..Wiring::default() };
        let messages = wiring.place_messages(program);
        for &(send, receive) in &messages {
            wiring.add_credit(block_of(send), block_of(receive));
        }
        wiring.credit_scratch(program);

        let mut orderings: Vec<_> = (program.steps())
            .flat_map(|(at, step)| step.waits.iter().map(move |&earlier| (earlier, at)))
            .collect();
        if protocol == Protocol::Simple {
            orderings.extend(messages);
        } else {
            orderings.extend(variant.proofs().iter().flat_map(|proof| proof.implied_waits()));
        }
        wiring.add_waits(orderings);
        wiring
    }

    /// The progress word on `rank` to which `block` stores its progress, or its credits.
    pub fn word(&mut self, rank: Rank, block: BlockRef, credit: bool) -> u32 {
        let count = &mut self.word_counts[rank.index()];
        *self.words.entry((rank, block, credit)).or_insert_with(|| {
            *count += 1;
            *count - 1
        })
    }

    pub fn most_words(&self) -> u32 {
        self.word_counts.iter().copied().max().unwrap_or(0)
    }

    /// Gives each message's sending and receiving step.
    fn place_messages(&mut self, program: &Program) -> Vec<(StepRef, StepRef)> {
        let mut used: Vec<u32> = program.ranks.iter().map(|rank| rank.scratch_chunks).collect();
        let mut receivers: FxHashMap<Connection, VecDeque<StepRef>> = FxHashMap::default();
        let mut sends = Vec::new();
        for (at, step) in program.steps() {
            for transfer in &step.transfers {
                for (peer, channel) in links(&transfer.sources) {
                    let (connection, slot) = ((peer, at.rank, channel), &mut used[at.rank.index()]);
                    self.message_slots.entry(connection).or_default().push_back(*slot);
                    receivers.entry(connection).or_default().push_back(at);
                    *slot += transfer.count;
                }
                let connections = links(&transfer.destinations);
                sends.extend(connections.map(|(peer, channel)| ((at.rank, peer, channel), at)));
            }
        }
        self.slots = used.into_iter().max().unwrap_or(0);
        let matched =
            |(connection, send)| Some((send, receivers.get_mut(&connection)?.pop_front()?));
        sends.into_iter().filter_map(matched).collect()
    }

    fn add_credit(&mut self, writer: BlockRef, user: BlockRef) {
        if writer != user {
            self.creditors.entry(writer).or_default().insert(user);
            self.debtors.entry(user).or_default().insert(writer.0);
        }
    }

    fn credit_scratch(&mut self, program: &Program) {
        let mut users: FxHashMap<_, BTreeSet<(BlockRef, bool)>> = FxHashMap::default();
        for (at, step) in program.steps() {
            for transfer in &step.transfers {
                for (operands, writes) in
                    [(&transfer.sources, false), (&transfer.destinations, true)]
                {
                    for operand in operands {
                        let Operand::Chunks(slot) = *operand else { continue };
                        for chunk in (0..transfer.count).filter(|_| slot.buffer == Buffer::Scratch)
                        {
                            users
                                .entry(slot.plus(chunk))
                                .or_default()
                                .insert((block_of(at), writes));
                        }
                    }
                }
            }
        }
        for users in users.values() {
            for &(writer, _) in users.iter().filter(|(_, writes)| *writes) {
                users.iter().for_each(|&(user, _)| self.add_credit(writer, user));
            }
        }
    }

    /// Drops the orderings that a block's own order, or an earlier wait of it, already gives.
    fn add_waits(&mut self, mut orderings: Vec<(StepRef, StepRef)>) {
        orderings.sort_by_key(|&(earlier, later)| (later, std::cmp::Reverse(earlier)));
        let mut awaited = FxHashMap::default();
        for (earlier, later) in orderings {
            let known = awaited.entry((block_of(later), block_of(earlier))).or_insert(0);
            if block_of(earlier) != block_of(later) && *known <= earlier.step {
                *known = earlier.step + 1;
                self.waits.entry(later).or_default().push(earlier);
                self.waiters.entry(earlier).or_default().push(later);
            }
        }
    }
}

pub(super) fn links(operands: &[Operand]) -> impl Iterator<Item = (Rank, Channel)> {
    operands.iter().filter_map(|operand| match *operand {
        Operand::Link { peer, channel } => Some((peer, channel)),
        Operand::Chunks(_) => None,
    })
}
