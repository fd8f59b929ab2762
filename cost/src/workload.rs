//! A program on a topology, without sizes: what each step moves, over which links, and who waits.

use crate::Topology;
use msccl_compiler::{Channel, Form, Operand, Placement, Program, Rank, Shape, StepRef, Variant};
use msccl_topology::Routes;
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// One step. Amounts are in chunks.
#[derive(Clone, Debug)]
pub(crate) struct Task {
    pub at: StepRef,
    pub ends_block: bool,
    pub load: Load,
    /// Operands of its widest transfer, and the chunks that all its transfers make.
    pub width: u32,
    pub moves: u32,
    /// Whether another rank waits for what it wrote.
    pub fences: bool,
    /// The round trip to the farthest peer whose buffers it reads.
    pub pull_us: f32,
    pub flows: Range<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Chunks {
    pub plain: f32,
    /// In messages, which a protocol may widen.
    pub messages: f32,
}

impl std::ops::Add for Chunks {
    type Output = Chunks;

    fn add(self, other: Chunks) -> Chunks {
        Chunks { plain: self.plain + other.plain, messages: self.messages + other.messages }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Load {
    pub read: Chunks,
    pub written: Chunks,
}

impl Load {
    pub fn all(self) -> Chunks {
        self.read + self.written
    }
}

/// All that one step sends to one peer, or reads from it. It counts as one message on each link.
#[derive(Clone, Debug)]
pub(crate) struct Flow {
    pub task: u32,
    pub peer: Rank,
    pub pulled: bool,
    pub chunks: u32,
    pub route: Range<u32>,
}

/// A step that must end before one of another block starts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Edge {
    pub from: u32,
    pub to: u32,
    /// None for a bare wait.
    pub chunks: u32,
    pub latency_us: f32,
}

/// What decides a program's tiles and rates.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Outline {
    pub loop_chunks: f64,
    /// The most steps, and the most fences, in a block.
    pub steps: f64,
    pub fences: f64,
    /// The most chunks that a step makes.
    pub moves: f64,
    /// The most blocks, and the most chunks of scratch and messages, on a rank.
    pub blocks: f64,
    pub slots: f64,
    pub ranks_per_gpu: f64,
    /// Whether it is cut in tiles.
    pub pipelines: bool,
    /// If it starts by swapping pointers, the latency of the longest route.
    pub greeting_us: Option<f64>,
    /// For the mean GPU: the chunks of its ranks' buffers, and all that they read and write.
    pub buffers: f64,
    pub traffic: Chunks,
    /// Its inputs and outputs. In place too, the one is fetched and the other is written back.
    pub ends: f64,
}

pub(crate) struct Workload {
    /// By rank, block and position.
    pub tasks: Vec<Task>,
    pub flows: Vec<Flow>,
    /// The links of all flows' routes.
    pub hops: Vec<u32>,
    /// By the step that they leave.
    pub edges: Vec<Edge>,
    edge_starts: Vec<u32>,
    numbering: Numbering,
    pub outline: Outline,
}

impl Workload {
    pub fn new(variant: &Variant, topology: &Topology) -> Self {
        let program = variant.program();
        let numbering = Numbering::new(program);
        let edges = edges(program, &numbering);
        let mut work = Workload {
            tasks: Vec::with_capacity(numbering.tasks),
            flows: Vec::new(),
            hops: Vec::new(),
            edge_starts: starts(edges.iter().map(|edge| edge.from), numbering.tasks),
            edges,
            numbering,
            outline: Outline::default(),
        };
        let mut routes = topology.routes_from(topology.gpus()[0]);
        let receivers: Vec<Rank> = program.steps().map(|(at, _)| at.rank).collect();
        for (at, _) in program.steps() {
            if routes.source() != topology.part_of(at.rank) {
                routes = topology.routes_from(topology.part_of(at.rank));
            }
            work.add_task(program, at, &routes, topology, &receivers);
        }
        work.drop_needless_fences();
        work.outline = work.outline(variant, topology);
        work
    }

    pub fn index(&self, at: StepRef) -> usize {
        self.numbering.of(at) as usize
    }

    pub fn edges_from(&self, task: usize) -> Range<usize> {
        self.edge_starts[task] as usize..self.edge_starts[task + 1] as usize
    }

    pub fn flows_of(&self, task: &Task) -> &[Flow] {
        &self.flows[task.flows.start as usize..task.flows.end as usize]
    }

    pub fn route(&self, flow: &Flow) -> &[u32] {
        &self.hops[flow.route.start as usize..flow.route.end as usize]
    }

    fn add_task(
        &mut self,
        program: &Program,
        at: StepRef,
        routes: &Routes<'_>,
        topology: &Topology,
        ranks: &[Rank],
    ) {
        let (index, first_flow) = (self.tasks.len(), self.flows.len() as u32);
        let (mut load, mut width, mut crossings) = (Load::default(), 0, Vec::new());
        for transfer in &program.step(at).transfers {
            width = width.max(transfer.sources.len() + transfer.destinations.len());
            let sources = transfer.sources.iter().map(|it| (it, true));
            for (operand, read) in sources.chain(transfer.destinations.iter().map(|it| (it, false)))
            {
                let side = if read { &mut load.read } else { &mut load.written };
                let (peer, amount) = match *operand {
                    Operand::Chunks(slot) => (slot.rank, &mut side.plain),
                    // A message is read where its sender put it.
                    Operand::Link { .. } if read => (at.rank, &mut side.messages),
                    Operand::Link { peer, .. } => (peer, &mut side.messages),
                };
                *amount += transfer.count as f32;
                if peer != at.rank {
                    crossings.push((peer.0.wrapping_sub(at.rank.0), read, peer, transfer.count));
                }
            }
        }
        // From the next rank on, as the executor stores, so that no peer gets everything at once.
        crossings.sort_unstable();
        let mut pull_us = 0f32;
        for same in crossings.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
            let (_, pulled, peer, _) = same[0];
            let (first_hop, part) = (self.hops.len(), topology.part_of(peer));
            let route = routes.to(part).into_iter();
            if pulled {
                self.hops.extend(route.rev().map(|link| topology.reverse(link).index() as u32));
                pull_us = pull_us.max(2.0 * routes.latency_us(part) as f32);
            } else {
                self.hops.extend(route.map(|link| link.index() as u32));
            }
            let (chunks, route) =
                (same.iter().map(|it| it.3).sum(), first_hop as u32..self.hops.len() as u32);
            self.flows.push(Flow { task: index as u32, peer, pulled, chunks, route });
        }
        let mut tells_peer = false;
        for edge in self.edges_from(index) {
            let receiver = ranks[self.edges[edge].to as usize];
            self.edges[edge].latency_us = routes.latency_us(topology.part_of(receiver)) as f32;
            tells_peer |= receiver != at.rank;
        }
        let steps = program.ranks[at.rank.index()].blocks[at.block.index()].steps.len();
        self.tasks.push(Task {
            at,
            ends_block: at.step as usize + 1 == steps,
            load,
            width: width as u32,
            moves: program.step(at).transfers.iter().map(|it| it.count).sum(),
            fences: tells_peer && width > 0,
            pull_us,
            flows: first_flow..self.flows.len() as u32,
        });
    }

    /// A rank that ends by waiting until its peers have read its buffers needs no fence from them.
    fn drop_needless_fences(&mut self) {
        let stores_to_peer = |task: &Task| {
            task.load.written.messages == 0.0 && self.flows_of(task).iter().any(|it| !it.pulled)
        };
        if self.tasks.iter().any(stores_to_peer) {
            return;
        }
        for index in 0..self.tasks.len() {
            let mut waiters = self.edges[self.edges_from(index)].iter();
            let needed = waiters.any(|edge| {
                let waiter = &self.tasks[edge.to as usize];
                waiter.width > 0 || !waiter.ends_block
            });
            self.tasks[index].fences &= needed;
        }
    }

    fn outline(&self, variant: &Variant, topology: &Topology) -> Outline {
        let (program, shape) = (variant.program(), variant.program().shape());
        let mut slots: Vec<u32> = program.ranks.iter().map(|rank| rank.scratch_chunks).collect();
        let mut waits_to_move = false;
        for edge in &self.edges {
            let receiver = &self.tasks[edge.to as usize];
            slots[receiver.at.rank.index()] += edge.chunks;
            waits_to_move |= receiver.width > 0;
        }
        let slots = slots.into_iter().max().unwrap_or(0);
        let gpus = shape.ranks.div_ceil(topology.ranks_per_gpu()) as f64;
        let per_gpu = |amount: fn(&Task) -> f32| {
            (self.tasks.iter().map(|task| f64::from(amount(task))).sum::<f64>() / gpus) as f32
        };
        let farthest = self.edges.iter().map(|edge| edge.latency_us).fold(0.0, f32::max);
        let buffers = |placement| {
            shape.all_ranks().map(|rank| buffer_chunks(shape, rank, placement)).sum::<f64>() / gpus
        };
        let most_in_block = |counts: fn(&Task) -> bool| {
            let blocks = self.tasks.split_inclusive(|task| task.ends_block);
            blocks.map(|it| it.iter().filter(|it| counts(it)).count()).max().unwrap_or(0) as f64
        };
        Outline {
            steps: most_in_block(|task| task.width > 0),
            fences: most_in_block(|task| task.fences),
            moves: self.tasks.iter().map(|task| task.moves).max().unwrap_or(0).into(),
            loop_chunks: shape.loop_chunks().max(1).into(),
            blocks: program.ranks.iter().map(|it| it.blocks.len()).max().unwrap_or(0).max(1) as f64,
            slots: slots.into(),
            ranks_per_gpu: topology.ranks_per_gpu() as f64,
            pipelines: slots > 0 || waits_to_move,
            greeting_us: (variant.form() == Form::Direct).then_some(farthest.into()),
            buffers: buffers(variant.proofs()[0].placement()),
            ends: buffers(Placement::OutOfPlace),
            traffic: Chunks {
                plain: per_gpu(|it| it.load.all().plain),
                messages: per_gpu(|it| it.load.all().messages),
            },
        }
    }
}

/// The memory of a rank's input and output together.
pub(crate) fn buffer_chunks(shape: &Shape, rank: Rank, placement: Placement) -> f64 {
    let (input, output) = (shape.input_chunks(rank), shape.output_chunks(rank));
    f64::from(if placement == Placement::InPlace { input.max(output) } else { input + output })
}

/// For keys that are sorted and below `count`, where each one's run starts, and then the end.
pub(crate) fn starts(keys: impl Iterator<Item = u32>, count: usize) -> Vec<u32> {
    let mut starts = vec![0; count + 1];
    keys.for_each(|key| starts[key as usize + 1] += 1);
    (0..count).for_each(|key| starts[key + 1] += starts[key]);
    starts
}

struct Numbering {
    /// For each rank and block, the number of its first step.
    firsts: Vec<Vec<u32>>,
    tasks: usize,
}

impl Numbering {
    fn new(program: &Program) -> Self {
        let mut tasks = 0;
        let mut number = |block: &msccl_compiler::Block| {
            tasks += block.steps.len();
            (tasks - block.steps.len()) as u32
        };
        let firsts = program.ranks.iter().map(|it| it.blocks.iter().map(&mut number).collect());
        Numbering { firsts: firsts.collect(), tasks }
    }

    fn of(&self, at: StepRef) -> u32 {
        self.firsts[at.rank.index()][at.block.index()] + at.step
    }
}

/// One edge for each two steps with a wait or any messages between them.
fn edges(program: &Program, numbering: &Numbering) -> Vec<Edge> {
    type End = ((Rank, Rank, Channel), u32, u32);
    let (mut sends, mut receives): (Vec<End>, Vec<End>) = Default::default();
    let mut edges = Vec::new();
    let edge = |from, to, chunks| Edge { from, to, chunks, latency_us: 0.0 };
    for ((at, step), task) in program.steps().zip(0..) {
        let elsewhere = step.waits.iter().filter(|it| (it.rank, it.block) != (at.rank, at.block));
        edges.extend(elsewhere.map(|&earlier| edge(numbering.of(earlier), task, 0)));
        for transfer in &step.transfers {
            let count = transfer.count;
            receives.extend(
                links(&transfer.sources).map(|(peer, it)| ((peer, at.rank, it), task, count)),
            );
            sends.extend(
                links(&transfer.destinations).map(|(peer, it)| ((at.rank, peer, it), task, count)),
            );
        }
    }
    // The proof pairs each connection's sends and receives in order.
    sends.sort_by_key(|end| end.0);
    receives.sort_by_key(|end| end.0);
    edges
        .extend(sends.iter().zip(&receives).map(|(send, receive)| edge(send.1, receive.1, send.2)));
    edges.sort_unstable_by_key(|edge| (edge.from, edge.to));
    edges.dedup_by(|later, first| {
        let same = (later.from, later.to) == (first.from, first.to);
        first.chunks += if same { later.chunks } else { 0 };
        same
    });
    edges
}

fn links(operands: &[Operand]) -> impl Iterator<Item = (Rank, Channel)> {
    operands.iter().filter_map(|operand| match *operand {
        Operand::Link { peer, channel } => Some((peer, channel)),
        Operand::Chunks(_) => None,
    })
}
