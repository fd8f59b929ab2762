//! The tuning table.

use crate::{Folder, assert_mentions, chosen, data, exchange, refusal, selector};
use msccl_compiler::CollectiveKind::AllReduce;
use msccl_compiler::{Placement, Rank};
use msccl_selection::{Reach, TuningBuilder};

const TABLE: &str = "MSCCL_TUNING_FILE";

fn stored() -> String {
    std::fs::read_to_string(data("tuning-v1.json")).unwrap()
}

fn describe(it: &msccl_selection::Candidate) -> String {
    format!("{} {} {}", it.name, it.form(), it.protocol)
}

#[test]
fn a_stored_table_of_version_1_decides_within_its_ranges() {
    let (tuned, plain) = (selector(&[(TABLE, &data("tuning-v1.json"))]), selector(&[]));
    assert_mentions(&tuned.notes()[0], &["Example GPU", "allreduce"]);
    assert_ne!(tuned.fingerprint(), plain.fingerprint());
    let selection = tuned.select(AllReduce, Rank(0), Placement::InPlace).unwrap();
    let choice =
        |bytes, reach| describe(&selection.candidates()[selection.choose(bytes, reach).unwrap()]);
    for bytes in [512, 2048] {
        assert_eq!(choice(bytes, Reach::Expected), "allreduce_tree staged LL128");
    }
    for bytes in [2049, 32768] {
        assert_eq!(choice(bytes, Reach::Expected), "allreduce_ring direct Simple");
        assert_eq!(choice(bytes, Reach::Never), "allreduce_tree staged LL");
    }
    for bytes in [511, 32769] {
        assert_eq!(choice(bytes, Reach::Expected), describe(&chosen(&plain, AllReduce, bytes)));
    }
}

#[test]
fn files_and_bindings_come_before_the_table() {
    let (folder, table) = (Folder::new(), data("tuning-v1.json"));
    let path = folder.add("a.xml", exchange("a", 0, 0));
    let with = |var| describe(&chosen(&selector(&[(TABLE, &table), var]), AllReduce, 4096));
    assert!(with(("MSCCL_XML_FILES", &path)).starts_with("a "));
    assert_eq!(with(("NCCL_PROTO", "LL")), "allreduce_tree staged LL");
}

#[test]
fn the_builder_writes_version_2() {
    let selection = selector(&[]).select_all(AllReduce, Rank(0), Placement::InPlace).unwrap();
    let mut builder = TuningBuilder::new("Example GPU");
    for candidate in selection.candidates() {
        let times = match &*describe(candidate) {
            "allreduce_tree staged LL128" => [1.0, 9.0, 9.0],
            "allreduce_ring direct Simple" => [9.0, 1.0, 1.0],
            "allreduce_tree staged LL" => [9.0, 2.0, 2.0],
            _ => [5.0; 3],
        };
        for (bytes, time_us) in [1024, 4096, 16384].into_iter().zip(times) {
            builder.record(candidate, bytes, time_us);
            builder.record(candidate, bytes, 20.0);
        }
    }
    let mut stored: serde_json::Value = serde_json::from_str(&stored()).unwrap();
    (stored["version"], stored["collectives"][0]["nodes"]) = (2.into(), 1.into());
    assert_eq!(serde_json::to_value(builder.finish()).unwrap(), stored);
}

#[test]
fn a_damaged_table_fails_start_up() {
    let folder = Folder::new();
    for (from, to, complaint) in [
        ("\"version\": 1", "\"version\": 3, \"more\": 0", "version 3"),
        ("msccl-tuning", "plan", "not a tuning table"),
        ("LL128", "LL64", "LL, LL128, Simple"),
        ("2049", "2048", "do not overlap"),
        ("\"ranks\": 2,", "\"ranks\": 2", "line 9"),
    ] {
        let path = folder.add("table.json", stored().replace(from, to));
        assert_mentions(&refusal(&[(TABLE, &path)]), &[TABLE, "table.json", complaint]);
    }
}
