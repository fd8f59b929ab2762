// Packets: bytes that one warp sends at once, with flags in the data as LL128 has them.
//
// A packet is a few *frames*, and a frame is a line for each lane. The last of every LINE_LANES lines
// is all flag, so the others hold whole lines of the caller's memory. Packets lie in LL128's slots,
// whose flags are in the same places, and need what LL128 needs of a path.

constexpr u32 PACKET_BYTES = packet_payload(WARP_LANES, LINE_LANES), PACKET_ROOM = packet_room(WARP_LANES);
constexpr u32 FRAME_BYTES = PACKET_BYTES / PACKET_FRAMES, FRAME_ROOM = PACKET_ROOM / PACKET_FRAMES;
static_assert(MAX_PACKET_RANKS <= WARP_LANES && CREDIT_BYTES % (LINE_LANES * sizeof(Line)) == 0);

// Where this lane's line is in a frame's data. A flag's is past the end of any row.
// Pinned, since it is cheaper to work out again than to keep, with all that follows from it, through a poll.
DEVICE u32 place_in_frame() {
  const u32 lane = pinned(lane_index());
  return Ll128::holds_flag() ? 1u << 30 : (lane - lane / LINE_LANES) * sizeof(Line);
}

// Calls `with(piece)` for the widest of a few types that the bytes are made of.
template <class With> DEVICE void in_lines_or_pieces(u32 address_bits, With with) {
  if (__builtin_expect(address_bits % sizeof(Line) == 0, 1)) with(Line());
  else if (address_bits % 4 == 0) with(u32());
  else with(u8());
}

// The line at `at`, as far as it lies in the first `bytes` from `start`.
template <class Piece> DEVICE Line load_part(u64 start, u32 at, u32 bytes, CachePolicy policy) {
  if constexpr (SAME<Piece, Line>) return at < bytes ? load_under(policy, start + at) : Line{};
  else return {load_pieces<Piece>(start + at, bytes - lesser(at, bytes)), load_pieces<Piece>(start + at + 8, bytes - lesser(at + 8, bytes))};
}
template <class Piece> DEVICE void store_part(u64 start, u32 at, u32 bytes, Line line, CachePolicy policy) {
  if constexpr (SAME<Piece, Line>) {
    if (at < bytes) store_under(policy, start + at, line);
  } else {
    store_pieces<Piece>(start + at, bytes - lesser(at, bytes), line.low);
    store_pieces<Piece>(start + at + 8, bytes - lesser(at + 8, bytes), line.high);
  }
}

// A flag has a number that tells a call's packets in one slot apart, and the call's round.
DEVICE bool is_flag(Line line, Line flag) { return ((line.low ^ flag.low) | (line.high ^ flag.high)) == 0; }

// This lane's part of a packet. Only the frames that have some of its `bytes` travel.
struct Packet {
  u32 bytes;
  Line lines[PACKET_FRAMES];

  DEVICE void load(u64 from, CachePolicy policy) {
    const u32 at = place_in_frame();
    in_lines_or_pieces(from | bytes, [&](auto piece) {
#pragma unroll
      for (u32 d = 0; d < PACKET_FRAMES; d++) lines[d] = load_part<decltype(piece)>(from, at + d * FRAME_BYTES, bytes, policy);
    });
  }

  DEVICE void store(u64 to, CachePolicy policy) const {
    const u32 at = place_in_frame();
    in_lines_or_pieces(to | bytes, [&](auto piece) {
#pragma unroll
      for (u32 d = 0; d < PACKET_FRAMES; d++) store_part<decltype(piece)>(to, at + d * FRAME_BYTES, bytes, lines[d], policy);
    });
  }

  DEVICE void send(u64 slot, Line flag) {
    const u64 own = slot + lane_index() * sizeof(Line);
#pragma unroll
    for (u32 d = 0; d < PACKET_FRAMES; d++) lines[d] = choose(Ll128::holds_flag(), flag, lines[d]);
    converge_to_store();
#pragma unroll
    for (u32 d = 0; d < PACKET_FRAMES; d++) {
      if (d * FRAME_BYTES < bytes) store_line(own + d * FRAME_ROOM, lines[d]);
    }
  }

  // False if it gave up. Where many warps wait, polls compete with the stores, so one that is `SPARING`
  // polls only the first frame until that is there.
  template <bool SPARING> DEVICE bool receive(const Watch& watch, u32 peer, u64 slot, Line flag) {
    const u64 own = slot + lane_index() * sizeof(Line);
    bool was_late = false;
    for (Timeout timeout;; was_late = true) {
      warp_converge();
      if (!SPARING || !was_late || !Ll128::anyone(!is_flag(load_line(own), flag))) {
        // A frame that is not there reads the first again. Masked loads may share a register, and so wait for each other.
#pragma unroll
        for (u32 d = 0; d < PACKET_FRAMES; d++) lines[d] = load_line(own + (d * FRAME_BYTES < bytes ? d * FRAME_ROOM : 0));
        issue_loads();
        bool is_late = false;
#pragma unroll
        for (u32 d = 0; d < PACKET_FRAMES; d++) is_late |= !is_flag(lines[d], flag);
        if (!Ll128::anyone(is_late)) return true;
      }
      if (timeout.look_is_due() && warp_any(timeout.look(watch, CAUSE_RECEIVE_STALLED, 0, peer))) return false;
    }
  }
};
