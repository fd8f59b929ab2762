//! Explains why some steps can never run.
//!
//! Every unfinished block is stuck at one step, for want of a step of some unfinished block.
//! Following those wants must come round to a cycle. Blocks that only lead into a cycle are its
//! victims, and are not reported.

use super::graph::{Graph, Node};
use super::report::{Report, counted};
use crate::{Code, Diagnostic};

/// Links of a cycle that a diagnostic spells out.
const SHOWN: usize = 8;

/// A stuck step, and the step that it lacks.
#[derive(Clone, Copy)]
struct Want {
    stuck: Node,
    wanted: Node,
    message: bool,
}

pub(super) fn explain(graph: &Graph<'_>, order: &[Node], report: &mut Report) {
    let mut ran = vec![false; graph.len()];
    order.iter().for_each(|&node| ran[node as usize] = true);
    let mut wants: Vec<_> = (0..graph.blocks()).map(|block| want(graph, &ran, block)).collect();
    for start in 0..graph.blocks() {
        let (mut path, mut block) = (Vec::new(), start);
        while let Some(want) = wants[block].take() {
            path.push(want);
            block = graph.block(want.wanted);
        }
        // A path that runs into an earlier one has no cycle of its own.
        let Some(entry) = path.iter().position(|it| graph.block(it.stuck) == block) else {
            continue;
        };
        let cycle = &path[entry..];
        let rule = match cycle.iter().filter(|want| want.message).count() {
            0 => "cycle of waits",
            messages if messages == cycle.len() => "cycle of messages",
            _ => "cycle of both",
        };
        report.add((rule, None), graph.site(cycle[0].stuck), || describe(graph, cycle));
    }
}

fn want(graph: &Graph<'_>, ran: &[bool], block: usize) -> Option<Want> {
    let stuck = graph.nodes_of(block).find(|&node| !ran[node as usize])?;
    let waits = graph.step(stuck).waits.iter().map(|&at| (graph.node(at), false));
    let senders = graph.messages.received_by(stuck).map(|it| (graph.messages.all[it].sender, true));
    let (wanted, message) = waits.chain(senders).find(|&(node, _)| !ran[node as usize])?;
    Some(Want { stuck, wanted, message })
}

fn describe(graph: &Graph<'_>, cycle: &[Want]) -> Diagnostic {
    let first = graph.at(cycle[0].stuck);
    let message = match cycle.len() {
        1 => format!("{first} can never run: its block waits for itself"),
        blocks => format!("{first} can never run: {blocks} blocks wait for each other in a cycle"),
    };
    let mut fault = Diagnostic::error(Code::Deadlock, message);
    for (index, want) in cycle.iter().enumerate() {
        let next = cycle[(index + 1) % cycle.len()].stuck;
        let behind = want.wanted != next;
        fault.steps.push(graph.at(want.stuck));
        fault.steps.extend(behind.then(|| graph.at(want.wanted)));
        if index >= SHOWN {
            continue;
        }
        let (stuck, wanted) = (graph.at(want.stuck), graph.at(want.wanted));
        let what = if want.message { "a message from " } else { "" };
        let mut link = format!("{stuck} waits for {what}{wanted}");
        let number = index + 1;
        let (lack, supply) =
            if want.message { ("a message", "sends it") } else { ("a step", "is that step") };
        fault = fault.label(graph.span(want.stuck), format!("({number}) waits for {lack}"));
        if behind {
            let blocker = format!("comes after step {}", graph.at(next).step);
            link += &format!(", which {blocker}");
            fault =
                fault.label(graph.span(want.wanted), format!("({number}) {supply}, but {blocker}"));
        }
        fault.message += &format!("\n  ({number}) {link}");
    }
    if cycle.len() > SHOWN {
        let rest = counted(cycle.len() - SHOWN, "more block");
        fault.message += &format!("\n  and so on through {rest}, back to (1)");
    }
    fault.help(if cycle.iter().any(|want| want.message) {
        "move one of these sends ahead of the step that holds it up, or into a block of its own"
    } else {
        "remove one of these waits, or point it at an earlier step"
    })
}
