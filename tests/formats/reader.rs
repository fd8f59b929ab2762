//! What the readers take, and what they say about the rest.

use crate::{assert_snapshot, case, case_text, listing, load, load_bytes, load_clean, msccl};
use msccl_algorithms::{LoadError, LoadOptions};
use msccl_compiler::{Code, Collective, CollectiveKind, Rank, SizeRange, limits};

#[test]
fn each_mistake_is_explained() {
    insta::glob!("reader/*", |path| {
        let name = path.file_name().unwrap().to_str().unwrap();
        let run = msccl(path.parent().unwrap(), &["check", name]);
        let (code, _) = name.split_once('-').expect("a case's name starts with its code");
        let only_warns = ["ignored", "portability"].contains(&code);
        assert_eq!(run.status, i32::from(!only_warns), "{name}: {}", run.stderr);
        assert!(run.stderr.contains(&format!("msccl::{code}")), "{name}: {}", run.stderr);
        assert_snapshot("reader", &run.stderr);
    });
}

#[test]
fn files_as_people_save_them_give_the_same_plan() {
    let clean = case_text("plans/allpairs.xml");
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let variants: [Vec<u8>; 11] = [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")).into(),
        utf16(&format!("\u{feff}{clean}")),
        [b"<!-- caf\xe9, in Latin-1 -->", clean.as_bytes()].concat(),
        format!("<?xml version=\"1.0\"?>\n<!DOCTYPE algo>\n{clean}<!-- end -->").into(),
        clean.replace(' ', "\t").into(),
        clean.replace('"', "'").into(),
        clean.replace('=', " = ").replace("\" ", "\"\n").into(),
        clean.replace('\n', "").into(),
        clean.replace("/>", "><!--a=b--></step>").into(),
        clean.replace("=\"1\"", "=\" 01 \"").replace("=\"2\"", "=\"0x2\"").into(),
        clean.replace("allpairs", "all&#112;airs").into(),
    ];
    let expected = listing(&load_clean(&clean));
    for (index, variant) in variants.iter().enumerate() {
        assert_eq!(listing(&load_clean(variant)), expected, "variant {index}");
    }
}

#[test]
fn absent_or_zero_size_attributes_mean_any_size() {
    let sizes = |attributes: &str| {
        let text =
            case_text("plans/allpairs.xml").replace(" coll=", &format!("{attributes} coll="));
        load_clean(text).header().sizes
    };
    assert_eq!(sizes(""), SizeRange { min: 0, max: None });
    assert_eq!(sizes(r#" minBytes="8" maxBytes="0""#), SizeRange { min: 8, max: None });
    assert_eq!(sizes(r#" maxBytes="64""#), SizeRange { min: 0, max: Some(64) });
}

#[test]
fn a_custom_file_is_proved_for_the_collective_that_the_user_names() {
    let as_gather = |root| {
        let options =
            LoadOptions { collective: Some(CollectiveKind::Gather), root, ..<_>::default() };
        msccl_algorithms::load(&case("plans/gather.xml"), &options).map(|it| it.schedule)
    };
    assert!(!load(&case("plans/gather.xml"), &<_>::default()).proofs()[0].result_checked());
    for root in [None, Some(Rank(1))] {
        let collective = as_gather(root).unwrap().header().shape.collective.clone();
        assert_eq!(collective, Collective::Gather { root: Rank(1) });
    }
    for wrong in [0, 2] {
        assert!(matches!(as_gather(Some(Rank(wrong))), Err(LoadError::Rejected(_))));
    }
}

#[test]
fn every_truncation_is_a_syntax_error() {
    for name in ["plans/gather.xml", "plans/version-1.json"] {
        let text = case_text(name);
        for end in 1..text.trim_end().len() {
            assert_eq!(last_code(load_bytes(&text[..end], &<_>::default())), Code::Syntax, "{end}");
        }
    }
}

#[test]
fn no_edit_of_a_number_panics() {
    for name in ["plans/allpairs.xml", "plans/broadcast.xml", "plans/version-1.json"] {
        let text = case_text(name);
        let mut random = fastrand::Rng::with_seed(1);
        let digits: Vec<_> = text.match_indices(|it: char| it.is_ascii_digit()).collect();
        let mut rejected = 0;
        for _ in 0..300 {
            let (at, _) = random.choice(&digits).unwrap();
            let number = random.choice(["-1", "0", "3", "4096", "65535", "4294967295"]).unwrap();
            let edited = format!("{}{number}{}", &text[..*at], &text[at + 1..]);
            rejected += usize::from(load_bytes(edited, &<_>::default()).is_err());
        }
        assert!(rejected > 100, "{name}: {rejected}");
    }
}

#[test]
fn an_oversize_file_is_refused_unread() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(limits::FILE_BYTES + 1).unwrap();
    let loaded = msccl_algorithms::load(file.path().to_str().unwrap(), &<_>::default());
    assert_eq!(last_code(loaded), Code::Limit);
}

#[test]
fn the_rank_limit_itself_loads() {
    let gpus = (0..limits::RANKS)
        .map(|rank| format!(r#"<gpu id="{rank}" i_chunks="1" o_chunks="0" s_chunks="0"/>"#));
    let algo = r#"<algo proto="LL" nchunksperloop="1" ngpus="4096" coll="custom" inplace="1">"#;
    let schedule = load_clean(format!("{algo}{}</algo>", gpus.collect::<String>()));
    assert_eq!(schedule.header().shape.ranks, 4096);
}

#[test]
fn a_library_user_gets_file_and_line() {
    let path = case("reader/shape-zero-count.xml");
    let message = msccl_algorithms::load(&path, &<_>::default()).unwrap_err().to_string();
    assert!(message.starts_with(&format!("{path}:4:")), "{message}");
    let options = LoadOptions { ranks: Some(4), ..<_>::default() };
    let message =
        msccl_algorithms::load(&case("plans/ring.xml"), &options).unwrap_err().to_string();
    assert!(message.ends_with("msccl::shape: the schedule is for 3 ranks, not 4"), "{message}");
}

fn last_code<T: std::fmt::Debug>(result: Result<T, LoadError>) -> Code {
    match result {
        Err(LoadError::Rejected(rejection)) => rejection.diagnostics.last().unwrap().code,
        other => panic!("not rejected: {other:?}"),
    }
}
