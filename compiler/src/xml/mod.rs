//! MSCCL XML, in every dialect that upstream's tools write and its runtimes read.

mod read;
mod step_type;

pub use read::{ReadOptions, read};
