//! Values that NCCL or RCCL accepts in its own variables, which must never stop a job.

use crate::{Folder, assert_mentions, chosen, exchange, selector, selector_on};
use msccl_compiler::CollectiveKind::{self, AllGather, AllReduce};
use msccl_compiler::Protocol;
use msccl_selection::{Fabric, Selector};

/// What each standard collective runs at a small and at a large size.
fn choices(selector: &Selector) -> Vec<String> {
    let kinds = CollectiveKind::ALL.into_iter().filter(|&kind| kind != CollectiveKind::Custom);
    let calls =
        kinds.flat_map(|kind| [1 << 10, 1 << 28].map(|bytes| chosen(selector, kind, bytes)));
    calls.map(|it| format!("{} {} {}", it.name, it.form(), it.protocol)).collect()
}

#[test]
fn what_cannot_be_honoured_gets_one_warning_and_our_own_choice() {
    let fabric = Fabric { ll128: false, ..Fabric::new(2) };
    let own = choices(&selector_on(&[], fabric).unwrap());
    for (name, value) in [
        ("NCCL_ALGO", "NVLS"),
        ("NCCL_ALGO", "CollnetChain,CollnetDirect,NVLSTree"),
        ("NCCL_ALGO", "allgather:Tree;broadcast:PAT;AllToAllPivot:Ring"),
        ("NCCL_ALGO", ","),
        ("NCCL_PROTO", "LL128"),
        ("NCCL_PROTO", "^LL,LL128,Simple"),
        ("NCCL_PROTO", "SendRecv:LL"),
        ("NCCL_PROTO", "allreduce:^:LL"),
        ("NCCL_MSCCL_ENABLE", "true"),
    ] {
        let selector = selector_on(&[(name, value)], fabric).unwrap();
        let [warning] = selector.warnings() else { panic!("{value}: {:?}", selector.warnings()) };
        assert!(warning.starts_with(name), "{warning}");
        assert_eq!(choices(&selector), own, "{name}={value}");
    }
}

#[test]
fn the_rest_of_a_list_is_still_honoured() {
    let trees = selector(&[("NCCL_ALGO", "Tree")]);
    assert_eq!(chosen(&trees, AllReduce, 8).name, "allreduce_tree");
    assert!(chosen(&trees, AllGather, 8).name.starts_with("allgather_"));
    assert_mentions(&trees.warnings()[0], &["for allgather, reducescatter,"]);

    for list in ["Simple:", ":Simple", "Simple,,;", "^;allreduce::Simple"] {
        let selector = selector(&[("NCCL_PROTO", list), ("NCCL_ALGO", "Ring,NVLS")]);
        assert_eq!(chosen(&selector, AllReduce, 8).protocol, Protocol::Simple, "{list}");
        assert!(selector.warnings().is_empty(), "{list}");
    }
}

#[test]
fn any_number_but_zero_enables_files() {
    let folder = Folder::new();
    let path = folder.add("a.xml", exchange("a", 0, 0));
    let loads = |value| {
        !selector(&[("MSCCL_XML_FILES", &path), ("RCCL_MSCCL_ENABLE", value)]).files().is_empty()
    };
    assert_eq!(["1", "2", "-1", "0x10", "01", "1 # on", "yes"].map(loads), [true; 7]);
    assert_eq!(["0", "00", "0x0", "0.5", "False", "off"].map(loads), [false; 6]);
    let without_files = ["0", "1"].map(|it| selector(&[("RCCL_MSCCL_ENABLE", it)]).fingerprint());
    assert_eq!(without_files[0], without_files[1]);
}
