//! Times that no schedule of a collective can beat on a topology.

use crate::Topology;
use crate::workload::buffer_chunks;
use msccl_compiler::{Collective, Placement, Rank, Shape};
use msccl_topology::{Cut, Cuts, LinkId, us_per_byte};
use std::collections::BTreeSet;

/// The GPUs that the name of a cut lists.
const NAMED_GPUS: usize = 8;

#[derive(Clone, Debug)]
pub struct Bounds {
    /// The launch, and one flag between the two ranks farthest apart that depend on each other.
    pub latency_us: f64,
    /// The bytes that must cross the narrowest place, at the rate that data can reach.
    pub bandwidth_us: f64,
    /// That place.
    pub bottleneck: String,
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
    let memory = (memory_us_per_byte(shape, placement, topology, bytes), "a GPU's memory".into());
    // Of places that are equally narrow but for rounding, the first has the plainest name.
    let narrower = |a: Limit, b: Limit| if b.0 > a.0 * (1.0 + 1e-9) { b } else { a };
    let (us_per_byte, bottleneck) = link_limits(shape, topology).into_iter().fold(memory, narrower);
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

/// The least time for each byte of the larger buffer, and the place that sets it.
type Limit = (f64, String);

fn link_limits(shape: &Shape, topology: &Topology) -> Vec<Limit> {
    let cuts = Cuts::new(topology, shape.ranks);
    let tightest = match shape.collective {
        Collective::AllGather | Collective::ReduceScatter => cuts.tightest_from_all(),
        Collective::AllToAll => cuts.sparsest(),
        Collective::Gather { root } | Collective::Scatter { root } => {
            cuts.tightest_into(root.index())
        }
        _ => cuts.tightest_from(shape.collective.root().map_or(0, Rank::index)),
    };
    let Some(tightest) = tightest else { return Vec::new() };
    let mut limits = vec![
        (partition_us_per_byte(shape, topology, &cuts.around_gpus()), "a GPU's links".into()),
        (partition_us_per_byte(shape, topology, &cuts.around_hosts()), "a node's NICs".into()),
        (cut_us_per_byte(shape, topology, &tightest), name(shape, topology, &tightest)),
    ];
    limits.extend(staging_limit(shape, topology, &cuts.around_hosts()));
    if shape.collective == Collective::AllToAll {
        let us_per_byte = us_per_byte(cuts.capacity_per_pair()) / shape.ranks as f64;
        limits.push((us_per_byte, "all links together".into()));
    }
    limits
}

/// A byte that crosses the network goes to host memory and comes back, on the sender's host and
/// again on the receiver's. So a link to that memory carries what leaves and what enters, each way.
fn staging_limit(shape: &Shape, topology: &Topology, hosts: &[Cut]) -> Option<Limit> {
    let rate = |link: &LinkId| topology.reachable_gb_per_s(*link);
    let narrowest = |&gpu: &usize| {
        let loaded = topology.loaded_uplink(topology.gpus()[gpu]);
        let both_ways = loaded.iter().filter(|&&it| loaded.contains(&topology.reverse(it)));
        both_ways.copied().min_by(|a, b| rate(a).total_cmp(&rate(b)))
    };
    let links: BTreeSet<_> =
        hosts.iter().flat_map(|it| &it.gpus).map(narrowest).collect::<Option<_>>()?;
    let others = (hosts.len() - 1) as f64;
    let crossings = match shape.collective {
        Collective::AllReduce => 2.0 * others,
        Collective::AllToAll => {
            let leaving = |it: &Cut| (it.ranks * (shape.ranks - it.ranks)) as f64;
            hosts.iter().map(leaving).sum::<f64>() / shape.ranks as f64
        }
        Collective::Gather { .. } | Collective::Scatter { .. } => return None,
        _ => others,
    };
    let us_per_byte = 2.0 * crossings * us_per_byte(links.iter().map(rate).sum());
    Some((us_per_byte, "the links to host memory".into()))
}

/// For cuts that share out the ranks among them.
fn partition_us_per_byte(shape: &Shape, topology: &Topology, groups: &[Cut]) -> f64 {
    if groups.len() == 1 {
        return 0.0;
    }
    // Each element of an all-reduce crosses 2 (groups - 1) times, wherever it is summed.
    let crossings =
        if shape.collective == Collective::AllReduce { 2 * groups.len() - 2 } else { 0 };
    let together = crossings as f64 * us_per_byte(groups.iter().map(|it| it.capacity).sum());
    groups.iter().map(|it| cut_us_per_byte(shape, topology, it)).fold(together, f64::max)
}

/// A cut is equally wide both ways, so the busier direction counts.
fn cut_us_per_byte(shape: &Shape, topology: &Topology, cut: &Cut) -> f64 {
    let inside = cut.ranks as f64 / shape.ranks as f64;
    let buffers = match shape.collective {
        Collective::AllGather | Collective::ReduceScatter => inside.max(1.0 - inside),
        Collective::AllToAll => cut.ranks as f64 * (1.0 - inside),
        Collective::Gather { root } | Collective::Scatter { root } => {
            if cut.gpus.contains(&topology.gpu_of(root)) { 1.0 - inside } else { inside }
        }
        _ => 1.0,
    };
    buffers * us_per_byte(cut.capacity)
}

/// Names a cut by the GPUs on its smaller side.
fn name(shape: &Shape, topology: &Topology, cut: &Cut) -> String {
    let gpus = shape.ranks.div_ceil(topology.ranks_per_gpu());
    let inside = 2 * cut.gpus.len() <= gpus;
    let side = (0..gpus).filter(|gpu| cut.gpus.binary_search(gpu).is_ok() == inside);
    let names: Vec<&str> = side.map(|gpu| &*topology.graph()[topology.gpus()[gpu]].name).collect();
    let shown = names[..names.len().min(NAMED_GPUS)].join(", ");
    match names.len().saturating_sub(NAMED_GPUS) {
        0 => format!("the links around {shown}"),
        more => format!("the links around {shown} and {more} more"),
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
