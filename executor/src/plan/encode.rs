//! Encodes a proved program. Every transfer becomes one move for each of its chunks.

use super::pages::{self, Move, Pages, Part};
use super::wiring::{BlockRef, Connection, Wiring, block_of, links};
use super::{Plan, RankPlan, unplaced};
use crate::{Error, Result};
use msccl_compiler::{
    BlockId, Buffer, Operand, Program, Protocol, Provenance, Rank, Slot, Step, StepRef, Variant,
};
use msccl_kernels::records::*;
use rustc_hash::{FxHashMap, FxHasher};
use std::collections::{BTreeSet, VecDeque};
use std::hash::Hasher;
use std::sync::Arc;

/// A page counts its entries in 16 bits.
const MOST_OPERANDS: usize = 60_000;

struct Encoder<'a> {
    program: &'a Program,
    protocol: Protocol,
    provenance: Provenance,
    wiring: Wiring,
    /// The slots of messages not yet encoded on their sender; `wiring` keeps the receiver's.
    unsent: FxHashMap<Connection, VecDeque<u32>>,
    /// Whether any rank reads or writes another's buffers, and whether any writes them.
    direct: bool,
    writes_to_peers: bool,
}

impl Plan {
    pub fn new(variant: Arc<Variant>, protocol: Protocol) -> Result<Self> {
        let program = variant.program();
        let transfers = || {
            program
                .steps()
                .flat_map(|(at, step)| step.transfers.iter().map(move |it| (at.rank, it)))
        };
        let on_peer = |rank, operands: &[Operand]| {
            operands.iter().any(|it| matches!(it, Operand::Chunks(slot) if slot.rank != rank))
        };
        let writes_to_peers = transfers().any(|(rank, it)| on_peer(rank, &it.destinations));
        let direct = writes_to_peers || transfers().any(|(rank, it)| on_peer(rank, &it.sources));
        let name = &program.header.name;
        if direct && variant.form() != msccl_compiler::Form::Direct {
            return Err(Error::usage(format!(
                "`{name}` touches its peers' buffers, so it cannot run as written; leave the optimiser on"
            )));
        }
        if transfers().any(|(_, it)| it.sources.len() + it.destinations.len() > MOST_OPERANDS) {
            return Err(Error::usage(format!(
                "a step of `{name}` has over {MOST_OPERANDS} operands"
            )));
        }

        let wiring = Wiring::new(&variant, protocol);
        let mut encoder = Encoder {
            program,
            protocol,
            provenance: Provenance::of(&variant.proofs()[0]),
            unsent: wiring.message_slots.clone(),
            wiring,
            direct,
            writes_to_peers,
        };
        let ranks: Vec<_> = program.shape().all_ranks().map(|rank| encoder.rank(rank)).collect();

        let mut hasher = FxHasher::default();
        hasher.write_u8(protocol as u8);
        ranks.iter().for_each(|rank| hasher.write(bytemuck::cast_slice(&rank.entries)));
        let moves = |step: &Step| step.transfers.iter().map(|it| it.count).sum::<u32>();
        let operands = |rank: &RankPlan| {
            let is_operand = |it: &&Entry| (KIND_INPUT..=KIND_FLAGGED).contains(&it.kind);
            rank.entries.iter().filter(is_operand).count() as u32
        };
        let Encoder { provenance, wiring, .. } = encoder;
        Ok(Plan {
            protocol,
            blocks: ranks.iter().map(|rank| rank.blocks).max().unwrap_or(1),
            slots: wiring.slots,
            progress_words: wiring.most_words().next_multiple_of(16),
            steps: program.steps().map(|(at, _)| at.step + 1).max().unwrap_or(0),
            width: program.steps().map(|(_, step)| moves(step)).max().unwrap_or(0).max(1),
            operands: ranks.iter().map(operands).max().unwrap_or(0),
            page_entries: ranks.iter().map(|rank| rank.page_entries).max().unwrap_or(1),
            fences: (ranks.iter().flat_map(|rank| &rank.entries))
                .any(|it| it.kind == KIND_STEP && it.flags & STEP_RELEASES_SYSTEM != 0),
            pipelines: wiring.slots > 0
                || wiring.waits.keys().any(|&at| moves(program.step(at)) > 0),
            keeps_positions: provenance.keeps_positions,
            sums_complete: provenance.sums_complete,
            writes_every_output: provenance.writes_every_output,
            fingerprint: hasher.finish(),
            ranks,
            variant,
        })
    }
}

impl Encoder<'_> {
    fn rank(&mut self, rank: Rank) -> RankPlan {
        let blocks = &self.program.ranks[rank.index()].blocks;
        let encode = |index: usize| {
            let steps = blocks.get(index).map_or(&[][..], |block| &block.steps);
            let mut pages = Pages::default();
            for (position, step) in steps.iter().enumerate() {
                let at = StepRef { rank, block: BlockId::new(index), step: position as u32 };
                let (parts, flags) = self.step(at, step, position + 1 == steps.len());
                pages.push_step(&parts, flags);
            }
            if steps.is_empty() {
                pages.push_step(&[], 0);
            }
            pages
        };
        pages::assemble((0..blocks.len().max(1)).map(encode).collect())
    }

    fn step(&mut self, at: StepRef, step: &Step, last: bool) -> (Vec<Part>, u8) {
        let block = block_of(at);
        let mut parts = Vec::new();
        for earlier in self.wiring.waits.get(&at).cloned().unwrap_or_default() {
            parts.push(Part::Wait(self.progress(at.rank, block_of(earlier), Some(earlier.step))));
        }
        if at.step == 0 {
            for creditor in self.wiring.creditors.remove(&block).unwrap_or_default() {
                parts.push(Part::CreditWait(self.progress(at.rank, creditor, None)));
            }
        }
        self.moves(at, step, &mut parts);

        let waiters = self.wiring.waiters.remove(&at).unwrap_or_default();
        let mut flags = 0;
        for waiter in waiters.iter().filter(|&&waiter| !self.only_awaits_reads(waiter)) {
            flags |=
                if waiter.rank == at.rank { STEP_RELEASES_DEVICE } else { STEP_RELEASES_SYSTEM };
        }
        for rank in waiters.iter().map(|waiter| waiter.rank).collect::<BTreeSet<_>>() {
            parts.push(Part::Signal(self.progress(rank, block, Some(at.step))));
        }
        if last {
            for rank in self.wiring.debtors.remove(&block).unwrap_or_default() {
                // Between ranks a credit follows reads only; within one it may follow writes too.
                flags |= if rank == at.rank { STEP_RELEASES_DEVICE } else { 0 };
                parts.push(Part::CreditSignal(self.progress(rank, block, None)));
            }
        }
        (parts, flags)
    }

    /// Where peers only read each other, the wait with which a rank ends needs no fence before its
    /// signal: the reads are over once their values have been stored.
    fn only_awaits_reads(&self, waiter: StepRef) -> bool {
        let ends_rank = match &self.program.ranks[waiter.rank.index()].blocks[..] {
            [block] => block.steps.len() == waiter.step as usize + 1,
            _ => false,
        };
        ends_rank && !self.writes_to_peers && self.program.step(waiter).transfers.is_empty()
    }

    /// The word on `rank` that follows `block`'s steps, or with no step its credits.
    fn progress(&mut self, rank: Rank, block: BlockRef, step: Option<u32>) -> Entry {
        let word = self.wiring.word(rank, block, step.is_none());
        Entry {
            address: unplaced(rank.index(), word * 8),
            index: step.unwrap_or(0),
            peer: block.0.0,
            kind: KIND_PROGRESS,
            flags: 0,
        }
    }

    fn moves(&mut self, at: StepRef, step: &Step, parts: &mut Vec<Part>) {
        let mut facts = self.provenance.step(at).to_vec().into_iter();
        for transfer in &step.transfers {
            let sides = transfer.sources.iter().map(|&it| (it, true));
            let operands: Vec<_> = (sides
                .chain(transfer.destinations.iter().map(|&it| (it, false))))
            .map(|(operand, read)| (operand, self.message(at.rank, operand, read)))
            .collect();
            let seen = self.direct || links(&transfer.destinations).next().is_some();
            let unseen = if seen { 0 } else { MOVE_UNSEEN };
            for (chunk, facts) in (0..transfer.count).zip(&mut facts) {
                let mut entries: Vec<_> = (operands.iter())
                    .map(|&(operand, message)| match operand {
                        Operand::Chunks(slot) => self.chunk(at.rank, slot.plus(chunk)),
                        Operand::Link { .. } => Entry { index: message.index + chunk, ..message },
                    })
                    .collect();
                for &source in &facts.fresh_sources {
                    entries[usize::from(source)].flags |= OPERAND_FRESH;
                }
                parts.push(Part::Move(Move {
                    operands: entries,
                    sources: transfer.sources.len(),
                    position: facts.position,
                    flags: unseen | if facts.completes_sum { MOVE_COMPLETES } else { 0 },
                }));
            }
        }
    }

    /// The first slot of a link's next message.
    fn message(&mut self, rank: Rank, operand: Operand, read: bool) -> Entry {
        let Operand::Link { peer, channel } = operand else { return Entry::default() };
        let (queues, connection) = match read {
            true => (&mut self.wiring.message_slots, (peer, rank, channel)),
            false => (&mut self.unsent, (rank, peer, channel)),
        };
        let slot = queues.get_mut(&connection).and_then(VecDeque::pop_front);
        Entry {
            address: unplaced(connection.1.index(), 0),
            index: slot.expect("the proof has a receive for every send"),
            peer: peer.0,
            kind: if self.protocol == Protocol::Simple { KIND_STAGING } else { KIND_FLAGGED },
            flags: 0,
        }
    }

    fn chunk(&self, rank: Rank, slot: Slot) -> Entry {
        let per_segment = self.program.shape().segment_chunks;
        let (segment, position) = (u64::from(slot.offset / per_segment), slot.offset % per_segment);
        let (kind, address, index) = match slot.buffer {
            Buffer::Input => (KIND_INPUT, segment, position),
            Buffer::Output => (KIND_OUTPUT, segment, position),
            Buffer::Scratch => (KIND_STAGING, unplaced(rank.index(), 0), slot.offset),
        };
        let flags = if slot.rank == rank { 0 } else { OPERAND_ON_PEER };
        Entry { address, index, peer: slot.rank.0, kind, flags }
    }
}
