//! How long an uneven all-to-all takes along a schedule's routes, by the flows that the executor would run.
//!
//! It is coarser than [`crate::simulate`]. The data flows as fast as the busiest link, memory or ring allows,
//! and only its start waits for the way to be travelled.

use crate::machine::{Machine, latency_us, paths_on, route_on};
use crate::workload::Hop;
use crate::{LinkUse, Parameters, Topology};
use msccl_compiler::{Protocol, Rank};
use msccl_topology::us_per_byte;
use msccl_wiring::Processor;
use msccl_wiring::flows::*;
use std::sync::Arc;

/// What a piece's hop costs in steps of the interpreter, besides its flag and its fence, and in how many such
/// hops a slot is used again. They are fitted to Bruck's schedule on an H100.
const HOP_STEPS: f64 = 0.5;
const LAP_HOPS: f64 = 4.0;
/// A share in a window is announced, asked for, read and acknowledged.
const WINDOW_TRIPS: f64 = 4.0;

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

/// What goes from one rank to another.
#[derive(Clone, Copy, Default)]
struct Load {
    latency_us: f64,
    bytes: f64,
    /// With the flags that travel in them.
    wire_bytes: f64,
}

/// What the executor adds to the latency of one piece's hop.
fn hop_us(device: &Parameters, protocol: Protocol) -> f64 {
    let fence_us = if protocol == Protocol::Simple { device.fence_us } else { 0.0 };
    fence_us + device.flag_us[protocol as usize] + HOP_STEPS * device.step_us[protocol as usize]
}

/// `share` gives the bytes from one rank to another. `topology` must hold the routes' ranks. Fails where the
/// executor would refuse the routes.
pub fn simulate_uneven(
    routes: &Arc<Routes>,
    share: impl Fn(usize, usize) -> u64,
    topology: &Topology,
) -> Result<UnevenSimulation, String> {
    let (device, ranks, graph) = (&topology.parameters, routes.ranks(), topology.graph());
    let layout = Machine::of(topology, ranks).layout(device);
    let capacity =
        (0..ranks).map(|to| (0..ranks).map(|from| share(from, to)).sum()).max().unwrap_or(0);
    let rules =
        if layout.processor == Processor::Cpu { CarrierRules::SIMPLE } else { CarrierRules::ALL };
    let flows = wire_flows(
        routes,
        &paths_on(topology, ranks),
        &layout,
        rules,
        Lengths::of(capacity, Lengths::SHORT_SHARE),
    )?;
    let flows = check_flows(flows).map_err(|it| it.to_string())?;
    let table = flows.encode(Rank(0), &vec![0; ranks + msccl_wiring::OWN_BOXES])?;
    let first_pieces =
        layout.processor.gpu().map_or(u32::MAX, |it| table.grid(&it, capacity, false).1);

    let loads_of = |(from, links): (usize, &Vec<Link>)| {
        let ways = topology.routes_from(topology.part_of(from));
        let load = |it: &Link| Load {
            latency_us: latency_us(
                flows.paths.between(Rank::new(from), it.to),
                &ways,
                topology.part_of(it.to),
            ),
            ..Load::default()
        };
        links.iter().map(load).collect::<Vec<_>>()
    };
    let mut loads: Vec<_> = flows.links.iter().enumerate().map(loads_of).collect();
    // For each GPU: the bytes that may be too many for its cache, and those that stay there.
    let mut memories = vec![(0.0, 0.0); topology.gpus().len()];
    let (mut hops, mut start_us, mut laps_us) = (0, 0.0f64, 0.0f64);
    routes.each_flow(|flow| {
        let (source, destination) = flow.pair();
        let part = Routes::part(
            share(source.into(), destination.into()),
            flow.chunks.clone(),
            routes.chunks(),
        );
        let (bytes, gpu_of) =
            (part.end - part.start, |rank: u16| topology.gpu_of(usize::from(rank)));
        // The input is read and the output written. A slot between them is both.
        [source, destination].iter().for_each(|&it| memories[gpu_of(it)].0 += bytes as f64);
        let Some(slowest) = flows.slowest_protocol(&flow) else { return };
        let (pieces, shapes) = flows.cuts[slowest as usize];
        let is_read =
            flows.has_window(&flow) && capacity > STAGED_CAPACITY && bytes > LONGEST_STAGED;
        let mut way_us = 0.0;
        for hop in flow.ranks.windows(2) {
            let links = &flows.links[usize::from(hop[0])];
            let index = links.partition_point(|it| it.to.0 < hop[1]);
            let (carrier, load) = (links[index].carrier, &mut loads[usize::from(hop[0])][index]);
            load.bytes += bytes as f64;
            if is_read {
                load.wire_bytes += bytes as f64;
                let ll = Protocol::Ll as usize;
                way_us = WINDOW_TRIPS
                    * (load.latency_us + (device.flag_us[ll] + device.step_us[ll]) / 2.0);
                continue;
            }
            let (protocol, shape) = (carrier.protocol(), shapes[carrier.protocol() as usize]);
            let wire_bytes = bytes as f64 * f64::from(shape.slot_bytes) / f64::from(pieces.bytes);
            load.wire_bytes += wire_bytes;
            let (uncached, cached) = &mut memories[gpu_of(hop[1])];
            *(if protocol == Protocol::Simple { uncached } else { cached }) += 2.0 * wire_bytes;
            way_us += load.latency_us + hop_us(device, protocol);
            let laps = bytes / u64::from(shape.slot_count * pieces.bytes);
            laps_us = laps_us
                .max(laps as f64 * (LAP_HOPS * hop_us(device, protocol) + 2.0 * load.latency_us));
        }
        // A flow with more than its first pieces travels the way a second time.
        let is_long = !is_read && bytes > u64::from(first_pieces) * u64::from(pieces.bytes);
        start_us = start_us.max(if is_long { 2.0 * way_us } else { way_us });
        hops = hops.max(flow.ranks.len() - 1);
    });

    let mut links = vec![(0.0, 0.0); Hop::count(topology)];
    for (from, (own, loads)) in (0..).map(Rank).zip(flows.links.iter().zip(&loads)) {
        let ways = topology.routes_from(topology.part_of(from));
        for (it, load) in own.iter().zip(loads).filter(|it| it.0.to != from) {
            let path = flows.paths.between(from, it.to);
            let route =
                route_on(path, &ways, topology.part_of(it.to)).into_iter().map(Hop::of_link);
            for link in route.chain(Hop::of_proxies(path, [from, it.to], topology)) {
                let (carried, busy_us) = &mut links[link.index()];
                *carried += load.bytes;
                // As in the even model, a pair's pieces count as one message.
                *busy_us += link.message_us(topology) + load.wire_bytes * link.byte_us(topology);
            }
        }
    }
    let links = (0..).zip(links).map(|(number, it)| (Hop(number).name(topology), it));
    let memories = topology.gpus().iter().zip(memories).map(|(&gpu, (bytes, cached))| {
        let rate = if device.miss_rate(bytes) > 0.0 {
            device.memory_gb_per_s
        } else {
            device.cache_gb_per_s
        };
        let busy_us = bytes * us_per_byte(rate) + cached * us_per_byte(device.cache_gb_per_s);
        (format!("memory of {}", graph[gpu].name), (bytes + cached, busy_us))
    });
    let uses =
        links.chain(memories).map(|(name, (bytes, busy_us))| LinkUse { name, bytes, busy_us });
    let mut links: Vec<_> = uses.filter(|it| it.busy_us > 0.0).collect();
    links.sort_by(|a, b| b.busy_us.total_cmp(&a.busy_us));

    let launch_us = device.launch_us + (topology.ranks_per_gpu() - 1) as f64 * device.neighbour_us;
    let flowing_us = links.first().map_or(0.0, |it| it.busy_us).max(laps_us);
    let moved_bytes = loads.iter().flatten().map(|it| it.bytes as u64).sum();
    Ok(UnevenSimulation { time_us: launch_us + start_us + flowing_us, hops, moved_bytes, links })
}
