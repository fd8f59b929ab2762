//! Which schedule's routes suit some uneven traffic.

use super::LinkLoad;
use super::comparison::check_comparable;
use crate::counts::check_all_to_all;
use crate::table::table;
use crate::{DataType, Error, Result, Selection, Traffic, size};
use serde::Serialize;
use std::fmt;

/// The size of a skew for which none is given.
const DEFAULT_BYTES: u64 = 32 << 20;

/// Predictions for one pattern of uneven traffic, along the routes of several all-to-all schedules.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct UnevenComparison {
    /// The machine's name.
    pub topology: String,
    /// How many ranks take part.
    pub ranks: usize,
    /// The traffic's name.
    pub counts: String,
    /// The predictions, by size and then in the order of the selections.
    pub results: Vec<UnevenPrediction>,
    #[serde(skip)]
    rivals: usize,
}

/// One simulated all-to-all with uneven shares.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct UnevenPrediction {
    /// The schedule's path or name as it was given, or the collective.
    pub file: String,
    /// The name of the schedule whose routes the data follows.
    pub algorithm: String,
    /// The size that was asked for, or else that of the largest buffer of any rank.
    pub bytes: u64,
    /// The predicted time of the call, in microseconds.
    pub time_us: f64,
    /// The most hops that any route has.
    pub hops: usize,
    /// The bytes that ranks send each other, those that they pass on included.
    pub moved_bytes: u64,
    /// Every link and memory that is used, the busiest first.
    pub links: Vec<LinkLoad>,
    #[serde(skip)]
    is_selected: bool,
}

impl UnevenComparison {
    /// Simulates `traffic` in elements of `dtype` along each of `rivals`, which are all-to-alls. It is
    /// scaled to each of `sizes`. With no size, counts stay as they are, and a skew gets 32 MiB.
    pub fn of<'a>(
        rivals: impl IntoIterator<Item = &'a Selection>,
        traffic: &Traffic,
        dtype: DataType,
        sizes: &[u64],
    ) -> Result<UnevenComparison> {
        let rivals = Vec::from_iter(rivals);
        rivals.iter().try_for_each(|it| check_all_to_all(it.label(), it.kind()))?;
        check_comparable(&rivals)?;
        let (ranks, mut results) = (rivals[0].group.ranks, Vec::new());
        for size in sizes.iter().copied().map(Some).chain(sizes.is_empty().then_some(None)) {
            let counts = traffic.counts(ranks, dtype, (size, DEFAULT_BYTES))?;
            let largest = counts.most_sent().max(counts.most_received()) * dtype.size();
            let share = |from: usize, to: usize| (counts.0[from][to] * dtype.size()) as u64;
            for rival in &rivals {
                results.push(UnevenPrediction::of(rival, size.unwrap_or(largest as u64), share)?);
            }
        }
        let (topology, counts) = (rivals[0].group.machine.clone(), traffic.name().to_owned());
        Ok(UnevenComparison { topology, ranks, counts, results, rivals: rivals.len() })
    }
}

impl UnevenPrediction {
    fn of(selection: &Selection, bytes: u64, share: impl Fn(usize, usize) -> u64) -> Result<Self> {
        let candidate = selection.uneven_candidate(bytes)?;
        let algorithm = candidate.name.clone();
        let simulation =
            msccl_cost::simulate_uneven(&candidate.routes()?, share, &selection.group.topology)
                .map_err(|why| {
                    Error::Usage(format!("`{algorithm}` cannot carry uneven shares: {why}"))
                })?;
        Ok(UnevenPrediction {
            file: selection.label().to_owned(),
            algorithm,
            bytes,
            time_us: simulation.time_us,
            hops: simulation.hops,
            moved_bytes: simulation.moved_bytes,
            links: simulation.links.iter().map(LinkLoad::of).collect(),
            is_selected: selection.named().is_none(),
        })
    }

    /// `rivals` are the results for its size, itself included.
    fn cells(&self, rivals: &[UnevenPrediction]) -> [String; 6] {
        let time_us = self.time_us;
        let is_fastest = rivals.len() > 1 && rivals.iter().all(|it| it.time_us >= time_us);
        let busiest = (self.links.first())
            .map(|it| format!("{}, {:.0}% of the time", it.name, 100.0 * it.busy_us / time_us));
        [
            size::format(self.bytes),
            if self.is_selected { &self.algorithm } else { &self.file }.clone(),
            format!("{time_us:.2}{}", if is_fastest { "*" } else { "" }),
            self.hops.to_string(),
            self.moved_bytes.to_string(),
            busiest.unwrap_or("-".into()),
        ]
    }
}

impl fmt::Display for UnevenComparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let UnevenComparison { topology, ranks, counts, results, rivals } = self;
        let mark = if *rivals > 1 { "; * marks the fastest" } else { "" };
        writeln!(f, "Predicted alltoallv of {counts}, {ranks} ranks on {topology}{mark}.\n")?;
        let heading = ["BYTES", "SCHEDULE", "TIME (us)", "HOPS", "MOVED (B)", "BUSIEST"];
        let mut rows = vec![heading.map(String::from)];
        rows.extend(results.chunks(*rivals).flat_map(|row| row.iter().map(|it| it.cells(row))));
        f.write_str(&table(&rows))
    }
}
