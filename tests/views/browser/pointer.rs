//! What the pointer picks, and what stays in sight.

use super::{FIRST_BAR, view};
use serde_json::json;

/// For each bar of the first lane, the point at its middle.
const MIDDLES: &str = "paneFrames().slice(0, 1).flatMap((frame) => frame.track.byLane[0].map((bar) => \
    ({ bar, offsetX: frame.x((bar.started + bar.ended) / 2), offsetY: frame.y(0) })))";

#[test]
#[ignore = "needs Chromium"]
fn a_thin_bar_is_picked_at_its_middle_and_stays_in_sight_in_a_zoom() {
    let mut tab = view("allreduce_ring --bytes 1G");
    let thinnest = "least(tracks[0].byLane[0], (it) => paneFrames()[0].x(it.ended) - paneFrames()[0].x(it.started))";
    assert!(tab.ask(thinnest).as_f64().unwrap() < 2.0);
    let missed = format!("{MIDDLES}.filter((point) => barAt(point)[1] !== point.bar).length");
    assert_eq!(tab.ask(&missed), 0);

    for step in 0..3 {
        tab.click(
            "#timeline",
            &format!("{{ const it = {MIDDLES}[{step}]; return [it.offsetX, it.offsetY]; }}"),
        );
        assert_eq!(tab.text("#detail-title"), format!("Rank 0 block 0 step {step}"));
    }
    (0..4).for_each(|_| tab.click_nth("#zoom-in", 0));
    let in_sight = "{ const [frame] = paneFrames(), bar = frame.track.tiles[0].get(selection.step); \
        return [sight.time.span, frame.first, frame.x(bar.started) >= frame.left - 1]; }";
    assert_eq!(tab.ask(in_sight), json!([1.0 / 16.0, 0, true]));
}

#[test]
#[ignore = "needs Chromium"]
fn the_largest_shares_come_first_and_what_is_cut_short_opens() {
    let mut tab = view("allreduce_allpairs --bytes 1K");
    let times = tab.texts("#detail td:nth-child(2)");
    let times: Vec<f64> =
        times.iter().map(|it| it.trim_end_matches(" µs").parse().unwrap()).collect();
    assert!(times.is_sorted_by(|a, b| a >= b), "{times:?}");
    assert_ne!(tab.texts("#detail td:last-child").last().unwrap(), "the launch");

    tab.click_nth(".code", 3);
    let (buttons, lines) = (tab.texts("#detail .more").len(), tab.text("#detail").lines().count());
    let hidden = tab.text("#detail .more");
    let hidden: usize = hidden.split(' ').nth(1).unwrap().parse().unwrap();
    tab.click_nth("#detail .more", 0);
    assert_eq!(tab.texts("#detail .more").len(), buttons - 1);
    assert_eq!(tab.text("#detail").lines().count(), lines + hidden - 1);
}

#[test]
#[ignore = "needs Chromium"]
fn in_one_column_the_wheel_scrolls_the_page_and_a_link_shows_its_line() {
    let mut tab = view("allreduce_ring");
    tab.resize(640, 800);
    tab.ask("byId('timeline').scrollIntoView()");
    let before = tab.ask("scrollY").as_f64().unwrap();
    tab.wheel("#timeline", FIRST_BAR);
    // The browser scrolls smoothly, over some frames.
    assert!((0..100).any(|_| tab.ask("scrollY").as_f64().unwrap() <= before - 119.0));
    assert_eq!(tab.ask("sight.time.span"), 1);

    tab.ask("byId('outputs').scrollIntoView()");
    assert!(!tab.sees("#source"));
    tab.click_nth("#detail button", 0);
    assert!(tab.sees(".code.marked"));
}
