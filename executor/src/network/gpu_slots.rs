//! The Simple slots of a rank's inbox and outbox, where GPUDirect lets them be in the GPU's own memory, and after
//! them the places that [`super::pair_pool`] hands out for sends.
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
    /// A pair's place is laid out as its inbox and its outbox in host memory are, but only the slots are used.
    place_bytes: u64,
    places: u64,
}

impl GpuSlots {
    /// It has a place for each of so many `peers`, or enough places to fill `pool_bytes` if those are fewer.
    pub(super) fn new(layout: &ArenaLayout, peers: usize, pool_bytes: u64) -> GpuSlots {
        let (slots, place_bytes) = (layout.slots(Protocol::Simple), 2 * layout.network_pair.bytes);
        GpuSlots {
            start: 0,
            first_slot: slots.start,
            box_bytes: layout.half_bytes + slots.end - slots.start,
            place_bytes,
            places: pool_bytes.div_ceil(place_bytes).min(peers as u64),
        }
    }

    pub(super) fn bytes(self) -> u64 {
        2 * self.box_bytes + self.places * self.place_bytes
    }

    pub(super) fn at(self, start: Address) -> GpuSlots {
        GpuSlots { start, ..self }
    }

    /// The offsets of the pairs' places from [`GpuSlots::inbox`].
    pub(super) fn places(self) -> impl Iterator<Item = u64> {
        (0..self.places).map(move |it| self.first_slot + 2 * self.box_bytes + it * self.place_bytes)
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
