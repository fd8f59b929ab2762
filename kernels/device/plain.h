// Moves between plain memory: all of the Simple protocol's data path.

// The threads that share one move.
struct Team {
  u32 lane, lanes;
};

// A linked move, as its team sees it.
struct Move {
  const Line* operands;
  u32 sources, destinations;
  u32 valid_bytes;
  u8 flags;
  u64 scalar;

  DEVICE Entry operand(u32 index) const { return bit_cast<Entry>(operands[index]); }
  DEVICE u64 address(u32 index) const { return operands[index].low; }
};

// Moves whole words from `begin` to `end`, with BATCH x DEPTH loads in flight in each thread.
template <class Word, u32 BATCH, u32 DEPTH>
DEVICE void move_words(const Move& move, Team team, u32 begin, u32 end) {
  const u32 stride = team.lanes * sizeof(Word);
#pragma unroll 1
  for (u32 at = begin + team.lane * sizeof(Word); at < end; at += DEPTH * stride) {
    Word result[DEPTH] = {};
#pragma unroll 1
    for (u32 first = 0; first < (BATCH == 1 ? 1 : move.sources); first += BATCH) {
      Word loaded[BATCH][DEPTH] = {};
#pragma unroll
      for (u32 s = 0; s < BATCH; s++) {
        if (s > 0 && first + s >= move.sources) break;
        const u64 source = move.address(first + s) + at;
#pragma unroll
        for (u32 d = 0; d < DEPTH; d++) {
          if (d == 0 || at + d * stride < end) loaded[s][d] = load_plain<Word>(source + d * stride);
        }
      }
#pragma unroll
      for (u32 s = 0; s < BATCH; s++) {
        if (s > 0 && first + s >= move.sources) break;
#pragma unroll
        for (u32 d = 0; d < DEPTH; d++) {
          const Word term = contribution(loaded[s][d], move.operand(first + s).flags, move.scalar);
          result[d] = first + s == 0 ? term : combine(result[d], term);
        }
      }
    }
#pragma unroll
    for (u32 d = 0; d < DEPTH; d++) result[d] = finished(result[d], move.flags, move.scalar);
#pragma unroll 1
    for (u32 k = 0; k < move.destinations; k++) {
      const u64 destination = move.address(move.sources + k) + at;
#pragma unroll
      for (u32 d = 0; d < DEPTH; d++) {
        if (d == 0 || at + d * stride < end) store_plain(destination + d * stride, result[d]);
      }
    }
  }
}

// Takes what is left from `begin` on in words of one narrow width, if the addresses allow it.
template <class Word> DEVICE u32 move_narrow(const Move& move, Team team, u32 address_bits, u32 begin) {
  if constexpr (sizeof(Word) >= sizeof(Bits)) {
    const u32 end = move.valid_bytes & -u32(sizeof(Word));
    if (address_bits % sizeof(Word) != 0 || begin == end) return begin;
    if (move.sources == 1) move_words<Word, 1, 8>(move, team, begin, end);
    else move_words<Word, 4, 2>(move, team, begin, end);
    return end;
  }
  return begin;
}

DEVICE void move_plain(const Move& move, Team team) {
  u32 address_bits = 0;
  for (u32 k = 0; k < move.sources + move.destinations; k++) address_bits |= u32(move.address(k));
  u32 done = 0;
  if (address_bits % sizeof(Line) == 0) {
    done = move.valid_bytes & -u32(sizeof(Line));
    if (move.sources == 1) move_words<Line, 1, 4>(move, team, 0, done);
    else if (move.sources == 2) move_words<Line, 2, 2>(move, team, 0, done);
    else move_words<Line, 8, 1>(move, team, 0, done);
    if (done == move.valid_bytes) return;
  }
  if constexpr (sizeof(Bits) == 8) done = move_narrow<u64>(move, team, address_bits, done);
  done = move_narrow<u32>(move, team, address_bits, done);
  done = move_narrow<u16>(move, team, address_bits, done);
  move_narrow<u8>(move, team, address_bits, done);
}
