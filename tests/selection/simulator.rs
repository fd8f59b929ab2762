//! The simulator against the textbooks, its bounds, and the formula that selection uses.

use crate::{assert_near, builtin};
use msccl_algorithms::Builtin;
use msccl_compiler::{Form, Placement, Protocol, Variant, optimize_within};
use msccl_cost::{
    Estimate, Host, PRESETS, SimulateOptions, Simulation, Topology, lower_bounds, paths_on,
    simulate, wire_on,
};
use std::sync::Arc;

const ALPHA_US: f64 = 5.0;
const BYTES_PER_US: f64 = 10_000.0;
const MESH: &str = "link = [{ among = ['gpu*'], gb_per_s = 10, latency_us = 5 }]";
const SWITCH: &str = "switches = ['s']
link = [{ between = ['gpu*', 's'], gb_per_s = 10, latency_us = 2.5 }]";

/// As in the textbooks, a call is one tile.
fn ideal(ranks: usize, links: &str) -> Topology {
    ideal_in_tiles(ranks, links, f64::INFINITY)
}

fn ideal_in_tiles(ranks: usize, links: &str, tile_bytes: f64) -> Topology {
    let room = format!("staging_bytes = [inf, inf, inf], tile_bytes = {tile_bytes:?}");
    let text = format!("device = 'ideal'\ngpus = {ranks}\nparameters = {{ {room} }}\n{links}");
    Host::from_toml(&text).unwrap().cluster(None).unwrap()
}

fn variant(name: &str, topology: &Topology, form: Form) -> Arc<Variant> {
    let schedule = builtin(name, topology.ranks(), topology.nodes());
    let paths = paths_on(topology, topology.ranks());
    let in_reach = |one, other| paths.between(one, other).is_direct();
    optimize_within(&schedule.proofs()[0], form, &[Placement::OutOfPlace], &in_reach)
        .unwrap()
        .into()
}

fn play(variant: &Arc<Variant>, topology: &Topology, bytes: u64, protocol: Protocol) -> Simulation {
    simulate(
        &wire_on(variant, protocol, topology),
        topology,
        SimulateOptions { bytes, timeline: true, tiles: None },
    )
}

#[test]
fn ring_tree_and_direct_cost_what_the_textbooks_say() {
    for ranks in [2usize, 8, 16] {
        let (n, rounds) = (ranks as f64, f64::from(ranks.ilog2()));
        let share = (n - 1.0) / n;
        let (both, written, staged) = (&Form::ALL[..2], &[Form::Written][..], &[Form::Staged][..]);
        // The latencies, and how many times the buffer crosses one link. On a switch the textbooks
        // have each rank start with a different peer, which only the staged form does.
        for (name, links, forms, alphas, betas) in [
            ("allreduce_ring", MESH, both, 2.0 * (n - 1.0), 2.0 * share),
            ("allreduce_ring", SWITCH, both, 2.0 * (n - 1.0), 2.0 * share),
            ("allgather_ring", SWITCH, both, n - 1.0, share),
            ("reducescatter_ring", SWITCH, both, n - 1.0, share),
            ("broadcast_tree", MESH, both, rounds, rounds),
            ("reduce_tree", MESH, both, rounds, rounds),
            ("allreduce_halving_doubling", MESH, written, 2.0 * rounds, 2.0 * share),
            ("allgather_direct", MESH, both, 1.0, 1.0 / n),
            ("alltoall_direct", MESH, both, 1.0, 1.0 / n),
            ("allgather_direct", SWITCH, staged, 1.0, share),
            ("alltoall_direct", SWITCH, staged, 1.0, share),
            ("gather_direct", SWITCH, both, 1.0, share),
            ("allreduce_allpairs", SWITCH, staged, 2.0, 2.0 * share),
            ("allreduce_oneshot", SWITCH, staged, 1.0, n - 1.0),
        ] {
            let topology = ideal(ranks, links);
            for &form in forms {
                let variant = variant(name, &topology, form);
                for bytes in [1 << 10, 1 << 18, 1 << 30] {
                    let expected = alphas * ALPHA_US + betas * bytes as f64 / BYTES_PER_US;
                    let found = play(&variant, &topology, bytes, Protocol::Simple).time_us;
                    assert_near(found, expected, 0.02, &format!("{name} {form} {ranks} {bytes}"));
                }
            }
        }
    }
}

#[test]
fn flags_take_their_share_of_a_link() {
    let topology = ideal(4, MESH);
    let ring = variant("allreduce_ring", &topology, Form::Staged);
    let [ll, ll128, simple] = Protocol::ALL.map(|it| play(&ring, &topology, 1 << 32, it).time_us);
    assert_near(ll / simple, 2.0, 1e-3, "LL");
    assert_near(ll128 / simple, 16.0 / 15.0, 1e-3, "LL128");
}

#[test]
fn tiles_pipeline_a_chain_as_far_as_its_credits_allow() {
    let time = |tile_bytes: u64, tiles: u64| {
        let topology = ideal_in_tiles(8, MESH, tile_bytes as f64);
        let chain = variant("broadcast_ring", &topology, Form::Staged);
        let simulation = play(&chain, &topology, tile_bytes * tiles, Protocol::Simple);
        assert_eq!(simulation.tiles, tiles);
        simulation.time_us
    };
    for tiles in [16, 1000] {
        // Long tiles keep the first link busy, and short ones wait a round trip for every two.
        let tile_us = 1e7 / BYTES_PER_US;
        assert_near(time(10_000_000, tiles), (tiles + 6) as f64 * tile_us, 0.02, "long tiles");
        assert_near(time(128, tiles), (tiles + 5) as f64 * ALPHA_US, 0.02, "short tiles");
    }
}

#[test]
fn an_ideal_device_is_no_slower_than_a_real_one() {
    let on = |device: &str| {
        Host::from_toml(&format!("device = '{device}'\ngpus = 8\n{MESH}"))
            .unwrap()
            .cluster(None)
            .unwrap()
    };
    let machines = [on("ideal"), on("h100")];
    for name in ["broadcast_ring", "allreduce_tree", "allgather_ring"] {
        for bytes in [1 << 10, 1 << 22, 1 << 30] {
            let [ideal, real] = machines.each_ref().map(|it| {
                play(&variant(name, it, Form::Staged), it, bytes, Protocol::Simple).time_us
            });
            assert!(ideal <= real, "{name} of {bytes} bytes: {ideal} and {real} us");
        }
    }
}

#[test]
fn two_step_beats_direct_for_small_messages_on_many_nodes() {
    let topology = Host::preset("dgx-a100", 0).unwrap().cluster(Some(12)).unwrap();
    for form in [Form::Written, Form::Staged] {
        let [two_step, direct] = ["alltoall_two_step", "alltoall_direct"]
            .map(|name| play(&variant(name, &topology, form), &topology, 1 << 12, Protocol::Ll));
        assert!(two_step.time_us * 2.0 < direct.time_us, "{form}");
        assert!(direct.links[0].name.contains("nic"));
    }
}

#[test]
fn every_simulation_is_coherent_and_above_its_bounds() {
    let mut gaps = Vec::new();
    for (preset, nodes) in PRESETS.into_iter().map(|it| (it, 1)).chain([("dgx1", 2), ("nvl72", 2)])
    {
        let topology = Host::preset(preset, 4).unwrap().cluster(Some(nodes)).unwrap();
        let forms = &Form::ALL;
        for (name, &form) in
            Builtin::all().iter().flat_map(|it| forms.iter().map(|form| (it.name, form)))
        {
            let variant = variant(name, &topology, form);
            let estimate =
                Estimate::new(&wire_on(&variant, Protocol::Simple, &topology), &topology);
            for bytes in [0, 1 << 20, 1 << 26] {
                let what = format!("{name} {form} on {preset}:{nodes} at {bytes}");
                let simulation = play(&variant, &topology, bytes, Protocol::Simple);
                check_timeline(&simulation, &what);
                let shape = variant.program().shape();
                if let Some(bounds) = lower_bounds(shape, Placement::OutOfPlace, &topology, bytes) {
                    assert!(
                        simulation.time_us >= bounds.latency_us.max(bounds.bandwidth_us),
                        "{what}"
                    );
                }
                gaps.push((estimate.time_us(bytes) / simulation.time_us - 1.0).abs());
            }
        }
    }
    gaps.sort_by(f64::total_cmp);
    assert!(gaps[gaps.len() / 2] < 0.05, "the formula strays by {}", gaps[gaps.len() / 2]);
}

#[test]
fn a_simulation_grows_in_step_with_the_program() {
    let per_rank = [32, 512].map(|nodes| {
        let topology = Host::preset("dgx-h100", 0).unwrap().cluster(Some(nodes)).unwrap();
        let tree = variant("broadcast_tree", &topology, Form::Staged);
        let simulation = play(&tree, &topology, 1024, Protocol::Simple);
        let timeline = simulation.timeline.unwrap();
        (timeline.steps.len() + timeline.messages.len() + simulation.links.len()) as f64
            / topology.ranks() as f64
    });
    assert_near(per_rank[1], per_rank[0], 0.1, "events and links for each rank");
}

#[test]
fn only_a_chain_overlaps_with_the_next_call_and_by_half_at_most() {
    let topology = Host::h100s(8, 8).cluster(None).unwrap();
    let mut lonely = topology.clone();
    lonely.parameters.overlap_weight = 1.0;
    let share = |name, form| {
        let variant = variant(name, &topology, form);
        let [among_many, alone] = [&topology, &lonely]
            .map(|it| Estimate::new(&wire_on(&variant, Protocol::Simple, it), it).time_us(1024));
        among_many / alone
    };
    assert!((share("broadcast_ring", Form::Staged) - 0.5).abs() < 1e-9);
    assert!((share("broadcast_ring", Form::Direct) - 1.0).abs() < 1e-9);
    assert!((share("allreduce_ring", Form::Staged) - 1.0).abs() < 1e-9);
}

fn check_timeline(simulation: &Simulation, what: &str) {
    let timeline = simulation.timeline.as_ref().unwrap();
    for step in &timeline.steps {
        assert!(step.began_us <= step.started_us && step.started_us <= step.ended_us, "{what}");
    }
    for message in &timeline.messages {
        let receiver =
            timeline.steps.binary_search_by_key(&(message.tile, message.to), |it| (it.tile, it.at));
        assert!(message.arrived_us <= timeline.steps[receiver.unwrap()].started_us, "{what}");
    }
    let path_us: f64 = simulation.critical_path.iter().map(|it| it.latency_us + it.work_us).sum();
    let end_us = timeline.steps.iter().map(|step| step.ended_us).fold(0.0, f64::max);
    assert_near(simulation.start_us + path_us, end_us, 1e-9, what);
    assert!(end_us <= simulation.time_us, "{what}");
}
