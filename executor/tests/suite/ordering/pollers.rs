//! Counts the warps of a launch that poll one sector of host memory.
//!
//! An NVIDIA GPU makes such loads one after the other, at a trip across PCIe each, and every system fence on the GPU
//! waits for them all. docs/internals/topology.md has the figures.

use crate::emulated::shim::{Event, Operation, Site};
use msccl_base::Address;
use msccl_kernels::records::SECTOR_BYTES;
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;

/// The sector that the most warps have polled.
#[derive(Clone, Debug, Default)]
pub(crate) struct Crowd {
    pub warps: usize,
    /// The file and the line of one of the loads.
    pub place: String,
}

/// Of one launch.
#[derive(Default)]
pub(super) struct Pollers(FxHashMap<Address, (FxHashSet<u32>, Site)>);

impl Pollers {
    pub fn see(&mut self, event: &Event, warp_lanes: u32) {
        use Operation::*;
        // A timeout reads the host's abort flag, but only every few milliseconds.
        let is_look = || event.operation == LoadRelaxed && event.site.file() == "wait.h";
        if matches!(event.operation, LoadLine | LoadRelaxed | LoadAcquire) && !is_look() {
            let sector = self.0.entry(event.address - event.address % u64::from(SECTOR_BYTES));
            sector
                .or_insert((FxHashSet::default(), event.site))
                .0
                .insert(event.thread / warp_lanes);
        }
    }

    pub fn largest_crowd(&self, gpu_memory: &[Range<Address>]) -> Crowd {
        let is_on_host = |sector: &Address| !gpu_memory.iter().any(|it| it.contains(sector));
        let largest =
            self.0.iter().filter(|it| is_on_host(it.0)).map(|it| it.1).max_by_key(|it| it.0.len());
        largest.map_or_else(Crowd::default, |(warps, site)| Crowd {
            warps: warps.len(),
            place: format!("{}:{}", site.file(), site.line),
        })
    }
}
