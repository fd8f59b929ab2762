//! Names the files of other tools, so that a refusal can say what it was given, and cleans what they print.

use serde::de::IgnoredAny;
use std::collections::BTreeMap;

/// What a JSON text is, if another tool's format has its keys.
pub fn foreign_json(text: &str) -> Option<&'static str> {
    let keys: BTreeMap<String, IgnoredAny> = serde_json::from_str(text).ok()?;
    let has = |wanted: &[&str]| wanted.iter().all(|&key| keys.contains_key(key));
    // msccl-tools was called SCCL at first.
    let of_msccl_tools = has(&["msccl_type"]) || has(&["sccl_type"]);
    Some(if of_msccl_tools && has(&["links"]) {
        "a topology of msccl-tools"
    } else if of_msccl_tools {
        "an algorithm of msccl-tools (.msccl.json), which its `msccl ncclize` turns into XML"
    } else if has(&["gpus", "protocol"]) {
        "an MSCCL++ execution plan"
    } else if has(&["gpus_per_node", "alpha"]) {
        "a TACCL topology"
    } else if has(&["intranode_sketch"]) {
        "a TACCL sketch"
    } else {
        return None;
    })
}

/// Text from a terminal or a web page, without colour codes and with plain spaces.
pub fn without_styling(text: &str) -> String {
    let mut pieces = text.split('\x1b');
    let first = pieces.next().into_iter();
    let after_codes = pieces.map(|it| it.split_once(char::is_alphabetic).map_or("", |it| it.1));
    first.chain(after_codes).collect::<String>().replace('\u{a0}', " ")
}

/// What a text is that is neither our TOML nor XML, if that can be told.
pub(crate) fn not_a_topology(text: &str) -> Option<&'static str> {
    // What is pasted from a terminal may start with a prompt.
    let is_heading = |line: &str| {
        !line.starts_with('#') && line.contains("GPU0") && line.contains("CPU Affinity")
    };
    if text.starts_with('{') {
        foreign_json(text).or(Some("JSON"))
    } else if text.lines().any(is_heading) {
        Some("the heading of a matrix without its row for GPU0")
    } else {
        None
    }
}
