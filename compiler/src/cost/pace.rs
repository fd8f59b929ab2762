//! What a program's parts cost at one size and protocol. The simulator and the estimate both take
//! every time from here, except those of the links.

use super::Parameters;
use super::parameters::us_per_byte;
use super::workload::{Load, Outline};
use crate::Protocol;

/// The least of a chunk that a tile takes, however little staging memory there is.
const LEAST_TILE_BYTES: f64 = 128.0;

pub(super) struct Pace {
    pub tiles: f64,
    /// One chunk's share of a tile, plain and in a message.
    pub plain_bytes: f64,
    pub wire_bytes: f64,
    /// When the first step can start.
    pub start_us: f64,
    pub flag_us: f64,
    pub fence_us: f64,
    step_us: f64,
    operand_us: f64,
    block_us_per_byte: f64,
    memory_us_per_byte: f64,
}

impl Pace {
    pub fn new(outline: &Outline, device: &Parameters, bytes: u64, protocol: Protocol) -> Self {
        let index = protocol as usize;
        let widening = match protocol {
            Protocol::Ll => 2.0,
            Protocol::Ll128 => 16.0 / 15.0,
            Protocol::Simple => 1.0,
        };
        let chunk_bytes = bytes as f64 / outline.loop_chunks;
        let sharers = outline.ranks_per_gpu * outline.blocks;
        let room = device.staging_bytes[index] / (outline.slots * widening);
        let preferred = device.tile_bytes / sharers;
        let tiles = if !outline.pipelines || chunk_bytes <= room.min(preferred) {
            1.0
        } else {
            // Two tiles are in flight, so each has half of the room.
            (chunk_bytes / preferred.min(room / 2.0).max(LEAST_TILE_BYTES)).ceil()
        };
        let plain_bytes = chunk_bytes / tiles;

        let Load { plain, messages } = outline.load;
        let traffic = f64::from(plain) + f64::from(messages) * widening;
        let staged = f64::from(messages) * widening;
        let working_set = outline.buffers * chunk_bytes + staged * plain_bytes;
        let missed = device.miss_rate(working_set) * (outline.buffers + staged).min(traffic);
        let memory_us_per_byte = (missed / traffic * us_per_byte(device.memory_gb_per_s))
            .max(us_per_byte(device.cache_gb_per_s));

        let greeting_us = outline.greeting_us.map_or(0.0, |route| route + device.greeting_us);
        Pace {
            tiles,
            plain_bytes,
            wire_bytes: plain_bytes * widening,
            start_us: device.launch_us + greeting_us,
            flag_us: device.flag_us[index],
            fence_us: if protocol == Protocol::Simple { device.fence_us } else { 0.0 },
            step_us: device.step_us[index],
            operand_us: device.operand_us[index],
            block_us_per_byte: us_per_byte(device.threads_gb_per_s[index]) * sharers,
            memory_us_per_byte,
        }
    }

    /// What a step takes before its bytes flow. One that only waits has no width.
    pub fn setup_us(&self, width: u32) -> f64 {
        if width == 0 { 0.0 } else { self.step_us + f64::from(width) * self.operand_us }
    }

    /// How long a block's own threads need for `load`.
    pub fn threads_us(&self, load: Load) -> f64 {
        self.bytes(load) * self.block_us_per_byte
    }

    /// How long `load` keeps a GPU's memory system busy.
    pub fn memory_us(&self, load: Load) -> f64 {
        self.bytes(load) * self.memory_us_per_byte
    }

    pub fn bytes(&self, load: Load) -> f64 {
        f64::from(load.plain) * self.plain_bytes + f64::from(load.messages) * self.wire_bytes
    }
}
