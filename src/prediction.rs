//! How long a call would take, and why. Times are microseconds from the start of the call.

mod advice;
mod comparison;
pub(crate) mod shares;
mod text;
mod timeline;
mod uneven;

pub use comparison::{Comparison, Crossover};
pub use timeline::{MessageTime, PairTraffic, StepTime, Timeline};
pub use uneven::{UnevenComparison, UnevenPrediction};

use crate::{Result, Selection, by_name};
use msccl_compiler::{CollectiveKind, Form, Placement, Protocol, Sources, Span};
use msccl_cost::LinkUse;
use serde::Serialize;

const EXCERPT_CHARS: usize = 72;

/// The result of simulating one call. Times are in microseconds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Prediction {
    /// The schedule's path or name as it was given, or the collective.
    pub file: String,
    /// The name of the schedule that would run.
    pub algorithm: String,
    /// What the call computes.
    #[serde(with = "by_name")]
    pub collective: CollectiveKind,
    /// How many ranks take part.
    pub ranks: usize,
    /// The machine's name.
    pub topology: String,
    /// The call's size, in bytes of a rank's larger buffer.
    pub bytes: u64,
    /// Whether the call is in place.
    #[serde(with = "by_name")]
    pub placement: Placement,
    /// The form in which the schedule would run.
    #[serde(with = "by_name")]
    pub form: Form,
    /// The protocol with which it would run.
    #[serde(with = "by_name")]
    pub protocol: Protocol,
    /// How many rounds of tiles the call is cut into. A chunk that is larger than its staging memory
    /// travels in several, one behind the other.
    pub tiles: u64,
    /// The time of one call on an idle machine, from its launch to the end of its last rank.
    pub time_us: f64,
    /// The time of each call when many follow each other, so that their starts and ends overlap. Selection
    /// and benchmarks go by this one.
    pub in_a_row_us: f64,
    /// The part of `time_us` before the first step starts.
    pub launch_us: f64,
    /// The least time that the links' latencies allow any schedule. A custom collective has no bounds.
    pub latency_bound_us: Option<f64>,
    /// The least time that the links' and memories' bandwidths allow any schedule.
    pub bandwidth_bound_us: Option<f64>,
    /// The narrowest place, which sets the bandwidth bound.
    pub bottleneck: Option<String>,
    /// `time_us` divided by the higher bound, so 1 is optimal.
    pub gap: Option<f64>,
    /// The link or memory that is busy for the longest.
    pub busiest_link: Option<LinkLoad>,
    /// The source lines on the critical path, the costliest first. With `launch_us`, their times add up to
    /// `time_us`.
    pub critical_path: Vec<CriticalLine>,
    /// What to try, where the gap is large.
    pub advice: Vec<String>,
    /// The time of every step and message. Only [`Selection::simulate_with_timeline`] fills it in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeline: Option<Timeline>,
    /// Whether the algorithm was selected, and so may change with the size.
    #[serde(skip)]
    is_selected: bool,
}

/// The use of a link or of a GPU's memory during a call.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LinkLoad {
    /// Such as `gpu0 -> nvswitch` or `memory of gpu0`.
    pub name: String,
    /// The bytes that it carries during the call.
    pub bytes: f64,
    /// How long it needs for them.
    pub busy_us: f64,
}

/// The part of the critical path that one source line accounts for.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct CriticalLine {
    /// The file of the source line. `None` stands for the steps that the compiler added.
    pub file: Option<String>,
    /// The line's number, counted from 1.
    pub line: Option<usize>,
    /// How many steps on the critical path stem from the line.
    pub steps: usize,
    /// The time that those steps account for.
    pub time_us: f64,
    /// The part of that time in which its steps waited.
    pub latency_us: f64,
    /// The start of the statement.
    #[serde(skip)]
    pub excerpt: String,
    #[doc(hidden)]
    #[serde(skip)]
    pub span: Span,
}

impl Selection {
    /// Simulates, step by step, the call that would run at this size.
    pub fn simulate(&self, bytes: u64) -> Result<Prediction> {
        self.predict(bytes, false)
    }

    /// As [`Selection::simulate`], with the times of every step and message.
    pub fn simulate_with_timeline(&self, bytes: u64) -> Result<Prediction> {
        self.predict(bytes, true)
    }

    fn predict(&self, bytes: u64, timeline: bool) -> Result<Prediction> {
        let (launch, topology) = (self.launch(bytes)?, &self.group.topology);
        let (_, simulation) = launch.simulate(timeline, None);
        let (program, sources) = (launch.variant.program(), launch.schedule.sources());
        let bounds = msccl_cost::lower_bounds(program.shape(), self.placement, topology, bytes);
        let bound_us = bounds.as_ref().map(|it| it.latency_us.max(it.bandwidth_us));
        let lines = shares::critical_lines(program, sources, &simulation, topology);
        let mut prediction = Prediction {
            file: self.label().to_owned(),
            algorithm: self.candidate(bytes)?.name.clone(),
            collective: self.kind(),
            ranks: self.group.ranks,
            topology: self.group.machine.clone(),
            bytes,
            placement: self.placement,
            form: launch.variant.form(),
            protocol: launch.protocol,
            tiles: simulation.tiles,
            time_us: simulation.time_us,
            in_a_row_us: simulation.in_a_row_us,
            launch_us: simulation.start_us,
            latency_bound_us: bounds.as_ref().map(|it| it.latency_us),
            bandwidth_bound_us: bounds.as_ref().map(|it| it.bandwidth_us),
            bottleneck: bounds.map(|it| it.bottleneck),
            gap: bound_us.filter(|&it| it > 0.0).map(|bound_us| simulation.time_us / bound_us),
            busiest_link: simulation.links.first().map(LinkLoad::of),
            critical_path: lines.iter().map(|line| CriticalLine::of(line, sources)).collect(),
            advice: Vec::new(),
            timeline: simulation.timeline.as_ref().map(Timeline::of),
            is_selected: self.named().is_none(),
        };
        prediction.advice = advice::for_gap(&prediction, &launch, &simulation);
        Ok(prediction)
    }
}

impl Prediction {
    /// The higher of the two bounds.
    pub fn bound_us(&self) -> Option<f64> {
        Some(self.latency_bound_us?.max(self.bandwidth_bound_us?))
    }
}

impl LinkLoad {
    fn of(link: &LinkUse) -> Self {
        LinkLoad { name: link.name.clone(), bytes: link.bytes, busy_us: link.busy_us }
    }
}

impl CriticalLine {
    fn of(line: &shares::Line<'_>, sources: &Sources) -> Self {
        let text = sources.text(line.span.file).and_then(|it| it.get(line.span.start as usize..));
        let shown = text.unwrap_or_default().chars().take_while(|it| !it.is_control());
        CriticalLine {
            file: line.place.map(|place| place.0.to_owned()),
            line: line.place.map(|place| place.1),
            span: line.span,
            steps: line.steps,
            time_us: line.time_us(),
            latency_us: line.latency_us,
            excerpt: shown.take(EXCERPT_CHARS.min(line.span.len.into())).collect(),
        }
    }
}
