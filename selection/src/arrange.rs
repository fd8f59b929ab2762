//! Fits built-ins to hosts whose GPUs are not all joined alike.
//!
//! A built-in says how much each of its places sends to each other. A local search deals the ranks
//! out to the places so that the busiest links have the least to do. It is seeded and counts its own
//! work, so all ranks find the same order.

use super::probes::FEW_RANKS;
use msccl_algorithms::invocation::{Invocation, ORDER};
use msccl_compiler::{Operand, Program, Rank};
use msccl_cost::route_on;
use msccl_dsl::Argument;
use msccl_topology::{LinkId, Topology};
use msccl_wiring::Paths;
use std::collections::BTreeMap;

/// The loads on links that one search may add up, which takes some tens of milliseconds.
const SEARCH_WORK: usize = 10_000_000;
const RESTARTS: usize = 24;
/// An order is kept only if it costs less than this share of the plain one.
const WORTHWHILE: f64 = 0.9;

/// The routes between all ranks of a job on uneven hosts.
#[derive(Debug)]
pub(super) struct Links {
    hosts: Vec<Option<usize>>,
    /// By sender and then receiver, as places in `gb_per_s`.
    routes: Vec<Vec<usize>>,
    gb_per_s: Vec<f64>,
}

impl Links {
    /// `None` where no order is better than another, or where there are too many ranks to search.
    pub fn of_uneven(topology: &Topology, paths: &Paths, ranks: usize) -> Option<Links> {
        if ranks > FEW_RANKS {
            return None;
        }
        let gpus: Vec<_> = (0..ranks).map(|rank| topology.part_of(rank)).collect();
        let hosts: Vec<_> = gpus.iter().map(|&gpu| topology.graph()[gpu].node).collect();
        let (mut places, mut gb_per_s) = (BTreeMap::new(), Vec::new());
        let (mut routes, mut summaries) = (Vec::new(), Vec::new());
        for (from, &gpu) in gpus.iter().enumerate() {
            let from_gpu = topology.routes_from(gpu);
            for (to, &peer) in gpus.iter().enumerate() {
                let route =
                    route_on(paths.between(Rank::new(from), Rank::new(to)), &from_gpu, peer);
                if hosts[from] == hosts[to] && gpu != peer {
                    summaries.push(topology.path(&route));
                }
                let place = |link: LinkId| {
                    *places.entry(link).or_insert_with(|| {
                        gb_per_s.push(topology.graph()[link].gb_per_s);
                        gb_per_s.len() - 1
                    })
                };
                routes.push(route.into_iter().map(place).collect());
            }
        }
        let is_uneven = summaries.iter().any(|path| *path != summaries[0]);
        is_uneven.then_some(Links { hosts, routes, gb_per_s })
    }

    /// The ways to cut each host into equal groups, for a built-in that has `nodes` and `gpus`.
    pub fn groupings(&self, invocation: &Invocation, nodes: usize) -> Vec<Invocation> {
        let (ranks, on_host) = (self.hosts.len(), self.hosts.len() / nodes);
        let sizes = (2..on_host).filter(|&size| on_host.is_multiple_of(size));
        let grouped = |size: usize| {
            invocation.clone().with("nodes", (ranks / size) as i64).with("gpus", size as i64)
        };
        sizes.map(grouped).collect()
    }

    /// The invocation with a better order of ranks, if there is one. `program` is its program in the
    /// plain order, with root 0.
    pub fn reordered(
        &self,
        invocation: &Invocation,
        program: &Program,
        root: Rank,
    ) -> Option<Invocation> {
        let ranks = self.hosts.len();
        let mut flows = BTreeMap::new();
        for (at, step) in program.steps() {
            for transfer in &step.transfers {
                for destination in &transfer.destinations {
                    if let Operand::Link { peer, .. } = destination {
                        *flows.entry((at.rank.index(), peer.index())).or_default() +=
                            f64::from(transfer.count);
                    }
                }
            }
        }
        let mut search = Search {
            links: self,
            flows: flows.into_iter().collect(),
            loads: vec![0.0; self.gb_per_s.len()],
            fixed: usize::from(program.shape().collective.root().is_some()),
            work: 0,
        };
        let plain: Vec<_> = (0..ranks).map(|place| (root.index() + place) % ranks).collect();
        let bar = search.cost(&plain) * WORTHWHILE;
        let (cost, order) = search.best_from(plain);
        let order = Argument::List(order.into_iter().map(|rank| (rank as i64).into()).collect());
        (cost < bar).then(|| invocation.clone().with(ORDER, order))
    }
}

struct Search<'a> {
    links: &'a Links,
    /// The chunks from one place to another.
    flows: Vec<((usize, usize), f64)>,
    loads: Vec<f64>,
    /// The leading places that keep their ranks: a root's.
    fixed: usize,
    work: usize,
}

impl Search<'_> {
    /// The fourth power makes the busiest links count most, and still rewards relief for one of several.
    fn cost(&mut self, order: &[usize]) -> f64 {
        self.loads.fill(0.0);
        for &((from, to), chunks) in &self.flows {
            let route = &self.links.routes[order[from] * order.len() + order[to]];
            route.iter().for_each(|&link| self.loads[link] += chunks);
            self.work += route.len();
        }
        self.work += self.loads.len();
        let times = self.loads.iter().zip(&self.links.gb_per_s).map(|(load, rate)| load / rate);
        times.map(|time| (time * time) * (time * time)).sum()
    }

    fn best_from(&mut self, mut order: Vec<usize>) -> (f64, Vec<usize>) {
        let mut best = (self.descend(&mut order), order.clone());
        let mut rng = fastrand::Rng::with_seed(0);
        let hosts = &self.links.hosts;
        for _ in 0..RESTARTS {
            let runs = order[self.fixed..].chunk_by_mut(|&one, &other| hosts[one] == hosts[other]);
            runs.for_each(|run| rng.shuffle(run));
            let cost = self.descend(&mut order);
            if cost < best.0 {
                best = (cost, order.clone());
            }
        }
        best
    }

    /// Swaps two ranks of a host, or reverses those between them, for as long as that helps.
    fn descend(&mut self, order: &mut [usize]) -> f64 {
        let changes: [fn(&mut [usize]); 2] = [|run| run.swap(0, run.len() - 1), <[usize]>::reverse];
        let (mut cost, mut improved) = (self.cost(order), true);
        while std::mem::take(&mut improved) {
            for first in self.fixed..order.len() {
                for last in first + 1..order.len() {
                    if self.work > SEARCH_WORK {
                        return cost;
                    } else if self.links.hosts[order[first]] != self.links.hosts[order[last]] {
                        break;
                    }
                    for change in changes {
                        change(&mut order[first..=last]);
                        let changed = self.cost(order);
                        if changed < cost * (1.0 - 1e-9) {
                            (cost, improved) = (changed, true);
                        } else {
                            change(&mut order[first..=last]);
                        }
                    }
                }
            }
        }
        cost
    }
}
