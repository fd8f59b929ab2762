//! Chooses among the simulated drafts and built-ins, and joins the sizes that have one winner.

use crate::builtins::{evaluate, link_us_per_byte};
use crate::contenders::{Contender, time_builtins, time_drafts};
use crate::effort::is_past;
use crate::predict::selector;
use crate::{Error, Prediction, Request, Source};
use msccl_compiler::{Form, SizeRange};
use msccl_selection::Selector;

/// The simulator's error is larger than this, while the links' load is a fact. So a call that its
/// links bound takes the best throughput that is predicted within this factor of the fastest.
const THROUGHPUT_MARGIN: f64 = 1.1;
/// A stretch of sizes goes on while its schedule is within this factor of the fastest.
const STRETCH_MARGIN: f64 = 1.03;
/// How often the gap between two stretches is halved to find where they meet.
const BISECTIONS: usize = 3;

/// The schedule for one stretch of sizes.
#[derive(Clone, Debug)]
pub struct Choice {
    pub source: Source,
    /// Unbounded if only one size was asked for.
    pub sizes: SizeRange,
    /// The built-in that it is, if none of the drafts was faster.
    pub builtin: Option<String>,
    /// These mean what they do in a [`Draft`](crate::Draft).
    pub chunks: usize,
    pub hops: usize,
    pub link_us_per_byte: f64,
    /// One for each size that was asked for and is in the stretch.
    pub calls: Vec<Call>,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub bytes: u64,
    pub prediction: Prediction,
    /// The name and time of the fastest built-in, whether or not it keeps to the request's limits.
    pub best_builtin: Option<(String, f64)>,
}

/// The fastest schedules for `sizes`, which are in bytes of a rank's larger buffer and ascend. Each
/// has been proved for the request's placement.
pub fn synthesise(request: &Request<'_>, sizes: &[u64]) -> Result<Vec<Choice>, Error> {
    request.check()?;
    let selector = &selector(request.topology)?;
    // The built-ins do not depend on the search, so they are timed beside it.
    let (mut drafted, builtins) = std::thread::scope(|scope| {
        let builtins = scope.spawn(|| time_builtins(request, selector, sizes));
        let drafted = time_drafts(request, selector, sizes);
        (request.progress)("simulating the built-ins");
        let builtins = builtins.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        Ok::<_, Error>((drafted?, builtins?))
    })?;
    drafted.extend(builtins);
    let mut standings = Standings { request, selector, contenders: drafted };

    let mut choices: Vec<(usize, Choice)> = Vec::new();
    for &bytes in sizes {
        let winner = standings.winner(bytes, choices.last().map(|it| it.0))?;
        let call = standings.call(winner, bytes)?;
        let mut min = if sizes.len() == 1 { 0 } else { bytes };
        match choices.last_mut() {
            Some((last, choice)) if *last == winner => {
                choice.calls.push(call);
                continue;
            }
            Some((last, choice)) => {
                let below = choice.calls[choice.calls.len() - 1].bytes;
                min = standings.crossover([*last, winner], below, bytes)?;
                choice.sizes.max = Some(min - 1);
            }
            None => {}
        }
        let sizes = SizeRange { min, max: sizes[1..].last().copied() };
        choices.push((
            winner,
            Choice { sizes, calls: vec![call], ..standings.contenders[winner].choice.clone() },
        ));
    }
    Ok(choices.into_iter().map(|(_, choice)| finished(with_protocol(choice), request)).collect())
}

/// Binds it to the shape that it was made for, and counts its busiest link as the simulator does.
fn finished(mut choice: Choice, request: &Request<'_>) -> Choice {
    let dataflow = evaluate(&choice.source).expect("it has been compiled");
    choice.link_us_per_byte = link_us_per_byte(&dataflow, request.topology);
    choice.source.nodes = Some(request.nodes());
    choice
}

/// A built-in's written form may take any protocol, and a file's only the one that it states.
fn with_protocol(mut choice: Choice) -> Choice {
    let written = choice.calls.iter().map(|it| it.prediction).find(|it| it.form == Form::Written);
    if let Some(Prediction { protocol, .. }) = written.filter(|_| choice.builtin.is_some()) {
        choice.source.settings.push(format!("protocol {protocol}"));
    }
    choice
}

/// All contenders of one request.
struct Standings<'a> {
    request: &'a Request<'a>,
    selector: &'a Selector,
    contenders: Vec<Contender>,
}

impl Standings<'_> {
    /// The contenders that were simulated at this size, the fastest first.
    fn ranking(&self, bytes: u64) -> Vec<(usize, f64)> {
        let timed = self.contenders.iter().enumerate();
        let mut timed: Vec<_> =
            timed.filter_map(|(index, it)| Some((index, it.predicted(bytes)?.time_us))).collect();
        timed.sort_by(|a, b| a.1.total_cmp(&b.1));
        timed
    }

    fn winner(&self, bytes: u64, previous: Option<usize>) -> Result<usize, Error> {
        let mut ranking = self.ranking(bytes);
        ranking.retain(|&(index, _)| self.contenders[index].keeps_limits(self.request));
        let &(fastest, fastest_us) = ranking.first().ok_or(Error::NoSchedule)?;
        let builtin = ranking.iter().find(|it| self.contenders[it.0].choice.builtin.is_some());
        let builtin_us = builtin.map_or(f64::INFINITY, |it| it.1);
        let within = |margin: f64| {
            ranking
                .iter()
                .filter(move |it| it.1 <= builtin_us.min(fastest_us * margin))
                .map(|it| it.0)
        };
        let link_us = |index: usize| self.contenders[index].link_us(bytes);
        let lighter =
            |a: usize, b: usize| if link_us(b) < link_us(a) * (1.0 - 1e-9) { b } else { a };
        let is_link_bound = link_us(fastest) > fastest_us / 2.0;
        let best =
            if is_link_bound { within(THROUGHPUT_MARGIN).fold(fastest, lighter) } else { fastest };
        let will_do = |&it: &usize| {
            within(STRETCH_MARGIN).any(|near| near == it)
                && (!is_link_bound || lighter(it, best) == it)
        };
        Ok(previous.filter(will_do).unwrap_or(best))
    }

    fn call(&self, winner: usize, bytes: u64) -> Result<Call, Error> {
        let named = |(index, time_us): (usize, f64)| {
            Some((self.contenders[index].choice.builtin.clone()?, time_us))
        };
        let best_builtin = self.ranking(bytes).into_iter().find_map(named);
        let prediction = self.contenders[winner].predicted(bytes).ok_or(Error::NoSchedule)?;
        Ok(Call { bytes, prediction, best_builtin })
    }

    /// The first size for the second of two contenders, which win at `low` and at `high`.
    fn crossover(
        &mut self,
        [one, other]: [usize; 2],
        mut low: u64,
        mut high: u64,
    ) -> Result<u64, Error> {
        for _ in 0..BISECTIONS {
            let middle = low.midpoint(high);
            if middle == low || is_past(self.request.deadline) {
                break;
            }
            let one_us = self.contenders[one].time_us((self.request, self.selector), middle)?;
            let other_us = self.contenders[other].time_us((self.request, self.selector), middle)?;
            *if other_us < one_us { &mut high } else { &mut low } = middle;
        }
        Ok(high)
    }
}
