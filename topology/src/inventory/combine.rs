//! Makes one inventory of several: a file's over a detected one, and those of a job's ranks.

use super::{Gpu, GpuLink, Inventory, LinkEnd, Parent, PciDevice, bus_id};
use crate::{Topology, abridge, cluster};
use std::collections::BTreeMap;

impl Inventory {
    /// Lets what a file states replace what was detected, as NCCL does with NCCL_TOPO_FILE. The
    /// file adds no GPU and no NIC: it only describes those that are here.
    pub fn correct(&mut self, file: Inventory) {
        let is_absent = |(bus_id, device): &(&String, &PciDevice)| {
            let gpu = device.has_gpu_class() || file.gpus.iter().any(|it| it.bus_id == **bus_id);
            gpu && !self.pci.contains_key(*bus_id)
                && !self.gpus.iter().any(|it| it.bus_id == **bus_id)
        };
        let absent: Vec<_> = file.pci.iter().filter(is_absent).map(|it| it.0.clone()).collect();
        if !absent.is_empty() {
            self.notes.push(format!(
                "ignored the file's GPUs that are not here: {}",
                abridge(absent, ", ")
            ));
        }
        for (bus_id, mut stated) in file.pci {
            if let Some(detected) = self.pci.get(&bus_id) {
                stated.gt_per_s = stated.gt_per_s.or(detected.gt_per_s);
                stated.lanes = stated.lanes.or(detected.lanes);
                stated.class = detected.class.or(stated.class);
                stated.ids = std::array::from_fn(|id| stated.ids[id].or(detected.ids[id]));
            }
            self.pci.insert(bus_id, stated);
        }
        for stated in file.gpus {
            if let Some(gpu) = self.gpus.iter_mut().find(|gpu| gpu.bus_id == stated.bus_id) {
                gpu.correct(stated);
            }
        }
        for stated in file.nics {
            if let Some(nic) = self.nics.iter_mut().find(|nic| nic.name == stated.name) {
                nic.adapter = stated.adapter;
                nic.gbit_per_s = stated.gbit_per_s.or(nic.gbit_per_s);
            }
        }
        self.notes.extend(file.notes);
    }

    /// Adds what another process on the same host sees, but for its GPUs.
    fn extend(&mut self, other: &Inventory) {
        for (bus_id, device) in &other.pci {
            self.pci.entry(bus_id.clone()).or_insert_with(|| device.clone());
        }
        for nic in &other.nics {
            // Containers may each give the name `eth0` to another adapter.
            let is_pci = matches!(nic.adapter, Some(Parent::Pci(_)));
            let known =
                |it: &super::Nic| it.name == nic.name && (!is_pci || it.adapter == nic.adapter);
            if !self.nics.iter().any(known) {
                self.nics.push(nic.clone());
            }
        }
        let new = other.notes.iter().filter(|note| !self.notes.contains(note));
        self.notes.extend(new.cloned().collect::<Vec<_>>());
    }
}

impl Gpu {
    /// Stated links to GPUs and switches replace all such links, and likewise those to the CPU.
    fn correct(&mut self, stated: Gpu) {
        self.arch = stated.arch.or(self.arch.take());
        // Some clouds' files link each GPU to itself, which says nothing of the true links.
        let mut links = stated.links;
        links.retain(|link| link.to != LinkEnd::Gpu(self.bus_id.clone()));
        let to_cpu = |link: &GpuLink| link.to == LinkEnd::Cpu;
        self.links.retain(|link| !links.iter().any(|it| to_cpu(it) == to_cpu(link)));
        self.links.extend(links);
    }
}

/// What one rank tells the others of where it runs.
#[derive(Clone, Copy, Debug)]
pub struct Member<'a> {
    /// Equal for the ranks of one host, and for no others.
    pub host: &'a str,
    /// The bus id of the rank's GPU.
    pub gpu: &'a str,
    pub inventory: &'a Inventory,
}

/// The topology of a job whose ranks these are, in order, and the notes of each of its hosts. It
/// has only the GPUs that the ranks use. Every rank that has the same members gets the same.
pub fn pool(members: &[Member<'_>]) -> Result<(Topology, Vec<Vec<String>>), String> {
    let mut nodes = BTreeMap::new();
    let mut inventories = Vec::<Inventory>::new();
    let mut places = Vec::new();
    for member in members {
        let node = *nodes.entry(member.host).or_insert_with(|| {
            inventories.push(Inventory::default());
            inventories.len() - 1
        });
        let pooled = &mut inventories[node];
        pooled.extend(member.inventory);
        let bus_id = bus_id(member.gpu).unwrap_or_else(|| member.gpu.into());
        let place = pooled.gpus.iter().position(|gpu| gpu.bus_id == bus_id).unwrap_or_else(|| {
            let neighbours = members.iter().filter(|it| it.host == member.host);
            let seen = neighbours.flat_map(|it| &it.inventory.gpus).find(|it| it.bus_id == bus_id);
            if seen.is_none() {
                pooled
                    .notes
                    .push(format!("assumed only PCIe for {bus_id}, which no rank detected"));
            }
            let gpu = seen.cloned().unwrap_or(Gpu { bus_id, ..Gpu::default() });
            pooled.gpus.push(Gpu { ranks: Vec::new(), ..gpu });
            pooled.gpus.len() - 1
        });
        places.push((node, place));
    }
    // The ranks have found each other, so there is a network, even where no NIC shows.
    for pooled in inventories.iter_mut().filter(|it| nodes.len() > 1 && it.nics.is_empty()) {
        pooled.notes.push("assumed a NIC, since no rank detected one".into());
        pooled.nics.push(super::Nic { name: "nic".into(), adapter: None, gbit_per_s: None });
    }
    let hosts = inventories.iter().map(Inventory::host).collect::<Result<Vec<_>, _>>()?;
    let topology = cluster::join(&hosts.iter().collect::<Vec<_>>())?;
    let graph = &topology.graph;
    let first_gpu = |node| topology.gpus.partition_point(|&gpu| graph[gpu].node < Some(node));
    let gpus: Vec<_> = places.into_iter().map(|(node, place)| first_gpu(node) + place).collect();
    Ok((topology.with_ranks_on(gpus), hosts.into_iter().map(|host| host.notes).collect()))
}
