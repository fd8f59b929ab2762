//! Checks what is to carry an uneven call. It shares no code with the wiring of flows.
//!
//! It assumes proved routes. It guarantees, on kernels and proxies that keep the protocols of the ring and
//! the window, that for any counts each flow has a ring to itself on each hop, which holds its pieces and
//! which its path can carry. Each rank writes only to its peers, and so on a credit, and stays within the
//! half of their arenas that the credit is for. That is also all that [`super::table`] needs in order to
//! rule out a deadlock. The time is linear in the hops of all flows, but for sorting within a rank.

use super::{Area, Flows, Lengths, Link, RingShape};
use crate::check::{Verdict, peers, refuse, require};
use crate::{Fault, Path, Processor};
use msccl_compiler::{Protocol, Rank};
use msccl_kernels::records::*;
use std::ops::Range;

/// Flows that have passed [`check_flows`]. Nothing else can be encoded.
#[derive(Clone, Debug)]
pub struct CheckedFlows(Flows);

impl std::ops::Deref for CheckedFlows {
    type Target = Flows;

    fn deref(&self) -> &Flows {
        &self.0
    }
}

/// Gives the first fault, if there is one.
pub fn check_flows(flows: Flows) -> Result<CheckedFlows, Fault> {
    let ranks = flows.routes.ranks();
    require!(
        flows.links.len() == ranks && flows.peers.len() == ranks,
        Moves,
        "the links are not for {ranks} ranks"
    );
    peers::check_graph(&flows.peers.iter().map(Vec::as_slice).collect::<Vec<_>>())?;
    for (from, links) in (0..).map(Rank).zip(&flows.links) {
        require!(links.is_sorted_by(|a, b| a.to < b.to), Moves, "rank {from} has a link twice");
        links.iter().try_for_each(|it| check_link(&flows, from, it))?;
    }
    check_hops(&flows)?;
    check_memory(&flows)?;
    Ok(CheckedFlows(flows))
}

fn check_link(flows: &Flows, from: Rank, link: &Link) -> Verdict {
    let (to, carrier) = (link.to, link.carrier);
    let has_credit = flows.peers[from.index()].binary_search(&to).is_ok();
    require!(has_credit, Credit, "rank {from} writes to rank {to}, which is not its peer");
    let (path, is_gpu) = (flows.paths.between(from, to), flows.layout.processor != Processor::Cpu);
    let has_ring = match (carrier.protocol(), path) {
        (Protocol::Simple, _) => true,
        (Protocol::Ll, Path::Peer { .. } | Path::HostMemory) => is_gpu,
        (Protocol::Ll128, Path::Peer { whole_lines, .. }) => is_gpu && whole_lines,
        _ => false,
    };
    // The kernel keeps a word for each rank that may read its input, by that rank's number on their host.
    let may_have_window = || {
        is_gpu
            && matches!(path, Path::Peer { coherent: true, .. })
            && flows.paths.on_host_of(from).take(MAX_DIRECT_RANKS as usize).any(|it| it == to)
    };
    let allowed = has_ring && (!carrier.has_window() || may_have_window());
    require!(allowed, Path, "{carrier} cannot lead from rank {from} to rank {to} on {path:?}");
    let may_land =
        is_gpu && matches!(flows.paths.between(to, to), Path::Peer { whole_lines: true, .. });
    require!(may_land || link.landing.is_none(), Path, "rank {to} has no LL128 in its own memory");
    Ok(())
}

/// Each hop of each flow has a ring, whose shape suits the flow's pieces. A link has a window only if it carries its
/// own pair's whole share, since relayed bytes lie in no buffer of the caller's that the receiver could read.
fn check_hops(flows: &Flows) -> Verdict {
    // For each link: how many hops take it, and whether it carries its own pair's whole share.
    let mut hops: Vec<_> = flows.links.iter().map(|it| vec![(0, false); it.len()]).collect();
    // For each set of protocols, as bits: whether some flow has just those.
    let (mut mixtures, mut missing) = ([false; 8], None);
    flows.routes.each_flow(|flow| {
        let mut mixture = 0;
        for hop in flow.ranks.windows(2) {
            let (from, to) = (usize::from(hop[0]), Rank(hop[1]));
            match flows.links[from].binary_search_by_key(&to, |it| it.to) {
                Ok(index) => {
                    hops[from][index].0 += 1;
                    hops[from][index].1 |= flows.routes.is_whole_in_one_hop(&flow);
                    mixture |= 1 << flows.links[from][index].carrier.protocol() as usize;
                }
                Err(_) => missing = Some((from, to)),
            }
        }
        mixtures[mixture] = true;
    });
    if let Some((from, to)) = missing {
        refuse!(Moves, "nothing leads from rank {from} to rank {to}");
    }
    for (from, (links, hops)) in flows.links.iter().zip(hops).enumerate() {
        for (&Link { to, carrier, rings, .. }, (hops, has_own_share)) in links.iter().zip(hops) {
            require!(rings >= hops, Slots, "two flows from rank {from} share a ring");
            let has_buffer = has_own_share || to.index() == from || !carrier.has_window();
            require!(
                has_buffer,
                Path,
                "rank {from} only relays to rank {to}, and so cannot have a window"
            );
        }
    }
    let longest = (flows.lengths == Lengths::Short).then_some(Lengths::SHORT_SHARE);
    for mixture in (1..8).filter(|&it| mixtures[it]) {
        let has = |protocol: &Protocol| mixture >> *protocol as usize & 1 == 1;
        let slowest =
            [Protocol::Simple, Protocol::Ll].into_iter().find(has).unwrap_or(Protocol::Ll128);
        let (pieces, shapes) = flows.cuts[slowest as usize];
        for protocol in Protocol::ALL.into_iter().filter(has) {
            let (shape, room) = (shapes[protocol as usize], flows.ring_bytes[protocol as usize]);
            check_ring(
                flows.layout.processor,
                (protocol, shape),
                pieces,
                (room, flows.ring_words),
                longest,
            )?;
        }
        let packet =
            flows.layout.processor.gpu().map(|it| packet_payload(it.warp_lanes, it.line_lanes));
        let is_packet = (Some(pieces.bytes), pieces.most_growth) == (packet, 0);
        require!(
            is_packet || flows.lengths != Lengths::Eager,
            Tiles,
            "an eager call's piece is not a packet"
        );
    }
    Ok(())
}

/// The ring holds the pieces within its `room` and `words`. `longest` bounds its flows, if anything does.
pub(super) fn check_ring(
    processor: Processor,
    (protocol, RingShape { slot_bytes, slot_count }): (Protocol, RingShape),
    pieces: Pieces,
    (room, words): (u32, u32),
    longest: Option<u64>,
) -> Verdict {
    // In lines: the data in a frame, and what that takes in a slot.
    let (payload, on_wire) = match (processor, protocol) {
        (Processor::Cpu, _) => (1, 1),
        (Processor::Gpu(it), _) => {
            let payload = it.warp_lanes - it.warp_lanes / it.line_lanes;
            (payload, [2 * it.warp_lanes, it.warp_lanes, payload][protocol as usize])
        }
    };
    let frames = pieces.bytes / (payload * LINE_BYTES);
    let most_packet_frames =
        if protocol == Protocol::Ll { PACKET_FRAMES / 2 } else { PACKET_FRAMES };
    let holds_piece = frames > 0
        && pieces.bytes == frames * payload * LINE_BYTES
        && slot_bytes == frames * on_wire * LINE_BYTES
        && (1..=most_packet_frames).contains(&pieces.packet_frames.into());
    require!(
        holds_piece,
        Tiles,
        "a {protocol} slot of {slot_bytes} bytes is not one for {pieces:?}"
    );
    let fits = slot_count.is_power_of_two()
        && slot_count >> pieces.most_growth > 0
        && slot_count <= words.min(MAX_RING_WORDS)
        && u64::from(slot_count) * u64::from(slot_bytes) <= room.into();
    require!(fits, Slots, "a {protocol} ring has no room for {slot_count} slots");
    let one_lap = u64::from(slot_count) * u64::from(pieces.bytes);
    let has_one_lap = longest.is_some_and(|it| it <= one_lap);
    require!(
        protocol != Protocol::Ll || has_one_lap,
        Flag,
        "an LL ring's flags could repeat within a call"
    );
    Ok(())
}

/// No two rings share memory, and each part lies where only its kind of word does.
fn check_memory(flows: &Flows) -> Verdict {
    let Flows { layout, header_bytes, ring_words, mark_bytes, .. } = flows;
    let is_sized = *header_bytes >= RING_HEADER_BYTES
        && (1..=MAX_RING_WORDS).contains(ring_words)
        && [8, SECTOR_BYTES].contains(mark_bytes);
    require!(is_sized, Slots, "a ring has no room for its header or its words");
    // For each rank: what lies in its arena or inbox, and what in its outbox.
    let mut taken = vec![[Vec::new(), Vec::new()]; flows.links.len()];
    for (from, link) in
        flows.links.iter().enumerate().flat_map(|(from, it)| it.iter().map(move |it| (from, it)))
    {
        let protocol = link.carrier.protocol();
        let part = |start: u32, each: u32, alignment: u32, region: Range<u64>| {
            let range =
                u64::from(start)..u64::from(start) + u64::from(each) * u64::from(link.rings);
            let is_inside = region.start <= range.start && range.end <= region.end;
            require!(
                is_inside && (start | each).is_multiple_of(alignment),
                Slots,
                "a ring from rank {from} is out of its place"
            );
            Ok(range)
        };
        let words =
            |area: Area| part(area.words, mark_bytes * ring_words, 8, layout.progress.clone());
        let data = |area: Area| {
            let header = part(area.header, *header_bytes, LINE_BYTES, layout.slots(Protocol::Ll))?;
            Ok([
                header,
                part(area.slots, flows.ring_bytes[protocol as usize], 128, layout.slots(protocol))?,
            ])
        };
        taken[from][0].push(words(link.sender)?);
        taken[link.to.index()][0].extend(data(link.receiver)?);
        if let Some(start) = link.landing {
            let room = flows.ring_bytes[Protocol::Ll128 as usize];
            taken[link.to.index()][0].push(part(start, room, 128, layout.slots(Protocol::Ll128))?);
        }
        if protocol == Protocol::Simple {
            taken[link.to.index()][0].push(words(link.receiver)?);
        }
        // The outbox's words are at the offsets of the inbox's, and so are apart if those are.
        if flows.paths.between(Rank::new(from), link.to).is_network() {
            taken[from][1].extend(data(link.sender)?);
        }
    }
    for (side, mut ranges) in taken.into_iter().flatten().enumerate() {
        ranges.sort_unstable_by_key(|it| it.start);
        require!(
            ranges.is_sorted_by(|a, b| a.end <= b.start),
            Slots,
            "rings of rank {} overlap",
            side / 2
        );
    }
    Ok(())
}
