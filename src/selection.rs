//! What would run. Predictions, pages and explanations all take their answer from [`Machine::select`],
//! which asks the runtime's own selector in the runtime's own way.

mod explanation;

pub use explanation::{Alternative, Explanation};

use crate::machine::Group;
use crate::{Machine, Result, Schedule, by_name};
use msccl_compiler::{CollectiveKind, Form, Placement, Protocol, Rank, Variant};
use msccl_cost::{SimulateOptions, Simulation};
use msccl_selection::{Candidate, Reach};
use msccl_wiring::{Path, Wired};
use serde::Serialize;
use std::sync::Arc;

/// A kind of call, of any size. It is out of place unless it says otherwise.
#[derive(Clone, Debug)]
pub struct Call {
    subject: Subject,
    placement: Placement,
    form: Option<Form>,
    protocol: Option<Protocol>,
}

#[derive(Clone, Debug)]
enum Subject {
    Schedule(Box<Schedule>),
    Collective { kind: CollectiveKind, ranks: Option<usize>, root: Rank },
    Uneven { ranks: Option<usize> },
}

impl Call {
    /// A call that names its schedule, and leaves the form and the protocol to selection.
    pub fn of(schedule: &Schedule) -> Call {
        let call = Call::new(Subject::Schedule(Box::new(schedule.clone())));
        call.protocol(schedule.source.options.protocol)
    }

    /// A call that leaves its schedule to selection too. Without `ranks`, it takes all of the machine's.
    pub fn collective(kind: CollectiveKind, ranks: Option<usize>) -> Call {
        Call::rooted(kind, ranks, 0)
    }

    /// As [`Call::collective`], for a broadcast, reduce, gather or scatter with this root.
    pub fn rooted(kind: CollectiveKind, ranks: Option<usize>, root: u16) -> Call {
        Call::new(Subject::Collective { kind, ranks, root: Rank(root) })
    }

    /// An all-to-all with uneven shares that leaves its schedule to selection, for an
    /// [`UnevenComparison`](crate::UnevenComparison). A choice's time is then that of its routes.
    pub fn uneven(ranks: Option<usize>) -> Call {
        Call::new(Subject::Uneven { ranks })
    }

    fn new(subject: Subject) -> Call {
        Call { subject, placement: Placement::OutOfPlace, form: None, protocol: None }
    }

    /// Whether input and output share memory. A schedule that serves only such calls is always in place.
    #[must_use]
    pub fn in_place(self, in_place: bool) -> Call {
        Call {
            placement: if in_place { Placement::InPlace } else { Placement::OutOfPlace },
            ..self
        }
    }

    /// Forces the form, if one is given. Otherwise selection chooses it.
    #[must_use]
    pub fn form(self, form: impl Into<Option<Form>>) -> Call {
        Call { form: form.into().or(self.form), ..self }
    }

    /// Forces the protocol, if one is given. Otherwise selection chooses it.
    #[must_use]
    pub fn protocol(self, protocol: impl Into<Option<Protocol>>) -> Call {
        Call { protocol: protocol.into().or(self.protocol), ..self }
    }

    /// How many ranks make the call. `None` if it takes all of a machine's.
    pub fn ranks(&self) -> Option<usize> {
        match &self.subject {
            Subject::Schedule(schedule) => Some(schedule.ranks()),
            Subject::Collective { ranks, .. } | Subject::Uneven { ranks } => *ranks,
        }
    }
}

/// What the runtime would run for one kind of call on one machine, at every size. A size is the bytes
/// of a rank's larger buffer.
pub struct Selection {
    pub(crate) group: Group,
    pub(crate) placement: Placement,
    subject: Subject,
    winners: msccl_selection::Selection,
    warnings: Vec<String>,
}

/// What runs at one size.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Choice {
    /// The schedule's name.
    pub algorithm: String,
    /// The path of the schedule's file, or `built-in`.
    pub source: String,
    /// The form in which it runs.
    #[serde(with = "by_name")]
    pub form: Form,
    /// The protocol with which it runs.
    #[serde(with = "by_name")]
    pub protocol: Protocol,
    /// The number of pipeline stages that selection has given it. `None` if it runs as its author set it.
    pub stages: Option<u64>,
    /// The time by selection's own formula, in microseconds. [`Selection::simulate`] is slower and more
    /// exact.
    pub time_us: f64,
    /// Whether that time comes from the schedule's programs for smaller machines.
    pub extrapolated: bool,
}

/// One call with its compiled program, ready to be simulated.
pub(crate) struct Launch<'a> {
    pub group: &'a Group,
    pub schedule: Arc<msccl_compiler::Schedule>,
    pub variant: Arc<Variant>,
    pub placement: Placement,
    pub protocol: Protocol,
    pub bytes: u64,
}

impl Machine {
    /// What the runtime would run for such calls, given that the ranks' buffers are registered.
    pub fn select(&self, call: &Call) -> Result<Selection> {
        let ranks = call.ranks().map_or_else(|| self.default_ranks(), Ok)?;
        let group = self.group(ranks, call.form, call.protocol)?;
        let (placement, winners) = match &call.subject {
            Subject::Schedule(schedule) => {
                let proved = schedule.proved();
                let is_served = proved.for_placement(call.placement).is_some();
                let placement = if is_served { call.placement } else { Placement::InPlace };
                (placement, group.selector.select_for(Arc::clone(proved), placement)?)
            }
            &Subject::Collective { kind, root, .. } => {
                (call.placement, group.selector.select(kind, root, call.placement)?)
            }
            Subject::Uneven { .. } => (Placement::OutOfPlace, group.selector.select_uneven()?),
        };
        let mut warnings = [self.warnings(), group.selector.warnings()].concat();
        warnings.extend(winners.warning().map(str::to_owned));
        Ok(Selection { group, placement, subject: call.subject.clone(), winners, warnings })
    }

    /// What a job would run if it had loaded `schedule` as a file, at the sizes that pick that file.
    pub(crate) fn select_as_file(
        &self,
        schedule: &Schedule,
        placement: Placement,
    ) -> Result<Selection> {
        let group = self.group(schedule.ranks(), None, None)?;
        let winners = group.selector.select_as_file(Arc::clone(schedule.proved()), placement)?;
        let subject = Subject::Schedule(Box::new(schedule.clone()));
        Ok(Selection { group, placement, subject, winners, warnings: Vec::new() })
    }
}

impl Selection {
    /// What runs for a call of `bytes`.
    pub fn choice(&self, bytes: u64) -> Result<Choice> {
        Ok(Choice::of(self.candidate(bytes)?, bytes))
    }

    /// A warning for each thing that the variables ask for and the calls do not get.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// What the runtime would log at start-up: files that it passes over, and the tuning table in use.
    pub fn notes(&self) -> &[String] {
        self.group.selector.notes()
    }

    /// Whether the prediction takes data to cross the network by GPUDirect. A job whose UCX cannot do that stages
    /// its data in host memory instead.
    pub fn uses_gpu_direct(&self) -> bool {
        self.group.paths.any(|it| it == Path::GPU_DIRECT)
    }

    /// The paths of the schedules that the variables load.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        let files = self.group.selector.files().iter();
        files.flat_map(|file| crate::source::files_among(file.schedule.sources()))
    }

    pub(crate) fn candidate(&self, bytes: u64) -> Result<&Candidate> {
        Ok(&self.winners.candidates()[self.winners.choose(bytes, Reach::Expected)?])
    }

    /// As [`Self::candidate`], for an all-to-all with uneven shares.
    pub(crate) fn uneven_candidate(&self, bytes: u64) -> Result<Candidate> {
        if !matches!(self.subject, Subject::Collective { .. }) {
            return self.candidate(bytes).cloned();
        }
        let winners = self.group.selector.select_uneven()?;
        Ok(winners.candidates()[winners.choose(bytes, Reach::Expected)?].clone())
    }

    pub(crate) fn launch(&self, bytes: u64) -> Result<Launch<'_>> {
        let candidate = self.candidate(bytes)?;
        Ok(Launch {
            group: &self.group,
            schedule: candidate.schedule()?,
            variant: candidate.variant()?,
            placement: self.placement,
            protocol: candidate.protocol,
            bytes,
        })
    }

    /// The schedule that the call names, if it names one.
    pub(crate) fn named(&self) -> Option<&Schedule> {
        match &self.subject {
            Subject::Schedule(schedule) => Some(schedule),
            Subject::Collective { .. } | Subject::Uneven { .. } => None,
        }
    }

    pub(crate) fn kind(&self) -> CollectiveKind {
        match &self.subject {
            Subject::Schedule(schedule) => schedule.collective(),
            Subject::Collective { kind, .. } => *kind,
            Subject::Uneven { .. } => CollectiveKind::AllToAll,
        }
    }

    /// What reports call it: the schedule's path or name, or the collective.
    pub(crate) fn label(&self) -> &str {
        self.named().map_or(self.kind().name(), |schedule| schedule.source.name())
    }
}

impl Choice {
    fn of(candidate: &Candidate, bytes: u64) -> Choice {
        Choice {
            algorithm: candidate.name.clone(),
            source: candidate.source.clone(),
            form: candidate.form(),
            protocol: candidate.protocol,
            stages: candidate.stages(),
            time_us: candidate.predicted_us(bytes),
            extrapolated: candidate.is_extrapolated(),
        }
    }
}

impl Launch<'_> {
    /// `tiles` fixes the number of tiles, in place of the runtime's own.
    pub fn simulate(&self, timeline: bool, tiles: Option<u64>) -> (Wired, Simulation) {
        let Group { topology, paths, .. } = self.group;
        let wired = msccl_cost::wire_along(&self.variant, self.protocol, topology, paths);
        let options = SimulateOptions { bytes: self.bytes, timeline, tiles };
        let simulation = msccl_cost::simulate(&wired, topology, options);
        (wired, simulation)
    }
}
