//! The cost model: how long a program would take on a described machine. It lets the runtime choose a
//! schedule, and an author judge one, without running it on that machine.
//!
//! A [`Topology`] has the links, and [`Parameters`] has what the executor's own work costs. There are two
//! predictions, and both start from one `Workload` (the program's steps, their order and the links that
//! they load) and one `Pace` (its tiles and rates at one size). [`simulate`] plays those out event by
//! event. An [`Estimate`] folds them into a formula, which is quick enough to choose by at run time.
//!
//! Only addition, multiplication and division go into a time, so every host gets the same bits, and all
//! ranks make the same choice.

#![forbid(unsafe_code)]
#![deny(clippy::print_stdout, clippy::print_stderr, clippy::exit)]

mod bounds;
mod estimate;
mod extrapolation;
mod machine;
mod pace;
mod paths;
mod proxy;
mod simulation;
mod simulator;
mod uneven;
mod workload;

pub use bounds::{Bounds, lower_bounds};
pub use estimate::Estimate;
pub use extrapolation::Extrapolation;
pub use machine::{paths_at_level, paths_on, route_on, wire_along, wire_on};
pub use msccl_topology::{Host, PRESETS, Parameters, Topology, Transport};
pub use paths::check_paths;
pub use simulation::{CriticalStep, LinkUse, Message, Simulation, StepTime, Timeline};
pub use simulator::{SimulateOptions, simulate};
pub use uneven::{UnevenSimulation, simulate_uneven};
