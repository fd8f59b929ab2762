//! The comparison of schedules at one size.

use super::candidate::{Candidate, Predictions, Recipe};
use super::tuning::Tuned;
use super::{Reach, SelectError};
use msccl_compiler::{Form, SizeRange};
use std::ops::Range;
use std::sync::Arc;

/// Where buffers may turn out to be in reach, a staged form that takes so many times the best is as
/// good, and the direct forms decide.
const NEAR_TIE: f64 = 1.05;

/// A schedule that takes part in a comparison.
#[derive(Clone)]
pub(super) struct Contender {
    pub name: String,
    pub source: String,
    pub priority: Priority,
    /// At least one, with fallbacks counted from the first; or why there is none.
    pub candidates: Result<Vec<Candidate>, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Priority {
    /// Takes the calls of these sizes that no earlier file takes.
    File(SizeRange),
    /// Competes for the calls that are left.
    Pool,
}

impl Contender {
    pub fn new(
        name: &str,
        source: &str,
        priority: Priority,
        recipe: Recipe,
        predictions: &Predictions,
    ) -> Self {
        let recipe = Arc::new(recipe);
        let candidate = |prediction| Candidate::new(name, source, &recipe, prediction);
        let candidates = predictions.as_ref().map(|it| it.iter().map(candidate).collect());
        let candidates = candidates.map_err(String::clone);
        Contender { name: name.to_owned(), source: source.to_owned(), priority, candidates }
    }

    pub fn ruled_out(name: &str, source: &str, priority: Priority, reason: String) -> Self {
        let (name, source) = (name.to_owned(), source.to_owned());
        Contender { name, source, priority, candidates: Err(reason) }
    }
}

/// A contender, with its candidates as indices into the comparison's.
pub(super) struct Entry {
    pub name: String,
    pub source: String,
    pub priority: Priority,
    pub candidates: Result<Range<usize>, String>,
}

/// All that may run one kind of call.
pub(super) struct Comparison<'a> {
    /// Such as `allreduce on 8 ranks`.
    pub call: String,
    pub entries: Vec<Entry>,
    pub candidates: Vec<Candidate>,
    pub tuned: Option<&'a Tuned>,
    /// The direct form was asked for, so the others are there only to stand in for it.
    pub direct_only: bool,
    /// Says that NCCL_ALGO had to be set aside.
    pub warning: Option<String>,
}

impl Comparison<'_> {
    pub fn new(call: String, contenders: Vec<Contender>, form: Option<Form>) -> Self {
        let (mut entries, mut all) = (Vec::new(), Vec::new());
        for Contender { name, source, priority, candidates } in contenders {
            let first = all.len();
            let candidates = candidates.map(|mut own| {
                own.iter_mut().flat_map(|it| &mut it.fallback).for_each(|index| *index += first);
                all.extend(own);
                first..all.len()
            });
            entries.push(Entry { name, source, priority, candidates });
        }
        let direct_only = form == Some(Form::Direct);
        Comparison { call, entries, candidates: all, tuned: None, direct_only, warning: None }
    }

    pub fn winner(&self, bytes: u64, reach: Reach) -> Option<usize> {
        let first_file = self.first_file(bytes);
        let field = self.entries.iter().enumerate().filter(|(index, entry)| match first_file {
            Some(file) => *index == file,
            None => entry.priority == Priority::Pool,
        });
        let field = field.flat_map(|(_, entry)| entry.candidates.clone().unwrap_or_default());
        self.best(field, bytes, reach)
    }

    /// The index of the first entry that is a file and takes this size.
    pub fn first_file(&self, bytes: u64) -> Option<usize> {
        self.entries.iter().position(|entry| {
            matches!(entry.priority, Priority::File(sizes) if sizes.contains(bytes))
                && entry.candidates.is_ok()
        })
    }

    /// The tuning table's choice among `field`, or else the model's.
    pub fn best(
        &self,
        field: impl Iterator<Item = usize> + Clone,
        bytes: u64,
        reach: Reach,
    ) -> Option<usize> {
        let direct = reach == Reach::Expected || reach == Reach::Unknown && self.direct_only;
        let field = field.filter(|&index| match self.candidates[index].form() {
            Form::Direct => direct,
            _ => !(direct && self.direct_only),
        });
        let time = |index: usize| (self.candidates[index].predicted_us(bytes), index);
        let least = |a: &(f64, usize), b: &(f64, usize)| a.0.total_cmp(&b.0);
        let tuned = self.tuned_choice(field.clone(), bytes);
        let best = tuned.or_else(|| field.clone().map(time).min_by(least).map(|it| it.1))?;
        if reach != Reach::Unknown {
            return Some(best);
        }
        let is_near_tie = |staged: usize| {
            field.clone().any(|it| it == staged) && time(staged).0 <= NEAR_TIE * time(best).0
        };
        // Either form may run, so the direct one must gain more than its fallback would lose.
        let pays = |direct, staged| time(direct).0.midpoint(time(staged).0) < time(best).0;
        let is_upgrade = |&index: &usize| match self.candidates[index].fallback {
            Some(staged) if staged == best => true,
            Some(staged) => tuned.is_none() && pays(index, staged) && is_near_tie(staged),
            None => false,
        };
        let upgrades = (0..self.candidates.len()).filter(is_upgrade);
        Some(upgrades.map(time).min_by(least).map_or(best, |it| it.1))
    }

    pub fn tuned_choice(
        &self,
        field: impl Iterator<Item = usize> + Clone,
        bytes: u64,
    ) -> Option<usize> {
        let mut choices = self.tuned?.choices(bytes).iter();
        choices.find_map(|choice| field.clone().find(|&it| choice.names(&self.candidates[it])))
    }

    /// The sizes at which a range of a file or of the tuning table starts or has ended.
    pub fn boundaries(&self) -> impl Iterator<Item = u64> {
        let of_files = self.entries.iter().flat_map(|entry| match entry.priority {
            Priority::File(sizes) => [Some(sizes.min), sizes.max.and_then(|it| it.checked_add(1))],
            Priority::Pool => [None, None],
        });
        of_files.flatten().chain(self.tuned.into_iter().flat_map(Tuned::boundaries))
    }

    /// Why each schedule might not run, for a call that none can.
    pub fn obstacles(&self) -> String {
        let obstacle = |entry: &Entry| {
            let reason =
                entry.candidates.as_ref().err().map_or("not for this size", String::as_str);
            format!("\n  {} ({}): {reason}", entry.name, entry.source)
        };
        self.entries.iter().map(obstacle).collect()
    }

    pub fn check_not_empty(&self) -> Result<(), SelectError> {
        if self.candidates.is_empty() {
            let message = format!("nothing can run {}{}", self.call, self.obstacles());
            return Err(SelectError::NoCandidate(message));
        }
        Ok(())
    }
}
