//! The page in a real browser, with real mouse events.

mod chromium;

use crate::{msccl, printed};
use chromium::Tab;
use serde_json::{Value, json};
use std::path::Path;

/// The middle of the first step of the first lane.
const FIRST_BAR: &str = "{ const [frame] = paneFrames(), [bar] = frame.track.byLane[0]; \
    return [frame.x((bar.started + bar.ended) / 2), frame.y(0)]; }";
const MARKED_LINES: &str =
    "[...document.querySelectorAll('.marked .number')].map(it => +it.innerText)";
const LAST_OUTPUT: &str =
    "[byId('outputs').clientWidth - 11.5, byId('outputs').clientHeight - 11.5]";

/// How many pixels of the timeline have the colour of the variable `name`.
fn pixels(tab: &mut Tab, name: &str) -> u64 {
    let script = format!(
        "{{ const canvas = byId('timeline'), ink = parseInt(colour('{name}').trim().slice(1), 16); \
         const bytes = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data; \
         return new Uint32Array(bytes.buffer).filter((_, at) => bytes[4 * at + 3] == 255 && \
         (bytes[4 * at] << 16 | bytes[4 * at + 1] << 8 | bytes[4 * at + 2]) == ink).length; }}"
    );
    tab.ask(&script).as_u64().unwrap()
}

#[test]
#[ignore = "needs Chromium"]
fn a_click_shows_the_route_of_a_chunk_at_64_ranks() {
    let mut tab = Tab::open(&printed(Path::new("."), "view allreduce_ring -D ranks=64"));
    let whole = pixels(&mut tab, "reduce");
    tab.click("#outputs", LAST_OUTPUT);
    assert_eq!(tab.text("#detail-title"), "Route of output[63][63]");
    assert!(tab.text("#detail").starts_with("From input[0][63], input[1][63], "));
    // It leaves rank 63, is summed on the 63 others, and comes back in one more step.
    assert_eq!(tab.ask("document.querySelectorAll('#detail tr').length"), 65);
    assert_eq!(tab.ask(MARKED_LINES).as_array().unwrap().len(), 3);
    assert!((1..whole / 4).contains(&pixels(&mut tab, "reduce")), "other steps fade");

    tab.wheel("#timeline", FIRST_BAR);
    assert!(tab.ask("sight.time.span").as_f64().unwrap() < 1.0);
    tab.hover("#timeline", FIRST_BAR);
    assert!(tab.text("#tooltip").starts_with("rank 0 block 0 step 0"));
    tab.click("#timeline", FIRST_BAR);
    assert_eq!(tab.text("#detail-title"), "Rank 0 block 0 step 0");
    assert_eq!(tab.surprises, [] as [Value; 0]);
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
        assert!(pixels(&mut tab, "alarm") > 50, "{file} has no arrows");
        assert!(tab.ask(MARKED_LINES).as_array().unwrap().len() >= 2);
        assert_eq!(tab.surprises, [] as [Value; 0]);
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
        assert_eq!((found, &tab.surprises[..]), (json!([0, 0, 2]), &[][..]));
    }
}

#[test]
#[ignore = "needs Chromium"]
fn a_long_source_turns_to_the_line_at_fault() {
    let race = include_str!("../../diagnostics/cases/race-missing-wait.xml");
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("long.xml"), "<!-- -->\n".repeat(5000) + race).unwrap();
    let mut tab = Tab::open(&msccl(folder.path(), "view long.xml").stdout);
    assert_eq!(tab.ask(MARKED_LINES), json!([5005, 5008]));
    let top =
        tab.ask("document.querySelector('.marked').getBoundingClientRect().top / innerHeight");
    assert!((0.1..1.0).contains(&top.as_f64().unwrap()), "the line is in sight");
    assert!(tab.ask("document.querySelectorAll('.code').length").as_u64().unwrap() <= 600);
    assert_eq!(tab.surprises, [] as [Value; 0]);
}
