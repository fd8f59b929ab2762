//! Each file in `diagnostics/` is a case. `# error: CODE` marks each line that a diagnostic must
//! point at, and a snapshot holds the text that the author reads.

use crate::shell;
use serde_json::Value;

#[test]
fn each_fault_is_reported_at_its_line() {
    insta::glob!("diagnostics/*.msccl", |path| {
        let (folder, name) = (path.parent().unwrap(), path.file_name().unwrap().to_str().unwrap());
        let source = std::fs::read_to_string(path).unwrap();
        let marked =
            |(line, text): (u64, &str)| Some((line, text.split_once("# error: ")?.1.into()));
        let marks: Vec<(u64, String)> = (1..).zip(source.lines()).filter_map(marked).collect();

        let (status, json) = shell(folder, &format!("msccl check --json {name} 2>/dev/null"));
        assert_eq!(status, 1, "{name}");
        let verdicts: Value = serde_json::from_str(&json).unwrap();
        let diagnostics = verdicts[0]["diagnostics"].as_array().unwrap();
        assert_eq!(diagnostics.len(), marks.len(), "{json}");
        for (diagnostic, (line, code)) in diagnostics.iter().zip(marks) {
            assert_eq!(diagnostic["code"], format!("msccl::{code}"), "{json}");
            let labels = diagnostic["labels"].as_array().unwrap();
            assert!(labels.iter().any(|it| it["file"] == name && it["line"] == line), "{json}");
        }

        let (_, text) = shell(folder, &format!("msccl check {name} >/dev/null"));
        let stem = name.trim_end_matches(".msccl");
        insta::with_settings!(
            {snapshot_path => "diagnostics", snapshot_suffix => "", prepend_module_to_snapshot => false},
            { insta::assert_snapshot!(stem, text) }
        );
    });
}
