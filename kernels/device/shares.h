// Finds where the *shares* of an uneven all-to-all lie in the user's buffers. A share is what one rank sends to one
// other. Its count and offset come from the host, or from device memory, so that an earlier kernel can compute them
// without a synchronisation. The host cannot check those in device memory, so they are checked here before any byte
// moves.

struct FlowArguments {
  FlowLaunch call;
  // For each peer, if the counts are on the host and there is no table of them.
  HostShare shares[MAX_INLINE_SHARES];
};
static_assert(sizeof(FlowArguments) <= 4096, "no driver takes more");

DEVICE bool has_host_counts(const FlowLaunch& call) { return call.sent_counts == 0; }

// Gives one field of a peer's `HostShare`.
DEVICE u64 host_share(const FlowArguments& arguments, u32 peer, u64 HostShare::* field) {
  const HostShare* const table = (const HostShare*)arguments.call.host_shares;
  return table ? load_plain<u64>(u64(&(table[peer].*field))) : arguments.shares[peer].*field;
}

// The bytes that the caller asks to send to `peer`, whether or not the input has that many.
DEVICE u64 sent_bytes(const FlowArguments& arguments, u32 peer) {
  const FlowLaunch& call = arguments.call;
  return has_host_counts(call) ? host_share(arguments, peer, &HostShare::sent_bytes)
                               : load_plain<u64>(call.sent_counts + peer * 8) * call.launch.chunk_bytes;
}

// The count for the rank with this lane's number, and its offset if the caller gives those.
struct LaneCounts {
  u64 count, offset;

  static DEVICE LaneCounts load(const FlowLaunch& call, u32 first_rank) {
    const u32 rank = first_rank + lane_index();
    if (has_host_counts(call) || rank >= call.launch.ranks) return {};
    return {load_plain<u64>(call.sent_counts + rank * 8),
            call.sent_offsets ? load_plain<u64>(call.sent_offsets + rank * 8) : 0};
  }
};

struct SentShare {
  u64 rows, address;
  // This lane's part of the rows that the rank sends to all.
  u64 lanes_rows;
};

// Finds the share for `destination`. All lanes call it, with the `counts` of the first WARP_LANES ranks. False if any
// rank's count is out of range, since that would shift the shares after it. Counts are read as unsigned, so a negative
// one is out of range too.
DEVICE bool find_sent_share(const FlowArguments& arguments, LaneCounts counts, u32 destination, SentShare& share) {
  const FlowLaunch& call = arguments.call;
  if (has_host_counts(call)) {
    share = {host_share(arguments, destination, &HostShare::sent_bytes),
             host_share(arguments, destination, &HostShare::sent_address), lane_index() == 0 ? call.input_rows : 0};
    return true;
  }
  u64 rows = 0, offset = 0, before = 0, all = 0;
  bool is_bad = false;
#pragma unroll 1
  for (u32 first = 0;; counts = LaneCounts::load(call, first)) {
    if (destination - first < WARP_LANES)
      rows = read_lane(counts.count, destination - first), offset = read_lane(counts.offset, destination - first);
    // A bad count is left out of the offsets, so that the error names that count and not a later share.
    is_bad |= counts.count > call.input_rows;
    const u64 counted = counts.count <= call.input_rows ? counts.count : 0;
    before += first + lane_index() < destination ? counted : 0;
    all += counted;
    if ((first += WARP_LANES) >= call.launch.ranks) break;
  }
  if (!call.sent_offsets) offset = warp_sum(before);
  share = {rows, call.launch.input + offset * call.launch.chunk_bytes, all};
  if (__builtin_expect(rows == 0 || (rows <= call.input_rows && offset <= call.input_rows - rows), 1))
    return !warp_any(is_bad);
  report(call.launch.watch, CAUSE_SHARE, 0, destination, rows, offset);
  return false;
}

// The share's address as its destination maps it, or zero if that cannot reach it.
DEVICE u64 offer_of(const FlowArguments& arguments, u32 destination, u64 address) {
  const Launch& launch = arguments.call.launch;
  if (has_host_counts(arguments.call)) return host_share(arguments, destination, &HostShare::offer);
  if (!(launch.flags & LAUNCH_OFFERS_BUFFERS)) return 0;
  return address + peer_offset(launch.input_peer_offsets, destination);
}

DEVICE u64 header_rows(u64 header) { return header & ((1ull << HEADER_ROW_BITS) - 1); }

// Waits for the leg's own `header`, unless the leg is the rank's copy to itself. Where the counts are on the
// device, it also adds up the rows of all earlier sources. For a whole warp. False if it gave up.
DEVICE bool await_received_rows(const FlowLaunch& call, const Leg& leg, Epoch epoch, u64& header, u64& rows_before) {
  const Launch& launch = call.launch;
  const u32 source = leg.part.source;
  u64 before = 0, word;
#pragma unroll 1
  for (u32 first = has_host_counts(call) ? source : 0;; first += WARP_LANES) {
    const u32 rank = first + lane_index();
    // Where the rank's count arrives, and who passes it on.
    Line arrival = {};
    word = 0;
    if (rank == source) arrival = {leg.incoming.header, leg.incoming.peer};
    else if (rank < source && rank == launch.rank)
      word = lesser(load_plain<u64>(call.sent_counts + rank * 8), call.input_rows);
    else if (rank < source) arrival = load_plain<Line>(call.count_headers + rank * sizeof(Line));
    if (warp_any(arrival.low &&
                 !await_word<false>(launch.watch, arrival.low + epoch.half(launch), epoch.round(), arrival.high, word)))
      return false;
    before += rank < source ? header_rows(word) : 0;
    if (source - first >= WARP_LANES) continue;
    if (leg.incoming.header) header = read_lane(word, source - first);
    rows_before = warp_sum(before);
    return true;
  }
}
