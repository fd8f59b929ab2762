//! Predictions and choices for several hosts.

use crate::{Folder, Vars, assert_mentions, assert_near, builtin, chosen, selector_on};
use msccl_compiler::CollectiveKind::*;
use msccl_compiler::{Form, Placement, Protocol, Rank, Stages, Variant, optimize_in_stages};
use msccl_cost::Transport;
use msccl_cost::{
    Estimate, Host, SimulateOptions, Simulation, Topology, lower_bounds, simulate, simulate_uneven,
    wire_on,
};
use msccl_selection::{Candidate, Fabric, Reach, Selector, Settings, TuningBuilder};
use std::sync::Arc;

const GIB: u64 = 1 << 30;
const OUT_OF_PLACE: Placement = Placement::OutOfPlace;

fn h100s(nodes: usize) -> Topology {
    Host::preset("dgx-h100", 0).unwrap().cluster(Some(nodes)).unwrap()
}

fn cluster(nodes: usize, gpus: usize) -> Fabric {
    Fabric { nodes, ..Fabric::new(nodes * gpus) }
}

fn play(variant: &Arc<Variant>, protocol: Protocol, topology: &Topology, bytes: u64) -> Simulation {
    let options = SimulateOptions { bytes, ..SimulateOptions::default() };
    simulate(&wire_on(variant, protocol, topology), topology, options)
}

fn staged(name: &str, topology: &Topology, stages: u8) -> Arc<Variant> {
    let schedule = builtin(name, topology.ranks(), topology.nodes());
    let proof = &schedule.proofs()[0];
    let stages = Stages { most: stages, budget: 0, crosses_network: false };
    optimize_in_stages(proof, Form::Staged, &[OUT_OF_PLACE], &|_, _| true, stages).unwrap().into()
}

#[test]
fn what_crosses_the_network_loads_the_links_to_host_memory() {
    let machine = |to_cpu: f64| {
        let text = format!(
            "gpus = 1\nnics = 1\nswitches = ['pcie']\ncpus = ['cpu']\nlink = [
            {{ between = ['gpu0 nic0', 'pcie'], gb_per_s = 63, latency_us = 0.3 }},
            {{ between = ['pcie', 'cpu'], gb_per_s = {to_cpu}, latency_us = 0.3 }},
            {{ between = ['nic0', 'network'], gb_per_s = 50, latency_us = 1.5 }}]"
        );
        Host::from_toml(&text).unwrap().cluster(Some(2)).unwrap().at_line_rates()
    };
    let gb_per_s = |topology: &Topology| {
        let exchange = staged("allgather_direct", topology, 1);
        let time_us = play(&exchange, Protocol::Simple, topology, GIB).time_us;
        let bounds = lower_bounds(exchange.program().shape(), OUT_OF_PLACE, topology, GIB).unwrap();
        // A put's flag waits for a round trip, which the few blocks of such a call do not hide.
        let tolerance = if topology.has_gpu_direct() { 0.35 } else { 0.25 };
        assert_near(time_us, bounds.bandwidth_us, tolerance, &bounds.bottleneck);
        (GIB / 2) as f64 / bounds.bandwidth_us / 1e3
    };
    // Each way, the link to the CPU carries both what leaves and what comes.
    assert_near(gb_per_s(&machine(0.1)), 0.05, 1e-6, "a slow link");
    assert_near(gb_per_s(&machine(63.0)), 31.5, 1e-6, "a fast link");
    assert_near(gb_per_s(&machine(0.1).over(Transport::GpuDirect)), 50.0, 1e-6, "past host memory");
}

#[test]
fn over_tcp_a_ranks_proxy_is_the_limit_and_no_rank_relays_for_its_host() {
    let tcp = h100s(2).over(Transport::Tcp);
    let direct = staged("alltoall_direct", &tcp, 1);
    let [over_tcp, over_rdma] =
        [&tcp, &h100s(2)].map(|it| play(&direct, Protocol::Simple, it, GIB));
    // Half of a rank's buffer leaves, and as much comes, at 4 GB/s in all.
    let beside_copies = over_tcp.time_us / (GIB as f64 / 4e3);
    assert!((1.1..1.4).contains(&beside_copies), "the messages add the rest: {beside_copies}");
    assert!(over_tcp.links[0].name.starts_with("proxy of rank"), "{:?}", over_tcp.links[0]);
    assert!(over_rdma.links.iter().all(|it| !it.name.starts_with("proxy")));

    let selector = Selector::on_topology(&Settings::default(), Fabric::on(&tcp, 16), tcp.clone());
    let selector = selector.unwrap();
    let large = chosen(&selector, AllToAll, GIB);
    assert_near(large.predicted_us(GIB), GIB as f64 / 4e3, 0.1, &large.name);
    assert_ne!(chosen(&selector, AllToAll, 8 << 10).name, "alltoall_direct", "it has 8 messages");
}

#[test]
fn cpu_ranks_copy_no_more_than_a_large_all_to_all_needs() {
    let selector = selector_on(&[], Fabric { nodes: 2, ..Fabric::cpu(4) }).unwrap();
    let selection = selector.select(AllToAll, Rank(0), OUT_OF_PLACE).unwrap();
    for bytes in [1 << 20, 4 << 20, 16 << 20, 64 << 20] {
        for reach in [Reach::Never, Reach::Unknown] {
            let choice = &selection.candidates()[selection.choose(bytes, reach).unwrap()];
            assert_eq!(choice.name, "alltoall_direct", "{bytes} bytes, {reach:?}");
        }
    }
}

#[test]
fn stages_do_not_let_small_calls_overlap() {
    let topology = h100s(1);
    let [plain, in_stages] = [1, 14].map(|stages| {
        let ring = staged("allreduce_ring", &topology, stages);
        let formula = Estimate::new(&wire_on(&ring, Protocol::Ll, &topology), &topology);
        [play(&ring, Protocol::Ll, &topology, 1024).in_a_row_us, formula.time_us(1024)]
    });
    assert_near(in_stages[0], plain[0], 0.05, "the simulator");
    assert_near(in_stages[1], plain[1], 0.05, "the formula");
}

#[test]
fn large_calls_come_near_their_bounds_on_every_rail() {
    // The bound of a rooted collective has all hosts send equally much.
    for (nodes, slacks) in [(2, [1.35, 1.65]), (5, [1.05, 1.35])] {
        let topology = h100s(nodes);
        let selector = selector_on(&[], Fabric::on(&topology, 8 * nodes)).unwrap();
        for kind in [AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast, Reduce] {
            let selection = selector.select(kind, Rank(11), OUT_OF_PLACE).unwrap();
            let choice = &selection.candidates()[selection.choose(GIB, Reach::Never).unwrap()];
            let (variant, what) =
                (choice.variant().unwrap(), format!("{} on {nodes}", choice.name));
            assert!(choice.stages().is_some(), "{what}");
            let time_us = play(&variant, choice.protocol, &topology, GIB).time_us;
            let bounds = lower_bounds(variant.program().shape(), OUT_OF_PLACE, &topology, GIB);
            let slack = slacks[usize::from(kind.is_rooted())];
            let gap = time_us / bounds.unwrap().bandwidth_us;
            assert!((1.0..slack).contains(&gap), "{what}: {gap}");
            assert_near(choice.predicted_us(GIB), time_us, 0.25, &what);
        }
    }
}

/// An all-reduce is held to NCCL's published figures at 16 and 128 MiB. On 16 hosts it misses those
/// from 128 MiB on, for the reason that docs/internals/simulation.md gives.
#[test]
fn the_default_choices_keep_their_bus_bandwidth_with_gpu_direct() {
    for (nodes, sums) in [
        (2, &[(GIB / 64, 125.0), (GIB / 8, 304.0), (GIB, 330.0)][..]),
        (4, &[(GIB / 64, 125.0), (GIB / 8, 275.0), (GIB, 330.0)]),
        (8, &[(GIB / 64, 80.0), (GIB / 8, 255.0), (GIB, 330.0)]),
        (16, &[(GIB / 64, 70.0)]),
    ] {
        let (topology, ranks) = (h100s(nodes).over(Transport::GpuDirect), 8 * nodes);
        let fabric = Fabric { direct: false, ..Fabric::on(&topology, ranks) };
        let selector = Selector::on_topology(&Settings::default(), fabric, topology.clone());
        let selector = selector.unwrap();
        let run = |kind, bytes| {
            let choice = chosen(&selector, kind, bytes);
            let variant = choice.variant().unwrap();
            (play(&variant, choice.protocol, &topology, bytes).time_us, variant)
        };
        let share = (ranks - 1) as f64 / ranks as f64;
        let sums = sums.iter().map(|&(bytes, least)| (AllReduce, bytes, 2.0 * share, least));
        for (kind, bytes, factor, least) in sums.chain([
            (AllGather, GIB, share, 330.0),
            (ReduceScatter, GIB, share, 330.0),
            (Broadcast, GIB, 1.0, 280.0),
        ]) {
            let gb_per_s = factor * bytes as f64 / run(kind, bytes).0 / 1e3;
            assert!(gb_per_s >= least, "{kind} of {bytes} bytes on {nodes} hosts: {gb_per_s} GB/s");
        }
        let (time_us, variant) = run(AllToAll, GIB);
        let bounds = lower_bounds(variant.program().shape(), OUT_OF_PLACE, &topology, GIB).unwrap();
        assert!(bounds.bandwidth_us >= 0.85 * time_us, "all-to-all on {nodes} hosts: {time_us}");
    }
}

#[test]
fn a_users_file_gets_stages_unless_it_sets_its_own() {
    let folder = Folder::new();
    let source = msccl_algorithms::Builtin::find("allreduce_hierarchical").unwrap().source;
    let choice = |setting: &str, fabric, bytes| {
        let text = source.replace("chunks ranks", &format!("chunks ranks\n{setting}"));
        let path = folder.add("mine.msccl", text.replace("allreduce_hierarchical", "mine"));
        chosen(&selector_on(&[("MSCCL_XML_FILES", &path)], fabric).unwrap(), AllReduce, bytes)
    };
    let fabric = Fabric { direct: false, ..cluster(3, 4) };
    let (found, stated) = (choice("", fabric, GIB), choice("stages 2", fabric, GIB));
    assert_eq!((&*found.name, found.stages(), stated.stages()), ("mine", Some(16), None));
    assert_eq!(found.variant().unwrap().program().ranks[0].blocks.len(), 16);
    assert!(found.predicted_us(GIB) < 0.8 * stated.predicted_us(GIB));
    assert_eq!(choice("", fabric, 1024).stages(), None);
    let held = choice("", Fabric { blocks: 6, ..fabric }, GIB);
    assert!(held.stages().is_some_and(|it| (5..=6).contains(&it)), "{:?}", held.stages());
}

#[test]
fn a_stage_with_most_of_the_work_gets_more_blocks() {
    let topology = h100s(2);
    let schedule = builtin("allgather_rails", 16, 2);
    let [even, by_load] = [0, 16].map(|budget| {
        let (proof, stages) =
            (&schedule.proofs()[0], Stages { most: 15, budget, crosses_network: false });
        let variant =
            optimize_in_stages(proof, Form::Staged, &[OUT_OF_PLACE], &|_, _| true, stages);
        play(&variant.unwrap().into(), Protocol::Simple, &topology, GIB).time_us
    });
    assert!(by_load < 0.95 * even, "{by_load} and {even}");
}

#[test]
fn a_direct_form_in_stages_falls_back_on_a_staged_one_in_stages() {
    let selector = selector_on(&[("MSCCL_ALGO", "allreduce_rails")], cluster(2, 2)).unwrap();
    let all = selector.select_all(AllReduce, Rank(0), OUT_OF_PLACE).unwrap();
    let is_in_stages = |it: &Candidate| it.stages().is_some();
    let twins =
        all.candidates().iter().filter_map(|it| Some([it, &all.candidates()[it.fallback?]]));
    assert_eq!(Vec::from_iter(twins.map(|it| it.map(is_in_stages))), [[false; 2], [true; 2]]);
}

#[test]
fn an_uneven_call_is_chosen_by_its_own_cost() {
    let (topology, bytes) = (h100s(4), 256 << 20);
    let selector = selector_on(&[], cluster(4, 8)).unwrap();
    // With equal shares, and with nearly all traffic to rank 5.
    let times_us = |it: &Candidate| {
        [1, 32].map(|skew| {
            let share = |_, to| bytes / 32 / if to == 5 { 1 } else { skew };
            simulate_uneven(&it.routes().unwrap(), share, &topology).unwrap().time_us
        })
    };
    let uneven = selector.select_uneven().unwrap();
    let choice = &uneven.candidates()[uneven.choose(bytes, Reach::Expected).unwrap()];
    let all = selector.select_all(AllToAll, Rank(0), OUT_OF_PLACE).unwrap();
    let each = all.candidates().chunk_by(|one, other| one.name == other.name);
    let (chosen_us, others_us) =
        (times_us(choice), Vec::from_iter(each.map(|it| times_us(&it[0]))));
    for other_us in &others_us {
        assert!((0..2).all(|it| chosen_us[it] < 1.01 * other_us[it]), "{other_us:?}");
    }
    let even = chosen(&selector, AllToAll, 16 << 20);
    assert!(times_us(&even)[1] > 2.0 * chosen_us[1], "{} will do for both", even.name);
}

#[test]
fn a_named_schedule_for_several_nodes_runs_on_one() {
    let name = |list| {
        let selector = selector_on(&[("MSCCL_ALGO", list)], Fabric::new(4)).unwrap();
        chosen(&selector, AllToAll, 1 << 20).name
    };
    assert_eq!(name("alltoall_two_step"), "alltoall_two_step");
    let others =
        "^alltoall_direct,alltoall_bruck,alltoall_pivot,alltoall_two_step,alltoall_three_step";
    assert_eq!(name(others), "alltoall_rails");
    let free = selector_on(&[], Fabric::new(4)).unwrap();
    let explanation = free.explain(AllToAll, Rank(0), OUT_OF_PLACE, 1, Reach::Never).unwrap();
    let rails = explanation.others.iter().find(|it| it.algorithm == "alltoall_rails").unwrap();
    assert_mentions(&rails.reason, &["several nodes"]);
}

#[test]
fn nccls_words_allow_the_schedules_along_rails_that_are_like_its_own() {
    let name =
        |vars: &Vars, kind| chosen(&selector_on(vars, cluster(4, 4)).unwrap(), kind, GIB).name;
    assert_eq!(name(&[("NCCL_ALGO", "Tree")], AllReduce), "allreduce_rails_tree");
    assert_eq!(
        name(&[("NCCL_ALGO", "allreduce:Tree")], AllReduce),
        "allreduce_rails_tree(trees=1)"
    );
    assert_eq!(name(&[("NCCL_ALGO", "PAT")], AllGather), "allgather_rails");
    assert_eq!(name(&[("NCCL_ALGO", "Ring")], AllGather), "allgather_ring");
}

#[test]
fn a_tuning_table_keeps_stages_and_serves_only_its_own_shape() {
    let (measured, other) = (cluster(2, 2), cluster(4, 1));
    let is_wanted = |it: &Candidate| {
        it.name == "allreduce_hierarchical" && it.form() == Form::Staged && it.stages().is_some()
    };
    let selector = Selector::new(&Settings::default(), measured).unwrap();
    let mut builder = TuningBuilder::new("Example GPU");
    for it in selector.select_all(AllReduce, Rank(0), OUT_OF_PLACE).unwrap().candidates() {
        builder.record(it, 1024, if is_wanted(it) { 1.0 } else { 2.0 });
    }
    let folder = Folder::new();
    let path = folder.add("table.json", serde_json::to_string(&builder.finish()).unwrap());
    let tuned = |fabric| selector_on(&[("MSCCL_TUNING_FILE", &path)], fabric).unwrap();
    assert!(is_wanted(&chosen(&tuned(measured), AllReduce, 1024)));
    assert!(!is_wanted(&chosen(&tuned(other), AllReduce, 1024)));
    assert_mentions(&tuned(other).notes()[0], &["covers nothing on 4 ranks of 4 nodes"]);
}

#[test]
fn a_group_is_chosen_for_by_its_own_shape() {
    let first_of_each = h100s(4).group(&[0, 8, 16, 24]).unwrap();
    let lopsided = h100s(4).group(&[8, 9, 10, 11, 30, 31]).unwrap();
    assert_eq!((first_of_each.nodes(), Fabric::on(&first_of_each, 4).nodes), (4, 4));
    assert_eq!((lopsided.nodes(), Fabric::on(&lopsided, 6).nodes), (2, 3));
    let times_us = |topology: Topology| {
        let fabric = Fabric::on(&topology, 4);
        let selector = Selector::on_topology(&Settings::default(), fabric, topology.clone());
        let choice = chosen(&selector.unwrap(), AllGather, GIB);
        let variant = choice.variant().unwrap();
        let bounds = lower_bounds(variant.program().shape(), OUT_OF_PLACE, &topology, GIB).unwrap();
        let time_us = play(&variant, choice.protocol, &topology, GIB).time_us;
        assert!((1.0..1.15).contains(&(time_us / bounds.bandwidth_us)), "{time_us}, {bounds:?}");
        time_us
    };
    assert!(times_us(first_of_each) > 10.0 * times_us(h100s(4)));
    for (gpus, complaint) in [(&[][..], "no GPU"), (&[3, 3], "rise"), (&[0, 32], "0 to 31")] {
        assert_mentions(&h100s(4).group(gpus).unwrap_err(), &[complaint]);
    }
}

#[test]
fn gpus_without_direct_access_get_no_direct_form() {
    let has_direct_form = |preset| {
        let topology = Host::preset(preset, 0).unwrap().cluster(None).unwrap();
        let fabric = Fabric::on(&topology, 2);
        let selector = Selector::on_topology(&Settings::default(), fabric, topology).unwrap();
        let all = selector.select_all(AllGather, Rank(0), OUT_OF_PLACE).unwrap();
        all.candidates().iter().any(|it| it.form() == Form::Direct)
    };
    assert_eq!(["mi250", "mi300x"].map(has_direct_form), [false, true]);
}
