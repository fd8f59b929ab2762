//! What a schedule is compiled from, and with which values.

use crate::{Error, Machine, Result, Schedule, by_name};
use msccl_algorithms::invocation::Invocation;
use msccl_algorithms::{
    Argument, LoadError, LoadOptions, Loaded, Stage, import, load_dataflow, load_text,
    load_with_progress, read_schedule,
};
use msccl_compiler::xml::Target;
use msccl_compiler::{CollectiveKind, Dataflow, Placement, Protocol, Rank, Sources};
use msccl_dsl::{Import, Imported};
use serde::Serialize;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

/// The parameters by which a source's author or user sets its number of ranks.
const SIZE_PARAMETERS: [&str; 3] = ["ranks", "nodes", "gpus"];

/// A `.msccl` source, MSCCL XML, a JSON plan or a built-in, with values for its parameters.
///
/// Each file is read once, however often the source or a clone of it is loaded. So later changes on
/// the disk do not reach a schedule that is compiled again, as for another target or machine.
#[derive(Clone)]
pub struct Source {
    name: String,
    body: Body,
    pub(crate) options: LoadOptions,
    progress: Option<Arc<dyn Fn(Stage) + Send + Sync>>,
}

#[derive(Clone)]
enum Body {
    Builtin,
    Text(Arc<str>, Arc<Importer>),
    Dataflow(Arc<Dataflow>, Sources),
}

type Importer = dyn Fn(Import<'_>) -> Result<Imported, String> + Send + Sync;

/// Finds each import on the disk once, and gives the same text ever after.
fn remembering_importer() -> impl Fn(Import<'_>) -> Result<Imported, String> + Send + Sync {
    let known = Mutex::new(HashMap::<(String, String), Imported>::new());
    move |request| {
        let Import::File { from, path } = request else { return import(request) };
        let mut known = known.lock().unwrap_or_else(PoisonError::into_inner);
        let key = (from.to_owned(), path.to_owned());
        let imported = known.get(&key).cloned().map_or_else(|| import(request), Ok)?;
        known.insert(key, imported.clone());
        Ok(imported)
    }
}

impl Source {
    /// Opens a built-in by its name, or a file by its path. A built-in's name means the same in every
    /// folder, so a file of that name needs `./` before it.
    pub fn open(name_or_path: &str) -> Result<Source> {
        match Invocation::parse(name_or_path) {
            Some(_) => Ok(Source::new(name_or_path, Body::Builtin)),
            None => {
                let text = read_schedule(name_or_path)?;
                Ok(Source::with_importer(name_or_path, text, remembering_importer()))
            }
        }
    }

    /// Makes a source from a file's text. `name` stands for its path in diagnostics and imports.
    pub fn from_text(name: &str, text: &str) -> Source {
        Source::with_importer(
            name,
            text.trim_start_matches('\u{feff}').into(),
            remembering_importer(),
        )
    }

    /// For an editor, whose open files are not as they are on the disk.
    #[doc(hidden)]
    pub fn with_importer(
        name: &str,
        text: Arc<str>,
        importer: impl Fn(Import<'_>) -> Result<Imported, String> + Send + Sync + 'static,
    ) -> Source {
        Source::new(name, Body::Text(text, Arc::new(importer)))
    }

    /// Assignments that a program has recorded, whose spans point into `sources`.
    #[doc(hidden)]
    pub fn from_dataflow(dataflow: Dataflow, sources: Sources) -> Source {
        Source::new(&dataflow.header.name.clone(), Body::Dataflow(Arc::new(dataflow), sources))
    }

    fn new(name: &str, body: Body) -> Source {
        Source { name: name.to_owned(), body, options: LoadOptions::default(), progress: None }
    }

    /// The name or path that it was given by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Sets a parameter to a number or a list. Of two values for one name, the later counts.
    #[must_use]
    pub fn define(mut self, name: &str, value: impl Into<Argument>) -> Source {
        self.options.defines.push((name.to_owned(), value.into()));
        self
    }

    /// States what an XML file computes, in place of its `coll`.
    #[must_use]
    pub fn collective(mut self, kind: impl Into<Option<CollectiveKind>>) -> Source {
        self.options.collective = kind.into();
        self
    }

    /// The root of a broadcast, reduce, gather or scatter.
    #[must_use]
    pub fn root(mut self, root: impl Into<Option<u16>>) -> Source {
        self.options.root = root.into().map(Rank);
        self
    }

    /// Cuts each chunk in this many parts, each with blocks and channels of its own.
    #[must_use]
    pub fn instances(mut self, instances: impl Into<Option<u16>>) -> Source {
        self.options.instances = instances.into();
        self
    }

    /// Forces the protocol, in place of the schedule's own preference.
    #[must_use]
    pub fn protocol(mut self, protocol: impl Into<Option<Protocol>>) -> Source {
        self.options.protocol = protocol.into();
        self
    }

    /// Sets `ranks`, or `nodes` and `gpus`, where the source has those parameters. A schedule for
    /// another number of ranks is then rejected.
    #[must_use]
    pub fn for_ranks(mut self, ranks: impl Into<Option<usize>>) -> Source {
        self.options.ranks = ranks.into();
        self
    }

    /// Compiles for this placement alone, which takes half the time.
    #[must_use]
    pub fn for_placement(mut self, placement: impl Into<Option<Placement>>) -> Source {
        self.options.placement = placement.into();
        self
    }

    /// Compiles to the number of blocks that XML for `target` may have. Without this,
    /// [`Schedule::emit`] compiles the source again for that.
    #[must_use]
    pub fn for_target(mut self, target: impl Into<Option<Target>>) -> Source {
        self.options.block_budget = target.into().map(Target::block_limit);
        self
    }

    /// `progress` is told of each stage of a load as it starts.
    #[must_use]
    pub fn on_progress(self, progress: impl Fn(Stage) + Send + Sync + 'static) -> Source {
        Source { progress: Some(Arc::new(progress)), ..self }
    }

    /// Compiles the schedule, and proves it for each placement that it serves.
    pub fn load(&self) -> Result<Schedule> {
        self.load_by(|load| load(&self.options))
    }

    /// As [`Source::load`], but a source whose size was not set fills the machine, if it can.
    pub fn load_on(&self, machine: &Machine) -> Result<Schedule> {
        let Some((ranks, nodes)) = self.size_on(machine) else { return self.load() };
        let options =
            LoadOptions { ranks: Some(ranks), nodes: Some(nodes), ..self.options.clone() };
        self.load_by(|load| options.or_own_size(load))
    }

    /// The ranks and nodes that it would fill `machine` with, unless its size is settled.
    pub(crate) fn size_on(&self, machine: &Machine) -> Option<(usize, usize)> {
        let LoadOptions { defines, ranks, .. } = &self.options;
        let is_set = ranks.is_some() || defines.iter().any(|it| SIZE_PARAMETERS.contains(&&*it.0));
        machine.size().filter(|_| !is_set && self.is_compiled())
    }

    /// False for XML and plans, which are programs already.
    pub(crate) fn is_compiled(&self) -> bool {
        !matches!(&self.body, Body::Text(text, _) if is_program(text))
    }

    /// `attempt` loads with one or more sets of options, and the schedule keeps those that served.
    fn load_by(
        &self,
        attempt: impl FnOnce(
            &dyn Fn(&LoadOptions) -> Result<Loaded, LoadError>,
        ) -> Result<Loaded, LoadError>,
    ) -> Result<Schedule> {
        if self.options.instances == Some(0) {
            return Err(Error::Usage("a schedule has at least 1 instance".into()));
        }
        let progress = &|stage| self.progress.iter().for_each(|tell| tell(stage));
        let latest = std::cell::RefCell::new(self.options.clone());
        let loaded = attempt(&|options| {
            latest.replace(options.clone());
            match &self.body {
                Body::Builtin => load_with_progress(&self.name, options, progress),
                Body::Text(text, importer) => {
                    load_text(&self.name, text.clone(), options, &**importer, progress)
                }
                Body::Dataflow(dataflow, sources) => {
                    load_dataflow(Dataflow::clone(dataflow), sources.clone(), options)
                }
            }
        })?;
        let source = Source { options: latest.into_inner(), progress: None, ..self.clone() };
        Ok(Schedule::new(loaded, source))
    }
}

fn is_program(text: &str) -> bool {
    text.trim_start().starts_with(['<', '{'])
}

/// The names among `sources` that are not those of built-ins or libraries.
pub(crate) fn files_among(sources: &Sources) -> impl Iterator<Item = &str> {
    let is_shipped = |name: &str| {
        let name = name.strip_prefix("library ").unwrap_or(name);
        msccl_algorithms::libraries().any(|it| it == name)
    };
    sources.names().filter(move |name| !is_shipped(name))
}

/// Formats a `.msccl` source, as `msccl fmt` does. `name` stands for its path in diagnostics.
pub fn format_source(name: &str, text: &str) -> Result<String> {
    if is_program(text) {
        let message = format!("`{name}` is XML or a plan; only .msccl sources are formatted");
        return Err(Error::Usage(message));
    }
    let mut sources = Sources::default();
    msccl_dsl::format(sources.add(name, text), text).map_err(|it| Error::rejected(it, &sources))
}

/// A schedule that [`Source::open`] knows by name.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Builtin {
    /// The name that opens it.
    pub name: &'static str,
    /// What it computes.
    #[serde(with = "by_name")]
    pub collective: CollectiveKind,
    /// Always `built-in`, as in a [`Choice`](crate::Choice).
    pub source: &'static str,
    /// The parameters that [`Source::define`] can set.
    pub parameters: Vec<Parameter>,
    /// What it does, for people.
    pub description: &'static str,
    /// Its source, in the schedule language.
    #[serde(skip)]
    pub text: &'static str,
}

/// A parameter of a [`Builtin`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Parameter {
    /// The name that [`Source::define`] takes.
    pub name: &'static str,
    /// The default, if that is a plain number.
    pub default: Option<i64>,
    /// The default as it is written, since it may depend on earlier parameters.
    #[serde(skip)]
    pub written_default: Option<&'static str>,
}

/// All built-ins, grouped by collective.
pub fn builtins() -> impl Iterator<Item = Builtin> {
    msccl_algorithms::Builtin::all().iter().map(|builtin| {
        let signature = builtin.signature();
        let parameters = signature.parameters.iter().map(|parameter| Parameter {
            name: &parameter.name,
            default: parameter.default.as_ref().and_then(|it| it.parse().ok()),
            written_default: parameter.default.as_deref(),
        });
        Builtin {
            name: builtin.name,
            collective: signature.collective,
            source: "built-in",
            parameters: parameters.collect(),
            description: &signature.description,
            text: builtin.source,
        }
    })
}
