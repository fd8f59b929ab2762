//! The listing for snapshots.

use crate::{builtin, printed};
use msccl::{Emit, Form, Format, Schedule, Source};
use std::collections::HashMap;

fn listing(schedule: &Schedule, format: Format) -> String {
    schedule.emit(&Emit::new(format).form(Form::Written)).unwrap().text()
}

#[test]
fn a_symmetric_schedule_shows_one_rank() {
    let ring = builtin("allreduce_ring", 32);
    let (short, full) = (listing(&ring, Format::ShortListing), listing(&ring, Format::Listing));
    let (left_out, kept): (Vec<_>, Vec<_>) = short.lines().partition(|it| it.starts_with("like "));
    assert!(left_out.iter().all(|it| it.starts_with("like rank 0: 1..32; digest ")), "{short}");
    assert!(!left_out.is_empty() && kept.len() * 20 < full.lines().count(), "{short}");
    let mut full = full.lines();
    assert!(kept.iter().all(|line| full.any(|it| it == *line)), "{short}");
    assert_eq!(
        printed(&[], "compile allreduce_ring -D ranks=32 --emit short --form written"),
        short
    );
}

#[test]
fn ranks_with_other_work_are_shown_too() {
    let short = listing(&builtin("broadcast_ring", 8), Format::ShortListing);
    for part in ["\nrank 0: ", "\nrank 1: ", "\nlike rank 1: 2..7; ", "\nrank 7: "] {
        assert!(short.contains(part), "no {part:?} in {short}");
    }
}

#[test]
fn it_changes_with_any_change_in_the_ranks_that_it_leaves_out() {
    let text = "algorithm shift(order): custom { ranks 6; for k in 0..6 {
        let next = order[(k + 1) % 6]
        ensure output[next] == input[order[k]]; output[next] = input[order[k]] } }";
    let mut seen = HashMap::new();
    // Rank 0 keeps its neighbours, so only the digests can tell these apart.
    for order in ["2,3,4", "2,4,3", "3,2,4", "3,4,2", "4,2,3", "4,3,2"] {
        let argument: msccl::Argument = format!("0,1,{order},5").parse().unwrap();
        let schedule = Source::from_text("shift", text).define("order", argument).load().unwrap();
        let short = listing(&schedule, Format::ShortListing);
        assert!(short.contains("like rank 0: 1..6") && !short.contains("ensure r1."), "{short}");
        assert_eq!(seen.insert(short, order), None, "{order}");
    }
}
