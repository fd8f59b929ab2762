//! Whether a proved program still ends when connections hold only so much.
//!
//! The model is MSCCL's. A step moves its chunks piece by piece. A piece needs data on all its
//! incoming connections and room on all its outgoing ones at once, and frees its incoming places
//! only afterwards. No block's progress can hinder another's, so one run in any order decides.

use super::graph::{Edges, Graph, Node};
use crate::{Operand, StepRef};
use smallvec::SmallVec;

/// The fewest one-chunk pieces in flight with which the program ends.
pub(super) fn depth(graph: &Graph<'_>) -> u32 {
    if graph.messages.all.is_empty() {
        return 0;
    }
    // The proof covers FIFOs that hold all messages, so the doubling stops.
    let mut enough = 1;
    while !ends(graph, 1, enough) {
        enough *= 2;
    }
    let mut too_few = enough / 2;
    while too_few + 1 < enough {
        let middle = too_few.midpoint(enough);
        *(if ends(graph, 1, middle) { &mut enough } else { &mut too_few }) = middle;
    }
    enough
}

pub(super) fn ends(graph: &Graph<'_>, piece_chunks: u32, capacity: u32) -> bool {
    run(graph, piece_chunks, capacity).stuck_block().is_none()
}

/// A full connection in a cycle of blocks that wait for each other.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Jam {
    /// The step that cannot send.
    pub sender: StepRef,
    /// The step that is to receive that message.
    pub receiver: StepRef,
    /// The step at which the receiver's block is stuck.
    pub stuck: StepRef,
}

/// `None` if the program ends. Otherwise some cycle has a full connection, since the proof has
/// shown that there is no cycle without one.
pub(super) fn jam(graph: &Graph<'_>, piece_chunks: u32, capacity: u32) -> Option<Jam> {
    let run = run(graph, piece_chunks, capacity);
    let next = |&block: &usize| Some(graph.block(run.obstacle(block)?.0));
    // A chain of as many links as there are blocks has entered its cycle.
    let chain = std::iter::successors(run.stuck_block(), next);
    chain.skip(graph.blocks()).take(graph.blocks()).find_map(|block| {
        let (receiver, _) = run.obstacle(block).filter(|&(_, sends)| sends)?;
        let at = |block: usize| graph.at(run.cursors[block].node);
        Some(Jam {
            sender: at(block),
            receiver: graph.at(receiver),
            stuck: at(graph.block(receiver)),
        })
    })
}

/// Runs until no block can go on.
fn run<'a>(graph: &'a Graph<'a>, piece_chunks: u32, capacity: u32) -> Run<'a> {
    let start = |block| Cursor { node: graph.nodes_of(block).start, ..Cursor::default() };
    let mut run = Run {
        graph,
        piece_chunks,
        capacity,
        pending: graph.in_degrees(Edges::Explicit),
        held: vec![0; graph.messages.connections],
        cursors: (0..graph.blocks()).map(start).collect(),
        awake: (0..graph.blocks()).collect(),
        is_awake: vec![true; graph.blocks()],
    };
    while let Some(block) = run.awake.pop_front() {
        run.is_awake[block] = false;
        run.advance(block);
    }
    run
}

/// How far a block has come.
#[derive(Clone, Copy, Default)]
struct Cursor {
    node: Node,
    transfer: usize,
    pieces: u32,
    /// Messages that the step's earlier transfers received and sent.
    received: usize,
    sent: usize,
    /// The other end of the connection that last held it up, and whether it sends on that.
    held_up_by: Option<(Node, bool)>,
}

struct Run<'a> {
    graph: &'a Graph<'a>,
    piece_chunks: u32,
    capacity: u32,
    /// By step, how many steps it still waits for.
    pending: Vec<u32>,
    /// By connection, the pieces in it.
    held: Vec<u32>,
    cursors: Vec<Cursor>,
    awake: std::collections::VecDeque<usize>,
    is_awake: Vec<bool>,
}

impl Run<'_> {
    fn stuck_block(&self) -> Option<usize> {
        (0..self.graph.blocks()).find(|&it| self.cursors[it].node < self.graph.nodes_of(it).end)
    }

    /// The step that a stuck block waits for, and whether it waits for room to send to that.
    fn obstacle(&self, block: usize) -> Option<(Node, bool)> {
        let (graph, cursor) = (self.graph, self.cursors[block]);
        let mut waits = graph.step(cursor.node).waits.iter().map(|&it| graph.node(it));
        let unfinished = waits.find(|&it| self.cursors[graph.block(it)].node <= it);
        unfinished.map(|it| (it, false)).or(cursor.held_up_by)
    }

    fn advance(&mut self, block: usize) {
        let (graph, mut cursor) = (self.graph, self.cursors[block]);
        while cursor.node < graph.nodes_of(block).end && self.pending[cursor.node as usize] == 0 {
            if cursor.transfer == graph.step(cursor.node).transfers.len() {
                for next in graph.successors(cursor.node, Edges::Explicit) {
                    self.pending[next as usize] -= 1;
                    self.wake(next);
                }
                cursor = Cursor { node: cursor.node + 1, ..Cursor::default() };
            } else if !self.move_pieces(&mut cursor) {
                break;
            }
        }
        self.cursors[block] = cursor;
    }

    /// Moves as many pieces of the current transfer as can go. False if that is none.
    fn move_pieces(&mut self, cursor: &mut Cursor) -> bool {
        let (graph, messages) = (self.graph, &self.graph.messages);
        let transfer = &graph.step(cursor.node).transfers[cursor.transfer];
        let links = |operands: &[Operand]| {
            operands.iter().filter(|operand| matches!(operand, Operand::Link { .. })).count()
        };
        let (receives, sends) = (links(&transfer.sources), links(&transfer.destinations));
        let incoming = messages.received_by(cursor.node).skip(cursor.received).take(receives);
        let outgoing = messages.sent_by(cursor.node).skip(cursor.sent).take(sends);
        // Each link's connection, whether it sends, and the step at the other end.
        let mut ends: SmallVec<[(usize, bool, Node); 2]> = SmallVec::new();
        let all = &messages.all;
        ends.extend(incoming.map(|it| (all[it].connection as usize, false, all[it].sender)));
        ends.extend(outgoing.map(|it| (all[it].connection as usize, true, all[it].receiver)));
        ends.sort_unstable();

        let left = transfer.count.div_ceil(self.piece_chunks) - cursor.pieces;
        let possible = ends.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)).map(|same| {
            let (held, sends) = (self.held[same[0].0], same[0].1);
            let pieces = (if sends { self.capacity - held } else { held }) / same.len() as u32;
            if pieces == 0 {
                cursor.held_up_by = Some((same[0].2, sends));
            }
            pieces
        });
        let pieces = possible.fold(left, u32::min);
        if pieces == 0 {
            return false;
        }
        for (connection, sends, other_end) in ends {
            let held = &mut self.held[connection];
            *held = if sends { *held + pieces } else { *held - pieces };
            self.wake(other_end);
        }
        cursor.pieces += pieces;
        if pieces == left {
            let (received, sent) = (cursor.received + receives, cursor.sent + sends);
            *cursor =
                Cursor { transfer: cursor.transfer + 1, pieces: 0, received, sent, ..*cursor };
        }
        true
    }

    fn wake(&mut self, node: Node) {
        let block = self.graph.block(node);
        if !std::mem::replace(&mut self.is_awake[block], true) {
            self.awake.push_back(block);
        }
    }
}
