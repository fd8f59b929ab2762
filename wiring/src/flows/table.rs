//! One rank's part of checked flows: a *leg* for each visit of a flow, and the grid that serves them.
//!
//! No wait can last for ever. A piece waits for itself on the hop before, and for the credit of the piece
//! that had its slot. No flow waits for another's ring, so it is enough that all warps take their work in
//! one order, in which each piece comes after those that it waits for.
//!
//! - The first pieces fit every ring, and need no credit. They are ordered by number and then by hop. Legs that
//!   end here come last, by source: a share's place in the output depends on the headers of the sources before it,
//!   which the first pieces of their own legs may have to fetch from host memory.
//! - For the rest, each leg has warps of its own, which take its pieces in rising order.
//! - If any rank has too many legs for that, all ranks have one first piece, and their warps take whole legs
//!   in turn, in one order of the flows. All legs of the lowest unfinished flow then have a warp.

use super::{Area, Carrier, CheckedFlows, Flow, Link, ring_protocol};
use crate::budget::blocks_for_links;
use crate::{Budget, Grid, OVERLAPPING_THREADS, Path, Processor};
use msccl_compiler::{Protocol, Rank};
use msccl_kernels::records::*;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// A small call has warps for so many pieces of each flow, whatever an even share is, and then needs no
/// second turn for its skew. More would slow it down with their polls.
const SPARE_PIECES: u64 = 5;

#[derive(Clone, Debug, Default)]
pub struct FlowTable {
    /// In the order of their first pieces.
    pub legs: Vec<Leg>,
    /// See the fields of these names in [`FlowLaunch`].
    pub leg_order: Option<Vec<u32>>,
    pub count_headers: Vec<[u64; 2]>,
    pub chunks: u32,
    pub ring_words: u32,
    pub peers: Vec<Rank>,
    /// What the proxy forwards, by direction, peer and hop.
    pub network_rings: Vec<NetworkRing>,
    /// What carries this rank's shares to its peers, and to how many.
    pub carriers: BTreeMap<Carrier, usize>,
    /// Whether this rank's legs need nothing that [`msccl_kernels::Routine::OneHopFlows`] lacks.
    pub is_one_hop_in_ll128: bool,
    /// The fewest workers that have a warp for each leg, and the most that the rank's links keep busy.
    workers: (u32, u32),
    most_first_pieces: u32,
    /// What a rank sends in equal shares whose longest flows are one byte.
    bytes_per_flow_byte: u64,
    piece_bytes: u64,
}

/// This rank's end of a ring that crosses the network. Its addresses are offsets in a half.
#[derive(Clone, Copy, Debug)]
pub struct NetworkRing {
    pub is_outgoing: bool,
    pub hop: u32,
    pub part: FlowPart,
    /// In this rank's outbox and inbox, and in the peer's.
    pub local: RingEnd,
    pub remote: RingEnd,
}

/// Encodes the flows in their order, which numbers each link's rings.
struct Encoder<'a> {
    flows: &'a CheckedFlows,
    rank: Rank,
    arenas: &'a [u64],
    rings_so_far: FxHashMap<(Rank, Rank), u32>,
    /// Each with its hop.
    legs: Vec<(Leg, u32)>,
    network_rings: Vec<NetworkRing>,
}

impl Encoder<'_> {
    fn link(&self, from: u16, to: u16) -> &Link {
        self.flows.link(Rank(from), Rank(to)).expect("the check has found a link for each hop")
    }

    fn add(&mut self, flow: &Flow<'_>) {
        let slowest = self.flows.slowest_protocol(flow);
        let flag = |is_set: bool, flag: u16| if is_set { flag } else { 0 };
        let (source, destination) = flow.pair();
        let has_window = self.flows.has_window(flow);
        let is_whole_copy = slowest.is_none() && flow.chunks == (0..self.flows.routes.chunks());
        let part = FlowPart {
            source,
            destination,
            previous: 0,
            flags: flag(has_window, LEG_HAS_WINDOW)
                | flag(slowest.is_none(), LEG_IS_COPY)
                | flag(has_window || is_whole_copy, LEG_IS_IN_REACH)
                | flag(slowest == Some(Protocol::Ll128), LEG_IS_ALL_LL128),
            first_chunk: flow.chunks.start,
            end_chunk: flow.chunks.end,
            pieces: slowest.map_or_else(Pieces::default, |it| self.flows.cuts[it as usize].0),
        };
        let reader = has_window.then(|| self.flows.paths.number_on_host(Rank(destination)));
        let (own, reader) = (self.rank.0, reader.unwrap_or(0) as u64);
        for hop in (0..flow.ranks.len()).filter(|&it| flow.ranks[it] == own) {
            let mut end = |first: usize| {
                let (&from, &to) =
                    flow.ranks.get(first).zip(flow.ranks.get(first.wrapping_add(1)))?;
                Some(self.next_ring((from, to), first as u32, part, slowest?))
            };
            let [mut incoming, outgoing] =
                [end(hop.wrapping_sub(1)), end(hop)].map(Option::unwrap_or_default);
            let mut part = FlowPart { previous: incoming.peer as u16, ..part };
            let path = self.flows.paths.between(Rank(part.previous), self.rank);
            if hop > 0 && path.uses_inbox() && self.flows.layout.processor != Processor::Cpu {
                // The check has kept this offset free in the arena too.
                let offset = incoming.header - self.arenas[self.flows.links.len()];
                incoming.header = self.arenas[self.rank.index()] + offset;
                part.flags |= LEG_USES_INBOX;
            }
            self.legs.push((Leg { part, incoming, outgoing, reader }, hop as u32));
        }
    }

    /// This rank's end of the link's next ring.
    fn next_ring(
        &mut self,
        (from, to): (u16, u16),
        hop: u32,
        part: FlowPart,
        slowest: Protocol,
    ) -> RingEnd {
        let (flows, link, is_outgoing) = (self.flows, *self.link(from, to), from == self.rank.0);
        let (protocol, peer) = (link.carrier.protocol(), Rank(if is_outgoing { to } else { from }));
        let number =
            *self.rings_so_far.entry((Rank(from), Rank(to))).and_modify(|it| *it += 1).or_insert(0);
        let shape = flows.cuts[slowest as usize].1[protocol as usize];
        let words =
            |area: Area| u64::from(area.words + number * flows.ring_words * flows.mark_bytes);
        let offsets = |data: Area, credits: Area| RingEnd {
            header: (data.header + number * flows.header_bytes).into(),
            slots: (data.slots + number * flows.ring_bytes[protocol as usize]).into(),
            flags: words(data),
            credits: words(credits),
            slot_bytes: shape.slot_bytes,
            slot_count: shape.slot_count,
            peer: peer.0.into(),
            protocol: ring_protocol(protocol),
            mark_bytes: flows.mark_bytes as u16,
        };
        let path = flows.paths.between(self.rank, peer);
        let mut local = offsets(link.receiver, link.sender);
        if path.is_network() {
            let [own, other] = if is_outgoing {
                [link.sender, link.receiver]
            } else {
                [link.receiver, link.sender]
            };
            local = offsets(own, own);
            self.network_rings.push(NetworkRing {
                is_outgoing,
                hop,
                part,
                local,
                remote: offsets(other, other),
            });
        }
        let arrivals =
            self.arenas[if path.uses_inbox() { flows.links.len() } else { self.rank.index() }];
        let departures = self.arenas[peer.index()];
        let placed = match is_outgoing {
            true => local.placed(departures, arrivals),
            false => local.placed(arrivals, departures),
        };
        if path != Path::GPU_DIRECT {
            return placed;
        }
        let on_gpu = self.arenas[flows.links.len() + if is_outgoing { 2 } else { 1 }];
        RingEnd { slots: on_gpu + local.slots, ..placed }
    }
}

impl CheckedFlows {
    /// `arenas` are as [`crate::Executable::place`] takes them. Fails if one flow visits the rank more
    /// often than a launch has warps.
    pub fn encode(&self, rank: Rank, arenas: &[u64]) -> Result<FlowTable, String> {
        let (ranks, chunks) = (self.routes.ranks(), self.routes.chunks());
        let (rings_so_far, legs, network_rings) = Default::default();
        let mut encoder = Encoder { flows: self, rank, arenas, rings_so_far, legs, network_rings };
        let (mut visits, mut most_chunks) = (vec![0u32; ranks], 1);
        self.routes.each_flow(|flow| {
            most_chunks = most_chunks.max(flow.chunks.len() as u64);
            flow.ranks.iter().for_each(|&it| visits[usize::from(it)] += 1);
            if flow.ranks.contains(&rank.0) {
                encoder.add(&flow);
            }
        });
        let Encoder { mut legs, mut network_rings, .. } = encoder;
        legs.sort_by_key(|&(leg, hop)| match leg.outgoing.header {
            0 => (true, leg.part.source.into()),
            _ => (false, hop),
        });
        network_rings.sort_by_key(|it| (it.is_outgoing, it.local.peer, it.hop));
        let legs: Vec<_> = legs.into_iter().map(|it| it.0).collect();

        let (mut leg_order, mut fewest_workers) = (None, 1);
        if let Processor::Gpu(budget) = self.layout.processor {
            let warps = budget.widest() / budget.warp_lanes;
            if warps <= DUTYLESS_WARPS {
                return Err("too many ranks share a GPU".into());
            }
            let dealt = budget.blocks * (warps - DUTYLESS_WARPS);
            fewest_workers = (legs.len() as u32).div_ceil(warps - DUTYLESS_WARPS).max(1);
            if visits.iter().any(|&it| it > MAX_DEALT_LEGS.min(dealt)) {
                leg_order = Some(in_turn(&legs, ranks, budget.blocks * warps)?);
                fewest_workers = budget.blocks;
            }
        }
        let mut count_headers = vec![[0; 2]; ranks];
        for Leg { part, incoming, .. } in legs.iter().filter(|it| it.outgoing.header == 0) {
            count_headers[usize::from(part.source)] = [incoming.header, incoming.peer.into()];
        }
        let mut carriers = BTreeMap::new();
        for link in self.links[rank.index()].iter().filter(|it| it.to != rank) {
            *carriers.entry(link.carrier).or_default() += 1;
        }
        let ends = || {
            legs.iter().flat_map(|it| [it.incoming, it.outgoing].map(|end| (end, it.part.pieces)))
        };
        let rings = || ends().filter(|it| it.0.header != 0);
        let fewest_slots = rings().map(|(end, pieces)| end.slot_count >> pieces.most_growth);
        let is_slow =
            |end: RingEnd| self.paths.between(rank, Rank::new(end.peer as usize)).is_slow();
        let slow_ends = rings().filter(|it| is_slow(it.0)).count() as u64;
        Ok(FlowTable {
            workers: (fewest_workers, blocks_for_links(ends().count() as u64, slow_ends)),
            most_first_pieces: if leg_order.is_some() {
                1
            } else {
                fewest_slots.fold(MAX_FIRST_PIECES, u32::min)
            },
            bytes_per_flow_byte: ranks as u64 * u64::from(chunks) / most_chunks,
            piece_bytes: rings().map(|it| it.1.bytes).min().unwrap_or(WINDOW_PIECE_BYTES).into(),
            peers: self.peers[rank.index()].clone(),
            is_one_hop_in_ll128: self.layout.processor != Processor::Cpu
                && self.routes.is_one_hop()
                && leg_order.is_none()
                && rings().all(|it| it.0.protocol == RING_LL128),
            ring_words: self.ring_words,
            legs,
            leg_order,
            count_headers,
            chunks,
            network_rings,
            carriers,
        })
    }
}

/// The flows go by how far their destination is from their source, so that in a symmetric schedule all
/// ranks are at the same point.
fn in_turn(legs: &[Leg], ranks: usize, warps: u32) -> Result<Vec<u32>, String> {
    let flow = |&index: &u32| {
        let FlowPart { source, destination, first_chunk, .. } = legs[index as usize].part;
        ((usize::from(destination) + ranks - usize::from(source)) % ranks, source, first_chunk)
    };
    let mut order: Vec<_> = (0..legs.len() as u32).collect();
    order.sort_by_key(flow);
    match order.chunk_by(|a, b| flow(a) == flow(b)).any(|it| it.len() > warps as usize) {
        true => Err(format!("a share visits one rank more than {warps} times")),
        false => Ok(order),
    }
}

impl FlowTable {
    pub fn has_windows(&self) -> bool {
        self.carriers.keys().any(|it| it.has_window())
    }

    /// For a call in which a rank sends about `bytes`. `reads` says that most will go through windows. Also gives
    /// [`FlowLaunch::first_pieces`].
    pub fn grid(&self, budget: &Budget, bytes: u64, reads: bool) -> (Grid, u32) {
        let (fewest, busy) = self.workers;
        let largest = budget.largest_grid(bytes, fewest);
        if self.leg_order.is_some() {
            return (largest, 1);
        }
        let (legs, flow_bytes) =
            (self.legs.len() as u32, bytes.div_ceil(self.bytes_per_flow_byte).max(1));
        let piece_bytes = if reads { WINDOW_PIECE_BYTES.into() } else { self.piece_bytes };
        let even = flow_bytes.div_ceil(piece_bytes);
        let pieces = even.max(bytes.div_ceil(piece_bytes).min(SPARE_PIECES));
        let with = |threads: u32| {
            let movers = threads / budget.warp_lanes - DUTYLESS_WARPS;
            let wanted = (pieces * u64::from(legs)).div_ceil(movers.into());
            let workers = wanted.min(largest.workers.min(busy.max(fewest)).into()) as u32;
            let first_pieces = (workers * movers / legs).min(self.most_first_pieces);
            (Grid { workers, threads, ..largest }, pieces.min(first_pieces.into()) as u32)
        };
        // Small blocks spread a small call, and can start beside the call before.
        let needed = if reads { flow_bytes.div_ceil(READ_AT_ONCE_BYTES.into()) } else { even };
        let smaller = [OVERLAPPING_THREADS / 2, OVERLAPPING_THREADS].into_iter();
        let mut grids = smaller.filter(|&it| it < largest.threads).map(with);
        grids.find(|it| u64::from(it.1) >= needed).unwrap_or_else(|| with(largest.threads))
    }
}
