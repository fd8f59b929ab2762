//! What `msccl synth` says of the schedules that it wrote.

use crate::failure::Outcome;
use crate::topology::Machine;
use crate::{output, size};
use msccl_compiler::Shape;
use msccl_synthesis::{Call, Choice, Request};
use serde::Serialize;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// One size. The fields are the keys of the JSON.
#[derive(Serialize)]
struct Row {
    bytes: u64,
    file: String,
    min_bytes: u64,
    max_bytes: Option<u64>,
    builtin: Option<&'static str>,
    chunks: usize,
    hops: usize,
    form: &'static str,
    protocol: &'static str,
    time_us: f64,
    busiest_link_us: f64,
    lower_bound_us: f64,
    bound_set_by: String,
    gap: Option<f64>,
    best_builtin: Option<&'static str>,
    best_builtin_us: Option<f64>,
}

impl Row {
    fn new(request: &Request<'_>, choice: &Choice, file: &Path, call: &Call) -> Self {
        let Call { bytes, prediction, best_builtin } = *call;
        let (collective, ranks) = (request.collective.clone(), request.topology.ranks());
        let shape = Shape { collective, ranks, segment_chunks: 1 };
        let bounds = msccl_cost::lower_bounds(&shape, request.placement, request.topology, bytes)
            .expect("a standard collective has bounds");
        let lower_bound_us = bounds.latency_us.max(bounds.bandwidth_us);
        Row {
            bytes,
            file: file.display().to_string(),
            min_bytes: choice.sizes.min,
            max_bytes: choice.sizes.max,
            builtin: choice.builtin,
            chunks: choice.chunks,
            hops: choice.hops,
            form: prediction.form.name(),
            protocol: prediction.protocol.name(),
            time_us: prediction.time_us,
            busiest_link_us: choice.link_us_per_byte * bytes as f64,
            lower_bound_us,
            bound_set_by: if bounds.latency_us > bounds.bandwidth_us {
                "latency".into()
            } else {
                bounds.bottleneck
            },
            gap: (lower_bound_us > 0.0).then(|| prediction.time_us / lower_bound_us),
            best_builtin: best_builtin.map(|it| it.0),
            best_builtin_us: best_builtin.map(|it| it.1),
        }
    }

    fn schedule(&self) -> String {
        let count = |number, noun| format!("{number} {noun}{}", if number == 1 { "" } else { "s" });
        match self.builtin {
            Some(name) => format!("the built-in {name}"),
            None => format!("{}, {}", count(self.chunks, "chunk"), count(self.hops, "hop")),
        }
    }

    fn best_builtin(&self) -> String {
        let best = self.best_builtin_us.zip(self.best_builtin);
        best.map_or("none runs here".into(), |(time_us, name)| format!("{time_us:.2} us ({name})"))
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let Row { time_us, form, protocol, .. } = self;
        writeln!(out, "{}: {}\n", self.file, self.schedule())?;
        writeln!(out, "predicted time  {time_us:.2} us ({form}, {protocol})")?;
        writeln!(out, "busiest link    {:.2} us", self.busiest_link_us)?;
        writeln!(
            out,
            "lower bound     {:.2} us, set by {}",
            self.lower_bound_us, self.bound_set_by
        )?;
        if let Some(gap) = self.gap {
            writeln!(out, "gap             {gap:.2} times the bound")?;
        }
        writeln!(out, "best built-in   {}", self.best_builtin())
    }

    fn cells(&self) -> [String; 7] {
        [
            size::format(self.bytes),
            self.file.clone(),
            self.schedule(),
            format!("{:.2} us", self.time_us),
            format!("{:.2} us", self.lower_bound_us),
            self.gap.map_or("-".into(), |gap| format!("{gap:.2}")),
            self.best_builtin(),
        ]
    }
}

/// `files` has the path of each choice.
pub fn print(
    request: &Request<'_>,
    machine: &Machine,
    choices: &[Choice],
    files: &[PathBuf],
    json: bool,
) -> Outcome {
    let rows = choices.iter().zip(files).flat_map(|(choice, file)| {
        choice.calls.iter().map(|call| Row::new(request, choice, file, call))
    });
    let rows: Vec<Row> = rows.collect();
    match (&rows[..], json) {
        ([row], true) => output::json(row),
        (_, true) => output::json(&serde_json::json!({ "results": rows })),
        (_, false) => output::to_stdout(|out| {
            let (kind, ranks) = (request.collective.kind(), request.topology.ranks());
            writeln!(out, "{kind}, {}, {ranks} ranks on {}", request.placement, machine.name)?;
            if let [row] = &rows[..] {
                return row.write(out);
            }
            let heads =
                ["size", "file", "schedule", "predicted", "lower bound", "gap", "best built-in"];
            let table = [heads.map(String::from)].into_iter().chain(rows.iter().map(Row::cells));
            output::table(out, &table.collect::<Vec<_>>())
        }),
    }
}
