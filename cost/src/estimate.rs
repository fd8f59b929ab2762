//! A program's time as a formula in its size.
//!
//! A step's *level* is the length of the longest chain of steps before it. The formula takes the
//! levels one after the other, each at the pace of its busiest block, memory or link. That is one
//! tile. Each further tile adds what the longest block or the busiest resource needs for one.
//! A rank whose part is over may start the next call, so the time is that of one call among many.
//! Levels that are alike are kept once, so a ring of any length costs a few multiplications.

use crate::pace::Pace;
use crate::simulator::{SimulateOptions, play};
use crate::workload::{Chunks, Hop, Load, Outline, Task, Workload, starts};
use crate::{Parameters, Topology};
use msccl_wiring::Wired;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

const BLOCKS_AT_EACH_END: usize = 8;
/// The powers of two at which the simulator corrects the formula. They are closest where neither
/// latency nor bandwidth rules.
const SIMULATED_POWERS: [u32; 14] = [10, 12, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 25, 27];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Estimate {
    pub(super) outline: Outline,
    pub(super) parameters: Parameters,
    /// Each with the number of times that it occurs.
    levels: Vec<(Level, f64)>,
    /// The levels of each kind of block that spans the most.
    longest_blocks: Vec<Vec<(Level, f64)>>,
    /// Likewise for whole ranks, unless each has one block.
    longest_ranks: Vec<Vec<(Level, f64)>>,
    /// Half of the longest way of a message and its credit, if that crosses the network.
    network_us: Option<f64>,
    /// All the steps at once.
    whole: Level,
    /// The links' latencies on the chain where they add up to most.
    latency_us: f64,
    /// Sizes in rising order, each with the simulator's time over the formula's.
    corrections: Vec<(u64, f64)>,
}

/// The most that any one step, GPU or link has to do among some steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Level {
    width: u32,
    moves: u32,
    signals: bool,
    fences: bool,
    block: Load,
    gpu: Chunks,
    /// For each byte of a chunk.
    link_us_per_byte: f64,
    /// Among the links that charge for each message: the same, and for the messages themselves.
    port_us_per_byte: f64,
    port_us: f64,
    /// The part of `port_us` that is due once more for each further slice.
    sliced_us: f64,
}

impl Level {
    /// On the busiest memory, link and port.
    fn shared_us(&self, pace: &Pace) -> [f64; 3] {
        let messages_us = self.port_us + self.sliced_us * (pace.slices - 1.0);
        let port_us = messages_us + self.port_us_per_byte * pace.plain_bytes;
        [pace.memory_us(self.gpu), self.link_us_per_byte * pace.plain_bytes, port_us]
    }

    fn time_us(&self, pace: &Pace) -> f64 {
        let own_us = pace.beside_memory_us(pace.threads_us(self.block), self.gpu);
        pace.setup_us(self.width, self.moves)
            + pace.together_us(own_us, self.shared_us(pace))
            + f64::from(self.fences) * pace.fence_us
            + f64::from(self.signals) * pace.flag_us
    }
}

impl Estimate {
    /// `topology` must hold the program's ranks.
    pub fn new(wired: &Wired, topology: &Topology) -> Self {
        Self::of(&Workload::new(wired, topology), wired, topology)
    }

    /// As [`Estimate::new`], but scaled to meet the simulator at some sizes. Where links differ,
    /// ranks fall out of step, and the formula's levels then overstate the time.
    pub fn simulated(wired: &Wired, topology: &Topology) -> Self {
        let work = Workload::new(wired, topology);
        let formula = Self::of(&work, wired, topology);
        let correction = |power: u32| {
            let options = SimulateOptions { bytes: 1u64 << power, ..SimulateOptions::default() };
            let simulated_us = play(&work, wired, topology, options).in_a_row_us;
            (options.bytes, simulated_us / formula.time_us(options.bytes).max(f64::MIN_POSITIVE))
        };
        Estimate { corrections: SIMULATED_POWERS.map(correction).into(), ..formula }
    }

    fn of(work: &Workload, wired: &Wired, topology: &Topology) -> Self {
        let (level_of, latency_us) = work.levels(wired);
        let mut order: Vec<u32> = (0..work.tasks.len() as u32).collect();
        let mut meter = Meter::new(work, topology);
        let whole = meter.measure(&order);
        order.sort_by_key(|&task| level_of[task as usize]);
        let count = level_of.iter().max().map_or(0, |last| *last as usize + 1);
        let bounds = starts(level_of.iter().copied(), count);
        let members = bounds.windows(2).map(|it| &order[it[0] as usize..it[1] as usize]);
        let levels: Vec<Level> = members.map(|tasks| meter.measure(tasks)).collect();

        let span = |(last, task): (usize, &Task)| {
            (level_of[last - task.at.step as usize] as usize, level_of[last] as usize)
        };
        let spans = work.tasks.iter().enumerate().filter(|(_, task)| task.ends_block).map(span);
        let rank_spans = work.tasks_by_rank().filter_map(|tasks| {
            let own = &level_of[tasks];
            Some((*own.iter().min()? as usize, *own.iter().max()? as usize))
        });
        let rank_spans = rank_spans.filter(|_| work.outline.footprint.blocks > 1);
        let one_way = work.edges.iter().map(|edge| f64::from(edge.latency_us + edge.put_us / 2.0));
        let farthest = || one_way.fold(0.0, f64::max);
        Estimate {
            outline: work.outline,
            parameters: topology.parameters,
            longest_blocks: longest(spans.collect(), &levels),
            longest_ranks: longest(rank_spans.collect(), &levels),
            network_us: work.outline.machine.is_networked().then(farthest),
            levels: tally(&levels),
            whole,
            latency_us,
            corrections: Vec::new(),
        }
    }

    /// For a call whose larger buffer has `bytes`.
    pub fn time_us(&self, bytes: u64) -> f64 {
        self.time_with(&self.parameters, bytes) * self.correction(bytes)
    }

    fn correction(&self, bytes: u64) -> f64 {
        let (below, above) =
            self.corrections.split_at(self.corrections.partition_point(|it| it.0 <= bytes));
        match (below.last(), above.first()) {
            (Some(low), Some(high)) => {
                low.1 + (high.1 - low.1) * (bytes - low.0) as f64 / (high.0 - low.0) as f64
            }
            (low, high) => low.or(high).map_or(1.0, |it| it.1),
        }
    }

    /// Whether the arena has room for a tile of all its messages.
    pub fn fits(&self) -> bool {
        self.outline.fits(&self.parameters)
    }

    /// With other parameters than the topology's, for fitting them.
    pub fn time_with(&self, parameters: &Parameters, bytes: u64) -> f64 {
        let pace = Pace::new(&self.outline, parameters, bytes, None);
        self.parts(&pace).time_us(&pace)
    }

    pub(super) fn parts(&self, pace: &Pace) -> Parts {
        let total = |levels: &[(Level, f64)]| -> f64 {
            levels.iter().map(|(level, times)| level.time_us(pace) * times).sum()
        };
        let count = |levels: &[(Level, f64)]| levels.iter().map(|it| it.1).sum::<f64>();
        let (shared_us, levels) = (self.whole.shared_us(pace), count(&self.levels));
        let block_us = |block: &Vec<_>| {
            let share = (count(block) - 1.0) / (levels - 1.0).max(1.0);
            let own_us = total(block) + self.latency_us * share;
            // The levels that it does not span run beside it, for another tile or call.
            if count(block) < levels {
                pace.beside_memory_us(own_us, self.whole.gpu)
            } else {
                own_us
            }
        };
        Parts {
            first_tile_us: self.latency_us + total(&self.levels),
            block_us: self.longest_blocks.iter().map(block_us).fold(0.0, f64::max),
            rank_us: self.longest_ranks.iter().map(block_us).fold(0.0, f64::max),
            credit_us: self.credit_us(pace),
            shared_us,
        }
    }

    /// A sender may be `in_flight` tiles ahead. So that many take at least its step, the way to the receiver,
    /// the receiver's step and the way back. Within a host that hardly ever counts.
    fn credit_us(&self, pace: &Pace) -> f64 {
        let Some(network_us) = self.network_us else { return 0.0 };
        let (mut before_us, mut most_us) = (0.0, 0f64);
        for (level, times) in &self.levels {
            let own_us = level.time_us(pace);
            let sent_us = own_us + if level.port_us > 0.0 { 2.0 * network_us } else { 0.0 };
            let twice_us = if *times > 1.0 { sent_us + own_us } else { 0.0 };
            (before_us, most_us) = (sent_us, most_us.max(before_us + own_us).max(twice_us));
        }
        most_us / f64::from(pace.in_flight)
    }
}

/// What one tile takes.
pub(super) struct Parts {
    /// From start to end.
    pub first_tile_us: f64,
    /// On the longest block, and on the longest rank if that has several.
    pub block_us: f64,
    pub rank_us: f64,
    /// At the pace that credits allow.
    pub credit_us: f64,
    /// On the busiest memory, link and port. They grow differently with the machine.
    pub shared_us: [f64; 3],
}

impl Parts {
    pub fn time_us(&self, pace: &Pace) -> f64 {
        let tile_us = pace.together_us(0.0, self.shared_us).max(self.block_us);
        let credits_us =
            (pace.tiles - f64::from(pace.in_flight)).max(0.0) * (self.credit_us - tile_us).max(0.0);
        let later_us = (pace.tiles - 1.0) * tile_us + credits_us;
        let alone = pace.start_us + self.first_tile_us + later_us;
        let busiest = pace.start_us + tile_us.max(self.rank_us) + later_us;
        pace.in_a_row_us(alone, busiest)
    }
}

/// The levels of those `spans`, each a first and a last level, that are longest.
fn longest(spans: BTreeSet<(usize, usize)>, levels: &[Level]) -> Vec<Vec<(Level, f64)>> {
    let most = spans.iter().map(|(first, last)| last - first).max();
    let longest = spans.into_iter().filter(|(first, last)| Some(last - first) == most);
    let mut longest: Vec<_> = longest.map(|(first, last)| tally(&levels[first..=last])).collect();
    longest.dedup();
    // The middle of a long chain is much like its ends, and would make the formula slow.
    if longest.len() > 2 * BLOCKS_AT_EACH_END {
        longest.drain(BLOCKS_AT_EACH_END..longest.len() - BLOCKS_AT_EACH_END);
    }
    longest
}

fn tally(levels: &[Level]) -> Vec<(Level, f64)> {
    levels.chunk_by(|a, b| a == b).map(|same| (same[0], same.len() as f64)).collect()
}

/// Adds up what a set of steps asks of each GPU and link.
struct Meter<'a> {
    work: &'a Workload,
    topology: &'a Topology,
    widening: f64,
    gpus: Vec<Chunks>,
    /// The time for each byte of a chunk, the messages, and those of them that each slice sends.
    links: Vec<(f64, f64, f64)>,
}

impl<'a> Meter<'a> {
    fn new(work: &'a Workload, topology: &'a Topology) -> Self {
        let gpus = vec![Chunks::default(); topology.gpus().len()];
        let Outline { footprint, machine, .. } = work.outline;
        let widening = footprint.widening(&machine.capacity(&topology.parameters));
        Meter { work, topology, widening, gpus, links: vec![(0.0, 0.0, 0.0); Hop::count(topology)] }
    }

    fn measure(&mut self, tasks: &[u32]) -> Level {
        let mut level = Level::default();
        let heavier = |a: Chunks, b: Chunks| a.plain + a.messages > b.plain + b.messages;
        let mut used = Vec::new();
        for &index in tasks {
            let task = &self.work.tasks[index as usize];
            let gpu = &mut self.gpus[self.topology.gpu_of(task.at.rank)];
            *gpu = *gpu + task.load.all();
            if heavier(*gpu, level.gpu) {
                level.gpu = *gpu;
            }
            if heavier(task.load.all(), level.block.all()) {
                level.block = task.load;
            }
            level.moves = level.moves.max(task.moves);
            level.width = level.width.max(task.width);
            level.fences |= task.fences;
            level.signals |= !self.work.edges_from(index as usize).is_empty();
            for flow in self.work.flows_of(task) {
                for &link in self.work.route(flow) {
                    let (us_per_byte, messages, sliced) = &mut self.links[link.index()];
                    used.extend((*messages == 0.0).then_some(link));
                    let (_, each) = flow.cost_on(link, self.topology, self.widening);
                    *us_per_byte += f64::from(flow.chunks) * each;
                    *messages += 1.0;
                    *sliced += f64::from(flow.crosses_network);
                }
            }
        }
        for link in used {
            let (own_us_per_byte, messages, sliced) = std::mem::take(&mut self.links[link.index()]);
            let message_us = link.message_us(self.topology);
            level.link_us_per_byte = level.link_us_per_byte.max(own_us_per_byte);
            if message_us > 0.0 {
                level.port_us = level.port_us.max(messages * message_us);
                level.sliced_us = level.sliced_us.max(sliced * message_us);
                level.port_us_per_byte = level.port_us_per_byte.max(own_us_per_byte);
            }
        }
        for &index in tasks {
            self.gpus[self.topology.gpu_of(self.work.tasks[index as usize].at.rank)] =
                Chunks::default();
        }
        level
    }
}
