// The greeting with which every call starts, and which no call ends without.
//
// Block 0 tells every peer which call this is and hears the same from each, beside the data and
// off its path. That catches ranks that disagree, hands over buffer addresses, and makes credits
// needless between calls: odd and even calls use different halves of the arena, and a rank that has
// ended call k knows that all peers have ended call k - 1, so call k + 1 may write at once.

// A block's count of what the communicator has run. It lives on the device, so a graph can replay.
struct Clock {
  u64 word;

  DEVICE u64 round() const { return word >> 8; }
  DEVICE u32 parity() const { return word & 1; }
  DEVICE u8 tag() const { return word | 0x80; }
  DEVICE u64 half(const Launch& launch) const { return parity() ? launch.half_bytes : 0; }
  DEVICE u64 next(const Launch& launch) const {
    return (round() + greater(launch.first.tiles, launch.second.tiles)) << 8 | u8(word + 1);
  }
};

// Waits for `peer`'s greeting and strips its tags. False if it gave up or the calls differ.
DEVICE bool hear(const Launch& launch, Clock clock, u32 peer, Greeting& heard) {
  const u64 inbox = launch.inboxes ? load_plain<u64>(launch.inboxes + peer * 8) : launch.arena;
  const u64 at = inbox + clock.half(launch) + peer * sizeof(Greeting);
  for (Patience patience;;) {
    const Line buffers = load_line(at + 16);
    const u64 program = load_relaxed(at + 8), call = load_acquire(at);
    heard = {call >> 8, program >> 8, buffers.low >> 8, buffers.high >> 8};
    const u8 tag = clock.tag();
    if (u8(call) == tag && u8(program) == tag && u8(buffers.low) == tag && u8(buffers.high) == tag) break;
    if (patience.exhausted(launch.watch, CAUSE_ABSENT, 0, peer)) return false;
  }
  if (heard.call == launch.watch.call && (heard.program ^ launch.watch.program) >> PROGRAM_OWN_BITS == 0) return true;
  // The greeter hears the same, and only it knows that the call has been counted.
  if (block_index() == 0) report(launch.watch, CAUSE_MISMATCH, 0, peer, heard.call, heard.program);
  return false;
}

// Until we greet, no peer can start the next call, so the half that it will use is ours alone.
DEVICE_COLD void wipe_other_half(const Launch& launch, Clock clock) {
  const u64 start = launch.half_bytes - clock.half(launch) + launch.ll_offset;
  const u64 inbox = launch.inboxes ? load_plain<u64>(launch.inboxes + launch.ranks * 8) : 0;
  for (u64 at = thread_index() * sizeof(Line); at < launch.ll_bytes; at += block_threads() * sizeof(Line)) {
    store_line(launch.arena + start + at, {0, 0});
    if (inbox) store_line(inbox + start + at, {0, 0});
  }
  fence_system();
  barrier();
  if (thread_index() == 0) store_plain(launch.wiped + (clock.parity() ^ 1) * 8, clock.round());
  fence_system();
}

DEVICE void post_notice(const Launch& launch, Clock clock) {
  const u64 notice = launch.notices + clock.parity() * sizeof(Notice);
#pragma unroll 1
  for (u32 k = thread_index(); k < sizeof(Launch) / 8; k += block_threads()) {
    store_plain(notice + 8 + k * 8, ((const u64*)&launch)[k]);
  }
  barrier();
  if (thread_index() == 0) store_release(notice, clock.word);
}

// Where a peer gets our greeting in even calls, and our buffers as that peer maps them.
struct Envelope {
  u64 at, input, output;
};

DEVICE Envelope address_to(const Launch& launch, u32 peer) {
  const auto entry = [&](u64 table) { return table != 0 && peer < launch.ranks ? load_plain<u64>(table + peer * 8) : 0; };
  return {entry(launch.arenas) + launch.rank * sizeof(Greeting), launch.input + entry(launch.input_shifts), launch.output + entry(launch.output_shifts)};
}

// The greeting is as long a chain as a call of one hop, so all that it needs is loaded at once, and no
// barrier comes before it.
DEVICE void greet(const Launch& launch) {
  const u32 first_peer = thread_index();
  await_earlier_launches();
  const Clock clock = {load_plain<u64>(launch.clocks)};
  const Line wiped = load_plain<Line>(launch.wiped);
  const Tally tally = bit_cast<Tally>(load_line(launch.watch.tally));
  const Envelope first = address_to(launch, first_peer);
  if (launch.flags & LAUNCH_ADMITS_NEXT) admit_next_launch();
  const bool wipes = clock.round() - (clock.parity() ? wiped.low : wiped.high) >= WIPE_ROUNDS;
  if (__builtin_expect(wipes | (launch.notices != 0), 0)) {
    if (barrier_any(tally.failed)) return;
    if (wipes) wipe_other_half(launch, clock);
    if (launch.notices) post_notice(launch, clock);
  }
  jitter();

  if (launch.flags & LAUNCH_OFFERS_BUFFERS) release_earlier_launches();
  const auto post = [&](Envelope to) {
    const auto tagged = [&](u64 value) { return value << 8 | clock.tag(); };
    store_line(to.at + clock.half(launch) + 16, {tagged(to.input), tagged(to.output)});
    store_line(to.at + clock.half(launch), {tagged(launch.watch.call), tagged(launch.watch.program | (launch.flags & LAUNCH_OFFERS_BUFFERS))});
  };
  // A rank that has failed stays silent, so that no peer takes its data for good.
  if ((first_peer < launch.ranks) & !tally.failed) post(first);
#pragma unroll 1
  for (u32 peer = first_peer + block_threads(); peer < launch.ranks && !tally.failed; peer += block_threads()) post(address_to(launch, peer));
  if (thread_index() == 0 && !tally.failed) store_plain(u64(&((Tally*)launch.watch.tally)->calls), tally.calls + 1);
  if (barrier_any(tally.failed)) return;
  // Blocks that this launch lacks must keep time too. The first warp has the peers to hear.
  const u32 spared = block_threads() > WARP_LANES ? WARP_LANES : 0;
  for (u32 block = thread_index() - spared; block < MAX_BLOCKS; block += block_threads() - spared) {
    if (block == 0 || block >= grid_blocks()) store_plain(launch.clocks + block * 8, clock.next(launch));
  }
  Greeting heard;
  for (u32 peer = first_peer; peer < launch.ranks && hear(launch, clock, peer, heard);) peer += block_threads();
}
