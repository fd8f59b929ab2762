//! Times that no schedule of a collective can beat on a topology.

use crate::Topology;
use crate::workload::buffer_chunks;
use msccl_compiler::{Collective, Placement, Rank, Shape};
use msccl_topology::us_per_byte;
use std::ops::Range;

#[derive(Clone, Debug)]
pub struct Bounds {
    /// The launch, and one flag between the two ranks farthest apart that depend on each other.
    pub latency_us: f64,
    /// The bytes that must cross the narrowest place, at its full rate.
    pub bandwidth_us: f64,
    /// That place.
    pub bottleneck: &'static str,
}

/// `None` for a custom collective. `bytes` is that of the larger buffer.
pub fn lower_bounds(
    shape: &Shape,
    placement: Placement,
    topology: &Topology,
    bytes: u64,
) -> Option<Bounds> {
    if matches!(shape.collective, Collective::Custom(_)) {
        return None;
    }
    let graph = topology.graph();
    let gpu_rate =
        |gpu: usize| graph.edges(topology.gpus()[gpu]).map(|it| it.weight().gb_per_s).sum();
    let from_network = (graph.raw_edges().iter())
        .filter(|it| graph[it.source()].node.is_none() && graph[it.target()].node.is_some());
    let node_rate =
        from_network.map(|it| it.weight.gb_per_s).sum::<f64>() / topology.nodes() as f64;
    let node_ranks = topology.ranks() / topology.nodes();
    let cuts = [
        (cut_us_per_byte(shape, topology.ranks_per_gpu(), gpu_rate), "a GPU's links"),
        (cut_us_per_byte(shape, node_ranks, |_| node_rate), "a node's NICs"),
        (memory_us_per_byte(shape, placement, topology, bytes), "a GPU's memory"),
    ];
    let (us_per_byte, bottleneck) = cuts.into_iter().max_by(|a, b| a.0.total_cmp(&b.0))?;
    let (latency_us, bandwidth_us) = (latency_us(shape, topology), us_per_byte * bytes as f64);
    Some(Bounds { latency_us, bandwidth_us, bottleneck })
}

fn latency_us(shape: &Shape, topology: &Topology) -> f64 {
    let root = shape.collective.root().unwrap_or(Rank(0));
    let least_us = topology.least_latencies_us(topology.part_of(root));
    let latencies = shape.all_ranks().map(|rank| least_us[topology.part_of(rank).index()]);
    let flag_us = topology.parameters.flag_us.into_iter().fold(f64::INFINITY, f64::min);
    let hop_us = if shape.ranks > 1 { flag_us + latencies.fold(0.0, f64::max) } else { 0.0 };
    topology.parameters.launch_us + hop_us
}

/// For the ranks cut in groups of `size`, where `rate` gives what can enter or leave each group.
fn cut_us_per_byte(shape: &Shape, size: usize, rate: impl Fn(usize) -> f64) -> f64 {
    let groups = shape.ranks.div_ceil(size);
    if groups == 1 {
        return 0.0;
    }
    let members = |group: usize| group * size..shape.ranks.min((group + 1) * size);
    let each = |group| must_cross(shape, members(group)) * us_per_byte(rate(group));
    // Each element of an all-reduce crosses 2 (groups - 1) times, wherever it is summed.
    let crossings = if shape.collective == Collective::AllReduce { 2 * (groups - 1) } else { 0 };
    let together = crossings as f64 * us_per_byte((0..groups).map(&rate).sum());
    (0..groups).map(each).fold(together, f64::max)
}

/// How many times the larger buffer must enter or leave a group of some of the ranks.
fn must_cross(shape: &Shape, group: Range<usize>) -> f64 {
    let inside = group.len() as f64 / shape.ranks as f64;
    match shape.collective {
        Collective::AllGather | Collective::ReduceScatter => 1.0 - inside,
        Collective::AllToAll => group.len() as f64 * (1.0 - inside),
        Collective::Gather { root } | Collective::Scatter { root } => {
            if group.contains(&root.index()) { 1.0 - inside } else { inside }
        }
        _ => 1.0,
    }
}

/// Every input is read and every output written, except a part that stays where it is.
fn memory_us_per_byte(shape: &Shape, placement: Placement, topology: &Topology, bytes: u64) -> f64 {
    let gpus = shape.ranks.div_ceil(topology.ranks_per_gpu()) as f64;
    let chunks = |rank| buffer_chunks(shape, rank, placement);
    let buffers =
        shape.all_ranks().map(chunks).sum::<f64>() / gpus / f64::from(shape.loop_chunks());
    let device = &topology.parameters;
    let missed = device.miss_rate(buffers * bytes as f64) * us_per_byte(device.memory_gb_per_s);
    let moves = shape.ranks > 1 || placement == Placement::OutOfPlace;
    f64::from(moves) * buffers * missed.max(us_per_byte(device.cache_gb_per_s))
}
