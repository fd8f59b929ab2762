//! The page in a real browser, with real mouse and key events.

mod access;
mod chromium;
mod lines;
mod pointer;
mod traffic;

use crate::{msccl, printed};
use chromium::Tab;
use serde_json::json;
use std::path::Path;

/// The middle of the first step of the first lane.
const FIRST_BAR: &str = "{ const [frame] = paneFrames(), [bar] = frame.track.byLane[0]; \
    return [frame.x((bar.started + bar.ended) / 2), frame.y(0)]; }";
const MARKED_LINES: &str =
    "[...document.querySelectorAll('.marked .number')].map(it => +it.innerText)";
const LAST_OUTPUT: &str =
    "[byId('outputs').clientWidth - 11.5, byId('outputs').clientHeight - 11.5]";

fn view(arguments: &str) -> Tab {
    Tab::open(&printed(Path::new(env!("CARGO_MANIFEST_DIR")), &format!("view {arguments}")))
}

/// The middle of a cell of a grid of this many rows and columns.
fn cell(grid: &str, [row, column]: [usize; 2], [rows, columns]: [usize; 2]) -> String {
    format!(
        "[GRID_LEFT + (byId('{grid}').clientWidth - GRID_LEFT - GRID_MARGIN) * {column}.5 / {columns}, \
         GRID_TOP + (byId('{grid}').clientHeight - GRID_TOP - GRID_MARGIN) * {row}.5 / {rows}]"
    )
}

/// How many pixels of a canvas have the colour of the variable `name`.
fn pixels(tab: &mut Tab, canvas: &str, name: &str) -> u64 {
    let script = format!(
        "{{ const canvas = byId('{canvas}'), ink = parseInt(colour('{name}').trim().slice(1), 16); \
         const bytes = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data; \
         return new Uint32Array(bytes.buffer).filter((_, at) => bytes[4 * at + 3] == 255 && \
         (bytes[4 * at] << 16 | bytes[4 * at + 1] << 8 | bytes[4 * at + 2]) == ink).length; }}"
    );
    tab.ask(&script).as_u64().unwrap()
}

#[test]
#[ignore = "needs Chromium"]
fn a_click_shows_the_route_of_a_chunk_at_64_ranks() {
    let mut tab = view("allreduce_ring -D ranks=64 --topology dgx-h100:8");
    let whole = pixels(&mut tab, "timeline", "reduce");
    tab.click("#outputs", LAST_OUTPUT);
    assert_eq!(tab.text("#detail-title"), "Route of output[63][63]");
    assert!(tab.text("#detail").starts_with("From input[0][63], input[1][63], "));
    // It leaves rank 63, is summed on the 63 others, and comes back in one more step.
    assert_eq!(tab.texts("#detail p > button:only-child"), ["Show more: 25 are left out"]);
    tab.click_nth("#detail p > button:only-child", 0);
    assert_eq!(tab.texts("#detail tr").len(), 65);
    assert_eq!(tab.ask(MARKED_LINES).as_array().unwrap().len(), 3);
    assert!((1..whole / 4).contains(&pixels(&mut tab, "timeline", "reduce")), "other steps fade");

    tab.wheel("#timeline", FIRST_BAR);
    assert!(tab.ask("sight.time.span").as_f64().unwrap() < 1.0);
    tab.hover("#timeline", FIRST_BAR);
    assert!(tab.text("#tooltip").starts_with("rank 0 block 0 step 0"));
    tab.click("#timeline", FIRST_BAR);
    assert_eq!(tab.text("#detail-title"), "Rank 0 block 0 step 0");
}

#[test]
#[ignore = "needs Chromium"]
fn a_rejected_schedule_shows_its_steps_at_fault() {
    let cases = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/diagnostics/cases");
    for (file, code) in
        [("deadlock-receive-first.xml", "deadlock"), ("race-missing-wait.xml", "race")]
    {
        let mut tab = Tab::open(&msccl(&cases, &format!("view {file}")).stdout);
        assert!(tab.text(".fault.chosen").starts_with(&format!("msccl::{code}")));
        assert!(pixels(&mut tab, "timeline", "alarm") > 50, "{file} has no arrows");
        assert!(tab.ask(MARKED_LINES).as_array().unwrap().len() >= 2);
    }
}

#[test]
#[ignore = "needs Chromium"]
fn names_from_the_schedule_stay_text() {
    let name =
        "</script></style><!--<script>window.hit=1</script><img src=x onerror=window.hit=1>&amp;";
    let escaped = name.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let ring = include_str!("../../formats/plans/ring.xml");
    let comment = "<!-- </script><img src=x onerror=window.hit=1> -->";
    let good =
        format!("{comment}\n{}", ring.replacen("name=\"ring\"", &format!("name=\"{escaped}\""), 1));
    let bad = good.replacen("type=\"s\"", &format!("type=\"{escaped}\""), 1);
    let (folder, file) = (tempfile::tempdir().unwrap(), "<img>.xml");
    for (text, heading) in [(good, name), (bad, file)] {
        std::fs::write(folder.path().join(file), text).unwrap();
        let mut tab = Tab::open(&msccl(folder.path(), &format!("view {file}")).stdout);
        assert_eq!([tab.text("h1"), tab.text("#source-name")], [heading, file]);
        assert!(tab.text("#source").contains(comment));
        if heading == name {
            tab.click("#outputs", LAST_OUTPUT);
            assert!(tab.text("#detail").contains("Through <img>.xml:"));
        } else {
            assert!(tab.text(".fault").contains("&lt;/script&gt;"));
        }
        let found = tab.ask("[window.hit ?? 0, document.images.length, document.scripts.length]");
        assert_eq!(found, json!([0, 0, 2]));
    }
}

#[test]
#[ignore = "needs Chromium"]
fn each_step_of_a_cycle_links_to_its_line_and_stays_marked() {
    let ring = include_str!("../../diagnostics/cases/deadlock-long-ring.xml");
    let long = ring.replace("</gpu>\n", &format!("</gpu>\n{}", "<!-- -->\n".repeat(200)));
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("long.xml"), &long).unwrap();
    let mut tab = Tab::open(&msccl(folder.path(), "view long.xml").stdout);
    let mut lines: Vec<_> =
        (1..).zip(long.lines()).filter(|it| it.1.contains("<step")).map(|it| it.0).collect();
    // Each rank waits for the one before it.
    lines[1..].reverse();
    let links: Vec<_> = lines.iter().map(|line: &usize| format!("line {line}")).collect();
    for (index, line) in lines.iter().enumerate() {
        assert_eq!(tab.texts("#detail button"), links);
        tab.click_nth("#detail button", index);
        assert_eq!(tab.ask(MARKED_LINES), json!([line]));
        assert!(tab.sees(".marked.faulty"), "line {line}");
    }
    assert!(tab.text("#source-name").ends_with("(600 of 2053 lines)"));

    tab.click("#timeline", FIRST_BAR);
    assert_eq!(tab.text("#detail-title"), "Rank 0 block 0 step 0");
    assert!(pixels(&mut tab, "timeline", "alarm") > 200);
    tab.press("Escape");
    assert_eq!(tab.texts("#detail button"), links);
    assert!(pixels(&mut tab, "timeline", "alarm") > 200 && tab.sees(".faulty"));
}

#[test]
#[ignore = "needs Chromium"]
fn what_is_left_out_is_said() {
    let mut tab = view("alltoall_direct -D ranks=128");
    assert!(
        tab.sees("#timeline-note") && tab.text("#timeline-note").starts_with("Messages are hidden")
    );
    tab.click_nth(".code", 2);
    let detail = tab.text("#detail");
    assert!(detail.contains("… 125 more") && detail.contains("216 are left out"), "{detail}");
    assert!(detail.lines().count() < 400);
    (0..3).for_each(|_| tab.click_nth("#zoom-in", 0));
    assert_eq!(tab.text("#timeline-note"), "");

    let folder = tempfile::tempdir().unwrap();
    let source = format!(
        "#{}\nalgorithm a(ranks = 1): allgather {{ output[0] = input[0] }}",
        "é".repeat(499)
    );
    std::fs::write(folder.path().join("a.msccl"), source).unwrap();
    let mut tab = Tab::open(&printed(folder.path(), "view a.msccl"));
    assert!(tab.text(".code").ends_with("éé … 100 more characters cut"));
}

#[test]
#[ignore = "needs Chromium"]
fn the_route_form_refuses_a_chunk_that_does_not_exist() {
    let mut tab = view("allreduce_ring");
    for (rank, chunk, expected) in [
        ("99", "0", "There is no rank 99: they go from 0 to 7."),
        ("1", "-1", "There is no chunk -1: they go from 0 to 7."),
        ("1.5", "0", "There is no rank 1.5"),
        ("", "0", "There is no such rank"),
        ("2", "3", "From input[0][3]"),
    ] {
        tab.ask(&format!(
            "[byId('route-rank').value, byId('route-chunk').value] = ['{rank}', '{chunk}']"
        ));
        tab.click_nth("#route-form button", 0);
        assert!(tab.text("#detail").starts_with(expected), "{}", tab.text("#detail"));
    }
}
