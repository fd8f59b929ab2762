//! Which ranks share a host.

use msccl_compiler::Rank;
use msccl_wiring::{Path, Paths};

/// For each rank, the first rank on its host.
#[derive(Clone, Debug)]
pub(crate) struct Hosts(Vec<usize>);

impl Hosts {
    pub fn new(identities: &[&str]) -> Hosts {
        let first = |identity| identities.iter().take_while(|&it| it != identity).count();
        Hosts(identities.iter().map(first).collect())
    }

    pub fn are_several(&self) -> bool {
        self.0.iter().any(|&first| first != 0)
    }

    pub fn apart(&self, one: usize, other: usize) -> bool {
        self.0[one] != self.0[other]
    }

    /// Ordered pairs of two ranks of one host.
    pub fn pairs_within(&self) -> usize {
        let mut sizes = vec![0usize; self.0.len()];
        self.0.iter().for_each(|&first| sizes[first] += 1);
        sizes.into_iter().map(|size| size * size.saturating_sub(1)).sum()
    }

    /// `reports` has what drivers say of paths within a host that are less than ideal. A pair's path
    /// allows only what holds in both directions.
    pub fn paths(
        &self,
        cpu: bool,
        reports: impl Iterator<Item = (usize, usize, msccl_devices::Path)>,
    ) -> Paths {
        let mut paths =
            Paths::new(self.0.iter().copied(), Path::IDEAL, Path::Network { zero_copy: cpu });
        for (one, other, report) in reports {
            let (one, other) = (Rank::new(one), Rank::new(other));
            if let Path::Peer { whole_lines, coherent } = paths.between(one, other) {
                let (whole_lines, coherent) =
                    (whole_lines && report.whole_lines, coherent && report.coherent);
                paths.set(one, other, Path::Peer { whole_lines, coherent });
            }
        }
        paths
    }

    /// Schedules take a node to be a run of consecutive ranks, and all nodes to be of one size. This
    /// is the fewest such nodes of which none spans hosts.
    pub fn nodes(&self) -> usize {
        let ranks = self.0.len();
        let fits = |&size: &usize| {
            ranks.is_multiple_of(size)
                && self.0.chunks(size).all(|node| node.iter().all(|&host| host == node[0]))
        };
        ranks / (1..=ranks).rev().find(fits).unwrap_or(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_poor_pair_leaves_the_other_paths_alone() {
        let hosts = Hosts::new(&["a", "a", "a", "b"]);
        let report = |whole_lines, coherent| msccl_devices::Path { whole_lines, coherent };
        let paths = hosts
            .paths(false, [(0, 2, report(false, true)), (2, 0, report(true, false))].into_iter());
        let poor = Path::Peer { whole_lines: false, coherent: false };
        let from_first = [1, 2, 3].map(|peer| paths.between(Rank(0), Rank(peer)));
        assert_eq!(from_first, [Path::IDEAL, poor, Path::Network { zero_copy: false }]);
        assert_eq!(hosts.pairs_within(), 6);
    }

    #[test]
    fn no_node_spans_hosts() {
        for (ranks, nodes) in [
            ("a", 1),
            ("a a a", 1),
            ("a a b b", 2),
            ("b b a a c c", 3),
            ("a a a a b b", 3),
            ("a a b b a a", 3),
            ("a a a b", 4),
            ("a b a b", 4),
        ] {
            let hosts = Hosts::new(&ranks.split(' ').collect::<Vec<_>>());
            assert_eq!((hosts.nodes(), hosts.are_several()), (nodes, nodes > 1), "{ranks}");
        }
    }
}
