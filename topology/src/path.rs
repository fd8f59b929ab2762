//! Sums a route up as NCCL and `nvidia-smi topo -m` do: by the farthest thing that it passes.

use crate::{Kind, LinkId, Topology};

/// From the nearest to the farthest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PathKind {
    Nvl,
    Nvb,
    Pix,
    Pxb,
    Phb,
    Sys,
    Net,
}

impl PathKind {
    /// NCCL's name for it, and what that means.
    pub fn name_and_meaning(self) -> (&'static str, &'static str) {
        match self {
            PathKind::Nvl => ("NVL", "NVLink, NVSwitch or xGMI"),
            PathKind::Nvb => ("NVB", "through another GPU"),
            PathKind::Pix => ("PIX", "through at most one PCIe switch"),
            PathKind::Pxb => ("PXB", "through several PCIe switches"),
            PathKind::Phb => ("PHB", "through a CPU"),
            PathKind::Sys => ("SYS", "through the link between CPUs, or NUMA nodes"),
            PathKind::Net => ("NET", "through the network"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Path {
    pub kind: PathKind,
    /// The rate of the slowest link.
    pub gb_per_s: f64,
    pub latency_us: f64,
}

impl Topology {
    /// The path that a route from a GPU makes. A switch counts as PCIe unless its name says
    /// `nvswitch`.
    pub fn path(&self, route: &[LinkId]) -> Path {
        let graph = &self.graph;
        let passed = || route.iter().skip(1).map(|&link| (&graph[self.ends(link).0], graph[link]));
        let count = |kind| passed().filter(|(part, _)| part.kind == kind).count();
        // An adapter with several ports is a switch whose links to them have no limit.
        let pcie_switches = passed().filter(|(part, onward)| {
            part.kind == Kind::Switch
                && !part.name.contains("nvswitch")
                && onward.gb_per_s.is_finite()
        });
        let ends_at_gpu = route.last().is_none_or(|&it| graph[self.ends(it).1].kind == Kind::Gpu);
        let kind =
            match (count(Kind::Network), count(Kind::Cpu), count(Kind::Gpu), pcie_switches.count())
            {
                (1.., ..) => PathKind::Net,
                (_, 2.., ..) => PathKind::Sys,
                (_, 1, ..) => PathKind::Phb,
                (_, _, 1.., _) => PathKind::Nvb,
                (.., 2..) => PathKind::Pxb,
                (.., 0) if ends_at_gpu => PathKind::Nvl,
                _ => PathKind::Pix,
            };
        let links = || route.iter().map(|&link| graph[link]);
        let gb_per_s = links().map(|link| link.gb_per_s).fold(f64::INFINITY, f64::min);
        Path { kind, gb_per_s, latency_us: links().map(|link| link.latency_us).sum() }
    }
}
