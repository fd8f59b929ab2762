// Adds up each token's results, in f32, in the order in which its choices first name their ranks.
// executor/src/cpu/experts.rs is its twin.

// One rank's result for a token. A choice that names no new rank has no address.
struct Term {
  u64 address;
  float weight;
  u32 rank;
};

static_assert(MAX_TOP_K <= MAX_THREADS);
struct CombineMemory {
  // A batch has a choice for each thread.
  Term terms[MAX_THREADS];
  u64 arenas[MAX_DIRECT_RANKS], results[MAX_DIRECT_RANKS];
};

// The term's address is an offset in its rank's results, and its rank NO_RANK if there is none.
DEVICE Term find_term(const CombineLaunch& call, u32 token, u32 choice, bool& failed) {
  const u64 first = u64(token) * call.top_k, routes = handle_word(call.handle, handle_routes(call.launch.ranks));
  const auto route_of = [&](u32 k) { return bit_cast<Route>(load_plain<u64>(routes + sizeof(Route) * (first + k))); };
  const Route route = route_of(choice);
  const u64 row = route.rank < call.launch.ranks ? load_plain<u64>(call.starts + route.rank * 8) + route.row : call.rows;
  Term term = {row * call.row_bytes, call.weights ? 0.0f : 1.0f, route.rank};
#pragma unroll 4
  for (u32 k = 0; k < call.top_k; k++) {
    if (route_of(k).rank != route.rank) continue;
    if (k < choice) term.rank = NO_RANK;
    if (call.weights) term.weight += bit_cast<float>(load_plain<u32>(call.weights + 4 * (first + k)));
  }
  failed |= route.rank != NO_RANK && row >= call.rows;
  return term;
}

// Each lane sums one word of a token's row, from several ranks at once.
template <class Format, class Word> DEVICE void sum_rows(const CombineLaunch& call, const Term* terms, TokenShare share, u32 batch, u32 tokens) {
  typedef typename Format::Bits Number;
  constexpr u32 WIDTH = sizeof(Word) / sizeof(Number), SEGMENT = WARP_LANES * sizeof(Word), DEPTH = 8;
  struct Numbers { Number of[WIDTH]; };
  const CachePolicy policy = cache_policy(call.launch.flags & LAUNCH_STREAMS);
  const u32 segments = (u32(call.row_bytes) + SEGMENT - 1) / SEGMENT;
#pragma unroll 1
  for (u32 item = share.warp; item < tokens * segments; item += share.warps) {
    const u32 token = item / segments, at = item % segments * SEGMENT + own_warp().lane * sizeof(Word);
    if (at >= call.row_bytes) continue;
    float sums[WIDTH] = {};
#pragma unroll 1
    for (u32 first = 0; first < call.top_k; first += DEPTH) {
      const Term* some = terms + token * call.top_k + first;
      Word words[DEPTH] = {};
      u32 present = 0;
#pragma unroll
      for (u32 k = 0; k < DEPTH; k++) {
        const u64 address = first + k < call.top_k ? some[k].address : 0;
        present |= u32(address != 0) << k;
        if constexpr (SAME<Word, Line>) {
          if (address) words[k] = load_under(policy, address + at);
        } else {
          if (address) words[k] = load_plain<Word>(address + at);
        }
      }
      issue_loads();
#pragma unroll
      for (u32 k = 0; k < DEPTH; k++) {
        if (!(present >> k & 1)) continue;
        const Numbers numbers = bit_cast<Numbers>(words[k]);
#pragma unroll
        for (u32 n = 0; n < WIDTH; n++) sums[n] += some[k].weight * Format::decode(numbers.of[n]);
      }
    }
    Numbers numbers;
#pragma unroll
    for (u32 n = 0; n < WIDTH; n++) numbers.of[n] = Format::encode(sums[n]);
    const u64 to = call.launch.output + (batch + token) * call.row_bytes + at;
    if constexpr (SAME<Word, Line>) store_under(policy, to, bit_cast<Word>(numbers));
    else store_plain(to, bit_cast<Word>(numbers));
  }
}

DEVICE void combine_tokens(const CombineLaunch& call) {
  BLOCK_SHARED(CombineMemory, memory);
  const Launch& launch = call.launch;
  if (call.greets && block_index() == 0) return greet(launch);
  const u32 own = thread_index(), most_tokens = block_threads() / call.top_k;
  const TokenShare share = TokenShare::of(call.tokens, block_index() - call.greets, grid_blocks() - call.greets);
  if (!call.greets) await_earlier_launches();
  const Post post = call.greets ? Post::open(launch, memory.arenas) : Post{launch};
  const bool has_failed = load_relaxed(launch.watch.tally);
  const u64 dispatched = load_plain<u64>(handle_word(call.handle, 0));
  // The last threads listen, while the first find their terms.
  const u32 peer = block_threads() - 1 - own;
  const bool has_peer = call.greets && peer < launch.ranks;

  u32 batch = share.first;
#pragma unroll 1
  do {
    const u32 tokens = lesser(share.end - batch, most_tokens);
    bool failed = false;
    Term term = {0, 0, NO_RANK};
    if (own < tokens * call.top_k) term = find_term(call, batch + own / call.top_k, own % call.top_k, failed);
    failed |= dispatched != call.tokens;
    if (failed) report(launch.watch, CAUSE_HANDLE, 0, 0, dispatched, call.tokens);
    if (batch == share.first && has_peer && !failed) {
      Greeting heard;
      failed = !hear(launch, post.clock, peer, heard);
      memory.results[peer] = heard.input;
    }
    if (barrier_any(failed || has_failed)) return;
    if (batch == share.first && call.greets) post.keep_time();
    term.address = term.rank == NO_RANK ? 0 : term.address + (call.greets ? memory.results[term.rank] : launch.input);
    memory.terms[own] = term;
    const bool aligned = !barrier_any((term.address | launch.output | call.row_bytes) % sizeof(Line) != 0);
    jitter();
    const auto sum = [&](auto format) {
      typedef decltype(format) Format;
      if (aligned) sum_rows<Format, Line>(call, memory.terms, share, batch, tokens);
      else sum_rows<Format, typename Format::Bits>(call, memory.terms, share, batch, tokens);
    };
    if (call.element == ELEMENT_BF16) sum(Brain16());
    else if (call.element == ELEMENT_F16) sum(Binary16());
    else sum(Binary32());
    batch += tokens;
  } while (batch < share.end);
  if (!call.greets) return;
  // A rank's next work may overwrite its results, so its launch lasts until all have read them.
  barrier();
  if (has_peer) store_relaxed(post.own_flag_at(peer), post.flag());
  post.await_flags([](u32) { return true; });
}
