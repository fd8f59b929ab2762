//! The routes that a search found, in terms of ranks alone.

use crate::network::{EdgeId, Network};
use msccl_compiler::{Collective, CollectiveKind};

/// A tree, as each rank that has children followed by those. Parents come before their children.
pub(crate) type Tree = Vec<Vec<usize>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Table {
    /// By root, then chunk.
    Trees(Vec<Tree>),
    /// For an all-reduce that gathers all inputs over these trees, and sums them on every rank.
    GatheringTrees(Vec<Tree>),
    /// By source, destination and chunk, the ranks between the two.
    Relays(Vec<Vec<usize>>),
}

/// A schedule that has not been compiled or proved.
#[derive(Clone, Debug)]
pub struct Draft {
    pub(crate) collective: Collective,
    pub(crate) ranks: usize,
    pub(crate) table: Table,
    /// The chunks that a share is cut in. A share is what one rank has for another, or the whole buffer
    /// of a broadcast or reduce.
    pub chunks: usize,
    /// The messages on the longest way of any chunk.
    pub hops: usize,
    /// The time of the busiest link, for each byte of the larger buffer.
    pub link_us_per_byte: f64,
    /// The same, summed over the hops, for a call that takes them one after another.
    pub stepwise_us_per_byte: f64,
    /// The messages of one chunk each, which the time to compile it follows.
    pub(crate) sends: usize,
}

impl Draft {
    /// `sends` has every edge with the hop at which it carries a chunk.
    pub(crate) fn new(
        network: &Network,
        collective: &Collective,
        chunks: usize,
        table: Table,
        mut sends: Vec<(usize, EdgeId)>,
    ) -> Self {
        let loads = |sends: &[(usize, EdgeId)]| {
            let mut loads = vec![0; network.rates.len()];
            let links = sends.iter().flat_map(|&(_, edge)| &network.edge(edge).route);
            links.for_each(|&link| loads[link as usize] += 1);
            loads
        };
        let whole = collective.kind().is_rooted() || matches!(table, Table::GatheringTrees(_));
        let buffer_chunks = chunks * if whole { 1 } else { network.ranks };
        let us_per_byte = |sends: &[_]| network.peak(&loads(sends)) / 1e3 / buffer_chunks as f64;
        sends.sort_unstable();
        let hops = sends.chunk_by(|a, b| a.0 == b.0);
        Draft {
            collective: collective.clone(),
            ranks: network.ranks,
            table,
            chunks,
            hops: hops.clone().count(),
            link_us_per_byte: us_per_byte(&sends),
            stepwise_us_per_byte: hops.map(us_per_byte).sum(),
            sends: sends.len(),
        }
    }

    pub(crate) fn kind(&self) -> CollectiveKind {
        self.collective.kind()
    }

    /// Whether `other` has no advantage over this one.
    pub(crate) fn covers(&self, other: &Draft) -> bool {
        let within = |ours: f64, theirs: f64| ours <= theirs * (1.0 + 1e-9);
        self.hops <= other.hops
            && self.sends <= other.sends
            && within(self.link_us_per_byte, other.link_us_per_byte)
            && within(self.stepwise_us_per_byte, other.stepwise_us_per_byte)
    }
}
