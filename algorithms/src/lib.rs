//! Built-in schedules, the loading of users' schedules, and selection among them.

mod load;

pub use load::{LoadError, LoadOptions, Loaded, Rejection, Stage, load, load_with_progress};
