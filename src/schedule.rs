//! A proved schedule, and what its proof says of it.

use crate::source::files_among;
use crate::{Diagnostic, Error, Machine, Result, Source, by_name, size};
use msccl_algorithms::Loaded;
use msccl_compiler::{CollectiveKind, Placement, Protocol, Severity, Sources, Summation, Verified};
use serde::Serialize;
use std::fmt;
use std::sync::Arc;

/// A schedule that is proved to give the right result, without deadlock, race or stray access.
/// It never changes, and a clone shares it.
#[derive(Clone)]
pub struct Schedule {
    proved: Arc<msccl_compiler::Schedule>,
    pub(crate) warnings: Arc<[msccl_compiler::Diagnostic]>,
    pub(crate) source: Source,
}

/// What a schedule serves. `Display` gives it in a line.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The name that the schedule gives itself.
    pub name: String,
    /// What it computes.
    #[serde(with = "by_name")]
    pub collective: CollectiveKind,
    /// The root, for a collective that has one.
    pub root: Option<usize>,
    /// The number of ranks that it was compiled for.
    pub ranks: usize,
    /// The protocol that it asks for.
    #[serde(with = "by_name")]
    pub protocol: Protocol,
    /// The smallest call that it says it is for, in bytes of a rank's larger buffer.
    pub min_bytes: u64,
    /// The largest such call, if it has a limit.
    pub max_bytes: Option<u64>,
    /// Whether the proof covers the result. It cannot for a custom collective without a postcondition.
    pub result_checked: bool,
    /// For an all-reduce or reduce-scatter, whether it is batch-invariant: whether it adds every element in
    /// the same order, so that an element's sum does not depend on its place or on the call's size.
    pub invariant: Option<bool>,
    /// The order in which a batch-invariant schedule sums every element.
    pub summation: Option<Summation>,
    /// The size of its program, for each placement that it serves.
    pub programs: Vec<ProgramFigures>,
    /// Whether it writes to the input of an out-of-place call.
    #[serde(skip)]
    pub overwrites_input: bool,
}

/// The size of a schedule's program for one placement.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ProgramFigures {
    /// Whether the program is for calls in place.
    #[serde(with = "by_name")]
    pub placement: Placement,
    /// The most thread blocks on any rank.
    pub blocks: usize,
    /// The steps on all ranks together.
    pub steps: usize,
    /// The most chunks of scratch memory on any rank.
    pub scratch_chunks: u32,
    /// The chunks that a connection must be able to hold.
    pub fifo_depth: u32,
}

impl Schedule {
    pub(crate) fn new(Loaded { schedule, warnings }: Loaded, source: Source) -> Schedule {
        Schedule { proved: Arc::new(schedule), warnings: warnings.into(), source }
    }

    #[doc(hidden)]
    pub fn proved(&self) -> &Arc<msccl_compiler::Schedule> {
        &self.proved
    }

    /// The schedule in the type that a communicator of `msccl-executor` runs.
    pub fn algorithm(&self) -> msccl_executor::Algorithm {
        msccl_executor::Algorithm::of(Arc::clone(&self.proved))
    }

    /// The number of ranks that it was compiled for.
    pub fn ranks(&self) -> usize {
        self.proved.header().shape.ranks
    }

    /// What it computes.
    pub fn collective(&self) -> CollectiveKind {
        self.proved.header().shape.collective.kind()
    }

    /// The warnings of its compilation, and a note for each line that its source printed.
    pub fn warnings(&self) -> Vec<Diagnostic> {
        Diagnostic::all(&self.warnings, self.proved.sources())
    }

    #[doc(hidden)]
    pub fn warnings_with_spans(&self) -> (&[msccl_compiler::Diagnostic], &Sources) {
        (&self.warnings, self.proved.sources())
    }

    /// The paths of its source and of all that this imports.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        files_among(self.proved.sources())
    }

    /// What it serves and how large it is, as `msccl check` reports it.
    pub fn summary(&self) -> Summary {
        let (header, proofs) = (self.proved.header(), self.proved.proofs());
        let (collective, summation) = (self.collective(), self.proved.summation());
        let may_be_invariant =
            matches!(collective, CollectiveKind::AllReduce | CollectiveKind::ReduceScatter);
        Summary {
            name: header.name.clone(),
            collective,
            root: header.shape.collective.root().map(|root| root.index()),
            ranks: header.shape.ranks,
            protocol: header.protocol,
            min_bytes: header.sizes.min,
            max_bytes: header.sizes.max,
            result_checked: proofs.iter().all(Verified::result_checked),
            invariant: may_be_invariant.then_some(summation.is_some()),
            summation,
            programs: proofs.iter().map(ProgramFigures::of).collect(),
            overwrites_input: proofs.iter().any(Verified::clobbers_input),
        }
    }

    /// A warning for each transfer between ranks that have no direct path on `machine`.
    pub fn check_paths(&self, machine: &Machine) -> Result<Vec<Diagnostic>> {
        Ok(Diagnostic::all(&self.relayed_transfers(machine)?, self.proved.sources()))
    }

    /// As [`Schedule::check_paths`], but such a transfer is an error.
    pub fn require_paths(&self, machine: &Machine) -> Result<()> {
        let mut relayed = self.relayed_transfers(machine)?;
        if relayed.is_empty() {
            return Ok(());
        }
        relayed.iter_mut().for_each(|it| it.severity = Severity::Error);
        relayed.extend_from_slice(&self.warnings);
        Err(Error::rejected(relayed, self.proved.sources()))
    }

    fn relayed_transfers(&self, machine: &Machine) -> Result<Vec<msccl_compiler::Diagnostic>> {
        let topology = machine.holding(self.ranks())?;
        Ok(msccl_cost::check_paths(self.proved.proofs()[0].program(), &topology))
    }

    /// This schedule, unless its size was left open and `machine` has another number of ranks. Then
    /// it is a new one from the same text, as by [`Source::load_on`].
    pub fn filling(&self, machine: &Machine) -> Result<Schedule> {
        match self.source.size_on(machine) {
            Some((ranks, _)) if ranks != self.ranks() => self.source.load_on(machine),
            _ => Ok(self.clone()),
        }
    }
}

impl fmt::Debug for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} on {} ranks", self.source.name(), self.collective(), self.ranks())
    }
}

impl ProgramFigures {
    fn of(proof: &Verified) -> Self {
        let ranks = &proof.program().ranks;
        ProgramFigures {
            placement: proof.placement(),
            blocks: ranks.iter().map(|rank| rank.blocks.len()).max().unwrap_or(0),
            steps: proof.program().steps().count(),
            scratch_chunks: ranks.iter().map(|rank| rank.scratch_chunks).max().unwrap_or(0),
            fifo_depth: proof.fifo_depth(),
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Summary { collective, ranks, protocol, .. } = self;
        let root = self.root.map(|root| format!(" with root {root}")).unwrap_or_default();
        let plural = if *ranks == 1 { "" } else { "s" };
        let placements: Vec<_> = self.programs.iter().map(|it| it.placement.to_string()).collect();
        let placements = placements.join(" and ");
        write!(f, "{collective}{root} on {ranks} rank{plural}, {placements}, {protocol}, ")?;
        match (self.min_bytes, self.max_bytes) {
            (0, None) => write!(f, "any size"),
            (min, None) => write!(f, "from {} bytes", size::format(min)),
            (min, Some(max)) => write!(f, "{} to {} bytes", size::format(min), size::format(max)),
        }?;
        if let Some(invariant) = self.invariant {
            write!(f, ", {}batch-invariant", if invariant { "" } else { "not " })?;
        }
        if self.result_checked {
            return Ok(());
        }
        let overwrites = if self.overwrites_input { "it overwrites its input, and " } else { "" };
        write!(
            f,
            "; {overwrites}its result was not checked (name what it computes with --collective)"
        )
    }
}
