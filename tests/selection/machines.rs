//! Selection for a given topology, and built-ins with arguments.

use crate::commands::msccl;
use crate::{assert_mentions, chosen, refusal, selector_on};
use msccl_algorithms::{Builtin, LoadOptions, load};
use msccl_compiler::CollectiveKind::{self, AllGather, AllReduce, Broadcast};
use msccl_compiler::{Operand, Placement, Rank};
use msccl_selection::{Fabric, Reach, Selector, Settings};
use msccl_topology::{Host, PathKind, Topology};
use serde_json::Value;

fn preset(name: &str) -> Topology {
    Host::preset(name, 8).unwrap().cluster(None).unwrap()
}

fn on(name: &str, algorithms: &str) -> Selector {
    let lookup = |name: &str| (name == "MSCCL_ALGO").then(|| algorithms.to_owned());
    let (settings, topology) = (Settings::from_vars(lookup).unwrap(), preset(name));
    Selector::on_topology(&settings, Fabric::new(topology.ranks()), topology).unwrap()
}

#[test]
fn every_builtin_is_proved_in_any_order_of_ranks() {
    let mut rng = fastrand::Rng::with_seed(1);
    for builtin in
        Builtin::all().iter().filter(|it| it.signature().collective != CollectiveKind::Custom)
    {
        let mut order: Vec<_> = (0..6).map(|rank| rank.to_string()).collect();
        rng.shuffle(&mut order);
        let name = format!("{}(order=[{}])", builtin.name, order.join(","));
        let root = builtin.signature().collective.is_rooted().then_some(Rank(4));
        let options =
            LoadOptions { ranks: Some(6), nodes: Some(2), root, ..LoadOptions::default() };
        let schedule = load(&name, &options).unwrap_or_else(|it| panic!("{name}: {it}")).schedule;
        assert_eq!(
            (&schedule.header().name, schedule.header().shape.collective.root()),
            (&name, root)
        );
    }
    for (name, complaint) in [
        ("allreduce_ring(order=[0,2,2])", "each rank once"),
        ("allreduce_ring(ranks=4,order=[1,0])", "2 ranks of 4"),
        ("reduce_ring(root=2,order=[1,0])", "not in `order`"),
        ("sendrecv_shift(order=[1,0])", "custom"),
        ("allreduce_ring(4)", "NAME=VALUE"),
    ] {
        assert_mentions(
            &load(name, &LoadOptions::default()).unwrap_err().to_string(),
            &[complaint],
        );
    }
}

#[test]
fn rings_follow_the_widest_links_of_a_dgx_1() {
    let topology = preset("dgx1");
    for (kind, name) in [(AllGather, "allgather_ring"), (Broadcast, "broadcast_ring")] {
        let selection = on("dgx1", name).select(kind, Rank(5), Placement::OutOfPlace).unwrap();
        let ring = selection.candidates()[selection.choose(1 << 30, Reach::Never).unwrap()]
            .variant()
            .unwrap();
        for (at, step) in ring.program().steps() {
            for destination in step.transfers.iter().flat_map(|it| &it.destinations) {
                let Operand::Link { peer, .. } = *destination else { continue };
                let route =
                    topology.routes_from(topology.part_of(at.rank)).to(topology.part_of(peer));
                let path = topology.path(&route);
                assert_eq!((path.kind, path.gb_per_s), (PathKind::Nvl, 50.0), "{at}");
            }
        }
    }
}

#[test]
fn a_hierarchical_builtin_serves_the_groups_within_a_host() {
    let name = chosen(
        &on("pcie", "allreduce_hierarchical,allreduce_ring,allreduce_allpairs"),
        AllReduce,
        1 << 26,
    )
    .name;
    assert!(name.starts_with("allreduce_hierarchical(nodes="), "{name}");
}

#[test]
fn an_even_host_is_chosen_for_as_without_its_topology() {
    let (given, implied) = (on("dgx-h100", ""), selector_on(&[], Fabric::new(8)).unwrap());
    for bytes in (10..30).step_by(3).map(|power| 1 << power) {
        let [one, other] = [&given, &implied].map(|it| chosen(it, AllReduce, bytes));
        assert_eq!((one.predicted_us(bytes), one.name), (other.predicted_us(bytes), other.name));
    }
    assert_ne!(given.fingerprint(), on("dgx1", "").fingerprint());
}

#[test]
fn msccl_algo_sets_a_builtins_parameters() {
    let list = "allreduce:allreduce_tree(pieces=3, order=[3,1,2,0]);allgather:allgather_ring";
    let selector = selector_on(&[("MSCCL_ALGO", list)], Fabric::new(4)).unwrap();
    let tree = chosen(&selector, AllReduce, 1 << 20);
    assert_eq!(tree.name, "allreduce_tree(pieces=3,order=[3,1,2,0])");
    assert_eq!(tree.schedule().unwrap().header().shape.segment_chunks, 6);

    let groups = selector_on(&[("MSCCL_ALGO", "allreduce_hierarchical(gpus=2)")], Fabric::new(6));
    assert_eq!(chosen(&groups.unwrap(), AllReduce, 8).name, "allreduce_hierarchical(gpus=2)");
    for (list, complaint) in [
        ("allreduce_tree(peices=3)", "pieces, trees, order"),
        ("allreduce_tree(ranks=2)", "cannot be set"),
        ("allreduce_tree(pieces=many)", "whole number"),
        ("allreduce_tree(pieces=3", "no algorithm"),
        ("^allreduce_tree(pieces=3)", "no arguments"),
    ] {
        assert_mentions(&refusal(&[("MSCCL_ALGO", list)]), &["MSCCL_ALGO", complaint]);
    }
}

#[test]
fn what_select_names_for_a_topology_is_what_simulate_finds_fastest() {
    let json = |vars: &[(&str, &str)], line: String| -> Value {
        let (status, stdout, stderr) = msccl(vars, &line);
        assert_eq!(status, 0, "{line}: {stderr}");
        serde_json::from_str(&stdout).unwrap()
    };
    let choice = json(&[], "select allreduce --topology dgx1 --bytes 64M --json".into());
    let by_variable =
        json(&[("MSCCL_TOPOLOGY", "dgx1")], "select allreduce --bytes 64M --json".into());
    assert_eq!(choice, by_variable);
    let time = |name: &Value| {
        let line =
            format!("simulate {} --topology dgx1 --bytes 64M --json", name.as_str().unwrap());
        json(&[], line)["time_us"].as_f64().unwrap()
    };
    let chosen_us = time(&choice["algorithm"]);
    crate::assert_near(choice["time_us"].as_f64().unwrap(), chosen_us, 0.25, "the prediction");
    let mut rivals: Vec<_> = choice["others"].as_array().unwrap().iter().collect();
    rivals.retain(|it| !it["time_us"].is_null() && it["algorithm"] != choice["algorithm"]);
    assert!(rivals.len() > 5);
    for rival in rivals {
        assert!(chosen_us <= 1.1 * time(&rival["algorithm"]), "{rival}");
    }
}

#[test]
fn buffers_that_may_be_in_reach_get_a_better_direct_form_at_little_risk() {
    let mut gains = Vec::new();
    for selector in [on("dgx-h100", ""), selector_on(&[], Fabric::shared_gpu(8)).unwrap()] {
        for kind in [AllReduce, AllGather, CollectiveKind::ReduceScatter] {
            let selection = selector.select_all(kind, Rank(0), Placement::OutOfPlace).unwrap();
            let candidates = selection.candidates();
            for bytes in (20..30).map(|power| 1 << power) {
                let [never, unknown] =
                    [Reach::Never, Reach::Unknown].map(|it| selection.choose(bytes, it).unwrap());
                let time = |index: usize| candidates[index].predicted_us(bytes);
                let staged = candidates[unknown].fallback.unwrap_or(unknown);
                assert!(time(staged) <= 1.05 * time(never), "{kind} of {bytes}");
                let twin = candidates.iter().position(|it| it.fallback == Some(never));
                gains.push(time(twin.unwrap_or(never)) / time(unknown));
            }
        }
    }
    assert!(gains.iter().any(|&gain| gain > 1.2), "{gains:.2?}");
}
