//! Plays a wired program out on a topology, event by event.
//!
//! A step starts when its block's previous step has ended and all that it waits for has arrived.
//! After a fixed setup its bytes flow: through its own threads, its GPU's memory and every link on
//! the way to each peer. Each memory and link serves its users in the order in which they start,
//! whatever the others on their way are doing: the slices of many flows share a link, so a flow that
//! is slow elsewhere leaves it to the rest. The step ends when all have served it and its fence is
//! done. Its messages arrive one latency later.
//!
//! A block runs all its steps on one tile before the next, and starts a tile only when it has the
//! credits for it. The slices of a tile count as one wide block, but for their messages across the network.
//! The cost is about n log n in steps and flows, times the tiles that fit the event budget.

use crate::Topology;
use crate::pace::Pace;
use crate::simulation::{CriticalStep, LinkUse, Message, Simulation, StepTime, Timeline};
use crate::workload::{Edge, Hop, Workload, starts};
use msccl_wiring::Wired;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

/// Steps and flows that further tiles may add up to, and the most tiles in any case.
const EVENT_BUDGET: usize = 1 << 20;
const TILE_LIMIT: usize = 64;

#[derive(Clone, Copy, Debug, Default)]
pub struct SimulateOptions {
    /// Of the larger buffer.
    pub bytes: u64,
    /// Takes the place of the number of tiles that the executor would cut.
    pub tiles: Option<u64>,
    /// Keeps the times of every step and message.
    pub timeline: bool,
}

/// `topology` must hold the program's ranks.
pub fn simulate(wired: &Wired, topology: &Topology, options: SimulateOptions) -> Simulation {
    play(&Workload::new(wired, topology), wired, topology, options)
}

pub(crate) fn play(
    work: &Workload,
    wired: &Wired,
    topology: &Topology,
    options: SimulateOptions,
) -> Simulation {
    let pace = Pace::new(&work.outline, &topology.parameters, options.bytes, options.tiles);
    let affordable = EVENT_BUDGET / (1 + work.tasks.len() + work.flows.len());
    let tiles = affordable.clamp(2, TILE_LIMIT).min(pace.tiles as usize);
    let in_flight = pace.in_flight as usize;
    let credits = if tiles > in_flight { work.credits(wired, topology) } else { Vec::new() };
    let mut simulator = Simulator::new(work, topology, &pace, tiles, credits);
    simulator.play();

    let last = simulator.end_of_tile(tiles - 1);
    let period_between = |first: usize, last: usize| {
        (simulator.end_of_tile(last) - simulator.end_of_tile(first)) / (last - first).max(1) as f64
    };
    // Credits let tiles through in groups of `in_flight`, so the pace is that of the last group.
    let mut period = period_between((tiles - 1).saturating_sub(in_flight), tiles - 1);
    if work.outline.machine.is_networked() {
        // Across hosts it is often the credits that set the pace, and the last tiles need none.
        period =
            period.max(period_between(tiles / 4, tiles / 4 + tiles / 2 / in_flight * in_flight));
    }
    let rest_us = (pace.tiles - tiles as f64) * period;
    let links = simulator.link_uses(pace.tiles / tiles as f64);
    let busiest_link_us = links.first().map_or(0.0, |it| it.busy_us);
    // The last simulated tiles may be quicker than the rest, since a pipeline empties under them.
    let time_us = (last + rest_us).max(pace.start_us + busiest_link_us);
    let busiest_us = busiest_link_us.max(simulator.longest_rank_us() + rest_us);
    Simulation {
        time_us,
        in_a_row_us: pace.in_a_row_us(time_us, pace.start_us + busiest_us),
        start_us: pace.start_us,
        tiles: pace.tiles as u64,
        simulated_tiles: tiles as u32,
        critical_path: simulator.critical_path(),
        links,
        timeline: options.timeline.then(|| simulator.timeline()),
    }
}

/// One step on one tile.
#[derive(Clone, Copy)]
struct Turn {
    /// What it still waits for.
    pending: u32,
    /// The turn that it waited for longest.
    cause: Option<u32>,
    started_us: f64,
    ended_us: f64,
}

/// A link or a memory.
#[derive(Clone, Copy, Default)]
struct Server {
    free_us: f64,
    busy_us: f64,
    bytes: f64,
}

impl Server {
    /// Gives the end of the service.
    fn serve(&mut self, now_us: f64, duration_us: f64, bytes: f64) -> f64 {
        self.free_us = now_us.max(self.free_us) + duration_us;
        self.busy_us += duration_us;
        self.bytes += bytes;
        self.free_us
    }
}

struct Simulator<'a> {
    work: &'a Workload,
    topology: &'a Topology,
    pace: &'a Pace,
    /// By tile, then task.
    turns: Vec<Turn>,
    /// In order of the step that gives them, and where each step's start.
    credits: (Vec<Edge>, Vec<u32>),
    links: Vec<Server>,
    memories: Vec<Server>,
    /// When the setup of each started step is over. Times are not negative, so their bits sort as they do.
    events: BinaryHeap<Reverse<(u64, u32)>>,
}

impl<'a> Simulator<'a> {
    fn new(
        work: &'a Workload,
        topology: &'a Topology,
        pace: &'a Pace,
        tiles: usize,
        credits: Vec<Edge>,
    ) -> Self {
        let idle = Turn { pending: 0, cause: None, started_us: pace.start_us, ended_us: 0.0 };
        let mut turns = vec![idle; tiles * work.tasks.len()];
        for (tile, turns) in turns.chunks_mut(work.tasks.len().max(1)).enumerate() {
            for (turn, task) in turns.iter_mut().zip(&work.tasks) {
                turn.pending = u32::from(tile > 0 || task.at.step > 0);
            }
            let credits = if tile >= pace.in_flight as usize { &credits[..] } else { &[] };
            work.edges.iter().chain(credits).for_each(|edge| turns[edge.to as usize].pending += 1);
        }
        let credit_starts = starts(credits.iter().map(|edge| edge.from), work.tasks.len());
        Simulator {
            work,
            topology,
            pace,
            turns,
            credits: (credits, credit_starts),
            links: vec![Server::default(); Hop::count(topology)],
            memories: vec![Server::default(); topology.gpus().len()],
            events: BinaryHeap::new(),
        }
    }

    fn play(&mut self) {
        for turn in 0..self.work.tasks.len() {
            if self.turns[turn].pending == 0 {
                self.start(turn);
            }
        }
        while let Some(Reverse((time, turn))) = self.events.pop() {
            self.flow(turn as usize, f64::from_bits(time));
            self.end(turn as usize);
        }
    }

    /// The tile and the task.
    fn split(&self, turn: usize) -> (usize, usize) {
        (turn / self.work.tasks.len(), turn % self.work.tasks.len())
    }

    fn start(&mut self, turn: usize) {
        let task = &self.work.tasks[self.split(turn).1];
        let setup_us = self.pace.setup_us(task.width, task.moves) + f64::from(task.pull_us);
        self.events
            .push(Reverse(((self.turns[turn].started_us + setup_us).to_bits(), turn as u32)));
    }

    /// Books the memory and the links that a step loads, which says when it ends.
    fn flow(&mut self, turn: usize, now_us: f64) {
        let task = &self.work.tasks[self.split(turn).1];
        let mut ended_us = now_us + self.pace.threads_us(task.load);
        if task.width > 0 {
            let memory = &mut self.memories[self.topology.gpu_of(task.at.rank)];
            let traffic = task.load.all();
            ended_us = ended_us.max(memory.serve(
                now_us,
                self.pace.memory_us(traffic),
                self.pace.bytes(traffic),
            ));
        }
        let copied_us = ended_us;
        for flow in self.work.flows_of(task) {
            let now_us =
                if self.pace.is_own_proxy && flow.crosses_network { copied_us } else { now_us };
            let data_bytes = f64::from(flow.chunks) * self.pace.plain_bytes;
            let messages = if flow.crosses_network { self.pace.slices } else { 1.0 };
            for &link in self.work.route(flow) {
                let (widening, us_per_byte) =
                    flow.cost_on(link, self.topology, self.pace.widening());
                let duration_us =
                    link.message_us(self.topology) * messages + data_bytes * us_per_byte;
                let bytes = data_bytes * widening;
                ended_us = ended_us.max(self.links[link.index()].serve(now_us, duration_us, bytes));
            }
        }
        self.turns[turn].ended_us = ended_us + f64::from(task.fences) * self.pace.fence_us;
    }

    /// Tells those that wait for a step when it ends.
    fn end(&mut self, turn: usize) {
        let (work, (_, index)) = (self.work, self.split(turn));
        let (task, tile_start) = (&work.tasks[index], turn - index);
        let next = if task.ends_block {
            turn + work.tasks.len() - task.at.step as usize
        } else {
            turn + 1
        };
        self.release(turn, next, 0.0);
        for edge in &work.edges[work.edges_from(index)] {
            self.release(turn, tile_start + edge.to as usize, self.delay_us(edge));
        }
        let later_tile = tile_start + self.pace.in_flight as usize * work.tasks.len();
        for credit in self.credits.1[index]..self.credits.1[index + 1] {
            let credit = self.credits.0[credit as usize];
            self.release(turn, later_tile + credit.to as usize, self.delay_us(&credit));
        }
    }

    fn delay_us(&self, edge: &Edge) -> f64 {
        self.pace.flag_us + f64::from(edge.latency_us + edge.put_us)
    }

    fn release(&mut self, cause: usize, turn: usize, delay_us: f64) {
        let arrival_us = self.turns[cause].ended_us + delay_us;
        let Some(waiting) = self.turns.get_mut(turn) else { return };
        if arrival_us >= waiting.started_us {
            (waiting.started_us, waiting.cause) = (arrival_us, Some(cause as u32));
        }
        waiting.pending -= 1;
        if waiting.pending == 0 {
            self.start(turn);
        }
    }

    fn end_of_tile(&self, tile: usize) -> f64 {
        let turns = &self.turns[tile * self.work.tasks.len()..][..self.work.tasks.len()];
        turns.iter().map(|turn| turn.ended_us).fold(self.pace.start_us, f64::max)
    }

    /// The most time from a rank's first start until its last step has signalled. A rank's next
    /// call waits for all its blocks.
    fn longest_rank_us(&self) -> f64 {
        let last_tile = self.turns.len() - self.work.tasks.len();
        let signalled_us = |task: usize| {
            let signals = !self.work.edges_from(task).is_empty();
            self.turns[last_tile + task].ended_us + f64::from(signals) * self.pace.flag_us
        };
        let spans = self.work.tasks_by_rank().map(|tasks| {
            let starts = tasks.clone().map(|task| self.turns[task].started_us);
            tasks.map(signalled_us).fold(0.0, f64::max) - starts.fold(f64::INFINITY, f64::min)
        });
        spans.fold(0.0, f64::max)
    }

    fn critical_path(&self) -> Vec<CriticalStep> {
        let ended_us = |turn: usize| self.turns[turn].ended_us;
        let last = (0..self.turns.len()).max_by(|&a, &b| ended_us(a).total_cmp(&ended_us(b)));
        let cause = |&turn: &usize| self.turns[turn].cause.map(|it| it as usize);
        let describe = |turn: usize| {
            let ((tile, index), started_us) = (self.split(turn), self.turns[turn].started_us);
            CriticalStep {
                at: self.work.tasks[index].at,
                tile: tile as u32,
                latency_us: cause(&turn).map_or(0.0, |cause| started_us - ended_us(cause)),
                work_us: ended_us(turn) - started_us,
            }
        };
        let mut path: Vec<_> = std::iter::successors(last, cause).map(describe).collect();
        path.reverse();
        path
    }

    fn link_uses(&self, scale: f64) -> Vec<LinkUse> {
        let (graph, gpus) = (self.topology.graph(), self.topology.gpus());
        let links = (0..self.links.len() as u32).map(|it| Hop(it).name(self.topology));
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
        for (turn, &Turn { started_us, ended_us, .. }) in self.turns.iter().enumerate() {
            let (tile, index) = self.split(turn);
            let (at, tile) = (work.tasks[index].at, tile as u32);
            let previous = match (tile, at.step) {
                (0, 0) => None,
                (_, 0) => Some(turn - work.tasks.len() - index + last_of_block(work, index)),
                _ => Some(turn - 1),
            };
            let began_us = previous.map_or(self.pace.start_us, |it| self.turns[it].ended_us);
            timeline.steps.push(StepTime { at, tile, began_us, started_us, ended_us });
            timeline.messages.extend(work.edges[work.edges_from(index)].iter().map(|edge| {
                Message {
                    from: at,
                    to: work.tasks[edge.to as usize].at,
                    tile,
                    protocol: edge.protocol,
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
