//! The sizes past which input is refused.

/// Ranks in one schedule.
pub const RANKS: usize = msccl_topology::GPU_LIMIT;
/// Bytes in one input file.
pub const FILE_BYTES: u64 = 1 << 30;
/// Blocks on one rank.
pub const BLOCKS: usize = 1 << 14;
/// Stages of an optimised program.
pub const STAGES: u8 = 64;
/// Steps in one block.
pub const STEPS: usize = (1 << 20) - 2;
/// Chunks in one buffer of one rank.
pub const CHUNKS: u32 = 1 << 24;
/// Chunks in all buffers of all ranks together.
pub const TOTAL_CHUNKS: u64 = 1 << 27;
/// Chunks read and written by all steps together.
pub const CHUNK_ACCESSES: u64 = 1 << 28;
