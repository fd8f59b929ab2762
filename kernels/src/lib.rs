//! The GPU kernels as source text, and the records that host and device share.
//!
//! The kernels are compiled at run time, by NVRTC or hipRTC, for the GPU that is there and for one type and
//! reduction op. So building this project needs no GPU toolkit. One source, in `device/`, serves CUDA, HIP
//! and, behind the shim in `host/`, a CPU emulator for tests. It includes no header, so the run-time compiler
//! needs no toolkit beside it either. To read it, start with `device/interpreter.h` and `device/handshake.h`.

#![deny(clippy::print_stdout, clippy::print_stderr, clippy::exit)]

pub mod arithmetic;
mod element;
pub mod records;
mod source;

pub use element::{DataType, Fp8Flavour, Reduction};
pub use source::{KernelSpec, Routine};

/// The sizes that a block may have.
pub const THREAD_COUNTS: [u32; 6] = [32, 64, 128, 256, 512, 1024];
