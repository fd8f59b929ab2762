// The data path of the LL and LL128 protocols. As in NCCL, their messages have flags among the data, so a receiver
// polls the data itself and the sender needs no fence. The flag is the *round*, which counts the communicator's tiles,
// so what an earlier tile left in a slot is never taken for new data.
//
// Each lane handles one 16-byte line of a message at a time, together with the one or two 8-byte words of the user's
// buffer that the line carries. A message always spans the whole tile, even where the chunk ends within it, so that the
// receiver can wait for every line. `Ll` and `Ll128` describe the two layouts, and the rest takes one as `Wire`.

static_assert(sizeof(Line) == LINE_BYTES);

// Each half of a line has four bytes of data and a flag, which one atomic store brings together.
struct Ll {
  static constexpr u32 WORDS = 1;

  static DEVICE u32 lines(u32 bytes) { return (bytes + LL_LINE_PAYLOAD - 1) / LL_LINE_PAYLOAD; }
  static DEVICE u32 word_offset(u32 line, u32) { return line * LL_LINE_PAYLOAD; }
  static DEVICE u32 flag(u64 round) { return u32(round) | 1u << 31; }
  // Zero once the line has arrived.
  static DEVICE u32 lateness(Line line, u64 round) {
    return (u32(line.low >> 32) ^ flag(round)) | (u32(line.high >> 32) ^ flag(round));
  }
  static DEVICE bool anyone(bool vote) { return vote; }
  static DEVICE void gather() {}
  static DEVICE void gather_to_store() {}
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
  static constexpr u32 WARP_BYTES = ll128_warp_payload(WARP_LANES, LINE_LANES);

  static DEVICE bool holds_flag() { return thread_index() % LINE_LANES == LINE_LANES - 1; }
  static DEVICE u32 lines(u32 bytes) { return (bytes + WARP_BYTES - 1) / WARP_BYTES * WARP_LANES; }
  // Where word 0 or 1 of a line lies in the user's buffer. The first words of a warp's lanes are consecutive there, and
  // so are their second words, which keeps accesses coalesced. A flag gets an offset past the end of any tile.
  static DEVICE u32 word_offset(u32 line, u32 word) {
    const u32 lane = line % WARP_LANES, start = line / WARP_LANES * WARP_BYTES;
    if (word == 0) return start + lane * 8;
    return holds_flag() ? ~0u >> 1 : start + (WARP_LANES + lane - lane / LINE_LANES) * 8;
  }
  static DEVICE u32 lateness(Line line, u64 round) { return u32(line.high ^ round) | u32((line.high ^ round) >> 32); }
  // Only the lanes that hold flags have a vote.
  static DEVICE bool anyone(bool vote) { return warp_any(vote & holds_flag()); }
  static DEVICE void gather() { warp_converge(); }
  static DEVICE void gather_to_store() { converge_to_store(); }
  static DEVICE Line unpack(Line line) { return line; }
  static DEVICE Line pack(Line words, u64 round) { return {words.low, holds_flag() ? round : words.high}; }
};

// A block's pass over one tile: what a flagged move needs to know besides its operands.
struct Pass {
  const Watch& watch;
  // Counts the tiles of all calls so far.
  u64 round;
  u32 tile_bytes;
  // As `report` takes it.
  u32 place;
  // The bitwise or of the addresses and lengths of all plain operands, whose low bits give their common alignment.
  u32 address_bits;
};

// Loads the first `bytes` of an 8-byte word, one `Piece` at a time, for buffers that are misaligned or end within it.
template <class Piece> DEVICE u64 load_pieces(u64 address, u32 bytes) {
  u64 word = 0;
#pragma unroll
  for (u32 at = 0; at < 8; at += sizeof(Piece)) {
    if (at < bytes) word |= u64(load_plain<Piece>(address + at)) << 8 * at;
  }
  return word;
}
template <class Piece> DEVICE void store_pieces(u64 address, u32 bytes, u64 word) {
#pragma unroll
  for (u32 at = 0; at < 8; at += sizeof(Piece)) {
    if (at < bytes) store_plain(address + at, Piece(word >> 8 * at));
  }
}

// Calls `with` on a value of the widest integer type for which all plain operands are aligned.
template <class With> DEVICE void in_widest_pieces(u32 address_bits, With with) {
  if (sizeof(Bits) == 8 || __builtin_expect(address_bits % 8 == 0, 1)) with(u64());
  else if (sizeof(Bits) == 4 || address_bits % 4 == 0) with(u32());
  else with(Bits());
}

// The lines that a lane handles at once.
template <class Wire, u32 DEPTH> struct LaneLines {
  u32 line, stride, lines;

  DEVICE bool exists(u32 d) const { return d == 0 || line + d * stride < lines; }
  // Past the end of the message this gives the first line again, so that the load needs no predicate.
  DEVICE u32 line_at(u32 d) const { return exists(d) ? line + d * stride : line; }
  DEVICE u64 in_message(u64 message, u32 d) const { return message + u64(line_at(d)) * sizeof(Line); }

  // Calls `with(piece, d, k, address, bytes)` for each word `k` of plain memory at each depth `d`.
  template <class With> DEVICE void each_word(u64 base, u32 valid_bytes, const Pass& pass, With with) const {
    in_widest_pieces(pass.address_bits, [&](auto piece) {
      // Offsets are cheaper to work out again than to keep in registers across a poll.
      const u32 start = Wire::WORDS == 1 ? line : pinned(line);
#pragma unroll
      for (u32 word = 0; word < DEPTH * Wire::WORDS; word++) {
        const u32 d = word / Wire::WORDS, offset = Wire::word_offset(start + d * stride, word % Wire::WORDS);
        with(piece, d, word % Wire::WORDS, base + offset, offset < valid_bytes ? valid_bytes - offset : 0);
      }
    });
  }

  DEVICE void load(Line (&words)[DEPTH], u64 base, u32 valid_bytes, const Pass& pass) const {
    each_word(base, valid_bytes, pass, [&](auto piece, u32 d, u32 k, u64 address, u32 bytes) {
      (k == 0 ? words[d].low : words[d].high) = load_pieces<decltype(piece)>(address, bytes);
    });
  }
  DEVICE void store(const Line (&words)[DEPTH], u64 base, u32 valid_bytes, const Pass& pass) const {
    each_word(base, valid_bytes, pass, [&](auto piece, u32 d, u32 k, u64 address, u32 bytes) {
      store_pieces<decltype(piece)>(address, bytes, k == 0 ? words[d].low : words[d].high);
    });
  }
};

// Looks for a source that has not arrived, and tells `timeout` of it. True if the wait is given up.
template <class Wire> DEVICE bool gives_up(Timeout& timeout, const Move& move, u32 line, const Pass& pass) {
  u32 peer = 0;
#pragma unroll 1
  for (u32 s = 0; s < move.sources; s++) {
    const Entry source = move.operand(s);
    if (source.kind != KIND_FLAGGED) continue;
    peer = source.peer;
    if (Wire::anyone(Wire::lateness(load_line(source.address + line * sizeof(Line)), pass.round))) break;
  }
  return Wire::anyone(timeout.look(pass.watch, CAUSE_STALLED, pass.place, peer));
}

// Consecutive sources of a move that are polled together. At most one is plain memory, and the rest are messages.
struct Batch {
  u32 first, count;
  // A bit for each that is a message.
  u32 messages;
};

// Waits for a batch, and reduces it into `totals`. False if it gave up.
//
// A small call's latency is the time that one warp takes for these instructions, and a branch costs as much as several
// others. So absent sources are masked out and not jumped over, and if one source is late, the whole batch is read
// again.
template <class Wire, u32 WIDTH, u32 DEPTH>
DEVICE bool reduce_batch(const Move& move, Batch batch, LaneLines<Wire, DEPTH> lane_lines, const Pass& pass,
                         Total<Line> (&totals)[DEPTH]) {
  const u32 plain = ~batch.messages & ((1 << batch.count) - 1);
  Line own[DEPTH] = {}, loaded[WIDTH][DEPTH] = {};
  const u32 own_index = batch.first + (WIDTH == 1 ? 0 : floor_log2(plain | 1));
  lane_lines.load(own, move.address(own_index), plain ? move.valid_bytes : 0, pass);
  for (Timeout timeout;;) {
    Wire::gather();
#pragma unroll
    for (u32 s = 0; s < WIDTH; s++) {
      const u64 message = pinned(move.address(batch.first + s));
#pragma unroll
      for (u32 d = 0; d < DEPTH; d++) {
        loaded[s][d] = Wire::pack({}, pass.round);
        if (batch.messages >> s & 1) loaded[s][d] = load_line(lane_lines.in_message(message, d));
      }
    }
    u32 late = 0;
#pragma unroll
    for (u32 k = 0; k < WIDTH * DEPTH; k++) late |= Wire::lateness(loaded[k / DEPTH][k % DEPTH], pass.round);
    if (!Wire::anyone(late)) break;
    if (timeout.look_is_due() && gives_up<Wire>(timeout, move, lane_lines.line, pass)) return false;
  }
#pragma unroll
  for (u32 s = 0; s < WIDTH; s++) {
#pragma unroll
    for (u32 d = 0; d < DEPTH; d++) {
      const Line words = choose(batch.messages >> s & 1, Wire::unpack(loaded[s][d]), own[d]);
      move.arithmetic.take<WIDTH>(totals[d], words, move.operand(batch.first + s).flags, s == 0 && batch.first == 0,
                                  s == 0 || s < batch.count);
    }
  }
  return true;
}

// Stores a move's result to its destinations. Messages go first, since a peer is waiting for them.
template <class Wire, u32 DEPTH>
DEVICE void deliver(const Move& move, u32 messages, LaneLines<Wire, DEPTH> lane_lines, const Pass& pass,
                    const Line (&result)[DEPTH]) {
  move.each_destination<DEPTH == 1 ? 6 : 1>(messages, [&](u64 message, bool present) {
    Wire::gather_to_store();
#pragma unroll
    for (u32 d = 0; d < DEPTH; d++) {
      if (present & lane_lines.exists(d))
        store_line(lane_lines.in_message(message, d), Wire::pack(result[d], pass.round));
    }
  });
#pragma unroll 1
  for (u32 k = messages; k < move.destinations; k++)
    lane_lines.store(result, move.address(move.sources + k), move.valid_bytes, pass);
}

DEVICE Batch next_batch(const Move& move, u32 first) {
  Batch batch = {first, 0, 0};
#pragma unroll 1
  for (u32 plain = 0; batch.count < REPEATED_WIDTH && first + batch.count < move.sources; batch.count++) {
    if (move.operand(first + batch.count).kind == KIND_FLAGGED) batch.messages |= 1 << batch.count;
    else if (plain++) break;
  }
  return batch;
}

// False if it gave up.
template <class Wire, u32 WIDTH, u32 DEPTH>
DEVICE bool move_lines(const Move& move, MoveEntry entry, Team team, const Pass& pass) {
  LaneLines<Wire, DEPTH> lane_lines = {team.lane, team.lanes, Wire::lines(pass.tile_bytes)};
#pragma unroll 1
  for (; lane_lines.line < lane_lines.lines; lane_lines.line += DEPTH * team.lanes) {
    Total<Line> totals[DEPTH] = {};
    Batch batch = {0, WIDTH <= 2 ? WIDTH : lesser<u32>(entry.batch_sources, WIDTH), entry.batch_messages};
#pragma unroll 1
    for (;; batch = next_batch(move, batch.first + batch.count)) {
      if (!reduce_batch<Wire, WIDTH>(move, batch, lane_lines, pass, totals)) return false;
      if (WIDTH != REPEATED_WIDTH || batch.first + batch.count == move.sources) break;
    }
    Line result[DEPTH];
#pragma unroll
    for (u32 d = 0; d < DEPTH; d++) result[d] = move.arithmetic.finished<WIDTH>(totals[d], move.flags);
    deliver(move, entry.sent_messages, lane_lines, pass, result);
  }
  return true;
}

template <class Wire> DEVICE bool move_flagged(const Move& move, MoveEntry entry, Team team, const Pass& pass) {
  const bool shallow = Wire::lines(pass.tile_bytes) <= team.lanes;
  if (move.sources == 1)
    return shallow ? move_lines<Wire, 1, 1>(move, entry, team, pass) : move_lines<Wire, 1, 4>(move, entry, team, pass);
  if (GENERAL || move.sources != 2 || entry.batch_sources != 2) {
    const bool wide = !GENERAL && move.sources == entry.batch_sources && move.sources > REPEATED_WIDTH;
    return wide ? move_lines<Wire, BATCH_SOURCES, 1>(move, entry, team, pass)
                : move_lines<Wire, REPEATED_WIDTH, 1>(move, entry, team, pass);
  }
  return shallow ? move_lines<Wire, 2, 1>(move, entry, team, pass) : move_lines<Wire, 2, 2>(move, entry, team, pass);
}
