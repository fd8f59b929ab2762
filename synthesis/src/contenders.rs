//! Decides which drafts and built-ins are worth simulating at each size, and simulates them.
//!
//! Compiling costs more than searching, so a contender is compiled only when some size needs it: not
//! if its busiest link alone takes longer than the best so far, nor if a rough formula ranks it low.

use crate::builtins::{Rival, rivals};
use crate::effort::is_past;
use crate::predict::{Compiled, Prediction};
use crate::{Choice, DEFAULT_CHUNKS, Draft, Error, Request, Source, drafts};
use msccl_selection::Selector;

/// The most stages that a schedule gets. Eight ranks with so many still fit on one GPU.
const MOST_STAGES: usize = 16;
/// The draft that looks best is always simulated, and the next unless it has more sends than this.
const RUNNER_UP_SENDS: usize = 150_000;
/// Further ones are simulated up to this many for one size, and this many sends in all.
const SHORTLIST: usize = 6;
const SHORTLIST_SENDS: usize = 20_000;

/// For the rough formula: what a hop and a send of a tile cost, and a tile's share of a buffer.
const HOP_US: f64 = 3.0;
const SEND_US: f64 = 0.03;
const TILE_BYTES: f64 = 16e6;

pub(crate) struct Contender {
    /// Without sizes or calls.
    pub choice: Choice,
    /// `None` until it is needed, and `Some(None)` if it cannot run.
    compiled: Option<Option<Compiled>>,
    predictions: Vec<(u64, Prediction)>,
}

impl Contender {
    fn new(
        source: Source,
        builtin: Option<String>,
        chunks: usize,
        hops: usize,
        link_us_per_byte: f64,
    ) -> Self {
        let (sizes, calls) = Default::default();
        let choice = Choice { source, sizes, builtin, chunks, hops, link_us_per_byte, calls };
        Contender { choice, compiled: None, predictions: Vec::new() }
    }

    pub fn link_us(&self, bytes: u64) -> f64 {
        self.choice.link_us_per_byte * bytes as f64
    }

    pub fn keeps_limits(&self, request: &Request<'_>) -> bool {
        // The default limit only keeps the search short, and must not hide what the library runs.
        let is_exempt = self.choice.builtin.is_some() && request.most_chunks >= DEFAULT_CHUNKS;
        (is_exempt || self.choice.chunks <= request.most_chunks)
            && request.most_hops.is_none_or(|it| self.choice.hops <= it)
    }

    pub fn predicted(&self, bytes: u64) -> Option<Prediction> {
        self.predictions.iter().find(|it| it.0 == bytes).map(|it| it.1)
    }

    /// Simulates it unless that is done. The time is infinite if it cannot run.
    pub fn time_us(
        &mut self,
        (request, selector): (&Request<'_>, &Selector),
        bytes: u64,
    ) -> Result<f64, Error> {
        if self.compiled.is_none() {
            let Choice { source, builtin, .. } = &self.choice;
            self.compiled = Some(Compiled::new(source, builtin.as_deref(), (request, selector))?);
        }
        if let (None, Some(Some(compiled))) = (self.predicted(bytes), &self.compiled) {
            self.predictions.push((bytes, compiled.predict(request.topology, bytes)?));
        }
        Ok(self.predicted(bytes).map_or(f64::INFINITY, |it| it.time_us))
    }
}

/// For each size, simulates every built-in that might be the fastest of those within the limits.
pub(crate) fn time_builtins(
    request: &Request<'_>,
    selector: &Selector,
    sizes: &[u64],
) -> Result<Vec<Contender>, Error> {
    let contender = |it: Rival| {
        Contender::new(it.source, Some(it.name), it.chunks, it.hops, it.link_us_per_byte)
    };
    let mut contenders: Vec<_> = rivals(request, selector).into_iter().map(contender).collect();
    contenders.sort_by(|a, b| a.link_us(1).total_cmp(&b.link_us(1)));
    for &bytes in sizes {
        let mut best_us = f64::INFINITY;
        for contender in &mut contenders {
            if contender.link_us(bytes) < best_us {
                let time_us = contender.time_us((request, selector), bytes)?;
                best_us =
                    if contender.keeps_limits(request) { best_us.min(time_us) } else { best_us };
            }
        }
    }
    Ok(contenders)
}

/// For each size, simulates the drafts that look best.
pub(crate) fn time_drafts(
    request: &Request<'_>,
    selector: &Selector,
    sizes: &[u64],
) -> Result<Vec<Contender>, Error> {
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
            let more = entries[index].0.sends;
            let is_affordable = match place {
                0 | 1 => more <= RUNNER_UP_SENDS,
                _ => tried < SHORTLIST && sends + more <= SHORTLIST_SENDS,
            };
            if best_us.is_infinite()
                || (!is_hopeless && is_affordable && !is_past(request.deadline))
            {
                best_us = best_us.min(contenders[index].time_us((request, selector), bytes)?);
                (tried, sends) = (tried + 1, sends + more);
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
