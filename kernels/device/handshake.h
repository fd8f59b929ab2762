// The handshake at the start of every collective call. NCCL has none, and so hangs or mixes up data when ranks make
// different calls. executor/src/cpu/handshake.rs does the same on the CPU.
//
// Block 0 sends a header to each of the call's *peers*, the ranks that its schedule talks to, and the call ends only
// when it has theirs. The other blocks move data meanwhile. The headers do three things:
//
// - They find ranks that are in different calls. A block that passes on what it has received awaits the headers first,
//   so data from another call never travels further than to a rank that will fail.
// - They carry the addresses of the user's buffers, for the direct form, in which peers access those buffers.
// - They are the flow control for the *arena*, a rank's memory for incoming messages. Odd and even calls use different
//   halves of it, and a peer's header for call k says that the peer has ended call k - 1. That is a *credit*: call k +
//   1 may write to that peer without waiting.
//
// A call whose peers are not those of the call before has no such credits, and its blocks wait until the handshake is
// over. That handshake includes the former peers: one that is in a different call may have written to this rank on its
// old credit, and must be found out.
//
// A large call launches block 0 by itself, as a *gate*, and the other blocks in a second launch. While a peer is late,
// the call then takes only one multiprocessor away from the application.

// How much the communicator has run: the low byte counts calls, and the bits above it count tiles, as the *round*. Each
// block has its own copy. It is in device memory and not an argument, so that a graph's replays advance it.
struct Epoch {
  u64 word;

  static DEVICE u64 address(const Launch& launch) { return launch.epochs + block_index() * 8; }
  static DEVICE Epoch load(const Launch& launch) { return {load_plain<u64>(address(launch))}; }

  DEVICE u64 round() const { return word >> 8; }
  DEVICE u32 parity() const { return word & 1; }
  DEVICE u64 half(const Launch& launch) const { return parity() ? launch.half_bytes : 0; }
  DEVICE u64 next(const Launch& launch) const {
    return (round() + greater(launch.first.tiles, launch.second.tiles)) << 8 | u8(word + 1);
  }
  // Comes after a barrier, so that all of the block's threads have loaded it.
  DEVICE void advance(const Launch& launch) const {
    if (thread_index() == 0) store_plain(address(launch), next(launch));
  }
};

DEVICE const Counters* counters_of(const Launch& launch) { return (const Counters*)launch.watch.counters; }
DEVICE u64 lag_address(u64 peers, u32 index) { return u64(&((const Peer*)peers)[index].lag); }

DEVICE Peer load_peer(u64 peers, u32 index) {
  const u64 entry = peers + index * sizeof(Peer);
  const Line memory = load_plain<Line>(entry), rest = load_line(entry + sizeof(Line));
  return {memory.low, memory.high, u32(rest.low), u32(rest.low >> 32), rest.high};
}

// What `peer` adds to the address of one of this rank's buffers, to reach it. A `table` of zero means nothing.
DEVICE u64 peer_offset(u64 table, u32 peer) { return table ? load_plain<u64>(table + peer * 8) : 0; }

// Whether a block may write to its peers' arenas. It may unless the rank has failed, or the peers have changed and
// `change_peers` is not yet done. This is loaded with the epoch and awaited later, so that the block's first loads of
// data are under way meanwhile.
struct Credits {
  u32 lag, failed;

  static DEVICE Credits load(const Launch& launch) {
    return {u32(load_relaxed(lag_address(launch.peers, 0))), u32(load_relaxed(launch.watch.counters))};
  }

  // For a whole warp. False if the rank has failed, and so must write nothing. It needs no timeout, since
  // block 0 has one, and either gives the credits or fails.
  DEVICE bool await(const Launch& launch) const {
    for (Credits now = *this; __builtin_expect(warp_any((now.lag == NOT_CURRENT) | now.failed), 0);
         now = load(launch)) {
      if (warp_any(now.failed)) return false;
      poll_again();
    }
    return true;
  }
};

// What this rank's headers say, besides the addresses.
struct OwnCall {
  u64 program, stamp;
  bool is_stamped;

  // The epoch and the count of calls that the host refused are folded into the program's fingerprint, since ranks that
  // differ in either are in different calls. The *stamp* tells which dispatch a combine's handle is from, so only
  // routines that may carry a combine load it.
  template <bool MAY_BE_STAMPED> static DEVICE OwnCall load(const Launch& launch, Epoch epoch) {
    const bool is_stamped = MAY_BE_STAMPED && launch.stamp;
    const u64 refused = load_plain<u64>(u64(&counters_of(launch)->refused)),
              stamp = is_stamped ? load_plain<u64>(launch.stamp) : 0;
    const u64 program =
        launch.watch.program | (launch.flags & LAUNCH_OFFERS_BUFFERS) | u32(u8(refused)) << REFUSALS_BIT;
    return {(program ^ (epoch.word + (refused >> 8)) << FINGERPRINT_BIT) << 8 >> 8, stamp << 8 >> 8, is_stamped};
  }

  DEVICE bool has_signature_of(const Launch& launch, const CallHeader& heard) const {
    return (heard.call == launch.watch.call) & ((heard.program ^ program) >> REFUSALS_BIT == 0);
  }
  DEVICE bool agrees_with(const Launch& launch, const CallHeader& heard) const {
    return has_signature_of(launch, heard) & (!is_stamped | (heard.output == stamp));
  }
};

// Each pair of ranks counts the headers that it has exchanged: that is the calls so far, less the `lag` of calls in
// which the two were not peers. The count is the low byte of each word of a header, which shows that the word has
// arrived. Its parity picks the half of the arena that the header goes to.
DEVICE u8 header_tag(Epoch epoch, const Peer& peer) { return (epoch.word - peer.lag) | 0x80; }
DEVICE u64 header_offset(const Launch& launch, u8 tag, u32 sender) {
  return (tag & 1 ? launch.half_bytes : 0) + sender * sizeof(CallHeader);
}

DEVICE void store_header(u64 at, const CallHeader& header, u8 tag) {
  store_line(at + 16, {header.input << 8 | tag, header.output << 8 | tag});
  store_line(at, {header.call << 8 | tag, header.program << 8 | tag});
}

// Waits for the peer's header and strips its tags. False if it gave up. Only a thread that will use the addresses in
// the header needs `ACQUIRES`, which is costly because it invalidates the multiprocessor's L1 cache.
template <bool ACQUIRES = true>
DEVICE bool await_header(const Launch& launch, Epoch epoch, const Peer& peer, CallHeader& heard) {
  const u8 tag = header_tag(epoch, peer);
  const u64 at = peer.arrivals + header_offset(launch, tag, peer.rank);
  for (Timeout timeout;;) {
    const Line buffers = load_line(at + 16);
    const u64 program = load_relaxed(at + 8), call = ACQUIRES ? load_acquire(at) : load_relaxed(at);
    heard = {call >> 8, program >> 8, buffers.low >> 8, buffers.high >> 8};
    if (u8(call) == tag && u8(program) == tag && u8(buffers.low) == tag && u8(buffers.high) == tag) return true;
    if (timeout.exhausted(launch.watch, CAUSE_ABSENT, 0, peer.rank)) return false;
  }
}

// Waits, in a worker, for the header of the call's peer number `index`, and gives it with that peer's rank. False if
// the wait gave up or the calls differ. Block 0 sees the same mismatch and reports it, because it alone has updated the
// call counter that the report quotes.
template <bool MAY_BE_STAMPED = false, bool ACQUIRES = true>
DEVICE bool hear(const Launch& launch, Epoch epoch, u32 index, CallHeader& heard, u32& rank) {
  Peer peer = load_peer(launch.peers, index);
  const OwnCall own = OwnCall::load<MAY_BE_STAMPED>(launch, epoch);
  for (; __builtin_expect(peer.lag == NOT_CURRENT, 0); peer.lag = load_relaxed(lag_address(launch.peers, index))) {
    if (load_relaxed(launch.watch.counters)) return false;
    poll_again();
  }
  rank = peer.rank;
  // Block 0 copies a header that arrives in host memory to the arena.
  peer.arrivals = launch.arena;
  return await_header<ACQUIRES>(launch, epoch, peer, heard) && own.agrees_with(launch, heard);
}
// Where all ranks are peers, a peer's number is its rank.
template <bool MAY_BE_STAMPED = false>
DEVICE bool hear(const Launch& launch, Epoch epoch, u32 rank, CallHeader& heard) {
  return hear<MAY_BE_STAMPED>(launch, epoch, rank, heard, rank);
}

// Waits for the headers of the peers that fall to this thread, and returns whether all are in the same call. The caller
// must combine the answers of the whole team.
template <bool MAY_BE_STAMPED = false>
DEVICE bool hear_all(const Launch& launch, Epoch epoch, Team team, bool only_arena_peers = false) {
  CallHeader heard;
  u32 rank;
#pragma unroll 1
  for (u32 index = team.lane; index < launch.peer_count; index += team.lanes) {
    if (only_arena_peers && load_plain<u64>(u64(&((const Peer*)launch.peers)[index].arrivals)) != launch.arena)
      continue;
    if (!hear<MAY_BE_STAMPED, false>(launch, epoch, index, heard, rank)) return false;
  }
  return true;
}

// The rest is for block 0.

// A peer, and this rank's buffers as that peer maps them.
struct Recipient {
  Peer peer;
  u64 input, output;

  static DEVICE Recipient load(const Launch& launch, u64 peers, u32 index, bool is_complete) {
    const Peer peer = load_peer(peers, index);
    // If all ranks are peers, the index is the rank, so these loads need not wait for the load of `peer`.
    const auto offset = [&](u64 table) {
      return is_complete ? peer_offset(table, index) : peer_offset(table, peer.rank);
    };
    return {peer, launch.input + offset(launch.input_peer_offsets), launch.output + offset(launch.output_peer_offsets)};
  }
};

DEVICE void send_header(const Launch& launch, Epoch epoch, OwnCall own, const Recipient& to) {
  const u8 tag = header_tag(epoch, to.peer);
  if (launch.flags & LAUNCH_OFFERS_BUFFERS) release_earlier_launches();
  store_header(to.peer.arena + header_offset(launch, tag, launch.rank),
               {launch.watch.call, own.program, to.input, own.is_stamped ? own.stamp : to.output}, tag);
}

// Waits for the peer's header, and reports any difference. If the header has come to host memory, where few warps
// may poll (wait.h), the workers get a copy in the arena. False unless the peer is in the same call.
DEVICE bool check_header(const Launch& launch, Epoch epoch, OwnCall own, const Peer& peer) {
  CallHeader heard;
  if (!await_header(launch, epoch, peer, heard)) {
    // The application gets its buffers back now, so the header is erased: a late peer must not find their addresses.
    store_line(peer.arena + header_offset(launch, header_tag(epoch, peer), launch.rank), {0, 0});
    return false;
  }
  if (const u8 tag = header_tag(epoch, peer); peer.arrivals != launch.arena)
    store_header(launch.arena + header_offset(launch, tag, peer.rank), heard, tag);
  if (__builtin_expect(own.agrees_with(launch, heard), 1)) return true;
  // A refusal comes first, since it explains any other difference.
  const u8 theirs = heard.program >> REFUSALS_BIT, ours = own.program >> REFUSALS_BIT;
  if (theirs != ours) report(launch.watch, CAUSE_REFUSED, 0, peer.rank, theirs, ours);
  else if (own.has_signature_of(launch, heard))
    report(launch.watch, CAUSE_OTHER_DISPATCH, 0, peer.rank, heard.output, own.stamp);
  else
    report(launch.watch, CAUSE_MISMATCH, 0, peer.rank, heard.call, heard.program ^ own.program ^ launch.watch.program);
  return false;
}

// The handshake of a call whose peers are not those of the call before. Once it has succeeded, the entries
// of the new list get their lags, which lets the other blocks start.
DEVICE_COLD void change_peers(const Launch& launch, Epoch epoch, OwnCall own) {
  constexpr u64 STAYS = 0x100;
  const u64 current = u64(&counters_of(launch)->peers), former = load_plain<u64>(current);
  const u32 former_count = load_peer(former, 0).count;
  const auto swapped = [&](const Peer& peer) { return u64(counters_of(launch) + 1) + peer.rank * 8; };
  // Visits the new peers, and then those of the former that are not among them.
  const auto each_peer = [&](auto visit) {
#pragma unroll 1
    for (u32 k = thread_index(); k < launch.peer_count + former_count; k += block_threads()) {
      const bool is_new = k < launch.peer_count;
      Recipient it = Recipient::load(launch, is_new ? launch.peers : former, is_new ? k : k - launch.peer_count, false);
      const u64 count = load_plain<u64>(swapped(it.peer));
      it.peer.lag = u8(epoch.word - count);
      if (is_new || count < STAYS) visit(it, k, count);
    }
  };
#pragma unroll 1
  for (u32 k = thread_index(); k < former_count; k += block_threads()) {
    const Peer peer = load_peer(former, k);
    store_plain(swapped(peer), u64(u8(epoch.word - peer.lag)));
  }
  barrier();
#pragma unroll 1
  for (u32 k = thread_index(); k < former_count + launch.peer_count; k += block_threads()) {
    if (k < former_count) {
      store_relaxed(lag_address(former, k), NOT_CURRENT);
      continue;
    }
    const u64 count = swapped(load_peer(launch.peers, k - former_count));
    store_plain(count, load_plain<u64>(count) | STAYS);
  }
  barrier();
  bool failed = false;
  each_peer([&](const Recipient& it, u32, u64) { send_header(launch, epoch, own, it); });
  each_peer([&](const Recipient& it, u32, u64) { failed |= !check_header(launch, epoch, own, it.peer); });
  if (barrier_any(failed)) return;
  each_peer([&](const Recipient& it, u32 k, u64 count) {
    if (k < launch.peer_count) store_relaxed(lag_address(launch.peers, k), it.peer.lag);
    else store_plain(swapped(it.peer), u64(u8(count + 1)));
  });
  if (thread_index() == 0) store_plain(current, launch.peers);
  if (thread_index() == 0) tell_mechanism(launch, RAN_NEW_PEERS);
}

// Zeroes the LL memory in the half of the arena that this call does not use, so that no old flag is left when the
// 31-bit flags wrap around. No peer may write there until it has this rank's header, which is sent afterwards.
DEVICE_COLD void wipe_other_half(const Launch& launch, Epoch epoch) {
  const u64 start = launch.half_bytes - epoch.half(launch) + launch.ll_offset;
  for (u64 at = thread_index() * sizeof(Line); at < launch.ll_bytes; at += block_threads() * sizeof(Line)) {
    store_line(launch.arena + start + at, {0, 0});
    if (launch.inbox) store_line(launch.inbox + start + at, {0, 0});
  }
  barrier();
  if (thread_index() == 0) store_plain(launch.wiped + (epoch.parity() ^ 1) * 8, epoch.round());
  fence_system();
}

// Passes this call's arguments to the proxy, the host thread that drives the network. There are two places for such
// *notices*, so this first waits until the proxy has read that of the call before last. False if it gave up.
DEVICE bool post_notice(const Launch& launch, Epoch epoch, OwnCall own, u64 earlier_calls) {
  const Notice* const notice = (const Notice*)launch.notices + epoch.parity();
  const bool awaits = thread_index() == 0 && earlier_calls >= 2;
  if (barrier_any(awaits && !await_progress(launch.watch, launch.notices + NOTICES_READ, earlier_calls - 1,
                                            CAUSE_STALLED, 0, launch.rank)))
    return false;
#pragma unroll 1
  for (u32 k = thread_index(); k < sizeof(Launch) / 8; k += block_threads())
    store_plain(u64(&notice->launch) + k * 8, ((const u64*)&launch)[k]);
  barrier();
  if (thread_index() != 0) return true;
  store_plain(u64(&notice->program), own.program);
  store_plain(u64(&notice->stamp), own.stamp);
  store_release(u64(&notice->epoch), epoch.word);
  return true;
}

// Block 0's whole work. The handshake takes as long as a small call of one hop, so any delay here delays the call.
// Everything is therefore loaded at once, and no barrier comes before the headers leave.
//
// It admits the stream's next launch only once it has heard the peers. That launch could fill the GPU while it waits
// for this one, and so keep out a call on another stream which some peer must finish before it can start this call.
// That would be a deadlock.
template <bool MAY_BE_STAMPED = false> DEVICE void shake_hands(const Launch& launch) {
  const u32 own_index = thread_index(), count = launch.peer_count;
  const auto recipient = [&](u32 index) { return Recipient::load(launch, launch.peers, index, count == launch.ranks); };
  await_earlier_launches();
  const Epoch epoch = {load_plain<u64>(launch.epochs)};
  const Line wiped = load_plain<Line>(launch.wiped), failed_and_calls = load_line(launch.watch.counters);
  const Recipient first = recipient(own_index < count ? own_index : 0);
  const OwnCall own = OwnCall::load<MAY_BE_STAMPED>(launch, epoch);
  const auto tallied = TalliedCall::of_handshake(launch);
  const bool failed = failed_and_calls.low, has_new_peers = first.peer.lag == NOT_CURRENT;
  const bool wipes = epoch.round() - (epoch.parity() ? wiped.low : wiped.high) >= WIPE_ROUNDS;
  if (__builtin_expect(wipes | (launch.notices != 0), 0)) {
    if (barrier_any(failed)) return;
    if (wipes) wipe_other_half(launch, epoch);
    if (launch.notices && !post_notice(launch, epoch, own, failed_and_calls.high)) return;
  }
  jitter();

  // A rank that has failed sends no header, so that no peer accepts its data.
  const bool sends = !failed & !has_new_peers;
  if ((own_index < count) & sends) send_header(launch, epoch, own, first);
#pragma unroll 1
  for (u32 index = own_index + block_threads(); index < count && sends; index += block_threads())
    send_header(launch, epoch, own, recipient(index));
  if (own_index == 0 && !failed) store_relaxed(u64(&counters_of(launch)->calls), failed_and_calls.high + 1);
  if (barrier_any(failed)) return;
  tallied.count();
  // Advances the epochs of block 0 and of the blocks that this launch does not have, since a later launch may have
  // them. The first warp is left out of this, because it is about to wait for the peers' headers.
  const u32 spared = block_threads() > WARP_LANES ? WARP_LANES : 0;
  for (u32 block = own_index - spared; block < MAX_BLOCKS; block += block_threads() - spared) {
    if (block == 0 || block > launch.workers) store_plain(launch.epochs + block * 8, epoch.next(launch));
  }
  if (__builtin_expect(has_new_peers, 0)) return change_peers(launch, epoch, own), tallied.end();
  Peer peer = first.peer;
#pragma unroll 1
  for (u32 index = own_index; index < count;) {
    check_header(launch, epoch, own, peer);
    if ((index += block_threads()) < count) peer = load_peer(launch.peers, index);
  }
  // A gate lets its workers start now, so that they link their pages while it ends.
  if (grid_blocks() == 1) barrier(), admit_next_launch();
  tallied.end();
}
