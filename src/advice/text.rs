//! The advice as the command prints it.

use super::{Advice, AdviceEntry};
use crate::table::table;
use crate::{LateRank, size};
use std::collections::BTreeSet;
use std::fmt;

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

impl AdviceEntry {
    fn call(&self) -> String {
        self.root.map_or(self.kind.to_string(), |root| format!("{} (root {root})", self.kind))
    }

    fn size(&self) -> String {
        let prefix = if self.min_bytes < self.bytes { "<=" } else { "" };
        format!("{prefix}{}", size::format(self.bytes))
    }

    fn cells(&self) -> Vec<Option<String>> {
        let time = |time_us: Option<f64>| time_us.map(|it| format!("{it:.1}"));
        vec![
            self.share.map(percent),
            Some(self.call()),
            Some(self.size()),
            Some(format!("{}x{}", self.nodes, self.ranks / self.nodes)),
            Some(self.calls.to_string()),
            time(self.measured_us),
            self.waiting_share().map(percent),
            time(self.predicted_us),
            time(self.bound_us),
            self.gain.map(|it| format!("{it:.2}")),
            self.best.as_ref().map(|it| it.file.clone().unwrap_or(it.algorithm.clone())),
        ]
    }

    /// If a variable, a file or the call itself made the job run something else than the baseline.
    fn other_choice(&self) -> Option<String> {
        let (ran, selected) = (&self.ran.as_ref()?.algorithm, self.selected.as_ref()?);
        (ran != selected).then(|| {
            let (call, size) = (self.call(), self.size());
            format!("{call} of {size} ran {ran}. PREDICTED is for {selected}, which the library runs by itself.")
        })
    }
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let machines = BTreeSet::from_iter(self.entries.iter().map(|it| &*it.topology));
        writeln!(
            f,
            "{} on {}. Times are microseconds for one call, and predictions are for {}.\n",
            counted(self.calls, "call"),
            counted(self.communicators as u64, "communicator"),
            Vec::from_iter(machines).join(" and "),
        )?;
        let (shown, rest) = self.entries.split_at(self.top.min(self.entries.len()));
        let heading = [
            "SHARE",
            "CALL",
            "BYTES",
            "RANKS",
            "CALLS",
            "MEASURED",
            "WAITING",
            "PREDICTED",
            "BOUND",
            "GAIN",
            "BEST",
        ];
        let mut rows = vec![heading.map(|it| Some(it.to_owned())).to_vec()];
        rows.extend(shown.iter().map(AdviceEntry::cells));
        // A log has no times, and so has no use for their columns.
        let is_used: Vec<_> =
            (0..heading.len()).map(|it| rows[1..].iter().any(|row| row[it].is_some())).collect();
        let filled = |row: Vec<Option<String>>| {
            let cells = row.into_iter().zip(&is_used).filter(|it| *it.1);
            cells.map(|it| it.0.unwrap_or("-".into())).collect::<Vec<_>>()
        };
        f.write_str(&table(&rows.into_iter().map(filled).collect::<Vec<_>>()))?;
        if !rest.is_empty() {
            let share = rest.iter().filter_map(|it| it.share).fold(0.0, |all, it| all + it);
            writeln!(f, "and {} more, with {} of the time", rest.len(), percent(share))?;
        }
        writeln!(f)?;

        shown
            .iter()
            .filter_map(AdviceEntry::other_choice)
            .try_for_each(|line| writeln!(f, "{line}"))?;
        for entry in shown {
            for LateRank { communicator, rank, late_calls, sampled_calls, late_by_us } in
                &entry.late_ranks
            {
                writeln!(
                    f,
                    "Rank {rank} of communicator {communicator} is late for {} of {}, by {late_by_us:.0} us, in {late_calls} of {sampled_calls} sampled calls.",
                    entry.call(),
                    entry.size(),
                )?;
            }
        }
        if let Some(share) = self.waiting_share {
            writeln!(
                f,
                "Waiting for late ranks takes {} of the time, which no schedule shortens.",
                percent(share)
            )?;
        }
        match self.files.len() as u64 {
            0 => writeln!(
                f,
                "No schedule was found that is predicted to beat the library's own choice."
            ),
            files => writeln!(
                f,
                "With {}, the calls are predicted to take {} less time.",
                counted(files, "faster schedule"),
                percent(self.saved_share)
            ),
        }
    }
}
