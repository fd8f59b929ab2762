//! The cost model: how long a wired program takes on a described machine.
//!
//! A [`Topology`] has the links, and [`Parameters`] has what the executor's own work costs. Both
//! views of a program start from one `Workload` (its steps, their order and the links that they
//! load) and one `Pace` (its tiles and rates at one size). [`simulate`] plays those out event by
//! event. An [`Estimate`] folds them into a formula, which is quick enough to choose by.
//!
//! Only addition, multiplication and division go into a time, so every host gets the same bits.

#![forbid(unsafe_code)]
#![deny(clippy::print_stdout, clippy::print_stderr, clippy::exit)]

mod bounds;
mod estimate;
mod extrapolation;
mod machine;
mod pace;
mod paths;
mod simulation;
mod simulator;
mod uneven;
mod workload;

pub use bounds::{Bounds, lower_bounds};
pub use estimate::Estimate;
pub use extrapolation::Extrapolation;
pub use machine::{paths_at_level, paths_on, route_on, wire_along, wire_on};
pub use msccl_topology::{Host, PRESETS, Parameters, Topology};
pub use paths::check_paths;
pub use simulation::{CriticalStep, LinkUse, Message, Simulation, StepTime, Timeline};
pub use simulator::{SimulateOptions, simulate};
pub use uneven::{UnevenSimulation, simulate_uneven};
