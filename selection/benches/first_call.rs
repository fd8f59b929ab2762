//! Times what a rank of a large job does before its first call, each time in a process of its own:
//! choosing, as `msccl select` does, and then compiling, checking and encoding what was chosen.

use msccl_compiler::{CollectiveKind, Placement, Rank};
use msccl_selection::{Fabric, Reach, Selector, Settings};
use msccl_wiring::{Crossing, Path, Paths};
use std::error::Error;
use std::process::Command;
use std::time::Instant;

const GPUS: usize = 8;
const KINDS: [&str; 2] = ["allreduce", "alltoall"];
const SIZES: [u64; 3] = [1 << 10, 1 << 20, 1 << 30];

/// Prints the choice, wall seconds, CPU seconds and peak megabytes. Without a rank it only chooses.
fn work(
    kind: CollectiveKind,
    ranks: usize,
    bytes: u64,
    rank: Option<Rank>,
) -> Result<(), Box<dyn Error>> {
    let start = Instant::now();
    let fabric = Fabric { nodes: ranks / GPUS, ..Fabric::new(ranks) };
    let selector = Selector::new(&Settings::from_env()?, fabric)?;
    let selection = selector.select(kind, Rank(0), Placement::OutOfPlace)?;
    let chosen = &selection.candidates()[selection.choose(bytes, Reach::Expected)?];
    if let Some(rank) = rank {
        let hosts = (0..ranks).map(|rank| rank / GPUS);
        let paths = Paths::new(hosts, Path::IDEAL, Path::Network(Crossing::Staged));
        chosen.encode(rank, chosen.protocol, &paths)?;
    }
    let wall = start.elapsed().as_secs_f64();
    // The fields after the command's name, of which the 12th and 13th are hundredths of a second.
    let stat = std::fs::read_to_string("/proc/self/stat")?;
    let times = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11).take(2);
    let cpu = times.map(str::parse::<f64>).sum::<Result<f64, _>>()? / 100.0;
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak = status.split("VmHWM:").nth(1).and_then(|it| it.split_whitespace().next());
    let megabytes = peak.ok_or("no peak memory")?.parse::<f64>()? * 1024.0 / 1e6;
    println!("`{}` | {wall:.2} | {cpu:.2} | {megabytes:.0} |", chosen.name);
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|it| it != "--bench").collect();
    if let [kind, ranks, bytes, rank] = &arguments[..] {
        return work(kind.parse()?, ranks.parse()?, bytes.parse()?, rank.parse().ok().map(Rank));
    }
    let row = |what: &str,
               cache: &tempfile::TempDir,
               kind: &str,
               ranks: usize,
               bytes: u64,
               rank: &str| {
        let mut child = Command::new(std::env::current_exe()?);
        child.args([kind, &ranks.to_string(), &bytes.to_string(), rank]);
        let output = child.env("MSCCL_CACHE_DIR", cache.path().join("msccl")).output()?;
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        print!(
            "| {what} | {kind} | {ranks} | {bytes} | {}",
            String::from_utf8_lossy(&output.stdout)
        );
        std::io::Result::Ok(())
    };
    println!("| Work | Collective | Ranks | Bytes | Choice | Wall (s) | CPU (s) | Peak (MB) |");
    println!("|---|---|--:|--:|---|--:|--:|--:|");
    for kind in KINDS {
        for ranks in [1024, 4096] {
            row("Choose", &tempfile::tempdir()?, kind, ranks, 1 << 20, "none")?;
        }
        for (ranks, bytes) in
            [(8, 1 << 20), (64, 1 << 20)].into_iter().chain(SIZES.map(|it| (1024, it)))
        {
            let cache = tempfile::tempdir()?;
            row("First rank of a host", &cache, kind, ranks, bytes, "0")?;
            row("Another rank", &cache, kind, ranks, bytes, "1")?;
        }
    }
    Ok(())
}
