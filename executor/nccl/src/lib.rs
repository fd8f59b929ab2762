//! `libnccl.so`: NCCL's C interface over [`msccl_executor`], so that a program which was built for NCCL
//! runs on msccl unchanged. `include/nccl.h` declares it.
//!
//! Every entry point trusts its caller as NCCL's does: a pointer that is not null points at what the header
//! says, a stream is live, and buffers outlive the work that is enqueued on them. Handles are numbers, not
//! pointers, so a null, stale or foreign one is an error.

#![allow(unsafe_code, non_snake_case)]
#![deny(clippy::print_stdout, clippy::print_stderr, clippy::exit)]

mod algorithms;
mod background;
mod calls;
mod comm;
mod config;
mod configured_calls;
mod creation;
mod device;
mod experts;
mod group;
mod lifetime;
mod memory;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod numbered;
mod profiling;
mod properties;
mod reductions;
mod regrouping;
mod status;
mod uneven;
mod unsupported;
