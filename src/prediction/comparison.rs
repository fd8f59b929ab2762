//! Several schedules over several sizes, and the sizes at which the fastest changes. As in selection,
//! a time is that of one call among many.

use super::Prediction;
use crate::table::table;
use crate::{Error, Result, Selection, size};
use serde::Serialize;
use std::fmt;

/// Halvings of the gap between two sizes, which leave a crossover known to 1/32 of it.
const REFINEMENTS: usize = 4;

/// Predictions for several schedules at several sizes, and the sizes at which the fastest one changes.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The predictions, by size and then in the order of the selections.
    pub results: Vec<Prediction>,
    /// Where the fastest schedule changes, in ascending order of size.
    pub crossovers: Vec<Crossover>,
    #[serde(skip)]
    rivals: usize,
}

/// A size near which the schedule `above` overtakes the schedule `below`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Crossover {
    /// The size, in bytes of a rank's larger buffer.
    pub bytes: u64,
    /// The schedule that is faster below that size.
    pub below: String,
    /// The schedule that is faster above it.
    pub above: String,
}

impl Comparison {
    /// Simulates each of `rivals` at each of `sizes`, which ascend.
    pub fn of<'a>(
        rivals: impl IntoIterator<Item = &'a Selection>,
        sizes: &[u64],
    ) -> Result<Comparison> {
        let rivals = Vec::from_iter(rivals);
        check_comparable(&rivals)?;
        if sizes.is_empty() || !sizes.is_sorted() {
            return Err(Error::Usage(
                "a comparison takes one size or more, in ascending order".into(),
            ));
        }
        let results =
            sizes.iter().flat_map(|&bytes| rivals.iter().map(move |it| it.simulate(bytes)));
        let results = results.collect::<Result<Vec<_>>>()?;
        let winners: Vec<_> = results.chunks(rivals.len()).map(fastest).collect();
        let changes = winners.windows(2).zip(sizes.windows(2)).filter(|(it, _)| it[0] != it[1]);
        let crossovers = changes.map(|(winners, sizes)| {
            Crossover::between(rivals[winners[0]], rivals[winners[1]], sizes[0], sizes[1])
        });
        Ok(Comparison {
            crossovers: crossovers.collect::<Result<_>>()?,
            results,
            rivals: rivals.len(),
        })
    }
}

pub(super) fn check_comparable(rivals: &[&Selection]) -> Result<()> {
    let call = |it: &Selection| format!("{} on {} ranks", it.kind(), it.group.ranks);
    let first = rivals.first().ok_or(Error::Usage("there is nothing to compare".into()))?;
    let Some(odd) = rivals.iter().find(|it| call(it) != call(first)) else { return Ok(()) };
    let [first, odd] = [first, odd].map(|it| format!("`{}` is {}", it.label(), call(it)));
    Err(Error::Usage(format!("only schedules for one call can be compared: {first}, and {odd}")))
}

fn fastest(row: &[Prediction]) -> usize {
    let fastest = (0..row.len()).min_by(|&a, &b| row[a].in_a_row_us.total_cmp(&row[b].in_a_row_us));
    fastest.expect("there is at least one rival")
}

impl Crossover {
    fn between(below: &Selection, above: &Selection, mut low: u64, mut high: u64) -> Result<Self> {
        for _ in 0..REFINEMENTS {
            let middle = low.midpoint(high);
            let overtaken =
                above.simulate(middle)?.in_a_row_us < below.simulate(middle)?.in_a_row_us;
            *if overtaken { &mut high } else { &mut low } = middle;
        }
        let [below, above] = [below, above].map(|it| it.label().to_owned());
        Ok(Crossover { bytes: low.midpoint(high), below, above })
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(first) = self.results.first() else { return Ok(()) };
        writeln!(f, "Predicted microseconds on {}; * marks the fastest.\n", first.topology)?;
        let files = self.results.iter().take(self.rivals).map(|it| it.file.clone());
        let mut rows =
            vec![["BYTES".into()].into_iter().chain(files).chain(["BOUND".into()]).collect()];
        rows.extend(self.results.chunks(self.rivals).map(cells));
        f.write_str(&table(&rows))?;
        for (index, Crossover { bytes, below, above }) in self.crossovers.iter().enumerate() {
            let (space, bytes) = (if index == 0 { "\n" } else { "" }, size::format(*bytes));
            writeln!(f, "{space}crossover near {bytes} bytes: {above} overtakes {below}")?;
        }
        Ok(())
    }
}

/// The table's row for the predictions of one size.
fn cells(row: &[Prediction]) -> Vec<String> {
    let cell = |(index, it): (usize, &Prediction)| {
        let mark = if row.len() > 1 && index == fastest(row) { "*" } else { "" };
        let name = if it.is_selected { format!("{} ", it.algorithm) } else { String::new() };
        format!("{:.2}{mark} ({name}{} {})", it.in_a_row_us, it.form, it.protocol)
    };
    let bound = row[0].bound_us().map_or("-".into(), |time| format!("{time:.2}"));
    let times = row.iter().enumerate().map(cell);
    [size::format(row[0].bytes)].into_iter().chain(times).chain([bound]).collect()
}
