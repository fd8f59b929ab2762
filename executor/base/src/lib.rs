//! What all of the executor's crates need: one error type, who this host and process are, their
//! settings, what ends a wait, and the cache on disk.

#![allow(unsafe_code)]
#![deny(clippy::print_stdout, clippy::print_stderr, clippy::exit)]

pub mod cache;
mod cache_lock;
mod error;
pub mod fork;
pub mod host;
pub mod parts;
pub mod variables;
pub mod wait;

pub use error::{Error, ErrorKind, Result, lock};

/// An address in a device's memory. On the CPU it is a pointer.
pub type Address = u64;
