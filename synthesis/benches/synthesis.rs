//! Prints the two tables of the manual's page: how long synthesis takes, and what it is predicted to
//! gain over the built-ins.

#[allow(dead_code, reason = "the tests use more of the machines")]
#[path = "../tests/synthesis/machines.rs"]
mod machines;

use machines::{preset, torus};
use msccl_compiler::CollectiveKind::{self, *};
use msccl_compiler::{Collective, Placement, Rank, Shape};
use msccl_synthesis::{Choice, Request, synthesise};
use msccl_topology::{Host, Topology, split_nodes};
use std::time::Instant;

const RUNS: usize = 3;
const LARGE: u64 = 1 << 30;
const DAMAGED_TORUS: &str = "gpus = 16
link = [{ torus = [4, 4], gb_per_s = 25, latency_us = 0.7 }]
dead = [{ between = ['gpu0', 'gpu1'] }]";
/// What the kernel counts a process's time in.
const TICKS_PER_SECOND: f64 = 100.0;

/// The user and system time of all threads so far.
fn cpu_seconds() -> f64 {
    let status = std::fs::read_to_string("/proc/self/stat").expect("Linux has this file");
    let (_, fields) = status.rsplit_once(')').expect("the name is in brackets");
    let ticks =
        fields.split_whitespace().skip(11).take(2).map(|it| it.parse::<f64>().expect("a count"));
    ticks.sum::<f64>() / TICKS_PER_SECOND
}

fn choose(topology: &Topology, kind: CollectiveKind, sizes: &[u64]) -> Vec<Choice> {
    let collective = Collective::standard(kind, Rank(0)).expect("a standard collective");
    synthesise(&Request::new(topology, collective), sizes).expect("the machine is connected")
}

/// All that `msccl synth` does but write the file: search, proof, simulation, built-ins and bounds.
fn time(name: &str, topology: &Topology) {
    let mut runs = [(); RUNS].map(|()| {
        let (start, cpu) = (Instant::now(), cpu_seconds());
        let choice = choose(topology, AllGather, &[LARGE]).remove(0);
        let shape =
            Shape { collective: Collective::AllGather, ranks: topology.ranks(), segment_chunks: 1 };
        let bounds = msccl_cost::lower_bounds(&shape, Placement::OutOfPlace, topology, LARGE);
        let share =
            bounds.expect("it has bounds").bandwidth_us / (choice.link_us_per_byte * LARGE as f64);
        [start.elapsed().as_secs_f64(), cpu_seconds() - cpu, 100.0 * share]
    });
    let [wall, cpu, share] = [0, 1, 2].map(|figure| {
        runs.sort_by(|a, b| a[figure].total_cmp(&b[figure]));
        runs[RUNS / 2][figure]
    });
    println!("| {name} | {} | {wall:.2} s | {cpu:.2} s | {share:.1}% |", topology.ranks());
}

fn gains(name: &str, topology: &Topology) {
    let gains = |kind| {
        let calls =
            choose(topology, kind, &[16 << 10, 4 << 20, LARGE]).into_iter().flat_map(|it| it.calls);
        let gains = calls
            .map(|it| it.best_builtin.as_ref().expect("a built-in runs").1 / it.prediction.time_us);
        gains.map(|gain| format!("{gain:.1}")).collect::<Vec<_>>().join(", ")
    };
    let cells = [AllGather, ReduceScatter, AllReduce, AllToAll, Broadcast, Reduce].map(gains);
    println!("| {name} | {} |", cells.join(" | "));
}

fn main() -> Result<(), String> {
    let wanted =
        |table: &str| std::env::args().skip(1).all(|it| it.starts_with('-') || it == table);
    if wanted("times") {
        println!("| Machine | GPUs | Wall time | CPU time | Throughput beside the tightest cut |");
        println!("|---|--:|--:|--:|--:|");
        time("`mi250:2`", &preset("mi250", 2));
        time("`dgx-a100:16`", &preset("dgx-a100", 16));
        time("8 x 8 x 8 torus", &torus(&[8, 8, 8], &[]));
    }
    if wanted("gains") {
        println!(
            "\n| Machine | All-gather | Reduce-scatter | All-reduce | All-to-all | Broadcast | Reduce |"
        );
        println!("|---|---|---|---|---|---|---|");
        // The tests' machines have ideal links, and gains are for those that the runtime gets.
        for name in ["dgx1", "dgx-h100", "dgx-a100:2", "mi250", "mi250:2"] {
            let (host, nodes) = split_nodes(name);
            gains(&format!("`{name}`"), &Host::preset(host, 0).ok_or(host)?.cluster(nodes)?);
        }
        gains("4 x 4 torus, one dead link", &Host::from_toml(DAMAGED_TORUS)?.cluster(None)?);
    }
    Ok(())
}
