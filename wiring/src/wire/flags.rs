//! Turns every ordering that the proof relies on into waits, signals and fences, and adds credits.
//!
//! A block has one progress word on each rank that waits for it, and one more on each rank that
//! needs its credit. The word counts steps, so a wait for one step covers all before it.

use super::moves::Visits;
use crate::wired::{Place, Scope, Signal, Wait, Wired, Word};
use msccl_compiler::{BlockId, Buffer, Protocol, Rank, StepRef};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

type BlockRef = (Rank, BlockId);

fn block_of(at: StepRef) -> BlockRef {
    (at.rank, at.block)
}

/// While words have no numbers yet, a wait or a credit wait holds the block that it is for.
fn packed((rank, block): BlockRef) -> u32 {
    u32::from(rank.0) << 16 | u32::from(block.0)
}

fn unpacked(word: u32) -> BlockRef {
    (Rank((word >> 16) as u16), BlockId(word as u16))
}

pub(super) fn add(wired: &mut Wired, visits: Visits) {
    add_waits(wired);
    add_credits(wired);
    add_releases(wired, visits);
    number_words(wired);
}

/// Adds each ordering's wait and signal, unless the block's own order or an earlier wait gives it.
fn add_waits(wired: &mut Wired) {
    let Wired { variant, ranks, messages, footprint, .. } = wired;
    // A message with flags in its data orders nothing but itself.
    let proofs = variant.proofs().iter().filter(|_| footprint.protocol != Protocol::Simple);
    let mut implied: Vec<_> = proofs.flat_map(|proof| proof.implied_waits()).collect();
    implied.sort_unstable_by_key(|(_, later)| later);
    let (mut implied, mut messages) = (implied.into_iter().peekable(), messages.iter().peekable());

    let (mut needed, mut awaited) = (Vec::new(), FxHashMap::default());
    for (at, step) in variant.program().steps() {
        if at.step == 0 {
            awaited = FxHashMap::default();
        }
        needed.extend_from_slice(&step.waits);
        while let Some((earlier, _)) = implied.next_if(|(_, later)| *later == at) {
            needed.push(*earlier);
        }
        while let Some(message) = messages.next_if(|it| it.to.at == at) {
            needed.extend((message.protocol == Protocol::Simple).then_some(message.from.at));
        }
        needed.sort_unstable_by_key(|&earlier| Reverse(earlier));
        for earlier in needed.drain(..).filter(|&it| block_of(it) != block_of(at)) {
            let word = packed(block_of(earlier));
            let known = awaited.entry(word).or_insert(0);
            if *known > earlier.step {
                continue;
            }
            *known = earlier.step + 1;
            let own = &mut ranks[at.rank.index()].blocks[at.block.index()];
            own.steps[at.step as usize].waits.push(Wait { word, step: earlier.step });
            let other = &mut ranks[earlier.rank.index()].blocks[earlier.block.index()];
            push_signal(&mut other.steps[earlier.step as usize].signals, at.rank);
        }
    }
}

/// Ranks come in order, so a repeated one is the last.
fn push_signal(signals: &mut (impl Extend<Signal> + AsRef<[Signal]>), rank: Rank) {
    if signals.as_ref().last().is_none_or(|last| last.rank != rank) {
        signals.extend([Signal { rank, word: 0 }]);
    }
}

/// A block that writes a slot or a scratch chunk needs a credit from every block that uses it.
fn add_credits(wired: &mut Wired) {
    let mut debts = Vec::new();
    let mut add = |writer: BlockRef, user: BlockRef| {
        if writer != user && debts.last() != Some(&(packed(writer), packed(user))) {
            debts.push((packed(writer), packed(user)));
        }
    };
    wired.messages.iter().for_each(|it| add(block_of(it.from.at), block_of(it.to.at)));
    for (rank, body) in wired.ranks.iter().enumerate().filter(|(_, it)| it.blocks.len() > 1) {
        let mut uses = Vec::new();
        for (index, block) in body.blocks.iter().enumerate() {
            let block_ref = (Rank::new(rank), BlockId::new(index));
            for it in block.steps.iter().flat_map(|step| body.moves_of(step)) {
                for (side, operand) in body.operands[it.operand_range()].iter().enumerate() {
                    if let Place::Chunk(slot) = operand.place
                        && slot.buffer == Buffer::Scratch
                    {
                        uses.push((slot.offset, block_ref, side >= it.sources as usize));
                    }
                }
            }
        }
        uses.sort_unstable();
        uses.dedup();
        for users in uses.chunk_by(|a, b| a.0 == b.0) {
            for &(_, writer, _) in users.iter().filter(|(.., writes)| *writes) {
                users.iter().for_each(|&(_, user, _)| add(writer, user));
            }
        }
    }
    debts.sort_unstable();
    debts.dedup();
    for (writer, user) in debts {
        let ((rank, block), (user_rank, user_block)) = (unpacked(writer), unpacked(user));
        wired.ranks[rank.index()].blocks[block.index()].credit_waits.push(user);
        push_signal(&mut wired.ranks[user_rank.index()].blocks[user_block.index()].credits, rank);
    }
}

fn add_releases(wired: &mut Wired, visits: Visits) {
    let mut release = Vec::new();
    for (rank, body) in wired.ranks.iter().enumerate() {
        let rank = Rank::new(rank);
        for (index, block) in body.blocks.iter().enumerate() {
            // Where peers only read each other, the wait with which a rank ends needs no fence
            // before its signal: the reads are over once their values have been stored.
            let only_awaits_reads = body.blocks.len() == 1
                && !visits.writes
                && block
                    .steps
                    .last()
                    .is_some_and(|it| it.moves.is_empty() && it.signals.is_empty());
            let fenced = &block.steps[..block.steps.len() - usize::from(only_awaits_reads)];
            for wait in fenced.iter().flat_map(|step| &step.waits) {
                let (from, block) = unpacked(wait.word);
                let scope = if from == rank { Scope::Device } else { Scope::System };
                release.push((StepRef { rank: from, block, step: wait.step }, scope));
            }
            // Between ranks a credit follows reads only; within one it may follow writes too.
            if block.credits.iter().any(|credit| credit.rank == rank) {
                let step = block.steps.len() as u32 - 1;
                release.push((StepRef { rank, block: BlockId::new(index), step }, Scope::Device));
            }
        }
    }
    for (at, scope) in release {
        let step =
            &mut wired.ranks[at.rank.index()].blocks[at.block.index()].steps[at.step as usize];
        step.release = step.release.max(scope);
    }
}

/// Numbers each rank's words in the order in which the steps name them, so that words which are
/// used together share a cache line.
fn number_words(wired: &mut Wired) {
    let mut words = vec![Vec::new(); wired.ranks.len()];
    let mut numbers = vec![FxHashMap::default(); wired.ranks.len()];
    let mut number = |home: Rank, (rank, block): BlockRef, credit| {
        let (words, word) = (&mut words[home.index()], Word { rank, block, credit });
        *numbers[home.index()].entry(word).or_insert_with(|| {
            words.push(word);
            words.len() as u32 - 1
        })
    };
    for (rank, body) in wired.ranks.iter_mut().enumerate() {
        for (index, block) in body.blocks.iter_mut().enumerate() {
            let own = (Rank::new(rank), BlockId::new(index));
            for (position, step) in block.steps.iter_mut().enumerate() {
                for wait in &mut step.waits {
                    wait.word = number(own.0, unpacked(wait.word), false);
                }
                for word in block.credit_waits.iter_mut().take_while(|_| position == 0) {
                    *word = number(own.0, unpacked(*word), true);
                }
                step.signals.iter_mut().for_each(|it| it.word = number(it.rank, own, false));
            }
            block.credits.iter_mut().for_each(|it| it.word = number(it.rank, own, true));
        }
    }
    wired.ranks.iter_mut().zip(words).for_each(|(rank, words)| rank.words = words);
}
