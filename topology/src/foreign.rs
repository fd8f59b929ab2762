//! Names the files of other tools, so that a refusal can say what it was given.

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
