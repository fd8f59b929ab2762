//! Gives each pair of ranks on a schedule's routes its carrier, and lays out their rings. None of it is
//! trusted, so the fields are open.

use super::rings::{self, RingShape};
use super::{Carrier, CarrierRules, Flow, Lengths, Routes, Windows};
use crate::{ArenaLayout, Path, Paths, Processor};
use msccl_compiler::{Protocol, Rank};
use msccl_kernels::records::*;
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// A flow's pieces suit the first of these that any of its hops has.
const SLOWEST_FIRST: [Protocol; 3] = [Protocol::Simple, Protocol::Ll, Protocol::Ll128];
/// A ring's flags and credits get a sector each only if it then has room for so many slots' worth.
const FEWEST_SECTORS: u32 = 4;

/// What carries an uneven call. All offsets count from the start of a half of an arena.
#[derive(Clone, Debug)]
pub struct Flows {
    pub routes: Arc<Routes>,
    pub paths: Paths,
    pub layout: ArenaLayout,
    /// The shares that it can carry.
    pub lengths: Lengths,
    /// By sender, and in the order of their receivers.
    pub links: Vec<Vec<Link>>,
    /// For each rank, those with which it swaps call headers.
    pub peers: Vec<Vec<Rank>>,
    /// What each ring has: room for its header, flags or credits, and by its protocol room for its slots.
    pub header_bytes: u32,
    pub ring_words: u32,
    /// The room for each of those words; see [`RingEnd::mark_bytes`].
    pub mark_bytes: u32,
    pub ring_bytes: [u32; 3],
    /// By the slowest protocol on a flow's way: its pieces, and the shapes of its rings by their protocols.
    pub cuts: [(Pieces, [RingShape; 3]); 3],
}

/// All that goes from one rank to another.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub to: Rank,
    pub carrier: Carrier,
    /// One for each hop of a flow that takes this link, in the order of the flows.
    pub rings: u32,
    /// The headers, the slots and their flags. Across a network, the same words of the outbox take the credits.
    pub receiver: Area,
    /// The words are the credits. Across a network, the outbox has all three parts here.
    pub sender: Area,
    /// In an eager call, unless the link has LL128: the LL128 slots to which the receiver moves what arrives.
    pub landing: Option<u32>,
}

/// Where the parts of a link's first ring lie. Those of the others follow each part.
#[derive(Clone, Copy, Debug, Default)]
pub struct Area {
    pub header: u32,
    pub slots: u32,
    pub words: u32,
}

impl Flows {
    pub fn link(&self, from: Rank, to: Rank) -> Option<&Link> {
        let links = self.links.get(from.index())?;
        links.binary_search_by_key(&to, |it| it.to).ok().map(|index| &links[index])
    }

    /// Whether the flow's destination may read it straight from the source's buffer. Relayed flows never may, even on a
    /// link that has a window.
    pub fn has_window(&self, flow: &Flow<'_>) -> bool {
        let (source, destination) = flow.pair();
        self.routes.is_whole_in_one_hop(flow)
            && self.link(Rank(source), Rank(destination)).is_some_and(|it| it.carrier.has_window())
    }

    /// The other ranks that may read their shares from the buffer of `rank`.
    pub fn readers_of(&self, rank: Rank) -> impl Iterator<Item = Rank> {
        let links = self.links[rank.index()].iter();
        links.filter(move |it| it.to != rank && it.carrier.has_window()).map(|it| it.to)
    }

    /// The protocol that a flow's pieces are cut for. `None` if it never leaves its source.
    pub fn slowest_protocol(&self, flow: &Flow<'_>) -> Option<Protocol> {
        let links = || flow.ranks.windows(2).filter_map(|it| self.link(Rank(it[0]), Rank(it[1])));
        SLOWEST_FIRST
            .into_iter()
            .find(|&protocol| links().any(|it| it.carrier.protocol() == protocol))
    }
}

/// Rings so far on one rank, for each kind of room.
#[derive(Clone, Copy, Default)]
struct Taken {
    headers: u32,
    words: u32,
    slots: [u32; 3],
    /// In the outbox, where each has a header and Simple slots.
    outgoing: u32,
}

fn take(count: &mut u32, more: u32) -> u32 {
    std::mem::replace(count, *count + more)
}

/// The result is for any lengths if `lengths` are short, but LL rings could not hold them. Fails if some rank
/// has more rings than its arena has room for.
pub fn wire_flows(
    routes: &Arc<Routes>,
    paths: &Paths,
    layout: &ArenaLayout,
    rules: CarrierRules,
    lengths: Lengths,
) -> Result<Flows, String> {
    let rules = rules.on(paths);
    // Dispatch and combine use the rings directly if no rank relays anything, and they are eager or all pairs have
    // windows. They need longer headers, and treat a rank's own rows as they do its peers'.
    let is_eager = lengths == Lengths::Eager;
    let has_all_windows = rules.windows == Windows::Allowed && !paths.any(|it| !it.is_direct());
    let serves_experts = routes.is_one_hop() && (is_eager || has_all_windows);
    let mut links =
        links(routes, |from, to| rules.carrier(paths.between(from, to), lengths), serves_experts);
    for link in links.iter_mut().flatten().filter(|_| is_eager && serves_experts) {
        let at_receiver = rules.carrier(paths.between(link.to, link.to), lengths);
        let needs_landing = link.carrier.protocol() != Protocol::Ll128;
        link.landing = (needs_landing && at_receiver.protocol() == Protocol::Ll128).then_some(0);
    }
    let most = number_rings(&mut links, paths);

    let room = |protocol| layout.slots(protocol).end as u32 - layout.slots(protocol).start as u32;
    let header_bytes = if serves_experts { PAIR_HEADER_BYTES } else { RING_HEADER_BYTES };
    let headers = (most.headers.max(most.outgoing) * header_bytes).next_multiple_of(4096);
    let too_many =
        || format!("a rank would need {} rings, which its arena has no room for", most.headers);
    let words_bytes = (layout.progress.end - layout.progress.start) as u32 / most.words.max(1);
    let is_polled_on_host = layout.processor != Processor::Cpu && paths.any(Path::uses_inbox);
    let has_sectors = is_polled_on_host && words_bytes >= FEWEST_SECTORS * SECTOR_BYTES;
    let mark_bytes = if has_sectors { SECTOR_BYTES } else { 8 };
    let words = words_bytes / mark_bytes;
    let ring_words = 1 << words.min(MAX_RING_WORDS).checked_ilog2().ok_or_else(too_many)?;
    let ll_room = room(Protocol::Ll).checked_sub(headers).ok_or_else(too_many)?;
    let ring_bytes = Protocol::ALL.map(|protocol| {
        let (all, rings) = match (protocol, most.slots[protocol as usize]) {
            (Protocol::Ll, rings) => (ll_room, rings),
            (Protocol::Ll128, rings) => (room(protocol), rings),
            (Protocol::Simple, rings) => (room(protocol), rings.max(most.outgoing)),
        };
        all.checked_div(rings).map_or(0, |it| it.min(layout.longest_ring()) / 128 * 128)
    });

    let used: Vec<_> =
        SLOWEST_FIRST.into_iter().filter(|&it| most.slots[it as usize] > 0).collect();
    let mut cuts = <[(Pieces, [RingShape; 3]); 3]>::default();
    for (position, &slowest) in used.iter().enumerate() {
        let beside =
            if routes.is_one_hop() { &used[position..=position] } else { &used[position..] };
        let rings: Vec<_> = beside.iter().map(|&it| (it, ring_bytes[it as usize])).collect();
        let cut = rings::cut(layout.processor, &rings, ring_words, lengths);
        let ll_bytes = cut.map_or(0, |(pieces, shapes)| {
            u64::from(pieces.bytes * shapes[Protocol::Ll as usize].slot_count)
        });
        if beside.contains(&Protocol::Ll) && ll_bytes < Lengths::SHORT_SHARE {
            return wire_flows(routes, paths, layout, rules, Lengths::Any);
        }
        cuts[slowest as usize] = cut.ok_or_else(too_many)?;
    }

    for link in links.iter_mut().flatten() {
        let protocol = link.carrier.protocol();
        let first_slots = layout.slots(protocol).start as u32
            + if protocol == Protocol::Ll { headers } else { 0 };
        for area in [&mut link.receiver, &mut link.sender] {
            area.header = layout.slots(Protocol::Ll).start as u32 + area.header * header_bytes;
            area.slots = first_slots + area.slots * ring_bytes[protocol as usize];
            area.words = layout.progress.start as u32 + area.words * ring_words * mark_bytes;
        }
        let first_landing = layout.slots(Protocol::Ll128).start as u32;
        link.landing =
            link.landing.map(|it| first_landing + it * ring_bytes[Protocol::Ll128 as usize]);
    }
    let pairs =
        (0..).zip(&links).flat_map(|(from, own)| own.iter().map(move |it| (Rank(from), it.to)));
    Ok(Flows {
        routes: Arc::clone(routes),
        paths: paths.clone(),
        layout: layout.clone(),
        lengths: if is_eager || used.contains(&Protocol::Ll) { lengths } else { Lengths::Any },
        peers: crate::wire::peers::of_pairs(routes.ranks(), pairs),
        links,
        header_bytes,
        ring_words,
        mark_bytes,
        ring_bytes,
        cuts,
    })
}

/// `has_loops` also gives each rank a link to itself.
fn links(
    routes: &Routes,
    carrier: impl Fn(Rank, Rank) -> Carrier,
    has_loops: bool,
) -> Vec<Vec<Link>> {
    // For each link: its rings, and whether one of them is for the pair's own share.
    let mut rings = vec![FxHashMap::<u16, (u32, bool)>::default(); routes.ranks()];
    routes.each_flow(|flow| {
        for hop in flow.ranks.windows(2) {
            let link = rings[usize::from(hop[0])].entry(hop[1]).or_default();
            *link = (link.0 + 1, link.1 || routes.is_whole_in_one_hop(&flow));
        }
    });
    let of_sender = |(from, mut rings): (u16, FxHashMap<u16, (u32, bool)>)| {
        rings.extend(has_loops.then_some((from, (1, true))));
        let link = |(to, (rings, has_own_share))| {
            let (best, (receiver, sender)) = (carrier(Rank(from), Rank(to)), Default::default());
            let carrier = if has_own_share { best } else { Carrier::Ring(best.protocol()) };
            Link { to: Rank(to), carrier, rings, receiver, sender, landing: None }
        };
        let mut links: Vec<_> = rings.into_iter().map(link).collect();
        links.sort_unstable_by_key(|it| it.to);
        links
    };
    (0..).zip(rings).map(of_sender).collect()
}

/// Fills the areas with the number of each link's first ring, among those of its kind on its rank. Gives the
/// most of each kind on any rank.
fn number_rings(links: &mut [Vec<Link>], paths: &Paths) -> Taken {
    let credits =
        |own: &Vec<Link>| Taken { words: own.iter().map(|it| it.rings).sum(), ..Taken::default() };
    let mut taken: Vec<_> = links.iter().map(credits).collect();
    for (from, own) in links.iter_mut().enumerate() {
        let mut credits = 0;
        for Link { to, carrier, rings, receiver, sender, landing } in own {
            sender.words = take(&mut credits, *rings);
            if paths.between(Rank::new(from), *to).is_network() {
                sender.header = take(&mut taken[from].outgoing, *rings);
                sender.slots = sender.header;
            }
            let Taken { headers, words, slots, .. } = &mut taken[to.index()];
            receiver.header = take(headers, *rings);
            receiver.slots = take(&mut slots[carrier.protocol() as usize], *rings);
            *landing = landing.map(|_| take(&mut slots[Protocol::Ll128 as usize], 1));
            if carrier.protocol() == Protocol::Simple {
                receiver.words = take(words, *rings);
            }
        }
    }
    taken.into_iter().fold(Taken::default(), |most, it| Taken {
        headers: most.headers.max(it.headers),
        words: most.words.max(it.words),
        slots: std::array::from_fn(|at| most.slots[at].max(it.slots[at])),
        outgoing: most.outgoing.max(it.outgoing),
    })
}
