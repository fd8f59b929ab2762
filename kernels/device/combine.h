// The combine of a mixture-of-experts layer. Each rank adds up its own tokens' results in f32, reading them straight
// from the buffers of the ranks that computed them (window.h), so that nothing is staged. Without `is_direct` it only
// sums: the results are on this rank already, or an uneven all-to-all has brought them or their address.
// executor/src/cpu/sums.rs gives the same bits on the CPU.

// Each lane sums one word of a token's row, from several ranks at once.
template <class Type, bool WEIGHTED, class Word, class Part = Word>
DEVICE void sum_rows(const CombineLaunch& call, const CombineMemory& memory, TermBatch batch) {
  constexpr u32 SEGMENT = WARP_LANES * sizeof(Word);
  const CachePolicy policy = cache_policy(call.launch.flags & LAUNCH_STREAMS);
  // Without `pinned`, the compiler prepares this division for all instances of the template at once, and runs out of
  // registers.
  const u32 segments = (pinned(u32(call.row_bytes)) + SEGMENT - 1) / SEGMENT;
#pragma unroll 1
  for (u32 item = batch.warp; item < memory.tokens * segments; item += memory.warps) {
    const u32 token = item / segments,
              at = item % segments * SEGMENT + pinned(thread_index()) % WARP_LANES * sizeof(Word);
    if (at >= u32(call.row_bytes)) continue;
    Sums<Type, Word, Part> sums = {};
    u32 group = token * (terms_of_token(call) / TERMS_AT_ONCE);
#pragma unroll 1
    do {
      Word words[TERMS_AT_ONCE];
      bool is_present[TERMS_AT_ONCE];
#pragma unroll
      for (u32 k = 0; k < TERMS_AT_ONCE; k++) {
        const u64 address = (memory.addresses + group * TERMS_AT_ONCE)[k];
        is_present[k] = address != 0;
        if constexpr (SAME<Word, Line>) words[k] = is_present[k] ? load_under(policy, address + at) : Word{};
        else words[k] = is_present[k] ? load_plain<Word>(address + at) : Word{};
      }
      issue_loads();
#pragma unroll
      for (u32 k = 0; k < TERMS_AT_ONCE; k++) {
        if (is_present[k]) sums.template add<WEIGHTED>(words[k], (memory.weights + group * TERMS_AT_ONCE)[k]);
      }
    } while (++group < (token + 1) * (terms_of_token(call) / TERMS_AT_ONCE));
    const u64 to = call.launch.output + u64(memory.first_token + token) * u32(call.row_bytes) + at;
    if constexpr (SAME<Word, Line>) store_under(cache_policy(true), to, sums.rounded());
    else store_plain(to, sums.rounded());
  }
}

template <class Type>
DEVICE void sum_batch(const CombineLaunch& call, const CombineMemory& memory, TermBatch batch, bool aligned) {
  if (!aligned) sum_rows<Type, true, typename Type::Bits>(call, memory, batch);
  else if (is_weighted(call)) sum_rows<Type, true, Line, u32>(call, memory, batch);
  else sum_rows<Type, false, Line, u32>(call, memory, batch);
}

DEVICE void combine_tokens(const CombineLaunch& call) {
  BLOCK_SHARED(CombineMemory, memory);
  const Launch& launch = call.launch;
  const u32 is_direct = call.is_direct;
  if (shakes_hands(launch)) return shake_hands<true>(launch);
  const Pairs pairs = Pairs::open(launch, call.rings);
  const auto tallied = TalliedCall::of_worker(launch);
  bool failed = load_relaxed(launch.watch.counters),
       is_skewed = (launch.input | launch.output | call.row_bytes) % sizeof(Line) != 0;
  const u32 own = thread_index();
  u32 tokens = call.tokens, group_tokens = call.group_tokens, end;
  if (call.token_count) {
    const u32 groups = divide(launch.workers, call.by_parts);
    tokens = lesser<u64>(load_plain<u64>(call.token_count), tokens), group_tokens = (tokens + groups - 1) / groups;
  }
  TermBatch batch = first_batch(call, tokens, group_tokens, end);
  const Term term = start_batch(call, batch, end, failed);
  // The block's last threads wait for the peers' headers, while its first threads find their terms.
  if (const u32 peer = block_threads() - 1 - own; is_direct && peer < launch.ranks) {
    CallHeader heard = {};
    failed |= !hear<true>(launch, pairs.epoch, peer, heard);
    memory.results[peer] = heard.input;
    is_skewed |= heard.input % sizeof(Line) != 0;
  }
  const auto share = [&](u32 rank) { return call.shares ? load_plain<u64>(call.shares + rank * 8) : launch.input; };
#pragma unroll 1
  for (u32 rank = own; call.shares && rank < call.keys; rank += block_threads())
    is_skewed |= share(rank) % sizeof(Line) != 0;
  if (own < MAX_DIRECT_RANKS) memory.done_words[own] = pairs.done_words(pairs.threads_arena, launch.rank);
  if (own == 0) memory.epoch = pairs.epoch.word;
  const bool aligned = !barrier_any(failed || is_skewed);
  if (!aligned && barrier_any(failed)) return;
  const auto results = [&](u32 rank) { return is_direct ? memory.results[rank] : share(rank); };
  const auto sum = [&](TermBatch batch) {
    with_result_type(call, [&](auto type) { sum_batch<decltype(type)>(call, memory, batch, aligned); });
  };
  if (!each_batch(call, memory, batch, end, term, results, sum) || !is_direct) return;
  // A rank's next work may overwrite its results, so its launch lasts until all have read them.
  const Pairs last = {launch, call.rings, 0, 0, {memory.epoch}};
  if (own < launch.ranks)
    say_done<false>(memory.done_words[own], Workers::of(launch).index, Workers::of(launch).count, last.epoch.round());
  last.epoch.advance(launch);
  last.close_windows<false>();
  tallied.count_and_end();
}
