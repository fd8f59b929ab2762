//! How ranks find each other, and how bytes cross the network. It knows nothing of what they mean.

#![allow(unsafe_code)]
#![deny(clippy::print_stdout, clippy::print_stderr, clippy::exit)]

pub mod bootstrap;
mod interface;
mod signer;
pub mod ucx;

pub use signer::Signer;

use msccl_base::{Address, Error, ErrorKind, Result, host, variables};
