//! What the runtime would agree on at start-up, if it ran on a described machine.

use crate::{Parameters, Topology};
use msccl_compiler::{Protocol, Variant};
use msccl_wiring::{ArenaLayout, Budget, Capacity, Path, Paths, Wired, wire};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// The model's GPUs have NVIDIA's warps, and its cache lines for LL128.
const WARP_LANES: u32 = 32;
const LINE_LANES: u32 = 8;

/// The paths between the first `ranks` ranks of `topology`. Those of a host allow everything.
pub fn paths_on(topology: &Topology, ranks: usize) -> Paths {
    let between = Path::Network { zero_copy: topology.parameters.multiprocessors.is_none() };
    Paths::new((0..ranks).map(|rank| rank / host_ranks(topology)), Path::IDEAL, between)
}

/// `variant` as the runtime would wire it on `topology`, which must hold its ranks.
pub fn wire_on(variant: &Arc<Variant>, protocol: Protocol, topology: &Topology) -> Wired {
    // The CPU back end runs every protocol as Simple.
    let protocol = topology.parameters.multiprocessors.map_or(Protocol::Simple, |_| protocol);
    wire(variant, protocol, &paths_on(topology, variant.program().shape().ranks))
}

fn host_ranks(topology: &Topology) -> usize {
    topology.ranks() / topology.nodes()
}

/// How a program's ranks lie on a topology.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Machine {
    ranks: usize,
    pub ranks_per_gpu: usize,
    networked: bool,
}

impl Machine {
    pub fn of(topology: &Topology, ranks: usize) -> Machine {
        Machine {
            ranks,
            ranks_per_gpu: topology.ranks_per_gpu(),
            networked: ranks > host_ranks(topology),
        }
    }

    /// The executor's own, but for the room that the parameters may state.
    pub fn capacity(self, device: &Parameters) -> Capacity {
        let budget = device.multiprocessors.map(|multiprocessors| Budget {
            resident: Budget::promised(multiprocessors).map(|it| it / self.ranks_per_gpu as u32),
            threads: Budget::default_threads(self.ranks, self.ranks.div_ceil(self.ranks_per_gpu)),
            warp_lanes: WARP_LANES,
            line_lanes: LINE_LANES,
        });
        let own = ArenaLayout::new(self.ranks, budget.as_ref(), self.networked).capacity(budget);
        let stated = device.staging_bytes.map(|bytes| bytes.map(|it| it as u64));
        Capacity { slot_bytes: stated.unwrap_or(own.slot_bytes), ..own }
    }
}
