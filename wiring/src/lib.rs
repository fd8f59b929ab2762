//! Maps a proved program onto real hardware: staging buffers, flags, fences and the network.
//!
//! ```text
//! Variant + Protocol + Paths --wire--> Wired --check--> Checked --encode(rank)--> Executable
//! Executable + the size of a call --plan_launch--> LaunchPlan --check_launch--> CheckedLaunch
//! ```
//!
//! The proof assumes that a send never blocks and that a wait or a message orders all memory. A GPU has
//! finite buffers and a weak memory model, and *wiring* bridges the two. [`wire`] decides each message's
//! slot and protocol, each flag, credit and fence, and what the network's proxy thread forwards. [`check`]
//! trusts none of those decisions, and only its result can be encoded for the kernel. The cost model reads
//! the same [`Wired`] program, so it predicts what really runs.
//!
//! A wired program has no sizes. [`launch`] cuts a call to fit it and checks that too, and [`Tile`] gives
//! the addresses. [`flows`] does the same for calls whose lengths only the device knows, and for sends.
//! This crate knows no driver and no socket.

#![forbid(unsafe_code)]
#![deny(clippy::print_stdout, clippy::print_stderr, clippy::exit)]

mod arena;
mod budget;
mod check;
mod encode;
pub mod flows;
mod geometry;
pub mod launch;
mod path;
mod tile;
mod wire;
pub mod wired;

pub use arena::ArenaLayout;
pub use budget::{Budget, GATED_BYTES, Grid, OVERLAPPING_THREADS};
pub use check::{Checked, Fault, Rule, check};
pub use encode::{Connection, Executable, Linked, OWN_BOXES};
pub use geometry::{Capacity, Chunking, Footprint, Processor, Tiles, Unfit};
pub use path::{Crossing, Path, Paths};
pub use tile::{Tile, progress};
pub use wire::{peers::tree_peers, wire};
pub use wired::Wired;

use msccl_compiler::{DIRECT_RANKS, limits};
use msccl_kernels::records::{MAX_DIRECT_RANKS, STEP_BITS};

// The compiler and the kernel do not know each other, so their limits meet here.
const _: () = assert!(DIRECT_RANKS == MAX_DIRECT_RANKS as usize);
const _: () = assert!(limits::STEPS + 1 < 1 << STEP_BITS);
