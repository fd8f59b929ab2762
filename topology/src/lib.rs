//! The machines that a job runs on, as one graph of devices and links. The cost model, selection and
//! synthesis all take their rates and routes from it.
//!
//! A [`Host`] is one machine: a preset, a TOML description, or an [`inventory`] of its hardware from NCCL's
//! XML or from detection. Hosts around a network make a [`Topology`], whose [`Graph`] has a vertex for each
//! GPU, switch, CPU and NIC, and an edge for each direction of a link. [`RouteTree`] gives the links that
//! traffic between two GPUs takes.
//!
//! The crate knows nothing of schedules.

mod cluster;
mod cuts;
mod description;
mod domains;
mod foreign;
mod gpu_direct;
mod graph;
mod host;
pub mod inventory;
mod network;
mod parameters;
mod path;
mod peer_level;
mod presets;
mod rdma;
mod routes;
mod transport;
mod write;

pub use cuts::{Cut, Cuts};
pub use foreign::{foreign_json, without_styling};
pub use gpu_direct::GpuDirectRules;
pub use graph::{Graph, Hardware, Kind, Link, LinkId, Part, PartId, Topology};
pub use host::Host;
pub use parameters::{Parameters, us_per_byte};
pub use path::{Path, PathKind};
pub use peer_level::PeerLevel;
pub use presets::{PRESETS, split_nodes};
pub use rdma::RdmaRules;
pub use routes::RouteTree;
pub use transport::Transport;

/// The most GPUs in a topology.
pub const GPU_LIMIT: usize = 4096;
/// The most links in a topology, and the most parts.
const LINK_LIMIT: usize = 1 << 20;

/// For a message: the first few items, and a count of the rest.
pub fn abridge(items: impl IntoIterator<Item = String>, separator: &str) -> String {
    let mut items = items.into_iter();
    let shown = items.by_ref().take(8).collect::<Vec<_>>().join(separator);
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
