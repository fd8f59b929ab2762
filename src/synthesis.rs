//! The best schedules for a machine, as sources, and what is predicted of them.

use crate::table::table;
use crate::{Error, Machine, Result, by_name, size};
use msccl_compiler::{Collective, CollectiveKind, Form, Placement, Protocol, Rank, Shape};
use msccl_synthesis::{Call, Choice, DEFAULT_CHUNKS, Request};
use serde::{Serialize, Serializer};
use std::fmt;
use std::time::{Duration, Instant};

/// What to derive a schedule for, and the limits of the search.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Goal {
    /// The collective that the schedule is to compute.
    pub collective: CollectiveKind,
    /// The sizes of call to derive schedules for, in bytes of a rank's larger buffer, ascending.
    pub sizes: Vec<u64>,
    /// The root of a broadcast or reduce. It is 0 unless given.
    pub root: Option<u16>,
    /// Whether the times of in-place calls decide. The schedule serves both placements.
    pub in_place: bool,
    /// The most chunks that a rank's share is cut in.
    pub max_chunks: usize,
    /// The most messages on the way of any chunk.
    pub max_hops: Option<usize>,
    /// After this long, the best so far is taken.
    pub time_limit: Option<Duration>,
    /// Whether the file may share a folder with those of other sizes, and so is named after its size
    /// even if it is the only one. True unless changed.
    pub for_folder: bool,
}

impl Goal {
    /// The default of [`max_chunks`](Self::max_chunks).
    pub const DEFAULT_CHUNKS: usize = DEFAULT_CHUNKS;

    /// A goal for out-of-place calls of these sizes, with the default limits.
    pub fn new(collective: CollectiveKind, sizes: impl Into<Vec<u64>>) -> Goal {
        Goal {
            collective,
            sizes: sizes.into(),
            root: None,
            in_place: false,
            max_chunks: DEFAULT_CHUNKS,
            max_hops: None,
            time_limit: None,
            for_folder: true,
        }
    }

    fn checked_collective(&self) -> Result<Collective> {
        let kind = self.collective;
        if self.root.is_some() && !kind.is_rooted() {
            return Err(Error::Usage(format!("a root was given, but {kind} has none")));
        } else if self.sizes.is_empty() || !self.sizes.is_sorted_by(|a, b| a < b) {
            return Err(Error::Usage(
                "synthesis takes one size or more, in ascending order".into(),
            ));
        } else if self.max_chunks == 0 {
            return Err(Error::Usage("a share is cut in at least 1 chunk".into()));
        }
        let collective = Collective::standard(kind, Rank(self.root.unwrap_or(0)));
        Ok(collective.ok_or(msccl_synthesis::Error::Unsupported(kind))?)
    }
}

/// A schedule for each stretch of the sizes that were asked for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Synthesis {
    /// The schedules. Written to one folder, they are ready for MSCCL_ALGO_DIR.
    pub files: Vec<SynthesisedFile>,
    /// What is predicted for each size that was asked for.
    pub results: Vec<SynthesisResult>,
    /// Why a better schedule may exist.
    pub notes: Vec<String>,
    /// What the names of all files for this collective and root start with.
    pub stem: String,
    heading: String,
}

/// A derived schedule, as a file that has yet to be written.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SynthesisedFile {
    /// The file's name, after the first size that it was chosen for, such as `allgather_synth_64M.msccl`.
    pub name: String,
    /// The file's text in the schedule language, which [`Source::from_text`](crate::Source::from_text)
    /// takes.
    pub text: String,
}

/// The schedule for one size.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SynthesisResult {
    /// The size that was asked for, in bytes of a rank's larger buffer.
    pub bytes: u64,
    /// The name of one of the synthesis's files.
    pub file: String,
    /// The smallest call that the file says it is for.
    pub min_bytes: u64,
    /// The largest such call, if it has a limit.
    pub max_bytes: Option<u64>,
    /// The built-in that it is, if the search found nothing faster.
    pub builtin: Option<String>,
    /// How many chunks a rank's share is cut in.
    pub chunks: usize,
    /// The most messages on the way of any chunk.
    pub hops: usize,
    /// The form in which it would run.
    #[serde(with = "by_name")]
    pub form: Form,
    /// The protocol with which it would run.
    #[serde(with = "by_name")]
    pub protocol: Protocol,
    /// Its simulated time, in microseconds.
    pub time_us: f64,
    /// How long its busiest link needs for its data alone.
    pub busiest_link_us: f64,
    /// The least time that any schedule could take on this machine.
    pub lower_bound_us: f64,
    /// What sets that bound: `latency`, or the machine's narrowest place.
    pub bound_set_by: String,
    /// `time_us` divided by the bound, so 1 is optimal. `None` if the bound is zero.
    pub gap: Option<f64>,
    /// The name of the fastest built-in at this size, if any can run.
    pub best_builtin: Option<String>,
    /// That built-in's simulated time.
    pub best_builtin_us: Option<f64>,
}

impl Machine {
    /// Derives the best schedules for all ranks of this machine.
    pub fn synthesise(&self, goal: &Goal) -> Result<Synthesis> {
        self.synthesise_with_progress(goal, &|_| ())
    }

    /// As [`Machine::synthesise`], and tells `progress` of each stage as it starts.
    pub fn synthesise_with_progress(
        &self,
        goal: &Goal,
        progress: &(dyn Fn(&str) + Sync),
    ) -> Result<Synthesis> {
        let deadline = goal.time_limit.and_then(|limit| Instant::now().checked_add(limit));
        let (kind, topology) = (goal.collective, self.with_block_limits(self.whole()?));
        let request = Request {
            placement: if goal.in_place { Placement::InPlace } else { Placement::OutOfPlace },
            most_chunks: goal.max_chunks,
            most_hops: goal.max_hops,
            deadline,
            progress,
            ..Request::new(&topology, goal.checked_collective()?)
        };
        let choices = msccl_synthesis::synthesise(&request, &goal.sizes)?;

        let mut notes = Vec::new();
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            notes.push("the time limit was reached, so a longer search may find better".into());
        }
        if !request.fits_a_table() {
            notes.push(
                "the machine is too large for a table of routes, so only built-ins competed".into(),
            );
        }
        let stem = match request.collective.root() {
            Some(root) => format!("{kind}_root{root}_synth"),
            None => format!("{kind}_synth"),
        };
        let (mut files, mut results) = (Vec::new(), Vec::new());
        for choice in &choices {
            let algorithm = match goal.for_folder || choices.len() > 1 {
                true => format!("{stem}_{}", size::format(choice.calls[0].bytes)),
                false => stem.clone(),
            };
            let name = format!("{algorithm}.msccl");
            results.extend(
                choice.calls.iter().map(|it| SynthesisResult::new(&request, choice, &name, it)),
            );
            files
                .push(SynthesisedFile { name, text: choice.source.text(&algorithm, choice.sizes) });
        }
        let heading =
            format!("{kind}, {}, {} ranks on {}", request.placement, topology.ranks(), self.name());
        Ok(Synthesis { files, results, notes, stem, heading })
    }
}

#[doc(hidden)]
impl From<msccl_synthesis::Error> for Error {
    fn from(error: msccl_synthesis::Error) -> Self {
        match error {
            msccl_synthesis::Error::Rejected(_) => Error::Failed(error.to_string()),
            _ => Error::Usage(error.to_string()),
        }
    }
}

impl SynthesisResult {
    fn new(request: &Request<'_>, choice: &Choice, file: &str, call: &Call) -> Self {
        let Call { bytes, prediction, ref best_builtin } = *call;
        let (collective, ranks) = (request.collective.clone(), request.topology.ranks());
        let shape = Shape { collective, ranks, segment_chunks: 1 };
        let bounds = msccl_cost::lower_bounds(&shape, request.placement, request.topology, bytes)
            .expect("a standard collective has bounds");
        let lower_bound_us = bounds.latency_us.max(bounds.bandwidth_us);
        SynthesisResult {
            bytes,
            file: file.to_owned(),
            min_bytes: choice.sizes.min,
            max_bytes: choice.sizes.max,
            builtin: choice.builtin.clone(),
            chunks: choice.chunks,
            hops: choice.hops,
            form: prediction.form,
            protocol: prediction.protocol,
            time_us: prediction.time_us,
            busiest_link_us: choice.link_us_per_byte * bytes as f64,
            lower_bound_us,
            bound_set_by: if bounds.latency_us > bounds.bandwidth_us {
                "latency".into()
            } else {
                bounds.bottleneck
            },
            gap: (lower_bound_us > 0.0).then(|| prediction.time_us / lower_bound_us),
            best_builtin: best_builtin.as_ref().map(|it| it.0.clone()),
            best_builtin_us: best_builtin.as_ref().map(|it| it.1),
        }
    }

    fn schedule(&self) -> String {
        let count = |number, noun| format!("{number} {noun}{}", if number == 1 { "" } else { "s" });
        match &self.builtin {
            Some(name) => format!("the built-in {name}"),
            None => format!("{}, {}", count(self.chunks, "chunk"), count(self.hops, "hop")),
        }
    }

    fn best_builtin(&self) -> String {
        let best = self.best_builtin_us.zip(self.best_builtin.as_ref());
        best.map_or("none runs here".into(), |(time_us, name)| format!("{time_us:.2} us ({name})"))
    }

    fn write(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let SynthesisResult { time_us, form, protocol, .. } = self;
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

/// One size gives its result alone, and several give `results`.
impl Serialize for Synthesis {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match &self.results[..] {
            [result] => result.serialize(to),
            results => to.collect_map([("results", results)]),
        }
    }
}

impl fmt::Display for Synthesis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.heading)?;
        if let [result] = &self.results[..] {
            return result.write(f);
        }
        let heading =
            ["size", "file", "schedule", "predicted", "lower bound", "gap", "best built-in"];
        let mut rows = vec![heading.map(String::from)];
        rows.extend(self.results.iter().map(SynthesisResult::cells));
        f.write_str(&table(&rows))
    }
}
