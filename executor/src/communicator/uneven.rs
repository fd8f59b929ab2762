//! From an uneven all-to-all with counts on the device to its launch, and what all uneven launches share.

use super::launcher::{LaunchConfig, Work};
use super::routes::Routed;
use super::watch::{Signature, UnevenKind};
use super::{Communicator, State};
use crate::{Address, Algorithm, DeviceCounts, Result, Stream};
use msccl_compiler::Protocol;
use msccl_kernels::Routine;
use msccl_kernels::records::*;
use msccl_wiring::uneven::PIPED_BYTES;
use std::ops::Range;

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

    /// The uneven calls know no op, and so all run in the general module.
    pub(super) fn route_uneven(
        &self,
        state: &State,
        routine: Routine,
        grid: (u32, u32),
    ) -> Result<LaunchConfig> {
        state.launcher.route(self, state.launcher.general, routine, grid)
    }

    /// What an uneven call needs in order to greet its peers. It takes one round.
    pub(super) fn greeting(&self, state: &State, signature: Signature) -> Launch {
        let first = Tiling { tiles: 1, ..Tiling::default() };
        Launch { first, ..self.bare_launch(&state.control, signature) }
    }

    /// What every uneven launch has.
    pub(super) fn uneven_launch(
        &self,
        state: &State,
        signature: Signature,
        config: &LaunchConfig,
    ) -> Launch {
        let greeting = self.greeting(state, signature);
        Launch { flags: greeting.flags | config.flags(), ..greeting }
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
        if !routed.is_one_hop() || !self.can_post() {
            return self.relayed(state, &routed, signature, shares);
        }
        let bytes = capacity * row_bytes;
        if (bytes <= PIPED_BYTES || !self.options.settings.allows_direct())
            && let Some(work) = self.piped(state, (&routed, signature), (shares, &[]), bytes)?
        {
            return Ok(work);
        }
        self.one_hop(state, &routed, signature, shares, stream)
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
        let config = self.route_uneven(state, Routine::Uneven, grid)?;
        let Launch { input, output, .. } = shares.launch;
        let mut launch = Launch { input, output, ..self.uneven_launch(state, signature, &config) };
        let eager_rows =
            (u64::from(EAGER_BYTES) * u64::from(self.allows_eager) / shares.row_bytes) as u32;
        if settings.allows_direct()
            && let Some(shifts) =
                self.reach(state, input..input + shares.input_rows * shares.row_bytes, stream)?
        {
            (launch.input_peer_offsets, launch.flags) =
                (shifts, launch.flags | LAUNCH_OFFERS_BUFFERS);
        }
        if bytes >= STREAMED_BYTES {
            launch.flags |= LAUNCH_STREAMS;
        }
        let relay = Relay { slices: relay.slices.min(grid.0 - 1), ..relay };
        Ok(Work::Uneven(
            config,
            UnevenLaunch { launch, relay, eager_rows, flags: UNEVEN_ONE_HOP, ..shares },
        ))
    }
}

/// Equal for equal values, in every process.
pub(super) fn fxhash(value: &impl std::hash::Hash) -> u64 {
    std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, value)
}
