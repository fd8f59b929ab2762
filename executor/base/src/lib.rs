//! What all of the executor's crates need: one error type, the identity of this host and process, the
//! environment's variables, timeouts and aborts for waits on the host, and the cache on disk. It is a crate
//! of its own so that the device layer and the transport can share these without knowing each other.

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
