//! Fits routes into the links by negotiation.
//!
//! A target time gives each link room for a whole number of chunks. Routes over a link with too many
//! move to wherever that costs less, and a link that stays too full becomes dearer. Prices thus rise
//! on the tight cuts until only the traffic that must cross them does. Trees and paths differ only
//! in how they move.

use crate::demand::room;
use crate::effort::Effort;
use crate::network::{EdgeId, Network};
use fastrand::Rng;

/// Passes without a new lowest excess, after which routes may grow longer.
const PATIENCE: usize = 40;
/// The same, once they may be as long as they like.
const LAST_PATIENCE: usize = 400;
/// How often the search stalls before it opens new connections between hosts.
const STALLS_ON_OLD_CONNECTIONS: usize = 3;
/// Easier targets that are tried when the first is out of reach.
const RETRIES: usize = 4;

pub(crate) struct Congestion<'a> {
    pub network: &'a Network,
    loads: Vec<u32>,
    rooms: Vec<u32>,
    prices: Vec<i64>,
    /// By edge, whether any chunk has taken it. Chunks that share an edge can share a message.
    pub taken: Vec<bool>,
    /// Whether trees must do without new edges between hosts. Each costs a NIC a message for every
    /// tile, and flows that meet at a NIC wait for each other.
    pub keeps_connections: bool,
}

impl<'a> Congestion<'a> {
    pub fn new(network: &'a Network, loads: Vec<u32>, target: f64) -> Self {
        let rooms = network.rates.iter().map(|&rate| room(target, rate)).collect();
        Congestion {
            network,
            loads,
            rooms,
            prices: vec![1; network.rates.len()],
            taken: vec![false; network.edges.len()],
            keeps_connections: false,
        }
    }

    fn links(&self, edge: EdgeId) -> impl Iterator<Item = usize> + use<'a> {
        self.network.edge(edge).loaded.iter().map(|&link| link as usize)
    }

    pub fn peak(&self) -> f64 {
        self.network.peak(&self.loads)
    }

    pub fn is_overfull(&self, edge: EdgeId) -> bool {
        self.links(edge).any(|link| self.loads[link] > self.rooms[link])
    }

    /// The prices of the links that have no room for one more chunk on `edge`.
    pub fn penalty(&self, edge: EdgeId) -> i64 {
        let full = self.links(edge).filter(|&link| self.loads[link] >= self.rooms[link]);
        full.map(|link| self.prices[link]).sum()
    }

    /// The prices of all its links.
    pub fn price(&self, edge: EdgeId) -> i64 {
        self.links(edge).map(|link| self.prices[link]).sum()
    }

    /// Gives the penalty that it adds.
    pub fn add(&mut self, edge: EdgeId) -> i64 {
        let penalty = self.penalty(edge);
        self.links(edge).for_each(|link| self.loads[link] += 1);
        penalty
    }

    /// Gives the penalty that it saves.
    pub fn remove(&mut self, edge: EdgeId) -> i64 {
        self.links(edge).for_each(|link| self.loads[link] -= 1);
        self.penalty(edge)
    }

    /// Makes the overfull links dearer, and gives the chunks by which they are too full.
    pub fn raise_prices(&mut self) -> u32 {
        let mut total = 0;
        for ((load, room), price) in self.loads.iter().zip(&self.rooms).zip(&mut self.prices) {
            total += load.saturating_sub(*room);
            *price += i64::from(load > room);
        }
        total
    }
}

/// The routes of all chunks.
pub(crate) trait Embedding: Clone {
    /// Each edge, once for each chunk that takes it.
    fn edges(&self) -> impl Iterator<Item = EdgeId>;

    /// The edges of the longest route.
    fn hops(&self, network: &Network) -> usize;

    /// Moves each route off overfull links where that is cheaper, within `hops`.
    fn relieve(
        &mut self,
        congestion: &mut Congestion<'_>,
        hops: usize,
        rng: &mut Rng,
        effort: &mut Effort,
    );

    fn loads(&self, network: &Network) -> Vec<u32> {
        let mut loads = vec![0; network.rates.len()];
        let links = self.edges().flat_map(|edge| &network.edge(edge).loaded);
        links.for_each(|&link| loads[link as usize] += 1);
        loads
    }

    /// The time of the busiest link.
    fn peak(&self, network: &Network) -> f64 {
        network.peak(&self.loads(network))
    }
}

/// Brings the busiest link's time down to `least`, or as near as it can, with short routes of at most
/// `most_hops`.
pub(crate) fn balance<R: Embedding>(
    network: &Network,
    mut best: R,
    least: f64,
    most_hops: usize,
    effort: Effort,
) -> R {
    let (mut target, mut missed) = (least, least);
    for attempt in 0..=RETRIES {
        let mut effort = effort.share(if attempt == 0 { 2 } else { 2 * RETRIES });
        if !negotiate(network, &mut best, target, most_hops, &mut effort) {
            missed = target;
        }
        // The targets that differ are the times at which some link gains room for a chunk.
        let (peak, rates) = (best.peak(network), network.rates.iter().filter(|it| it.is_normal()));
        let next = rates.clone().map(|&rate| (f64::from(room(missed, rate)) + 1.0) / rate);
        let halfway = rates.map(|&rate| f64::from(room(missed.midpoint(peak), rate)) / rate);
        target = halfway.fold(next.fold(f64::INFINITY, f64::min), f64::max);
        if target >= peak * (1.0 - 1e-9) {
            break;
        }
    }
    best
}

/// Replaces `best` by whatever has a lower peak on the way, and says whether that met the target.
fn negotiate<R: Embedding>(
    network: &Network,
    best: &mut R,
    target: f64,
    most_hops: usize,
    effort: &mut Effort,
) -> bool {
    let mut routes = best.clone();
    let mut congestion = Congestion::new(network, routes.loads(network), target);
    routes.edges().for_each(|it| congestion.taken[it as usize] = true);
    let (mut rng, mut lowest_peak) = (Rng::with_seed(0), congestion.peak());
    let (mut hops, mut lowest_excess, mut idle) = (routes.hops(network), u32::MAX, 0);
    congestion.keeps_connections = routes.edges().any(|it| network.edge(it).joins_hosts);
    let mut stalls = 0;
    // No limit on hops may use up the effort that a higher one would put to better use.
    let mut move_on_at = effort.left() / 4 * 3;
    loop {
        let excess = congestion.raise_prices();
        idle = if excess < lowest_excess { 0 } else { idle + 1 };
        lowest_excess = lowest_excess.min(excess);
        if excess == 0 || idle > LAST_PATIENCE || effort.is_spent() {
            return excess == 0;
        }
        if (idle > PATIENCE || effort.left() < move_on_at)
            && (hops < most_hops || congestion.keeps_connections)
        {
            stalls += 1;
            if congestion.keeps_connections && stalls == STALLS_ON_OLD_CONNECTIONS {
                (congestion.keeps_connections, hops) = (false, routes.hops(network));
            } else {
                hops = most_hops.min(hops + 1 + hops / 4);
            }
            (idle, move_on_at) = (0, effort.left() / 4 * 3);
        }
        routes.relieve(&mut congestion, hops, &mut rng, effort);
        effort.spend(network.rates.len());
        let peak = congestion.peak();
        if peak < lowest_peak {
            lowest_peak = peak;
            best.clone_from(&routes);
        }
    }
}
