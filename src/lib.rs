//! Load, prove, emit, simulate, synthesise and view custom collective schedules.
//!
//! A *schedule* says how the chunks of a collective, such as an all-reduce, travel between GPUs. NCCL has a
//! few fixed ones, rings and trees. With this crate a program can compile its own, prove that they cannot
//! deadlock, race or give a wrong result, and predict their time on a machine, all without a GPU.
//!
//! A [`Source`] with values for its parameters is proved into a [`Schedule`]. A [`Machine`] says what would
//! run for a [`Call`], as a [`Selection`], and every prediction and page comes from that.
//!
//! ```
//! use msccl::{Call, Emit, Format, Machine, Source};
//!
//! let ring = Source::open("allreduce_ring")?.define("ranks", 4).load()?;
//! let listing = ring.emit(&Emit::new(Format::Listing))?.text();
//! assert!(listing.starts_with("plan \"allreduce_ring\""));
//!
//! let selection = Machine::find("dgx-h100")?.select(&Call::of(&ring))?;
//! let prediction = selection.simulate(64 << 20)?;
//! println!("{} us in the {} form", prediction.time_us, prediction.form);
//! # Ok::<(), msccl::Error>(())
//! ```
//!
//! The `msccl` command and the Python package are clients of this crate. A report's fields are the keys of
//! the command's `--json`, which `Serialize` gives, and `Display` gives the command's text. The crate
//! prints nothing and writes no file. To run a schedule, pass [`Schedule::algorithm`] to a communicator of
//! `msccl-executor`.

#![forbid(unsafe_code)]
#![warn(missing_docs)]
#![deny(clippy::print_stdout, clippy::print_stderr, clippy::exit)]

mod advice;
mod by_name;
mod counts;
mod diagnostic;
mod emit;
mod error;
mod job;
mod machine;
mod prediction;
mod schedule;
mod selection;
pub mod size;
mod source;
mod synthesis;
mod table;
mod trace;
mod view;

pub use advice::{Advice, AdviceEntry, AdviceOptions, BestSchedule};
pub use counts::Traffic;
pub use diagnostic::{Diagnostic, Label, Step};
pub use emit::{Artifact, Emit, Format};
pub use error::{Error, Rejection, Result};
pub use job::{Job, LateRank};
pub use machine::{Description, Machine, Processors};
pub use msccl_algorithms::{Argument, Stage};
pub use msccl_compiler::xml::Target;
pub use msccl_compiler::{Code, CollectiveKind, Form, Placement, Protocol, Severity};
pub use msccl_executor::DataType;
pub use msccl_record::{CallKind, Choice as RecordedChoice};
pub use prediction::{
    Comparison, CriticalLine, Crossover, LinkLoad, MessageTime, PairTraffic, Prediction, StepTime,
    Timeline, UnevenComparison, UnevenPrediction,
};
pub use schedule::{ProgramFigures, Schedule, Summary};
pub use selection::{Alternative, Call, Choice, Explanation, Selection};
pub use source::{Builtin, Parameter, Source, builtins, format_source};
pub use synthesis::{Goal, Synthesis, SynthesisResult, SynthesisedFile};
pub use trace::Trace;
pub use view::{DEFAULT_VIEW_BYTES, Page};

/// For this project's own command and Python package. It is no part of the stable API.
#[doc(hidden)]
pub mod internal {
    pub use crate::counts::check_all_to_all;
    pub use crate::table::table;
    pub use crate::trace::{FORMAT, Record, TracedCall, TracedStep, VERSION, fingerprint};
}

#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
struct Manual;
