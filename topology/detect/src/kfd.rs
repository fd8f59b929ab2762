//! AMD's GPUs and their xGMI links, from the sysfs tree of the kernel's compute driver (KFD).
//!
//! The tree has a numbered node for each CPU and each GPU. A container may list all of them, but
//! can read only those of its own GPUs, so links name their far end by its node.

use crate::sysfs::{Sysfs, attribute, entries};
use crate::visible::Identified;
use msccl_topology::inventory::{Gpu, GpuLink, LinkEnd};
use std::collections::BTreeMap;
use std::path::Path;

/// A link's `type`.
const XGMI: u64 = 11;
/// The driver lists a link between each two GPUs of a hive, with this `weight` for each hop.
const ONE_HOP: u64 = 15;

struct Properties(BTreeMap<String, u64>);

impl Properties {
    fn of(folder: &Path) -> Self {
        let text = attribute(folder, "properties");
        let pairs = text.lines().filter_map(|line| line.split_once(' '));
        Properties(pairs.filter_map(|(name, it)| Some((name.into(), it.parse().ok()?))).collect())
    }

    fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }
}

/// In the order of their nodes, which is the one that HIP numbers them in.
pub fn gpus(sysfs: &Sysfs, notes: &mut Vec<String>) -> Vec<Identified> {
    let nodes = entries(&sysfs.0.join("class/kfd/kfd/topology/nodes"));
    let nodes: BTreeMap<u64, _> = (nodes.iter())
        .filter_map(|(name, folder)| Some((name.parse().ok()?, (folder, Properties::of(folder)))))
        .collect();
    let is_cpu = |node| nodes.get(&node).is_some_and(|(_, it)| it.get("cpu_cores_count") > 0);
    let mut found = Vec::<Identified>::new();
    for (node, (folder, properties)) in nodes.iter().filter(|(_, it)| it.1.get("simd_count") > 0) {
        let links = entries(&folder.join("io_links")).into_iter().map(|it| Properties::of(&it.1));
        let direct = links.filter(|link| link.get("type") == XGMI && link.get("weight") <= ONE_HOP);
        let link = |link: Properties| {
            let end = link.get("node_to");
            let to = if is_cpu(end) { LinkEnd::Cpu } else { LinkEnd::Gpu(alias(end)) };
            // The rate is that of all links to this end, in MB/s. Older GPUs state none.
            let gb_per_s = Some(link.get("max_bandwidth") as f64 / 1e3).filter(|&it| it > 0.0);
            GpuLink { to, count: 1.0, gb_per_s }
        };
        let gpu = Gpu {
            bus_id: bus_id(sysfs, properties),
            aliases: vec![alias(*node)],
            arch: arch(properties.get("gfx_target_version")),
            links: direct.map(link).collect(),
            ..Gpu::default()
        };
        found.push(Identified { uuid: format!("GPU-{:016x}", properties.get("unique_id")), gpu });
    }
    if found.windows(2).any(|pair| pair[0].gpu.bus_id == pair[1].gpu.bus_id) {
        notes.push(
            "took the partitions of each GPU for one GPU, with the links of the first".into(),
        );
    }
    found
}

fn alias(node: u64) -> String {
    format!("KFD node {node}")
}

/// A partition of a GPU has its number in the place of the PCI function, or in the highest bits.
fn bus_id(sysfs: &Sysfs, properties: &Properties) -> String {
    let (domain, location) = (properties.get("domain"), properties.get("location_id"));
    let device = format!("{domain:04x}:{:02x}:{:02x}", location >> 8 & 0xff, location >> 3 & 0x1f);
    let own = format!("{device}.{}", location & 7);
    if sysfs.folder(&own).is_some() { own } else { format!("{device}.0") }
}

/// The version has two decimal digits each for the minor number and the stepping: 90010 is gfx90a.
fn arch(version: u64) -> Option<String> {
    let (major, minor, stepping) = (version / 10_000, version / 100 % 100, version % 100);
    (version > 0).then(|| format!("gfx{major}{minor:x}{stepping:x}"))
}
