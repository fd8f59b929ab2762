//! All that a page shows, as data for its script.
//!
//! Text from the schedule reaches the page only inside that JSON, where `<` is escaped, and the
//! script hands it only to `textContent` and the canvas.

use super::STEPS;
use super::chart::{Chart, Clock};
use super::listing::Listing;
use super::origins::Origins;
use super::routes::{self, RouteTable};
use crate::prediction::shares;
use crate::selection::Launch;
use crate::{Error, Result, Trace, size};
use msccl_algorithms::Rejection;
use msccl_compiler::{Diagnostic, Form, Header, Protocol, Rank, Severity, Verified};
use msccl_cost::{Simulation, Topology};
use msccl_wiring::{Path, Wired};
use serde::Serialize;

const BODY: &str = include_str!("assets/page.html");
const STYLE: &str = include_str!("assets/page.css");
const SCRIPT: &str = concat!(
    "\"use strict\";\n",
    include_str!("assets/data.js"),
    include_str!("assets/common.js"),
    include_str!("assets/source.js"),
    include_str!("assets/detail.js"),
    include_str!("assets/faults.js"),
    include_str!("assets/tracks.js"),
    include_str!("assets/timeline.js"),
    include_str!("assets/grid.js"),
    include_str!("assets/traffic.js"),
    include_str!("assets/routes.js"),
    include_str!("assets/main.js"),
);

#[derive(Default, Serialize)]
pub struct Contents {
    name: String,
    rejected: bool,
    ranks: usize,
    /// Labels and values for the heading.
    facts: Vec<(&'static str, String)>,
    /// What the page leaves out, and how to read it.
    notes: Vec<String>,
    faults: Vec<Fault>,
    source: Listing,
    chart: Chart,
    origins: Origins,
    times: Option<Times>,
    /// The node of each rank.
    nodes: Vec<usize>,
    /// From, to, the bytes, and an index into `paths`.
    traffic: Vec<(Rank, Rank, f64, usize)>,
    paths: Vec<PathNote>,
    routes: Option<RouteTable>,
    /// An optimised transfer may serve several routes, so a route takes its lines from the written
    /// program, in which `grain` chunks make one of the optimised program's.
    written_routes: Option<RouteTable>,
    grain: u32,
}

/// The predicted microseconds, and what they count for.
#[derive(Serialize)]
struct Times {
    total: f64,
    /// The costliest first.
    lines: Vec<(usize, f64)>,
    others: f64,
    launch: f64,
    tiles: u64,
    /// Whether there is a trace, and its tiles are the prediction's.
    is_comparable: bool,
}

#[derive(PartialEq, Serialize)]
struct PathNote {
    name: &'static str,
    is_network: bool,
}

impl From<Path> for PathNote {
    fn from(path: Path) -> Self {
        let is_network = path.is_network();
        PathNote { name: if is_network { "over the network" } else { "within a node" }, is_network }
    }
}

#[derive(Serialize)]
struct Fault {
    code: String,
    error: bool,
    message: String,
    help: Option<String>,
    /// Source lines, each with what is said of it.
    labels: Vec<(usize, String)>,
    steps: Vec<usize>,
}

impl Contents {
    pub fn rejected(file: &str, rejection: &Rejection) -> Contents {
        let source = Listing::new(&rejection.sources);
        let mut page =
            Contents { name: file.into(), rejected: true, source, ..Contents::default() };
        if let Some(program) = &rejection.program {
            page.describe(&program.header);
            if program.steps().count() <= STEPS {
                page.chart = Chart::new(program, &mut page.source, &mut page.origins);
                page.chart.add_order();
            } else {
                page.notes.push(format!("The steps are left out: there are over {STEPS}."));
            }
        }
        page.add_faults(&rejection.diagnostics);
        page
    }

    pub fn proved(launch: &Launch<'_>, warnings: &[Diagnostic]) -> Contents {
        let Launch { schedule, variant, placement, protocol, bytes, .. } = launch;
        let source = Listing::new(schedule.sources());
        let mut page = Contents { source, grain: variant.grain(), ..Contents::default() };
        page.describe(schedule.header());
        page.facts.push(("call", format!("{} bytes, {placement}", size::format(*bytes))));
        page.facts.push(("form", format!("{}, {protocol}", variant.form())));
        page.add_faults(warnings);
        page.chart = Chart::new(variant.program(), &mut page.source, &mut page.origins);

        let in_placement = |proofs: &'_ [Verified]| {
            proofs.iter().find(|it| it.placement() == *placement).unwrap_or(&proofs[0]).clone()
        };
        let number = |at| page.chart.number(at);
        page.routes = RouteTable::new(
            &in_placement(variant.proofs()),
            &mut page.source,
            &mut page.origins,
            number,
        );
        if variant.form() != Form::Written {
            let written = in_placement(schedule.proofs());
            page.written_routes =
                RouteTable::new(&written, &mut page.source, &mut page.origins, |_| None);
        }
        if page.routes.is_none() {
            page.notes.push(format!("Routes are left out past {} chunks.", routes::CHUNKS));
        }
        if page.grain > 1 {
            page.notes.push(format!("Each chunk here is {} of the written ones.", page.grain));
        }
        page
    }

    fn describe(&mut self, header: &Header) {
        let (kind, ranks) = (header.shape.collective.kind(), header.shape.ranks);
        (self.name, self.ranks) = (header.name.clone(), ranks);
        self.source.line(header.span);
        self.notes.extend(self.source.omission(header.span.file));
        self.facts.extend([("collective", kind.to_string()), ("ranks", ranks.to_string())]);
    }

    fn add_faults(&mut self, diagnostics: &[Diagnostic]) {
        for diagnostic in diagnostics.iter().filter(|it| it.severity != Severity::Note) {
            let labels = diagnostic.labels.iter();
            let labels =
                labels.filter_map(|it| Some((self.source.line(it.span)?, it.text.clone())));
            self.faults.push(Fault {
                code: diagnostic.code.to_string(),
                error: diagnostic.severity == Severity::Error,
                message: diagnostic.message.clone(),
                help: diagnostic.help.clone(),
                labels: labels.collect(),
                steps: diagnostic.steps.iter().filter_map(|&at| self.chart.number(at)).collect(),
            });
        }
    }

    pub fn add_prediction(&mut self, call: &Launch<'_>, wired: &Wired, simulation: &Simulation) {
        let (schedule, topology) = (&call.schedule, &call.group.topology);
        let Simulation { time_us, tiles, critical_path, .. } = simulation;
        self.facts.push(("predicted", format!("{time_us:.2} µs")));
        let shape = call.variant.program().shape();
        if let Some(bounds) = msccl_cost::lower_bounds(shape, call.placement, topology, call.bytes)
        {
            let bound_us = bounds.latency_us.max(bounds.bandwidth_us);
            self.facts.push(("lower bound", format!("{bound_us:.2} µs")));
        }
        if let Some(link) = simulation.links.first() {
            let share = 100.0 * link.busy_us / time_us;
            self.facts.push(("busiest link", format!("{}, {share:.0}%", link.name)));
        }
        let Some(timeline) = &simulation.timeline else { return };
        self.add_times(
            shares::critical_lines(
                call.variant.program(),
                schedule.sources(),
                simulation,
                topology,
            ),
            simulation,
        );
        self.add_traffic(&timeline.traffic, wired, topology);
        self.chart.add_edges(&timeline.messages);
        let critical = critical_path.iter().map(|step| (step.at, step.tile));
        let title = format!("Predicted on {}", call.group.machine);
        let kept = self.chart.add_track(title, Clock::Predicted, &timeline.steps, critical);
        if u64::from(kept) < *tiles && kept > 0 {
            self.notes.push(format!("The prediction shows the first {kept} of {tiles} tiles."));
        }
    }

    fn add_times(&mut self, critical: Vec<shares::Line<'_>>, simulation: &Simulation) {
        let (mut lines, mut others) = (Vec::new(), 0.0);
        for line in critical {
            match self.source.line(line.span) {
                Some(number) => lines.push((number, line.time_us())),
                None => others += line.time_us(),
            }
        }
        let Simulation { time_us: total, start_us: launch, tiles, .. } = *simulation;
        self.times = Some(Times { total, lines, others, launch, tiles, is_comparable: false });
    }

    fn add_traffic(&mut self, traffic: &[(Rank, Rank, f64)], wired: &Wired, topology: &Topology) {
        let node = |rank| topology.graph()[topology.part_of(rank)].node.unwrap_or(0);
        self.nodes = (0..self.ranks).map(node).collect();
        for &(from, to, bytes) in traffic {
            let path = PathNote::from(wired.paths.between(from, to));
            let index = self.paths.iter().position(|it| *it == path).unwrap_or_else(|| {
                self.paths.push(path);
                self.paths.len() - 1
            });
            self.traffic.push((from, to, bytes, index));
        }
        self.chart.add_crossings(wired);
    }

    pub fn add_trace(&mut self, recording: &Trace) -> Result<()> {
        let (call, (times, slices)) = (&recording.call, recording.last_slice());
        if let Some(stray) = times.iter().find(|it| self.chart.number(it.at).is_none()) {
            let message = format!("the trace has {}, which the program lacks", stray.at);
            return Err(Error::Usage(message));
        }
        let end_us = times.iter().map(|it| it.ended_us).fold(0.0, f64::max);
        self.facts.push(("measured, without launch", format!("{end_us:.2} µs")));
        let title = format!("Measured on {}", call.device);
        let kept = self.chart.add_track(title, Clock::Measured, &times, []);
        if call.truncated || times.iter().any(|it| it.tile >= kept) {
            self.notes.push("The later tiles of the trace are left out.".into());
        }
        if let Some(times) = &mut self.times {
            times.is_comparable = recording.tiles() == Some(times.tiles);
            self.notes.push(match times.is_comparable {
                true => "The prediction is for the tiles of the trace, so a step's two times are for the same work.".into(),
                false => {
                    "The trace's tiles are not the prediction's, so steps are not compared.".into()
                }
            });
        }
        if slices > 1 {
            self.notes.push(format!("{slices} slices ran side by side, each on its part of every tile; the one that ended last is shown."));
        }
        if call.clocks > 1 {
            self.notes.push(format!("The {} clocks of the trace are not aligned.", call.clocks));
        }
        if call.protocol != Protocol::Simple && call.backend != "cpu" {
            self.notes
                .push(format!("With {}, waiting for a message counts as work.", call.protocol));
        }
        Ok(())
    }

    pub fn to_html(&self) -> String {
        let data = serde_json::to_string(self).expect("the keys of its maps are numbers");
        let data = data.replace('<', "\\u003c");
        format!(
            "{BODY}<style>\n{STYLE}</style>\n\
             <script id=\"data\" type=\"application/json\">{data}</script>\n\
             <script>\n{SCRIPT}</script>\n"
        )
    }
}
