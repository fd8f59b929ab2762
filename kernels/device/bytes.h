// A memcpy for a warp or a block, at any alignment. Sends, uneven all-to-alls and dispatch use it, since their lengths
// are known only at run time and so are in no program for the interpreter.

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
