//! One page that shows what a schedule does, or why it was rejected.

mod chart;
mod contents;
mod listing;
mod origins;
mod routes;

use crate::selection::Launch;
use crate::{Error, Machine, Rejection, Result, Schedule, Selection, Trace};
use contents::Contents;
use msccl_compiler::{CollectiveKind, Diagnostic};
use std::fmt;
use std::sync::Arc;

/// The most steps that a page draws.
const STEPS: usize = 250_000;
/// The size that the command, the Python package and editors show where the user names none.
pub const DEFAULT_VIEW_BYTES: u64 = 1 << 20;

/// A page that works offline. `Display` gives its HTML.
pub struct Page(Box<Contents>);

impl fmt::Display for Page {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.to_html())
    }
}

impl Rejection {
    /// A page that shows the faults at their lines and steps.
    pub fn view(&self) -> Page {
        let name = self.0.sources.names().next().unwrap_or_default();
        Page(Box::new(Contents::rejected(name, &self.0)))
    }
}

impl Selection {
    /// A page with the timeline, traffic and routes of the call that would run at this size, beside its
    /// source.
    pub fn view(&self, bytes: u64) -> Result<Page> {
        let warnings = self.named().map_or(&[][..], |schedule| &schedule.warnings);
        draw(self.label(), &self.launch(bytes)?, warnings, None)
    }
}

impl Trace {
    /// The name of the schedule that ran, if the traced call was one of `collective`.
    pub fn algorithm_for(&self, collective: CollectiveKind) -> Result<&str> {
        if self.call.collective != collective.name() {
            let traced = &self.call.collective;
            return Err(Error::Usage(format!("the trace is of {traced}, not of {collective}")));
        }
        Ok(&self.call.algorithm)
    }

    /// Gives `schedule` for the traced number of ranks. If it has another number, its source is compiled
    /// again, as in a launched job.
    pub fn fit(&self, schedule: Schedule) -> Schedule {
        if schedule.ranks() == self.call.ranks {
            return schedule;
        }
        schedule.source.clone().for_ranks(self.call.ranks).load().unwrap_or(schedule)
    }

    /// The preset that is most like the traced machine.
    pub fn machine(&self) -> Result<Machine> {
        match &self.call {
            call if call.backend == "cpu" => Machine::find("cpu"),
            call if call.devices == 1 => Machine::find("shared-h100"),
            call => Machine::default_for(call.ranks),
        }
    }

    /// A page with the measured call beside its prediction on `machine`, in the trace's size, form and
    /// protocol.
    pub fn view(&self, schedule: &Schedule, machine: &Machine) -> Result<Page> {
        let name = schedule.source.name();
        let launch = Launch {
            variant: Arc::new(self.variant_of(schedule.proved(), name)?),
            group: &machine.group(schedule.ranks(), None, None)?,
            schedule: Arc::clone(schedule.proved()),
            placement: self.call.placement(),
            protocol: self.call.protocol,
            bytes: self.call.bytes,
        };
        draw(name, &launch, &schedule.warnings, Some(self))
    }
}

fn draw(
    name: &str,
    launch: &Launch<'_>,
    warnings: &[Diagnostic],
    trace: Option<&Trace>,
) -> Result<Page> {
    if launch.schedule.proofs().iter().any(|proof| proof.order().len() > STEPS) {
        return Err(Error::Usage(format!(
            "`{name}` has more than the {STEPS} steps that a page draws; view it on fewer ranks"
        )));
    }
    let (wired, simulation) = launch.simulate(true, trace.and_then(Trace::tiles));
    let mut contents = Contents::proved(launch, warnings);
    contents.add_prediction(launch, &wired, &simulation);
    trace.iter().try_for_each(|trace| contents.add_trace(trace))?;
    Ok(Page(Box::new(contents)))
}
