//! `msccl view`.

use crate::failure::{Failure, Outcome};
use crate::input::{self, ScheduleArgs};
use crate::simulate::RunArgs;
use crate::{machine, output, progress};
use msccl::{Call, DEFAULT_VIEW_BYTES, Machine, Page, Trace, size};
use std::path::{Path, PathBuf};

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
    #[arg(long, value_name = "T", long_help = machine::HELP)]
    topology: Option<String>,
    /// The size of a rank's larger buffer
    #[arg(long, value_name = "SIZE", default_value_t = DEFAULT_VIEW_BYTES, value_parser = size::parse)]
    bytes: u64,
    #[command(flatten)]
    run: RunArgs,
    /// Lay a trace of `msccl run` beside the prediction, in the trace's size, form and protocol
    #[arg(long, value_name = "TRACE.json")]
    #[arg(conflicts_with_all = ["bytes", "form", "no_optimize", "in_place", "protocol"])]
    trace: Option<PathBuf>,
}

pub fn run(args: &Args) -> Outcome {
    let named = args.topology.as_deref().map(machine::find).transpose()?;
    let page = match &args.trace {
        Some(path) => args.traced(path, named),
        None => args.predicted(named),
    };
    match page {
        Err(Failure::Rejected(rejection)) => {
            output::diagnostics(&rejection.diagnostics());
            args.write(&rejection.view())?;
            Err(Failure::Reported(1))
        }
        page => args.write(&page?),
    }
}

impl Args {
    /// A named machine sizes the schedule, as in `simulate`. Otherwise the schedule sizes the machine.
    fn predicted(&self, named: Option<Machine>) -> Outcome<Page> {
        let ScheduleArgs { file, options } = &self.schedule;
        let call = match (input::collective_named(file), &named) {
            (Some(kind), _) => options.collective_call(kind)?,
            (None, Some(machine)) => {
                Call::of(&options.load(file, |source| source.load_on(machine))?)
            }
            (None, None) => Call::of(&self.schedule.load_for(None)?),
        };
        let machine = named.map_or_else(|| Machine::default_for(call.ranks().unwrap_or(1)), Ok)?;
        let selection = machine::select(&machine, file, &self.run.apply(call))?;
        self.draw(|| selection.view(self.bytes))
    }

    fn traced(&self, path: &Path, named: Option<Machine>) -> Outcome<Page> {
        output::protect(path);
        let (trace, ScheduleArgs { file, options }) = (Trace::read(path)?, &self.schedule);
        let file =
            input::collective_named(file).map_or(Ok(&**file), |it| trace.algorithm_for(it))?;
        let schedule = options.load(file, |source| Ok(trace.fit(source.load()?)))?;
        let machine = named.map_or_else(|| trace.machine(), Ok)?;
        self.draw(|| trace.view(&schedule, &machine))
    }

    fn draw(&self, draw: impl FnOnce() -> msccl::Result<Page>) -> Outcome<Page> {
        progress::during(&self.schedule.file, |bar| {
            bar.set_message("simulating");
            Ok(draw()?)
        })
    }

    fn write(&self, page: &Page) -> Outcome {
        match &self.output {
            Some(path) => output::to_file(path, |out| write!(out, "{page}")),
            None => output::to_stdout(|out| write!(out, "{page}")),
        }
    }
}
