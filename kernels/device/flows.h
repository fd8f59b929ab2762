// The uneven all-to-all, like MPI_Alltoallv: it carries shares of any length along the routes of a schedule.
// wiring/src/flows/table.rs has the argument that it cannot deadlock, and executor/src/cpu/flows.rs does the same on
// the CPU.
//
// A *flow* is the part of a share that takes one route, and a *leg* is this rank's part in one flow: it takes pieces
// from the input or a ring (ring.h), and puts them in the next rank's ring or the output. A share's count travels ahead
// of it, in the rings' headers. A long share of one hop is read from the sender's buffer instead (window.h), if the
// sender offers that. Dispatch and combine may ask that most of such a share stay there, for their next launch to read.
//
// Lengths may be known only on the device, so warps are dealt in two phases. The first pieces of every leg have their
// warps in advance, so that a small call waits for nothing but its data. Two warps of each block have no such piece.
// One, the *listener*, checks the peers' handshake headers meanwhile. The other, the *scheduler*, learns all lengths,
// and deals the warps to the legs in proportion to the bytes that remain.
//
// The kernel is compiled twice. `ONE_HOP` is for the usual call within an NVLink host: each share goes whole through
// one LL128 ring or a window, every leg has its own warps, and no bytes are unmoved. Without the code for all else, a
// small call takes about half a microsecond less.

// About this many of a rank's packets are in flight on each hop, over all its shares. More would not stay in the cache.
constexpr u32 PACKETS_IN_FLIGHT = 512;

// What a warp does for a leg. If `team` is zero, it moves the first piece with the number `member`. Otherwise it is
// that member of `team` warps, which share the pieces after the first ones.
struct Duty {
  u16 leg, member, team;
};
enum Agreement { UNKNOWN, AGREED, FAILED };

struct FlowMemory {
  // The leg that each warp serves.
  alignas(16) Leg legs[MAX_THREADS / WARP_LANES];
  // Each warp's share of the rest.
  Duty duties[MAX_THREADS / WARP_LANES];
  // The listener sets it, and the other warps poll it.
  volatile u32 agreement;
  // The epoch is kept here because the code of the legs has no register left for it.
  Epoch epoch;
  // For each leg: its kibibytes after the first pieces, and then the warps that those get.
  u32 weights[MAX_DEALT_LEGS];
  // For each rank of this host that reads this one's input: where it says that it is done, and its rank.
  u64 done_words[MAX_DIRECT_RANKS];
  u16 readers[MAX_DIRECT_RANKS];
};

// Until all peers are known to be in this call, what they have sent means nothing. It must then not be passed
// on, followed to a buffer, or reported as a fault.
DEVICE bool await_agreement(const FlowMemory& memory) {
  while (memory.agreement == UNKNOWN) poll_again();
  return memory.agreement == AGREED;
}

// The bytes of its pair's share that a flow carries.
struct ByteRange {
  u64 begin, bytes;

  template <bool ONE_HOP> static DEVICE ByteRange of(const FlowLaunch& call, const FlowPart& part, u64 rows) {
    const u64 whole = rows * call.launch.chunk_bytes;
    if (ONE_HOP || call.chunks == 1) return {0, whole};
    const u64 chunk = round_up((whole + call.chunks - 1) / call.chunks, sizeof(Line));
    const u64 begin = lesser(part.first_chunk * chunk, whole);
    return {begin, lesser(part.end_chunk * chunk, whole) - begin};
  }
};

// Whether an offer, which may be zero, follows the count in the header.
DEVICE bool has_offer(const FlowLaunch& call, const FlowPart& part, u64 bytes) {
  return part.flags & LEG_HAS_WINDOW && bytes > call.longest_staged;
}
template <bool ONE_HOP> DEVICE u64 unmoved_bytes(const FlowLaunch& call, const FlowPart& part) {
  return !ONE_HOP && part.flags & LEG_IS_IN_REACH ? call.unmoved_bytes : 0;
}
DEVICE bool is_read_at_once(const FlowLaunch& call, u64 bytes) {
  return bytes <= call.first_pieces * READ_AT_ONCE_BYTES;
}

// The base-2 logarithm of the most slots that a share may use in each ring. A share that is a tenth of what its source
// sends gets about a tenth of PACKETS_IN_FLIGHT.
DEVICE u64 choose_slots(const FlowLaunch& call, const FlowPart& part, const SentShare& share) {
  u32 log2 = floor_log2(MAX_RING_WORDS);
  if (!(part.flags & LEG_IS_ALL_LL128) || share.rows * call.launch.chunk_bytes <= MAX_FIRST_PIECES * PACKET_BYTES)
    return log2;
  const u64 all = warp_sum(share.lanes_rows);
#pragma unroll 1
  while (1u << log2 > MAX_FIRST_PIECES && share.rows * PACKETS_IN_FLIGHT <= all << (log2 - 1)) log2--;
  return log2;
}

// Waits for the `header` of a share that ends here, and gives its address in the output. With `tells`, it also writes
// the count and the offset to the user's arrays. False if it gave up, or if the share does not fit or has an unexpected
// size.
DEVICE bool place_share(const FlowArguments& arguments, const FlowMemory& memory, const Leg& leg, Epoch epoch,
                        bool tells, u64& header, u64& address) {
  const FlowLaunch& call = arguments.call;
  const u32 source = leg.part.source;
  u64 offset;
  if (!await_received_rows(call, leg, epoch, header, offset)) return false;
  const u64 rows = header_rows(header);
  if (has_host_counts(call)) {
    address = host_share(arguments, source, &HostShare::received_address);
    const u64 expected = host_share(arguments, source, &HostShare::received_bytes);
    if (rows != expected && await_agreement(memory))
      report(call.launch.watch, CAUSE_MESSAGE_SIZE, 0, source, rows, expected);
    return rows == expected;
  }
  address = call.launch.output + offset * call.launch.chunk_bytes;
  if (tells && lane_index() == 0) {
    store_plain(call.received_counts + source * 8, rows);
    if (call.received_offsets) store_plain(call.received_offsets + source * 8, offset);
    if (call.received_addresses) store_plain(call.received_addresses + source * 8, address);
  }
  if (__builtin_expect(offset + rows <= call.capacity, 1)) return true;
  if (offset <= call.capacity && await_agreement(memory))
    report(call.launch.watch, CAUSE_CAPACITY, call.launch.rank, source, rows, offset);
  return false;
}

// Copies what follows the unmoved bytes of each row. That is only a few lines, so each lane takes a row of its own.
DEVICE void copy_row_ends(const FlowLaunch& call, u64 from, u64 to, u64 rows, u32 reader, u32 readers) {
  const u64 row_bytes = call.launch.chunk_bytes;
#pragma unroll 1
  for (u64 row = reader * WARP_LANES + lane_index(); row < rows; row += readers * WARP_LANES) {
    const u64 start = row * row_bytes + call.unmoved_bytes;
    copy_lines<4>(to + start, row_bytes - call.unmoved_bytes, Team{0, 1}, cache_policy(false),
                  [&](u64 at) { return load_plain<Line>(from + start + at); });
  }
}

// Copies a share straight from its source's input. The warps of the first pieces copy a short one, and the team of the
// second phase copies all of a long one.
template <bool ONE_HOP>
DEVICE void read_window(const FlowLaunch& call, const Leg& leg, Epoch epoch, Duty duty, u64 from, u64 to, u64 rows,
                        u64 bytes) {
  const bool is_first = duty.team == 0;
  const u64 unmoved = unmoved_bytes<ONE_HOP>(call, leg.part);
  if (is_first != is_read_at_once(call, bytes - rows * unmoved)) return;
  const u32 readers = is_first ? call.first_pieces : duty.team;
  jitter();
  if (unmoved == 0) copy_pieces(from, to, bytes, duty.member, readers, call.launch.flags & LAUNCH_STREAMS);
  else if (!call.received_addresses) copy_row_ends(call, from, to, rows, duty.member, readers);
  else if (duty.member == 0 && lane_index() == 0) store_plain(call.received_addresses + leg.part.source * 8, from);
  if (!leg.incoming.header) return;
  warp_converge();
  if (lane_index() != 0) return;
  say_done<false>(leg.incoming.credits + epoch.half(call.launch), duty.member, readers, epoch.round());
  if (duty.member == 0) tell_mechanism(call.launch, RAN_WINDOW);
}

// Copies a header that arrives in host memory to the same offset of the arena, where the leg says that it is. Many
// warps wait for each header, and only one may poll host memory. False if it gave up.
DEVICE bool fetch_header(const Launch& launch, const RingEnd& ring, Epoch epoch) {
  const u64 copy = ring.header + epoch.half(launch);
  u64 header;
  if (warp_any(!await_word<false>(launch.watch, copy - launch.arena + launch.inbox, epoch.round(), ring.peer, header)))
    return false;
  if (lane_index() == 0) post_word(copy, header, epoch.round());
  return true;
}

// False if it gave up.
template <bool ONE_HOP, bool IS_SOURCE, bool IS_LAST>
DEVICE bool serve_leg(const FlowArguments& arguments, const FlowMemory& memory, const Leg& leg, Epoch epoch,
                      LaneCounts counts, Duty duty) {
  const FlowLaunch& call = arguments.call;
  const Launch& launch = call.launch;
  const bool leads = duty.team == 0 && duty.member == 0;
  u64 header = 0, from = 0, to = 0;
  if (!ONE_HOP && !IS_SOURCE && leads && leg.part.flags & LEG_USES_INBOX && !fetch_header(launch, leg.incoming, epoch))
    return false;
  if (IS_SOURCE) {
    SentShare share;
    if (!find_sent_share(arguments, counts, leg.part.destination, share)) return false;
    header = share.rows | (IS_LAST ? 0 : choose_slots(call, leg.part, share) << HEADER_ROW_BITS);
    from = share.address;
  }
  if (IS_LAST && !place_share(arguments, memory, leg, epoch, leads && leg.part.first_chunk == 0, header, to))
    return false;
  if (!IS_SOURCE && !IS_LAST) {
    const bool has_header = await_word<false>(launch.watch, leg.incoming.header + epoch.half(launch), epoch.round(),
                                              leg.incoming.peer, header);
    if (warp_any(!has_header || !await_agreement(memory))) return false;
  }
  if (!IS_LAST && leads && lane_index() == 0)
    post_word(leg.outgoing.header + epoch.half(launch), header, epoch.round());

  const ByteRange range = ByteRange::of<ONE_HOP>(call, leg.part, header_rows(header));
  if (IS_SOURCE && !IS_LAST && has_offer(call, leg.part, range.bytes)) {
    const u64 offer = offer_of(arguments, leg.part.destination, from);
    if (leads && lane_index() == 0)
      post_offer(leg.outgoing.header + epoch.half(launch) + sizeof(Line), offer, epoch.round());
    if (offer) return true;
  }
  if (IS_LAST && !IS_SOURCE && has_offer(call, leg.part, range.bytes)) {
    const bool has_word = await_word<true>(launch.watch, leg.incoming.header + epoch.half(launch) + sizeof(Line),
                                           epoch.round(), leg.incoming.peer, from);
    if (warp_any(!has_word || !await_agreement(memory))) return false;
  }
  if (IS_LAST && (IS_SOURCE || from)) {
    read_window<ONE_HOP>(call, leg, epoch, duty, from + range.begin, to + range.begin, header_rows(header),
                         range.bytes);
    return true;
  }
  const Flow flow = {(IS_SOURCE ? from : to) + range.begin,
                     range.bytes,
                     epoch.round(),
                     u32(epoch.half(launch)),
                     ONE_HOP ? 0 : Flow::growth_of(leg.part.pieces, range.bytes),
                     1u << (u32(header >> HEADER_ROW_BITS) & 15),
                     ONE_HOP};
  if (duty.team) {
    if (!IS_SOURCE) duty.team = flow.useful_warps(leg.incoming, duty.team);
    if (!IS_LAST) duty.team = flow.useful_warps(leg.outgoing, duty.team);
    if (duty.member >= duty.team) return true;
  }
  const u32 number = duty.member + (duty.team ? call.first_pieces : 0);
  return move_pieces<!IS_SOURCE, !IS_LAST>(launch.watch, leg.incoming, leg.outgoing, leg.part.pieces, flow, number,
                                           duty.team, launch.flags & LAUNCH_STREAMS);
}

// Each kind of leg has its own code, since one loop for all would need more registers than there are.
template <bool ONE_HOP>
DEVICE bool serve_duty(const FlowArguments& arguments, const FlowMemory& memory, Epoch epoch, LaneCounts counts,
                       Duty duty) {
  const Leg& leg = memory.legs[warp_index()];
  const bool is_last = !leg.outgoing.header;
  if (!leg.incoming.header)
    return is_last ? serve_leg<ONE_HOP, true, true>(arguments, memory, leg, epoch, counts, duty)
                   : serve_leg<ONE_HOP, true, false>(arguments, memory, leg, epoch, counts, duty);
  return ONE_HOP || is_last ? serve_leg<ONE_HOP, false, true>(arguments, memory, leg, epoch, counts, duty)
                            : serve_leg<ONE_HOP, false, false>(arguments, memory, leg, epoch, counts, duty);
}

// Whether the legs are too many to get warps of their own, and are served in turn, in their `leg_order`.
template <bool ONE_HOP> DEVICE bool takes_turns(const FlowLaunch& call) { return !ONE_HOP && call.leg_order; }

DEVICE const Leg* leg_at(const FlowLaunch& call, u32 index) { return (const Leg*)call.legs + index; }

// Loads a record of a table that the host has written.
template <class Record> DEVICE Record load_record(const Record* at) {
  struct {
    u64 of[sizeof(Record) / 8];
  } words;
#pragma unroll
  for (u32 k = 0; k < sizeof(Record) / 8; k++) words.of[k] = load_plain<u64>(u64(at) + 8 * k);
  return bit_cast<Record>(words);
}

// The start of a leg's record, which is all that the scheduler needs.
struct LegOutline {
  FlowPart part;
  u64 header;

  static DEVICE LegOutline load(const FlowLaunch& call, u32 index) {
    return load_record((const LegOutline*)leg_at(call, lesser(index, call.leg_count - 1)));
  }
};

// The bytes of a leg that its first pieces leave. `reads_ours` is set if a peer will read the leg's share from
// this rank's input, and `failed` if it gave up.
template <bool ONE_HOP>
DEVICE u64 measure_rest(const FlowArguments& arguments, Epoch epoch, const LegOutline& leg, bool& reads_ours,
                        bool& failed) {
  const FlowLaunch& call = arguments.call;
  const Launch& launch = call.launch;
  const FlowPart& part = leg.part;
  const auto header_word = [&](u32 index) {
    u64 word = 0;
    failed |= !await_word<false>(launch.watch, leg.header + epoch.half(launch) + index * sizeof(Line), epoch.round(),
                                 part.previous, word);
    return word;
  };
  // Lengths do not matter to legs that take turns.
  if (leg.header && takes_turns<ONE_HOP>(call)) return 0;
  const u64 rows = leg.header ? header_rows(header_word(0))
                   : has_host_counts(call)
                       ? host_share(arguments, part.destination, &HostShare::sent_bytes)
                       : lesser(load_plain<u64>(call.sent_counts + part.destination * 8), call.input_rows);
  const u64 bytes = ByteRange::of<ONE_HOP>(call, part, rows).bytes;
  const bool may_be_offered = !failed && has_offer(call, part, bytes);
  reads_ours = may_be_offered && !leg.header && offer_of(arguments, part.destination, launch.input);
  if (reads_ours) return 0;
  if (part.flags & LEG_IS_COPY || (may_be_offered && leg.header && header_word(1))) {
    const u64 moved = bytes - rows * unmoved_bytes<ONE_HOP>(call, part);
    return is_read_at_once(call, moved) ? 0 : moved;
  }
  const u32 growth = ONE_HOP ? 0 : Flow::growth_of(part.pieces, bytes);
  return bytes - lesser(bytes, u64(call.first_pieces) * (part.pieces.bytes << growth));
}

// Lane k works out the duty of the block's warp k. All blocks compute the same teams, and so need not communicate.
DEVICE Duty deal_warps(const FlowLaunch& call, u32 weight, u32 busy_legs, FlowMemory& memory) {
  const Workers workers = Workers::of(call.launch);
  // Rounding up gives each leg less than one warp too many.
  const u32 weight_each = weight / (workers.warps() - busy_legs) + 1;
#pragma unroll 1
  for (u32 index = lane_index(); index < call.leg_count; index += WARP_LANES) {
    memory.weights[index] = lesser((memory.weights[index] + weight_each - 1) / weight_each, call.ring_words);
  }
  warp_converge();
  u32 index = 0, member = lane_index() * workers.count + workers.index;
#pragma unroll 1
  while (index < call.leg_count && member >= memory.weights[index]) member -= memory.weights[index++];
  return {u16(index), u16(member), u16(index < call.leg_count ? memory.weights[index] : 0)};
}

// The scheduler warp's work. Each lane comes with the outline of the leg that has its number. True if anything is left
// to move or to wait for after the first pieces.
template <bool ONE_HOP>
DEVICE bool schedule(const FlowArguments& arguments, Epoch epoch, LegOutline leg, FlowMemory& memory) {
  const FlowLaunch& call = arguments.call;
  bool failed = false, is_read = false;
  u32 weight = 0, busy_legs = 0;
#pragma unroll 1
  for (u32 index = lane_index(); index < call.leg_count && !failed; index += WARP_LANES) {
    if (index >= WARP_LANES) leg = LegOutline::load(call, index);
    bool reads_ours = false;
    // The limit keeps the sum within 32 bits.
    const u32 kibibytes =
        lesser<u64>((measure_rest<ONE_HOP>(arguments, epoch, leg, reads_ours, failed) + 1023) >> 10, 1 << 22);
    if (reads_ours) {
      const u32 reader = load_plain<u64>(u64(&leg_at(call, index)->reader));
      memory.done_words[reader] = load_plain<u64>(u64(&leg_at(call, index)->outgoing.credits));
      memory.readers[reader] = leg.part.destination;
    }
    if (!takes_turns<ONE_HOP>(call)) memory.weights[index] = kibibytes;
    weight += kibibytes, busy_legs += kibibytes != 0, is_read |= reads_ours;
  }
  if (!warp_any(weight | is_read | takes_turns<ONE_HOP>(call)) || warp_any(failed)) return false;
  const Duty duty =
      takes_turns<ONE_HOP>(call) ? Duty{} : deal_warps(call, warp_sum(weight), warp_sum(busy_legs), memory);
  if (lane_index() < block_warps()) memory.duties[lane_index()] = duty;
  return true;
}

// Copies a leg to this warp's place in the block's memory.
DEVICE void fetch_leg(const FlowLaunch& call, FlowMemory& memory, u32 index) {
  Line* const lines = (Line*)&memory.legs[warp_index()];
  warp_converge();
  if (lane_index() < sizeof(Leg) / sizeof(Line))
    lines[lane_index()] = load_plain<Line>(u64(leg_at(call, index)) + lane_index() * sizeof(Line));
  warp_converge();
}

// The second phase: moves what the first pieces have left.
template <bool ONE_HOP> DEVICE void serve_rest(const FlowArguments& arguments, FlowMemory& memory) {
  const FlowLaunch& call = arguments.call;
  const Workers workers = Workers::of(call.launch);
  // If legs take turns, the warps first take those first pieces for which no warp was left, and then whole legs.
  u32 first = workers.whole_warp() + workers.warps() - DUTYLESS_WARPS * workers.count, turn = workers.whole_warp();
#pragma unroll 1
  for (;;) {
    Duty duty = memory.duties[warp_index()];
    u32 index = duty.leg;
    if (takes_turns<ONE_HOP>(call) && first < call.leg_count) index = first, first += workers.warps();
    else if (takes_turns<ONE_HOP>(call) && turn < call.leg_count)
      index = load_plain<u32>(call.leg_order + 4 * turn), duty.team = 1, turn += workers.warps();
    else if (duty.team == 0) return;
    fetch_leg(call, memory, index);
    if (!serve_duty<ONE_HOP>(arguments, memory, memory.epoch, LaneCounts::load(call, 0), duty) ||
        !takes_turns<ONE_HOP>(call))
      return;
  }
}

template <bool ONE_HOP> DEVICE void move_flows(const FlowArguments& arguments) {
  BLOCK_SHARED(FlowMemory, memory);
  const FlowLaunch& call = arguments.call;
  const Launch& launch = call.launch;
  if (shakes_hands(launch)) return shake_hands<true>(launch);
  const Workers workers = Workers::of(call.launch);
  const u32 from_last = block_warps() - 1 - warp_index(), piece = divide(workers.whole_warp(), call.by_leg_count);
  const bool has_piece = from_last >= DUTYLESS_WARPS && piece < call.first_pieces;
  // The tables never change, so they are read while the previous launch ends.
  const LegOutline outline = from_last == 0 ? LegOutline::load(call, lane_index()) : LegOutline{};
  if (has_piece) fetch_leg(call, memory, workers.whole_warp() - piece * call.leg_count);
  if (thread_index() < MAX_DIRECT_RANKS) memory.done_words[thread_index()] = 0;
  if (thread_index() == 0) memory.agreement = UNKNOWN;
  barrier();

  await_earlier_launches();
  const Epoch epoch = Epoch::load(launch);
  const LaneCounts counts = LaneCounts::load(call, 0);
  const Credits credits = Credits::load(launch);
  const auto tallied = TalliedCall::of_worker(launch);
  if (launch.flags & LAUNCH_ADMITS_NEXT) admit_next_launch();
  bool is_well = credits.await(launch), has_rest = false;
  memory.epoch = epoch;
  if (has_piece) is_well = is_well && serve_duty<ONE_HOP>(arguments, memory, epoch, counts, {0, u16(piece), 0});
  else if (from_last == 0) has_rest = is_well && schedule<ONE_HOP>(arguments, epoch, outline, memory);
  else if (from_last == 1)
    memory.agreement = is_well && !warp_any(!hear_all<true>(launch, epoch, own_warp())) ? AGREED : FAILED;
  has_rest = barrier_any(has_rest);
  memory.epoch.advance(launch);
  tallied.count();
  if (RECORD && workers.index == 0)
    tallied.keep_shares(launch.ranks, [&](u32 peer) { return sent_bytes(arguments, peer); });
  if (!has_rest) return tallied.end();

  if (is_well) serve_rest<ONE_HOP>(arguments, memory);
#pragma unroll 1
  for (u32 reader = workers.index; reader < lesser(launch.ranks, MAX_DIRECT_RANKS); reader += workers.count) {
    if (memory.done_words[reader])
      await_done<false>(launch.watch, memory.done_words[reader] + memory.epoch.half(launch), call.ring_words,
                        memory.epoch.round(), memory.readers[reader], whole_block());
  }
  tallied.end();
}
