// What the workers of a one-hop call tell their peers, besides the greeting.
//
// Each sender has a part of the receiver's LL memory, in the call's half: some notes, a flag for each
// of its workers, and eager data. Every word carries the round as LL's do, so that no other call is
// misled by what stays there. All ranks launch equally many workers.

constexpr u32 POST_FLAGS = 2 << 10, POST_DATA = POST_FLAGS + 8 * MAX_BLOCKS;
static_assert(POST_DATA + 2 * EAGER_BYTES <= POST_BYTES);

DEVICE u32 divide(u32 number, Divisor by) { return u64(number) * by.factor >> by.shift; }

// The blocks that share a launch's work. Items go to one warp or thread of each, and then to the next.
struct Workers {
  u32 worker, workers;

  DEVICE u32 warp() const { return thread_index() / WARP_LANES * workers + worker; }
  // The same, for code that has the lanes work together.
  DEVICE u32 whole_warp() const { return warp_index() * workers + worker; }
  DEVICE u32 warps() const { return block_threads() / WARP_LANES * workers; }
  // From the other end, so that a small call's two kinds of item run side by side.
  DEVICE u32 thread() const { return (workers - worker) * block_threads() - 1 - thread_index(); }
  DEVICE u32 threads() const { return block_threads() * workers; }
};

struct Post {
  const Launch& launch;
  // Of the rank with this worker's number, and of that with this thread's or lane's. They are asked for first,
  // so that no store to a peer waits for them.
  u64 workers_arena, threads_arena;
  Epoch epoch;

  static DEVICE u32 worker() { return block_index() - 1; }
  static DEVICE u32 workers() { return grid_blocks() - 1; }
  static DEVICE u64 arena_of(const Launch& launch, u32 peer) { return load_plain<u64>(launch.arenas + lesser(peer, launch.ranks - 1) * 8); }

  // Waits for the earlier launches.
  static DEVICE Post open(const Launch& launch, u32 threads_peer = thread_index()) {
    const u64 workers_arena = arena_of(launch, worker()), threads_arena = arena_of(launch, threads_peer);
    await_earlier_launches();
    const Epoch epoch = {load_plain<u64>(launch.epochs + block_index() * 8)};
    if (launch.flags & LAUNCH_ADMITS_NEXT) admit_next_launch();
    return {launch, workers_arena, threads_arena, epoch};
  }
  // Comes after a barrier, in a launch that greets.
  DEVICE void keep_time() const {
    if (thread_index() == 0) store_plain(launch.epochs + block_index() * 8, epoch.next(launch));
  }

  // The peers are dealt to the workers. Calls `each(peer, arena)` for this one's.
  template <class Each> DEVICE void each_own_peer(Each each) const {
#pragma unroll 1
    for (u32 peer = worker(); peer < launch.ranks; peer += workers()) each(peer, peer == worker() ? workers_arena : arena_of(launch, peer));
  }

  DEVICE u64 to(u64 arena) const { return arena + epoch.half(launch) + launch.ll_offset + launch.rank * POST_BYTES; }
  DEVICE u64 from(u32 peer) const { return launch.arena + epoch.half(launch) + launch.ll_offset + peer * POST_BYTES; }

  DEVICE void note(u64 arena, u32 index, u64 value) const { post_word(to(arena) + index * sizeof(Line), value, epoch.round()); }
  // The value means something only once `hear` has found the peer in the same call.
  template <bool ACQUIRES = true> DEVICE bool await_note(u32 peer, u32 index, u64& value) const {
    return await_word<ACQUIRES>(launch.watch, from(peer) + index * sizeof(Line), epoch.round(), CAUSE_RECEIVE_STALLED, peer, value);
  }

  DEVICE u64 flag() const { return u64(Ll::flag(epoch.round())) << 32; }
  // This worker's flag, at the rank with this thread's number.
  DEVICE u64 own_flag() const { return to(threads_arena) + POST_FLAGS + worker() * 8; }

  // Keeps the launch from ending before all of the peer's workers have raised their flags.
  DEVICE void await_flags(u32 peer) const {
#pragma unroll 1
    for (u32 k = thread_index(); k < workers(); k += block_threads()) {
      for (Timeout timeout; load_acquire(from(peer) + POST_FLAGS + k * 8) != flag();) {
        if (timeout.exhausted(launch.watch, CAUSE_RECEIVE_STALLED, 0, peer)) return;
      }
    }
  }
  DEVICE void await_all_flags() const {
#pragma unroll 1
    for (u32 peer = worker(); peer < launch.ranks; peer += workers()) await_flags(peer);
  }
};
