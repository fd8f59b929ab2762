//! Spells one transfer with XML's step types.
//!
//! A sum is built in one place, term by term and in the transfer's order, so floating-point results
//! keep their bits. Only the first two terms may change places, which no reduce op can tell. The
//! place is a destination if that is safe, and otherwise scratch that belongs to the block.

use super::{Aliases, Op, chunks_of};
use crate::xml::step_type::StepType::{self, *};
use crate::{Operand, Slot, Transfer};
use smallvec::SmallVec;

/// Chunks of the rank, or `None` for the next message.
type Term = Option<Slot>;

pub(super) struct Expander<'a> {
    pub aliases: Aliases<'a>,
    pub fused_steps: bool,
    pub most_chunks: u32,
    /// Where the block's own scratch starts, and how much of it is in use.
    pub spare: Slot,
    pub spare_chunks: u32,
    pub ops: Vec<Op>,
}

impl Expander<'_> {
    /// Both ends of a message have the same count, so both cut it in the same pieces.
    pub fn transfer(&mut self, transfer: &Transfer) {
        let sends = transfer.destinations.iter().filter(|it| chunks_of(it).is_none()).count();
        for start in (0..transfer.count).step_by(self.most_chunks as usize) {
            let shifted = |operand: &Operand| chunks_of(operand).map(|slot| slot.plus(start));
            let mut terms: SmallVec<[Term; 4]> = transfer.sources.iter().map(shifted).collect();
            let stores: SmallVec<[Slot; 2]> =
                transfer.destinations.iter().filter_map(shifted).collect();
            self.piece(&mut terms, &stores, sends, self.most_chunks.min(transfer.count - start));
        }
    }

    fn piece(&mut self, terms: &mut [Term], stores: &[Slot], sends: usize, count: u32) {
        if let Some(op) = self.single_step(terms, stores, sends, count) {
            self.ops.push(op);
            return;
        }
        let result = match *terms {
            [Some(source)] => source,
            _ => self.accumulate(terms, stores.first().copied(), count),
        };
        for &store in stores {
            if !self.aliases.always_same(result, store) {
                self.push(Copy, Some(result), Some(store), count);
            }
        }
        for _ in 0..sends {
            self.push(Send, Some(result), None, count);
        }
    }

    /// The step that does the whole transfer, if it is a copy or a receive that has one.
    fn single_step(&self, terms: &[Term], stores: &[Slot], sends: usize, count: u32) -> Option<Op> {
        let kind = match (terms, stores.len(), sends) {
            ([Some(_)], 1, 0) => Copy,
            _ if !self.fused_steps => return None,
            ([None], 1, 1) => ReceiveCopySend,
            ([None, Some(_)] | [Some(_), None], 1, 0) => ReceiveReduceCopy,
            ([None, Some(_)] | [Some(_), None], 0, 1) => ReceiveReduceSend,
            ([None, Some(_)] | [Some(_), None], 1, 1) => ReceiveReduceCopySend,
            _ => return None,
        };
        Some(Op::new(kind, terms.iter().find_map(|term| *term), stores.first().copied(), count))
    }

    /// Adds up the terms, and gives the place of their sum.
    fn accumulate(&mut self, terms: &mut [Term], store: Option<Slot>, count: u32) -> Slot {
        let aliases = self.aliases;
        let is_hit = |term: &Term| {
            term.zip(store).is_some_and(|(term, store)| aliases.may_overlap(term, store, count))
        };
        // A term that the sum overwrites must come first. Failing that, a message saves a copy.
        if let [first, second, ..] = terms
            && !is_hit(first)
            && (is_hit(second) || second.is_none() && first.is_some())
        {
            std::mem::swap(first, second);
        }
        let safe_store = store.filter(|_| !terms[1..].iter().any(is_hit));
        let sum = safe_store.unwrap_or_else(|| self.spare(0, count));
        let done = self.start_sum(terms, sum, count);
        for &term in &terms[done..] {
            match term {
                Some(_) => self.push(Reduce, term, Some(sum), count),
                None if self.fused_steps => {
                    self.push(ReceiveReduceCopy, Some(sum), Some(sum), count)
                }
                None => {
                    let landing = self.spare(if safe_store.is_some() { 0 } else { count }, count);
                    self.push(Receive, None, Some(landing), count);
                    self.push(Reduce, Some(landing), Some(sum), count);
                }
            }
        }
        sum
    }

    /// Gives the number of terms that `sum` then holds.
    fn start_sum(&mut self, terms: &[Term], sum: Slot, count: u32) -> usize {
        match *terms {
            [None, Some(local), ..] | [Some(local), None, ..] if self.fused_steps => {
                self.push(ReceiveReduceCopy, Some(local), Some(sum), count);
                return 2;
            }
            [Some(first), ..] if self.aliases.always_same(first, sum) => {}
            [Some(first), ..] => self.push(Copy, Some(first), Some(sum), count),
            _ => self.push(Receive, None, Some(sum), count),
        }
        1
    }

    fn spare(&mut self, offset: u32, count: u32) -> Slot {
        self.spare_chunks = self.spare_chunks.max(offset + count);
        self.spare.plus(offset)
    }

    fn push(&mut self, kind: StepType, source: Option<Slot>, store: Option<Slot>, count: u32) {
        self.ops.push(Op::new(kind, source, store, count));
    }
}
