//! Each source line's share of a predicted time, as `simulate`, the page and editors show it.

use msccl_compiler::{Program, Rank, Share, Sources, Span};
use msccl_cost::Simulation;
use msccl_topology::{Topology, us_per_byte};
use std::collections::BTreeMap;

/// The part of the critical path that one source line accounts for.
#[derive(Default)]
pub struct Line<'a> {
    /// `None` for the steps that the optimiser added.
    pub place: Option<(&'a str, usize)>,
    pub span: Span,
    pub steps: usize,
    pub latency_us: f64,
    pub work_us: f64,
}

impl Line<'_> {
    pub fn time_us(&self) -> f64 {
        self.latency_us + self.work_us
    }
}

/// The costliest first. With the launch they add up to the whole time, since the tiles that were
/// not played out are shared out in proportion. Within a step, a transfer weighs by the slowest
/// link that it uses.
pub fn critical_lines<'a>(
    program: &Program,
    sources: &'a Sources,
    simulation: &Simulation,
    topology: &Topology,
) -> Vec<Line<'a>> {
    let path = &simulation.critical_path;
    let played_us: f64 = path.iter().map(|step| step.latency_us + step.work_us).sum();
    let scale =
        if played_us > 0.0 { (simulation.time_us - simulation.start_us) / played_us } else { 0.0 };
    let mut lines = BTreeMap::new();
    for step in path {
        let routes = topology.routes_from(topology.part_of(step.at.rank));
        let cost = |peer: Rank| {
            let links = routes.to(topology.part_of(peer)).into_iter();
            let slowest = links
                .map(|it| topology.graph()[it].gb_per_s)
                .fold(topology.parameters.memory_gb_per_s, f64::min);
            us_per_byte(slowest).max(f64::EPSILON)
        };
        let mut counted = None;
        for Share { span, of_waiting, of_working } in program.shares(step.at, cost) {
            let place = sources.locate(span).map(|at| (at.file, at.line));
            let line = lines.entry(place).or_insert(Line { place, span, ..Line::default() });
            line.steps += usize::from(counted.replace(place) != Some(place));
            line.latency_us += step.latency_us * of_waiting * scale;
            line.work_us += step.work_us * of_working * scale;
        }
    }
    let mut lines: Vec<_> = lines.into_values().collect();
    lines.sort_by(|a, b| b.time_us().total_cmp(&a.time_us()));
    lines
}
