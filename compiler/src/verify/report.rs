//! Collects faults, and folds the many instances of one mistake into one diagnostic.
//!
//! Instances fold when they are of one [`Kind`]. In a source with loops, a mistake shows as one
//! span many times, so a few spans that repeat are kept apart as separate mistakes. In XML every
//! instance has a line of its own, and the kind is all there is to go by.

use crate::{Buffer, Diagnostic, Rank, Span, StepRef};
use std::collections::BTreeSet;
use std::fmt::Display;

/// Further instances that a folded diagnostic names.
const NAMED: usize = 3;
/// Spans of one kind that can count as separate mistakes.
const SEPARATE: usize = 4;
/// Runs that a list of numbers shows.
const RUNS: usize = 8;

/// What instances of one mistake have in common: the rule, and the buffer if there is one.
pub(super) type Kind = (&'static str, Option<Buffer>);

/// Where one instance is.
pub(super) struct Site<N> {
    pub rank: Rank,
    pub span: Span,
    pub name: N,
}

impl Site<StepRef> {
    pub fn step(at: StepRef, span: Span) -> Self {
        Site { rank: at.rank, span, name: at }
    }
}

#[derive(Default)]
pub(super) struct Report {
    groups: Vec<Group>,
}

impl Report {
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// Adds a fault that can occur only once.
    pub fn single(&mut self, diagnostic: Diagnostic) {
        self.groups.push(Group { kind: None, all: Tally::new(diagnostic), by_span: None });
    }

    /// Adds one instance. `describe` runs only for the few that may be shown.
    pub fn add(&mut self, kind: Kind, site: Site<impl Display>, describe: impl Fn() -> Diagnostic) {
        let known = self.groups.iter().position(|group| group.kind == Some(kind));
        let index = known.unwrap_or_else(|| {
            let all = Tally::new(describe());
            let by_span = Some(vec![(site.span, all.clone())]);
            self.groups.push(Group { kind: Some(kind), all, by_span });
            self.groups.len() - 1
        });
        let group = &mut self.groups[index];
        group.all.count(&site);
        let Some(by_span) = &mut group.by_span else { return };
        if by_span.iter().all(|(span, _)| *span != site.span) {
            if by_span.len() == SEPARATE {
                group.by_span = None;
                return;
            }
            by_span.push((site.span, Tally::new(describe())));
        }
        by_span.iter_mut().filter(|(span, _)| *span == site.span).for_each(|it| it.1.count(&site));
    }

    pub fn into_diagnostics(self) -> Vec<Diagnostic> {
        self.groups.into_iter().flat_map(Group::into_tallies).map(Tally::into_diagnostic).collect()
    }
}

struct Group {
    kind: Option<Kind>,
    all: Tally,
    /// `None` once there are too many spans.
    by_span: Option<Vec<(Span, Tally)>>,
}

impl Group {
    fn into_tallies(self) -> Vec<Tally> {
        match self.by_span {
            Some(by_span) if by_span.iter().any(|(_, tally)| tally.ranks.len() > 1) => {
                by_span.into_iter().map(|(_, tally)| tally).collect()
            }
            _ => vec![self.all],
        }
    }
}

#[derive(Clone)]
struct Tally {
    first: Diagnostic,
    instances: usize,
    ranks: BTreeSet<Rank>,
    others: Vec<(String, Span)>,
}

impl Tally {
    fn new(first: Diagnostic) -> Self {
        Tally { first, instances: 0, ranks: BTreeSet::new(), others: Vec::new() }
    }

    fn count(&mut self, site: &Site<impl Display>) {
        if (1..=NAMED).contains(&self.instances) {
            self.others.push((site.name.to_string(), site.span));
        }
        self.instances += 1;
        self.ranks.insert(site.rank);
    }

    fn into_diagnostic(mut self) -> Diagnostic {
        if self.others.is_empty() {
            return self.first;
        }
        let names: Vec<&str> = self.others.iter().map(|(name, _)| name.as_str()).collect();
        let mut note = format!("the same fault is at {}", names.join("; "));
        let unnamed = self.instances - 1 - self.others.len();
        if unnamed > 0 {
            let ranks = numbered("rank", self.ranks.iter().map(|rank| u32::from(rank.0)));
            note += &format!("; and {unnamed} more ({} found, on {ranks})", self.instances);
        } else {
            // So few may be unrelated, and each then needs its line shown.
            for &(_, span) in &self.others {
                if self.first.labels.iter().all(|label| label.span != span) {
                    self.first = self.first.label(span, "the same fault");
                }
            }
        }
        let help = self.first.help.iter().cloned().chain([note]).collect::<Vec<_>>().join("\n");
        self.first.help(help)
    }
}

/// `1 chunk`, `2 chunks`.
pub(super) fn counted(count: impl TryInto<u64> + Display + Copy, noun: &str) -> String {
    let one = count.try_into().is_ok_and(|count| count == 1);
    format!("{count} {noun}{}", if one { "" } else { "s" })
}

/// `rank 3` or `ranks 0-2, 5`, from ascending numbers.
pub(super) fn numbered(noun: &str, numbers: impl IntoIterator<Item = u32>) -> String {
    let numbers: Vec<u32> = numbers.into_iter().collect();
    let runs: Vec<&[u32]> = numbers.chunk_by(|a, b| a + 1 == *b).collect();
    let mut words: Vec<String> = (runs.iter().take(RUNS))
        .map(|run| match run {
            [first, .., last] if run.len() > 2 => format!("{first}-{last}"),
            _ => run.iter().map(u32::to_string).collect::<Vec<_>>().join(", "),
        })
        .collect();
    if runs.len() > RUNS {
        words.push(format!("and {} more", runs[RUNS..].iter().map(|run| run.len()).sum::<usize>()));
    }
    format!("{noun}{} {}", if numbers.len() == 1 { "" } else { "s" }, words.join(", "))
}
