//! Symbolic values: multisets of input chunks, kept as a graph of two-operand sums.
//!
//! A partial sum costs one entry however many inputs it holds, and equal sums of equal operands
//! share theirs. Only final values are ever expanded.

use super::graph::Node;
use super::memory::Cell;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// An input chunk, named by the cell that the call puts it in, or a sum. Never zero. A sum is
/// greater than its operands.
pub(super) type Value = u32;

/// Data that a reported fault has spoilt. It passes every later check.
pub(super) const UNKNOWN: Value = u32::MAX;

struct Sum {
    operands: [Value; 2],
    /// Saturates, as repeated doubling outgrows any integer.
    terms: u32,
    /// The first step to compute it.
    step: Node,
}

pub(super) struct Sums {
    first_sum: Value,
    sums: Vec<Sum>,
    /// For each value, the first sum whose greater operand it is, or zero. Most values are in no other,
    /// so few sums need the hash table.
    first_uses: Vec<Value>,
    later_uses: FxHashMap<[Value; 2], Value>,
}

impl Sums {
    pub fn new(cells: usize) -> Self {
        Sums {
            first_sum: cells as Value + 1,
            sums: Vec::new(),
            first_uses: vec![0; cells + 1],
            later_uses: FxHashMap::default(),
        }
    }

    pub fn input(cell: Cell) -> Value {
        cell + 1
    }

    pub fn add(&mut self, left: Value, right: Value, step: Node) -> Value {
        if left == UNKNOWN || right == UNKNOWN {
            return UNKNOWN;
        }
        let operands = [left.min(right), left.max(right)];
        let new = self.first_sum + self.sums.len() as Value;
        let value = match self.first_uses[operands[1] as usize] {
            0 => {
                self.first_uses[operands[1] as usize] = new;
                new
            }
            first if self.sum(first).is_some_and(|sum| sum.operands == operands) => first,
            _ => *self.later_uses.entry(operands).or_insert(new),
        };
        if value == new {
            let terms = self.terms(left).saturating_add(self.terms(right));
            self.sums.push(Sum { operands, terms, step });
            self.first_uses.push(0);
        }
        value
    }

    fn sum(&self, value: Value) -> Option<&Sum> {
        value.checked_sub(self.first_sum).map(|index| &self.sums[index as usize])
    }

    /// Input chunks in `value`, each as often as it was added.
    pub fn terms(&self, value: Value) -> u32 {
        self.sum(value).map_or(1, |sum| sum.terms)
    }

    /// Every term, ascending. It takes time in proportion to [`Self::terms`].
    pub fn expand(&self, value: Value) -> Vec<Cell> {
        let (mut cells, mut stack) = (Vec::new(), vec![value]);
        while let Some(value) = stack.pop() {
            match self.sum(value) {
                Some(sum) => stack.extend(sum.operands),
                None => cells.push(value - 1),
            }
        }
        cells.sort_unstable();
        cells
    }

    /// How often each input is in `value`. It visits each sum once, so it suits any value.
    pub fn tally(&self, value: Value) -> BTreeMap<Cell, u32> {
        let mut times = BTreeMap::from([(value, 1u32)]);
        while let Some(last) = times.last_entry() {
            let Some(sum) = self.sum(*last.key()) else { break };
            let uses = last.remove();
            for operand in sum.operands {
                let entry = times.entry(operand).or_default();
                *entry = entry.saturating_add(uses);
            }
        }
        times.into_iter().map(|(value, uses)| (value - 1, uses)).collect()
    }

    /// The step that, on the way to `value`, adds two values that both hold the input in `cell`.
    pub fn doubling_step(&self, mut value: Value, cell: Cell) -> Option<Node> {
        // By sum, how often it holds that input, up to two.
        let mut held: Vec<u8> = Vec::with_capacity(self.sums.len());
        let times = |held: &[u8], value: Value| match value.checked_sub(self.first_sum) {
            Some(index) => held[index as usize],
            None => u8::from(value == Self::input(cell)),
        };
        for Sum { operands: [left, right], .. } in &self.sums {
            held.push((times(&held, *left) + times(&held, *right)).min(2));
        }
        loop {
            let sum = self.sum(value)?;
            match sum.operands.into_iter().find(|&operand| times(&held, operand) == 2) {
                Some(operand) => value = operand,
                None => return Some(sum.step),
            }
        }
    }
}
