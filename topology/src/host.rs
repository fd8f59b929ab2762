//! One machine, before it is joined with others.

use crate::description::Description;
use crate::network::Network;
use crate::{Kind, Link, Parameters, Topology, cluster, nccl};
use std::collections::BTreeSet;

/// The place of the network among a host's parts, and its name.
pub(crate) const NETWORK: usize = 0;
pub(crate) const NETWORK_NAME: &str = "network";

#[derive(Clone, Debug)]
pub(crate) struct HostPart {
    pub name: String,
    pub kind: Kind,
}

/// Both directions of a link between two of a host's parts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HostLink {
    /// The lower place comes first.
    pub ends: [usize; 2],
    pub link: Link,
}

/// One machine, of which a [`Topology`] has one or more.
#[derive(Clone, Debug)]
pub struct Host {
    /// The network comes first, and the GPUs are in the order of their ranks.
    pub(crate) parts: Vec<HostPart>,
    pub(crate) links: Vec<HostLink>,
    /// The ends of each link that is down, and its node unless it is down on all.
    pub(crate) dead: BTreeSet<(Option<usize>, [usize; 2])>,
    pub(crate) ranks_per_gpu: usize,
    pub(crate) parameters: Parameters,
    pub(crate) nodes: usize,
    pub(crate) network: Network,
}

impl Host {
    pub(crate) fn new(parameters: Parameters) -> Self {
        Host {
            parts: vec![HostPart { name: NETWORK_NAME.into(), kind: Kind::Network }],
            links: Vec::new(),
            dead: BTreeSet::new(),
            ranks_per_gpu: 1,
            parameters,
            nodes: 1,
            network: Network::default(),
        }
    }

    pub fn from_toml(text: &str) -> Result<Self, String> {
        Description::parse(text)?.build(text)
    }

    /// Reads what NCCL or RCCL write to NCCL_TOPO_DUMP_FILE.
    pub fn from_nccl_xml(text: &str) -> Result<Self, String> {
        nccl::read(text)
    }

    /// Copies of this host around one network: `nodes`, or as many as its description says.
    pub fn cluster(&self, nodes: Option<usize>) -> Result<Topology, String> {
        let nodes = nodes.unwrap_or(self.nodes);
        cluster::check_gpus(nodes.saturating_mul(self.count(Kind::Gpu)))?;
        cluster::join(&vec![self; nodes])
    }

    pub(crate) fn count(&self, kind: Kind) -> usize {
        self.parts.iter().filter(|part| part.kind == kind).count()
    }

    pub(crate) fn add(&mut self, name: String, kind: Kind) -> usize {
        self.parts.push(HostPart { name, kind });
        self.parts.len() - 1
    }

    pub(crate) fn connect(&mut self, one: usize, other: usize, link: Link) {
        self.links.push(HostLink { ends: [one.min(other), one.max(other)], link });
    }

    /// Links between the same two parts act as one wider link.
    pub(crate) fn merged_links(&self) -> Vec<HostLink> {
        let mut links = self.links.clone();
        links.sort_by_key(|it| it.ends);
        links.dedup_by(|later, first| {
            let parallel = later.ends == first.ends;
            if parallel {
                first.link.gb_per_s += later.link.gb_per_s;
            }
            parallel
        });
        links
    }
}
