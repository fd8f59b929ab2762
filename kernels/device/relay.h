// Carries shares of any length along the routes of a schedule. wiring/src/uneven/stages.rs has the
// argument that it cannot deadlock, and executor/src/cpu/relay.rs is its twin.
//
// A block is a slice, with a FIFO of its own to each peer. It passes through the stages several times:
//   1. The lengths go along the routes, so that each rank knows all that it will pass on or receive.
//   2. The start of every share follows, as much as always fits. With it spreads the number of passes
//      that the fullest bundle of any rank needs for the rest.
//   3. The rest of each share is cut into that many pieces, so a slot is shared as the lengths are.

enum RelayPass { LENGTHS, STARTS, RESTS };

// A record in the device's memory. The tables never change, and the states are the block's own.
template <class T> DEVICE T& record_at(u64 table, u32 index) { return ((T*)table)[index]; }

struct RelayMemory {
  // The most passes that any rank heard of so far needs.
  u64 passes;
  u64 heard[MAX_THREADS];
};

struct RelaySlice {
  const UnevenLaunch& call;
  u32 slice;
  RelayMemory& memory;

  DEVICE u64 scratch() const { return call.relay.scratch + slice * call.relay.scratch_bytes; }
  DEVICE ShareState& share(u32 peer) const { return record_at<ShareState>(scratch(), peer); }
  DEVICE LegState& leg_state(u32 leg) const { return record_at<LegState>(u64(&share(call.launch.ranks)), leg); }
  DEVICE BundleState& bundle_state(u32 bundle) const { return record_at<BundleState>(u64(&leg_state(call.relay.leg_count)), bundle); }
  DEVICE const Leg& leg(u32 index) const { return record_at<Leg>(call.relay.legs, index); }
  DEVICE const Bundle& bundle(u32 index) const { return record_at<Bundle>(call.relay.bundles, index); }
  DEVICE u32 member(const Bundle& of, u32 seat) const { return record_at<u32>(call.relay.members, of.first_member + seat); }

  template <class Each> static DEVICE void for_each(u32 first, u32 count, Each each) {
#pragma unroll 1
    for (u32 k = thread_index(); k < count; k += block_threads()) each(first + k);
  }

  // One end of the FIFO to a peer: in our memory, or in the peer's.
  struct End {
    const Fifo* head;
    u64 slots;
  };
  DEVICE End end(u32 peer, bool is_ours) const {
    const Launch& launch = call.launch;
    const u64 table = is_ours ? launch.inboxes : launch.arenas;
    const u64 arena = table ? load_plain<u64>(table + peer * 8) : launch.arena;
    const u32 fifo = (is_ours || arena == call.relay.outbox ? peer : launch.rank) * call.relay.fifos + slice;
    return {(const Fifo*)(arena + call.relay.heads + fifo * FIFO_HEAD_BYTES), arena + call.relay.slots + u64(fifo) * 2 * call.relay.slot_bytes};
  }

  // False if a share lies outside the input.
  DEVICE bool find_sent_shares() const {
    bool failed = false;
    for_each(0, call.launch.ranks, [&](u32 peer) {
      const u64 count = load_plain<u64>(call.sent_counts + peer * 8);
      u64 offset = call.sent_offsets ? load_plain<u64>(call.sent_offsets + peer * 8) : 0;
#pragma unroll 1
      for (u32 earlier = 0; !call.sent_offsets && earlier < peer; earlier++) {
        offset += counted_rows(call, load_plain<u64>(call.sent_counts + earlier * 8));
      }
      failed |= !check_share(call, peer, count, offset);
      share(peer).sent_address = call.launch.input + offset * call.row_bytes;
      share(peer).sent_bytes = count * call.row_bytes;
    });
    return !barrier_any(failed);
  }

  // False if the shares are not the expected ones, or do not fit.
  DEVICE bool place_received_shares() const {
    bool failed = false;
    for_each(0, call.launch.ranks, [&](u32 peer) {
      const u64 count = share(peer).received_bytes / call.row_bytes;
      u64 offset = 0;
      if (call.flags & UNEVEN_PLACED) {
        const u64 expected = load_plain<u64>(call.received_counts + peer * 8);
        offset = load_plain<u64>(call.received_offsets + peer * 8);
        if (count != expected) report(call.launch.watch, CAUSE_MESSAGE_SIZE, 0, peer, count, expected);
        failed |= count != expected;
      } else {
#pragma unroll 1
        for (u32 earlier = 0; earlier < peer; earlier++) offset += share(earlier).received_bytes;
        offset /= call.row_bytes;
        failed |= !accept_share(call, peer, count, offset, slice == 0);
      }
      share(peer).received_address = call.launch.output + offset * call.row_bytes;
    });
    return !barrier_any(failed);
  }

  // Every thread's `value` counts, and the caller's next barrier makes the result known.
  DEVICE void raise_passes(u64 value) const {
    if (!barrier_any(value > memory.passes)) return;
    memory.heard[thread_index()] = value;
    barrier();
#pragma unroll 1
    for (u32 k = 0; thread_index() == 0 && k < block_threads(); k++) memory.passes = greater(memory.passes, memory.heard[k]);
  }

  // Sets the bytes that each leg moves: its start, or the rest.
  DEVICE void measure_legs(RelayPass pass) const {
    for_each(0, call.relay.leg_count, [&](u32 index) {
      LegState& state = leg_state(index);
      const u64 whole = state.share_bytes, chunk = round_up((whole + call.relay.chunks - 1) / call.relay.chunks, sizeof(Line));
      const u64 begin = lesser(leg(index).first_chunk * chunk, whole), end = lesser(leg(index).end_chunk * chunk, whole);
      const u64 middle = lesser(begin + u64(call.relay.even_piece_bytes) * call.relay.slices, end);
      state.start = pass == STARTS ? begin : middle;
      state.bytes = pass == STARTS ? middle - begin : end - middle;
    });
    barrier();
  }

  DEVICE void count_passes() const {
    u64 most = 1;
    for_each(0, call.relay.bundle_count, [&](u32 index) {
      u64 bytes = 0;
#pragma unroll 1
      for (u32 seat = 0; seat < bundle(index).members; seat++) bytes += leg_state(member(bundle(index), seat)).bytes;
      // Rounding a piece up adds less than a grain.
      const u64 room = u64(call.relay.slot_bytes - RELAY_HEADER_BYTES - bundle(index).members * call.relay.grain) * call.relay.slices;
      most = greater(most, (bytes + room - 1) / room);
    });
    raise_passes(most);
    barrier();
  }

  // Gives each leg its piece, and its place in the messages.
  DEVICE void lay_out(RelayPass pass, u64 passes) const {
    const u64 pieces = passes * call.relay.slices;
    for_each(0, call.relay.leg_count, [&](u32 index) {
      leg_state(index).piece_bytes = round_up((leg_state(index).bytes + pieces - 1) / pieces, call.relay.grain);
    });
    barrier();
    for_each(0, call.relay.bundle_count, [&](u32 index) {
      u32 offset = RELAY_HEADER_BYTES;
#pragma unroll 1
      for (u32 seat = 0; seat < bundle(index).members; seat++) {
        const u32 number = member(bundle(index), seat);
        LegState& state = leg_state(number);
        (leg(number).from == index ? state.from_offset : state.to_offset) = offset;
        offset += state.piece_bytes;
      }
      bundle_state(index).bytes = pass == RESTS && offset == RELAY_HEADER_BYTES ? 0 : offset;
    });
    barrier();
  }

  // Waits until the stage's incoming messages are here, and its outgoing ones have slots.
  DEVICE bool open(const Stage& stage, RelayPass pass) const {
    const Watch& watch = call.launch.watch;
    bool failed = false;
    u64 passes = 0;
    for_each(stage.first_bundle, stage.incoming + stage.outgoing, [&](u32 index) {
      if (failed || (pass == RESTS && bundle_state(index).bytes == 0)) return;
      const u32 peer = bundle(index).peer;
      const bool is_incoming = index < stage.first_bundle + stage.incoming;
      const End ours = end(peer, true);
      const u64 number = load_relaxed(u64(is_incoming ? &ours.head->received : &ours.head->sent));
      const u64 slot = end(peer, is_incoming).slots + number % 2 * call.relay.slot_bytes;
      bundle_state(index).slot = slot;
      if (!is_incoming) {
        failed = number >= 2 && !await_progress(watch, u64(&ours.head->taken), number - 1, CAUSE_SEND_STALLED, 0, peer);
        return;
      }
      const u64 flag = u64(&ours.head->even_flag + number % 2);
      for (Timeout timeout; !failed && (load_acquire(flag) ^ (number + 1) << MESSAGE_SIZE_BITS) >> MESSAGE_SIZE_BITS;) {
        failed = timeout.exhausted(watch, CAUSE_RECEIVE_STALLED, 0, peer);
      }
      if (failed || pass == RESTS) return;
      const Line header = load_plain<Line>(slot);
      if (pass == STARTS) passes = greater(passes, header.low);
      // The lengths of another call must not be read. Block 0 reports the mismatch.
      failed = pass == LENGTHS && (header.low != watch.call || header.high != watch.program);
    });
    if (pass == STARTS) raise_passes(passes);
    return !barrier_any(failed);
  }

  // Frees the incoming messages' slots, and sends the outgoing ones.
  DEVICE void close(const Stage& stage, RelayPass pass) const {
    for_each(stage.first_bundle, stage.incoming + stage.outgoing, [&](u32 index) {
      const u64 bytes = pass == LENGTHS ? RELAY_HEADER_BYTES + 8 * bundle(index).members : bundle_state(index).bytes;
      if (bytes == 0) return;
      const bool is_incoming = index < stage.first_bundle + stage.incoming;
      const Fifo *ours = end(bundle(index).peer, true).head, *theirs = end(bundle(index).peer, false).head;
      const u64 counter = u64(is_incoming ? &ours->received : &ours->sent), number = load_relaxed(counter);
      store_relaxed(counter, number + 1);
      if (is_incoming) return store_relaxed(u64(&theirs->taken), number + 1);
      const Watch& watch = call.launch.watch;
      store_plain(bundle_state(index).slot, pass == LENGTHS ? Line{watch.call, watch.program} : Line{memory.passes, 0});
      store_release(u64(&theirs->even_flag + number % 2), (number + 1) << MESSAGE_SIZE_BITS | bytes);
    });
  }

  DEVICE void pass_lengths_on(const Stage& stage) const {
    for_each(stage.first_leg, stage.legs, [&](u32 index) {
      const Leg it = leg(index);
      const auto seat = [&](u32 bundle, u32 seat) { return bundle_state(bundle).slot + RELAY_HEADER_BYTES + 8 * seat; };
      const u64 bytes = it.from == NO_BUNDLE ? share(it.destination).sent_bytes : load_plain<u64>(seat(it.from, it.from_seat));
      leg_state(index).share_bytes = bytes;
      if (it.to != NO_BUNDLE) store_plain(seat(it.to, it.to_seat), bytes);
      else if (it.first_chunk == 0) share(it.source).received_bytes = bytes;
    });
  }

  // A warp takes a short piece alone, and the whole block shares a long one.
  DEVICE void pass_pieces_on(const Stage& stage, u64 piece) const {
    constexpr u32 LONG_BYTES = 8 << 10, WARP_BYTES = 4 * WARP_LANES * sizeof(Line);
    const u32 warps = block_threads() / WARP_LANES, warp = thread_index() / WARP_LANES;
    u32 next_warp = 0;
#pragma unroll 1
    for (u32 index = stage.first_leg; index < stage.first_leg + stage.legs; index++) {
      const LegState& state = leg_state(index);
      const u64 at = piece * state.piece_bytes;
      if (at >= state.bytes) continue;
      const u64 bytes = lesser(state.bytes - at, state.piece_bytes);
      const bool is_long = bytes >= greater(LONG_BYTES, warps * WARP_BYTES / 4);
      if (!is_long && next_warp++ % warps != warp) continue;
      const Leg& it = leg(index);
      const u64 from = it.from == NO_BUNDLE ? share(it.destination).sent_address + state.start + at : bundle_state(it.from).slot + state.from_offset;
      const u64 to = it.to == NO_BUNDLE ? share(it.source).received_address + state.start + at : bundle_state(it.to).slot + state.to_offset;
      copy_bytes(from, to, bytes, is_long ? whole_block() : own_warp(), cache_policy(false));
    }
  }

  // False if it gave up.
  DEVICE bool run() const {
    if (thread_index() == 0) memory.passes = 1;
    if (!find_sent_shares()) return false;
    // The lengths and the starts take a turn each.
#pragma unroll 1
    for (u64 turn = 0; turn < RESTS + memory.passes; turn++) {
      const RelayPass pass = RelayPass(lesser<u64>(turn, RESTS));
      if (turn == STARTS) {
        if (!place_received_shares()) return false;
        measure_legs(RESTS);
        count_passes();
      }
      if (turn == STARTS || turn == RESTS) {
        measure_legs(pass);
        lay_out(pass, pass == STARTS ? 1 : memory.passes);
      }
#pragma unroll 1
      for (u32 index = 0; index < call.relay.stage_count; index++) {
        const Stage& stage = record_at<Stage>(call.relay.stages, index);
        if (!open(stage, pass)) return false;
        jitter();
        if (pass == LENGTHS) pass_lengths_on(stage);
        else pass_pieces_on(stage, (turn - pass) * call.relay.slices + slice);
        barrier();
        close(stage, pass);
        barrier();
      }
    }
    return true;
  }
};

DEVICE void relay_shares(const UnevenLaunch& call, u32 slice) {
  BLOCK_SHARED(RelayMemory, memory);
  if (slice >= call.relay.slices || barrier_any(load_relaxed(call.launch.watch.counters))) return;
  if (!RelaySlice{call, slice, memory}.run() || !call.relay.outbox || thread_index() != 0) return;
  // The proxy cannot tell from the lengths when a call has ended. A rank has no FIFO to itself.
  const u64 ended = call.relay.outbox + call.relay.heads + (call.launch.rank * call.relay.fifos + slice) * FIFO_HEAD_BYTES;
  store_release(ended, load_relaxed(ended) + 1);
}
