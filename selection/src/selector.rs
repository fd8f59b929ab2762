//! What a communicator loads at start-up, and the selections that it makes of it.

use super::arrange::Links;
use super::builder::{Builder, Written, without_programs};
use super::comparison::{Comparison, Contender, Priority};
use super::explain::out_of_range;
use super::files::{self, Misfit, ScheduleFile};
use super::selection::Selection;
use super::settings::{Family, NAMES, TUNING_FILE};
use super::{Explanation, Fabric, Reach, SelectError, Settings, TuningTable, builtins, invariance};
use crate::{cache, uneven};
use msccl_algorithms::Builtin;
use msccl_algorithms::invocation::{Invocation, ORDER, base_name};
use msccl_compiler::{CollectiveKind, Placement, Rank, Schedule, SizeRange};
use msccl_cost::{Topology, paths_on};
use msccl_wiring::Paths;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

/// Two builds of one release may predict differently.
const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), ", build ", env!("MSCCL_BUILD"));

#[derive(Debug)]
pub struct Selector {
    settings: Settings,
    fabric: Fabric,
    topology: Topology,
    paths: Paths,
    /// `None` for the topology that the fabric implies.
    topology_digest: Option<u64>,
    /// Only where a host's GPUs are not all joined alike.
    links: Option<Links>,
    files: Vec<ScheduleFile>,
    table: Option<TuningTable>,
    notes: Vec<String>,
    warnings: Vec<String>,
}

impl Selector {
    /// Loads and proves every file that the settings name.
    pub fn new(settings: &Settings, fabric: Fabric) -> Result<Selector, SelectError> {
        let topology = fabric.topology()?;
        let paths = paths_on(&topology, fabric.ranks);
        Self::load(settings, fabric, (topology, paths), None)
    }

    /// As [`Selector::new`], to choose for the first ranks of `topology`.
    pub fn on_topology(
        settings: &Settings,
        fabric: Fabric,
        topology: Topology,
    ) -> Result<Selector, SelectError> {
        fabric.check(topology.ranks())?;
        let paths = paths_on(&topology, fabric.ranks);
        Self::along(settings, fabric, topology, paths)
    }

    /// As [`Selector::on_topology`], for ranks that are known to have these paths.
    pub fn along(
        settings: &Settings,
        fabric: Fabric,
        topology: Topology,
        paths: Paths,
    ) -> Result<Selector, SelectError> {
        fabric.check(topology.ranks())?;
        let mut hasher = DefaultHasher::new();
        let (graph, parameters) = (topology.graph(), topology.parameters);
        let parts: Vec<_> = graph.node_weights().map(|part| (part.kind, part.node)).collect();
        let links: Vec<_> =
            graph.edge_indices().map(|link| (topology.ends(link), graph[link])).collect();
        format!("{parts:?} {links:?} {parameters:?} {paths:?}").hash(&mut hasher);
        for gpu in (0..fabric.ranks).map(|rank| topology.part_of(rank)) {
            (gpu, topology.loaded_uplink(gpu)).hash(&mut hasher);
        }
        Self::load(settings, fabric, (topology, paths), Some(hasher.finish()))
    }

    fn load(
        settings: &Settings,
        fabric: Fabric,
        (mut topology, paths): (Topology, Paths),
        topology_digest: Option<u64>,
    ) -> Result<Selector, SelectError> {
        topology.parameters.job_blocks = (!fabric.cpu).then_some(fabric.blocks as u32);
        let links = topology_digest.and_then(|_| Links::of_uneven(&topology, &paths, fabric.ranks));
        let mut notes = Vec::new();
        let files = files::load_all(settings, fabric, &mut notes)?;
        let table = settings.tuning.as_deref().map(TuningTable::read).transpose();
        let table = table.map_err(|problem| SelectError::Setting { name: TUNING_FILE, problem })?;
        let mut warnings = settings.warnings(&fabric.protocols());
        warnings.extend(cache::obstacle(fabric.ranks));
        for (file, misfit) in files.iter().filter_map(|file| Some((file, file.misfit()?))) {
            let (path, ranks, reason) = (&file.path, fabric.ranks, misfit.reason());
            let lines = if matches!(misfit, Misfit::Fault(_)) { &mut warnings } else { &mut notes };
            lines.push(format!("`{path}` is passed over on {ranks} ranks: {reason}"));
        }
        let settings = settings.clone();
        let mut selector = Selector {
            settings,
            fabric,
            topology,
            paths,
            topology_digest,
            links,
            files,
            table,
            notes,
            warnings,
        };
        selector.check_names().map_err(|problem| SelectError::Setting { name: NAMES, problem })?;
        selector.note_table();
        Ok(selector)
    }

    /// Names and values that are equal on two ranks only if the ranks will always choose alike.
    pub fn fingerprint(&self) -> Vec<(String, String)> {
        let table = self.table.as_ref().map(|table| format!("{:016x}", table.digest()));
        let others = [
            (TUNING_FILE, table.unwrap_or_default()),
            ("the version of msccl", VERSION.to_owned()),
            ("the fabric", format!("{:?}", self.fabric)),
            (
                "the topology",
                self.topology_digest.map(|it| format!("{it:016x}")).unwrap_or_default(),
            ),
            ("the number of loaded schedules", self.files.len().to_string()),
        ];
        let settings = self.settings.fingerprint().into_iter().chain(others);
        let files = self.files.iter().zip(1..).map(|(file, position)| {
            let named = if self.settings.names.0.is_empty() { "" } else { file.stem() };
            let value = format!("{} {:016x} {named}", file.name(), file.digest());
            (format!("loaded schedule {position}"), value.trim_end().to_owned())
        });
        settings.map(|(name, value)| (name.to_owned(), value)).chain(files).collect()
    }

    /// The machine that it chooses for.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// What is worth a line in the log: skipped files, warnings, the tuning table in use.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// What the user asked for and does not get: values of NCCL's variables that cannot be
    /// honoured, and sources that have an error at this rank count.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// In the order in which they are tried, those for other rank counts included.
    pub fn files(&self) -> &[ScheduleFile] {
        &self.files
    }

    /// Whether the user has loaded a schedule of this kind, or has named a built-in one in MSCCL_ALGO.
    pub fn has_user_schedule(&self, kind: CollectiveKind) -> bool {
        self.files.iter().any(|it| it.kind() == kind) || self.named(kind, &[]) == Some(false)
    }

    /// The winners for one kind of call, which are not compiled yet. `root` counts only where there is one.
    pub fn select(
        &self,
        kind: CollectiveKind,
        root: Rank,
        placement: Placement,
    ) -> Result<Selection, SelectError> {
        self.select_all(kind, root, placement).map(Selection::pruned)
    }

    /// As [`Selector::select`], with the candidates that never win kept, so that they can be timed.
    pub fn select_all(
        &self,
        kind: CollectiveKind,
        root: Rank,
        placement: Placement,
    ) -> Result<Selection, SelectError> {
        self.selection(&self.comparison(kind, root, placement)?, kind, placement)
    }

    /// The winners for all-to-alls whose shares are uneven, which keep only a schedule's routes. A
    /// size is the bytes that a rank receives.
    pub fn select_uneven(&self) -> Result<Selection, SelectError> {
        self.select_all_uneven().map(Selection::pruned)
    }

    /// As [`Selector::select_uneven`], with the candidates that never win kept.
    pub fn select_all_uneven(&self) -> Result<Selection, SelectError> {
        let (kind, placement) = (CollectiveKind::AllToAll, Placement::OutOfPlace);
        let unfit = uneven::unfit_builtins(self.fabric);
        let mut comparison = self.comparison_without(unfit, kind, Rank(0), placement)?;
        uneven::reprice(&mut comparison, &self.builder(placement));
        self.selection(&comparison, kind, placement)
    }

    fn selection(
        &self,
        comparison: &Comparison<'_>,
        kind: CollectiveKind,
        placement: Placement,
    ) -> Result<Selection, SelectError> {
        comparison.check_not_empty()?;
        let files = self.files.iter().zip(&comparison.entries);
        let files = files.filter(|(file, _)| file.kind() == kind && file.misfit().is_none());
        let passed_over = files.filter_map(|(file, entry)| {
            let (calls, reason) = match &entry.candidates {
                Err(reason) => ("", reason.clone()),
                Ok(_) if file.sizes == SizeRange::default() => return None,
                Ok(_) => (" of other sizes", out_of_range(file.sizes)),
            };
            Some(format!("`{}` is passed over for {placement} calls{calls}: {reason}", file.path))
        });
        Ok(Selection::new(comparison).with_passed_over(passed_over.collect()))
    }

    /// As [`Selection::of`], under this selector's settings and on its machine.
    pub fn select_for(
        &self,
        schedule: Arc<Schedule>,
        placement: Placement,
    ) -> Result<Selection, SelectError> {
        Selection::built_by(schedule, &self.builder(placement), false)
    }

    /// As [`Selector::select_for`], with only the forms that it would have as a loaded file.
    pub fn select_as_file(
        &self,
        schedule: Arc<Schedule>,
        placement: Placement,
    ) -> Result<Selection, SelectError> {
        Selection::built_by(schedule, &self.builder(placement), true)
    }

    /// The names, with arguments, of the built-ins that compete for such calls on this machine.
    pub fn builtins(&self, kind: CollectiveKind, root: Rank) -> Vec<String> {
        let builder = self.builder(Placement::OutOfPlace);
        let all = builtins::of_kind(kind).flat_map(|it| self.invocations(it, root, &builder));
        all.map(|it| it.to_string()).collect()
    }

    fn builder(&self, placement: Placement) -> Builder<'_> {
        let Selector { settings, fabric, topology, paths, topology_digest, .. } = self;
        Builder {
            settings,
            fabric: *fabric,
            topology,
            paths,
            topology_digest: *topology_digest,
            is_uneven: self.links.is_some(),
            placement,
        }
    }

    /// What one call would run, and why it would run nothing else.
    pub fn explain(
        &self,
        kind: CollectiveKind,
        root: Rank,
        placement: Placement,
        bytes: u64,
        reach: Reach,
    ) -> Result<Explanation, SelectError> {
        let comparison = self.comparison(kind, root, placement)?;
        let chosen = Selection::new(&comparison).choose(bytes, reach)?;
        Ok(Explanation::new(&comparison, chosen, bytes, reach))
    }

    fn comparison(
        &self,
        kind: CollectiveKind,
        root: Rank,
        placement: Placement,
    ) -> Result<Comparison<'_>, SelectError> {
        self.comparison_without(&[], kind, root, placement)
    }

    /// `unfit` has built-ins that stay out unless MSCCL_ALGO names them, each with the reason.
    fn comparison_without(
        &self,
        unfit: &[(&str, &str)],
        kind: CollectiveKind,
        root: Rank,
        placement: Placement,
    ) -> Result<Comparison<'_>, SelectError> {
        let Selector { settings, fabric, .. } = self;
        if kind.is_rooted() && root.index() >= fabric.ranks {
            let problem = format!("{root} is not one of {} ranks", fabric.ranks);
            return Err(SelectError::Setting { name: "the root", problem });
        }
        let mut of_kind = self.files.iter().filter(|file| file.kind() == kind);
        of_kind.try_for_each(|file| file.check_unchanged(root))?;
        let builder = self.builder(placement);
        let (mut contenders, affordable) = self.contenders(unfit, kind, root, &builder)?;
        let call = format!("{kind} on {} ranks", fabric.ranks);
        let mut warning = None;
        let banned =
            |it: &Builtin| settings.family_ban(kind, Family::of_builtin(it.name)).is_some();
        if !affordable && builtins::of_kind(kind).any(banned) {
            let wanted =
                if settings.is_invariant(kind) { "is batch-invariant for" } else { "fits" };
            warning =
                Some(format!("NCCL_ALGO leaves nothing that {wanted} {call}, so msccl chooses"));
            let settings = &settings.without_families();
            contenders = self.contenders(unfit, kind, root, &Builder { settings, ..builder })?.0;
        }
        if settings.is_invariant(kind) {
            invariance::keep_one_class(&mut contenders);
        }
        let tuned = self.table.as_ref().and_then(|table| table.of(kind, *fabric));
        Ok(Comparison { tuned, warning, ..Comparison::new(call, contenders, settings.form) })
    }

    /// The files in their order, and then the pool. Also says whether the pool has a schedule that
    /// MSCCL_ALGO names or that is quick enough to compile.
    fn contenders(
        &self,
        unfit: &[(&str, &str)],
        kind: CollectiveKind,
        root: Rank,
        builder: &Builder<'_>,
    ) -> Result<(Vec<Contender>, bool), SelectError> {
        let files = self.files.iter().map(|file| self.file_contender(file, kind, root, builder));
        let mut contenders = files.collect::<Result<Vec<_>, _>>()?;
        // A file that MSCCL_ALGO names also runs outside its range, if nothing else may.
        if builtins::of_kind(kind).all(|it| self.named(kind, &[it.name]) == Some(false))
            && let Some(first) = contenders.iter().find(|it| it.candidates.is_ok())
        {
            contenders.push(Contender { priority: Priority::Pool, ..first.clone() });
        }
        let mut pool = Vec::new();
        for builtin in builtins::of_kind(kind) {
            let ban =
                self.ban(builder.settings, kind, &[builtin.name], Family::of_builtin(builtin.name));
            let is_unfit =
                |it: &&(&str, &str)| it.0 == builtin.name && self.named(kind, &[it.0]).is_none();
            let ban = ban.or_else(|| Some(unfit.iter().find(is_unfit)?.1.to_owned()));
            let invocations = match ban {
                Some(_) => vec![Invocation::plain(builtin)],
                None => self.invocations(builtin, root, builder),
            };
            pool.extend(invocations.into_iter().map(|it| (it, ban.clone())));
        }
        let is_named = |name: &str| self.named(kind, &[name]) == Some(true);
        builtins::thin_out(&mut pool, self.fabric, is_named);
        let (builtins, affordable) = builtins::contenders(&pool, root, builder)?;
        contenders.extend(builtins);
        let any_named = self.names_of(kind).any(is_named);
        Ok((contenders, affordable || any_named))
    }

    /// The built-in as MSCCL_ALGO gives it. Without arguments there, it is also fitted to the machine.
    fn invocations(
        &self,
        builtin: &'static Builtin,
        root: Rank,
        builder: &Builder<'_>,
    ) -> Vec<Invocation> {
        let rule = self.settings.names.of(builtin.signature().collective);
        let words = rule.iter().flat_map(|rule| &rule.words);
        let given = words.filter_map(|word| Invocation::parse(&word.to_lowercase())?.ok());
        let mut invocations: Vec<_> = given.filter(|it| it.builtin.name == builtin.name).collect();
        if invocations.is_empty() {
            invocations.push(Invocation::plain(builtin));
        }
        // Ranks may list the same words in another order, and a tie goes to the first.
        invocations.sort_by_key(Invocation::to_string);
        if let Some(links) = self.links.as_ref().filter(|_| invocations[0].arguments.is_empty()) {
            invocations.extend(builtins::arrangements(builtin, root, builder, links));
        }
        if self.settings.is_invariant(builtin.signature().collective) {
            invocations = invocations.into_iter().map(invariance::adapt).collect();
        }
        invocations
    }

    fn file_contender(
        &self,
        file: &ScheduleFile,
        kind: CollectiveKind,
        root: Rank,
        builder: &Builder<'_>,
    ) -> Result<Contender, SelectError> {
        let (name, priority) = (file.name(), Priority::File(file.sizes));
        let obstacle = match file.misfit() {
            _ if file.kind() != kind => Some(format!("it computes {}", file.kind())),
            Some(misfit) => Some(misfit.reason().to_owned()),
            None => self.ban(builder.settings, kind, &[name, file.stem()], Family::MSCCL),
        };
        let schedule = match obstacle {
            Some(reason) => Err(reason),
            None => file.for_root(root)?,
        };
        let with_recipe = |it: Arc<Schedule>| Ok((builder.recipe(Arc::clone(&it))?, it));
        let (recipe, schedule) = match schedule.and_then(with_recipe) {
            Ok(found) => found,
            Err(reason) => return Ok(Contender::ruled_out(name, &file.path, priority, reason)),
        };
        let written = Written::of_file(&schedule, &recipe);
        let key = format!(
            "{} {written:?} {}",
            builder.key(&recipe),
            files::source_of(&schedule) == super::BUILT_IN
        );
        let predictions = cache::shared(&key, self.fabric.ranks, || {
            Ok::<_, SelectError>(
                builder.predict_loaded(&recipe, &schedule, written)?.map(without_programs),
            )
        })?;
        Ok(Contender::new(name, &file.path, priority, recipe, &predictions))
    }

    /// Whether MSCCL_ALGO asks for a schedule that has these names, or leaves it out. `None` if neither.
    fn named(&self, kind: CollectiveKind, names: &[&str]) -> Option<bool> {
        // An entry without a prefix speaks only of the collectives of the schedules that it names.
        let names_kind = |word: &String| self.names_of(kind).any(|it| is_word_for(word, it));
        let rule = self.settings.names.of(kind).filter(|rule| rule.words.iter().any(names_kind))?;
        let admitted = rule.admits(|word| names.iter().any(|name| is_word_for(word, name)));
        (!admitted || !rule.excludes).then_some(admitted)
    }

    /// Why MSCCL_ALGO or NCCL_ALGO rules out a schedule that has these names, if one does.
    fn ban(
        &self,
        settings: &Settings,
        kind: CollectiveKind,
        names: &[&str],
        family: Family,
    ) -> Option<String> {
        match self.named(kind, names) {
            Some(true) => None,
            Some(false) => Some(format!("{NAMES}={} leaves it out", settings.names)),
            None => settings.family_ban(kind, family),
        }
    }

    fn names_of(&self, kind: CollectiveKind) -> impl Iterator<Item = &str> {
        let files = self.files.iter().filter(move |it| it.kind() == kind);
        let builtins = builtins::of_kind(kind).map(|builtin| -> &str { builtin.name });
        files.flat_map(|file| [file.name(), file.stem()]).chain(builtins)
    }

    fn check_names(&self) -> Result<(), String> {
        for rule in &self.settings.names.0 {
            let kinds = CollectiveKind::ALL.into_iter();
            let kinds = kinds.filter(|&kind| rule.kind.is_none_or(|it| it == kind));
            let mut valid: Vec<_> = kinds.flat_map(|kind| self.names_of(kind)).collect();
            valid.sort_unstable();
            valid.dedup();
            let is_valid = |word: &&String| valid.iter().any(|it| is_word_for(word, it));
            if let Some(word) = rule.words.iter().find(|word| !is_valid(word)) {
                let scope = rule.kind.map(|kind| format!(" for {kind}")).unwrap_or_default();
                let valid = valid.join(", ");
                return Err(format!("`{word}` is no algorithm{scope}; the algorithms are {valid}"));
            }
            for invocation in
                rule.words.iter().filter_map(|it| Invocation::parse(&it.to_lowercase()))
            {
                Self::check_arguments(&invocation?, rule.excludes)?;
            }
        }
        Ok(())
    }

    fn check_arguments(invocation: &Invocation, excluded: bool) -> Result<(), String> {
        let signature = invocation.builtin.signature();
        let own = signature.parameters.iter().map(|it| &*it.name).chain([ORDER]);
        let valid: Vec<_> = own.filter(|&name| name != "ranks" && name != "root").collect();
        match invocation.arguments.iter().find(|it| excluded || !valid.contains(&&*it.0)) {
            Some(_) if excluded => {
                Err(format!("a list after `^` takes no arguments, as in `{invocation}`"))
            }
            Some((name, _)) => Err(format!(
                "`{name}` cannot be set in `{invocation}`; its parameters are {}",
                valid.join(", ")
            )),
            None => Ok(()),
        }
    }

    fn note_table(&mut self) {
        let Some(table) = &self.table else { return };
        let (ranks, mut notes) = (self.fabric.ranks, Vec::new());
        let mut covered = Vec::new();
        for kind in CollectiveKind::ALL {
            let Some(tuned) = table.of(kind, self.fabric) else { continue };
            covered.push(kind.name());
            for name in tuned
                .algorithms()
                .filter(|&it| self.names_of(kind).all(|own| !is_word_for(it, own)))
            {
                notes.push(format!("{TUNING_FILE}: `{name}` is not loaded, so it is passed over"));
            }
        }
        let covered = if covered.is_empty() { "nothing".to_owned() } else { covered.join(", ") };
        let device = table.device();
        let nodes = self.fabric.nodes;
        let spread = if nodes > 1 { format!(" of {nodes} nodes") } else { String::new() };
        let scope = format!("{covered} on {ranks} ranks{spread}");
        self.notes.push(format!("{TUNING_FILE}: from {device}, covers {scope}"));
        self.notes.extend(notes);
    }
}

/// A built-in's word may have arguments.
fn is_word_for(word: &str, name: &str) -> bool {
    let is_invocation = word.ends_with(')') && Builtin::find(name).is_some();
    name.eq_ignore_ascii_case(if is_invocation { base_name(word) } else { word })
}
