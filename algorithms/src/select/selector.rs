//! What a communicator loads at start-up, and the menus that it makes of it.

use super::files::{self, Misfit, ScheduleFile};
use super::menu::Menu;
use super::offer::{Builder, Candidate, Offer, Standing, Written};
use super::settings::{Family, NAMES, TUNING_FILE};
use super::survey::Survey;
use super::{Explanation, Fabric, Reach, SelectError, Settings, TuningTable, builtins};
use msccl_compiler::{CollectiveKind, Placement, Rank};
use msccl_cost::Topology;

#[derive(Debug)]
pub struct Selector {
    settings: Settings,
    fabric: Fabric,
    topology: Topology,
    files: Vec<ScheduleFile>,
    table: Option<TuningTable>,
    notes: Vec<String>,
    warnings: Vec<String>,
}

impl Selector {
    /// Loads and proves every file that the settings name.
    pub fn new(settings: &Settings, fabric: Fabric) -> Result<Selector, SelectError> {
        let topology = fabric.topology()?;
        let mut notes = Vec::new();
        let files = files::load_all(settings, fabric, &mut notes)?;
        let table = settings.tuning.as_deref().map(TuningTable::read).transpose();
        let table = table.map_err(|problem| SelectError::Setting { name: TUNING_FILE, problem })?;
        let mut warnings = settings.warnings(&fabric.protocols());
        for (file, misfit) in files.iter().filter_map(|file| Some((file, file.misfit()?))) {
            let (path, ranks, reason) = (&file.path, fabric.ranks, misfit.reason());
            let lines = if matches!(misfit, Misfit::Fault(_)) { &mut warnings } else { &mut notes };
            lines.push(format!("`{path}` is passed over on {ranks} ranks: {reason}"));
        }
        let settings = settings.clone();
        let mut selector = Selector { settings, fabric, topology, files, table, notes, warnings };
        selector.check_names().map_err(|problem| SelectError::Setting { name: NAMES, problem })?;
        selector.note_table();
        Ok(selector)
    }

    /// Names and values that are equal on two ranks only if the ranks will always choose alike.
    pub fn fingerprint(&self) -> Vec<(String, String)> {
        let table = self.table.as_ref().map(|table| format!("{:016x}", table.digest()));
        let others = [
            (TUNING_FILE, table.unwrap_or_default()),
            ("the version of msccl", env!("CARGO_PKG_VERSION").to_owned()),
            ("the fabric", format!("{:?}", self.fabric)),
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

    /// Compiles the candidates for one kind of call. `root` counts only where there is one.
    pub fn menu(
        &self,
        kind: CollectiveKind,
        root: Rank,
        placement: Placement,
    ) -> Result<Menu, SelectError> {
        self.full_menu(kind, root, placement).map(Menu::pruned)
    }

    /// As [`Selector::menu`], with the candidates that never win kept, so that they can be timed.
    pub fn full_menu(
        &self,
        kind: CollectiveKind,
        root: Rank,
        placement: Placement,
    ) -> Result<Menu, SelectError> {
        let survey = self.survey(kind, root, placement)?;
        survey.check_not_empty()?;
        Ok(Menu::new(&survey))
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
        let survey = self.survey(kind, root, placement)?;
        let chosen = Menu::new(&survey).choose(bytes, reach)?;
        Ok(Explanation::new(&survey, chosen, bytes, reach))
    }

    fn survey(
        &self,
        kind: CollectiveKind,
        root: Rank,
        placement: Placement,
    ) -> Result<Survey<'_>, SelectError> {
        let Selector { settings, fabric, topology, .. } = self;
        if kind.is_rooted() && root.index() >= fabric.ranks {
            let problem = format!("{root} is not one of {} ranks", fabric.ranks);
            return Err(SelectError::Setting { name: "the root", problem });
        }
        let mut of_kind = self.files.iter().filter(|file| file.kind() == kind);
        of_kind.try_for_each(|file| file.check_unchanged(root))?;
        let builder = Builder { settings, fabric: *fabric, topology, placement };
        let mut offers: Vec<_> =
            self.files.iter().map(|file| self.file_offer(file, kind, root, &builder)).collect();
        // A file that MSCCL_ALGO names also runs outside its range, if nothing else may.
        if builtins::of_kind(kind).all(|it| self.ban(kind, &[it.name], None).is_some())
            && let Some(first) = offers.iter().find(|offer| offer.candidates.is_ok())
        {
            offers.push(Offer { standing: Standing::Pool, ..first.clone() });
        }
        let tuned = self.table.as_ref().and_then(|table| table.of(kind, fabric.ranks));
        let ban = |name: &str| self.ban(kind, &[name], Some(Family::of_builtin(name)));
        offers.extend(builtins::offers(kind, root, &builder, ban, tuned));
        let call = format!("{kind} on {} ranks", fabric.ranks);
        Ok(Survey { tuned, ..Survey::new(call, offers, settings.form) })
    }

    fn file_offer(
        &self,
        file: &ScheduleFile,
        kind: CollectiveKind,
        root: Rank,
        builder: &Builder<'_>,
    ) -> Offer {
        Offer {
            name: file.name().to_owned(),
            source: file.path.clone(),
            standing: Standing::File(file.sizes),
            candidates: self.file_candidates(file, kind, root, builder),
        }
    }

    fn file_candidates(
        &self,
        file: &ScheduleFile,
        kind: CollectiveKind,
        root: Rank,
        builder: &Builder<'_>,
    ) -> Result<Vec<Candidate>, String> {
        if file.kind() != kind {
            return Err(format!("it computes {}", file.kind()));
        }
        if let Some(misfit) = file.misfit() {
            return Err(misfit.reason().to_owned());
        }
        if let Some(ban) = self.ban(kind, &[file.name(), file.stem()], Some(Family::MSCCL)) {
            return Err(ban);
        }
        let schedule = file.for_root(root)?;
        let placements = builder.placements_of(&schedule)?;
        let written = match schedule.proofs() {
            _ if kind.is_rooted() => Written::Never,
            // Ranks that differ in placement would run two programs that do not fit together.
            [one, other] if placements.len() > 1 && one.program() != other.program() => {
                Written::WhenBound
            }
            _ => Written::Competes,
        };
        builder.candidates(&schedule, &placements, written)
    }

    /// Why MSCCL_ALGO or NCCL_ALGO rules out a schedule that has these names, if one does.
    fn ban(&self, kind: CollectiveKind, names: &[&str], family: Option<Family>) -> Option<String> {
        let rules = &self.settings.names;
        // An entry without a prefix speaks only of the collectives of the schedules that it names.
        let names_kind =
            |word: &String| self.names_of(kind).any(|it| it.eq_ignore_ascii_case(word));
        if let Some(rule) = rules.of(kind).filter(|rule| rule.words.iter().any(names_kind)) {
            if !rule.admits(|word| names.iter().any(|name| name.eq_ignore_ascii_case(word))) {
                return Some(format!("{NAMES}={rules} leaves it out"));
            } else if !rule.excludes {
                return None;
            }
        }
        self.settings.family_ban(kind, family?)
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
            let is_valid = |word: &&String| valid.iter().any(|it| it.eq_ignore_ascii_case(word));
            if let Some(word) = rule.words.iter().find(|word| !is_valid(word)) {
                let scope = rule.kind.map(|kind| format!(" for {kind}")).unwrap_or_default();
                let valid = valid.join(", ");
                return Err(format!("`{word}` is no algorithm{scope}; the algorithms are {valid}"));
            }
        }
        Ok(())
    }

    fn note_table(&mut self) {
        let Some(table) = &self.table else { return };
        let (ranks, mut notes) = (self.fabric.ranks, Vec::new());
        let mut covered = Vec::new();
        for kind in CollectiveKind::ALL {
            let Some(tuned) = table.of(kind, ranks) else { continue };
            covered.push(kind.name());
            for name in tuned.algorithms().filter(|&it| self.names_of(kind).all(|own| own != it)) {
                notes.push(format!("{TUNING_FILE}: `{name}` is not loaded, so it is passed over"));
            }
        }
        let covered = if covered.is_empty() { "nothing".to_owned() } else { covered.join(", ") };
        let device = table.device();
        self.notes.push(format!("{TUNING_FILE}: from {device}, covers {covered} on {ranks} ranks"));
        self.notes.extend(notes);
    }
}
