//! One machine, before it is joined with others.

use crate::description::Description;
use crate::domains::NVSWITCH;
use crate::inventory::{Inventory, smi, trays};
use crate::network::Network;
use crate::{Hardware, Kind, Link, Parameters, Topology, Transport, cluster, foreign};
use std::collections::BTreeSet;

/// The place of the network among a host's parts, and its name.
pub(crate) const NETWORK: usize = 0;
pub(crate) const NETWORK_NAME: &str = "network";

#[derive(Clone, Debug)]
pub(crate) struct HostPart {
    pub name: String,
    pub kind: Kind,
    pub hardware: Hardware,
}

/// The parameters of a host's GPUs, and how a description states them.
#[derive(Clone, Debug)]
pub(crate) struct Device {
    pub name: String,
    pub changes: toml::Table,
    pub parameters: Parameters,
}

impl Device {
    pub fn set_best_transport(&mut self, transport: Transport) {
        let (gpu_direct, rdma) = (transport == Transport::GpuDirect, transport != Transport::Tcp);
        self.parameters = Parameters { gpu_direct, rdma, ..self.parameters };
        self.changes.retain(|name, _| !["gpu_direct", "rdma"].contains(&name));
        self.changes.extend(gpu_direct.then(|| ("gpu_direct".to_owned(), true.into())));
        self.changes.extend((!rdma).then(|| ("rdma".to_owned(), false.into())));
    }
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
    pub(crate) device: Device,
    pub(crate) nodes: usize,
    /// So many hosts in a row share an NVLink domain.
    pub(crate) nodes_per_domain: usize,
    pub(crate) network: Network,
    pub(crate) notes: Vec<String>,
}

impl Host {
    pub(crate) fn new(device: Device) -> Self {
        Host {
            parts: vec![HostPart {
                name: NETWORK_NAME.into(),
                kind: Kind::Network,
                hardware: Hardware::default(),
            }],
            links: Vec::new(),
            dead: BTreeSet::new(),
            ranks_per_gpu: 1,
            device,
            nodes: 1,
            nodes_per_domain: 1,
            network: Network::default(),
            notes: Vec::new(),
        }
    }

    /// Reads a TOML description, NCCL's XML or the matrix of `nvidia-smi topo -m`, whichever the text is.
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.trim().is_empty() {
            Err("the file is empty".into())
        } else if text.trim_start().starts_with('<') {
            Self::from_nccl_xml(text)
        } else if smi::is_matrix(text) {
            Self::from_smi_matrix(text)
        } else if let Some(format) = foreign::not_a_topology(text.trim_start()) {
            Err(format!(
                "this is {format}; a topology is msccl's TOML, NCCL's XML or the output of `nvidia-smi topo -m`"
            ))
        } else {
            Self::from_toml(text)
        }
    }

    pub fn from_toml(text: &str) -> Result<Self, String> {
        Description::parse(text)?.build(text)
    }

    /// Reads what NCCL or RCCL write to NCCL_TOPO_DUMP_FILE, or a cloud's NCCL_TOPO_FILE.
    pub fn from_nccl_xml(text: &str) -> Result<Self, String> {
        let mut inventories = Inventory::hosts_from_nccl_xml(text)?;
        inventories.iter_mut().try_for_each(Inventory::complete_by_class)?;
        match &inventories[..] {
            [only] => only.host(),
            several => trays::host_of(several),
        }
    }

    /// The same host, whose copies reach each other only through the network.
    #[must_use]
    pub fn without_nvlink_domains(self) -> Self {
        Host { nodes_per_domain: 1, ..self }
    }

    pub(crate) fn nvswitch(&self) -> Option<usize> {
        self.parts.iter().position(|it| it.kind == Kind::Switch && it.name == NVSWITCH)
    }

    /// What had to be assumed or ignored to make this host, each as a sentence for the user.
    pub fn notes(&self) -> &[String] {
        &self.notes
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
        self.parts.push(HostPart { name, kind, hardware: Hardware::default() });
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
