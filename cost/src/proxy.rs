//! What a rank's proxy thread costs over TCP, where it makes every system call and copies every byte. Over RDMA the
//! NIC does that work.
//!
//! The figures are from processes that posed as hosts. A message is charged to the proxies at both of its ends.

use msccl_topology::us_per_byte;
use msccl_wiring::{Crossing, Path};

pub(crate) const MESSAGE_US: f64 = 10.0;
const GB_PER_S: f64 = 4.0;
/// What the two network stacks add to the latency of the links.
const LATENCY_US: f64 = 20.0;

pub(crate) fn is_loaded_by(path: Path) -> bool {
    path == Path::Network(Crossing::Tcp)
}

pub(crate) fn latency_us(path: Path) -> f64 {
    if is_loaded_by(path) { LATENCY_US } else { 0.0 }
}

pub(crate) fn byte_us() -> f64 {
    us_per_byte(GB_PER_S)
}

/// As reports show it among the links.
pub(crate) fn name(rank: usize) -> String {
    format!("proxy of rank {rank}")
}
