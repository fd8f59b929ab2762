//! From an uneven all-to-all to its launches.

use super::launcher::{Routing, Work};
use super::routes::Routed;
use super::watch::{Signature, UnevenKind};
use super::{Communicator, State};
use crate::operation::{MOST_BYTES, PerCall};
use crate::uneven::Shares;
use crate::{Address, Algorithm, DataType, DeviceCounts, Result, Stream};
use msccl_compiler::Protocol;
use msccl_kernels::Routine;
use msccl_kernels::records::*;
use std::ops::Range;

/// With counts on the host, no size is known to all ranks, and yet all must choose alike.
const NOMINAL_BYTES: u64 = 4 << 20;
/// From this many bytes on a rank, a call no longer fits the cache beside its peers'.
pub(super) const STREAMED_BYTES: u64 = 4 << 20;
/// Up to this many bytes on a rank, a call is short enough to gain from starting beside the one before.
pub(super) const SHORT_BYTES: u64 = 1 << 20;
/// What a thread has under way at once. A call takes no more threads than have that much to move.
pub(super) const THREAD_BYTES: u64 = 64;

impl Communicator {
    /// Whether the ranks can note things to each other in their LL memory, and reach each other's buffers.
    pub(super) fn can_post(&self) -> bool {
        let ll = self.layout.slots(Protocol::Ll);
        self.ranks <= MAX_DIRECT_RANKS as usize
            && ll.end - ll.start >= self.ranks as u64 * u64::from(POST_BYTES)
            && self.budget.is_some_and(|it| it.resident(MAX_THREADS) > 1)
            && self.network.is_none()
            && !self.paths.any(|it| !it.is_direct())
    }

    /// The table of shifts for a buffer that all peers can reach, or zero if they need none.
    pub(super) fn reach(
        &self,
        state: &mut State,
        buffer: Range<Address>,
        stream: Stream,
    ) -> Result<Option<Address>> {
        Ok(self
            .offer((&mut state.windows, &mut state.control), [buffer], stream)?
            .map(|[table]| table))
    }

    /// What every uneven launch has. It takes one round, if it greets.
    pub(super) fn uneven_launch(
        &self,
        state: &State,
        signature: Signature,
        routing: &Routing,
    ) -> Launch {
        Launch {
            first: Tiling { tiles: 1, ..Tiling::default() },
            flags: routing.flags(),
            ..self.bare_launch(&state.control, signature)
        }
    }

    /// Blocks and threads for workers that move `bytes`, besides the greeter if the call `greets`.
    pub(super) fn workers(&self, bytes: u64, least: u32, greets: bool) -> (u32, u32) {
        let Some(budget) = self.budget else { return (1, MAX_THREADS) };
        let threads = if bytes <= SHORT_BYTES { MAX_THREADS / 2 } else { MAX_THREADS };
        let most =
            (budget.resident(MAX_THREADS) - u32::from(greets)).min(budget.threads / MAX_THREADS);
        // Every worker has flags of its own to raise, so each is given two turns' worth.
        let wanted = bytes.div_ceil(u64::from(threads) * 2 * THREAD_BYTES).max(least.into());
        (wanted.min(most.into()).max(1) as u32 + u32::from(greets), threads)
    }

    pub(super) fn prepare_device_counts(
        &self,
        state: &mut State,
        (call, algorithm): (&DeviceCounts, Option<&Algorithm>),
        stream: Stream,
    ) -> Result<Work> {
        call.check(self.ranks)?;
        let (row_bytes, capacity) = (call.row_bytes(), call.capacity as u64);
        let routed = self.choose_routes(state, algorithm, ("alltoallv", capacity * row_bytes))?;
        let fingerprint = routed.fingerprint ^ fxhash(&call.row_elements);
        self.faults.learn_name(fingerprint, || {
            format!("{}, in rows of {}", routed.name, call.row_elements)
        });
        let signature =
            Signature::of_uneven(UnevenKind::AllToAll, capacity, call.dtype, fingerprint);
        let shares = UnevenLaunch {
            launch: Launch { input: call.input, output: call.output, ..Launch::default() },
            sent_counts: call.sent_counts,
            sent_offsets: call.sent_offsets.unwrap_or(0),
            received_counts: call.received_counts,
            received_offsets: call.received_offsets.unwrap_or(0),
            row_bytes,
            input_rows: call.input_rows as u64,
            capacity,
            ..UnevenLaunch::default()
        };
        match routed.is_one_hop() && self.can_post() {
            true => self.one_hop(state, &routed, signature, shares, stream),
            false => self.relayed(state, &routed, signature, shares),
        }
    }

    fn one_hop(
        &self,
        state: &mut State,
        routed: &Routed,
        signature: Signature,
        shares: UnevenLaunch,
        stream: Stream,
    ) -> Result<Work> {
        let (settings, bytes) = (&self.options.settings, shares.capacity * shares.row_bytes);
        let relay = routed.relay(self, &mut state.control)?;
        let grid = self.workers(bytes, self.ranks as u32, true);
        let routing = state.launcher.route(self, state.launcher.general, Routine::Uneven, grid)?;
        let Launch { input, output, .. } = shares.launch;
        let mut launch = Launch { input, output, ..self.uneven_launch(state, signature, &routing) };
        let eager_rows =
            (u64::from(EAGER_BYTES) * u64::from(self.allows_eager) / shares.row_bytes) as u32;
        if settings.allows_direct()
            && let Some(shifts) =
                self.reach(state, input..input + shares.input_rows * shares.row_bytes, stream)?
        {
            (launch.input_shifts, launch.flags) = (shifts, launch.flags | LAUNCH_OFFERS_BUFFERS);
        }
        if bytes >= STREAMED_BYTES {
            launch.flags |= LAUNCH_STREAMS;
        }
        let relay = Relay { slices: relay.slices.min(grid.0 - 1), ..relay };
        Ok(Work::Uneven(
            routing,
            UnevenLaunch { launch, relay, eager_rows, flags: UNEVEN_ONE_HOP, ..shares },
        ))
    }

    /// Of the launch in `shares`, only the buffers count.
    pub(super) fn relayed(
        &self,
        state: &mut State,
        routed: &Routed,
        signature: Signature,
        shares: UnevenLaunch,
    ) -> Result<Work> {
        let relay = routed.relay(self, &mut state.control)?;
        let grid = (relay.slices, MAX_THREADS);
        let routing = state.launcher.route(self, state.launcher.general, Routine::Uneven, grid)?;
        let Launch { input, output, .. } = shares.launch;
        let launch = Launch { input, output, ..self.uneven_launch(state, signature, &routing) };
        Ok(Work::Uneven(routing, UnevenLaunch { launch, relay, ..shares }))
    }

    /// For counts on the host. False if no share is relayed: they are then plain sends and receives.
    pub(super) fn prepare_shares(
        &self,
        state: &mut State,
        (shares, algorithm): (&Shares, Option<&Algorithm>),
        mut emit: impl FnMut(Work),
    ) -> Result<bool> {
        let routed = self.choose_routes(state, algorithm, ("alltoallv", NOMINAL_BYTES))?;
        if routed.is_one_hop() {
            return Ok(false);
        }
        let (mut shares, ranks) = (shares.transfers().collect::<PerCall<_>>(), self.ranks);
        self.protect_sends(state, &mut shares, &mut emit)?;
        // The lists are in bytes, and their offsets count from address zero.
        let mut lists = smallvec::SmallVec::<[u64; 64]>::from_elem(0, 4 * ranks);
        for it in &shares {
            let counts = if it.sends { 0 } else { 2 * ranks };
            (lists[counts + it.peer], lists[counts + ranks + it.peer]) = (it.bytes, it.buffer);
        }
        let table = match state.uneven.host_counts {
            Some(table) => table,
            None => *state.uneven.host_counts.insert(state.control.store(&lists)?),
        };
        self.store_in_order(state, table, &lists, &mut emit)?;
        let list = |index: usize| table + (8 * index * ranks) as u64;
        self.faults.learn_name(routed.fingerprint, || routed.name.clone());
        let signature = Signature::of_uneven(
            UnevenKind::AllToAll,
            MOST_BYTES,
            DataType::U8,
            routed.fingerprint,
        );
        let shares = UnevenLaunch {
            sent_counts: list(0),
            sent_offsets: list(1),
            received_counts: list(2),
            received_offsets: list(3),
            row_bytes: 1,
            input_rows: u64::MAX,
            flags: UNEVEN_PLACED,
            ..UnevenLaunch::default()
        };
        emit(self.relayed(state, &routed, signature, shares)?);
        Ok(true)
    }
}

/// Equal for equal values, in every process.
pub(super) fn fxhash(value: &impl std::hash::Hash) -> u64 {
    std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, value)
}
