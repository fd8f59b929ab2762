//! Chooses, for each call, the schedule, form and protocol that run. It does the job of NCCL's tuner, but
//! compares any schedules, the user's included, by the times that the cost model predicts for them.
//!
//! A [`Selector`] holds the schedules and tables that the variables name. For each kind of call it makes a
//! [`Selection`]: every schedule gets candidates with predicted times or a reason why it has none, those
//! are compared over all sizes, and the sizes at which the winner changes are kept. A call then only looks
//! up its size, and only a [`Candidate`] that runs is compiled to the end.
//!
//! Ranks never tell each other what they chose, so a choice depends on nothing but the settings, the
//! [`Fabric`] and the call. [`Selector::fingerprint`] lets them check that the first two are equal.

mod arrange;
mod block_limits;
mod builder;
mod builtins;
mod cache;
mod candidate;
mod comparison;
mod config;
mod encoded;
mod explain;
mod fabric;
mod files;
mod invariance;
mod probes;
mod rules;
mod selection;
mod selector;
mod settings;
mod tuning;
mod uneven;

pub use block_limits::BlockLimits;
pub use candidate::Candidate;
pub use encoded::Encoded;
pub use explain::{Explanation, Verdict};
pub use fabric::Fabric;
pub use files::ScheduleFile;
pub use selection::{Reach, Selection};
pub use selector::Selector;
pub use settings::Settings;
pub use tuning::{TuningBuilder, TuningTable};

use msccl_algorithms::{LoadError, read_text};

/// The `source` of a schedule that came from no file.
const BUILT_IN: &str = "built-in";

#[derive(Debug, thiserror::Error)]
pub enum SelectError {
    /// A value that is not valid, or a list of files or a tuning table that is not.
    #[error("{name}: {problem}")]
    Setting { name: &'static str, problem: String },
    /// A schedule that `setting` names could not be read or proved.
    #[error("{setting}: {cause}")]
    Load { setting: &'static str, cause: LoadError },
    /// The settings and the fabric leave nothing that could run a call.
    #[error("{0}")]
    NoCandidate(String),
    /// A schedule is past a limit, or past the memory that is left.
    #[error("{0}")]
    Compile(String),
}
