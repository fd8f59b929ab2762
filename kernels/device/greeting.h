// The greeting with which every collective call starts, even or uneven, and which none ends without.
//
// Block 0 tells every peer which call this is and hears the same from each, beside the data and
// off its path. That catches ranks that disagree, hands over buffer addresses, and makes credits
// needless between calls: odd and even calls use different halves of the arena, and a rank that has
// ended call k knows that all peers have ended call k - 1, so call k + 1 may write at once.

// A block's count of what the communicator has run. It lives on the device, so a graph can replay.
struct Epoch {
  u64 word;

  DEVICE u64 round() const { return word >> 8; }
  DEVICE u32 parity() const { return word & 1; }
  DEVICE u8 tag() const { return word | 0x80; }
  DEVICE u64 half(const Launch& launch) const { return parity() ? launch.half_bytes : 0; }
  DEVICE u64 next(const Launch& launch) const {
    return (round() + greater(launch.first.tiles, launch.second.tiles)) << 8 | u8(word + 1);
  }
};

// Waits for `peer`'s greeting and strips its tags. False if it gave up.
DEVICE bool await_greeting(const Launch& launch, Epoch epoch, u32 peer, Greeting& heard) {
  const u64 inbox = launch.inboxes ? load_plain<u64>(launch.inboxes + peer * 8) : launch.arena;
  const u64 at = inbox + epoch.half(launch) + peer * sizeof(Greeting);
  for (Timeout timeout;;) {
    const Line buffers = load_line(at + 16);
    const u64 program = load_relaxed(at + 8), call = load_acquire(at);
    heard = {call >> 8, program >> 8, buffers.low >> 8, buffers.high >> 8};
    const u8 tag = epoch.tag();
    if (u8(call) == tag && u8(program) == tag && u8(buffers.low) == tag && u8(buffers.high) == tag) return true;
    if (timeout.exhausted(launch.watch, CAUSE_ABSENT, 0, peer)) return false;
  }
}

DEVICE bool has_our_signature(const Launch& launch, const Greeting& heard) {
  return heard.call == launch.watch.call && (heard.program ^ launch.watch.program) >> PROGRAM_OWN_BITS == 0;
}

// For the blocks that move data. False if the wait gave up or the calls differ. Block 0 sees the same
// mismatch and reports it, because it alone has updated the call counter that the report quotes.
DEVICE bool hear(const Launch& launch, Epoch epoch, u32 peer, Greeting& heard) {
  return await_greeting(launch, epoch, peer, heard) && has_our_signature(launch, heard);
}

// `program` and `stamp` are what this rank has greeted with. A refusal comes first, since it explains
// any other difference.
DEVICE void report_disagreement(const Launch& launch, bool is_stamped, u32 peer, const Greeting& heard, u64 program, u64 stamp) {
  const u32 theirs = u32(heard.program) >> REFUSALS_BIT & MOST_REFUSALS, ours = u32(program) >> REFUSALS_BIT & MOST_REFUSALS;
  const bool is_same_call = has_our_signature(launch, heard);
  if (__builtin_expect((theirs == ours) & is_same_call & (!is_stamped | (heard.output == stamp)), 1)) return;
  if (theirs != ours) report(launch.watch, CAUSE_REFUSED, 0, peer, theirs, ours);
  else if (!is_same_call) report(launch.watch, CAUSE_MISMATCH, 0, peer, heard.call, heard.program);
  else report(launch.watch, CAUSE_OTHER_DISPATCH, 0, peer, heard.output, stamp);
}

// Until we greet, no peer can start the next call, so the half that it will use is ours alone.
DEVICE_COLD void wipe_other_half(const Launch& launch, Epoch epoch) {
  const u64 start = launch.half_bytes - epoch.half(launch) + launch.ll_offset;
  const u64 inbox = launch.inboxes ? load_plain<u64>(launch.inboxes + launch.ranks * 8) : 0;
  for (u64 at = thread_index() * sizeof(Line); at < launch.ll_bytes; at += block_threads() * sizeof(Line)) {
    store_line(launch.arena + start + at, {0, 0});
    if (inbox) store_line(inbox + start + at, {0, 0});
  }
  barrier();
  if (thread_index() == 0) store_plain(launch.wiped + (epoch.parity() ^ 1) * 8, epoch.round());
  fence_system();
}

DEVICE void post_notice(const Launch& launch, Epoch epoch, u64 program, u64 stamp) {
  const u64 notice = launch.notices + epoch.parity() * sizeof(Notice);
#pragma unroll 1
  for (u32 k = thread_index(); k < sizeof(Launch) / 8; k += block_threads()) {
    store_plain(notice + 8 + k * 8, ((const u64*)&launch)[k]);
  }
  barrier();
  if (thread_index() != 0) return;
  store_plain(u64(&((const Notice*)notice)->program), program);
  store_plain(u64(&((const Notice*)notice)->stamp), stamp);
  store_release(notice, epoch.word);
}

// Where a peer gets our greeting in even calls, and our buffers as that peer maps them.
struct Envelope {
  u64 at, input, output;
};

DEVICE Envelope address_to(const Launch& launch, u32 peer) {
  const auto entry = [&](u64 table) { return table != 0 && peer < launch.ranks ? load_plain<u64>(table + peer * 8) : 0; };
  return {entry(launch.arenas) + launch.rank * sizeof(Greeting), launch.input + entry(launch.input_peer_offsets), launch.output + entry(launch.output_peer_offsets)};
}

// The greeting is as long a chain as a call of one hop, so all that it needs is loaded at once, and no
// barrier comes before it. The launch's first `timekeepers` blocks advance their own epochs. Only routines that may
// carry a combine look for a stamp.
template <bool MAY_BE_STAMPED = false> DEVICE void greet(const Launch& launch, u32 timekeepers = grid_blocks()) {
  const u32 first_peer = thread_index();
  await_earlier_launches();
  const Epoch epoch = {load_plain<u64>(launch.epochs)};
  const Line wiped = load_plain<Line>(launch.wiped);
  const Counters* const counts = (const Counters*)launch.watch.counters;
  const Line failed_and_calls = load_line(launch.watch.counters);
  const Counters counters = {failed_and_calls.low, failed_and_calls.high, load_plain<u64>(u64(&counts->refused))};
  const bool is_stamped = MAY_BE_STAMPED && launch.stamp;
  const u64 stamp = is_stamped ? load_plain<u64>(launch.stamp) << 8 >> 8 : 0;
  const Envelope first = address_to(launch, first_peer);
  if (launch.flags & LAUNCH_ADMITS_NEXT) admit_next_launch();
  const u64 program = launch.watch.program | (launch.flags & LAUNCH_OFFERS_BUFFERS) | lesser<u64>(counters.refused, MOST_REFUSALS) << REFUSALS_BIT;
  const bool wipes = epoch.round() - (epoch.parity() ? wiped.low : wiped.high) >= WIPE_ROUNDS;
  if (__builtin_expect(wipes | (launch.notices != 0), 0)) {
    if (barrier_any(counters.failed)) return;
    if (wipes) wipe_other_half(launch, epoch);
    if (launch.notices) post_notice(launch, epoch, program, stamp);
  }
  jitter();

  if (launch.flags & LAUNCH_OFFERS_BUFFERS) release_earlier_launches();
  const auto post = [&](Envelope to) {
    const auto tagged = [&](u64 value) { return value << 8 | epoch.tag(); };
    store_line(to.at + epoch.half(launch) + 16, {tagged(to.input), tagged(is_stamped ? stamp : to.output)});
    store_line(to.at + epoch.half(launch), {tagged(launch.watch.call), tagged(program)});
  };
  // A rank that has failed stays silent, so that no peer takes its data for good.
  if ((first_peer < launch.ranks) & !counters.failed) post(first);
#pragma unroll 1
  for (u32 peer = first_peer + block_threads(); peer < launch.ranks && !counters.failed; peer += block_threads()) post(address_to(launch, peer));
  if (thread_index() == 0 && !counters.failed) store_relaxed(u64(&counts->calls), counters.calls + 1);
  if (barrier_any(counters.failed)) return;
  if (thread_index() == 0 && counters.refused) store_plain(u64(&counts->refused), u64(0));
  // The epochs of all other blocks must advance too, for later launches. The first warp has the peers to hear.
  const u32 spared = block_threads() > WARP_LANES ? WARP_LANES : 0;
  for (u32 block = thread_index() - spared; block < MAX_BLOCKS; block += block_threads() - spared) {
    if (block == 0 || block >= timekeepers) store_plain(launch.epochs + block * 8, epoch.next(launch));
  }
#pragma unroll 1
  for (u32 peer = first_peer; peer < launch.ranks; peer += block_threads()) {
    Greeting heard;
    if (await_greeting(launch, epoch, peer, heard)) {
      report_disagreement(launch, is_stamped, peer, heard, program, stamp);
    } else {
      // Our buffers go back to the program, so a peer that comes late must not find them on offer.
      store_line(address_to(launch, peer).at + epoch.half(launch), {0, 0});
    }
  }
}
