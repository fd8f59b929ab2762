//! How far the predictions are from the timings, and what the model's choices lose.

use crate::timings::{Timing, by_call};
use msccl_compiler::Form;
use msccl_cost::Parameters;
use std::collections::BTreeSet;

/// A choice that takes longer than this many times the best is a miss.
const TOLERANCE: f64 = 1.1;

/// The median and the 90th percentile of the relative errors.
pub fn errors(timings: &[&Timing], predict: impl Fn(&Timing) -> f64) -> [f64; 2] {
    let mut errors: Vec<_> =
        timings.iter().map(|it| (predict(it) / it.time_us - 1.0).abs()).collect();
    errors.sort_by(f64::total_cmp);
    [50, 90].map(|share| errors.get(errors.len() * share / 100).copied().unwrap_or(f64::NAN))
}

/// What selection would run in one call, beside the fastest.
pub struct Choice<'a> {
    /// A timing of the chosen candidate, which is of another size if it has none for this call.
    chosen: &'a Timing,
    pub best: &'a Timing,
}

impl Choice<'_> {
    /// `msccl tune` stops timing a candidate that has fallen far behind.
    pub fn loss(&self) -> f64 {
        let timed = self.chosen.bytes == self.best.bytes;
        if timed { self.chosen.time_us / self.best.time_us } else { f64::INFINITY }
    }

    pub fn describe(&self, parameters: &Parameters) -> String {
        let (kind, ranks, bytes) = self.best.call();
        let [chosen, best] = [self.chosen, self.best].map(|it| {
            let (name, form) = (&it.subject.name, it.subject.variant.form());
            let predicted = it.estimated_us(parameters);
            format!("{name} {form} {} {:.1} us (predicted {predicted:.1})", it.protocol, it.time_us)
        });
        let line =
            format!("{kind:13} {ranks} ranks {bytes:10} bytes {:5.2}x {chosen}", self.loss());
        if self.loss() > TOLERANCE { format!("{line}; MISSED {best}") } else { line }
    }
}

/// Each way in which the candidates of a call may compete, with its choices.
pub fn contests<'a>(
    all: &'a [Timing],
    parameters: &Parameters,
) -> [(&'static str, Vec<Choice<'a>>); 3] {
    let among = |competes: &dyn Fn(&Timing) -> bool| choices(all, competes, parameters);
    let names: BTreeSet<_> = all.iter().map(|it| &it.subject.name).collect();
    let alone = names.into_iter().flat_map(|name| among(&|it| it.subject.name == *name));
    [
        ("Peers' buffers in reach", among(&|_| true)),
        ("Staged only", among(&|it| it.subject.variant.form() == Form::Staged)),
        ("Form and protocol for a given schedule", alone.collect()),
    ]
}

/// One for each call.
fn choices<'a>(
    all: &'a [Timing],
    competes: &dyn Fn(&Timing) -> bool,
    parameters: &Parameters,
) -> Vec<Choice<'a>> {
    let field: Vec<_> = all.iter().filter(|it| competes(it)).collect();
    let calls = by_call(&field);
    let choose = |rivals: &Vec<&'a Timing>| {
        let (kind, ranks, bytes) = rivals[0].call();
        let smallest = calls.iter().find(|it| (it[0].call().0, it[0].call().1) == (kind, ranks))?;
        let estimate = |it: &Timing| it.estimated_at(parameters, bytes);
        let candidates = rivals.iter().chain(smallest);
        Some(Choice {
            chosen: candidates.min_by(|a, b| estimate(a).total_cmp(&estimate(b)))?,
            best: rivals.iter().min_by(|a, b| a.time_us.total_cmp(&b.time_us))?,
        })
    };
    calls.iter().filter_map(choose).collect()
}

/// The figures for the manual, in Markdown.
pub fn summary(timings: &[Timing], parameters: &Parameters) -> String {
    let kinds: BTreeSet<_> = timings.iter().map(|it| it.call().0.name()).collect();
    let mut text = format!("The timings cover {}.\n\n", Vec::from_iter(kinds).join(", "));
    text += "| Error: median (90th percentile) | Timings | Simulator | Formula |\n";
    text += "|---|---|---|---|\n";
    for (name, member) in
        [("Fitted", Timing::trains as fn(&Timing) -> bool), ("Not fitted", |it| !it.trains())]
    {
        let group: Vec<_> = timings.iter().filter(|it| member(it)).collect();
        let [simulator, formula] = [Timing::simulated_us, Timing::estimated_us].map(|predict| {
            let [median, ninetieth] = errors(&group, |it| predict(it, parameters));
            format!("{:.1}% ({:.0}%)", 100.0 * median, 100.0 * ninetieth)
        });
        text += &format!("| {name} | {} | {simulator} | {formula} |\n", group.len());
    }
    text +=
        "\n| The default choice beside the fastest | Calls | Within 10% | Mean loss | Worst |\n";
    text += "|---|---|---|---|---|\n";
    for (name, choices) in contests(timings, parameters) {
        let losses: Vec<_> = choices.iter().map(Choice::loss).collect();
        let (calls, good) = (losses.len(), losses.iter().filter(|&&it| it <= TOLERANCE).count());
        let [mean, worst] =
            [losses.iter().sum::<f64>() / calls as f64, losses.into_iter().fold(1.0, f64::max)]
                .map(|loss| 100.0 * (loss - 1.0));
        text += &format!("| {name} | {calls} | {good} | {mean:.1}% | {worst:.0}% |\n");
    }
    text
}
