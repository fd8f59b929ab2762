//! Built-in schedules, and the loading of users' schedules.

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
