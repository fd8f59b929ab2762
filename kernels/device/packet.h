// Moves data between the user's buffer and a ring (ring.h) in the LL and LL128 protocols. The unit is a *packet*: the
// bytes that one warp holds in its registers at once.
//
// A packet is PACKET_FRAMES *frames*, and a frame is one 16-byte line for each lane. The last of every LINE_LANES lanes
// holds no data. In LL128 its whole line is the flag, where flagged.h and NCCL use only half of it, so that the other
// lanes can access the user's buffer in whole lines. In LL each line of data travels as two lines with flags, and so a
// packet has half as many frames.

constexpr u32 PACKET_BYTES = packet_payload(WARP_LANES, LINE_LANES), PACKET_ROOM = packet_room(WARP_LANES);
constexpr u32 FRAME_BYTES = PACKET_BYTES / PACKET_FRAMES, FRAME_ROOM = PACKET_ROOM / PACKET_FRAMES;

// The offset of this lane's line in a frame's data. A lane that holds the flag gets one past the end of any row, so
// that bounds tests skip it. It is `pinned`, since computing it again is cheaper than keeping it, and the addresses
// that follow from it, in registers through a poll.
DEVICE u32 place_in_frame() {
  const u32 lane = pinned(lane_index());
  return Ll128::holds_flag() ? 1u << 30 : (lane - lane / LINE_LANES) * sizeof(Line);
}

// Calls `with` on a value of the widest of three types for which `address_bits` is aligned.
template <class With> DEVICE void in_lines_or_pieces(u32 address_bits, With with) {
  if (__builtin_expect(address_bits % sizeof(Line) == 0, 1)) with(Line());
  else if (address_bits % 4 == 0) with(u32());
  else with(u8());
}

// The line at `at`, as far as it lies in the first `bytes` from `start`.
template <class Piece> DEVICE Line load_part(u64 start, u32 at, u32 bytes, CachePolicy policy) {
  if constexpr (SAME<Piece, Line>) return at < bytes ? load_under(policy, start + at) : Line{};
  else
    return {load_pieces<Piece>(start + at, bytes - lesser(at, bytes)),
            load_pieces<Piece>(start + at + 8, bytes - lesser(at + 8, bytes))};
}
template <class Piece> DEVICE void store_part(u64 start, u32 at, u32 bytes, Line line, CachePolicy policy) {
  if constexpr (SAME<Piece, Line>) {
    if (at < bytes) store_under(policy, start + at, line);
  } else {
    store_pieces<Piece>(start + at, bytes - lesser(at, bytes), line.low);
    store_pieces<Piece>(start + at + 8, bytes - lesser(at + 8, bytes), line.high);
  }
}

// An LL128 flag has the number of the ring's piece, and the round.
DEVICE bool is_flag(Line line, Line flag) { return ((line.low ^ flag.low) | (line.high ^ flag.high)) == 0; }

// This lane's part of a packet. Only the frames that have some of its `bytes` travel.
struct Packet {
  u32 bytes;
  Line lines[PACKET_FRAMES];

  DEVICE void load(u64 from, CachePolicy policy) {
    const u32 at = place_in_frame();
    in_lines_or_pieces(from | bytes, [&](auto piece) {
#pragma unroll
      for (u32 d = 0; d < PACKET_FRAMES; d++)
        lines[d] = load_part<decltype(piece)>(from, at + d * FRAME_BYTES, bytes, policy);
    });
  }

  DEVICE void store(u64 to, CachePolicy policy) const {
    const u32 at = place_in_frame();
    in_lines_or_pieces(to | bytes, [&](auto piece) {
#pragma unroll
      for (u32 d = 0; d < PACKET_FRAMES; d++)
        store_part<decltype(piece)>(to, at + d * FRAME_BYTES, bytes, lines[d], policy);
    });
  }

  DEVICE void send_ll128(u64 slot, Line flag) {
    const u64 own = slot + lane_index() * sizeof(Line);
#pragma unroll
    for (u32 d = 0; d < PACKET_FRAMES; d++) lines[d] = choose(Ll128::holds_flag(), flag, lines[d]);
    converge_to_store();
#pragma unroll
    for (u32 d = 0; d < PACKET_FRAMES; d++) {
      if (d * FRAME_BYTES < bytes) store_line(own + d * FRAME_ROOM, lines[d]);
    }
  }

  // Waits for the packet and loads it. False if it gave up. Where many warps wait, their polls slow the sender's
  // stores, so after one failed attempt a `sparing` warp polls only the first frame until that has arrived.
  DEVICE bool receive_ll128(const Watch& watch, u32 peer, u64 slot, Line flag, bool sparing) {
    const u64 own = slot + lane_index() * sizeof(Line);
    bool was_late = false;
    for (Timeout timeout;; was_late = true) {
      warp_converge();
      if (!sparing || !was_late || !Ll128::anyone(!is_flag(load_line(own), flag))) {
        // In place of a frame past the packet's end, the first is read again. Predicated loads could be given the same
        // register, and would then wait for each other.
#pragma unroll
        for (u32 d = 0; d < PACKET_FRAMES; d++)
          lines[d] = load_line(own + (d * FRAME_BYTES < bytes ? d * FRAME_ROOM : 0));
        issue_loads();
        bool is_late = false;
#pragma unroll
        for (u32 d = 0; d < PACKET_FRAMES; d++) is_late |= !is_flag(lines[d], flag);
        if (!Ll128::anyone(is_late)) return true;
      }
      if (timeout.warp_is_exhausted(watch, CAUSE_RECEIVE_STALLED, peer)) return false;
    }
  }

  DEVICE void send_ll(u64 slot, u64 round) const {
    const u64 own = slot + lane_index() * sizeof(Line);
#pragma unroll
    for (u32 k = 0; k < PACKET_FRAMES; k++) {
      if (k / 2 * FRAME_BYTES < bytes)
        store_line(own + k * FRAME_ROOM, Ll::pack({k % 2 ? lines[k / 2].high : lines[k / 2].low, 0}, round));
    }
  }

  DEVICE bool receive_ll(const Watch& watch, u32 peer, u64 slot, u64 round) {
    const u64 own = slot + lane_index() * sizeof(Line);
    for (Timeout timeout;;) {
      u32 late = 0;
#pragma unroll
      for (u32 k = 0; k < PACKET_FRAMES; k++)
        lines[k] = load_line(own + (k / 2 * FRAME_BYTES < bytes ? k : 0) * FRAME_ROOM);
      issue_loads();
#pragma unroll
      for (u32 k = 0; k < PACKET_FRAMES; k++) late |= Ll::lateness(lines[k], round);
      if (!warp_any(late)) break;
      if (timeout.warp_is_exhausted(watch, CAUSE_RECEIVE_STALLED, peer)) return false;
    }
#pragma unroll
    for (u32 d = 0; d < PACKET_FRAMES / 2; d++)
      lines[d] = {Ll::unpack(lines[2 * d]).low, Ll::unpack(lines[2 * d + 1]).low};
    return true;
  }
};
