//! Which ranks share a host, or an NVLink domain.

use msccl_wiring::{Crossing, Path, Paths};

/// For each rank, the first rank on its host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Hosts(Vec<usize>);

impl Hosts {
    pub fn new<T: PartialEq>(identities: &[T]) -> Hosts {
        let first = |identity| identities.iter().take_while(|&it| it != identity).count();
        Hosts(identities.iter().map(first).collect())
    }

    /// The same, but hosts count as one if all their ranks name the same domain.
    pub fn joined<T: PartialEq>(&self, domains: &[Option<T>]) -> Hosts {
        let mut of_host: Vec<_> = domains.iter().map(Option::as_ref).collect();
        for (domain, &first) in domains.iter().zip(&self.0) {
            of_host[first] = of_host[first].filter(|&it| Some(it) == domain.as_ref());
        }
        let first_in_domain = |&first: &usize| {
            let is_fellow = |&it: &usize| self.0[it] == it && of_host[it] == of_host[first];
            of_host[first].and_then(|_| (0..first).find(is_fellow)).unwrap_or(first)
        };
        Hosts(self.0.iter().map(first_in_domain).collect())
    }

    pub fn are_several(&self) -> bool {
        self.0.iter().any(|&first| first != 0)
    }

    pub fn apart(&self, one: usize, other: usize) -> bool {
        self.0[one] != self.0[other]
    }

    /// The first rank on the host of `rank`.
    pub fn first_with(&self, rank: usize) -> usize {
        self.0[rank]
    }

    /// The ranks on the host of `rank`, itself included.
    pub fn ranks_with(&self, rank: usize) -> impl Iterator<Item = usize> + Clone {
        (self.0[rank]..self.0.len()).filter(move |&it| !self.apart(rank, it))
    }

    /// The most that any host has.
    pub fn most_ranks(&self) -> usize {
        let mut ranks = vec![0; self.0.len()];
        self.0.iter().for_each(|&first| ranks[first] += 1);
        ranks.into_iter().max().unwrap_or(0)
    }

    /// The paths if every two ranks of a host had an ideal one.
    pub fn ideal_paths(&self, domains: &Hosts, crossing: Crossing) -> Paths {
        Paths::new(self.0.iter().copied(), Path::IDEAL, Path::Network(crossing))
            .with_domains(domains.0.iter().copied())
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
    fn a_host_joins_a_domain_only_if_all_its_ranks_name_it() {
        let hosts = Hosts::new(b"aabbccddee");
        let domains = b"xxyyxxx-yx".map(|it| (it != b'-').then_some(it));
        assert_eq!(hosts.joined(&domains), Hosts::new(b"aabbaaddee"));
        assert_eq!(hosts.joined(&[None::<u8>; 10]), hosts);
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
