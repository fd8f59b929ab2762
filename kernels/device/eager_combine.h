// The low-latency combine, for the few tokens of a decoding step. It takes one hop and no fence, where combine.h waits
// for the peers' addresses, reads their results, and then says that it is done.
//
// Each rank pushes its results into the LL128 rings of the tokens' owners, which have room for all of them and so need
// no credits. The owner sums a token's results straight from the rings as they arrive. For pairs that cannot carry
// LL128, see slow_pairs.h.

// Sends this rank's results to the tokens' owners, and lands those of the slow pairs. All warps call it but each
// block's first, which finds the terms meanwhile. False if it gave up, or this rank has failed.
template <bool HAS_SLOW_PAIRS> DEVICE bool send_results(const CombineLaunch& call, const Pairs& pairs) {
  const Launch& launch = call.launch;
  const Workers workers = Workers::of(launch);
  const u32 warp = workers.whole_warp() - workers.count, warps = workers.warps() - workers.count;
  const Credits credits = Credits::load(launch);
  const u64 count =
      lane_index() < launch.ranks ? load_plain<u64>(handle_word(call.handle, handle_received(lane_index()))) : 0;
  const u32 rows = warp_sum(u32(count));
  const bool is_bad = count > call.max_tokens || rows > call.capacity;
  if (is_bad) report(launch.watch, CAUSE_HANDLE, 0, 0, 0, call.tokens);
  if (warp_any(is_bad) || !credits.await(launch)) return false;
  // It has the form that `serve_slow_pairs` asks for, but never gives up.
  const auto load = [&](u32 peer, u32 number, u32& packets, Packet& packet) {
    packets = read_lane(u32(count), peer) * call.row_packets;
    if (number >= packets) return true;
    const u32 row = divide(number, call.by_row_packets), start = (number - row * call.row_packets) * PACKET_BYTES;
    const u32 first_row = warp_sum(lane_index() < peer ? u32(count) : 0);
    packet.bytes = lesser(u32(call.row_bytes) - start, PACKET_BYTES);
    packet.load(launch.input + ((first_row + row) * u32(call.row_bytes) + start), cache_policy(true));
    return true;
  };
  const u32 pair_packets = call.max_tokens * call.row_packets;
#pragma unroll 1
  for (u32 item = warp; item < launch.ranks * pair_packets; item += warps) {
    const u32 peer = divide(item, call.by_pair_packets), number = item - peer * pair_packets;
    if (slow_ranks<HAS_SLOW_PAIRS>(call) >> peer & 1) continue;
    Packet packet;
    u32 packets;
    load(peer, number, packets, packet);
    if (number >= packets) continue;
    jitter();
    pairs.send(read_lane(pairs.threads_arena, peer), launch.rank, number, packet);
  }
  const auto land = [&](u32 peer, u32 number, Packet& packet) {
    return pairs.send(launch.arena, peer, number, packet), true;
  };
  return !HAS_SLOW_PAIRS || serve_slow_pairs(pairs, call.slow, warp, warps, load, land);
}

DEVICE u64 result_slots(const CombineLaunch& call, Epoch epoch) {
  return call.launch.arena + epoch.half(call.launch) + call.rings.slots;
}

// Polls this lane's line of a token's terms, and then only the late ones, since polls compete with the
// stores. False if it gave up.
DEVICE bool await_terms(const CombineLaunch& call, const CombineMemory& memory, u32 first, u32 frame,
                        Line (&lines)[TERMS_AT_ONCE]) {
  const Epoch epoch = {memory.epoch};
  for (Timeout timeout;;) {
    // The lines are set up again after each look at the timeout, so that they need no registers during it.
    bool late[TERMS_AT_ONCE];
#pragma unroll
    for (u32 k = 0; k < TERMS_AT_ONCE; k++)
      lines[k] = {0, epoch.round()}, late[k] = memory.addresses[pinned(first) + k] != 0;
    do {
      warp_converge();
#pragma unroll
      for (u32 k = 0; k < TERMS_AT_ONCE; k++) {
        if (late[k])
          lines[k] =
              load_line(memory.addresses[pinned(first) + k] + (frame * FRAME_ROOM + lane_index() * u32(sizeof(Line))));
      }
      bool any = false;
#pragma unroll
      for (u32 k = 0; k < TERMS_AT_ONCE; k++) any |= late[k] = Ll128::anyone(lines[k].high != epoch.round());
      if (!any) return true;
    } while (!timeout.look_is_due());
    u32 term = first;
#pragma unroll
    for (u32 k = 1; k < TERMS_AT_ONCE; k++) term = late[k] ? first + k : term;
    const u32 peer = u32(memory.addresses[term] - result_slots(call, epoch)) / call.rings.slots_stride;
    if (warp_any(timeout.look(call.launch.watch, CAUSE_RECEIVE_STALLED, 0, peer))) return false;
  }
}

// Each warp sums one frame of a token's row, from all its ranks at once: top-k is at most TERMS_AT_ONCE.
template <class Type> DEVICE void sum_frames(const CombineLaunch& call, const CombineMemory& memory, TermBatch batch) {
#pragma unroll 1
  for (u32 item = batch.warp; item < memory.tokens * call.row_packets * PACKET_FRAMES; item += memory.warps) {
    const u32 token = divide(item / PACKET_FRAMES, call.by_row_packets),
              frame = item - token * call.row_packets * PACKET_FRAMES;
    if (frame * FRAME_BYTES >= u32(call.row_bytes)) continue;
    const u32 first = token * TERMS_AT_ONCE;
    Line lines[TERMS_AT_ONCE];
    if (!await_terms(call, memory, first, frame, lines)) return;
    Sums<Type, Line, u32> sums = {};
#pragma unroll
    for (u32 k = 0; k < TERMS_AT_ONCE; k++) {
      if (memory.addresses[pinned(first) + k] != 0) sums.template add<true>(lines[k], memory.weights[first + k]);
    }
    const u64 row = call.launch.output + (memory.first_token + token) * u32(call.row_bytes);
    in_lines_or_pieces(row | call.row_bytes, [&](auto piece) {
      store_part<decltype(piece)>(row, frame * FRAME_BYTES + place_in_frame(), call.row_bytes, sums.rounded(),
                                  cache_policy(false));
    });
  }
}

template <bool HAS_SLOW_PAIRS> DEVICE void combine_eagerly(const CombineLaunch& call) {
  BLOCK_SHARED(CombineMemory, memory);
  if (shakes_hands(call.launch)) return shake_hands<true>(call.launch);
  const Pairs pairs = Pairs::open(call.launch, call.rings, lane_index());
  const auto tallied = TalliedCall::of_worker(call.launch);
  bool failed = warp_index() != 0 && !send_results<HAS_SLOW_PAIRS>(call, pairs);
  u32 end;
  TermBatch batch = first_batch(call, call.tokens, call.group_tokens, end);
  const Term term = start_batch(call, batch, end, failed);
  if (thread_index() == 0) memory.epoch = pairs.epoch.word;
  if (barrier_any(failed)) return;
  pairs.epoch.advance(call.launch);
  tallied.count();
  const auto results = [&](u32 rank) { return result_slots(call, {memory.epoch}) + rank * call.rings.slots_stride; };
  each_batch(call, memory, batch, end, term, results, [&](TermBatch batch) {
    with_result_type(call, [&](auto type) { sum_frames<decltype(type)>(call, memory, batch); });
  });
  tallied.end();
}
