//! From an uneven all-to-all to its launch.

use super::launcher::{Handshake, LaunchConfig, Work};
use super::routes::{LoadedFlows, Uneven};
use super::sends::{STREAMED_BYTES, Sends};
use super::watch::{Signature, UnevenKind};
use super::world::Context;
use crate::operation::{MOST_BYTES, PerCall, Transfer};
use crate::{Algorithm, DataType, DeviceCounts, Result, Stream};
use msccl_compiler::Rank;
use msccl_kernels::Routine;
use msccl_kernels::records::*;
use msccl_record::CallKind;
use msccl_wiring::Grid;
use msccl_wiring::flows::{LONGEST_STAGED, Lengths, STAGED_CAPACITY};

/// With counts on the host, no size is known to all ranks, and yet all must choose alike.
const NOMINAL_BYTES: u64 = 4 << 20;
/// Nor does a rank know what it will relay, so it launches for at least so many bytes.
const RELAYED_BYTES: u64 = 64 << 10;

impl Uneven {
    pub fn prepare_device_counts(
        &mut self,
        cx: &mut Context<'_>,
        (call, algorithm): (&DeviceCounts, Option<&Algorithm>),
        stream: Stream,
    ) -> Result<Work> {
        call.check(cx.world.ranks)?;
        let (row_bytes, capacity) = (call.row_bytes(), call.capacity as u64);
        let lengths = Lengths::of(capacity * row_bytes, Lengths::SHORT_SHARE);
        let (routed, loaded) =
            self.choose(cx, algorithm, ("alltoallv", capacity * row_bytes), lengths)?;
        cx.record_uneven(CallKind::AllToAllV, capacity * row_bytes, &routed);
        let fingerprint = routed.fingerprint ^ fxhash(&call.row_elements);
        cx.faults.learn_name(fingerprint, || {
            format!("{}, in rows of {}", routed.name, call.row_elements)
        });
        let signature =
            Signature::of_uneven(UnevenKind::AllToAll, capacity, call.dtype, fingerprint);
        let shares = FlowLaunch {
            launch: Launch {
                input: call.input,
                output: call.output,
                chunk_bytes: row_bytes,
                ..Launch::default()
            },
            sent_counts: call.sent_counts,
            sent_offsets: call.sent_offsets.unwrap_or(0),
            received_counts: call.received_counts,
            received_offsets: call.received_offsets.unwrap_or(0),
            input_rows: call.input_rows as u64,
            capacity,
            ..loaded.blank
        };
        let (config, call) = cx.counted_on_device((&loaded, signature), shares, stream)?;
        Ok(Work::Flows(config, call, PerCall::new()))
    }

    /// `transfers` has a send and a receive for each rank.
    pub fn prepare_host_counts(
        &mut self,
        (cx, sends): (&mut Context<'_>, &mut Sends),
        (transfers, dtype): (&mut [Transfer], DataType),
        algorithm: Option<&Algorithm>,
        stream: Stream,
        mut emit: impl FnMut(Work),
    ) -> Result<()> {
        let (routed, loaded) =
            self.choose(cx, algorithm, ("alltoallv", NOMINAL_BYTES), Lengths::Any)?;
        cx.record_uneven(CallKind::AllToAllV, NOMINAL_BYTES, &routed);
        cx.faults.learn_name(routed.fingerprint, || routed.name.clone());
        let signature =
            Signature::of_uneven(UnevenKind::AllToAll, MOST_BYTES, dtype, routed.fingerprint);
        sends.protect(cx, transfers, stream, &mut emit)?;

        let (mut by_peer, mut reads) =
            (PerCall::from_elem(HostShare::default(), cx.world.ranks), false);
        for it in &*transfers {
            let link = || loaded.flows.link(Rank::new(cx.world.rank), Rank::new(it.peer));
            let is_long =
                it.bytes > LONGEST_STAGED && link().is_some_and(|it| it.carrier.has_window());
            let share = &mut by_peer[it.peer];
            match it.sends {
                true => (share.sent_bytes, share.sent_address) = (it.bytes, it.buffer),
                false => (share.received_bytes, share.received_address) = (it.bytes, it.buffer),
            }
            if is_long && it.sends && it.peer != cx.world.rank {
                share.offer = cx.offer_to(it.peer, it.buffer..it.buffer + it.bytes, stream)?;
                reads |= share.offer != 0;
            }
        }
        let [sent, received] = [true, false].map(|sends| {
            transfers.iter().filter(|it| it.sends == sends).map(|it| it.bytes).sum::<u64>()
        });
        let launch = Launch { chunk_bytes: 1, ..Launch::default() };
        let mut call =
            FlowLaunch { launch, input_rows: sent, longest_staged: LONGEST_STAGED, ..loaded.blank };
        if by_peer.len() > MAX_INLINE_SHARES as usize && cx.world.budget().is_some() {
            call.host_shares = match self.host_shares {
                Some(table) => table,
                None => *self.host_shares.insert(cx.resources.control.store(&by_peer)?),
            };
            cx.store_in_order(
                call.host_shares,
                bytemuck::cast_slice(&std::mem::take(&mut by_peer)),
                stream,
                &mut emit,
            )?;
        }
        let relayed = if loaded.flows.routes.is_one_hop() { 0 } else { RELAYED_BYTES };
        let (config, call) =
            cx.flow_launch((&loaded, signature), call, (sent.max(received).max(relayed), reads))?;
        emit(Work::Flows(config, call, by_peer));
        Ok(())
    }
}

impl Context<'_> {
    /// What every launch of an uneven call has. It takes one round.
    pub(super) fn uneven_launch(&self, (loaded, signature): (&LoadedFlows, Signature)) -> Launch {
        let (blank, (peers, address)) = (self.blank_launch(signature), &loaded.peers);
        let first = Tiling { tiles: 1, ..Tiling::default() };
        let flags = blank.flags | self.tally;
        Launch { flags, first, peers: *address, peer_count: peers.len() as u32, ..blank }
    }

    /// Of the launch in `call`, only the buffers, the bytes of a row and the stamp count.
    pub(super) fn counted_on_device(
        &mut self,
        route: (&LoadedFlows, Signature),
        mut call: FlowLaunch,
        stream: Stream,
    ) -> Result<(LaunchConfig, FlowLaunch)> {
        let Launch { input, chunk_bytes: row_bytes, .. } = call.launch;
        let bytes = call.capacity * row_bytes;
        call.longest_staged = match bytes {
            // Nothing is quicker than to leave a share where it is.
            _ if call.unmoved_bytes != 0 => 0,
            ..=STAGED_CAPACITY => u64::MAX,
            _ => LONGEST_STAGED,
        };
        if call.longest_staged != u64::MAX
            && route.0.table.has_windows()
            && let Some(offsets) =
                self.offer_one(input..input + call.input_rows * row_bytes, stream)?
        {
            (call.launch.input_peer_offsets, call.launch.flags) = (offsets, LAUNCH_OFFERS_BUFFERS);
        }
        self.flow_launch(route, call, (bytes, call.launch.flags != 0))
    }

    /// For a call in which this rank sends about `bytes`. `reads` says that it offers windows.
    fn flow_launch(
        &self,
        route @ (loaded, _): (&LoadedFlows, Signature),
        call: FlowLaunch,
        (bytes, reads): (u64, bool),
    ) -> Result<(LaunchConfig, FlowLaunch)> {
        // Relayed shares take rings whatever is offered, and those need more warps.
        let reads = reads && loaded.flows.routes.is_one_hop();
        let (grid, first_pieces) =
            self.world.budget().map_or((Grid::CPU, 0), |it| loaded.table.grid(&it, bytes, reads));
        let handshake = Handshake::with(loaded.peers.0.len(), self.world);
        let routine = match loaded.table.is_one_hop_in_ll128 && call.unmoved_bytes == 0 {
            true => Routine::OneHopFlows,
            false => Routine::Flows,
        };
        let config = self.general_config(routine, grid, handshake)?;
        let Launch { input, output, chunk_bytes, stamp, input_peer_offsets, flags, .. } =
            call.launch;
        let mut launch = Launch {
            input,
            output,
            chunk_bytes,
            stamp,
            input_peer_offsets,
            ..self.uneven_launch(route)
        };
        launch.flags |= flags | if bytes >= STREAMED_BYTES { LAUNCH_STREAMS } else { 0 };
        // The proxy finds its rings by this.
        launch.first.pages = call.legs;
        if self.faults.notes_mechanisms() {
            self.note_flows(loaded);
        }
        Ok((config, FlowLaunch { launch, first_pieces, ..call }))
    }
}

/// Equal for equal values, in every process.
pub(super) fn fxhash(value: &impl std::hash::Hash) -> u64 {
    std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, value)
}
