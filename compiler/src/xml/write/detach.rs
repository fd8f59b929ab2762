//! Moves the sends of each two-way block to a block of their own.
//!
//! Upstream, a full FIFO stops a sender's whole block, and with it the receives that its peers are
//! waiting for. A block that only sends holds up nothing but the steps that overwrite its sources.
//!
//! Every step keeps its place without its sends, so existing waits stay valid. A send waits for the
//! step that it came from. What came after it waits for it only where that may matter: a later step
//! of the block that writes its source, and any step of another block that waited past it.

use super::{Aliases, chunks_of, scratch};
use crate::{Block, BlockId, Operand, Program, Rank, RankProgram, Slot, Step, StepRef, Transfer};
use smallvec::smallvec;

/// `program` has no operands or waits on other ranks.
pub(super) fn detach_sends(program: &Program, aliases: Aliases<'_>) -> Program {
    let mut program = program.clone();
    for (rank, body) in aliases.shape.all_ranks().zip(&mut program.ranks) {
        for id in 0..body.blocks.len() {
            let transfers = || body.blocks[id].steps.iter().flat_map(|step| &step.transfers);
            let has_link = |side: &[Operand]| side.iter().any(|it| chunks_of(it).is_none());
            if transfers().any(|it| has_link(&it.sources))
                && transfers().any(|it| has_link(&it.destinations))
            {
                detach(rank, body, BlockId::new(id), aliases);
            }
        }
    }
    program
}

/// A detached send.
struct Send {
    from_step: u32,
    source: Slot,
    count: u32,
}

fn detach(rank: Rank, body: &mut RankProgram, id: BlockId, aliases: Aliases<'_>) {
    let sender = BlockId::new(body.blocks.len());
    let send_at = |index: usize| StepRef { rank, block: sender, step: index as u32 };
    let (mut sends, mut steps) = (Vec::<Send>::new(), Vec::new());
    let block = &mut body.blocks[id.index()];
    for (position, step) in (0..).zip(&mut block.steps) {
        let overwritten = |send: &Send| {
            step.transfers.iter().any(|it| {
                let mut stores = it.destinations.iter().filter_map(chunks_of);
                stores
                    .any(|store| aliases.ranges_meet((store, it.count), (send.source, send.count)))
            })
        };
        let latest = sends.iter().rposition(overwritten);
        step.waits.extend(latest.map(send_at));
        for transfer in &mut step.transfers {
            let Some((source, send)) = take_send(transfer, rank, &mut body.scratch_chunks) else {
                continue;
            };
            sends.push(Send { from_step: position, source, count: send.count });
            let waits = smallvec![StepRef { rank, block: id, step: position }];
            steps.push(Step { waits, transfers: smallvec![send], span: step.span });
        }
        step.transfers.retain(|transfer| !transfer.destinations.is_empty());
    }
    let span = block.span;
    for step in body.blocks.iter_mut().flat_map(|block| &mut block.steps) {
        let awaited = step.waits.iter().filter(|wait| wait.block == id).map(|wait| wait.step).max();
        let passed = sends.iter().rposition(|send| Some(send.from_step) <= awaited);
        step.waits.extend(passed.map(send_at));
    }
    body.blocks.push(Block { steps, span });
}

/// Leaves the transfer's result in memory, and gives that place and the transfer that sends it.
fn take_send(
    transfer: &mut Transfer,
    rank: Rank,
    scratch_chunks: &mut u32,
) -> Option<(Slot, Transfer)> {
    transfer.destinations.iter().find(|it| chunks_of(it).is_none())?;
    let (stores, links) =
        transfer.destinations.iter().copied().partition(|it| chunks_of(it).is_some());
    transfer.destinations = stores;
    let source = match (&transfer.sources[..], &transfer.destinations[..]) {
        ([Operand::Chunks(slot)], _) | (_, [Operand::Chunks(slot), ..]) => *slot,
        _ => {
            let spare = scratch(rank, *scratch_chunks);
            *scratch_chunks += transfer.count;
            transfer.destinations.push(Operand::Chunks(spare));
            spare
        }
    };
    let sources = smallvec![Operand::Chunks(source)];
    Some((source, Transfer { sources, destinations: links, ..*transfer }))
}
