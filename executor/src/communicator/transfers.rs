//! From a group's sends and receives to launches of the exchange kernel.

use super::launcher::Work;
use super::watch::Signature;
use super::{Communicator, State};
use crate::operation::{MOST_BYTES, PerCall, Transfer};
use crate::{Error, Result};
use msccl_compiler::Rank;
use msccl_kernels::Routine;
use msccl_kernels::records::*;
use msccl_wiring::Path;
use smallvec::{SmallVec, smallvec};

/// A send and a receive of one phase go as far round the ring of ranks, and have as many messages
/// before them in their queues. Their partners are then in the same phase on the peers, so ranks
/// that take phases in order cannot deadlock, however they cut them into launches.
type Phase = (u32, usize);

/// The messages of one launch.
#[derive(Default)]
struct Batch {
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
        mut emit: impl FnMut(Work),
    ) -> Result<()> {
        state.check_awake()?;
        transfers.iter().try_for_each(|it| self.check_transfer(it))?;
        let copies = state.snapshots.protect(&self.device, self.rank, transfers)?;
        if !copies.is_empty() {
            self.exchange(state, &copies, &mut emit)?;
        }
        self.exchange(state, transfers, &mut emit)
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

    fn exchange(
        &self,
        state: &mut State,
        transfers: &[Transfer],
        emit: &mut impl FnMut(Work),
    ) -> Result<()> {
        let (most_messages, most_queues, fifos) = match &self.budget {
            Some(budget) => (
                MAX_MESSAGES as usize,
                (budget.resident(MAX_THREADS) / self.layout.fifos) as usize,
                self.layout.fifos,
            ),
            None => (usize::MAX, usize::MAX, 1),
        };
        let mut batches: SmallVec<[Batch; 2]> = SmallVec::new();
        for phase in self.phases(transfers)?.chunk_by(|a, b| a.0 == b.0) {
            let has_room = |batch: &Batch| {
                let new_queues = phase.iter().filter(|it| batch.queue_of(&it.1).is_none());
                batch.messages.len() + phase.len() <= most_messages
                    && usize::from(batch.queues) + new_queues.count() <= most_queues
            };
            if !batches.last().is_some_and(has_room) {
                batches.push(Batch::default());
            }
            let last = batches.len() - 1;
            phase.iter().for_each(|it| batches[last].push(it.1));
        }

        let spec = state.launcher.general;
        let heads = &self.layout.fifo_heads;
        for Batch { messages, queues } in batches {
            let routing = state.launcher.route(
                self,
                spec,
                Routine::Exchange,
                (u32::from(queues) * fifos, MAX_THREADS),
            )?;
            let exchange = Exchange {
                watch: Signature::of_transfers(messages.iter().map(|it| it.bytes).sum())
                    .sign(self.faults.watch),
                memory: self.arenas[self.rank] + heads.start,
                inbox: self.inbox.map_or(0, |it| it + heads.start),
                slots_offset: heads.end - heads.start,
                slot_bytes: self.layout.fifo_slot_bytes,
                fifos,
                rank: self.rank as u32,
                messages: messages.len() as u32,
            };
            emit(Work::Exchange(routing, exchange, messages));
        }
        Ok(())
    }

    fn phases(&self, transfers: &[Transfer]) -> Result<PerCall<(Phase, Message)>> {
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
            let fifos = self.arenas[peer] + self.layout.fifo_heads.start;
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
            // A caller may leave out an empty transfer that its peer makes.
            if bytes > 0 {
                let earlier = &mut counts[peer][usize::from(sends)];
                *earlier += 1;
                phases.push((
                    (*earlier, distance),
                    Message { buffer, bytes, remote, peer: peer as u16, far, kind, queue: 0 },
                ));
            }
        }
        phases.sort_unstable_by_key(|it| it.0);
        Ok(phases)
    }
}
