//! Derives the schedule of a collective from a machine's topology, for machines whose links suit no ring or
//! tree. Unlike SCCL and TACCL it uses no solver, but searches in the manner of a chip router.
//!
//! 1. `network` turns the topology into the pairs of ranks that can send to each other.
//! 2. `demand` gives a lower bound for any schedule with a given number of chunks, from the data that must
//!    cross each cut of the topology.
//! 3. `search` finds [`Draft`]s, which are routes for all chunks: spanning `trees` for most collectives,
//!    and `paths` for an all-to-all. Both approach the bound by moving routes off overloaded links, in
//!    `congestion`.
//! 4. `source` writes a draft in the schedule language.
//! 5. `contenders` proves and simulates drafts and built-ins, and `choose` picks one for each size.
//!
//! Nothing trusts this crate: its output is a source, which is proved like any other. It knows no executor.
//! Searches count their work and draw from fixed seeds, so a request always has one answer.

#![forbid(unsafe_code)]
#![deny(clippy::print_stdout, clippy::print_stderr, clippy::exit)]

mod builtins;
mod choose;
mod congestion;
mod contenders;
mod demand;
mod draft;
mod effort;
mod network;
mod paths;
mod predict;
mod search;
mod source;
mod trees;

pub use builtins::builtin_source;
pub use choose::{Call, Choice, synthesise};
pub use draft::Draft;
pub use predict::Prediction;
pub use search::drafts;
pub use source::Source;

use msccl_algorithms::LoadError;
use msccl_compiler::{Collective, CollectiveKind, Placement};
use msccl_selection::{Fabric, SelectError};
use msccl_topology::Topology;
use std::time::Instant;

/// The default of [`Request::most_chunks`].
pub const DEFAULT_CHUNKS: usize = 16;
/// The collectives that can be synthesised.
pub const COLLECTIVES: [CollectiveKind; 6] = {
    use CollectiveKind::*;
    [AllGather, ReduceScatter, AllReduce, AllToAll, Broadcast, Reduce]
};

/// A collective among all ranks of a machine.
#[derive(Clone)]
pub struct Request<'a> {
    pub topology: &'a Topology,
    pub collective: Collective,
    /// The placement whose times decide. The schedule serves both.
    pub placement: Placement,
    /// The limit on [`Draft::chunks`].
    pub most_chunks: usize,
    /// The limit on [`Draft::hops`].
    pub most_hops: Option<usize>,
    /// When to stop searching and take the best so far.
    pub deadline: Option<Instant>,
    /// Is told of each stage as it starts.
    pub progress: &'a (dyn Fn(&str) + Sync),
}

impl<'a> Request<'a> {
    pub fn new(topology: &'a Topology, collective: Collective) -> Self {
        let most_chunks = DEFAULT_CHUNKS;
        Request {
            topology,
            collective,
            placement: Placement::OutOfPlace,
            most_chunks,
            most_hops: None,
            deadline: None,
            progress: &|_| (),
        }
    }

    /// As a job's schedules get it.
    fn nodes(&self) -> usize {
        Fabric::on(self.topology, self.topology.ranks()).nodes
    }

    fn check(&self) -> Result<(), Error> {
        let (kind, ranks) = (self.collective.kind(), self.topology.ranks());
        match self.collective.root() {
            _ if !COLLECTIVES.contains(&kind) => Err(Error::Unsupported(kind)),
            Some(root) if root.index() >= ranks => {
                Err(Error::NoSuchRoot { root: root.index(), ranks })
            }
            _ => Ok(()),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{0} cannot be synthesised; the collectives that can are {names}",
        names = COLLECTIVES.map(CollectiveKind::name).join(", ")
    )]
    Unsupported(CollectiveKind),
    #[error("the root is {root}, and the machine has {ranks} ranks")]
    NoSuchRoot { root: usize, ranks: usize },
    #[error("some ranks of this machine are {needed} hops apart, and the limit is {allowed}")]
    TooFewHops { allowed: usize, needed: usize },
    #[error("the machine is too large for a table of routes, and no built-in keeps to the limits")]
    NoSchedule,
    #[error("a synthesised schedule was rejected, which is a fault in msccl: {0}")]
    Rejected(LoadError),
    #[error(transparent)]
    Select(#[from] SelectError),
}
