//! Within a tile no two things share a slot, all lie inside what the program reserves, and each path
//! allows what is done on it.

use super::{Verdict, each_rank, each_step, require};
use crate::wired::{Message, Place, Wired};
use crate::{Footprint, Path};
use msccl_compiler::{Form, Protocol};
use msccl_kernels::records::MAX_DIRECT_RANKS;

pub(super) fn check(wired: &Wired) -> Verdict {
    let Footprint { slots, progress_words, blocks, .. } = wired.footprint;
    // Ranges of slots: for each rank, those on the receiving side and those of the outbox.
    let mut taken = Vec::new();
    for ((rank, body), proved) in each_rank(wired).zip(&wired.variant.program().ranks) {
        let fits = body.words.len().max(body.routes.len()) <= progress_words as usize
            && body.blocks.len() <= blocks as usize;
        require!(fits, Slots, "rank {rank} has more words or blocks than are reserved");
        taken.extend([vec![(0, proved.scratch_chunks)], Vec::new()]);
    }
    for message in &wired.messages {
        check_path(wired, message)?;
        taken[2 * message.to.at.rank.index()].push((message.slot, message.chunks));
        let outbox = message.outbox_slot.map(|slot| (slot, message.chunks));
        taken[2 * message.from.at.rank.index() + 1].extend(outbox);
    }
    for (side, mut ranges) in taken.into_iter().enumerate() {
        ranges.sort_unstable();
        let (rank, mut free) = (side / 2, 0);
        for (first, count) in ranges {
            require!(u64::from(first) >= free, Slots, "slot {first} of rank {rank} is shared");
            free = u64::from(first) + u64::from(count);
        }
        require!(free <= slots.into(), Slots, "rank {rank} has more slots than are reserved");
    }
    check_visits(wired)
}

fn check_path(wired: &Wired, message: &Message) -> Verdict {
    let Message { from, to, protocol, .. } = *message;
    let path = wired.paths.between(from.at.rank, to.at.rank);
    let allowed = match path {
        Path::Peer { whole_lines, .. } => {
            message.outbox_slot.is_none() && (whole_lines || protocol != Protocol::Ll128)
        }
        Path::HostMemory => message.outbox_slot.is_none() && protocol != Protocol::Ll128,
        Path::Network(_) => message.outbox_slot.is_some() && protocol != Protocol::Ll128,
    };
    let in_kernel = [Protocol::Simple, wired.footprint.protocol].contains(&protocol);
    require!(allowed && in_kernel, Path, "{} cannot send in {protocol} on {path:?}", from.at);
    Ok(())
}

/// Only the Simple kernel, in a launch of the direct form, learns where the peers' buffers are.
fn check_visits(wired: &Wired) -> Verdict {
    let direct = wired.variant.form() == Form::Direct;
    let can_learn = wired.footprint.protocol == Protocol::Simple
        && wired.ranks.len() <= MAX_DIRECT_RANKS as usize;
    require!(
        !direct || can_learn,
        Path,
        "the direct form needs Simple, and {MAX_DIRECT_RANKS} ranks at most"
    );
    for (at, body, step) in each_step(wired) {
        for operand in body.moves_of(step).iter().flat_map(|it| &body.operands[it.operand_range()])
        {
            if let Place::Chunk(slot) = operand.place
                && slot.rank != at.rank
            {
                let coherent = matches!(
                    wired.paths.between(at.rank, slot.rank),
                    Path::Peer { coherent: true, .. }
                );
                require!(direct && coherent, Path, "{at} cannot reach {slot}");
            }
        }
    }
    Ok(())
}
