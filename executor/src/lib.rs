//! Runs collectives, sends and mixture-of-experts calls on NVIDIA GPUs, AMD GPUs or the CPU.
//!
//! It does NCCL's job, but a collective runs a proved schedule, built in or the user's own, in place of a
//! fixed ring or tree. `libnccl.so` and the PyTorch back end are thin layers over this crate.
//!
//! Each rank opens a [`Device`] and joins a [`Communicator`], on which it enqueues [`Operation`]s. The
//! communicator picks a schedule for each call, or runs the [`Algorithm`] that the call names.
//! `examples/all_reduce.rs` is a whole program.
//!
//! What is documented here is the stable Rust API. Hidden items serve this project's own command, C library
//! and tests.

#![allow(unsafe_code)]
#![warn(missing_docs)]
#![deny(clippy::print_stdout, clippy::print_stderr, clippy::exit)]

mod algorithm;
mod communicator;
mod cpu;
mod experts;
mod inbox;
mod log;
mod machine;
mod mechanism;
mod network;
mod operation;
mod options;
mod ring;
mod uneven;

pub use algorithm::Algorithm;
pub use communicator::{Choice, Communicator, Group, Trace, TraceEvent};
pub use experts::{Combine, Crossing, Dispatch, Dispatcher, DispatcherConfig, RowLayout, Tokens};
pub use msccl_base::{Address, Error, ErrorKind, Result};
pub use msccl_devices::{Backend, Buffer, Device, Graph, OwnedStream, Registration, Stream};
pub use msccl_kernels::DataType;
pub use msccl_transport::bootstrap::{Job, UniqueId};
#[doc(hidden)]
pub use network::LEAST_ZERO_COPY_BYTES;
pub use operation::{Operation, ReduceOp, Scalar};
pub use options::Options;
pub use uneven::DeviceCounts;

/// For this project's own C library, command and tests. It is no part of the stable API.
#[doc(hidden)]
pub mod internal {
    pub use crate::communicator::{Lifecycle, MemoryUse, Refused, Specialise, Start};
    pub use crate::log::{log_unused, log_warning};
    pub use crate::mechanism::Mechanism;
    pub use crate::network::Traffic;
    pub use msccl_transport::bootstrap::{Interrupt, id_at};
}
