//! Traces of real calls: `msccl run` records them, and Perfetto and `msccl view` show them.

mod chrome;

use crate::{Error, Result, by_name};
use msccl_compiler::{
    BlockId, Form, Placement, Program, Protocol, Rank, Schedule, StepRef, Variant, optimize, plan,
};
use msccl_cost::StepTime;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

#[doc(hidden)]
pub const FORMAT: &str = "msccl-trace";
#[doc(hidden)]
pub const VERSION: u64 = 1;

/// A trace's metadata: what ran, and where.
#[derive(Serialize, Deserialize)]
#[doc(hidden)]
pub struct TracedCall {
    pub format: String,
    pub version: u64,
    pub algorithm: String,
    pub collective: String,
    pub ranks: usize,
    pub bytes: u64,
    pub in_place: bool,
    #[serde(with = "by_name")]
    pub form: Form,
    #[serde(with = "by_name")]
    pub protocol: Protocol,
    /// Whether the program was optimised to serve the other placement too.
    pub both_placements: bool,
    /// The [`fingerprint`] of the program that ran.
    pub program: String,
    pub backend: String,
    pub device: String,
    pub devices: usize,
    /// Each starts from zero at its own first step.
    pub clocks: usize,
    pub truncated: bool,
}

impl TracedCall {
    pub fn placement(&self) -> Placement {
        if self.in_place { Placement::InPlace } else { Placement::OutOfPlace }
    }
}

/// Covers the steps and buffers, and not the name, protocol or source lines.
pub fn fingerprint(program: &Program) -> String {
    let listing = plan::list_program(program).to_string();
    let ranks = listing.split_once("\nrank 0:").map_or("", |(_, ranks)| ranks);
    Sha256::digest(ranks)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The arguments of a step's event.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[doc(hidden)]
pub struct TracedStep {
    pub rank: Rank,
    pub block: BlockId,
    pub step: u32,
    pub slice: u32,
    pub tile: u32,
    pub waited_us: f64,
}

impl TracedStep {
    fn at(&self) -> StepRef {
        StepRef { rank: self.rank, block: self.block, step: self.step }
    }
}

/// One step on one tile of one slice.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[doc(hidden)]
pub struct Record {
    pub place: TracedStep,
    pub started_us: f64,
    pub work_us: f64,
}

/// When each step of one real call ran, as `msccl run --trace` records it.
pub struct Trace {
    #[doc(hidden)]
    pub call: TracedCall,
    #[doc(hidden)]
    pub records: Vec<Record>,
}

impl Trace {
    /// The program that was traced, made again from `schedule`.
    pub(crate) fn variant_of(&self, schedule: &Schedule, file: &str) -> Result<Variant> {
        let TracedCall { algorithm, collective, ranks, form, program, .. } = &self.call;
        let own = [self.call.placement()];
        let placements = if self.call.both_placements { &Placement::ALL[..] } else { &own };
        let variants = schedule.proofs().iter().flat_map(|it| optimize(it, *form, placements));
        let mut same = variants.filter(|variant| variant.serves(own[0]));
        same.find(|variant| fingerprint(variant.program()) == *program).ok_or_else(|| {
            Error::Usage(format!(
                "the trace is of another program than `{file}`: it ran `{algorithm}`, {collective} \
                 on {ranks} ranks; give the schedule, -D and --instances that `msccl run` had"
            ))
        })
    }

    /// How many tiles the call had, unless some were not recorded.
    pub(crate) fn tiles(&self) -> Option<u64> {
        let last =
            self.records.iter().map(|it| it.place.tile).max().filter(|_| !self.call.truncated)?;
        Some(u64::from(last) + 1)
    }

    /// The times of the slice that ended last, and the number of slices. Slices run side by side
    /// and never wait for each other, so one tells the whole story.
    pub(crate) fn last_slice(&self) -> (Vec<StepTime>, usize) {
        let ended_us = |record: &Record| record.started_us + record.work_us;
        let last =
            self.records.iter().max_by(|one, other| ended_us(one).total_cmp(&ended_us(other)));
        let slice = last.map(|record| record.place.slice);
        let times =
            self.records.iter().filter(|it| Some(it.place.slice) == slice).map(|it| StepTime {
                at: it.place.at(),
                tile: it.place.tile,
                began_us: it.started_us - it.place.waited_us,
                started_us: it.started_us,
                ended_us: ended_us(it),
            });
        let slices = self.records.iter().map(|it| it.place.slice as usize + 1).max();
        (times.collect(), slices.unwrap_or(0))
    }
}
