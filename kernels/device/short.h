// The fast path for small LL and LL128 calls, which skips the interpreter.
//
// A small call's latency is mostly the time that one warp takes for its instructions. So where a rank's program is
// *short*, the host passes all of it as kernel arguments, and there is no page to load, link or decode. A short program
// sends up to SHORT_MESSAGES chunks, makes one move of up to BATCH_SOURCES sources, and receives up to SHORT_MESSAGES
// chunks. One-shot and two-shot all-reduces on eight GPUs have that shape.
//
// One thread takes one line of every chunk through the whole program. The messages lie where the interpreter would put
// them, so ranks need not agree on which of the two they run.

// One thread's line of every chunk. `Piece` is the widest type for which the buffers are aligned. With WHOLE, all
// chunks have the same length, so one bounds test serves them all.
template <class Wire, class Piece, bool WHOLE> struct Thread {
  const Launch& launch;
  u32 chunk_bytes;
  // Counted from the chunk's start.
  u32 line;
  // What to add to a slot's address.
  u64 shift, round;

  // Calls `with(k, address, bytes)` for each word `k` of the line.
  template <class With> DEVICE void each_word(u64 buffer, Span chunk, bool present, With with) const {
    const u32 bytes = WHOLE ? chunk_bytes : chunk.bytes;
#pragma unroll
    for (u32 k = 0; k < Wire::WORDS; k++) {
      // Offsets are cheaper to work out again than to keep in registers across a poll.
      const u32 offset = Wire::word_offset(WHOLE && Wire::WORDS == 1 ? line : pinned(line), k);
      const bool inside = (present | !WHOLE) & (offset < bytes);
      with(k, buffer + offset + chunk.offset, !inside ? 0 : WHOLE ? 8 : bytes - offset);
    }
  }

  DEVICE Line load(Span chunk, bool present) const {
    u64 words[2] = {};
    each_word(launch.input, chunk, present,
              [&](u32 k, u64 address, u32 bytes) { words[k] = load_pieces<Piece>(address, bytes); });
    return {words[0], words[1]};
  }

  DEVICE void store(Span chunk, Line words) const {
    each_word(launch.output, chunk, chunk.bytes != 0, [&](u32 k, u64 address, u32 bytes) {
      store_pieces<Piece>(address, bytes, k == 0 ? words.low : words.high);
    });
  }

  // Sends `words(k)` to each of the first `count` slots. A full set has its own code, since stores without a predicate
  // are issued faster.
  template <class Words> DEVICE void send(const u64* slots, u32 count, Words words) const {
    const auto send_first = [&](u32 present) {
#pragma unroll
      for (u32 k = 0; k < SHORT_MESSAGES; k++) {
        const Line packed = Wire::pack(words(k), round);
        const u64 address = pinned(slots[k] + shift);
        Wire::gather_to_store();
        if (k < present) store_line(address, packed);
      }
    };
    if (WHOLE && count == SHORT_MESSAGES) send_first(SHORT_MESSAGES);
    else if (count != 0) send_first(count);
  }

  // Polls the slots that have a bit in `present`, and then only the late ones, since polls compete with
  // the peers' stores. The other lines get `otherwise()`. False if it gave up.
  template <u32 COUNT, class Words>
  DEVICE bool receive(Line (&lines)[COUNT], const Arrivals& from, Words otherwise) const {
    for (Timeout timeout;;) {
      // The lines are set up again after each look at the timeout, so that they need no registers during it.
      const Line words = otherwise();
      bool late[COUNT];
#pragma unroll
      for (u32 k = 0; k < COUNT; k++) {
        lines[k] = Wire::pack(words, round);
        late[k] = from.present >> k & 1;
      }
      u32 polls = 0;
      do {
        // The added term is always zero. It keeps the compiler from holding every address in a register across the
        // loop, for which LL128 has too few.
        const u64 base = Wire::WORDS == 1 ? shift : shift + (pinned(polls++) >> 31);
        Wire::gather();
#pragma unroll
        for (u32 k = 0; k < COUNT; k++) {
          const u64 address = pinned(from.slots[k] + base);
          if (late[k]) lines[k] = load_line(address);
        }
        bool any = false;
#pragma unroll
        for (u32 k = 0; k < COUNT; k++) any |= late[k] = Wire::anyone(Wire::lateness(lines[k], round));
        if (!any) return true;
      } while (!timeout.look_is_due());
      if (gives_up(timeout, from)) return false;
    }
  }

  DEVICE bool gives_up(Timeout& timeout, const Arrivals& from) const {
    u32 peer = 0;
#pragma unroll 1
    for (u32 k = 0; k < BATCH_SOURCES; k++) {
      if (!(from.present >> k & 1)) continue;
      peer = from.peers[k];
      if (Wire::anyone(Wire::lateness(load_line(from.slots[k] + shift), round))) break;
    }
    return Wire::anyone(timeout.look(launch.watch, CAUSE_STALLED, from.step, peer));
  }
};

// The program's one move. False if it gave up.
template <class Wire, class Thread>
DEVICE bool move_short(const ShortPlan& plan, const Thread& thread, Arithmetic arithmetic, Line own) {
  Line terms[BATCH_SOURCES];
  // LL128 loads the rank's own line again, since it has no registers in which to keep it.
  const auto own_line = [&] { return Wire::WORDS == 1 ? own : thread.load(plan.own, plan.own.bytes != 0); };
  if (!thread.receive(terms, plan.terms, own_line)) return false;
#pragma unroll
  for (u32 k = 0; k < BATCH_SOURCES; k++) terms[k] = Wire::unpack(terms[k]);
  const Line result =
      arithmetic.combined(terms, plan.term_count, [&](u32 k) { return plan.term_flags[k]; }, plan.move_flags);
  thread.send(plan.forwards, plan.forward_count, [&](u32) { return result; });
  thread.store(plan.result, result);
  return true;
}

template <class Wire, class Piece, bool WHOLE> DEVICE void run_short_in(const Launch& launch, const ShortPlan& plan) {
  const u32 slice = Workers::of(launch).index, lines = Wire::lines(plan.chunk_bytes);
  Thread<Wire, Piece, WHOLE> thread = {launch, plan.chunk_bytes, slice * plan.tile_lines + thread_index()};
  // A spare thread loads a line past the chunk's end, and not one that the next block may store in place.
  const Thread<Wire, Piece, WHOLE> loader = {launch, plan.chunk_bytes,
                                             thread_index() < plan.tile_lines ? thread.line : lines};

  await_earlier_launches();
  const Epoch epoch = Epoch::load(launch);
  const Line own = loader.load(plan.own, plan.own.bytes != 0);
  const Credits credits = Credits::load(launch);
  const auto tallied = TalliedCall::of_worker(launch);
  const Arithmetic arithmetic = load_arithmetic(launch);
  if (launch.flags & LAUNCH_ADMITS_NEXT) admit_next_launch();
  const auto send = [&](auto words) {
    thread.shift = slice * plan.slice_bytes + thread_index() * u32(sizeof(Line)) + epoch.half(launch);
    thread.round = epoch.round();
    jitter();
    thread.send(plan.sends, plan.send_count, [&](u32 k) { return arithmetic.contribution(words(k), OPERAND_FRESH); });
  };
  bool works = loader.line < lines;
  if (plan.sends_own) {
    if (works &= credits.await(launch)) send([&](u32) { return own; });
  } else {
    Line sent[SHORT_MESSAGES];
    // An unused entry of `sent` names the input's first chunk, so these loads need no predicate.
#pragma unroll
    for (u32 k = 0; k < SHORT_MESSAGES; k++) sent[k] = loader.load(plan.sent[k], true);
    if (works &= credits.await(launch)) send([&](u32 k) { return sent[k]; });
  }

  // The barrier that `advance` needs costs no time here, since the messages are still in flight.
  barrier();
  epoch.advance(launch);
  tallied.count();
  if (!works || !move_short<Wire>(plan, thread, arithmetic, own)) return;
  if (plan.receives.present == 0) return tallied.end();
  jitter();

  Line received[SHORT_MESSAGES];
  if (!thread.receive(received, plan.receives, [] { return Line{}; })) return;
#pragma unroll
  for (u32 k = 0; k < SHORT_MESSAGES; k++) thread.store(plan.received[k], Wire::unpack(received[k]));
  tallied.end();
}

template <class Wire> DEVICE void run_short(const ShortLaunch& arguments) {
  const Launch& launch = arguments.launch;
  if (shakes_hands(launch)) return shake_hands(launch);
  if (arguments.plan.whole && (launch.input | launch.output) % 8 == 0)
    return run_short_in<Wire, u64, true>(launch, arguments.plan);
  const u32 address_bits = launch.input | launch.output | launch.segment_bytes | launch.chunk_bytes;
  in_widest_pieces(address_bits | 4,
                   [&](auto piece) { run_short_in<Wire, decltype(piece), false>(launch, arguments.plan); });
}
