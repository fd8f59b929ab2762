// The uneven all-to-all. Where every share goes in one hop, each rank notes its counts to its peers.
// A short share follows eagerly, and a long one is read from the sender's input. If some rank has a
// long one and withholds its input, all leave the call to the relay.

struct OneHopMemory {
  u64 arenas[MAX_DIRECT_RANKS];
  // In rows, for each peer.
  u64 sent[MAX_DIRECT_RANKS], sent_offsets[MAX_DIRECT_RANKS];
  u64 received[MAX_DIRECT_RANKS], received_offsets[MAX_DIRECT_RANKS];
  // Each peer's input, and the row of it at which our share starts.
  u64 inputs[MAX_DIRECT_RANKS], input_offsets[MAX_DIRECT_RANKS];
};

// Reads this worker's stretch of all long shares, laid end to end. So a single huge one gets all workers.
DEVICE void read_long_shares(const UnevenLaunch& call, const OneHopMemory& memory) {
  const auto long_bytes = [&](u32 peer) {
    const u64 bytes = memory.received[peer] * call.row_bytes;
    return bytes > call.eager_bytes ? bytes : 0;
  };
  u64 all = 0;
#pragma unroll 1
  for (u32 peer = 0; peer < call.launch.ranks; peer++) all += stretch_bytes(long_bytes(peer), 1);
  const u64 stretch = stretch_bytes(all, Post::workers());
  // Within the share at hand.
  i64 begin = Post::worker() * stretch;
#pragma unroll 1
  for (u32 peer = 0; peer < call.launch.ranks; begin -= stretch_bytes(long_bytes(peer++), 1)) {
    const i64 first = greater<i64>(begin, 0), end = lesser<i64>(begin + stretch, long_bytes(peer));
    if (first >= end) continue;
    const u64 from = memory.inputs[peer] + memory.input_offsets[peer] * call.row_bytes;
    const u64 to = call.launch.output + memory.received_offsets[peer] * call.row_bytes;
    copy_bytes(from + first, to + first, end - first, whole_block(), cache_policy(call.launch.flags & LAUNCH_STREAMS));
  }
}

// True if the call is left to the relay.
DEVICE bool exchange_in_one_hop(const UnevenLaunch& call) {
  BLOCK_SHARED(OneHopMemory, memory);
  const Launch& launch = call.launch;
  const u32 ranks = launch.ranks, own = thread_index();
  const Post post = Post::open(launch, memory.arenas);
  const auto is_long = [&](u64 count) { return count * call.row_bytes > call.eager_bytes; };

  u64 count = 0, offset = 0;
  if (own < ranks) count = load_plain<u64>(call.sent_counts + own * 8);
  if (own < ranks && call.sent_offsets) offset = load_plain<u64>(call.sent_offsets + own * 8);
  bool failed = load_relaxed(launch.watch.tally);
  if (own < ranks) memory.sent[own] = counted_rows(call, count);
  const bool sends_long = barrier_any(is_long(count));
  if (own < ranks) {
    for (u32 earlier = 0; !call.sent_offsets && earlier < own; earlier++) offset += memory.sent[earlier];
    memory.sent_offsets[own] = offset;
    failed |= !check_share(call, own, count, offset);
  }
  if (barrier_any(failed)) return false;
  post.keep_time();
  jitter();
  const bool withholds = sends_long && !(launch.flags & LAUNCH_OFFERS_BUFFERS);
  const u32 from_last = block_threads() - 1 - own;
#pragma unroll 1
  for (u32 peer = post.worker(); peer < ranks; peer += post.workers()) {
    if (from_last < 2) post.note(peer, from_last, from_last ? memory.sent_offsets[peer] : memory.sent[peer] << 1 | withholds);
    if (is_long(memory.sent[peer])) continue;
    const u64 from = launch.input + memory.sent_offsets[peer] * call.row_bytes;
    send_eagerly(from, memory.sent[peer] * call.row_bytes, post.to(peer) + POST_DATA, post.clock.round(), whole_block(), [] { return true; });
  }

  bool withheld = false;
  if (own < ranks) {
    Greeting heard;
    failed = !hear(launch, post.clock, own, heard);
    memory.inputs[own] = heard.input;
  } else if (from_last < 2 * ranks) {
    const u32 peer = from_last / 2, index = from_last % 2;
    u64 note;
    failed = !post.await_note(peer, index, note);
    withheld = index == 0 && note % 2;
    (index ? memory.input_offsets : memory.received)[peer] = index ? note : note >> 1;
  }
  if (barrier_any(failed || withheld)) return !barrier_any(failed);
  if (own < ranks) {
    count = memory.received[own], offset = 0;
    for (u32 earlier = 0; earlier < own; earlier++) offset += memory.received[earlier];
    memory.received_offsets[own] = offset;
    failed = !accept_share(call, own, count, offset, post.worker() == 0);
  }
  if (barrier_any(failed)) return false;

#pragma unroll 1
  for (u32 peer = post.worker(); peer < ranks && !failed; peer += post.workers()) {
    if (is_long(memory.received[peer])) continue;
    const u64 to = launch.output + memory.received_offsets[peer] * call.row_bytes;
    failed = !receive_eagerly(launch.watch, peer, post.from(peer) + POST_DATA, post.clock.round(), to, memory.received[peer] * call.row_bytes, whole_block());
  }
  const bool reads = own < ranks && is_long(count);
  if (barrier_any(reads)) {
    jitter();
    read_long_shares(call, memory);
    barrier();
    if (reads) store_relaxed(post.own_flag_at(own), post.flag());
  }
  if (sends_long) post.await_flags([&](u32 peer) { return is_long(memory.sent[peer]); });
  return false;
}

DEVICE void exchange_shares(const UnevenLaunch& call) {
  const bool greets = call.flags & UNEVEN_ONE_HOP;
  if (greets && block_index() == 0) return greet(call.launch);
  if (!greets) await_earlier_launches();
  if (!greets || exchange_in_one_hop(call)) relay_shares(call, block_index() - greets);
}
