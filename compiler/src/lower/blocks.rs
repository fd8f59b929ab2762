//! Deals one rank's work out to blocks.
//!
//! All work on one end of a connection shares a block. Hints and fused steps tie ends together.
//! Of the rest, a sending and a receiving end share a block where that costs nothing, or where the
//! budget calls for it. Local work comes last. Blocks past the budget fold onto the first.

use super::memory::Memory;
use super::{Work, local_work};
use crate::{BlockId, Channel, Code, Diagnostic, Operand, Rank};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::hash::Hash;

/// The large chunks that fit in the smallest FIFO of MSCCL's runtimes. Two blocks that each send
/// more than this to the other before they receive would hang there.
const FIFO_CHUNKS: u32 = 2;

/// This rank's end of a connection.
struct End {
    sends: bool,
    peer: Rank,
    channel: Channel,
    instance: u16,
    /// The rounds in which its first and last messages arrive.
    rounds: (u32, u32),
    /// Chunks in the last round so far, and in the fullest.
    in_last_round: u32,
    most_in_a_round: u32,
    partner: Option<usize>,
    block: Option<usize>,
}

impl End {
    fn is_free(&self) -> bool {
        self.partner.is_none() && self.block.is_none()
    }

    /// Ends that agree in this work in step, so neither would keep the other waiting.
    fn rhythm(&self) -> Option<(Channel, (u32, u32))> {
        (self.most_in_a_round <= FIFO_CHUNKS).then_some((self.channel, self.rounds))
    }
}

/// The block of each piece of work.
pub(super) fn assign(
    work: &[Work],
    memory: &Memory,
    budget: usize,
) -> Result<Vec<BlockId>, Vec<Diagnostic>> {
    let named = named_blocks(work, budget)?;
    let hinted = |it: &Work| Some(named[&(it.lane.instance, it.lane.block?)]);
    let (mut ends, end_of) = ends(work, hinted);
    pair(&mut ends, |end| Some((end.rhythm()?, end.peer)));
    pair(&mut ends, End::rhythm);
    let halves =
        ends.iter().filter(|end| end.block.is_none()).map(|end| 1 + end.is_free() as usize);
    if named.len() + halves.sum::<usize>() / 2 > budget {
        pair(&mut ends, |end| Some((end.channel, end.peer)));
        pair(&mut ends, |end| Some(end.channel));
    }

    // The instance that each block serves.
    let mut instances: Vec<u16> = named.keys().map(|&(instance, _)| instance).collect();
    let mut unplaced = Vec::from_iter(0..ends.len());
    unplaced.sort_by_key(|&end| ends[end].channel);
    for end in unplaced {
        if ends[end].block.is_none() {
            for end in ends[end].partner.into_iter().chain([end]) {
                ends[end].block = Some(instances.len());
            }
            instances.push(ends[end].instance);
        }
    }
    let fixed = work.iter().zip(end_of).map(|(it, end)| match end {
        Some(end) => ends[end].block,
        None => hinted(it),
    });
    let homes = local_work::place(work, fixed.collect(), instances, memory);
    Ok(homes.into_iter().map(|block| BlockId::new(block % budget)).collect())
}

/// The blocks that hints name, by instance and number. They come first.
fn named_blocks(
    work: &[Work],
    budget: usize,
) -> Result<BTreeMap<(u16, u16), usize>, Vec<Diagnostic>> {
    let mut named = BTreeMap::new();
    for it in work {
        named.extend(it.lane.block.map(|block| ((it.lane.instance, block), 0)));
        if named.len() > budget {
            let message =
                format!("the hints ask for more than the {budget} blocks a rank may have");
            let fault = Diagnostic::error(Code::Limit, message).label(it.span, "one too many");
            return Err(vec![fault.help("use fewer block numbers or fewer instances")]);
        }
    }
    named.values_mut().zip(0..).for_each(|(block, index)| *block = index);
    Ok(named)
}

/// The rank's ends, and one end of each piece of work that has any.
fn ends(work: &[Work], hinted: impl Fn(&Work) -> Option<usize>) -> (Vec<End>, Vec<Option<usize>>) {
    let mut ends: Vec<End> = Vec::new();
    let mut known = FxHashMap::default();
    let mut end_of = Vec::with_capacity(work.len());
    for it in work {
        let mut visit = |sends: bool, operand: Option<&Operand>| {
            let &Operand::Link { peer, channel } = operand? else { return None };
            let round = it.round + u32::from(sends);
            let index = *known.entry((sends, peer, channel)).or_insert(ends.len());
            if index == ends.len() {
                ends.push(End {
                    sends,
                    peer,
                    channel,
                    instance: it.lane.instance,
                    rounds: (round, round),
                    in_last_round: 0,
                    most_in_a_round: 0,
                    partner: None,
                    block: None,
                });
            }
            let end = &mut ends[index];
            let before = if end.rounds.1 == round { end.in_last_round } else { 0 };
            end.in_last_round = before + it.transfer.count;
            end.most_in_a_round = end.most_in_a_round.max(end.in_last_round);
            end.rounds.1 = round;
            end.block = end.block.or_else(|| hinted(it));
            Some(index)
        };
        let inward = visit(false, it.transfer.sources.first());
        let outward = visit(true, it.transfer.destinations.last());
        if let (Some(inward), Some(outward)) = (inward, outward) {
            (ends[inward].partner, ends[outward].partner) = (Some(outward), Some(inward));
        }
        end_of.push(inward.or(outward));
    }
    // A fused step has only its receive's hint, and its send may be the one that names the block.
    for end in 0..ends.len() {
        ends[end].block = ends[end].block.or_else(|| ends[ends[end].partner?].block);
    }
    (ends, end_of)
}

/// Makes partners of free sending and receiving ends that have the same key.
fn pair<K: Hash + Eq>(ends: &mut [End], key: impl Fn(&End) -> Option<K>) {
    let mut waiting: FxHashMap<K, smallvec::SmallVec<[usize; 2]>> = FxHashMap::default();
    for end in 0..ends.len() {
        let Some(key) = key(&ends[end]).filter(|_| ends[end].is_free()) else { continue };
        let others = waiting.entry(key).or_default();
        match others.last() {
            Some(&other) if ends[other].sends != ends[end].sends => {
                (ends[end].partner, ends[other].partner) = (Some(other), Some(end));
                others.pop();
            }
            _ => others.push(end),
        }
    }
}
