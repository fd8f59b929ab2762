//! Fits the cost model to the timings of `msccl tune --measurements`, for ranks that share one H100.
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

const PARAMETERS: &str = "topology/src/devices/h100.toml";
const TIMINGS: &str = "benches/h100-candidates.csv";
const MANUAL: &str = "docs/simulation.md";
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
    let timings = timings::parse(&text)?;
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
    if mode == Some("--store") { store(&text, &parameters, &summary) } else { Ok(()) }
}

fn store(timings: &str, parameters: &Parameters, summary: &str) -> Result<(), Box<dyn Error>> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let manual = fs::read_to_string(root.join(MANUAL))?;
    let [before, _, after] = manual.split(MARK).collect::<Vec<_>>()[..] else {
        return Err(format!("{MANUAL} must have two lines `{}`", MARK.trim()).into());
    };
    fs::write(root.join(MANUAL), format!("{before}{MARK}{summary}\n{MARK}{after}"))?;
    fs::write(root.join(PARAMETERS), to_toml(parameters))?;
    Ok(fs::write(root.join(TIMINGS), timings)?)
}

fn to_toml(parameters: &Parameters) -> String {
    let fields = serde_json::to_value(parameters).expect("numbers are JSON");
    let fields = fields.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    let lines: String = fields.map(|(name, value)| format!("{name} = {value}\n")).collect();
    format!("# Fitted to {TIMINGS}; see {MANUAL}.\n{}", lines.replace(',', ", "))
}

#[test]
fn the_model_meets_its_target_on_the_stored_timings() {
    use timings::Timing;
    let timings = timings::parse(include_str!("../../../benches/h100-candidates.csv")).unwrap();
    let parameters = timings[0].subject.topology.parameters;
    let unseen: Vec<_> = timings.iter().filter(|it| it.is_unseen()).collect();
    assert!(unseen.len() > 50);
    for predict in [Timing::simulated_us, Timing::estimated_us] {
        assert!(judge::errors(&unseen, |it| predict(it, &parameters))[0] <= 0.25);
    }
}

#[test]
fn the_default_is_near_the_fastest_on_the_stored_timings() {
    let timings = timings::parse(include_str!("../../../benches/h100-candidates.csv")).unwrap();
    let parameters = timings[0].subject.topology.parameters;
    let [(_, in_reach), (_, staged), _] = judge::contests(&timings, &parameters);
    assert!(in_reach.len() > 300);
    for choice in in_reach.iter().chain(&staged) {
        let allowed = if choice.best.call().0.is_rooted() { 1.3 } else { 1.1 };
        assert!(choice.loss() <= allowed, "{}", choice.describe(&parameters));
    }
}
