// Counts and times calls for MSCCL_RECORD. The device does it because the host does not see the replays of a graph.
// Only a module with RECORD has any of this, and executor/src/cpu/tally.rs does the same on the CPU.
//
// Each kind and size of call has a *tally* in device memory: a count, and TIMED_CALLS slots with a random sample of the
// calls' times. Every block adds a weight to the count, and a call's weights add up to WHOLE_CALL. So the count's high
// bits are the call's number for all of its blocks, whenever they read it.
//
// Few calls are timed, and the others must wait for nothing. So a thread loads the call's number together with its
// epoch, and uses it only when it ends. Each routine calls `end` at each of its exits: joining those in one place, as a
// destructor would, makes the interpreters spill registers.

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

  // For a launch that is not recorded, the offset is zero. That gives the communicator's counters, which are safe to
  // read.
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
    // The term that is added to the address is always zero, but the compiler cannot tell. If it saw a uniform address,
    // it would first sum the weight over the warp, which would delay the other lanes' polls.
    add_relaxed(tally() + (thread_index() & u32(watch.counters) & 7), weight);
    if (!starts_call || !is_timed()) return;
    // A group of sends may have been started by its gate already.
    if (!awaits_peers && load_relaxed(u64(&timing()->started_calls)) == u64(number) + 1) return;
    store_relaxed(u64(&timing()->began), tagged(began));
    store_relaxed(u64(&timing()->started_calls), u64(number) + 1);
  }

  // Stores the time at which the call ended. Every thread that may be the last to finish calls it, and the last store
  // stays.
  DEVICE void end() const {
    if (is_timed()) store_relaxed(u64(awaits_peers ? &timing()->heard : &timing()->ended), tagged(clock_ns()));
  }

  DEVICE void count_and_end() const { count(), end(); }

  // Records how many bytes an uneven call sends to each peer. All threads of one of the call's blocks call it.
  template <class Bytes> DEVICE void keep_shares(u32 ranks, Bytes bytes_to) const {
    if (!is_recorded() || slot() >= CALLS_WITH_SHARES) return;
#pragma unroll 1
    for (u32 peer = thread_index(); peer < ranks; peer += block_threads()) {
      store_relaxed(tally() + shares_offset(slot(), ranks) + peer * 8, tagged(bytes_to(peer)));
    }
  }
};
