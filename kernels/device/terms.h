// Finds what a combine has to add up for each token; combine.h and eager_combine.h do the adding.
//
// A token has one *term* for each rank that it was sent to: the address of that rank's result, and a weight. Terms are
// added in the order in which the token's choices first name their ranks, so that the sum has the same bits in every
// run. The same code sums within one rank, where other keys, such as local experts, take the place of ranks.

// One rank's result for a token.
struct Term {
  // The result's offset in bytes, within that rank's array of results.
  u64 offset;
  float weight;
  // NO_RANK for a choice that names no new rank.
  u32 rank;
};

static_assert(MAX_TOP_K <= MAX_THREADS);
struct CombineMemory {
  // Each thread finds one term of a batch. Every token's terms are padded to a multiple of TERMS_AT_ONCE, and an unused
  // term has the address zero.
  alignas(16) u64 addresses[MAX_THREADS];
  alignas(16) float weights[MAX_THREADS];
  u64 results[MAX_DIRECT_RANKS];
  // The rest is kept here because the summing loop has no registers left. A spill to local memory would be worse, since
  // that loop's loads evict it from the cache.
  u64 done_words[MAX_DIRECT_RANKS], epoch;
  u32 first_token, tokens, end, warps;
};

// `failed` is set if the handle leads outside the results.
DEVICE Term find_term(const CombineLaunch& call, u64 first_choice, u32 choice, bool& failed) {
  const u64 rows = call.choices + sizeof(ChoiceRow) * first_choice;
  const ChoiceRow chosen = bit_cast<ChoiceRow>(load_plain<u64>(rows + sizeof(ChoiceRow) * choice));
  Term term = {0, 0, chosen.rank};
#pragma unroll 1
  for (u32 first = 0; first < call.top_k; first += TERMS_AT_ONCE) {
    u32 ranks[TERMS_AT_ONCE], weights[TERMS_AT_ONCE] = {};
#pragma unroll
    for (u32 k = 0; k < TERMS_AT_ONCE; k++) {
      ranks[k] = first + k < call.top_k ? load_plain<u32>(rows + sizeof(ChoiceRow) * (first + k)) : NO_RANK;
      if (first + k < call.top_k && call.weights)
        weights[k] = load_plain<u32>(call.weights + 4 * (first_choice + first + k));
    }
#pragma unroll
    for (u32 k = 0; k < TERMS_AT_ONCE; k++) {
      if (ranks[k] == chosen.rank && first + k < choice) term.rank = NO_RANK;
      if (ranks[k] == chosen.rank) term.weight += bit_cast<float>(weights[k]);
    }
  }
  const bool is_rank = chosen.rank < call.keys;
  const u64 row = chosen.row + (is_rank && call.starts ? load_plain<u64>(call.starts + chosen.rank * 8) : 0);
  const u64 end = is_rank && call.share_rows ? load_plain<u64>(call.share_rows + chosen.rank * 8) : call.rows;
  failed |= chosen.rank != NO_RANK && !(is_rank && row < end);
  if (call.row_weights && row < call.rows) term.weight = bit_cast<float>(load_plain<u32>(call.row_weights + 4 * row));
  term.offset = row * call.row_stride;
  return term;
}

// Some tokens, and this warp's number among those of all the workers that share them.
struct TermBatch {
  u32 first_token, tokens, warp;
};

DEVICE u32 terms_of_token(const CombineLaunch& call) { return (call.top_k + TERMS_AT_ONCE - 1) & -TERMS_AT_ONCE; }

// Takes as many tokens before `end` as the block has threads for, and gives this thread's term. `failed`
// is set if the handle is bad.
DEVICE Term start_batch(const CombineLaunch& call, TermBatch& batch, u32 end, bool& failed) {
  const u64 label = load_plain<u64>(handle_word(call.handle, HANDLE_LABEL));
  // What follows from the thread's number is worked out anew, and not kept through the sums.
  const u32 own = pinned(thread_index()), token = divide(own, call.by_terms),
            choice = own - token * terms_of_token(call);
  batch.tokens = lesser(end - batch.first_token, divide(block_threads(), call.by_terms));
  Term term = {0, 0, NO_RANK};
  bool is_bad = false;
  if (token < batch.tokens && choice < call.top_k)
    term = find_term(call, u64(batch.first_token + token) * call.top_k, choice, is_bad);
  is_bad |= own == 0 && label != call.label;
  if (is_bad) report(call.launch.watch, CAUSE_HANDLE, 0, 0, 0, u32(call.label));
  failed |= is_bad;
  return term;
}

// A lane's sums of the numbers in one word of a row. Narrow numbers stay paired in a `Part`, or they would
// take twice as many registers.
template <class Type, class Word, class Part> struct Sums {
  typedef typename Type::Bits Number;
  static constexpr u32 WIDTH = sizeof(Word) / sizeof(Number), PER_PART = sizeof(Part) / sizeof(Number),
                       NUMBER_BITS = 8 * sizeof(Number);
  struct Parts {
    Part of[WIDTH / PER_PART];
  };
  float sums[WIDTH];

  template <bool WEIGHTED> DEVICE void add(Word word, const float& weight) {
    const Parts parts = bit_cast<Parts>(word);
#pragma unroll
    for (u32 n = 0; n < WIDTH; n++) {
      const float value = Type::decode(Number(parts.of[n / PER_PART] >> n % PER_PART * NUMBER_BITS));
      sums[n] += WEIGHTED ? weight * value : value;
    }
  }

  DEVICE Word rounded() const {
    Parts parts;
#pragma unroll
    for (u32 n = 0; n < WIDTH / PER_PART; n++) {
      if constexpr (PER_PART == 2) parts.of[n] = narrow_halves<Type>({sums[2 * n], sums[2 * n + 1]});
      else parts.of[n] = Type::encode(sums[n]);
    }
    return bit_cast<Word>(parts);
  }
};

// Calls `with(type)` for the results' type.
template <class With> DEVICE void with_result_type(const CombineLaunch& call, With with) {
  if (call.element == ELEMENT_BF16) with(Bf16());
  else if (call.element == ELEMENT_F16) with(F16());
  else with(F32());
}

// Finds this worker's range of the `tokens`, whose end it gives in `end`. Where tokens are few, `call.parts` workers
// share one range and divide its rows among their warps.
DEVICE TermBatch first_batch(const CombineLaunch& call, u32 tokens, u32 group_tokens, u32& end) {
  const u32 worker = Workers::of(call.launch).index, group = divide(worker, call.by_parts),
            start = lesser(group * group_tokens, tokens);
  end = lesser(start + group_tokens, tokens);
  return {start, 0, thread_index() / WARP_LANES * call.parts + worker - group * call.parts};
}

DEVICE bool is_weighted(const CombineLaunch& call) { return (call.weights | call.row_weights) != 0; }

// Calls `sum(batch)` for each batch up to `end`. The caller has started the first batch, and `term` is this thread's
// term in it. False if the handle is bad.
template <class Results, class Sum>
DEVICE bool each_batch(const CombineLaunch& call, CombineMemory& memory, TermBatch batch, u32 end, Term term,
                       Results results, Sum sum) {
  if (thread_index() == 0) memory.warps = block_warps() * call.parts;
#pragma unroll 1
  for (;;) {
    memory.addresses[thread_index()] = term.rank == NO_RANK ? 0 : results(term.rank) + term.offset;
    memory.weights[thread_index()] = is_weighted(call) ? term.weight : 1;
    if (thread_index() == 0) memory.first_token = batch.first_token, memory.tokens = batch.tokens, memory.end = end;
    barrier();
    jitter();
    sum(batch);
    barrier();
    batch.first_token = memory.first_token + memory.tokens, end = memory.end;
    if (batch.first_token == end) return true;
    bool is_bad = false;
    term = start_batch(call, batch, end, is_bad);
    if (barrier_any(is_bad)) return false;
  }
}
