//! Batch invariance: whether every element of a result is the same expression of the ranks' inputs.

use super::graph::{Graph, Node};
use super::rounding::{Fate, fates};
use crate::{CollectiveKind, Rank, Verified};
use rustc_hash::FxHashMap;
use std::fmt;

/// The order in which a schedule adds the ranks' elements, and where it rounds. Schedules with equal
/// summations give the same bits, in every form and protocol and at every size.
///
/// It is shown as a sum of rank numbers. What stands in one pair of parentheses is added from left to
/// right and rounded once.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[warn(missing_docs)]
pub struct Summation(String);

/// An expression without its chunk's position and without the ranks that work it out.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Term {
    Input(Rank),
    /// An unrounded operand comes first, or else the one that holds the lowest rank.
    Sum {
        first: u32,
        second: u32,
        rounded: bool,
    },
}

#[derive(Default)]
struct Terms {
    /// Each with the lowest rank in it.
    list: Vec<(Term, Rank)>,
    numbers: FxHashMap<Term, u32>,
}

#[warn(missing_docs)]
impl Summation {
    /// The summation of a proved program. `None` if two elements are added differently, and for any
    /// collective but all-reduce and reduce-scatter.
    pub fn of(proof: &Verified) -> Option<Summation> {
        let kind = proof.program().shape().collective.kind();
        if !matches!(kind, CollectiveKind::AllReduce | CollectiveKind::ReduceScatter) {
            return None;
        }
        let mut graph = Graph::default();
        let outputs = graph.replay(proof, 1);
        let (mut terms, mut term_of) = (Terms::default(), Vec::<u32>::new());
        for (node, fate) in graph.nodes.iter().zip(fates(&graph, &outputs)) {
            term_of.push(match *node {
                _ if fate == Fate::Unused => u32::MAX,
                Node::Input(slot) => terms.number(Term::Input(slot.rank), slot.rank),
                Node::Moved(from, _) => term_of[from.index()],
                Node::Sum(a, b) => {
                    terms.sum([a, b].map(|it| term_of[it.index()]), fate == Fate::Stored)
                }
            });
        }
        let mut results = outputs.iter().map(|(_, value)| term_of[value.index()]);
        let first = results.next()?;
        results.all(|it| it == first).then(|| Summation(terms.text(first)))
    }
}

impl Terms {
    fn number(&mut self, term: Term, lowest: Rank) -> u32 {
        *self.numbers.entry(term).or_insert_with(|| {
            self.list.push((term, lowest));
            self.list.len() as u32 - 1
        })
    }

    fn sum(&mut self, mut operands: [u32; 2], rounded: bool) -> u32 {
        let [a, b] = operands.map(|it| self.list[it as usize].1);
        operands.sort_by_key(|&it| {
            let (term, lowest) = self.list[it as usize];
            (!matches!(term, Term::Sum { rounded: false, .. }), lowest)
        });
        self.number(Term::Sum { first: operands[0], second: operands[1], rounded }, a.min(b))
    }

    /// Without recursion, since a chain is as deep as there are ranks.
    fn text(&self, whole: u32) -> String {
        enum Piece {
            Term(u32),
            Text(&'static str),
        }
        let (mut text, mut pieces) = (String::new(), vec![Piece::Term(whole)]);
        while let Some(piece) = pieces.pop() {
            match piece {
                Piece::Text(it) => text += it,
                Piece::Term(number) => match self.list[number as usize].0 {
                    Term::Input(rank) => text += &rank.to_string(),
                    Term::Sum { first, second, rounded } => {
                        let (open, close) = if rounded { ("(", ")") } else { ("", "") };
                        text += open;
                        pieces.extend([Piece::Text(close), Piece::Term(second)]);
                        pieces.extend([Piece::Text(" + "), Piece::Term(first)]);
                    }
                },
            }
        }
        text
    }
}

impl fmt::Display for Summation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
