//! Grows first trees greedily, as Prim's algorithm does, each around the load of those before it.

use super::{Forest, NO_EDGE};
use crate::network::{Edge, EdgeId, Network};
use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// What a tree wants most of the edge that reaches a new rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Preference {
    /// Breadth first, so that every chunk takes a shortest way.
    FewHops,
    /// A slow link only where no faster one leads on, so that a chunk enters each host once.
    FastLinks,
}

/// `chunks` trees for each of `roots` in turn.
pub(crate) fn grow(
    network: &Network,
    roots: &[usize],
    chunks: usize,
    preference: Preference,
) -> Forest {
    let idle = vec![0; network.rates.len()];
    // Times are not negative, so their bits sort as they do.
    let slowness = |edge: &Edge| match preference {
        Preference::FewHops => 0,
        Preference::FastLinks => network.peak_with_one_more(&idle, &edge.loaded).to_bits(),
    };
    let slowness = network.edges.iter().map(slowness).collect();
    let mut grower = Grower { network, slowness, loads: idle.clone(), loads_at_depth: vec![idle] };
    let roots = roots.iter().flat_map(|&root| std::iter::repeat_n(root, chunks));
    Forest { ranks: network.ranks, inlets: roots.flat_map(|root| grower.tree(root)).collect() }
}

struct Grower<'a> {
    network: &'a Network,
    /// By edge.
    slowness: Vec<u64>,
    /// By link, of all edges so far and of those that leave each depth.
    loads: Vec<u32>,
    loads_at_depth: Vec<Vec<u32>>,
}

impl Grower<'_> {
    fn time(&self, loads: &[u32], edge: EdgeId) -> u64 {
        self.network.peak_with_one_more(loads, &self.network.edge(edge).loaded).to_bits()
    }

    fn tree(&mut self, root: usize) -> Vec<EdgeId> {
        let network = self.network;
        let (mut tree, mut depths) = (vec![NO_EDGE; network.ranks], vec![None; network.ranks]);
        let mut offers = vec![(u64::MAX, 0, 0); network.ranks];
        let mut frontier = BinaryHeap::from([Reverse(((0, 0, 0), root))]);
        while let Some(Reverse(((slowness, depth, _), rank))) = frontier.pop() {
            if depths[rank].is_some() {
                continue;
            }
            if rank != root {
                let as_good = network.incoming(rank).filter(|&edge| {
                    (self.slowness[edge as usize], depths[network.edge(edge).from])
                        == (slowness, Some(depth - 1))
                });
                tree[rank] = self.least_loaded(as_good, depth - 1);
                self.take(tree[rank], depth - 1);
            }
            depths[rank] = Some(depth);
            for &edge in &network.outgoing[rank] {
                let (next, slowness) = (network.edge(edge).to, self.slowness[edge as usize]);
                if depths[next].is_none() && (slowness, depth + 1, 0) < offers[next] {
                    // The load of the far end decides which of a host's ranks is entered first.
                    let offer = (slowness, depth + 1, self.total_time(edge));
                    offers[next] = offers[next].min(offer);
                    frontier.push(Reverse((offer, next)));
                }
            }
        }
        tree
    }

    /// Unlike the time of the busiest link, the sum tells apart edges that share that link.
    fn total_time(&self, edge: EdgeId) -> u64 {
        let links = self.network.edge(edge).loaded.iter().map(|&link| link as usize);
        links
            .fold(0.0, |sum, it| sum + f64::from(self.loads[it]) / self.network.rates[it])
            .to_bits()
    }

    fn least_loaded(&self, edges: impl Iterator<Item = EdgeId>, depth: usize) -> EdgeId {
        let load =
            |&edge: &EdgeId| (self.time(&self.loads_at_depth[depth], edge), self.total_time(edge));
        edges.min_by_key(load).expect("the edge that made the offer is among them")
    }

    fn take(&mut self, edge: EdgeId, depth: usize) {
        for &link in &self.network.edge(edge).loaded {
            self.loads[link as usize] += 1;
            self.loads_at_depth[depth][link as usize] += 1;
        }
        if self.loads_at_depth.len() == depth + 1 {
            self.loads_at_depth.push(vec![0; self.loads.len()]);
        }
    }
}
