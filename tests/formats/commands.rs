//! `msccl check` and `msccl compile`, as a user runs them.

use crate::{case, case_text, msccl};
use serde_json::{Value, json};
use std::fs;
use std::path::Path;

#[test]
fn check_reports_every_file_and_exits_with_the_worst() {
    let check = |files: &[&str]| msccl(Path::new(&case("")), &[&["check"], files].concat());
    let (good, bad) = ("plans/ring.xml", "reader/syntax-octal.xml");
    assert_eq!(check(&[good]).status, 0);
    assert_eq!(check(&[bad, good]).status, 1);
    let all = check(&["absent.xml", bad, good, "plans/gather.xml"]);
    assert_eq!(all.status, 2);
    crate::assert_snapshot("verdicts", &all.stdout);
    for usage in [[good, "-D", "ranks=2"], [good, "--root", "1"], [good, "--protocol", "fast"]] {
        assert_eq!(check(&usage).status, 2, "{usage:?}");
    }
}

#[test]
fn check_gives_json() {
    let args = ["check", "--json", "plans/broadcast.xml", "reader/shape-zero-count.xml"];
    let run = msccl(Path::new(&case("")), &args);
    let [good, bad]: [Value; 2] = serde_json::from_str(&run.stdout).unwrap();
    assert_eq!((&good["ok"], &good["root"], run.status), (&json!(true), &json!(1), 1));
    assert_eq!(bad["ok"], false);
    assert_eq!(bad["diagnostics"][0]["code"], "msccl::shape");
    assert_eq!(bad["diagnostics"][0]["labels"][0]["line"], 4);
}

#[test]
fn a_file_of_one_long_line_gets_a_short_report() {
    let folder = tempfile::tempdir().unwrap();
    let text = case_text("plans/ring.xml").replace('\n', &"<!-- é -->".repeat(1000));
    fs::write(folder.path().join("long.xml"), text.replacen("send=\"1\"", "send=\"-1\"", 1))
        .unwrap();
    let run = msccl(folder.path(), &["check", "long.xml"]);
    assert!(
        run.stderr.contains("`send` is -1") && run.stderr.contains("`s` sends"),
        "{}",
        run.stderr
    );
    assert!(run.stderr.len() < 5000);
}

#[test]
fn check_flag_compares_with_the_stored_plan() {
    let folder = tempfile::tempdir().unwrap();
    let (ring, stored) = (case("plans/ring.xml"), folder.path().join("ring.plan"));
    let compile = |more: &[&str]| {
        msccl(folder.path(), &[&["compile", &ring, "-o", "ring.plan"], more].concat())
    };
    assert_eq!(compile(&["--check"]).status, 2);
    assert_eq!(compile(&[]).status, 0);
    let on_windows = fs::read_to_string(&stored).unwrap().replace('\n', "\r\n");
    fs::write(&stored, &on_windows).unwrap();
    assert_eq!(compile(&["--check"]).status, 0);

    let changed = compile(&["--check", "--protocol", "LL"]);
    assert_eq!(changed.status, 1);
    assert!(changed.stdout.contains("\n-protocol Simple\n+protocol LL\n"), "{}", changed.stdout);
    assert_eq!(fs::read_to_string(&stored).unwrap(), on_windows);
}

#[test]
fn a_failed_compile_leaves_the_output_alone() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("out.xml"), "before").unwrap();
    for source in ["reader/syntax-octal.xml", "plans/version-1.json"] {
        assert_eq!(msccl(folder.path(), &["compile", &case(source), "-o", "out.xml"]).status, 1);
    }
    assert_eq!(fs::read_to_string(folder.path().join("out.xml")).unwrap(), "before");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn the_extension_picks_a_format_that_loads_again() {
    let folder = tempfile::tempdir().unwrap();
    for (name, start) in [("a.json", "{"), ("a.xml", "<algo"), ("a.plan", "plan")] {
        let args =
            ["compile", &case("plans/ring.xml"), "--in-place", "--instances", "2", "-o", name];
        assert_eq!(msccl(folder.path(), &args).status, 0);
        assert!(fs::read_to_string(folder.path().join(name)).unwrap().starts_with(start));
    }
    let listing = fs::read_to_string(folder.path().join("a.plan")).unwrap();
    assert!(listing.contains("program in-place: blocks 6,"), "{listing}");
    for name in ["a.json", "a.xml"] {
        assert_eq!(msccl(folder.path(), &["compile", name]).stdout, listing);
    }
    assert!(msccl(folder.path(), &["check", "a.plan"]).stderr.contains("--emit json"));
}
