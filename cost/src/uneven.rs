//! How long an uneven all-to-all takes along a schedule's routes.
//!
//! It is coarser than [`crate::simulate`]. The data flows as fast as the busiest link or memory allows, and
//! only its start waits for the way to be travelled. The relay's blocks also wait for each stage in turn.

use crate::machine::{Machine, paths_on, route_on};
use crate::{LinkUse, Topology};
use msccl_compiler::{Protocol, Rank};
use msccl_kernels::records::{EAGER_BYTES, MAX_DIRECT_RANKS};
use msccl_topology::us_per_byte;
use msccl_wiring::uneven::{PIPED_BYTES, PacketSize, PipeTable, Routes};
use msccl_wiring::{ArenaLayout, Budget, Path, Paths};
use std::collections::BTreeMap;

/// The passes of every relayed call: one for the lengths, and one for the start of each share.
const FIRST_PASSES: f64 = 2.0;

/// What a stage costs in steps of the interpreter, which has its addresses at hand: in those passes,
/// which also lay the messages out, and in a later one. Both are fitted to Bruck's schedule on an H100.
const FIRST_STAGE_STEPS: f64 = 27.0;
const LATER_STAGE_STEPS: f64 = 11.5;

/// What a packet's hop costs in steps of the interpreter, besides its flag, and in how many such hops
/// a place in a ring is used again. They are fitted likewise.
const PACKET_HOP_STEPS: f64 = 0.5;
const LAP_HOPS: f64 = 4.0;

/// How the executor would move the shares.
#[derive(Clone, Copy, PartialEq)]
enum Carrier {
    InPlace,
    Pipes {
        /// The bytes on the way for each of data.
        overhead: f64,
        /// A longer flow travels the way a second time.
        first_bytes: u64,
        /// The most of a flow that can be on one hop.
        ring_bytes: u64,
    },
    Relay,
}

impl Carrier {
    fn of(routes: &Routes, capacity: u64, paths: &Paths, budget: Option<Budget>) -> Carrier {
        let ranks = routes.ranks();
        let can_read = routes.is_one_hop()
            && budget.is_some()
            && ranks <= MAX_DIRECT_RANKS as usize
            && !paths.any(|it| !it.is_direct());
        let pipes = || {
            let size = PacketSize::on(budget.as_ref(), paths, ranks)?;
            let memory = ArenaLayout::new(ranks, budget.as_ref(), false).slots(Protocol::Ll128);
            let table = PipeTable::of(routes, 0, memory, size, budget?)?;
            Some(Carrier::Pipes {
                overhead: f64::from(size.room) / f64::from(size.bytes),
                first_bytes: u64::from(table.grid(capacity).first_packets * size.bytes),
                ring_bytes: u64::from(table.ring_packets * size.bytes),
            })
        };
        match can_read {
            true if capacity > PIPED_BYTES => Carrier::InPlace,
            true => pipes().unwrap_or(Carrier::InPlace),
            false => pipes().unwrap_or(Carrier::Relay),
        }
    }
}

#[derive(Clone, Debug)]
pub struct UnevenSimulation {
    pub time_us: f64,
    /// The most hops that any route has.
    pub hops: usize,
    /// The bytes that ranks send each other, those that they pass on included.
    pub moved_bytes: u64,
    /// Every link and memory that is used, the busiest first.
    pub links: Vec<LinkUse>,
}

/// `share` gives the bytes from one rank to another. `topology` must hold the routes' ranks.
pub fn simulate_uneven(
    routes: &Routes,
    share: impl Fn(usize, usize) -> u64,
    topology: &Topology,
) -> UnevenSimulation {
    let (device, ranks, graph) = (&topology.parameters, routes.ranks(), topology.graph());
    let paths = paths_on(topology, ranks);
    let budget = Machine::of(topology, ranks).capacity(device).budget;
    let received = |to| (0..ranks).map(|from| share(from, to)).sum();
    let carrier = Carrier::of(routes, (0..ranks).map(received).max().unwrap_or(0), &paths, budget);
    let overhead = if let Carrier::Pipes { overhead, .. } = carrier { overhead } else { 1.0 };

    // By sender, hop and receiver.
    let mut bundles = BTreeMap::<(u16, usize, u16), u64>::new();
    // For each GPU: the bytes that may be too many for its cache, and those that stay there.
    let (mut memories, mut longest_flow) = (vec![(0.0, 0.0); topology.gpus().len()], 0);
    routes.each_flow(|flow| {
        let (source, destination) = flow.pair();
        let whole = share(source.into(), destination.into());
        let part = Routes::part(whole, flow.chunks.clone(), routes.chunks());
        let bytes = part.end - part.start;
        longest_flow = longest_flow.max(bytes);
        for (hop, ends) in flow.ranks.windows(2).enumerate() {
            *bundles.entry((ends[0], hop, ends[1])).or_default() += bytes;
        }
        // The input is read and the output written. A slot between them is both.
        let gpu_of = |rank: u16| topology.gpu_of(usize::from(rank));
        [source, destination].iter().for_each(|&it| memories[gpu_of(it)].0 += bytes as f64);
        for &rank in &flow.ranks[1..] {
            match carrier {
                Carrier::InPlace => {}
                Carrier::Pipes { .. } => memories[gpu_of(rank)].1 += 2.0 * overhead * bytes as f64,
                Carrier::Relay => memories[gpu_of(rank)].0 += 2.0 * bytes as f64,
            }
        }
    });

    let fifos = ArenaLayout::new(ranks, budget.as_ref(), paths.any(Path::is_network)).relay;
    let fullest = bundles.values().copied().max().unwrap_or(0);
    let later_passes = (fullest / u64::from(fifos.slot_bytes * fifos.slices)) as f64;
    let (mut links, mut latencies_us) = (vec![(0.0, 0.0); graph.edge_count()], Vec::<f64>::new());
    let mut ways = topology.routes_from(topology.gpus()[0]);
    for (&(from, hop, to), &bytes) in &bundles {
        let (from, to) = (Rank(from), Rank(to));
        if ways.source() != topology.part_of(from) {
            ways = topology.routes_from(topology.part_of(from));
        }
        latencies_us.resize(latencies_us.len().max(hop + 1), 0.0);
        latencies_us[hop] = latencies_us[hop].max(ways.latency_us(topology.part_of(to)));
        // As in the even model, the slices' messages count as one.
        let passes = FIRST_PASSES + if bytes > 0 { later_passes } else { 0.0 };
        let messages = if carrier == Carrier::Relay { passes } else { 1.0 };
        for link in route_on(paths.between(from, to), &ways, topology.part_of(to)) {
            let (carried, busy_us) = &mut links[link.index()];
            *carried += bytes as f64;
            *busy_us += messages * graph[link].message_us
                + overhead * bytes as f64 * us_per_byte(graph[link].gb_per_s);
        }
    }

    let links = graph.edge_indices().map(|link| topology.link_name(link)).zip(links);
    let memories = topology.gpus().iter().zip(memories).map(|(&gpu, (bytes, cached))| {
        let rate = if device.miss_rate(bytes) > 0.0 {
            device.memory_gb_per_s
        } else {
            device.cache_gb_per_s
        };
        let busy_us = bytes * us_per_byte(rate) + cached * us_per_byte(device.cache_gb_per_s);
        (format!("memory of {}", graph[gpu].name), (bytes + cached, busy_us))
    });
    let memory_us = memories.clone().map(|(_, (_, busy_us))| busy_us).fold(0.0, f64::max);
    let uses =
        links.chain(memories).map(|(name, (bytes, busy_us))| LinkUse { name, bytes, busy_us });
    let mut links: Vec<_> = uses.filter(|it| it.busy_us > 0.0).collect();
    links.sort_by(|a, b| b.busy_us.total_cmp(&a.busy_us));

    let (hops, way_us) = (latencies_us.len(), latencies_us.iter().sum::<f64>());
    let flowing_us = links.first().map_or(0.0, |it| it.busy_us);
    let [ll, ll128, simple] = Protocol::ALL.map(|it| it as usize);
    let work_us = match carrier {
        Carrier::InPlace => {
            // A long share is asked for and acknowledged, besides being announced.
            let trips = if longest_flow > EAGER_BYTES.into() { 4.0 } else { 1.0 };
            trips * way_us
                + (trips / 2.0).max(1.0) * (device.flag_us[ll] + device.step_us[ll])
                + flowing_us
        }
        Carrier::Pipes { first_bytes, ring_bytes, .. } => {
            let hop_us = device.flag_us[ll128] + PACKET_HOP_STEPS * device.step_us[ll128];
            let turns = if longest_flow > first_bytes { 2.0 } else { 1.0 };
            let lap_us = LAP_HOPS * hop_us + 2.0 * way_us / hops.max(1) as f64;
            let laps_us = (longest_flow / ring_bytes) as f64 * lap_us;
            turns * (way_us + hops as f64 * hop_us) + flowing_us.max(laps_us)
        }
        Carrier::Relay => {
            let pass_us = |steps: f64| {
                (hops + 1) as f64 * device.step_us[simple] * steps
                    + hops as f64 * (device.fence_us + device.flag_us[simple])
            };
            let blocks_us = memory_us + later_passes * pass_us(LATER_STAGE_STEPS);
            FIRST_PASSES * (pass_us(FIRST_STAGE_STEPS) + way_us) + flowing_us.max(blocks_us)
        }
    };
    let start_us = device.launch_us + (topology.ranks_per_gpu() - 1) as f64 * device.neighbour_us;
    UnevenSimulation {
        time_us: start_us + work_us,
        hops,
        moved_bytes: bundles.values().sum(),
        links,
    }
}
