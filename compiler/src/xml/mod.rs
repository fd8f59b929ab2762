//! MSCCL XML, in every dialect that upstream's tools write and its runtimes read.

mod read;
mod step_type;
mod write;

pub use read::{ReadOptions, read, states_root};
pub use write::{Target, write};

/// The `maxBytes` that stands for no upper end where 0 may not.
const UNBOUNDED_BYTES: u64 = i64::MAX as u64;
