//! Where sums of narrow floats are rounded.
//!
//! A transfer adds in f32 and rounds its result once. So the points of rounding are the borders of
//! transfers, and they follow from the expressions alone: a sum stays unrounded if its only use is as
//! the start of a longer sum on the same rank.

use super::graph::{Event, Graph, Node, Value};
use crate::Slot;

/// What becomes of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    /// No output depends on it.
    Unused,
    /// It exists only in the registers of a longer sum.
    Unrounded,
    Stored,
}

/// The fate of each of the graph's values, if `outputs` are the ones that count.
pub(super) fn fates(graph: &Graph, outputs: &[(Slot, Value)]) -> Vec<Fate> {
    // An addition counts as one use and anything else as two, so one means a single addition.
    let mut uses = vec![0u8; graph.nodes.len()];
    let mut fates = vec![Fate::Unused; graph.nodes.len()];
    outputs.iter().for_each(|(_, value)| uses[value.index()] = 2);
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        if uses[index] == 0 {
            continue;
        }
        fates[index] = Fate::Stored;
        match *node {
            Node::Input(_) => {}
            Node::Moved(from, _) => uses[from.index()] = 2,
            Node::Sum(a, b) => {
                [a, b].iter().for_each(|it| uses[it.index()] = 2.min(uses[it.index()] + 1))
            }
        }
    }
    let may_go_on =
        |it: Value| matches!(graph.nodes[it.index()], Node::Sum(..)) && uses[it.index()] == 1;
    for (node, _) in graph.nodes.iter().zip(&uses).filter(|(_, uses)| **uses > 0) {
        // A transfer has one running total. Of two sums that meet, neither is preferred.
        if let Node::Sum(a, b) = *node
            && may_go_on(a) != may_go_on(b)
        {
            fates[if may_go_on(a) { a } else { b }.index()] = Fate::Unrounded;
        }
    }
    fates
}

/// Whether a transfer rounds exactly where `fates` say.
pub(super) fn obeys(fates: &[Fate], event: &Event) -> bool {
    let fate = |value: &Value| fates.get(value.index()).copied().unwrap_or(Fate::Unused);
    event.sums.split_last().is_none_or(|(result, partial)| match fate(result) {
        Fate::Unused => true,
        Fate::Unrounded => false,
        Fate::Stored => partial.iter().all(|it| fate(it) == Fate::Unrounded),
    })
}
