//! A machine's GPUs and NICs, and the paths between them, as `msccl topology` shows them.

use super::{Hardware, Machine, THIS_MACHINE};
use crate::{Error, Result};
use msccl_topology::inventory::Inventory;
use msccl_topology::{Kind, PartId, Path, PathKind, Topology};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::fmt;

/// The matrix has at most this many GPUs, and as many NICs.
const SHOWN: usize = 64;

/// A machine's GPUs and NICs and the paths between them, as `msccl topology` shows them. `Display` gives
/// the matrix of paths, and `Serialize` all parts, links and paths.
pub struct Description(Described);

enum Described {
    Machine {
        name: String,
        topology: Box<Topology>,
        notes: Vec<String>,
    },
    /// A machine without a GPU has no topology, only what else was detected.
    WithoutGpus(Inventory),
}

impl Machine {
    /// Describes the machine's parts, and works out the paths between them.
    pub fn describe(&self) -> Result<Description> {
        let (name, notes) = (self.name.clone(), self.host_notes().to_vec());
        Ok(Description(Described::Machine { name, topology: Box::new(self.whole()?), notes }))
    }

    /// Writes the machine as a TOML description that [`Machine::find`] reads.
    pub fn to_toml(&self) -> Result<String> {
        let Hardware::Described { host, nodes, .. } = &self.hardware else {
            return Err(Error::Usage(
                "an assumed machine has no size until a call gives one".into(),
            ));
        };
        let mut text = Vec::new();
        host.write_toml(*nodes, &mut text).map_err(|error| Error::Failed(error.to_string()))?;
        Ok(String::from_utf8_lossy(&text).into_owned())
    }
}

impl Description {
    /// Describes [`Machine::here`], or only this machine's NICs if it has no GPU.
    pub fn here() -> Result<Description> {
        match Machine::here_if_it_has_gpus()? {
            Ok(machine) => machine.describe(),
            Err(inventory) => Ok(Description(Described::WithoutGpus(inventory))),
        }
    }

    /// As [`Machine::notes`].
    pub fn notes(&self) -> Vec<String> {
        match &self.0 {
            Described::Machine { name, notes, .. } => super::notes_of(name, notes),
            Described::WithoutGpus(inventory) => super::notes_of(THIS_MACHINE, &inventory.notes),
        }
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nics = match &self.0 {
            Described::Machine { name, topology, .. } => return print(name, topology, f),
            Described::WithoutGpus(inventory) => &inventory.nics,
        };
        writeln!(f, "{THIS_MACHINE}: no GPU, {}", counted(nics.len(), "NIC"))?;
        nics.iter().try_for_each(|nic| match nic.gbit_per_s {
            Some(rate) => writeln!(f, "{}  {rate} Gb/s", nic.name),
            None => writeln!(f, "{}  states no rate", nic.name),
        })
    }
}

impl Serialize for Description {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let Inventory { nics, notes, .. } = match &self.0 {
            Described::Machine { name, topology, notes } => {
                return to_json(name, topology, notes).serialize(to);
            }
            Described::WithoutGpus(inventory) => inventory,
        };
        let parts = nics.iter().map(|nic| json!({"name": nic.name, "kind": Kind::Nic, "node": 0}));
        let description = json!({
            "name": THIS_MACHINE, "nodes": 1, "gpus": 0, "nics": nics.len(), "ranks": 0,
            "parts": parts.collect::<Value>(), "links": [], "paths": [], "notes": notes,
        });
        description.serialize(to)
    }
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

fn print(name: &str, topology: &Topology, out: &mut fmt::Formatter<'_>) -> fmt::Result {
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
    out.write_str(&crate::table::table(&table))?;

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
    let domains = topology.nvlink_domain_sizes();
    if !domains.is_empty() {
        let sizes = msccl_topology::abridge(domains.iter().map(usize::to_string), ", ");
        facts.push([
            "NVLink".into(),
            format!("{} of {sizes} nodes", counted(domains.len(), "domain")),
        ]);
    }
    if !facts.is_empty() {
        writeln!(out)?;
    }
    out.write_str(&crate::table::table(&facts))
}

fn to_json(machine_name: &str, topology: &Topology, notes: &[String]) -> Value {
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
        "name": machine_name,
        "nodes": topology.nodes(),
        "nvlink_domains": topology.nvlink_domain_sizes(),
        "gpus": topology.gpus().len(),
        "nics": parts(topology, Kind::Nic).count(),
        "ranks": topology.ranks(),
        "parts": all_parts.collect::<Value>(),
        "links": links.collect::<Value>(),
        "paths": paths.collect::<Value>(),
        "notes": notes,
    })
}
