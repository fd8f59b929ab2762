//! The proxy's part in collective calls. A kernel posts a *notice* with its arguments when it starts. For
//! each notice, the proxy sends the handshake's headers to other hosts, takes part in the vote on whether
//! the direct form can run, and forwards the call's data.

use super::links::Links;
use super::messages::{Item, Place, Region};
use super::rings::RingCursor;
use super::tiles::{Cursor, Tiles};
use super::{Hosts, Mailbox};
use crate::Address;
use crate::cpu::{half, word};
use msccl_base::lock;
use msccl_compiler::Rank;
use msccl_kernels::records::*;
use msccl_wiring::flows::FlowTable;
use msccl_wiring::{Executable, tree_peers};
use rustc_hash::FxHashMap;
use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

/// The host's copy of something that a launch names by its address on the device.
#[derive(Clone)]
pub(crate) enum Table {
    Peers(Arc<[Rank]>),
    Program(Arc<Executable>),
    Flows(Arc<FlowTable>),
}

pub(super) type Tables = Arc<Mutex<FxHashMap<Address, Table>>>;

/// A direct call that runs its fallback unless all ranks offer their buffers.
struct Vote {
    direct: Tiles,
    fallback: Arc<Executable>,
    /// The neighbours in the tree that have yet to get this rank's vote.
    untold: Vec<usize>,
}

pub(super) struct Calls {
    pub started: u64,
    /// The kernel's epoch at the latest call.
    epoch: u64,
    tables: Tables,
    /// Headers for the ranks of its own go straight to their arenas.
    domains: Hosts,
    neighbours: Vec<usize>,
    /// Those of the latest call.
    peers: Arc<[Rank]>,
    vote: Option<Vote>,
    tiles: Option<Tiles>,
    cursors: Vec<Cursor>,
    /// Each with its hop. Those for one peer and hop are together.
    outgoing: Vec<(u32, RingCursor)>,
    incoming: Vec<RingCursor>,
}

impl Calls {
    /// Connects to the rank's neighbours in the tree.
    pub fn new(links: &mut Links, domains: &Hosts, tables: Tables) -> Calls {
        let tree = || tree_peers(links.rank, links.ranks());
        let (peers, neighbours) = (
            tree().map(Rank::new).collect(),
            tree().filter(|&it| it != links.rank).collect::<Vec<_>>(),
        );
        neighbours.iter().for_each(|&it| _ = links.link_to(it));
        let (vote, tiles, cursors, outgoing, incoming) = Default::default();
        Calls {
            started: 0,
            epoch: 0,
            tables,
            domains: domains.clone(),
            neighbours,
            peers,
            vote,
            tiles,
            cursors,
            outgoing,
            incoming,
        }
    }

    /// Whether peers still need something of the latest call, which its end on this rank does not make needless.
    pub fn is_under_way(&self) -> bool {
        self.vote.is_some() || !self.cursors.is_empty() || !self.outgoing.is_empty()
    }

    pub fn owes_credits(&self) -> bool {
        self.incoming.iter().any(RingCursor::owes_credits)
    }

    /// True if it sent anything.
    pub fn forward(&mut self, mailbox: &Mailbox, links: &mut Links) -> bool {
        let mut sent = false;
        loop {
            sent |= self.count_votes(mailbox, links);
            sent |=
                self.tiles.as_ref().is_some_and(|it| it.forward(&mut self.cursors, mailbox, links));
            // The first pieces of one hop need no credits and all come soon, so they wait to share a message.
            for bundle in self.outgoing.chunk_by_mut(|a, b| (a.0, a.1.peer()) == (b.0, b.1.peer()))
            {
                if bundle.iter().all(|it| it.1.has_started()) {
                    bundle.iter_mut().for_each(|it| sent |= it.1.forward_pieces(links));
                }
            }
            self.outgoing.retain(|it| !it.1.has_sent_all());
            self.incoming.iter_mut().for_each(|it| sent |= it.forward_credits(links));
            if self.is_under_way() || !self.start_next(mailbox, links) {
                return sent;
            }
            sent = true;
        }
    }

    fn start_next(&mut self, mailbox: &Mailbox, links: &mut Links) -> bool {
        let notice = mailbox.notices + self.started % 2 * size_of::<Notice>() as u64;
        // SAFETY: the notice is in the mailbox. Once it has its epoch, it stays whole until it is counted as read.
        let Notice { epoch, launch, program, stamp, .. } = unsafe {
            if word(notice).load(Acquire) <= self.epoch {
                return false;
            }
            let whole = (notice as *const Notice).read();
            word(mailbox.notices + u64::from(NOTICES_READ)).store(self.started + 1, Release);
            whole
        };
        (self.epoch, self.started, self.tiles) = (epoch, self.started + 1, None);
        self.incoming.clear();
        let header = CallHeader { call: launch.watch.call, program, input: 0, output: stamp };
        let [peers, first, second] = [launch.peers, launch.first.pages, launch.second.pages]
            .map(|it| lock(&self.tables).get(&it).cloned());
        let mut last_target = None;
        match (first, second) {
            (Some(Table::Program(executable)), second) => {
                last_target = executable.last_target;
                let tiles = Tiles { launch, executable, epoch, call: (self.started, header) };
                if let Some(Table::Program(fallback)) = second {
                    last_target = last_target.max(fallback.last_target);
                    self.vote =
                        Some(Vote { direct: tiles, fallback, untold: self.neighbours.clone() });
                } else {
                    self.follow(tiles);
                }
            }
            (Some(Table::Flows(table)), _) => self.open_rings(&table, &launch, mailbox),
            _ => {}
        }
        let last_target = last_target.filter(|_| launch.flags & LAUNCH_ZERO_COPY != 0);
        *lock(&mailbox.loan) =
            last_target.map(|it| (self.started, launch.output..launch.output + it.end(&launch)));

        let Some(Table::Peers(peers)) = peers else {
            unreachable!("a list of peers is learnt before its first launch")
        };
        let former = std::mem::replace(&mut self.peers, peers);
        let former = former.iter().filter(|it| self.peers.binary_search(it).is_err());
        for peer in self
            .peers
            .iter()
            .chain(former)
            .filter(|it| self.domains.apart(links.rank, it.index()))
            .collect::<smallvec::SmallVec<[_; 16]>>()
        {
            links.send_header(peer.index(), header, last_target.is_some());
        }
        true
    }

    fn follow(&mut self, tiles: Tiles) {
        self.cursors.extend(self.tiles.insert(tiles).cursors());
    }

    fn open_rings(&mut self, table: &FlowTable, launch: &Launch, mailbox: &Mailbox) {
        let half = half(launch, self.epoch);
        let (inbox, outbox) = (mailbox.inbox + half, mailbox.outbox + half);
        let (slots, region) = mailbox.simple_boxes();
        for ring in &table.network_rings {
            let (theirs, part) = (
                (Region::Inbox, ring.remote.placed(half, half)),
                (ring.part, launch.chunk_bytes, table.chunks),
            );
            let cursor = |ours| RingCursor::new(ours, theirs, self.epoch >> 8, part);
            match ring.is_outgoing {
                true => {
                    let cursor = cursor(ring.local.placed(outbox, inbox));
                    let slots = slots + half + ring.local.slots;
                    let place = Place { region, offset: theirs.1.slots };
                    self.outgoing.push((ring.hop, cursor.with_slots(slots, place)));
                }
                false => self.incoming.push(cursor(ring.local.placed(inbox, outbox))),
            }
        }
    }

    /// A rank tells a neighbour "yes" once it and all its other neighbours say so, and "no" as soon as any does.
    /// So one vote goes each way on each edge of the tree. True if the outcome is now known.
    fn count_votes(&mut self, mailbox: &Mailbox, links: &mut Links) -> bool {
        let (Some(vote), call) = (&mut self.vote, self.started) else { return false };
        let (mut is_direct, mut silent) = (
            vote.direct.launch.flags & LAUNCH_OFFERS_BUFFERS != 0,
            smallvec::SmallVec::<[_; 3]>::new(),
        );
        for &peer in &self.neighbours {
            match links.vote_of(peer, call) {
                Some(says) => is_direct &= says,
                None => silent.push(peer),
            }
        }
        let can_tell = |peer: &mut usize| !is_direct || silent.iter().all(|it| it == peer);
        vote.untold
            .extract_if(.., can_tell)
            .for_each(|peer| links.tell(peer, Item::Vote { call, is_direct }));
        let Some(Vote { mut direct, fallback, .. }) =
            self.vote.take_if(|_| !is_direct || silent.is_empty())
        else {
            return false;
        };
        let outcome = mailbox.notices
            + (call - 1) % 2 * size_of::<Notice>() as u64
            + offset_of!(Notice, outcome) as u64;
        // SAFETY: the notices are in the mailbox.
        unsafe { word(outcome) }.store(self.epoch << 1 | u64::from(is_direct), Release);
        if !is_direct {
            (direct.launch.first, direct.executable) = (direct.launch.second, fallback);
        }
        self.follow(direct);
        true
    }
}
