//! Built-in schedules, the loading of users' schedules, and selection among them.

mod builtins;
mod cache;
mod invocation;
mod load;
mod reorder;
mod select;
mod source;

pub use builtins::Builtin;
pub use load::{
    LoadError, LoadOptions, Loaded, Rejection, Stage, load, load_dataflow, load_text,
    load_with_progress,
};
pub use msccl_dsl::Argument;
pub use select::{
    Candidate, Encoded, Explanation, Fabric, Reach, ScheduleFile, SelectError, Selection, Selector,
    Settings, TuningBuilder, TuningTable, Verdict, read_text, read_text_within,
};
pub use source::{import, libraries};
