//! Selection, topologies and the simulator, and their commands.

mod best_choice;
mod cache;
mod clusters;
mod commands;
mod files;
mod invariance;
mod machines;
mod nccl_variables;
mod published;
mod scale;
mod selections;
mod simulator;
mod topologies;
mod tuning;

use msccl_algorithms::{LoadOptions, load};
use msccl_compiler::{CollectiveKind, Placement, Rank, Schedule};
use msccl_selection::{Candidate, Fabric, Reach, SelectError, Selector, Settings};
use tempfile::TempDir;

type Vars<'a> = [(&'a str, &'a str)];

fn selector_on(vars: &Vars<'_>, fabric: Fabric) -> Result<Selector, SelectError> {
    let lookup = |name: &str| vars.iter().find(|var| var.0 == name).map(|var| var.1.to_owned());
    Selector::new(&Settings::from_vars(lookup)?, fabric)
}

fn selector(vars: &Vars<'_>) -> Selector {
    selector_on(vars, Fabric::new(2)).unwrap_or_else(|error| panic!("{error}"))
}

fn refusal(vars: &Vars<'_>) -> String {
    selector_on(vars, Fabric::new(2)).expect_err("start-up should fail").to_string()
}

/// For an out-of-place call with root 0, in which the peers' buffers can be reached.
fn chosen(selector: &Selector, kind: CollectiveKind, bytes: u64) -> Candidate {
    let selection = selector.select(kind, Rank(0), Placement::OutOfPlace).unwrap();
    selection.candidates()[selection.choose(bytes, Reach::Expected).unwrap()].clone()
}

fn builtin(name: &str, ranks: usize, nodes: usize) -> Schedule {
    let options = LoadOptions { ranks: Some(ranks), nodes: Some(nodes), ..LoadOptions::default() };
    load(name, &options).unwrap().schedule
}

fn data(name: &str) -> String {
    format!("{}/tests/selection/data/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// An out-of-place all-reduce of two ranks, for sizes from `min` to `max`.
fn exchange(name: &str, min: u64, max: u64) -> String {
    let text = std::fs::read_to_string(data("exchange.xml")).unwrap();
    let range = format!(r#"minBytes="{min}" maxBytes="{max}""#);
    text.replace("exchange", name).replace(r#"minBytes="0" maxBytes="0""#, &range)
}

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Folder(TempDir::new().unwrap())
    }

    fn path(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    fn add(&self, name: &str, text: impl AsRef<[u8]>) -> String {
        let path = format!("{}/{name}", self.path());
        std::fs::write(&path, text).unwrap();
        path
    }
}

#[track_caller]
fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no `{part}` in:\n{text}");
    }
}

#[track_caller]
fn assert_near(found: f64, expected: f64, tolerance: f64, what: &str) {
    assert!((found / expected - 1.0).abs() <= tolerance, "{what}: {found}, not {expected}");
}
