//! Synthesised schedules, judged by what their compiled programs send over each link.

mod bounds;
mod choices;
mod machines;
mod optima;
mod traffic;

use msccl_compiler::{Collective, CollectiveKind, Rank};
use msccl_synthesis::Request;
use msccl_topology::Topology;

/// With rank 0 as the root, if there is one.
fn request(topology: &Topology, kind: CollectiveKind) -> Request<'_> {
    Request::new(topology, Collective::standard(kind, Rank(0)).unwrap())
}
