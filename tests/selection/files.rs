//! The loading of users' schedules, and their place in the order.

use crate::{Folder, assert_mentions, chosen, exchange, refusal, selector, selector_on};
use msccl_algorithms::Builtin;
use msccl_compiler::CollectiveKind::{self, AllReduce, Broadcast};
use msccl_compiler::{Form, Placement, Protocol, Rank};
use msccl_selection::{Fabric, Reach};

const FILES: &str = "MSCCL_XML_FILES";

fn renamed(builtin: &str, name: &str) -> String {
    Builtin::find(builtin).unwrap().source.replace(builtin, name)
}

#[test]
fn the_first_match_wins_and_both_ends_of_a_range_count() {
    let folder = Folder::new();
    let narrow = folder.add("narrow.xml", exchange("narrow", 1001, 1001));
    let wide = folder.add("wide.xml", exchange("wide", 100, 5000));
    let selector = selector(&[(FILES, &format!("{narrow}:{wide}:"))]);
    let sources =
        [99, 100, 1000, 1001, 1002, 5000, 5001].map(|it| chosen(&selector, AllReduce, it).source);
    assert_eq!(sources, ["built-in", &wide, &wide, &narrow, &wide, &wide, "built-in"]);

    let in_place = selector.select(AllReduce, Rank(0), Placement::InPlace).unwrap();
    assert!(in_place.candidates().iter().all(|it| it.source == "built-in"));
}

#[test]
fn a_source_serves_its_collective_at_the_communicators_size() {
    let folder = Folder::new();
    for kind in CollectiveKind::ALL.into_iter().filter(|&kind| kind != CollectiveKind::Custom) {
        let model = Builtin::all().iter().find(|it| it.signature().collective == kind).unwrap();
        let path = folder.add("mine.msccl", renamed(model.name, "mine"));
        let selector = selector_on(&[(FILES, &path)], Fabric::new(3)).unwrap();
        let candidate = chosen(&selector, kind, 1 << 20);
        assert_eq!(
            (&*candidate.name, candidate.schedule().unwrap().header().shape.ranks),
            ("mine", 3)
        );
    }
}

#[test]
fn a_rooted_source_follows_the_calls_root_unless_it_was_edited() {
    let folder = Folder::new();
    let path = folder.add("mine.msccl", renamed("broadcast_ring", "mine"));
    let selector = selector(&[(FILES, &path), ("MSCCL_OPTIMIZE", "0")]);
    let selection = |root| selector.select(Broadcast, Rank(root), Placement::InPlace);
    for candidate in selection(1).unwrap().candidates() {
        assert_eq!((&*candidate.name, candidate.form()), ("mine", Form::Staged));
        assert_eq!(candidate.variant().unwrap().program().shape().collective.root(), Some(Rank(1)));
    }
    folder.add("mine.msccl", renamed("broadcast_tree", "mine"));
    assert!(selection(0).is_ok());
    assert_mentions(&selection(1).unwrap_err().to_string(), &["mine.msccl", "has changed"]);
}

#[test]
fn a_file_with_a_fixed_root_serves_that_root_in_both_placements() {
    let folder = Folder::new();
    let text = exchange("rooted", 0, 0).replace("allreduce", "reduce");
    let unneeded = |&(number, _): &(usize, &str)| ![4, 11].contains(&(number + 1));
    let text: Vec<_> = text.lines().enumerate().filter(unneeded).map(|line| line.1).collect();
    let text = text.join("\n").replace("s=\"1\" type", "s=\"0\" type");
    let selector = selector(&[(FILES, &folder.add("rooted.xml", text))]);
    for placement in Placement::ALL {
        let name = |root| {
            let why =
                selector.explain(CollectiveKind::Reduce, Rank(root), placement, 8, Reach::Never);
            why.unwrap().chosen.algorithm
        };
        assert_eq!(name(0), "rooted");
        assert!(name(1).starts_with("reduce_"));
    }
}

#[test]
fn a_folder_is_read_in_order_without_its_strays() {
    let folder = Folder::new();
    folder.add("README", "<b>Schedules</b>");
    folder.add("README.md", exchange("quoted", 0, 0));
    folder.add("._a.xml", [0, 5, 22, 7]);
    folder.add("helpers.msccl", "let two = 2\n");
    folder.add("b.xml", exchange("second", 0, 0));
    folder.add("a-1kb", format!("\u{feff}{}", exchange("first", 0, 1024).replace('\n', "\r\n")));
    std::fs::create_dir(folder.0.path().join("old.xml")).unwrap();
    let selector = selector(&[("MSCCL_ALGO_DIR", folder.path())]);
    assert_eq!(
        selector.files().iter().map(|it| it.name()).collect::<Vec<_>>(),
        ["first", "second"]
    );
    assert_mentions(&selector.notes().join("\n"), &["README`", "README.md", "old.xml", "helpers"]);
}

#[test]
fn a_faulty_schedule_fails_start_up_whatever_its_rank_count() {
    let folder = Folder::new();
    let path = folder.add("bad.xml", exchange("bad", 0, 0).replace("\"rrc\"", "\"r\""));
    for ranks in [2, 4] {
        let error = selector_on(&[(FILES, &path)], Fabric::new(ranks)).unwrap_err().to_string();
        assert_mentions(&error, &[FILES, "bad.xml:", "msccl::wrong_result"]);
    }
    assert_mentions(&refusal(&[(FILES, "/no/such.xml")]), &[FILES, "/no/such.xml"]);
    assert_mentions(&refusal(&[("MSCCL_ALGO_DIR", "/no/such")]), &["MSCCL_ALGO_DIR", "/no/such"]);
    for switch in ["RCCL_MSCCL_ENABLE", "NCCL_MSCCL_ENABLE"] {
        assert!(selector(&[(FILES, &path), (switch, "0")]).files().is_empty());
    }
}

#[test]
fn a_config_sets_order_protocol_and_half_open_ranges() {
    let folder = Folder::new();
    folder.add("a.xml", exchange("a", 5000, 6000));
    let later = folder.add("b.xml", exchange("b", 0, 0));
    let list = r#"<msccl_algos><load path="a.xml" proto="LL128" minBytes="8" maxbytes="64"/></msccl_algos>"#;
    let config = folder.add("list.xml", list);
    let selector = selector(&[("MSCCL_CONFIG", &config), (FILES, &later), ("MSCCL_OPTIMIZE", "0")]);
    assert_eq!(
        [7, 8, 63, 64].map(|it| chosen(&selector, AllReduce, it).name),
        ["b", "a", "a", "b"]
    );
    assert_eq!(chosen(&selector, AllReduce, 8).protocol, Protocol::Ll128);

    for (from, to, complaint) in [
        ("LL128", "LL64", "LL, LL128, Simple"),
        ("\"64\"", "\"8\"", "above minbytes"),
        ("\"64\"", "\"1K\"", "not a byte count"),
        ("path=", "file=", "not an attribute"),
        ("</msccl_algos>", "", "whole <msccl_algos>"),
        ("<load", "<lod", "found <lod>"),
    ] {
        folder.add("list.xml", list.replace(from, to));
        assert_mentions(&refusal(&[("MSCCL_CONFIG", &config)]), &["list.xml:1", complaint]);
    }
}

#[test]
fn a_files_protocol_binds_only_its_written_form() {
    let folder = Folder::new();
    let path = folder.add("a.xml", exchange("a", 0, 0));
    let large = |more: &[(&str, &str)]| {
        let found = chosen(&selector(&[&[(FILES, &*path)], more].concat()), AllReduce, 1 << 28);
        (found.form(), found.protocol)
    };
    let as_written = ("MSCCL_OPTIMIZE", "0");
    assert_eq!(large(&[]).1, Protocol::Simple);
    assert_eq!(large(&[as_written]), (Form::Written, Protocol::Ll));
    assert_eq!(large(&[as_written, ("NCCL_PROTO", "Simple")]), (Form::Written, Protocol::Simple));
}

#[test]
fn names_and_families_apply_to_files() {
    let folder = Folder::new();
    let path = folder.add("stem.xml", exchange("mine", 0, 100));
    let name = |var, bytes| chosen(&selector(&[(FILES, &path), var]), AllReduce, bytes).name;
    assert_eq!(name(("NCCL_ALGO", "MSCCL,RING,TREE"), 8), "mine");
    assert_eq!(name(("NCCL_ALGO", "Ring"), 8), "allreduce_ring");
    assert_eq!(name(("MSCCL_ALGO", "allreduce_tree"), 8), "allreduce_tree");
    assert_eq!(name(("MSCCL_ALGO", "allreduce:stem"), 1 << 20), "mine");
    assert_eq!(name(("MSCCL_ALGO", "mine,allreduce_tree"), 1 << 20), "allreduce_tree");
    assert_ne!(name(("MSCCL_ALGO", "^mine"), 8), "mine");
}

#[test]
fn fingerprints_differ_exactly_where_choices_can() {
    let folder = Folder::new();
    let print = |name: &str, text: String, more: (&str, &str)| {
        selector(&[(FILES, &folder.add(name, text)), more]).fingerprint()
    };
    let (plain, protocols) = (exchange("a", 0, 0), ("NCCL_PROTO", "LL,Simple"));
    let first = print("a.xml", plain.clone(), protocols);
    let differences = |other: Vec<(String, String)>| -> Vec<String> {
        other.into_iter().filter(|it| !first.contains(it)).map(|it| it.0).collect()
    };
    assert_eq!(first, print("b.xml", plain.replace('\n', "\r\n"), ("NCCL_PROTO", "simple, ll")));
    assert_eq!(differences(print("a.xml", plain.clone(), ("NCCL_PROTO", "LL"))), ["NCCL_PROTO"]);
    for text in [
        exchange("a", 0, 64),
        plain.replace("chan=\"0\"", "chan=\"1\"").replace("nchannels=\"1\"", "nchannels=\"2\""),
    ] {
        assert_eq!(differences(print("a.xml", text, protocols)), ["loaded schedule 1"]);
    }
}

#[test]
#[ignore = "needs MSCCL_CORPUS"]
fn corpus_files_of_rccl_are_chosen_within_their_ranges() {
    let folder = format!("{}/rccl", std::env::var("MSCCL_CORPUS").unwrap());
    let selector = selector_on(&[("MSCCL_ALGO_DIR", &folder)], Fabric::shared_gpu(8)).unwrap();
    assert!(selector.files().len() >= 12);
    for file in selector.files().iter().filter(|it| it.schedule.header().shape.ranks == 8) {
        let (kind, placement) =
            (file.schedule.header().shape.collective.kind(), file.schedule.proofs()[0].placement());
        let selection = selector.select(kind, Rank(0), placement).unwrap();
        for bytes in [file.sizes.min, file.sizes.max.unwrap_or(u64::MAX)] {
            let candidate =
                &selection.candidates()[selection.choose(bytes, Reach::Expected).unwrap()];
            assert!(
                candidate.source.starts_with(&folder) && candidate.source <= file.path,
                "{}",
                file.path
            );
        }
    }
}
