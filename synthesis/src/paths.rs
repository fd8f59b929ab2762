//! The paths of an all-to-all: a multi-commodity flow in whole chunks.
//!
//! Each chunk of each pair starts on a shortest path, and moves to the cheapest one at the links'
//! present prices. The prices play the part of a linear program's dual values, and there is no
//! fractional flow to round afterwards.

use crate::congestion::{Congestion, Embedding};
use crate::effort::Effort;
use crate::network::{EdgeId, Network};
use fastrand::Rng;
use smallvec::SmallVec;
use std::rc::Rc;

/// How many times its price a link costs more when it has no room.
const FULL_LINK_WEIGHT: i64 = 3;

type Path = SmallVec<[EdgeId; 4]>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Paths {
    /// By source, destination and chunk. A rank's path to itself is empty.
    paths: Vec<Path>,
    /// The fewest edges between each two ranks.
    distances: Rc<[Vec<usize>]>,
}

impl Paths {
    /// Shortest paths, each of which takes the least loaded edge at every hop.
    pub fn shortest(network: &Network, chunks: usize) -> Self {
        let ranks = network.ranks;
        let distances: Rc<[_]> = (0..ranks).map(|rank| network.distances(rank)).collect();
        let mut loads = vec![0; network.rates.len()];
        let mut paths = vec![Path::new(); ranks * ranks * chunks];
        for (index, path) in paths.iter_mut().enumerate() {
            let (mut rank, left) = (index / chunks / ranks, &distances[index / chunks % ranks]);
            while left[rank] > 0 {
                let nearer = network.outgoing[rank]
                    .iter()
                    .filter(|&&it| left[network.edge(it).to] < left[rank]);
                let time = |&&edge: &&EdgeId| {
                    network.peak_with_one_more(&loads, &network.edge(edge).loaded).to_bits()
                };
                let edge = *nearer.min_by_key(time).expect("the network is connected");
                network.edge(edge).loaded.iter().for_each(|&link| loads[link as usize] += 1);
                path.push(edge);
                rank = network.edge(edge).to;
            }
        }
        Paths { paths, distances }
    }

    /// Every edge with the hop at which it carries its chunk, counted from 0.
    pub fn sends(&self) -> Vec<(usize, EdgeId)> {
        self.paths.iter().flat_map(|path| path.iter().copied().enumerate()).collect()
    }

    /// For each path, the ranks between its ends.
    pub fn relays(&self, network: &Network) -> Vec<Vec<usize>> {
        let relays = |path: &Path| path.iter().skip(1).map(|&it| network.edge(it).from).collect();
        self.paths.iter().map(relays).collect()
    }
}

impl Embedding for Paths {
    fn edges(&self) -> impl Iterator<Item = EdgeId> {
        self.paths.iter().flatten().copied()
    }

    fn hops(&self, _: &Network) -> usize {
        self.paths.iter().map(Path::len).max().unwrap_or(0)
    }

    fn relieve(
        &mut self,
        congestion: &mut Congestion<'_>,
        hops: usize,
        rng: &mut Rng,
        effort: &mut Effort,
    ) {
        let network = congestion.network;
        let is_stuck =
            |path: &Path, it: &Congestion<'_>| path.iter().any(|&edge| it.is_overfull(edge));
        effort.spend(2 * self.paths.len());
        let mut stuck: Vec<_> =
            self.paths.iter_mut().filter(|it| is_stuck(it, congestion)).collect();
        rng.shuffle(&mut stuck);
        for path in stuck {
            if effort.left() == 0 || !is_stuck(path, congestion) {
                continue;
            }
            path.iter().for_each(|&edge| _ = congestion.remove(edge));
            let left = &self.distances[network.edge(path[path.len() - 1]).to];
            cheapen(path, left, hops, congestion, effort);
            path.iter().for_each(|&edge| _ = congestion.add(edge));
        }
    }
}

/// Replaces `path` by the cheapest of at most `hops` edges, found hop by hop as by Bellman and Ford.
/// `left` has each rank's distance from the path's end.
fn cheapen(
    path: &mut Path,
    left: &[usize],
    hops: usize,
    congestion: &Congestion<'_>,
    effort: &mut Effort,
) {
    /// A way to a rank: its cost, and its last edge with the way before that.
    struct Way(usize, i64, Option<(EdgeId, usize)>);

    let network = congestion.network;
    let cost = |edge| 1 + congestion.price(edge) + FULL_LINK_WEIGHT * congestion.penalty(edge);
    let (source, destination) = (network.edge(path[0]).from, network.edge(path[path.len() - 1]).to);
    let mut cheapest = vec![i64::MAX; network.ranks];
    (cheapest[source], cheapest[destination]) = (0, path.iter().map(|&edge| cost(edge)).sum());
    let (mut ways, mut newest, mut found) = (vec![Way(source, 0, None)], 0..1, None);
    for hops_left in (0..hops).rev() {
        // A way that a cheaper one of the same length has replaced need not go on.
        let open: Vec<_> =
            newest.clone().filter(|&it| ways[it].1 == cheapest[ways[it].0]).collect();
        for index in open {
            let Way(rank, so_far, _) = ways[index];
            effort.spend(3 * network.outgoing[rank].len());
            for &edge in &network.outgoing[rank] {
                let next = network.edge(edge).to;
                if left[next] > hops_left {
                    continue;
                }
                let total = so_far + cost(edge);
                if total < cheapest[next].min(cheapest[destination]) {
                    cheapest[next] = total;
                    found = if next == destination { Some(ways.len()) } else { found };
                    ways.push(Way(next, total, Some((edge, index))));
                }
            }
        }
        newest = newest.end..ways.len();
    }
    if let Some(last) = found {
        let backwards = std::iter::successors(ways[last].2, |&(_, before)| ways[before].2);
        *path = backwards.map(|(edge, _)| edge).collect();
        path.reverse();
    }
}
