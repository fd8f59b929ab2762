//! This rank's connections to the ranks of other hosts. Each raises its flags in the order in which
//! they were sent, and only after all data that was sent before them has landed.

use super::Mailbox;
use super::tags::{self, Tag, Verifier};
use crate::{Address, Error, ErrorKind, Result};
use bytemuck::{Pod, Zeroable};
use msccl_base::lock;
use msccl_kernels::records::{Greeting, PROGRAM_OWN_BITS};
use msccl_transport::Signer;
use msccl_transport::ucx::{Bell, Channel, Event, Rdma};
use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// A peer is lost after this many of our heartbeats with no sign of it. Counting beats and not
/// seconds spares a job that was suspended as a whole.
const SILENT_BEATS: u32 = 6;
/// So that loss shows before any wait times out, and the error names the rank at fault.
const BEATS_IN_TIMEOUT: u32 = 8;
const SHORTEST_BEAT: Duration = Duration::from_millis(250);
/// Every transport takes a header of this much more than a note.
const LONGEST_REASON: usize = 512;

const DATA: u32 = 0;
const FLAG: u32 = 1;
const GREETING: u32 = 2;
const HEARTBEAT: u32 = 3;
const GOODBYE: u32 = 4;
/// The reason follows the note.
const FAILURE: u32 = 5;
/// A failure that does not wait for its turn, since an earlier message could not be sent.
const FAILURE_AFTER_GAP: u32 = 6;

/// The header of every message.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Note {
    /// Shows that the rest of the header comes from a rank of this communicator.
    tag: Tag,
    sequence: u64,
    sender: u32,
    kind: u32,
    /// Zero, or the number of the call whose output a greeting lends, or the body is for.
    call: u64,
    /// Offsets in the receiver's inbox, or the first in that output.
    body: u64,
    flag: u64,
    value: u64,
    /// The second and the last word of a greeting, without their tags.
    program: u64,
    stamp: u64,
}

impl Note {
    /// Also gives the rest of the header.
    fn read(header: &[u8]) -> Option<(Note, &[u8])> {
        let (note, rest) = header.split_at_checked(size_of::<Note>())?;
        Some((bytemuck::pod_read_unaligned(note), rest))
    }
}

/// Bytes, and their offset in a peer's inbox or in the output that it lends.
#[derive(Clone, Default)]
pub(super) struct Parcel {
    pub bytes: Range<Address>,
    pub offset: u64,
    pub for_output: bool,
}

/// The number of the latest call, and its output, if it lends that.
type Loan = Arc<Mutex<Option<(u64, Range<Address>)>>>;

#[derive(Default)]
struct Link {
    rank: usize,
    name: String,
    sent: u64,
    delivered: u64,
    /// Headers that came before their turn, by sequence.
    early: BTreeMap<u64, Vec<u8>>,
    greetings: u64,
    /// Its latest even and odd greetings, if they lend.
    loans: [Option<(u64, u64)>; 2],
    silent_beats: u32,
    /// A message could not be sent, so the turn of those after it never comes.
    has_gap: bool,
    /// We have said goodbye, and send nothing more.
    closed: bool,
    /// It has said goodbye, or is lost.
    gone: bool,
}

pub(super) struct Links {
    channel: Channel,
    mailbox: Mailbox,
    rank: usize,
    signer: Signer,
    /// In the order of their ranks, which is also that of the channel's connections.
    links: Vec<Link>,
    calls: u64,
    /// Of the latest call.
    greeting: (u64, u64),
    loan: Loan,
    beat: Duration,
    next_beat: Instant,
    /// The first loss of a peer, failure of UCX, or failure that a peer has told of.
    trouble: Option<Error>,
}

impl Links {
    /// # Safety
    /// The mailbox's memory outlives the result.
    pub unsafe fn open(
        mailbox: &Mailbox,
        (device, rdma): (usize, &Rdma),
        rank: usize,
        signer: Signer,
        timeout: Duration,
    ) -> Result<Links> {
        let (inbox, loan) = (mailbox.inbox..mailbox.inbox + mailbox.layout.bytes, Loan::default());
        let (lent, mut verifier) = (Arc::clone(&loan), Verifier::new(signer.clone(), rank));
        let landing = move |header: &[u8], bytes: u64| {
            let (note, _) = Note::read(header)?;
            let tagged = header.split_first_chunk()?;
            verifier.admits((note.sender, note.sequence), tagged, bytes).then_some(())?;
            let within = |memory: &Range<Address>, offset: u64, bytes| {
                (offset.checked_add(bytes)? <= memory.end - memory.start)
                    .then(|| memory.start + offset)
            };
            let flag_bytes = if note.kind == GREETING { size_of::<Greeting>() as u64 } else { 8 };
            within(&inbox, note.flag, flag_bytes).filter(|flag| flag % 8 == 0)?;
            if note.call == 0 || bytes == 0 {
                return within(&inbox, note.body, bytes);
            }
            within(&lock(&lent).as_ref().filter(|it| it.0 == note.call)?.1, note.body, bytes)
        };
        Ok(Links {
            // SAFETY: every landing place is in the inbox, which the caller keeps, or is lent.
            channel: unsafe { Channel::open(device, rdma, Box::new(landing)) }?,
            mailbox: mailbox.clone(),
            rank,
            signer,
            links: Vec::new(),
            calls: 0,
            greeting: (0, 0),
            loan,
            beat: (timeout / BEATS_IN_TIMEOUT).max(SHORTEST_BEAT),
            next_beat: Instant::now(),
            trouble: None,
        })
    }

    pub fn address(&self) -> Result<Vec<u8>> {
        self.channel.address()
    }

    /// Peers are added in the order of their ranks.
    ///
    /// # Safety
    /// `address` is what that rank's links gave.
    pub unsafe fn connect(&mut self, rank: usize, host: &str, address: &[u8]) -> Result<()> {
        let name = format!("rank {rank} on {host}");
        // SAFETY: as the caller promises.
        unsafe { self.channel.connect(address, &name) }?;
        self.links.push(Link { rank, name, ..Link::default() });
        Ok(())
    }

    pub fn peers(&self) -> impl Iterator<Item = usize> {
        self.links.iter().map(|link| link.rank)
    }

    fn index_of(&self, peer: usize) -> Option<usize> {
        self.links.binary_search_by_key(&peer, |link| link.rank).ok()
    }

    fn link_to(&self, peer: usize) -> usize {
        self.index_of(peer).expect("every rank of another host has a link")
    }

    /// Sends a parcel, and then perhaps a value for the flag at some offset.
    ///
    /// # Safety
    /// The parcel may be read until nothing is [`Links::unsent`], or the links are dropped.
    pub unsafe fn send(&mut self, peer: usize, parcel: Parcel, flag: Option<(u64, u64)>) {
        let (index, Range { mut start, end }) = (self.link_to(peer), parcel.bytes);
        let call = if parcel.for_output { self.calls } else { 0 };
        let mut note = Note { kind: DATA, call, body: parcel.offset, ..Note::default() };
        let longest = self.channel.longest_body;
        while end - start > longest {
            self.post(index, note, &[], start..start + longest);
            (start, note.body) = (start + longest, note.body + longest);
        }
        let note = flag.map_or(note, |(flag, value)| Note { kind: FLAG, flag, value, ..note });
        self.post(index, note, &[], start..end);
    }

    /// Starts a call: gives every peer the first two words of a greeting and its stamp, at an offset.
    ///
    /// # Safety
    /// `output`, if it is lent, may be written by the peers' messages of this call.
    pub unsafe fn greet(
        &mut self,
        flag: u64,
        (value, program): (u64, u64),
        stamp: u64,
        output: Option<Range<Address>>,
    ) {
        (self.calls, self.greeting) = (self.calls + 1, (value, program >> PROGRAM_OWN_BITS));
        let call = if output.is_some() { self.calls } else { 0 };
        *lock(&self.loan) = output.map(|output| (call, output));
        self.tell_all(
            Note { kind: GREETING, call, flag, value, program, stamp, ..Note::default() },
            &[],
        );
    }

    /// Whether a peer is in the same call and lends its output. `None` until it has greeted.
    pub fn lends(&self, peer: usize) -> Option<bool> {
        let link = &self.links[self.link_to(peer)];
        (link.greetings >= self.calls)
            .then_some(link.loans[self.calls as usize % 2] == Some(self.greeting))
    }

    pub fn tell_failure(&mut self, reason: &str) {
        let reason = &reason.as_bytes()[..reason.len().min(LONGEST_REASON)];
        for index in 0..self.links.len() {
            let kind = if self.links[index].has_gap { FAILURE_AFTER_GAP } else { FAILURE };
            self.post(index, Note { kind, ..Note::default() }, reason, 0..0);
        }
    }

    /// A peer answers in kind once all that we have sent has landed.
    pub fn say_goodbye(&mut self) {
        self.tell_all(Note { kind: GOODBYE, ..Note::default() }, &[]);
    }

    fn tell_all(&mut self, note: Note, rest: &[u8]) {
        (0..self.links.len()).for_each(|index| self.post(index, note, rest, 0..0));
    }

    fn post(&mut self, index: usize, note: Note, rest: &[u8], body: Range<Address>) {
        let link = &mut self.links[index];
        if link.closed {
            return;
        }
        let mut note = Note { sequence: link.sent, sender: self.rank as u32, ..note };
        let untagged = &bytemuck::bytes_of(&note)[size_of::<Tag>()..];
        note.tag = tags::tag(&self.signer, link.rank, [untagged, rest], body.end - body.start);
        (link.sent, link.closed) = (link.sent + 1, note.kind == GOODBYE);
        // SAFETY: the body is empty, or `send`'s caller vouches for it.
        unsafe { self.channel.send(index, &[bytemuck::bytes_of(&note), rest], body) };
    }

    /// Does what can be done without waiting. True if more than a heartbeat has arrived.
    pub fn progress(&mut self) -> bool {
        let mut arrived = false;
        loop {
            let (events, busy) = self.channel.progress();
            for event in events {
                match event {
                    Event::Arrived(header) => arrived |= self.accept(header),
                    Event::Broken(index, reason) => self.lose(index, &reason),
                    Event::Unsent(index, reason) => {
                        self.links[index].has_gap = true;
                        self.fail_on(index, "send to", &reason);
                    }
                    Event::Unreceived { header, reason, is_connection_lost } => {
                        match self.sender_of(&header) {
                            Some((index, ..)) if is_connection_lost => self.lose(index, &reason),
                            Some((index, ..)) => self.fail_on(index, "receive from", &reason),
                            None => {}
                        }
                    }
                    Event::Failed(reason) => self.fail("wait for messages", &reason),
                }
            }
            if arrived || !busy {
                break;
            }
        }
        if Instant::now() >= self.next_beat {
            self.beat();
        }
        arrived
    }

    fn beat(&mut self) {
        self.next_beat = Instant::now() + self.beat;
        self.tell_all(Note { kind: HEARTBEAT, ..Note::default() }, &[]);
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
            let message = format!("rank {} lost {}: {reason}", self.rank, link.name);
            self.trouble.get_or_insert(Error::remote(message));
        }
    }

    /// The connection lives, so the peer is not at fault, and can still be told.
    fn fail_on(&mut self, index: usize, action: &str, reason: &str) {
        if !self.links[index].gone {
            self.fail(&format!("{action} {}", self.links[index].name), reason);
        }
    }

    fn fail(&mut self, action: &str, reason: &str) {
        let message = format!("UCX on rank {} cannot {action}: {reason}", self.rank);
        self.trouble.get_or_insert(Error::new(ErrorKind::System, message));
    }

    /// The index of the sender's link, the note, and the rest of the header.
    fn sender_of<'a>(&self, header: &'a [u8]) -> Option<(usize, Note, &'a [u8])> {
        let (note, rest) = Note::read(header)?;
        Some((self.index_of(note.sender as usize)?, note, rest))
    }

    fn accept(&mut self, header: Vec<u8>) -> bool {
        let Some((index, note, rest)) = self.sender_of(&header) else { return false };
        if note.kind == FAILURE_AFTER_GAP {
            self.deliver(index, Note { kind: FAILURE, ..note }, rest);
        }
        self.links[index].silent_beats = 0;
        self.links[index].early.insert(note.sequence, header);
        loop {
            let link = &mut self.links[index];
            let Some(header) = link.early.remove(&link.delivered) else { break };
            link.delivered += 1;
            Note::read(&header)
                .into_iter()
                .for_each(|(note, rest)| self.deliver(index, note, rest));
        }
        note.kind != HEARTBEAT
    }

    fn deliver(&mut self, index: usize, note: Note, rest: &[u8]) {
        let flag = self.mailbox.inbox + note.flag;
        match note.kind {
            FLAG => self.mailbox.word(flag).store(note.value, Release),
            GREETING => {
                // No addresses cross the network, so only a stamp follows the program.
                for (offset, word) in [(8, note.program), (16, 0), (24, note.stamp)] {
                    self.mailbox.word(flag + offset).store(word << 8 | note.value & 0xff, Release);
                }
                self.mailbox.word(flag).store(note.value, Release);
                let link = &mut self.links[index];
                link.greetings += 1;
                link.loans[link.greetings as usize % 2] =
                    (note.call != 0).then_some((note.value, note.program >> PROGRAM_OWN_BITS));
            }
            GOODBYE => {
                self.links[index].gone = true;
                self.post(index, Note { kind: GOODBYE, ..Note::default() }, &[], 0..0);
            }
            FAILURE => _ = self.trouble.get_or_insert(Error::remote(String::from_utf8_lossy(rest))),
            _ => {}
        }
    }

    /// Why this rank's calls cannot go on, if the links know of a reason.
    pub fn trouble(&self) -> Option<Error> {
        self.trouble.clone().or_else(|| {
            let absent = self.links.iter().find(|link| link.gone && link.greetings < self.calls)?;
            let (name, rank) = (&absent.name, self.rank);
            Some(Error::remote(format!("{name} has left, and rank {rank} makes another call")))
        })
    }

    pub fn all_heard(&self) -> bool {
        self.links.iter().all(|link| link.delivered > 0)
    }

    pub fn all_gone(&self) -> bool {
        self.links.iter().all(|link| link.gone)
    }

    /// A peer for which a message has yet to leave.
    pub fn unsent(&self) -> Option<usize> {
        self.channel.unsent().map(|index| self.links[index].rank)
    }

    pub fn bell(&self) -> Arc<Bell> {
        Arc::clone(&self.channel.bell)
    }

    /// A descriptor that tells of work, and how long it may be waited for. `None` if there is work.
    pub fn arm(&mut self) -> Option<(RawFd, Duration)> {
        Some((self.channel.arm()?, self.next_beat.saturating_duration_since(Instant::now())))
    }
}
