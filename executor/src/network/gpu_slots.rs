//! The Simple slots of a rank's inbox and outbox, where GPUDirect lets them be in the GPU's own memory.
//!
//! They are one plain allocation, and no part of the arena. A NIC can register such memory through dma-buf and through
//! nvidia-peermem alike, its key lets a peer write nothing else, and it stays when a suspended arena loses its pages.

use crate::Address;
use msccl_compiler::Protocol;
use msccl_wiring::ArenaLayout;

/// Kernels find an odd call's slots half an arena after an even call's, so each box spans the gap between them.
#[derive(Clone, Copy)]
pub(crate) struct GpuSlots {
    start: Address,
    /// Where the first slot is in an arena, and the bytes from there to the end of the last.
    pub(super) first_slot: u64,
    box_bytes: u64,
}

impl GpuSlots {
    pub(super) fn bytes(layout: &ArenaLayout) -> u64 {
        2 * Self::at(0, layout).box_bytes
    }

    pub(super) fn at(start: Address, layout: &ArenaLayout) -> GpuSlots {
        let slots = layout.slots(Protocol::Simple);
        GpuSlots {
            start,
            first_slot: slots.start,
            box_bytes: layout.half_bytes + slots.end - slots.start,
        }
    }

    /// Where the inbox would start if it were a whole arena. Only its Simple slots exist.
    pub fn inbox(self) -> Address {
        self.start - self.first_slot
    }

    /// As [`GpuSlots::inbox`].
    pub fn outbox(self) -> Address {
        self.inbox() + self.box_bytes
    }

    /// Where a slot that has this offset in an inbox is in any rank's allocation.
    pub(super) fn offset_of(self, in_inbox: u64) -> u64 {
        in_inbox - self.first_slot
    }
}
