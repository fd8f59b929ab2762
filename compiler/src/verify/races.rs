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
use super::reach::{Search, Target};
use super::report::{Report, Site};
use crate::{Buffer, Code, Diagnostic, Rank};
use rustc_hash::FxHashSet;
use std::cmp::Reverse;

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

/// Does `earlier` end before `target` starts?
#[derive(Clone, Copy)]
struct Question {
    earlier: Node,
    target: Target,
    /// The first chunk that makes it matter.
    clash: Clash,
}

#[derive(Clone, Copy)]
struct Clash {
    cell: Cell,
    /// As the step that comes second in run order names it.
    buffer: Buffer,
    /// Whether the earlier step writes it, and whether the later does.
    writes: [bool; 2],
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
    if has_messages && !settle(graph, order, Edges::Explicit, &mut open, SEARCH_WORK, |_| ()) {
        report.single(too_hard(graph));
        return None;
    }
    let imply = |pair| hazards.implied.extend(has_messages.then_some(pair));
    let complete = settle(graph, order, Edges::All, &mut open, WORK_AFTER_RACE, imply);
    for &Question { earlier, target, clash } in open.iter().rev() {
        match target {
            Target::Step(later) => {
                hazards.racing.extend([earlier, later]);
                report_race(graph, memory, [earlier, later], clash, report);
            }
            Target::Rank(owner) => report_outliving(graph, earlier, owner, report),
        }
    }
    if !complete && open.is_empty() {
        report.single(too_hard(graph));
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
    mut ordered: impl FnMut((Node, Node)),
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
        match search.find(question.earlier, question.target) {
            Some(later) => ordered((question.earlier, later)),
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
    let (mut questions, mut conflicts) = (Vec::new(), Vec::<Question>::new());
    for &node in order {
        let (at, step) = (graph.at(node), graph.step(node));
        let own_block = graph.nodes_of(graph.block(node));
        for access in Access::all(step) {
            let Some(cells) = memory.range(access) else { continue };
            let clash = |cell, wrote| Clash {
                cell,
                buffer: access.slot.buffer,
                writes: [wrote, access.writes],
            };
            if ends && access.slot.rank != at.rank {
                let target = Target::Rank(access.slot.rank);
                questions.push(Question {
                    earlier: node,
                    target,
                    clash: clash(cells.start, false),
                });
            }
            for cell in cells {
                history.record(cell, node, access.writes, |earlier, wrote| {
                    let repeated = conflicts.last().is_some_and(|it| it.earlier == earlier);
                    if !repeated && !own_block.contains(&earlier) {
                        let target = Target::Step(node);
                        conflicts.push(Question { earlier, target, clash: clash(cell, wrote) });
                    }
                });
            }
        }
        conflicts.sort_by_key(|it| it.earlier);
        conflicts.dedup_by_key(|it| it.earlier);
        let awaited = |it: &Question| graph.waiters(it.earlier).binary_search(&node).is_ok();
        questions.extend(conflicts.drain(..).filter(|it| !awaited(it)));
    }
    questions.sort_unstable_by_key(|it| Reverse((it.earlier, it.target)));
    questions.dedup_by_key(|it| (it.earlier, it.target));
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

    /// Tells `conflict` of each earlier step that this access must follow, and whether that wrote.
    fn record(
        &mut self,
        cell: Cell,
        node: Node,
        writes: bool,
        mut conflict: impl FnMut(Node, bool),
    ) {
        let [writer, list] = &mut self.cells[cell as usize];
        writer.checked_sub(1).into_iter().for_each(|writer| conflict(writer, true));
        if writes {
            *writer = node + 1;
            while *list != 0 {
                let (reader, next) = self.reads[*list as usize];
                conflict(reader, false);
                *list = next;
            }
        } else {
            self.reads.push((node, *list));
            *list = self.reads.len() as u32 - 1;
        }
    }
}

fn too_hard(graph: &Graph<'_>) -> Diagnostic {
    let message = format!("the search for races passed its limit of {SEARCH_WORK} edges");
    Diagnostic::error(Code::Limit, message)
        .label(graph.program.header.span, "this schedule")
        .help("let a step that overwrites a chunk wait directly for the steps that read it")
}

fn report_race(
    graph: &Graph<'_>,
    memory: &Memory,
    mut nodes: [Node; 2],
    mut clash: Clash,
    report: &mut Report,
) {
    // Run order says nothing about which was meant to be first, so put the writer first.
    if !clash.writes[0] {
        nodes.reverse();
        clash.writes.reverse();
    }
    let rule = if clash.writes[1] { "two writes" } else { "write and read" };
    let [one, other] = nodes.map(|node| graph.at(node));
    let name = format_args!("{other} (with {one})");
    let site = Site { rank: other.rank, span: graph.span(nodes[1]), name };
    report.add((rule, Some(clash.buffer)), site, || {
        let [first, second] = [0, 1].map(|side| {
            let mut alike =
                Access::all(graph.step(nodes[side])).filter(|it| it.writes == clash.writes[side]);
            alike.find_map(|it| memory.narrow(it, clash.cell)).expect("the step touches the cell")
        });
        let message = format!("{one} {first} and {other} {second}, in no fixed order");
        let help = "make the step that should come second wait for the other";
        let fault = Diagnostic::error(Code::Race, message)
            .label(graph.span(nodes[0]), first.to_string())
            .label(graph.span(nodes[1]), second.to_string())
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
