//! The cost model: hops times a latency, plus bytes over a bandwidth.

use crate::{Form, Protocol, Variant};

/// The ranks' hardware.
#[derive(Clone, Debug)]
pub struct Topology {
    fence_us: f64,
    bytes_per_us: f64,
}

impl Topology {
    pub fn cpu(_ranks: usize, _nodes: usize) -> Self {
        Topology { fence_us: 0.0, bytes_per_us: 1e4 }
    }

    pub fn hopper(_ranks: usize, ranks_per_gpu: usize, _nodes: usize) -> Self {
        Topology { fence_us: 2.5, bytes_per_us: 3e6 / ranks_per_gpu as f64 }
    }
}

/// A program's time as a formula in its size.
#[derive(Clone, Debug)]
pub struct Estimate {
    hops: f64,
    /// Bytes that the busiest rank reads and writes for each byte of the call.
    traffic: f64,
    topology: Topology,
}

impl Estimate {
    pub fn new(variant: &Variant, topology: &Topology) -> Self {
        let program = variant.program();
        let (mut hops, mut chunks) = (0, vec![0; program.ranks.len()]);
        for (at, step) in program.steps() {
            hops = hops.max(at.step + u32::from(variant.form() == Form::Direct));
            for it in &step.transfers {
                let operands = it.sources.len() + it.destinations.len();
                chunks[at.rank.index()] += operands * it.count as usize;
            }
        }
        let busiest = chunks.into_iter().max().unwrap_or(0) as f64;
        let traffic = busiest / f64::from(program.shape().loop_chunks());
        Estimate { hops: hops.into(), traffic, topology: topology.clone() }
    }

    pub fn time_us(&self, bytes: u64, protocol: Protocol) -> f64 {
        let (hop_us, inflation) = match protocol {
            Protocol::Ll => (0.8, 2.0),
            Protocol::Ll128 => (1.0, 1.3),
            Protocol::Simple => (0.8 + self.topology.fence_us, 1.0),
        };
        2.5 + self.hops * hop_us
            + bytes as f64 * self.traffic * inflation / self.topology.bytes_per_us
    }
}
