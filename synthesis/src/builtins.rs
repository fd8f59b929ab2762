//! The built-in schedules, which a synthesised one must beat.

use crate::Request;
use crate::source::Source;
use msccl_algorithms::invocation::{Invocation, ORDER};
use msccl_algorithms::{Builtin, Order};
use msccl_compiler::{CollectiveKind, Dataflow, SizeRange, Sources};
use msccl_cost::Transport;
use msccl_dsl::Algorithm;
use msccl_selection::Selector;
use msccl_topology::{Topology, us_per_byte};
use rustc_hash::FxHashMap;

/// Up to this many ranks, every built-in is quick enough to compile.
const ALWAYS_COMPILED_RANKS: usize = 128;

/// A built-in, set up for one machine.
pub(crate) struct Rival {
    pub name: String,
    pub source: Source,
    /// These mean what they do in a [`Draft`](crate::Draft).
    pub chunks: usize,
    pub hops: usize,
    pub link_us_per_byte: f64,
}

/// Those that selection would compare on the request's machine, in its groups and orders of ranks too.
pub(crate) fn rivals(request: &Request<'_>, selector: &Selector) -> Vec<Rival> {
    let (kind, root) = (request.collective.kind(), request.collective.root().unwrap_or_default());
    let names = selector.builtins(kind, root);
    let fitting = names.iter().filter_map(|name| Invocation::parse(name)?.ok()).filter(|it| {
        request.nodes() > 1 || it.sets_groups() || !it.builtin.signature().declares("nodes")
    });
    // The searches count links at their line rates, without the ways to host memory.
    let searched = request.topology.clone().over(Transport::GpuDirect).at_line_rates();
    let rival = |invocation: Invocation| {
        // A built-in refuses the machines that it is not for.
        let (source, dataflow) = set_up(&invocation, request)?;
        let shape = &dataflow.header.shape;
        let shares = if kind == CollectiveKind::AllReduce { shape.ranks } else { 1 };
        Some(Rival {
            name: invocation.to_string(),
            source,
            chunks: (shape.segment_chunks as usize).div_ceil(shares),
            hops: hops(&dataflow),
            link_us_per_byte: link_us_per_byte(&dataflow, &searched),
        })
    };
    fitting.filter(|it| !is_too_large(it.builtin, request)).filter_map(rival).collect()
}

/// A built-in, named as selection names it, as a file for jobs on the request's machine.
pub fn builtin_source(request: &Request<'_>, name: &str) -> Option<Source> {
    let (source, _) = set_up(&Invocation::parse(name)?.ok()?, request)?;
    Some(Source { nodes: Some(request.nodes()), ..source })
}

/// Some built-ins grow with the cube of the ranks, and would take minutes and gigabytes to compile. Two
/// small machines show the growth.
fn is_too_large(builtin: &'static Builtin, request: &Request<'_>) -> bool {
    let plain = Invocation::plain(builtin);
    let size = |ranks| Some(evaluate(&pinned(&plain, request, ranks, 0))?.assignments.len());
    let ranks = request.topology.ranks();
    if ranks <= ALWAYS_COMPILED_RANKS || builtin.signature().declares("nodes") {
        return false;
    }
    size(16).zip(size(32)).is_some_and(|(small, large)| large > 6 * small)
}

/// A source without parameters that does what the invocation does.
fn set_up(invocation: &Invocation, request: &Request<'_>) -> Option<(Source, Dataflow)> {
    let ranks = request.topology.ranks();
    let Some((_, order)) = invocation.arguments.iter().find(|it| it.0 == ORDER) else {
        let root = request.collective.root().unwrap_or_default();
        let source = pinned(invocation, request, ranks, root.index());
        return evaluate(&source).map(|dataflow| (source, dataflow));
    };
    // Selection's orders start with the root. Only a built-in takes one, so a file spells it out.
    let mut dataflow = evaluate(&pinned(invocation, request, ranks, 0))?;
    Order::new(order).ok()?.apply(&mut dataflow).ok()?;
    let preamble = format!("# This is the built-in {invocation}, written out.\n");
    Some((Source::of(&dataflow, preamble), dataflow))
}

/// The built-in's source, with statements in place of its parameters.
fn pinned(invocation: &Invocation, request: &Request<'_>, ranks: usize, root: usize) -> Source {
    let (builtin, groups) =
        (invocation.builtin, invocation.arguments.iter().find(|it| it.0 == "nodes"));
    let nodes = groups.and_then(|it| it.1.number()).map_or(request.nodes(), |it| it as usize);
    let statement = |parameter: &msccl_dsl::Parameter| match &*parameter.name {
        "ranks" => format!("ranks {ranks}"),
        "root" => format!("root {root}"),
        "nodes" => format!("let nodes = {nodes}"),
        "gpus" => format!("let gpus = {}", ranks / nodes),
        name => {
            let value =
                parameter.default.as_deref().expect("a built-in's parameters have defaults");
            if name == "chunks" {
                format!("chunks {value}")
            } else {
                format!("let {name} = {value}")
            }
        }
    };
    let parts = builtin.source.split_once(&format!("algorithm {}", builtin.name));
    let (preamble, rest) = parts.expect("a built-in has its file's name");
    let (_, body) = rest.split_once('{').expect("an algorithm has a body");
    Source {
        kind: request.collective.kind(),
        preamble: format!("# This is the built-in {invocation}.\n\n{preamble}"),
        nodes: None,
        settings: builtin.signature().parameters.iter().map(statement).collect(),
        body: body.to_owned(),
    }
}

pub(crate) fn evaluate(source: &Source) -> Option<Dataflow> {
    let mut sources = Sources::default();
    let file = sources.add("built-in", source.text("built_in", SizeRange::default()));
    Algorithm::parse(&mut sources, file, &msccl_algorithms::import).ok()?.evaluate(&[]).ok()
}

fn hops(dataflow: &Dataflow) -> usize {
    let (mut made, mut most) = (FxHashMap::default(), 0);
    for it in &dataflow.assignments {
        for chunk in 0..it.count {
            let hops = it.sources.iter().map(|source| {
                made.get(&source.plus(chunk)).unwrap_or(&0)
                    + usize::from(source.rank != it.destination.rank)
            });
            let hops = hops.max().unwrap_or(0);
            made.insert(it.destination.plus(chunk), hops);
            most = most.max(hops);
        }
    }
    most
}

pub(crate) fn link_us_per_byte(dataflow: &Dataflow, topology: &Topology) -> f64 {
    let mut sent = vec![FxHashMap::<_, u64>::default(); topology.gpus().len()];
    for it in &dataflow.assignments {
        for source in &it.sources {
            let to = topology.part_of(it.destination.rank);
            *sent[topology.gpu_of(source.rank)].entry(to).or_default() += u64::from(it.count);
        }
    }
    let mut loads = vec![0; topology.graph().edge_count()];
    for (&gpu, sent) in topology.gpus().iter().zip(sent) {
        let routes = topology.routes_from(gpu);
        for (peer, chunks) in sent {
            routes.loaded_to(peer).iter().for_each(|link| loads[link.index()] += chunks);
        }
    }
    let links = topology.graph().edge_indices().zip(loads);
    let times =
        links.map(|(link, chunks)| chunks as f64 * us_per_byte(topology.reachable_gb_per_s(link)));
    times.fold(0.0, f64::max) / f64::from(dataflow.header.shape.loop_chunks())
}
