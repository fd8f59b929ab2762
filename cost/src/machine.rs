//! What the runtime would agree on at start-up, if it ran on a described machine.

use crate::{Parameters, Topology, proxy};
use msccl_compiler::{Protocol, Rank, Variant};
use msccl_topology::{Kind, LinkId, PartId, PathKind, PeerLevel, RouteTree, Transport};
use msccl_wiring::{ArenaLayout, Budget, Capacity, Crossing, Path, Paths, Processor, Wired, wire};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// The model's GPUs have NVIDIA's warps, and its cache lines for LL128.
const WARP_LANES: u32 = 32;
const LINE_LANES: u32 = 8;

/// The paths between the first `ranks` ranks of `topology`, where no variable limits peer access.
pub fn paths_on(topology: &Topology, ranks: usize) -> Paths {
    paths_at_level(topology, ranks, PeerLevel::default())
}

/// The paths between the first `ranks` ranks of `topology`, if its drivers allow what `level` does.
pub fn paths_at_level(topology: &Topology, ranks: usize, level: PeerLevel) -> Paths {
    let (graph, on_cpu) = (topology.graph(), topology.parameters.multiprocessors.is_none());
    let hosts = (0..ranks).map(|rank| host_of(topology, rank));
    let is_disabled = level == PeerLevel::Never && !on_cpu;
    let coherent = topology.parameters.direct_access;
    let within =
        if is_disabled { Path::HostMemory } else { Path::Peer { whole_lines: true, coherent } };
    let mut paths = Paths::new(hosts, within, Path::Network(crossing_on(topology)));
    if !is_disabled {
        paths = paths.with_domains((0..ranks).map(|rank| domain_of(topology, rank)));
    }
    // A description without a CPU tells only of the links between GPUs, which allow everything.
    if on_cpu || is_disabled || graph.node_weights().all(|part| part.kind != Kind::Cpu) {
        return paths;
    }
    for rank in (0..ranks).map(Rank::new) {
        let routes = topology.routes_from(topology.part_of(rank));
        for peer in paths.on_host_of(rank).filter(|&peer| peer > rank).collect::<Vec<_>>() {
            let kind = topology.path(&routes.to(topology.part_of(peer))).kind;
            let near = Path::Peer { whole_lines: kind <= PathKind::Nvb, coherent };
            paths.set(rank, peer, if level.admits(kind) { near } else { Path::HostMemory });
        }
    }
    paths
}

fn crossing_on(topology: &Topology) -> Crossing {
    match topology.transport() {
        _ if topology.parameters.multiprocessors.is_none() => Crossing::ZeroCopy,
        Transport::Tcp => Crossing::Tcp,
        Transport::Rdma => Crossing::Staged,
        Transport::GpuDirect => Crossing::GpuDirect,
    }
}

/// The links that traffic loads from the source of `routes` to `gpu`, if the two have this path.
pub fn route_on(path: Path, routes: &RouteTree<'_>, gpu: PartId) -> Vec<LinkId> {
    if path == Path::HostMemory { routes.through_host_memory(gpu) } else { routes.loaded_to(gpu) }
}

/// The latency from the source of `routes` to `gpu`, with that of the proxies if the path has any.
pub(crate) fn latency_us(path: Path, routes: &RouteTree<'_>, gpu: PartId) -> f64 {
    routes.latency_us(gpu) + proxy::latency_us(path)
}

/// `variant` as the runtime would wire it on `topology`, which must hold its ranks.
pub fn wire_on(variant: &Arc<Variant>, protocol: Protocol, topology: &Topology) -> Wired {
    wire_along(variant, protocol, topology, &paths_on(topology, variant.program().shape().ranks))
}

/// As [`wire_on`], where the paths are known.
pub fn wire_along(
    variant: &Arc<Variant>,
    protocol: Protocol,
    topology: &Topology,
    paths: &Paths,
) -> Wired {
    // The CPU back end runs every protocol as Simple.
    let protocol = topology.parameters.multiprocessors.map_or(Protocol::Simple, |_| protocol);
    wire(variant, protocol, paths)
}

fn host_of(topology: &Topology, rank: usize) -> usize {
    topology.graph()[topology.part_of(rank)].node.unwrap_or(0)
}

fn domain_of(topology: &Topology, rank: usize) -> usize {
    topology.domain_of(topology.part_of(rank)).unwrap_or(0)
}

/// How a program's ranks lie on a topology.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Machine {
    ranks: usize,
    pub ranks_per_gpu: usize,
    /// The most ranks on one host, or in one NVLink domain.
    host_ranks: usize,
    crossing: Crossing,
}

impl Machine {
    pub fn of(topology: &Topology, ranks: usize) -> Machine {
        let mut hosts: Vec<_> = (0..ranks).map(|rank| domain_of(topology, rank)).collect();
        hosts.sort_unstable();
        let host_ranks = hosts.chunk_by(|a, b| a == b).map(<[_]>::len).max().unwrap_or(1);
        Machine {
            ranks,
            ranks_per_gpu: topology.ranks_per_gpu(),
            host_ranks,
            crossing: crossing_on(topology),
        }
    }

    pub fn is_networked(self) -> bool {
        self.host_ranks < self.ranks
    }

    /// With `scale` times the hosts, if it has several. The arena's size depends on that.
    pub fn with_more_hosts(self, scale: f64) -> Machine {
        let ranks = (self.ranks as f64 * scale).round() as usize;
        if self.is_networked() { Machine { ranks, ..self } } else { self }
    }

    pub fn layout(self, device: &Parameters) -> ArenaLayout {
        let budget = device.multiprocessors.map(|multiprocessors| {
            let gpu = Budget::of_gpu(multiprocessors, WARP_LANES, LINE_LANES);
            gpu.shared(self.ranks_per_gpu as u32, device.job_blocks.unwrap_or(gpu.blocks))
        });
        let processor = budget.map_or(Processor::Cpu, Processor::Gpu);
        ArenaLayout::new(self.ranks, self.host_ranks, processor, self.crossing)
    }

    /// The executor's own, but for the room that the parameters may state.
    pub fn capacity(self, device: &Parameters) -> Capacity {
        let own = self.layout(device).capacity();
        let stated = device.staging_bytes.map(|bytes| bytes.map(|it| it as u64));
        Capacity { slot_bytes: stated.unwrap_or(own.slot_bytes), ..own }
    }
}
