//! The view that dispatch and combine have of checked flows. Their kernels find a pair's ring by arithmetic and not in
//! a table, so they can use the flows only if each ring lies where that says.

use super::{CheckedFlows, FlowTable, Lengths, Link};
use msccl_compiler::{Protocol, Rank};
use msccl_kernels::records::*;

impl CheckedFlows {
    /// `None` unless all ranks have windows to each other.
    pub fn window_rings(&self) -> Option<PairRings> {
        self.pair_rings(|rings, _, link| {
            let words = rings.words + u32::from(link.to.0) * rings.ring_words * 8;
            link.carrier.has_window() && link.sender.words == words
        })
    }

    /// `None` unless the flows are for eager calls, and what any rank sends another ends in an LL128 ring. Also gives
    /// the packets that every ring holds.
    pub fn eager_rings(&self) -> Option<(PairRings, u32)> {
        let gpu = self.layout.processor.gpu().filter(|_| self.lengths == Lengths::Eager)?;
        let rings = self.pair_rings(|rings, from, link| {
            let slots = Some(rings.slots + from * rings.slots_stride);
            match link.carrier.protocol() {
                Protocol::Ll128 => Some(link.receiver.slots) == slots,
                Protocol::Simple => link.landing == slots && u32::from(link.to.0) != from,
                Protocol::Ll => false,
            }
        })?;
        let has_slow_pairs = self.links.iter().flatten().any(|it| it.landing.is_some());
        let simple = self.cuts[Protocol::Simple as usize].1[Protocol::Simple as usize];
        let packets = rings.slots_stride / packet_room(gpu.warp_lanes);
        Some((rings, if has_slow_pairs { packets.min(simple.slot_count) } else { packets }))
    }

    /// Those of rank 0's link to itself, if every pair has a link that `lies_right` by them. It also gets the sender.
    fn pair_rings(&self, lies_right: impl Fn(&PairRings, u32, &Link) -> bool) -> Option<PairRings> {
        let first = self.link(Rank(0), Rank(0))?;
        let rings = PairRings {
            headers: first.receiver.header,
            words: first.sender.words,
            ring_words: self.ring_words,
            slots: first.receiver.slots,
            slots_stride: self.ring_bytes[Protocol::Ll128 as usize],
            unused: 0,
        };
        let is_regular = |(from, own): (u32, &Vec<Link>)| {
            let header = rings.headers + from * PAIR_HEADER_BYTES;
            own.len() == self.links.len()
                && own.iter().all(|it| it.receiver.header == header && lies_right(&rings, from, it))
        };
        (self.header_bytes == PAIR_HEADER_BYTES && (0..).zip(&self.links).all(is_regular))
            .then_some(rings)
    }
}

impl FlowTable {
    /// See [`SlowPairs::legs`]. A path is the same in both directions, so each such peer has both rings.
    pub fn slow_pairs(&self) -> Vec<Leg> {
        let is_slow = |ring: RingEnd| ring.header != 0 && ring.protocol == RING_SIMPLE;
        let with_way_back = |leg: &Leg| {
            let back = self.legs.iter().map(|it| it.outgoing);
            let mut back = back.filter(|&it| is_slow(it) && it.peer == leg.incoming.peer);
            Some(Leg { outgoing: back.next()?, ..*leg })
        };
        self.legs.iter().filter(|it| is_slow(it.incoming)).filter_map(with_way_back).collect()
    }
}
