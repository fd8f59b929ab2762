//! Prints the simulator's bus bandwidths for the default choices on hosts of 8 H100s, with GPUDirect and
//! through host memory.

use msccl_compiler::CollectiveKind::{self, *};
use msccl_compiler::{Placement, Rank};
use msccl_cost::Transport;
use msccl_cost::{Host, SimulateOptions, Topology, lower_bounds, simulate, wire_on};
use msccl_selection::{Fabric, Reach, Selector, Settings};
use std::error::Error;

const MIB: u64 = 1 << 20;
const CALLS: [(CollectiveKind, u64); 8] = [
    (AllReduce, 16 * MIB),
    (AllReduce, 128 * MIB),
    (AllReduce, 1024 * MIB),
    (AllGather, 1024 * MIB),
    (ReduceScatter, 1024 * MIB),
    (Broadcast, 1024 * MIB),
    (Reduce, 1024 * MIB),
    (AllToAll, 1024 * MIB),
];

/// The bus bandwidth of each call, with its bound in brackets.
fn cells(topology: &Topology, reach: Reach) -> Result<Vec<String>, Box<dyn Error>> {
    let (ranks, placement) = (topology.ranks(), Placement::OutOfPlace);
    let fabric = Fabric::on(topology, ranks);
    let selector = Selector::on_topology(&Settings::default(), fabric, topology.clone())?;
    let cell = |&(kind, bytes): &(CollectiveKind, u64)| {
        let selection = selector.select(kind, Rank(0), placement)?;
        let chosen = &selection.candidates()[selection.choose(bytes, reach)?];
        let (variant, options) =
            (chosen.variant()?, SimulateOptions { bytes, ..Default::default() });
        let simulation = simulate(&wire_on(&variant, chosen.protocol, topology), topology, options);
        let bounds = lower_bounds(variant.program().shape(), placement, topology, bytes);
        let laps = if kind == AllReduce { 2.0 } else { 1.0 };
        let share = if kind.is_rooted() { 1.0 } else { (ranks - 1) as f64 / ranks as f64 };
        let [reached, bound] = [simulation.time_us, bounds.ok_or("no bound")?.bandwidth_us]
            .map(|time_us| laps * share * bytes as f64 / time_us / 1e3);
        Ok(format!("{reached:.0} ({bound:.0})"))
    };
    CALLS.iter().map(cell).collect()
}

fn main() -> Result<(), Box<dyn Error>> {
    let heads = CALLS.map(|(kind, bytes)| format!("{kind}, {} MiB", bytes / MIB));
    println!("| Path | Hosts | {} |\n|---|--:|{}", heads.join(" | "), "--:|".repeat(CALLS.len()));
    let host = Host::preset("dgx-h100", 0).ok_or("no such preset")?;
    for (path, is_direct, blocks, reach) in [
        ("GPUDirect", true, 16, Reach::Never),
        ("GPUDirect, registered", true, 16, Reach::Expected),
        ("GPUDirect, 32 blocks", true, 32, Reach::Never),
        ("Host memory", false, 16, Reach::Never),
    ] {
        for nodes in [2, 4, 8, 16] {
            let mut topology = host.cluster(Some(nodes))?;
            topology.parameters.job_blocks = Some(blocks);
            let topology = if is_direct { topology.over(Transport::GpuDirect) } else { topology };
            println!("| {path} | {nodes} | {} |", cells(&topology, reach)?.join(" | "));
        }
    }
    Ok(())
}
