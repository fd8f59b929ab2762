//! Why a call runs what it runs, and nothing else.

use super::candidate::Candidate;
use super::comparison::{Comparison, Entry, Priority};
use super::{BUILT_IN, Reach};
use msccl_compiler::{Form, SizeRange};

#[derive(Clone, Debug)]
pub struct Explanation {
    pub chosen: Verdict,
    /// The chosen schedule's other forms and protocols, then each other schedule at its best.
    pub others: Vec<Verdict>,
    /// As [`Selection::warning`](super::Selection::warning).
    pub warning: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Verdict {
    pub algorithm: String,
    /// A path, or `built-in`.
    pub source: String,
    /// None for a schedule that cannot serve such a call at any size.
    pub candidate: Option<Candidate>,
    pub reason: String,
}

impl Explanation {
    pub(super) fn new(
        comparison: &Comparison<'_>,
        chosen: usize,
        bytes: u64,
        reach: Reach,
    ) -> Self {
        let explainer = Explainer { comparison, chosen, bytes, reach };
        let own = |entry: &Entry| entry.candidates.clone().unwrap_or_default();
        let winner = comparison.entries.iter().find(|entry| own(entry).contains(&chosen));
        let winner = winner.expect("every candidate belongs to an entry");
        let siblings = own(winner).filter(|&index| index != chosen);
        let mut others: Vec<_> = siblings
            .map(|index| explainer.verdict(winner, Some(index), explainer.loss(index)))
            .collect();
        let is_winner = |it: &Entry| it.name == winner.name && it.source == winner.source;
        for entry in &comparison.entries {
            // A named file stands in the pool a second time.
            let repeated = entry.priority == Priority::Pool && entry.source != BUILT_IN;
            let same_range = entry.priority == winner.priority || winner.priority == Priority::Pool;
            if !(repeated || is_winner(entry) && same_range) {
                let best = comparison.best(own(entry), bytes, reach);
                others.push(explainer.verdict(entry, best, explainer.defeat(entry, best)));
            }
        }
        Explanation {
            chosen: explainer.verdict(winner, Some(chosen), explainer.victory(winner)),
            others,
            warning: comparison.warning.clone(),
        }
    }
}

struct Explainer<'a> {
    comparison: &'a Comparison<'a>,
    chosen: usize,
    bytes: u64,
    reach: Reach,
}

impl Explainer<'_> {
    fn verdict(&self, entry: &Entry, index: Option<usize>, reason: String) -> Verdict {
        let candidate = index.map(|index| self.comparison.candidates[index].clone());
        Verdict { algorithm: entry.name.clone(), source: entry.source.clone(), candidate, reason }
    }

    fn was_tuned(&self) -> bool {
        let pair = [Some(self.chosen), self.comparison.candidates[self.chosen].fallback];
        self.comparison.tuned_choice(pair.into_iter().flatten(), self.bytes).is_some()
    }

    fn victory(&self, entry: &Entry) -> String {
        match entry.priority {
            Priority::File(_) => "it is the first loaded schedule that matches the call",
            Priority::Pool if entry.source != BUILT_IN => "MSCCL_ALGO names it",
            Priority::Pool if self.was_tuned() => "the tuning table names it for this size",
            Priority::Pool => "it has the lowest predicted time of those allowed",
        }
        .to_owned()
    }

    fn defeat(&self, entry: &Entry, best: Option<usize>) -> String {
        let first_file =
            self.comparison.first_file(self.bytes).map(|it| &self.comparison.entries[it]);
        match (&entry.candidates, entry.priority, first_file) {
            (Err(reason), ..) => reason.clone(),
            (_, Priority::File(sizes), _) if !sizes.contains(self.bytes) => out_of_range(sizes),
            (_, Priority::File(_), Some(first)) => format!("{} comes before it", first.source),
            (_, _, Some(_)) => "loaded schedules come before built-ins".to_owned(),
            _ => best.map(|index| self.loss(index)).unwrap_or_default(),
        }
    }

    /// Why a candidate that was compared with the chosen one lost.
    fn loss(&self, index: usize) -> String {
        let candidates = &self.comparison.candidates;
        let time = |index: usize| {
            let costed_as = candidates[index].fallback.filter(|_| self.reach == Reach::Unknown);
            candidates[costed_as.unwrap_or(index)].predicted_us(self.bytes)
        };
        if candidates[self.chosen].fallback == Some(index) {
            "it runs instead if some rank's buffers cannot be reached".to_owned()
        } else if candidates[index].form() == Form::Direct && self.reach == Reach::Never {
            "the peers' buffers cannot be reached".to_owned()
        } else if self.was_tuned() {
            "the tuning table names another for this size".to_owned()
        } else {
            format!("predicted to take {:.2} times as long", time(index) / time(self.chosen))
        }
    }
}

pub(super) fn out_of_range(sizes: SizeRange) -> String {
    match sizes {
        SizeRange { min, max: Some(max) } => format!("it is for sizes from {min} to {max} bytes"),
        SizeRange { min, max: None } => format!("it is for sizes from {min} bytes"),
    }
}
