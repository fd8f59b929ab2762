//! A recording as a file in the Chrome trace format.

use super::{FORMAT, Record, Trace, TracedCall, TracedStep, VERSION};
use crate::{Error, Result};
use msccl_algorithms::read_text_within;
use msccl_compiler::{Program, Rank, Sources, StepRef, limits, plan};
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::HashMap;
use std::io::{self, Write};
use std::path::Path;

/// The transfers and the source lines of a step that its event spells out.
const TRANSFERS_SHOWN: usize = 4;
const LINES_SHOWN: usize = 16;

/// What all events of one step say of it.
struct Caption {
    name: String,
    /// Each is `file:line`. The line with the most of the step's work comes first.
    lines: Vec<String>,
}

impl Caption {
    fn of(at: StepRef, program: &Program, sources: &Sources) -> Self {
        let step = program.step(at);
        let text = plan::list_step(at.rank, step).to_string();
        let mut name = text.lines().take(TRANSFERS_SHOWN).collect::<Vec<_>>().join("; ");
        if step.transfers.len() > TRANSFERS_SHOWN {
            name += &format!("; and {} more", step.transfers.len() - TRANSFERS_SHOWN);
        }
        let mut shares = program.shares(at, |_| 1.0);
        shares.sort_by(|a, b| b.of_working.total_cmp(&a.of_working));
        let statements = (0..step.transfers.len()).flat_map(|it| program.statements(at, it));
        let spans =
            shares.iter().map(|it| it.span).chain(statements.map(|it| program.accountable(&it)));
        let mut lines: Vec<String> = Vec::new();
        for place in spans.filter_map(|span| sources.locate(span)) {
            let line = format!("{}:{}", place.file, place.line);
            if lines.len() < LINES_SHOWN && !lines.contains(&line) {
                lines.push(line);
            }
        }
        Caption { name, lines }
    }
}

impl Record {
    /// Its wait, if any, and its work, on thread `tid`.
    fn events(&self, tid: usize, Caption { name, lines }: &Caption) -> Vec<Value> {
        let place = self.place;
        let mut args = json!(place);
        args["source"] = json!(lines.first());
        if lines.len() > 1 {
            args["other_sources"] = json!(lines[1..].join(", "));
        }
        let event = |category: &str, name: &str, start_us: f64, us: f64| {
            json!({
                "ph": "X", "cat": category, "name": name, "pid": pid(place.rank), "tid": tid,
                "ts": (start_us * 1e3).round() / 1e3, "dur": us, "args": args,
            })
        };
        let wait = event("wait", "waiting", self.started_us - place.waited_us, place.waited_us);
        let work = event("step", name, self.started_us, self.work_us);
        if place.waited_us > 0.0 { vec![wait, work] } else { vec![work] }
    }
}

/// Perfetto takes process 0 and thread 0 for the kernel's idle task.
fn pid(rank: Rank) -> usize {
    rank.index() + 1
}

#[derive(Deserialize)]
struct Stored<M, E> {
    metadata: M,
    #[serde(rename = "traceEvents")]
    events: Vec<E>,
}

#[derive(Deserialize)]
struct Stamp {
    format: String,
    version: u64,
}

#[derive(Deserialize)]
#[serde(tag = "cat", rename_all = "lowercase")]
enum StoredEvent {
    Step {
        ts: f64,
        dur: f64,
        args: TracedStep,
    },
    #[serde(other)]
    Other,
}

impl Trace {
    /// A process for each rank and a thread for each slice of a block, with one event a line.
    #[doc(hidden)]
    pub fn write(
        &self,
        out: &mut dyn Write,
        program: &Program,
        sources: &Sources,
    ) -> io::Result<()> {
        let label = |kind: &str, rank: Rank, tid: usize, name: String| {
            json!({
                "ph": "M", "cat": "__metadata", "name": kind, "pid": pid(rank), "tid": tid,
                "args": {"name": name},
            })
        };
        let ranks = program.shape().all_ranks();
        let processes = ranks.map(|rank| label("process_name", rank, 0, format!("rank {rank}")));
        let mut captions = HashMap::new();
        for at in self.records.iter().map(|it| it.place.at()) {
            captions.entry(at).or_insert_with(|| Caption::of(at, program, sources));
        }
        let captions = &captions;
        let worker = |it: &Record| (it.place.rank, it.place.block, it.place.slice);
        let workers = self.records.chunk_by(|one, other| worker(one) == worker(other));
        let threads = workers.zip(self.call.ranks + 1..).flat_map(|(records, tid)| {
            let (rank, block, slice) = worker(&records[0]);
            let name = label("thread_name", rank, tid, format!("block {block} slice {slice}"));
            let events =
                records.iter().flat_map(move |it| it.events(tid, &captions[&it.place.at()]));
            std::iter::once(name).chain(events)
        });
        write!(out, "{{\"traceEvents\":[")?;
        for (index, event) in processes.chain(threads).enumerate() {
            write!(out, "{}\n{event}", if index == 0 { "" } else { "," })?;
        }
        let metadata = serde_json::to_string(&self.call)?;
        writeln!(out, "\n],\n\"displayTimeUnit\":\"ns\",\n\"metadata\":{metadata}}}")
    }

    /// Reads a file that `msccl run --trace` has written.
    pub fn read(path: impl AsRef<Path>) -> Result<Trace> {
        let name = path.as_ref().display().to_string();
        let invalid = |why: String| {
            Error::Usage(format!("`{name}` is not a trace of `msccl run --trace`: {why}"))
        };
        let text = read_text_within(&name, limits::FILE_BYTES).map_err(Error::Usage)?;
        let stamp: Stored<Stamp, serde::de::IgnoredAny> =
            serde_json::from_str(&text).map_err(|error| invalid(error.to_string()))?;
        let Stamp { format, version } = stamp.metadata;
        if format != FORMAT {
            return Err(invalid(format!("its format is `{format}`")));
        }
        if version != VERSION {
            let message =
                format!("`{name}` is a trace of version {version}; this msccl reads {VERSION}");
            return Err(Error::Usage(message));
        }
        let stored: Stored<TracedCall, StoredEvent> =
            serde_json::from_str(&text).map_err(|error| invalid(error.to_string()))?;
        let records = stored.events.into_iter().filter_map(|event| match event {
            StoredEvent::Step { ts, dur, args } => {
                Some(Record { place: args, started_us: ts, work_us: dur })
            }
            StoredEvent::Other => None,
        });
        Ok(Trace { call: stored.metadata, records: records.collect() })
    }
}
