//! Listings and JSON plans.

use crate::{assert_snapshot, case_text, corpus, listing, load, load_clean};
use msccl_algorithms::{Builtin, LoadOptions};
use msccl_compiler::{Schedule, plan};

fn json(schedule: &Schedule) -> String {
    let mut bytes = Vec::new();
    plan::write_json(&mut bytes, schedule.proofs()).unwrap();
    String::from_utf8(bytes).unwrap()
}

fn assert_survives_json(schedule: &Schedule) {
    assert_eq!(listing(&load_clean(json(schedule))), listing(schedule));
}

#[test]
fn each_case_has_its_listing() {
    insta::glob!("plans/*", |path| {
        let schedule = load_clean(std::fs::read(path).unwrap());
        assert_snapshot("plan", &listing(&schedule));
        assert_survives_json(&schedule);
    });
}

#[test]
fn version_1_is_written_as_it_was_stored() {
    let stored = case_text("plans/version-1.json");
    assert_eq!(json(&load_clean(&stored)), stored);
}

#[test]
fn built_ins_survive_json() {
    for builtin in Builtin::all() {
        assert_survives_json(&load(builtin.name, &LoadOptions::default()));
    }
}

#[test]
#[ignore = "needs MSCCL_CORPUS"]
fn corpus_survives_json() {
    for file in corpus() {
        assert_survives_json(&load(&file, &LoadOptions::default()));
    }
}
