//! The built-in algorithms and the examples, through the loader.

mod examples;
mod lines;
mod same_bits;

use msccl_algorithms::{Builtin, LoadOptions, load};
use msccl_compiler::{Operand, Placement, Program, Rank, Schedule, plan};
use std::collections::BTreeSet;

const RANK_COUNTS: [usize; 9] = [1, 2, 3, 5, 6, 7, 8, 12, 16];

fn proved(name: &str, options: &LoadOptions) -> Schedule {
    let loaded = load(name, options).unwrap_or_else(|error| panic!("{name} {options:?}: {error}"));
    assert!(loaded.schedule.proofs().iter().all(|proof| proof.result_checked()));
    loaded.schedule
}

/// Every way to call a built-in: each rank count, each split of it into nodes, and each root.
fn calls(builtin: &Builtin) -> Vec<LoadOptions> {
    let (signature, mut calls) = (builtin.signature(), Vec::new());
    for ranks in RANK_COUNTS {
        let most_nodes = if signature.declares("nodes") { ranks } else { 1 };
        for nodes in (1..=most_nodes).filter(|nodes| ranks % nodes == 0) {
            let call = LoadOptions { ranks: Some(ranks), nodes: Some(nodes), ..Default::default() };
            match signature.collective.is_rooted() {
                true => calls.extend(
                    (0..ranks)
                        .map(|root| LoadOptions { root: Some(Rank::new(root)), ..call.clone() }),
                ),
                false => calls.push(call),
            }
        }
    }
    calls
}

/// The sender and the receiver of each message.
fn messages(program: &Program) -> Vec<(usize, usize)> {
    let sends = program.steps().flat_map(|(at, step)| {
        let destinations = step.transfers.iter().flat_map(|transfer| &transfer.destinations);
        destinations.filter_map(move |destination| match destination {
            Operand::Link { peer, .. } => Some((at.rank.index(), peer.index())),
            Operand::Chunks(_) => None,
        })
    });
    sends.collect()
}

fn out_of_place(name: &str, defines: &[(&str, i64)]) -> Schedule {
    let defines = defines.iter().map(|&(name, value)| (name.to_owned(), value.into())).collect();
    let placement = Some(Placement::OutOfPlace);
    proved(name, &LoadOptions { defines, placement, ..Default::default() })
}

fn messages_of(name: &str, defines: &[(&str, i64)]) -> Vec<(usize, usize)> {
    messages(out_of_place(name, defines).proofs()[0].program())
}

#[test]
fn every_builtin_proves_in_both_placements() {
    for builtin in Builtin::all() {
        for call in calls(builtin) {
            let schedule = proved(builtin.name, &call);
            let placements: Vec<_> = schedule.proofs().iter().map(|it| it.placement()).collect();
            assert_eq!(placements, Placement::ALL);
            let shape = &schedule.header().shape;
            assert_eq!((Some(shape.ranks), shape.collective.root()), (call.ranks, call.root));
        }
    }
}

#[test]
fn plans_stay_as_they_are() {
    for builtin in Builtin::all() {
        // An odd count shows the uneven cases, and a root that is not 0 shows the rotation.
        let signature = builtin.signature();
        let (ranks, nodes) = if signature.declares("nodes") { (4, 2) } else { (5, 1) };
        let root = signature.collective.is_rooted().then_some(Rank(1));
        let call =
            LoadOptions { ranks: Some(ranks), nodes: Some(nodes), root, ..Default::default() };
        let listing = plan::listing(proved(builtin.name, &call).proofs()).to_string();
        insta::with_settings!({prepend_module_to_snapshot => false}, {
            insta::assert_snapshot!(builtin.name, listing);
        });
    }
}

#[test]
fn the_registry_holds_every_file() {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/builtins")).unwrap();
    assert_eq!(files.count(), Builtin::all().len());
    for builtin in Builtin::all() {
        assert_eq!(builtin.signature().name, builtin.name);
        assert!(builtin.signature().description.ends_with('.'), "{}", builtin.name);
    }
}

#[test]
fn other_parameters_work_too() {
    for (name, parameter) in [
        ("allreduce_tree", "pieces"),
        ("broadcast_ring", "chunks"),
        ("reduce_ring", "chunks"),
        ("sendrecv_shift", "shift"),
    ] {
        for value in [1, 3, 5] {
            let schedule = out_of_place(name, &[("ranks", 5), (parameter, value)]);
            assert_eq!(schedule.proofs().len(), 1);
        }
    }
}

#[test]
fn the_callers_rank_count_is_split_into_nodes_and_gpus() {
    let crossings = |defines: Vec<(String, msccl_algorithms::Argument)>, nodes| {
        let options = LoadOptions { defines, nodes, ranks: Some(6), ..Default::default() };
        messages(proved("alltoall_three_step", &options).proofs()[0].program())
    };
    let expected = messages_of("alltoall_three_step", &[("nodes", 2), ("gpus", 3)]);
    assert_eq!(crossings(vec![], Some(2)), expected);
    assert_eq!(crossings(vec![("gpus".into(), 3.into())], None), expected);
    assert_eq!(crossings(vec![("nodes".into(), 2.into())], None), expected);
    assert_ne!(crossings(vec![], None), expected);
    let uneven = LoadOptions { ranks: Some(7), nodes: Some(2), ..Default::default() };
    assert!(load("alltoall_three_step", &uneven).is_err());
}

#[test]
fn algorithms_use_the_links_that_they_are_named_for() {
    let distances = |name| -> Vec<usize> {
        let sent = messages_of(name, &[("ranks", 16)]).into_iter();
        Vec::from_iter(BTreeSet::from_iter(sent.map(|(from, to)| (16 + to - from) % 16)))
    };
    for ring in Builtin::all().iter().filter(|builtin| builtin.name.ends_with("_ring")) {
        assert_eq!(distances(ring.name), [1], "{}", ring.name);
    }
    assert_eq!(distances("alltoall_pivot"), [1, 15]);
    assert_eq!(distances("alltoall_bruck"), [1, 2, 4, 8]);
    for name in ["allgather_doubling", "reducescatter_doubling", "allreduce_halving_doubling"] {
        let sent = messages_of(name, &[("ranks", 16)]);
        assert!(sent.iter().all(|(from, to)| (from ^ to).is_power_of_two()), "{name}");
    }
}

#[test]
fn staged_exchanges_send_few_messages() {
    assert_eq!(messages_of("alltoall_bruck", &[("ranks", 12)]).len(), 12 * 4);
    let between_nodes = |name| {
        let sent = messages_of(name, &[("nodes", 3), ("gpus", 4)]);
        sent.iter().filter(|(from, to)| from / 4 != to / 4).count()
    };
    assert_eq!(between_nodes("alltoall_two_step"), 3 * 2 * 4);
    assert_eq!(between_nodes("alltoall_three_step"), 3 * 2);
}
