//! Where a job's communication time goes, and the schedules that would shorten it.
//!
//! 1. Communicators with equally many ranks and nodes form a [`Shape`], since a file serves all of them.
//! 2. Each class of a shape's calls is an entry. Entries are ranked by their sampled times, or else by selection's formula.
//! 3. `even` and `uneven` simulate the costliest as the library would run them, and seek a faster schedule.

mod even;
mod shapes;
mod text;
mod uneven;

use crate::job::Timing;
use crate::machine::Limits;
use crate::{
    Call, CallKind, CollectiveKind, Job, LateRank, Machine, RecordedChoice, Result, SynthesisedFile,
};
use msccl_record::Class;
use serde::Serialize;
use shapes::Shape;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// A smaller gain is within the simulator's error, and gets no file.
const LEAST_GAIN: f64 = 1.05;

/// The settings of [`Job::advise`]. Start from [`AdviceOptions::default`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AdviceOptions {
    /// The machine to predict for: each of the job's hosts is taken to be one of its hosts. Without it, a
    /// record's own machine is used, and `dgx-h100` for a profiler trace or a log.
    pub machine: Option<Machine>,
    /// Faster schedules are sought for this many of the costliest entries.
    pub top: usize,
    /// After this long, each search takes its best so far.
    pub time_limit: Option<Duration>,
    limits: Option<Limits>,
    /// Variables whose values cannot be honoured.
    warnings: Vec<String>,
}

impl AdviceOptions {
    /// The default of [`top`](Self::top).
    pub const DEFAULT_TOP: usize = 20;

    /// Obeys this process's limits on blocks, such as NCCL_MAX_CTAS, and its variables for GPUDirect, such as
    /// NCCL_NET_GDR_LEVEL. Those that pick schedules do not count, since advice is measured against the
    /// library's own choice.
    pub fn with_environment(self) -> Result<Self> {
        self.with_variables(msccl_base::variables::get)
    }

    /// As [`AdviceOptions::with_environment`], with each variable's value from `lookup`.
    pub fn with_variables(self, lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let mut warnings = Vec::new();
        let limits = Some(Limits::from_vars(lookup, &mut warnings)?);
        Ok(AdviceOptions { limits, warnings, ..self })
    }
}

impl Default for AdviceOptions {
    fn default() -> Self {
        AdviceOptions {
            machine: None,
            top: Self::DEFAULT_TOP,
            time_limit: None,
            limits: None,
            warnings: Vec::new(),
        }
    }
}

/// Where a job's communication time goes, and the schedules that would shorten it. `Display` gives the
/// table that `msccl advise` prints.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Advice {
    /// How many communicators the job has.
    pub communicators: usize,
    /// The sum of all entries' [`calls`](AdviceEntry::calls).
    pub calls: u64,
    /// The share of all time that is waiting for late ranks, if any samples tell.
    pub waiting_share: Option<f64>,
    /// The share of all time that the files are predicted to save.
    pub saved_share: f64,
    /// An entry for each kind and size of call, the costliest first.
    pub entries: Vec<AdviceEntry>,
    /// The schedules that would be faster. Written to one folder, they are ready for MSCCL_ALGO_DIR.
    #[serde(skip)]
    pub files: Vec<SynthesisedFile>,
    /// What was skipped or assumed, and why an entry has no advice.
    pub notes: Vec<String>,
    #[serde(skip)]
    top: usize,
}

/// The calls of one kind and size, on all communicators that have equally many ranks and nodes. Times are
/// those of one call, in microseconds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct AdviceEntry {
    /// The collective, or other kind of call.
    pub kind: CallKind,
    /// The root, for a collective that has one.
    pub root: Option<u16>,
    /// The size of the smallest call, in bytes of a rank's larger buffer. For an uneven call with samples,
    /// this and `bytes` are both the mean of the samples' largest buffers.
    pub min_bytes: u64,
    /// The size of the largest call, in the same unit.
    pub bytes: u64,
    /// Whether the calls' input and output share memory.
    pub in_place: bool,
    /// The ranks in each of the communicators.
    pub ranks: usize,
    /// The hosts that each of the communicators spans.
    pub nodes: usize,
    /// The name of the machine that the predictions are for.
    pub topology: String,
    /// How many communicators make these calls.
    pub communicators: usize,
    /// The calls on all of those communicators together. A call counts once, however many ranks make it.
    pub calls: u64,
    /// These calls' share, from 0 to 1, of the time that all ranks together spend in calls. `None` if they
    /// were not timed and cannot be predicted.
    pub share: Option<f64>,
    /// The mean time of the sampled calls on all ranks, if any were timed.
    pub measured_us: Option<f64>,
    /// The part of `measured_us` that is spent waiting for late ranks.
    pub waiting_us: Option<f64>,
    /// The ranks that the others wait for in nearly every sampled call.
    pub late_ranks: Vec<LateRank>,
    /// What the job ran. Only a record from MSCCL_RECORD has this.
    pub ran: Option<RecordedChoice>,
    /// The schedule that the library runs when no variable picks one. Like the fields after it, it is `None`
    /// for an entry that is not among the [`top`](AdviceOptions::top).
    pub selected: Option<String>,
    /// The simulated time of `selected`.
    pub predicted_us: Option<f64>,
    /// A lower bound on the time, which no schedule can beat on this machine.
    pub bound_us: Option<f64>,
    /// The fastest schedule that was found.
    pub best: Option<BestSchedule>,
    /// `predicted_us` over the best schedule's time.
    pub gain: Option<f64>,
}

/// The schedule to use for an [`AdviceEntry`]. It is the library's own choice, unless another is predicted
/// to be at least 5% faster.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BestSchedule {
    /// The name of a built-in, or `synthesised`.
    pub algorithm: String,
    /// The simulated time of one call.
    pub time_us: f64,
    /// The name of one of the advice's files, unless the library runs it by itself.
    pub file: Option<String>,
}

/// An entry while it is worked on.
struct Item {
    shape: usize,
    class: Class,
    /// The microseconds that all ranks together spend in such calls.
    cost: Option<f64>,
    is_top: bool,
    entry: AdviceEntry,
}

/// What the searches share, and what they give besides the entries.
struct Search<'a> {
    deadline: Option<Instant>,
    progress: &'a (dyn Fn(&str) + Sync),
    files: Vec<SynthesisedFile>,
    notes: Vec<String>,
}

impl Job {
    /// Ranks the job's calls by their cost, and seeks faster schedules for the costliest. This process's
    /// variables have no effect on it, but for those that [`AdviceOptions::with_environment`] has read.
    pub fn advise(&self, options: &AdviceOptions) -> Result<Advice> {
        self.advise_with_progress(options, &|_| ())
    }

    /// As [`Job::advise`], and tells `progress` of each stage as it starts.
    pub fn advise_with_progress(
        &self,
        options: &AdviceOptions,
        progress: &(dyn Fn(&str) + Sync),
    ) -> Result<Advice> {
        let deadline = options.time_limit.and_then(|limit| Instant::now().checked_add(limit));
        let mut search = Search {
            deadline,
            progress,
            files: Vec::new(),
            notes: [self.notes(), &options.warnings].concat(),
        };
        let shapes = Shape::all(self, options, &mut search.notes)?;
        progress("ranking the calls");
        let mut items = Vec::new();
        for (index, shape) in shapes.iter().enumerate() {
            let mut own: Vec<_> =
                shape.classes().map(|class| Item::new(index, shape, class)).collect();
            estimate_untimed(shape, &mut own);
            items.extend(own);
        }
        items.sort_by(|one, other| other.cost.unwrap_or(-1.0).total_cmp(&one.cost.unwrap_or(-1.0)));
        items.iter_mut().take(options.top).for_each(|it| it.is_top = true);

        for (index, shape) in shapes.iter().enumerate() {
            let mut by_call = BTreeMap::<_, Vec<_>>::new();
            for item in items.iter_mut().filter(|it| it.shape == index) {
                by_call.entry((item.collective(), item.class.root)).or_default().push(item);
            }
            for ((kind, root), mut alike) in by_call {
                let Some(kind) = kind else { continue };
                alike.sort_by_key(|it| it.class.max_bytes);
                let advised = even::advise(shape, (kind, root), &mut alike, &mut search)
                    .and_then(|()| uneven::advise(shape, &mut alike, &mut search));
                // One collective that is past a limit must not hide the rest of the job.
                search.notes.extend(
                    advised.err().map(|why| format!("no advice for {kind} on {shape}: {why}")),
                );
            }
        }
        if deadline.is_some_and(|it| Instant::now() >= it) {
            search
                .notes
                .push("the time limit was reached, so a longer search may find better".into());
        }
        Ok(Advice::new(self, items, search, options.top))
    }
}

impl Advice {
    fn new(
        job: &Job,
        items: Vec<Item>,
        Search { files, notes, .. }: Search<'_>,
        top: usize,
    ) -> Advice {
        let all = items.iter().filter_map(|it| it.cost).sum::<f64>().max(f64::MIN_POSITIVE);
        let with_share =
            |it: Item| AdviceEntry { share: it.cost.map(|cost| cost / all), ..it.entry };
        let entries: Vec<_> = items.into_iter().map(with_share).collect();
        let waits = entries.iter().filter_map(|it| Some(it.share? * it.waiting_share()?));
        let saved = |it: &AdviceEntry| {
            Some(it.share? * (1.0 - it.waiting_share().unwrap_or(0.0)) * (1.0 - 1.0 / it.gain?))
        };
        Advice {
            communicators: job.communicators.len(),
            calls: entries.iter().fold(0, |all, it| it.calls.saturating_add(all)),
            waiting_share: waits.reduce(|one, other| one + other),
            saved_share: entries.iter().filter_map(saved).fold(0.0, |all, it| all + it),
            entries,
            files,
            notes,
            top,
        }
    }
}

impl AdviceEntry {
    fn waiting_share(&self) -> Option<f64> {
        Some(self.waiting_us? / self.measured_us.filter(|&it| it > 0.0)?)
    }

    /// Gives it the library's own choice, which is the best until a faster one is found.
    fn set_baseline(&mut self, algorithm: String, time_us: f64, bound_us: Option<f64>) {
        (self.selected, self.predicted_us, self.bound_us) =
            (Some(algorithm.clone()), Some(time_us), bound_us);
        self.set_best(BestSchedule { algorithm, time_us, file: None });
    }

    fn set_best(&mut self, best: BestSchedule) {
        self.gain =
            self.predicted_us.map(|it| if best.time_us > 0.0 { it / best.time_us } else { 1.0 });
        self.best = Some(best);
    }
}

impl Item {
    fn new(index: usize, shape: &Shape<'_>, class: Class) -> Item {
        let users: Vec<_> = shape.users(class).collect();
        let first = users[0].communicator.entries_of(class).next().expect("it has such calls").1;
        let timings: Vec<_> = (users.iter())
            .filter_map(|it| {
                Some((it.communicator.calls(class) as f64, it.communicator.timing(it.id, class)?))
            })
            .collect();
        let mean = |of: fn(&Timing) -> Option<f64>| {
            let known =
                timings.iter().filter_map(|(calls, timing)| Some((calls * of(timing)?, *calls)));
            known
                .reduce(|one, other| (one.0 + other.0, one.1 + other.1))
                .map(|(sum, calls)| sum / calls)
        };
        let calls =
            users.iter().fold(0, |all, it| it.communicator.calls(class).saturating_add(all));
        let sampled_bytes = uneven::mean_largest_buffer(&users, class);
        let entry = AdviceEntry {
            kind: class.kind,
            root: class.kind.is_rooted().then_some(class.root),
            min_bytes: sampled_bytes.unwrap_or(class.min_bytes),
            bytes: sampled_bytes.unwrap_or(class.max_bytes),
            in_place: first.in_place,
            ranks: shape.ranks,
            nodes: shape.nodes,
            topology: users[0].machine.name().to_owned(),
            communicators: users.len(),
            calls,
            share: None,
            measured_us: mean(|it| Some(it.time_us)),
            waiting_us: mean(|it| it.waiting_us),
            late_ranks: timings.iter().filter_map(|it| it.1.late.clone()).collect(),
            ran: first.choice.clone(),
            selected: None,
            predicted_us: None,
            bound_us: None,
            best: None,
            gain: None,
        };
        let mut item = Item { shape: index, class, cost: None, is_top: false, entry };
        item.set_time(item.entry.measured_us);
        item
    }

    fn set_time(&mut self, time_us: Option<f64>) {
        self.cost = time_us.map(|it| it * self.entry.calls as f64 * self.entry.ranks as f64);
    }

    /// The collective whose files would take these calls.
    fn collective(&self) -> Option<CollectiveKind> {
        match self.class.kind {
            CallKind::Collective(kind) => Some(kind).filter(|&it| it != CollectiveKind::Custom),
            kind => kind.is_uneven().then_some(CollectiveKind::AllToAll),
        }
    }
}

/// Gives the items that have no samples the times of selection's formula, which takes no simulation.
/// For a ranking, neither the root nor the placement matters.
fn estimate_untimed(shape: &Shape<'_>, items: &mut [Item]) {
    let mut selections = BTreeMap::new();
    for item in items.iter_mut().filter(|it| it.cost.is_none()) {
        let Some(kind) = item.collective() else { continue };
        let (is_uneven, ranks) = (item.class.kind.is_uneven(), Some(shape.ranks));
        let call = if is_uneven { Call::uneven(ranks) } else { Call::collective(kind, ranks) };
        let select = || shape.members[0].machine.select(&call).ok();
        let selection = selections.entry((kind, is_uneven)).or_insert_with(select).as_ref();
        item.set_time(selection.and_then(|it| Some(it.choice(item.entry.bytes).ok()?.time_us)));
    }
}
