//! Turns each transfer into one move for each of its chunks.

use crate::wired::{Block, Move, Operand, Place, Step, WiredRank};
use msccl_compiler::{self as proved, Program, Transfer};
use smallvec::SmallVec;

/// What ranks do to each other's buffers.
#[derive(Clone, Copy, Default)]
pub(super) struct Visits {
    pub reads: bool,
    pub writes: bool,
}

impl Visits {
    pub fn of(program: &Program) -> Visits {
        let mut visits = Visits::default();
        for (at, step) in program.steps() {
            let on_peer =
                |it: &_| matches!(it, proved::Operand::Chunks(slot) if slot.rank != at.rank);
            for transfer in &step.transfers {
                visits.reads |= transfer.sources.iter().any(on_peer);
                visits.writes |= transfer.destinations.iter().any(on_peer);
            }
        }
        visits
    }
}

/// `sent` has the index of each send's message. Receives have theirs in turn.
pub(super) fn expand(program: &Program, sent: &[u32], visits: Visits) -> Vec<WiredRank> {
    let (mut received, mut sent) = (0.., sent.iter().copied());
    let mut add_transfer = |rank: &mut WiredRank, transfer: &Transfer| {
        let mut places = SmallVec::<[Place; 8]>::new();
        places.extend(transfer.sources.iter().map(|it| first_place(it, &mut received)));
        places.extend(transfer.destinations.iter().map(|it| first_place(it, &mut sent)));
        let sends =
            places[transfer.sources.len()..].iter().any(|it| matches!(it, Place::Message { .. }));
        for chunk in 0..transfer.count {
            rank.moves.push(Move {
                first_operand: rank.operands.len() as u32,
                sources: transfer.sources.len() as u32,
                destinations: transfer.destinations.len() as u32,
                unseen: !(sends || visits.reads || visits.writes),
                ..Move::default()
            });
            rank.operands.extend(places.iter().map(|&first| {
                let place = match first {
                    Place::Chunk(slot) => Place::Chunk(slot.plus(chunk)),
                    Place::Message { index, .. } => Place::Message { index, chunk },
                };
                Operand { place, fresh: false, summed: false, zero_copy: false }
            }));
        }
    };
    let expand_rank = |proved: &proved::RankProgram| {
        let mut rank = WiredRank::default();
        for block in &proved.blocks {
            let steps = block.steps.iter().map(|step| {
                let first = rank.moves.len() as u32;
                step.transfers.iter().for_each(|transfer| add_transfer(&mut rank, transfer));
                Step { moves: first..rank.moves.len() as u32, ..Step::default() }
            });
            let steps = steps.collect();
            rank.blocks.push(Block { steps, ..Block::default() });
        }
        rank
    };
    program.ranks.iter().map(expand_rank).collect()
}

fn first_place(operand: &proved::Operand, messages: &mut impl Iterator<Item = u32>) -> Place {
    match *operand {
        proved::Operand::Chunks(slot) => Place::Chunk(slot),
        proved::Operand::Link { .. } => {
            Place::Message { index: messages.next().expect("every link has a message"), chunk: 0 }
        }
    }
}
