//! Selection on many ranks, which predicts without compiling.

use crate::{assert_mentions, assert_near, builtin, chosen, selector_on};
use msccl_compiler::CollectiveKind::{AllGather, AllReduce, AllToAll, Reduce};
use msccl_compiler::{Collective, Placement, Rank, Shape};
use msccl_cost::lower_bounds;
use msccl_selection::{Fabric, Reach, Selection, Settings};
use std::sync::Arc;

fn cluster(nodes: usize, gpus: usize) -> Fabric {
    Fabric { nodes, ..Fabric::new(nodes * gpus) }
}

#[test]
fn an_extrapolated_time_is_near_that_of_the_real_program() {
    for (name, kind, fabric) in [
        ("allreduce_halving_doubling", AllReduce, cluster(50, 4)),
        ("allreduce_hierarchical", AllReduce, cluster(64, 4)),
        ("allreduce_rails_tree", AllReduce, cluster(128, 8)),
        ("alltoall_three_step", AllToAll, cluster(48, 4)),
    ] {
        let selector = selector_on(&[("MSCCL_ALGO", name)], fabric).unwrap();
        let schedule = Arc::new(builtin(name, fabric.ranks, fabric.nodes));
        let real =
            Selection::of(schedule, Placement::OutOfPlace, &Settings::default(), fabric).unwrap();
        for bytes in [1 << 10, 1 << 20, 1 << 25, 1 << 30] {
            let found = chosen(&selector, kind, bytes);
            let exact = &real.candidates()[real.choose(bytes, Reach::Expected).unwrap()];
            assert!(found.is_extrapolated() && !exact.is_extrapolated());
            let what = format!("{name} of {bytes} bytes, in {:?} stages", exact.stages());
            assert_near(found.predicted_us(bytes), exact.predicted_us(bytes), 0.15, &what);
        }
    }
}

#[test]
fn the_most_ranks_get_a_choice_that_can_be_compiled() {
    let selector = selector_on(&[("NCCL_ALGO", "allreduce:Ring")], cluster(512, 8)).unwrap();
    let explain = |kind| {
        selector.explain(kind, Rank(0), Placement::OutOfPlace, 1 << 20, Reach::Expected).unwrap()
    };
    let allreduce = explain(AllReduce);
    assert_mentions(&allreduce.warning.unwrap(), &["NCCL_ALGO", "4096 ranks"]);
    let ring = allreduce.others.iter().find(|it| it.algorithm == "allreduce_ring").unwrap();
    assert_mentions(&ring.reason, &["msccl::limit"]);
    let variant = allreduce.chosen.candidate.unwrap().variant().unwrap();
    assert_eq!(variant.program().ranks.len(), 4096);

    let reduce = explain(Reduce);
    let direct = reduce.others.iter().find(|it| it.algorithm == "reduce_direct").unwrap();
    assert_mentions(&direct.reason, &["4097 operands"]);
    assert!(explain(AllGather).chosen.candidate.unwrap().is_extrapolated());
}

#[test]
fn a_named_builtin_past_the_limit_is_refused_unbuilt() {
    let selector = selector_on(&[("MSCCL_ALGO", "alltoall_pivot")], cluster(128, 8)).unwrap();
    let refusal = selector.select(AllToAll, Rank(0), Placement::OutOfPlace).unwrap_err();
    assert_mentions(&refusal.to_string(), &["alltoall_pivot", "msccl::limit"]);
}

#[test]
fn many_ranks_get_an_all_reduce_whose_program_stays_small() {
    let selector = selector_on(&[], cluster(128, 8)).unwrap();
    for bytes in [1 << 20, 1 << 30] {
        assert_eq!(chosen(&selector, AllReduce, bytes).name, "allreduce_rails_tree");
    }
}

/// On small machines a port's messages take longest, and on large ones the bytes do.
#[test]
fn an_extrapolated_time_keeps_to_the_bound() {
    let (fabric, bytes) = (cluster(32, 8), 1 << 30);
    let choice = chosen(&selector_on(&[], fabric).unwrap(), AllGather, bytes);
    let shape = Shape { collective: Collective::AllGather, ranks: fabric.ranks, segment_chunks: 1 };
    let bounds = lower_bounds(&shape, Placement::OutOfPlace, &fabric.topology().unwrap(), bytes);
    assert!(choice.is_extrapolated());
    assert_near(choice.predicted_us(bytes), bounds.unwrap().bandwidth_us, 0.05, &choice.name);
}
