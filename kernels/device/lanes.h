// How work is dealt to lanes, warps and blocks, and what the lanes of a warp work out together.

DEVICE u32 lane_index() { return thread_index() % WARP_LANES; }
// Read from a lane, so that the assembler knows that the warp will not diverge over it. All lanes must call it.
DEVICE u32 warp_index() { return read_lane(thread_index() / WARP_LANES, 0); }
DEVICE u32 block_warps() { return block_threads() / WARP_LANES; }

DEVICE u64 read_lane(u64 value, u32 lane) {
  return read_lane(u32(value), lane) | u64(read_lane(u32(value >> 32), lane)) << 32;
}
// Exact for sums below 2^57.
DEVICE u64 warp_sum(u64 value) {
  return warp_sum(u32(value) & ((1 << 26) - 1)) + (u64(warp_sum(u32(value >> 26))) << 26);
}

DEVICE u32 divide(u32 number, Divisor by) { return u64(number) * by.factor >> by.shift; }

DEVICE u32 handshake_blocks(const Launch& launch) { return !(launch.flags & LAUNCH_WORKERS_ONLY); }
DEVICE bool shakes_hands(const Launch& launch) { return block_index() < handshake_blocks(launch); }

// The blocks that share a launch's work. Items go to one warp or thread of each block, and then to the next.
struct Workers {
  u32 index, count;

  // All blocks but the one that makes the handshake, if the launch has it.
  static DEVICE Workers of(const Launch& launch) { return {block_index() - handshake_blocks(launch), launch.workers}; }

  DEVICE u32 warp() const { return thread_index() / WARP_LANES * count + index; }
  // The same, for code in which the lanes work together.
  DEVICE u32 whole_warp() const { return warp_index() * count + index; }
  DEVICE u32 warps() const { return block_warps() * count; }
  // Counted from the other end, so that a small call's two kinds of item run side by side.
  DEVICE u32 thread() const { return (count - index) * block_threads() - 1 - thread_index(); }
  DEVICE u32 threads() const { return block_threads() * count; }
};
