//! Runs the program once on symbolic values, and reports reads of chunks that hold nothing yet.
//!
//! It needs every access in bounds. What a racing step or such a read produces is [`UNKNOWN`].

use super::graph::{Graph, Node};
use super::memory::Memory;
use super::report::Report;
use super::sums::{Sums, UNKNOWN, Value};
use crate::{Buffer, Code, Diagnostic, Operand, Slot, Transfer};
use rustc_hash::FxHashSet;

/// What every cell holds.
pub(super) struct Contents {
    pub sums: Sums,
    /// By cell, its value and its last writer plus one. Zeros stand for an untouched cell, which
    /// thus costs no memory.
    cells: Vec<[u32; 2]>,
}

impl Contents {
    /// `None` where neither the caller nor a step has put anything.
    pub fn get(&self, memory: &Memory, slot: Slot) -> Option<Value> {
        let cell = memory.cell(slot);
        match self.cells[cell as usize] {
            [0, _] => {
                memory.buffer(slot.rank, Buffer::Input).contains(&cell).then(|| Sums::input(cell))
            }
            [value, _] => Some(value),
        }
    }

    pub fn writer(&self, memory: &Memory, slot: Slot) -> Option<Node> {
        self.cells[memory.cell(slot) as usize][1].checked_sub(1)
    }
}

pub(super) fn run(
    graph: &Graph<'_>,
    memory: &Memory,
    order: &[Node],
    racing: &FxHashSet<Node>,
    report: &mut Report,
) -> Contents {
    let mut machine = Machine {
        graph,
        memory,
        report,
        contents: Contents { sums: Sums::new(memory.cells()), cells: vec![[0; 2]; memory.cells()] },
        payloads: Vec::new(),
        first_payload: vec![0; graph.messages.all.len()],
        result: Vec::new(),
    };
    for &node in order {
        let (mut received, mut sent) =
            (graph.messages.received_by(node), graph.messages.sent_by(node));
        for transfer in &graph.step(node).transfers {
            if racing.contains(&node) {
                machine.result = vec![UNKNOWN; transfer.count as usize];
            } else {
                machine.reduce(node, transfer, &mut received);
            }
            machine.store(node, transfer, &mut sent);
        }
    }
    machine.contents
}

struct Machine<'a> {
    graph: &'a Graph<'a>,
    memory: &'a Memory,
    report: &'a mut Report,
    contents: Contents,
    /// The chunks of all messages sent so far, each message's at `first_payload`.
    payloads: Vec<Value>,
    first_payload: Vec<u32>,
    /// The chunks that the current transfer writes.
    result: Vec<Value>,
}

impl Machine<'_> {
    fn reduce(
        &mut self,
        node: Node,
        transfer: &Transfer,
        received: &mut impl Iterator<Item = usize>,
    ) {
        self.result.clear();
        for source in &transfer.sources {
            let mut payload = 0;
            match *source {
                Operand::Chunks(slot) => self.check_initialized(node, slot, transfer.count),
                Operand::Link { .. } => {
                    payload = self.first_payload[received.next().expect("a message per link")];
                }
            }
            for chunk in 0..transfer.count {
                let value = match *source {
                    Operand::Chunks(slot) => {
                        self.contents.get(self.memory, slot.plus(chunk)).unwrap_or(UNKNOWN)
                    }
                    Operand::Link { .. } => self.payloads[(payload + chunk) as usize],
                };
                match self.result.get_mut(chunk as usize) {
                    Some(sum) => *sum = self.contents.sums.add(*sum, value, node),
                    None => self.result.push(value),
                }
            }
        }
    }

    fn store(&mut self, node: Node, transfer: &Transfer, sent: &mut impl Iterator<Item = usize>) {
        for destination in &transfer.destinations {
            match *destination {
                Operand::Chunks(slot) => {
                    let cells = &mut self.contents.cells[self.memory.cell(slot) as usize..];
                    cells
                        .iter_mut()
                        .zip(&self.result)
                        .for_each(|(cell, &it)| *cell = [it, node + 1]);
                }
                Operand::Link { .. } => {
                    let message = sent.next().expect("a message per link");
                    self.first_payload[message] = self.payloads.len() as u32;
                    self.payloads.extend(&self.result);
                }
            }
        }
    }

    /// Reports an operand once, and marks its empty chunks so that nothing reports them again.
    fn check_initialized(&mut self, node: Node, start: Slot, count: u32) {
        let mut first = None;
        for slot in (0..count).map(|chunk| start.plus(chunk)) {
            if self.contents.get(self.memory, slot).is_none() {
                self.contents.cells[self.memory.cell(slot) as usize][0] = UNKNOWN;
                first = first.or(Some(slot));
            }
        }
        let Some(slot) = first else { return };
        let graph = self.graph;
        self.report.add(("uninitialized", Some(slot.buffer)), graph.site(node), || {
            let message = format!("{} reads {slot} before any step writes it", graph.at(node));
            Diagnostic::error(Code::Uninitialized, message)
                .label(graph.span(node), format!("reads {slot}"))
                .help(
                    "only the input holds data when a call starts; check the buffer and the offset",
                )
        });
    }
}
