//! The rates and latencies that neither detection nor NCCL's XML states.

use super::{Gpu, PciDevice};
use crate::Link;

pub const GPU_LINK_LATENCY_US: f64 = 0.7;
pub const GPU_TO_CPU_LATENCY_US: f64 = 0.5;
pub const BETWEEN_CPUS: Link = Link { gb_per_s: 20.0, latency_us: 0.5, message_us: 0.0 };
/// From an adapter to one of its ports.
pub const WITHIN_ADAPTER: Link = Link { gb_per_s: f64::INFINITY, latency_us: 0.0, message_us: 0.0 };
/// For a port that states no rate, as those of clouds' virtual machines do. NCCL takes 10, but then no other limit
/// would count, and a schedule that sends a whole host's data through one rank would seem as good as any.
pub const DEFAULT_GBIT_PER_S: f64 = 100.0;

/// NCCL too takes a link that states nothing for sixteen lanes of the third generation.
pub fn pcie(device: &PciDevice) -> Link {
    let gt_per_s = device.gt_per_s.unwrap_or(8.0);
    let coding = match gt_per_s {
        ..8.0 => 8.0 / 10.0,
        ..64.0 => 128.0 / 130.0,
        _ => 242.0 / 256.0,
    };
    let gb_per_s = gt_per_s * coding / 8.0 * device.lanes.unwrap_or(16.0);
    Link { gb_per_s, latency_us: 0.25, message_us: 0.0 }
}

pub fn to_network(gbit_per_s: f64) -> Link {
    Link { gb_per_s: gbit_per_s / 8.0, latency_us: 1.5, message_us: 1.0 }
}

/// The fastest standard rate of a port that an adapter's PCIe link can feed.
pub fn fastest_port_gbit_per_s(adapter: &PciDevice) -> f64 {
    let fits = |rate: &f64| *rate <= 8.0 * pcie(adapter).gb_per_s;
    [800.0, 400.0, 200.0, 100.0, 50.0, 25.0].into_iter().find(fits).unwrap_or(10.0)
}

/// The maker's figure for each direction of one NVLink or xGMI link.
pub fn gpu_link_gb_per_s(gpu: &Gpu) -> f64 {
    let arch = gpu.arch.as_deref().unwrap_or_default();
    match arch.strip_prefix("sm_").and_then(|sm| sm.parse().ok()) {
        Some(..70u32) => 20.0,
        Some(86) => 14.0,
        Some(100..) => 50.0,
        None if arch.starts_with("gfx94") || arch.starts_with("gfx95") => 64.0,
        None if arch.starts_with("gfx") => 50.0,
        _ => 25.0,
    }
}

/// The preset whose GPUs have this architecture.
pub fn preset_of(arch: &str) -> Option<&'static str> {
    Some(match arch {
        "sm_70" => "dgx1",
        "sm_80" => "dgx-a100",
        "sm_89" => "pcie",
        "sm_90" => "dgx-h100",
        "sm_100" | "sm_103" => "dgx-b200",
        "gfx90a" => "mi250",
        "gfx940" | "gfx941" | "gfx942" => "mi300x",
        _ => return None,
    })
}
