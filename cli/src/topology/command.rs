//! `msccl topology`.

use super::{HELP, Machine, THIS_MACHINE};
use crate::failure::{Failure, Outcome};
use crate::output;
use msccl_topology::inventory::Inventory;
use msccl_topology::{Kind, PartId, Path, PathKind, Topology};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::PathBuf;

/// The matrix has at most this many GPUs, and as many NICs.
const SHOWN: usize = 64;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  msccl topology
  msccl topology -o this_machine.toml
  msccl topology dgx1 --json")]
pub struct Args {
    /// The machine to show, in place of MSCCL_TOPOLOGY's or else this one
    #[arg(value_name = "T", long_help = HELP)]
    topology: Option<String>,
    /// Write it as a TOML description, in place of the matrix
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Print its parts, links and paths as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Outcome {
    let machine = match args.topology.as_deref() {
        Some(name) => Machine::find(name)?,
        None if args.output.is_some() => Machine::here()?,
        None => match Machine::here_if_it_has_gpus()? {
            Ok(machine) => machine,
            Err(inventory) => return report_without_gpus(&inventory, args.json),
        },
    };
    let topology = machine.whole().map_err(Failure::Usage)?;
    if let Some(path) = &args.output {
        output::to_file(path, |out| machine.host.write_toml(machine.nodes, out))?;
    }
    if args.json {
        output::json(&to_json(&machine, &topology))
    } else if args.output.is_none() {
        output::to_stdout(|out| print(&machine.name, &topology, out))
    } else {
        Ok(())
    }
}

fn report_without_gpus(inventory: &Inventory, json: bool) -> Outcome {
    let nics = &inventory.nics;
    if json {
        let parts = nics.iter().map(|nic| json!({"name": nic.name, "kind": Kind::Nic, "node": 0}));
        return output::json(&json!({
            "name": THIS_MACHINE, "nodes": 1, "gpus": 0, "nics": nics.len(), "ranks": 0,
            "parts": parts.collect::<Value>(), "links": [], "paths": [], "notes": inventory.notes,
        }));
    }
    output::to_stdout(|out| {
        writeln!(out, "{THIS_MACHINE}: no GPU, {}", counted(nics.len(), "NIC"))?;
        nics.iter().try_for_each(|nic| match nic.gbit_per_s {
            Some(rate) => writeln!(out, "{}  {rate} Gb/s", nic.name),
            None => writeln!(out, "{}  states no rate", nic.name),
        })
    })
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn parts(topology: &Topology, kind: Kind) -> impl Iterator<Item = PartId> {
    let graph = topology.graph();
    graph.node_indices().filter(move |&part| graph[part].kind == kind)
}

/// The paths from the first host's GPUs to its GPUs and NICs.
struct Matrix {
    columns: Vec<PartId>,
    /// There is no path from a GPU to itself, nor to a NIC that it cannot reach.
    rows: Vec<(PartId, Vec<Option<Path>>)>,
    /// Whether the host has more GPUs or NICs than these.
    is_cut: bool,
}

impl Matrix {
    fn of(topology: &Topology) -> Self {
        let graph = topology.graph();
        let first = |kind| parts(topology, kind).filter(|&part| graph[part].node == Some(0));
        let kinds = [Kind::Gpu, Kind::Nic];
        let columns: Vec<_> = kinds.into_iter().flat_map(|it| first(it).take(SHOWN)).collect();
        let row = |gpu| {
            let routes = topology.routes_from(gpu);
            let route = |&end: &PartId| match graph[end].kind {
                Kind::Gpu => (end != gpu).then(|| routes.to(end)),
                _ => routes.within_host(end),
            };
            (gpu, columns.iter().map(|end| Some(topology.path(&route(end)?))).collect())
        };
        let rows = first(Kind::Gpu).take(SHOWN).map(row).collect();
        Matrix { columns, rows, is_cut: kinds.into_iter().any(|it| first(it).count() > SHOWN) }
    }
}

/// Up to two decimals, without the zeros at their end.
fn rate(gb_per_s: f64) -> String {
    let rounded = (gb_per_s * 100.0).round() / 100.0;
    if rounded > 0.0 { rounded.to_string() } else { gb_per_s.to_string() }
}

fn print(name: &str, topology: &Topology, out: &mut dyn Write) -> io::Result<()> {
    let (graph, nodes) = (topology.graph(), topology.nodes());
    let each = |kind, noun| counted(parts(topology, kind).count() / nodes, noun);
    let hosts = if nodes > 1 { format!("{nodes} nodes, each with ") } else { String::new() };
    write!(out, "{name}: {hosts}{}, {}", each(Kind::Gpu, "GPU"), each(Kind::Nic, "NIC"))?;
    if topology.ranks_per_gpu() > 1 {
        write!(out, ", {} ranks a GPU", topology.ranks_per_gpu())?;
    }
    writeln!(out, "\n")?;

    let Matrix { columns, rows, is_cut } = Matrix::of(topology);
    let name = |part: PartId| graph[part].name.trim_start_matches("node0/").to_owned();
    let heading = [String::new()].into_iter().chain(columns.iter().copied().map(name));
    let mut table = vec![heading.chain(["network".into()]).collect::<Vec<_>>()];
    let cell = |path: &Option<Path>| match path {
        Some(path) => format!("{} {}", path.kind.name_and_meaning().0, rate(path.gb_per_s)),
        None => "-".into(),
    };
    for (gpu, paths) in &rows {
        let uplink = topology.uplink(*gpu);
        let network = uplink.last().map_or("-".into(), |&port| {
            format!("{} {}", name(topology.ends(port).0), rate(topology.path(uplink).gb_per_s))
        });
        table.push(
            [name(*gpu)].into_iter().chain(paths.iter().map(cell)).chain([network]).collect(),
        );
    }
    output::table(out, &table)?;

    writeln!(
        out,
        "\nRates are GB/s each way. `network` is the GPU's nearest NIC, and the rate out through it."
    )?;
    if is_cut {
        writeln!(out, "Only the first {SHOWN} GPUs and NICs are shown.")?;
    }
    let kinds: BTreeSet<_> =
        rows.iter().flat_map(|row| &row.1).flatten().map(|it| it.kind).collect();
    for (kind, meaning) in kinds.into_iter().map(PathKind::name_and_meaning) {
        writeln!(out, "{kind}  {meaning}")?;
    }
    let facts =
        |&part: &PartId| [name(part), graph[part].hardware.facts().collect::<Vec<_>>().join(", ")];
    let mut facts: Vec<_> = columns.iter().map(facts).filter(|row| !row[1].is_empty()).collect();
    let mut leaves = parts(topology, Kind::Network).skip(1).peekable();
    if let Some(link) = leaves.peek().and_then(|&leaf| graph.edges(leaf).next()) {
        let (leaves, rate) = (leaves.count(), rate(link.weight().gb_per_s));
        facts.push([
            "network".into(),
            format!("{leaves} leaf switches, the first with {rate} GB/s to the spine"),
        ]);
    }
    if !facts.is_empty() {
        writeln!(out)?;
    }
    output::table(out, &facts)
}

fn to_json(machine: &Machine, topology: &Topology) -> Value {
    let graph = topology.graph();
    let name = |part: PartId| &graph[part].name;
    let all_parts = graph.node_weights().map(|part| {
        let mut entry = json!(part.hardware);
        (entry["name"], entry["kind"], entry["node"]) =
            (json!(part.name), json!(part.kind), json!(part.node));
        entry
    });
    let links = graph.edge_indices().filter(|&link| link < topology.reverse(link)).map(|link| {
        let ((from, to), link) = (topology.ends(link), graph[link]);
        json!({
            "between": [name(from), name(to)],
            "gb_per_s": link.gb_per_s, "latency_us": link.latency_us, "message_us": link.message_us,
        })
    });
    let Matrix { columns, rows, .. } = Matrix::of(topology);
    let paths = rows.iter().flat_map(|(from, paths)| {
        columns.iter().zip(paths).filter_map(|(&to, path)| {
            let Path { kind, gb_per_s, latency_us } = (*path)?;
            Some(json!({
                "from": name(*from), "to": name(to), "kind": kind.name_and_meaning().0,
                "gb_per_s": gb_per_s, "latency_us": latency_us,
            }))
        })
    });
    json!({
        "name": machine.name,
        "nodes": topology.nodes(),
        "gpus": topology.gpus().len(),
        "nics": parts(topology, Kind::Nic).count(),
        "ranks": topology.ranks(),
        "parts": all_parts.collect::<Value>(),
        "links": links.collect::<Value>(),
        "paths": paths.collect::<Value>(),
        "notes": machine.host.notes(),
    })
}
