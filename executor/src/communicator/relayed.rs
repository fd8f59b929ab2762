//! The launches that carry shares along a schedule's routes: through pipes where packets can go, and
//! otherwise through the relay's FIFOs.

use super::launcher::Work;
use super::routes::Routed;
use super::transfers::Traffic;
use super::uneven::STREAMED_BYTES;
use super::watch::{Signature, UnevenKind};
use super::{Communicator, State};
use crate::operation::{MOST_BYTES, PerCall};
use crate::uneven::Shares;
use crate::{Algorithm, Result, Stream};
use msccl_kernels::Routine;
use msccl_kernels::records::*;
use msccl_wiring::uneven::PipeGrid;
use smallvec::SmallVec;

/// With counts on the host, no size is known to all ranks, and yet all must choose alike.
const NOMINAL_BYTES: u64 = 4 << 20;
/// Nor does a rank know what it will relay, so it launches for at least so many bytes.
const RELAYED_BYTES: u64 = 64 << 10;

impl Communicator {
    /// Of the launch in `shares`, only the buffers and the stamp count.
    pub(super) fn relayed(
        &self,
        state: &mut State,
        routed: &Routed,
        signature: Signature,
        shares: UnevenLaunch,
    ) -> Result<Work> {
        let bytes = shares.capacity * shares.row_bytes;
        match self.piped(state, (routed, signature), (shares, &[]), bytes)? {
            Some(work) => Ok(work),
            None => self.through_fifos(state, routed, signature, shares),
        }
    }

    fn through_fifos(
        &self,
        state: &mut State,
        routed: &Routed,
        signature: Signature,
        shares: UnevenLaunch,
    ) -> Result<Work> {
        let relay = routed.relay(self, &mut state.control)?;
        let config = self.route_uneven(state, Routine::Uneven, (1 + relay.slices, MAX_THREADS))?;
        let Launch { input, output, stamp, .. } = shares.launch;
        let launch =
            Launch { input, output, stamp, ..self.uneven_launch(state, signature, &config) };
        Ok(Work::Uneven(config, UnevenLaunch { launch, relay, ..shares }))
    }

    /// A launch for about `bytes` on a rank. `None`, on all ranks, if the shares cannot go as packets.
    pub(super) fn piped(
        &self,
        state: &mut State,
        (routed, signature): (&Routed, Signature),
        (shares, on_host): (UnevenLaunch, &[ShareState]),
        bytes: u64,
    ) -> Result<Option<Work>> {
        let Some((table, pipes)) = routed.pipes(self, &mut state.control)? else { return Ok(None) };
        let PipeGrid { workers, threads, first_packets } = table.grid(bytes);
        let config = self.route_uneven(state, Routine::Pipes, (workers + 1, threads))?;
        let Launch { input, output, stamp, .. } = shares.launch;
        let mut launch =
            Launch { input, output, stamp, ..self.uneven_launch(state, signature, &config) };
        if bytes >= STREAMED_BYTES {
            launch.flags |= LAUNCH_STREAMS;
        }
        let pipes = Pipes { first_packets, ..*pipes };
        Ok(Some(Work::Pipes(config, UnevenLaunch { launch, pipes, ..shares }, on_host.into())))
    }

    /// For counts on the host. Where no share is relayed, each is a message of the exchange routine.
    pub(super) fn prepare_shares(
        &self,
        state: &mut State,
        (shares, algorithm): (&Shares, Option<&Algorithm>),
        stream: Stream,
        mut emit: impl FnMut(Work),
    ) -> Result<()> {
        let routed = self.choose_routes(state, algorithm, ("alltoallv", NOMINAL_BYTES))?;
        self.faults.learn_name(routed.fingerprint, || routed.name.clone());
        let signature = Signature::of_uneven(
            UnevenKind::AllToAll,
            MOST_BYTES,
            shares.dtype,
            routed.fingerprint,
        );
        let (mut shares, ranks) = (shares.transfers(self.ranks), self.ranks);
        self.protect_sends(state, &mut shares, &mut emit)?;
        if routed.is_one_hop() {
            let traffic = Traffic::Shares(&self.greeting(state, signature));
            return self.exchange(state, &shares, traffic, Some(stream), &mut emit);
        }
        let mut by_peer = PerCall::from_elem(ShareState::default(), ranks);
        for it in &shares {
            let share = &mut by_peer[it.peer];
            match it.sends {
                true => (share.sent_bytes, share.sent_address) = (it.bytes, it.buffer),
                false => (share.received_bytes, share.received_address) = (it.bytes, it.buffer),
            }
        }
        // The counts are bytes, and their offsets count from address zero.
        let placed = UnevenLaunch {
            row_bytes: 1,
            input_rows: u64::MAX,
            flags: UNEVEN_PLACED,
            ..UnevenLaunch::default()
        };
        let own_bytes = shares.iter().map(|it| it.bytes).sum::<u64>() / 2;
        let (route, bytes) = ((&*routed, signature), own_bytes.max(RELAYED_BYTES));
        if let Some(work) = self.piped(state, route, (placed, &by_peer), bytes)? {
            emit(work);
            return Ok(());
        }
        let columns: [fn(&ShareState) -> u64; 4] = [
            |it| it.sent_bytes,
            |it| it.sent_address,
            |it| it.received_bytes,
            |it| it.received_address,
        ];
        let lists: SmallVec<[u64; 64]> =
            columns.iter().flat_map(|it| by_peer.iter().map(it)).collect();
        let table = match state.uneven.host_counts {
            Some(table) => table,
            None => *state.uneven.host_counts.insert(state.control.store(&lists)?),
        };
        self.store_in_order(state, table, &lists, &mut emit)?;
        let list = |index: usize| table + (8 * index * ranks) as u64;
        let shares = UnevenLaunch {
            sent_counts: list(0),
            sent_offsets: list(1),
            received_counts: list(2),
            received_offsets: list(3),
            ..placed
        };
        emit(self.through_fifos(state, &routed, signature, shares)?);
        Ok(())
    }
}
