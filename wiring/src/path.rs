//! How each two ranks reach each other.

use msccl_compiler::{DIRECT_RANKS, Protocol, Rank};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;

/// Where the slots and flags between two ranks lie, and what that allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Path {
    /// The sender stores to the receiver's arena: on one GPU, by peer access, by a fabric handle or in shared memory.
    Peer {
        /// The lines that a warp stores together arrive together, as LL128 needs.
        whole_lines: bool,
        /// Release and acquire order accesses to users' buffers too, as the direct form needs.
        coherent: bool,
    },
    /// The sender stores to the receiver's inbox, in host memory. It serves GPUs without peer access.
    HostMemory,
    /// The sender stores to its outbox, and its proxy forwards that to the receiver's inbox.
    Network(Crossing),
}

/// How data crosses the network. Flags and credits are always in host memory, for the proxies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Crossing {
    /// Data lies in host memory too, and goes by RDMA.
    #[default]
    Staged,
    /// The same over TCP, where each message costs both proxies a system call.
    Tcp,
    /// The CPU back end's proxies can also send from users' buffers and receive into them, over either network.
    ZeroCopy,
    /// The Simple slots of the outbox and the inbox are in the GPUs' own memory, which the NICs read and write.
    GpuDirect,
}

impl Path {
    pub const GPU_DIRECT: Path = Path::Network(Crossing::GpuDirect);

    /// A path that allows everything.
    pub const IDEAL: Path = Path::Peer { whole_lines: true, coherent: true };

    /// Between hosts of one NVLink domain. They map each other's arenas, but not users' buffers.
    pub const ACROSS_NVLINK_DOMAIN: Path = Path::Peer { whole_lines: true, coherent: false };

    /// The protocol of a connection on this path, in a call that asks for `wanted`. A kernel knows
    /// one protocol with flags in the data, and Simple, which every path carries.
    pub fn protocol(self, wanted: Protocol) -> Protocol {
        match (self, wanted) {
            // Only the CPU has zero copy, and it has no protocol but Simple.
            (Path::Network(Crossing::ZeroCopy), _) => Protocol::Simple,
            (_, Protocol::Ll) => wanted,
            (Path::Peer { whole_lines: true, .. }, Protocol::Ll128) => wanted,
            _ => Protocol::Simple,
        }
    }

    /// Whether each of the two ranks can read and write the other's buffers.
    pub fn is_direct(self) -> bool {
        matches!(self, Path::Peer { coherent: true, .. })
    }

    pub fn is_network(self) -> bool {
        matches!(self, Path::Network(_))
    }

    /// Whether it crosses a NIC or a PCIe link, which a few multiprocessors fill.
    pub fn is_slow(self) -> bool {
        !matches!(self, Path::Peer { whole_lines: true, .. })
    }

    /// Whether messages and flags arrive in the receiver's inbox, and not in its arena.
    pub fn uses_inbox(self) -> bool {
        !matches!(self, Path::Peer { .. })
    }
}

/// A path for each two ranks, the same in both directions. All ranks of a call must hold equal ones.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Paths {
    hosts: Arc<[usize]>,
    /// Each rank's NVLink domain, if any domain has several hosts.
    domains: Option<Arc<[usize]>>,
    within: Path,
    between: Path,
    /// The pairs that differ from the rest, lower rank first.
    exceptions: BTreeMap<(Rank, Rank), Path>,
}

impl Paths {
    /// `hosts` has a number for each rank, which is equal for the ranks of one host.
    pub fn new(hosts: impl IntoIterator<Item = usize>, within: Path, between: Path) -> Paths {
        let hosts = hosts.into_iter().collect();
        Paths { hosts, domains: None, within, between, exceptions: BTreeMap::new() }
    }

    /// `domains` has a number for each rank, which is equal for the ranks of one host, and for those of
    /// hosts that share an NVLink domain.
    #[must_use]
    pub fn with_domains(self, domains: impl IntoIterator<Item = usize>) -> Paths {
        let (domains, mut first_hosts) = (Arc::from_iter(domains), BTreeMap::new());
        let mut members = domains.iter().zip(self.hosts.iter());
        let spans =
            members.any(|(&domain, &host)| *first_hosts.entry(domain).or_insert(host) != host);
        Paths { domains: spans.then_some(domains), ..self }
    }

    /// A host that shares no NVLink domain is a domain by itself.
    fn domains(&self) -> &[usize] {
        self.domains.as_ref().unwrap_or(&self.hosts)
    }

    pub fn one_host(ranks: usize) -> Paths {
        Paths::new(vec![0; ranks], Path::IDEAL, Path::IDEAL)
    }

    /// The paths among the first `ranks` ranks.
    #[must_use]
    pub fn among_first(&self, ranks: usize) -> Paths {
        let exceptions = self.exceptions.iter().filter(|it| it.0.1.index() < ranks);
        let exceptions = exceptions.map(|(&pair, &path)| (pair, path)).collect();
        let paths = Paths { hosts: self.hosts[..ranks].into(), domains: None, exceptions, ..*self };
        paths.with_domains(self.domains()[..ranks].iter().copied())
    }

    /// The same, with another path between the ranks that have only the network.
    #[must_use]
    pub fn with_crossing(self, crossing: Crossing) -> Paths {
        Paths { between: Path::Network(crossing), ..self }
    }

    /// Gives one pair a path of its own.
    pub fn set(&mut self, one: Rank, other: Rank, path: Path) {
        if path != self.between(one, other) {
            self.exceptions.insert((one.min(other), one.max(other)), path);
        }
    }

    #[inline]
    pub fn between(&self, one: Rank, other: Rank) -> Path {
        match self.exceptions.get(&(one.min(other), one.max(other))) {
            Some(&path) => path,
            None if self.hosts[one.index()] == self.hosts[other.index()] => self.within,
            None if self.domains()[one.index()] == self.domains()[other.index()] => {
                Path::ACROSS_NVLINK_DOMAIN
            }
            None => self.between,
        }
    }

    /// The ranks that share a host with `rank`, itself included, in order.
    pub fn on_host_of(&self, rank: Rank) -> impl Iterator<Item = Rank> {
        let host = self.hosts[rank.index()];
        (0..self.hosts.len()).filter(move |&it| self.hosts[it] == host).map(Rank::new)
    }

    /// The number of `rank` among the ranks of its host.
    pub fn number_on_host(&self, rank: Rank) -> usize {
        self.on_host_of(rank).take_while(|&it| it != rank).count()
    }

    /// Whether every host has few enough ranks for them to use each other's buffers. The kernel, and the directory
    /// of registered buffers, each keep some words for every rank of a host.
    pub fn may_share_buffers(&self) -> bool {
        let mut ranks = BTreeMap::<usize, usize>::new();
        self.hosts.iter().for_each(|&host| *ranks.entry(host).or_default() += 1);
        ranks.into_values().all(|it| it <= DIRECT_RANKS)
    }

    /// The number of `rank` among the ranks of its host, or of its NVLink domain if it is in one.
    pub fn number_in_domain(&self, rank: Rank) -> usize {
        let domains = self.domains();
        domains[..rank.index()].iter().filter(|&&it| it == domains[rank.index()]).count()
    }

    /// Whether some two ranks have a path of which `holds` is true.
    pub fn any(&self, holds: impl Fn(Path) -> bool) -> bool {
        let domains = self.domains();
        let several = domains.iter().any(|&domain| domain != domains[0]);
        let usual = [self.within].into_iter().chain(several.then_some(self.between));
        let usual = usual.chain(self.domains.is_some().then_some(Path::ACROSS_NVLINK_DOMAIN));
        usual.chain(self.exceptions.values().copied()).any(holds)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ranks_of_different_domains_need_the_network() {
        let network = Path::Network(Crossing::Staged);
        let plain = Paths::new([0, 0, 1, 2, 3], Path::IDEAL, network);
        let paths = plain.clone().with_domains([0, 0, 0, 1, 0]);
        let from_first = [1, 2, 3].map(|peer| paths.between(Rank(0), Rank(peer)));
        assert_eq!(from_first, [Path::IDEAL, Path::ACROSS_NVLINK_DOMAIN, network]);
        assert_eq!([2, 3, 4].map(|it| paths.number_in_domain(Rank(it))), [2, 0, 3]);
        assert_eq!([3, 4].map(|it| paths.among_first(it).any(Path::is_network)), [false, true]);
        assert_eq!(paths.among_first(2), plain.among_first(2));
    }
}
