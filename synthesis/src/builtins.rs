//! The built-in schedules, which a synthesised one must beat.

use crate::Request;
use crate::source::Source;
use msccl_algorithms::Builtin;
use msccl_compiler::{CollectiveKind, Dataflow, SizeRange, Sources};
use msccl_dsl::Algorithm;
use msccl_topology::{Topology, us_per_byte};
use rustc_hash::FxHashMap;

/// Up to this many ranks, every built-in is quick enough to compile.
const ALWAYS_COMPILED_RANKS: usize = 128;

/// A built-in, set up for one machine.
pub(crate) struct Rival {
    pub name: &'static str,
    pub source: Source,
    /// These mean what they do in a [`Draft`](crate::Draft).
    pub chunks: usize,
    pub hops: usize,
    pub link_us_per_byte: f64,
}

/// Those that serve the request's collective on its machine.
pub(crate) fn rivals(request: &Request<'_>) -> Vec<Rival> {
    let kind = request.collective.kind();
    let of_kind = Builtin::all().iter().filter(|it| it.name.starts_with(&format!("{kind}_")));
    let fitting =
        of_kind.filter(|it| request.topology.nodes() > 1 || !it.signature().declares("nodes"));
    let rival = |builtin: &'static Builtin| {
        let source = pinned(builtin, request, request.topology.ranks());
        // A built-in refuses the machines that it is not for.
        let dataflow = evaluate(&source)?;
        let shape = &dataflow.header.shape;
        let shares = if kind == CollectiveKind::AllReduce { shape.ranks } else { 1 };
        Some(Rival {
            name: builtin.name,
            source,
            chunks: (shape.segment_chunks as usize).div_ceil(shares),
            hops: hops(&dataflow),
            link_us_per_byte: link_us_per_byte(&dataflow, request.topology),
        })
    };
    fitting.filter(|it| !is_too_large(it, request)).filter_map(rival).collect()
}

/// Some built-ins grow with the cube of the ranks, and would take minutes and gigabytes to compile. Two
/// small machines show the growth.
fn is_too_large(builtin: &Builtin, request: &Request<'_>) -> bool {
    let size = |ranks| Some(evaluate(&pinned(builtin, request, ranks))?.assignments.len());
    let ranks = request.topology.ranks();
    if ranks <= ALWAYS_COMPILED_RANKS || builtin.signature().declares("nodes") {
        return false;
    }
    size(16).zip(size(32)).is_some_and(|(small, large)| large > 6 * small)
}

/// The built-in's source, with statements in place of its parameters.
fn pinned(builtin: &Builtin, request: &Request<'_>, ranks: usize) -> Source {
    let nodes = request.topology.nodes();
    let statement = |parameter: &msccl_dsl::Parameter| match &*parameter.name {
        "ranks" => format!("ranks {ranks}"),
        "root" => format!("root {}", request.collective.root().map_or(0, |it| it.index())),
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
        preamble: format!("# This is the built-in {}.\n\n{preamble}", builtin.name),
        settings: builtin.signature().parameters.iter().map(statement).collect(),
        body: body.to_owned(),
    }
}

fn evaluate(source: &Source) -> Option<Dataflow> {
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

fn link_us_per_byte(dataflow: &Dataflow, topology: &Topology) -> f64 {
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
            routes.to(peer).iter().for_each(|link| loads[link.index()] += chunks);
        }
    }
    let links = topology.graph().edge_weights().zip(loads);
    let times = links.map(|(link, chunks)| chunks as f64 * us_per_byte(link.gb_per_s));
    times.fold(0.0, f64::max) / f64::from(dataflow.header.shape.loop_chunks())
}
