//! The wired program: all that the kernels and the proxies will do, for one tile of a call.
//!
//! It has the proved program's ranks, blocks and steps, under the same numbers.
//!
//! - A step *waits* on progress words, makes its *moves*, and then *signals*: it stores its own
//!   number to its block's progress word on each rank that waits for it.
//! - A message has *slots* of its own for a whole tile, so a sender never blocks within a tile.
//! - Slots and scratch are used again `Tiling::in_flight` tiles later. Before a block starts that
//!   tile, it awaits a *credit* from each block that used what it is going to overwrite.
//! - Across a network, each signal has a *route*, along which the proxy first sends the slots that
//!   the signal announces. An LL message has no signal, so its route has the proxy watch its lines.
//! - A rank swaps call headers with its *peers*. A header is the credit for the sender's arena, and shows
//!   whether the two are in the same call.
//!
//! Nothing here is a length or an address: a move names only its chunk's position, and a slot only
//! its number. The fields are open, since nothing trusts them before [`crate::check`].

use crate::{Footprint, Paths};
use msccl_compiler::{BlockId, Buffer, Protocol, Rank, Slot, StepRef, Variant};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use std::ops::Range;
use std::sync::Arc;

#[derive(Clone, Debug)]
pub struct Wired {
    pub variant: Arc<Variant>,
    pub paths: Paths,
    pub ranks: Vec<WiredRank>,
    /// By the step that receives them.
    pub messages: Vec<Message>,
    pub footprint: Footprint,
    pub values: Values,
}

impl Wired {
    /// False if it parks chunks where a ragged buffer has no room, leaves an input unscaled, rounds
    /// sums early, or has instances that some counts cannot be split among. The staged form then has
    /// to stand in.
    pub fn serves_every_call(&self) -> bool {
        let header = &self.variant.program().header;
        let splits = header
            .authored_chunks
            .is_some_and(|it| it > 1 && !it.is_multiple_of(header.shape.segment_chunks));
        let moves_borders = splits && header.shape.collective.kind().reduces();
        let Values { keep_positions, outputs_written, .. } = self.values;
        keep_positions && outputs_written && !moves_borders && !self.variant.rounds_early()
    }

    pub fn block(&self, at: StepRef) -> &Block {
        &self.ranks[at.rank.index()].blocks[at.block.index()]
    }

    pub fn step(&self, at: StepRef) -> &Step {
        &self.block(at).steps[at.step as usize]
    }
}

#[derive(Clone, Debug, Default, Hash)]
pub struct WiredRank {
    pub blocks: Vec<Block>,
    pub moves: Vec<Move>,
    pub operands: Vec<Operand>,
    /// The progress words that this rank waits on.
    pub words: Vec<Word>,
    /// One for each progress word of this rank's outbox.
    pub routes: Vec<ProxyRoute>,
    pub line_routes: Vec<LineRoute>,
    /// In order, and with this rank among them.
    pub peers: Vec<Rank>,
}

impl WiredRank {
    pub fn moves_of(&self, step: &Step) -> &[Move] {
        &self.moves[step.moves.start as usize..step.moves.end as usize]
    }

    /// Its sources, and its destinations.
    pub fn operands_of(&self, it: &Move) -> (&[Operand], &[Operand]) {
        self.operands[it.operand_range()].split_at(it.sources as usize)
    }
}

#[derive(Clone, Debug, Default, Hash)]
pub struct Block {
    /// Words of this rank, awaited before the first step of a tile that uses slots again.
    pub credit_waits: Vec<u32>,
    pub steps: Vec<Step>,
    /// Given after the last step, and under its release.
    pub credits: Vec<Signal>,
}

#[derive(Clone, Debug, Default, Hash)]
pub struct Step {
    /// It starts only once these of the rank's peers are known to be in the same call.
    pub awaits_headers: Headers,
    pub waits: SmallVec<[Wait; 2]>,
    pub moves: Range<u32>,
    pub release: Scope,
    /// In the order of their ranks.
    pub signals: SmallVec<[Signal; 2]>,
}

/// Some of a rank's peers, whose call headers a step may wait for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Headers {
    #[default]
    None,
    /// Those that store to the rank's arena. The others can write only its inbox, and their headers may have a
    /// network to cross.
    OfArenaPeers,
    All,
}

/// Who is sure to see a block's writes on seeing a step's signal. The waiter always acquires.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Scope {
    /// Nobody. The signal only says that the block's reads are over.
    #[default]
    None,
    /// The blocks of the same rank.
    Device,
    System,
}

/// A word that one block stores to: its progress, or else its credits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Word {
    pub rank: Rank,
    pub block: BlockId,
    pub credit: bool,
}

/// Lasts until a word of the waiting rank says that `step` of the word's block has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Wait {
    pub word: u32,
    pub step: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Signal {
    pub rank: Rank,
    /// A word of that rank. Across a network it is a word of the outbox, and so names a route.
    pub word: u32,
}

/// One chunk of a transfer.
#[derive(Clone, Copy, Debug, Default, Hash)]
pub struct Move {
    pub first_operand: u32,
    pub sources: u32,
    pub destinations: u32,
    /// The chunk's place in its segment, which decides its length.
    pub position: u32,
    /// A sum gets its last term here, so an average divides here.
    pub completes_sum: bool,
    /// No other rank can tell whether it has run, so the CPU makes it after the step's signals.
    pub unseen: bool,
}

impl Move {
    pub fn operand_range(&self) -> Range<usize> {
        let first = self.first_operand as usize;
        first..first + (self.sources + self.destinations) as usize
    }
}

#[derive(Clone, Copy, Debug, Hash)]
pub struct Operand {
    pub place: Place,
    /// An input that no step has read into a value yet, which a pre-multiplied sum must scale.
    pub fresh: bool,
    /// A sum of several inputs, which an average of narrow floats has divided already.
    pub summed: bool,
    /// A call with zero copy skips it: the proxy sends this message from a user's buffer, or has
    /// received this message straight into this destination.
    pub zero_copy: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// Scratch chunk `n` lies in slot `n`.
    Chunk(Slot),
    Message {
        index: u32,
        chunk: u32,
    },
}

#[derive(Clone, Copy, Debug, Hash)]
pub struct Message {
    pub from: End,
    pub to: End,
    pub chunks: u32,
    pub protocol: Protocol,
    /// The first of its slots on the receiver: in the arena, or across a network in the inbox.
    pub slot: u32,
    /// Across a network, the first of its slots on the sender.
    pub outbox_slot: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct End {
    pub at: StepRef,
    /// The transfer's position in the proved program's step.
    pub transfer: u32,
}

/// What the proxy does for one word of the outbox.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProxyRoute {
    pub peer: Rank,
    /// The word of the peer that it stands for.
    pub word: u32,
    pub credit: bool,
    /// One for each value that the word takes in a tile.
    pub batches: Vec<Batch>,
}

/// What the proxy does for the LL messages of one block to one peer. It awaits each batch's lines in turn.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LineRoute {
    pub peer: Rank,
    pub block: BlockId,
    /// One for each step that sends any.
    pub batches: Vec<Batch>,
}

/// Chunks that the proxy sends once `step` has signalled, and the signal after them. On a [`LineRoute`] it sends
/// them once `step` has written all their lines.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Batch {
    pub step: u32,
    /// In the order of their slots.
    pub chunks: Vec<Forwarded>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Forwarded {
    pub outbox_slot: u32,
    pub inbox_slot: u32,
    /// As in [`Move`].
    pub position: u32,
    /// With zero copy: where the sender has the same bytes, and where the receiver wants them.
    pub source: Option<UserChunk>,
    pub target: Option<UserChunk>,
}

/// A chunk of a rank's own input or output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct UserChunk {
    pub is_output: bool,
    pub segment: u16,
    pub position: u32,
}

impl UserChunk {
    /// `None` for scratch.
    pub(crate) fn of(slot: Slot, segment_chunks: u32) -> Option<UserChunk> {
        (slot.buffer != Buffer::Scratch).then_some(UserChunk {
            is_output: slot.buffer == Buffer::Output,
            segment: (slot.offset / segment_chunks) as u16,
            position: slot.offset % segment_chunks,
        })
    }
}

/// What holds of all the values that a program moves. It decides which calls the program can serve.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Values {
    /// No value is put at another position of a segment than the one it came from, so the last
    /// chunks of a segment may be short.
    pub keep_positions: bool,
    /// Every output is a sum of as many terms as there are ranks, so integers can be averaged.
    pub sums_complete: bool,
    /// No output is an input that nothing has read, which a pre-multiplied sum would leave unscaled.
    pub outputs_written: bool,
}
