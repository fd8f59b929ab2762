//! The one way from a name or a path to a proved schedule.

use crate::invocation::Invocation;
use crate::{Builtin, source};
use msccl_compiler::{
    Code, CollectiveKind, Dataflow, Diagnostic, FileId, LowerOptions, Placement, Program, Protocol,
    Rank, Schedule, Severity, Sources, fuse, limits, lower_each, memory, plan, replicate, verify,
    xml,
};
use msccl_dsl::{Algorithm, Argument, Evaluation, Importer};
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::{fmt, fs};

/// How the fault of a schedule that is sound, but for another rank count, begins.
pub const OTHER_RANKS: &str = "the schedule is for";

/// What the user says about a schedule besides its name.
#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    /// Values for a source's parameters.
    pub defines: Vec<(String, Argument)>,
    /// What an XML file computes, in place of its `coll`.
    pub collective: Option<CollectiveKind>,
    /// A source gets it as its parameter `root`, if it has one.
    pub root: Option<Rank>,
    pub instances: Option<u16>,
    /// The most blocks that a source is compiled to on one rank.
    pub block_budget: Option<usize>,
    /// Replaces the author's preference.
    pub protocol: Option<Protocol>,
    /// The rank count that the caller needs. A source gets it as `ranks`, or as `nodes` and `gpus`,
    /// if it has those parameters. A schedule for another count is rejected.
    pub ranks: Option<usize>,
    /// The nodes that share those ranks; one unless given.
    pub nodes: Option<usize>,
    /// The nodes of the job that selection loads it for. A source gets it as `job_nodes`, so that it
    /// can require a shape of jobs and still be checked and run anywhere.
    pub job_nodes: Option<usize>,
    /// Compiles a source for this placement alone, which takes half the time.
    pub placement: Option<Placement>,
}

impl LoadOptions {
    /// Calls `load` with these options, and without their rank count if the schedule is not for
    /// it. A schedule that was built and failed its proof is at fault for any number of ranks.
    pub fn or_own_size(
        &self,
        load: impl Fn(&LoadOptions) -> Result<Loaded, LoadError>,
    ) -> Result<Loaded, LoadError> {
        Ok(self.or_own_size_with_failure(load)?.0)
    }

    /// Also gives what the first attempt failed with, if the second one was needed.
    pub fn or_own_size_with_failure(
        &self,
        load: impl Fn(&LoadOptions) -> Result<Loaded, LoadError>,
    ) -> Result<(Loaded, Option<LoadError>), LoadError> {
        let disproved =
            |it: &LoadError| matches!(it, LoadError::Rejected(it) if it.program.is_some());
        let failure = match load(self) {
            Err(failure) if !disproved(&failure) => failure,
            settled => return Ok((settled?, None)),
        };
        let requires_other_shape = self.job_nodes.is_some()
            && matches!(&failure, LoadError::Rejected(it)
                if it.diagnostics.iter().any(|it| it.code == Code::Require));
        let is_for_others = |it: &Loaded| Some(it.schedule.header().shape.ranks) != self.ranks;
        match load(&LoadOptions { ranks: None, nodes: None, job_nodes: None, ..self.clone() }) {
            Ok(loaded) if requires_other_shape || is_for_others(&loaded) => {
                Ok((loaded, Some(failure)))
            }
            Err(fault) if disproved(&fault) => Err(fault),
            _ => Err(failure),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Loaded {
    pub schedule: Schedule,
    /// With a note for each line that the source printed. Their spans point into the schedule's sources.
    pub warnings: Vec<Diagnostic>,
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("cannot read `{path}`: {cause}")]
    Unreadable { path: String, cause: io::Error },
    /// An option that does not apply to the schedule.
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Rejected(Box<Rejection>),
}

/// Why a schedule was rejected.
#[derive(Clone, Debug)]
pub struct Rejection {
    /// At least one error, and any warnings.
    pub diagnostics: Vec<Diagnostic>,
    pub sources: Sources,
    /// The program whose steps the diagnostics name, if loading came so far.
    pub program: Option<Arc<Program>>,
}

/// One line for each error, with its place.
impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let errors = self.diagnostics.iter().filter(|it| it.severity == Severity::Error);
        for (index, error) in errors.enumerate() {
            if index > 0 {
                writeln!(f)?;
            }
            if let Some(place) = error.labels.iter().find_map(|it| self.sources.locate(it.span)) {
                write!(f, "{place}: ")?;
            }
            write!(f, "{error}")?;
        }
        Ok(())
    }
}

/// What the loader is busy with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[warn(missing_docs)]
pub enum Stage {
    /// Reading and parsing the files.
    Reading,
    /// Running a source's loops, to find its assignments.
    Evaluating,
    /// Turning those into thread blocks of steps.
    Lowering,
    /// Proving the result.
    Verifying,
}

/// Reads, compiles and proves MSCCL XML, a compiled plan, a source file or a built-in.
pub fn load(name_or_path: &str, options: &LoadOptions) -> Result<Loaded, LoadError> {
    load_with_progress(name_or_path, options, &|_| ())
}

/// As [`load`], and calls `progress` as each stage starts.
pub fn load_with_progress(
    name_or_path: &str,
    options: &LoadOptions,
    progress: &dyn Fn(Stage),
) -> Result<Loaded, LoadError> {
    progress(Stage::Reading);
    // A built-in's name means the same in every folder; `./name` names a file.
    let Some(invocation) = Invocation::parse(name_or_path) else {
        return load_text(
            name_or_path,
            read_schedule(name_or_path)?,
            options,
            &source::import,
            progress,
        );
    };
    let invocation = invocation.map_err(LoadError::Usage)?;
    let options = &LoadOptions {
        defines: [&invocation.arguments[..], &options.defines].concat(),
        nodes: options.nodes.filter(|_| !invocation.sets_groups()),
        ..options.clone()
    };
    let (importer, builtin) = (&source::import, Some(invocation.to_string()));
    let mut loader = Loader {
        options,
        importer,
        progress,
        builtin,
        sources: Sources::default(),
        warnings: Vec::new(),
    };
    let schedule = loader.schedule(invocation.builtin.name, invocation.builtin.source.into())?;
    Ok(Loaded { schedule, warnings: loader.warnings })
}

/// As [`load_with_progress`], for a text that is at hand and would be at the path `name`.
pub fn load_text(
    name: &str,
    text: Arc<str>,
    options: &LoadOptions,
    importer: Importer<'_>,
    progress: &dyn Fn(Stage),
) -> Result<Loaded, LoadError> {
    let mut loader = Loader {
        options,
        importer,
        progress,
        builtin: None,
        sources: Sources::default(),
        warnings: Vec::new(),
    };
    let schedule = loader.schedule(name, text)?;
    Ok(Loaded { schedule, warnings: loader.warnings })
}

/// As [`load`], for assignments that were made without a source. Their spans point into `sources`.
pub fn load_dataflow(
    dataflow: Dataflow,
    sources: Sources,
    options: &LoadOptions,
) -> Result<Loaded, LoadError> {
    let (importer, progress) = (&source::import, &|_| ());
    let loader =
        Loader { options, importer, progress, builtin: None, sources, warnings: Vec::new() };
    loader.refuse_defines("a schedule that a program built")?;
    Ok(Loaded { schedule: loader.lowered(dataflow)?, warnings: loader.warnings })
}

/// The text of a schedule's file, for [`load_text`].
pub fn read_schedule(path: &str) -> Result<Arc<str>, LoadError> {
    let unreadable = |cause| LoadError::Unreadable { path: path.to_owned(), cause };
    let file = fs::File::open(path).map_err(|cause| unreadable(with_suggestion(path, cause)))?;
    let stated_length = file.metadata().map_err(unreadable)?.len();
    let mut bytes = Vec::new();
    if stated_length <= limits::FILE_BYTES {
        bytes.reserve_exact(stated_length as usize);
        // A pipe states no length.
        file.take(limits::FILE_BYTES + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    }
    if stated_length.max(bytes.len() as u64) > limits::FILE_BYTES {
        let message = format!("`{path}` is past the limit of {} bytes", limits::FILE_BYTES);
        let diagnostics = vec![Diagnostic::error(Code::Limit, message)];
        let rejection = Rejection { diagnostics, sources: Sources::default(), program: None };
        return Err(LoadError::Rejected(Box::new(rejection)));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into())
}

enum Format {
    Xml,
    Plan,
    Source,
}

impl Format {
    /// RCCL reads files of any name, so the text decides. The name only picks the error for a file
    /// that starts like neither XML nor JSON.
    fn of(path: &str, text: &str) -> Self {
        let extension = Path::new(path).extension().unwrap_or_default();
        match text.trim_start().chars().next() {
            Some('<') => Format::Xml,
            Some('{') => Format::Plan,
            _ if extension.eq_ignore_ascii_case("xml") => Format::Xml,
            _ if extension.eq_ignore_ascii_case("json") => Format::Plan,
            _ => Format::Source,
        }
    }
}

struct Loader<'a> {
    options: &'a LoadOptions,
    importer: Importer<'a>,
    /// For a built-in, its name with its arguments.
    builtin: Option<String>,
    progress: &'a dyn Fn(Stage),
    sources: Sources,
    warnings: Vec<Diagnostic>,
}

impl Loader<'_> {
    fn schedule(&mut self, path: &str, text: Arc<str>) -> Result<Schedule, LoadError> {
        let file = self.sources.add(path, Arc::clone(&text));
        match Format::of(path, &text) {
            Format::Xml => self.xml(&text, file).and_then(|it| self.replicated(it)),
            Format::Plan => self.plan(&text, file).and_then(|it| self.replicated(it)),
            Format::Source if text.starts_with("plan \"") => Err(LoadError::Usage(format!(
                "`{path}` is a plan listing, which is only for reading; compile with --emit json"
            ))),
            Format::Source => self.source(file),
        }
    }

    fn xml(&mut self, text: &str, file: FileId) -> Result<Schedule, LoadError> {
        self.refuse_defines("MSCCL XML")?;
        let LoadOptions { collective, root, .. } = *self.options;
        let (program, warnings) = xml::read(text, file, xml::ReadOptions { collective, root })
            .map_err(|faults| self.reject(faults, None))?;
        self.warnings = warnings;
        // Faults are found in the program as written, where each step is one line of the file.
        let guess = program.shape().collective.root();
        let guess = guess.filter(|_| root.is_none() && !xml::states_root(text, file));
        let as_written = self.prove(vec![program]).map_err(|it| mention_guess(it, guess))?;
        // The first program still has any copies onto themselves, which the next proof drops again.
        let Some(fused) = fuse(as_written.proofs()[0].program()) else { return Ok(as_written) };
        drop(as_written);
        self.prove(vec![fused])
    }

    fn plan(&self, text: &str, file: FileId) -> Result<Schedule, LoadError> {
        self.refuse_defines("a compiled plan")?;
        self.prove(plan::read(text, file).map_err(|faults| self.reject(faults, None))?)
    }

    fn source(&mut self, file: FileId) -> Result<Schedule, LoadError> {
        let algorithm = Algorithm::parse(&mut self.sources, file, self.importer)
            .map_err(|faults| self.reject(faults, None))?;
        (self.progress)(Stage::Evaluating);
        let mut arguments = source::arguments(algorithm.signature(), self.options);
        let order = match self.builtin {
            Some(_) => source::take_order(algorithm.signature(), &mut arguments)
                .map_err(LoadError::Usage)?,
            None => None,
        };
        let Evaluation { dataflow, printed, .. } = algorithm.run(&arguments);
        self.warnings = printed;
        let mut dataflow = dataflow.map_err(|faults| match &faults[..] {
            [Diagnostic { code: Code::Parameter, message, help: Some(help), .. }] => {
                LoadError::Usage(format!("{message}; {help}"))
            }
            _ => self.reject(faults, None),
        })?;
        order.map_or(Ok(()), |it| it.apply(&mut dataflow)).map_err(LoadError::Usage)?;
        dataflow.header.name = self.builtin.take().unwrap_or(dataflow.header.name);
        self.lowered(dataflow)
    }

    fn lowered(&self, dataflow: Dataflow) -> Result<Schedule, LoadError> {
        (self.progress)(Stage::Lowering);
        let instances = self.options.instances.unwrap_or(1);
        let block_budget =
            self.options.block_budget.unwrap_or(LowerOptions::default().block_budget);
        let lowering = LowerOptions { instances, block_budget };
        let wanted =
            |placement: &Placement| self.options.placement.is_none_or(|it| it == *placement);
        let placements: Vec<_> = Placement::ALL.into_iter().filter(wanted).collect();
        self.check_memory(&dataflow, u64::from(instances) * placements.len() as u64)?;
        let programs = lower_each(&dataflow, &placements, &lowering);
        drop(dataflow);
        self.prove(programs.map_err(|faults| self.reject(faults, None))?)
    }

    /// `copies` counts the instances of each placement.
    fn check_memory(&self, dataflow: &Dataflow, copies: u64) -> Result<(), LoadError> {
        let messages = dataflow.assignments.iter().map(|it| {
            it.sources.iter().filter(|source| source.rank != it.destination.rank).count().max(1)
                as u64
        });
        let (header, bytes) =
            (&dataflow.header, messages.sum::<u64>() * copies * memory::BYTES_TO_LOWER);
        memory::check(&header.name, bytes)
            .map_err(|fault| self.reject(vec![fault.label(header.span, "this schedule")], None))
    }

    fn refuse_defines(&self, format: &str) -> Result<(), LoadError> {
        let Some((name, _)) = self.options.defines.first() else { return Ok(()) };
        Err(LoadError::Usage(format!("cannot set `{name}`: {format} has no parameters")))
    }

    /// Cuts a schedule that was already a program into the instances that the options ask for.
    fn replicated(&self, schedule: Schedule) -> Result<Schedule, LoadError> {
        let Some(instances @ 2..) = self.options.instances else { return Ok(schedule) };
        let copies: Result<_, _> =
            schedule.programs().map(|it| replicate(&it, instances)).collect();
        self.prove(copies.map_err(|faults| self.reject(faults, None))?)
    }

    /// Holds the programs against the options, then proves them.
    fn prove(&self, mut programs: Vec<Program>) -> Result<Schedule, LoadError> {
        for program in &mut programs {
            program.header.protocol = self.options.protocol.unwrap_or(program.header.protocol);
            self.check_options(program)?;
        }
        (self.progress)(Stage::Verifying);
        let programs: Vec<Arc<Program>> = programs.into_iter().map(Arc::new).collect();
        Schedule::prove(programs.iter().cloned(), self.sources.clone())
            .map_err(|faults| self.reject(faults, first_at_fault(&programs)))
    }

    fn check_options(&self, program: &Program) -> Result<(), LoadError> {
        let (shape, options) = (program.shape(), self.options);
        let (kind, root) = (shape.collective.kind(), shape.collective.root());
        let usage = |message| Err(LoadError::Usage(message));
        if let Some(wanted) = options.collective.filter(|wanted| *wanted != kind) {
            return usage(format!("the schedule computes {kind}, not {wanted}"));
        }
        match (options.root, root) {
            (Some(_), None) => return usage(format!("a root was given, but {kind} has none")),
            (Some(wanted), Some(root)) if wanted != root => {
                return usage(format!("the schedule's root is {root}, not {wanted}"));
            }
            _ => {}
        }
        let Some(wanted) = options.ranks.filter(|wanted| *wanted != shape.ranks) else {
            return Ok(());
        };
        let message = format!("{OTHER_RANKS} {} ranks, not {wanted}", shape.ranks);
        let fault = Diagnostic::error(Code::Shape, message).label(program.header.span, "here");
        Err(self.reject(vec![fault], None))
    }

    fn reject(&self, faults: Vec<Diagnostic>, program: Option<Arc<Program>>) -> LoadError {
        let diagnostics = self.warnings.iter().cloned().chain(faults).collect();
        let sources = self.sources.clone();
        LoadError::Rejected(Box::new(Rejection { diagnostics, sources, program }))
    }
}

/// A wrong guess of an XML file's root shows as other faults, so the first of them names the guess.
fn mention_guess(mut error: LoadError, guess: Option<Rank>) -> LoadError {
    if let (LoadError::Rejected(rejection), Some(root)) = (&mut error, guess)
        && let Some(fault) =
            rejection.diagnostics.iter_mut().find(|it| it.severity == Severity::Error)
    {
        let note = format!(
            "the file names no root, so it was taken to be rank {root}; \
             give another with --root, or with `root` in the `algo` element"
        );
        fault.help = Some(fault.help.take().map_or(note.clone(), |help| format!("{help}\n{note}")));
    }
    error
}

/// A missing file may be a misspelt built-in.
fn with_suggestion(path: &str, cause: io::Error) -> io::Error {
    match Builtin::closest(path) {
        Some(name) if cause.kind() == io::ErrorKind::NotFound => io::Error::new(
            cause.kind(),
            format!("no such file or built-in; did you mean `{name}`?"),
        ),
        _ => cause,
    }
}

/// Of programs that together were rejected, the first that is at fault.
fn first_at_fault(programs: &[Arc<Program>]) -> Option<Arc<Program>> {
    let (last, others) = programs.split_last()?;
    let fails = |program: &&Arc<Program>| {
        program.placements.iter().any(|&placement| verify(Arc::clone(program), placement).is_err())
    };
    Some(Arc::clone(others.iter().find(fails).unwrap_or(last)))
}
