//! Several schedules over several sizes, and the sizes at which the fastest changes. As in selection,
//! a time is that of one call among many.

use super::{Prediction, Subject, report};
use crate::failure::{Failure, Outcome};
use crate::topology::Machine;
use crate::{output, size};
use serde_json::{Value, json};

/// Halvings of the gap between two sizes, which leave a crossover known to 1/32 of it.
const REFINEMENTS: usize = 4;

struct Crossover<'a> {
    bytes: u64,
    below: &'a str,
    above: &'a str,
}

pub fn run(subjects: &[Subject], sizes: &[u64], machine: &Machine, json: bool) -> Outcome {
    let at_size = |&bytes: &u64| subjects.iter().map(|it| it.predict(bytes, false)).collect();
    let rows: Vec<Vec<Prediction<'_>>> = sizes.iter().map(at_size).collect::<Outcome<_>>()?;
    check_comparable(&rows[0])?;
    let mut crossovers = Vec::new();
    for pair in rows.windows(2) {
        let (below, above) = (fastest(&pair[0]), fastest(&pair[1]));
        if !std::ptr::eq(below.subject, above.subject) {
            crossovers.push(find_crossover(below, above)?);
        }
    }
    if json {
        let results = rows.iter().flatten().map(|it| report::to_json(it, machine));
        let crossovers = crossovers.iter();
        let crossovers =
            crossovers.map(|it| json!({"bytes": it.bytes, "below": it.below, "above": it.above}));
        return output::json(&json!({
            "results": results.collect::<Value>(),
            "crossovers": crossovers.collect::<Value>(),
        }));
    }
    output::to_stdout(|out| {
        writeln!(out, "Predicted microseconds on {}; * marks the fastest.\n", machine.name)?;
        output::table(out, &table(&rows))?;
        for (index, Crossover { bytes, below, above }) in crossovers.iter().enumerate() {
            let (space, bytes) = (if index == 0 { "\n" } else { "" }, size::format(*bytes));
            writeln!(out, "{space}crossover near {bytes} bytes: {above} overtakes {below}")?;
        }
        Ok(())
    })
}

fn check_comparable(row: &[Prediction<'_>]) -> Outcome {
    let call = |it: &Prediction<'_>| {
        let shape = &it.schedule.header().shape;
        format!("{} on {} ranks", shape.collective.kind(), shape.ranks)
    };
    let Some(odd) = row.iter().find(|it| call(it) != call(&row[0])) else { return Ok(()) };
    let [first, odd] = [&row[0], odd].map(|it| format!("`{}` is {}", it.subject.file, call(it)));
    Err(Failure::Usage(format!("only schedules for one call can be compared: {first}, and {odd}")))
}

fn fastest<'a, 'b>(row: &'a [Prediction<'b>]) -> &'a Prediction<'b> {
    let fastest =
        row.iter().min_by(|a, b| a.simulation.in_a_row_us.total_cmp(&b.simulation.in_a_row_us));
    fastest.expect("there is at least one file")
}

fn find_crossover<'a>(below: &Prediction<'a>, above: &Prediction<'a>) -> Outcome<Crossover<'a>> {
    let (mut low, mut high) = (below.bytes, above.bytes);
    for _ in 0..REFINEMENTS {
        let middle = low.midpoint(high);
        let time_us = |it: &Subject| it.predict(middle, false).map(|it| it.simulation.in_a_row_us);
        let overtaken = time_us(above.subject)? < time_us(below.subject)?;
        *if overtaken { &mut high } else { &mut low } = middle;
    }
    Ok(Crossover {
        bytes: low.midpoint(high),
        below: &below.subject.file,
        above: &above.subject.file,
    })
}

fn table(rows: &[Vec<Prediction<'_>>]) -> Vec<Vec<String>> {
    let files = rows[0].iter().map(|it| it.subject.file.clone());
    let heading = ["BYTES".into()].into_iter().chain(files).chain(["BOUND".into()]).collect();
    let line = |row: &Vec<Prediction<'_>>| {
        let cell = |it: &Prediction<'_>| {
            let mark = if row.len() > 1 && std::ptr::eq(it, fastest(row)) { "*" } else { "" };
            let (form, protocol) = (it.candidate.form(), it.candidate.protocol);
            let name = if it.subject.is_collective {
                format!("{} ", it.candidate.name)
            } else {
                String::new()
            };
            format!("{:.2}{mark} ({name}{form} {protocol})", it.simulation.in_a_row_us)
        };
        let bound = row[0].bounds.as_ref().map(|it| it.latency_us.max(it.bandwidth_us));
        let bound = bound.map_or("-".into(), |time| format!("{time:.2}"));
        [size::format(row[0].bytes)]
            .into_iter()
            .chain(row.iter().map(cell))
            .chain([bound])
            .collect()
    };
    [heading].into_iter().chain(rows.iter().map(line)).collect()
}
