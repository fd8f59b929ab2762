//! From a group's sends and receives, or a collective's shares, to launches of the exchange kernel.

use super::launcher::Work;
use super::queues::deal_blocks;
use super::uneven::STREAMED_BYTES;
use super::watch::Signature;
use super::{Communicator, State};
use crate::operation::{MOST_BYTES, PerCall, Transfer};
use crate::{Address, Error, Result, Stream};
use msccl_compiler::Rank;
use msccl_kernels::Routine;
use msccl_kernels::records::*;
use msccl_wiring::{MessageQueues, Path};
use smallvec::{SmallVec, smallvec};

/// A send and a receive of one phase go as far round the ring of ranks, and have as many messages
/// before them in their queues. Their partners are then in the same phase on the peers, so ranks
/// that take phases in order cannot deadlock, however they cut them into launches.
type Phase = (u32, usize);

/// What some messages belong to, which decides the queues that they take.
#[derive(Clone, Copy)]
pub(super) enum Traffic<'a> {
    Transfers,
    /// A collective call, whose first launch greets the peers with this.
    Shares(&'a Launch),
}

/// The messages of one launch.
#[derive(Default)]
struct Batch {
    greets: bool,
    messages: PerCall<Message>,
    queues: u16,
}

impl Batch {
    fn queue_of(&self, message: &Message) -> Option<u16> {
        let alike = |it: &&Message| (it.peer, it.kind) == (message.peer, message.kind);
        self.messages.iter().find(alike).map(|it| it.queue)
    }

    fn push(&mut self, message: Message) {
        let queue = self.queue_of(&message).unwrap_or(self.queues);
        self.queues = self.queues.max(queue + 1);
        self.messages.push(Message { queue, ..message });
    }
}

impl Communicator {
    pub(super) fn prepare_transfers(
        &self,
        state: &mut State,
        transfers: &mut [Transfer],
        stream: Stream,
        mut emit: impl FnMut(Work),
    ) -> Result<()> {
        state.check_awake()?;
        self.protect_sends(state, transfers, &mut emit)?;
        self.exchange(state, transfers, Traffic::Transfers, Some(stream), &mut emit)
    }

    /// Checks the transfers, and first copies each send aside that a receive would overwrite.
    pub(super) fn protect_sends(
        &self,
        state: &mut State,
        transfers: &mut [Transfer],
        emit: &mut impl FnMut(Work),
    ) -> Result<()> {
        transfers.iter().try_for_each(|it| self.check_transfer(it))?;
        let copies = state.snapshots.protect(&self.device, self.rank, transfers)?;
        self.exchange(state, &copies, Traffic::Transfers, None, emit)
    }

    /// Writes pairs of words to the device in the order of the calls, and so in each replay of a graph.
    pub(super) fn store_in_order(
        &self,
        state: &mut State,
        address: Address,
        words: &[u64],
        emit: &mut impl FnMut(Work),
    ) -> Result<()> {
        let blank = Message { kind: MESSAGE_STORE, blocks: 1, ..Message::default() };
        let store = |(pair, buffer): (&[u64], _)| Message {
            buffer,
            bytes: pair[0],
            remote: pair[1],
            ..blank
        };
        let stores: PerCall<_> = words.chunks(2).zip((address..).step_by(16)).map(store).collect();
        stores.chunks(MAX_MESSAGES as usize).try_for_each(|some| {
            let batch = Batch { messages: some.into(), ..Batch::default() };
            self.exchange_work(state, batch, Traffic::Transfers, (1, MAX_THREADS / 2), 0)
                .map(&mut *emit)
        })
    }

    fn check_transfer(&self, &Transfer { peer, buffer, bytes, .. }: &Transfer) -> Result<()> {
        if peer >= self.ranks {
            return Err(Error::argument(format!(
                "peer {peer} is not one of the {} ranks",
                self.ranks
            )));
        } else if bytes > MOST_BYTES || (bytes > 0 && buffer == 0) {
            return Err(Error::argument(format!(
                "{bytes} bytes at {buffer:#x} are no buffer for rank {peer}"
            )));
        }
        Ok(())
    }

    fn queues_for(&self, traffic: Traffic<'_>) -> &MessageQueues {
        match traffic {
            Traffic::Transfers => &self.layout.transfers,
            Traffic::Shares(_) => &self.layout.shares,
        }
    }

    /// Buffers are offered to the peers only with the stream that the launches will be on.
    pub(super) fn exchange(
        &self,
        state: &mut State,
        transfers: &[Transfer],
        traffic: Traffic<'_>,
        stream: Option<Stream>,
        emit: &mut impl FnMut(Work),
    ) -> Result<()> {
        let queues = self.queues_for(traffic);
        let (most_messages, most_blocks) = match &self.budget {
            Some(budget) => (MAX_MESSAGES as usize, budget.resident(MAX_THREADS) as usize),
            None => (usize::MAX, usize::MAX),
        };
        let mut batches: SmallVec<[Batch; 2]> = SmallVec::new();
        if let Traffic::Shares(_) = traffic {
            batches.push(Batch { greets: true, ..Batch::default() });
        }
        for phase in self.phases(transfers, queues)?.chunk_by(|a, b| a.0 == b.0) {
            let has_room = |batch: &Batch| {
                let new_queues = phase.iter().filter(|it| batch.queue_of(&it.1).is_none());
                let blocks =
                    (usize::from(batch.queues) + new_queues.count()) * queues.fifos as usize;
                batch.messages.len() + phase.len() <= most_messages
                    && usize::from(batch.greets) + blocks <= most_blocks
            };
            if !batches.last().is_some_and(has_room) {
                batches.push(Batch::default());
            }
            let last = batches.len() - 1;
            phase.iter().for_each(|it| batches[last].push(it.1));
        }

        for mut batch in batches {
            let bytes = batch.messages.iter().map(|it| it.bytes).sum();
            let mut grid = (batch.queues.into(), MAX_THREADS);
            if let Some(budget) = &self.budget {
                let messages = &mut batch.messages;
                stream.map_or(Ok(()), |it| self.offer_buffers(state, messages, queues, it))?;
                let sizes = (queues.fifos, self.eager_bytes(queues));
                grid = deal_blocks(messages, budget, sizes, batch.greets);
            }
            emit(self.exchange_work(state, batch, traffic, grid, bytes)?);
        }
        Ok(())
    }

    fn eager_bytes(&self, queues: &MessageQueues) -> u32 {
        if self.allows_eager { queues.eager_bytes } else { 0 }
    }

    /// Lets receivers read long sends in place. Such a send ends only with its receive, so it is
    /// offered only if it would not fit the FIFOs either, or if the launch awaits that peer anyway.
    fn offer_buffers(
        &self,
        state: &mut State,
        messages: &mut [Message],
        queues: &MessageQueues,
        stream: Stream,
    ) -> Result<()> {
        if !self.options.settings.allows_direct() || self.ranks > MAX_DIRECT_RANKS as usize {
            return Ok(());
        }
        let buffered = 2 * u64::from(queues.fifos * queues.slot_bytes);
        for index in 0..messages.len() {
            let Message { buffer, bytes, peer, kind, .. } = messages[index];
            let is_awaited = |it: &Message| (it.kind, it.peer) == (MESSAGE_RECEIVE, peer);
            if kind == MESSAGE_SEND
                && bytes > self.eager_bytes(queues).into()
                && self.paths.between(Rank::new(self.rank), Rank::new(peer.into())).is_direct()
                && (bytes > buffered || messages.iter().any(is_awaited))
                && let Some(table) = self.reach(state, buffer..buffer + bytes, stream)?
            {
                let windows = state.windows.as_ref().filter(|_| table != 0);
                let shift =
                    windows.map_or(Some(0), |it| it.peer_offset(table, peer.into(), self.ranks));
                messages[index].offer = shift.map_or(0, |it| buffer.wrapping_add(it));
            }
        }
        Ok(())
    }

    fn exchange_work(
        &self,
        state: &State,
        Batch { greets, messages, .. }: Batch,
        traffic: Traffic<'_>,
        grid: (u32, u32),
        bytes: u64,
    ) -> Result<Work> {
        let config = state.launcher.route(self, state.launcher.general, Routine::Exchange, grid)?;
        let queues = self.queues_for(traffic);
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        let flags = flag(bytes >= STREAMED_BYTES, LAUNCH_STREAMS) | flag(greets, LAUNCH_GREETS);
        let (watch, refusals, greeting) = match traffic {
            Traffic::Transfers => {
                let watch = Signature::of_transfers(bytes).sign(self.faults.watch);
                (watch, state.control.refusals, Launch::default())
            }
            Traffic::Shares(it) => (it.watch, 0, Launch { flags: config.flags(), ..*it }),
        };
        let exchange = Exchange {
            watch,
            memory: self.arenas[self.rank] + queues.heads,
            inbox: self.inbox.map_or(0, |it| it + queues.heads),
            refusals,
            slots_offset: queues.slots - queues.heads,
            endpoints_offset: queues.endpoints - queues.heads,
            slot_bytes: queues.slot_bytes,
            fifos: queues.fifos,
            envelope_bytes: queues.envelope_bytes(),
            eager_bytes: self.eager_bytes(queues),
            rank: self.rank as u32,
            messages: messages.len() as u32,
            flags: (config.flags() | flags).into(),
            greeting,
        };
        Ok(Work::Exchange(config, exchange, messages))
    }

    fn phases(
        &self,
        transfers: &[Transfer],
        queues: &MessageQueues,
    ) -> Result<PerCall<(Phase, Message)>> {
        let (rank, ranks) = (self.rank, self.ranks);
        let own = |sends| transfers.iter().filter(move |it| it.peer == rank && it.sends == sends);
        if !own(true).map(|it| it.bytes).eq(own(false).map(|it| it.bytes)) {
            return Err(Error::usage(format!(
                "each send of rank {rank} to itself needs a receive of the same size in its group"
            )));
        }
        let mut own_receives = own(false);
        let mut counts: SmallVec<[[u32; 2]; 64]> = smallvec![[0; 2]; ranks];
        let mut phases = PerCall::new();
        for &Transfer { sends, peer, buffer, bytes } in transfers {
            let fifos = self.arenas[peer] + queues.heads;
            let (kind, remote, distance) = match sends {
                true if peer == rank => {
                    (MESSAGE_COPY, own_receives.next().map_or(0, |it| it.buffer), 0)
                }
                false if peer == rank => continue,
                true => (MESSAGE_SEND, fifos, (peer + ranks - rank) % ranks),
                false => (MESSAGE_RECEIVE, fifos, (rank + ranks - peer) % ranks),
            };
            let far = match self.paths.between(Rank::new(rank), Rank::new(peer)) {
                Path::Peer { .. } => 0,
                Path::HostMemory => FAR_BY_HOST_MEMORY,
                Path::Network { .. } => FAR_BY_NETWORK,
            };
            // An empty message travels too. Were it skipped, a peer that expects data would take the next.
            if bytes > 0 || peer != rank {
                let earlier = &mut counts[peer][usize::from(sends)];
                *earlier += 1;
                phases.push((
                    (*earlier, distance),
                    Message {
                        buffer,
                        bytes,
                        remote,
                        peer: peer as u16,
                        far,
                        kind,
                        ..Message::default()
                    },
                ));
            }
        }
        phases.sort_unstable_by_key(|it| it.0);
        Ok(phases)
    }
}
