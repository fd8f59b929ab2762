//! Made-up machines: a sysfs tree in a folder, and a stand-in NVML built for it.

use msccl_detect::Detector;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

pub const GPU_CLASS: &str = "0x030200";
/// NVML's numbers for the far end of a link.
pub const TO_GPU: u8 = 0;
pub const TO_SWITCH: u8 = 2;

/// A GPU as NVML tells of it.
#[derive(Clone, Default)]
pub struct Gpu {
    pub bus: u8,
    pub sm: u32,
    pub denied: bool,
    pub peer_access: bool,
    pub c2c_links: u32,
    /// Each link's far bus, if that is not hidden; what is there; and whether the link is up.
    pub links: Vec<(Option<u8>, u8, bool)>,
}

pub struct Machine {
    root: TempDir,
    pub gpus: Vec<Gpu>,
    pub old_driver: bool,
    pub init_status: u32,
}

impl Machine {
    pub fn new() -> Self {
        Machine {
            root: TempDir::new().unwrap(),
            gpus: Vec::new(),
            old_driver: false,
            init_status: 0,
        }
    }

    pub fn write(&self, path: impl AsRef<Path>, text: &str) -> PathBuf {
        let path = self.root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, format!("{text}\n")).unwrap();
        path
    }

    fn link(&self, path: &str, target: &Path) {
        let path = self.root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        if !path.exists() {
            std::os::unix::fs::symlink(target, path).unwrap();
        }
    }

    /// Adds a device of this class and of PCIe 5, under bridges of PCIe `gt_per_s`. `buses` goes
    /// from the CPU's port down to the device.
    pub fn plug(&self, node: i32, buses: &[u8], class: &str, gt_per_s: u32) -> PathBuf {
        let mut folder = self.root.path().join(format!("sys/devices/pci0000:{:02x}", buses[0]));
        for (depth, bus) in buses.iter().enumerate() {
            let (bus_id, is_leaf) = (format!("0000:{bus:02x}:00.0"), depth + 1 == buses.len());
            folder.push(&bus_id);
            for (name, value) in [
                ("class", if is_leaf { class } else { "0x060400" }),
                ("vendor", if is_leaf && class == GPU_CLASS { "0x10de" } else { "0x10b5" }),
                ("numa_node", &node.to_string()),
                ("max_link_speed", &format!("{}.0 GT/s PCIe", if is_leaf { 32 } else { gt_per_s })),
                ("current_link_speed", "2.5 GT/s PCIe"),
                ("max_link_width", "16"),
            ] {
                self.write(folder.join(name), value);
            }
            self.link(&format!("sys/bus/pci/devices/{bus_id}"), &folder);
        }
        folder
    }

    pub fn add_gpu(&mut self, node: i32, buses: &[u8], gt_per_s: u32, sm: u32) {
        self.plug(node, buses, GPU_CLASS, gt_per_s);
        self.gpus.push(Gpu {
            bus: buses[buses.len() - 1],
            sm,
            peer_access: true,
            ..Gpu::default()
        });
    }

    pub fn join(&mut self, one: usize, other: usize, links: usize) {
        for (near, far) in [(one, other), (other, one)] {
            let link = (Some(self.gpus[far].bus), TO_GPU, true);
            self.gpus[near].links.extend(vec![link; links]);
        }
    }

    pub fn add_rdma(&self, name: &str, adapter: &Path, state: &str, rate: &str) {
        self.write(format!("sys/class/infiniband/{name}/ports/1/state"), state);
        self.write(format!("sys/class/infiniband/{name}/ports/1/rate"), rate);
        self.link(&format!("sys/class/infiniband/{name}/device"), adapter);
    }

    pub fn add_interface(&self, name: &str, adapter: Option<&Path>, state: &str, mbit_per_s: i32) {
        self.write(format!("sys/class/net/{name}/operstate"), state);
        self.write(format!("sys/class/net/{name}/speed"), &mbit_per_s.to_string());
        adapter.iter().for_each(|it| self.link(&format!("sys/class/net/{name}/device"), it));
    }

    /// A detector for the machine as it now is. It finds no NVML if there are no NVIDIA GPUs.
    pub fn detector(&self, variables: &[(&str, &str)]) -> Detector {
        let folder = TempDir::new_in(self.root.path()).unwrap().keep();
        let nvml = folder.join("libnvidia-ml.so.1");
        if !self.gpus.is_empty() {
            std::fs::write(folder.join("machine.h"), self.header()).unwrap();
            let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/detection/nvml.c");
            let mut compiler = Command::new("cc");
            compiler.args(["-shared", "-fPIC", "-I"]).arg(&folder).arg(source).arg("-o").arg(&nvml);
            assert!(compiler.status().unwrap().success());
        }
        let variables = variables.iter().map(|it| (it.0.into(), it.1.into())).collect();
        Detector { root: self.root.path().into(), nvml, variables }
    }

    fn header(&self) -> String {
        let bus_id = |bus: Option<u8>| {
            bus.map_or("FFFFFFFF:FFFF:FF".into(), |it| format!("00000000:{it:02X}:00.0"))
        };
        let gpu = |Gpu { bus, sm, denied, peer_access, c2c_links, links }: &Gpu| {
            let link = |&(bus, kind, up): &_| format!("{{{:?}, {kind}, {up}}}, ", bus_id(bus));
            let (bus_id, links) = (bus_id(Some(*bus)), links.iter().map(link).collect::<String>());
            format!(
                "{{\"Stand-in {sm}\", {bus_id:?}, {sm}, {denied}, {peer_access}, {c2c_links}, {{{links}}}}},\n"
            )
        };
        format!(
            "#include <stdbool.h>\n{}#define COUNT {}\n#define INIT_STATUS {}\nstatic const Gpu gpus[] = {{\n{}}};\n",
            if self.old_driver { "#define OLD_DRIVER\n" } else { "" },
            self.gpus.len(),
            self.init_status,
            self.gpus.iter().map(gpu).collect::<String>()
        )
    }
}
