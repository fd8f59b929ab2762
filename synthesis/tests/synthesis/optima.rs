//! The searches against optima that are known from elsewhere.

use crate::bounds::tightest_by_trial;
use crate::machines::{dgx1_nvlinks, preset, random, torus};
use crate::request;
use crate::traffic::Traffic;
use msccl_compiler::CollectiveKind::{self, *};
use msccl_synthesis::{Draft, Request, drafts};
use msccl_topology::Topology;

/// The traffic of the draft that claims the least `time`.
fn best(request: &Request<'_>, time: fn(&Draft) -> f64) -> Traffic {
    let drafts = drafts(request).unwrap();
    let draft = drafts.iter().min_by(|a, b| time(a).total_cmp(&time(b))).unwrap();
    let traffic = Traffic::of(&draft.source(1), request.topology);
    assert!(
        (traffic.rate * draft.link_us_per_byte * 1e3 - 1.0).abs() < 1e-9,
        "the draft's own account is off"
    );
    assert_eq!(traffic.hops, draft.hops);
    traffic
}

#[track_caller]
fn assert_reaches(topology: &Topology, kind: CollectiveKind, optimum: f64, share: f64) {
    let rate = best(&request(topology, kind), |it| it.link_us_per_byte).rate;
    assert!(
        (optimum * share - 1e-6..=optimum + 1e-6).contains(&rate),
        "{kind}: {rate} of {optimum} GB/s"
    );
}

#[test]
fn all_gather_is_optimal_on_real_machines() {
    assert_reaches(&dgx1_nvlinks(), AllGather, 1200.0 / 7.0, 1.0);
    assert_reaches(&preset("dgx-a100", 2), AllGather, 1040.0 / 3.0, 1.0);
    assert_reaches(&preset("dgx-a100", 4), AllGather, 800.0 / 3.0, 1.0);
    assert_reaches(&preset("mi250", 1), AllGather, 2400.0 / 7.0, 1.0);
    assert_reaches(&preset("mi250", 2), AllGather, 32.0 * 166.0 / 15.0, 0.99);
}

#[test]
fn all_gather_is_optimal_on_tori() {
    for (sides, links) in
        [(&[2, 2, 2][..], 24.0 / 7.0), (&[4, 4], 64.0 / 15.0), (&[3, 3, 3], 81.0 / 13.0)]
    {
        assert_reaches(&torus(sides, &[]), AllGather, 25.0 * links, 1.0);
    }
    assert_reaches(&torus(&[4, 4], &[(0, 1)]), AllGather, 25.0 * 48.0 / 15.0, 1.0);
}

#[test]
fn all_gather_is_near_the_tightest_cut_of_random_machines() {
    for seed in 0..24 {
        let topology = random(seed);
        assert_reaches(&topology, AllGather, tightest_by_trial(&topology, AllGather), 0.95);
    }
}

#[test]
fn the_other_trees_are_optimal() {
    let (dgx1, damaged) = (dgx1_nvlinks(), torus(&[4, 4], &[(0, 1)]));
    assert_reaches(&dgx1, ReduceScatter, 1200.0 / 7.0, 1.0);
    assert_reaches(&dgx1, AllReduce, 600.0 / 7.0, 1.0);
    // Each element crosses 2 * 15 of the 62 links that are left.
    assert_reaches(&damaged, AllReduce, 25.0 * 62.0 / 30.0, 0.99);
    for kind in [Broadcast, Reduce] {
        assert_reaches(&dgx1, kind, 150.0, 1.0);
        assert_reaches(&damaged, kind, 75.0, 1.0);
        assert_reaches(&preset("dgx-a100", 2), kind, 200.0, 1.0);
    }
}

#[test]
fn the_dgx1_has_its_pareto_optimal_all_gathers() {
    let topology = dgx1_nvlinks();
    for (chunks, hops, rounds) in [(2, 2, 3), (6, 3, 7)] {
        let held =
            Request { most_chunks: chunks, most_hops: Some(hops), ..request(&topology, AllGather) };
        let found = best(&held, |it| it.stepwise_us_per_byte);
        assert!(found.hops <= hops && found.chunks as usize <= chunks);
        // In a round, a link of 25 GB/s carries one of the output's 8 * chunks.
        let wanted = 25.0 * (8 * chunks) as f64 / f64::from(rounds);
        assert!(found.stepwise_rate >= wanted - 1e-6, "{} of {wanted} GB/s", found.stepwise_rate);
    }
}

#[test]
fn all_to_all_is_near_the_best_flow() {
    let rates_of_a_pair = [
        (dgx1_nvlinks(), 9.375),
        (preset("dgx-a100", 2), 3.125),
        (preset("mi250", 1), 4.6875),
        (preset("mi250", 2), 1.0),
        (torus(&[2, 2, 2], &[]), 25.0 / 4.0),
        (torus(&[4, 4], &[]), 25.0 / 8.0),
        (torus(&[3, 3, 3], &[]), 25.0 / 9.0),
    ];
    for (topology, rate) in rates_of_a_pair {
        assert_reaches(&topology, AllToAll, rate * topology.ranks() as f64, 0.98);
    }
}
