//! `msccl simulate`.

use crate::failure::{Failure, Outcome};
use crate::input::{self, LoadArgs};
use crate::{counts, machine, output, progress};
use msccl::{
    Call, CollectiveKind, Comparison, DataType, Form, Machine, Selection, UnevenComparison, size,
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  msccl simulate allreduce_ring --topology dgx-h100:4 --bytes 64M
  msccl simulate allreduce --topology dgx1 --bytes 1K..1G
  msccl simulate alltoall_direct alltoall_two_step --topology dgx-a100:16 --bytes 1K..1G
  msccl simulate alltoall_direct alltoall_two_step --topology dgx-h100:4 --counts hot --bytes 64M")]
pub struct Args {
    /// .msccl sources, MSCCL XML, compiled plans, names of built-ins, or a collective, whose algorithm is selected for each size
    #[arg(required = true, value_name = "FILE")]
    files: Vec<String>,
    #[arg(long, value_name = "T", help = machine::HELP)]
    topology: String,
    #[command(flatten)]
    group: machine::GroupArgs,
    /// The size of a rank's larger buffer; or several, as 1K,1M; or a range to double through, as 1K..1G
    #[arg(long, value_name = "SIZES", value_parser = parse_sizes, required_unless_present = "counts")]
    bytes: Option<Sizes>,
    #[arg(long, value_name = "FILE|SKEW", help = counts::HELP, conflicts_with_all = ["timeline", "in_place", "form", "no_optimize", "protocol"])]
    counts: Option<String>,
    /// The type whose elements a file of --counts has [default: f32]
    #[arg(long, value_name = "TYPE", requires = "counts")]
    dtype: Option<DataType>,
    #[command(flatten)]
    run: RunArgs,
    #[command(flatten)]
    options: LoadArgs,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Add the times of every step and message to the JSON
    #[arg(long, requires = "json")]
    timeline: bool,
}

/// How a schedule is run, which commands that predict share by flattening.
#[derive(clap::Args)]
pub struct RunArgs {
    /// written, staged or direct, in place of the one that the cost model picks
    #[arg(long)]
    form: Option<Form>,
    /// Run the schedule as it is written, like --form written
    #[arg(long, conflicts_with = "form")]
    no_optimize: bool,
    /// Input and output share memory
    #[arg(long)]
    in_place: bool,
}

impl RunArgs {
    pub fn apply(&self, call: Call) -> Call {
        call.in_place(self.in_place).form(self.no_optimize.then_some(Form::Written).or(self.form))
    }
}

/// One argument that holds several sizes.
#[derive(Clone)]
pub struct Sizes(pub Vec<u64>);

pub fn parse_sizes(text: &str) -> Result<Sizes, String> {
    size::parse_list(text).map(Sizes)
}

pub fn run(args: &Args) -> Outcome {
    let machine = args.group.of(machine::find(&args.topology)?)?;
    let traffic = args.counts.as_deref().map(counts::find).transpose()?;
    let rivals = args.files.iter().map(|file| args.select(file, &machine));
    let rivals = rivals.collect::<Outcome<Vec<_>>>()?;
    match (traffic, &rivals[..], args.bytes.as_ref().map_or(&[][..], |it| &it.0)) {
        (Some(traffic), _, sizes) => {
            let dtype = args.dtype.unwrap_or(DataType::F32);
            output::report(
                &simulating(|| UnevenComparison::of(&rivals, &traffic, dtype, sizes))?,
                args.json,
            )
        }
        (None, [only], &[bytes]) => {
            let simulate =
                if args.timeline { Selection::simulate_with_timeline } else { Selection::simulate };
            output::report(&simulating(|| simulate(only, bytes))?, args.json)
        }
        _ if args.timeline => Err(Failure::Usage("--timeline takes one file and one size".into())),
        (None, _, sizes) => {
            output::report(&simulating(|| Comparison::of(&rivals, sizes))?, args.json)
        }
    }
}

impl Args {
    fn select(&self, file: &str, machine: &Machine) -> Outcome<Selection> {
        let is_uneven = self.counts.is_some() && counts::names_all_to_all(file);
        let kind = is_uneven.then_some(CollectiveKind::AllToAll).or(input::collective_named(file));
        let call = match kind {
            Some(kind) if is_uneven => Call::uneven(self.options.collective_call(kind)?.ranks()),
            Some(kind) => self.options.collective_call(kind)?,
            None => Call::of(&self.options.load(file, |source| source.load_on(machine))?),
        };
        machine::select(machine, file, &self.run.apply(call))
    }
}

fn simulating<T>(work: impl FnOnce() -> T) -> T {
    progress::during("msccl", |bar| {
        bar.set_message("simulating");
        work()
    })
}
