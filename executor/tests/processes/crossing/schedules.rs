//! Draws schedules from each of their sources, with stages and instances.

#[allow(dead_code, reason = "the compiler's tests use the rest")]
#[path = "../../../../compiler/tests/lower/random.rs"]
mod dataflows;

use fastrand::Rng;
use msccl_algorithms::{Builtin, LoadOptions};
use msccl_compiler::{
    Collective, CollectiveKind, LowerOptions, Placement, Rank, Schedule, SizeRange, Sources,
    lower_each,
};
use msccl_executor::Algorithm;
use msccl_synthesis::{COLLECTIVES, Request, drafts};
use msccl_topology::Host;

/// So that a written form is resident on every target.
const MOST_BLOCKS: usize = 12;

pub fn even(random: &mut Rng, ranks: usize) -> Algorithm {
    match random.u8(..3) {
        0 => builtin(random, ranks, ""),
        1 => {
            let kind = COLLECTIVES[random.usize(..COLLECTIVES.len())];
            synthesised(random, ranks, kind)
        }
        _ => dataflow(random, ranks, |_| true),
    }
}

pub fn all_to_all(random: &mut Rng, ranks: usize) -> Algorithm {
    match random.u8(..3) {
        0 => builtin(random, ranks, "alltoall"),
        1 => synthesised(random, ranks, CollectiveKind::AllToAll),
        _ => dataflow(random, ranks, |kind| kind == CollectiveKind::AllToAll),
    }
}

pub fn ring_in_instances(random: &mut Rng, ranks: usize) -> Algorithm {
    let instances = Some(random.u16(2..=3));
    let options = LoadOptions { ranks: Some(ranks), instances, ..LoadOptions::default() };
    Algorithm::of(msccl_algorithms::load("allreduce_ring", &options).unwrap().schedule.into())
}

/// An all-to-all in which each chunk of a share has another relay than the one before, and so is a flow of its own.
pub fn many_flows(random: &mut Rng, ranks: usize) -> Algorithm {
    let text = format!(
        "algorithm scattered: alltoall {{
            ranks {ranks}
            chunks 8
            scratch held[{ranks}][{ranks}][8]
            for from in 0..{ranks}, to in 0..{ranks}, chunk in 0..8 {{
                let relay = (from + chunk) % {ranks}
                held[relay][from][to][chunk] = input[from][8 * to + chunk]
                output[to][8 * from + chunk] = held[relay][from][to][chunk]
            }}
        }}"
    );
    compile(random, &text, LoadOptions::default())
}

fn stages(random: &mut Rng) -> usize {
    [1, 2, 3, 6][random.usize(..4)]
}

fn compile(random: &mut Rng, text: &str, options: LoadOptions) -> Algorithm {
    let file = tempfile::Builder::new().suffix(".msccl").tempfile().unwrap();
    std::fs::write(&file, text).unwrap();
    let instances = Some([1, 1, 2, 3][random.usize(..4)]);
    let options = LoadOptions { instances, block_budget: Some(MOST_BLOCKS), ..options };
    let loaded = msccl_algorithms::load(file.path().to_str().unwrap(), &options);
    Algorithm::of(loaded.unwrap_or_else(|error| panic!("{error}\n{text}")).schedule.into())
}

/// One of a standard collective whose name starts with `prefix`.
fn builtin(random: &mut Rng, ranks: usize, prefix: &str) -> Algorithm {
    let suits = |it: &&Builtin| it.name.starts_with(prefix) && !it.name.starts_with("sendrecv");
    let all: Vec<_> = Builtin::all().iter().filter(suits).collect();
    let source = all[random.usize(..all.len())].source;
    let head = source.find("algorithm ").and_then(|at| Some(at + source[at..].find("{\n")? + 2));
    let (head, body) = source.split_at(head.unwrap());
    let text = format!("{head}stages {}\n{body}", stages(random));
    let nodes = Some(if ranks.is_multiple_of(2) && random.bool() { 2 } else { 1 });
    compile(random, &text, LoadOptions { ranks: Some(ranks), nodes, ..LoadOptions::default() })
}

/// For GPUs in a chain, with links of random speeds and one more that may close it to a ring.
fn synthesised(random: &mut Rng, ranks: usize, kind: CollectiveKind) -> Algorithm {
    let closing = (ranks > 2 && random.bool()).then_some((ranks - 1, 0));
    let link = |(one, other)| {
        let rate = 25 * random.u32(1..=3);
        format!(
            r#"{{ between = ["gpu{one}", "gpu{other}"], gb_per_s = {rate}, latency_us = 0.7 }}"#
        )
    };
    let links: Vec<_> = (1..ranks).map(|it| (it - 1, it)).chain(closing).map(link).collect();
    let host = Host::from_toml(&format!("gpus = {ranks}\nlink = [{}]", links.join(", ")));
    let topology = host.and_then(|it| it.cluster(None)).unwrap();
    let collective = Collective::standard(kind, Rank::new(random.usize(..ranks))).unwrap();
    let drafts =
        drafts(&Request { most_chunks: 3, ..Request::new(&topology, collective) }).unwrap();
    let source = drafts[random.usize(..drafts.len())].source(stages(random));
    compile(random, &source.text("synthesised", SizeRange::default()), LoadOptions::default())
}

/// Random assignments that end in a standard collective's result.
fn dataflow(random: &mut Rng, ranks: usize, suits: fn(CollectiveKind) -> bool) -> Algorithm {
    let lowered = |seed: u64| {
        let (dataflow, options) = dataflows::case(seed | 1);
        let shape = &dataflow.header.shape;
        let block_budget = options.block_budget.min(MOST_BLOCKS);
        let options = LowerOptions { block_budget, ..options };
        // Some random hints for blocks clash, and are refused.
        (shape.ranks == ranks && suits(shape.collective.kind()))
            .then(|| lower_each(&dataflow, &Placement::ALL, &options).ok())?
    };
    let programs = std::iter::repeat_with(|| random.u64(..)).find_map(lowered).unwrap();
    Algorithm::of(Schedule::prove(programs, Sources::default()).unwrap().into())
}
