//! Which line costs the time, and which steps stem from it.

use super::chromium::Tab;
use super::{FIRST_BAR, view};
use crate::printed;
use serde_json::Value;
use std::path::Path;

#[test]
#[ignore = "needs Chromium"]
fn each_line_shows_the_share_that_simulate_prints() {
    let report = printed(Path::new("."), "simulate allreduce_ring --topology dgx-h100 --bytes 1M");
    let share = |line| {
        let row = report.lines().find(|it| it.contains(&format!("allreduce_ring:{line} ")));
        row.map_or("", |it| it.split_whitespace().nth(1).unwrap())
    };
    let shares: Vec<_> = (1..=10).map(share).collect();
    assert_eq!(shares.iter().filter(|it| it.ends_with('%')).count(), 3, "{report}");
    let mut tab = view("allreduce_ring");
    assert_eq!(tab.texts(".code .share"), shares);
    assert!(tab.text("#detail").contains("the launch"));
}

#[test]
#[ignore = "needs Chromium"]
fn the_network_send_has_every_ranks_steps_and_most_of_the_time() {
    for (form, steps) in [("staged", 64), ("direct", 32)] {
        let mut tab =
            view(&format!("alltoall_two_step -D nodes=4 -D gpus=8 --bytes 32M --form {form}"));
        tab.click_nth("#detail button", 0);
        assert!(tab.text(".marked").ends_with("arrived = gathered"));
        let summary = tab.text("#detail p");
        assert!(summary.contains(&format!("Sent by {steps} steps on 32 ranks.")), "{summary}");
        let share: u32 = tab.text(".marked .share").trim_end_matches('%').parse().unwrap();
        assert!(share > 75, "{form}: {share}");
    }
}

#[test]
#[ignore = "needs Chromium"]
fn every_line_that_does_work_has_its_steps() {
    for (schedule, marks) in [
        ("allgather_ring", &["output[r][r] =", "pass_along(input", "places[k] ="][..]),
        ("alltoall_bruck", &["= held(", "= outbox"]),
        ("tests/formats/plans/ring.xml --form direct", &["<step"]),
    ] {
        let mut tab = view(schedule);
        let lines = tab.texts(".code .text");
        let works =
            |line: &str| marks.iter().any(|it| line.contains(it)) && !line.contains("\"nop\"");
        assert!(lines.iter().filter(|it| works(it)).count() >= 3);
        for (index, line) in lines.iter().enumerate() {
            tab.click_nth(".code", index);
            assert_eq!(!tab.texts("#detail tr").is_empty(), works(line), "{line}");
        }
    }
}

#[test]
#[ignore = "needs Chromium"]
fn a_step_is_measured_and_predicted_over_the_same_tiles() {
    let folder = tempfile::tempdir().unwrap();
    let schedule = "allreduce_ring -D ranks=2";
    printed(
        folder.path(),
        &format!("run {schedule} --backend cpu --form staged --bytes 2M --trace t.json"),
    );
    let trace: Value =
        serde_json::from_slice(&std::fs::read(folder.path().join("t.json")).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap().iter();
    let first_steps = events
        .filter(|it| it["cat"] == "step" && it["args"]["rank"] == 0 && it["args"]["step"] == 0);
    let works: Vec<_> = first_steps.map(|it| it["dur"].as_f64().unwrap()).collect();
    assert!((2..=64).contains(&works.len()), "{} tiles", works.len());

    let mut tab = Tab::open(&printed(
        folder.path(),
        &format!("view {schedule} --trace t.json --topology dgx-h100"),
    ));
    assert_eq!(
        tab.ask("tracks.map(it => it.tiles.length)"),
        serde_json::json!([works.len(), works.len()])
    );
    tab.hover("#timeline", FIRST_BAR);
    let tooltip = tab.text("#tooltip");
    assert!(
        tooltip.contains("\npredicted: waits") && tooltip.contains("\nmeasured: waits"),
        "{tooltip}"
    );
    tab.click("#timeline", FIRST_BAR);
    let cells = tab.texts("#detail > table:first-child :is(th, td)");
    assert_eq!([&cells[1], &cells[2], &cells[8]], ["predicted", "measured", "works"]);
    let measured: f64 = cells[10].trim_end_matches(" µs").parse().unwrap();
    assert!((measured - works.iter().sum::<f64>()).abs() < 0.1, "{cells:?}");
    assert_eq!(cells[11], format!("over {} tiles", works.len()));
}
