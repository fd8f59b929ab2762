// Timeouts and the reporting of faults. Every wait for a peer or for the host goes through a `Timeout`, so a dead or
// mismatched peer gives an error that names it, and never a kernel that spins for ever.
//
// A wait that times out, is aborted, or finds that another wait has failed is said to *give up*. Functions that wait
// return false then, and their callers leave the kernel.
//
// Few warps may poll any SECTOR_BYTES of host memory: about one for each of its words at most. The GPU makes such loads
// one after the other, at a microsecond each, and every system fence waits for them all. Where many warps need a word
// that arrives there, one copies it to the GPU's memory, and the others poll the copy.

// Tells the host which call is waiting or has failed. The host cannot know that by itself, since it does not see the
// replays of a graph.
DEVICE void note_call(const Watch& watch) {
  const u64 note = watch.report + sizeof(Report);
  store_line(note, {watch.call, watch.program});
  store_line(note + sizeof(Line), {load_relaxed(u64(&((const Counters*)watch.counters)->calls)), 1});
}

// Tells the host of the communicator's first fault, and makes every other wait give up. It returns only once the
// application has fetched the error, so that the stream's later work cannot take the output for a result. `place` has
// the program's block in its high bits, and the step in its low STEP_BITS.
DEVICE_COLD void report(const Watch& watch, u32 cause, u32 place, u32 peer, u64 detail = 0, u64 more_detail = 0) {
  if (!claim(watch.counters)) return;
  note_call(watch);
  volatile Report* record = (volatile Report*)watch.report;
  record->block = place >> STEP_BITS;
  record->step = place & ((1 << STEP_BITS) - 1);
  record->peer = peer;
  record->detail = detail;
  record->more_detail = more_detail;
  store_release((u64)&record->cause, cause);
  // A host thread that waits for the stream sets `released`, later clears it, and then reads `cause`. With this fence,
  // either that thread sees the cause, or this one sees that `released` has been cleared.
  fence_system();
  while (!load_relaxed((u64)&record->released)) poll_again();
}

// Bounds one spin loop. A poll must stay cheap, so only every POLLS_PER_LOOK-th is followed by a *look* at the clock
// and at the communicator's failure flag.
class Timeout {
  static constexpr u32 POLLS_PER_LOOK = 1 << 10;
  // The abort flag is in host memory. Thousands of warps must not queue on PCIe for it, so it is read less often.
  static constexpr u32 MS_PER_HOST_LOOK = 8;
  // The low bits count the polls since the last look. The high bits hold how many MS_PER_HOST_LOOK had passed at that
  // look, which saves a register.
  u32 polls = 0;
  u32 since_ms = 0;

 public:
  // Call after each fruitless poll. True means that the wait must be given up.
  DEVICE bool exhausted(const Watch& watch, u32 cause, u32 place, u32 peer) {
    return look_is_due() && look(watch, cause, place, peer);
  }

  // The same for a whole warp, whose lanes then all give up together.
  DEVICE bool warp_is_exhausted(const Watch& watch, u32 cause, u32 peer) {
    return look_is_due() && warp_any(look(watch, cause, 0, peer));
  }

  // The two halves of `exhausted`, for a wait that must first work out its peer.
  DEVICE bool look_is_due() {
    poll_again();
    return __builtin_expect(++polls % POLLS_PER_LOOK == 0, 0);
  }
  DEVICE bool look(const Watch& watch, u32 cause, u32 place, u32 peer) {
    if (load_relaxed(watch.counters)) return true;
    const u32 now_ms = (clock_ns() >> 16) * 1074 >> 14 | 1;
    if (since_ms == 0) since_ms = now_ms;
    // A peer that never made the call is the likeliest reason for any stall. The wait for its header therefore times
    // out an eighth sooner, so that this is the cause which gets reported.
    const u32 limit_ms = u32(watch.timeout_ms) - (cause == CAUSE_ABSENT ? u32(watch.timeout_ms) / 8 : 0);
    bool aborted = false;
    const u32 last_period = polls - POLLS_PER_LOOK;
    polls = (now_ms - since_ms) / MS_PER_HOST_LOOK * POLLS_PER_LOOK;
    if (polls != last_period) {
      store_relaxed(watch.report + WAITS_OFFSET + peer * 8, now_ms - since_ms + 1);
      note_call(watch);
      aborted = load_relaxed(watch.report);
    }
    if (!aborted && now_ms - since_ms <= limit_ms) return false;
    report(watch, aborted ? CAUSE_ABORTED : cause, place, peer);
    return true;
  }
};

// Waits until `word` is at least `target`, and acquires what was released with that value. False if it gave up.
DEVICE bool await_progress(const Watch& watch, u64 word, u64 target, u32 cause, u32 place, u32 peer) {
  for (Timeout timeout; load_acquire(word) < target;) {
    if (timeout.exhausted(watch, cause, place, peer)) return false;
  }
  return true;
}

// Tells the host that one of the `RAN_` mechanisms runs, if it wants to know. One thread is enough.
DEVICE void tell_mechanism(const Launch& launch, u32 word) {
  if (__builtin_expect(launch.flags & LAUNCH_TELLS, 0)) store_relaxed(launch.watch.report + RAN_OFFSET + 8 * word, 1);
}

// In a module with JITTER, delays one warp in eight for up to 16 microseconds, so that tests meet rare interleavings.
DEVICE void jitter() {
  if (!JITTER) return;
  const u64 start = clock_ns();
  const u32 noise = (u32(start >> 5) + block_index() * 977 + thread_index() / WARP_LANES * 131) * 2654435761u;
  while (noise >> 29 == 0 && clock_ns() - start < (noise >> 12 & 0x3fff)) poll_again();
}
