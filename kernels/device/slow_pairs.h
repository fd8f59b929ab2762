// The part of an eager dispatch or combine that crosses *slow pairs*: those whose path cannot carry LL128, because it
// is PCIe, host memory or the network. The other pairs of the same call are not affected.
//
// The sender puts its packets for such a peer in their Simple ring (ring.h), one in each piece and with no gaps, which
// is what the proxy forwards. The header counts them. The receiver moves each packet on to an LL128 ring in its own
// arena, the *landing*, so that the rest of the call finds it where a fast peer would have put it. The ring holds all
// of a call's packets, so there are no credits.
//
// Both calls are compiled twice, and a rank without such a peer runs the form that lacks this code. With it, a combine
// takes half a microsecond longer.

// A bit for each peer whose packets take this way, and must therefore not be sent to its arena.
template <bool HAS_SLOW_PAIRS, class Call> DEVICE u32 slow_ranks(const Call& call) {
  return HAS_SLOW_PAIRS ? call.slow.ranks : 0;
}

// One packet's place in the rings of one slow pair. All pairs' first packets come first, so that none waits for
// another.
struct SlowItem {
  // The pair's rings in both directions.
  const Leg* leg;
  u32 number;

  static DEVICE SlowItem of(const SlowPairs& slow, u32 item) {
    const u32 number = divide(item, slow.by_count);
    return {(const Leg*)slow.legs + (item - number * slow.count), number};
  }
};

// This is one of several `warps` that share the packets, and all its lanes call it. False if it gave up.
//
// `load(peer, number, packets, packet)` gives how many packets are for the peer, and that one if it is among them.
// `land(peer, number, packet)` passes on one that has arrived, and may wait for the landing of a lower number. Each
// returns false if it gave up. A warp sends all its packets before it waits for any peer, so ranks cannot deadlock.
template <class Load, class Land>
DEVICE bool serve_slow_pairs(const Pairs& pairs, const SlowPairs& slow, u32 warp, u32 warps, Load load, Land land) {
  const Launch& launch = pairs.launch;
  const Flow flow = {0, 0, pairs.epoch.round(), u32(pairs.epoch.half(launch)), 0, MAX_RING_WORDS, false};
  // The first warps have the fast pairs' packets to send, so the last ones begin.
  const u32 first = warps - 1 - warp;
#pragma unroll 1
  for (u32 item = first; item < slow.items; item += warps) {
    const SlowItem it = SlowItem::of(slow, item);
    const RingEnd ring = load_record(&it.leg->outgoing);
    Packet packet = {};
    u32 packets;
    if (!load(ring.peer, it.number, packets, packet)) return false;
    if (it.number == 0 && lane_index() == 0) post_word(ring.header + flow.half, packets, flow.round);
    if (it.number >= packets) continue;
    jitter();
    // A piece is always a whole packet, since the proxy works out the bytes from their count.
    packet.bytes = PACKET_BYTES;
    packet.store(flow.slot(ring, it.number), cache_policy(false));
    warp_converge();
    flow.raise_flag(ring, it.number);
  }
#pragma unroll 1
  for (u32 item = first; item < slow.items; item += warps) {
    const SlowItem it = SlowItem::of(slow, item);
    const RingEnd ring = load_record(&it.leg->incoming);
    if (it.number == 0 && load_record(&it.leg->part).flags & LEG_USES_INBOX && !fetch_header(launch, ring, pairs.epoch))
      return false;
    u64 packets;
    if (warp_any(!await_word<false>(launch.watch, ring.header + flow.half, flow.round, ring.peer, packets)))
      return false;
    if (it.number >= packets) continue;
    if (!flow.await_flag(launch.watch, ring, it.number)) return false;
    Packet packet = {PACKET_BYTES};
    packet.load(flow.slot(ring, it.number), cache_policy(false));
    jitter();
    if (!land(ring.peer, it.number, packet)) return false;
  }
  return true;
}
