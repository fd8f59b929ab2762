// The low-latency dispatch, for the few tokens of a decoding step. It takes one hop and no fence, where dispatch.h
// first exchanges counts and then fences its stores.
//
// The sender does not wait to learn where its rows belong. Each token has a fixed place in the pair's LL128 ring, which
// has room for all tokens and so needs no credits. The receiver copies the rows from there into its own arrays. For
// pairs that cannot carry LL128, see slow_pairs.h.
//
// The first worker handles the *metadata*, and writes the handle. The other workers move the rows. The metadata goes in
// the rings' headers, after their first FIELDS words. It has a word for each rank, with a bit for each token that goes
// there, and then a word for each choice, with its slot and its weight.

static_assert((FIELDS + MAX_EAGER_RANKS + MAX_EAGER_CHOICES) * sizeof(Line) <= PAIR_HEADER_BYTES &&
              MAX_EAGER_RANKS <= WARP_LANES);

struct EagerDispatchMemory {
  // For each rank: a bit for each token that goes to it, and for each that comes from it.
  u32 sent[WARP_LANES], received[WARP_LANES];
  // For each rank: its rows from all, those from the ranks before this one, and where its rows start here.
  u32 totals[WARP_LANES], starts[WARP_LANES], firsts[WARP_LANES];
};

// Posts which tokens go where, and sends this thread's choice to all of its token's ranks. Gives the rank that holds
// the choice. False if this rank has failed.
template <bool HAS_SLOW_PAIRS>
DEVICE bool post_choices(const DispatchLaunch& call, const Pairs& pairs, EagerDispatchMemory& memory, u32& holder) {
  const Launch& launch = call.launch;
  const u32 own = thread_index(), token = divide(own, call.by_top_k);
  const Credits credits = Credits::load(launch);
  const bool exists = token < call.tokens;
  const i64 id = exists ? load_id(call, call.from.ids, own) : -1;
  const u32 weight = exists && call.widths.weights ? load_plain<u32>(call.from.weights + 4 * own) : 0;
  if (own < WARP_LANES) memory.sent[own] = memory.totals[own] = memory.starts[own] = memory.firsts[own] = 0;
  barrier();
  const u32 slot = slot_of(call.slots, id);
  holder = slot == NO_SLOT ? NO_RANK : divide(slot, call.by_rank_slots);
  if (holder != NO_RANK) or_shared(memory.sent[holder], 1u << token);
  const bool is_bad = holder == NO_RANK && id != -1;
  if (is_bad) report_id(launch.watch, call.slots, token, id);
  if (barrier_any(!credits.await(launch) || is_bad)) return false;
  jitter();
#pragma unroll 1
  for (u32 peer = own / WARP_LANES; peer < launch.ranks; peer += block_threads() / WARP_LANES) {
    const u64 arena = read_lane(pairs.threads_arena, peer);
    if (lane_index() < launch.ranks && !(slow_ranks<HAS_SLOW_PAIRS>(call) >> peer & 1))
      pairs.post(arena, FIELDS + lane_index(), memory.sent[lane_index()]);
  }
  pairs.epoch.advance(call.launch);
#pragma unroll 1
  for (u32 peer = 0; peer < launch.ranks && own - lane_index() < call.tokens * call.top_k; peer++) {
    const u64 arena = read_lane(pairs.threads_arena, peer);
    // This rank's own header gets all choices, since the slow pairs' warps read them there.
    if (exists && !(slow_ranks<HAS_SLOW_PAIRS>(call) >> peer & 1) &&
        (memory.sent[peer] >> token & 1 || (HAS_SLOW_PAIRS && peer == launch.rank)))
      pairs.post(arena, FIELDS + launch.ranks + own, slot | u64(weight) << 32);
  }
  return true;
}

// False if a wait gave up, or some rank lacks room.
DEVICE bool hear_tokens(const DispatchLaunch& call, const Pairs& pairs, EagerDispatchMemory& memory) {
  const Launch& launch = call.launch;
  const u32 lane = lane_index(), warps = block_threads() / WARP_LANES;
  bool failed = false;
  // The first warps have choices to send, so the last ones begin.
#pragma unroll 1
  for (u32 peer = warps - 1 - thread_index() / WARP_LANES; peer < launch.ranks; peer += warps) {
    u64 word = 0;
    failed |= lane < launch.ranks && !pairs.await<false>(peer, FIELDS + lane, word);
    const u32 ours = memory.received[peer] = read_lane(u32(word), launch.rank);
    add_shared(memory.totals[lane], count_ones(word));
    if (peer < launch.rank) add_shared(memory.starts[lane], count_ones(word));
    if (peer < lane) add_shared(memory.firsts[lane], count_ones(ours));
  }
  if (barrier_any(failed)) return false;
  const bool lacks_room = memory.totals[lane] > call.capacity;
  if (!warp_any(lacks_room)) return true;
  // Counts from a peer in another call are no fault of the capacity.
  if (!warp_any(!hear_all(launch, pairs.epoch, own_warp())) && lacks_room)
    report_capacity(call, pairs.header(launch.arena, 0, FIELDS), lane, true);
  return false;
}

template <bool HAS_SLOW_PAIRS>
DEVICE void swap_metadata(const DispatchLaunch& call, const Pairs& pairs, EagerDispatchMemory& memory) {
  const u32 own = thread_index(), ranks = call.launch.ranks;
  u32 holder;
  if (!post_choices<HAS_SLOW_PAIRS>(call, pairs, memory, holder) || !hear_tokens(call, pairs, memory)) return;
  if (const u32 token = divide(own, call.by_top_k); token < call.tokens) {
    const ChoiceRow chosen = {
        holder, holder == NO_RANK ? 0 : memory.starts[holder] + count_ones(memory.sent[holder] & ((1u << token) - 1))};
    store_plain(handle_word(call.handle, handle_choices(ranks)) + sizeof(ChoiceRow) * own, bit_cast<u64>(chosen));
  }
  if (const u32 peer = own - WARP_LANES; peer < ranks) {
    const u64 received = count_ones(memory.received[peer]);
    if (peer == 0) sign_handle(call, pairs.epoch);
    store_plain(handle_word(call.handle, handle_received(peer)), received);
    store_plain(handle_word(call.handle, handle_row_offset(ranks, peer)), -u64(memory.starts[peer]));
    if (call.counts) store_plain(call.counts + peer * 8, received);
  }
#pragma unroll 1
  for (u32 item = block_threads() - 1 - own; item < ranks * call.max_tokens * call.top_k; item += block_threads()) {
    const u32 slot = divide(item, call.by_top_k), peer = divide(slot, call.by_max_tokens);
    const u32 token = slot - peer * call.max_tokens, choice = item - slot * call.top_k;
    if (!(memory.received[peer] >> token & 1)) continue;
    const u32 index =
        (memory.firsts[peer] + count_ones(memory.received[peer] & ((1u << token) - 1))) * call.top_k + choice;
    u64 word;
    if (!pairs.await<false>(peer, FIELDS + ranks + token * call.top_k + choice, word)) return;
    const u32 expert = u32(word) - call.launch.rank * call.rank_slots;
    const bool is_local = expert < call.rank_slots;
    store_id(call, call.to.ids, index, is_local ? expert : -1);
    if (call.widths.weights) store_plain(call.to.weights + 4 * index, is_local ? u32(word >> 32) : 0);
  }
  mark_unused_rows(call, memory.totals[call.launch.rank], call.capacity, Workers{0, 1});
}

// One packet of a token's row or of its scales.
struct RowPacket {
  // A sender numbers only its own tokens. A receiver numbers those of all ranks, with `max_tokens` for each.
  u32 token;
  bool is_scales;
  u32 start, width;

  static DEVICE RowPacket of(const DispatchLaunch& call, u32 item) {
    const u32 token = divide(item, call.by_segments), index = item - token * call.segments;
    const bool is_scales = index >= call.row_segments;
    return {token, is_scales, (is_scales ? index - call.row_segments : index) * PACKET_BYTES,
            u32(is_scales ? call.widths.scales : call.widths.tokens)};
  }
  DEVICE u32 bytes() const { return lesser(width - start, PACKET_BYTES); }
  DEVICE u64 in(const Fields& arrays, u32 row) const {
    return (is_scales ? arrays.scales : arrays.tokens) + u64(row) * width + start;
  }
};

// False if this rank has failed.
template <bool HAS_SLOW_PAIRS> DEVICE bool send_rows(const DispatchLaunch& call, const Pairs& pairs, Workers workers) {
  const Launch& launch = call.launch;
  const Credits credits = Credits::load(launch);
#pragma unroll 1
  for (u32 item = workers.whole_warp(); item < call.tokens * call.segments; item += workers.warps()) {
    const RowPacket it = RowPacket::of(call, item);
    Packet packet = {it.bytes()};
    packet.load(it.in(call.from, it.token), cache_policy(true));
    u32 holders = 0;
#pragma unroll 1
    for (u32 choice = lane_index(); choice < call.top_k; choice += WARP_LANES) {
      // The low 32 bits of a valid id are enough. If any id is invalid, the first worker posts no metadata, so no peer
      // reads these rows.
      const u32 slot =
          slot_of(call.slots, load_plain<i32>(call.from.ids + call.id_bytes * (it.token * call.top_k + choice)));
      if (slot != NO_SLOT) holders |= 1u << divide(slot, call.by_rank_slots);
    }
    if (!credits.await(launch)) return false;
    jitter();
    holders &= ~slow_ranks<HAS_SLOW_PAIRS>(call);
#pragma unroll 1
    for (u32 peer = 0; peer < launch.ranks; peer++) {
      if (warp_any(holders >> peer & 1)) pairs.send(read_lane(pairs.threads_arena, peer), launch.rank, item, packet);
    }
  }
  return true;
}

// A slow pair's ring starts with `call.metadata_packets`, in which each line of data has one word of the metadata. The
// packets of the peer's tokens follow. False if it gave up, or this rank has failed.
DEVICE bool dispatch_over_slow_pairs(const DispatchLaunch& call, const Pairs& pairs, Workers workers) {
  const Launch& launch = call.launch;
  if (!Credits::load(launch).await(launch)) return false;
  // The word that this lane has in a frame of the metadata.
  const auto word_at = [](u32 number, u32 frame) {
    return (number * PACKET_BYTES + frame * FRAME_BYTES + place_in_frame()) / u32(sizeof(Line));
  };
  // Gives a bit for each token that goes from `sender` to `receiver`.
  const auto await_tokens = [&](u32 sender, u32 receiver, u32& tokens) {
    u64 word;
    const bool has_word = pairs.await<false>(sender, FIELDS + receiver, word);
    tokens = word;
    return !warp_any(!has_word);
  };
  // The number that a packet has in an LL128 ring, where the tokens that go elsewhere leave gaps.
  const auto with_gaps = [&](u32 number, u32 tokens) {
    const u32 lane = lane_index(), row = divide(number - call.metadata_packets, call.by_segments);
    const bool is_token =
        lane < call.max_tokens && tokens >> lane & 1 && count_ones(tokens & ((1u << lane) - 1)) == row;
    return number - call.metadata_packets + (warp_sum(is_token ? lane : 0) - row) * call.segments;
  };
  const auto load = [&](u32 peer, u32 number, u32& packets, Packet& packet) {
    u32 tokens;
    if (!await_tokens(launch.rank, peer, tokens)) return false;
    packets = call.metadata_packets + count_ones(tokens) * call.segments;
    if (number >= packets) return true;
    if (number >= call.metadata_packets) {
      const RowPacket it = RowPacket::of(call, with_gaps(number, tokens));
      packet.bytes = it.bytes();
      return packet.load(it.in(call.from, it.token), cache_policy(true)), true;
    }
    bool failed = false;
#pragma unroll
    for (u32 frame = 0; frame < PACKET_FRAMES; frame++) {
      if (const u32 word = word_at(number, frame); word < launch.ranks + call.tokens * call.top_k)
        failed |= !pairs.await<false>(launch.rank, FIELDS + word, packet.lines[frame].low);
    }
    return !warp_any(failed);
  };
  const auto land = [&](u32 peer, u32 number, Packet& packet) {
    if (u32 tokens; number >= call.metadata_packets) {
      if (!await_tokens(peer, launch.rank, tokens)) return false;
      return pairs.send(launch.arena, peer, with_gaps(number, tokens), packet), true;
    }
#pragma unroll
    for (u32 frame = 0; frame < PACKET_FRAMES; frame++) {
      if (const u32 word = word_at(number, frame); word < launch.ranks + call.max_tokens * call.top_k)
        post_word(pairs.header(launch.arena, peer, FIELDS + word), packet.lines[frame].low, pairs.epoch.round());
    }
    return true;
  };
  return serve_slow_pairs(pairs, call.slow, workers.whole_warp(), workers.warps(), load, land);
}

// In lane r, `tokens` has a bit for each token that comes from rank r.
DEVICE void receive_rows(const DispatchLaunch& call, const Pairs& pairs, Workers workers, u32 tokens) {
  const Launch& launch = call.launch;
  if (warp_sum(count_ones(tokens)) > call.capacity) return;
#pragma unroll 1
  for (u32 item = workers.whole_warp(); item < launch.ranks * call.max_tokens * call.segments;
       item += workers.warps()) {
    const RowPacket it = RowPacket::of(call, item);
    const u32 peer = divide(it.token, call.by_max_tokens), bit = 1u << (it.token - peer * call.max_tokens);
    if (!warp_any(lane_index() == peer && tokens & bit)) continue;
    const u32 row = warp_sum(lane_index() > peer ? 0 : count_ones(lane_index() < peer ? tokens : tokens & (bit - 1)));
    const u64 to = it.in(call.to, row);
    Packet packet = {it.bytes()};
    const u32 number = item - peer * call.max_tokens * call.segments;
    if (!packet.receive_ll128(launch.watch, peer, pairs.slots(launch.arena, peer) + number * PACKET_ROOM,
                              {number, pairs.epoch.round()}, true))
      return;
    packet.store(to, cache_policy(false));
  }
}

template <bool HAS_SLOW_PAIRS> DEVICE void dispatch_eagerly(const DispatchLaunch& call) {
  BLOCK_SHARED(EagerDispatchMemory, memory);
  const Launch& launch = call.launch;
  if (shakes_hands(launch)) return shake_hands(launch);
  const Pairs pairs = Pairs::open(launch, call.rings, lane_index());
  const auto tallied = TalliedCall::of_worker(launch);
  const Workers all = Workers::of(launch), workers = {all.index - 1, all.count - 1};
  if (all.index == 0) return swap_metadata<HAS_SLOW_PAIRS>(call, pairs, memory), tallied.count_and_end();
  bool failed = !send_rows<HAS_SLOW_PAIRS>(call, pairs, workers);
  if (HAS_SLOW_PAIRS && !failed) failed = !dispatch_over_slow_pairs(call, pairs, workers);
  if (!failed && warp_index() == block_warps() - 1) {
    u64 word = 0;
    failed = lane_index() < launch.ranks && !pairs.await<false>(lane_index(), FIELDS + launch.rank, word);
    memory.received[lane_index()] = word;
  }
  if (barrier_any(failed)) return;
  pairs.epoch.advance(call.launch);
  tallied.count();
  receive_rows(call, pairs, workers, memory.received[lane_index()]);
  // Without RECORD the call would do nothing, but it would still change the code that ptxas makes for the waits above.
  if constexpr (RECORD) tallied.end();
}
