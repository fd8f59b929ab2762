//! Communicators, and the back ends that run proved schedules.
//!
//! Each rank opens a [`Device`] and joins a [`Communicator`], on which it enqueues [`Operation`]s.
//! The communicator picks a schedule for each call, or runs the [`Algorithm`] that the call names.
//!
//! What is documented here is the stable Rust API. Hidden items serve the `msccl` command only.

#![allow(unsafe_code)]
#![deny(clippy::print_stdout, clippy::print_stderr, clippy::exit)]

mod algorithm;
mod communicator;
mod cpu;
mod device;
mod error;
mod host;
mod interface;
mod log;
mod network;
mod operation;
mod options;
mod plan;
mod rendezvous;
#[doc(hidden)]
pub mod toolchain;
#[doc(hidden)]
pub mod trial;

pub use algorithm::Algorithm;
pub use communicator::{Choice, Communicator, Group, Registration, Trace, TraceEvent};
pub use device::{Address, Backend, Buffer, Device, Graph, OwnedStream, Stream};
pub use error::{Error, ErrorKind, Result};
pub use log::log_warning;
pub use msccl_kernels::DataType;
pub use operation::{Operation, ReduceOp, Scalar};
pub use options::Options;
pub use rendezvous::{Job, UniqueId};

#[cfg(test)]
mod suite;
