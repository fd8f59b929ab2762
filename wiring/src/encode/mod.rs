//! Encodes one rank of a checked program, entry for entry. It decides nothing.

mod executable;
mod pages;
mod short;

pub use executable::{Connection, Executable, OWN_BOXES};
pub use short::Linked;
pub(crate) use short::short_loads;

use crate::wired::{self, Block, Headers, Place, Scope, Signal, Wired, WiredRank};
use crate::{Checked, Path};
use msccl_compiler::{Buffer, Protocol, Rank};
use msccl_kernels::records::*;
use pages::{Move, Pages, Part};

impl Checked {
    pub fn encode(&self, rank: Rank) -> Executable {
        let wired = self.wired();
        let encoder = Encoder { wired, rank, body: &wired.ranks[rank.index()] };
        // A rank without blocks still launches one.
        let idle = encoder.body.blocks.is_empty().then(Block::default);
        let blocks = encoder.body.blocks.iter().chain(&idle).map(|block| encoder.block(block));
        let short = short::Short::of(&encoder);
        Executable::new(self, rank, pages::assemble(blocks.collect()), short)
    }
}

/// The entries of a rank's longest block, if one page could hold any number.
pub(crate) fn longest_block(rank: &WiredRank) -> usize {
    let of_block = |block: &Block| {
        let of_step = |step: &wired::Step| {
            let moves = rank.moves_of(step).iter().map(|it| 1 + it.operand_range().len());
            1 + step.waits.len() + moves.sum::<usize>() + step.signals.len()
        };
        block.credit_waits.len()
            + block.steps.iter().map(of_step).sum::<usize>()
            + block.credits.len()
    };
    rank.blocks.iter().map(of_block).max().unwrap_or(0).max(1)
}

/// The memory that an entry's address is in, until [`Executable::place`] knows where that is.
#[derive(Clone, Copy)]
enum Memory {
    /// As the encoded rank maps it. For a rank across the network, the outbox stands in.
    Arena(Rank),
    Inbox,
    /// The slots that stand for those of the inbox and the outbox on a GPUDirect path.
    GpuInbox,
    GpuOutbox,
}

struct Encoder<'a> {
    wired: &'a Wired,
    rank: Rank,
    body: &'a WiredRank,
}

impl Encoder<'_> {
    fn block(&self, block: &Block) -> Pages {
        let mut pages = Pages::default();
        for (number, step) in (0..).zip(&block.steps) {
            let mut parts: Vec<_> =
                step.waits.iter().map(|it| Part::Wait(self.wait(it.word, it.step))).collect();
            if number == 0 {
                parts.extend(
                    block.credit_waits.iter().map(|&word| Part::CreditWait(self.wait(word, 0))),
                );
            }
            parts
                .extend(self.body.moves_of(step).iter().map(|it| Part::Move(self.encode_move(it))));
            parts.extend(step.signals.iter().map(|&it| Part::Signal(self.signal(it, number))));
            if number as usize + 1 == block.steps.len() {
                parts
                    .extend(block.credits.iter().map(|&it| Part::CreditSignal(self.signal(it, 0))));
            }
            let headers = match step.awaits_headers {
                Headers::None => 0,
                Headers::OfArenaPeers => STEP_AWAITS_HEADERS | STEP_ONLY_ARENA_PEERS,
                Headers::All => STEP_AWAITS_HEADERS,
            };
            pages.push_step(&parts, release_flags(step.release) | headers);
        }
        if block.steps.is_empty() {
            pages.push_step(&[], 0);
        }
        pages
    }

    /// Where what `sender` stores for this rank arrives.
    fn arrivals(&self, sender: Rank) -> Memory {
        match self.wired.paths.between(sender, self.rank) {
            Path::Peer { .. } => Memory::Arena(self.rank),
            Path::HostMemory | Path::Network(_) => Memory::Inbox,
        }
    }

    /// The memory's index in the list that [`Executable::place`] takes, above an offset.
    fn address(&self, memory: Memory, offset: u32) -> u64 {
        let index = match memory {
            Memory::Arena(rank) => rank.index(),
            Memory::Inbox => self.wired.ranks.len(),
            Memory::GpuInbox => self.wired.ranks.len() + 1,
            Memory::GpuOutbox => self.wired.ranks.len() + 2,
        };
        (index as u64) << 32 | u64::from(offset)
    }

    fn wait(&self, word: u32, step: u32) -> Entry {
        let signaller = self.body.words[word as usize].rank;
        self.progress(self.arrivals(signaller), word, signaller, step)
    }

    fn signal(&self, signal: Signal, step: u32) -> Entry {
        self.progress(Memory::Arena(signal.rank), signal.word, self.rank, step)
    }

    fn progress(&self, memory: Memory, word: u32, signaller: Rank, step: u32) -> Entry {
        let address = self.address(memory, word * size_of::<u64>() as u32);
        Entry { address, index: step, peer: signaller.0, kind: KIND_PROGRESS, flags: 0 }
    }

    fn encode_move(&self, it: &wired::Move) -> Move {
        let (sources, destinations) = self.body.operands_of(it);
        let read = sources.iter().map(|it| self.operand(it, false));
        Move {
            operands: read.chain(destinations.iter().map(|it| self.operand(it, true))).collect(),
            sources: sources.len(),
            position: it.position,
            flags: flag(it.unseen, MOVE_UNSEEN) | flag(it.completes_sum, MOVE_COMPLETES),
        }
    }

    fn operand(&self, operand: &wired::Operand, written: bool) -> Entry {
        let flags = flag(operand.fresh, OPERAND_FRESH)
            | flag(operand.summed, OPERAND_SUMMED)
            | flag(operand.zero_copy, OPERAND_ZERO_COPY);
        match operand.place {
            Place::Chunk(slot) => {
                let per_segment = self.wired.variant.program().shape().segment_chunks;
                let (segment, position) =
                    (u64::from(slot.offset / per_segment), slot.offset % per_segment);
                let (kind, address, index) = match slot.buffer {
                    Buffer::Input => (KIND_INPUT, segment, position),
                    Buffer::Output => (KIND_OUTPUT, segment, position),
                    Buffer::Scratch => {
                        (KIND_STAGING, self.address(Memory::Arena(self.rank), 0), slot.offset)
                    }
                };
                let flags = flags | flag(slot.rank != self.rank, OPERAND_ON_PEER);
                Entry { address, index, peer: slot.rank.0, kind, flags }
            }
            Place::Message { index, chunk } => {
                let it = &self.wired.messages[index as usize];
                let (peer, memory, slot) = match written {
                    true => (
                        it.to.at.rank,
                        Memory::Arena(it.to.at.rank),
                        it.outbox_slot.unwrap_or(it.slot),
                    ),
                    false => (it.from.at.rank, self.arrivals(it.from.at.rank), it.slot),
                };
                let is_put = it.protocol == Protocol::Simple
                    && self.wired.paths.between(self.rank, peer) == Path::GPU_DIRECT;
                let on_gpu = if written { Memory::GpuOutbox } else { Memory::GpuInbox };
                let memory = if is_put { on_gpu } else { memory };
                let kind =
                    if it.protocol == Protocol::Simple { KIND_STAGING } else { KIND_FLAGGED };
                Entry {
                    address: self.address(memory, 0),
                    index: slot + chunk,
                    peer: peer.0,
                    kind,
                    flags,
                }
            }
        }
    }
}

fn release_flags(scope: Scope) -> u8 {
    match scope {
        Scope::None => 0,
        Scope::Device => STEP_RELEASES_DEVICE,
        Scope::System => STEP_RELEASES_SYSTEM,
    }
}

fn flag(set: bool, bit: u8) -> u8 {
    if set { bit } else { 0 }
}
