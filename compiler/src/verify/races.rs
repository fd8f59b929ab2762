//! Proves that every two conflicting accesses are ordered.
//!
//! Take the accesses to one chunk in run order. If each is ordered after the last write, and each
//! write after the reads since the last write, then by transitivity all conflicts are ordered. So
//! there are at most two questions per access. Most are settled on the spot, by program order or a
//! direct wait. The rest go to a search of program order and waits, and what that leaves open, to a
//! search that follows messages too.
//!
//! The next call reuses the buffers, so an access to a peer's buffer must also come before some
//! step of the owner. That the owner has *started* the call is the executor's promise.

use super::graph::{Edges, Graph, Node};
use super::memory::{Access, Cell, Memory};
use super::reach::{Question, Search, Target};
use super::report::Report;
use crate::{Code, Diagnostic, Rank};
use rustc_hash::FxHashSet;

/// Edges that one search may follow. It bounds the time for a program that defeats every shortcut.
const SEARCH_WORK: u64 = 1 << 30;
/// Edges worth following for further races once there is one to show.
const WORK_AFTER_RACE: u64 = 1 << 23;

#[derive(Default)]
pub(super) struct Hazards {
    /// Pairs that only a chain with a message orders, ascending.
    pub implied: Vec<(Node, Node)>,
    /// Steps in a race, whose data is therefore unknown.
    pub racing: FxHashSet<Node>,
}

/// Checks the steps in `order`. Gives `None` if it reported a fault and left questions open.
pub(super) fn check(
    graph: &Graph<'_>,
    memory: &Memory,
    order: &[Node],
    report: &mut Report,
) -> Option<Hazards> {
    let mut open = questions(graph, memory, order);
    let mut hazards = Hazards::default();
    let has_messages = !graph.messages.all.is_empty();
    let mut complete = true;
    if has_messages {
        complete = settle(graph, order, Edges::Explicit, &mut open, SEARCH_WORK, |_, _| ());
    }
    if complete {
        complete =
            settle(graph, order, Edges::All, &mut open, WORK_AFTER_RACE, |earlier, later| {
                hazards.implied.extend(has_messages.then_some((earlier, later)));
            });
    } else {
        open.clear();
    }
    for &Question { earlier, target } in open.iter().rev() {
        match target {
            Target::Step(later) => {
                hazards.racing.extend([earlier, later]);
                report_race(graph, memory, [earlier, later], report);
            }
            Target::Rank(owner) => report_outliving(graph, earlier, owner, report),
        }
    }
    if !complete && open.is_empty() {
        let message = format!("the search for races passed its limit of {SEARCH_WORK} edges");
        report.single(
            Diagnostic::error(Code::Limit, message)
                .label(graph.program.header.span, "this schedule")
                .help(
                    "let a step that overwrites a chunk wait directly for the steps that read it",
                ),
        );
    }
    hazards.implied.sort_unstable();
    hazards.implied.dedup();
    complete.then_some(hazards)
}

/// Keeps in `open` the questions whose answer is no, and tells `ordered` of the others. Gives
/// false if it gave up, which it does at the limit, or `patience` edges after the first no.
fn settle(
    graph: &Graph<'_>,
    order: &[Node],
    edges: Edges,
    open: &mut Vec<Question>,
    patience: u64,
    mut ordered: impl FnMut(Node, Node),
) -> bool {
    if open.is_empty() {
        return true;
    }
    let mut search = Search::new(graph, order, edges);
    let mut limit = SEARCH_WORK;
    for question in std::mem::take(open) {
        if search.work > limit {
            return false;
        }
        match search.answer(question) {
            Some(later) => ordered(question.earlier, later),
            None => {
                limit = limit.min(search.work + patience);
                open.push(question);
            }
        }
    }
    true
}

/// What must be ordered and is not plainly so, in descending order.
fn questions(graph: &Graph<'_>, memory: &Memory, order: &[Node]) -> Vec<Question> {
    // In a deadlock, the owner's step that an access comes before may be one that never runs.
    let ends = order.len() == graph.len();
    let mut history = History::new(memory.cells());
    let (mut questions, mut conflicts) = (Vec::new(), Vec::new());
    for &node in order {
        let (at, step) = (graph.at(node), graph.step(node));
        let own_block = graph.nodes_of(graph.block(node));
        for access in Access::all(step) {
            let Some(cells) = memory.range(access) else { continue };
            if ends && access.slot.rank != at.rank {
                questions.push(Question { earlier: node, target: Target::Rank(access.slot.rank) });
            }
            for cell in cells {
                history.record(cell, node, access.writes, |earlier| {
                    if !own_block.contains(&earlier) && conflicts.last() != Some(&earlier) {
                        conflicts.push(earlier);
                    }
                });
            }
        }
        conflicts.sort_unstable();
        conflicts.dedup();
        let unawaited =
            conflicts.drain(..).filter(|&it| graph.waiters(it).binary_search(&node).is_err());
        questions.extend(unawaited.map(|earlier| Question { earlier, target: Target::Step(node) }));
    }
    questions.sort_unstable_by(|a, b| b.cmp(a));
    questions.dedup();
    questions
}

/// Each cell's last write and the reads since. Zero stands for none throughout, so that cells
/// which no step touches cost no memory.
struct History {
    /// By cell: the writer plus one, and its list of reads.
    cells: Vec<[u32; 2]>,
    /// The entries of all lists: a reader, and the next entry.
    reads: Vec<(Node, u32)>,
}

impl History {
    fn new(cells: usize) -> Self {
        History { cells: vec![[0; 2]; cells], reads: vec![(0, 0)] }
    }

    fn record(&mut self, cell: Cell, node: Node, writes: bool, mut conflict: impl FnMut(Node)) {
        let [writer, list] = &mut self.cells[cell as usize];
        writer.checked_sub(1).into_iter().for_each(&mut conflict);
        if writes {
            *writer = node + 1;
            while *list != 0 {
                let (reader, next) = self.reads[*list as usize];
                conflict(reader);
                *list = next;
            }
        } else {
            self.reads.push((node, *list));
            *list = self.reads.len() as u32 - 1;
        }
    }
}

/// A conflicting access of each step, each cut down to the first chunk that they share.
fn shared_chunk(graph: &Graph<'_>, memory: &Memory, nodes: [Node; 2]) -> Option<[Access; 2]> {
    let located =
        |node| Access::all(graph.step(node)).filter_map(|it| Some((it, memory.range(it)?)));
    located(nodes[0]).find_map(|(first, cells)| {
        located(nodes[1]).find_map(|(second, others)| {
            let cell = cells.start.max(others.start);
            let narrow =
                |it: Access, start| Access { slot: it.slot.plus(cell - start), count: 1, ..it };
            (cell < cells.end.min(others.end) && (first.writes || second.writes))
                .then(|| [narrow(first, cells.start), narrow(second, others.start)])
        })
    })
}

fn report_race(graph: &Graph<'_>, memory: &Memory, mut nodes: [Node; 2], report: &mut Report) {
    let mut accesses = shared_chunk(graph, memory, nodes).expect("racing steps share a chunk");
    // Run order says nothing about which was meant to be first, so put the writer first.
    if !accesses[0].writes {
        nodes.reverse();
        accesses.reverse();
    }
    let [first, second] = accesses;
    let rule = if second.writes { "two writes" } else { "write and read" };
    report.add((rule, Some(first.slot.buffer)), graph.site(nodes[1]), || {
        let [one, other] = nodes.map(|node| graph.at(node));
        let message = format!("{one} {first} and {other} {second}, in no fixed order");
        let help = "make the step that should come second wait for the other";
        let fault = Diagnostic::error(Code::Race, message)
            .label(graph.span(nodes[0]), format!("{one} {first}"))
            .label(graph.span(nodes[1]), format!("{other} {second}"))
            .help(format!("{help}{}", aliasing_note(first, second)));
        Diagnostic { steps: vec![one, other], ..fault }
    });
}

/// For two accesses to the same memory: a further line of help if their names hide that.
pub(super) fn aliasing_note(first: Access, second: Access) -> &'static str {
    let aliased = first.slot.buffer != second.slot.buffer;
    if aliased { "\nin an in-place call, input and output are the same memory" } else { "" }
}

fn report_outliving(graph: &Graph<'_>, node: Node, owner: Rank, report: &mut Report) {
    report.add(("outlives the call", None), graph.site(node), || {
        let access = Access::all(graph.step(node)).find(|it| it.slot.rank == owner);
        let (at, access) = (graph.at(node), access.expect("the step touches the owner's buffer"));
        let message = format!("{at} {access}, but rank {owner} may have ended the call by then");
        let fault = Diagnostic::error(Code::Race, message)
            .label(graph.span(node), access.to_string())
            .help(format!("make a step of rank {owner} wait for this step or a later one"));
        Diagnostic { steps: vec![at], ..fault }
    });
}
