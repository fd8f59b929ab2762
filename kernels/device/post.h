// What the workers of a one-hop call tell their peers, besides the greeting.
//
// Each sender has a part of the receiver's LL memory, in the call's half: some notes, a flag for each
// of its workers, and eager data. Every word carries the round as LL's do, so that no other call is
// misled by what stays there. All ranks launch equally many workers.

constexpr u32 POST_FLAGS = 2 << 10, POST_DATA = POST_FLAGS + 8 * MAX_BLOCKS;
static_assert(POST_DATA + 2 * EAGER_BYTES <= POST_BYTES);

struct Post {
  const Launch& launch;
  Clock clock;
  // Each rank's arena, in the block's memory.
  u64* arenas;

  static DEVICE u32 worker() { return block_index() - 1; }
  static DEVICE u32 workers() { return grid_blocks() - 1; }

  // Waits for the earlier launches. A barrier must come before anything is posted, and `keep_time`.
  static DEVICE Post open(const Launch& launch, u64* arenas) {
    if (thread_index() < launch.ranks) arenas[thread_index()] = load_plain<u64>(launch.arenas + thread_index() * 8);
    await_earlier_launches();
    const Clock clock = {load_plain<u64>(launch.clocks + block_index() * 8)};
    if (launch.flags & LAUNCH_ADMITS_NEXT) admit_next_launch();
    return {launch, clock, arenas};
  }
  DEVICE void keep_time() const {
    if (thread_index() == 0) store_plain(launch.clocks + block_index() * 8, clock.next(launch));
  }

  DEVICE u64 to(u32 peer) const { return arenas[peer] + clock.half(launch) + launch.ll_offset + launch.rank * POST_BYTES; }
  DEVICE u64 from(u32 peer) const { return launch.arena + clock.half(launch) + launch.ll_offset + peer * POST_BYTES; }

  DEVICE void note(u32 peer, u32 index, u64 value) const { post_word(to(peer) + index * sizeof(Line), value, clock.round()); }
  // The value means something only once `hear` has found the peer in the same call.
  DEVICE bool await_note(u32 peer, u32 index, u64& value) const {
    return await_word(launch.watch, from(peer) + index * sizeof(Line), clock.round(), CAUSE_RECEIVE_STALLED, peer, value);
  }

  DEVICE u64 flag() const { return u64(Ll::flag(clock.round())) << 32; }
  DEVICE u64 own_flag_at(u32 peer) const { return to(peer) + POST_FLAGS + worker() * 8; }

  // Keeps the launch from ending before all workers of each `awaited` peer have raised their flags.
  template <class Awaited> DEVICE void await_flags(Awaited awaited) const {
#pragma unroll 1
    for (u32 k = worker() * block_threads() + thread_index(); k < launch.ranks * workers(); k += workers() * block_threads()) {
      const u32 peer = k / workers();
      for (Patience patience; awaited(peer) && load_acquire(from(peer) + POST_FLAGS + k % workers() * 8) != flag();) {
        if (patience.exhausted(launch.watch, CAUSE_RECEIVE_STALLED, 0, peer)) return;
      }
    }
  }
};
