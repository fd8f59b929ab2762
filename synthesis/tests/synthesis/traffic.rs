//! Counts what a compiled program sends over each link, without any of the search's own accounts.

use msccl_algorithms::{LoadOptions, import, load_text};
use msccl_compiler::{Form, Operand, Placement, Program, Schedule, SizeRange, optimize};
use msccl_synthesis::Source;
use msccl_topology::Topology;
use std::collections::HashMap;

/// Proves the source for both placements.
pub fn prove(source: &Source) -> Schedule {
    let text = source.text("tested", SizeRange::default());
    let loaded =
        load_text("tested.msccl", (&*text).into(), &LoadOptions::default(), &import, &|_| ());
    loaded.unwrap_or_else(|fault| panic!("{fault}\n{text}")).schedule
}

pub struct Traffic {
    /// In GB/s of the larger buffer: at the pace of the busiest link, and hop by hop at the pace of
    /// each hop's busiest link.
    pub rate: f64,
    pub stepwise_rate: f64,
    pub hops: usize,
    /// The chunks of a call's `count` elements.
    pub chunks: u32,
}

impl Traffic {
    /// Of the staged form, which is the one that runs on any machine.
    pub fn of(source: &Source, topology: &Topology) -> Self {
        let variant =
            optimize(&prove(source).proofs()[0], Form::Staged, &[Placement::OutOfPlace]).unwrap();
        let (program, graph): (&Program, _) = (variant.program(), topology.graph());
        let routes: Vec<_> = topology.gpus().iter().map(|&gpu| topology.routes_from(gpu)).collect();
        let (mut loads, mut made, mut done) =
            (Vec::<Vec<u32>>::new(), HashMap::new(), HashMap::new());
        for &at in variant.proofs()[0].order() {
            // A step's hop follows those of its messages, and is no earlier than the steps before it.
            let step = program.step(at);
            let arrivals =
                step.transfers.iter().flat_map(|it| &it.sources).filter_map(|it| match it {
                    Operand::Link { channel, .. } => Some(made[channel]),
                    Operand::Chunks(_) => None,
                });
            let before = step
                .waits
                .iter()
                .chain([&at])
                .filter_map(|it| done.get(&(it.rank, it.block)).copied());
            let hop: usize = arrivals.chain(before).max().unwrap_or(0);
            done.insert((at.rank, at.block), hop);
            for transfer in &step.transfers {
                for destination in &transfer.destinations {
                    let Operand::Link { peer, channel } = *destination else { continue };
                    made.insert(channel, hop + 1);
                    loads.resize(loads.len().max(hop + 1), vec![0; graph.edge_count()]);
                    let route = routes[topology.gpu_of(at.rank)].to(topology.part_of(peer));
                    route.iter().for_each(|link| loads[hop][link.index()] += transfer.count);
                }
            }
        }
        let time = |hops: &[Vec<u32>]| {
            let chunks = |link: usize| f64::from(hops.iter().map(|it| it[link]).sum::<u32>());
            let times =
                graph.edge_weights().enumerate().map(|(link, it)| chunks(link) / it.gb_per_s);
            times.fold(0.0, f64::max) / f64::from(program.shape().loop_chunks())
        };
        Traffic {
            rate: 1.0 / time(&loads),
            stepwise_rate: 1.0 / loads.chunks(1).map(time).sum::<f64>(),
            hops: loads.len(),
            chunks: program.shape().segment_chunks,
        }
    }
}
