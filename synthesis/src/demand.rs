//! What must cross each cut, and from that the least time that whole chunks allow.
//!
//! The cuts alone give the best rate for chunks of any size. A link carries whole chunks, so with few
//! of them part of its time is lost. Knowing how much tells a search what to aim for, and which
//! numbers of chunks are worth a search at all.

use crate::network::Network;
use msccl_compiler::CollectiveKind;
use msccl_topology::{Cut, Cuts, Topology};

/// Up to this many ranks, flows check the rounded capacities for further cuts.
const CHECKED_RANKS: usize = 64;

/// The whole chunks that a link of this rate carries in `time`.
pub(crate) fn room(time: f64, rate: f64) -> u32 {
    (time * rate * (1.0 + 1e-12)) as u32
}

/// Some links, and the chunks that they must carry for each chunk that a share is cut in.
struct Demand {
    rates: Vec<f64>,
    chunks: usize,
}

impl Demand {
    fn room(&self, time: f64) -> usize {
        self.rates.iter().map(|&rate| room(time, rate) as usize).sum()
    }

    fn least_time(&self, chunks: usize) -> f64 {
        let needed = self.chunks * chunks;
        let mut time = needed as f64 / self.rates.iter().sum::<f64>();
        while self.room(time) < needed {
            let next = self.rates.iter().map(|&rate| (f64::from(room(time, rate)) + 1.0) / rate);
            time = next.fold(f64::INFINITY, f64::min);
        }
        time
    }
}

pub(crate) struct Demands<'a> {
    topology: &'a Topology,
    network: &'a Network,
    kind: CollectiveKind,
    root: usize,
    known: Vec<Demand>,
}

impl<'a> Demands<'a> {
    pub fn new(
        topology: &'a Topology,
        network: &'a Network,
        kind: CollectiveKind,
        root: usize,
    ) -> Self {
        let mut demands = Demands { topology, network, kind, root, known: Vec::new() };
        let cuts = network.cuts(topology);
        for groups in [cuts.around_gpus(), cuts.around_hosts()].iter().filter(|it| it.len() > 1) {
            groups.iter().for_each(|cut| demands.add(cut));
            if kind == CollectiveKind::AllReduce {
                let links = groups.iter().flat_map(|cut| &cut.links);
                let rates = links.map(|link| network.rates[link.index()]).collect();
                demands.push(rates, 2 * (groups.len() - 1) * network.ranks);
            }
        }
        if kind == CollectiveKind::AllToAll {
            let rates: Vec<_> = network.rates.iter().copied().filter(|&it| it > 0.0).collect();
            let crossings = rates.iter().sum::<f64>() / cuts.capacity_per_pair();
            demands.push(rates, crossings.round() as usize);
            cuts.sparsest().iter().for_each(|cut| demands.add(cut));
        } else if network.ranks <= CHECKED_RANKS {
            demands.tightest(&cuts).iter().for_each(|cut| demands.add(cut));
        }
        demands
    }

    fn tightest(&self, cuts: &Cuts<'_>) -> Option<Cut> {
        match self.kind {
            CollectiveKind::AllGather | CollectiveKind::ReduceScatter => cuts.tightest_from_all(),
            CollectiveKind::AllToAll => None,
            _ => cuts.tightest_from(self.root),
        }
    }

    fn add(&mut self, cut: &Cut) {
        let outside = self.network.ranks - cut.ranks;
        let chunks = match self.kind {
            CollectiveKind::AllGather | CollectiveKind::ReduceScatter => cut.ranks.max(outside),
            CollectiveKind::AllToAll => cut.ranks * outside,
            CollectiveKind::AllReduce => self.network.ranks,
            _ => 1,
        };
        self.push(cut.links.iter().map(|link| self.network.rates[link.index()]).collect(), chunks);
    }

    fn push(&mut self, rates: Vec<f64>, chunks: usize) {
        let is_new =
            self.known.iter().rev().take(8).all(|it| (&it.rates, it.chunks) != (&rates, chunks));
        if is_new && !rates.is_empty() && rates.iter().all(|rate| rate.is_finite()) {
            self.known.push(Demand { rates, chunks });
        }
    }

    /// No schedule that cuts a share in `chunks` keeps its busiest link busy for less, by the cuts
    /// that are known so far.
    pub fn least_time(&self, chunks: usize) -> f64 {
        self.known.iter().map(|it| it.least_time(chunks)).fold(0.0, f64::max)
    }

    /// Whether the known cuts have room for all chunks in hops of these times.
    pub fn fit(&self, chunks: usize, times: &[f64]) -> bool {
        self.known
            .iter()
            .all(|it| times.iter().map(|&time| it.room(time)).sum::<usize>() >= it.chunks * chunks)
    }

    /// As [`Self::least_time`], after looking for cuts that only the rounding makes tight.
    pub fn checked_least_time(&mut self, chunks: usize) -> f64 {
        loop {
            let time = self.least_time(chunks);
            if self.network.ranks > CHECKED_RANKS || time == 0.0 {
                return time;
            }
            // A link with no room stays part of its cuts, since a longer time may give it some.
            let rounded = |&rate: &f64| f64::from(room(time, rate)).max(rate.min(1e-5));
            let rooms = self.network.rates.iter().map(rounded).collect();
            let cuts = Cuts::with_capacities(self.topology, self.network.ranks, rooms);
            self.tightest(&cuts).iter().for_each(|cut| self.add(cut));
            if self.least_time(chunks) == time {
                return time;
            }
        }
    }
}
