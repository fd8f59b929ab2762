//! The machine as a schedule sees it: which ranks can send to each other, and over which links.
//!
//! A schedule names ranks, not links, and the traffic between two ranks has one route. So the
//! searches choose among *edges*, which are pairs of ranks, and each edge loads the links of its
//! route. A route through a third GPU is no edge: the schedule does that forwarding itself.

use msccl_topology::{Cuts, Kind, LinkId, PartId, Topology};
use petgraph::unionfind::UnionFind;
use petgraph::visit::{Bfs, EdgeFiltered, EdgeRef, Walker};
use smallvec::SmallVec;
use std::collections::VecDeque;

/// Routes through a CPU within a host are used only if they widen the tightest cut by this factor,
/// since they often lack peer access and seldom reach their stated rate.
const CPU_ROUTE_GAIN: f64 = 1.2;
/// With more GPUs, an edge joins two hosts only between GPUs at the same place in each.
const FULLY_JOINED_GPUS: usize = 256;

pub(crate) type EdgeId = u32;
/// Indices of the topology's links.
pub(crate) type Links = SmallVec<[u32; 4]>;

/// The way in which data moves along a tree's edges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    FromRoot,
    ToRoot,
    /// To the root and back, as in an all-reduce.
    Both,
}

#[derive(Clone, Debug)]
pub(crate) struct Edge {
    pub from: usize,
    pub to: usize,
    /// The edge between the same ranks in the other direction.
    pub back: EdgeId,
    pub joins_hosts: bool,
    /// The links of its route that limit traffic.
    pub route: Links,
    /// The links that carry a chunk when a tree has this edge, in the network's direction.
    pub loaded: Links,
}

#[derive(Clone, Debug)]
pub(crate) struct Network {
    pub ranks: usize,
    pub direction: Direction,
    pub edges: Vec<Edge>,
    /// The edges that leave each rank.
    pub outgoing: Vec<Vec<EdgeId>>,
    /// Each link's rate in GB/s, or zero if no edge uses it.
    pub rates: Vec<f64>,
}

/// Two GPUs, the lower first, with the route each way.
struct Pair {
    gpus: [usize; 2],
    routes: [Vec<LinkId>; 2],
}

impl Network {
    pub fn new(topology: &Topology) -> Self {
        let graph = topology.graph();
        let all = |rails| Self::of(topology, pairs(topology, rails).iter());
        if topology.gpus().len() > FULLY_JOINED_GPUS {
            let on_rails = all(true);
            return if on_rails.distances(0).contains(&usize::MAX) { all(false) } else { on_rails };
        }
        let pairs = pairs(topology, false);
        let avoids_cpus = |pair: &&Pair| {
            let passes =
                |kind| pair.routes[0].iter().any(|&it| graph[topology.ends(it).0].kind == kind);
            !passes(Kind::Cpu) || passes(Kind::Network)
        };
        let whole = Self::of(topology, pairs.iter());
        if pairs.iter().all(|pair| avoids_cpus(&pair)) {
            return whole;
        }
        let without_cpus = Self::of(topology, pairs.iter().filter(avoids_cpus));
        let width = |it: &Self| {
            let cut = it.cuts(topology).tightest_from_all();
            cut.map_or(0.0, |cut| cut.capacity / cut.ranks as f64)
        };
        let host = |rank| graph[topology.part_of(rank)].node;
        let mut hosts = UnionFind::new(whole.ranks);
        let within_hosts = without_cpus.edges.iter().filter(|it| host(it.from) == host(it.to));
        let joins = within_hosts.filter(|it| hosts.union(it.from, it.to)).count();
        let hosts_stay_whole = joins + topology.nodes() == whole.ranks;
        if hosts_stay_whole && width(&whole) <= CPU_ROUTE_GAIN * width(&without_cpus) {
            without_cpus
        } else {
            whole
        }
    }

    fn of<'a>(topology: &Topology, pairs: impl Iterator<Item = &'a Pair>) -> Self {
        let (graph, ranks, each) = (topology.graph(), topology.ranks(), topology.ranks_per_gpu());
        let mut network = Network {
            ranks,
            direction: Direction::FromRoot,
            edges: Vec::new(),
            outgoing: vec![Vec::new(); ranks],
            rates: vec![0.0; graph.edge_count()],
        };
        let ranks_on = |gpu: usize| gpu * each..(gpu + 1) * each;
        for one in 0..ranks {
            (one + 1..ranks_on(one / each).end)
                .for_each(|other| network.join([one, other], false, Default::default()));
        }
        for Pair { gpus, routes } in pairs {
            routes.iter().flatten().for_each(|&it| network.rates[it.index()] = graph[it].gb_per_s);
            let limiting = routes.each_ref().map(|route| {
                let finite = route.iter().filter(|&&link| graph[link].gb_per_s.is_finite());
                finite.map(|link| link.index() as u32).collect::<Links>()
            });
            let joins_hosts =
                routes[0].iter().any(|&it| graph[topology.ends(it).0].kind == Kind::Network);
            for one in ranks_on(gpus[0]) {
                ranks_on(gpus[1])
                    .for_each(|other| network.join([one, other], joins_hosts, limiting.clone()));
            }
        }
        network
    }

    fn join(&mut self, ends: [usize; 2], joins_hosts: bool, routes: [Links; 2]) {
        for (way, route) in routes.into_iter().enumerate() {
            let (id, from, to) = (self.edges.len() as EdgeId, ends[way], ends[1 - way]);
            self.outgoing[from].push(id);
            self.edges.push(Edge {
                from,
                to,
                back: id ^ 1,
                joins_hosts,
                loaded: route.clone(),
                route,
            });
        }
    }

    #[must_use]
    pub fn directed(&self, direction: Direction) -> Self {
        let mut network = Network { direction, ..self.clone() };
        for edge in &mut network.edges {
            let back = self.edge(edge.back).route.clone();
            edge.loaded = match direction {
                Direction::FromRoot => edge.route.clone(),
                Direction::ToRoot => back,
                Direction::Both => edge.route.iter().copied().chain(back).collect(),
            };
        }
        network
    }

    pub fn edge(&self, id: EdgeId) -> &Edge {
        &self.edges[id as usize]
    }

    /// The edges that enter `rank`.
    pub fn incoming(&self, rank: usize) -> impl ExactSizeIterator<Item = EdgeId> + Clone {
        self.outgoing[rank].iter().map(|&edge| edge ^ 1)
    }

    /// The fewest edges from `source` to each rank, or `usize::MAX` where none lead.
    pub fn distances(&self, source: usize) -> Vec<usize> {
        let mut distances = vec![usize::MAX; self.ranks];
        distances[source] = 0;
        let mut queue = VecDeque::from([source]);
        while let Some(rank) = queue.pop_front() {
            for next in self.outgoing[rank].iter().map(|&edge| self.edge(edge).to) {
                if distances[next] == usize::MAX {
                    distances[next] = distances[rank] + 1;
                    queue.push_back(next);
                }
            }
        }
        distances
    }

    /// The time of the busiest link, for chunks of 1 GB in seconds. All of the searches' times are
    /// in this unit.
    pub fn peak(&self, loads: &[u32]) -> f64 {
        let used = loads.iter().zip(&self.rates).filter(|(load, _)| **load > 0);
        used.map(|(&load, rate)| f64::from(load) / rate).fold(0.0, f64::max)
    }

    /// As [`Self::peak`], for some links that each take one more chunk.
    pub fn peak_with_one_more(&self, loads: &[u32], links: &Links) -> f64 {
        let time = |&link: &u32| f64::from(loads[link as usize] + 1) / self.rates[link as usize];
        links.iter().map(time).fold(0.0, f64::max)
    }

    /// The cuts of the links that the edges use.
    pub fn cuts<'a>(&self, topology: &'a Topology) -> Cuts<'a> {
        Cuts::with_capacities(topology, self.ranks, self.rates.clone())
    }
}

/// The GPUs whose routes to each other pass no third GPU.
fn pairs(topology: &Topology, rails: bool) -> Vec<Pair> {
    let (graph, gpus) = (topology.graph(), topology.gpus());
    let routes: Vec<_> = gpus.iter().map(|&gpu| topology.routes_from(gpu)).collect();
    let place =
        |gpu: usize| gpu - gpus.partition_point(|&it| graph[it].node < graph[gpus[gpu]].node);
    let is_gpu = |part: PartId| graph[part].kind == Kind::Gpu;
    let mut pairs = Vec::new();
    for (one, &source) in gpus.iter().enumerate() {
        let unrelayed =
            EdgeFiltered::from_fn(graph, |it| it.source() == source || !is_gpu(it.source()));
        let reached = Bfs::new(&unrelayed, source).iter(&unrelayed);
        let mut others: Vec<_> =
            reached.filter_map(|part| gpus.binary_search(&part).ok()).collect();
        others.sort_unstable();
        for other in others.into_iter().filter(|&other| other > one) {
            if rails && graph[source].node != graph[gpus[other]].node && place(one) != place(other)
            {
                continue;
            }
            let routes = [routes[one].to(gpus[other]), routes[other].to(source)];
            let relayed =
                |route: &Vec<LinkId>| route[1..].iter().any(|&it| is_gpu(topology.ends(it).0));
            if !routes.iter().any(relayed) {
                pairs.push(Pair { gpus: [one, other], routes });
            }
        }
    }
    pairs
}
