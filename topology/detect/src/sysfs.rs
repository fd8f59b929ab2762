//! The PCI tree, as the kernel shows it.

use msccl_topology::inventory::{PCI_IDS, Parent, PciDevice, bus_id, hexadecimal, leading_number};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

const AMD: u32 = 0x1002;

/// The folder at which sysfs is mounted.
pub struct Sysfs(pub PathBuf);

/// An attribute's text, which is empty if it cannot be read.
pub fn attribute(folder: &Path, name: &str) -> String {
    std::fs::read_to_string(folder.join(name)).unwrap_or_default().trim().to_owned()
}

/// The names and paths in a folder, with `mlx5_2` before `mlx5_10`.
pub fn entries(folder: &Path) -> Vec<(String, PathBuf)> {
    let found = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut found: Vec<_> =
        found.map(|it| (it.file_name().to_string_lossy().into_owned(), it.path())).collect();
    found.sort_by_cached_key(|(name, _): &(String, _)| {
        let stem = name.trim_end_matches(|it: char| it.is_ascii_digit());
        (stem.to_owned(), name.len(), name.clone())
    });
    found
}

/// The bus id of the PCI device whose folder this is.
pub fn bus_id_at(folder: &Path) -> Option<String> {
    bus_id(folder.file_name()?.to_str()?)
}

impl Sysfs {
    /// A device's true folder, which lies within those of the bridges above it.
    pub fn folder(&self, bus_id: &str) -> Option<PathBuf> {
        self.0.join("bus/pci/devices").join(bus_id).canonicalize().ok()
    }

    pub fn class(&self, bus_id: &str) -> Option<u32> {
        hexadecimal(&attribute(&self.folder(bus_id)?, "class"))
    }

    /// The bus id and the vendor of each GPU, whether or not this process may use it.
    pub fn gpus_on_bus(&self) -> Vec<(String, u32)> {
        let gpu = |(bus_id, folder): (String, PathBuf)| {
            let vendor = hexadecimal(&attribute(&folder, "vendor"))?;
            ([crate::NVIDIA, AMD].contains(&vendor) && device(&folder).has_gpu_class())
                .then_some((bus_id, vendor))
        };
        entries(&self.0.join("bus/pci/devices")).into_iter().filter_map(gpu).collect()
    }

    pub fn add_with_switches(&self, bus_id: &str, tree: &mut BTreeMap<String, PciDevice>) {
        let Some(folder) = self.folder(bus_id) else { return };
        for folder in std::iter::successors(Some(&*folder), |folder| switch_above(folder)) {
            tree.extend(bus_id_at(folder).map(|bus_id| (bus_id, device(folder))));
        }
    }
}

/// The port at the other end of a device's link, unless the device is part of a CPU.
fn port_above(folder: &Path) -> Option<&Path> {
    folder.parent().filter(|port| bus_id_at(port).is_some())
}

/// A switch shows as two bridges, its upstream port and then a downstream port. A port with no
/// bridge above it belongs to a CPU.
fn switch_above(folder: &Path) -> Option<&Path> {
    port_above(port_above(folder)?)
}

fn device(folder: &Path) -> PciDevice {
    // An idle GPU slows its link down, so this takes the most that both ends can do.
    let of_link = |name| {
        let ends = [folder].into_iter().chain(port_above(folder));
        ends.filter_map(|end| leading_number(&attribute(end, name))).reduce(f64::min)
    };
    let cpu = || Parent::Cpu(attribute(folder, "numa_node").parse().unwrap_or(-1));
    // A width that the kernel does not know reads as 255.
    let lanes = of_link("max_link_width").filter(|&lanes| lanes <= 32.0);
    PciDevice {
        parent: switch_above(folder).and_then(bus_id_at).map_or_else(cpu, Parent::Pci),
        gt_per_s: of_link("max_link_speed"),
        lanes,
        class: hexadecimal(&attribute(folder, "class")),
        ids: PCI_IDS.map(|name| hexadecimal(&attribute(folder, name))),
    }
}
