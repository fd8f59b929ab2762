// Copies of bytes that no page describes, at any alignment: plain, or eagerly as LL lines.

// Pinned, or what every copy in a loop derives from its team would be hoisted, and spill.
DEVICE Team whole_block() { return {pinned(thread_index()), pinned(block_threads())}; }
DEVICE Team own_warp() { return {thread_index() % WARP_LANES, WARP_LANES}; }

DEVICE u64 round_up(u64 value, u32 power_of_two) { return (value + power_of_two - 1) & -u64(power_of_two); }

template <u32 DEPTH, class Load> DEVICE void copy_lines(u64 to, u64 bytes, Team team, CachePolicy policy, Load load) {
  const u32 stride = team.lanes * sizeof(Line);
#pragma unroll 1
  for (u64 at = team.lane * sizeof(Line); at < bytes; at += DEPTH * stride) {
    Line lines[DEPTH] = {};
#pragma unroll
    for (u32 d = 0; d < DEPTH; d++) {
      if (at + d * stride < bytes) lines[d] = load(at + d * stride);
    }
#pragma unroll
    for (u32 d = 0; d < DEPTH; d++) {
      if (at + d * stride < bytes) store_under(policy, to + at + d * stride, lines[d]);
    }
  }
}

DEVICE void copy_bytes(u64 from, u64 to, u64 bytes, Team team, CachePolicy policy) {
  // A shifted load reaches up to a line beyond either end of the body.
  const u32 margin = (from ^ to) % sizeof(Line) ? sizeof(Line) : 0;
  const u32 head = lesser<u64>(-to % sizeof(Line) + margin, bytes);
  const u64 body = greater<u64>((bytes - head) & -u64(sizeof(Line)), margin) - margin;
  if (margin) copy_lines<2>(to + head, body, team, policy, [&](u64 at) { return load_shifted(from + head + at); });
  else copy_lines<4>(to + head, body, team, policy, [&](u64 at) { return load_under(policy, from + head + at); });
#pragma unroll 1
  for (u32 k = team.lane; k < u32(bytes - body); k += team.lanes) {
    const u64 at = k < head ? k : k + body;
    store_plain(to + at, load_plain<u8>(from + at));
  }
}

// Blocks that share a copy each take one stretch of this length. The factor is rounded up, and spares
// a division of 64 bits.
DEVICE u64 stretch_bytes(u64 bytes, u32 blocks) { return round_up((bytes * ((0xffff + blocks) / blocks) + 0xffff) >> 16, 512); }

DEVICE void copy_stretch(u64 from, u64 to, u64 bytes, u32 block, u32 blocks, CachePolicy policy) {
  const u64 stretch = stretch_bytes(bytes, blocks), at = block * stretch;
  if (at < bytes) copy_bytes(from + at, to + at, lesser(stretch, bytes - at), whole_block(), policy);
}

DEVICE void post_word(u64 line, u64 value, u64 round) { store_line(line, Ll::pack({value, 0}, round)); }

// False if it gave up. A word that stands for more than itself `ACQUIRES` what its poster had released.
template <bool ACQUIRES = true> DEVICE bool await_word(const Watch& watch, u64 line, u64 round, u32 cause, u32 peer, u64& value) {
  for (Timeout timeout;;) {
    const Line seen = ACQUIRES ? Line{load_relaxed(line), load_acquire(line + 8)} : load_line(line);
    value = Ll::unpack(seen).low;
    if (!Ll::lateness(seen, round)) return true;
    if (timeout.exhausted(watch, cause, 0, peer)) return false;
  }
}

// Calls `with(piece)` for the widest type that the bytes are made of.
template <class With> DEVICE bool in_pieces(u32 address_bits, With with) {
  if (address_bits % 8 == 0) return with(u64());
  return address_bits % 4 == 0 ? with(u32()) : with(u8());
}
template <class Piece> constexpr u32 EAGER_DEPTH = sizeof(Piece) == 1 ? 1 : 4;

// `has_room` is asked only once loads are under way, since it may have to wait for one of its own.
template <class HasRoom> DEVICE bool send_eagerly(u64 from, u32 bytes, u64 lines, u64 round, Team team, HasRoom has_room) {
  return in_pieces(from | bytes, [&](auto piece) {
    constexpr u32 DEPTH = EAGER_DEPTH<decltype(piece)>;
    const u32 stride = team.lanes * LL_LINE_PAYLOAD;
#pragma unroll 1
    for (u32 at = team.lane * LL_LINE_PAYLOAD; at < bytes; at += DEPTH * stride) {
      u64 words[DEPTH];
#pragma unroll
      for (u32 d = 0; d < DEPTH; d++) {
        const u32 offset = at + d * stride;
        words[d] = load_pieces<decltype(piece)>(from + offset, offset < bytes ? bytes - offset : 0);
      }
      if (!has_room()) return false;
#pragma unroll
      for (u32 d = 0; d < DEPTH; d++) {
        if (at + d * stride < bytes) post_word(lines + 2 * (at + d * stride), words[d], round);
      }
    }
    return true;
  });
}

// If the lines are `ENVELOPED`, the label in their envelope is polled with them. False if that is not
// `label`, or if it gave up.
template <bool ENVELOPED> DEVICE bool receive_eagerly(const Watch& watch, u32 peer, u64 lines, u64 round, u64 to, u64 label, Team team) {
  const u32 bytes = label;
  return in_pieces(to | bytes, [&](auto piece) {
    constexpr u32 DEPTH = EAGER_DEPTH<decltype(piece)>;
    const u32 stride = team.lanes * LL_LINE_PAYLOAD;
#pragma unroll 1
    for (u32 at = team.lane * LL_LINE_PAYLOAD; at < bytes; at += DEPTH * stride) {
      Line seen[DEPTH];
      for (Timeout timeout;;) {
        const Line theirs = ENVELOPED ? load_line(lines - ENVELOPE_BYTES) : Ll::pack({label, 0}, round);
#pragma unroll
        for (u32 d = 0; d < DEPTH; d++) {
          seen[d] = Ll::pack({}, round);
          if (at + d * stride < bytes) seen[d] = load_line(lines + 2 * (at + d * stride));
        }
        u32 late = Ll::lateness(theirs, round);
        if (!late && Ll::unpack(theirs).low != label) {
          report(watch, CAUSE_MESSAGE_SIZE, 0, peer, Ll::unpack(theirs).low, label);
          return false;
        }
#pragma unroll
        for (u32 d = 0; d < DEPTH; d++) late |= Ll::lateness(seen[d], round);
        if (!late) break;
        if (timeout.exhausted(watch, CAUSE_RECEIVE_STALLED, 0, peer)) return false;
      }
#pragma unroll
      for (u32 d = 0; d < DEPTH; d++) {
        const u32 offset = at + d * stride;
        store_pieces<decltype(piece)>(to + offset, offset < bytes ? bytes - offset : 0, Ll::unpack(seen[d]).low);
      }
    }
    return true;
  });
}
