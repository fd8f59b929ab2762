//! The simulator's bandwidth bound against a trial of every cut.

use crate::machines::{described, dgx1_nvlinks, preset, random, torus};
use msccl_compiler::CollectiveKind::{self, *};
use msccl_compiler::{Collective, Placement, Rank, Shape};
use msccl_topology::{Kind, Topology};
use std::collections::BTreeSet;

/// The best rate in GB/s that any cut of the routed links allows, with rank 0 as the root.
pub fn tightest_by_trial(topology: &Topology, kind: CollectiveKind) -> f64 {
    let (graph, gpus) = (topology.graph(), topology.gpus());
    let routes = gpus.iter().map(|&gpu| topology.routes_from(gpu));
    let links: BTreeSet<_> =
        routes.flat_map(|it| gpus.iter().flat_map(move |&gpu| it.to(gpu))).collect();
    let mut links: Vec<_> =
        links.into_iter().map(|it| (topology.ends(it), graph[it].gb_per_s)).collect();
    // A NIC with its two links is one link, as narrow as the narrower. That leaves few enough parts.
    for nic in graph.node_indices().filter(|&part| graph[part].kind == Kind::Nic) {
        let own: Vec<_> = links.iter().filter(|((from, _), _)| *from == nic).copied().collect();
        links.retain(|((from, to), _)| *from != nic && *to != nic);
        if let [((_, a), one), ((_, b), other)] = own[..] {
            links.extend([((a, b), one.min(other)), ((b, a), one.min(other))]);
        }
    }
    let others = links.iter().map(|it| it.0.0).filter(|part| !gpus.contains(part));
    let parts: Vec<_> = gpus.iter().copied().chain(others.collect::<BTreeSet<_>>()).collect();
    let bit = |part| 1u32 << parts.iter().position(|&it| it == part).unwrap();
    let links: Vec<_> =
        links.into_iter().map(|((from, to), rate)| (bit(from), bit(to), rate)).collect();

    let ranks = gpus.len() as f64;
    let rate = |set: u32| {
        let out = links.iter().filter(|(from, to, _)| set & from != 0 && set & to == 0);
        let inside = f64::from((set & ((1 << gpus.len()) - 1)).count_ones());
        let buffers = match kind {
            _ if inside == ranks => 0.0,
            AllGather => inside / ranks,
            AllToAll => inside * (ranks - inside) / ranks,
            Gather => f64::from(!set & 1) * inside / ranks,
            _ => f64::from(set & 1),
        };
        if buffers > 0.0 { out.map(|it| it.2).sum::<f64>() / buffers } else { f64::INFINITY }
    };
    (1..1 << parts.len()).map(rate).fold(f64::INFINITY, f64::min)
}

/// In GB/s, with the place that sets it.
fn bound(topology: &Topology, kind: CollectiveKind) -> (f64, String) {
    let collective = Collective::standard(kind, Rank(0)).unwrap();
    let shape = Shape { collective, ranks: topology.ranks(), segment_chunks: 1 };
    let bounds = msccl_cost::lower_bounds(&shape, Placement::OutOfPlace, topology, 1000).unwrap();
    (1.0 / bounds.bandwidth_us, bounds.bottleneck)
}

#[test]
fn the_bound_is_the_tightest_of_all_cuts() {
    for (seed, topology) in (0..24).map(random).enumerate() {
        for kind in [AllGather, Broadcast, Gather, AllToAll] {
            let ((found, place), tried) =
                (bound(&topology, kind), tightest_by_trial(&topology, kind));
            // The sum over all links is no cut, and may be tighter than any.
            let is_tighter = place == "all links together" && found < tried;
            assert!(
                is_tighter || (found / tried - 1.0).abs() < 1e-6,
                "{seed}, {kind}: {found}, not {tried}"
            );
        }
    }
}

#[test]
fn the_bound_is_the_known_optimum() {
    let optima = [
        (preset("mi250", 1), AllGather, 2400.0 / 7.0),
        (preset("mi250", 2), AllGather, 32.0 * 166.0 / 15.0),
        (preset("dgx-a100", 1), AllGather, 2400.0 / 7.0),
        (preset("mi250", 1), AllToAll, 75.0),
        (dgx1_nvlinks(), AllToAll, 75.0),
        (torus(&[3, 3, 3], &[]), AllToAll, 75.0),
    ];
    for (topology, kind, optimum) in optima {
        let (found, place) = bound(&topology, kind);
        assert!((found / optimum - 1.0).abs() < 1e-6, "{kind}: {found} by {place}, not {optimum}");
    }
}

#[test]
fn the_bound_names_its_cut() {
    let topology = described(
        r#"gpus = 5
        link = [
            { among = ["gpu0 gpu1 gpu2"], gb_per_s = 100, latency_us = 1 },
            { between = ["gpu3", "gpu4"], gb_per_s = 100, latency_us = 1 },
            { between = ["gpu2", "gpu3"], gb_per_s = 3, latency_us = 1 },
        ]"#,
    );
    let (rate, place) = bound(&topology, AllGather);
    assert_eq!((rate.round(), &*place), (5.0, "the links around gpu3, gpu4"));
}
