// Adds up each token's results, in f32, in the order in which its choices first name their ranks.
// executor/src/cpu/experts.rs is its twin.

// One rank's result for a token.
struct Term {
  // In that rank's results.
  u64 offset;
  float weight;
  // NO_RANK for a choice that names no new rank.
  u32 rank;
};

static_assert(MAX_TOP_K <= MAX_THREADS);
struct CombineMemory {
  // A batch has a term for each thread, and each token whole TERMS_AT_ONCE. One that is none has no address.
  alignas(16) u64 addresses[MAX_THREADS];
  alignas(16) float weights[MAX_THREADS];
  u64 results[MAX_DIRECT_RANKS];
  // Needed only at the end. The sums have no registers to spare for them.
  u64 flags[MAX_DIRECT_RANKS], clock;
};

// `failed` is set if the handle leads outside the results.
DEVICE Term find_term(const CombineLaunch& call, u64 first_choice, u32 choice, bool& failed) {
  const u64 routes = handle_word(call.handle, handle_routes(call.launch.ranks)) + sizeof(Route) * first_choice;
  const Route route = bit_cast<Route>(load_plain<u64>(routes + sizeof(Route) * choice));
  Term term = {0, 0, call.greets || route.rank == NO_RANK ? route.rank : 0};
#pragma unroll 1
  for (u32 first = 0; first < call.top_k; first += TERMS_AT_ONCE) {
    u32 ranks[TERMS_AT_ONCE], weights[TERMS_AT_ONCE] = {};
#pragma unroll
    for (u32 k = 0; k < TERMS_AT_ONCE; k++) {
      ranks[k] = first + k < call.top_k ? load_plain<u32>(routes + sizeof(Route) * (first + k)) : NO_RANK;
      if (first + k < call.top_k && call.weights) weights[k] = load_plain<u32>(call.weights + 4 * (first_choice + first + k));
    }
#pragma unroll
    for (u32 k = 0; k < TERMS_AT_ONCE; k++) {
      if (ranks[k] == route.rank && first + k < choice) term.rank = NO_RANK;
      if (ranks[k] == route.rank) term.weight += bit_cast<float>(weights[k]);
    }
  }
  const bool is_rank = route.rank < call.launch.ranks;
  const u64 row = route.row + (is_rank && call.starts ? load_plain<u64>(call.starts + route.rank * 8) : 0);
  failed |= route.rank != NO_RANK && !(is_rank && row < call.rows);
  term.offset = row * u32(call.row_bytes);
  return term;
}

// Some tokens, and this warp's number among those of all the workers that share them.
struct TermBatch {
  u32 first_token, tokens, warp, warps;
};

DEVICE u32 terms_of_token(const CombineLaunch& call) { return (call.top_k + TERMS_AT_ONCE - 1) & -TERMS_AT_ONCE; }

// Each lane sums one word of a token's row, from several ranks at once.
template <class Type, bool WEIGHTED, class Word, class Part = Word> DEVICE void sum_rows(const CombineLaunch& call, const CombineMemory& memory, TermBatch batch) {
  typedef typename Type::Bits Number;
  constexpr u32 WIDTH = sizeof(Word) / sizeof(Number), SEGMENT = WARP_LANES * sizeof(Word);
  // Narrow numbers stay paired in their registers, or they would take twice as many.
  constexpr u32 PER_PART = sizeof(Part) / sizeof(Number), NUMBER_BITS = 8 * sizeof(Number);
  struct Parts { Part of[WIDTH / PER_PART]; };
  const CachePolicy policy = cache_policy(call.launch.flags & LAUNCH_STREAMS);
  // Pinned, or the divisions of all the variants would be prepared at once, and spill.
  const u32 segments = (pinned(u32(call.row_bytes)) + SEGMENT - 1) / SEGMENT;
#pragma unroll 1
  for (u32 item = batch.warp; item < batch.tokens * segments; item += batch.warps) {
    const u32 token = item / segments, at = item % segments * SEGMENT + pinned(thread_index()) % WARP_LANES * sizeof(Word);
    if (at >= u32(call.row_bytes)) continue;
    float sums[WIDTH] = {};
    u32 first = token * terms_of_token(call);
#pragma unroll 1
    do {
      Word words[TERMS_AT_ONCE];
      bool is_present[TERMS_AT_ONCE];
#pragma unroll
      for (u32 k = 0; k < TERMS_AT_ONCE; k++) {
        const u64 address = memory.addresses[first + k];
        is_present[k] = address != 0;
        if constexpr (SAME<Word, Line>) words[k] = is_present[k] ? load_under(policy, address + at) : Word{};
        else words[k] = is_present[k] ? load_plain<Word>(address + at) : Word{};
      }
      issue_loads();
#pragma unroll
      for (u32 k = 0; k < TERMS_AT_ONCE; k++) {
        if (!is_present[k]) continue;
        const Parts parts = bit_cast<Parts>(words[k]);
#pragma unroll
        for (u32 n = 0; n < WIDTH; n++) {
          const float value = Type::decode(Number(parts.of[n / PER_PART] >> n % PER_PART * NUMBER_BITS));
          sums[n] += WEIGHTED ? memory.weights[first + k] * value : value;
        }
      }
    } while ((first += TERMS_AT_ONCE) < (token + 1) * terms_of_token(call));
    Parts parts;
#pragma unroll
    for (u32 n = 0; n < WIDTH / PER_PART; n++) {
      if constexpr (PER_PART == 2) parts.of[n] = narrow_halves<Type>({sums[2 * n], sums[2 * n + 1]});
      else parts.of[n] = Type::encode(sums[n]);
    }
    const u64 to = call.launch.output + u64(batch.first_token + token) * u32(call.row_bytes) + at;
    if constexpr (SAME<Word, Line>) store_under(cache_policy(true), to, bit_cast<Word>(parts));
    else store_plain(to, bit_cast<Word>(parts));
  }
}

template <class Type> DEVICE void sum_batch(const CombineLaunch& call, const CombineMemory& memory, TermBatch batch, bool aligned) {
  if (!aligned) sum_rows<Type, true, typename Type::Bits>(call, memory, batch);
  else if (call.weights) sum_rows<Type, true, Line, u32>(call, memory, batch);
  else sum_rows<Type, false, Line, u32>(call, memory, batch);
}

// Takes as many tokens before `end` as the block has threads for, and gives this thread's term. `failed`
// is set if the handle is bad.
DEVICE Term start_batch(const CombineLaunch& call, TermBatch& batch, u32 end, bool& failed) {
  const u64 dispatched = load_plain<u64>(handle_word(call.handle, 0));
  // What follows from the thread's number is worked out anew, and not kept through the sums.
  const u32 own = pinned(thread_index()), token = divide(own, call.by_terms), choice = own - token * terms_of_token(call);
  batch.tokens = lesser(end - batch.first_token, divide(block_threads(), call.by_terms));
  Term term = {0, 0, NO_RANK};
  bool is_bad = false;
  if (token < batch.tokens && choice < call.top_k) term = find_term(call, u64(batch.first_token + token) * call.top_k, choice, is_bad);
  is_bad |= own == 0 && dispatched != call.tokens;
  if (is_bad) report(call.launch.watch, CAUSE_HANDLE, 0, 0, dispatched, call.tokens);
  failed |= is_bad;
  return term;
}

DEVICE void combine_tokens(const CombineLaunch& call) {
  BLOCK_SHARED(CombineMemory, memory);
  const Launch& launch = call.launch;
  if (call.greets && block_index() == 0) return greet(launch);
  const Post post = Post::open(launch);
  bool failed = load_relaxed(launch.watch.tally), is_skewed = (launch.input | launch.output | call.row_bytes) % sizeof(Line) != 0;
  const u32 own = thread_index(), worker = block_index() - call.greets, group = divide(worker, call.by_parts);
  const u32 start = lesser(group * call.group_tokens, call.tokens), end = lesser(start + call.group_tokens, call.tokens);
  TermBatch batch = {start, 0, own / WARP_LANES * call.parts + worker - group * call.parts, block_threads() / WARP_LANES * call.parts};
  Term term = start_batch(call, batch, end, failed);
  // The last threads listen, while the first find their terms.
  if (const u32 peer = block_threads() - 1 - own; call.greets && peer < launch.ranks) {
    Greeting heard;
    failed |= !hear(launch, post.clock, peer, heard);
    memory.results[peer] = heard.input;
    is_skewed |= heard.input % sizeof(Line) != 0;
  }
  if (own < MAX_DIRECT_RANKS) memory.flags[own] = post.own_flag();
  if (own == 0) memory.clock = post.clock.word;
  if (own == 0 && !call.greets) memory.results[0] = launch.input;
  const bool aligned = !barrier_any(failed || is_skewed);
  if (!aligned && barrier_any(failed)) return;
#pragma unroll 1
  for (;;) {
    memory.addresses[own] = term.rank == NO_RANK ? 0 : memory.results[term.rank] + term.offset;
    memory.weights[own] = call.weights ? term.weight : 1;
    barrier();
    jitter();
    if (call.element == ELEMENT_BF16) sum_batch<Bf16>(call, memory, batch, aligned);
    else if (call.element == ELEMENT_F16) sum_batch<F16>(call, memory, batch, aligned);
    else sum_batch<F32>(call, memory, batch, aligned);
    barrier();
    if ((batch.first_token += batch.tokens) == end) break;
    bool is_bad = false;
    term = start_batch(call, batch, end, is_bad);
    if (barrier_any(is_bad)) return;
  }
  if (!call.greets) return;
  // A rank's next work may overwrite its results, so its launch lasts until all have read them.
  const Post last = {launch, 0, 0, {memory.clock}};
  if (own < launch.ranks) store_relaxed(memory.flags[own], last.flag());
  last.keep_time();
  last.await_all_flags();
}
