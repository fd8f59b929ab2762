//! `msccl simulate --counts`: which schedule's routes suit some traffic.

use super::{Args, Subject};
use crate::counts::{self, Traffic};
use crate::failure::{Failure, Outcome};
use crate::topology::Machine;
use crate::{output, size};
use msccl_cost::UnevenSimulation;
use msccl_executor::DataType;
use msccl_selection::Reach;
use serde_json::{Value, json};

const DEFAULT_BYTES: u64 = 32 << 20;

struct Row<'a> {
    file: &'a str,
    algorithm: &'a str,
    /// The size that was asked for, or else that of the largest buffer of any rank.
    bytes: u64,
    simulation: UnevenSimulation,
}

pub fn run(args: &Args, name: &str, machine: &Machine) -> Outcome {
    let (traffic, dtype) = (Traffic::find(name)?, args.dtype.unwrap_or(DataType::F32));
    let load = |file: &String| {
        let word = if counts::names_all_to_all(file) { "alltoall" } else { file };
        let subject = Subject::load(word, machine, &args.options, &args.run)?;
        let shape = subject.selection.candidates()[0].schedule()?.header().shape.clone();
        counts::check_all_to_all(file, shape.collective.kind()).map(|()| (subject, shape.ranks))
    };
    let subjects = args.files.iter().map(load).collect::<Outcome<Vec<_>>>()?;
    let (first, ranks) = (&subjects[0].0.file, subjects[0].1);
    if let Some((odd, own)) = subjects.iter().find(|it| it.1 != ranks) {
        return Err(Failure::Usage(format!(
            "only schedules for one call can be compared: `{first}` is for {ranks} ranks, and `{}` for {own}",
            odd.file
        )));
    }
    let sizes =
        args.bytes.as_ref().map_or(vec![None], |it| it.0.iter().copied().map(Some).collect());
    let mut rows = Vec::new();
    for size in sizes {
        let counts = traffic.counts(ranks, dtype, (size, DEFAULT_BYTES))?;
        let bytes =
            size.unwrap_or((counts.most_sent().max(counts.most_received()) * dtype.size()) as u64);
        for (subject, _) in &subjects {
            let selection = &subject.selection;
            let candidate = &selection.candidates()[selection.choose(bytes, Reach::Expected)?];
            let share = |from: usize, to: usize| (counts.0[from][to] * dtype.size()) as u64;
            let simulation =
                msccl_cost::simulate_uneven(&candidate.routes()?, share, &subject.topology)
                    .map_err(|reason| {
                        Failure::Usage(format!(
                            "`{}` cannot carry uneven shares: {reason}",
                            candidate.name
                        ))
                    })?;
            rows.push(Row { file: &subject.file, algorithm: &candidate.name, bytes, simulation });
        }
    }
    if args.json {
        let results: Value = rows.iter().map(Row::to_json).collect();
        return output::json(
            &json!({"topology": machine.name, "ranks": ranks, "counts": name, "results": results}),
        );
    }
    output::to_stdout(|out| {
        let mark = if subjects.len() > 1 { "; * marks the fastest" } else { "" };
        writeln!(out, "Predicted alltoallv of {name}, {ranks} ranks on {}{mark}.\n", machine.name)?;
        let heading = ["BYTES", "SCHEDULE", "TIME (us)", "HOPS", "MOVED (B)", "BUSIEST"]
            .map(String::from)
            .into();
        let lines =
            rows.chunks(subjects.len()).flat_map(|rivals| rivals.iter().map(|it| it.cells(rivals)));
        output::table(out, &[heading].into_iter().chain(lines).collect::<Vec<_>>())
    })
}

impl Row<'_> {
    /// `rivals` are the rows of its size, itself included.
    fn cells(&self, rivals: &[Row<'_>]) -> Vec<String> {
        let UnevenSimulation { time_us, hops, moved_bytes, links } = &self.simulation;
        let is_fastest =
            rivals.len() > 1 && rivals.iter().all(|it| it.simulation.time_us >= *time_us);
        let busiest = links
            .first()
            .map(|it| format!("{}, {:.0}% of the time", it.name, 100.0 * it.busy_us / time_us));
        vec![
            size::format(self.bytes),
            if counts::names_all_to_all(self.file) { self.algorithm } else { self.file }.into(),
            format!("{time_us:.2}{}", if is_fastest { "*" } else { "" }),
            hops.to_string(),
            moved_bytes.to_string(),
            busiest.unwrap_or("-".into()),
        ]
    }

    fn to_json(&self) -> Value {
        let UnevenSimulation { time_us, hops, moved_bytes, links } = &self.simulation;
        let links: Value = links
            .iter()
            .map(|it| json!({"name": it.name, "bytes": it.bytes, "busy_us": it.busy_us}))
            .collect();
        json!({
            "file": self.file,
            "algorithm": self.algorithm,
            "bytes": self.bytes,
            "time_us": time_us,
            "hops": hops,
            "moved_bytes": moved_bytes,
            "links": links,
        })
    }
}
