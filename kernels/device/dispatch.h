// Sends each token once to every rank that holds one of its experts. executor/src/cpu/experts.rs is
// its twin.
//
// A token's row at a rank follows from the tokens before it, so the order depends on the ids alone.
// Each worker counts all tokens for itself: that is a small part of the traffic, and spares a barrier
// across the grid. Ranks are taken MAX_DIRECT_RANKS at a time, so that a set of them is one word.

// The tokens that a block places at once, so that a set of them is one word too.
constexpr u32 TOKEN_BATCH = 32;
enum Field { TOKENS, SCALES, IDS, WEIGHTS, FIELDS };

DEVICE u64 field_of(const Fields& fields, u32 field) { return (&fields.tokens)[field]; }
DEVICE u64 handle_word(u64 handle, u32 index) { return handle + 8 * u64(index); }

template <class Each> DEVICE void for_each_bit(u64 bits, Each each) {
#pragma unroll 1
  for (; bits; bits &= bits - 1) each(count_ones(~bits & (bits - 1)));
}

// Deals whole tokens to the workers. If those are more, several share each token's row.
struct TokenShare {
  u32 first, end;
  // The block's warps are numbered among those of all workers that share its tokens.
  u32 warp, warps;
  bool leads;

  static DEVICE TokenShare of(u32 tokens, u32 worker, u32 workers) {
    const u32 groups = greater(lesser(tokens, workers), 1u), parts = workers / groups;
    const u32 group = worker / parts, part = worker % parts, each = tokens / groups, more = tokens % groups;
    const auto start = [&](u32 of) { return lesser(of * each + lesser(of, more), tokens); };
    return {start(group), start(group + 1), thread_index() / WARP_LANES * parts + part, block_threads() / WARP_LANES * parts, part == parts - 1};
  }
};

struct DispatchMemory {
  u64 arenas[MAX_DIRECT_RANKS];
  // Where this rank's first row goes, for each rank.
  u64 targets[FIELDS][MAX_DIRECT_RANKS];
  // For each rank, its rows from this one: all, and those of tokens before the batch.
  u32 sent[MAX_DIRECT_RANKS], before[MAX_DIRECT_RANKS];
  // For each rank, its rows from lower ranks than this one, and from all; and this rank's from it.
  u32 starts[MAX_DIRECT_RANKS], totals[MAX_DIRECT_RANKS], received[MAX_DIRECT_RANKS];
  u64 ranks_of[TOKEN_BATCH];
  u32 tokens_of[MAX_DIRECT_RANKS];

  DEVICE u32 row(u32 token, u32 rank) const { return before[rank] + count_ones(tokens_of[rank] & ((1u << token) - 1)); }
};

DEVICE i64 load_id(const DispatchLaunch& call, u64 choice) {
  return call.id_bytes == 8 ? load_plain<u64>(call.from.ids + 8 * choice) : i64(i32(load_plain<u32>(call.from.ids + 4 * choice)));
}

DEVICE void store_id(const DispatchLaunch& call, u64 row, u64 choice, i32 id) {
  if (call.id_bytes == 8) store_plain(row + 8 * choice, u64(i64(id)));
  else store_plain(row + 4 * choice, u32(id));
}

// The ranks from `first_rank` on that a token goes to.
template <class Id> DEVICE u64 ranks_by_ids(const DispatchLaunch& call, u32 token, u32 first_rank, bool& failed) {
  constexpr u32 DEPTH = 8;
  const u64 row = call.from.ids + u64(token) * call.top_k * sizeof(Id);
  u64 ranks = 0;
  i64 stray = -1;
#pragma unroll 1
  for (u32 first = 0; first < call.top_k; first += DEPTH) {
    Id ids[DEPTH];
#pragma unroll
    for (u32 k = 0; k < DEPTH; k++) ids[k] = load_plain<Id>(row + lesser(first + k, call.top_k - 1) * sizeof(Id));
#pragma unroll
    for (u32 k = 0; k < DEPTH; k++) {
      const u32 rank = u32(ids[k]) / call.rank_experts - first_rank;
      const bool is_expert = u64(ids[k]) < call.experts;
      if (is_expert && rank < MAX_DIRECT_RANKS) ranks |= 1ull << rank;
      if (!is_expert && stray == -1) stray = ids[k];
    }
  }
  if (stray != -1) report(call.launch.watch, CAUSE_EXPERT, 0, 0, token, stray);
  failed |= stray != -1;
  return ranks;
}

DEVICE u64 ranks_of_token(const DispatchLaunch& call, u32 token, u32 first_rank, bool& failed) {
  return call.id_bytes == 8 ? ranks_by_ids<i64>(call, token, first_rank, failed) : ranks_by_ids<i32>(call, token, first_rank, failed);
}

// Also finds the ranks of the first batch. False if this rank has failed, or an id is no expert's.
DEVICE bool count_rows(const DispatchLaunch& call, DispatchMemory& memory, TokenShare share, u32 first_rank) {
  const u32 own = thread_index();
  const bool has_failed = load_relaxed(call.launch.watch.tally);
  bool failed = false;
  if (own < MAX_DIRECT_RANKS) memory.sent[own] = memory.before[own] = memory.starts[own] = memory.totals[own] = memory.tokens_of[own] = 0;
  barrier();
#pragma unroll 1
  for (u32 token = own; token < call.tokens; token += block_threads()) {
    const u64 ranks = ranks_of_token(call, token, first_rank, failed);
    if (token - share.first < TOKEN_BATCH) memory.ranks_of[token - share.first] = ranks;
    for_each_bit(ranks, [&](u32 rank) {
      add_shared(memory.sent[rank], 1);
      if (token < share.first) add_shared(memory.before[rank], 1);
    });
  }
  return !barrier_any(failed || has_failed);
}

DEVICE_COLD void report_capacity(const DispatchLaunch& call, u64 first_note, u32 receiver) {
  u64 rows = 0;
#pragma unroll 1
  for (u32 peer = 0; rows <= call.capacity; peer++) {
    const u64 count = Ll::unpack(load_line(first_note + peer * POST_BYTES + (FIELDS + receiver) * sizeof(Line))).low;
    if (rows + count > call.capacity) report(call.launch.watch, CAUSE_CAPACITY, receiver, peer, count, rows);
    rows += count;
  }
}

// Tells every rank where this one's rows land and what it sends to each, and hears the same. A rank's
// notes also say that its earlier work has ended. False if a wait gave up, or some rank lacks room.
DEVICE bool exchange_counts(const DispatchLaunch& call, DispatchMemory& memory, const Post& post) {
  const Launch& launch = call.launch;
  const u32 own = thread_index(), notes = FIELDS + launch.ranks, from_last = block_threads() - 1 - own;
  post.keep_time();
#pragma unroll 1
  for (u32 k = from_last; post.worker() == 0 && k < launch.ranks * notes; k += block_threads()) {
    const u32 peer = k / notes, index = k % notes;
    if (index >= FIELDS) {
      post.note(peer, index, memory.sent[index - FIELDS]);
    } else {
      const u64 shifts = field_of(call.shifts, index);
      release_earlier_launches();
      post.note(peer, index, field_of(call.to, index) + (shifts ? load_plain<u64>(shifts + peer * 8) : 0));
    }
  }
  Greeting heard;
  bool failed = own < launch.ranks && !hear(launch, post.clock, own, heard);
#pragma unroll 1
  for (u32 k = from_last; k < launch.ranks * notes && !failed; k += block_threads()) {
    const u32 peer = k / notes, index = k % notes, receiver = index - FIELDS;
    u64 note;
    failed = !post.await_note(peer, index, note);
    if (index < FIELDS) {
      memory.targets[index][peer] = note;
      continue;
    }
    add_shared(memory.totals[receiver], note);
    if (peer < launch.rank) add_shared(memory.starts[receiver], note);
    if (receiver == launch.rank) memory.received[peer] = note;
  }
  if (barrier_any(failed)) return false;
  if (own < launch.ranks) {
#pragma unroll
    for (u32 field = 0; field < FIELDS; field++) memory.targets[field][own] += memory.starts[own] * field_of(call.strides, field);
    failed = memory.totals[own] > call.capacity;
    if (failed) report_capacity(call, post.from(0), own);
  }
  return !barrier_any(failed);
}

// Writes each choice's id and weight to all of its token's ranks, and its route to the handle.
DEVICE void send_choices(const DispatchLaunch& call, const DispatchMemory& memory, u32 batch, u32 tokens, u32 first_rank) {
#pragma unroll 1
  for (u32 k = block_threads() - 1 - thread_index(); k < tokens * call.top_k; k += block_threads()) {
    const u32 token = k / call.top_k, choice = k % call.top_k;
    const u64 index = u64(batch) * call.top_k + k;
    const u32 weight = call.widths.weights ? load_plain<u32>(call.from.weights + 4 * index) : 0;
    const i32 id = load_id(call, index);
    const u32 holder = id < 0 ? NO_RANK : id / call.rank_experts, local = holder - first_rank;
    const u64 route = handle_word(call.handle, handle_routes(call.launch.ranks)) + sizeof(Route) * index;
    if (id < 0 || local < MAX_DIRECT_RANKS) store_plain(route, bit_cast<u64>(Route{holder, id < 0 ? 0 : memory.row(token, local)}));
    for_each_bit(memory.ranks_of[token], [&](u32 rank) {
      const u64 row = memory.row(token, rank);
      store_id(call, memory.targets[IDS][rank] + row * call.strides.ids, choice, rank == local ? id - holder * call.rank_experts : -1);
      if (call.widths.weights) store_plain(memory.targets[WEIGHTS][rank] + row * call.strides.weights + 4 * choice, rank == local ? weight : 0);
    });
  }
}

// A warp loads a segment of a row once, and stores it to all of the token's ranks.
DEVICE void send_rows(const DispatchLaunch& call, const DispatchMemory& memory, TokenShare share, u32 batch, u32 tokens, bool aligned) {
  constexpr u32 DEPTH = 4, STRIDE = WARP_LANES * sizeof(Line), SEGMENT = DEPTH * STRIDE;
  const CachePolicy policy = cache_policy(call.launch.flags & LAUNCH_STREAMS);
  const u32 of_tokens = (u32(call.widths.tokens) + SEGMENT - 1) / SEGMENT;
  const u32 segments = of_tokens + (u32(call.widths.scales) + SEGMENT - 1) / SEGMENT;
#pragma unroll 1
  for (u32 item = share.warp; item < tokens * segments; item += share.warps) {
    const u32 token = item / segments, segment = item % segments, field = segment < of_tokens ? TOKENS : SCALES;
    const u32 width = field_of(call.widths, field), stride = field_of(call.strides, field);
    const u32 start = (field == TOKENS ? segment : segment - of_tokens) * SEGMENT;
    const u64 from = field_of(call.from, field) + u64(batch + token) * width;
    const auto target = [&](u32 rank) { return memory.targets[field][rank] + u64(memory.row(token, rank)) * stride; };
    if (!aligned || (from | width) % sizeof(Line) != 0) {
      for_each_bit(memory.ranks_of[token], [&](u32 rank) { copy_bytes(from + start, target(rank) + start, lesser(width - start, SEGMENT), own_warp(), policy); });
    } else if (memory.ranks_of[token]) {
      const u32 at = start + own_warp().lane * sizeof(Line);
      Line lines[DEPTH] = {};
#pragma unroll
      for (u32 d = 0; d < DEPTH; d++) {
        if (at + d * STRIDE < width) lines[d] = load_under(policy, from + at + d * STRIDE);
      }
      for_each_bit(memory.ranks_of[token], [&](u32 rank) {
        const u64 to = target(rank) + at;
#pragma unroll
        for (u32 d = 0; d < DEPTH; d++) {
          if (at + d * STRIDE < width) store_under(policy, to + d * STRIDE, lines[d]);
        }
      });
    }
  }
}

DEVICE void send_tokens(const DispatchLaunch& call, DispatchMemory& memory, TokenShare share, u32 first_rank) {
  const u32 own = thread_index(), ranks = lesser(call.launch.ranks - first_rank, MAX_DIRECT_RANKS);
  const u32 address_bits = own < ranks ? memory.targets[TOKENS][own] | memory.targets[SCALES][own] : 0;
#pragma unroll 1
  for (u32 batch = share.first; batch < share.end; batch += TOKEN_BATCH) {
    const u32 tokens = lesser(share.end - batch, TOKEN_BATCH);
    if (batch != share.first) {
      bool counted = false;
      if (own < tokens) memory.ranks_of[own] = ranks_of_token(call, batch + own, first_rank, counted);
      barrier();
    }
    if (own < ranks) {
      u32 set = 0;
      for (u32 token = 0; token < tokens; token++) set |= u32(memory.ranks_of[token] >> own & 1) << token;
      memory.before[own] += count_ones(memory.tokens_of[own]);
      memory.tokens_of[own] = set;
    }
    const bool aligned = !barrier_any(address_bits % sizeof(Line) != 0);
    jitter();
    if (share.leads) send_choices(call, memory, batch, tokens, first_rank);
    send_rows(call, memory, share, batch, tokens, aligned);
    barrier();
  }
}

// Code that runs on all rows, as in a graph, can then tell which ones are there.
DEVICE void mark_unused_rows(const DispatchLaunch& call, u32 rows, u32 worker, u32 workers) {
#pragma unroll 1
  for (u64 k = u64(rows) * call.top_k + worker * block_threads() + thread_index(); k < u64(call.capacity) * call.top_k; k += workers * block_threads()) {
    store_id(call, call.to.ids, k, -1);
  }
}

DEVICE void copy_rows(const DispatchLaunch& call, u32& rows) {
  if (thread_index() == 0) rows = 0;
  if (barrier_any(load_relaxed(call.launch.watch.tally))) return;
  for (u32 peer = thread_index(); peer < call.launch.ranks; peer += block_threads()) {
    const u64 count = load_plain<u64>(handle_word(call.handle, handle_received(call.launch.ranks, peer)));
    add_shared(rows, count);
    if (call.counts && block_index() == 0) store_plain(call.counts + peer * 8, count);
  }
  barrier();
  const u32 warps = block_threads() / WARP_LANES, end = lesser(rows, call.capacity);
#pragma unroll 1
  for (u64 item = thread_index() / WARP_LANES * grid_blocks() + block_index(); item < u64(end) * FIELDS; item += warps * grid_blocks()) {
    const u32 field = item / end, row = item - u64(field) * end;
    const u64 width = field_of(call.widths, field);
    copy_bytes(field_of(call.from, field) + row * field_of(call.strides, field), field_of(call.to, field) + row * width, width, own_warp(), cache_policy(false));
  }
  if (call.widths.ids) mark_unused_rows(call, end, block_index(), grid_blocks());
}

DEVICE void dispatch(const DispatchLaunch& call) {
  BLOCK_SHARED(DispatchMemory, memory);
  const Launch& launch = call.launch;
  const bool greets = call.mode == DISPATCH_DIRECT;
  if (greets && block_index() == 0) return greet(launch);
  const u32 own = thread_index(), worker = block_index() - greets, workers = grid_blocks() - greets;
  const TokenShare share = TokenShare::of(call.tokens, worker, workers);
  if (!greets) await_earlier_launches();
  if (call.mode == DISPATCH_COPY) return copy_rows(call, memory.totals[0]);
  const Post post = greets ? Post::open(launch, memory.arenas) : Post{launch};

#pragma unroll 1
  for (u32 first_rank = 0; first_rank < launch.ranks; first_rank += MAX_DIRECT_RANKS) {
    const u32 peer = first_rank + own;
    const bool has_peer = own < MAX_DIRECT_RANKS && peer < launch.ranks;
    if (!count_rows(call, memory, share, first_rank) || (greets && !exchange_counts(call, memory, post))) return;
#pragma unroll
    for (u32 field = 0; field < FIELDS; field++) {
      if (!greets && has_peer) memory.targets[field][own] = field_of(call.to, field) + u64(peer) * call.max_tokens * field_of(call.strides, field);
    }
    send_tokens(call, memory, share, first_rank);
    jitter();
    if (greets && has_peer) store_release(post.own_flag_at(peer), post.flag());
    if (worker == workers - 1 && has_peer) {
      store_plain(handle_word(call.handle, 0), u64(call.tokens));
      store_plain(handle_word(call.handle, handle_sent(peer)), u64(memory.sent[own]));
      if (!greets) continue;
      store_plain(handle_word(call.handle, handle_received(launch.ranks, peer)), u64(memory.received[own]));
      store_plain(handle_word(call.handle, handle_starts(launch.ranks, peer)), u64(memory.starts[own]));
      if (call.counts) store_plain(call.counts + peer * 8, u64(memory.received[own]));
    }
  }
  if (!greets) return;
  mark_unused_rows(call, memory.totals[launch.rank], worker, workers);
  post.await_flags([](u32) { return true; });
}
