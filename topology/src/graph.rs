//! The graph of a whole job's machines.

use crate::domains::Membership;
use crate::routes::Uplinks;
use crate::{Host, Parameters, Transport};
use petgraph::graph::{DiGraph, EdgeIndex, NodeIndex};
use serde::Serialize;
use std::collections::BTreeMap;
use std::sync::Arc;

/// Every link is two edges with the same weight, one for each direction. No edges are parallel.
pub type Graph = DiGraph<Part, Link>;
pub type PartId = NodeIndex;
pub type LinkId = EdgeIndex;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Gpu,
    /// A PCIe switch or an NVSwitch.
    Switch,
    Cpu,
    Nic,
    /// A switch between hosts.
    Network,
}

#[derive(Clone, Debug)]
pub struct Part {
    pub name: String,
    pub kind: Kind,
    /// The host that holds the part. The switches of the network and of NVLink domains have none.
    pub node: Option<usize>,
    pub hardware: Hardware,
}

/// What detection or NCCL's XML told of a GPU or a NIC. Routes and times do not depend on it.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Hardware {
    pub model: Option<String>,
    /// Such as `sm_90` or `gfx942`.
    pub arch: Option<String>,
    pub bus_id: Option<String>,
}

impl Hardware {
    /// Those of its values that are known.
    pub fn facts(&self) -> impl Iterator<Item = &str> {
        [&self.model, &self.arch, &self.bus_id].into_iter().filter_map(Option::as_deref)
    }
}

/// What a link gives each of its two directions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    /// The line rate, which is infinite for a link that never limits traffic. Data reaches only
    /// [`Topology::reachable_gb_per_s`].
    pub gb_per_s: f64,
    pub latency_us: f64,
    /// How long a message holds the link, besides its bytes.
    pub message_us: f64,
}

/// The machines that a job runs on. Every GPU reaches every other.
#[derive(Clone, Debug)]
pub struct Topology {
    /// The two directions of a link have the indices 2n and 2n + 1.
    pub(crate) graph: Graph,
    pub(crate) gpus: Vec<PartId>,
    pub(crate) ranks_per_gpu: usize,
    /// Where the ranks of a running job are. Without it, ranks fill the GPUs in order.
    pub(crate) gpu_of_rank: Option<Vec<usize>>,
    pub(crate) nodes: usize,
    pub(crate) uplinks: Uplinks,
    /// By node, for the hosts that share an NVLink domain.
    pub(crate) memberships: BTreeMap<usize, Membership>,
    /// The first of those with the most GPUs.
    pub(crate) largest_host: Arc<Host>,
    pub(crate) transport: Transport,
    pub parameters: Parameters,
}

impl Topology {
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The GPUs host by host, and on each host in the order of their ranks.
    pub fn gpus(&self) -> &[PartId] {
        &self.gpus
    }

    /// The most ranks that it holds.
    pub fn ranks(&self) -> usize {
        self.gpu_of_rank.as_ref().map_or(self.gpus.len() * self.ranks_per_gpu, Vec::len)
    }

    /// The same machines with each rank on the GPU at its place in [`Self::gpus`].
    #[must_use]
    pub fn with_ranks_on(self, places: Vec<usize>) -> Topology {
        let mut sharers = vec![0; self.gpus.len()];
        places.iter().for_each(|&gpu| sharers[gpu] += 1);
        let ranks_per_gpu = sharers.into_iter().max().unwrap_or(1);
        Topology { ranks_per_gpu, gpu_of_rank: Some(places), ..self }
    }

    /// The same machines with ranks on only some GPUs, which are given by their places in
    /// [`Self::gpus`], in rising order.
    pub fn group(self, places: &[usize]) -> Result<Topology, String> {
        let last = self.gpus.len() - 1;
        if places.is_empty() {
            return Err("the group has no GPU".into());
        } else if let Some(place) = places.iter().find(|&&it| it > last) {
            return Err(format!("the group has GPU {place}, and the machine's are 0 to {last}"));
        } else if let Some([one, other]) = places.windows(2).find(|it| it[0] >= it[1]) {
            return Err(format!("the group's GPUs must rise, and {other} comes after {one}"));
        }
        let gpus: Vec<_> = places.iter().map(|&place| self.gpus[place]).collect();
        let host = |gpu: &PartId| self.graph[*gpu].node;
        let nodes = gpus.chunk_by(|one, other| host(one) == host(other)).count();
        // As in a job, only the GPUs that have ranks take turns at the NICs.
        let uplinks = Uplinks::new(gpus.last().and_then(host).map_or(0, |last| last + 1));
        Ok(Topology { gpus, nodes, uplinks, gpu_of_rank: None, ..self })
    }

    /// The same machines with links that lose nothing to their protocols.
    #[must_use]
    pub fn at_line_rates(mut self) -> Topology {
        (self.parameters.link_efficiency, self.parameters.network_efficiency) = (1.0, 1.0);
        self
    }

    /// The rate at which a link carries data.
    pub fn reachable_gb_per_s(&self, link: LinkId) -> f64 {
        let (from, to) = self.ends(link);
        let is_network = [from, to].iter().any(|&end| self.graph[end].kind == Kind::Network);
        let Parameters { link_efficiency, network_efficiency, .. } = self.parameters;
        self.graph[link].gb_per_s * if is_network { network_efficiency } else { link_efficiency }
    }

    /// The hosts that have any of [`Self::gpus`].
    pub fn nodes(&self) -> usize {
        self.nodes
    }

    /// The most ranks that share a GPU.
    pub fn ranks_per_gpu(&self) -> usize {
        self.ranks_per_gpu
    }

    /// The place of a rank's GPU in [`Self::gpus`].
    pub fn gpu_of(&self, rank: impl Into<usize>) -> usize {
        let rank = rank.into();
        self.gpu_of_rank.as_ref().map_or(rank / self.ranks_per_gpu, |gpus| gpus[rank])
    }

    pub fn part_of(&self, rank: impl Into<usize>) -> PartId {
        self.gpus[self.gpu_of(rank)]
    }

    /// A description, and each rank's GPU in it. Where hosts differ, all are described as the largest.
    pub fn to_toml_with_places(&self) -> (String, Vec<usize>) {
        let all = self.graph.node_indices().filter(|&it| self.graph[it].kind == Kind::Gpu);
        let all: Vec<_> = all.map(|it| (self.graph[it].node.unwrap_or(0), it)).collect();
        let on_host = self.largest_host.count(Kind::Gpu);
        let place = |rank: usize| {
            let gpu = self.part_of(rank);
            let node = self.graph[gpu].node.unwrap_or(0);
            let first = all.partition_point(|it| it.0 < node);
            node * on_host + all.partition_point(|it| it.1 < gpu) - first
        };
        let (mut text, nodes) = (Vec::new(), all.last().map(|it| it.0 + 1));
        let mut host = Host::clone(&self.largest_host);
        // A job on several hosts has found out which transport it really gets.
        if self.nodes > 1 {
            host.device.set_best_transport(self.transport);
        }
        host.write_toml(nodes, &mut text).expect("a vector takes any bytes");
        (String::from_utf8_lossy(&text).into_owned(), (0..self.ranks()).map(place).collect())
    }

    /// The other direction of the same link.
    pub fn reverse(&self, link: LinkId) -> LinkId {
        LinkId::new(link.index() ^ 1)
    }

    /// The part that a link leaves, and the part that it enters.
    pub fn ends(&self, link: LinkId) -> (PartId, PartId) {
        let edge = &self.graph.raw_edges()[link.index()];
        (edge.source(), edge.target())
    }

    /// A name such as `gpu0 -> nvswitch`.
    pub fn link_name(&self, link: LinkId) -> String {
        let (from, to) = self.ends(link);
        format!("{} -> {}", self.graph[from].name, self.graph[to].name)
    }
}
