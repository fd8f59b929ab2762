//! Machines with known optima, which the tests and the benchmark share.

use msccl_cost::Transport;
use msccl_topology::{Host, Topology};

/// The optima are known for the links as their makers state them, and for GPUs whose threads are no limit.
fn as_stated(mut topology: Topology) -> Topology {
    topology.parameters.job_blocks = Some(128);
    topology.at_line_rates().over(Transport::GpuDirect)
}

pub fn described(text: &str) -> Topology {
    Host::from_toml(text)
        .and_then(|host| host.cluster(None))
        .map(as_stated)
        .unwrap_or_else(|it| panic!("{it}\n{text}"))
}

pub fn preset(name: &str, nodes: usize) -> Topology {
    as_stated(Host::preset(name, 8).unwrap().cluster(Some(nodes)).unwrap())
}

/// The DGX-1 without its PCIe.
pub fn dgx1_nvlinks() -> Topology {
    described(
        r#"gpus = 8
        link = [
            { between = ["gpu0 gpu0 gpu1 gpu2 gpu2 gpu4 gpu5 gpu6", "gpu1 gpu4 gpu3 gpu3 gpu6 gpu5 gpu7 gpu7"], gb_per_s = 50, latency_us = 0.7 },
            { between = ["gpu0 gpu0 gpu1 gpu1 gpu3 gpu4 gpu4 gpu5", "gpu2 gpu3 gpu2 gpu5 gpu7 gpu6 gpu7 gpu6"], gb_per_s = 25, latency_us = 0.7 },
        ]"#,
    )
}

/// Links of 25 GB/s. `dead` has the pairs of GPUs whose link is missing.
pub fn torus(sides: &[usize], dead: &[(usize, usize)]) -> Topology {
    let gpus: usize = sides.iter().product();
    let dead = dead.iter().map(|(a, b)| format!("{{ between = [\"gpu{a}\", \"gpu{b}\"] }}"));
    described(&format!(
        "gpus = {gpus}\nlink = [{{ torus = {sides:?}, gb_per_s = 25, latency_us = 0.7 }}]\ndead = [{}]",
        dead.collect::<Vec<_>>().join(", ")
    ))
}

/// From 3 to 12 GPUs: one host with uneven links, the same with a switch, or several hosts.
pub fn random(seed: u64) -> Topology {
    let mut rng = fastrand::Rng::with_seed(seed);
    let nodes = if seed % 3 == 2 { rng.usize(2..=3) } else { 1 };
    let gpus = rng.usize(3..=12 / nodes);
    let mut text = format!(
        "gpus = {gpus}\nnodes = {nodes}\nnics = {gpus}\nswitches = [\"switch\"]\nlink = [\n"
    );
    let mut link = |one: &str, other: &str, rate: u32| {
        text += &format!(
            "{{ between = [\"{one}\", \"{other}\"], gb_per_s = {rate}, latency_us = 0.7 }},\n"
        );
    };
    for gpu in 0..gpus {
        let name = format!("gpu{gpu}");
        let parent = rng.usize(..gpu.max(1));
        for other in 0..gpu {
            if other == parent || rng.u8(..4) == 0 {
                link(&name, &format!("gpu{other}"), [12, 25, 25, 50, 100][rng.usize(..5)]);
            }
        }
        if seed % 3 == 1 && rng.bool() {
            link(&name, "switch", [16, 32, 64][rng.usize(..3)]);
        }
        if nodes > 1 && (gpu == 0 || rng.bool()) {
            link(&name, &format!("nic{gpu}"), 32);
            link(&format!("nic{gpu}"), "network", [12, 25][rng.usize(..2)]);
        }
    }
    described(&(text + "]"))
}
