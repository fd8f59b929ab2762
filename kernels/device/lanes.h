// Deals a launch's work to its blocks, warps and lanes, and has the warp-wide helpers that all routines share.
//
// Block 0 of a collective usually makes the handshake (handshake.h) and moves no data. The other blocks are the
// *workers*.

DEVICE u32 lane_index() { return thread_index() % WARP_LANES; }
// The index goes through a shuffle, which tells the compiler that it is uniform, so that a branch on it cannot split
// the warp. All lanes must call it.
DEVICE u32 warp_index() { return read_lane(thread_index() / WARP_LANES, 0); }
DEVICE u32 block_warps() { return block_threads() / WARP_LANES; }

DEVICE u64 read_lane(u64 value, u32 lane) {
  return read_lane(u32(value), lane) | u64(read_lane(u32(value >> 32), lane)) << 32;
}
// Exact for sums below 2^57.
DEVICE u64 warp_sum(u64 value) {
  return warp_sum(u32(value) & ((1 << 26) - 1)) + (u64(warp_sum(u32(value >> 26))) << 26);
}

// Divides by a number for which the host has prepared a multiplier, since a GPU has no integer divider.
DEVICE u32 divide(u32 number, Divisor by) { return u64(number) * by.factor >> by.shift; }

DEVICE u32 handshake_blocks(const Launch& launch) { return !(launch.flags & LAUNCH_WORKERS_ONLY); }
DEVICE bool shakes_hands(const Launch& launch) { return block_index() < handshake_blocks(launch); }

// The blocks that share a launch's work. Consecutive items go to warps of different blocks, so that even a small call
// uses many multiprocessors.
struct Workers {
  u32 index, count;

  // All blocks but the one that makes the handshake, if the launch has it.
  static DEVICE Workers of(const Launch& launch) { return {block_index() - handshake_blocks(launch), launch.workers}; }

  DEVICE u32 warp() const { return thread_index() / WARP_LANES * count + index; }
  // The same number as `warp`, but known to be uniform, for code that votes or shuffles.
  DEVICE u32 whole_warp() const { return warp_index() * count + index; }
  DEVICE u32 warps() const { return block_warps() * count; }
  // Threads are numbered from the end of the grid, and warps from its start. In a small call, the items that are dealt
  // to threads then run beside those that are dealt to warps.
  DEVICE u32 thread() const { return (count - index) * block_threads() - 1 - thread_index(); }
  DEVICE u32 threads() const { return block_threads() * count; }
};
