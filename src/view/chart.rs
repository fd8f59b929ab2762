//! What the timeline draws: steps in lanes, and tracks that give them times.

use super::listing::Listing;
use super::origins::Origins;
use msccl_compiler::{BlockId, Operand, Program, Rank, Step, StepRef, plan};
use msccl_cost::StepTime;
use msccl_wiring::Wired;
use serde::Serialize;
use std::collections::BTreeSet;

/// A track drops its later tiles to stay near this many bars.
const BARS: usize = 300_000;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Reduce,
    Send,
    Receive,
    Copy,
    Wait,
}

impl Kind {
    fn of(rank: Rank, step: &Step) -> Kind {
        let is_remote =
            |operand: &Operand| !matches!(operand, Operand::Chunks(it) if it.rank == rank);
        let transfers = || step.transfers.iter();
        if transfers().any(|it| it.sources.len() > 1) {
            Kind::Reduce
        } else if transfers().flat_map(|it| &it.destinations).any(is_remote) {
            Kind::Send
        } else if transfers().flat_map(|it| &it.sources).any(is_remote) {
            Kind::Receive
        } else if step.transfers.is_empty() {
            Kind::Wait
        } else {
            Kind::Copy
        }
    }
}

/// The lane, the position in it, the kind, the transfers' origins, and a line of text for each.
#[derive(Serialize)]
struct Entry(usize, u32, Kind, Vec<usize>, String);

/// The step, the tile, and when it began to wait, started and ended.
#[derive(Serialize)]
struct Bar(usize, u32, f64, f64, f64);

/// The sending and the receiving step, the bytes of a tile, and the predicted time on the way.
#[derive(Serialize)]
struct Edge(usize, usize, f64, f64);

/// The sending step and transfer, the receiving step and transfer, the protocol, and the slot.
#[derive(Serialize)]
struct Message(usize, u32, usize, u32, &'static str, u32);

/// A read or write of a peer's buffer: from which rank to which, by which step and transfer.
#[derive(Serialize)]
struct Access(Rank, Rank, usize, usize);

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Clock {
    Predicted,
    Measured,
    /// Only the position in the block, for a program that cannot run.
    Order,
}

#[derive(Serialize)]
struct Track {
    title: String,
    clock: Clock,
    bars: Vec<Bar>,
    /// The step and tile of each bar on the critical path, in order.
    critical: Vec<(usize, u32)>,
}

#[derive(Default, Serialize)]
pub struct Chart {
    lanes: Vec<(Rank, BlockId)>,
    steps: Vec<Entry>,
    edges: Vec<Edge>,
    messages: Vec<Message>,
    accesses: Vec<Access>,
    tracks: Vec<Track>,
    /// The name of each of `steps`, and so in order.
    #[serde(skip)]
    names: Vec<StepRef>,
}

/// Nanoseconds are enough, and keep the page short.
fn rounded(us: f64) -> f64 {
    (us * 1e3).round() / 1e3
}

impl Chart {
    pub fn new(program: &Program, listing: &mut Listing, origins: &mut Origins) -> Self {
        let mut chart = Chart::default();
        for (at, step) in program.steps() {
            if at.step == 0 {
                chart.lanes.push((at.rank, at.block));
            }
            let (kind, text) =
                (Kind::of(at.rank, step), plan::list_step(at.rank, step).to_string());
            let lane = chart.lanes.len() - 1;
            chart.steps.push(Entry(
                lane,
                at.step,
                kind,
                origins.of_step(program, at, listing),
                text,
            ));
            chart.names.push(at);
        }
        chart
    }

    /// `None` for a step that the program lacks.
    pub fn number(&self, at: StepRef) -> Option<usize> {
        self.names.binary_search(&at).ok()
    }

    /// Every transfer that moves bytes between two ranks.
    pub fn add_crossings(&mut self, wired: &Wired) {
        let messages = wired.messages.iter().filter_map(|it| {
            let (from, to) = (self.number(it.from.at)?, self.number(it.to.at)?);
            Some(Message(from, it.from.transfer, to, it.to.transfer, it.protocol.name(), it.slot))
        });
        self.messages = messages.collect();
        for (number, (at, step)) in wired.variant.program().steps().enumerate() {
            let peer = |operand: &Operand| match operand {
                Operand::Chunks(slot) if slot.rank != at.rank => Some(slot.rank),
                _ => None,
            };
            for (index, transfer) in step.transfers.iter().enumerate() {
                let reads = transfer.sources.iter().filter_map(peer).map(|it| (it, at.rank));
                let writes = transfer.destinations.iter().filter_map(peer).map(|it| (at.rank, it));
                let pairs = BTreeSet::from_iter(reads.chain(writes));
                self.accesses
                    .extend(pairs.into_iter().map(|(from, to)| Access(from, to, number, index)));
            }
        }
    }

    /// Every tile has the same messages and waits, so those of the first stand for all.
    pub fn add_edges(&mut self, messages: &[msccl_cost::Message]) {
        let edges = messages.iter().filter(|message| message.tile == 0).filter_map(|it| {
            let delay_us = rounded(it.arrived_us - it.sent_us);
            Some(Edge(self.number(it.from)?, self.number(it.to)?, it.bytes.round(), delay_us))
        });
        self.edges = edges.collect();
    }

    /// Gives the number of tiles that it keeps.
    pub fn add_track(
        &mut self,
        title: String,
        clock: Clock,
        times: &[StepTime],
        critical: impl IntoIterator<Item = (StepRef, u32)>,
    ) -> u32 {
        let tiles = (BARS / self.steps.len().max(1)).max(1) as u32;
        let bars = times.iter().filter(|it| it.tile < tiles).filter_map(|it| {
            let [began, started, ended] = [it.began_us, it.started_us, it.ended_us].map(rounded);
            Some(Bar(self.number(it.at)?, it.tile, began, started, ended))
        });
        let bars: Vec<_> = bars.collect();
        let kept = bars.iter().map(|bar| bar.1 + 1).max().unwrap_or(0);
        let critical = critical.into_iter().filter(|&(_, tile)| tile < tiles);
        let critical = critical.filter_map(|(at, tile)| Some((self.number(at)?, tile))).collect();
        self.tracks.push(Track { title, clock, bars, critical });
        kept
    }

    /// Puts each step at its position in its block, with a gap for the arrows.
    pub fn add_order(&mut self) {
        let time = |&at: &StepRef| {
            let start = f64::from(at.step) + 0.2;
            StepTime { at, tile: 0, began_us: start, started_us: start, ended_us: start + 0.6 }
        };
        let times: Vec<_> = self.names.iter().map(time).collect();
        self.add_track(
            "In program order; a deadlock's arrows point to the step awaited".into(),
            Clock::Order,
            &times,
            [],
        );
    }
}
