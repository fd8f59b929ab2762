//! Turns an inventory into a host, and notes what that had to assume.

use super::{Gpu, Inventory, LinkEnd, Nic, Parent, PciDevice, rates};
use crate::host::NETWORK;
use crate::{GPU_LIMIT, Hardware, Host, Kind, Link, Transport, abridge};
use std::collections::{BTreeMap, BTreeSet};

const CPU_LIMIT: usize = 256;
/// Stands in for a device that the inventory's PCI tree lacks.
const UNPLACED: PciDevice =
    PciDevice { parent: Parent::Cpu(-1), gt_per_s: None, lanes: None, class: None, ids: [None; 4] };

impl Inventory {
    /// The host with these GPUs, these NICs, and the switches and CPUs above them.
    pub fn host(&self) -> Result<Host, String> {
        if self.gpus.is_empty() || self.gpus.len().max(self.nics.len()) > GPU_LIMIT {
            return Err(format!("a host has 1 to {GPU_LIMIT} GPUs, and at most as many NICs"));
        }
        let arch = self.gpus[0].arch.as_deref();
        let preset = arch.and_then(rates::preset_of);
        let like = Host::preset(preset.unwrap_or("dgx-h100"), 0).expect("these presets exist");
        let host = Host { ranks_per_gpu: self.ranks_per_gpu()?, ..Host::new(like.device) };
        let mut builder = Builder {
            inventory: self,
            host,
            switches: BTreeMap::new(),
            cpus: BTreeMap::new(),
            remarks: BTreeMap::new(),
        };
        builder.add_devices()?;
        builder.link_gpus()?;
        builder.link_cpus()?;
        let Builder { mut host, remarks, cpus, .. } = builder;
        host.notes.clone_from(&self.notes);
        let note = |(remark, names)| format!("{remark}: {}", abridge(names, ", "));
        host.notes.extend(remarks.into_iter().map(note));
        if preset.is_none() {
            host.device.set_best_transport(Transport::Rdma);
            let arch = arch.unwrap_or("GPUs of an unknown kind");
            host.notes.push(format!("assumed an H100's memory and costs for {arch}"));
        } else if self.gpus.iter().any(|gpu| gpu.arch.as_deref() != arch) {
            host.notes.push("the GPUs differ: assumed the memory and costs of gpu0 for all".into());
        }
        if self.lacks_rdma {
            host.device.set_best_transport(Transport::Tcp);
        }
        let unrated =
            self.gpus.iter().filter(|gpu| gpu.links.iter().any(|it| it.gb_per_s.is_none()));
        let typical = unrated.map(|gpu| format!("{} GB/s", rates::gpu_link_gb_per_s(gpu)));
        let typical = abridge(typical.collect::<BTreeSet<_>>(), " or ");
        if !typical.is_empty() {
            host.notes.push(format!("assumed {typical} for each NVLink or xGMI link"));
        }
        let between_cpus = format!(", and {} GB/s between CPUs", rates::BETWEEN_CPUS.gb_per_s);
        let between_cpus = if cpus.len() > 1 { &*between_cpus } else { "" };
        host.notes.push(format!("assumed typical latencies{between_cpus}"));
        Ok(host)
    }

    /// A host can hold only ranks that fill its GPUs evenly and in order.
    fn ranks_per_gpu(&self) -> Result<usize, String> {
        let each = self.gpus[0].ranks.len();
        let ranks: Vec<_> = self.gpus.iter().flat_map(|gpu| &gpu.ranks).collect();
        if let Some(gpu) = self.gpus.iter().find(|gpu| gpu.ranks.len() != each) {
            let (first, other, its) = (&self.gpus[0].bus_id, &gpu.bus_id, gpu.ranks.len());
            Err(format!(
                "GPUs must have equally many ranks, but {first} has {each} and {other} {its}"
            ))
        } else if let Some(pair) = ranks.windows(2).find(|pair| pair[0] >= pair[1]) {
            Err(format!("rank {} is listed twice, or the ranks of a GPU are not in a row", pair[1]))
        } else {
            Ok(each.max(1))
        }
    }
}

struct Builder<'a> {
    inventory: &'a Inventory,
    host: Host,
    /// The part of each PCIe switch by bus id, and of each CPU by NUMA node.
    switches: BTreeMap<&'a str, usize>,
    cpus: BTreeMap<i32, usize>,
    /// For each thing that was assumed or ignored, the parts that it concerns.
    remarks: BTreeMap<&'static str, Vec<String>>,
}

impl<'a> Builder<'a> {
    fn remark(&mut self, remark: &'static str, name: String) {
        self.remarks.entry(remark).or_default().push(name);
    }

    fn device(&self, bus_id: &str) -> &'a PciDevice {
        self.inventory.pci.get(bus_id).unwrap_or(&UNPLACED)
    }

    /// The GPUs take the places from 1 on, and the NICs those after them.
    fn add_devices(&mut self) -> Result<(), String> {
        let Inventory { gpus, nics, .. } = self.inventory;
        for (index, Gpu { bus_id, model, arch, .. }) in gpus.iter().enumerate() {
            let part = self.host.add(format!("gpu{index}"), Kind::Gpu);
            let (bus_id, model, arch) = (Some(bus_id.clone()), model.clone(), arch.clone());
            self.host.parts[part].hardware = Hardware { bus_id, model, arch };
        }
        let ports: Vec<_> =
            nics.iter().map(|it| self.host.add(it.name.clone(), Kind::Nic)).collect();
        for (part, gpu) in (1..).zip(gpus) {
            // A link of its own to the CPU takes the place of the GPU's PCIe link to it.
            let replaced = matches!(self.device(&gpu.bus_id).parent, Parent::Cpu(_))
                && gpu.links.iter().any(|link| link.to == LinkEnd::Cpu);
            if !replaced {
                self.plug_in(part, &gpu.bus_id);
            }
        }
        // The functions of one PCI device share its link.
        let mut adapters = BTreeMap::<_, Vec<_>>::new();
        for (part, Nic { name, adapter, gbit_per_s }) in ports.into_iter().zip(nics) {
            if gbit_per_s.is_none() {
                self.remark("assumed 100 Gb/s for NICs that state no rate", name.clone());
            }
            let link = rates::to_network(gbit_per_s.unwrap_or(rates::DEFAULT_GBIT_PER_S));
            self.host.connect(part, NETWORK, link);
            let cpu = match adapter {
                Some(Parent::Pci(bus_id)) => {
                    self.host.parts[part].hardware.bus_id = Some(bus_id.clone());
                    let device = super::bus_id(bus_id).and(bus_id.split('.').next());
                    adapters.entry(device.unwrap_or(bus_id)).or_default().push((part, &**bus_id));
                    continue;
                }
                Some(Parent::Cpu(node)) => self.cpu(*node),
                None => self.cpu_above(&gpus[0].bus_id)?,
            };
            self.host.connect(part, cpu, rates::WITHIN_ADAPTER);
        }
        for ports in adapters.into_values() {
            let (mut adapter, bus_id) = ports[0];
            if ports.len() > 1 {
                adapter = self.host.add(bus_id.into(), Kind::Switch);
                ports.iter().for_each(|it| self.host.connect(it.0, adapter, rates::WITHIN_ADAPTER));
            }
            self.plug_in(adapter, bus_id);
        }
        Ok(())
    }

    /// Links a part to its PCI parent, and that to its own, up to a part that exists already.
    fn plug_in(&mut self, mut part: usize, mut bus_id: &'a str) {
        loop {
            let (device, name) = (self.device(bus_id), self.host.parts[part].name.clone());
            if !self.inventory.pci.contains_key(bus_id) {
                self.remark(
                    "assumed a link of PCIe 3 x16 to one CPU for what the PCI tree lacks",
                    name,
                );
            } else if device.gt_per_s.is_none() || device.lanes.is_none() {
                self.remark(
                    "assumed PCIe 3 or 16 lanes, as NCCL does, for links that state none",
                    name,
                );
            }
            let above = match self.parent(device) {
                Parent::Cpu(node) => self.cpu(*node),
                Parent::Pci(switch) if self.switches.contains_key(&**switch) => {
                    self.switches[&**switch]
                }
                Parent::Pci(switch) => {
                    let above = self.host.add(switch.clone(), Kind::Switch);
                    self.switches.insert(switch, above);
                    self.host.connect(part, above, rates::pcie(device));
                    (part, bus_id) = (above, switch);
                    continue;
                }
            };
            return self.host.connect(part, above, rates::pcie(device));
        }
    }

    /// Some of Broadcom's switches show as two levels, and have their full rate between all ports.
    /// NCCL takes the levels for one switch, and so does this.
    fn parent(&self, device: &'a PciDevice) -> &'a Parent {
        let Parent::Pci(lower) = &device.parent else { return &device.parent };
        let lower = self.device(lower);
        let Parent::Pci(upper) = &lower.parent else { return &device.parent };
        let level = |switch: &PciDevice| match switch.ids {
            [Some(0x1000), Some(chip), Some(0x1000), Some(mode)] => Some((chip, mode >> 12)),
            _ => None,
        };
        match [self.device(upper), lower].map(level) {
            [Some((0xc010, 0xa)), Some((0xc010, 0xa))] | [Some((0xc030, 0)), Some((0xc030, 1))] => {
                &lower.parent
            }
            _ => &device.parent,
        }
    }

    fn cpu(&mut self, node: i32) -> usize {
        let name = if node < 0 { "cpu".into() } else { format!("cpu{node}") };
        *self.cpus.entry(node.max(-1)).or_insert_with(|| self.host.add(name, Kind::Cpu))
    }

    fn cpu_above(&mut self, bus_id: &str) -> Result<usize, String> {
        let mut device = self.device(bus_id);
        for _ in 0..=self.inventory.pci.len() {
            match &device.parent {
                Parent::Cpu(node) => return Ok(self.cpu(*node)),
                Parent::Pci(switch) => device = self.device(switch),
            }
        }
        Err(format!("the PCI devices above {bus_id} form a cycle"))
    }

    fn link_gpus(&mut self) -> Result<(), String> {
        let gpus = || (1..).zip(&self.inventory.gpus);
        let names = |gpu: &'a Gpu| gpu.aliases.iter().chain([&gpu.bus_id]);
        let parts: BTreeMap<_, usize> =
            gpus().flat_map(|(part, gpu)| names(gpu).map(move |name| (name, part))).collect();
        // The rate that each GPU states for its links to each other GPU.
        let mut stated = BTreeMap::<_, f64>::new();
        let (mut nvswitch, mut without_access) = (None, BTreeSet::new());
        for (part, gpu) in (1..).zip(&self.inventory.gpus) {
            let name = self.host.parts[part].name.clone();
            let peers = gpu.without_peer_access.iter().filter_map(|it| parts.get(it));
            without_access.extend(peers.map(|&peer| (part.min(peer) - 1, part.max(peer) - 1)));
            let mut unused = 0.0;
            for link in &gpu.links {
                let typical = rates::gpu_link_gb_per_s(gpu);
                let gb_per_s = link.count * link.gb_per_s.unwrap_or(typical);
                let (end, latency_us) = match &link.to {
                    LinkEnd::Cpu => (self.cpu_above(&gpu.bus_id)?, rates::GPU_TO_CPU_LATENCY_US),
                    LinkEnd::NvSwitch => {
                        let add = || self.host.add("nvswitch".into(), Kind::Switch);
                        (*nvswitch.get_or_insert_with(add), rates::GPU_LINK_LATENCY_US / 2.0)
                    }
                    LinkEnd::Gpu(peer) => {
                        match parts.get(peer).filter(|&&peer| peer != part) {
                            Some(&peer) => *stated.entry([part, peer]).or_default() += gb_per_s,
                            None => unused += link.count,
                        }
                        continue;
                    }
                };
                self.host.connect(part, end, Link { gb_per_s, latency_us, message_us: 0.0 });
            }
            if unused > 0.0 {
                let remark = "ignored links that lead to no other GPU of these";
                self.remark(remark, format!("{unused} of {name}"));
            }
        }
        // Either end may tell of a link, or both may.
        for (&[one, other], &gb_per_s) in &stated {
            let back = stated.get(&[other, one]).copied();
            if one < other || back.is_none() {
                let (gb_per_s, latency_us) =
                    (gb_per_s.max(back.unwrap_or(0.0)), rates::GPU_LINK_LATENCY_US);
                self.host.connect(one, other, Link { gb_per_s, latency_us, message_us: 0.0 });
            }
        }
        let has_gpu_links = |gpu: &Gpu| gpu.links.iter().any(|it| it.to != LinkEnd::Cpu);
        for (part, gpu) in gpus() {
            let is_named = stated.keys().any(|ends| ends[1] == part);
            if !has_gpu_links(gpu) && !is_named && (nvswitch.is_some() || !stated.is_empty()) {
                let remark = "found no NVLink or xGMI link on these GPUs, though others have some";
                self.remark(remark, self.host.parts[part].name.clone());
            }
        }
        for (one, other) in without_access {
            let remark = "routes ignore that these GPUs have no peer access";
            self.remark(remark, format!("gpu{one} and gpu{other}"));
        }
        Ok(())
    }

    fn link_cpus(&mut self) -> Result<(), String> {
        if self.cpus.len() > CPU_LIMIT {
            return Err(format!("a host has at most {CPU_LIMIT} CPUs"));
        }
        for (node, &cpu) in &self.cpus {
            for (_, &other) in self.cpus.range(..node) {
                self.host.connect(cpu, other, rates::BETWEEN_CPUS);
            }
        }
        Ok(())
    }
}
