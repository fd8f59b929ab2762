//! Compiles collective schedules to thread-block programs, and proves those correct.
//!
//! A hand-written schedule can deadlock, race or sum the wrong chunks, and on a GPU that shows as a hang or
//! as silently wrong data. So every program is verified, by code that shares nothing with the passes that
//! made it.
//!
//! A [`Dataflow`] is the author's view: a sequential list of assignments to chunks on any rank. A
//! [`Program`] is the machine's view: for each rank, thread blocks of steps that run side by side. Lowering
//! turns the first into the second, and MSCCL XML is read straight into a `Program`. Only the verifier
//! turns a `Program` into a [`Verified`], and executors accept nothing else.

#![forbid(unsafe_code)]
#![deny(clippy::print_stdout, clippy::print_stderr, clippy::exit)]

mod attribution;
mod collective;
mod dataflow;
mod diagnostic;
mod fuse;
mod ids;
pub mod limits;
mod lower;
pub mod memory;
mod optimize;
pub mod parallel;
pub mod plan;
mod program;
mod schedule;
mod self_copies;
mod source;
mod verify;
pub mod xml;

pub use attribution::{Attribution, Attributions, Role, Share, Statement};
pub use collective::{Collective, CollectiveKind, Custom, Placement, Shape};
pub use dataflow::{Assignment, Calls, Dataflow, Hints};
pub use diagnostic::{Code, Diagnostic, Label, Severity};
pub use fuse::fuse;
pub use ids::{BlockId, Channel, Rank, StepRef};
pub use lower::{LowerOptions, lower, lower_each, replicate};
pub use optimize::{
    DIRECT_RANKS, Form, Hop, Origin, Provenance, Stages, Summation, Variant, optimize,
    optimize_in_stages, optimize_within,
};
pub use program::{
    Block, Buffer, Header, Operand, Program, Protocol, RankProgram, SizeRange, Slot, Step, Transfer,
};
pub use schedule::Schedule;
pub use source::{FileId, Location, Sources, Span};
pub use verify::{Verified, verify};
