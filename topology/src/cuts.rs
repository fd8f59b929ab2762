//! The places where a machine is narrowest for the traffic of a collective.
//!
//! A *cut* splits the parts in two. Whatever the ranks on one side must tell those on the other
//! crosses its links, so each cut bounds a collective's time, and the tightest bounds it best.

use crate::{Kind, LinkId, PartId, Topology};
use petgraph::Direction::{Incoming, Outgoing};
use petgraph::algo::dinics;
use petgraph::graph::{DiGraph, EdgeIndex, NodeIndex};
use petgraph::visit::EdgeRef;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

/// Flows are whole numbers, so that comparing them is exact. This many make a capacity of 1.
const FLOW_UNITS: f64 = 1e6;
/// What an infinite capacity counts as.
const WIDEST: f64 = 1e12;
/// Up to this many GPUs, the search for the sparsest cut tries every way to split them.
const EXHAUSTIVE_GPUS: usize = 12;
/// With more, it grows a side from each of this many.
const SEEDS: usize = 16;

#[derive(Clone, Debug)]
pub struct Cut {
    /// The GPUs inside, by their place in [`Topology::gpus`].
    pub gpus: Vec<usize>,
    /// The ranks that those GPUs hold.
    pub ranks: usize,
    /// The links that lead out.
    pub links: Vec<LinkId>,
    /// The sum of their capacities.
    pub capacity: f64,
}

/// The cuts between the first ranks of a topology.
pub struct Cuts<'a> {
    topology: &'a Topology,
    /// The ranks on each GPU that has any.
    holds: Vec<usize>,
    /// By link.
    capacities: Vec<f64>,
}

impl<'a> Cuts<'a> {
    /// A link's capacity is its reachable rate in GB/s. One that no route takes has none, as a
    /// single host's NICs have not.
    pub fn new(topology: &'a Topology, ranks: usize) -> Self {
        let mut cuts = Self::with_capacities(topology, ranks, Vec::new());
        let rates = topology.graph().edge_indices().map(|link| topology.reachable_gb_per_s(link));
        let routed = routed_links(topology, cuts.holds.len());
        cuts.capacities = rates.zip(routed).map(|(rate, on)| if on { rate } else { 0.0 }).collect();
        cuts
    }

    /// `capacities` has an entry for each link, in any unit.
    pub fn with_capacities(topology: &'a Topology, ranks: usize, capacities: Vec<f64>) -> Self {
        let each = topology.ranks_per_gpu();
        let holds = (0..ranks).step_by(each).map(|first| each.min(ranks - first)).collect();
        Cuts { topology, holds, capacities }
    }

    /// The cut around each GPU.
    pub fn around_gpus(&self) -> Vec<Cut> {
        let around = |gpu: usize| {
            let links = self.topology.graph().edges(self.topology.gpus()[gpu]).map(|it| it.id());
            self.cut(vec![gpu], links)
        };
        (0..self.holds.len()).map(around).collect()
    }

    /// The cut around each host, where those of one NVLink domain count as one.
    pub fn around_hosts(&self) -> Vec<Cut> {
        let (topology, graph) = (self.topology, self.topology.graph());
        let mut uplinks = BTreeMap::<_, Vec<_>>::new();
        for link in graph.edge_references().filter(|it| graph[it.target()].kind == Kind::Network) {
            uplinks.entry(topology.domain_of(link.source())).or_default().push(link.id());
        }
        let mut hosts = BTreeMap::<_, Vec<_>>::new();
        for (place, &gpu) in topology.gpus()[..self.holds.len()].iter().enumerate() {
            hosts.entry(topology.domain_of(gpu)).or_default().push(place);
        }
        let cut = |(host, gpus)| self.cut(gpus, uplinks.remove(&host).unwrap_or_default());
        hosts.into_iter().map(cut).collect()
    }

    /// The cut with the least capacity for each rank inside, of those that leave a rank out. It
    /// bounds an all-gather. Like the others, it is `None` if all ranks are on one GPU.
    pub fn tightest_from_all(&self) -> Option<Cut> {
        self.tightest(&self.holds, 0..self.holds.len())
    }

    /// As [`Self::tightest_from_all`], of those that leave `root` out. It bounds a gather.
    pub fn tightest_into(&self, root: usize) -> Option<Cut> {
        self.tightest(&self.holds, [self.topology.gpu_of(root)].into_iter())
    }

    /// The cut of least capacity that has `root` inside and a rank outside. It bounds a broadcast.
    pub fn tightest_from(&self, root: usize) -> Option<Cut> {
        let (root, gpus) = (self.topology.gpu_of(root), 0..self.holds.len());
        let supplies: Vec<_> = gpus.clone().map(|gpu| usize::from(gpu == root)).collect();
        self.tightest(&supplies, gpus.filter(move |&gpu| gpu != root))
    }

    /// The cut with the least capacity for each pair of ranks that it parts, which bounds an
    /// all-to-all. Finding it is NP-hard, so above 12 GPUs this is the best of a greedy search.
    pub fn sparsest(&self) -> Option<Cut> {
        let (gpus, ranks) = (self.holds.len(), self.holds.iter().sum::<usize>());
        let cuts: Vec<Cut> = if gpus <= EXHAUSTIVE_GPUS {
            let mut flow = Flow::new(self);
            (1..1usize << (gpus - 1)).map(|inside| flow.part(self, inside)).collect()
        } else {
            (0..gpus).step_by(gpus.div_ceil(SEEDS)).map(|seed| self.grow_sparse(seed)).collect()
        };
        let per_pair = |cut: &Cut| cut.capacity / (cut.ranks * (ranks - cut.ranks)) as f64;
        cuts.into_iter().min_by(|a, b| per_pair(a).total_cmp(&per_pair(b)))
    }

    /// The capacity of all links, over the links that a message between each two ranks must take.
    /// No all-to-all gives every pair a higher rate, and on a torus that is the exact limit.
    pub fn capacity_per_pair(&self) -> f64 {
        let (graph, gpus) = (self.topology.graph(), self.topology.gpus());
        let mut crossings = 0;
        for (&source, &senders) in gpus.iter().zip(&self.holds) {
            let lengths = petgraph::algo::dijkstra(graph, source, None, |_| 1);
            let to_each = gpus.iter().zip(&self.holds).map(|(gpu, ranks)| lengths[gpu] * ranks);
            crossings += senders * to_each.sum::<usize>();
        }
        self.capacities.iter().sum::<f64>() / crossings as f64
    }

    fn cut(&self, gpus: Vec<usize>, links: impl IntoIterator<Item = LinkId>) -> Cut {
        let links: Vec<_> =
            links.into_iter().filter(|link| self.capacities[link.index()] > 0.0).collect();
        let capacity = links.iter().fold(0.0, |sum, link| sum + self.capacities[link.index()]);
        Cut { ranks: gpus.iter().map(|&gpu| self.holds[gpu]).sum(), gpus, links, capacity }
    }

    /// `inside` has an entry for each part.
    fn around(&self, inside: &[bool]) -> Cut {
        let gpus = (0..self.holds.len()).filter(|&gpu| inside[self.topology.gpus()[gpu].index()]);
        let links = self.topology.graph().edge_references();
        let out = links.filter(|it| inside[it.source().index()] && !inside[it.target().index()]);
        self.cut(gpus.collect(), out.map(|it| it.id()))
    }

    fn units(&self, link: LinkId) -> u128 {
        (self.capacities[link.index()].min(WIDEST) * FLOW_UNITS).round() as u128
    }

    /// The cut with the least capacity for each unit of supply inside, of those that leave out one
    /// of `sinks`.
    ///
    /// A maximum flow tells whether all supplies reach a sink at the rate that the best cut so far
    /// allows. If not, its minimum cut is a better one (Dinkelbach's method). A sink that has passed
    /// is inside every better cut, so it joins the source, which keeps later flows short.
    fn tightest(&self, supplies: &[usize], sinks: impl Iterator<Item = usize>) -> Option<Cut> {
        if self.holds.len() < 2 {
            return None;
        }
        let (parts, total) = (self.topology.gpus(), supplies.iter().sum::<usize>() as u128);
        let mut sinks = sinks.peekable();
        let first = parts[*sinks.peek()?];
        let all_but_first = self.topology.graph().node_indices().map(|part| part != first);
        let mut best = self.around(&all_but_first.collect::<Vec<_>>());
        let (mut flow, mut passed) = (Flow::new(self), vec![false; self.holds.len()]);
        for sink in sinks {
            loop {
                let rate: u128 = best.links.iter().map(|&link| self.units(link)).sum();
                let scale = best.gpus.iter().map(|&gpu| supplies[gpu] as u128).sum();
                let feed = |gpu: usize| if passed[gpu] { total } else { supplies[gpu] as u128 };
                flow.set(self, scale, rate * total, |gpu| (rate * feed(gpu), 0));
                let Some(inside) = flow.blocked(parts[sink]) else { break };
                best = self.around(&inside);
            }
            passed[sink] = true;
        }
        Some(best)
    }

    /// Starts from one GPU and keeps taking in the part that widens the cut least.
    fn grow_sparse(&self, seed: usize) -> Cut {
        let (graph, gpus) = (self.topology.graph(), self.topology.gpus());
        let mut holds = vec![0; graph.node_count()];
        gpus.iter().zip(&self.holds).for_each(|(gpu, &ranks)| holds[gpu.index()] = ranks);
        let all: usize = self.holds.iter().sum();
        let width = |part| graph.edges(part).map(|it| self.units(it.id()) as i128).sum();
        let mut widening: Vec<i128> = graph.node_indices().map(width).collect();
        let mut frontier = BinaryHeap::from([Reverse((0, gpus[seed]))]);
        let mut joined = vec![usize::MAX; graph.node_count()];
        let (mut turn, mut capacity, mut ranks, mut best) = (0, 0, 0, (f64::INFINITY, 0));
        while let Some(Reverse((_, part))) = frontier.pop() {
            if joined[part.index()] != usize::MAX {
                continue;
            }
            joined[part.index()] = turn;
            capacity += widening[part.index()];
            ranks += holds[part.index()];
            let per_pair = capacity as f64 / (ranks * (all - ranks)) as f64;
            if per_pair < best.0 {
                best = (per_pair, turn);
            }
            for link in graph.edges(part) {
                widening[link.target().index()] -= 2 * self.units(link.id()) as i128;
                frontier.push(Reverse((widening[link.target().index()], link.target())));
            }
            turn += 1;
        }
        self.around(&joined.iter().map(|&turn| turn <= best.1).collect::<Vec<_>>())
    }
}

/// For each link, whether a route between two of the first `gpus` GPUs may take it.
fn routed_links(topology: &Topology, gpus: usize) -> Vec<bool> {
    let (graph, gpus) = (topology.graph(), &topology.gpus()[..gpus]);
    let between = |link: LinkId, kind| {
        let (from, to) = topology.ends(link);
        graph[from].kind == kind && graph[to].kind == kind
    };
    if graph.edge_indices().all(|link| between(link, Kind::Gpu)) {
        return vec![true; graph.edge_count()];
    }
    let mut routed = vec![false; graph.edge_count()];
    let mut mark = |link: LinkId| {
        routed[link.index()] = true;
        routed[topology.reverse(link).index()] = true;
    };
    // A domain's first and last GPUs are on different hosts, if it has several.
    let mut domains = BTreeMap::new();
    for &gpu in gpus {
        domains.entry(topology.domain_of(gpu)).or_insert([gpu; 2])[1] = gpu;
    }
    for host in gpus.chunk_by(|&a, &b| graph[a].node == graph[b].node) {
        for &gpu in host {
            let routes = topology.routes_from(gpu);
            let peers = host.iter().chain(&domains[&topology.domain_of(gpu)]);
            peers.flat_map(|&peer| routes.to(peer)).for_each(&mut mark);
            if domains.len() > 1 {
                topology.uplink(gpu).iter().copied().for_each(&mut mark);
            }
        }
    }
    graph.edge_indices().filter(|&link| between(link, Kind::Network)).for_each(mark);
    routed
}

/// The topology's graph, with a source that feeds the GPUs through one gate, and a drain.
struct Flow {
    /// The links come first, then the gate, and then a feed and an outlet for each GPU.
    graph: DiGraph<(), u128>,
    source: NodeIndex,
    drain: NodeIndex,
    gate: EdgeIndex,
}

impl Flow {
    fn new(cuts: &Cuts<'_>) -> Self {
        let mut graph = cuts.topology.graph().map(|_, _| (), |_, _| 0);
        let [source, hub, drain] = [(); 3].map(|()| graph.add_node(()));
        let gate = graph.add_edge(source, hub, 0);
        for &gpu in &cuts.topology.gpus()[..cuts.holds.len()] {
            graph.add_edge(hub, gpu, 0);
            graph.add_edge(gpu, drain, 0);
        }
        Flow { graph, source, drain, gate }
    }

    /// `ends` gives the capacities of a GPU's feed and outlet.
    fn set(
        &mut self,
        cuts: &Cuts<'_>,
        scale: u128,
        gate: u128,
        ends: impl Fn(usize) -> (u128, u128),
    ) {
        let links = cuts.topology.graph().edge_indices().map(|link| cuts.units(link) * scale);
        let ends = (0..cuts.holds.len()).flat_map(|gpu| <[u128; 2]>::from(ends(gpu)));
        let capacities = links.chain([gate]).chain(ends);
        self.graph.edge_weights_mut().zip(capacities).for_each(|(edge, it)| *edge = it);
    }

    /// The source's side of a minimum cut, unless all that the gate lets through reaches `sink`.
    fn blocked(&self, sink: PartId) -> Option<Vec<bool>> {
        let (total, flows) = dinics(&self.graph, self.source, sink);
        if total == self.graph[self.gate] {
            return None;
        }
        let (mut inside, mut open) = (vec![false; self.graph.node_count()], vec![self.source]);
        while let Some(part) = open.pop() {
            if !std::mem::replace(&mut inside[part.index()], true) {
                let onward = self.graph.edges_directed(part, Outgoing);
                let onward = onward.filter(|it| flows[it.id().index()] < *it.weight());
                let back = self.graph.edges_directed(part, Incoming);
                let back = back.filter(|it| flows[it.id().index()] > 0);
                open.extend(onward.map(|it| it.target()).chain(back.map(|it| it.source())));
            }
        }
        Some(inside)
    }

    /// The least cut that has exactly the GPUs inside whose bits are set.
    fn part(&mut self, cuts: &Cuts<'_>, inside: usize) -> Cut {
        const OPEN: u128 = 1 << 100;
        self.set(cuts, 1, OPEN, |gpu| if inside >> gpu & 1 == 1 { (OPEN, 0) } else { (0, OPEN) });
        cuts.around(
            &self.blocked(self.drain).expect("all links together are narrower than the gate"),
        )
    }
}
