//! Runs the examples of the manual, from the top of a page to its end.
//!
//! A block that opens with `msccl NAME` is saved as that file, and must be formatted. It must pass
//! `msccl check` unless a command names it. In a `console` block, each `$` line must print the lines below it, where `...`
//! stands for any text. `python/tests/test_torch_manual.py` runs the pages that need PyTorch.

use crate::shell;

fn follow(page: &str) {
    let folder = tempfile::tempdir().unwrap();
    let mut commands = 0;
    for block in page.split("```").skip(1).step_by(2) {
        let (opening, body) = block.split_once('\n').unwrap();
        if let Some(name) = opening.strip_prefix("msccl") {
            std::fs::write(folder.path().join(name.trim()), body).unwrap();
            let (status, changes) = shell(folder.path(), &format!("msccl fmt --check {name}"));
            assert!(status == 0 || changes.contains("msccl::syntax"), "{changes}");
            let used = page.lines().any(|line| line.starts_with("$ ") && line.contains(name));
            if !used && body.contains("algorithm ") {
                let (status, text) = shell(folder.path(), &format!("msccl check {name}"));
                assert_eq!(status, 0, "{text}");
            }
        } else if opening == "console" {
            for exchange in format!("\n{body}").split("\n$ ").skip(1) {
                let (command, shown) = exchange.split_once('\n').unwrap_or((exchange, ""));
                let (status, printed) = shell(folder.path(), command);
                assert!(matches(&tidy(shown), &tidy(&printed)), "`{command}` printed\n{printed}");
                assert_eq!(status != 0, shown.contains(": rejected"), "`{command}` gave {status}");
                commands += 1;
            }
        }
    }
    assert!(commands > 0);
}

fn tidy(text: &str) -> String {
    text.trim().lines().map(str::trim_end).collect::<Vec<_>>().join("\n")
}

fn matches(pattern: &str, text: &str) -> bool {
    let Some((head, tail)) = pattern.split_once("...") else { return pattern == text };
    let Some(rest) = text.strip_prefix(head) else { return false };
    (0..=rest.len()).filter_map(|skipped| rest.get(skipped..)).any(|rest| matches(tail, rest))
}

#[test]
fn installing() {
    follow(include_str!("../../docs/install.md"));
}

#[test]
fn bringing_xml() {
    follow(include_str!("../../docs/xml.md"));
}

#[test]
fn tutorial() {
    follow(include_str!("../../docs/tutorial.md"));
}

#[test]
fn language_reference() {
    follow(include_str!("../../docs/language.md"));
}

#[test]
fn built_in_algorithms() {
    let page = include_str!("../../docs/algorithms.md");
    follow(page);
    for builtin in msccl_algorithms::Builtin::all() {
        assert!(page.contains(&format!("`{}`", builtin.name)), "{} is missing", builtin.name);
    }
}
