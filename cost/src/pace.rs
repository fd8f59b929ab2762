//! A program's *pace*: how a call of one size is cut into tiles, and how long the GPU's own work on each
//! takes. The simulator and the estimate both take every time from here, except those of the links.

use crate::Parameters;
use crate::workload::{Chunks, Load, Outline};
use msccl_compiler::Protocol;

use msccl_topology::us_per_byte;
use msccl_wiring::{Capacity, Crossing, Footprint, Grid, OVERLAPPING_THREADS, Tiles};

/// Chunks up to this size are cut as the executor cuts them. Larger ones get more of the same tiles.
const LARGEST_CUT_BYTES: f64 = (1u64 << 40) as f64;

pub(crate) struct Pace {
    pub tiles: f64,
    /// How many tiles a sender may be ahead of its receivers.
    pub in_flight: u32,
    /// Each slice sends its own part of a message across the network.
    pub slices: f64,
    /// On the CPU, the thread that copies also moves the network's bytes, and so the two do not overlap.
    pub is_own_proxy: bool,
    /// One chunk's share of a tile, plain and in a message.
    pub plain_bytes: f64,
    wire_bytes: f64,
    /// When the first step can start.
    pub start_us: f64,
    pub flag_us: f64,
    pub fence_us: f64,
    step_us: f64,
    operand_us: f64,
    move_us: f64,
    /// The moves that a block runs side by side.
    moves_at_once: u32,
    load_us_per_byte: f64,
    store_us_per_byte: f64,
    /// The memory's time for one chunk's share of a tile.
    plain_us: f64,
    message_us: f64,
    contention_weight: f64,
    overlap_weight: f64,
}

impl Pace {
    /// `tiles` takes the place of the number that the executor would cut.
    pub fn new(outline: &Outline, device: &Parameters, bytes: u64, tiles: Option<u64>) -> Self {
        let (footprint, capacity) = (outline.footprint, outline.machine.capacity(device));
        let (protocol, index) = (footprint.protocol, footprint.protocol as usize);
        let widening = footprint.widening(&capacity);
        let chunk_bytes = bytes as f64 / outline.loop_chunks;
        let ranks_per_gpu = outline.machine.ranks_per_gpu as f64;
        let sharers = ranks_per_gpu * f64::from(footprint.blocks);
        let stated_tile = device.tile_bytes.map(|it| it / sharers);
        let grid = grid_of(&footprint, &capacity, chunk_bytes);
        let (cut, Tiles { short, in_flight, slices: cut_slices, .. }) =
            count_tiles(&footprint, (grid, capacity), chunk_bytes, stated_tile);
        let tiles = tiles.map_or(cut, |it| it.max(1) as f64);
        let weight = |weights: [f64; 3]| if short && tiles == 1.0 { weights[index] } else { 1.0 };
        let launch_us = device.launch_us * weight(device.short_launch_weight);
        let decoding = weight(device.short_step_weight);
        let plain_bytes = chunk_bytes / tiles;
        let wire_bytes = plain_bytes * widening;

        let (memory_us_per_byte, miss_rate) = memory(outline, device, chunk_bytes, tiles, widening);
        let miss_us = if protocol == Protocol::Simple { 0.0 } else { miss_rate * device.miss_us };
        let crowd = sharers * f64::from(footprint.width) * plain_bytes;
        let crowding = crowd / (crowd + device.crowd_bytes[index]);
        let fence_us = device.fence_us + crowding * device.crowded_fence_us;
        let handshake_us = outline.handshake_us.map_or(0.0, |route| route + device.greeting_us);
        let neighbours_us = (ranks_per_gpu - 1.0) * device.neighbour_us;
        let late_start_us = match grid {
            Grid { is_gated: true, .. } => device.gate_us,
            Grid { threads, .. } if threads > OVERLAPPING_THREADS => device.full_blocks_us,
            _ => 0.0,
        };
        let overlap_weight = match outline.handshake_us {
            // The direct form starts only when all ranks have ended the call before.
            Some(_) => 1.0,
            // A gate waits for that too, but only of the ranks one hop on.
            None if grid.is_gated => device.overlap_weight.max(1.0 / outline.hops.max(1.0)),
            None => device.overlap_weight,
        };
        // A block of the program has a multiprocessor in each slice, and no more than the call may take.
        let slices = f64::from(grid.workers / footprint.blocks);
        let shares =
            device.multiprocessors.map_or(sharers, |it| sharers.max(f64::from(it) / slices));
        let block_us_per_byte = us_per_byte(device.threads_gb_per_s[index])
            * shares
            * weight(device.short_threads_weight);
        let mut pace = Pace {
            tiles,
            in_flight,
            slices: cut_slices.into(),
            is_own_proxy: capacity.crossing == Some(Crossing::ZeroCopy),
            plain_bytes,
            wire_bytes,
            start_us: launch_us + late_start_us + neighbours_us + handshake_us,
            flag_us: device.flag_us[index] * weight(device.short_flag_weight) + miss_us,
            fence_us,
            step_us: decoding * (device.step_us[index] + crowding * device.crowded_step_us[index]),
            operand_us: decoding * device.operand_us[index],
            move_us: decoding * device.move_us[index],
            moves_at_once: if protocol == Protocol::Ll128 { 8 } else { 32 },
            load_us_per_byte: block_us_per_byte,
            store_us_per_byte: block_us_per_byte * device.store_weight[index],
            plain_us: memory_us_per_byte * plain_bytes,
            message_us: memory_us_per_byte * wire_bytes * device.message_weight[index],
            contention_weight: device.contention_weight,
            overlap_weight,
        };
        pace.hide_delays(outline, device.drift_steps[index]);
        pace
    }

    /// Slices drift apart, so while one waits the others keep the memory busy. The more of a tile's
    /// time is the memory's, the less of the delays shows.
    fn hide_delays(&mut self, outline: &Outline, drift_steps: f64) {
        let memory_us = self.memory_us(outline.traffic);
        let delays_us =
            outline.steps * (self.step_us + self.flag_us) + outline.fences * self.fence_us;
        if memory_us > 0.0 {
            let hops = outline.steps * self.tiles - 1.0;
            let shown = 1.0 - hops / (hops + drift_steps) * memory_us / (memory_us + delays_us);
            let Pace { flag_us, fence_us, step_us, operand_us, move_us, .. } = self;
            [flag_us, fence_us, step_us, operand_us, move_us]
                .into_iter()
                .for_each(|it| *it *= shown);
        }
    }

    /// The time for a rank's `own` work, and for what its busiest memory, link and port serve meanwhile.
    pub fn together_us(&self, own_us: f64, [memory_us, link_us, port_us]: [f64; 3]) -> f64 {
        let copying_us = own_us.max(memory_us);
        let both_us =
            if self.is_own_proxy { copying_us + port_us } else { copying_us.max(port_us) };
        both_us.max(link_us)
    }

    /// The time of one call among many, from that of a lone call and of its busiest rank or link.
    pub fn in_a_row_us(&self, alone_us: f64, busiest_us: f64) -> f64 {
        let busiest_us = busiest_us.min(alone_us);
        // A long chain can hold more than two calls, but a job seldom makes so many without waiting for one.
        (busiest_us + (alone_us - busiest_us) * self.overlap_weight).max(alone_us / 2.0)
    }

    /// What a step takes before its bytes flow. One that only waits has no width.
    pub fn setup_us(&self, width: u32, moves: u32) -> f64 {
        if width == 0 {
            return 0.0;
        }
        let passes = f64::from(moves.div_ceil(self.moves_at_once).max(1));
        passes * (self.step_us + f64::from(width) * self.operand_us)
            + f64::from(moves) * self.move_us
    }

    /// How long a block's own threads need for `load`.
    pub fn threads_us(&self, load: Load) -> f64 {
        self.bytes(load.read) * self.load_us_per_byte
            + self.bytes(load.written) * self.store_us_per_byte
    }

    /// How long `traffic` keeps a GPU's memory system busy.
    pub fn memory_us(&self, traffic: Chunks) -> f64 {
        f64::from(traffic.plain) * self.plain_us + f64::from(traffic.messages) * self.message_us
    }

    /// The time of a block's work and the memory's `traffic` together. They hinder each other if they
    /// take about as long.
    pub fn beside_memory_us(&self, work_us: f64, traffic: Chunks) -> f64 {
        let memory_us = self.memory_us(traffic);
        let (shorter, longer) = (work_us.min(memory_us), work_us.max(memory_us));
        longer + self.contention_weight * shorter * shorter / longer.max(f64::MIN_POSITIVE)
    }

    /// The bytes of a message with flags, for each of its data.
    pub fn widening(&self) -> f64 {
        if self.plain_bytes > 0.0 { self.wire_bytes / self.plain_bytes } else { 1.0 }
    }

    pub fn bytes(&self, it: Chunks) -> f64 {
        f64::from(it.plain) * self.plain_bytes + f64::from(it.messages) * self.wire_bytes
    }
}

/// A program that does not fit is timed all the same, in one slice.
fn grid_of(footprint: &Footprint, capacity: &Capacity, chunk_bytes: f64) -> Grid {
    let grid = footprint.grid(chunk_bytes.min(LARGEST_CUT_BYTES).ceil() as u64, capacity);
    grid.unwrap_or(Grid { workers: footprint.blocks, ..Grid::CPU })
}

/// `stated_tile` is the most of a chunk that all slices take at once, if the parameters say.
/// Also gives the executor's cut, which may be of fewer bytes.
fn count_tiles(
    footprint: &Footprint,
    (grid, mut capacity): (Grid, Capacity),
    chunk_bytes: f64,
    stated_tile: Option<f64>,
) -> (f64, Tiles) {
    let cut_bytes = chunk_bytes.min(LARGEST_CUT_BYTES).ceil() as u64;
    let grid = stated_tile.map_or(grid, |_| Grid { workers: footprint.blocks, ..Grid::CPU });
    capacity.tile_bytes = stated_tile.map(|it| it as u64).or(capacity.tile_bytes);
    let tiles = footprint.tiles(cut_bytes, grid, &capacity);
    ((tiles.count as f64 * (chunk_bytes / LARGEST_CUT_BYTES).max(1.0)).ceil(), tiles)
}

/// The cache's rate, unless the memory behind it is slower for the bytes that miss. A place that a
/// call touches for the first time is in the cache if all that the call touches fits. One that it
/// comes back to, as a receiver does, is there if what a step touches fits.
/// Also gives the share of first touches that miss.
fn memory(
    outline: &Outline,
    device: &Parameters,
    chunk_bytes: f64,
    tiles: f64,
    widening: f64,
) -> (f64, f64) {
    let staged = f64::from(outline.traffic.messages) * widening;
    let traffic = f64::from(outline.traffic.plain) + staged;
    // Polling fetches a line before its sender has written it.
    let polled = if widening > 1.0 { staged / 2.0 } else { 0.0 };
    let first = (outline.ends + staged / 2.0 + polled).min(traffic);
    // Calls take turns at two sets of slots, and both must stay in the cache. A line that is polled
    // from the far half of the cache is kept in both halves.
    let call_bytes = (outline.buffers + (staged + polled) * (2.0 / tiles).min(1.0)) * chunk_bytes;
    let step_bytes = traffic / outline.steps * chunk_bytes / tiles;
    let missed =
        device.miss_rate(call_bytes) * first + device.miss_rate(step_bytes) * (traffic - first);
    let behind_cache = missed / traffic * us_per_byte(device.memory_gb_per_s);
    (behind_cache.max(us_per_byte(device.cache_gb_per_s)), device.miss_rate(call_bytes))
}
