//! The users' schedules that the settings name.

use super::settings::{ALGO_DIR, CONFIG, XML_FILES};
use super::{Fabric, SelectError, Settings, config};
use msccl_algorithms::OTHER_RANKS;
use msccl_algorithms::{Builtin, LoadError, LoadOptions, Loaded, load};
use msccl_compiler::{Code, CollectiveKind, Header, Rank, Schedule, Severity, SizeRange, Span};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

/// A proved schedule from a file.
#[derive(Clone, Debug)]
pub struct ScheduleFile {
    pub path: String,
    pub schedule: Arc<Schedule>,
    /// The calls that it is chosen for: the schedule's own range, or its entry's in MSCCL_CONFIG.
    pub sizes: SizeRange,
    /// How the file was loaded. `None` for a schedule that the program gave.
    options: Option<LoadOptions>,
    /// Why it could not be built for the communicator's ranks, if `schedule` is for another count.
    misfit: Option<Misfit>,
}

#[derive(Clone, Debug)]
pub(super) enum Misfit {
    /// The file fixes its rank count, or requires another.
    Meant(String),
    /// The source takes any count, and has an error at this one.
    Fault(String),
}

impl Misfit {
    fn new(failure: &LoadError, own_ranks: usize) -> Misfit {
        let LoadError::Rejected(rejection) = failure else {
            return Misfit::Fault(failure.to_string());
        };
        let errors = rejection.diagnostics.iter().filter(|it| it.severity == Severity::Error);
        let first = failure.to_string().lines().next().unwrap_or_default().to_owned();
        match errors.map(|it| (it.code, &it.message)).next() {
            Some((Code::Shape, message)) if message.starts_with(OTHER_RANKS) => {
                Misfit::Meant(format!("it is for {own_ranks} ranks"))
            }
            Some((Code::Require, _)) => Misfit::Meant(first),
            _ => Misfit::Fault(first),
        }
    }

    pub fn reason(&self) -> &str {
        let (Misfit::Meant(reason) | Misfit::Fault(reason)) = self;
        reason
    }
}

impl ScheduleFile {
    fn given(schedule: &Arc<Schedule>, ranks: usize) -> Self {
        let Header { shape, sizes, .. } = schedule.header();
        let misfit = || Misfit::Meant(format!("it is for {} ranks", shape.ranks));
        ScheduleFile {
            path: source_of(schedule).to_owned(),
            schedule: Arc::clone(schedule),
            sizes: *sizes,
            options: None,
            misfit: (shape.ranks != ranks).then(misfit),
        }
    }

    pub fn name(&self) -> &str {
        &self.schedule.header().name
    }

    pub(super) fn stem(&self) -> &str {
        Path::new(&self.path).file_stem().and_then(|it| it.to_str()).unwrap_or_default()
    }

    pub(super) fn misfit(&self) -> Option<&Misfit> {
        self.misfit.as_ref()
    }

    fn text(&self) -> &str {
        self.schedule.sources().text(self.schedule.header().span.file).map_or("", |text| text)
    }

    /// XML and plans have their root built in, and a source may have it as a parameter.
    fn recompiles_for(&self, root: Rank) -> bool {
        let own = self.schedule.header().shape.collective.root();
        self.options.is_some()
            && own.is_some_and(|own| own != root)
            && !self.text().trim_start().starts_with(['<', '{'])
    }

    /// Another root means reading the file again, and the peers must find what this rank finds.
    pub(super) fn check_unchanged(&self, root: Rank) -> Result<(), SelectError> {
        if self.recompiles_for(root) && super::read_text(&self.path).as_deref() != Ok(self.text()) {
            let problem = format!("`{}` has changed or gone since start-up", self.path);
            return Err(SelectError::Setting { name: "a loaded schedule", problem });
        }
        Ok(())
    }

    /// The schedule for `root`, or why there is none. A limit is an error, since a peer on a host
    /// with more memory would not pass the file over.
    pub(super) fn for_root(
        &self,
        root: Rank,
    ) -> Result<Result<Arc<Schedule>, String>, SelectError> {
        if let Some(options) = self.options.as_ref().filter(|_| self.recompiles_for(root)) {
            return match load(&self.path, &LoadOptions { root: Some(root), ..options.clone() }) {
                Err(LoadError::Rejected(it))
                    if it.diagnostics.iter().any(|it| it.code == Code::Limit) =>
                {
                    Err(SelectError::Compile(it.to_string()))
                }
                loaded => Ok(loaded.map(|it| Arc::new(it.schedule)).map_err(|it| it.to_string())),
            };
        }
        Ok(match self.schedule.header().shape.collective.root() {
            Some(own) if own != root => Err(format!("its root is {own}")),
            _ => Ok(Arc::clone(&self.schedule)),
        })
    }

    pub fn kind(&self) -> CollectiveKind {
        self.schedule.header().shape.collective.kind()
    }

    /// Of what runs and when, so that neither the path nor the layout of the text counts.
    pub(super) fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (digest(&self.schedule), self.sizes.min, self.sizes.max).hash(&mut hasher);
        hasher.finish()
    }
}

/// Of all that a schedule does, without its name and the places in its text.
pub(super) fn digest(schedule: &Schedule) -> u64 {
    let mut hasher = DefaultHasher::new();
    let header = Header { name: String::new(), span: Span::NONE, ..schedule.header().clone() };
    format!("{header:?}").hash(&mut hasher);
    for proof in schedule.proofs() {
        proof.placement().hash(&mut hasher);
        for rank in &proof.program().ranks {
            (rank.scratch_chunks, rank.blocks.len()).hash(&mut hasher);
        }
        for (at, step) in proof.program().steps() {
            (at, &step.waits).hash(&mut hasher);
            for transfer in &step.transfers {
                (&transfer.sources, &transfer.destinations, transfer.count).hash(&mut hasher);
            }
        }
    }
    hasher.finish()
}

/// In the order in which they are tried.
pub(super) fn load_all(
    settings: &Settings,
    fabric: Fabric,
    notes: &mut Vec<String>,
) -> Result<Vec<ScheduleFile>, SelectError> {
    let given = settings.schedules.iter().map(|it| ScheduleFile::given(it, fabric.ranks));
    if let Some(variable) = settings.disabled_by {
        notes.push(format!("{variable}=0, so no schedule files are loaded"));
        return Ok(given.collect());
    }
    let mut wanted = Vec::new();
    if let Some(list) = &settings.config {
        let invalid = |problem| SelectError::Setting { name: CONFIG, problem };
        let entries = config::read(list).map_err(invalid)?.into_iter();
        wanted.extend(entries.map(|it| (CONFIG, it.path, it.protocol, Some(it.sizes))));
    }
    wanted.extend(settings.files.iter().map(|path| (XML_FILES, path.clone(), None, None)));
    if let Some(folder) = &settings.folder {
        let paths = list_folder(folder, settings, notes).map_err(|cause| SelectError::Setting {
            name: ALGO_DIR,
            problem: format!("cannot read `{folder}`: {cause}"),
        })?;
        wanted.extend(paths.into_iter().map(|path| (ALGO_DIR, path, None, None)));
    }
    let (ranks, nodes) = (Some(fabric.ranks), Some(fabric.nodes));
    let load_one = |(setting, path, protocol, sizes): (_, String, _, Option<SizeRange>)| {
        let options =
            LoadOptions { protocol, ranks, nodes, job_nodes: nodes, ..LoadOptions::default() };
        let (Loaded { schedule, warnings }, failure) = (options
            .or_own_size_with_failure(|options| load(&path, options)))
        .map_err(|cause| SelectError::Load { setting, cause })?;
        notes.extend(
            warnings
                .iter()
                .map(|warning| format!("{path}: {}: {warning}", warning.severity.name())),
        );
        let sizes = sizes.unwrap_or(schedule.header().sizes);
        let misfit = failure.map(|it| Misfit::new(&it, schedule.header().shape.ranks));
        Ok(ScheduleFile {
            path,
            schedule: Arc::new(schedule),
            sizes,
            options: Some(options),
            misfit,
        })
    };
    given.map(Ok).chain(wanted.into_iter().map(load_one)).collect()
}

fn list_folder(
    folder: &str,
    settings: &Settings,
    notes: &mut Vec<String>,
) -> std::io::Result<Vec<String>> {
    let entries = std::fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    let mut paths = entries.collect::<std::io::Result<Vec<_>>>()?;
    paths.sort();
    let own_files = [&settings.config, &settings.tuning].into_iter().flatten();
    let own_files: Vec<_> = own_files.flat_map(std::fs::canonicalize).collect();
    paths.retain(|path| {
        let is_own = path.canonicalize().is_ok_and(|it| own_files.contains(&it));
        let wanted = !is_own && is_schedule(path);
        if !wanted {
            notes.push(format!("{ALGO_DIR}: skipped `{}`, which is no schedule", path.display()));
        }
        wanted
    });
    Ok(paths.iter().map(|path| path.display().to_string()).collect())
}

/// RCCL reads files of any name, so one with an unknown extension counts if it opens like MSCCL XML.
/// Hidden files and backups are what editors and archivers leave behind.
fn is_schedule(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    if path.is_dir() || name.starts_with('.') || name.ends_with('~') {
        return false;
    }
    match name.rsplit_once('.') {
        Some((_, "xml" | "json")) => return true,
        Some((_, "msccl")) => return !is_library(path),
        Some((_, "md" | "bak" | "orig")) => return false,
        _ if !path.is_file() => return false,
        _ => {}
    }
    let mut opening = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(4096).read_to_end(&mut opening));
    let text = encoding_rs::UTF_8.decode(&opening).0;
    read.is_ok() && text.trim_start().starts_with('<') && text.contains("<algo")
}

/// A source without an algorithm is there for others to import.
fn is_library(path: &Path) -> bool {
    let opens_algorithm = |line: &str| line.trim_start().starts_with("algorithm");
    super::read_text(&path.to_string_lossy()).is_ok_and(|text| !text.lines().any(opens_algorithm))
}

/// What a candidate calls the place that a schedule came from.
pub(super) fn source_of(schedule: &Schedule) -> &str {
    let name = schedule.sources().name(schedule.header().span.file).unwrap_or_default();
    if Builtin::find(name).is_some() { super::BUILT_IN } else { name }
}
