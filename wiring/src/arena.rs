//! The memory of a rank that its peers write to. One arena serves every program of a communicator.

use crate::{Budget, Capacity};
use msccl_compiler::Protocol;
use msccl_kernels::records::{
    EAGER_BYTES, ENDPOINT_HEAD_BYTES, ENVELOPE_BYTES, FIFO_HEAD_BYTES, Greeting, MAX_THREADS,
};
use std::ops::Range;

const MIB: u64 = 1 << 20;
const PAGE: u64 = 4096;

const GPU_TILE_BYTES: u64 = 128 << 10;
/// Across hosts a tile pays for system calls and a credit. A GPU has many slices in flight, and the
/// CPU only one.
const GPU_NETWORK_TILE_BYTES: u64 = 256 << 10;
const CPU_NETWORK_TILE_BYTES: u64 = 2 << 20;

/// Two halves, for even and odd calls, then two sets of message queues, and the relay's FIFOs.
/// A half starts with the greetings.
/// Each protocol has its own slots, so that no data is ever taken for a flag.
#[derive(Clone, Debug)]
pub struct ArenaLayout {
    pub progress: Range<u64>,
    ll: Range<u64>,
    ll128: Range<u64>,
    plain: Range<u64>,
    pub half_bytes: u64,
    /// For sends and receives.
    pub transfers: MessageQueues,
    /// For the shares of an all-to-all with counts on the host. A send may be pending across such a
    /// call, so the two cannot share a queue.
    pub shares: MessageQueues,
    pub relay: RelayFifos,
    pub bytes: u64,
    /// The ranks are on several hosts.
    pub networked: bool,
}

/// What the exchange routine needs for the messages from each peer. The offsets count from the arena.
#[derive(Clone, Copy, Debug)]
pub struct MessageQueues {
    /// For each peer.
    pub fifos: u32,
    pub heads: u64,
    pub slots: u64,
    pub slot_bytes: u32,
    /// Where the endpoints for each peer start, and the most data that one of their envelopes holds.
    /// The CPU has none.
    pub endpoints: u64,
    pub eager_bytes: u32,
    end: u64,
}

impl MessageQueues {
    /// `gpu_blocks` are those that a launch has for its messages, and `memory` is for the slots.
    fn new(
        heads: u64,
        ranks: u64,
        gpu_blocks: Option<u32>,
        memory: u64,
        largest_slot: u64,
    ) -> Self {
        let fifos = (u64::from(gpu_blocks.unwrap_or(1)) / (2 * ranks - 1)).clamp(1, 32);
        let slots = heads + (ranks * fifos * u64::from(FIFO_HEAD_BYTES)).next_multiple_of(PAGE);
        let slot_count = 2 * ranks * fifos;
        let slot_bytes = (memory / slot_count / PAGE * PAGE).clamp(PAGE, largest_slot);
        let eager_bytes = gpu_blocks.map_or(0, |_| (MIB / ranks / 64 * 64).min(EAGER_BYTES.into()));
        let mut queues = MessageQueues {
            fifos: fifos as u32,
            heads,
            slots,
            slot_bytes: slot_bytes as u32,
            endpoints: slots + slot_count * slot_bytes,
            eager_bytes: eager_bytes as u32,
            end: 0,
        };
        let endpoint = u64::from(ENDPOINT_HEAD_BYTES + 2 * queues.envelope_bytes());
        let end = queues.endpoints + gpu_blocks.map_or(0, |_| ranks * endpoint);
        queues.end = end.next_multiple_of(PAGE);
        queues
    }

    /// The room for an envelope and its data, in whole cache lines.
    pub fn envelope_bytes(&self) -> u32 {
        (ENVELOPE_BYTES + 2 * self.eager_bytes).next_multiple_of(128)
    }

    /// The offset of a FIFO's head, and of its first slot. Each peer's FIFOs are numbered in turn.
    pub fn fifo(&self, number: usize) -> (u64, u64) {
        let slots = 2 * u64::from(self.slot_bytes) * number as u64;
        (self.heads + number as u64 * u64::from(FIFO_HEAD_BYTES), self.slots + slots)
    }
}

/// The FIFOs of uneven all-to-alls: one for each peer and slice.
#[derive(Clone, Copy, Debug)]
pub struct RelayFifos {
    pub slices: u32,
    pub heads: u64,
    pub slots: u64,
    pub slot_bytes: u32,
}

impl RelayFifos {
    const MEMORY: u64 = 16 * MIB;
    /// Holds a bundle of 512 members.
    const LEAST_SLOT: u64 = 5 * PAGE;

    fn new(heads: u64, ranks: u64, most_slices: u64, largest_slot: u64) -> Self {
        let slices = (Self::MEMORY / (2 * ranks) / (32 << 10)).clamp(1, most_slices.max(1));
        let slot_bytes = Self::MEMORY / (2 * ranks * slices) / PAGE * PAGE;
        RelayFifos {
            slices: slices as u32,
            heads,
            slots: heads + (ranks * slices * u64::from(FIFO_HEAD_BYTES)).next_multiple_of(PAGE),
            slot_bytes: slot_bytes.clamp(Self::LEAST_SLOT, largest_slot) as u32,
        }
    }

    /// As [`MessageQueues::fifo`].
    pub fn fifo(&self, number: usize) -> (u64, u64) {
        let slots = 2 * u64::from(self.slot_bytes) * number as u64;
        (self.heads + number as u64 * u64::from(FIFO_HEAD_BYTES), self.slots + slots)
    }
}

impl ArenaLayout {
    /// There is no budget on the CPU.
    pub fn new(ranks: usize, budget: Option<&Budget>, networked: bool) -> Self {
        let ranks = ranks as u64;
        let gpu_blocks = budget.map(|it| it.resident(MAX_THREADS).min(it.threads / MAX_THREADS));
        let (flagged, plain, fifo_memory, largest_fifo_slot) = match (budget, networked) {
            (Some(_), false) => (8 * MIB, 32 * MIB, 32 * MIB, MIB),
            // Each rank pins two more arenas in host memory, as its inbox and its outbox.
            (Some(_), true) => (4 * MIB, 16 * MIB, 16 * MIB, MIB),
            (None, false) => (0, 16 * MIB, 8 * MIB, MIB / 8),
            (None, true) => (0, 16 * MIB, 16 * MIB, MIB),
        };
        let mut end = ranks * size_of::<Greeting>() as u64;
        let mut take = |bytes| {
            let start = end.next_multiple_of(PAGE);
            end = start + bytes;
            start..end
        };
        let (progress, ll, ll128, plain) =
            (take(MIB / 2), take(flagged), take(flagged), take(plain));
        let half_bytes = plain.end;

        let transfers =
            MessageQueues::new(2 * half_bytes, ranks, gpu_blocks, fifo_memory, largest_fifo_slot);
        let beside_greeter = budget
            .zip(gpu_blocks)
            .map(|(it, blocks)| blocks.min(it.resident(MAX_THREADS).saturating_sub(1)));
        let shares = MessageQueues::new(
            transfers.end,
            ranks,
            beside_greeter,
            fifo_memory / 2,
            largest_fifo_slot,
        );
        // Across hosts, each slice's messages cost the proxy time.
        let slices = u64::from(beside_greeter.unwrap_or(1)).min(if networked { 8 } else { 32 });
        let relay = RelayFifos::new(shares.end, ranks, slices, largest_fifo_slot);
        let bytes = relay.fifo((ranks * u64::from(relay.slices)) as usize).1;
        ArenaLayout {
            progress,
            ll,
            ll128,
            plain,
            half_bytes,
            transfers,
            shares,
            relay,
            bytes,
            networked,
        }
    }

    /// Within a half.
    pub fn slots(&self, protocol: Protocol) -> Range<u64> {
        match protocol {
            Protocol::Ll => self.ll.clone(),
            Protocol::Ll128 => self.ll128.clone(),
            Protocol::Simple => self.plain.clone(),
        }
    }

    /// What this arena and `budget` give a call.
    pub fn capacity(&self, budget: Option<Budget>) -> Capacity {
        let length = |range: Range<u64>| range.end - range.start;
        Capacity {
            budget,
            slot_bytes: Protocol::ALL.map(|protocol| length(self.slots(protocol))),
            progress_bytes: length(self.progress.clone()),
            tile_bytes: match (budget, self.networked) {
                (Some(_), false) => Some(GPU_TILE_BYTES),
                (Some(_), true) => Some(GPU_NETWORK_TILE_BYTES),
                (None, false) => None,
                (None, true) => Some(CPU_NETWORK_TILE_BYTES),
            },
        }
    }

    /// The parts that hold flags, which must start as zeros.
    pub fn flags(&self) -> [Range<u64>; 5] {
        let ArenaLayout { half_bytes: second, transfers, shares, .. } = *self;
        [
            0..self.plain.start,
            second..second + self.plain.start,
            transfers.heads..transfers.slots,
            transfers.endpoints..shares.slots,
            shares.endpoints..self.relay.slots,
        ]
    }
}
