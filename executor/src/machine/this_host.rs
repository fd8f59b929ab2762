//! What this process detects of its own host.

use super::{Whereabouts, Wishes};
use crate::log::Log;
use crate::{Backend, Device};
use msccl_base::fork::PerProcess;
use msccl_base::lock;
use msccl_detect::{Detector, RdmaPort};
use msccl_devices::{DeviceInfo, DeviceInternals};
use msccl_topology::inventory::{Gpu, Inventory, bus_id};
use msccl_topology::{PartId, PathKind, PeerLevel, Topology};
use msccl_transport::ucx::Devices;
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};

/// By default nothing is known.
#[derive(Default)]
pub(crate) struct ThisHost {
    pub(super) inventory: Inventory,
    digest: Option<u64>,
    /// With all of the host's GPUs, whichever the communicator has.
    topology: Option<Topology>,
    has_amd_cpu: bool,
}

/// It sees the GPUs that CUDA_VISIBLE_DEVICES and its like hide, since peers may have those.
fn detector(wishes: &Wishes) -> Detector {
    Detector { variables: wishes.for_detection.clone(), ..Detector::of_this_process() }
}

/// As UCX has it.
fn name_of(port: &RdmaPort) -> String {
    format!("{}:{}", port.device, port.number)
}

impl ThisHost {
    /// A process detects once. The CPU back end has no use for it.
    pub fn detect(device: &Device, wishes: &Wishes, log: &Log) -> Arc<ThisHost> {
        type Found = BTreeMap<BTreeMap<String, String>, Arc<ThisHost>>;
        static FOUND: PerProcess<Mutex<Found>> = PerProcess::new();
        if device.backend() == Backend::Cpu {
            return Arc::default();
        }
        let mut found = lock(FOUND.get());
        let host = found.entry(wishes.for_detection.clone());
        let host = host.or_insert_with(|| Arc::new(Self::of(&detector(wishes))));
        let is_warning = |note: &&String| {
            note.starts_with("ignored NCCL_TOPO_FILE")
                || (note.starts_with("found no NVLink domain") && !wishes.shuns_nvlink_domains)
        };
        host.inventory.notes.iter().filter(is_warning).for_each(|it| log.unhonoured(it));
        Arc::clone(host)
    }

    fn of(detector: &Detector) -> ThisHost {
        let (inventory, mut hasher) = (detector.detect(), DefaultHasher::new());
        format!("{inventory:?}").hash(&mut hasher);
        ThisHost {
            digest: Some(hasher.finish()),
            topology: inventory.host().and_then(|it| it.cluster(Some(1))).ok(),
            has_amd_cpu: detector.has_amd_cpu(),
            inventory,
        }
    }

    fn number_of(&self, device: &DeviceInfo) -> Option<usize> {
        let bus_id = bus_id(&device.identity)?;
        self.inventory.gpus.iter().position(|gpu| gpu.bus_id == bus_id)
    }

    fn part_of(&self, device: &DeviceInfo) -> Option<(&Topology, PartId)> {
        let topology = self.topology.as_ref()?;
        Some((topology, topology.gpus()[self.number_of(device)?]))
    }

    pub fn whereabouts(&self, device: &DeviceInfo) -> Whereabouts {
        Whereabouts {
            bus_id: bus_id(&device.identity).unwrap_or_else(|| device.identity.clone()),
            place: self.number_of(device).map(|it| (it, self.inventory.gpus.len())),
            inventory: self.digest,
        }
    }

    /// The NVLink domain that the device is in, unless the variables rule its use out.
    pub fn nvlink_domain(&self, device: &DeviceInfo, wishes: &Wishes) -> Option<String> {
        let gpu = &self.inventory.gpus[self.number_of(device)?];
        let is_usable = device.backend == Backend::Cuda && !wishes.shuns_nvlink_domains;
        gpu.nvlink_domain.clone().filter(|_| is_usable)
    }

    pub fn has_detected(&self, device: &DeviceInfo) -> bool {
        self.part_of(device).is_some()
    }

    /// Whether NVML has said that the one GPU cannot reach the other.
    pub fn denies_access(&self, from: &DeviceInfo, to: &DeviceInfo) -> bool {
        let gpu = |device| -> Option<&Gpu> { Some(&self.inventory.gpus[self.number_of(device)?]) };
        gpu(from)
            .zip(gpu(to))
            .is_some_and(|(from, to)| from.without_peer_access.contains(&to.bus_id))
    }

    pub fn has_nvlink(&self, from: &DeviceInfo, to: &DeviceInfo) -> bool {
        let ends = self.part_of(from).zip(self.part_of(to));
        from.backend == Backend::Cuda
            && ends.is_some_and(|((topology, from), (_, to))| {
                topology.path(&topology.routes_from(from).to(to)).kind == PathKind::Nvl
            })
    }

    /// NCCL's and RCCL's own, for a communicator with so many GPUs on this host.
    pub fn default_peer_level(&self, backend: Backend, gpus: usize) -> PeerLevel {
        match self.has_amd_cpu && (backend == Backend::Hip || gpus <= 2) {
            true => PeerLevel::UpTo(PathKind::Sys),
            false => PeerLevel::default(),
        }
    }

    /// The ports through which a rank on this device reaches other hosts.
    pub fn network_devices(&self, device: &Device, wishes: &Wishes, log: &Log) -> Devices {
        let usable = detector(wishes).rdma_ports();
        if let Some(wish) = wishes.for_detection.get("NCCL_IB_HCA").filter(|_| usable.is_empty()) {
            log.unhonoured(format_args!(
                "NCCL_IB_HCA=`{wish}` leaves no active port, so TCP is used"
            ));
        }
        let Wishes { gid_index, traffic_class, .. } = *wishes;
        let has_separate_rails = wishes.gpu_direct.rdma.has_separate_rails;
        let rdma_rails = usable.iter().filter(|_| has_separate_rails).map(name_of).collect();
        let rdma_ports = self.nearest(device.driver().info(), usable);
        Devices { rdma_ports, rdma_rails, gid_index, traffic_class, own_address: None }
    }

    /// The way from the device to the farthest port by which its data leaves or comes, if that is known.
    pub fn distance_to(
        &self,
        device: &DeviceInfo,
        devices: &Devices,
        wishes: &Wishes,
    ) -> Option<PathKind> {
        let (topology, gpu) = self.part_of(device)?;
        let is_used = |port: &RdmaPort| {
            devices.rdma_ports.iter().chain(&devices.rdma_rails).any(|it| *it == name_of(port))
        };
        let graph = topology.graph();
        let nic_of = |port: RdmaPort| graph.node_indices().find(|&it| graph[it].name == port.nic);
        let nics = detector(wishes).rdma_ports().into_iter().filter(is_used).map(nic_of);
        topology.distance_to_nics(gpu, nics.collect::<Option<Vec<_>>>()?)
    }

    /// All of `usable`, where none is known to be nearer than the others.
    fn nearest(&self, device: &DeviceInfo, mut usable: Vec<RdmaPort>) -> Vec<String> {
        let own = self.part_of(device).map_or(Vec::new(), |(topology, gpu)| {
            topology.nics_of(gpu).into_iter().map(|nic| &topology.graph()[nic].name).collect()
        });
        if usable.iter().any(|it| own.contains(&&it.nic)) {
            usable.retain(|it| own.contains(&&it.nic));
        }
        usable.iter().map(name_of).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_has_the_ports_that_are_nearest_it_and_the_cpu_has_all() {
        let cpu = |node: usize| {
            let net = |k| {
                let n = 2 * node + k;
                format!(
                    r#"<pci busid="0000:2{n}:00.0" class="0x020700"><nic>
                    <net name="mlx5_{n}" dev="{n}" speed="200000"/></nic></pci>"#
                )
            };
            let gpu = format!(r#"<gpu dev="{node}" sm="90" rank="{node}"/>"#);
            let gpu = format!(r#"<pci busid="0000:1{node}:00.0" class="0x030200">{gpu}</pci>"#);
            format!(r#"<cpu numaid="{node}">{gpu}{}{}</cpu>"#, net(0), net(1))
        };
        let xml = format!(r#"<system version="1">{}{}</system>"#, cpu(0), cpu(1));
        let inventory = Inventory::from_nccl_xml(&xml).unwrap();
        let topology = Some(inventory.host().unwrap().cluster(None).unwrap());
        let host = ThisHost { inventory, topology, ..ThisHost::default() };
        let ports_of = |identity: &str| {
            let port = |n| {
                let name = format!("mlx5_{n}");
                RdmaPort { nic: name.clone(), device: name, number: "1".into() }
            };
            let (name, identity) = (String::new(), identity.into());
            let device = DeviceInfo { backend: Backend::Cuda, ordinal: 0, name, identity };
            host.nearest(&device, (0..4).map(port).collect())
        };
        assert_eq!(ports_of("0000:11:00.0"), ["mlx5_2:1", "mlx5_3:1"]);
        assert_eq!(ports_of("").len(), 4);
    }
}
