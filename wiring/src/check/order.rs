//! Within a tile, every ordering that the proof relies on is given, and every wait ends.
//!
//! The proof orders two steps by a chain of three kinds of link: a block's own order, a wait and a
//! message. A barrier gives the first. A wait or a Simple message needs a release that is wide
//! enough for the waiter, and then chains as the proof's links do. A message with flags in its data
//! orders only itself, so each pair of steps that the proof ordered through messages needs a wait.
//!
//! Every wait is for a signal that is given, and goes forward in the proof's order. So no cycle
//! holds them up.

use super::{Verdict, each_rank, each_step, reaches, refuse, require, steps_of, word_reached};
use crate::wired::{Place, Scope, Step, Wait, Wired, WiredRank, Word};
use msccl_compiler::{BlockId, Protocol, Rank, StepRef};
use rustc_hash::FxHashMap;

/// How many steps of another block a block knows to have ended, and how many of those it is sure to
/// see the writes of.
#[derive(Clone, Copy, Default)]
struct Known {
    ended: u32,
    visible: u32,
}

/// `announced` has for each message the step of its sender that the receiver must wait for.
pub(super) fn check(wired: &Wired, announced: &[u32]) -> Verdict {
    let turns = Turns::new(wired);
    let mut implied: Vec<(StepRef, StepRef)> = Vec::new();
    if wired.messages.iter().any(|it| it.protocol != Protocol::Simple) {
        let pairs = wired.variant.proofs().iter().flat_map(|proof| proof.implied_waits());
        implied.extend(pairs.map(|&(earlier, later)| (later, earlier)));
        implied.sort_unstable();
    }
    let mut implied = implied.into_iter().peekable();
    let peers_only_read = each_rank(wired).all(|(rank, body)| {
        let mut written = body.moves.iter().flat_map(|it| body.operands_of(it).1);
        written.all(|it| !matches!(it.place, Place::Chunk(slot) if slot.rank != rank))
    });

    // For each rank and word, how many steps of the word's block are awaited.
    let mut awaited: Vec<Vec<u32>> = wired.ranks.iter().map(|it| vec![0; it.words.len()]).collect();
    let (mut known, mut needed) = (FxHashMap::<(Rank, BlockId), Known>::default(), Vec::new());
    for (at, body, step) in each_step(wired) {
        if at.step == 0 {
            known = FxHashMap::default();
        }
        for &wait in &step.waits {
            let (earlier, release) = signaller(wired, at, wait)?;
            require!(
                turns.of(earlier) < turns.of(at),
                Flag,
                "{at} waits for {earlier}, which may wait for it"
            );
            let it = known.entry((earlier.rank, earlier.block)).or_default();
            it.ended = it.ended.max(earlier.step + 1);
            if release == Scope::System || (release == Scope::Device && earlier.rank == at.rank) {
                it.visible = it.visible.max(earlier.step + 1);
            }
            let most = &mut awaited[at.rank.index()][wait.word as usize];
            *most = (*most).max(earlier.step + 1);
        }

        needed.extend_from_slice(&wired.variant.program().step(at).waits);
        needed.extend(std::iter::from_fn(|| implied.next_if(|it| it.0 == at)).map(|it| it.1));
        needed.extend(simple_senders(wired, body, step, announced));
        // Nothing follows such a step but the end of the call, for which reads need only be over.
        let ends_call = at.step as usize + 1 == wired.block(at).steps.len()
            && step.moves.is_empty()
            && step.signals.is_empty();
        for earlier in needed.drain(..).filter(|it| (it.rank, it.block) != (at.rank, at.block)) {
            let Known { ended, visible } =
                known.get(&(earlier.rank, earlier.block)).copied().unwrap_or_default();
            require!(ended > earlier.step, Flag, "{at} does not wait for {earlier}");
            let sees = visible > earlier.step || (ends_call && peers_only_read);
            require!(sees, Fence, "{at} may not see what {earlier} wrote");
        }
    }
    each_rank(wired).try_for_each(|(rank, body)| check_signals(wired, rank, body, &awaited))
}

/// The step whose signal ends `wait`, and what it releases.
fn signaller(wired: &Wired, at: StepRef, wait: Wait) -> Verdict<(StepRef, Scope)> {
    let find = || {
        let word = wired.ranks[at.rank.index()].words.get(wait.word as usize)?;
        let block = wired.ranks.get(word.rank.index())?.blocks.get(word.block.index())?;
        let step = block.steps.get(wait.step as usize)?;
        let earlier = StepRef { rank: word.rank, block: word.block, step: wait.step };
        reaches(wired, word.rank, &step.signals, (at.rank, wait.word))
            .then_some((earlier, step.release))
    };
    let Some(found) = find() else { refuse!(Flag, "{at} waits for a signal that is never given") };
    Ok(found)
}

fn simple_senders(
    wired: &Wired,
    body: &WiredRank,
    step: &Step,
    announced: &[u32],
) -> impl Iterator<Item = StepRef> {
    let sources = body.moves_of(step).iter().flat_map(|it| body.operands_of(it).0);
    sources.filter_map(|source| {
        let Place::Message { index, chunk: 0 } = source.place else { return None };
        let message = &wired.messages[index as usize];
        let step = announced[index as usize];
        (message.protocol == Protocol::Simple).then_some(StepRef { step, ..message.from.at })
    })
}

/// Only one block stores to a word, or its value would not say whose step has ended. And each store
/// is awaited, or it could land in a later call.
fn check_signals(wired: &Wired, rank: Rank, body: &WiredRank, awaited: &[Vec<u32>]) -> Verdict {
    for (at, step) in steps_of(rank, body) {
        let own = Word { rank, block: at.block, credit: false };
        for &signal in &step.signals {
            let (to, word) = (signal.rank.index(), word_reached(wired, rank, signal));
            let word = word.filter(|&it| wired.ranks[to].words.get(it as usize) == Some(&own));
            let Some(word) = word else {
                refuse!(Flag, "{at} stores to a word that is not its own")
            };
            let heard = awaited[to][word as usize] > at.step;
            require!(heard, Flag, "rank {to} does not await the signal of {at}");
        }
    }
    Ok(())
}

/// Each step's place in the proof's order, by rank, block and position.
struct Turns(Vec<Vec<Vec<u32>>>);

impl Turns {
    fn new(wired: &Wired) -> Turns {
        let blank =
            |body: &WiredRank| body.blocks.iter().map(|it| vec![0; it.steps.len()]).collect();
        let mut turns: Vec<Vec<_>> = wired.ranks.iter().map(blank).collect();
        for (turn, at) in (0..).zip(wired.variant.proofs()[0].order()) {
            turns[at.rank.index()][at.block.index()][at.step as usize] = turn;
        }
        Turns(turns)
    }

    fn of(&self, at: StepRef) -> u32 {
        self.0[at.rank.index()][at.block.index()][at.step as usize]
    }
}
