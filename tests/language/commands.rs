//! `msccl fmt`, standard input, `print` and lists for `-D`.

use crate::shell;
use std::fs;
use std::path::Path;

const UNTIDY: &str = "algorithm a(ranks=2):allgather{\nfor r in 0..ranks,p in 0..ranks{output[p][r]=input[r]} # all\n}";
const TIDY: &str = "algorithm a(ranks = 2): allgather {
    for r in 0..ranks, p in 0..ranks { output[p][r] = input[r] } # all
}
";

fn folder_with(files: &[(&str, &[u8])]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
    folder
}

#[test]
fn our_own_sources_are_formatted() {
    let command = "msccl fmt --check algorithms/*/*.msccl examples/*.msccl";
    assert_eq!(shell(Path::new(env!("CARGO_MANIFEST_DIR")), command), (0, String::new()));
}

#[test]
fn fmt_rewrites_and_check_only_tells() {
    let windows = format!("\u{feff}{}", TIDY.replace('\n', "\r\n"));
    let folder = folder_with(&[("a.msccl", UNTIDY.as_bytes()), ("b.msccl", windows.as_bytes())]);
    let (folder, read) =
        (folder.path(), |name| fs::read_to_string(folder.path().join(name)).unwrap());
    let (status, text) = shell(folder, "msccl fmt --check a.msccl b.msccl");
    assert!(status == 1 && text.contains("\n+algorithm a(ranks = 2): allgather {\n"), "{text}");
    assert!(text.contains("a.msccl: not formatted") && text.contains("b.msccl: not formatted"));
    assert_eq!(read("a.msccl"), UNTIDY);
    assert_eq!(shell(folder, "msccl fmt - < a.msccl"), (0, TIDY.to_owned()));
    assert_eq!(shell(folder, "msccl fmt *.msccl && msccl fmt --check *.msccl"), (0, String::new()));
    assert_eq!([read("a.msccl"), read("b.msccl")], [TIDY; 2]);
}

#[test]
fn fmt_leaves_what_it_cannot_read_and_goes_on() {
    for (bytes, status, complaint) in [
        (&b"let  a = \n\nlet b = *"[..], 1, "msccl::syntax"),
        (b"let  a = 1 # caf\xe9", 2, "is not UTF-8"),
        (b"<algo/>", 2, "only .msccl sources"),
    ] {
        let folder = folder_with(&[("bad", bytes), ("good", UNTIDY.as_bytes())]);
        let (found, text) = shell(folder.path(), "msccl fmt bad good");
        assert!(found == status && text.contains(complaint), "{found} {text}");
        assert_eq!(fs::read(folder.path().join("bad")).unwrap(), bytes);
        assert_eq!(fs::read_to_string(folder.path().join("good")).unwrap(), TIDY);
    }
}

#[test]
fn a_dash_reads_a_source_xml_or_plan_from_standard_input() {
    let folder = folder_with(&[("a.msccl", TIDY.as_bytes())]);
    for emit in
        ["cat a.msccl", "msccl compile - --emit xml < a.msccl", "msccl compile a.msccl --emit json"]
    {
        let (status, text) = shell(folder.path(), &format!("{emit} | msccl check -"));
        assert!(status == 0 && text.contains("-: ok: allgather on 2 ranks"), "{text}");
    }
    // This loads the text twice: to fill the machine, and then at its own size.
    let fixed = "sed 's/(ranks = 2)\\(.*\\)/\\1 ranks 2/' a.msccl | msccl simulate - --topology dgx1 --bytes 1K";
    let (status, text) = shell(folder.path(), fixed);
    assert!(status == 0 && text.contains("<stdin>:2  output[p][r] = input[r]"), "{text}");
    let (status, text) = shell(folder.path(), "msccl view - -o a.msccl < a.msccl");
    assert!(status == 2 && text.contains("it is an input"), "{text}");
}

#[test]
fn print_writes_to_standard_error_once() {
    let source = TIDY
        .replace("{\n", "{\n    print(order)\n")
        .replace("ranks = 2", "order, ranks = len(order)");
    let folder = folder_with(&[("a.msccl", source.as_bytes())]);
    let printed = shell(folder.path(), "msccl check a.msccl -D order=2,0,1 >/dev/null");
    assert_eq!(printed, (0, "a.msccl:2: order = [2, 0, 1]\n".to_owned()));
    let (status, text) = shell(folder.path(), "msccl check a.msccl -D order=2,x");
    assert!(status == 2 && text.contains("`2,x` is not a whole number, or a list"), "{text}");
}

#[test]
fn a_listing_is_not_written_under_the_name_of_a_source() {
    let folder = folder_with(&[]);
    for flags in ["-o x.msccl", "-o x.MSCCL --emit plan"] {
        let (status, text) = shell(folder.path(), &format!("msccl compile allreduce_ring {flags}"));
        assert!(status == 2 && text.contains(".json or .xml"), "{text}");
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    assert_eq!(
        shell(
            folder.path(),
            "msccl compile allreduce_ring --json -o x.msccl && msccl check x.msccl"
        )
        .0,
        0
    );
}

#[test]
fn xml_that_must_end_at_a_size_names_the_connection_and_lines_and_a_cure_that_works() {
    let xml = r#"<algo proto="Simple" nchunksperloop="34" ngpus="2" coll="allgather" inplace="1">
        <gpu id="0" i_chunks="0" o_chunks="34" s_chunks="0"><tb id="0" send="1" recv="1" chan="0">
        <step type="s" srcbuf="o" srcoff="0" cnt="17" depid="-1"/>
        <step type="r" dstbuf="o" dstoff="17" cnt="17" depid="-1"/></tb></gpu>
        <gpu id="1" i_chunks="0" o_chunks="34" s_chunks="0"><tb id="0" send="0" recv="0" chan="0">
        <step type="s" srcbuf="o" srcoff="17" cnt="17" depid="-1"/>
        <step type="r" dstbuf="o" dstoff="0" cnt="17" depid="-1"/></tb></gpu></algo>"#;
    let folder = folder_with(&[("swap.xml", xml.as_bytes())]);
    for (schedule, lines) in [("alltoall_bruck --out-of-place", &[18][..]), ("swap.xml", &[3, 6])] {
        let compile = |flags: &str| {
            let (status, text) = shell(
                folder.path(),
                &format!("msccl compile {schedule} --target azure -o a.xml {flags}"),
            );
            assert_eq!(status, 0, "{text}");
            text
        };
        let text = compile("");
        let shown = text.lines().filter_map(|it| it.split_once('│')?.0.trim().parse::<u32>().ok());
        assert_eq!(shown.collect::<Vec<_>>(), lines, "{text}");
        assert!(
            text.contains("from rank 0 to rank 1 on channel 0") && text.contains("--instances"),
            "{text}"
        );
        let end =
            |text: &str| text.split_once("stops at ")?.1.split(' ').next()?.parse::<u64>().ok();
        assert!(end(&compile("--instances 2")).unwrap_or(u64::MAX) > end(&text).unwrap());
    }
}

#[test]
fn fmt_check_prints_the_start_of_a_huge_diff() {
    let folder = tempfile::tempdir().unwrap();
    let lines: String = (0..100_000).map(|index| format!(" # {index}\n")).collect();
    std::fs::write(folder.path().join("long.msccl"), lines).unwrap();
    let (status, text) = shell(folder.path(), "msccl fmt --check long.msccl");
    assert_eq!((status, text.lines().count()), (1, 202));
    assert!(text.ends_with("... and 199803 more lines\nlong.msccl: not formatted\n"), "{text}");
}
