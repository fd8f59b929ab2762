//! The model against the bus bandwidths that others have published for NCCL on hosts of 8 H100s.

use crate::{assert_near, builtin, data};
use msccl_compiler::{Protocol, Schedule, Variant};
use msccl_cost::Transport;
use msccl_cost::{Host, SimulateOptions, Topology, simulate, wire_on};

const GIB: u64 = 1 << 30;

/// As NCCL runs there: its NICs reach the GPUs' memory, each connection has a buffer of its own, and
/// each of `channels` moves slices of up to 1 MiB.
fn with_nccl(nodes: usize, channels: u32) -> Topology {
    let mut topology = Host::preset("dgx-h100", 0).unwrap().cluster(Some(nodes)).unwrap();
    topology.parameters.staging_bytes = Some([f64::INFINITY; 3]);
    topology.parameters.tile_bytes = Some(f64::from(channels << 20));
    // NCCL's kernel overlaps its loads and stores, and ours needs more blocks to fill the same links.
    topology.parameters.job_blocks = Some(2 * channels);
    topology.over(Transport::GpuDirect)
}

/// `laps` is how often the buffer goes round the ring.
fn bus_gb_per_s(ring: &Schedule, topology: &Topology, laps: f64) -> f64 {
    let wired = wire_on(&Variant::written(&ring.proofs()[0]).into(), Protocol::Simple, topology);
    let options = SimulateOptions { bytes: GIB, ..SimulateOptions::default() };
    let ranks = topology.ranks() as f64;
    laps * (ranks - 1.0) / ranks * GIB as f64 / simulate(&wired, topology, options).time_us / 1e3
}

#[test]
fn a_ring_all_gather_on_one_host_reaches_what_nccl_does() {
    let found = bus_gb_per_s(&builtin("allgather_ring", 8, 1), &with_nccl(1, 16), 1.0);
    assert_near(found, 365.0, 0.1, "GB/s");
}

/// The figure is that of the scan in stas00/ml-engineering, which is the same for 4 to 16 hosts.
#[test]
fn nccls_ring_all_reduce_is_within_15_percent_of_its_published_figure() {
    for nodes in [4, 8] {
        let ring = builtin(&data("nccl_ring.msccl"), 8 * nodes, nodes);
        let found = bus_gb_per_s(&ring, &with_nccl(nodes, 16), 2.0);
        println!("{nodes} hosts: {found:.0} GB/s");
        assert_near(found, 350.0, 0.15, &format!("GB/s on {nodes} hosts"));
    }
}
