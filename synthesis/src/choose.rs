//! Lets the simulator choose among the drafts and the built-ins, size by size.
//!
//! Compiling costs more than searching, so a contender is compiled only when some size needs it: not
//! if its busiest link alone takes longer than the best so far, nor if a rough formula ranks it low.

use crate::builtins::{Rival, rivals};
use crate::effort::is_past;
use crate::predict::{Compiled, Prediction};
use crate::{Draft, Error, Request, Source, drafts};
use msccl_compiler::{Form, SizeRange};

/// The most stages that a schedule gets. Eight ranks with so many still fit on one GPU.
const MOST_STAGES: usize = 16;
/// Beyond the first, the most drafts that are simulated for one size, and their sends in all.
const SHORTLIST: usize = 6;
const SHORTLIST_SENDS: usize = 20_000;
/// The simulator's error is larger than this, while the links' load is a fact. So a call that its
/// links bound takes the best throughput that is predicted within this factor of the fastest.
const THROUGHPUT_MARGIN: f64 = 1.1;
/// A stretch of sizes goes on while its schedule is within this factor of the fastest.
const STRETCH_MARGIN: f64 = 1.03;
/// How often the gap between two stretches is halved to find where they meet.
const BISECTIONS: usize = 3;

/// For the rough formula: what a hop and a send of a tile cost, and a tile's share of a buffer.
const HOP_US: f64 = 3.0;
const SEND_US: f64 = 0.03;
const TILE_BYTES: f64 = 16e6;

/// The schedule for one stretch of sizes.
#[derive(Clone, Debug)]
pub struct Choice {
    pub source: Source,
    /// Unbounded if only one size was asked for.
    pub sizes: SizeRange,
    /// The built-in that it is, if none of the drafts was faster.
    pub builtin: Option<&'static str>,
    /// These mean what they do in a [`Draft`].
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
    pub best_builtin: Option<(&'static str, f64)>,
}

/// The fastest schedules for `sizes`, which are in bytes of a rank's larger buffer and ascend. Each
/// has been proved for the request's placement.
pub fn synthesise(request: &Request<'_>, sizes: &[u64]) -> Result<Vec<Choice>, Error> {
    request.check()?;
    // The built-ins do not depend on the search, so they are timed beside it.
    let (mut drafted, builtins) = std::thread::scope(|scope| {
        let builtins = scope.spawn(|| time_builtins(request, sizes));
        let drafted = time_drafts(request, sizes);
        (request.progress)("simulating the built-ins");
        let builtins = builtins.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        Ok::<_, Error>((drafted?, builtins?))
    })?;
    drafted.extend(builtins);
    let mut field = Field { request, contenders: drafted };

    let mut choices: Vec<(usize, Choice)> = Vec::new();
    for &bytes in sizes {
        let winner = field.winner(bytes, choices.last().map(|it| it.0))?;
        let call = field.call(winner, bytes)?;
        let mut min = if sizes.len() == 1 { 0 } else { bytes };
        match choices.last_mut() {
            Some((last, choice)) if *last == winner => {
                choice.calls.push(call);
                continue;
            }
            Some((last, choice)) => {
                let below = choice.calls[choice.calls.len() - 1].bytes;
                min = field.crossover([*last, winner], below, bytes)?;
                choice.sizes.max = Some(min - 1);
            }
            None => {}
        }
        let sizes = SizeRange { min, max: sizes[1..].last().copied() };
        choices.push((
            winner,
            Choice { sizes, calls: vec![call], ..field.contenders[winner].choice.clone() },
        ));
    }
    Ok(choices.into_iter().map(|(_, choice)| with_protocol(choice)).collect())
}

/// A built-in's written form may take any protocol, and a file's only the one that it states.
fn with_protocol(mut choice: Choice) -> Choice {
    let written = choice.calls.iter().map(|it| it.prediction).find(|it| it.form == Form::Written);
    if let Some(Prediction { protocol, .. }) = written.filter(|_| choice.builtin.is_some()) {
        choice.source.settings.push(format!("protocol {protocol}"));
    }
    choice
}

struct Contender {
    /// Without sizes or calls.
    choice: Choice,
    /// `None` until it is needed, and `Some(None)` if it cannot run.
    compiled: Option<Option<Compiled>>,
    predictions: Vec<(u64, Prediction)>,
}

impl Contender {
    fn new(
        source: Source,
        builtin: Option<&'static str>,
        chunks: usize,
        hops: usize,
        link_us_per_byte: f64,
    ) -> Self {
        let (sizes, calls) = Default::default();
        let choice = Choice { source, sizes, builtin, chunks, hops, link_us_per_byte, calls };
        Contender { choice, compiled: None, predictions: Vec::new() }
    }

    fn link_us(&self, bytes: u64) -> f64 {
        self.choice.link_us_per_byte * bytes as f64
    }

    fn keeps_limits(&self, request: &Request<'_>) -> bool {
        self.choice.chunks <= request.most_chunks
            && request.most_hops.is_none_or(|it| self.choice.hops <= it)
    }

    fn predicted(&self, bytes: u64) -> Option<Prediction> {
        self.predictions.iter().find(|it| it.0 == bytes).map(|it| it.1)
    }

    /// Simulates it unless that is done. The time is infinite if it cannot run.
    fn time_us(&mut self, request: &Request<'_>, bytes: u64) -> Result<f64, Error> {
        if self.compiled.is_none() {
            self.compiled = Some(Compiled::new(&self.choice.source, self.choice.builtin, request)?);
        }
        if let (None, Some(Some(compiled))) = (self.predicted(bytes), &self.compiled) {
            self.predictions.push((bytes, compiled.predict(request.topology, bytes)?));
        }
        Ok(self.predicted(bytes).map_or(f64::INFINITY, |it| it.time_us))
    }
}

/// For each size, simulates every built-in that might be the fastest of those within the limits.
fn time_builtins(request: &Request<'_>, sizes: &[u64]) -> Result<Vec<Contender>, Error> {
    let contender = |it: Rival| {
        Contender::new(it.source, Some(it.name), it.chunks, it.hops, it.link_us_per_byte)
    };
    let mut contenders: Vec<_> = rivals(request).into_iter().map(contender).collect();
    contenders.sort_by(|a, b| a.link_us(1).total_cmp(&b.link_us(1)));
    for &bytes in sizes {
        let mut best_us = f64::INFINITY;
        for contender in &mut contenders {
            if contender.link_us(bytes) < best_us {
                let time_us = contender.time_us(request, bytes)?;
                best_us =
                    if contender.keeps_limits(request) { best_us.min(time_us) } else { best_us };
            }
        }
    }
    Ok(contenders)
}

/// For each size, simulates the drafts that look best.
fn time_drafts(request: &Request<'_>, sizes: &[u64]) -> Result<Vec<Contender>, Error> {
    let drafts = drafts(request)?;
    let stagings = |draft: &Draft| {
        [1].into_iter().chain((draft.hops > 1).then(|| MOST_STAGES.min(draft.hops + 1)))
    };
    let entries: Vec<_> =
        drafts.iter().flat_map(|draft| stagings(draft).map(move |it| (draft, it))).collect();
    let contender = |&(it, stages): &(&Draft, usize)| {
        Contender::new(it.source(stages), None, it.chunks, it.hops, it.link_us_per_byte)
    };
    let mut contenders: Vec<_> = entries.iter().map(contender).collect();
    for &bytes in sizes {
        (request.progress)(&format!("proving and simulating for {bytes} bytes"));
        let rough_us = |index: usize| rough_us(entries[index].0, entries[index].1, bytes);
        let mut order = Vec::from_iter(0..entries.len());
        order.sort_by(|&a, &b| rough_us(a).total_cmp(&rough_us(b)));
        // The best throughput comes second, so that a large call always has it to choose.
        let load = |place: usize| contenders[order[place]].link_us(1);
        if let Some(place @ 1..) = (0..order.len()).min_by(|&a, &b| load(a).total_cmp(&load(b))) {
            order[1..=place].rotate_right(1);
        }
        let (mut best_us, mut tried, mut sends) = (f64::INFINITY, 0, 0);
        for (place, index) in order.into_iter().enumerate() {
            let is_hopeless =
                rough_us(index) > 2.0 * best_us || contenders[index].link_us(bytes) > best_us;
            let is_affordable = place < 2
                || (tried < SHORTLIST && sends + entries[index].0.sends <= SHORTLIST_SENDS);
            let is_small = entries[index].0.sends <= SHORTLIST_SENDS;
            if best_us.is_infinite()
                || (!is_hopeless && is_affordable && is_small && !is_past(request.deadline))
            {
                best_us = best_us.min(contenders[index].time_us(request, bytes)?);
                (tried, sends) = (tried + 1, sends + entries[index].0.sends);
            }
        }
    }
    Ok(contenders)
}

/// Tiles take their hops in turn, but with stages all tiles after the first go at the links' pace.
fn rough_us(draft: &Draft, stages: usize, bytes: u64) -> f64 {
    let tiles = (bytes as f64 / TILE_BYTES).max(1.0);
    let sends_us = SEND_US * (draft.sends / draft.ranks) as f64;
    let first_us =
        HOP_US * draft.hops as f64 + sends_us + draft.stepwise_us_per_byte * bytes as f64 / tiles;
    let paced_us = (draft.link_us_per_byte * bytes as f64 / tiles).max(first_us / stages as f64);
    first_us + (tiles - 1.0) * paced_us
}

struct Field<'a> {
    request: &'a Request<'a>,
    contenders: Vec<Contender>,
}

impl Field<'_> {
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
            Some((self.contenders[index].choice.builtin?, time_us))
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
            let one_us = self.contenders[one].time_us(self.request, middle)?;
            let other_us = self.contenders[other].time_us(self.request, middle)?;
            *if other_us < one_us { &mut high } else { &mut low } = middle;
        }
        Ok(high)
    }
}
