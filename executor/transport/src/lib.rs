//! How ranks find each other, and how bytes cross the network.
//!
//! The *bootstrap* does what NCCL's does: from a unique id, it connects a communicator's ranks by sockets,
//! over which they exchange small records such as IPC handles. The data of calls between hosts goes over
//! UCX, which is loaded at run time and provides InfiniBand, RoCE and TCP. The crate knows nothing of what
//! the bytes mean.

#![allow(unsafe_code)]
#![deny(clippy::print_stdout, clippy::print_stderr, clippy::exit)]

pub mod bootstrap;
mod interface;
mod signer;
pub mod ucx;

pub use signer::Signer;

use msccl_base::{Address, Error, ErrorKind, Result, host, variables};
