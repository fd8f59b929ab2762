//! Joins moves of neighbouring chunks into one, so that a loop over chunks costs one message.
//!
//! A move joins the one that wrote the chunk before its destination, if both come from one line,
//! all their operands adjoin, and nothing between them stands in the way. Chunks on a long path
//! stay apart: there, each can start its next hop while the others are still on the way.

use super::Move;
use super::chunk_map::{Extents, MoveId};
use crate::Slot;
use crate::attribution::Recorder;

/// The longest path, in messages, on which chunks are joined.
const HOPS: u8 = 2;
/// MSCCL's runtimes take at most 71 chunks in a step.
const CHUNKS: u32 = 64;

pub(super) fn merge(moves: &mut Vec<Move>, recorder: &mut Recorder) {
    let extents = Extents::of(moves);
    let stages = stages(moves, &extents);
    if stages.iter().all(Option::is_none) {
        return;
    }
    let mut writers = extents.map(None::<MoveId>);
    let mut users = extents.map(None::<MoveId>);
    for index in 0..moves.len() {
        let it = &moves[index];
        let (destination, count) = (it.destination, it.count);
        let before = destination.offset.checked_sub(1).map(|offset| Slot { offset, ..destination });
        let host = before.and_then(|slot| writers.max(slot, 1)).filter(|&host| {
            stages[index].is_some()
                && stages[index] == stages[host.index()]
                && continues(&moves[host.index()], it)
                && users.max(destination, count) < Some(host)
                && it.sources.iter().all(|&source| writers.max(source, count) < Some(host))
        });
        let id = host.or(Some(MoveId::new(index)));
        it.slots().for_each(|slot| users.raise(slot, count, id));
        writers.get_mut(destination, count).fill(id);
        if let Some(host) = host {
            let Move { statements, absorbed, .. } = moves[index];
            let host = &mut moves[host.index()];
            host.count += count;
            recorder.add(&mut host.statements, statements);
            recorder.add(&mut host.absorbed, absorbed);
            moves[index].count = 0;
        }
    }
    moves.retain(|it| it.count > 0);
}

fn continues(first: &Move, second: &Move) -> bool {
    (first.span, first.lane) == (second.span, second.lane)
        && first.count + second.count <= CHUNKS
        && first.slots().map(|slot| slot.plus(first.count)).eq(second.slots())
}

/// For each move on no path longer than [`HOPS`], the hops that its result has made.
fn stages(moves: &[Move], extents: &Extents) -> Vec<Option<u8>> {
    let hop = |it: &Move, source, hops: u8| hops.saturating_add(it.is_remote(source).into());
    let mut behind = extents.map(0);
    let mut stages = Vec::with_capacity(moves.len());
    for it in moves {
        let hops = it.sources.iter().map(|&source| hop(it, source, behind.max(source, it.count)));
        let hops = hops.max().unwrap_or(0);
        behind.get_mut(it.destination, it.count).fill(hops);
        stages.push(Some(hops));
    }
    let mut ahead = extents.map(0);
    for (it, stage) in moves.iter().zip(&mut stages).rev() {
        let hops = ahead.max(it.destination, it.count);
        ahead.get_mut(it.destination, it.count).fill(0);
        for &source in &it.sources {
            ahead.raise(source, it.count, hop(it, source, hops));
        }
        *stage = stage.filter(|behind| behind.saturating_add(hops) <= HOPS);
    }
    stages
}
