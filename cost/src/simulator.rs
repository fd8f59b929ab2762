//! Plays a program out on a topology, event by event.
//!
//! A step starts when its block's previous step has ended and all that it waits for has arrived.
//! After a fixed setup its bytes flow: through its own threads, its GPU's memory and every link on
//! the way to each peer. Memories and links serve their users in the order of arrival, and a flow
//! moves on to the next link as soon as its head has passed. The step ends when all have drained and
//! its fence is done. Its messages arrive one latency later.
//!
//! A block runs all its steps on one tile before the next, and may send a tile only when the
//! receiver has finished the tile before last. The column slices of a tile count as one wide block.
//! The cost is about n log n in steps and flows, times the tiles that fit the event budget.

use crate::Topology;
use crate::pace::Pace;
use crate::simulation::{CriticalStep, LinkUse, Message, Simulation, StepTime, Timeline};
use crate::workload::{Edge, Workload, starts};
use msccl_compiler::{Protocol, Variant};
use msccl_topology::{LinkId, us_per_byte};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

/// Steps and flows that further tiles may add up to, and the most tiles in any case.
const EVENT_BUDGET: usize = 1 << 20;
const TILE_LIMIT: usize = 64;
const TILES_IN_FLIGHT: usize = 2;

#[derive(Clone, Copy, Debug)]
pub struct SimulateOptions {
    /// Of the larger buffer.
    pub bytes: u64,
    pub protocol: Protocol,
    /// Keeps the times of every step and message.
    pub timeline: bool,
}

/// `topology` must hold the program's ranks.
pub fn simulate(variant: &Variant, topology: &Topology, options: SimulateOptions) -> Simulation {
    let work = Workload::new(variant, topology);
    let pace = Pace::new(&work.outline, &topology.parameters, options.bytes, options.protocol);
    let affordable = EVENT_BUDGET / (1 + work.tasks.len() + work.flows.len());
    let tiles = affordable.clamp(TILES_IN_FLIGHT, TILE_LIMIT).min(pace.tiles as usize);
    let mut simulator = Simulator::new(&work, topology, &pace, tiles);
    simulator.run();

    let last = simulator.end_of_tile(tiles - 1);
    // Credits let tiles through in pairs, so the pace is that of the last two.
    let window = TILES_IN_FLIGHT.min(tiles - 1);
    let period = (last - simulator.end_of_tile(tiles - 1 - window)) / window.max(1) as f64;
    Simulation {
        time_us: last + (pace.tiles - tiles as f64) * period,
        start_us: pace.start_us,
        tiles: pace.tiles as u64,
        simulated_tiles: tiles as u32,
        critical_path: simulator.critical_path(),
        links: simulator.link_uses(pace.tiles / tiles as f64),
        timeline: options.timeline.then(|| simulator.timeline()),
    }
}

/// One step on one tile.
#[derive(Clone, Copy)]
struct Run {
    /// Before it starts, what it still waits for; afterwards, its flows that have not drained.
    pending: u32,
    /// The run that it waited for longest.
    cause: Option<u32>,
    started_us: f64,
    ended_us: f64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    /// A run's setup is over.
    Flows { run: u32 },
    /// The head of a flow that had to queue comes to link `hop` of its route.
    Head { tile: u16, hop: u32, flow: u32 },
}

/// A link or a memory.
#[derive(Clone, Copy, Default)]
struct Server {
    free_us: f64,
    busy_us: f64,
    bytes: f64,
}

impl Server {
    /// Gives the start of the service.
    fn serve(&mut self, now_us: f64, duration_us: f64, bytes: f64) -> f64 {
        let start_us = now_us.max(self.free_us);
        self.free_us = start_us + duration_us;
        self.busy_us += duration_us;
        self.bytes += bytes;
        start_us
    }
}

struct Simulator<'a> {
    work: &'a Workload,
    topology: &'a Topology,
    pace: &'a Pace,
    /// By tile, then task.
    runs: Vec<Run>,
    /// From the last step of a receiving block to the sending step two tiles on, and their starts.
    credits: (Vec<Edge>, Vec<u32>),
    links: Vec<Server>,
    memories: Vec<Server>,
    /// Times are not negative, so their bits sort as they do.
    events: BinaryHeap<Reverse<(u64, Event)>>,
}

impl<'a> Simulator<'a> {
    fn new(work: &'a Workload, topology: &'a Topology, pace: &'a Pace, tiles: usize) -> Self {
        let credits = if tiles > TILES_IN_FLIGHT { credits(work) } else { Vec::new() };
        let idle = Run { pending: 0, cause: None, started_us: pace.start_us, ended_us: 0.0 };
        let mut runs = vec![idle; tiles * work.tasks.len()];
        for (tile, runs) in runs.chunks_mut(work.tasks.len().max(1)).enumerate() {
            for (run, task) in runs.iter_mut().zip(&work.tasks) {
                run.pending = u32::from(tile > 0 || task.at.step > 0);
            }
            let credits = if tile >= TILES_IN_FLIGHT { &credits[..] } else { &[] };
            work.edges.iter().chain(credits).for_each(|edge| runs[edge.to as usize].pending += 1);
        }
        let credit_starts = starts(credits.iter().map(|edge| edge.from), work.tasks.len());
        Simulator {
            work,
            topology,
            pace,
            runs,
            credits: (credits, credit_starts),
            links: vec![Server::default(); topology.graph().edge_count()],
            memories: vec![Server::default(); topology.gpus().len()],
            events: BinaryHeap::new(),
        }
    }

    fn run(&mut self) {
        for run in 0..self.work.tasks.len() {
            if self.runs[run].pending == 0 {
                self.start(run);
            }
        }
        while let Some(Reverse((time, event))) = self.events.pop() {
            let now_us = f64::from_bits(time);
            match event {
                Event::Flows { run } => self.flow(run as usize, now_us),
                Event::Head { tile, hop, flow } => self.advance(tile.into(), flow, hop, now_us),
            }
        }
    }

    /// The tile and the task.
    fn split(&self, run: usize) -> (usize, usize) {
        (run / self.work.tasks.len(), run % self.work.tasks.len())
    }

    fn schedule(&mut self, time_us: f64, event: Event) {
        self.events.push(Reverse((time_us.to_bits(), event)));
    }

    fn start(&mut self, run: usize) {
        let task = &self.work.tasks[self.split(run).1];
        let setup_us = self.pace.setup_us(task.width, task.moves) + f64::from(task.pull_us);
        self.schedule(self.runs[run].started_us + setup_us, Event::Flows { run: run as u32 });
    }

    fn flow(&mut self, run: usize, now_us: f64) {
        let (tile, index) = self.split(run);
        let task = &self.work.tasks[index];
        let mut ended_us = now_us + self.pace.threads_us(task.load);
        if task.width > 0 {
            let memory = &mut self.memories[self.topology.gpu_of(task.at.rank)];
            let traffic = task.load.all();
            memory.serve(now_us, self.pace.memory_us(traffic), self.pace.bytes(traffic));
            ended_us = ended_us.max(memory.free_us);
        }
        self.runs[run].ended_us = ended_us;
        self.runs[run].pending = task.flows.len() as u32 + 1;
        task.flows.clone().for_each(|flow| self.advance(tile, flow, 0, now_us));
        self.drained(run);
    }

    /// Takes a flow's head along its route, until it has to queue.
    fn advance(&mut self, tile: usize, index: u32, first_hop: u32, now_us: f64) {
        let flow = &self.work.flows[index as usize];
        let run = tile * self.work.tasks.len() + flow.task as usize;
        let (route, bytes) = (self.work.route(flow), f64::from(flow.chunks) * self.pace.wire_bytes);
        for hop in first_hop as usize..route.len() {
            let link = route[hop] as usize;
            let wire = self.topology.graph()[LinkId::new(link)];
            let duration_us = wire.message_us + bytes * us_per_byte(wire.gb_per_s);
            let start_us = self.links[link].serve(now_us, duration_us, bytes);
            self.runs[run].ended_us = self.runs[run].ended_us.max(start_us + duration_us);
            if start_us > now_us && hop + 1 < route.len() {
                let head = Event::Head { tile: tile as u16, hop: hop as u32 + 1, flow: index };
                return self.schedule(start_us, head);
            }
        }
        self.drained(run);
    }

    /// Once nothing of a run is under way, its end is known, and those that wait for it are told.
    fn drained(&mut self, run: usize) {
        self.runs[run].pending -= 1;
        if self.runs[run].pending > 0 {
            return;
        }
        let (work, (_, index)) = (self.work, self.split(run));
        let (task, tile_start) = (&work.tasks[index], run - index);
        self.runs[run].ended_us += f64::from(task.fences) * self.pace.fence_us;
        let next =
            if task.ends_block { run + work.tasks.len() - task.at.step as usize } else { run + 1 };
        self.release(run, next, 0.0);
        for edge in &work.edges[work.edges_from(index)] {
            self.release(run, tile_start + edge.to as usize, self.delay_us(edge));
        }
        let later_tile = tile_start + TILES_IN_FLIGHT * work.tasks.len();
        for credit in self.credits.1[index]..self.credits.1[index + 1] {
            let credit = self.credits.0[credit as usize];
            self.release(run, later_tile + credit.to as usize, self.delay_us(&credit));
        }
    }

    fn delay_us(&self, edge: &Edge) -> f64 {
        self.pace.flag_us + f64::from(edge.latency_us)
    }

    fn release(&mut self, cause: usize, run: usize, delay_us: f64) {
        let arrival_us = self.runs[cause].ended_us + delay_us;
        let Some(waiting) = self.runs.get_mut(run) else { return };
        if arrival_us >= waiting.started_us {
            (waiting.started_us, waiting.cause) = (arrival_us, Some(cause as u32));
        }
        waiting.pending -= 1;
        if waiting.pending == 0 {
            self.start(run);
        }
    }

    fn end_of_tile(&self, tile: usize) -> f64 {
        let runs = &self.runs[tile * self.work.tasks.len()..][..self.work.tasks.len()];
        runs.iter().map(|run| run.ended_us).fold(self.pace.start_us, f64::max)
    }

    fn critical_path(&self) -> Vec<CriticalStep> {
        let ended_us = |run: usize| self.runs[run].ended_us;
        let last = (0..self.runs.len()).max_by(|&a, &b| ended_us(a).total_cmp(&ended_us(b)));
        let cause = |&run: &usize| self.runs[run].cause.map(|it| it as usize);
        let describe = |run: usize| {
            let ((tile, index), started_us) = (self.split(run), self.runs[run].started_us);
            CriticalStep {
                at: self.work.tasks[index].at,
                tile: tile as u32,
                latency_us: cause(&run).map_or(0.0, |cause| started_us - ended_us(cause)),
                work_us: ended_us(run) - started_us,
            }
        };
        let mut path: Vec<_> = std::iter::successors(last, cause).map(describe).collect();
        path.reverse();
        path
    }

    fn link_uses(&self, scale: f64) -> Vec<LinkUse> {
        let (graph, gpus) = (self.topology.graph(), self.topology.gpus());
        let links = graph.edge_indices().map(|link| self.topology.link_name(link));
        let memories = gpus.iter().map(|&gpu| format!("memory of {}", graph[gpu].name));
        let servers = links.zip(&self.links).chain(memories.zip(&self.memories));
        let mut uses: Vec<_> = (servers.filter(|(_, server)| server.busy_us > 0.0))
            .map(|(name, it)| LinkUse {
                name,
                bytes: it.bytes * scale,
                busy_us: it.busy_us * scale,
            })
            .collect();
        uses.sort_by(|a, b| b.busy_us.total_cmp(&a.busy_us));
        uses
    }

    fn timeline(&self) -> Timeline {
        let (work, mut timeline) = (self.work, Timeline::default());
        for (run, &Run { started_us, ended_us, .. }) in self.runs.iter().enumerate() {
            let (tile, index) = self.split(run);
            let (at, tile) = (work.tasks[index].at, tile as u32);
            let previous = match (tile, at.step) {
                (0, 0) => None,
                (_, 0) => Some(run - work.tasks.len() - index + last_of_block(work, index)),
                _ => Some(run - 1),
            };
            let began_us = previous.map_or(self.pace.start_us, |it| self.runs[it].ended_us);
            timeline.steps.push(StepTime { at, tile, began_us, started_us, ended_us });
            timeline.messages.extend(work.edges[work.edges_from(index)].iter().map(|edge| {
                Message {
                    from: at,
                    to: work.tasks[edge.to as usize].at,
                    tile,
                    bytes: f64::from(edge.chunks) * self.pace.plain_bytes,
                    sent_us: ended_us,
                    arrived_us: ended_us + self.delay_us(edge),
                }
            }));
        }
        let mut traffic = BTreeMap::new();
        for flow in &work.flows {
            let own = work.tasks[flow.task as usize].at.rank;
            let pair = if flow.pulled { (flow.peer, own) } else { (own, flow.peer) };
            *traffic.entry(pair).or_insert(0.0) +=
                f64::from(flow.chunks) * self.pace.plain_bytes * self.pace.tiles;
        }
        timeline.traffic =
            traffic.into_iter().map(|((from, to), bytes)| (from, to, bytes)).collect();
        timeline
    }
}

fn last_of_block(work: &Workload, task: usize) -> usize {
    let block = |index: usize| (work.tasks[index].at.rank, work.tasks[index].at.block);
    work.tasks.partition_point(|it| (it.at.rank, it.at.block) <= block(task)) - 1
}

fn credits(work: &Workload) -> Vec<Edge> {
    let back = |edge: &Edge| Edge {
        from: last_of_block(work, edge.to as usize) as u32,
        to: edge.from,
        ..*edge
    };
    let mut credits: Vec<_> = work.edges.iter().filter(|edge| edge.chunks > 0).map(back).collect();
    credits.sort_unstable_by_key(|edge| (edge.from, edge.to));
    credits
}
