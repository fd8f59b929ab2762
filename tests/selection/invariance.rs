//! Batch invariance: which schedules have it, and that selection then keeps to one summation.

use crate::{Folder, Vars, assert_mentions, builtin, chosen, refusal, selector_on};
use msccl_algorithms::{LoadOptions, load};
use msccl_compiler::CollectiveKind::{self, AllReduce, ReduceScatter};
use msccl_compiler::{Placement, Rank};
use msccl_selection::{Fabric, Selector};
use std::collections::HashSet;

const INVARIANT: (&str, &str) = ("MSCCL_INVARIANT", "1");
const VLLM: [(&str, &str); 3] = [
    ("NCCL_ALGO", "ring,tree;allreduce:tree"),
    ("NCCL_MAX_NCHANNELS", "1"),
    ("NCCL_PROTO", "Simple"),
];
const SGLANG: [(&str, &str); 3] =
    [("NCCL_ALGO", "allreduce:tree"), ("NCCL_MIN_NCHANNELS", "8"), ("NCCL_MAX_NCHANNELS", "8")];

/// An all-reduce of four ranks that adds `sum` on rank 0, with one chunk of scratch to help.
fn source(name: &str, sizes: &str, sum: &str) -> String {
    format!(
        "algorithm {name}: allreduce {{\n ranks 4\n {sizes}\n scratch part[2]\n {sum}\n for r in 1..4 {{ output[r] = output[0] }}\n}}\n"
    )
}

/// The summations of all that may run, in either placement.
fn summations(selector: &Selector, kind: CollectiveKind) -> HashSet<Option<String>> {
    let of_placement = |placement| selector.select(kind, Rank(0), placement).unwrap();
    let selections = Placement::ALL.map(of_placement);
    let candidates = selections.iter().flat_map(|it| it.candidates());
    candidates.map(|it| it.schedule().unwrap().summation().map(|it| it.to_string())).collect()
}

#[test]
fn a_summation_shows_the_order_and_where_it_rounds() {
    for (name, expected) in [
        ("allreduce_oneshot", Some("(0 + 1 + 2 + 3)")),
        ("allreduce_allpairs", Some("(0 + 1 + 2 + 3)")),
        ("reducescatter_direct", Some("(0 + 1 + 2 + 3)")),
        ("allreduce_tree(trees=1)", Some("(0 + (1 + 2 + 3))")),
        ("allreduce_tree", None),
        ("allreduce_ring", None),
        ("reducescatter_ring", None),
        ("allgather_direct", None),
    ] {
        let found = builtin(name, 4, 1).summation().map(|it| it.to_string());
        assert_eq!(found.as_deref(), expected, "{name}");
    }
}

#[test]
fn equal_orders_that_round_at_different_points_differ() {
    let folder = Folder::new();
    let summation = |sum: &str| {
        let path = folder.add("sum.msccl", source("sum", "", sum));
        load(&path, &LoadOptions::default()).unwrap().schedule.summation().unwrap().to_string()
    };
    let rest = "output[0] = part[R][0] + input[2] + input[3]";
    let on =
        |rank| summation(&format!("part[R][0] = input[1] + input[0]\n{rest}").replace('R', rank));
    assert_eq!([on("0"), on("1")], ["(0 + 1 + 2 + 3)", "((0 + 1) + 2 + 3)"]);
}

#[test]
fn all_that_may_run_sums_alike_on_any_machine() {
    let machines = [(3, 1), (8, 1), (6, 2), (16, 2), (128, 16)];
    for (vars, (ranks, nodes)) in
        [&[INVARIANT][..], &VLLM, &SGLANG].into_iter().flat_map(|it| machines.map(|on| (it, on)))
    {
        let selector = selector_on(vars, Fabric { nodes, ..Fabric::new(ranks) }).unwrap();
        for kind in [AllReduce, ReduceScatter] {
            let found = summations(&selector, kind);
            assert!(
                found.len() == 1 && !found.contains(&None),
                "{vars:?} {kind} {ranks}: {found:?}"
            );
        }
    }
    let free = selector_on(&[], Fabric { nodes: 2, ..Fabric::new(16) }).unwrap();
    assert!(summations(&free, AllReduce).len() > 1, "the variable has nothing to mend");
}

#[test]
fn a_model_servers_settings_get_one_tree_and_can_be_overruled() {
    let name =
        |vars: &Vars| chosen(&selector_on(vars, Fabric::new(4)).unwrap(), AllReduce, 1 << 20).name;
    for vars in [&VLLM[..], &VLLM[..1], &SGLANG, &SGLANG[..1]] {
        assert_eq!(name(vars), "allreduce_tree(trees=1)", "{vars:?}");
        assert_eq!(name(&[vars, &[("MSCCL_INVARIANT", "0")]].concat()), "allreduce_tree");
    }

    let selector = selector_on(&VLLM, Fabric::new(4)).unwrap();
    let selection = selector.select(ReduceScatter, Rank(0), Placement::OutOfPlace).unwrap();
    assert_mentions(selection.warning().unwrap(), &["NCCL_ALGO", "batch-invariant"]);
    assert_mentions(&refusal(&[("MSCCL_INVARIANT", "yes")]), &["MSCCL_INVARIANT", "0, 1"]);
}

#[test]
fn a_tree_for_all_collectives_is_invariant_only_on_a_fixed_number_of_channels() {
    for (bounds, is_fixed) in [
        ("", false),
        ("MAX_NCHANNELS=1", true),
        ("MAX_CTAS=1", true),
        ("MAX_NCHANNELS=8", false),
        ("MIN_NCHANNELS=8", false),
        ("MIN_NCHANNELS=8 MAX_NCHANNELS=8", true),
        ("MIN_NCHANNELS=4 MAX_NCHANNELS=8", false),
        ("MIN_NCHANNELS=16 MAX_NCHANNELS=8", true),
        ("MIN_NCHANNELS=010 MAX_NCHANNELS=0xa", false),
        ("MIN_NCHANNELS=0x10 MAX_NCHANNELS=16", true),
        ("MIN_NRINGS=2 MAX_NRINGS=2", true),
        ("MIN_CTAS=4 MAX_NCHANNELS=32 MAX_CTAS=4", true),
        ("MAX_NCHANNELS=-2", false),
    ] {
        let lines: Vec<_> = bounds.split_whitespace().map(|it| format!("NCCL_{it}")).collect();
        let bounds = lines.iter().map(|it| it.split_once('=').unwrap());
        let vars: Vec<_> = bounds.chain([("NCCL_ALGO", "Tree")]).collect();
        let found = summations(&selector_on(&vars, Fabric::new(4)).unwrap(), AllReduce);
        assert_eq!(!found.contains(&None), is_fixed, "{vars:?}");
    }
}

#[test]
fn a_file_runs_only_if_the_other_sizes_can_sum_as_it_does() {
    let folder = Folder::new();
    let backwards = "output[0] = input[3] + input[2] + input[1] + input[0]";
    for (sizes, sum, runs) in [
        ("sizes 0..4096", "output[0] = input[1] + input[0] + input[2] + input[3]", true),
        ("sizes 0..4096", backwards, false),
        ("", backwards, true),
    ] {
        let path = folder.add("mine.msccl", source("mine", sizes, sum));
        let selector =
            selector_on(&[INVARIANT, ("MSCCL_XML_FILES", &path)], Fabric::new(4)).unwrap();
        assert_eq!(chosen(&selector, AllReduce, 1024).name == "mine", runs, "{sizes} {sum}");
        assert_eq!(summations(&selector, AllReduce).len(), 1);
        let selection = selector.select(AllReduce, Rank(0), Placement::OutOfPlace).unwrap();
        assert_eq!(selection.passed_over().concat().contains("batch invariance"), !runs);
    }
}
