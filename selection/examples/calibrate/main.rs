//! Fits the cost model to the timings of `msccl tune --measurements`, for ranks that share one H100 or H200.
//!
//! `calibrate TIMINGS.csv` judges the parameters that are compiled in. `--fit` fits new ones first,
//! and `--store` also puts them, the timings and the figures into the repository.

mod fit;
mod judge;
mod timings;

use msccl_cost::Parameters;
use std::error::Error;
use std::fs;
use std::path::Path;
use timings::Card;

const PARAMETERS: &str = "topology/src/devices/h100.toml";
const MANUAL: &str = "docs/internals/simulation.md";
/// On a line before and after the manual's figures.
const MARK: &str = "<!-- calibrate -->\n";

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (input, mode) = match &arguments[..] {
        [input] => (input, None),
        [input, mode] if mode == "--fit" || mode == "--store" => (input, Some(&**mode)),
        _ => return Err("usage: calibrate TIMINGS.csv [--fit | --store]".into()),
    };
    let text = msccl_algorithms::read_text(input)?;
    let name = Path::new(input).file_name().unwrap_or_default().to_string_lossy();
    let timings = timings::parse(&text, Card::of_file(&name)?)?;
    let mut parameters = timings[0].subject.topology.parameters;
    if mode.is_some() {
        let training: Vec<_> = timings.iter().filter(|it| it.trains()).collect();
        parameters = fit::fit(parameters, &training);
    }
    for (title, choices) in judge::contests(&timings, &parameters) {
        for choice in choices {
            println!("{title}: {}", choice.describe(&parameters));
        }
    }
    let summary = judge::summary(&timings, &parameters);
    print!("\n{}\n{summary}", to_toml(&parameters));
    if mode == Some("--store") { store((&name, &text), &parameters, &summary) } else { Ok(()) }
}

fn store(
    (name, timings): (&str, &str),
    parameters: &Parameters,
    summary: &str,
) -> Result<(), Box<dyn Error>> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let manual = fs::read_to_string(root.join(MANUAL))?;
    let [before, _, after] = manual.split(MARK).collect::<Vec<_>>()[..] else {
        return Err(format!("{MANUAL} must have two lines `{}`", MARK.trim()).into());
    };
    fs::write(root.join(MANUAL), format!("{before}{MARK}{summary}\n{MARK}{after}"))?;
    fs::write(root.join(PARAMETERS), to_toml(parameters))?;
    Ok(fs::write(root.join("benches").join(name), timings)?)
}

fn to_toml(parameters: &Parameters) -> String {
    let fields = serde_json::to_value(parameters).expect("numbers are JSON");
    let fields = fields.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    let lines: String = fields.map(|(name, value)| format!("{name} = {value}\n")).collect();
    format!("# Fitted to timings; see {MANUAL}.\n{}", lines.replace(',', ", "))
}

#[cfg(test)]
fn stored_timings() -> Vec<timings::Timing> {
    let text = include_str!("../../../benches/h200-candidates.csv");
    timings::parse(text, Card::of_file("h200-candidates.csv").unwrap()).unwrap()
}

#[test]
fn the_model_meets_its_target_on_the_stored_timings() {
    use timings::Timing;
    let timings = stored_timings();
    let parameters = timings[0].subject.topology.parameters;
    let unseen: Vec<_> = timings.iter().filter(|it| !it.trains()).collect();
    assert!(unseen.len() > 50);
    for predict in [Timing::simulated_us, Timing::estimated_us] {
        assert!(judge::errors(&unseen, |it| predict(it, &parameters))[0] <= 0.25);
    }
}

#[test]
fn the_default_is_near_the_fastest_on_the_stored_timings() {
    let timings = stored_timings();
    let parameters = timings[0].subject.topology.parameters;
    let [(_, in_reach), (_, staged), _] = judge::contests(&timings, &parameters);
    assert!(in_reach.len() > 300);
    for choice in in_reach.iter().chain(&staged) {
        let allowed = if choice.best.call().0.is_rooted() { 1.35 } else { 1.15 };
        assert!(choice.loss() <= allowed, "{}", choice.describe(&parameters));
    }
}
