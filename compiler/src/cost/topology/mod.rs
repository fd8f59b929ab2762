//! GPUs, switches, NICs and the links between them.

mod description;
mod nccl;
mod routes;

pub(super) use routes::Routes;

use super::Parameters;
use crate::{Rank, limits};
use description::Description;

/// The hosts that [`Host::preset`] knows. The last two have as many ranks as are asked for.
pub const PRESETS: [&str; 6] = ["dgx1", "dgx-a100", "dgx-h100", "mi300x", "shared-h100", "cpu"];
const DGX_H100: &str = include_str!("../presets/dgx-h100.toml");
const CPU: &str = include_str!("../presets/cpu.toml");
/// The one switch that the NICs of all hosts meet at. It never blocks.
const NETWORK: &str = "network";
/// Links in a whole topology.
const LINK_LIMIT: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Gpu,
    Switch,
    Cpu,
    Nic,
    Network,
}

#[derive(Clone, Debug)]
pub(super) struct Part {
    pub name: String,
    pub kind: Kind,
}

/// What a link gives each of its two directions.
#[derive(Clone, Copy, Debug)]
pub(super) struct Wire {
    pub gb_per_s: f64,
    pub latency_us: f64,
    /// How long a message holds the link, besides its bytes.
    pub message_us: f64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Link {
    pub from: usize,
    pub to: usize,
    pub wire: Wire,
}

/// One machine, of which a [`Topology`] has one or more.
#[derive(Clone, Debug)]
pub struct Host {
    /// The network first, and the GPUs in the order of their ranks.
    parts: Vec<Part>,
    links: Vec<Link>,
    ranks_per_gpu: usize,
    parameters: Parameters,
    nodes: usize,
}

impl Host {
    fn new(parameters: Parameters) -> Self {
        let parts = vec![Part { name: NETWORK.into(), kind: Kind::Network }];
        Host { parts, links: Vec::new(), ranks_per_gpu: 1, parameters, nodes: 1 }
    }

    fn add(&mut self, name: String, kind: Kind) -> usize {
        self.parts.push(Part { name, kind });
        self.parts.len() - 1
    }

    pub fn preset(name: &str, ranks: usize) -> Option<Self> {
        let fixed = |text| Some(Self::from_toml(text).expect("the tests load every preset"));
        match name {
            "dgx1" => fixed(include_str!("../presets/dgx1.toml")),
            "dgx-a100" => fixed(include_str!("../presets/dgx-a100.toml")),
            "dgx-h100" => fixed(DGX_H100),
            "mi300x" => fixed(include_str!("../presets/mi300x.toml")),
            "shared-h100" => Some(Self::h100s(ranks, ranks)),
            "cpu" => Some(Self::cores(ranks)),
            _ => None,
        }
    }

    /// A DGX H100 with as many GPUs as these ranks need.
    pub fn h100s(ranks: usize, ranks_per_gpu: usize) -> Self {
        let ranks = ranks.clamp(1, limits::RANKS);
        Self::resized(DGX_H100, |it| {
            it.ranks_per_gpu = ranks_per_gpu.clamp(1, ranks);
            it.gpus = ranks.div_ceil(it.ranks_per_gpu);
            it.nics = it.gpus;
        })
    }

    /// A core for each rank of the CPU back end.
    pub fn cores(ranks: usize) -> Self {
        Self::resized(CPU, |it| it.gpus = ranks.clamp(1, limits::RANKS))
    }

    fn resized(preset: &str, resize: impl FnOnce(&mut Description)) -> Self {
        let mut description = Description::parse(preset).expect("the tests load every preset");
        resize(&mut description);
        description.build(preset).expect("a preset's links fit any number of GPUs")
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
        let gpus = self.parts.iter().filter(|part| part.kind == Kind::Gpu).count();
        if !(1..=limits::RANKS).contains(&nodes.saturating_mul(gpus)) {
            return Err(format!("a topology has 1 to {} GPUs", limits::RANKS));
        }
        if nodes * self.links.len().max(self.parts.len()) > LINK_LIMIT {
            return Err(format!("a topology has at most {LINK_LIMIT} links"));
        }
        let (mut parts, mut links) = (self.parts[..1].to_vec(), Vec::new());
        for node in 0..nodes {
            let shift = parts.len() - 1;
            let place = |part: usize| if part == 0 { 0 } else { part + shift };
            let prefix = if nodes > 1 { format!("node{node}/") } else { String::new() };
            let renamed = |it: &Part| Part { name: format!("{prefix}{}", it.name), kind: it.kind };
            parts.extend(self.parts[1..].iter().map(renamed));
            for Link { from, to, wire } in self.merged_links() {
                let (from, to) = (place(from), place(to));
                links.extend([Link { from, to, wire }, Link { from: to, to: from, wire }]);
            }
        }
        let mut outgoing = vec![Vec::new(); parts.len()];
        links.iter().zip(0..).for_each(|(link, index)| outgoing[link.from].push(index));
        let gpus = (0..parts.len()).filter(|&part| parts[part].kind == Kind::Gpu).collect();
        let Host { ranks_per_gpu, parameters, .. } = *self;
        let topology = Topology { parts, links, outgoing, gpus, ranks_per_gpu, nodes, parameters };
        topology.check_connected()?;
        Ok(topology)
    }

    /// Links between the same two parts act as one wider link.
    fn merged_links(&self) -> Vec<Link> {
        let ends = |link: &Link| (link.from.min(link.to), link.from.max(link.to));
        let mut links = self.links.clone();
        links.sort_by_key(ends);
        links.dedup_by(|later, first| {
            let parallel = ends(later) == ends(first);
            if parallel {
                first.wire.gb_per_s += later.wire.gb_per_s;
            }
            parallel
        });
        links
    }
}

/// The machines that a job runs on. Ranks fill its GPUs in order.
#[derive(Clone, Debug)]
pub struct Topology {
    pub(super) parts: Vec<Part>,
    /// One for each direction: `index ^ 1` is the way back.
    pub(super) links: Vec<Link>,
    pub(super) outgoing: Vec<Vec<u32>>,
    pub(super) gpus: Vec<usize>,
    ranks_per_gpu: usize,
    nodes: usize,
    pub parameters: Parameters,
}

impl Topology {
    /// The most ranks that it holds.
    pub fn ranks(&self) -> usize {
        self.gpus.len() * self.ranks_per_gpu
    }

    pub fn nodes(&self) -> usize {
        self.nodes
    }

    pub fn ranks_per_gpu(&self) -> usize {
        self.ranks_per_gpu
    }

    /// The GPU's place among the GPUs.
    pub(super) fn gpu_of(&self, rank: Rank) -> usize {
        rank.index() / self.ranks_per_gpu
    }

    pub(super) fn part_of(&self, rank: Rank) -> usize {
        self.gpus[self.gpu_of(rank)]
    }

    fn check_connected(&self) -> Result<(), String> {
        let routes = Routes::new(self, self.gpus[0]);
        let Some(&cut_off) = self.gpus.iter().find(|&&gpu| !routes.reaches(gpu)) else {
            return Ok(());
        };
        let [first, other] = [self.gpus[0], cut_off].map(|part| &self.parts[part].name);
        let hint =
            if self.nodes > 1 { "; nodes meet through NICs linked to `network`" } else { "" };
        Err(format!("no links lead from {first} to {other}{hint}"))
    }
}
