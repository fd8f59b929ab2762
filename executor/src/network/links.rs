//! This rank's connections to other ranks. Each is made when it is first needed, by either end.

use super::messages::{Envelope, Item, Place, Region};
use super::pair_pool::{PairPool, Standing};
use super::tags::{self, Verifier};
use super::{GpuSlots, Mailbox};
use crate::cpu::{header_offset, list, list_mut, tagged, word};
use crate::log::Log;
use crate::{Address, Error, ErrorKind, Options, Result};
use msccl_kernels::records::{CallHeader, REFUSALS_BIT};
use msccl_transport::Signer;
use msccl_transport::ucx::{Channel, Devices, Event, LONGEST_HEADER_WITH_BODY, MemoryType, Reader};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant};

/// A peer is lost after this many of our heartbeats with no sign of it. Counting beats and not
/// seconds spares a job that was suspended as a whole.
const SILENT_BEATS: u32 = 6;
/// So that loss shows before any wait times out, and the error names the rank at fault.
const BEATS_IN_TIMEOUT: u32 = 8;
const SHORTEST_BEAT: Duration = Duration::from_millis(250);
/// As long as UCX by itself would wait for an RDMA connection to be made.
const LONGEST_CONNECTING: Duration = Duration::from_secs(30);
/// Up to this length, copying and signing data costs less than another message would.
const LONGEST_INLINE: u64 = 1024;
/// The most bytes of items in a message with a body, and in one without.
const ITEMS_BESIDE_BODY: usize = LONGEST_HEADER_WITH_BODY - 128;
const ITEMS_ALONE: usize = 32 << 10;

/// What a rank has used of the network so far.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct Traffic {
    /// All that it has sent, with flags, credits and heartbeats.
    pub messages: u64,
    /// Those of the messages, without their envelopes.
    pub bytes: u64,
    /// The data among that which has left as one-sided puts.
    pub put_bytes: u64,
    pub connections: Vec<usize>,
    /// The calls, sends and receives on a GPU for which the proxy has been woken, those of replays included.
    pub announced: u64,
}

#[derive(Default)]
struct Link {
    rank: usize,
    /// Its number in the channel. `None` if it could not be made.
    connection: Option<usize>,
    /// The next message.
    items: Vec<u8>,
    sent_bytes: u64,
    body: Option<(Place, Range<Address>)>,
    sent: u64,
    delivered: u64,
    /// Messages that came before their turn, by sequence.
    early: BTreeMap<u64, Vec<u8>>,
    headers_sent: u64,
    headers_heard: u64,
    /// The signatures of its latest even and odd headers, if those lend the output.
    loans: [Option<(u64, u64)>; 2],
    /// By the number of their call.
    votes: BTreeMap<u64, bool>,
    silent_beats: u32,
    /// A message could not be sent, so the turn of those after it never comes.
    has_gap: bool,
    /// Its puts of the trial at start-up have landed, or it has told of a failure.
    has_ended_trial: bool,
    /// We have said goodbye, and send nothing more.
    closed: bool,
    /// It has said goodbye, or is lost.
    gone: bool,
}

pub(super) struct Links {
    pub channel: Channel,
    mailbox: Mailbox,
    pub rank: usize,
    signer: Signer,
    log: Log,
    rdma_ports: String,
    /// Each rank's host and address.
    directory: Vec<(String, Vec<u8>)>,
    links: Vec<Link>,
    by_rank: FxHashMap<usize, usize>,
    /// The links whose next message has something in it.
    unflushed: Vec<usize>,
    /// The links whose connections may not be complete yet, oldest first, each with the time by which it must be.
    connecting: VecDeque<(usize, Instant)>,
    pub connecting_limit: Duration,
    beat: Duration,
    next_beat: Instant,
    /// The fewest calls after which any rank is known to have left, and that rank.
    left: Option<(u64, usize)>,
    /// The first loss of a peer, failure of UCX, or failure that a peer has told of.
    trouble: Option<Error>,
    pair_pool: PairPool,
    put_bytes: u64,
}

impl Links {
    /// # Safety
    /// The mailbox's memory outlives the result.
    pub unsafe fn open(
        mailbox: &Mailbox,
        (device, devices): (usize, &Devices),
        puts: Option<MemoryType>,
        (rank, signer): (usize, Signer),
        options: &Options,
    ) -> Result<Links> {
        let (memory, mut verifier) = (mailbox.clone(), Verifier::new(signer.clone(), rank));
        let reader = mailbox.layout.processor.gpu().map_or(Reader::Cpu, |_| Reader::Gpu);
        let landing = move |message: &[u8], bytes: u64| {
            let (Envelope { sender, sequence, body, .. }, _) = Envelope::read(message)?;
            verifier
                .admits((sender, sequence), message.split_first_chunk()?, bytes)
                .then_some(())?;
            let place = body.unwrap_or(Place { region: Region::Inbox, offset: 0 });
            Some((memory.landing(sender as usize, place, bytes)?, reader))
        };
        Ok(Links {
            // SAFETY: every landing place is in the mailbox, which the caller keeps, or is lent.
            channel: unsafe { Channel::open((device, devices), puts, Box::new(landing)) }?,
            mailbox: mailbox.clone(),
            rank,
            signer,
            log: options.log.clone(),
            rdma_ports: devices.rdma_ports.join(", "),
            directory: Vec::new(),
            links: Vec::new(),
            by_rank: FxHashMap::default(),
            unflushed: Vec::new(),
            connecting: VecDeque::new(),
            connecting_limit: LONGEST_CONNECTING.min(options.bounded_timeout() / 2),
            beat: (options.bounded_timeout() / BEATS_IN_TIMEOUT).max(SHORTEST_BEAT),
            next_beat: Instant::now(),
            left: None,
            trouble: None,
            pair_pool: PairPool::default(),
            put_bytes: 0,
        })
    }

    /// From here on, bodies for a peer's [`Region::GpuInbox`] leave as puts.
    ///
    /// # Safety
    /// The links were opened for this type of memory, and the slots' `allocation` outlives them.
    pub unsafe fn register(
        &mut self,
        slots: GpuSlots,
        allocation: Range<Address>,
        kind: MemoryType,
    ) -> Result<()> {
        (self.mailbox.gpu_slots, self.pair_pool) = (Some(slots), PairPool::new(slots.places()));
        // SAFETY: as the caller promises.
        unsafe { self.channel.register(allocation, kind) }
    }

    /// # Safety
    /// `address` is what the next rank's links gave.
    pub unsafe fn introduce(&mut self, host: &str, address: &[u8]) {
        self.directory.push((host.into(), address.into()));
    }

    pub fn ranks(&self) -> usize {
        self.directory.len()
    }

    fn name(&self, peer: usize) -> String {
        format!("rank {peer} on {}", self.directory[peer].0)
    }

    /// Connects to `peer` unless that is done, and gives the index of its link.
    pub fn link_to(&mut self, peer: usize) -> usize {
        if let Some(&index) = self.by_rank.get(&peer) {
            return index;
        }
        // SAFETY: as the caller of `introduce` has promised.
        let connection = unsafe { self.channel.connect(&self.directory[peer].1, &self.name(peer)) };
        let connection = connection.map_err(|error| _ = self.trouble.get_or_insert(error)).ok();
        connection.into_iter().for_each(|it| self.log_transport(it, peer));
        self.connecting.push_back((self.links.len(), Instant::now() + self.connecting_limit));
        let gone = connection.is_none();
        self.links.push(Link { rank: peer, connection, gone, closed: gone, ..Link::default() });
        *self.by_rank.entry(peer).or_insert(self.links.len() - 1)
    }

    /// UCX falls back from RDMA to TCP without a word.
    fn log_transport(&self, connection: usize, peer: usize) {
        let (lanes, ports) = (self.channel.lanes(connection), &self.rdma_ports);
        self.log.info(self.rank, format_args!("connected to {} by {lanes}", self.name(peer)));
        if lanes.are_all_tcp() && !ports.is_empty() {
            self.log.unhonoured(format_args!(
                "TCP carries data between hosts, though RDMA ports are active ({ports}): UCX lacks its verbs \
                 module (ucx-ib on Red Hat), or those ports do not reach every host; NCCL_IB_DISABLE=1 asks for TCP"
            ));
        }
    }

    /// Adds to the next message for `peer`.
    pub fn tell(&mut self, peer: usize, item: Item<'_>) {
        let index = self.link_to(peer);
        let link = &mut self.links[index];
        if link.closed {
            return;
        }
        let start = link.items.len();
        link.items = postcard::to_extend(&item, std::mem::take(&mut link.items))
            .expect("a vector takes any item");
        link.closed = matches!(item, Item::Goodbye);
        if link.items.len() > if link.body.is_some() { ITEMS_BESIDE_BODY } else { ITEMS_ALONE } {
            let last = link.items.split_off(start);
            self.post(index);
            self.links[index].items = last;
        }
        self.unflushed.extend((self.unflushed.last() != Some(&index)).then_some(index));
    }

    pub fn tell_all(&mut self, item: Item<'_>) {
        (0..self.links.len()).for_each(|index| self.tell(self.links[index].rank, item));
    }

    /// # Safety
    /// The bytes may be read until nothing is [`Links::unsent`], or the links are dropped. If they go to the peer's
    /// [`Region::GpuInbox`], they and their place lie in the two ranks' [`GpuSlots`].
    pub unsafe fn send(&mut self, peer: usize, bytes: Range<Address>, place: Place) {
        // The host cannot read a GPU's memory, so even a few bytes of it need a put.
        let (index, is_put) = (self.link_to(peer), matches!(place.region, Region::GpuInbox));
        let longest = if is_put { u64::MAX } else { self.channel.longest_body };
        if !is_put && bytes.end - bytes.start <= LONGEST_INLINE {
            // SAFETY: as the caller promises.
            return self.tell(
                peer,
                Item::Bytes(place, unsafe {
                    list(bytes.start, (bytes.end - bytes.start) as usize)
                }),
            );
        } else if self.links[index].closed {
            return;
        }
        for start in bytes.clone().step_by(longest as usize) {
            if self.links[index].body.is_some() || self.links[index].items.len() > ITEMS_BESIDE_BODY
            {
                self.post(index);
            }
            let place = Place { offset: place.offset + (start - bytes.start), ..place };
            self.links[index].body =
                Some((place, start..bytes.end.min(start.saturating_add(longest))));
        }
        self.unflushed.push(index);
    }

    pub fn send_header(
        &mut self,
        peer: usize,
        CallHeader { call, program, output: stamp, .. }: CallHeader,
        lends_output: bool,
    ) {
        let index = self.link_to(peer);
        self.links[index].headers_sent += 1;
        self.tell(peer, Item::CallHeader { call, program, stamp, lends_output });
    }

    /// Whether a peer is in the call that has this header, and lends its output. `None` until its own header has come.
    pub fn lends(&mut self, peer: usize, own: CallHeader) -> Option<bool> {
        let index = self.link_to(peer);
        let Link { headers_sent, headers_heard, loans, .. } = &self.links[index];
        (headers_heard >= headers_sent).then(|| {
            loans[*headers_sent as usize % 2] == Some((own.call, own.program >> REFUSALS_BIT))
        })
    }

    /// A neighbour's vote in the call with this number, once it has come.
    pub fn vote_of(&mut self, peer: usize, call: u64) -> Option<bool> {
        let index = self.link_to(peer);
        self.links[index].votes.retain(|&number, _| number >= call);
        self.links[index].votes.get(&call).copied()
    }

    /// Tells `peer` of this rank's place for their sends, unless it knows. So a receiver connects too, and learns of a
    /// sender that dies before its first message. True if the peer has yet to answer.
    pub fn offer_place(&mut self, peer: usize) -> bool {
        if let Some(place) = self.pair_pool.offer(peer) {
            self.tell(peer, Item::PairPlace(place));
        }
        self.awaits_place(peer)
    }

    pub fn awaits_place(&self, peer: usize) -> bool {
        matches!(self.pair_pool.standing(peer), Some(Standing::Offered(_))) && !self.is_gone(peer)
    }

    /// This rank's place and the peer's, if their sends go by puts. The log says which way they go.
    pub fn places_with(&self, peer: usize) -> Option<(u64, u64)> {
        let log = |way: &dyn std::fmt::Display| {
            self.log.info(self.rank, format_args!("sends to and from {} {way}", self.name(peer)))
        };
        match self.pair_pool.standing(peer)? {
            Standing::Put { ours, theirs } => {
                log(&"go from GPU memory to GPU memory");
                return Some((ours, theirs));
            }
            Standing::Staged { is_own_pool_empty } => log(&format_args!(
                "are staged in host memory, since rank {} has given its GPU memory for sends to other peers",
                if is_own_pool_empty { self.rank } else { peer }
            )),
            Standing::Offered(_) => {}
        }
        None
    }

    fn post(&mut self, index: usize) {
        let link = &mut self.links[index];
        let Some(connection) =
            link.connection.filter(|_| link.body.is_some() || !link.items.is_empty())
        else {
            return;
        };
        let put = link.body.take_if(|it| matches!(it.0.region, Region::GpuInbox));
        let (place, body) = link.body.take().unzip();
        let (body, mut room) = (body.unwrap_or_default(), [0; 64]);
        let envelope = Envelope {
            sender: self.rank as u32,
            sequence: link.sent,
            follows_gap: link.has_gap,
            body: place,
        };
        let envelope =
            postcard::to_slice(&envelope, &mut room).expect("an envelope is a few numbers");
        let tag =
            tags::tag(&self.signer, link.rank, [envelope, &link.items], body.end - body.start);
        link.sent_bytes += link.items.len() as u64 + (body.end - body.start);
        let header = [&tag[..], envelope, &link.items];
        match put.zip(self.mailbox.gpu_slots) {
            Some(((place, bytes), slots)) => {
                link.sent_bytes += bytes.end - bytes.start;
                self.put_bytes += bytes.end - bytes.start;
                // SAFETY: the caller of `send` vouches for both ranges.
                unsafe {
                    self.channel.put(connection, &header, bytes, slots.offset_of(place.offset))
                }
            }
            // SAFETY: the body is empty, or the caller of `send` vouches for it.
            None => unsafe { self.channel.send(connection, &header, body) },
        }
        link.items.clear();
        link.sent += 1;
    }

    /// Sends all that has been gathered.
    pub fn flush(&mut self) {
        (0..self.unflushed.len()).for_each(|at| self.post(self.unflushed[at]));
        self.unflushed.clear();
    }

    /// Does what can be done without waiting. True if more than a heartbeat has arrived.
    pub fn progress(&mut self) -> bool {
        let now = Instant::now();
        if now >= self.next_beat {
            self.beat();
        }
        while let Some(&(index, _)) = self.connecting.front().filter(|it| now >= it.1) {
            self.connecting.pop_front();
            if self.links[index].connection.is_some_and(|it| self.channel.is_connecting(it)) {
                let (limit, ports) = (self.connecting_limit, &self.rdma_ports);
                self.lose(index, &format!(
                    "{ports} did not reach it in {limit:?}; see NCCL_IB_HCA, NCCL_IB_GID_INDEX and NCCL_CROSS_NIC"
                ));
            }
        }
        self.flush();
        let mut arrived = false;
        loop {
            let (events, busy) = self.channel.progress();
            events.into_iter().for_each(|event| arrived |= self.handle(event));
            if arrived || !busy {
                self.flush();
                return arrived;
            }
        }
    }

    fn handle(&mut self, event: Event) -> bool {
        // A connection that could not be made on every rail has no link.
        let on = |connection| self.links.iter().position(|it| it.connection == Some(connection));
        match event {
            Event::Arrived(message) => return self.accept(message),
            Event::Broken(connection, reason) => {
                on(connection).into_iter().for_each(|index| self.lose(index, &reason))
            }
            Event::Unsent(connection, reason) => {
                let Some(index) = on(connection) else { return false };
                self.links[index].has_gap = true;
                self.fail_on(index, "send to", &reason);
            }
            Event::Unreceived { header, reason, is_connection_lost } => {
                match Envelope::read(&header).map(|it| self.link_to(it.0.sender as usize)) {
                    Some(index) if is_connection_lost => self.lose(index, &reason),
                    Some(index) => self.fail_on(index, "receive from", &reason),
                    None => {}
                }
            }
            Event::Failed(reason) => self.fail("wait for messages", &reason),
        }
        false
    }

    fn beat(&mut self) {
        self.next_beat = Instant::now() + self.beat;
        self.tell_all(Item::Heartbeat);
        for index in 0..self.links.len() {
            self.links[index].silent_beats += 1;
            if self.links[index].silent_beats == SILENT_BEATS {
                let silence = self.beat * (SILENT_BEATS - 1);
                self.lose(index, &format!("nothing has come for {silence:?} (MSCCL_TIMEOUT)"));
            }
        }
    }

    fn lose(&mut self, index: usize, reason: &str) {
        let link = &mut self.links[index];
        if !link.gone {
            (link.gone, link.closed) = (true, true);
            let message =
                format!("rank {} lost {}: {reason}", self.rank, self.name(self.links[index].rank));
            self.trouble.get_or_insert(Error::remote(message));
        }
    }

    /// The connection lives, so the peer is not at fault, and can still be told.
    fn fail_on(&mut self, index: usize, action: &str, reason: &str) {
        if !self.links[index].gone {
            self.fail(&format!("{action} {}", self.name(self.links[index].rank)), reason);
        }
    }

    fn fail(&mut self, action: &str, reason: &str) {
        let message = format!("UCX on rank {} cannot {action}: {reason}", self.rank);
        self.trouble.get_or_insert(Error::new(ErrorKind::System, message));
    }

    fn accept(&mut self, message: Vec<u8>) -> bool {
        let Some((envelope, _)) = Envelope::read(&message) else { return false };
        let (index, mut has_news) = (self.link_to(envelope.sender as usize), false);
        self.links[index].silent_beats = 0;
        if envelope.follows_gap {
            return self.deliver(index, &message, |it| matches!(it, Item::Failure(_)));
        }
        self.links[index].early.insert(envelope.sequence, message);
        loop {
            let link = &mut self.links[index];
            let Some(message) = link.early.remove(&link.delivered) else { return has_news };
            link.delivered += 1;
            has_news |= self.deliver(index, &message, |it| !matches!(it, Item::Heartbeat))
                || envelope.body.is_some();
        }
    }

    /// Lets the message's `wanted` items take effect. True if it has any.
    fn deliver(&mut self, index: usize, message: &[u8], wanted: fn(&Item<'_>) -> bool) -> bool {
        let (mut items, mut has_any) = (Envelope::read(message).map_or(&[][..], |it| it.1), false);
        while let Ok((item, rest)) = postcard::take_from_bytes(items) {
            if wanted(&item) && self.apply(index, item).is_none() {
                self.fail_on(index, "receive from", "there is no memory for its message");
            }
            (items, has_any) = (rest, has_any || wanted(&item));
        }
        has_any
    }

    fn apply(&mut self, index: usize, item: Item<'_>) -> Option<()> {
        let (link, mailbox) = (&mut self.links[index], &self.mailbox);
        let peer = link.rank;
        let store = |place, value| {
            let at = mailbox.landing(peer, place, 8).filter(|it| it.is_multiple_of(8))?;
            // SAFETY: the place is an aligned word of the mailbox.
            unsafe { word(at) }.store(value, Release);
            Some(())
        };
        match item {
            Item::Bytes(place, bytes) => {
                // SAFETY: the place is the peer's to write, until the flag that follows.
                unsafe { list_mut(mailbox.landing(peer, place, bytes.len() as u64)?, bytes.len()) }
                    .copy_from_slice(bytes);
            }
            Item::Word(place, value) => store(place, value)?,
            Item::Lines(lines) => lines.unpack(mailbox, peer)?,
            Item::CallHeader { call, program, stamp, lends_output } => {
                let start = header_offset(
                    mailbox.layout.half_bytes as u32,
                    link.headers_heard,
                    peer as u32,
                );
                let words = tagged(
                    CallHeader { call, program, input: 0, output: stamp },
                    link.headers_heard,
                );
                link.headers_heard += 1;
                link.loans[link.headers_heard as usize % 2] =
                    lends_output.then_some((call, program >> REFUSALS_BIT));
                (start..).step_by(8).zip(words).try_for_each(|(offset, it)| {
                    store(Place { region: Region::Inbox, offset }, it)
                })?;
            }
            Item::Vote { call, is_direct } => _ = link.votes.insert(call, is_direct),
            Item::Left { rank, calls } => self.spread_departure(rank as usize, calls),
            Item::Failure(reason) => {
                link.has_ended_trial = true;
                self.trouble.get_or_insert(Error::remote(reason));
            }
            Item::Goodbye => {
                link.gone = true;
                self.tell(peer, Item::Goodbye);
            }
            Item::PairPlace(theirs) => {
                if let Some(answer) = self.pair_pool.hear(peer, theirs) {
                    self.tell(peer, Item::PairPlace(answer));
                }
            }
            Item::EndOfTrial => link.has_ended_trial = true,
            Item::Heartbeat => {}
        }
        Some(())
    }

    /// Only the earliest departure is passed on, so a whole job that ends sends one such item on each connection.
    pub fn spread_departure(&mut self, rank: usize, calls: u64) {
        if self.left.is_none_or(|it| calls < it.0) {
            self.left = Some((calls, rank));
            self.tell_all(Item::Left { rank: rank as u32, calls });
        }
    }

    /// Why a rank that has started so many `calls` cannot go on, if the links know of a reason.
    pub fn trouble(&self, calls: u64) -> Option<Error> {
        let absent = self.left.filter(|it| it.0 < calls).map(|it| self.name(it.1));
        let absent = absent.map(|name| {
            Error::remote(format!("{name} has left, and rank {} makes another call", self.rank))
        });
        absent.or_else(|| self.trouble.clone())
    }

    pub fn all_heard(&self) -> bool {
        self.links.iter().all(|link| link.delivered > 0)
    }

    /// Whether every peer's trial of puts has ended, well or not.
    pub fn have_ended_trial(&self) -> bool {
        self.links.iter().all(|link| link.gone || link.has_ended_trial)
    }

    /// The peers that wait in vain for a message which could not be sent.
    pub fn with_gaps(&self) -> impl Iterator<Item = usize> {
        self.links.iter().filter(|link| link.has_gap).map(|link| link.rank)
    }

    /// Whether `peer` has said goodbye, or is lost.
    pub fn is_gone(&self, peer: usize) -> bool {
        self.by_rank.get(&peer).is_some_and(|&index| self.links[index].gone)
    }

    pub fn all_gone(&self) -> bool {
        self.links.iter().all(|link| link.gone)
    }

    /// A peer for which a message has yet to leave.
    pub fn unsent(&self) -> Option<usize> {
        let connection = self.channel.unsent()?;
        self.links.iter().find(|it| it.connection == Some(connection)).map(|it| it.rank)
    }

    pub fn traffic(&self) -> Traffic {
        Traffic {
            messages: self.links.iter().map(|it| it.sent).sum(),
            bytes: self.links.iter().map(|it| it.sent_bytes).sum(),
            put_bytes: self.put_bytes,
            announced: 0,
            connections: self.links.iter().map(|it| it.rank).collect(),
        }
    }

    /// Descriptors that tell of work, and how long they may be waited for. `None` if there is work.
    pub fn arm(&mut self) -> Option<(Vec<RawFd>, Duration)> {
        let next = self.connecting.front().map_or(self.next_beat, |it| it.1.min(self.next_beat));
        Some((self.channel.arm()?, next.saturating_duration_since(Instant::now())))
    }
}
