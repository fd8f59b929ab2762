// Counts and times calls, for MSCCL_RECORD. Only a module with RECORD has any of this, and
// executor/src/cpu/tally.rs is its twin. The device does it because the host does not see replays of graphs.
//
// Few calls are timed, and the others must wait for nothing. So a thread loads the call's number beside its
// epoch, and looks at it only when it ends. Each routine calls `end` at its own exits: joining those in one place,
// as a destructor would, makes the interpreters spill.

// Every thread makes one as soon as the earlier launches have ended.
class TalliedCall {
  static constexpr u64 WHOLE_CALL = 1ull << PARTIAL_COUNT_BITS;

  const Watch& watch;
  u32 flags;
  // Whether the block ends when the peers have come, and not when data has moved.
  bool awaits_peers;
  bool starts_call;
  // What the block adds to the count.
  u64 weight;
  u32 number = 0;
  u64 began = 0;

  DEVICE TalliedCall(const Watch& watch, u32 flags, bool awaits_peers, bool starts_call, u64 weight)
      : watch(watch), flags(flags), awaits_peers(awaits_peers), starts_call(starts_call), weight(weight) {
    if constexpr (RECORD) {
      number = load_relaxed(tally()) >> PARTIAL_COUNT_BITS;
      if (starts_call && speaks_for_block()) began = clock_ns();
    }
  }

  // A launch that is not recorded gets the counters, which it may read.
  DEVICE u64 tally() const { return watch.counters + (flags >> TALLY_BIT) * TALLY_ALIGNMENT; }
  DEVICE bool is_recorded() const { return RECORD && flags >> TALLY_BIT != 0; }
  // The last warp is the least likely to have work.
  static DEVICE bool speaks_for_block() { return thread_index() == block_threads() - 1; }

  DEVICE u32 drawn() const { return u64(number * (number * SAMPLING_FACTOR + SAMPLING_TERM)) * number >> 32; }
  DEVICE u32 slot() const { return number < TIMED_CALLS ? number : drawn(); }
  DEVICE u64 tagged(u64 value) const {
    return value << CALL_TAG_BITS | ((2 * number + 1) & ((1 << CALL_TAG_BITS) - 1));
  }

  DEVICE bool is_timed() const { return RECORD && __builtin_expect(drawn() < TIMED_CALLS, 0) && is_recorded(); }
  DEVICE const Timing* timing() const { return (const Timing*)(tally() + timing_offset(slot())); }

 public:
  // A launch that is recorded has a handshake, or follows its gate.
  static DEVICE TalliedCall of_handshake(const Launch& launch) {
    return {launch.watch, launch.flags, true, true, WHOLE_CALL - launch.workers};
  }
  static DEVICE TalliedCall of_worker(const Launch& launch) { return {launch.watch, launch.flags, false, false, 1}; }
  // The gate of sends does not know how many blocks follow it, so it leaves the count to them.
  static DEVICE TalliedCall of_gate(const SendLaunch& call) { return {call.watch, call.flags, true, true, 0}; }
  static DEVICE TalliedCall of_sends(const SendLaunch& call) {
    const bool leads = block_index() == 0;
    return {call.watch, call.flags, false, leads, leads ? WHOLE_CALL - (grid_blocks() - 1) : 1};
  }

  // Once in each block, after a barrier, so that all of its threads have loaded the number.
  DEVICE void count() const {
    if (!is_recorded() || !speaks_for_block()) return;
    // The second term is zero. It keeps the assembler from first summing over the warp, which would delay the polls.
    add_relaxed(tally() + (thread_index() & u32(watch.counters) & 7), weight);
    if (!starts_call || !is_timed()) return;
    // A group of sends may have been started by its gate already.
    if (!awaits_peers && load_relaxed(u64(&timing()->started_calls)) == u64(number) + 1) return;
    store_relaxed(u64(&timing()->began), tagged(began));
    store_relaxed(u64(&timing()->started_calls), u64(number) + 1);
  }

  // For each thread that may be the last to end, since its store is the one that stays.
  DEVICE void end() const {
    if (is_timed()) store_relaxed(u64(awaits_peers ? &timing()->heard : &timing()->ended), tagged(clock_ns()));
  }

  DEVICE void count_and_end() const { count(), end(); }

  // For a whole block, in one of the call's blocks. `bytes_to(peer)` is what the call sends.
  template <class Bytes> DEVICE void keep_shares(u32 ranks, Bytes bytes_to) const {
    if (!is_recorded() || slot() >= CALLS_WITH_SHARES) return;
#pragma unroll 1
    for (u32 peer = thread_index(); peer < ranks; peer += block_threads()) {
      store_relaxed(tally() + shares_offset(slot(), ranks) + peer * 8, tagged(bytes_to(peer)));
    }
  }
};
