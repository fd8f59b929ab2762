//! No tile overwrites a slot before the tile that last had it is done with it.
//!
//! A block gives its credits when it has ended a tile, and awaits its own before it starts the tile
//! that takes over that tile's slots. So if a block that writes a slot has the credit of each block
//! that uses it, all of the one tile's accesses come before the other's first write, and the other
//! tile's reads come after that write by [`super::order`]. An outbox slot has been forwarded by the
//! time that its receiver gives a credit. Credits go back in time, so they close no cycle.

use super::{Verdict, each_rank, reaches, refuse, require, steps_of, word_reached};
use crate::wired::{Place, Scope, Wired, WiredRank, Word};
use msccl_compiler::{BlockId, Buffer, Rank};

type Creditors = Vec<(Rank, BlockId)>;

pub(super) fn check(wired: &Wired) -> Verdict {
    // For each rank and word, whether a block awaits it as a credit.
    let mut awaited: Vec<_> = wired.ranks.iter().map(|it| vec![false; it.words.len()]).collect();
    for (rank, body) in each_rank(wired) {
        let of_block = |block| creditors(wired, rank, block, &mut awaited[rank.index()]);
        let creditors = (0..body.blocks.len()).map(of_block).collect::<Verdict<Vec<_>>>()?;
        check_writes(wired, rank, body, &creditors)?;
    }
    for (rank, body) in each_rank(wired) {
        for (block, it) in body.blocks.iter().enumerate() {
            let own = Word { rank, block: BlockId::new(block), credit: true };
            for &credit in &it.credits {
                let to = credit.rank.index();
                let heard = word_reached(wired, rank, credit).is_some_and(|word| {
                    wired.ranks[to].words.get(word as usize) == Some(&own)
                        && awaited[to][word as usize]
                });
                require!(
                    heard,
                    Credit,
                    "rank {to} does not await the credit of rank {rank} block {block}"
                );
            }
        }
    }
    Ok(())
}

/// The blocks, in order, whose credit a block awaits and gets.
fn creditors(wired: &Wired, rank: Rank, block: usize, awaited: &mut [bool]) -> Verdict<Creditors> {
    let (body, mut found) = (&wired.ranks[rank.index()], Creditors::new());
    for &number in &body.blocks[block].credit_waits {
        let given = body.words.get(number as usize).and_then(|word| {
            let giver = wired.ranks.get(word.rank.index())?.blocks.get(word.block.index())?;
            let release = giver.steps.last()?.release;
            reaches(wired, word.rank, &giver.credits, (rank, number)).then_some((word, release))
        });
        let Some((word, release)) = given else {
            refuse!(Credit, "rank {rank} block {block} awaits a credit that is never given")
        };
        // Another rank has only read the slot. A block of this one may have written it.
        let fenced = word.rank != rank || release >= Scope::Device;
        require!(fenced, Fence, "rank {rank} block {} gives a credit without a fence", word.block);
        found.push((word.rank, word.block));
        awaited[number as usize] = true;
    }
    found.sort_unstable();
    Ok(found)
}

fn check_writes(wired: &Wired, rank: Rank, body: &WiredRank, creditors: &[Creditors]) -> Verdict {
    let has_credit = |writer: BlockId, user: (Rank, BlockId)| {
        user == (rank, writer) || creditors[writer.index()].binary_search(&user).is_ok()
    };
    // Each is a scratch chunk and a block.
    let (mut users, mut writers) = (Vec::new(), Vec::new());
    for (at, step) in steps_of(rank, body) {
        for it in body.moves_of(step) {
            for (side, operand) in (0..).zip(&body.operands[it.operand_range()]) {
                let writes = side >= it.sources;
                match operand.place {
                    Place::Message { index, chunk: 0 } if writes => {
                        let to = wired.messages[index as usize].to.at;
                        let safe = has_credit(at.block, (to.rank, to.block));
                        require!(safe, Credit, "{at} may overwrite what {to} has yet to read");
                    }
                    Place::Chunk(slot)
                        if slot.buffer == Buffer::Scratch && body.blocks.len() > 1 =>
                    {
                        users.push((slot.offset, at.block));
                        writers.extend(writes.then_some((slot.offset, at.block)));
                    }
                    _ => {}
                }
            }
        }
    }
    for list in [&mut users, &mut writers] {
        list.sort_unstable();
        list.dedup();
    }
    for (chunk, writer) in writers {
        let of_chunk = users[users.partition_point(|it| it.0 < chunk)..].iter();
        for &(_, user) in of_chunk.take_while(|it| it.0 == chunk) {
            require!(
                has_credit(writer, (rank, user)),
                Credit,
                "rank {rank} block {writer} may overwrite scratch chunk {chunk} while block {user} uses it"
            );
        }
    }
    Ok(())
}
