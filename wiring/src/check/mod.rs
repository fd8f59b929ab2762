//! Checks that a wired program does what was proved. It shares no code with the wiring.
//!
//! It assumes a proved program, and guarantees that on interpreters and proxies which do what
//! [`crate::wired`] says, every run ends and computes what the proof's one run computes.
//!
//! - [`moves`]: the moves are the proved transfers, and each receive reads what its send wrote.
//! - [`slots`]: no two things share a slot, and each path allows what is done on it.
//! - [`routes`]: the proxy forwards each chunk, once, ahead of a signal that follows it.
//! - [`order`]: every ordering of the proof has a wait, a signal and a fence that is wide enough,
//!   and no wait can last for ever.
//! - [`reuse`]: no tile overwrites a slot before the tile that last had it is done with it.
//! - [`peers`]: no call overwrites what an earlier one still needs, or passes on the data of another.
//! - [`values`] and [`zero_copy`]: what the moves claim about their data is true.
//!
//! All tiles run the same steps, and meet only where one takes over another's slots. So one tile and
//! that one handover stand for any number of tiles. Calls meet only where one takes over another's
//! half of the arena. The peers' credits order that, provided that a call stays inside its half and
//! awaits every store that it is sent, and both are checked.
//!
//! A hazard lies in the memory of one rank, so a program that is safe in each placement is safe
//! when ranks differ in placement. It computes the same if its first reads are the same in each.
//!
//! The check asks for each ordering to be given by one wait. It would refuse a wiring that gave one
//! by a longer chain. Its time is linear in the chunks moved, but for sorting within a rank.

mod moves;
mod order;
pub(crate) mod peers;
mod reuse;
mod routes;
mod slots;
mod values;
mod zero_copy;

use crate::wired::{Signal, Step, Wired, WiredRank};
use msccl_compiler::{BlockId, Rank, StepRef};
use std::hash::{Hash, Hasher};

/// A wired program that has passed [`check`]. Nothing else can be encoded.
#[derive(Clone, Debug)]
pub struct Checked {
    wired: Wired,
    fingerprint: u64,
}

impl Checked {
    pub fn wired(&self) -> &Wired {
        &self.wired
    }

    /// Equal for programs that do the same.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }
}

/// The kinds of fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// A move is not the proved transfer, or a receive does not get its send.
    Moves,
    /// A slot is shared, or lies outside what the program reserves.
    Slots,
    /// A protocol or an access that its path does not allow.
    Path,
    /// The proxy would lose, misplace or hold back something.
    Route,
    /// A wait is missing, or would never end.
    Flag,
    /// A fence is missing, or too narrow.
    Fence,
    Credit,
    /// Ranks in different calls could go unnoticed, or a header would never come.
    Handshake,
    /// A move's position, a first read or the end of a sum is misstated.
    Values,
    ZeroCopy,
    /// The program is more than the pages can express.
    Limit,
    /// A launch lacks blocks, has too many to be resident, or is of the wrong routine.
    Grid,
    /// A launch's chunks or tiles do not cover the call, or do not fit their slots.
    Tiles,
    /// A direct launch has no program, or a wrong one, for a rank that withholds its buffers.
    Fallback,
    /// A short routine would do something else than the interpreter, or in another order.
    Short,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub rule: Rule,
    pub(crate) message: String,
}

pub(crate) type Verdict<T = ()> = Result<T, Fault>;

/// Returns a fault of the given rule.
macro_rules! refuse {
    ($rule:ident, $($message:tt)*) => {
        return Err($crate::Fault { rule: $crate::Rule::$rule, message: format!($($message)*) })
    };
}

/// Refuses unless the condition holds.
macro_rules! require {
    ($condition:expr, $($fault:tt)*) => {
        if !$condition {
            $crate::check::refuse!($($fault)*);
        }
    };
}
pub(crate) use {refuse, require};

/// Gives the first fault, if there is one.
pub fn check(wired: Wired) -> Result<Checked, Fault> {
    moves::check(&wired)?;
    slots::check(&wired)?;
    let announced = routes::check(&wired)?;
    order::check(&wired, &announced)?;
    reuse::check(&wired)?;
    peers::check(&wired)?;
    values::check(&wired)?;
    zero_copy::check(&wired)?;

    let header = &wired.variant.program().header;
    let mut hasher = rustc_hash::FxHasher::default();
    (header.shape.segment_chunks, header.authored_chunks, wired.variant.form()).hash(&mut hasher);
    (wired.footprint, &wired.ranks, &wired.messages).hash(&mut hasher);
    Ok(Checked { fingerprint: hasher.finish(), wired })
}

fn each_rank(wired: &Wired) -> impl Iterator<Item = (Rank, &WiredRank)> {
    wired.ranks.iter().enumerate().map(|(rank, body)| (Rank::new(rank), body))
}

/// Every step, by rank, then block, then position.
fn each_step(wired: &Wired) -> impl Iterator<Item = (StepRef, &WiredRank, &Step)> {
    each_rank(wired)
        .flat_map(|(rank, body)| steps_of(rank, body).map(move |(at, step)| (at, body, step)))
}

fn steps_of(rank: Rank, body: &WiredRank) -> impl Iterator<Item = (StepRef, &Step)> {
    body.blocks.iter().enumerate().flat_map(move |(block, it)| {
        let block = BlockId::new(block);
        (0..).zip(&it.steps).map(move |(step, it)| (StepRef { rank, block, step }, it))
    })
}

/// The word that a signal from `rank` ends up in, through its route if it crosses the network.
fn word_reached(wired: &Wired, rank: Rank, signal: Signal) -> Option<u32> {
    wired.ranks.get(signal.rank.index())?;
    if wired.paths.between(rank, signal.rank).is_network() {
        let route = wired.ranks[rank.index()].routes.get(signal.word as usize)?;
        return (route.peer == signal.rank).then_some(route.word);
    }
    Some(signal.word)
}

/// Whether one of `signals`, which `rank` gives, reaches `word` of rank `to`.
fn reaches(wired: &Wired, rank: Rank, signals: &[Signal], (to, word): (Rank, u32)) -> bool {
    let found = signals.binary_search_by_key(&to, |it| it.rank);
    found.is_ok_and(|index| word_reached(wired, rank, signals[index]) == Some(word))
}
