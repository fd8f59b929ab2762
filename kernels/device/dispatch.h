// The dispatch of a mixture-of-experts layer, for ranks that can reach each other's buffers. It sends each token once
// to every rank that holds one of its experts, by storing straight to that rank's arrays (window.h).
//
// Ranks first exchange how many rows each sends to each, which tells every sender where its rows start at every
// receiver. A token's row then follows from the number of earlier tokens that go to the same rank. No atomic counter
// hands out rows, so their order depends on the ids alone and is the same in every run.
//
// Each worker counts all ids for itself, in a bitmap with one bit for each token and rank. The ids are a small part of
// the traffic, and that saves a barrier across the grid. The bitmap is in shared memory, and holds one *batch* of
// tokens at a time.

constexpr u32 TALLY_WORDS = 1024;

struct TokenBatch {
  u32 first_token, tokens;
};

struct DispatchMemory {
  // Both have an entry for each group of 32 tokens and each rank. `bits` says which of the group's tokens go to the
  // rank, and `before` how many tokens of the batch's earlier groups do.
  alignas(16) u32 bits[TALLY_WORDS];
  alignas(16) u16 before[TALLY_WORDS];
  // For each rank: its arrays, and the row at which the batch starts in them.
  u64 targets[FIELDS][MAX_DIRECT_RANKS];
  alignas(16) u32 starts[MAX_DIRECT_RANKS];
  // For each rank: the rows that it receives from all ranks, and the rows that this rank receives from it.
  u32 totals[MAX_DIRECT_RANKS], received[MAX_DIRECT_RANKS];

  DEVICE u32 row(u32 word, u32 rank, u32 bit) const {
    return starts[rank] + before[word + rank] + count_ones(bits[word + rank] & (bit - 1));
  }

  // Calls `each(rank, row)` for every rank that the token goes to.
  template <class Each> DEVICE void each_row(u32 token, u32 rank_bits, Each each) const {
    const u32 word = token / 32 << rank_bits, bit = 1u << token % 32;
#pragma unroll 1
    for (u32 first = 0; first < 1u << rank_bits; first += 8) {
      u32 rows[8];
#pragma unroll
      for (u32 k = 0; k < 8; k++) rows[k] = row(word, first + k, bit) | (bits[word + first + k] & bit ? 0 : ~0u);
#pragma unroll
      for (u32 k = 0; k < 8; k++) {
        if (rows[k] != ~0u) each(first + k, rows[k]);
      }
    }
  }
};

DEVICE TokenBatch batch_from(const DispatchLaunch& call, u32 first_token) {
  return {first_token, lesser(call.tokens - first_token, 32 * TALLY_WORDS >> call.rank_bits)};
}

// False if an id has no slot.
template <class Id> DEVICE bool set_bits(const DispatchLaunch& call, DispatchMemory& memory, TokenBatch batch) {
  constexpr u32 DEPTH = 8;
  const u32 choices = batch.tokens * call.top_k;
  const u64 ids = call.from.ids + u64(batch.first_token) * call.top_k * sizeof(Id);
#pragma unroll 1
  for (u32 first = thread_index(); first < choices; first += DEPTH * block_threads()) {
    Id loaded[DEPTH] = {};
#pragma unroll
    for (u32 d = 0, k = first; d < DEPTH && k < choices; d++, k += block_threads())
      loaded[d] = load_plain<Id>(ids + k * sizeof(Id));
#pragma unroll
    for (u32 d = 0, k = first; d < DEPTH && k < choices; d++, k += block_threads()) {
      const u32 token = divide(k, call.by_top_k), slot = slot_of(call.slots, loaded[d]);
      if (slot != NO_SLOT) {
        or_shared(memory.bits[(token / 32 << call.rank_bits) + divide(slot, call.by_rank_slots)], 1u << token % 32);
      } else if (loaded[d] != -1) {
        report_id(call.launch.watch, call.slots, batch.first_token + token, loaded[d]);
        return false;
      }
    }
  }
  return true;
}

// Fills the bitmap for a batch. Thread r gets the number of the batch's rows for rank r in `rows`. A barrier must
// follow. False if this rank has failed.
DEVICE bool tally(const DispatchLaunch& call, DispatchMemory& memory, TokenBatch batch, u32& rows) {
  const Credits credits = Credits::load(call.launch);
  const u32 words = (batch.tokens + 31) / 32 << call.rank_bits;
#pragma unroll 1
  for (u32 word = thread_index(); word < words; word += block_threads()) memory.bits[word] = 0;
  barrier();
  const bool is_set = call.id_bytes == 8 ? set_bits<i64>(call, memory, batch) : set_bits<i32>(call, memory, batch);
  if (barrier_any(!credits.await(call.launch) || !is_set)) return false;
  rows = 0;
#pragma unroll 1
  for (u32 word = thread_index(); thread_index() >> call.rank_bits == 0 && word < words; word += 1u << call.rank_bits) {
    memory.before[word] = rows;
    rows += count_ones(memory.bits[word]);
  }
  return true;
}

// Reports the sender whose rows overflow the receiver's capacity. Each sender's header has a word for the receiver,
// with the count of its rows or, in an eager dispatch, with one bit for each.
DEVICE_COLD void report_capacity(const DispatchLaunch& call, u64 first_count, u32 receiver, bool is_eager) {
  u64 rows = 0;
#pragma unroll 1
  for (u32 peer = 0; rows <= call.capacity; peer++) {
    const u64 word = Ll::unpack(load_line(first_count + peer * PAIR_HEADER_BYTES + receiver * sizeof(Line))).low;
    const u64 count = is_eager ? count_ones(word) : word;
    if (rows + count > call.capacity) report(call.launch.watch, CAUSE_CAPACITY, receiver, peer, count, rows);
    rows += count;
  }
}

// Offers this rank's arrays to every rank, and tells it how many rows this rank sends to each rank. Thread r has the
// count for rank r in `sent`.
DEVICE void post_counts(const DispatchLaunch& call, const Pairs& pairs, u32 sent) {
  const Launch& launch = call.launch;
  const u32 own = thread_index(), from_last = block_threads() - 1 - own;
  pairs.each_own_peer([&](u32 peer, u64 arena) {
    if (own < launch.ranks) pairs.post(arena, FIELDS + own, sent);
    if (from_last >= FIELDS) return;
    post_offer(pairs.header(arena, launch.rank, from_last),
               field_of(call.to, from_last) + peer_offset(field_of(call.peer_offsets, from_last), peer),
               pairs.epoch.round());
  });
  pairs.epoch.advance(launch);
}

// False if a wait gave up, or some rank lacks room. `aligned` says whether all ranks' rows start on lines.
DEVICE bool hear_counts(const DispatchLaunch& call, DispatchMemory& memory, const Pairs& pairs, bool& aligned) {
  const Launch& launch = call.launch;
  const u32 own = thread_index(), from_last = block_threads() - 1 - own;
  CallHeader heard = {};
  bool failed = own < launch.ranks && !hear(launch, pairs.epoch, own, heard), is_skewed = false;
  // A header has FIELDS addresses and a count for each rank. 2^rank_bits is at least FIELDS and at least the ranks, so
  // one more bit can index them all.
  const u32 index_bits = call.rank_bits + 1;
#pragma unroll 1
  for (u32 k = from_last; k < launch.ranks << index_bits && !failed; k += block_threads()) {
    const u32 peer = k >> index_bits, index = k - (peer << index_bits), receiver = index - FIELDS;
    if (index >= FIELDS + launch.ranks) continue;
    u64 word;
    failed = !pairs.await<true>(peer, index, word);
    if (index < FIELDS) {
      memory.targets[index][peer] = word;
      is_skewed |= index <= SCALES && field_of(call.widths, index) != 0 && word % sizeof(Line) != 0;
      continue;
    }
    add_shared(memory.totals[receiver], word);
    if (peer < launch.rank) add_shared(memory.starts[receiver], word);
    if (receiver == launch.rank) memory.received[peer] = word;
  }
  aligned = !barrier_any(failed || is_skewed);
  if (!aligned && barrier_any(failed)) return false;
  if (call.capacity >= launch.ranks * call.max_tokens) return true;
  failed = own < launch.ranks && memory.totals[own] > call.capacity;
  if (failed) report_capacity(call, pairs.header(launch.arena, 0, FIELDS), own, false);
  return !barrier_any(failed);
}

// One of a token's choices, which a thread sends.
struct Choice {
  i32 id;
  u32 weight;

  static DEVICE Choice load(const DispatchLaunch& call, TokenBatch batch, u32 item) {
    if (item >= batch.tokens * call.top_k) return {};
    const u64 index = u64(batch.first_token) * call.top_k + item;
    // The ids have been checked, so the low 32 bits of a 64-bit id are enough.
    return {load_plain<i32>(call.from.ids + call.id_bytes * index),
            call.widths.weights ? load_plain<u32>(call.from.weights + 4 * index) : 0};
  }

  // Writes the id and the weight to all of the token's ranks, and its row to the handle.
  DEVICE void send(const DispatchLaunch& call, const DispatchMemory& memory, TokenBatch batch, u32 item) const {
    const u32 token = divide(item, call.by_top_k), choice = item - token * call.top_k;
    const u32 slot = slot_of(call.slots, id), holder = slot == NO_SLOT ? NO_RANK : divide(slot, call.by_rank_slots);
    ChoiceRow chosen = {holder, 0};
    memory.each_row(token, call.rank_bits, [&](u32 rank, u32 row) {
      store_id(call, memory.targets[IDS][rank] + u64(row) * u32(call.widths.ids), choice,
               rank == holder ? slot - holder * call.rank_slots : -1);
      if (call.widths.weights)
        store_plain(memory.targets[WEIGHTS][rank] + u64(row) * u32(call.widths.weights) + 4 * choice,
                    rank == holder ? weight : 0);
      if (rank == holder) chosen.row = row;
    });
    const u64 rows = handle_word(call.handle, handle_choices(call.launch.ranks)),
              index = u64(batch.first_token) * call.top_k + item;
    store_plain(rows + sizeof(ChoiceRow) * index, bit_cast<u64>(chosen));
  }
};

// A part of a row or of its scales, which a warp loads once and stores to all of the token's ranks.
struct Segment {
  static constexpr u32 STRIDE = WARP_LANES * sizeof(Line), DEPTH = SEGMENT_BYTES / STRIDE;
  Line lines[DEPTH];

  struct Extent {
    u32 token, field, start, width;
    u64 row;

    DEVICE bool is_in_lines() const { return (row | width) % sizeof(Line) == 0; }
    DEVICE u32 lanes_start() const { return start + own_warp().lane * sizeof(Line); }
  };
  static DEVICE Extent extent(const DispatchLaunch& call, TokenBatch batch, u32 item) {
    const u32 token = divide(item, call.by_segments), segment = item - token * call.segments;
    const u32 field = segment < call.row_segments ? TOKENS : SCALES, width = field_of(call.widths, field);
    const u32 start = (field == TOKENS ? segment : segment - call.row_segments) * SEGMENT_BYTES;
    return {token, field, start, width, field_of(call.from, field) + u64(batch.first_token + token) * width};
  }

  static DEVICE Segment load(const DispatchLaunch& call, TokenBatch batch, u32 item) {
    Segment segment = {};
    if (item >= batch.tokens * call.segments) return segment;
    const Extent it = extent(call, batch, item);
#pragma unroll
    for (u32 d = 0; d < DEPTH; d++) {
      const u32 at = it.lanes_start() + d * STRIDE;
      if (it.is_in_lines() && at < it.width) segment.lines[d] = load_under(cache_policy(true), it.row + at);
    }
    return segment;
  }

  DEVICE void send(const DispatchLaunch& call, const DispatchMemory& memory, TokenBatch batch, u32 item,
                   bool aligned) const {
    const Extent it = extent(call, batch, item);
    if (aligned && it.is_in_lines()) {
      return memory.each_row(it.token, call.rank_bits, [&](u32 rank, u32 row) {
        const u64 to = memory.targets[it.field][rank] + u64(row) * it.width + it.lanes_start();
#pragma unroll
        for (u32 d = 0; d < DEPTH; d++) {
          if (it.lanes_start() + d * STRIDE < it.width) store_plain(to + d * STRIDE, lines[d]);
        }
      });
    }
    const u32 word = it.token / 32 << call.rank_bits, bit = 1u << it.token % 32;
#pragma unroll 1
    for (u32 rank = 0; rank < 1u << call.rank_bits; rank++) {
      if (!(memory.bits[word + rank] & bit)) continue;
      const u64 to = memory.targets[it.field][rank] + u64(memory.row(word, rank, bit)) * it.width;
      copy_bytes(it.row + it.start, to + it.start, lesser(it.width - it.start, SEGMENT_BYTES), own_warp(),
                 cache_policy(false));
    }
  }
};

DEVICE void dispatch(const DispatchLaunch& call) {
  BLOCK_SHARED(DispatchMemory, memory);
  const Launch& launch = call.launch;
  if (shakes_hands(launch)) return shake_hands(launch);
  const u32 own = thread_index();
  const Workers workers = Workers::of(launch);
  const Pairs pairs = Pairs::open(launch, call.rings);
  const auto tallied = TalliedCall::of_worker(launch);

  const bool has_peer = own < launch.ranks;
  const auto next = [&](TokenBatch batch) { return batch_from(call, batch.first_token + batch.tokens); };
  const TokenBatch first = batch_from(call, 0);
  if (own < MAX_DIRECT_RANKS) memory.starts[own] = memory.totals[own] = 0;
  u32 sent = 0, rows;
  TokenBatch batch = first;
#pragma unroll 1
  do {
    if (batch.first_token != 0) barrier();
    if (!tally(call, memory, batch, rows)) return;
    sent += rows;
  } while ((batch = next(batch)).tokens != 0);
  post_counts(call, pairs, sent);
  // These loads are under way while the counts travel.
  Segment segment = Segment::load(call, first, workers.warp());
  Choice choice = Choice::load(call, first, workers.thread());
  bool aligned;
  if (!hear_counts(call, memory, pairs, aligned)) return;

#pragma unroll 1
  for (batch = first;;) {
    if (first.tokens != call.tokens) {
      if (!tally(call, memory, batch, rows)) return;
      barrier();
    }
    jitter();
#pragma unroll 1
    for (u32 item = workers.warp(); item < batch.tokens * call.segments;
         segment = Segment::load(call, batch, item += workers.warps())) {
      segment.send(call, memory, batch, item, aligned);
    }
#pragma unroll 1
    for (u32 item = workers.thread(); item < batch.tokens * call.top_k;
         choice = Choice::load(call, batch, item += workers.threads())) {
      choice.send(call, memory, batch, item);
    }
    barrier();
    if ((batch = next(batch)).tokens == 0) break;
    if (has_peer) memory.starts[own] += rows;
    segment = Segment::load(call, batch, workers.warp());
    choice = Choice::load(call, batch, workers.thread());
  }

  jitter();
  if (has_peer)
    say_done<true>(pairs.done_words(pairs.threads_arena, launch.rank), workers.index, workers.count,
                   pairs.epoch.round());
  if (workers.index == workers.count - 1 && has_peer) {
    if (own == 0) sign_handle(call, pairs.epoch);
    store_plain(handle_word(call.handle, handle_received(own)), u64(memory.received[own]));
    if (call.counts) store_plain(call.counts + own * 8, u64(memory.received[own]));
  }
  mark_unused_rows(call, memory.totals[launch.rank], call.capacity, workers);
  pairs.close_windows<true>();
  tallied.count_and_end();
}
