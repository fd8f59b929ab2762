//! Finds this host's GPUs, NICs and links.
//!
//! NVIDIA's GPUs come from NVML, which is loaded at run time, and AMD's from the sysfs tree of their
//! driver. The PCI tree, NUMA and the NICs come from sysfs. Detection never fails: what it cannot
//! learn is missing from the [`Inventory`], whose notes say why.

mod kfd;
mod nics;
#[allow(unsafe_code)]
mod nvml;
mod sysfs;
mod visible;

pub use nics::RdmaPort;

use msccl_topology::abridge;
use msccl_topology::inventory::Inventory;
use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};
use sysfs::Sysfs;

const NVIDIA: u32 = 0x10de;
/// Where NVIDIA's daemon for virtual machines puts a correction, which NCCL reads by default.
const DEFAULT_CORRECTION: &str = "var/run/nvidia-topologyd/virtualTopology.xml";
const CORRECTION_BYTES: u64 = 1 << 24;

/// Where detection looks.
#[derive(Clone, Debug)]
pub struct Detector {
    /// The folder that holds `sys`, `proc` and `var`.
    pub root: PathBuf,
    /// The name or the path of NVML's library.
    pub nvml: PathBuf,
    pub variables: BTreeMap<String, String>,
}

impl Detector {
    pub fn of_this_process() -> Self {
        let variables = msccl_base::variables::all();
        Detector { root: "/".into(), nvml: "libnvidia-ml.so.1".into(), variables }
    }

    /// The GPUs that this process may use, in the order in which its driver numbers them.
    pub fn detect(&self) -> Inventory {
        let sysfs = Sysfs(self.root.join("sys"));
        let mut inventory = Inventory::default();
        let notes = &mut inventory.notes;
        let on_bus = sysfs.gpus_on_bus();
        let nvidia = nvml::gpus(&self.nvml, &sysfs, notes).unwrap_or_else(|problem| {
            let present = on_bus.iter().filter(|(_, vendor)| *vendor == NVIDIA);
            let present = abridge(present.map(|it| it.0.clone()), ", ");
            notes.push(match &*present {
                "" => format!("found no NVIDIA GPU, since {problem}"),
                _ => format!("ignored NVIDIA's GPUs at {present}, since {problem}"),
            });
            Vec::new()
        });
        let amd = kfd::gpus(&sysfs, notes);
        inventory.gpus = if amd.is_empty() || !nvidia.is_empty() {
            if !amd.is_empty() {
                notes.push("ignored AMD's GPUs, since NVIDIA's are here too".into());
            }
            visible::to_cuda(nvidia, &self.variables, notes)
        } else {
            notes.retain(|note| !note.starts_with("found no NVIDIA GPU"));
            visible::to_hip(amd, &self.variables, notes)
        };
        let domains: BTreeSet<_> = inventory.gpus.iter().flat_map(|it| &it.nvlink_domain).collect();
        notes.extend(domains.into_iter().map(|domain| {
            format!(
                "GPUs here are in the NVLink domain {domain}, whose other hosts only a job finds"
            )
        }));
        inventory.nics = nics::find(&sysfs, &self.variables, notes);
        inventory.lacks_rdma = self.rdma_ports().is_empty();
        // A GPU that only the driver of another rank shows still gets its place in the tree.
        let gpus =
            inventory.gpus.iter().map(|gpu| &gpu.bus_id).chain(on_bus.iter().map(|it| &it.0));
        for bus_id in gpus.chain(inventory.nics.iter().filter_map(nics::bus_id_of)) {
            sysfs.add_with_switches(bus_id, &mut inventory.pci);
        }
        self.correct(&mut inventory);
        inventory
    }

    /// The active ports that NCCL_IB_HCA and NCCL_IB_DISABLE allow.
    pub fn rdma_ports(&self) -> Vec<RdmaPort> {
        nics::usable_ports(&Sysfs(self.root.join("sys")), &self.variables)
    }

    /// NCCL and RCCL trust peer access through AMD's CPUs more than through others.
    pub fn has_amd_cpu(&self) -> bool {
        let mut start = String::new();
        let file = std::fs::File::open(self.root.join("proc/cpuinfo"));
        file.and_then(|it| it.take(256).read_to_string(&mut start)).is_ok()
            && start.contains("AuthenticAMD")
    }

    /// The file is NCCL's setting, so a faulty one is passed over and stops nothing.
    fn correct(&self, inventory: &mut Inventory) {
        let named = self.variables.get("NCCL_TOPO_FILE").filter(|path| !path.is_empty());
        let default = Some(self.root.join(DEFAULT_CORRECTION)).filter(|path| path.exists());
        let Some(path) = named.map(PathBuf::from).or(default) else { return };
        let setting = if named.is_some() { "NCCL_TOPO_FILE" } else { "NCCL's default topology" };
        let file = format!("{setting} `{}`", path.display());
        match read(&path).and_then(|text| Inventory::from_nccl_xml(&text)) {
            Ok(correction) => {
                inventory.notes.push(format!("corrected by {file}"));
                inventory.correct(correction);
            }
            Err(problem) => inventory.notes.push(format!("ignored {file}: {problem}")),
        }
    }
}

fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(CORRECTION_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| cause.to_string())?;
    if bytes.len() as u64 > CORRECTION_BYTES {
        return Err(format!("it is past the limit of {CORRECTION_BYTES} bytes"));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
