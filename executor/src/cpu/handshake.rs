//! The handshake of a collective call on the CPU. It is the twin of `kernels/device/handshake.h`, which says
//! what the headers are for.
//!
//! One thread makes all of a rank's calls here, so it simply counts the headers that it has swapped with each
//! peer, and the lags in the lists of peers are not used.

use super::{Tally, Turn, fault, list, list_mut, word};
use crate::Address;
use msccl_kernels::records::*;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// A header as it travels, with the count of the pair's earlier headers in each word.
pub(crate) fn tagged(header: CallHeader, count: u64) -> [u64; 4] {
    bytemuck::cast::<_, [u64; 4]>(header).map(|it| it << 8 | count & 0xff | 0x80)
}

/// Where in an arena that header goes.
pub(crate) fn header_offset(half_bytes: u32, count: u64, sender: u32) -> u64 {
    count % 2 * u64::from(half_bytes) + u64::from(sender) * size_of::<CallHeader>() as u64
}

pub(super) struct Handshake<'a> {
    launch: &'a Launch,
    /// Zero until the call has started.
    epoch: u64,
    /// What this rank's headers say, besides the signature's call and the addresses.
    program: u64,
    stamp: u64,
    peers: &'a [Peer],
    /// Those of the call before, if they are others.
    former: &'a [Peer],
    /// So many of the peers, and then of the former, are known to be in this call.
    heard: usize,
}

impl<'a> Handshake<'a> {
    pub fn new(launch: &'a Launch) -> Self {
        Handshake { launch, epoch: 0, program: 0, stamp: 0, peers: &[], former: &[], heard: 0 }
    }

    /// Sends the headers, unless that is done, and gives the epoch of this call.
    ///
    /// # Safety
    /// The memory that the launch names is live, here and in all later uses.
    #[inline]
    pub unsafe fn start(&mut self) -> u64 {
        if self.epoch == 0 {
            // SAFETY: as the caller promises.
            unsafe { self.send_headers() };
        }
        self.epoch
    }

    /// Whether the call may write to its peers' arenas only once it has heard them.
    pub fn lacks_credits(&self) -> bool {
        !self.former.is_empty()
    }

    /// The peers and then the former ones, each with its number among those. This rank is left out, since its
    /// own header would take the cache line from a peer that is writing there.
    fn partners(&self, first: usize) -> impl Iterator<Item = (usize, &'a Peer)> + use<'a> {
        let (peers, rank) = (self.peers, self.launch.rank);
        let is_repeated = move |number: usize, it: &Peer| {
            number >= peers.len() && peers.binary_search_by_key(&it.rank, |it| it.rank).is_ok()
        };
        peers
            .iter()
            .chain(self.former)
            .enumerate()
            .skip(first)
            .filter(move |&(number, it)| it.rank != rank && !is_repeated(number, it))
    }

    fn swapped(&self, peer: &Peer) -> Address {
        self.launch.watch.counters + size_of::<Counters>() as u64 + 8 * u64::from(peer.rank)
    }

    unsafe fn send_headers(&mut self) {
        let launch = self.launch;
        // SAFETY: as for `start`.
        unsafe {
            let epoch = word(launch.epochs).load(Relaxed);
            let rounds = u64::from(launch.first.tiles.max(launch.second.tiles));
            word(launch.epochs).store(((epoch >> 8) + rounds) << 8 | (epoch + 1) & 0xff, Relaxed);
            let counters = &mut list_mut::<Counters>(launch.watch.counters, 1)[0];
            counters.calls += 1;
            let listed = |at: Address| list::<Peer>(at, list::<Peer>(at, 1)[0].count as usize);
            let former = std::mem::replace(&mut counters.peers, launch.peers);
            let refusals = (counters.refused & 0xff) << REFUSALS_BIT;
            let program =
                launch.watch.program | u64::from(launch.flags & LAUNCH_OFFERS_BUFFERS) | refusals;
            *self = Handshake {
                epoch,
                program: (program ^ (epoch + (counters.refused >> 8)) << FINGERPRINT_BIT) << 8 >> 8,
                stamp: if launch.stamp == 0 {
                    0
                } else {
                    word(launch.stamp).load(Relaxed) << 8 >> 8
                },
                peers: listed(launch.peers),
                former: if former == launch.peers { &[] } else { listed(former) },
                ..*self
            };
            if self.lacks_credits() {
                super::tell_mechanism(launch, RAN_NEW_PEERS);
            }
            self.wipe_if_due();
            if launch.notices != 0 {
                // The calling thread also runs the proxy, which has therefore read the notice that this replaces.
                let notice = (launch.notices as *mut Notice).add(epoch as usize & 1);
                ((*notice).launch, (*notice).program, (*notice).stamp) =
                    (*launch, self.program, self.stamp);
                word(notice as Address).store(epoch, Release);
            }
            self.partners(0).for_each(|(_, peer)| self.send_header(peer));
        }
    }

    /// The headers of rings have flags of 31 bits. Until this rank sends its own, no peer has a credit for the other half.
    unsafe fn wipe_if_due(&self) {
        let (launch, round, other) = (self.launch, self.epoch >> 8, !self.epoch & 1);
        // SAFETY: as for `start`.
        unsafe {
            let wiped = word(launch.wiped + 8 * other);
            if round - wiped.load(Relaxed) >= WIPE_ROUNDS.into() {
                let start = other * u64::from(launch.half_bytes) + u64::from(launch.ll_offset);
                for memory in [launch.arena, launch.inbox].into_iter().filter(|&it| it != 0) {
                    list_mut::<u8>(memory + start, launch.ll_bytes as usize).fill(0);
                }
                wiped.store(round, Relaxed);
            }
        }
    }

    unsafe fn send_header(&self, peer: &Peer) {
        let launch = self.launch;
        // SAFETY: as for `start`.
        unsafe {
            let mapped = |buffer: Address, offsets: Address| match offsets {
                0 => buffer,
                _ => buffer.wrapping_add(word(offsets + 8 * u64::from(peer.rank)).load(Relaxed)),
            };
            let header = CallHeader {
                call: launch.watch.call,
                program: self.program,
                input: mapped(launch.input, launch.input_peer_offsets),
                output: if launch.stamp == 0 {
                    mapped(launch.output, launch.output_peer_offsets)
                } else {
                    self.stamp
                },
            };
            let count = word(self.swapped(peer)).load(Relaxed);
            word(self.swapped(peer)).store(count + 1, Relaxed);
            let at = peer.arena + header_offset(launch.half_bytes, count, launch.rank);
            (at..)
                .step_by(8)
                .zip(tagged(header, count))
                .for_each(|(at, value)| word(at).store(value, Release));
        }
    }

    /// A peer's header for this call, once it has come.
    #[inline]
    unsafe fn header_of(&self, peer: &Peer) -> Option<CallHeader> {
        // SAFETY: as for `start`.
        let read = |at: Address| unsafe { word(at) }.load(Acquire);
        let count = read(self.swapped(peer)) - 1;
        let at = peer.arrivals + header_offset(self.launch.half_bytes, count, peer.rank);
        let words = [0, 8, 16, 24].map(|offset| read(at + offset));
        words
            .iter()
            .all(|&it| it as u8 == count as u8 | 0x80)
            .then(|| bytemuck::cast(words.map(|it| it >> 8)))
    }

    /// Hands each peer's rank and header to `take` in turn. Gives `None` once all have come and agree with this call.
    ///
    /// # Safety
    /// As for [`Handshake::start`], which has been called.
    #[inline]
    pub unsafe fn hear(&mut self, mut take: impl FnMut(usize, CallHeader)) -> Option<Turn> {
        let mut absent = None;
        // An absent peer may be waiting for others because its call differs, and only a later peer can show that.
        for (number, peer) in self.partners(self.heard) {
            // SAFETY: as the caller promises.
            match (unsafe { self.header_of(peer) }, peer.rank as usize) {
                (None, rank) => _ = absent.get_or_insert(Turn::Blocked(fault(CAUSE_ABSENT, rank))),
                (Some(header), rank) => match self.disagreement(header) {
                    Some((cause, detail, more_detail)) => {
                        return Some(Turn::Failed(Report {
                            detail,
                            more_detail,
                            ..fault(cause, rank)
                        }));
                    }
                    None if absent.is_none() => {
                        take(rank, header);
                        self.heard = number + 1;
                    }
                    None => {}
                },
            }
        }
        if absent.is_some() {
            // SAFETY: as the caller promises.
            unsafe {
                Tally::of(&self.launch.watch, self.launch.flags).inspect(|it| it.note_wait())
            };
        }
        absent
    }

    /// Whether all peers that store to the arena are known to be in this call.
    ///
    /// # Safety
    /// As for [`Handshake::hear`].
    pub unsafe fn has_heard_arena_peers(&self) -> bool {
        let mut peers = self.partners(self.heard).filter(|it| it.1.arrivals == self.launch.arena);
        peers.all(|it| {
            // SAFETY: as the caller promises.
            unsafe { self.header_of(it.1) }.is_some_and(|it| self.disagreement(it).is_none())
        })
    }

    /// The cause, and the two details of its report.
    #[inline]
    fn disagreement(&self, heard: CallHeader) -> Option<(u32, u64, u64)> {
        let Watch { call, program, .. } = self.launch.watch;
        let [theirs, ours] = [heard.program, self.program].map(|it| it >> REFUSALS_BIT & 0xff);
        if theirs != ours {
            Some((CAUSE_REFUSED, theirs, ours))
        } else if heard.call != call || (heard.program ^ self.program) >> REFUSALS_BIT != 0 {
            Some((CAUSE_MISMATCH, heard.call, heard.program ^ self.program ^ program))
        } else {
            let differs = self.launch.stamp != 0 && heard.output != self.stamp;
            differs.then_some((CAUSE_OTHER_DISPATCH, heard.output, self.stamp))
        }
    }

    /// Names the peers whose headers have yet to come.
    ///
    /// # Safety
    /// As for [`Handshake::start`].
    pub unsafe fn awaited(&self, peer: &mut dyn FnMut(usize)) {
        // SAFETY: as the caller promises.
        let absent =
            self.partners(self.heard).filter(|it| unsafe { self.header_of(it.1) }.is_none());
        absent.for_each(|it| peer(it.1.rank as usize));
    }
}
