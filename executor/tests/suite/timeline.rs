//! The stand-in GPU's streams, events and graphs. Work runs at once, and this keeps count of what
//! CUDA's manual would let it overlap.

use msccl_devices::{Handle, RecordNode, Stream};
use std::collections::{BTreeSet, HashMap};

/// How many of the device's first launches are sure to have ended.
type Seen = usize;

#[derive(Clone)]
pub enum Step {
    Launch { function: Handle, blocks: u32, threads: u32, arguments: Vec<u64> },
    Wait(Handle),
    Record(Handle),
}

struct Node {
    step: Step,
    after: Vec<usize>,
}

/// Where a stream or an event stands: in time, or among the nodes of a graph under capture.
#[derive(Clone)]
enum Position {
    Live(Seen),
    Captured(usize, Vec<usize>),
}

#[derive(Default)]
pub struct Timeline {
    /// By stream or event.
    positions: HashMap<usize, Position>,
    /// Those that have been in a capture.
    streams: BTreeSet<usize>,
    graphs: Vec<Vec<Node>>,
    pub launches: usize,
    /// Launches that were not sure to follow the one before.
    pub overlaps: usize,
    /// Poses as a kernel that never ends.
    pub is_busy: bool,
    pub loads: usize,
    /// The size of each launch's arguments, which tells its routine.
    pub argument_bytes: Vec<usize>,
}

fn name(stream: Stream) -> usize {
    stream.as_raw() as usize
}

impl Timeline {
    pub fn new_handle(&mut self) -> usize {
        let handle = 16 + self.positions.len();
        self.positions.insert(handle, Position::Live(0));
        handle
    }

    fn position(&self, of: usize) -> Position {
        self.positions.get(&of).cloned().unwrap_or(Position::Live(0))
    }

    fn seen(&self, by: usize) -> Seen {
        let Position::Live(seen) = self.position(by) else {
            panic!("a capture's handle is used outside it")
        };
        seen
    }

    pub fn capture_id(&self, stream: Stream) -> Option<usize> {
        if let Position::Captured(graph, _) = self.position(name(stream)) {
            Some(graph)
        } else {
            None
        }
    }

    fn launch_after(&mut self, seen: Seen) -> Seen {
        self.overlaps += usize::from(seen < self.launches);
        self.launches += 1;
        self.launches
    }

    /// Gives the launch back if it is to run now.
    pub fn enqueue(&mut self, step: Step, stream: Stream) -> Option<Step> {
        let (position, now) = match self.position(name(stream)) {
            Position::Live(seen) => (Position::Live(self.launch_after(seen)), Some(step)),
            Position::Captured(graph, after) => {
                self.graphs[graph].push(Node { step, after });
                (Position::Captured(graph, vec![self.graphs[graph].len() - 1]), None)
            }
        };
        self.positions.insert(name(stream), position);
        now
    }

    pub fn record(&mut self, event: Handle, stream: Stream) {
        self.positions.insert(event, self.position(name(stream)));
    }

    pub fn wait_for(&mut self, event: Handle, stream: Stream) {
        let joined = match (self.position(event), self.position(name(stream))) {
            (Position::Live(one), Position::Live(other)) => Position::Live(one.max(other)),
            (Position::Captured(graph, one), Position::Captured(same, other)) if graph == same => {
                Position::Captured(graph, [one, other].concat())
            }
            // The stream joins the capture.
            (captured @ Position::Captured(..), Position::Live(_)) => {
                self.streams.insert(name(stream));
                captured
            }
            _ => panic!("a wait crosses the border of a capture"),
        };
        self.positions.insert(name(stream), joined);
    }

    pub fn record_in_graph(
        &mut self,
        event: Handle,
        stream: Stream,
        earlier: Option<RecordNode>,
    ) -> RecordNode {
        let Position::Captured(graph, after) = self.position(name(stream)) else {
            panic!("no capture")
        };
        let nodes = &mut self.graphs[graph];
        let node = earlier.map_or(nodes.len(), |it| it.node);
        nodes.splice(
            node..nodes.len().min(node + 1),
            [Node { step: Step::Record(event), after: after.clone() }],
        );
        RecordNode { node, after }
    }

    pub fn begin_capture(&mut self, stream: Stream) {
        self.positions.insert(name(stream), Position::Captured(self.graphs.len(), Vec::new()));
        self.streams.insert(name(stream));
        self.graphs.push(Vec::new());
    }

    pub fn end_capture(&mut self, stream: Stream) -> Handle {
        let graph = self.capture_id(stream).expect("no capture");
        let Position::Captured(_, mut awaited) = self.position(name(stream)) else {
            unreachable!()
        };
        let mut unjoined: BTreeSet<_> = (0..self.graphs[graph].len()).collect();
        while let Some(node) = awaited.pop() {
            if unjoined.remove(&node) {
                awaited.extend(&self.graphs[graph][node].after);
            }
        }
        let is_launch =
            |&node: &usize| matches!(self.graphs[graph][node].step, Step::Launch { .. });
        assert!(
            !unjoined.iter().any(is_launch),
            "a stream was forked in a capture, and not joined"
        );
        for stream in &self.streams {
            if matches!(self.positions[stream], Position::Captured(it, _) if it == graph) {
                self.positions.insert(*stream, Position::Live(0));
            }
        }
        graph
    }

    pub fn nodes(&self) -> Vec<usize> {
        self.graphs.iter().map(Vec::len).collect()
    }

    /// Gives the launches to run.
    pub fn replay(&mut self, graph: Handle, stream: Stream) -> Vec<Step> {
        let nodes = std::mem::take(&mut self.graphs[graph]);
        let (start, mut seen) = (self.seen(name(stream)), vec![0; nodes.len()]);
        // A record may follow nodes that were added after it.
        let (records, others): (Vec<_>, _) =
            (0..nodes.len()).partition(|&at| matches!(nodes[at].step, Step::Record(_)));
        for at in others.into_iter().chain(records) {
            let before = nodes[at].after.iter().map(|&it| seen[it]).fold(start, Seen::max);
            seen[at] = match nodes[at].step {
                Step::Launch { .. } => self.launch_after(before),
                Step::Wait(event) => before.max(self.seen(event)),
                Step::Record(event) => {
                    self.positions.insert(event, Position::Live(before));
                    before
                }
            };
        }
        self.positions
            .insert(name(stream), Position::Live(seen.into_iter().fold(start, Seen::max)));
        self.graphs[graph] = nodes;
        self.graphs[graph].iter().map(|it| it.step.clone()).collect()
    }
}
