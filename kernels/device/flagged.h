// Moves whose messages carry their own flags, so that they need no fence: LL and LL128.
//
// Each lane handles one 16-byte line of a message at a time, and the 8-byte words of plain memory
// that it stands for. A message always spans the whole tile, even where the chunk is ragged.

// Each half of a line has four bytes of data and a flag, which one atomic store brings together.
struct Ll {
  static constexpr u32 WORDS = 1;

  static DEVICE u32 lines(u32 bytes) { return (bytes + 7) / 8; }
  static DEVICE u32 word_offset(u32 line, u32) { return line * 8; }
  static DEVICE u32 flag(u64 round) { return u32(round) | 1u << 31; }
  static DEVICE bool arrived(Line line, u64 round) {
    return u32(line.low >> 32) == flag(round) && u32(line.high >> 32) == flag(round);
  }
  static DEVICE bool anyone(bool vote) { return vote; }
  static DEVICE void gather() {}
  static DEVICE Line unpack(Line line) { return {u32(line.low) | line.high << 32, 0}; }
  static DEVICE Line pack(Line words, u64 round) {
    const u64 mark = u64(flag(round)) << 32;
    return {u32(words.low) | mark, words.low >> 32 | mark};
  }
};

// The last word of every LINE_LANES lines is a flag. The host allows this only on paths where the
// lines that a warp stores together arrive together.
struct Ll128 {
  static constexpr u32 WORDS = 2;
  static constexpr u32 WARP_BYTES = (2 * WARP_LANES - WARP_LANES / LINE_LANES) * 8;

  static DEVICE bool holds_flag() { return thread_index() % LINE_LANES == LINE_LANES - 1; }
  static DEVICE u32 lines(u32 bytes) { return (bytes + WARP_BYTES - 1) / WARP_BYTES * WARP_LANES; }
  // A warp's first words are consecutive in memory, and so are its second.
  static DEVICE u32 word_offset(u32 line, u32 word) {
    const u32 lane = line % WARP_LANES, start = line / WARP_LANES * WARP_BYTES;
    if (word == 0) return start + lane * 8;
    return holds_flag() ? ~0u >> 1 : start + (WARP_LANES + lane - lane / LINE_LANES) * 8;
  }
  static DEVICE bool arrived(Line line, u64 round) { return !holds_flag() || line.high == round; }
  static DEVICE bool anyone(bool vote) { return warp_any(vote); }
  static DEVICE void gather() { warp_converge(); }
  static DEVICE Line unpack(Line line) { return line; }
  static DEVICE Line pack(Line words, u64 round) { return {words.low, holds_flag() ? round : words.high}; }
};

// What a flagged move needs to know besides its operands.
struct Round {
  const Watch& watch;
  u64 number;
  u32 tile_bytes;
  // As `report` takes it.
  u32 place;
};

// These two take a word that is misaligned, or cut short by the buffer's end, in smaller pieces.
DEVICE_COLD u64 load_ragged(u64 address, u32 bytes) {
  if (bytes >= 8 && address % 4 == 0) return load_plain<u32>(address) | u64(load_plain<u32>(address + 4)) << 32;
  u64 word = 0;
#pragma unroll
  for (u32 at = 0; at < 8; at += sizeof(Bits)) {
    if (at < bytes) word |= u64(load_plain<Bits>(address + at)) << 8 * at;
  }
  return word;
}
DEVICE_COLD void store_ragged(u64 address, u32 bytes, u64 word) {
  if (bytes >= 8 && address % 4 == 0) {
    store_plain(address, u32(word));
    return store_plain(address + 4, u32(word >> 32));
  }
#pragma unroll
  for (u32 at = 0; at < 8; at += sizeof(Bits)) {
    if (at < bytes) store_plain(address + at, Bits(word >> 8 * at));
  }
}

template <bool RAGGED> DEVICE u64 load_word(u64 base, u32 offset, u32 valid_bytes) {
  if (offset >= valid_bytes) return 0;
  return RAGGED ? load_ragged(base + offset, valid_bytes - offset) : load_plain<u64>(base + offset);
}
template <bool RAGGED> DEVICE void store_word(u64 base, u32 offset, u32 valid_bytes, u64 word) {
  if (offset >= valid_bytes) return;
  if (RAGGED) store_ragged(base + offset, valid_bytes - offset, word);
  else store_plain(base + offset, word);
}

// Polls BATCH sources at DEPTH places together, and reduces them in registers. False if it gave up.
template <class Wire, u32 BATCH, u32 DEPTH, bool RAGGED>
DEVICE bool move_lines(const Move& move, Team team, const Round& round) {
  const u32 lines = Wire::lines(round.tile_bytes);
#pragma unroll 1
  for (u32 line = team.lane; line < lines; line += DEPTH * team.lanes) {
    const auto place = [&](u32 d) { return line + d * team.lanes; };
    const auto exists = [&](u32 d) { return d == 0 || place(d) < lines; };
    Line result[DEPTH] = {};
#pragma unroll 1
    for (u32 first = 0; first < (BATCH == 1 ? 1 : move.sources); first += BATCH) {
      Line loaded[BATCH][DEPTH] = {};
      u32 messages = 0;
      Wire::gather();
#pragma unroll
      for (u32 s = 0; s < BATCH; s++) {
        if (s > 0 && first + s >= move.sources) break;
        const Entry source = move.operand(first + s);
        if (source.kind == KIND_FLAGGED) messages |= 1 << s;
#pragma unroll
        for (u32 d = 0; d < DEPTH; d++) {
          if (!exists(d)) break;
          if (source.kind == KIND_FLAGGED) {
            loaded[s][d] = load_line(source.address + place(d) * sizeof(Line));
          } else {
            loaded[s][d].low = load_word<RAGGED>(source.address, Wire::word_offset(place(d), 0), move.valid_bytes);
            if (Wire::WORDS == 1) continue;
            loaded[s][d].high = load_word<RAGGED>(source.address, Wire::word_offset(place(d), 1), move.valid_bytes);
          }
        }
      }
      for (Patience patience; messages != 0;) {
        u32 late = 0;
#pragma unroll
        for (u32 s = 0; s < BATCH; s++) {
          bool missing = false;
#pragma unroll
          for (u32 d = 0; d < DEPTH; d++) missing |= exists(d) && !Wire::arrived(loaded[s][d], round.number);
          if (messages >> s & 1 && Wire::anyone(missing)) late |= 1 << s;
        }
        if (late == 0) break;
#pragma unroll
        for (u32 s = 0; s < BATCH; s++) {
#pragma unroll
          for (u32 d = 0; d < DEPTH; d++) {
            if (late >> s & 1 && exists(d)) loaded[s][d] = load_line(move.address(first + s) + place(d) * sizeof(Line));
          }
        }
        const u32 peer = move.operand(first + floor_log2(late)).peer;
        if (Wire::anyone(patience.exhausted(round.watch, CAUSE_STALLED, round.place, peer))) return false;
      }
#pragma unroll
      for (u32 s = 0; s < BATCH; s++) {
        if (s > 0 && first + s >= move.sources) break;
#pragma unroll
        for (u32 d = 0; d < DEPTH; d++) {
          const Line words = messages >> s & 1 ? Wire::unpack(loaded[s][d]) : loaded[s][d];
          const Line term = contribution(words, move.operand(first + s).flags, move.scalar);
          result[d] = first + s == 0 ? term : combine(result[d], term);
        }
      }
    }
#pragma unroll
    for (u32 d = 0; d < DEPTH; d++) result[d] = finished(result[d], move.flags, move.scalar);
#pragma unroll 1
    for (u32 k = 0; k < move.destinations; k++) {
      const Entry destination = move.operand(move.sources + k);
      Wire::gather();
#pragma unroll
      for (u32 d = 0; d < DEPTH; d++) {
        if (!exists(d)) break;
        if (destination.kind == KIND_FLAGGED) {
          store_line(destination.address + place(d) * sizeof(Line), Wire::pack(result[d], round.number));
        } else {
          store_word<RAGGED>(destination.address, Wire::word_offset(place(d), 0), move.valid_bytes, result[d].low);
          if (Wire::WORDS == 1) continue;
          store_word<RAGGED>(destination.address, Wire::word_offset(place(d), 1), move.valid_bytes, result[d].high);
        }
      }
    }
  }
  return true;
}

// `ragged` says that some plain operand may not be made of whole, aligned words.
template <class Wire> DEVICE bool move_flagged(const Move& move, Team team, const Round& round, bool ragged) {
  if (ragged) return move_lines<Wire, 4, 1, true>(move, team, round);
  if (move.sources > 2) return move_lines<Wire, 8, 1, false>(move, team, round);
  if (move.sources == 2) return move_lines<Wire, 2, 2, false>(move, team, round);
  if (Wire::lines(round.tile_bytes) <= team.lanes) return move_lines<Wire, 1, 1, false>(move, team, round);
  return move_lines<Wire, 1, 4, false>(move, team, round);
}
