//! `msccl select`.

use crate::failure::{Failure, Outcome};
use crate::topology::{self, Machine};
use crate::{output, progress, size};
use msccl_compiler::{CollectiveKind, Form, Placement, Protocol, Rank};
use msccl_cost::paths_at_level;
use msccl_selection::{Explanation, Fabric, Reach, Selector, Settings, Verdict};
use msccl_topology::{PeerLevel, Topology};
use serde_json::{Value, json};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  msccl select allreduce --topology dgx1 --bytes 64M
  MSCCL_XML_FILES=my.xml msccl select allreduce --ranks 8 --bytes 1M --in-place")]
pub struct Args {
    collective: CollectiveKind,
    /// How many ranks [default: all of the topology's]
    #[arg(long, value_name = "N")]
    ranks: Option<usize>,
    /// The size of a rank's larger buffer
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    bytes: u64,
    /// Input and output share memory
    #[arg(long)]
    in_place: bool,
    /// The root of a broadcast, reduce, gather or scatter
    #[arg(long, value_name = "RANK", default_value_t = 0)]
    root: u16,
    #[command(flatten)]
    fabric: FabricArgs,
    /// LL, LL128 or Simple, whatever NCCL_PROTO says
    #[arg(long)]
    protocol: Option<Protocol>,
    /// written, staged or direct, whatever MSCCL_OPTIMIZE says
    #[arg(long)]
    form: Option<Form>,
    /// Print the choice and the reasons as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The machine (by default MSCCL_TOPOLOGY, or one host of H100s)")]
struct FabricArgs {
    #[arg(long, value_name = "T", help = topology::HELP)]
    #[arg(conflicts_with_all = ["nodes", "shared_gpu", "cpu"])]
    topology: Option<String>,
    /// Equal hosts that share the ranks
    #[arg(long, value_name = "N", default_value_t = 1)]
    nodes: usize,
    /// All ranks of a host share one GPU
    #[arg(long)]
    shared_gpu: bool,
    /// The ranks run on the CPU back end
    #[arg(long, conflicts_with = "shared_gpu")]
    cpu: bool,
    /// The ranks cannot reach each other's buffers
    #[arg(long)]
    no_direct: bool,
    /// The links do not deliver a cache line whole
    #[arg(long)]
    no_ll128: bool,
}

impl FabricArgs {
    /// The fabric, and the topology if one is named.
    fn resolve(&self, ranks: Option<usize>) -> Outcome<(Fabric, Option<Topology>)> {
        let is_described = self.nodes != 1 || self.shared_gpu || self.cpu;
        let machine = match &self.topology {
            Some(name) => Some(Machine::find(name)?),
            None if is_described
                || std::env::var_os(topology::OVERRIDE).is_none_or(|it| it.is_empty()) =>
            {
                None
            }
            None => Some(Machine::here()?),
        };
        let Some(machine) = machine else {
            let ranks = ranks.ok_or(Failure::Usage("give --ranks or --topology".into()))?;
            return Ok((self.to_fabric(ranks), None));
        };
        let topology = machine.holding(ranks.unwrap_or(1)).map_err(Failure::Usage)?;
        let fabric = Fabric::on(&topology, ranks.unwrap_or(topology.ranks()));
        let (direct, ll128) = (fabric.direct && !self.no_direct, fabric.ll128 && !self.no_ll128);
        let blocks = if fabric.cpu {
            fabric.blocks
        } else {
            Fabric::shared_gpu(fabric.ranks_per_gpu).blocks
        };
        Ok((Fabric { direct, ll128, blocks, ..fabric }, Some(topology)))
    }

    fn to_fabric(&self, ranks: usize) -> Fabric {
        let host = match self {
            FabricArgs { cpu: true, .. } => Fabric::cpu,
            FabricArgs { shared_gpu: true, .. } => Fabric::shared_gpu,
            _ => Fabric::new,
        }(ranks / self.nodes.max(1));
        let (direct, ll128) = (!self.no_direct, host.ll128 && !self.no_ll128);
        Fabric { ranks, nodes: self.nodes, direct, ll128, ..host }
    }
}

pub fn run(args: &Args) -> Outcome {
    let settings = Settings::from_env()?.with_protocol(args.protocol).with_form(args.form);
    let placement = if args.in_place { Placement::InPlace } else { Placement::OutOfPlace };
    let (kind, bytes) = (args.collective, args.bytes);
    let (fabric, topology) = args.fabric.resolve(args.ranks)?;
    let level = PeerLevel::from_vars(|name| std::env::var(name).ok()).unwrap_or_else(|problem| {
        output::note(format_args!("warning: {problem}"));
        None
    });
    let selector = progress::during(kind.name(), |bar| {
        bar.set_message("loading schedules");
        match topology {
            Some(topology) => {
                let ranks = fabric.ranks.min(topology.ranks());
                let paths = paths_at_level(&topology, ranks, level.unwrap_or_default());
                Selector::along(&settings, fabric, topology, paths)
            }
            None => Selector::new(&settings, fabric),
        }
    })?;
    selector.warnings().iter().for_each(|line| output::note(format_args!("warning: {line}")));
    selector.notes().iter().for_each(|note| output::note(format_args!("note: {note}")));
    let Explanation { chosen, others, warning } = progress::during(kind.name(), |bar| {
        bar.set_message("comparing candidates");
        selector.explain(kind, Rank(args.root), placement, bytes, Reach::Expected)
    })?;
    warning.iter().for_each(|line| output::note(format_args!("warning: {line}")));
    if args.json {
        let mut report = to_json(&chosen, bytes);
        report["others"] = others.iter().map(|other| to_json(other, bytes)).collect();
        return output::json(&report);
    }
    let heading = ["ALGORITHM", "SOURCE", "FORM", "PROTOCOL", "TIME (us)", "WHY NOT"];
    let mut rows = vec![heading.map(String::from).to_vec()];
    rows.extend(others.iter().map(|other| row(other, bytes)));
    let [algorithm, source, form, protocol, time, reason] = &row(&chosen, bytes)[..] else {
        unreachable!("a row has a cell for each heading")
    };
    output::to_stdout(|out| {
        writeln!(out, "{algorithm} ({source}), {form}, {protocol}, predicted {time} us")?;
        writeln!(out, "because {reason}\n")?;
        output::table(out, &rows)
    })
}

fn row(verdict: &Verdict, bytes: u64) -> Vec<String> {
    let Verdict { algorithm, source, candidate, reason } = verdict.clone();
    let [form, protocol, time] = candidate.map_or(["-"; 3].map(String::from), |it| {
        [it.form().to_string(), it.protocol.to_string(), format!("{:.1}", it.predicted_us(bytes))]
    });
    vec![algorithm, source, form, protocol, time, reason]
}

fn to_json(verdict: &Verdict, bytes: u64) -> Value {
    let candidate = verdict.candidate.as_ref();
    json!({
        "algorithm": verdict.algorithm,
        "source": verdict.source,
        "form": candidate.map(|it| it.form().name()),
        "protocol": candidate.map(|it| it.protocol.name()),
        "time_us": candidate.map(|it| it.predicted_us(bytes)),
        "extrapolated": candidate.map(|it| it.is_extrapolated()),
        "reason": verdict.reason,
    })
}
