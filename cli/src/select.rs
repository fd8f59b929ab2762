//! `msccl select`.

use crate::failure::{Failure, Outcome};
use crate::{machine, output};
use msccl::{Call, CollectiveKind, Form, Machine, Processors, Protocol, size};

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
    machine: MachineArgs,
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
struct MachineArgs {
    #[arg(long, value_name = "T", help = machine::HELP)]
    #[arg(conflicts_with_all = ["nodes", "shared_gpu", "cpu"])]
    topology: Option<String>,
    #[command(flatten)]
    group: machine::GroupArgs,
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

impl MachineArgs {
    fn resolve(&self, ranks: Option<usize>) -> Outcome<Machine> {
        let named = match &self.topology {
            Some(name) => Some(Machine::find(name)?),
            None if self.nodes != 1 || self.shared_gpu || self.cpu => None,
            None => Machine::named_by_environment()?,
        };
        if named.is_none() && ranks.is_none() {
            return Err(Failure::Usage("give --ranks or --topology".into()));
        }
        let processors = match self {
            MachineArgs { cpu: true, .. } => Processors::Cpu,
            MachineArgs { shared_gpu: true, .. } => Processors::SharedGpu,
            _ => Processors::Gpus,
        };
        let machine =
            named.map_or_else(|| Machine::assumed(processors, self.nodes), machine::announced);
        let machine = self.group.of(machine)?;
        let machine = if self.no_direct { machine.without_direct() } else { machine };
        Ok(if self.no_ll128 { machine.without_ll128() } else { machine })
    }
}

pub fn run(args: &Args) -> Outcome {
    let call = Call::rooted(args.collective, args.ranks, args.root);
    let call = call.in_place(args.in_place).form(args.form).protocol(args.protocol);
    let machine = args.machine.resolve(args.ranks)?;
    let selection = machine::select(&machine, args.collective.name(), &call)?;
    output::remarks("note", selection.notes());
    output::report(&selection.explain(args.bytes)?, args.json)
}
