//! The sources in `examples/`.

use crate::{messages_of, out_of_place, proved};
use msccl_algorithms::LoadOptions;
use std::collections::BTreeSet;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples");

#[test]
fn every_example_proves() {
    let paths = std::fs::read_dir(FOLDER).unwrap().map(|entry| entry.unwrap().path());
    let sources: Vec<_> =
        paths.filter(|it| it.extension().is_some_and(|it| it == "msccl")).collect();
    assert!(!sources.is_empty());
    for source in sources {
        assert_eq!(proved(source.to_str().unwrap(), &LoadOptions::default()).proofs().len(), 2);
    }
    for (name, defines) in [
        ("alltonext", &[("nodes", 3), ("gpus", 3), ("step", -1)][..]),
        ("alltonext", &[("nodes", 1), ("gpus", 1)]),
        ("pipeline", &[("gpus", 1)]),
        ("reducegather", &[("ranks", 6), ("groups", 3)]),
        ("ring_channels", &[("ranks", 7), ("channels", 3)]),
    ] {
        out_of_place(&format!("{FOLDER}/{name}.msccl"), defines);
    }
}

#[test]
fn hints_give_each_channel_and_instance_a_block() {
    let schedule = out_of_place(&format!("{FOLDER}/ring_channels.msccl"), &[]);
    assert!(schedule.proofs()[0].program().ranks.iter().all(|rank| rank.blocks.len() == 4 * 2));
}

#[test]
fn alltonext_crosses_between_nodes_on_every_gpu() {
    let sent = messages_of(&format!("{FOLDER}/alltonext.msccl"), &[]);
    let crossing = BTreeSet::from_iter(sent.into_iter().filter(|(from, to)| from / 8 != to / 8));
    assert_eq!(crossing, (0..8).map(|gpu| (gpu, 8 + gpu)).collect());
}
