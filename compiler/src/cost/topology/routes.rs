//! The one way that traffic takes from a GPU to each other part.

use super::{Kind, Link, Topology};
use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// A route is the quickest for a message of this size, among those with the fewest detours.
const TYPICAL_BYTES: f64 = 1e6;

/// Through the network, through a GPU, through a CPU, and then nanoseconds.
type Length = [u64; 4];

/// A tree of shortest paths.
pub(in crate::cost) struct Routes<'a> {
    topology: &'a Topology,
    pub source: usize,
    /// The last link on the way to each part.
    arrivals: Vec<Option<u32>>,
}

impl<'a> Routes<'a> {
    pub fn new(topology: &'a Topology, source: usize) -> Self {
        Self::shortest(topology, source, |link| {
            let through = |kind| u64::from(topology.parts[link.from].kind == kind);
            let time_ns = link.wire.latency_us * 1e3 + TYPICAL_BYTES / link.wire.gb_per_s;
            [through(Kind::Network), through(Kind::Gpu), through(Kind::Cpu), time_ns as u64 + 1]
        })
    }

    /// The routes that a schedule could build by forwarding, if only latency counted.
    pub fn of_least_latency(topology: &'a Topology, source: usize) -> Self {
        Self::shortest(topology, source, |link| [0, 0, 0, (link.wire.latency_us * 1e3) as u64])
    }

    fn shortest(topology: &'a Topology, source: usize, length: impl Fn(&Link) -> Length) -> Self {
        let mut arrivals = vec![None; topology.parts.len()];
        let mut best = vec![[u64::MAX; 4]; topology.parts.len()];
        best[source] = [0; 4];
        let mut frontier = BinaryHeap::from([Reverse(([0; 4], source))]);
        while let Some(Reverse((so_far, part))) = frontier.pop() {
            if so_far > best[part] {
                continue;
            }
            for &index in &topology.outgoing[part] {
                let link = &topology.links[index as usize];
                let more = length(link);
                let total: Length = std::array::from_fn(|it| so_far[it].saturating_add(more[it]));
                if total < best[link.to] {
                    (best[link.to], arrivals[link.to]) = (total, Some(index));
                    frontier.push(Reverse((total, link.to)));
                }
            }
        }
        Routes { topology, source, arrivals }
    }

    pub fn reaches(&self, part: usize) -> bool {
        part == self.source || self.arrivals[part].is_some()
    }

    /// The links from the source to `part`, last first.
    pub fn backwards(&self, part: usize) -> impl Iterator<Item = u32> {
        let before = |&link: &u32| self.arrivals[self.topology.links[link as usize].from];
        std::iter::successors(self.arrivals[part], before)
    }

    pub fn latency_us(&self, part: usize) -> f64 {
        self.backwards(part).map(|link| self.topology.links[link as usize].wire.latency_us).sum()
    }

    /// The first GPU or CPU that has to pass on what the source sends to `part`.
    pub fn relay(&self, part: usize) -> Option<usize> {
        let passed = self.backwards(part).map(|link| self.topology.links[link as usize].from);
        let relays = |&it: &usize| matches!(self.topology.parts[it].kind, Kind::Gpu | Kind::Cpu);
        passed.filter(|&it| it != self.source).filter(relays).last()
    }
}
