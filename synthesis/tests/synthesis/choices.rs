//! What is written and chosen, and how it then runs in the simulator.

use crate::machines::{described, dgx1_nvlinks, preset, random, torus};
use crate::request;
use crate::traffic::{Traffic, prove};
use msccl_compiler::CollectiveKind::*;
use msccl_compiler::{Collective, Form, Placement, Rank, SizeRange, Sources, optimize};
use msccl_synthesis::{COLLECTIVES, DEFAULT_CHUNKS, Request, drafts, synthesise};
use std::time::Instant;

const LARGE: u64 = 1 << 30;

#[test]
fn every_draft_is_proved_takes_only_direct_links_and_is_formatted() {
    let pairs_on_a_switch = described(
        r#"gpus = 2
        ranks_per_gpu = 2
        switches = ["switch"]
        link = [{ between = ["gpu*", "switch"], gb_per_s = inf, latency_us = 0 }]"#,
    );
    let machines =
        [described("gpus = 1"), pairs_on_a_switch, torus(&[2, 3], &[(0, 1)]), random(2), random(4)];
    for (topology, kind) in machines.iter().flat_map(|it| COLLECTIVES.map(|kind| (it, kind))) {
        let collective = Collective::standard(kind, Rank::new(topology.ranks() - 1)).unwrap();
        let drafts =
            drafts(&Request { most_chunks: 3, ..Request::new(topology, collective) }).unwrap();
        assert!(!drafts.is_empty() && drafts.iter().all(|it| it.chunks <= 3));
        for source in drafts.iter().map(|draft| draft.source(draft.hops)) {
            let schedule = prove(&source);
            for form in Form::ALL {
                let variant = optimize(&schedule.proofs()[0], form, &Placement::ALL).unwrap();
                assert_eq!(msccl_cost::check_paths(variant.program(), topology).len(), 0);
            }
            let text = source.text("tested", SizeRange { min: 1, max: Some(2) });
            let file = Sources::default().add("tested", &*text);
            assert_eq!(msccl_dsl::format(file, &text).unwrap(), text);
        }
    }
}

#[test]
fn nothing_is_predicted_slower_than_a_builtin() {
    let mut winners = [0, 0];
    for topology in [preset("dgx-h100", 1), torus(&[2, 3], &[(0, 1)]), random(5)] {
        for kind in COLLECTIVES {
            // A lower limit would rule out the built-ins that cut a share for each rail.
            let most_chunks =
                if topology.ranks() == 8 && topology.nodes() == 1 { 2 } else { DEFAULT_CHUNKS };
            let request = Request { most_chunks, ..request(&topology, kind) };
            for choice in synthesise(&request, &[1 << 10, 1 << 20, 1 << 26]).unwrap() {
                assert_eq!(prove(&choice.source).header().shape.ranks, topology.ranks());
                winners[usize::from(choice.builtin.is_some())] += 1;
                for call in choice.calls {
                    assert!(
                        call.prediction.time_us <= call.best_builtin.as_ref().unwrap().1,
                        "{kind}: {call:?}"
                    );
                }
            }
        }
    }
    assert!(winners.iter().all(|&wins| wins > 0), "{winners:?}");
}

#[test]
fn small_calls_take_the_fewest_hops() {
    for (topology, hops) in [(dgx1_nvlinks(), 2), (torus(&[4, 4], &[(0, 1)]), 4)] {
        let choice = &synthesise(&request(&topology, AllGather), &[64]).unwrap()[0];
        assert!(choice.builtin.is_some() || Traffic::of(&choice.source, &topology).hops == hops);
        let first = &drafts(&request(&topology, AllGather)).unwrap()[0];
        assert_eq!(Traffic::of(&first.source(1), &topology).hops, hops);
    }
}

#[test]
fn large_calls_take_the_best_throughput() {
    let optima = [
        (dgx1_nvlinks(), 1200.0 / 7.0),
        // This is the rate of `allgather_rails`. The trees that reach 1040 / 3 are deeper, and so are slower.
        (preset("dgx-a100", 2), 2400.0 / 7.0),
        // The trees that come nearer take 15 chunks, whose small tiles make them slower.
        (preset("mi250", 2), 0.96 * 32.0 * 166.0 / 15.0),
    ];
    for (topology, optimum) in optima {
        let request = request(&topology, AllGather);
        let choices = synthesise(&request, &[LARGE]).unwrap();
        let rate = Traffic::of(&choices[0].source, &topology).rate;
        assert!(rate >= optimum - 1e-6, "{rate} of {optimum} GB/s");
    }
}

/// A rank is near the root of one of these trees and far down another. Taking the hops in turn would
/// cost several times the links' time.
#[test]
fn deep_trees_that_share_ranks_pipeline() {
    for (topology, kind) in
        [(dgx1_nvlinks(), Broadcast), (dgx1_nvlinks(), Reduce), (preset("mi250", 1), AllGather)]
    {
        let choice = &synthesise(&request(&topology, kind), &[4 * LARGE]).unwrap()[0];
        let traffic = Traffic::of(&choice.source, &topology);
        let predicted = 4.0 * LARGE as f64 / choice.calls[0].prediction.time_us / 1e3;
        assert!(
            traffic.stepwise_rate < traffic.rate / 2.0,
            "{kind}: the trees are too even to tell"
        );
        assert!(predicted > 0.85 * traffic.rate, "{kind}: {predicted} of {} GB/s", traffic.rate);
    }
}

#[test]
fn a_search_that_has_no_time_still_gives_a_schedule() {
    let topology = torus(&[4, 4], &[(0, 1)]);
    let hurried = Request { deadline: Some(Instant::now()), ..request(&topology, Broadcast) };
    assert_eq!(drafts(&hurried).unwrap().len(), 1);
    prove(&synthesise(&hurried, &[LARGE]).unwrap()[0].source);
}

#[test]
fn a_limit_on_hops_binds_the_builtins_too() {
    let topology = preset("dgx-h100", 1);
    let held = Request { most_hops: Some(1), ..request(&topology, AllReduce) };
    assert_eq!(Traffic::of(&synthesise(&held, &[LARGE]).unwrap()[0].source, &topology).hops, 1);
}
