//! The format of a job's *record*: the files that it leaves in MSCCL_RECORD's folder, one for each rank of
//! each communicator, which say what calls it made and how long they took.
//!
//! The executor writes them, and `msccl advise` reads them to find the calls that a better schedule would
//! speed up. They hold sizes, counts and times, and nothing from any buffer.
//! `docs/internals/recording.md` describes the format.

#![forbid(unsafe_code)]

mod file;
mod kind;

pub use file::{FORMAT, VERSION};
pub use kind::CallKind;

use serde::{Deserialize, Serialize};

/// One rank's calls on one communicator.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The same on all of its ranks, and as in the log.
    pub communicator: String,
    /// What the application calls it.
    pub name: Option<String>,
    pub rank: usize,
    pub ranks: usize,
    /// As schedules get them: equal runs of consecutive ranks, each on one host.
    pub nodes: usize,
    pub machine: Machine,
    pub entries: Vec<Entry>,
}

/// What selection knew of the ranks' machines.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Machine {
    /// The name of this rank's GPU or CPU.
    pub device: String,
    pub cpu: bool,
    pub ranks_per_gpu: usize,
    /// Whether any two ranks of a host reach each other's buffers, and whether LL128 is safe between any.
    pub direct: bool,
    pub ll128: bool,
    /// Only on the first rank of each host, and only if the job detected one or was given one.
    pub topology: Option<Topology>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topology {
    /// As `msccl topology --toml` writes it.
    pub description: String,
    /// The GPU of each rank. They are numbered host by host.
    pub gpus: Vec<usize>,
}

/// The calls that are counted together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Class {
    pub kind: CallKind,
    /// Zero for a call without one.
    pub root: u16,
    /// Of a rank's larger buffer. For an uneven call it is the size that selection went by.
    pub min_bytes: u64,
    pub max_bytes: u64,
    /// The calls name their schedule, so that selection has no say.
    pub named: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    #[serde(flatten)]
    pub class: Class,
    /// These two are those of the first call.
    pub in_place: bool,
    pub choice: Option<Choice>,
    /// Replays of graphs included.
    pub calls: u64,
    /// In the order of their calls. All ranks sample the same calls of a collective.
    pub samples: Vec<Sample>,
}

/// What a recorded job ran for some of its calls.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[warn(missing_docs)]
pub struct Choice {
    /// The schedule's name.
    pub algorithm: String,
    /// The path of the schedule's file, or `built-in`.
    pub source: String,
    /// The form in which it ran. An uneven call follows only the schedule's routes, and so has no form,
    /// protocol or stages.
    pub form: Option<String>,
    /// The protocol with which it ran.
    pub protocol: Option<String>,
    /// The number of pipeline stages, if selection set it.
    pub stages: Option<u64>,
}

/// One call as this rank saw it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sample {
    /// Its number among the entry's calls, from 0.
    pub call: u64,
    /// From its start on this rank to its end. `None` if it had not ended.
    pub time_ns: Option<u64>,
    /// From its start until all of its peers had started too.
    pub waited_ns: Option<u64>,
    /// In some samples of an uneven call: what this rank sent to each.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sent_bytes: Vec<u64>,
}

impl Class {
    pub fn exact(kind: CallKind, root: u16, bytes: u64) -> Class {
        Class { kind, root, min_bytes: bytes, max_bytes: bytes, named: false }
    }

    /// With all sizes that have the same power of two at or above them.
    #[must_use]
    pub fn widened(self) -> Class {
        let max_bytes = self.max_bytes.checked_next_power_of_two().unwrap_or(u64::MAX);
        Class { min_bytes: self.min_bytes.min(max_bytes / 2 + 1), max_bytes, ..self }
    }
}
