//! Splits the sampled times of a communicator's calls into waiting for late ranks and moving data.
//!
//! Clocks of different GPUs cannot be compared, but lengths of time can. Where every rank needs every
//! other's data, all end a call at about the same moment. So the rank that came last has the shortest
//! call, which is all moving, and the others have waited for the rest of theirs. Other calls, and those of
//! which a rank's sample is missing, go by how long each rank waited for its peers' headers.

use super::Communicator;
use msccl_compiler::CollectiveKind;
use msccl_record::{CallKind, Class, Sample};
use serde::Serialize;
use std::collections::BTreeMap;

/// A rank is always late if it comes last in this share of at least so many sampled calls.
const LATE_SHARE: f64 = 0.8;
const LEAST_CALLS: usize = 5;
/// Some rank always comes last. That counts only if the others wait for this share of the time of
/// moving, and for longer than launches on different GPUs differ anyway.
const LATE_BY_SHARE: f64 = 0.1;
const LATE_BY_US: f64 = 10.0;

/// The mean call of a mean rank.
#[derive(Clone, Debug)]
pub(crate) struct Timing {
    pub time_us: f64,
    /// `None` if the samples cannot tell.
    pub waiting_us: Option<f64>,
    pub late: Option<LateRank>,
}

/// A rank that the others wait for in nearly every call.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct LateRank {
    /// The communicator's id as the log shows it, followed by the application's name for it, if any.
    pub communicator: String,
    /// The rank's number within the communicator.
    pub rank: usize,
    /// In how many of the `sampled_calls` it arrived last.
    pub late_calls: usize,
    /// How many calls were timed.
    pub sampled_calls: usize,
    /// How long the others waited for it: the median, over the calls in which it was last, of their mean
    /// wait.
    pub late_by_us: f64,
}

/// One sampled call.
struct Split {
    time_us: f64,
    waiting_us: Option<f64>,
    last_rank: Option<usize>,
}

fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), it| (sum + it, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

fn microseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e3
}

impl Communicator {
    /// `None` if no such call was timed.
    pub(crate) fn timing(&self, id: &str, class: Class) -> Option<Timing> {
        let joins_all = match class.kind {
            CallKind::Collective(kind) => !kind.is_rooted() && kind != CollectiveKind::Custom,
            // A rank with small shares has a short call, even if it is not late.
            _ => false,
        };
        let calls = self.samples_by_call(class).into_iter();
        let mut splits: Vec<_> = calls
            .filter_map(|(call, it)| Some((call, self.split(&it, class, joins_all)?)))
            .collect();
        // In the first call of a kind, ranks wait for each other to choose and compile a schedule.
        if splits.len() > 1 {
            splits.retain(|it| it.0 > 0);
        }
        let splits: Vec<_> = splits.into_iter().map(|it| it.1).collect();
        let time_us = mean(splits.iter().map(|it| it.time_us))?;
        let told = || splits.iter().filter_map(|it| Some((it.waiting_us?, it.time_us)));
        let share = mean(told().map(|it| it.0)).zip(mean(told().map(|it| it.1)));
        let waiting_us =
            share.map(|(waiting, all)| if all > 0.0 { time_us * waiting / all } else { 0.0 });
        Some(Timing { time_us, waiting_us, late: self.late_rank(id, &splits) })
    }

    fn split(&self, samples: &[(usize, &Sample)], class: Class, joins_all: bool) -> Option<Split> {
        let timed =
            || samples.iter().filter_map(|(rank, it)| Some((it.time_ns?, it.waited_ns, *rank)));
        let time_us = mean(timed().map(|it| microseconds(it.0)))?;
        let is_whole = timed().count() == self.ranks;
        if let Some((shortest, _, rank)) = timed().min().filter(|_| joins_all && is_whole) {
            let waiting_us = Some((time_us - microseconds(shortest)).max(0.0));
            return Some(Split { time_us, waiting_us, last_rank: Some(rank) });
        }
        let waits = || timed().filter_map(|(time, waited, rank)| Some((waited?.min(time), rank)));
        // An uneven call's peers are all or most ranks, so the one that waits least has come last.
        let least =
            waits().min().filter(|_| class.kind.is_uneven() && waits().count() == self.ranks);
        let headers_ns = least.map_or(0, |it| it.0);
        let waiting_us = mean(waits().map(|it| microseconds(it.0 - headers_ns)));
        Some(Split { time_us, waiting_us, last_rank: least.map(|it| it.1) })
    }

    fn late_rank(&self, id: &str, splits: &[Split]) -> Option<LateRank> {
        let mut by_rank = BTreeMap::<usize, Vec<&Split>>::new();
        for split in splits {
            split.last_rank.into_iter().for_each(|it| by_rank.entry(it).or_default().push(split));
        }
        let sampled_calls = by_rank.values().map(Vec::len).sum();
        let (rank, calls) = by_rank.into_iter().max_by_key(|it| it.1.len())?;
        let others = self.ranks as f64 / (self.ranks as f64 - 1.0).max(1.0);
        let late_by_us = others * median(calls.iter().filter_map(|it| it.waiting_us))?;
        let moving_us = median(calls.iter().filter_map(|it| Some(it.time_us - it.waiting_us?)))?;
        let is_late = sampled_calls >= LEAST_CALLS
            && calls.len() as f64 >= LATE_SHARE * sampled_calls as f64
            && late_by_us > LATE_BY_US.max(LATE_BY_SHARE * moving_us);
        let communicator = self.name.as_ref().map_or(id.to_owned(), |it| format!("{id} ({it})"));
        is_late.then_some(LateRank {
            communicator,
            rank,
            late_calls: calls.len(),
            sampled_calls,
            late_by_us,
        })
    }
}
