//! The machines that are known by name.

use crate::description::Description;
use crate::{GPU_LIMIT, Host};

/// The hosts that [`Host::preset`] knows. The last two have as many ranks as are asked for.
pub const PRESETS: [&str; 10] = [
    "dgx1",
    "dgx-a100",
    "dgx-h100",
    "dgx-b200",
    "nvl72",
    "mi250",
    "mi300x",
    "pcie",
    "shared-h100",
    "cpu",
];
const DGX_H100: &str = include_str!("presets/dgx-h100.toml");
const CPU: &str = include_str!("presets/cpu.toml");

/// Parts a name such as `dgx1:4` into its host and its count of nodes.
pub fn split_nodes(name: &str) -> (&str, Option<usize>) {
    let split = name.rsplit_once(':').and_then(|(host, it)| Some((host, it.parse().ok()?)));
    split.map_or((name, None), |(host, nodes)| (host, Some(nodes)))
}

impl Host {
    pub fn preset(name: &str, ranks: usize) -> Option<Self> {
        let text = match name {
            "dgx1" => include_str!("presets/dgx1.toml"),
            "dgx-a100" => include_str!("presets/dgx-a100.toml"),
            "dgx-h100" => DGX_H100,
            "dgx-b200" => include_str!("presets/dgx-b200.toml"),
            "nvl72" => include_str!("presets/nvl72.toml"),
            "mi250" => include_str!("presets/mi250.toml"),
            "mi300x" => include_str!("presets/mi300x.toml"),
            "pcie" => include_str!("presets/pcie.toml"),
            "shared-h100" => return Some(Self::h100s(ranks, ranks)),
            "cpu" => return Some(Self::cores(ranks)),
            _ => return None,
        };
        Some(Self::from_toml(text).expect("the tests load every preset"))
    }

    /// A DGX H100 with as many GPUs as these ranks need.
    pub fn h100s(ranks: usize, ranks_per_gpu: usize) -> Self {
        let ranks = ranks.clamp(1, GPU_LIMIT);
        resized(DGX_H100, |it| {
            it.ranks_per_gpu = ranks_per_gpu.clamp(1, ranks);
            it.gpus = ranks.div_ceil(it.ranks_per_gpu);
            it.nics = it.gpus;
        })
    }

    /// A core for each rank of the CPU back end.
    pub fn cores(ranks: usize) -> Self {
        resized(CPU, |it| it.gpus = ranks.clamp(1, GPU_LIMIT))
    }
}

fn resized(preset: &str, resize: impl FnOnce(&mut Description)) -> Host {
    let mut description = Description::parse(preset).expect("the tests load every preset");
    resize(&mut description);
    description.build(preset).expect("a preset's links fit any number of GPUs")
}
