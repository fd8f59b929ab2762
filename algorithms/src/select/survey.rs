//! The comparison of offers at one size.

use super::offer::{Candidate, Offer, Standing};
use super::tuning::Tuned;
use super::{Reach, SelectError};
use msccl_compiler::Form;
use std::ops::Range;

/// An offer, with its candidates as indices into the survey's.
pub(super) struct Entry {
    pub name: String,
    pub source: String,
    pub standing: Standing,
    pub candidates: Result<Range<usize>, String>,
}

/// All that is on offer for one kind of call.
pub(super) struct Survey<'a> {
    /// Such as `allreduce on 8 ranks`.
    pub call: String,
    pub entries: Vec<Entry>,
    pub candidates: Vec<Candidate>,
    pub tuned: Option<&'a Tuned>,
    /// The direct form was asked for, so the others are there only to stand in for it.
    pub direct_only: bool,
}

impl Survey<'_> {
    pub fn new(call: String, offers: Vec<Offer>, form: Option<Form>) -> Self {
        let (mut entries, mut all) = (Vec::new(), Vec::new());
        for Offer { name, source, standing, candidates } in offers {
            let first = all.len();
            let candidates = candidates.map(|mut own| {
                own.iter_mut().flat_map(|it| &mut it.fallback).for_each(|index| *index += first);
                all.extend(own);
                first..all.len()
            });
            entries.push(Entry { name, source, standing, candidates });
        }
        let direct_only = form == Some(Form::Direct);
        Survey { call, entries, candidates: all, tuned: None, direct_only }
    }

    pub fn winner(&self, bytes: u64, reach: Reach) -> Option<usize> {
        let first_file = self.first_file(bytes);
        let field = self.entries.iter().enumerate().filter(|(index, entry)| match first_file {
            Some(file) => *index == file,
            None => entry.standing == Standing::Pool,
        });
        let field = field.flat_map(|(_, entry)| entry.candidates.clone().unwrap_or_default());
        self.best(field, bytes, reach)
    }

    /// The index of the first entry that is a file and takes this size.
    pub fn first_file(&self, bytes: u64) -> Option<usize> {
        self.entries.iter().position(|entry| {
            matches!(entry.standing, Standing::File(sizes) if sizes.contains(bytes))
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
        let best = self
            .tuned_choice(field.clone(), bytes)
            .or_else(|| field.map(time).min_by(|a, b| a.0.total_cmp(&b.0)).map(|it| it.1))?;
        let may_upgrade = |it: &Candidate| reach == Reach::Unknown && it.fallback == Some(best);
        Some(self.candidates.iter().position(may_upgrade).unwrap_or(best))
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
        let of_files = self.entries.iter().flat_map(|entry| match entry.standing {
            Standing::File(sizes) => [Some(sizes.min), sizes.max.and_then(|it| it.checked_add(1))],
            Standing::Pool => [None, None],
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
