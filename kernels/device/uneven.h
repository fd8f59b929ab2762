// The uneven all-to-all. Where every share goes in one hop, each rank notes its counts to its peers.
// A short share follows eagerly, and a long one is read from the sender's input. If some rank has a
// long one and withholds its input, all leave the call to the relay.

struct OneHopMemory {
  // For each peer: the rows that it sends, its input, and the row of that at which they start.
  u64 received[MAX_DIRECT_RANKS], inputs[MAX_DIRECT_RANKS], input_offsets[MAX_DIRECT_RANKS];
};

// What a list of counts says of one peer's share. Every warp works it out, which spares barriers.
struct Survey {
  u64 before, total;
  // Some count is past the eager ones, or past the input.
  bool has_long, has_huge;

  template <class Count> static DEVICE Survey of(const UnevenLaunch& call, u32 peer, Count count) {
    u64 before = 0, total = 0, most = 0;
#pragma unroll
    for (u32 first = 0; first < MAX_DIRECT_RANKS; first += WARP_LANES) {
      const u32 rank = first + lane_index();
      const u64 own = rank < call.launch.ranks ? count(rank) : 0;
      before += rank < peer ? own : 0;
      total += own;
      most = greater(most, own);
    }
    return {warp_sum(before), warp_sum(total), warp_any(most > call.eager_rows), warp_any(most > call.input_rows)};
  }
};

// Notes the share to its peer, and sends it if it is short. False if the counts are no good.
DEVICE bool post_share(const UnevenLaunch& call, const Post& post, u32 peer, u64 arena, u64 count, bool has_failed) {
  const u64 given = call.sent_offsets ? load_plain<u64>(call.sent_offsets + peer * 8) : 0;
  const Survey survey = Survey::of(call, peer, [&](u32 rank) { return load_plain<u64>(call.sent_counts + rank * 8); });
  const u64 offset = call.sent_offsets ? given : survey.before;
  // Another peer's bad count spoils the offset, and is reported by that peer's worker.
  const bool is_spoilt = survey.has_huge && count <= call.input_rows;
  if (has_failed || is_spoilt || !check_share(call, peer, count, offset)) return false;
  jitter();
  const bool withholds = survey.has_long && !(call.launch.flags & LAUNCH_OFFERS_BUFFERS);
  const u32 from_last = block_threads() - 1 - thread_index();
  if (from_last < 2) post.note(arena, from_last, from_last ? offset : count << 1 | withholds);
  if (count > call.eager_rows) return true;
  const u64 from = call.launch.input + offset * call.row_bytes;
  return send_eagerly(from, u32(count) * u32(call.row_bytes), post.to(arena) + POST_DATA, post.epoch.round(), whole_block(), [] { return true; });
}

// Reads this worker's stretch of all long shares, laid end to end. So a single huge one gets all workers.
DEVICE void read_long_shares(const UnevenLaunch& call, const OneHopMemory& memory) {
  const auto long_bytes = [&](u32 peer) { return memory.received[peer] > call.eager_rows ? memory.received[peer] * call.row_bytes : 0; };
  const u64 all = Survey::of(call, 0, [&](u32 peer) { return round_up(long_bytes(peer), 512); }).total;
  const u64 stretch = stretch_bytes(all, Post::workers());
  // Where the stretch begins, within the share at hand.
  i64 begin = Post::worker() * stretch;
  u64 rows_before = 0;
#pragma unroll 1
  for (u32 peer = 0; peer < call.launch.ranks && begin + i64(stretch) > 0; peer++) {
    const i64 bytes = long_bytes(peer), first = greater<i64>(begin, 0);
    if (first < bytes) {
      const u64 from = memory.inputs[peer] + memory.input_offsets[peer] * call.row_bytes, to = call.launch.output + rows_before * call.row_bytes;
      copy_bytes(from + first, to + first, lesser<i64>(begin + stretch, bytes) - first, whole_block(), cache_policy(call.launch.flags & LAUNCH_STREAMS));
    }
    begin -= round_up(bytes, 512);
    rows_before += memory.received[peer];
  }
}

// True if the call is left to the relay.
DEVICE bool exchange_in_one_hop(const UnevenLaunch& call) {
  BLOCK_SHARED(OneHopMemory, memory);
  const Launch& launch = call.launch;
  const u32 ranks = launch.ranks, own = thread_index(), from_last = block_threads() - 1 - own;
  const Post post = Post::open(launch);
  bool failed = load_relaxed(launch.watch.counters), withheld = false;
  // A bit for each of this worker's peers in turn, which is set if that will read our input.
  u64 long_sends = 0, bit = 1;
  post.each_own_peer([&](u32 peer, u64 arena) {
    const u64 count = load_plain<u64>(call.sent_counts + peer * 8);
    failed = !post_share(call, post, peer, arena, count, failed);
    long_sends |= count > call.eager_rows ? bit : 0;
    bit <<= 1;
  });

  // The first threads have data to send, so the last ones listen, in warps of their own.
  if (from_last < 2 * ranks && !failed) {
    const u32 peer = from_last / 2, index = from_last % 2;
    u64 note;
    failed = !post.await_note(peer, index, note);
    withheld = index == 0 && note % 2;
    (index ? memory.input_offsets : memory.received)[peer] = index ? note : note >> 1;
  } else if (const u32 peer = from_last - 2 * MAX_DIRECT_RANKS; peer < ranks && !failed) {
    Greeting heard;
    failed = !hear(launch, post.epoch, peer, heard);
    memory.inputs[peer] = heard.input;
  }
  const bool stops = barrier_any(failed || withheld);
  post.keep_time();
  if (stops && barrier_any(failed)) return false;
  tell_mechanism(launch, stops ? RAN_ONE_HOP_RELAY : RAN_ONE_HOP);
  if (stops) return true;

  Survey survey;
  u32 peer = post.worker();
#pragma unroll 1
  do {
    survey = Survey::of(call, peer, [&](u32 rank) { return memory.received[rank]; });
    if (peer >= ranks) break;
    const u64 count = memory.received[peer];
    if (from_last == 0) accept_share(call, peer, count, survey.before, true);
    if (survey.total > call.capacity || count > call.eager_rows) continue;
    const u64 to = launch.output + survey.before * call.row_bytes;
    receive_eagerly<false>(launch.watch, peer, post.from(peer) + POST_DATA, post.epoch.round(), to, u32(count) * u32(call.row_bytes), whole_block());
  } while ((peer += post.workers()) < ranks);
  if (survey.total > call.capacity) return false;
  if (survey.has_long) {
    jitter();
    read_long_shares(call, memory);
    barrier();
    if (own < ranks && memory.received[own] > call.eager_rows) store_relaxed(post.own_flag(), post.flag());
  }
#pragma unroll 1
  for (peer = post.worker(); long_sends; peer += post.workers(), long_sends >>= 1) {
    if (long_sends & 1) post.await_flags(peer);
  }
  return false;
}

DEVICE void exchange_shares(const UnevenLaunch& call) {
  const bool is_one_hop = call.flags & UNEVEN_ONE_HOP;
  // The relay's FIFOs have counts of their own, so its blocks read no epoch.
  if (block_index() == 0) return greet<true>(call.launch, is_one_hop ? grid_blocks() : 1);
  if (!is_one_hop) await_earlier_launches();
  if (!is_one_hop || exchange_in_one_hop(call)) relay_shares(call, block_index() - 1);
}
