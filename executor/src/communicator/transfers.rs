//! From a group's sends and receives to launches of the exchange kernel.

use super::launcher::Work;
use super::{Communicator, State};
use crate::operation::{MOST_BYTES, Transfer};
use crate::{DataType, Error, Result};
use msccl_kernels::records::*;
use msccl_kernels::{Combine, Routine};
use rustc_hash::FxHashMap;

/// A send and a receive of one round go as far round the ring of ranks, and have as many messages
/// before them in their queues. Their partners are then in the same round on the peers, so ranks
/// that take rounds in order cannot deadlock, however they cut them into launches.
type Round = (u32, usize);

impl Communicator {
    pub(super) fn prepare_transfers(
        &self,
        state: &mut State,
        transfers: &[Transfer],
        mut emit: impl FnMut(Work),
    ) -> Result<()> {
        let (most_messages, most_queues, lanes) = match &self.budget {
            Some(budget) => (
                MAX_MESSAGES as usize,
                (budget.resident(MAX_THREADS) / self.layout.lanes) as usize,
                self.layout.lanes,
            ),
            None => (usize::MAX, usize::MAX, 1),
        };
        let mut batches = vec![(Vec::new(), FxHashMap::default())];
        for round in self.rounds(transfers)?.chunk_by(|a, b| a.0 == b.0) {
            let full = |(messages, queues): &(Vec<Message>, FxHashMap<_, _>)| {
                let new_queues =
                    round.iter().filter(|(_, it)| !queues.contains_key(&(it.peer, it.kind)));
                messages.len() + round.len() > most_messages
                    || queues.len() + new_queues.count() > most_queues
            };
            if batches.last().is_some_and(full) {
                batches.push(Default::default());
            }
            let last = batches.len() - 1;
            let (messages, queues) = &mut batches[last];
            for &(_, message) in round {
                let next = queues.len() as u16;
                messages.push(Message {
                    queue: *queues.entry((message.peer, message.kind)).or_insert(next),
                    ..message
                });
            }
        }

        let spec = state.launcher.spec(DataType::U8, Combine::Sum);
        let heads = &self.layout.lane_heads;
        for (messages, queues) in batches.into_iter().filter(|batch| !batch.0.is_empty()) {
            let routing = state.launcher.route(
                self,
                spec,
                Routine::Exchange,
                (queues.len() as u32 * lanes, MAX_THREADS),
            )?;
            let exchange = Exchange {
                watch: self.faults.watch,
                memory: self.arenas[self.rank] + heads.start,
                slots_offset: heads.end - heads.start,
                slot_bytes: self.layout.lane_slot_bytes,
                lanes,
                rank: self.rank as u32,
                messages: messages.len() as u32,
            };
            emit(Work::Exchange(routing, exchange, messages));
        }
        Ok(())
    }

    fn rounds(&self, transfers: &[Transfer]) -> Result<Vec<(Round, Message)>> {
        let (rank, ranks) = (self.rank, self.ranks);
        let own = |sends| transfers.iter().filter(move |it| it.peer == rank && it.sends == sends);
        if !own(true).map(|it| it.bytes).eq(own(false).map(|it| it.bytes)) {
            return Err(Error::usage(format!(
                "each send of rank {rank} to itself needs a receive of the same size in its group"
            )));
        }
        let mut own_receives = own(false);
        let mut counts = FxHashMap::default();
        let mut rounds = Vec::new();
        for &Transfer { sends, peer, buffer, bytes } in transfers {
            if peer >= ranks {
                return Err(Error::argument(format!(
                    "peer {peer} is not one of the {ranks} ranks"
                )));
            } else if bytes > MOST_BYTES || (bytes > 0 && buffer == 0) {
                return Err(Error::argument(format!(
                    "{bytes} bytes at {buffer:#x} are no buffer for rank {peer}"
                )));
            }
            let lanes = self.arenas[peer] + self.layout.lane_heads.start;
            let (kind, remote, distance) = match sends {
                true if peer == rank => {
                    (MESSAGE_COPY, own_receives.next().map_or(0, |it| it.buffer), 0)
                }
                false if peer == rank => continue,
                true => (MESSAGE_SEND, lanes, (peer + ranks - rank) % ranks),
                false => (MESSAGE_RECEIVE, lanes, (rank + ranks - peer) % ranks),
            };
            // A caller may leave out an empty transfer that its peer makes.
            if bytes > 0 {
                let earlier = counts.entry((peer, kind)).or_insert(0);
                *earlier += 1;
                rounds.push((
                    (*earlier, distance),
                    Message { buffer, bytes, remote, peer: peer as u32, kind, queue: 0 },
                ));
            }
        }
        rounds.sort_by_key(|it| it.0);
        Ok(rounds)
    }
}
