//! One prediction, for people and for programs.

use super::Prediction;
use crate::shares::{self, Line};
use crate::topology::Machine;
use crate::{output, size};
use msccl_compiler::StepRef;
use msccl_cost::{LinkUse, Message, StepTime, Timeline};
use serde_json::{Value, json};
use std::io::{self, Write};

const LINES_SHOWN: usize = 10;
const EXCERPT_CHARS: usize = 72;

fn critical_lines<'a>(prediction: &'a Prediction<'a>) -> Vec<Line<'a>> {
    let Prediction { simulation, .. } = prediction;
    shares::critical_lines(
        prediction.variant.program(),
        prediction.schedule.sources(),
        simulation,
        &prediction.subject.topology,
    )
}

/// How many times the higher bound the time is.
fn gap(prediction: &Prediction<'_>) -> Option<f64> {
    let bounds = prediction.bounds.as_ref()?;
    let bound_us = bounds.latency_us.max(bounds.bandwidth_us);
    (bound_us > 0.0).then(|| prediction.simulation.time_us / bound_us)
}

pub fn write(
    out: &mut dyn Write,
    prediction: &Prediction<'_>,
    machine: &Machine,
) -> io::Result<()> {
    let Prediction { subject, candidate, simulation, bounds, .. } = prediction;
    let (shape, time_us) = (&prediction.schedule.header().shape, simulation.time_us);
    let (kind, bytes) = (shape.collective.kind(), size::format(prediction.bytes));
    let (ranks, placement) = (shape.ranks, subject.placement);
    let file = if subject.is_collective { &candidate.name } else { &subject.file };
    writeln!(
        out,
        "{file}: {kind} of {bytes} bytes, {placement}, {ranks} ranks on {}",
        machine.name
    )?;
    let tiles =
        if simulation.tiles == 1 { "1 tile".into() } else { format!("{} tiles", simulation.tiles) };
    let (form, protocol) = (candidate.form(), candidate.protocol);
    writeln!(out, "\npredicted time   {time_us:.2} us ({form}, {protocol}, {tiles})")?;
    if simulation.in_a_row_us < 0.99 * time_us {
        writeln!(
            out,
            "in a row         {:.2} us a call, which selection goes by",
            simulation.in_a_row_us
        )?;
    }
    if let Some(bounds) = bounds {
        writeln!(out, "latency bound    {:.2} us", bounds.latency_us)?;
        writeln!(
            out,
            "bandwidth bound  {:.2} us, set by {}",
            bounds.bandwidth_us, bounds.bottleneck
        )?;
    }
    if let Some(gap) = gap(prediction) {
        writeln!(out, "gap              {gap:.2} times the higher bound")?;
    }
    if let Some(LinkUse { name, bytes, busy_us }) = simulation.links.first() {
        let share = 100.0 * busy_us / time_us;
        writeln!(out, "busiest link     {name}: {bytes:.0} bytes, busy {share:.0}% of the time")?;
    }
    writeln!(out, "\ncritical path")?;
    output::table(out, &critical_rows(prediction))
}

fn critical_rows(prediction: &Prediction<'_>) -> Vec<Vec<String>> {
    let (sources, simulation) = (prediction.schedule.sources(), &prediction.simulation);
    let row = |line: &Line<'_>, place: String| {
        let share = 100.0 * line.time_us() / simulation.time_us.max(f64::MIN_POSITIVE);
        let times = [line.time_us(), line.latency_us].map(|time| format!("{time:.2}"));
        let [time, latency] = times;
        vec![time, format!("{share:.0}%"), latency, line.steps.to_string(), place]
    };
    let describe = |line: &Line<'_>| {
        let Some((file, number)) = line.place else {
            return "steps that the compiler added".into();
        };
        let text = sources.text(line.span.file).and_then(|it| it.get(line.span.start as usize..));
        let shown = text.unwrap_or_default().chars().take_while(|it| !it.is_control());
        let shown = shown.take(EXCERPT_CHARS.min(line.span.len.into()));
        format!("{file}:{number}  {}", shown.collect::<String>())
    };
    let lines = critical_lines(prediction);
    let mut rows =
        vec![["TIME (us)", "SHARE", "IN LATENCY", "STEPS", "WHERE"].map(String::from).into()];
    rows.extend(lines.iter().take(LINES_SHOWN).map(|line| row(line, describe(line))));
    if let Some(rest @ [_, ..]) = lines.get(LINES_SHOWN..) {
        let sum = Line {
            steps: rest.iter().map(|line| line.steps).sum(),
            latency_us: rest.iter().map(|line| line.latency_us).sum(),
            work_us: rest.iter().map(|line| line.work_us).sum(),
            ..Line::default()
        };
        rows.push(row(&sum, format!("{} other lines", rest.len())));
    }
    rows.push(row(&Line { work_us: simulation.start_us, ..Line::default() }, "launch".into()));
    rows
}

pub fn to_json(prediction: &Prediction<'_>, machine: &Machine) -> Value {
    let Prediction { subject, candidate, simulation, bounds, bytes, .. } = prediction;
    let shape = &prediction.schedule.header().shape;
    let line = |line: &Line<'_>| {
        json!({
            "file": line.place.map(|place| place.0),
            "line": line.place.map(|place| place.1),
            "steps": line.steps,
            "time_us": line.time_us(),
            "latency_us": line.latency_us,
        })
    };
    let link = |it: &LinkUse| json!({"name": it.name, "bytes": it.bytes, "busy_us": it.busy_us});
    let mut report = json!({
        "file": subject.file,
        "algorithm": candidate.name,
        "collective": shape.collective.kind().name(),
        "ranks": shape.ranks,
        "topology": machine.name,
        "bytes": bytes,
        "placement": subject.placement.to_string(),
        "form": candidate.form().name(),
        "protocol": candidate.protocol.name(),
        "tiles": simulation.tiles,
        "time_us": simulation.time_us,
        "in_a_row_us": simulation.in_a_row_us,
        "launch_us": simulation.start_us,
        "latency_bound_us": bounds.as_ref().map(|it| it.latency_us),
        "bandwidth_bound_us": bounds.as_ref().map(|it| it.bandwidth_us),
        "gap": gap(prediction),
        "busiest_link": simulation.links.first().map(link),
        "critical_path": critical_lines(prediction).iter().map(line).collect::<Value>(),
    });
    if let Some(timeline) = &simulation.timeline {
        report["timeline"] = timeline_json(timeline);
    }
    report
}

fn timeline_json(timeline: &Timeline) -> Value {
    let place = |at: StepRef| json!({"rank": at.rank, "block": at.block, "step": at.step});
    let step = |&StepTime { at, tile, began_us, started_us, ended_us }| {
        json!({
            "at": place(at), "tile": tile,
            "began_us": began_us, "started_us": started_us, "ended_us": ended_us,
        })
    };
    let message = |&Message { from, to, tile, protocol, bytes, sent_us, arrived_us }| {
        json!({
            "from": place(from), "to": place(to), "tile": tile, "bytes": bytes,
            "protocol": protocol.map(|it| it.name()), "sent_us": sent_us, "arrived_us": arrived_us,
        })
    };
    let traffic = timeline.traffic.iter();
    let traffic = traffic.map(|(from, to, bytes)| json!({"from": from, "to": to, "bytes": bytes}));
    json!({
        "steps": timeline.steps.iter().map(step).collect::<Value>(),
        "messages": timeline.messages.iter().map(message).collect::<Value>(),
        "traffic": traffic.collect::<Value>(),
    })
}
