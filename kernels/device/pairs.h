// Addresses the rings (ring.h) and windows (window.h) of a call in which every rank talks straight to every other, as
// dispatch and combine do.
//
// Each rank's arena has a header, done words and a ring for every rank, itself included, at the offsets in `PairRings`.
// An eager call reaches the arenas of some peers only through slow_pairs.h.
// All ranks launch equally many workers, so an owner knows how many done words to wait for.

struct Pairs {
  const Launch& launch;
  const PairRings& rings;
  // The arenas of the rank with this worker's number, and of the rank with this thread's or lane's number. They are
  // loaded at the very start, so that no store to a peer has to wait for its address.
  u64 workers_arena, threads_arena;
  Epoch epoch;

  static DEVICE u64 arena_of(const Launch& launch, u32 peer) {
    return load_plain<u64>(launch.peers + lesser(peer, launch.peer_count - 1) * sizeof(Peer));
  }

  // Starts a worker: it waits for the stream's earlier launches, and loads the epoch.
  static DEVICE Pairs open(const Launch& launch, const PairRings& rings, u32 threads_peer = thread_index()) {
    const u64 workers_arena = arena_of(launch, Workers::of(launch).index),
              threads_arena = arena_of(launch, threads_peer);
    await_earlier_launches();
    const Epoch epoch = Epoch::load(launch);
    if (launch.flags & LAUNCH_ADMITS_NEXT) admit_next_launch();
    return {launch, rings, workers_arena, threads_arena, epoch};
  }

  // The peers are dealt to the workers. Calls `each(peer, arena)` for this one's.
  template <class Each> DEVICE void each_own_peer(Each each) const {
    const Workers workers = Workers::of(launch);
#pragma unroll 1
    for (u32 peer = workers.index; peer < launch.ranks; peer += workers.count)
      each(peer, peer == workers.index ? workers_arena : arena_of(launch, peer));
  }

  DEVICE u64 header(u64 arena, u32 sender, u32 index) const {
    return arena + (u32(epoch.half(launch)) + rings.headers + sender * PAIR_HEADER_BYTES + index * u32(sizeof(Line)));
  }
  DEVICE u64 slots(u64 arena, u32 sender) const {
    return arena + (u32(epoch.half(launch)) + rings.slots + sender * rings.slots_stride);
  }
  DEVICE u64 done_words(u64 arena, u32 accessor) const {
    return arena + (u32(epoch.half(launch)) + rings.words + accessor * rings.ring_words * 8);
  }

  DEVICE void post(u64 arena, u32 index, u64 value) const {
    post_word(header(arena, launch.rank, index), value, epoch.round());
  }
  // The value means something only once `hear` has found the peer in the same call.
  template <bool ACQUIRES> DEVICE bool await(u32 peer, u32 index, u64& value) const {
    return await_word<ACQUIRES>(launch.watch, header(launch.arena, peer, index), epoch.round(), peer, value);
  }

  // Sends a packet of an eager call to its place in an LL128 ring.
  DEVICE void send(u64 arena, u32 sender, u32 number, Packet& packet) const {
    packet.send_ll128(slots(arena, sender) + number * PACKET_ROOM, {number, epoch.round()});
  }

  // Keeps the launch from ending before all peers are done with this rank's arrays.
  template <bool WAS_WRITTEN> DEVICE void close_windows() const {
    const Workers workers = Workers::of(launch);
#pragma unroll 1
    for (u32 peer = workers.index; peer < launch.ranks; peer += workers.count) {
      await_done<WAS_WRITTEN>(launch.watch, done_words(launch.arena, peer), workers.count, epoch.round(), peer,
                              whole_block());
    }
  }
};
