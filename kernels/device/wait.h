// Bounded waiting. Every wait for a peer or the host goes through a Timeout.

// Tells the host which call this is. It cannot know that by itself, since it does not see replays.
DEVICE void note_call(const Watch& watch) {
  const u64 note = watch.report + sizeof(Report);
  store_line(note, {watch.call, watch.program});
  store_line(note + sizeof(Line), {load_relaxed(u64(&((const Counters*)watch.counters)->calls)), 1});
}

// Tells the host of the communicator's first fault, and makes every other wait give up. It returns only
// once the program has the error, so that the stream's later work cannot take the output for a result.
// `place` is a block of the program, above STEP_BITS of its step.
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
  // A host thread that asks for errors only briefly must either see the cause, or be seen to have left.
  fence_system();
  while (!load_relaxed((u64)&record->released)) poll_again();
}

class Timeout {
  static constexpr u32 POLLS_PER_LOOK = 1 << 10;
  // The abort flag is across the bus, where thousands of warps must not queue.
  static constexpr u32 MS_PER_HOST_LOOK = 8;
  // Above the polls since the last look stands that look's period, which saves a register.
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
    // An absent peer is the likeliest reason for any stall, so that wait ends first.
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

// Acquires what was released with a value of at least `target`. False if it gave up.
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

// Holds one warp in eight back for up to 16 microseconds.
DEVICE void jitter() {
  if (!JITTER) return;
  const u64 start = clock_ns();
  const u32 noise = (u32(start >> 5) + block_index() * 977 + thread_index() / WARP_LANES * 131) * 2654435761u;
  while (noise >> 29 == 0 && clock_ns() - start < (noise >> 12 & 0x3fff)) poll_again();
}
