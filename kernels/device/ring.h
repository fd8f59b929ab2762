// The ring buffer through which bytes of any length are staged from one rank to another, like the FIFO of an NCCL
// connection. It has nothing to do with the ring algorithm. Sends, uneven all-to-alls, and the rows of an eager
// dispatch or combine all travel through it. executor/src/ring.rs does the same for the CPU back end and the proxy.
//
// A ring starts empty in each *round*, which is a call or, for sends, a message. The sender posts a header with the
// length, and cuts the bytes into numbered *pieces*. Piece n goes to slot n modulo the number of slots. In LL and LL128
// a piece has its flags among the data, and in Simple a flag is released after it. The receiver returns a *credit* for
// each piece whose slot will be used again. One warp moves a piece, and any number of warps share a ring.

// A header is made of words that each travel as an LL line, and so need no fence.
DEVICE void post_word(u64 line, u64 value, u64 round) { store_line(line, Ll::pack({value, 0}, round)); }

// Waits for a word of a header. False if it gave up. If the word is the address of a buffer, the caller needs
// `ACQUIRES` to see the buffer's contents.
template <bool ACQUIRES> DEVICE bool await_word(const Watch& watch, u64 line, u64 round, u32 peer, u64& value) {
  for (Timeout timeout;;) {
    const Line seen = ACQUIRES ? Line{load_relaxed(line), load_acquire(line + 8)} : load_line(line);
    value = Ll::unpack(seen).low;
    if (!Ll::lateness(seen, round)) return true;
    if (timeout.exhausted(watch, CAUSE_RECEIVE_STALLED, 0, peer)) return false;
  }
}

// The value of a Simple flag or a credit. The interpreter uses the same memory for its progress words and tests them
// with >=, so a mark must be less than any value that a later round waits for.
DEVICE u64 piece_mark(u64 round, u32 number) { return round << STEP_BITS | (number & ((1 << STEP_BITS) - 1)); }

// Waits for a Simple flag or a credit. All lanes of the warp call it. False if it gave up.
template <bool IS_FLAG> DEVICE bool await_mark(const Watch& watch, u64 word, u64 mark, u32 peer) {
  for (Timeout timeout; warp_any((IS_FLAG ? load_acquire(word) : load_relaxed(word)) != mark);) {
    if (timeout.warp_is_exhausted(watch, IS_FLAG ? CAUSE_RECEIVE_STALLED : CAUSE_SEND_STALLED, peer)) return false;
  }
  return true;
}

// Some bytes on their way through this rank, in one round.
struct Flow {
  // `buffer` is the user's memory, if the flow starts or ends on this rank.
  u64 buffer, bytes, round;
  // What to add to the rings' addresses in this round.
  u32 half;
  // Pieces and slots are 2^growth times their usual size, so the ring has that many times fewer slots.
  u32 growth;
  // The sender may choose to use fewer slots than a ring has.
  u32 most_slots;
  // A constant that says that all of its rings are LL128's, so that the other protocols are not compiled.
  bool is_ll128;

  // A Simple piece costs a system fence, so a long flow has longer pieces.
  static DEVICE u32 growth_of(const Pieces& pieces, u64 bytes) {
    u32 growth = 0;
#pragma unroll 1
    while (growth < pieces.most_growth && bytes >> growth >= 2 * FEWEST_GROWN_PIECES * u64(pieces.bytes)) growth++;
    return growth;
  }

  DEVICE u32 protocol(const RingEnd& ring) const { return is_ll128 ? RING_LL128 : ring.protocol; }
  DEVICE u32 slots(const RingEnd& ring) const { return lesser(ring.slot_count >> growth, most_slots); }
  DEVICE u64 slot(const RingEnd& ring, u32 number) const {
    return ring.slots + (half + (number & (slots(ring) - 1)) * (ring.slot_bytes << growth));
  }
  DEVICE u64 word(u64 words, const RingEnd& ring, u32 number) const {
    return words + (half + (number & (slots(ring) - 1)) * ring.mark_bytes);
  }

  // How many of a team's `warps` should serve the ring. More than a Simple one has slots would only poll the same flags
  // and credits, which may be in host memory.
  DEVICE u32 useful_warps(const RingEnd& ring, u32 warps) const {
    return protocol(ring) == RING_SIMPLE ? lesser(warps, slots(ring)) : warps;
  }

  // These two are for Simple rings, and all lanes call them. A flag is raised once the lanes have converged.
  DEVICE void raise_flag(const RingEnd& ring, u32 number) const {
    if (lane_index() == 0) store_release(word(ring.flags, ring, number), piece_mark(round, number));
  }
  DEVICE bool await_flag(const Watch& watch, const RingEnd& ring, u32 number) const {
    return await_mark<true>(watch, word(ring.flags, ring, number), piece_mark(round, number), ring.peer);
  }

  // `frame` is the number of the packet's first frame within its piece.
  DEVICE void put(const RingEnd& ring, u32 number, u32 frame, Packet& packet) const {
    if (__builtin_expect(protocol(ring) == RING_LL128, 1))
      packet.send_ll128(slot(ring, number) + frame * FRAME_ROOM, {number, round});
    else if (protocol(ring) == RING_LL) packet.send_ll(slot(ring, number) + frame * 2 * FRAME_ROOM, round);
    else packet.store(slot(ring, number) + frame * FRAME_BYTES, cache_policy(false));
  }

  DEVICE bool take(const Watch& watch, const RingEnd& ring, u32 number, u32 frame, Packet& packet, bool sparing) const {
    if (__builtin_expect(protocol(ring) == RING_LL128, 1))
      return packet.receive_ll128(watch, ring.peer, slot(ring, number) + frame * FRAME_ROOM, {number, round}, sparing);
    if (protocol(ring) == RING_LL)
      return packet.receive_ll(watch, ring.peer, slot(ring, number) + frame * 2 * FRAME_ROOM, round);
    packet.load(slot(ring, number) + frame * FRAME_BYTES, cache_policy(false));
    return true;
  }
};

// Moves pieces `number`, `number + step` and so on, from the `incoming` ring or the flow's buffer to the `outgoing`
// ring or that buffer. If `step` is zero it moves just the one piece and awaits no credit, so that piece's slot must
// not have been used in this round. All lanes of the warp call it. False if it gave up.
template <bool FROM_RING, bool TO_RING>
DEVICE bool move_pieces(const Watch& watch, const RingEnd& incoming, const RingEnd& outgoing, const Pieces& pieces,
                        const Flow& flow, u32 number, u32 step, bool streams) {
#pragma unroll 1
  for (; u64(number) * (pieces.bytes << flow.growth) < flow.bytes; number += step) {
    const u64 at = u64(number) * (pieces.bytes << flow.growth);
    const u32 bytes = lesser<u64>(flow.bytes - at, pieces.bytes << flow.growth);
    if (TO_RING && step != 0 && number >= flow.slots(outgoing) &&
        !await_mark<false>(watch, flow.word(outgoing.credits, outgoing, number),
                           piece_mark(flow.round, number - flow.slots(outgoing)), outgoing.peer))
      return false;
    if (FROM_RING && flow.protocol(incoming) == RING_SIMPLE && !flow.await_flag(watch, incoming, number)) return false;
    jitter();
    if ((!FROM_RING || flow.protocol(incoming) == RING_SIMPLE) &&
        (!TO_RING || flow.protocol(outgoing) == RING_SIMPLE)) {
      copy_bytes(FROM_RING ? flow.slot(incoming, number) : flow.buffer + at,
                 TO_RING ? flow.slot(outgoing, number) : flow.buffer + at, bytes, own_warp(), cache_policy(false));
    } else {
#pragma unroll 1
      for (u32 frame = 0; frame * FRAME_BYTES < bytes; frame += pieces.packet_frames) {
        Packet packet = {lesser(bytes - frame * FRAME_BYTES, pieces.packet_frames * FRAME_BYTES)};
        if (!FROM_RING) packet.load(flow.buffer + at + frame * FRAME_BYTES, cache_policy(streams));
        else if (!flow.take(watch, incoming, number, frame, packet, step != 0)) return false;
        if (TO_RING) flow.put(outgoing, number, frame, packet);
        else packet.store(flow.buffer + at + frame * FRAME_BYTES, cache_policy(streams));
      }
    }
    const bool raises_flag = TO_RING && flow.protocol(outgoing) == RING_SIMPLE;
    const bool gives_credit =
        FROM_RING && (u64(number) + flow.slots(incoming)) * (pieces.bytes << flow.growth) < flow.bytes;
    if (raises_flag | gives_credit) warp_converge();
    if (gives_credit && lane_index() == 0)
      store_relaxed(flow.word(incoming.credits, incoming, number), piece_mark(flow.round, number));
    if (raises_flag) flow.raise_flag(outgoing, number);
    if (step == 0) break;
  }
  return true;
}
