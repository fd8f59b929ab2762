//! Turns checked programs and the size of a call into one launch, and checks that launch too.
//!
//! ```text
//! Executable (+ fallback) + Site + size --plan_launch--> LaunchPlan --check_launch--> CheckedLaunch
//! ```
//!
//! A wired program has no sizes, so its check cannot know the grid, the tiles, which program runs
//! when a rank withholds its buffers, or the arguments of a short routine. [`plan_launch`] decides
//! those. [`check_launch`] trusts none of it, and an executor launches only its result.

mod check;
mod plan;
mod short;

pub use check::{CheckedLaunch, check_launch};
pub use plan::plan_launch;

use crate::{ArenaLayout, Executable, Grid, Linked};
use msccl_compiler::Rank;
use msccl_kernels::Routine;
use msccl_kernels::records::Launch;

/// A rank's part of a checked program, and the device address of its placed pages.
#[derive(Clone, Copy)]
pub struct Loaded<'a> {
    pub executable: &'a Executable,
    pub pages: u64,
}

/// The programs of one launch.
#[derive(Clone, Copy)]
pub struct LaunchPrograms<'a> {
    pub first: Loaded<'a>,
    /// The staged form that runs in place of a direct one if any rank withholds its buffers.
    pub fallback: Option<Loaded<'a>>,
    /// The ranks with which the launch swaps call headers, and the device address of their list.
    pub peers: (&'a [Rank], u64),
}

/// What one rank of a communicator launches on.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub layout: &'a ArenaLayout,
    /// As [`Executable::place`] takes them.
    pub arenas: &'a [u64],
    /// Whether some rank's buffers may turn out to be beyond its peers' reach.
    pub may_withhold: bool,
}

/// A call's segment, and what its op needs of a program's [`crate::wired::Values`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Elements {
    pub count: u64,
    pub bytes_each: u64,
    /// Each input is multiplied by a scalar when a move first reads it.
    pub scales_inputs: bool,
    /// A sum is divided by the number of ranks in the move that completes it.
    pub divides_sums: bool,
}

/// The fields are open, since nothing trusts them before [`check_launch`].
#[derive(Clone, Copy, Debug)]
pub struct LaunchPlan {
    /// Without the call's buffers and scalar.
    pub launch: Launch,
    pub routine: Routine,
    pub grid: Grid,
    /// A short routine and its arguments, which may run in place of `routine`.
    pub short: Option<Linked>,
}
