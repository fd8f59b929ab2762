//! Cuts a call into chunks, slices and tiles. Every rank must come to the same cut, so this depends
//! on nothing but the program, the size and what the ranks agreed at start-up.

use crate::{Budget, Crossing, Grid, OVERLAPPING_THREADS};
use msccl_compiler::Protocol;
use msccl_kernels::THREAD_COUNTS;
use msccl_kernels::records::*;
use serde::{Deserialize, Serialize};

/// Bytes that a call reads and writes for each multiprocessor of its rank's share, from which they pass the cache.
const CACHED_TRAFFIC: u64 = 384 << 10;

/// Up to this many steps, a call's time is mostly that of its launch.
const FEW_STEPS: u32 = 4;
/// Staging that one tile of a CPU rank may fill and still find in the cache.
const CPU_TILE_STAGING: u64 = 128 << 10;
/// A sender may always be so many tiles ahead of its receiver, so that both work at once.
pub(crate) const FEWEST_TILES_IN_FLIGHT: u32 = 2;
/// More tiles in flight make each one shorter, and so need more messages. Below this length those
/// cost more than the waits for credits do.
const SHORTEST_DEEP_TILE: u64 = 160 << 10;
/// Sets the length of a tile under GPUDirect. Long tiles leave the links idle while the pipeline fills and
/// drains, once for each of its stages, of which there are about six. Short tiles need many RDMA writes (puts),
/// each with a fixed cost like that of 48 KB of data. The sum of the two losses is least where a tile is the
/// square root of a slice's bytes times this value, which is that fixed cost divided by the stages.
const PUT_BYTES_PER_STAGE: u64 = 8 << 10;
/// What a block can read and write in the 20 µs that the proxy needs for a message over TCP.
const TCP_MESSAGE_BYTES: u64 = 2 << 20;
/// A launch states a tile's length in 32 bits.
const LONGEST_TILE: u64 = 1 << 30;
/// A small call is spread over so many blocks, before it makes them larger.
const SPREAD_BLOCKS: u64 = 8;
/// A block grows past [`OVERLAPPING_THREADS`] only for so many lines in a step.
const FULL_BLOCK_LINES: u64 = 4096;

/// A warp for each of a multiprocessor's schedulers. Smaller blocks are slower, because of the handshake's block.
const SHORT_THREADS: u32 = 128;

/// The length of a segment and of its chunks. The last chunks may be short, or empty.
#[derive(Clone, Copy, Debug)]
pub struct Chunking {
    pub segment_bytes: u64,
    pub chunk_bytes: u64,
    pub ragged: bool,
    /// Some element is in another of the author's chunks than it would be without instances.
    pub moves_borders: bool,
}

impl Chunking {
    pub(crate) fn new(segment_bytes: u64, chunk_bytes: u64, chunks: u64) -> Self {
        let ragged = chunk_bytes * chunks != segment_bytes;
        Chunking { segment_bytes, chunk_bytes, ragged, moves_borders: false }
    }

    pub(crate) fn exact(count: u64, element_bytes: u64, chunks: u64) -> Self {
        Chunking::new(count * element_bytes, count.div_ceil(chunks) * element_bytes, chunks)
    }

    /// Rounds the chunks up, so that they start aligned whatever the count.
    pub(crate) fn aligned(count: u64, element_bytes: u64, chunks: u64) -> Self {
        let Chunking { segment_bytes, chunk_bytes, .. } = Self::exact(count, element_bytes, chunks);
        let unit = match chunk_bytes {
            _ if chunks == 1 => 1,
            ..=8 => 8,
            9..=4096 => 16,
            _ => 128,
        };
        Chunking::new(segment_bytes, chunk_bytes.next_multiple_of(unit), chunks)
    }
}

/// What runs a communicator's calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Processor {
    /// The calling thread, with one slice and every message in Simple.
    Cpu,
    Gpu(Budget),
}

impl Processor {
    pub fn gpu(self) -> Option<Budget> {
        if let Processor::Gpu(budget) = self { Some(budget) } else { None }
    }
}

/// All that limits a call, on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capacity {
    pub processor: Processor,
    /// Of one half of the arena: the room for slots in each protocol, and for progress words.
    pub slot_bytes: [u64; 3],
    pub progress_bytes: u64,
    /// The most of a chunk that a slice takes at once. `None` keeps a tile's slots in a core's cache.
    pub tile_bytes: Option<u64>,
    /// How many tiles a sender may be ahead of its receiver, if there is room for so many long ones.
    pub most_in_flight: u32,
    /// `None` if no data crosses a network.
    pub crossing: Option<Crossing>,
}

/// The numbers of a wired program that decide how a call is cut. Each is the most over all ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Footprint {
    /// That of the kernel, and of every connection whose path allows it.
    pub protocol: Protocol,
    pub blocks: u32,
    pub slots: u32,
    pub progress_words: u32,
    /// Steps in a block, and moves in a step.
    pub steps: u32,
    pub width: u32,
    /// Chunks that a rank reads and writes.
    pub operands: u32,
    /// The chunks of a rank's larger buffer.
    pub buffer_chunks: u32,
    /// The most blocks that a rank's links let it keep busy.
    pub busy_blocks: u32,
    pub block_entries: u32,
    pub move_operands: u32,
    /// Whether any step releases its writes to another rank.
    pub fences: bool,
    /// Whether data moves in several hops, which tiles can overlap.
    pub pipelines: bool,
    /// `None` unless every rank's program is short. In the direct form, the chunks that a rank reads.
    pub short_loads: Option<u32>,
}

/// How each chunk is dealt to the slices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiles {
    pub slices: u32,
    /// For each slice.
    pub count: u64,
    /// Of one tile, plain and in a slot.
    pub bytes: u64,
    pub slot_bytes: u64,
    /// A tile takes over the slots of the one this many before it.
    pub in_flight: u32,
    /// The base-2 logarithm of the fewest threads that a move is given.
    pub team_log2: u32,
    /// Whether a short routine is to run them.
    pub short: bool,
}

/// Why a program cannot run with some capacity. The text goes on from the program's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unfit {
    #[error("has a step of over {} operands, which is more than a GPU block holds", PAGE_ENTRIES - 2)]
    Operands,
    #[error(
        "needs {needed} blocks resident on each rank, but there is room for {room}; leave the \
         optimiser on, raise any limit on blocks, or put fewer ranks on each GPU"
    )]
    Blocks { needed: u32, room: u32 },
    #[error("has too many messages in flight for the {0} staging memory")]
    Messages(Protocol),
}

/// A protocol's smallest piece of a chunk.
#[derive(Clone, Copy)]
struct Granule {
    bytes: u64,
    wire_bytes: u64,
    lanes: u64,
}

impl Granule {
    fn new(protocol: Protocol, processor: Processor) -> Self {
        // Eight lanes fill a cache line.
        let (lanes, bytes) = match (protocol, processor) {
            (Protocol::Ll, _) => (8, 8 * LL_LINE_PAYLOAD),
            (Protocol::Ll128, Processor::Gpu(it)) => {
                (it.warp_lanes, ll128_warp_payload(it.warp_lanes, it.line_lanes))
            }
            _ => (8, 8 * LINE_BYTES),
        };
        Granule {
            bytes: bytes.into(),
            wire_bytes: (lanes * LINE_BYTES).into(),
            lanes: lanes.into(),
        }
    }
}

impl Footprint {
    /// The bytes that a slot takes for each byte of data.
    pub fn widening(&self, capacity: &Capacity) -> f64 {
        let granule = Granule::new(self.protocol, capacity.processor);
        granule.wire_bytes as f64 / granule.bytes as f64
    }

    fn passes_cache(&self, chunk_bytes: u64, budget: &Budget) -> bool {
        let multiprocessors = budget.resident[THREAD_COUNTS.len() - 2] / 2;
        chunk_bytes.saturating_mul(self.operands.into())
            > u64::from(multiprocessors) * CACHED_TRAFFIC
    }

    /// Whether the cache should drop what the call has touched before anything else.
    pub fn streams(&self, chunk_bytes: u64, budget: &Budget) -> bool {
        !self.pipelines && self.passes_cache(chunk_bytes, budget)
    }

    /// Its workers are whole slices. The CPU has one, of one thread.
    pub fn grid(&self, chunk_bytes: u64, capacity: &Capacity) -> Result<Grid, Unfit> {
        let grid = match capacity.processor {
            Processor::Cpu => Grid { workers: self.blocks, ..Grid::CPU },
            Processor::Gpu(budget) => self.gpu_grid(chunk_bytes, &budget, capacity)?,
        };
        Ok(Grid { workers: grid.workers.min(self.most_slices(capacity)? * self.blocks), ..grid })
    }

    /// A thread for each line that a step moves, as far as the budget goes.
    fn gpu_grid(
        &self,
        chunk_bytes: u64,
        budget: &Budget,
        capacity: &Capacity,
    ) -> Result<Grid, Unfit> {
        if self.move_operands + 2 > PAGE_ENTRIES {
            return Err(Unfit::Operands);
        }
        let bytes = chunk_bytes.saturating_mul(self.buffer_chunks.into());
        let largest = budget.largest_grid(bytes, self.blocks);
        let busy_slices = self.busy_blocks.div_ceil(self.blocks);
        let paying_slices = self.paying_slices(chunk_bytes, capacity);
        let most_slices =
            u64::from((largest.workers / self.blocks).min(busy_slices)).min(paying_slices).max(1);
        let fits =
            |threads: u32| threads >= budget.warp_lanes && budget.room(threads) >= largest.blocks();
        let of = |slices: u64, threads| Grid {
            workers: slices as u32 * self.blocks,
            threads,
            ..largest
        };

        let granule = Granule::new(self.protocol, Processor::Gpu(*budget));
        let granules = chunk_bytes.div_ceil(granule.bytes).max(1);
        if self.short_loads.is_some() && self.protocol != Protocol::Simple {
            // A short routine needs a thread for each line of a chunk.
            let lines = granules * granule.lanes;
            let threads = lines.div_ceil(most_slices).next_power_of_two().max(SHORT_THREADS.into());
            if threads <= MAX_THREADS.into() && fits(threads as u32) {
                return Ok(of(lines.div_ceil(threads), threads as u32));
            }
        }
        let side_by_side = granule.lanes * u64::from(self.width.next_power_of_two());
        let lanes = granules * side_by_side;
        let preferred = match self.protocol {
            // A hop takes as long as the block's warps need to issue it, a launch as its blocks need.
            Protocol::Ll | Protocol::Ll128 if self.steps > FEW_STEPS && side_by_side <= 128 => 128,
            _ => 256,
        };
        // System fences queue up across the GPU, so a few blocks with two lines a thread beat many.
        let lines_each = 1 + u64::from(self.fences);
        // Small blocks spread a small call over more multiprocessors, but linking wants a thread
        // for each entry.
        let spread = lanes * u64::from(self.blocks) * lines_each / SPREAD_BLOCKS;
        let small = spread.max(self.block_entries.into()).max(side_by_side).clamp(64, preferred);
        let wanted = match lanes.div_ceil(most_slices) {
            FULL_BLOCK_LINES.. => MAX_THREADS.into(),
            lines => {
                small.max(lines / lines_each).min(OVERLAPPING_THREADS.into()).next_power_of_two()
            }
        };
        let usable = |&threads: &u32| u64::from(threads) <= wanted && fits(threads);
        let Some(threads) = THREAD_COUNTS.into_iter().rfind(usable) else {
            return Err(Unfit::Blocks {
                needed: self.blocks,
                room: budget.room(budget.warp_lanes),
            });
        };
        let most_fenced =
            if self.fences { SPREAD_BLOCKS.max(lanes.div_ceil(2 * preferred)) } else { u64::MAX };
        Ok(of(
            lanes.div_ceil(threads.into()).min(granules).min(most_slices).min(most_fenced),
            threads,
        ))
    }

    /// Over TCP each slice sends its own messages for each tile, and the proxy sends them one after the other. More slices
    /// divide the GPU's work on a tile and multiply the proxy's, and the sum of the two is least at this square root.
    fn paying_slices(&self, chunk_bytes: u64, capacity: &Capacity) -> u64 {
        if capacity.crossing != Some(Crossing::Tcp) {
            return u64::MAX;
        }
        let slots = u64::from(self.slots * FEWEST_TILES_IN_FLIGHT).max(1);
        let tile_bytes = chunk_bytes.min(self.slot_room(capacity) / slots);
        let work_bytes = tile_bytes * u64::from(self.operands) / u64::from(self.blocks);
        (work_bytes / TCP_MESSAGE_BYTES).isqrt()
    }

    /// The most slices that the arena has slots and progress words for.
    pub fn most_slices(&self, capacity: &Capacity) -> Result<u32, Unfit> {
        let granule = Granule::new(self.protocol, capacity.processor);
        let slot_bytes =
            u64::from(FEWEST_TILES_IN_FLIGHT) * u64::from(self.slots) * granule.wire_bytes;
        let word_bytes = u64::from(self.progress_words) * size_of::<u64>() as u64;
        match (self.slot_room(capacity) / slot_bytes.max(1))
            .min(capacity.progress_bytes / word_bytes.max(1))
        {
            0 => Err(Unfit::Messages(self.protocol)),
            slices => Ok(slices.min(MAX_BLOCKS.into()) as u32),
        }
    }

    /// Slots are numbered together and have one length, whichever protocol's room each lies in.
    fn slot_room(&self, capacity: &Capacity) -> u64 {
        let room = |protocol| capacity.slot_bytes[protocol as usize];
        room(self.protocol).min(room(Protocol::Simple))
    }

    /// Cuts tiles for a grid of no more than [`Footprint::most_slices`].
    pub fn tiles(
        &self,
        chunk_bytes: u64,
        Grid { workers, threads, .. }: Grid,
        capacity: &Capacity,
    ) -> Tiles {
        let slices = workers / self.blocks;
        let granule = Granule::new(self.protocol, capacity.processor);
        let share = chunk_bytes.div_ceil(granule.bytes).div_ceil(slices.into()).max(1);
        let slots = u64::from(self.slots).max(1);
        let room = self.slot_room(capacity) / (slots * u64::from(slices) * granule.wire_bytes);
        let preferred = match capacity.tile_bytes {
            // Across a network even one hop has three parts, which tiles can overlap: sender, network and receiver.
            _ if !self.pipelines && capacity.crossing.is_none() => LONGEST_TILE,
            Some(bytes) => bytes,
            None => (CPU_TILE_STAGING / slots).max(4096),
        }
        .max(granule.bytes)
            / granule.bytes;
        let is_in_stages = self.steps == 1 && self.blocks > 1 && self.pipelines;
        let preferred = match capacity.crossing == Some(Crossing::GpuDirect) && is_in_stages {
            true => preferred.min((share * (PUT_BYTES_PER_STAGE / granule.bytes)).isqrt()),
            false => preferred,
        };
        let deep = room / u64::from(capacity.most_in_flight);
        let is_deep = deep >= preferred || deep * granule.bytes >= SHORTEST_DEEP_TILE;
        let in_flight = if is_deep { capacity.most_in_flight } else { FEWEST_TILES_IN_FLIGHT };
        let longest = match self.slots {
            0 => preferred,
            _ if share <= room.min(preferred) => share,
            _ => preferred.min(room / u64::from(in_flight)).max(1),
        };
        let tiles = share.div_ceil(longest);
        let tile = share.div_ceil(tiles);

        // With four lines for every thread, the whole block takes the moves one after the other.
        let least_team = if self.protocol == Protocol::Ll128 { granule.lanes } else { 1 };
        let team = (tile * granule.lanes / 4).max(least_team).min(threads.into());
        let trips = (tile * granule.lanes).div_ceil(threads.into());
        let short = match self.short_loads.zip(capacity.processor.gpu()).filter(|_| tiles == 1) {
            // The interpreter keeps four loads of a thread in flight, however few the sources.
            Some((loads, budget)) if self.protocol == Protocol::Simple => {
                !self.passes_cache(chunk_bytes, &budget) && (trips <= 2 || loads >= 4)
            }
            Some(_) => trips == 1,
            None => false,
        };
        Tiles {
            slices,
            count: tiles,
            bytes: tile * granule.bytes,
            slot_bytes: tile * granule.wire_bytes,
            in_flight,
            team_log2: team.ilog2(),
            short,
        }
    }
}
