//! The one way that traffic takes from a GPU to each other GPU.
//!
//! Within a host a route avoids other GPUs, then CPUs, and is otherwise the quickest. Between the hosts of
//! an NVLink domain it passes their switches. It takes the network only if no other way exists, and then each
//! end uses its *uplink*: the way to its nearest port of the network. So no search leaves a host, and its
//! cost does not grow with the cluster.
//!
//! The runtime stages what crosses the network in host memory, so that traffic *loads* more links
//! than its route has: those to a CPU and back, at both ends.

use crate::{Kind, Link, LinkId, PartId, Topology};
use petgraph::algo::dijkstra;
use petgraph::visit::{EdgeRef, NodeFiltered};
use std::collections::BTreeMap;
use std::ops::Add;
use std::sync::OnceLock;

/// Routes are compared by the time that a message of this size takes.
const TYPICAL_BYTES: f64 = 1e6;

/// From the highest bits down: the GPUs that a way leaves, the CPUs, and nanoseconds.
type Length = u128;

fn length(from: Kind, link: &Link) -> Length {
    let time_ns = (link.latency_us * 1e3 + TYPICAL_BYTES / link.gb_per_s) as u64 + 1;
    Length::from(from == Kind::Gpu) << 96
        | Length::from(from == Kind::Cpu) << 64
        | time_ns as Length
}

/// A way's length and its last link, so that a search for lengths yields the ways too. Of two
/// equally long ways, the one whose last link starts nearer, or else at the lower part, is less.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
struct Arrival {
    length: Length,
    length_before: Length,
    /// The last link and the part that it leaves.
    last: Option<(PartId, LinkId)>,
}

impl Add for Arrival {
    type Output = Self;

    fn add(self, link: Self) -> Self {
        Arrival { length: self.length + link.length, length_before: self.length, last: link.last }
    }
}

/// For each node, the uplink of each of its GPUs that has one. They are found on first use.
#[derive(Clone, Debug)]
pub(crate) struct Uplinks(Vec<OnceLock<BTreeMap<PartId, Uplink>>>);

#[derive(Clone, Debug)]
struct Uplink {
    direct: Vec<LinkId>,
    /// To host memory, and from there to the same port.
    staged: Vec<LinkId>,
}

impl Uplinks {
    pub fn new(nodes: usize) -> Self {
        Uplinks(vec![OnceLock::new(); nodes])
    }
}

/// The routes from one GPU.
pub struct RouteTree<'a> {
    topology: &'a Topology,
    source: PartId,
    /// The shortest way to each part of the source's host that it reaches, sorted by part.
    arrivals: Vec<(PartId, Arrival)>,
}

impl Topology {
    pub fn routes_from(&self, gpu: PartId) -> RouteTree<'_> {
        let graph = &self.graph;
        let host = NodeFiltered::from_fn(graph, |part: PartId| graph[part].node == graph[gpu].node);
        let arrivals = dijkstra(&host, gpu, None, |edge| Arrival {
            length: length(graph[edge.source()].kind, edge.weight()),
            length_before: 0,
            last: Some((edge.source(), edge.id())),
        });
        let mut arrivals: Vec<_> = arrivals.into_iter().collect();
        arrivals.sort_unstable_by_key(|it| it.0);
        RouteTree { topology: self, source: gpu, arrivals }
    }

    /// For each part, the least latency of any way to it, such as a schedule could build by
    /// forwarding. It is infinite where there is no way.
    pub fn least_latencies_us(&self, source: PartId) -> Vec<f64> {
        let latencies = dijkstra(&self.graph, source, None, |edge| edge.weight().latency_us);
        let latency = |part| latencies.get(&part).copied().unwrap_or(f64::INFINITY);
        self.graph.node_indices().map(latency).collect()
    }

    /// The links from a GPU to the first switch of the network, through the nearest NIC. GPUs that
    /// have several equally near take turns among them. It is empty if the GPU reaches none.
    pub fn uplink(&self, gpu: PartId) -> &[LinkId] {
        self.uplink_of(gpu).map_or(&[], |it| &it.direct)
    }

    /// The links that a GPU's data loads on its way to the first switch of the network.
    pub fn loaded_uplink(&self, gpu: PartId) -> &[LinkId] {
        // The buffers of the CPU back end are in host memory to begin with.
        let is_staged = !self.has_gpu_direct() && self.parameters.multiprocessors.is_some();
        self.uplink_of(gpu).map_or(&[], |it| if is_staged { &it.staged } else { &it.direct })
    }

    fn uplink_of(&self, gpu: PartId) -> Option<&Uplink> {
        let node = self.graph[gpu].node?;
        self.uplinks.0.get(node)?.get_or_init(|| self.find_uplinks(node)).get(&gpu)
    }

    /// The NICs that are a GPU's own. Those that are nearest it are shared out among the GPUs to
    /// which the same are nearest, so that all carry traffic.
    pub fn nics_of(&self, gpu: PartId) -> Vec<PartId> {
        let nearest = self.routes_from(gpu).nearest_ports();
        let neighbours = self.gpus_of_node(self.graph[gpu].node);
        let sharers: Vec<_> =
            neighbours.filter(|&it| self.routes_from(it).nearest_ports() == nearest).collect();
        let turn = sharers.partition_point(|&it| it < gpu) % nearest.len().max(1);
        nearest.into_iter().skip(turn).step_by(sharers.len()).map(|it| it.0).collect()
    }

    fn gpus_of_node(&self, node: Option<usize>) -> impl Iterator<Item = PartId> {
        let first = self.gpus.partition_point(|&gpu| self.graph[gpu].node < node);
        self.gpus[first..].iter().copied().take_while(move |&gpu| self.graph[gpu].node == node)
    }

    fn find_uplinks(&self, node: usize) -> BTreeMap<PartId, Uplink> {
        let mut users = BTreeMap::<LinkId, usize>::new();
        let choose = |gpu: PartId| {
            let routes = self.routes_from(gpu);
            let ports = routes.nearest_ports().into_iter();
            let (part, port) = ports.min_by_key(|it| users.get(&it.1).copied())?;
            *users.entry(port).or_default() += 1;
            let (mut direct, mut staged) = (routes.within_host(part)?, routes.staged_to(part)?);
            direct.push(port);
            staged.push(port);
            Some((gpu, Uplink { direct, staged }))
        };
        self.gpus_of_node(Some(node)).filter_map(choose).collect()
    }

    /// The links from one switch of the network to another, which lead over the spine.
    fn across_network(&self, from: PartId, to: PartId) -> impl Iterator<Item = LinkId> {
        let up = |leaf| self.graph.find_edge(leaf, PartId::new(crate::host::NETWORK));
        let links = (from != to).then(|| [up(from), up(to).map(|link| self.reverse(link))]);
        links.into_iter().flatten().flatten()
    }
}

impl RouteTree<'_> {
    pub fn source(&self) -> PartId {
        self.source
    }

    /// The links from the source to a GPU, in the order of travel.
    pub fn to(&self, gpu: PartId) -> Vec<LinkId> {
        self.by_uplinks(gpu, Topology::uplink)
    }

    /// The links that data from the source to a GPU loads. Within a host they are its route.
    pub fn loaded_to(&self, gpu: PartId) -> Vec<LinkId> {
        self.by_uplinks(gpu, Topology::loaded_uplink)
    }

    fn by_uplinks(&self, gpu: PartId, uplink: fn(&Topology, PartId) -> &[LinkId]) -> Vec<LinkId> {
        let topology = self.topology;
        let near = self.within_host(gpu).or_else(|| topology.across_domain(self.source, gpu));
        near.unwrap_or_else(|| {
            let (out, back) = (uplink(topology, self.source), uplink(topology, gpu));
            let switch = |uplink: &[LinkId]| {
                topology.ends(*uplink.last().expect("a topology is connected")).1
            };
            let across = topology.across_network(switch(out), switch(back));
            let down = back.iter().rev().map(|&link| topology.reverse(link));
            out.iter().copied().chain(across).chain(down).collect()
        })
    }

    /// As [`Self::to`], for ranks without peer access. The sender writes to the memory of the CPU
    /// that is nearest the receiver, who reads from there. A host without a CPU has no such detour.
    pub fn through_host_memory(&self, gpu: PartId) -> Vec<LinkId> {
        let (topology, back) = (self.topology, self.topology.routes_from(gpu));
        let detour = back.nearest_cpu().and_then(|cpu| {
            let down = back.within_host(cpu)?.into_iter().rev().map(|it| topology.reverse(it));
            Some(self.within_host(cpu)?.into_iter().chain(down).collect())
        });
        detour.unwrap_or_else(|| self.to(gpu))
    }

    fn nearest_cpu(&self) -> Option<PartId> {
        let cpus = self.arrivals.iter().filter(|it| self.topology.graph[it.0].kind == Kind::Cpu);
        cpus.min_by_key(|it| it.1.length).map(|it| it.0)
    }

    /// The links to the memory of the nearest CPU, and from there to a NIC.
    ///
    /// A host that names no CPU is taken to have a PCIe switch for each NIC, whose link to the CPU
    /// is as fast as the NIC's own. That link would carry each byte up and down again, so the NIC's
    /// link stands in for it, in both directions.
    fn staged_to(&self, nic: PartId) -> Option<Vec<LinkId>> {
        let topology = self.topology;
        let Some(cpu) = self.nearest_cpu() else {
            let mut links = self.within_host(nic)?;
            links.extend(links.last().map(|&it| topology.reverse(it)));
            return Some(links);
        };
        Some([self.within_host(cpu)?, topology.routes_from(cpu).within_host(nic)?].concat())
    }

    /// The links to the network that are nearest, each with the part that it leaves, in their order.
    fn nearest_ports(&self) -> Vec<(PartId, LinkId)> {
        let graph = &self.topology.graph;
        let ports = self.arrivals.iter().flat_map(|&(part, arrival)| {
            let ports = graph.edges(part).filter(|it| graph[it.target()].kind == Kind::Network);
            ports.map(move |it| (arrival.length + length(graph[part].kind, it.weight()), it))
        });
        let ports: Vec<_> = ports.collect();
        let least = ports.iter().map(|it| it.0).min();
        ports.iter().filter(|it| Some(it.0) == least).map(|it| (it.1.source(), it.1.id())).collect()
    }

    /// The links to any part of the source's host, if a way to it stays within the host.
    pub fn within_host(&self, part: PartId) -> Option<Vec<LinkId>> {
        let last = |part| {
            let place = self.arrivals.binary_search_by_key(&part, |it| it.0).ok()?;
            Some(self.arrivals[place].1.last)
        };
        let backwards = std::iter::successors(last(part)?, |&(from, _)| last(from)?);
        let mut links: Vec<_> = backwards.map(|(_, link)| link).collect();
        links.reverse();
        Some(links)
    }

    pub fn latency_us(&self, gpu: PartId) -> f64 {
        self.loaded_to(gpu).iter().rev().map(|&link| self.topology.graph[link].latency_us).sum()
    }

    /// The first GPU or CPU that has to pass on what the source sends to a GPU.
    pub fn relay(&self, gpu: PartId) -> Option<PartId> {
        let mut passed = self.to(gpu).into_iter().skip(1).map(|link| self.topology.ends(link).0);
        passed.find(|&part| matches!(self.topology.graph[part].kind, Kind::Gpu | Kind::Cpu))
    }
}
