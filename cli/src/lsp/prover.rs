//! The child process that evaluates, proves and simulates one file.
//!
//! It reads one [`Job`] as a line of JSON, and writes a line for each [`Report`] as soon as it has
//! it. It ends when its input closes, so it cannot outlive the server.

use super::analysis::Analysis;
use super::findings::{Finding, findings, import_of};
use super::positions::{Lines, Position};
use super::workspace::Texts;
use crate::failure::{Failure, Outcome};
use crate::{machine, output};
use msccl::{Call, DEFAULT_VIEW_BYTES, Error, Machine, Schedule, Source, size};
use msccl_compiler::{Dataflow, Sources, Span};
use msccl_dsl::{Algorithm, Argument, BufferShape};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

/// What the user set in the editor.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    topology: Option<String>,
    /// A number, or text such as `64K`.
    bytes: Option<Value>,
    /// Each goes to the sources that have a parameter of its name.
    defines: BTreeMap<String, Value>,
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub name: String,
    pub is_xml: bool,
    pub texts: Texts,
    pub settings: Settings,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    Buffers(Vec<BufferNote>),
    Findings(Vec<Finding>),
    /// What to show at the ends of lines.
    Times(Vec<(Position, String)>),
}

#[derive(Serialize, Deserialize)]
pub struct BufferNote {
    pub name: String,
    /// The bytes of the statement that made it.
    pub statement: Option<std::ops::Range<usize>>,
    pub shape: String,
}

/// A running prover, which is killed when dropped.
pub struct Prover(Child);

impl Prover {
    /// Another thread hands each report to `tell`, and then `None` when the process has ended.
    pub fn start(job: &Job, tell: impl Fn(Option<Report>) + Send + 'static) -> io::Result<Self> {
        // Unlike the binary's path, this still names the running program after an upgrade.
        let mut command = Command::new("/proc/self/exe");
        command.args(["lsp", "--prover"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut prover = Prover(command.spawn()?);
        let reports = BufReader::new(prover.0.stdout.take().expect("it is piped"));
        std::thread::spawn(move || {
            let lines = reports.lines().map_while(Result::ok);
            lines.map_while(|line| serde_json::from_str(&line).ok()).for_each(|it| tell(Some(it)));
            tell(None);
        });
        let line = serde_json::to_string(job)? + "\n";
        prover.0.stdin.as_mut().expect("it is piped").write_all(line.as_bytes())?;
        Ok(prover)
    }

    /// For a prover whose reports have ended: why, unless it had finished.
    pub fn failure(mut self) -> Option<String> {
        let _input = self.0.stdin.take();
        self.0.wait().map_or_else(
            |error| Some(error.to_string()),
            |it| (!it.success()).then(|| it.to_string()),
        )
    }
}

impl Drop for Prover {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn run() -> Outcome {
    let line = io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
    let job: Job =
        serde_json::from_str(&line).map_err(|it| Failure::Usage(format!("no job: {it}")))?;
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(1);
    });
    match job.prove() {
        Err(Failure::Usage(why) | Failure::Failed(why)) => {
            report(&Report::Findings(vec![Finding::obstacle(why)]))
        }
        other => other,
    }
}

fn report(report: &Report) -> Outcome {
    output::to_stdout(|out| {
        serde_json::to_writer(&mut *out, report)?;
        writeln!(out)
    })
}

fn as_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

impl Job {
    fn prove(&self) -> Outcome {
        let text = self.texts.0.get(&self.name).cloned().unwrap_or_default();
        let analysis = Analysis::new(
            &self.name,
            if self.is_xml { "".into() } else { text.clone() },
            &self.texts,
        );
        let defines = self.defines(&analysis)?;
        let dataflow = if self.is_xml { None } else { self.evaluate(&text, &defines)? };
        let stand_in = |span| {
            let call = dataflow.as_ref().and_then(|it| sole_call(it, span));
            call.or_else(|| import_of(&analysis.outline.imports, analysis.file, span))
        };
        let tell = |(diagnostics, sources): (&[_], &Sources)| {
            report(&Report::Findings(findings(diagnostics, (sources, analysis.file), stand_in)))
        };
        let texts = self.texts.clone();
        let source = Source::with_importer(&self.name, text, move |it| texts.import(it));
        match defines.iter().fold(source, |it, (name, value)| it.define(name, value.clone())).load()
        {
            Ok(schedule) => {
                tell(schedule.warnings_with_spans())?;
                report(&Report::Times(self.times(&schedule)?))
            }
            Err(Error::Rejected(rejection)) => tell(rejection.diagnostics_with_spans()),
            Err(other) => Err(Failure::Usage(format!(
                "not proved: {other}\nin an editor, the setting `defines` stands for -D"
            ))),
        }
    }

    fn defines(&self, analysis: &Analysis) -> Outcome<Vec<(String, Argument)>> {
        let declares =
            |name: &str| analysis.outline.signature.as_ref().is_some_and(|it| it.declares(name));
        let define = |(name, value): (&String, &Value)| match as_text(value).parse() {
            Ok(argument) => Ok((name.clone(), argument)),
            Err(why) => Err(Failure::Usage(format!("the setting `defines.{name}`: {why}"))),
        };
        self.settings.defines.iter().filter(|(name, _)| declares(name)).map(define).collect()
    }

    /// Reports the buffers' shapes, which are known even if evaluation then fails.
    fn evaluate(&self, text: &str, defines: &[(String, Argument)]) -> Outcome<Option<Dataflow>> {
        let mut sources = Sources::default();
        let file = sources.add(&self.name, text);
        let Ok(algorithm) = Algorithm::parse(&mut sources, file, &|it| self.texts.import(it))
        else {
            return Ok(None);
        };
        let mut evaluation = algorithm.run(defines);
        // A statement in a loop makes many buffers, and the first stands for them.
        evaluation.buffers.sort_by_key(|it| it.statement);
        evaluation.buffers.dedup_by(|a, b| (&a.name, a.statement) == (&b.name, b.statement));
        report(&Report::Buffers(evaluation.buffers.iter().map(note).collect()))?;
        Ok(evaluation.dataflow.ok())
    }

    fn times(&self, schedule: &Schedule) -> Outcome<Vec<(Position, String)>> {
        let machine = match self.settings.topology.as_deref().filter(|it| !it.is_empty()) {
            Some(name) => machine::find(name)?,
            None => Machine::default_for(schedule.ranks())?,
        };
        let bytes = self
            .settings
            .bytes
            .as_ref()
            .map_or(Ok(DEFAULT_VIEW_BYTES), |it| size::parse(&as_text(it)));
        let bytes = bytes.map_err(|why| Failure::Usage(format!("the setting `bytes`: {why}")))?;
        let prediction =
            machine::select(&machine, &self.name, &Call::of(schedule))?.simulate(bytes)?;

        let (header, sources) = (schedule.proved().header(), schedule.proved().sources());
        let lines = Lines::new(sources.text(header.span.file).map_or("", |it| it));
        let end_of = |span: Span| lines.end_of(lines.position(span.start as usize).line);
        let (total_us, size) = (prediction.time_us, size::format(bytes));
        let total = format!("{total_us:.2} µs for {size} bytes on {}", machine.name());
        let own = prediction.critical_path.iter().filter(|line| line.span.file == header.span.file);
        let shares = own.map(|line| {
            let percent = 100.0 * line.time_us / total_us;
            (end_of(line.span), format!("{percent:.0}%, {:.2} µs", line.time_us))
        });
        Ok([(end_of(header.span), total)].into_iter().chain(shares).collect())
    }
}

/// The call in the schedule's own file that ran the imported statement at `span`, if only one did.
fn sole_call(dataflow: &Dataflow, span: Span) -> Option<Span> {
    let ends = dataflow.calls.iter().skip(1).map(|it| it.first).chain([dataflow.assignments.len()]);
    let runs = dataflow.calls.iter().zip(ends);
    let runs = runs.filter(|(run, end)| {
        dataflow.assignments[run.first..*end].iter().any(|it| it.span == span)
    });
    let mut calls = runs
        .filter_map(|(run, _)| run.spans.iter().rfind(|it| it.file == dataflow.header.span.file));
    let first = calls.next()?;
    calls.all(|it| it == first).then_some(*first)
}

fn note(buffer: &BufferShape) -> BufferNote {
    let axes: String = buffer.lengths.iter().map(|length| format!("[{length}]")).collect();
    let chunks: u32 = buffer.lengths[1..].iter().product();
    let holders = match buffer.only_on {
        Some(root) => format!("rank {root} alone"),
        None => format!("each of {} ranks", buffer.lengths[0]),
    };
    let plural = if chunks == 1 { "" } else { "s" };
    BufferNote {
        name: buffer.name.clone(),
        statement: buffer.statement.map(Span::bytes),
        shape: format!("`{}{axes}`: {chunks} chunk{plural} on {holders}.", buffer.name),
    }
}
