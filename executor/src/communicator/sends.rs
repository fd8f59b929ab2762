//! From a group's sends and receives to their launches.

use super::launcher::{Handshake, Work};
use super::overlap::Snapshots;
use super::watch::Signature;
use super::world::{Context, World};
use crate::operation::{MOST_BYTES, PerCall, Transfer};
use crate::{Address, Error, Result, Stream};
use msccl_compiler::{Protocol, Rank};
use msccl_devices::DeviceInternals;
use msccl_kernels::Routine;
use msccl_kernels::records::*;
use msccl_wiring::ArenaLayout;
use msccl_wiring::flows::{Carrier, LONGEST_STAGED, Lengths, SendGrid, plan_messages};
use rustc_hash::FxHashMap;
use std::cell::RefCell;

/// From this many bytes on a rank, a call no longer fits the cache beside its peers'.
pub(super) const STREAMED_BYTES: u64 = 4 << 20;

/// See the fields of these names in [`Message`].
#[derive(Clone, Copy)]
pub(super) struct Pair {
    local: Address,
    remote: Address,
    /// What stands for `local` and `remote` where the rings' slots are concerned. Only a pair whose data goes by
    /// puts has other memory for those.
    slots: [Address; 2],
    pub send_queue: Address,
    pub receive_queue: Address,
}

/// What a rank keeps for its sends and receives.
#[derive(Default)]
pub(super) struct Sends {
    /// Those that have been used, by peer.
    pairs: FxHashMap<usize, Pair>,
    pub snapshots: Snapshots,
    /// Whether a group has looked like an all-to-all.
    pub has_seen_all_to_all: bool,
}

impl Sends {
    pub fn prepare(
        &mut self,
        cx: &mut Context<'_>,
        transfers: &mut [Transfer],
        stream: Stream,
        mut emit: impl FnMut(Work),
    ) -> Result<()> {
        self.protect(cx, transfers, stream, &mut emit)?;
        let messages = self.messages(cx, transfers)?;
        cx.launch_messages(&messages, stream, &mut emit)
    }

    /// Checks the transfers, and first copies each send aside that a receive would overwrite.
    pub fn protect(
        &mut self,
        cx: &mut Context<'_>,
        transfers: &mut [Transfer],
        stream: Stream,
        emit: &mut impl FnMut(Work),
    ) -> Result<()> {
        transfers.iter().try_for_each(|it| check_transfer(it, cx.world.ranks))?;
        let copies = self.snapshots.protect(&cx.world.device, cx.world.rank, transfers)?;
        let copies = self.messages(cx, &copies)?;
        cx.launch_messages(&copies, stream, emit)
    }

    pub fn pair(&mut self, cx: &mut Context<'_>, peer: usize) -> Result<Pair> {
        if let Some(&pair) = self.pairs.get(&peer) {
            return Ok(pair);
        }
        let World { rank, paths, layout, arenas, .. } = cx.world;
        let offset = |of: usize| layout.pair_offset(paths.number_in_domain(Rank::new(of)));
        let mut queue = || cx.resources.control.store(&[0u8; QUEUE_CREDIT as usize + 8]);
        let (send_queue, receive_queue) = (queue()?, queue()?);
        let network = cx.network.filter(|_| cx.world.path_to(peer).is_network());
        let [[local, remote], slots] = match network {
            Some(network) => network.open_pair(peer)?,
            None => {
                [[cx.world.arrivals_from(peer) + offset(peer), arenas[peer] + offset(*rank)]; 2]
            }
        };
        let pair = Pair { local, remote, slots, send_queue, receive_queue };
        Ok(*self.pairs.entry(peer).or_insert(pair))
    }

    /// Comes when all ranks' arenas get new pages, and no call is pending. The done words there are zero again, so
    /// the pairs that use them count their messages from the start.
    pub fn restart_counts(&self, world: &World) -> Result<()> {
        let in_arena = self.pairs.iter().filter(|it| !world.path_to(*it.0).uses_inbox());
        in_arena.flat_map(|(_, it)| [it.send_queue, it.receive_queue]).try_for_each(|queue| {
            // SAFETY: a queue has a count for each team after its first word, and nothing uses them now.
            unsafe { world.device.driver().write(queue + 8, &[0; 8 * MAX_QUEUE_TEAMS as usize]) }
        })
    }

    fn messages(
        &mut self,
        cx: &mut Context<'_>,
        transfers: &[Transfer],
    ) -> Result<PerCall<Message>> {
        let rank = cx.world.rank;
        let own = |sends| transfers.iter().filter(move |it| it.peer == rank && it.sends == sends);
        if !own(true).map(|it| it.bytes).eq(own(false).map(|it| it.bytes)) {
            return Err(Error::usage(format!(
                "each send of rank {rank} to itself needs a receive of the same size in its group"
            )));
        }
        let copy = |(from, to): (&Transfer, &Transfer)| Message {
            buffer: from.buffer,
            bytes: from.bytes,
            remote: to.buffer,
            ..local_message(MESSAGE_COPY, rank)
        };
        let mut messages: PerCall<_> =
            own(true).zip(own(false)).filter(|it| it.0.bytes > 0).map(copy).collect();
        // An empty message travels too. Were it skipped, a peer that expects data would take the next.
        for &Transfer { sends, peer, buffer, bytes } in
            transfers.iter().filter(|it| it.peer != rank)
        {
            let Pair { local, remote, slots, send_queue, receive_queue } = self.pair(cx, peer)?;
            let (kind, queue) =
                if sends { (MESSAGE_SEND, send_queue) } else { (MESSAGE_RECEIVE, receive_queue) };
            let (path, carrier) = (cx.world.path_to(peer), carrier(cx.world, peer, bytes));
            let ring = if path.is_network() { SEND_RING_NETWORK } else { carrier.protocol() as u8 };
            let flags = match carrier {
                _ if path.uses_inbox() => MESSAGE_USES_INBOX,
                Carrier::Window(_) if bytes > LONGEST_STAGED => MESSAGE_MAY_BE_OFFERED,
                _ => 0,
            };
            messages.push(Message {
                buffer,
                bytes,
                data: slots[usize::from(sends)] + send_ring(&cx.world.layout, ring).offsets.slots,
                local,
                remote,
                queue,
                peer: peer as u16,
                kind,
                ring,
                flags,
                ..Message::default()
            });
        }
        Ok(messages)
    }
}

fn carrier(world: &World, peer: usize, bytes: u64) -> Carrier {
    world.carriers.carrier(world.path_to(peer), Lengths::of(bytes, LONGEST_STAGED))
}

/// `ring` is the field of a [`Message`].
fn send_ring(layout: &ArenaLayout, ring: u8) -> &SendRing {
    match ring {
        SEND_RING_NETWORK => &layout.network_pair.rings[RING_SIMPLE as usize],
        _ => &layout.host_pair.rings[usize::from(ring)],
    }
}

/// One that no peer takes part in.
fn local_message(kind: u8, rank: usize) -> Message {
    Message { kind, peer: rank as u16, ring: RING_SIMPLE as u8, ..Message::default() }
}

fn check_transfer(&Transfer { peer, buffer, bytes, .. }: &Transfer, ranks: usize) -> Result<()> {
    if peer >= ranks {
        return Err(Error::argument(format!("peer {peer} is not one of the {ranks} ranks")));
    } else if bytes > MOST_BYTES || (bytes > 0 && buffer == 0) {
        return Err(Error::argument(format!(
            "{bytes} bytes at {buffer:#x} are no buffer for rank {peer}"
        )));
    }
    Ok(())
}

impl Context<'_> {
    /// Writes words to the device in the order of the calls, and so in each replay of a graph. An odd last word is
    /// followed by a zero.
    pub(super) fn store_in_order(
        &mut self,
        address: Address,
        words: &[u64],
        stream: Stream,
        emit: &mut impl FnMut(Work),
    ) -> Result<()> {
        let blank = local_message(MESSAGE_STORE, self.world.rank);
        let store = |(pair, buffer): (&[u64], _)| Message {
            buffer,
            bytes: pair[0],
            remote: pair.get(1).copied().unwrap_or(0),
            ..blank
        };
        let stores: Vec<_> = words.chunks(2).zip((address..).step_by(16)).map(store).collect();
        self.launch_messages(&stores, stream, emit)
    }

    fn launch_messages(
        &mut self,
        messages: &[Message],
        stream: Stream,
        emit: &mut impl FnMut(Work),
    ) -> Result<()> {
        if messages.is_empty() {
            return Ok(());
        }
        let World { rank, ranks, layout, .. } = self.world;
        let rings = std::array::from_fn(|ring| *send_ring(layout, ring as u8));
        let cx = RefCell::new(self);
        let offer = |batch: &mut [Message]| cx.borrow_mut().offer_long_sends(batch, stream);
        plan_messages(
            messages,
            (*rank, *ranks),
            (layout.processor, &rings),
            offer,
            |batch, SendGrid { grid, by_warps }| {
                let config = cx.borrow().general_config(Routine::Sends, grid, Handshake::None)?;
                let bytes =
                    batch.iter().filter(|it| it.kind != MESSAGE_STORE).map(|it| it.bytes).sum();
                let tally =
                    cx.borrow_mut().resources.recorder.as_mut().map_or(0, |it| it.sends(&batch));
                // The kernel lets the next launch start once it sees that all partners have started. The proxies
                // do not carry that word, so a launch with a partner on another host never does so.
                let admits_next = batch.iter().all(|it| it.ring != SEND_RING_NETWORK)
                    && layout
                        .processor
                        .gpu()
                        .is_some_and(|it| it.overlaps(grid.workers, grid.threads));
                let launch = SendLaunch {
                    rings,
                    watch: Signature::of_transfers(bytes).sign(cx.borrow().faults.watch),
                    messages: batch.len() as u32,
                    flags: if by_warps { SENDS_BY_WARPS } else { 0 }
                        | if bytes >= STREAMED_BYTES { LAUNCH_STREAMS } else { 0 }
                        | if admits_next { LAUNCH_ADMITS_NEXT } else { 0 }
                        | tally,
                };
                emit(Work::Sends(config, launch, batch));
                Ok(())
            },
        )
    }

    /// A send that is read through a window ends only with its receive. So it is offered only if it would not fit
    /// its ring either, or if the launch awaits that peer anyway.
    fn offer_long_sends(&mut self, messages: &mut [Message], stream: Stream) -> Result<()> {
        for index in 0..messages.len() {
            let Message { buffer, bytes, peer, kind, flags, ring, .. } = messages[index];
            let is_awaited = |it: &Message| (it.kind, it.peer) == (MESSAGE_RECEIVE, peer);
            if kind == MESSAGE_SEND
                && flags & MESSAGE_MAY_BE_OFFERED != 0
                && (bytes
                    > self.world.layout.host_pair.buffered_bytes(Protocol::ALL[usize::from(ring)])
                    || messages.iter().any(is_awaited))
            {
                let offer = self.offer_to(peer.into(), buffer..buffer + bytes, stream)?;
                if offer != 0 {
                    messages[index].data = offer;
                    messages[index].flags |= MESSAGE_IS_OFFERED;
                }
            }
        }
        Ok(())
    }
}
