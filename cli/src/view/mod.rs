//! `msccl view`: one page that shows what a schedule does, or why it was rejected.

mod chart;
mod listing;
mod origins;
mod page;
mod routes;

use crate::failure::{Failure, Outcome};
use crate::input::{self, ScheduleArgs};
use crate::simulate::{RunArgs, collective};
use crate::topology::{self, Machine};
use crate::trace::Recording;
use crate::{output, progress, report, size};
use msccl_algorithms::{LoadError, LoadOptions, Loaded};
use msccl_compiler::{CollectiveKind, Diagnostic, Placement, Protocol, Schedule, Variant};
use msccl_cost::{SimulateOptions, Topology};
use msccl_selection::Reach;
use page::Page;
use std::path::PathBuf;
use std::sync::Arc;

/// The most steps that a page draws.
const STEPS: usize = 250_000;
pub const DEFAULT_BYTES: &str = "1M";
const DEFAULT_NODE: &str = "dgx-h100";
const DEFAULT_NODE_RANKS: usize = 8;

#[derive(clap::Args)]
#[command(mut_arg("file", |it| it.help("A schedule, or a collective whose algorithm is selected")))]
#[command(after_help = "Examples:
  msccl view allreduce_ring -o ring.html
  msccl view alltoall_two_step --topology dgx-a100:8 --bytes 4M --form written -o page.html
  msccl view allreduce_ring --trace ring.json -o ring.html")]
pub struct Args {
    #[command(flatten)]
    schedule: ScheduleArgs,
    /// Write the page to this file, not to standard output
    #[arg(short, long, value_name = "PAGE.html")]
    output: Option<PathBuf>,
    /// The machine to predict for [default: enough dgx-h100 nodes, or that of --trace]
    #[arg(long, value_name = "T", long_help = topology::HELP)]
    topology: Option<String>,
    /// The size of a rank's larger buffer
    #[arg(long, value_name = "SIZE", default_value = DEFAULT_BYTES, value_parser = size::parse)]
    bytes: u64,
    #[command(flatten)]
    run: RunArgs,
    /// Lay a trace of `msccl run` beside the prediction, in the trace's size, form and protocol
    #[arg(long, value_name = "TRACE.json")]
    #[arg(conflicts_with_all = ["bytes", "form", "no_optimize", "in_place", "protocol"])]
    trace: Option<PathBuf>,
}

/// What a page is about.
struct Subject {
    schedule: Arc<Schedule>,
    warnings: Vec<Diagnostic>,
    call: Call,
    machine: Machine,
    topology: Topology,
}

/// The call that a page shows.
struct Call {
    variant: Arc<Variant>,
    placement: Placement,
    protocol: Protocol,
    bytes: u64,
}

pub fn run(args: &Args) -> Outcome {
    let recording = args.trace.as_deref().map(Recording::read).transpose()?;
    let subject = match collective::named(&args.schedule.file) {
        Some(kind) if recording.is_none() => args.selected(kind),
        _ => args.loaded(recording.as_ref()),
    };
    let subject = match subject {
        Err(Failure::Load(LoadError::Rejected(rejection))) => {
            report::show(&rejection.diagnostics, &rejection.sources);
            args.write(&Page::rejected(&args.schedule.file, &rejection))?;
            return Err(Failure::Reported(1));
        }
        other => other?,
    };
    let page = progress::during(&args.schedule.file, |bar| {
        bar.set_message("simulating");
        let Subject { call, topology, .. } = &subject;
        let tiles = recording.as_ref().and_then(Recording::tiles);
        let options = SimulateOptions { bytes: call.bytes, timeline: true, tiles };
        let wired = msccl_cost::wire_on(&call.variant, call.protocol, topology);
        let mut page = Page::proved(&subject.schedule, &subject.warnings, call);
        page.add_prediction(&subject, &wired, &msccl_cost::simulate(&wired, topology, options));
        recording.iter().try_for_each(|recording| page.add_trace(recording))?;
        Outcome::Ok(page)
    })?;
    args.write(&page)
}

impl Args {
    /// What selection would run for a collective.
    fn selected(&self, kind: CollectiveKind) -> Outcome<Subject> {
        let options = &self.schedule.options;
        let ranks = collective::ranks(options)?.unwrap_or(collective::DEFAULT_RANKS);
        let machine = Machine::find(self.topology.as_ref().unwrap_or(&default_machine(ranks)))?;
        let (placement, selection, topology) =
            collective::select(kind, &machine, options, &self.run)?;
        let chosen = &selection.candidates()[selection.choose(self.bytes, Reach::Expected)?];
        let schedule = chosen.schedule()?;
        output::protect_sources(schedule.sources());
        self.check_size(&schedule)?;
        let call = Call {
            variant: chosen.variant()?,
            placement,
            protocol: chosen.protocol,
            bytes: self.bytes,
        };
        Ok(Subject { schedule, warnings: Vec::new(), call, machine, topology })
    }

    fn loaded(&self, recording: Option<&Recording>) -> Outcome<Subject> {
        let (Loaded { schedule, warnings }, machine, topology) = self.load(recording)?;
        report::show(&warnings, schedule.sources());
        self.check_size(&schedule)?;
        let schedule = Arc::new(schedule);
        let call = progress::during(&self.schedule.file, |bar| {
            bar.set_message("optimising");
            self.call(&schedule, &topology, recording)
        })?;
        Ok(Subject { schedule, warnings, call, machine, topology })
    }

    fn check_size(&self, schedule: &Schedule) -> Outcome {
        if schedule.proofs().iter().any(|proof| proof.order().len() > STEPS) {
            let file = &self.schedule.file;
            return Err(Failure::Usage(format!(
                "`{file}` has more than the {STEPS} steps that a page draws; view it on fewer ranks"
            )));
        }
        Ok(())
    }

    /// A named machine sizes the schedule, as in `simulate`. Otherwise the schedule sizes the machine.
    fn load(&self, recording: Option<&Recording>) -> Outcome<(Loaded, Machine, Topology)> {
        let (file, options) = (&self.schedule.file, self.schedule.options.to_options());
        let named = self.topology.as_deref().map(Machine::find).transpose()?;
        let loaded = match (recording, &named) {
            (Some(Recording { call, .. }), _) => {
                let file = if collective::named(file).is_some() { &call.algorithm } else { file };
                load_as_traced(file, &options, call.ranks)?
            }
            (None, Some(machine)) => machine.load(file, &options)?.0,
            (None, None) => input::load(file, &options)?,
        };
        let ranks = loaded.schedule.header().shape.ranks;
        let machine = named.map_or_else(|| Machine::find(&machine_for(ranks, recording)), Ok)?;
        let topology = machine.holding(ranks).map_err(Failure::Usage)?;
        Ok((loaded, machine, topology))
    }

    /// The traced call, or else the one that selection would make.
    fn call(
        &self,
        schedule: &Arc<Schedule>,
        topology: &Topology,
        recording: Option<&Recording>,
    ) -> Outcome<Call> {
        if let Some(recording) = recording {
            let variant = Arc::new(recording.variant_of(schedule, &self.schedule.file)?);
            let traced = &recording.call;
            let (placement, protocol) = (traced.placement(), traced.protocol);
            return Ok(Call { variant, placement, protocol, bytes: traced.bytes });
        }
        let protocol = self.schedule.options.protocol;
        let (placement, selection) = self.run.select(Arc::clone(schedule), protocol, topology)?;
        let chosen = &selection.candidates()[selection.choose(self.bytes, Reach::Expected)?];
        let variant = chosen.variant()?;
        Ok(Call { variant, placement, protocol: chosen.protocol, bytes: self.bytes })
    }

    fn write(&self, page: &Page) -> Outcome {
        match &self.output {
            Some(path) => output::to_file(path, |out| page.write(out)),
            None => output::to_stdout(|out| page.write(out)),
        }
    }
}

/// A launched job sizes the schedule that it runs, so the page must too.
fn load_as_traced(file: &str, options: &LoadOptions, ranks: usize) -> Result<Loaded, LoadError> {
    let own = input::load(file, options)?;
    if own.schedule.header().shape.ranks == ranks {
        return Ok(own);
    }
    Ok(input::load(file, &LoadOptions { ranks: Some(ranks), ..options.clone() }).unwrap_or(own))
}

fn machine_for(ranks: usize, recording: Option<&Recording>) -> String {
    match recording.map(|it| &it.call) {
        Some(call) if call.backend == "cpu" => "cpu".into(),
        Some(call) if call.devices == 1 => "shared-h100".into(),
        _ => default_machine(ranks),
    }
}

/// The machine to predict for when the user names none.
pub fn default_machine(ranks: usize) -> String {
    match ranks.div_ceil(DEFAULT_NODE_RANKS) {
        1 => DEFAULT_NODE.into(),
        nodes => format!("{DEFAULT_NODE}:{nodes}"),
    }
}
