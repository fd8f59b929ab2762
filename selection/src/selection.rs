//! The winners for one kind of call, by size.

use super::builder::{Builder, Written};
use super::candidate::Candidate;
use super::comparison::{Comparison, Contender, Priority};
use super::{Fabric, SelectError, Settings, builtins, files};
use msccl_compiler::{Form, Placement, Schedule};
use msccl_cost::{Topology, paths_on};
use std::sync::Arc;

/// What the caller knows, alike on every rank, of whether the peers' buffers can be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reach {
    /// No direct candidate may run.
    Never,
    /// A direct candidate is chosen only if its fallback is about the best that needs no reach.
    Unknown,
    Expected,
}

/// From each size on, up to the next one's, the candidate that wins.
type Winners = Vec<(u64, Option<usize>)>;

#[derive(Clone, Debug)]
pub struct Selection {
    candidates: Vec<Candidate>,
    /// For each [`Reach`].
    winners: [Winners; 3],
    call: String,
    obstacles: String,
    passed_over: Vec<String>,
    warning: Option<String>,
}

impl Selection {
    /// The ways to run one given schedule, whatever sizes it says it is for.
    pub fn of(
        schedule: Arc<Schedule>,
        placement: Placement,
        settings: &Settings,
        fabric: Fabric,
    ) -> Result<Selection, SelectError> {
        Self::on_topology(schedule, placement, settings, fabric, &fabric.topology()?)
    }

    /// As [`Selection::of`], with the costs of `topology`, which must hold the schedule's ranks.
    pub fn on_topology(
        schedule: Arc<Schedule>,
        placement: Placement,
        settings: &Settings,
        fabric: Fabric,
        topology: &Topology,
    ) -> Result<Selection, SelectError> {
        let paths = paths_on(topology, fabric.ranks.min(topology.ranks()));
        let (paths, topology_digest, is_uneven) = (&paths, None, false);
        let builder =
            Builder { settings, fabric, topology, paths, topology_digest, is_uneven, placement };
        Self::built_by(schedule, &builder, false)
    }

    pub(super) fn built_by(
        schedule: Arc<Schedule>,
        builder: &Builder<'_>,
        as_file: bool,
    ) -> Result<Selection, SelectError> {
        let Builder { settings, fabric, .. } = *builder;
        let header = schedule.header();
        let is_direct =
            settings.form == Some(Form::Written) && schedule.proofs()[0].program().touches_peers();
        let form = is_direct.then_some(Form::Direct);
        let settings = &settings.clone().with_form(form).without_invariance();
        let builder = Builder { settings, ..*builder };
        let (name, source) = (&header.name, files::source_of(&schedule));
        // As in selection, so that a prediction for a built-in is of what would run.
        let written = match builtins::written(header.shape.collective.kind(), &builder) {
            Written::Never if source == super::BUILT_IN => Written::WhenBound,
            _ => Written::Competes,
        };
        let recipe = check_ranks(&schedule, fabric).and_then(|()| builder.recipe(schedule.clone()));
        let contender = match recipe {
            Ok(recipe) => {
                let written = if as_file { Written::of_file(&schedule, &recipe) } else { written };
                let predictions = builder.predict_loaded(&recipe, &schedule, written)?;
                Contender::new(name, source, Priority::Pool, recipe, &predictions)
            }
            Err(reason) => Contender::ruled_out(name, source, Priority::Pool, reason),
        };
        let call = format!("{} on {} ranks", header.shape.collective.kind(), fabric.ranks);
        let comparison = Comparison::new(call, vec![contender], settings.form);
        comparison.check_not_empty()?;
        Ok(Selection::new(&comparison).pruned())
    }

    pub(super) fn new(comparison: &Comparison<'_>) -> Selection {
        let reaches = [Reach::Never, Reach::Unknown, Reach::Expected];
        Selection {
            candidates: comparison.candidates.clone(),
            winners: reaches.map(|reach| find_winners(comparison, reach)),
            call: comparison.call.clone(),
            obstacles: comparison.obstacles(),
            passed_over: Vec::new(),
            warning: comparison.warning.clone(),
        }
    }

    pub(super) fn with_passed_over(self, passed_over: Vec<String>) -> Selection {
        Selection { passed_over, ..self }
    }

    /// A line for each loaded file of this collective that some or all of these calls pass over.
    pub fn passed_over(&self) -> &[String] {
        &self.passed_over
    }

    /// Says so if NCCL_ALGO leaves these calls nothing that can run, and is therefore set aside.
    pub fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }

    pub fn candidates(&self) -> &[Candidate] {
        &self.candidates
    }

    /// The index of the candidate for a call whose larger buffer has `bytes`.
    pub fn choose(&self, bytes: u64, reach: Reach) -> Result<usize, SelectError> {
        let winners = &self.winners[reach as usize];
        let (_, winner) = winners[winners.partition_point(|&(start, _)| start <= bytes) - 1];
        winner.ok_or_else(|| {
            let Selection { call, obstacles, .. } = self;
            SelectError::NoCandidate(format!("nothing can run {call} at {bytes} bytes{obstacles}"))
        })
    }

    /// A selection that gives candidate `index` at every size, or its fallback for [`Reach::Never`].
    #[must_use]
    pub fn only(&self, index: usize) -> Selection {
        let without_reach = self.candidates[index].fallback.unwrap_or(index);
        let winners = [without_reach, index, index].map(|winner| vec![(0, Some(winner))]);
        Selection { winners, ..self.clone() }.pruned()
    }

    /// Without the candidates that win at no size and stand in for no winner.
    pub(super) fn pruned(mut self) -> Selection {
        let winners = self.winners.iter().flatten().filter_map(|&(_, winner)| winner);
        let needed = winners.flat_map(|index| [Some(index), self.candidates[index].fallback]);
        let mut kept: Vec<usize> = needed.flatten().collect();
        kept.sort_unstable();
        kept.dedup();
        self.candidates = kept.iter().map(|&index| self.candidates[index].clone()).collect();
        let fallbacks = self.candidates.iter_mut().flat_map(|it| &mut it.fallback);
        for index in self.winners.iter_mut().flatten().flat_map(|it| &mut it.1).chain(fallbacks) {
            *index = kept.partition_point(|&earlier| earlier < *index);
        }
        self
    }
}

fn check_ranks(schedule: &Schedule, fabric: Fabric) -> Result<(), String> {
    let ranks = schedule.header().shape.ranks;
    if ranks == fabric.ranks { Ok(()) } else { Err(format!("it is for {ranks} ranks")) }
}

/// Compares at four sizes to the octave and on both sides of every boundary, and bisects wherever
/// two neighbours differ.
fn find_winners(comparison: &Comparison<'_>, reach: Reach) -> Winners {
    let ladder = (0..=38).flat_map(|octave| (4..8).map(move |quarter: u64| quarter << octave));
    let boundaries = comparison.boundaries().flat_map(|start| [start.saturating_sub(1), start]);
    let mut sizes: Vec<u64> = ladder.chain(boundaries).collect();
    sizes.sort_unstable();

    let mut winners = vec![(0, comparison.winner(0, reach))];
    let mut low = 0;
    for size in sizes {
        let at_size = comparison.winner(size, reach);
        while let Some(&(_, current)) = winners.last().filter(|last| last.1 != at_size) {
            let mut high = size;
            while high - low > 1 {
                let middle = low.midpoint(high);
                *if comparison.winner(middle, reach) == current { &mut low } else { &mut high } =
                    middle;
            }
            winners.push((high, comparison.winner(high, reach)));
            low = high;
        }
        low = size;
    }
    winners
}
