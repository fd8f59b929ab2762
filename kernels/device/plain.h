// The data path of the Simple protocol, like NCCL's `reduceCopy`: it loads a move's sources, reduces them, and stores
// the result to each destination.
//
// All operands are *plain* memory, which has no flags among the data, so the interpreter has waited for them before.
// The bulk goes in 16-byte lines with several loads in flight for each thread. Misaligned ends go in narrower words.

// The threads that share one move.
struct Team {
  u32 lane, lanes;
};

// These are `pinned`. Otherwise the compiler would hoist the offsets that every copy derives from its team out of the
// enclosing loop, and run out of registers.
DEVICE Team whole_block() { return {pinned(thread_index()), pinned(block_threads())}; }
DEVICE Team own_warp() { return {pinned(thread_index()) % WARP_LANES, WARP_LANES}; }

// A move with more sources than can be loaded at once takes them in a loop, this many at a time. So does every sum of
// the general module, whose totals leave no registers for more.
constexpr u32 REPEATED_WIDTH = 4;
// Operands are read in batches, so this many entries after a move's last must be readable.
constexpr u32 OVERREAD_ENTRIES = BATCH_SOURCES;

// One chunk's copy or reduction, with its operands resolved to addresses: first the sources, then the destinations.
struct Move {
  const Line* operands;
  u32 sources, destinations;
  u32 valid_bytes;
  u8 flags;
  Arithmetic arithmetic;
  CachePolicy policy;

  DEVICE Entry operand(u32 index) const { return bit_cast<Entry>(operands[index]); }
  DEVICE u64 address(u32 index) const { return operands[index].low; }

  template <class Word> DEVICE Word load(u64 from) const {
    if constexpr (SAME<Word, Line>) return load_under(policy, from);
    else return load_plain<Word>(from);
  }
  template <class Word> DEVICE void store(u64 to, Word word) const {
    if constexpr (SAME<Word, Line>) store_under(policy, to, word);
    else store_plain(to, word);
  }

  // Calls `put(address, present)` for the first `count` destinations, in batches without a branch.
  template <u32 BATCH, class Put> DEVICE void each_destination(u32 count, Put put) const {
    put(address(sources), count > 0);
#pragma unroll 1
    for (u32 k = 1; k < count; k += BATCH) {
#pragma unroll
      for (u32 next = 0; next < BATCH; next++) put(address(sources + k + next), k + next < count);
    }
  }
};

// Loads 16 bytes from a misaligned address, by loading the two aligned lines that they lie in and shifting.
DEVICE Line load_shifted(u64 address) {
  const u64 aligned = address & -u64(sizeof(Line));
  const Line first = load_plain<Line>(aligned), second = load_plain<Line>(aligned + sizeof(Line));
  const bool late = address & 8;
  const u64 low = late ? first.high : first.low, middle = late ? second.low : first.high,
            high = late ? second.high : second.low;
  const u32 shift = address % 8 * 8;
  return {low >> shift | middle << 1 << (63 - shift), middle >> shift | high << 1 << (63 - shift)};
}

// Moves whole words from `begin` to `end`, with BATCH x DEPTH loads in flight in each thread.
template <class Word, u32 BATCH, u32 DEPTH, bool SHIFTED = false>
DEVICE void move_words(const Move& move, Team team, u32 begin, u32 end) {
  const u32 stride = team.lanes * sizeof(Word);
#pragma unroll 1
  for (u32 at = begin + team.lane * sizeof(Word); at < end; at += DEPTH * stride) {
    const auto exists = [&](u32 d) { return d == 0 || at + d * stride < end; };
    Total<Word> totals[DEPTH] = {};
#pragma unroll 1
    for (u32 first = 0; first == 0 || (BATCH == REPEATED_WIDTH && first < move.sources); first += BATCH) {
      const auto present = [&](u32 s) {
        return s == 0 || BATCH == 2 || (BATCH == BATCH_SOURCES && s <= REPEATED_WIDTH) || first + s < move.sources;
      };
      Word loaded[BATCH][DEPTH] = {};
#pragma unroll
      for (u32 s = 0; s < BATCH; s++) {
        const u64 source = move.address(first + s) + at;
#pragma unroll
        for (u32 d = 0; d < DEPTH; d++) {
          if constexpr (SHIFTED) loaded[s][d] = load_shifted(source + (exists(d) ? d * stride : 0));
          else if (present(s) & exists(d)) loaded[s][d] = move.load<Word>(source + d * stride);
        }
      }
      if (BATCH == BATCH_SOURCES) issue_loads();
#pragma unroll
      for (u32 s = 0; s < BATCH; s++) {
#pragma unroll
        for (u32 d = 0; d < DEPTH; d++) {
          if (present(s))
            move.arithmetic.take<BATCH>(totals[d], loaded[s][d], move.operand(first + s).flags, s == 0 && first == 0,
                                        true);
        }
      }
    }
    Word result[DEPTH];
#pragma unroll
    for (u32 d = 0; d < DEPTH; d++) result[d] = move.arithmetic.finished<BATCH>(totals[d], move.flags);
    move.each_destination<DEPTH == 1 ? 4 : 1>(move.destinations, [&](u64 destination, bool present) {
#pragma unroll
      for (u32 d = 0; d < DEPTH; d++) {
        if (present & exists(d)) move.store(destination + at + d * stride, result[d]);
      }
    });
  }
}

// Moves as much of `begin` to `end` as is whole `Word`s, if all addresses are aligned for those. Returns where it
// stopped.
template <class Word> DEVICE u32 move_narrow(const Move& move, Team team, u32 address_bits, u32 begin, u32 end) {
  if constexpr (sizeof(Word) >= sizeof(Bits)) {
    end &= -u32(sizeof(Word));
    if (address_bits % sizeof(Word) != 0 || begin == end) return begin;
    if (move.sources == 1) move_words<Word, 1, 8>(move, team, begin, end);
    else move_words<Word, REPEATED_WIDTH, GENERAL ? 1 : 2>(move, team, begin, end);
    return end;
  }
  return begin;
}

// The part of a move that goes in whole lines.
struct Body {
  u32 begin, end;
  // Whether the move has one source, which is aligned differently from the destinations and so needs `load_shifted`.
  bool shifted;
  // Has every bit that is set in some operand's address.
  u32 address_bits;
};

// Finds the body of a move with misaligned operands. If the move is long and its destinations are misaligned alike, the
// body starts where the first of them starts a cache line. Otherwise it is empty.
DEVICE Body find_body(const Move& move, Team team) {
  constexpr u32 CACHE_LINE = 128;
  const u32 anchor = move.address(move.sources);
  u32 address_bits = 0, source_skew = 0, destination_skew = 0;
#pragma unroll 1
  for (u32 k = 0; k < move.sources + move.destinations; k++) {
    address_bits |= u32(move.address(k));
    (k < move.sources ? source_skew : destination_skew) |= (u32(move.address(k)) ^ anchor) % sizeof(Line);
  }
  if (address_bits % sizeof(Line) == 0) return {0, move.valid_bytes & -u32(sizeof(Line)), false, 0};
  const bool is_long = move.valid_bytes > 2 * CACHE_LINE + team.lanes * 8 * (address_bits & -address_bits);
  if (!is_long || destination_skew || (source_skew && move.sources > 1)) return {0, 0, false, address_bits};
  // A shifted load reaches up to a line beyond either end of the body.
  const u32 begin = sizeof(Line) + -(anchor + u32(sizeof(Line))) % CACHE_LINE;
  const u32 lines = (move.valid_bytes - begin) / sizeof(Line) - 1;
  return {begin, begin + lines * u32(sizeof(Line)), source_skew != 0, address_bits};
}

// `aligned` promises that every operand starts on a line.
DEVICE void move_plain(const Move& move, Team team, bool aligned) {
  const Body body = aligned ? Body{0, move.valid_bytes & -u32(sizeof(Line)), false, 0} : find_body(move, team);
  if (body.shifted) move_words<Line, 1, 3, true>(move, team, body.begin, body.end);
  else if (move.sources == 1) move_words<Line, 1, 4>(move, team, body.begin, body.end);
  else if (!GENERAL && move.sources == 2) move_words<Line, 2, 2>(move, team, body.begin, body.end);
  else if (!GENERAL && move.sources > REPEATED_WIDTH && move.sources <= BATCH_SOURCES)
    move_words<Line, BATCH_SOURCES, 1>(move, team, body.begin, body.end);
  else move_words<Line, REPEATED_WIDTH, 1>(move, team, body.begin, body.end);
  if (body.end == move.valid_bytes) return;
#pragma unroll 1
  for (u32 after = body.begin == 0; after < 2; after++) {
    u32 done = after ? body.end : 0;
    const u32 end = after ? move.valid_bytes : body.begin;
    // The widest word that fits the addresses leaves nothing of an element to a narrower one.
    if constexpr (sizeof(Bits) == 8 || GENERAL) done = move_narrow<u64>(move, team, body.address_bits, done, end);
    done = move_narrow<u32>(move, team, body.address_bits, done, end);
    done = move_narrow<u16>(move, team, body.address_bits, done, end);
    move_narrow<u8>(move, team, body.address_bits, done, end);
  }
}
