// The *window*: the protocol by which a rank lets a peer read or write one of the user's buffers, which saves the copy
// through a ring. Long sends, long shares of an uneven all-to-all, dispatch and combine all use it.
//
// 1. Offer: the owner posts the buffer's address in a header, which also says that its earlier work has ended.
// 2. Access: any number of the peer's warps or blocks, the *accessors*, read or write the buffer.
// 3. Done: each accessor stores to a word of its own at the owner. The owner's launch ends only when it has all of
//    those words, so its stream cannot go on to use the buffer too soon.

DEVICE void post_offer(u64 line, u64 address, u64 round) {
  release_earlier_launches();
  post_word(line, address, round);
}

// Copies pieces `number`, `number + step` and so on. All lanes of the warp call it.
DEVICE void copy_pieces(u64 from, u64 to, u64 bytes, u32 number, u32 step, bool streams) {
#pragma unroll 1
  for (u64 at = u64(number) * WINDOW_PIECE_BYTES; at < bytes; at += u64(step) * WINDOW_PIECE_BYTES) {
    copy_bytes(from + at, to + at, lesser<u64>(bytes - at, WINDOW_PIECE_BYTES), own_warp(), cache_policy(streams));
  }
}

// Tells the owner that this accessor is done, after a barrier of the accessor's threads. The word also says how many
// `accessors` there are, which the owner cannot know, and how many `earlier_rounds` the same launch has served. An
// accessor that `HAS_WRITTEN` to the buffer releases its writes.
template <bool HAS_WRITTEN>
DEVICE void say_done(u64 words, u32 accessor, u32 accessors, u64 round, u32 earlier_rounds = 0) {
  const u64 mark = piece_mark(round, earlier_rounds << ACCESSOR_BITS | accessors);
  if (HAS_WRITTEN) store_release(words + accessor * 8, mark);
  else store_relaxed(words + accessor * 8, mark);
}

// Waits until the accessors are done with `round` or a later one. The team's threads divide the words among them, so
// the caller must combine their answers. False if it gave up.
template <bool WAS_WRITTEN>
DEVICE bool await_done(const Watch& watch, u64 words, u32 most_accessors, u64 round, u32 peer, Team team) {
  Timeout timeout;
#pragma unroll 1
  for (u32 accessor = team.lane; accessor < most_accessors;) {
    const u64 first = load_relaxed(words);
    const u64 own = WAS_WRITTEN ? load_acquire(words + accessor * 8) : load_relaxed(words + accessor * 8);
    const u32 accessors = first & ((1 << ACCESSOR_BITS) - 1),
              earlier_rounds = (first & ((1 << STEP_BITS) - 1)) >> ACCESSOR_BITS;
    // A later launch may have more accessors, whose words must not be awaited: they may be waiting for this thread.
    if (!WAS_WRITTEN && first >> STEP_BITS > round + earlier_rounds) break;
    if (first >> STEP_BITS >= round && (accessor >= accessors || own >> STEP_BITS >= round)) {
      if ((accessor += team.lanes) >= accessors) break;
    } else if (timeout.exhausted(watch, WAS_WRITTEN ? CAUSE_RECEIVE_STALLED : CAUSE_SEND_STALLED, 0, peer)) {
      return false;
    }
  }
  return true;
}
