//! A wired program on a topology, without sizes: what each step moves, over which links, and who waits.

use crate::machine::{Machine, latency_us, route_on};
use crate::{Parameters, Topology, proxy};
use msccl_compiler::{Form, Placement, Protocol, Rank, Shape, StepRef};
use msccl_topology::{Kind, LinkId, RouteTree, us_per_byte};
use msccl_wiring::wired::{Operand, Place, Scope};
use msccl_wiring::{Footprint, Path, Wired};
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// One step. Amounts are in chunks.
#[derive(Clone, Debug)]
pub(crate) struct Task {
    pub at: StepRef,
    pub ends_block: bool,
    pub load: Load,
    /// Operands of its widest move, and its moves.
    pub width: u32,
    pub moves: u32,
    /// Whether it releases what it wrote to another rank.
    pub fences: bool,
    /// The round trip to the farthest peer whose buffers it reads.
    pub pull_us: f32,
    pub flows: Range<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Chunks {
    pub plain: f32,
    /// In messages of the kernel's own protocol, which may widen them.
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

/// All that one step sends to one peer, or reads from it. Within a host it counts as one message on each link.
#[derive(Clone, Debug)]
pub(crate) struct Flow {
    pub task: u32,
    pub peer: Rank,
    pub pulled: bool,
    pub chunks: u32,
    /// Whether they carry flags, and so are wider on the links.
    pub flagged: bool,
    /// Whether they are LL messages across the network, whose lines the proxies pack and unpack.
    pub packed: bool,
    /// Whether they cross the network, where each slice sends its part as a message of its own.
    pub crosses_network: bool,
    pub route: Range<u32>,
}

/// The data of LL messages that the sender's and the receiver's proxies get through, one after the other. It is an
/// estimate, and is what makes selection leave LL early across hosts.
const PACKING_GB_PER_S: f64 = 2.0;

/// What a flow queues at: a link, or over TCP a rank's proxy. Proxies are numbered after the links.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hop(pub u32);

impl Hop {
    pub fn count(topology: &Topology) -> usize {
        topology.graph().edge_count() + topology.ranks()
    }

    pub fn of_link(link: LinkId) -> Hop {
        Hop(link.index() as u32)
    }

    /// The proxies that a message between these two `ends` loads, if it takes that path.
    pub fn of_proxies(
        path: Path,
        ends: [Rank; 2],
        topology: &Topology,
    ) -> impl Iterator<Item = Hop> {
        let links = topology.graph().edge_count();
        let loaded = ends.into_iter().filter(move |_| proxy::is_loaded_by(path));
        loaded.map(move |rank| Hop((links + rank.index()) as u32))
    }

    pub fn index(self) -> usize {
        self.0 as usize
    }

    fn link(self, topology: &Topology) -> Option<LinkId> {
        (self.index() < topology.graph().edge_count()).then(|| LinkId::new(self.index()))
    }

    pub fn name(self, topology: &Topology) -> String {
        let of_proxy = || proxy::name(self.index() - topology.graph().edge_count());
        self.link(topology).map_or_else(of_proxy, |it| topology.link_name(it))
    }

    pub fn message_us(self, topology: &Topology) -> f64 {
        self.link(topology).map_or(proxy::MESSAGE_US, |it| topology.graph()[it].message_us)
    }

    pub fn byte_us(self, topology: &Topology) -> f64 {
        self.link(topology)
            .map_or(proxy::byte_us(), |it| us_per_byte(topology.reachable_gb_per_s(it)))
    }
}

impl Flow {
    /// The bytes that a hop carries for each byte of data, and its time for that byte. `widening` is the protocol's.
    pub fn cost_on(&self, hop: Hop, topology: &Topology, widening: f64) -> (f64, f64) {
        // A proxy is priced like a NIC's link, which has one end at the network's switches.
        let is_switch = hop.link(topology).map_or([false, true], |link| {
            let (from, to) = topology.ends(link);
            [from, to].map(|it| topology.graph()[it].kind == Kind::Network)
        });
        let is_packed = self.packed && is_switch != [false; 2];
        let bytes = if self.flagged && !is_packed { widening } else { 1.0 };
        // A message leaves only once it is packed, and is unpacked only once it has come. So that time adds to a
        // NIC's, as it does to a proxy's.
        let waits_for_packing = is_packed && is_switch != [true; 2];
        let packing_us = if waits_for_packing { us_per_byte(PACKING_GB_PER_S) } else { 0.0 };
        (bytes, bytes * (hop.byte_us(topology) + packing_us))
    }
}

/// A step that must end before one of another block starts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Edge {
    pub from: u32,
    pub to: u32,
    /// None of either for a bare wait.
    pub chunks: u32,
    pub protocol: Option<Protocol>,
    pub latency_us: f32,
    /// More for a message that goes by a put, whose flag leaves only once the receiver's NIC has answered.
    pub put_us: f32,
}

/// What decides a program's tiles and rates.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Outline {
    pub footprint: Footprint,
    pub machine: Machine,
    pub loop_chunks: f64,
    /// The most steps, and the most fences, in a block.
    pub steps: f64,
    pub fences: f64,
    /// The steps of the longest chain, but for its first.
    pub hops: f64,
    /// If it starts by swapping pointers, the latency of that.
    pub handshake_us: Option<f64>,
    /// For the mean GPU: the chunks of its ranks' buffers, and all that they read and write.
    pub buffers: f64,
    pub traffic: Chunks,
    /// Its inputs and outputs. In place too, the one is fetched and the other is written back.
    pub ends: f64,
}

impl Outline {
    pub fn fits(&self, device: &Parameters) -> bool {
        self.footprint.most_slices(&self.machine.capacity(device)).is_ok()
    }
}

pub(crate) struct Workload {
    /// By rank, block and position.
    pub tasks: Vec<Task>,
    pub flows: Vec<Flow>,
    /// The routes of all flows, one after the other.
    pub hops: Vec<Hop>,
    /// By the step that they leave.
    pub edges: Vec<Edge>,
    edge_starts: Vec<u32>,
    numbering: Numbering,
    pub outline: Outline,
}

impl Workload {
    pub fn new(wired: &Wired, topology: &Topology) -> Self {
        let numbering = Numbering::new(wired);
        let edges = edges(wired, &numbering);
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
        let steps = || wired.variant.program().steps().map(|(at, _)| at);
        let ranks: Vec<Rank> = steps().map(|at| at.rank).collect();
        for at in steps() {
            if routes.source() != topology.part_of(at.rank) {
                routes = topology.routes_from(topology.part_of(at.rank));
            }
            work.add_task(wired, at, &routes, topology, &ranks);
        }
        work.outline = work.outline(wired, topology);
        work
    }

    pub fn index(&self, at: StepRef) -> usize {
        self.numbering.of(at) as usize
    }

    /// From the step that gives each credit to the step that awaits it, in order of the first.
    pub fn credits(&self, wired: &Wired, topology: &Topology) -> Vec<Edge> {
        let mut credits = Vec::new();
        for (rank, body) in wired.ranks.iter().enumerate() {
            let routes = topology.routes_from(topology.part_of(rank));
            for (block, &to) in body.blocks.iter().zip(&self.numbering.firsts[rank]) {
                credits.extend(block.credit_waits.iter().map(|&word| {
                    let word = body.words[word as usize];
                    let first = StepRef { rank: word.rank, block: word.block, step: 0 };
                    let from = self.numbering.of(first) + wired.block(first).steps.len() as u32 - 1;
                    let path = wired.paths.between(Rank::new(rank), word.rank);
                    let latency_us = latency_us(path, &routes, topology.part_of(word.rank)) as f32;
                    Edge { from, to, chunks: 0, protocol: None, latency_us, put_us: 0.0 }
                }));
            }
        }
        credits.sort_unstable_by_key(|edge| (edge.from, edge.to));
        credits
    }

    /// Each step's level, which is the length of the longest chain of steps before it, and the most latency on any chain.
    pub fn levels(&self, wired: &Wired) -> (Vec<u32>, f64) {
        let (mut levels, mut latencies) = (vec![0; self.tasks.len()], vec![0f64; self.tasks.len()]);
        for &at in wired.variant.proofs()[0].order() {
            let index = self.index(at);
            let task = &self.tasks[index];
            latencies[index] += f64::from(task.pull_us);
            let edges = self.edges[self.edges_from(index)].iter();
            let edges =
                edges.map(|edge| (edge.to as usize, (edge.latency_us + edge.put_us).into()));
            for (next, latency_us) in edges.chain((!task.ends_block).then_some((index + 1, 0.0))) {
                levels[next] = levels[next].max(levels[index] + 1);
                latencies[next] = latencies[next].max(latencies[index] + latency_us);
            }
        }
        (levels, latencies.into_iter().fold(0.0, f64::max))
    }

    pub fn edges_from(&self, task: usize) -> Range<usize> {
        self.edge_starts[task] as usize..self.edge_starts[task + 1] as usize
    }

    /// The tasks of each rank that has any.
    pub fn tasks_by_rank(&self) -> impl Iterator<Item = Range<usize>> {
        let ranks = self.tasks.chunk_by(|one, other| one.at.rank == other.at.rank);
        ranks.map(|tasks| self.index(tasks[0].at)..self.index(tasks[0].at) + tasks.len())
    }

    pub fn flows_of(&self, task: &Task) -> &[Flow] {
        &self.flows[task.flows.start as usize..task.flows.end as usize]
    }

    pub fn route(&self, flow: &Flow) -> &[Hop] {
        &self.hops[flow.route.start as usize..flow.route.end as usize]
    }

    fn add_task(
        &mut self,
        wired: &Wired,
        at: StepRef,
        routes: &RouteTree<'_>,
        topology: &Topology,
        ranks: &[Rank],
    ) {
        let (index, first_flow) = (self.tasks.len(), self.flows.len() as u32);
        let (mut load, mut width, mut crossings) = (Load::default(), 0, Vec::new());
        let (body, step) = (&wired.ranks[at.rank.index()], wired.step(at));
        let out_of_place = wired.variant.serves(Placement::OutOfPlace);
        for it in body.moves_of(step) {
            width = width.max(it.sources + it.destinations);
            // Copies that zero copy spares count for nothing. In a call too small for it they are short.
            let is_spared = |operand: &Operand| operand.zero_copy && out_of_place;
            let is_idle = body.operands_of(it).1.iter().all(is_spared);
            for (number, operand) in (0..).zip(&body.operands[it.operand_range()]) {
                let read = number < it.sources;
                let side = if read { &mut load.read } else { &mut load.written };
                // A message is read where its sender put it.
                let (owner, protocol) = match operand.place {
                    Place::Chunk(slot) => (slot.rank, None),
                    Place::Message { index, .. } => {
                        let message = &wired.messages[index as usize];
                        (message.to.at.rank, Some(message.protocol))
                    }
                };
                let is_own_protocol = protocol == Some(wired.footprint.protocol);
                if !is_idle && (read || !is_spared(operand)) {
                    *if is_own_protocol { &mut side.messages } else { &mut side.plain } += 1.0;
                }
                if owner != at.rank {
                    let flagged = protocol.is_some_and(|it| it != Protocol::Simple);
                    crossings.push((owner.0.wrapping_sub(at.rank.0), read, owner, flagged));
                }
            }
        }
        // From the next rank on, as the executor stores.
        crossings.sort_unstable();
        let mut pull_us = 0f32;
        for same in crossings.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
            let (_, pulled, peer, flagged) = same[0];
            let (first_hop, part) = (self.hops.len(), topology.part_of(peer));
            let path = wired.paths.between(at.rank, peer);
            let route = route_on(path, routes, part).into_iter();
            if pulled {
                self.hops.extend(route.rev().map(|link| Hop::of_link(topology.reverse(link))));
                pull_us = pull_us.max(2.0 * routes.latency_us(part) as f32);
            } else {
                self.hops.extend(route.map(Hop::of_link));
            }
            self.hops.extend(Hop::of_proxies(path, [at.rank, peer], topology));
            let (chunks, route) = (same.len() as u32, first_hop as u32..self.hops.len() as u32);
            self.flows.push(Flow {
                task: index as u32,
                peer,
                pulled,
                chunks,
                flagged,
                packed: flagged && path.is_network(),
                crosses_network: path.is_network(),
                route,
            });
        }
        for edge in self.edges_from(index) {
            let edge = &mut self.edges[edge];
            let receiver = ranks[edge.to as usize];
            let path = wired.paths.between(at.rank, receiver);
            edge.latency_us = latency_us(path, routes, topology.part_of(receiver)) as f32;
            let is_put = edge.protocol == Some(Protocol::Simple) && path == Path::GPU_DIRECT;
            edge.put_us = if is_put { 2.0 * edge.latency_us } else { 0.0 };
        }
        self.tasks.push(Task {
            at,
            ends_block: at.step as usize + 1 == wired.block(at).steps.len(),
            load,
            width,
            moves: step.moves.len() as u32,
            fences: step.release == Scope::System,
            pull_us,
            flows: first_flow..self.flows.len() as u32,
        });
    }

    fn outline(&self, wired: &Wired, topology: &Topology) -> Outline {
        let (variant, shape) = (&wired.variant, wired.variant.program().shape());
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
        let machine = Machine::of(topology, shape.ranks);
        // Across hosts, the vote on the direct form goes up a binary tree of the ranks and down again.
        let hops = if machine.is_networked() { 2 * shape.ranks.ilog2() } else { 1 };
        Outline {
            footprint: wired.footprint,
            machine,
            steps: most_in_block(|task| task.width > 0),
            fences: most_in_block(|task| task.fences),
            loop_chunks: shape.loop_chunks().max(1).into(),
            hops: self.levels(wired).0.into_iter().max().unwrap_or(0).into(),
            handshake_us: (variant.form() == Form::Direct)
                .then_some(f64::from(hops) * f64::from(farthest)),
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
    fn new(wired: &Wired) -> Self {
        let mut tasks = 0;
        let mut number = |block: &msccl_wiring::wired::Block| {
            tasks += block.steps.len();
            (tasks - block.steps.len()) as u32
        };
        let firsts = wired.ranks.iter().map(|it| it.blocks.iter().map(&mut number).collect());
        Numbering { firsts: firsts.collect(), tasks }
    }

    fn of(&self, at: StepRef) -> u32 {
        self.firsts[at.rank.index()][at.block.index()] + at.step
    }
}

/// One edge for each two steps with a wait or any messages between them.
fn edges(wired: &Wired, numbering: &Numbering) -> Vec<Edge> {
    let edge = |from, to, chunks, protocol| Edge {
        from: numbering.of(from),
        to: numbering.of(to),
        chunks,
        protocol,
        latency_us: 0.0,
        put_us: 0.0,
    };
    let messages = wired.messages.iter();
    let mut edges: Vec<_> =
        messages.map(|it| edge(it.from.at, it.to.at, it.chunks, Some(it.protocol))).collect();
    for (at, _) in wired.variant.program().steps() {
        edges.extend(wired.step(at).waits.iter().map(|wait| {
            let word = wired.ranks[at.rank.index()].words[wait.word as usize];
            edge(StepRef { rank: word.rank, block: word.block, step: wait.step }, at, 0, None)
        }));
    }
    edges.sort_unstable_by_key(|edge| (edge.from, edge.to));
    edges.dedup_by(|later, first| {
        let same = (later.from, later.to) == (first.from, first.to);
        if same {
            first.chunks += later.chunks;
            first.protocol = first.protocol.or(later.protocol);
        }
        same
    });
    edges
}
