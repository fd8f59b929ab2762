//! The choice among built-ins, and the variables that narrow it.

use crate::{assert_mentions, builtin, chosen, refusal, selector, selector_on};
use msccl_compiler::CollectiveKind::{self, AllGather, AllReduce, AllToAll};
use msccl_compiler::{Form, Placement, Protocol, Rank};
use msccl_selection::{Fabric, Reach, Selection, Settings};
use std::sync::Arc;

fn sizes() -> impl Iterator<Item = u64> {
    (0..36).flat_map(|power| [1 << power, 3 << power]).chain([0])
}

fn outline(selection: &Selection, bytes: u64, reach: Reach) -> (String, Form, Protocol) {
    let candidate = &selection.candidates()[selection.choose(bytes, reach).unwrap()];
    (candidate.name.clone(), candidate.form(), candidate.protocol)
}

#[test]
fn a_selection_gives_the_cheapest_of_all_candidates() {
    let several_nodes = Fabric { nodes: 2, ..Fabric::new(6) };
    for fabric in [Fabric::new(1), Fabric::shared_gpu(8), Fabric::cpu(3), several_nodes] {
        let selector = selector_on(&[], fabric).unwrap();
        for kind in CollectiveKind::ALL.into_iter().filter(|&kind| kind != CollectiveKind::Custom) {
            let root = Rank::new(fabric.ranks - 1);
            let selection = selector.select(kind, root, Placement::OutOfPlace).unwrap();
            let all = selector.select_all(kind, root, Placement::OutOfPlace).unwrap();
            for bytes in sizes() {
                let times = all.candidates().iter().map(|it| it.predicted_us(bytes));
                let found =
                    &selection.candidates()[selection.choose(bytes, Reach::Expected).unwrap()];
                assert_eq!(found.predicted_us(bytes), times.fold(f64::MAX, f64::min), "{kind}");
            }
            assert!(selection.choose(u64::MAX, Reach::Never).is_ok());
        }
    }
}

#[test]
fn ranks_that_differ_in_placement_run_the_same_program() {
    let selector = selector_on(&[], Fabric::shared_gpu(4)).unwrap();
    for kind in CollectiveKind::ALL
        .into_iter()
        .filter(|it| ![AllToAll, CollectiveKind::Custom].contains(it))
    {
        let [one, other] = Placement::ALL.map(|it| selector.select(kind, Rank(2), it).unwrap());
        for bytes in sizes() {
            assert_eq!(
                outline(&one, bytes, Reach::Unknown),
                outline(&other, bytes, Reach::Unknown)
            );
        }
        for (one, other) in one.candidates().iter().zip(other.candidates()) {
            let [one, other] = [one, other].map(|it| it.variant().unwrap());
            assert_eq!(one.program(), other.program());
            assert!(Placement::ALL.iter().all(|&it| one.serves(it)));
        }
    }
}

#[test]
fn a_direct_candidate_needs_reach_and_brings_its_fallback() {
    let fabric = Fabric::shared_gpu(8);
    let selection = |fabric| {
        selector_on(&[], fabric).unwrap().select(AllReduce, Rank(0), Placement::InPlace).unwrap()
    };
    let (selection, without) =
        (selection(fabric), selection(Fabric { direct: false, ll128: false, ..fabric }));
    assert!(
        without
            .candidates()
            .iter()
            .all(|it| it.form() == Form::Staged && it.protocol != Protocol::Ll128)
    );
    assert_eq!(outline(&selection, 1024, Reach::Expected).2, Protocol::Ll);
    assert_eq!(outline(&selection, 1 << 25, Reach::Expected).1, Form::Direct);
    for bytes in sizes() {
        let [never, unknown] =
            [Reach::Never, Reach::Unknown].map(|it| selection.choose(bytes, it).unwrap());
        assert_eq!(selection.candidates()[never].form(), Form::Staged);
        let simple = selection.candidates()[never].protocol == Protocol::Simple;
        let is_direct = selection.candidates()[unknown].form() == Form::Direct;
        assert!(is_direct || (!simple && unknown == never));
    }
    for (index, candidate) in selection.candidates().iter().enumerate() {
        let alone = selection.only(index);
        let stand_in =
            if candidate.form() == Form::Direct { Form::Staged } else { candidate.form() };
        assert_eq!(outline(&alone, 0, Reach::Unknown).1, candidate.form());
        assert_eq!(
            outline(&alone, 0, Reach::Never),
            (candidate.name.clone(), stand_in, candidate.protocol)
        );
    }
}

#[test]
fn lists_have_nccls_syntax() {
    let protocols = |list, kind| {
        let selection =
            selector(&[("NCCL_PROTO", list)]).select_all(kind, Rank(0), Placement::InPlace);
        let found: Vec<_> = selection.unwrap().candidates().iter().map(|it| it.protocol).collect();
        Protocol::ALL
            .into_iter()
            .filter(|it| found.contains(it))
            .map(Protocol::name)
            .collect::<Vec<_>>()
    };
    assert_eq!(protocols(" ll , SIMPLE ", AllReduce), ["LL", "Simple"]);
    assert_eq!(protocols("^LL,Simple", AllToAll), ["LL128"]);
    assert_eq!(protocols("^LL128;allreduce:LL128", AllReduce), ["LL128"]);
    assert_eq!(protocols("^LL128;allreduce:LL128", AllGather), ["LL", "Simple"]);
    assert_eq!(protocols("AllReduce:LL;allreduce:^LL;", AllReduce), ["LL128", "Simple"]);
    assert_eq!(protocols("", AllReduce).len(), 3);

    let families = selector(&[("NCCL_ALGO", "ring;allreduce:Tree,NVLS")]);
    let names = [AllReduce, AllGather].map(|kind| chosen(&families, kind, 8).name);
    assert_eq!(names, ["allreduce_tree", "allgather_ring"]);
    assert_eq!(chosen(&families, AllToAll, 8).name, "alltoall_direct");

    let named = selector(&[
        ("NCCL_ALGO", "Ring"),
        ("MSCCL_ALGO", "allreduce_tree;alltoall:alltoall_bruck"),
    ]);
    let names = [AllReduce, AllGather, AllToAll].map(|kind| chosen(&named, kind, 8).name);
    assert_eq!(names, ["allreduce_tree", "allgather_ring", "alltoall_bruck"]);
}

#[test]
fn a_mistyped_value_lists_the_valid_ones() {
    for (name, value, valid) in [
        ("NCCL_PROTO", "LL,Simpel", "LL, LL128, Simple"),
        ("NCCL_PROTO", "allreduse:LL", "allreduce, allgather"),
        ("NCCL_PROTO", "allreduce:LL;Simple", "only the first entry"),
        ("MSCCL_ALGO", "^", "lists nothing"),
        ("NCCL_ALGO", "Rnig", "Ring, Tree"),
        ("MSCCL_ALGO", "allreduce:allgather_ring", "allreduce_ring, allreduce_tree"),
        ("MSCCL_ALGO", "ring", "allgather_ring"),
        ("MSCCL_OPTIMIZE", "off", "0, 1"),
    ] {
        assert_mentions(&refusal(&[(name, value)]), &[name, valid]);
    }
}

#[test]
fn a_call_that_nothing_may_run_says_why() {
    let all = "^allgather_ring,allgather_direct,allgather_doubling,allgather_rails";
    let selection = selector(&[("MSCCL_ALGO", all)]).select(AllGather, Rank(0), Placement::InPlace);
    assert_mentions(&selection.unwrap_err().to_string(), &["allgather_ring", "MSCCL_ALGO=^"]);
    for fabric in [
        Fabric::new(0),
        Fabric::new(5000),
        Fabric { nodes: 0, ..Fabric::new(8) },
        Fabric { nodes: 3, ..Fabric::new(8) },
    ] {
        assert!(selector_on(&[], fabric).is_err(), "{fabric:?}");
    }
}

#[test]
fn one_schedule_runs_in_the_form_that_is_bound() {
    let schedule = Arc::new(builtin("allreduce_allpairs", 4, 1));
    let selection = |settings: Settings, fabric| {
        Selection::of(Arc::clone(&schedule), Placement::InPlace, &settings, fabric)
    };
    for form in Form::ALL {
        let selection = selection(Settings::default().with_form(form), Fabric::new(4)).unwrap();
        assert!(sizes().all(|bytes| outline(&selection, bytes, Reach::Unknown).1 == form));
    }
    let [written, direct] =
        [Form::Written, Form::Direct].map(|it| Settings::default().with_form(it));
    for (settings, fabric, complaint) in [
        (direct.clone().with_protocol(Protocol::Ll), Fabric::new(4), "Simple"),
        (direct, Fabric { direct: false, ..Fabric::new(4) }, "reach"),
        (
            Settings::default().with_protocol(Protocol::Ll128),
            Fabric { ll128: false, ..Fabric::new(4) },
            "not safe",
        ),
        (written, Fabric { blocks: 2, resident_blocks: 2, ..Fabric::new(4) }, "resident blocks"),
        (Settings::default(), Fabric::new(5), "for 4 ranks"),
    ] {
        assert_mentions(&selection(settings, fabric).unwrap_err().to_string(), &[complaint]);
    }
}
