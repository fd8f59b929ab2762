// Carries shares along the routes of a schedule as packets, with no fence. wiring/src/uneven/pipes.rs has
// the argument that it cannot deadlock.
//
// Each rank notes its counts to all, and that reaches a relay no later than the data. A warp serves one
// pipe: it takes a packet from the input or from its ring, and puts it in the next rank's ring or in the
// output. The first packets of every pipe have their warps in advance, so a small call waits for nothing
// but its data. For the rest, each rank deals its warps to its pipes by their lengths.

// A rank that sends equal shares has about so many packets under way on each hop, and more would not
// stay in the cache.
constexpr u32 RING_PACKETS = 512;

struct PipeArguments {
  UnevenLaunch call;
  // For each peer, if the counts are on the host.
  ShareState shares[MAX_PACKET_RANKS];
};

// What a warp does after the first packets: every `step`th of a pipe's, from `number` on.
struct Duty {
  u32 pipe, number, step;
};

struct PipeMemory {
  // For each pipe: its packets after the first ones, and then the warps that those get.
  u32 shares[MAX_PIPES];
  Duty duties[MAX_THREADS / WARP_LANES];
};

DEVICE Pipe load_pipe(const Pipes& pipes, u32 index) {
  struct { u64 of[sizeof(Pipe) / 8]; } words;
#pragma unroll
  for (u32 k = 0; k < sizeof(Pipe) / 8; k++) words.of[k] = load_plain<u64>(pipes.table + index * u32(sizeof(Pipe)) + 8 * k);
  return bit_cast<Pipe>(words);
}

// What this rank sends to the one with this lane's number.
struct SentShare {
  u64 count, offset;

  static DEVICE SentShare of_host(const PipeArguments& arguments) {
    if (!(arguments.call.flags & UNEVEN_PLACED) || lane_index() >= arguments.call.launch.ranks) return {};
    return {arguments.shares[lane_index()].sent_bytes, arguments.shares[lane_index()].sent_address};
  }
  DEVICE void load(const UnevenLaunch& call) {
    if (call.flags & UNEVEN_PLACED || lane_index() >= call.launch.ranks) return;
    count = load_plain<u64>(call.sent_counts + lane_index() * 8);
    if (call.sent_offsets) offset = load_plain<u64>(call.sent_offsets + lane_index() * 8);
  }
};

// The bytes of its pair's share that a pipe carries.
struct Part {
  u64 begin, bytes;

  static DEVICE Part of(const UnevenLaunch& call, const Pipe& pipe, u64 count) {
    const u64 whole = count * call.row_bytes;
    if (__builtin_expect(call.pipes.chunks == 1, 1)) return {0, whole};
    const u64 chunk = round_up((whole + call.pipes.chunks - 1) / call.pipes.chunks, sizeof(Line));
    const u64 begin = lesser(pipe.first_chunk * chunk, whole);
    return {begin, lesser(pipe.end_chunk * chunk, whole) - begin};
  }
};

// Gives the rows of the pipe's share and, if it ends here, their place. One warp `tells` that to the
// caller. False if it gave up, or the share has no place.
template <bool IS_LAST> DEVICE bool hear_share(const PipeArguments& arguments, const Post& post, const Pipe& pipe, bool tells, u64& count, u64& offset) {
  const UnevenLaunch& call = arguments.call;
  const bool is_placed = call.flags & UNEVEN_PLACED, is_before = IS_LAST && !is_placed && lane_index() < pipe.source;
  u64 note = 0;
  if (warp_any((is_before || lane_index() == pipe.source) && !post.await_note<false>(lane_index(), pipe.destination, note))) return false;
  count = read_lane(note, pipe.source);
  if (!IS_LAST) return true;
  if (is_placed) {
    const ShareState& share = arguments.shares[pipe.source];
    offset = share.received_address;
    if (count == share.received_bytes) return true;
    if (warp_hears_all(call.launch, post.epoch)) report(call.launch.watch, CAUSE_MESSAGE_SIZE, 0, pipe.source, count, share.received_bytes);
    return false;
  }
  offset = warp_sum(is_before ? note : 0);
  if (__builtin_expect(!fits_output(call, count, offset), 0) && !warp_hears_all(call.launch, post.epoch)) return false;
  return accept_share(call, pipe.source, count, offset, tells && lane_index() == 0);
}

// A share has as much of RING_PACKETS as it has of all that its source sends. Zero if it gave up.
DEVICE u32 ring_packets(const UnevenLaunch& call, const Post& post, const Pipe& pipe) {
  u64 note = 0;
  if (warp_any(lane_index() < call.launch.ranks && !post.await_note<false>(pipe.source, lane_index(), note))) return 0;
  const u64 count = read_lane(note, pipe.destination), total = warp_sum(note);
  u32 ring = call.pipes.most_ring;
#pragma unroll 1
  while (ring > call.pipes.least_ring && count * RING_PACKETS <= total * (ring / 2)) ring /= 2;
  return ring;
}

// A credit is the flag of the packet that has left the ring. False if it gave up.
DEVICE bool await_credit(const Watch& watch, u32 peer, u64 line, Line flag) {
  for (Timeout timeout; warp_any(!is_flag(load_line(line), flag));) {
    if (timeout.look_is_due() && warp_any(timeout.look(watch, CAUSE_SEND_STALLED, 0, peer))) return false;
  }
  return true;
}

// Moves the duty's packets, or only one if that is among the pipe's FIRST. False if it gave up.
template <bool FIRST, bool IS_SOURCE, bool IS_LAST>
DEVICE bool run_pipe(const PipeArguments& arguments, const Post& post, const Pipe& pipe, SentShare sent, Duty duty) {
  const UnevenLaunch& call = arguments.call;
  const Launch& launch = call.launch;
  const auto half_of = [&](u32 peer) { return read_lane(post.threads_arena, peer) + post.epoch.half(launch); };
  const u64 half = launch.arena + post.epoch.half(launch);
  u64 count = 0, from = half + pipe.arrivals, to = IS_LAST ? 0 : half_of(pipe.next) + pipe.departures;
  if (IS_SOURCE) {
    count = read_lane(sent.count, pipe.destination);
    const bool is_given = call.sent_offsets || call.flags & UNEVEN_PLACED;
    const u64 offset = is_given ? read_lane(sent.offset, pipe.destination) : warp_sum(lane_index() < pipe.destination ? counted_rows(call, sent.count) : 0);
    if (!check_share(call, pipe.destination, count, offset)) return false;
    from = launch.input + offset * call.row_bytes;
  }
  if (!IS_SOURCE || IS_LAST) {
    u64 heard, offset = 0;
    if (!hear_share<IS_LAST>(arguments, post, pipe, FIRST && duty.number == 0 && pipe.first_chunk == 0, heard, offset)) return false;
    // A peer in another call may have overwritten the note, which must not lead outside the input.
    if (IS_SOURCE && heard != count) return false;
    count = heard;
    if (IS_LAST) to = launch.output + offset * call.row_bytes;
  }
  const Part part = Part::of(call, pipe, count);
  const u32 ring = FIRST || (IS_SOURCE && IS_LAST) || part.bytes <= call.pipes.least_ring * PACKET_BYTES ? call.pipes.least_ring : ring_packets(call, post, pipe);
  if (!FIRST && ring == 0) return false;
  from += IS_SOURCE ? part.begin : 0;
  to += IS_LAST ? part.begin : 0;
  const u64 returns = IS_SOURCE ? 0 : half_of(pipe.previous) + pipe.returns, round = post.epoch.round();
  const CachePolicy policy = cache_policy(launch.flags & LAUNCH_STREAMS);
  const auto credit_place = [&](u32 number) { return ((number & (ring - 1)) + 1) * CREDIT_BYTES - u32(sizeof(Line)); };
#pragma unroll 1
  for (u32 number = duty.number; u64(number) * PACKET_BYTES < part.bytes; number += duty.step) {
    if (!FIRST && !IS_LAST && number >= ring && !await_credit(launch.watch, pipe.next, half + pipe.credits + credit_place(number), {number - ring, round})) return false;
    jitter();
    const u64 at = u64(number) * PACKET_BYTES;
    const u32 slot = (FIRST ? number : number & (ring - 1)) * PACKET_ROOM;
    Packet packet = {u32(lesser<u64>(part.bytes - at, PACKET_BYTES))};
    if (IS_SOURCE) packet.load(from + at, policy);
    else if (!packet.receive<!FIRST>(launch.watch, pipe.previous, from + slot, {number, round})) return false;
    if (IS_LAST) packet.store(to + at, policy);
    else packet.send(to + slot, {number, round});
    if (!IS_SOURCE && part.bytes - at > ring * PACKET_BYTES && lane_index() == 0) store_line(returns + credit_place(number), {number, round});
    if (FIRST) break;
  }
  return true;
}

// Each kind of pipe has its own code, since one loop for all would need more registers than there are.
template <bool FIRST> DEVICE bool serve_pipe(const PipeArguments& arguments, const Post& post, const Pipe& pipe, SentShare sent, Duty duty) {
  const bool is_last = pipe.next == NO_RANK;
  if (pipe.previous == NO_RANK) return is_last ? run_pipe<FIRST, true, true>(arguments, post, pipe, sent, duty) : run_pipe<FIRST, true, false>(arguments, post, pipe, sent, duty);
  return is_last ? run_pipe<FIRST, false, true>(arguments, post, pipe, sent, duty) : run_pipe<FIRST, false, false>(arguments, post, pipe, sent, duty);
}

// Gives each of the block's warps its duty. All blocks find the same numbers of warps for each pipe.
DEVICE void deal_warps(const Pipes& pipes, Workers workers, u32 packets, PipeMemory& memory) {
  // Rounding up gives each pipe less than one warp too many.
  const u32 packets_each = packets / (workers.warps() - pipes.count) + 1;
#pragma unroll 1
  for (u32 index = lane_index(); index < pipes.count; index += WARP_LANES) memory.shares[index] = (memory.shares[index] + packets_each - 1) / packets_each;
  warp_converge();
  if (lane_index() >= block_warps()) return;
  u32 index = 0, warp = lane_index() * workers.workers + workers.worker;
#pragma unroll 1
  while (index < pipes.count && warp >= memory.shares[index]) warp -= memory.shares[index++];
  memory.duties[lane_index()] = {index, pipes.first_packets + warp, index < pipes.count ? memory.shares[index] : 0};
}

// For a block's last warp, whose lanes have the first pipes. Notes this rank's counts to the block's
// peers, and deals the warps if any pipe has more than its first packets. `failed` is set if it gave up.
DEVICE bool has_long_pipes(const UnevenLaunch& call, const Post& post, Pipe pipe, u64 count, PipeMemory& memory, bool& failed) {
  // A rank that has failed stays silent. A bad count is reported by the pipe that would send it.
  failed = warp_any(load_relaxed(call.launch.watch.counters) || count > call.input_rows);
  if (failed) return false;
  jitter();
  post.each_own_peer([&](u32, u64 arena) {
    if (lane_index() < call.launch.ranks) post.note(arena, lane_index(), count);
  });
  u32 rest = 0;
#pragma unroll 1
  for (u32 index = lane_index(); index < call.pipes.count && !failed; index += WARP_LANES) {
    if (index >= WARP_LANES) pipe = load_pipe(call.pipes, index);
    failed = !post.await_note<false>(pipe.source, pipe.destination, count);
    const u32 packets = (Part::of(call, pipe, count).bytes + PACKET_BYTES - 1) / PACKET_BYTES;
    rest += memory.shares[index] = packets - lesser(packets, call.pipes.first_packets);
  }
  if ((rest = warp_sum(rest)) == 0) return false;
  deal_warps(call.pipes, {Post::worker(), Post::workers()}, rest, memory);
  return true;
}

DEVICE void pipe_shares(const PipeArguments& arguments) {
  BLOCK_SHARED(PipeMemory, memory);
  const UnevenLaunch& call = arguments.call;
  if (block_index() == 0) return greet<true>(call.launch);
  const Pipes& pipes = call.pipes;
  const bool is_last_warp = warp_index() == block_warps() - 1;
  const u32 warp = Workers{Post::worker(), Post::workers()}.whole_warp(), first = divide(warp, pipes.by_count);
  const Pipe pipe = load_pipe(pipes, warp - first * pipes.count), lanes_pipe = load_pipe(pipes, lesser(lane_index(), pipes.count - 1));
  SentShare sent = SentShare::of_host(arguments);
  const Post post = Post::open(call.launch, lane_index());
  sent.load(call);
  bool failed = false, is_long = false;
  if (is_last_warp) is_long = has_long_pipes(call, post, lanes_pipe, sent.count, memory, failed);
  else if (first < pipes.first_packets) failed = !serve_pipe<true>(arguments, post, pipe, sent, {0, first, 0});
  const bool goes_on = barrier_any(is_long);
  post.keep_time();
  if (!goes_on || barrier_any(failed)) return;
  const Duty duty = memory.duties[warp_index()];
  if (duty.step != 0) serve_pipe<false>(arguments, post, load_pipe(pipes, duty.pipe), sent, duty);
}
