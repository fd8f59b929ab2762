//! What is known of one host's hardware, before it becomes a graph.
//!
//! Detection, NCCL's XML and `nvidia-smi`'s matrix all give an [`Inventory`]. It holds only what its source stated, so one
//! can correct or complete another. Whatever is still missing is assumed last, in
//! [`Inventory::host`], which says so in the host's notes.

mod build;
mod combine;
mod rates;
pub(crate) mod smi;
pub(crate) mod trays;
mod xml;

pub use combine::{Member, pool};

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// A host as one process, or one file, sees it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inventory {
    /// GPUs, NICs and the switches above them, by bus id. A switch goes by its upstream port.
    pub pci: BTreeMap<String, PciDevice>,
    /// In the order of their ranks.
    pub gpus: Vec<Gpu>,
    pub nics: Vec<Nic>,
    /// Whether it is known that none of those is an RDMA port.
    pub lacks_rdma: bool,
    /// What was assumed or ignored so far, each as a sentence for the user.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Parent {
    /// A NUMA node, or -1 where the system names none.
    Cpu(i32),
    /// A bus id.
    Pci(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PciDevice {
    pub parent: Parent,
    /// The speed and the width of the link to the parent.
    pub gt_per_s: Option<f64>,
    pub lanes: Option<f64>,
    pub class: Option<u32>,
    /// The values of [`PCI_IDS`].
    pub ids: [Option<u32>; 4],
}

/// The names that both sysfs and NCCL's XML give to a device's ids.
pub const PCI_IDS: [&str; 4] = ["vendor", "device", "subsystem_vendor", "subsystem_device"];

impl PciDevice {
    /// Whether it is a display controller or an accelerator.
    pub fn has_gpu_class(&self) -> bool {
        matches!(self.class.map(|class| class >> 16), Some(0x03 | 0x12))
    }

    fn has_nic_class(&self) -> bool {
        self.class.is_some_and(|class| class >> 16 == 0x02)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub bus_id: String,
    /// Other names by which the links of GPUs that cannot see this one may know it.
    pub aliases: Vec<String>,
    /// Such as `NVIDIA H100 80GB HBM3`.
    pub model: Option<String>,
    /// Such as `sm_90` or `gfx942`.
    pub arch: Option<String>,
    /// The ranks that a file puts on it. Detection knows of none.
    pub ranks: Vec<u64>,
    pub links: Vec<GpuLink>,
    /// The bus ids of the GPUs whose memory it is known not to reach.
    pub without_peer_access: Vec<String>,
    /// NVML's cluster UUID and clique. It is the same for GPUs of different hosts that NVLink joins.
    pub nvlink_domain: Option<String>,
}

/// NVLink, xGMI or chip-to-chip links, as the GPU at one end tells of them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuLink {
    pub to: LinkEnd,
    pub count: f64,
    /// The rate of each. Where it is not stated, it follows from the GPU's architecture.
    pub gb_per_s: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum LinkEnd {
    /// A bus id or an alias.
    Gpu(String),
    NvSwitch,
    /// The CPU that the GPU's PCIe link leads to.
    Cpu,
}

impl LinkEnd {
    /// The end of an NVLink that leads to a PCI device of this class.
    pub fn of_class(class: Option<u32>, bus_id: String) -> Self {
        match class {
            Some(0x06_8000) => LinkEnd::NvSwitch,
            // The bridge through which a POWER CPU takes NVLinks.
            Some(0x06_8001) => LinkEnd::Cpu,
            _ => LinkEnd::Gpu(bus_id),
        }
    }
}

/// One port of a network adapter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Nic {
    pub name: String,
    /// The adapter's own PCI device, or a CPU for a virtual adapter. With none, it is at the CPU
    /// of the first GPU.
    pub adapter: Option<Parent>,
    pub gbit_per_s: Option<f64>,
}

/// A PCI address as sysfs spells it. NVML's has a longer domain, and capitals.
pub fn bus_id(text: &str) -> Option<String> {
    let (rest, function) = text.trim().split_once('.')?;
    let fields = rest.split(':').chain([function]).map(|it| u32::from_str_radix(it, 16).ok());
    let [domain, bus, device, function] = fields.collect::<Option<Vec<_>>>()?[..] else {
        return None;
    };
    Some(format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}"))
}

/// The positive number that a value such as `16.0 GT/s PCIe` starts with. Sysfs and NCCL write 0,
/// -1 or words where they know none.
pub fn leading_number(text: &str) -> Option<f64> {
    let number = text.split_whitespace().next()?.parse().ok()?;
    (1.0..1e9).contains(&number).then_some(number)
}

/// A number such as `0x10de`.
pub fn hexadecimal(text: &str) -> Option<u32> {
    u32::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok()
}
