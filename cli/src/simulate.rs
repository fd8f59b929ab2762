//! `msccl simulate`.

pub mod collective;
mod comparison;
mod report;
mod uneven;

use crate::failure::{Failure, Outcome};
use crate::input::LoadArgs;
use crate::topology::{self, Machine};
use crate::{counts, output, progress, size};
use msccl_compiler::{Form, Placement, Protocol, Schedule, Variant};
use msccl_cost::{Bounds, SimulateOptions, Simulation, Topology};
use msccl_selection::{Candidate, Fabric, Reach, Selection, Settings};
use std::sync::Arc;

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
    #[arg(long, value_name = "T", help = topology::HELP)]
    topology: String,
    /// The size of a rank's larger buffer; or several, as 1K,1M; or a range to double through, as 1K..1G
    #[arg(long, value_name = "SIZES", value_parser = parse_sizes, required_unless_present = "counts")]
    bytes: Option<Sizes>,
    #[arg(long, value_name = "FILE|SKEW", help = counts::HELP, conflicts_with_all = ["timeline", "in_place", "form", "no_optimize", "protocol"])]
    counts: Option<String>,
    /// The type whose elements a file of --counts has [default: f32]
    #[arg(long, value_name = "TYPE", requires = "counts")]
    dtype: Option<msccl_executor::DataType>,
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
    pub form: Option<Form>,
    /// Run the schedule as it is written, like --form written
    #[arg(long, conflicts_with = "form")]
    pub no_optimize: bool,
    /// Input and output share memory
    #[arg(long)]
    pub in_place: bool,
}

impl RunArgs {
    fn placement(&self) -> Placement {
        if self.in_place { Placement::InPlace } else { Placement::OutOfPlace }
    }

    fn bound_form(&self) -> Option<Form> {
        self.no_optimize.then_some(Form::Written).or(self.form)
    }

    /// The ways to run `schedule`. One that serves only in-place calls is taken in place.
    pub fn select(
        &self,
        schedule: Arc<Schedule>,
        protocol: Option<Protocol>,
        topology: &Topology,
    ) -> Outcome<(Placement, Selection)> {
        let served = schedule.for_placement(self.placement()).is_some();
        let placement = if served { self.placement() } else { Placement::InPlace };
        let settings = Settings::default().with_form(self.bound_form()).with_protocol(protocol);
        let fabric = Fabric::on(topology, schedule.header().shape.ranks);
        Ok((placement, Selection::on_topology(schedule, placement, &settings, fabric, topology)?))
    }
}

#[derive(Clone)]
pub struct Sizes(pub Vec<u64>);

pub fn parse_sizes(text: &str) -> Result<Sizes, String> {
    let mut sizes = Vec::new();
    for item in text.split(',') {
        let (first, last) = item.split_once("..").or(item.split_once(':')).unwrap_or((item, item));
        let (first, last) = (size::parse(first)?, size::parse(last)?);
        if first > last {
            return Err(format!("the range `{item}` ends before it starts"));
        }
        let doubled = std::iter::successors(Some(first), |size| Some(size.checked_mul(2)?.max(1)));
        sizes.extend(doubled.take_while(|&size| size < last).chain([last]));
    }
    sizes.sort_unstable();
    sizes.dedup();
    Ok(Sizes(sizes))
}

/// A schedule that is ready to be simulated at any size.
pub struct Subject {
    pub file: String,
    /// Whether `file` names a collective, so that the algorithm may change with the size.
    pub is_collective: bool,
    pub topology: Topology,
    pub placement: Placement,
    selection: Selection,
}

/// One simulated call.
pub struct Prediction<'a> {
    pub subject: &'a Subject,
    pub candidate: &'a Candidate,
    pub schedule: Arc<Schedule>,
    pub variant: Arc<Variant>,
    pub bytes: u64,
    pub simulation: Simulation,
    pub bounds: Option<Bounds>,
}

impl Subject {
    /// Warnings go to standard error.
    pub fn load(file: &str, machine: &Machine, options: &LoadArgs, run: &RunArgs) -> Outcome<Self> {
        if let Some(kind) = collective::named(file) {
            let (placement, selection, topology) = collective::select(kind, machine, options, run)?;
            return Ok(Subject {
                file: file.to_owned(),
                is_collective: true,
                topology,
                placement,
                selection,
            });
        }
        let mut load_options = options.to_options();
        load_options.placement = Some(run.placement());
        let (loaded, topology) = machine.load(file, &load_options)?;
        let schedule = Arc::new(loaded.schedule);
        crate::report::show(&loaded.warnings, schedule.sources());
        let (placement, selection) = progress::during(file, |bar| {
            bar.set_message("optimising");
            run.select(schedule, options.protocol, &topology)
        })?;
        Ok(Subject { file: file.to_owned(), is_collective: false, topology, placement, selection })
    }

    /// Simulates the form and protocol that selection would pick at this size.
    pub fn predict(&self, bytes: u64, timeline: bool) -> Outcome<Prediction<'_>> {
        let candidate =
            &self.selection.candidates()[self.selection.choose(bytes, Reach::Expected)?];
        let variant = candidate.variant()?;
        let options = SimulateOptions { bytes, timeline, tiles: None };
        let simulation = progress::during(&self.file, |bar| {
            bar.set_message(format!("simulating {} bytes", size::format(bytes)));
            let wired = msccl_cost::wire_on(&variant, candidate.protocol, &self.topology);
            msccl_cost::simulate(&wired, &self.topology, options)
        });
        let shape = variant.program().shape();
        let bounds = msccl_cost::lower_bounds(shape, self.placement, &self.topology, bytes);
        Ok(Prediction {
            subject: self,
            candidate,
            schedule: candidate.schedule()?,
            variant,
            bytes,
            simulation,
            bounds,
        })
    }
}

pub fn run(args: &Args) -> Outcome {
    let machine = Machine::find(&args.topology)?;
    if let Some(name) = &args.counts {
        return uneven::run(args, name, &machine);
    }
    let load = |file: &String| Subject::load(file, &machine, &args.options, &args.run);
    let subjects = args.files.iter().map(load).collect::<Outcome<Vec<_>>>()?;
    match (&subjects[..], args.bytes.as_ref().map_or(&[][..], |it| &it.0)) {
        ([subject], &[bytes]) => {
            let prediction = subject.predict(bytes, args.timeline)?;
            if args.json {
                output::json(&report::to_json(&prediction, &machine))
            } else {
                output::to_stdout(|out| report::write(out, &prediction, &machine))
            }
        }
        _ if args.timeline => Err(Failure::Usage("--timeline takes one file and one size".into())),
        (subjects, sizes) => comparison::run(subjects, sizes, &machine, args.json),
    }
}
