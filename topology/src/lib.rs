//! The machines that a job runs on, as one graph.
//!
//! A [`Host`] is one machine: a preset, a TOML description or NCCL's XML. Hosts around a network
//! make a [`Topology`], whose [`Graph`] has a vertex for each GPU, switch, CPU and NIC, and an edge
//! for each direction of a link. [`Routes`] gives the links that traffic between two GPUs takes.
//!
//! The crate knows nothing of schedules.

mod cluster;
mod description;
mod graph;
mod host;
mod nccl;
mod network;
mod parameters;
mod presets;
mod routes;

pub use graph::{Graph, Kind, Link, LinkId, Part, PartId, Topology};
pub use host::Host;
pub use parameters::{Parameters, us_per_byte};
pub use presets::PRESETS;
pub use routes::Routes;

/// The most GPUs in a topology.
pub const GPU_LIMIT: usize = 4096;
/// The most links in a topology, and the most parts.
const LINK_LIMIT: usize = 1 << 20;
