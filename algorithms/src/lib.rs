//! The built-in schedules, and the loader that turns a name or a path into a proved schedule.
//!
//! The built-ins, such as the ring and the tree, are ordinary sources in the schedule language that ship
//! inside the binary. They, users' sources, MSCCL XML and stored plans all go through the same loader, so
//! none can reach the executor without a proof.

mod builtins;
pub mod invocation;
mod load;
mod reorder;
mod source;
mod text;

pub use builtins::Builtin;
pub use load::{
    LoadError, LoadOptions, Loaded, OTHER_RANKS, Rejection, Stage, load, load_dataflow, load_text,
    load_with_progress, read_schedule,
};
pub use msccl_dsl::Argument;
pub use reorder::Order;
pub use source::{import, libraries};
pub use text::{read_text, read_text_within};
