//! Runs the searches for several numbers of chunks and hops, and keeps the drafts that are best at
//! something.

use crate::congestion::{Embedding, balance};
use crate::demand::Demands;
use crate::draft::{Draft, Table};
use crate::effort::{Effort, is_past};
use crate::network::{Direction, Network};
use crate::paths::Paths;
use crate::trees::Forest;
use crate::trees::grow::{Preference, grow};
use crate::trees::rounds::Rounds;
use crate::{Error, Request};
use msccl_compiler::{CollectiveKind, Rank};

/// A table has a route for each chunk and each rank that it reaches. Shares are cut in several chunks
/// only as far as this many, so that compiling stays quick.
const MOST_ROUTES: usize = 70_000;
/// The effort of one balancing, and of all evening out of hops together.
const BALANCING_EFFORT: usize = 60_000_000;
const EVENING_EFFORT: usize = 40_000_000;
/// Evening out needs about this much effort for each edge of the trees to gain anything.
const EVENING_EFFORT_PER_EDGE: usize = 2_000;
/// How many times as hard evening out tries under a limit on hops.
const HELD_DESCENTS: usize = 6;
/// Fewer chunks are worth a search if their bound is within this factor of the best.
const NEARLY_BEST: f64 = 1.04;

impl Request<'_> {
    /// Whether the machine is small enough for its routes to be written as a table.
    pub fn fits_a_table(&self) -> bool {
        let most_ranks = match self.collective.kind() {
            // Its source has a chunk of scratch for each path on each rank.
            CollectiveKind::AllToAll => 256,
            // The table is small, but a switch can make an edge of every pair of ranks.
            kind if kind.is_rooted() => 1024,
            // A larger table may not fit in a source.
            _ => 512,
        };
        self.topology.ranks() <= most_ranks
    }
}

/// Schedules for the request, of which none is better than another in every way. The first has the
/// fewest hops. There are none if the machine is too large for a table of routes.
pub fn drafts(request: &Request<'_>) -> Result<Vec<Draft>, Error> {
    request.check()?;
    let (kind, ranks) = (request.collective.kind(), request.topology.ranks());
    let root = request.collective.root().map(Rank::index);
    let roots = root.map_or_else(|| Vec::from_iter(0..ranks), |root| vec![root]);
    let routes = roots.len() * ranks;
    if !request.fits_a_table() {
        return Ok(Vec::new());
    }
    (request.progress)("finding the routes");
    let outward = Network::new(request.topology);
    let eccentricities = roots.iter().flat_map(|&root| outward.distances(root));
    let least_depth = eccentricities.max().unwrap_or(0);
    let most_hops = request.most_hops.unwrap_or(usize::MAX);
    if least_depth > most_hops {
        return Err(Error::TooFewHops { allowed: most_hops, needed: least_depth });
    }
    let (direction, most_depth) = match kind {
        CollectiveKind::AllReduce => (Direction::Both, most_hops / 2),
        _ if kind.reduces() => (Direction::ToRoot, most_hops),
        _ => (Direction::FromRoot, most_hops),
    };
    let network = &outward.directed(direction);
    let mut search = Search {
        request,
        network,
        outward: &outward,
        demands: Demands::new(request.topology, network, kind, root.unwrap_or(0)),
        roots,
        least_depth,
        most_depth: most_depth.min(ranks - 1),
        most_chunks: request.most_chunks.min(MOST_ROUTES / routes).max(1),
        drafts: Vec::new(),
    };
    if kind == CollectiveKind::AllReduce {
        let forest = grow(&outward, &search.roots, 1, Preference::FewHops);
        let table = Table::GatheringTrees(forest.families(&outward));
        search.keep(Draft::new(network, &request.collective, 1, table, forest.sends(&outward)));
    }
    match kind {
        CollectiveKind::AllToAll => search.paths(),
        _ if least_depth <= most_depth => search.trees(),
        _ => {}
    }
    search.drafts.sort_by_key(|draft| (draft.hops, draft.sends));
    Ok(search.drafts)
}

struct Search<'a> {
    request: &'a Request<'a>,
    network: &'a Network,
    outward: &'a Network,
    demands: Demands<'a>,
    roots: Vec<usize>,
    /// The limits on the edges of one route.
    least_depth: usize,
    most_depth: usize,
    most_chunks: usize,
    drafts: Vec<Draft>,
}

impl Search<'_> {
    fn keep(&mut self, draft: Draft) {
        if !self.drafts.iter().any(|kept| kept.covers(&draft)) {
            self.drafts.retain(|kept| !draft.covers(kept));
            self.drafts.push(draft);
        }
    }

    fn keep_forest(&mut self, forest: &Forest, chunks: usize) {
        let (network, table) = (self.network, Table::Trees(forest.families(self.network)));
        self.keep(Draft::new(
            network,
            &self.request.collective,
            chunks,
            table,
            forest.sends(network),
        ));
    }

    fn keep_paths(&mut self, paths: &Paths, chunks: usize) {
        let table = Table::Relays(paths.relays(self.network));
        self.keep(Draft::new(self.network, &self.request.collective, chunks, table, paths.sends()));
    }

    /// Says what comes next, unless the time is up.
    fn begin(&self, work: &str, chunks: usize) -> bool {
        let plural = if chunks == 1 { "" } else { "s" };
        (self.request.progress)(&format!("{work} for {chunks} chunk{plural}"));
        !is_past(self.request.deadline)
    }

    /// One chunk, the number with the best bound, and the least number that comes near it.
    fn promising_chunks(&mut self) -> Vec<usize> {
        let mut ladder = vec![(1, self.demands.checked_least_time(1))];
        for chunks in 2..=self.most_chunks {
            let to_beat = ladder[ladder.len() - 1].1 * chunks as f64 * (1.0 - 1e-9);
            if self.demands.least_time(chunks) < to_beat {
                let time = self.demands.checked_least_time(chunks);
                ladder.extend((time < to_beat).then_some((chunks, time / chunks as f64)));
            }
        }
        let (most, best) = ladder[ladder.len() - 1];
        let nearly = ladder.iter().find(|(_, time)| *time <= best * NEARLY_BEST);
        let mut chunks = vec![1, nearly.map_or(most, |it| it.0), most];
        chunks.dedup();
        chunks
    }

    /// Calls `attempt`, which gives the busiest link's time, for each promising number of chunks.
    /// If the bounds promised too much, as they may where routes are fixed, more chunks may still
    /// help, so it tries a number with many divisors too.
    fn for_throughput(
        &mut self,
        work: &str,
        mut attempt: impl FnMut(&mut Self, usize) -> f64,
    ) -> Vec<usize> {
        let mut tried = self.promising_chunks();
        let (mut best, mut bound) = (f64::INFINITY, 0.0);
        for &chunks in &tried {
            if self.begin(work, chunks) {
                best = best.min(attempt(self, chunks) / chunks as f64);
                bound = self.demands.least_time(chunks) / chunks as f64;
            }
        }
        let many = [12, 6, 4].into_iter().find(|&it| it <= self.most_chunks);
        let many = many.map_or(self.most_chunks, |it| self.most_chunks / it * it);
        if best > bound * 1.01 && !tried.contains(&many) && self.begin(work, many) {
            attempt(self, many);
            tried.push(many);
        }
        tried
    }

    fn balanced<R: Embedding>(&self, start: R, chunks: usize) -> R {
        let effort = Effort::new(BALANCING_EFFORT, self.request.deadline);
        balance(self.network, start, self.demands.least_time(chunks), self.most_depth, effort)
    }

    fn paths(&mut self) {
        self.keep_paths(&Paths::shortest(self.network, 1), 1);
        self.for_throughput("routing flows", |search, chunks| {
            let paths = search.balanced(Paths::shortest(search.network, chunks), chunks);
            search.keep_paths(&paths, chunks);
            paths.peak(search.network)
        });
    }

    /// The less loaded of the greedy forests that are at most `depth` deep.
    fn first_forest(&self, chunks: usize, depth: usize) -> Forest {
        let network = self.network;
        let shallow = grow(network, &self.roots, chunks, Preference::FewHops);
        if shallow.peak(network) <= self.demands.least_time(chunks) {
            return shallow;
        }
        let fast = grow(network, &self.roots, chunks, Preference::FastLinks);
        let is_better = fast.hops(network) <= depth && fast.peak(network) < shallow.peak(network);
        if is_better { fast } else { shallow }
    }

    fn trees(&mut self) {
        self.keep_forest(&grow(self.network, &self.roots, 1, Preference::FewHops), 1);
        let mut last: Option<(Forest, usize)> = None;
        let mut tried = self.for_throughput("packing trees", |search, chunks| {
            // Copies of the trees for fewer chunks keep chunks together, and so make fewer messages.
            let start = match &last {
                Some((forest, has)) => forest.repeated(*has, chunks),
                None => search.first_forest(chunks, search.most_depth),
            };
            let forest = search.balanced(start, chunks);
            last = Some((forest.clone(), chunks));
            search.keep_forest(&forest, chunks);
            forest.peak(search.network)
        });

        tried.push(self.most_chunks.min(2));
        tried.sort_unstable();
        tried.dedup();
        let depths = self.least_depth.max(1)..=self.most_depth.min(self.least_depth + 2);
        // Whoever limits the hops cares how even they are.
        let descents = if self.request.most_hops.is_some() { HELD_DESCENTS } else { 1 };
        let mut effort = EVENING_EFFORT * descents;
        let (edges, attempts) =
            (self.roots.len() * self.network.ranks, tried.len() * depths.clone().count());
        tried.retain(|chunks| chunks * edges * EVENING_EFFORT_PER_EDGE * attempts <= effort);
        let attempts: Vec<_> =
            depths.flat_map(|depth| tried.iter().map(move |&it| (depth, it))).collect();
        for (index, &(depth, chunks)) in attempts.iter().enumerate() {
            if !self.begin("evening out the hops", chunks) {
                return;
            }
            let rounds = Rounds {
                network: self.network,
                outward: self.outward,
                depth,
                least: self.demands.least_time(chunks),
                allows: &|times| self.demands.fit(chunks, times),
            };
            // Each attempt gets a share by its size of what those before it have left.
            let allowed = effort / attempts[index..].iter().map(|it| it.1).sum::<usize>() * chunks;
            let mut share = Effort::new(allowed, self.request.deadline);
            let forest =
                rounds.shorten(&self.first_forest(chunks, depth), descents as u64, &mut share);
            effort -= allowed - share.left();
            self.keep_forest(&forest, chunks);
        }
    }
}
