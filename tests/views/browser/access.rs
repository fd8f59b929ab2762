//! Narrow windows, the keyboard, and dark mode.

use super::chromium::Tab;
use super::{MARKED_LINES, cell, view};
use serde_json::json;

#[test]
#[ignore = "needs Chromium"]
fn a_narrow_window_has_every_panel_and_shows_what_a_click_chose() {
    let mut tab = view("alltoall_two_step");
    for width in [640, 360] {
        tab.resize(width, 800);
        assert_eq!(tab.ask("document.documentElement.scrollWidth <= innerWidth"), true);
        for part in ["h1", "#source", "#fit", "#timeline", "#outputs", "#route-form", "#traffic"] {
            tab.ask(&format!(
                "document.querySelector('{part}').scrollIntoView({{block: 'nearest'}})"
            ));
            assert!(tab.sees(part), "{part} at {width}");
        }
        tab.click("#traffic", &cell("traffic", [0, 8], [16, 16]));
        assert!(tab.text("#detail-title").contains("from rank 0 to rank 8"));
        assert!(tab.sees("#detail td") && tab.sees("#traffic"), "{width}");
        tab.press("Escape");
    }
}

fn tab_to(tab: &mut Tab, selector: &str) {
    let has_arrived = |tab: &mut Tab| {
        tab.press("Tab");
        tab.ask(&format!("document.activeElement.matches('{selector}')")) == true
    };
    assert!((0..12).any(|_| has_arrived(tab)), "Tab never reaches {selector}");
    assert_eq!(tab.ask("getComputedStyle(document.activeElement).outlineStyle"), "solid");
}

#[test]
#[ignore = "needs Chromium"]
fn the_keyboard_alone_reaches_everything() {
    let mut tab = view("allreduce_ring --form staged");
    for (panel, keys, title) in [
        ("#source", "End ArrowUp ArrowUp", "Line 8"),
        ("#timeline", "Escape ArrowRight ArrowRight ArrowDown + +", "Rank 1 block 0 step 1"),
        ("#traffic", "ArrowDown ArrowDown ArrowRight", "from rank 1 to rank 2"),
        ("#outputs", "ArrowDown ArrowDown ArrowRight", "Route of output[1][1]"),
        ("#route-rank", "5 Enter", "Route of output[5][1]"),
        ("#detail td button", "Enter", "Rank 1 block 0 step 0"),
    ] {
        tab_to(&mut tab, panel);
        tab.press(keys);
        let shown = tab.text("#detail-title");
        assert!(shown.contains(title), "{panel}: {shown}");
    }
    assert_eq!(tab.ask(MARKED_LINES), json!([6]));
    assert_eq!(tab.ask("[sight.time.span, document.activeElement.id]"), json!([0.25, "detail"]));
    tab.press("Escape");
    assert_eq!(tab.text("#detail-title"), "Where the predicted time goes");
}

#[test]
#[ignore = "needs Chromium"]
fn legends_are_true_and_text_is_legible_in_both_schemes() {
    let mut tab = view("alltoall_two_step -D nodes=4 -D gpus=8 --bytes 32M");
    assert_eq!(tab.texts("#traffic-scale > span"), ["4 MiB", "8 MiB"]);
    let channels = "(text => text.match(/[\\d.]+/g).slice(0, 3).map(Number))";
    for (scheme, is_dark) in [("light", false), ("dark", true)] {
        tab.prefer(scheme);
        for (index, place) in [[1, 2], [1, 9]].into_iter().enumerate() {
            let point = cell("traffic", place, [32, 32]);
            let apart = tab.ask(&format!(
                "{{ const style = getComputedStyle(document.querySelectorAll('#traffic-scale .swatch')[{index}]); \
                 const legend = [...{channels}(style.backgroundColor), 255 * style.opacity]; \
                 const painted = byId('traffic').getContext('2d').getImageData(...{point}, 1, 1).data; \
                 return Math.max(...legend.map((it, at) => Math.abs(it - painted[at]))); }}"
            ));
            assert!(apart.as_f64().unwrap() < 3.0, "{scheme} {place:?}: {apart}");
        }
        // Relative luminance and the least contrast for text, as WCAG defines them.
        let mut luminance = |selector: &str, property: &str| {
            let style = format!("getComputedStyle(document.querySelector('{selector}'))");
            let rgb: [f64; 3] =
                serde_json::from_value(tab.ask(&format!("{channels}({style}.{property})")))
                    .unwrap();
            let [red, green, blue] = rgb.map(|it| ((it / 255.0 + 0.055) / 1.055).powf(2.4));
            0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05
        };
        let panel = luminance("section", "backgroundColor");
        assert_eq!(panel < 0.2, is_dark);
        for selector in [".code .text", ".code .number", ".aside", "#detail .link"] {
            let ink = luminance(selector, "color");
            assert!(ink.max(panel) / ink.min(panel) >= 4.5, "{scheme} {selector}");
        }
    }
}
