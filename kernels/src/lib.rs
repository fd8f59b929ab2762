//! The device source of the interpreter, and the records that it shares with the host.
//!
//! One source serves CUDA, HIP and, behind a shim, a host C++ compiler. It includes no
//! header, so a run-time compiler needs no toolkit beside it.

#![deny(clippy::print_stdout, clippy::print_stderr, clippy::exit)]

pub mod arithmetic;
mod element;
pub mod records;
mod source;

pub use element::{DataType, Fp8Flavour, Reduction};
pub use source::{KernelSpec, Routine};

/// The sizes that a block may have.
pub const THREAD_COUNTS: [u32; 6] = [32, 64, 128, 256, 512, 1024];
