//! Times the wiring, its check, the encoding of one rank and the simulator, on hosts of eight H100s.

use msccl_algorithms::{LoadOptions, load};
use msccl_compiler::{Form, Placement, Protocol, Rank, optimize};
use msccl_cost::{Host, SimulateOptions, simulate, wire_on};
use msccl_wiring::check;
use std::error::Error;
use std::sync::Arc;

const CASES: [(&str, usize, &[Placement]); 5] = [
    ("allreduce_hierarchical", 1024, &Placement::ALL),
    ("alltoall_two_step", 1024, &[Placement::OutOfPlace]),
    ("broadcast_tree", 256, &Placement::ALL),
    ("broadcast_tree", 1024, &Placement::ALL),
    ("broadcast_tree", 4096, &Placement::ALL),
];

/// Prints the CPU seconds that this thread spends on `work`.
fn timed<T>(work: impl FnOnce() -> T) -> Result<T, Box<dyn Error>> {
    let nanoseconds = || -> Result<f64, Box<dyn Error>> {
        let text = std::fs::read_to_string("/proc/thread-self/schedstat")?;
        Ok(text.split(' ').next().unwrap_or_default().parse()?)
    };
    let (start, result) = (nanoseconds()?, work());
    print!(" {:.2} |", (nanoseconds()? - start) / 1e9);
    Ok(result)
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("| Schedule | Ranks | Messages | Wire | Check | Encode | Simulate |");
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for (name, ranks, placements) in CASES {
        let topology = Host::h100s(8, 1).cluster(Some(ranks / 8))?;
        let options = LoadOptions {
            ranks: Some(ranks),
            nodes: Some(topology.nodes()),
            placement: Some(Placement::OutOfPlace),
            ..LoadOptions::default()
        };
        let staged =
            optimize(&load(name, &options)?.schedule.proofs()[0], Form::Staged, placements);
        let variant = Arc::new(staged.map_err(|faults| faults[0].to_string())?);
        let messages = wire_on(&variant, Protocol::Simple, &topology).messages.len();
        print!("| `{name}` | {ranks} | {messages} |");
        let wired = timed(|| wire_on(&variant, Protocol::Simple, &topology))?;
        let checked = timed(|| check(wired))??;
        timed(|| checked.encode(Rank(1)))?;
        let options = SimulateOptions { bytes: 1 << 20, ..SimulateOptions::default() };
        timed(|| simulate(checked.wired(), &topology, options))?;
        println!();
    }
    Ok(())
}
