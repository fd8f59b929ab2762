//! Built-in schedules, the loading of users' schedules, and selection among them.

mod builtins;
mod load;
mod source;

pub use builtins::Builtin;
pub use load::{LoadError, LoadOptions, Loaded, Rejection, Stage, load, load_with_progress};
