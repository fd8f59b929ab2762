// What the lanes of a warp work out together, which needs no barrier.

DEVICE u32 lane_index() { return thread_index() % WARP_LANES; }
// Read from a lane, so that the assembler knows that the warp will not part over it.
DEVICE u32 warp_index() { return read_lane(thread_index() / WARP_LANES, 0); }
DEVICE u32 block_warps() { return block_threads() / WARP_LANES; }

DEVICE u64 read_lane(u64 value, u32 lane) { return read_lane(u32(value), lane) | u64(read_lane(u32(value >> 32), lane)) << 32; }
// Exact for values below 2^52.
DEVICE u64 warp_sum(u64 value) { return warp_sum(u32(value) & ((1 << 26) - 1)) + (u64(warp_sum(u32(value >> 26))) << 26); }

// Whether all peers are in this call. What they have noted means nothing otherwise, and so is no fault.
DEVICE bool warp_hears_all(const Launch& launch, Epoch epoch) {
  Greeting heard;
  return !warp_any(lane_index() < launch.ranks && !hear(launch, epoch, lane_index(), heard));
}
