//! Traces of real calls: `msccl run` records them, and Perfetto and `msccl view` show them.

mod capture;
mod chrome;

pub use capture::record;

use crate::failure::{Failure, Outcome};
use msccl_compiler::{
    BlockId, Form, Placement, Program, Protocol, Rank, Schedule, StepRef, Variant, optimize, plan,
};
use msccl_cost::StepTime;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

const FORMAT: &str = "msccl-trace";
const VERSION: u64 = 1;

/// A trace's metadata: what ran, and where.
#[derive(Serialize, Deserialize)]
pub struct TracedCall {
    format: String,
    version: u64,
    pub algorithm: String,
    collective: String,
    pub ranks: usize,
    pub bytes: u64,
    in_place: bool,
    #[serde(with = "by_name")]
    form: Form,
    #[serde(with = "by_name")]
    pub protocol: Protocol,
    /// Whether the program was optimised to serve the other placement too.
    both_placements: bool,
    /// The [`fingerprint`] of the program that ran.
    program: String,
    pub backend: String,
    pub device: String,
    pub devices: usize,
    /// Each starts from zero at its own first step.
    pub clocks: usize,
    pub truncated: bool,
}

mod by_name {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(it: &impl std::fmt::Display, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(it)
    }

    pub fn deserialize<'a, D: Deserializer<'a>, T: std::str::FromStr<Err = String>>(
        from: D,
    ) -> Result<T, D::Error> {
        String::deserialize(from)?.parse().map_err(Error::custom)
    }
}

impl TracedCall {
    pub fn placement(&self) -> Placement {
        if self.in_place { Placement::InPlace } else { Placement::OutOfPlace }
    }
}

/// Covers the steps and buffers, and not the name, protocol or source lines.
fn fingerprint(program: &Program) -> String {
    let listing = plan::list_program(program).to_string();
    let ranks = listing.split_once("\nrank 0:").map_or("", |(_, ranks)| ranks);
    Sha256::digest(ranks)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The arguments of a step's event.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct TracedStep {
    rank: Rank,
    block: BlockId,
    step: u32,
    slice: u32,
    tile: u32,
    waited_us: f64,
}

impl TracedStep {
    fn at(&self) -> StepRef {
        StepRef { rank: self.rank, block: self.block, step: self.step }
    }
}

/// One step on one tile of one slice.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Record {
    place: TracedStep,
    started_us: f64,
    work_us: f64,
}

pub struct Recording {
    pub call: TracedCall,
    records: Vec<Record>,
}

impl Recording {
    /// The program that was traced, made again from `schedule`.
    pub fn variant_of(&self, schedule: &Schedule, file: &str) -> Outcome<Variant> {
        let TracedCall { algorithm, collective, ranks, form, program, .. } = &self.call;
        let own = [self.call.placement()];
        let placements = if self.call.both_placements { &Placement::ALL[..] } else { &own };
        let variants = schedule.proofs().iter().flat_map(|it| optimize(it, *form, placements));
        let mut same = variants.filter(|variant| variant.serves(own[0]));
        same.find(|variant| fingerprint(variant.program()) == *program).ok_or_else(|| {
            Failure::Usage(format!(
                "the trace is of another program than `{file}`: it ran `{algorithm}`, {collective} \
                 on {ranks} ranks; give the schedule, -D and --instances that `msccl run` had"
            ))
        })
    }

    /// How many tiles the call had, unless some were not recorded.
    pub fn tiles(&self) -> Option<u64> {
        let last =
            self.records.iter().map(|it| it.place.tile).max().filter(|_| !self.call.truncated)?;
        Some(u64::from(last) + 1)
    }

    /// The times of the slice that ended last, and the number of slices. Slices run side by side
    /// and never wait for each other, so one tells the whole story.
    pub fn last_slice(&self) -> (Vec<StepTime>, usize) {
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
