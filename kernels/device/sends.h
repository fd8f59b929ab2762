// The kernel for a group of ncclSend and ncclRecv calls. No schedule knows their pattern in advance, so they do not go
// through the interpreter. executor/src/cpu/sends.rs does the same on the CPU.
//
// A message goes through a ring that the pair of ranks has to itself (ring.h), or the receiver reads it from the
// sender's buffer (window.h). Only those two ranks take part, so its round is its number among the pair's messages. The
// receiver tells the sender when it is done with each message. Odd and even messages use different halves of the pair's
// memory, so that is also the credit for the message after next.
//
// The messages to one peer, or from one peer, form a *queue* and run in order. Each queue has *teams* of its own, so
// that no queue waits for another, which could deadlock. A team is a block, or a single warp if the group has more
// queues than the launch has blocks.

struct SendArguments {
  SendLaunch call;
  // In the order of their queues.
  Message messages[MAX_MESSAGES];
};
static_assert(sizeof(SendArguments) <= 4096, "no driver takes more");

// A pair's LL slots are wiped this often, long before their 31-bit flags repeat.
constexpr u32 WIPE_MESSAGES = 1 << 24;

// This thread's team, of all in the launch.
struct SendTeam {
  bool is_warp;
  u32 index;

  // Teams that follow each other are in different blocks, so that each queue has a part of every multiprocessor.
  static DEVICE SendTeam of(const SendLaunch& call) {
    const bool is_warp = call.flags & SENDS_BY_WARPS;
    return {is_warp, block_index() + (is_warp ? warp_index() * grid_blocks() : 0)};
  }
  DEVICE Team threads() const { return is_warp ? own_warp() : whole_block(); }
  DEVICE bool meet(bool vote) const {
    if (!is_warp) return barrier_any(vote);
    warp_converge();
    return warp_any(vote);
  }
};

// Lets the stream's next launch start, once no queue waits for a partner that has yet to start; `shake_hands` says why
// not earlier. Each warp calls it at most once, and the last of a block's warps speaks for the block. If one never
// does, the next launch starts when this one ends.
DEVICE void consent_to_next_launch(u32& undecided_warps) {
  if (lane_index() != 0) return;
  add_shared(undecided_warps, -1);
  if (*(volatile u32*)&undecided_warps == 0) admit_next_launch();
}

// One message, as one warp of its queue sees it.
struct Transfer {
  const SendLaunch& call;
  const Message& message;
  u64 round, label;
  // This warp's number among the queue's.
  u32 number;
  u32& undecided_warps;
  // Whether the next launch may start early, and this is the last message of its queue.
  bool admits_next;

  DEVICE const SendRing& shape() const { return call.rings[message.ring]; }
  DEVICE u32 warp() const { return number; }
  DEVICE u32 warps() const { return (call.flags & SENDS_BY_WARPS ? 1 : block_warps()) * message.teams; }
  // The last warp is the least likely to have a piece to move, so it handles the header.
  DEVICE bool leads() const { return warp() == warps() - 1; }
  DEVICE bool is_offered() const { return message.flags & MESSAGE_IS_OFFERED; }
  DEVICE bool streams() const { return call.flags & LAUNCH_STREAMS; }

  DEVICE RingEnd ring(u64 at_receiver, u64 at_sender) const {
    const RingEnd& it = shape().offsets;
    // On a GPU, `it.mark_bytes` is always SECTOR_BYTES. Loading it would make this kernel spill registers.
    const u64 header = at_receiver + it.header, flags = at_receiver + it.flags, credits = at_sender + it.credits;
    return {header,        message.data, flags,       credits,     it.slot_bytes,
            it.slot_count, message.peer, it.protocol, SECTOR_BYTES};
  }
  DEVICE Flow flow() const {
    return {message.buffer,
            message.bytes,
            round,
            round % 2 ? shape().half_bytes : 0,
            Flow::growth_of(shape().pieces, message.bytes),
            MAX_RING_WORDS,
            false};
  }

  // The leading warp consents to the next launch for its whole queue. It first waits for the partner's count of
  // `started` messages, unless that offset is zero. False if it gave up.
  DEVICE bool consent(u32 started, u32 cause) const {
    if (!leads() || !admits_next) return true;
    for (Timeout timeout; started && warp_any(load_relaxed(message.local + started) < round);) {
      if (timeout.warp_is_exhausted(call.watch, cause, message.peer)) return false;
    }
    consent_to_next_launch(undecided_warps);
    return true;
  }

  // Zeroes the LL slots that this message does not write, so that no old flag is left when the flags wrap around.
  DEVICE void wipe() const {
    const RingEnd& ll = call.rings[SEND_RING_LL].offsets;
    const u32 used = message.ring == SEND_RING_LL && !is_offered()
                         ? (u32(message.bytes) + FRAME_BYTES - 1) / FRAME_BYTES * 2 * FRAME_ROOM
                         : 0;
#pragma unroll 1
    for (u32 at = used + lane_index() * sizeof(Line); at < ll.slot_count * ll.slot_bytes; at += FRAME_ROOM)
      store_line(message.remote + flow().half + ll.slots + at, {0, 0});
  }

  // Waits until the receiver is done with the message before last. If it says so in host memory, only the leading warp
  // polls there, and tells the others. The caller must combine the lanes' answers. False if it gave up.
  DEVICE bool await_credit() const {
    const bool uses_inbox = message.flags & MESSAGE_USES_INBOX;
    if (__builtin_expect(uses_inbox && !leads(), 0)) {
      for (Timeout timeout; load_relaxed(message.queue + QUEUE_CREDIT) < round;) {
        if (timeout.exhausted(call.watch, CAUSE_SEND_STALLED, 0, message.peer)) return false;
      }
      return true;
    }
    const bool has_room = await_done<false>(call.watch, message.local, MAX_QUEUE_TEAMS, greater<u64>(round, 2) - 2,
                                            message.peer, own_warp());
    if (uses_inbox && !warp_any(!has_room) && lane_index() == 0) store_relaxed(message.queue + QUEUE_CREDIT, round);
    return has_room;
  }

  // False if it gave up.
  DEVICE bool send(bool has_failed) const {
    if (leads() && lane_index() == 0) store_relaxed(message.remote + STARTED_SENDS, round);
    // The warp's first packet is loaded before the wait for the credit, so that the two latencies overlap.
    const u32 piece_bytes = shape().pieces.bytes;
    const bool preloads = !is_offered() && shape().offsets.protocol != RING_SIMPLE &&
                          warp() < shape().offsets.slot_count && u64(warp()) * piece_bytes < message.bytes;
    Packet packet = {preloads ? u32(lesser<u64>(message.bytes - warp() * piece_bytes, piece_bytes)) : 0};
    packet.load(message.buffer + warp() * piece_bytes, cache_policy(streams()));
    if (warp_any(!await_credit() | has_failed)) return false;
    jitter();
    const RingEnd outgoing = ring(message.remote, message.local);
    const u64 header = outgoing.header + flow().half;
    if (preloads) flow().put(outgoing, warp(), 0, packet);
    if (leads() && round % WIPE_MESSAGES < 2 && message.ring != SEND_RING_NETWORK) wipe();
    if (leads() && lane_index() == 0) post_word(header, label, round);
    if (leads() && lane_index() == 1) post_offer(header + sizeof(Line), is_offered() ? message.data : 0, round);
    // With its credit, a message that fits the ring can end whether or not its receive has started.
    const bool needs_partner = is_offered() || message.bytes > u64(shape().offsets.slot_count) * piece_bytes;
    const bool has_consented = consent(needs_partner ? STARTED_RECEIVES : 0, CAUSE_SEND_STALLED);
    if (!is_offered())
      return has_consented && move_pieces<false, true>(call.watch, outgoing, outgoing, shape().pieces, flow(),
                                                       warp() + (preloads ? warps() : 0), warps(), streams());
    if (!leads()) return true;
    if (has_consented &&
        !warp_any(!await_done<false>(call.watch, message.local, MAX_QUEUE_TEAMS, round, message.peer, own_warp())))
      return true;
    // The application gets its buffer back now, so the header is erased: a late receiver must not find the address.
    if (lane_index() == 0) store_line(header, {0, 0});
    return false;
  }

  // False if it gave up.
  DEVICE bool receive() const {
    const RingEnd incoming = ring(message.local, message.remote);
    const u64 header = incoming.header + flow().half;
    if (leads() && lane_index() == 0) store_relaxed(message.remote + STARTED_RECEIVES, round);
    if (!consent(STARTED_SENDS, CAUSE_RECEIVE_STALLED)) return false;
    // The *label* has the message's size, on which both ends must agree. If the message is sure to come through the
    // ring, only one warp checks the label while the others already poll for data.
    u64 word = 0;
    if (message.flags & MESSAGE_MAY_BE_OFFERED || leads()) {
      const bool has_word = lane_index() >= 2 || await_word<true>(call.watch, header + lane_index() * sizeof(Line),
                                                                  round, message.peer, word);
      const bool differs = has_word && lane_index() == 0 && word != label;
      if (differs) report(call.watch, CAUSE_MESSAGE_SIZE, 0, message.peer, word, label);
      if (warp_any(!has_word | differs)) return false;
      warp_converge();
    }
    const u64 offer = read_lane(word, 1);
    if (!offer)
      return move_pieces<true, false>(call.watch, incoming, incoming, shape().pieces, flow(), warp(), warps(),
                                      streams());
    copy_pieces(offer, message.buffer, message.bytes, warp(), warps(), streams());
    return true;
  }
};

// The *gate* of a large group: a launch of one block that waits for a peer, so that the group's many blocks do not hold
// the GPU while all peers are late. It ends as soon as any queue's peer has arrived. To wait for all could deadlock,
// since one peer may arrive only after it has heard from another that this group serves.
DEVICE void await_any_partner(const SendArguments& arguments) {
  static_assert(MAX_MESSAGES <= 128, "the gate has a thread for each");
  BLOCK_SHARED(volatile u32, is_open);
  const SendLaunch& call = arguments.call;
  const u32 own = thread_index();
  await_earlier_launches();
  const auto tallied = TalliedCall::of_gate(call);
  if (own == 0) is_open = false;
  // The gate's weight in the count is zero, so this needs no barrier before it.
  tallied.count();
  if (barrier_any(load_relaxed(call.watch.counters)) || own >= call.messages) return;
  const Message& message = arguments.messages[own];
  if (!message.queue || (own != 0 && arguments.messages[own - 1].first_team == message.first_team)) return;
  const bool receives = message.kind == MESSAGE_RECEIVE;
  const u64 round = load_plain<u64>(message.queue + sizeof(u64)) + 1;
  const SendRing& shape = call.rings[message.ring];
  const u64 header = message.local + shape.offsets.header + round % 2 * shape.half_bytes;
  if (receives) store_relaxed(message.remote + STARTED_RECEIVES, round);
  for (Timeout timeout; !is_open;) {
    if (receives ? !Ll::lateness(load_line(header), round) : load_relaxed(message.local + STARTED_RECEIVES) >= round)
      is_open = true;
    else if (timeout.exhausted(call.watch, receives ? CAUSE_RECEIVE_STALLED : CAUSE_SEND_STALLED, 0, message.peer))
      return;
  }
  admit_next_launch();
  tallied.end();
}

DEVICE u32 first_of_queue(const SendArguments& arguments, u32 team) {
  u32 low = 0, high = arguments.call.messages - 1;
  while (low < high) {
    const u32 middle = (low + high) / 2;
    if (arguments.messages[middle].first_team + arguments.messages[middle].teams <= team) low = middle + 1;
    else high = middle;
  }
  return low;
}

DEVICE void move_messages(const SendArguments& arguments) {
  const SendLaunch& call = arguments.call;
  if (call.flags & SENDS_GATE) return await_any_partner(arguments);
  const SendTeam team = SendTeam::of(call);
  u32 index = first_of_queue(arguments, team.index);
  const Message& head = arguments.messages[index];
  const u32 member = team.index - head.first_team, warp = member + (team.is_warp ? 0 : warp_index() * head.teams);
  // Each team has its own copy of the queue's count of messages. With one copy, a fast team could advance it before a
  // slow one has read it.
  const u64 counts = head.queue + sizeof(u64);
  BLOCK_SHARED(u32, undecided_warps);
  const bool admits_next = call.flags & LAUNCH_ADMITS_NEXT;
  if (admits_next && thread_index() == 0) undecided_warps = block_warps();
  if (admits_next) barrier();
  await_earlier_launches();
  const auto tallied = TalliedCall::of_sends(call);
  if (member >= head.teams) {
    if (admits_next) consent_to_next_launch(undecided_warps);
    return tallied.count();
  }
  u64 round = head.queue ? load_plain<u64>(counts + member * 8) : 0;
  const u16 refusals = head.queue ? load_plain<u16>(head.queue) : 0;
  // A rank that has failed sends nothing. That is tested later, since a branch here would delay the first loads of
  // data.
  const bool has_failed = load_relaxed(call.watch.counters);
  const bool speaks_for_queue = head.queue && Transfer{call, head, 0, 0, warp, undecided_warps, false}.leads();
  if (admits_next && !speaks_for_queue) consent_to_next_launch(undecided_warps);
#pragma unroll 1
  for (; index < call.messages && arguments.messages[index].first_team == head.first_team; index++) {
    const Message& message = arguments.messages[index];
    const bool is_last = index + 1 == call.messages || arguments.messages[index + 1].first_team != head.first_team;
    const u64 label = u64(refusals) << MESSAGE_SIZE_BITS | message.bytes;
    const Transfer transfer = {call, message, ++round, label, warp, undecided_warps, admits_next && is_last};
    bool is_well = true;
    if (message.kind == MESSAGE_SEND) is_well = transfer.send(has_failed);
    else if (message.kind == MESSAGE_RECEIVE) is_well = !warp_any(has_failed) && transfer.receive();
    else if (message.kind == MESSAGE_COPY)
      copy_pieces(message.buffer, message.remote, message.bytes, transfer.warp(), transfer.warps(), transfer.streams());
    else if (team.threads().lane == 0) store_plain(message.buffer, Line{message.bytes, message.remote});
    if (team.meet(!is_well)) return;
    jitter();
    if (message.kind == MESSAGE_RECEIVE && team.threads().lane == 0)
      say_done<false>(message.remote, member, message.teams, round, &message - &head);
  }
  // The first team also advances the copies of the teams that this launch does not have, since a later one may.
#pragma unroll
  for (u32 turn = 0; turn < MAX_QUEUE_TEAMS / WARP_LANES; turn++) {
    const u32 other = turn * WARP_LANES + lane_index();
    if (head.queue && warp == member && (other == member || (member == 0 && other >= head.teams)))
      store_plain(counts + other * 8, round);
  }
  // Teams of one warp have met no barrier. If one starts after all blocks have counted, only its time is missed.
  tallied.count_and_end();
}
