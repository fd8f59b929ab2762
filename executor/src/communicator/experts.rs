//! From a dispatch or a combine to its launches.
//!
//! Where all ranks reach each other and the schedule relays nothing, one launch writes or reads the
//! peers' arrays. A rank whose arrays its peers cannot reach lends its workspace instead, and copies.
//! Calls of a few tokens are [`Eager`] there. Everywhere else the rows are packed, and travel as an
//! uneven all-to-all.

use super::eager_experts::Eager;
use super::launcher::{LaunchConfig, Work};
use super::routes::Routed;
use super::transfers::Traffic;
use super::uneven::fxhash;
use super::watch::{Signature, UnevenKind};
use super::{Communicator, State};
use crate::experts::{ExpertShape, packed, words};
use crate::mechanism::Mechanism;
use crate::{
    Address, Algorithm, Buffer, Combine, DataType, Dispatch, Dispatcher, DispatcherConfig,
};
use crate::{Error, Result, Stream};
use msccl_base::lock;
use msccl_kernels::Routine;
use msccl_kernels::records::*;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

/// Up to this many bytes of results on a rank, some are still in the cache when a combine reads them.
/// It then drops what it has read first, which keeps the rest there.
const PARTLY_CACHED_BYTES: u64 = 32 << 20;

pub(crate) struct DispatcherState {
    pub shape: ExpertShape,
    /// Tells the communicator that it was made for.
    owner: (Weak<super::team::Team>, usize),
    /// No other dispatcher of this process has it. Its handles are labelled with it.
    number: u32,
    routed: Arc<Routed>,
    /// Keeps the tables of those routes on the device.
    _algorithm: Option<Algorithm>,
    workspace: Workspace,
    /// `None` unless the calls are small enough to send packets.
    eager: Option<Eager>,
}

enum Workspace {
    /// Every rank reaches any memory of every other.
    Needless,
    /// Room for the capacity, and the shifts with which the peers reach it.
    Lent(Buffer, Address),
    Relayed {
        /// A stretch of `max_tokens` rows for each rank, where results come home too.
        outgoing: Buffer,
        incoming: Buffer,
        /// Lists with a word for each rank: where its stretch starts, and the counts and the
        /// offsets of its results.
        lists: Buffer,
    },
}

impl DispatcherState {
    pub fn workspace_bytes(&self) -> usize {
        match &self.workspace {
            Workspace::Needless => 0,
            Workspace::Lent(buffer, _) => buffer.len(),
            Workspace::Relayed { outgoing, incoming, lists } => {
                outgoing.len() + incoming.len() + lists.len()
            }
        }
    }

    fn label(&self, tokens: usize) -> u64 {
        u64::from(self.number) << 32 | tokens as u64
    }

    /// The bytes that a rank sends if each token has all the ranks that it can have.
    fn traffic(&self, row_bytes: u64) -> u64 {
        let ExpertShape { config, ranks, .. } = self.shape;
        (config.max_tokens * config.top_k.min(ranks)) as u64 * row_bytes
    }
}

fn each(fields: Fields, change: impl FnMut(u64) -> u64) -> Fields {
    bytemuck::cast(words(fields).map(change))
}

pub(super) fn handle_list(handle: Address, first_word: u32) -> Address {
    handle + 8 * u64::from(first_word)
}

impl Communicator {
    pub(crate) fn make_dispatcher(
        &self,
        config: &DispatcherConfig,
        algorithm: Option<&Algorithm>,
    ) -> Result<Dispatcher> {
        self.check()?;
        let shape = ExpertShape::new(config, self.ranks)?;
        let record_bytes = packed(shape.widest()).1 as usize;
        let bytes = shape.capacity * record_bytes;
        let routed = self.choose_routes(
            &mut lock(&self.state),
            algorithm,
            ("dispatch and combine", bytes as u64),
        )?;
        let may_post =
            routed.is_one_hop() && self.can_post() && self.options.settings.allows_direct();
        let direct = match may_post {
            true if !self.may_withhold => Some(Workspace::Needless),
            true => self.lend_workspace(bytes)?,
            false => None,
        };
        let eager = direct.as_ref().and_then(|_| Eager::of(self, &shape));
        let relayed = || {
            // The tables go to the device now, so that a schedule that cannot serve is refused here.
            if routed.pipes(self, &mut lock(&self.state).control)?.is_none() {
                routed.relay(self, &mut lock(&self.state).control)?;
            }
            let lists = self.device.allocate(3 * 8 * self.ranks)?;
            let starts: Vec<_> =
                (0..self.ranks).map(|rank| (rank * config.max_tokens) as u64).collect();
            lists.write(0, bytemuck::cast_slice(&starts))?;
            let outgoing = self.device.allocate(self.ranks * config.max_tokens * record_bytes)?;
            Ok(Workspace::Relayed { outgoing, incoming: self.device.allocate(bytes)?, lists })
        };
        let workspace = direct.map_or_else(relayed, Ok::<_, Error>)?;
        let owner = (Arc::downgrade(&self.team), self.rank);
        // Zeroed memory must not pass for a handle.
        static MADE: AtomicU32 = AtomicU32::new(1);
        let number = MADE.fetch_add(1, Ordering::Relaxed);
        let _algorithm = algorithm.cloned();
        Ok(Dispatcher(Arc::new(DispatcherState {
            _algorithm,
            shape,
            owner,
            number,
            routed,
            workspace,
            eager,
        })))
    }

    /// `None` on all ranks, unless every one's is mapped by all its peers.
    fn lend_workspace(&self, bytes: usize) -> Result<Option<Workspace>> {
        let buffer = self.device.allocate_shared(bytes.max(1));
        if lock(&self.state).windows.is_none() {
            return Ok(Some(Workspace::Lent(buffer?, 0)));
        }
        let reach = || {
            let buffer = buffer.as_ref().map_err(Error::clone)?;
            self.reach(
                &mut lock(&self.state),
                buffer.address()..buffer.address() + buffer.len() as u64,
                Stream::DEFAULT,
            )
        };
        // The first turn posts it, the second maps the peers', and the third finds their replies.
        let (mut shifts, mut mapped) = (None, Vec::new());
        for _ in 0..3 {
            let outcome = reach().map(|found| (found, found.is_some()));
            (shifts, mapped) =
                msccl_transport::bootstrap::share_part(&mut *self.bootstrap()?, outcome)?;
        }
        let shifts = shifts.filter(|_| !mapped.contains(&false));
        Ok(buffer.ok().zip(shifts).map(|(buffer, shifts)| Workspace::Lent(buffer, shifts)))
    }

    /// `terms` are what the ranks must agree on, besides the dispatcher.
    fn sign(
        &self,
        state: &State,
        dispatcher: &DispatcherState,
        (kind, count, dtype): (UnevenKind, u64, DataType),
        (scale_bytes, has_weights): (usize, bool),
    ) -> Result<Signature> {
        state.check_awake()?;
        let DispatcherState { shape, owner, routed, .. } = dispatcher;
        if (owner.0.as_ptr(), owner.1) != (Arc::as_ptr(&self.team), self.rank) {
            return Err(Error::argument("the dispatcher was made for another communicator"));
        }
        let fingerprint = routed.fingerprint ^ fxhash(&(shape, scale_bytes, has_weights));
        self.faults.learn_name(fingerprint, || {
            let DispatcherConfig { top_k, experts, max_tokens, .. } = shape.config;
            let (name, capacity) = (&routed.name, shape.capacity);
            let weights = if has_weights { ", weights" } else { "" };
            format!("{name}, {top_k} of {experts} experts, {max_tokens} tokens, capacity {capacity}, {scale_bytes} bytes of scales{weights}")
        });
        Ok(Signature::of_uneven(kind, count, dtype, fingerprint))
    }

    /// A launch of `routine` that moves rows of `row_bytes`. Its grid is the same on all ranks.
    fn expert_launch(
        &self,
        state: &State,
        (dispatcher, signature): (&DispatcherState, Signature),
        (routine, greets): (Routine, bool),
        row_bytes: u64,
    ) -> Result<(LaunchConfig, Launch)> {
        let bytes = dispatcher.traffic(row_bytes);
        let (blocks, threads) = self.workers(bytes, self.ranks as u32, greets);
        let threads = threads.max((dispatcher.shape.config.top_k as u32).next_power_of_two());
        let config = self.route_uneven(state, routine, (blocks, threads))?;
        let mut launch = self.uneven_launch(state, signature, &config);
        if bytes <= PARTLY_CACHED_BYTES {
            launch.flags |= LAUNCH_STREAMS;
        }
        Ok((config, launch))
    }

    /// The shifts of all the arrays, if the peers reach them all.
    fn reach_all(
        &self,
        state: &mut State,
        (arrays, bytes): (Fields, Fields),
        stream: Stream,
    ) -> Result<Option<Fields>> {
        let ranges = [0, 1, 2, 3].map(|k| words(arrays)[k]..words(arrays)[k] + words(bytes)[k]);
        Ok(self
            .offer((&mut state.windows, &mut state.control), ranges, stream)?
            .map(bytemuck::cast))
    }

    pub(super) fn prepare_dispatch(
        &self,
        state: &mut State,
        (dispatcher, call): (&DispatcherState, &Dispatch),
        stream: Stream,
        mut emit: impl FnMut(Work),
    ) -> Result<()> {
        let shape = &dispatcher.shape;
        let widths = shape.check_dispatch(call)?;
        let terms = (UnevenKind::Dispatch, widths.tokens, DataType::U8);
        let signature =
            self.sign(state, dispatcher, terms, (call.scale_bytes, call.has_weights))?;
        let (parts, record_bytes) = packed(widths);
        let whole = DispatchLaunch {
            from: call.sent.fields(),
            to: call.received.fields(),
            counts: call.received_counts,
            label: dispatcher.label(call.tokens),
            ..self.blank_dispatch(shape, call.handle, call.tokens, widths)
        };
        if let Some(eager) = &dispatcher.eager {
            let (call, grid) = eager.dispatch(whole);
            let config = self.route_uneven(state, Routine::EagerDispatch, grid)?;
            let launch = self.uneven_launch(state, signature, &config);
            emit(Work::Dispatch(config, DispatchLaunch { launch, ..call }));
            return Ok(());
        }
        let work = |state: &State, it: DispatchLaunch| {
            let how = (Routine::Dispatch, it.mode == DISPATCH_DIRECT);
            let (config, launch) =
                self.expert_launch(state, (dispatcher, signature), how, record_bytes)?;
            Ok::<_, Error>(Work::Dispatch(config, DispatchLaunch { launch, ..it }))
        };
        let bytes = each(widths, |it| it * shape.capacity as u64);
        match &dispatcher.workspace {
            Workspace::Needless => emit(work(state, whole)?),
            Workspace::Lent(buffer, table) => {
                match self.reach_all(state, (whole.to, bytes), stream)? {
                    Some(shifts) => emit(work(state, DispatchLaunch { shifts, ..whole })?),
                    None => {
                        self.faults.note(Mechanism::LentWorkspace);
                        let lent = each(packed(bytes).0, |it| buffer.address() + it);
                        let shifts = each(lent, |_| *table);
                        emit(work(state, DispatchLaunch { to: lent, shifts, ..whole })?);
                        emit(work(
                            state,
                            DispatchLaunch { from: lent, mode: DISPATCH_COPY, ..whole },
                        )?);
                    }
                }
            }
            Workspace::Relayed { outgoing, incoming, lists } => {
                let [to, from] =
                    [outgoing, incoming].map(|it| each(parts, |part| it.address() + part));
                let records = DispatchLaunch { strides: each(parts, |_| record_bytes), ..whole };
                emit(work(state, DispatchLaunch { to, mode: DISPATCH_PACK, ..records })?);
                let shares = UnevenLaunch {
                    launch: Launch { input: to.tokens, output: from.tokens, ..Launch::default() },
                    sent_counts: handle_list(call.handle, handle_sent(0)),
                    sent_offsets: lists.address(),
                    received_counts: handle_list(
                        call.handle,
                        handle_received(self.ranks as u32, 0),
                    ),
                    row_bytes: record_bytes,
                    input_rows: (self.ranks * shape.config.max_tokens) as u64,
                    capacity: shape.capacity as u64,
                    ..UnevenLaunch::default()
                };
                emit(self.relayed(state, &dispatcher.routed, signature, shares)?);
                emit(work(state, DispatchLaunch { from, mode: DISPATCH_COPY, ..records })?);
            }
        }
        Ok(())
    }

    fn blank_dispatch(
        &self,
        shape: &ExpertShape,
        handle: Address,
        tokens: usize,
        widths: Fields,
    ) -> DispatchLaunch {
        let config = &shape.config;
        let [row_segments, scale_segments] =
            [widths.tokens, widths.scales].map(|it| it.div_ceil(SEGMENT_BYTES.into()) as u32);
        let rank_experts = config.experts.div_ceil(self.ranks) as u32;
        DispatchLaunch {
            handle,
            tokens: tokens as u32,
            max_tokens: config.max_tokens as u32,
            capacity: shape.capacity as u32,
            top_k: config.top_k as u32,
            experts: config.experts as u32,
            rank_experts,
            widths,
            strides: widths,
            row_segments,
            segments: row_segments + scale_segments,
            by_segments: Divisor::of(row_segments + scale_segments),
            by_top_k: Divisor::of(config.top_k as u32),
            by_rank_experts: Divisor::of(rank_experts),
            rank_bits: (self.ranks as u32).clamp(8, MAX_DIRECT_RANKS).next_power_of_two().ilog2(),
            id_bytes: config.id_type.size() as u32,
            mode: DISPATCH_DIRECT,
            ..DispatchLaunch::default()
        }
    }

    pub(super) fn prepare_combine(
        &self,
        state: &mut State,
        (dispatcher, call): (&DispatcherState, &Combine),
        stream: Stream,
        mut emit: impl FnMut(Work),
    ) -> Result<()> {
        let (shape, ranks) = (&dispatcher.shape, self.ranks as u32);
        let row_bytes = shape.check_combine(call)?;
        let terms = (UnevenKind::Combine, call.row_elements as u64, call.dtype);
        let signed = (dispatcher, self.sign(state, dispatcher, terms, (0, false))?);
        let stamp = handle_list(call.handle, HANDLE_STAMP);
        if row_bytes == 0 {
            // A peer whose rows are not empty must learn that ours are.
            let greeting = Launch { stamp, ..self.greeting(state, signed.1) };
            return self.exchange(state, &[], Traffic::Shares(&greeting), None, &mut emit);
        }
        let (mut results, mut shifts, mut rows) = (call.results, 0, shape.capacity as u64);
        let (mut starts, mut greets) = (0, true);
        let eager = dispatcher.eager.as_ref().filter(|it| it.suits_combine(row_bytes));
        match &dispatcher.workspace {
            _ if eager.is_some() => {}
            Workspace::Needless => {}
            Workspace::Lent(buffer, table) => {
                match self.reach(state, results..results + rows * row_bytes, stream)? {
                    Some(own) => shifts = own,
                    None => {
                        self.faults.note(Mechanism::LentWorkspace);
                        let only = |tokens| Fields { tokens, ..Fields::default() };
                        let (config, launch) = self.expert_launch(
                            state,
                            signed,
                            (Routine::Dispatch, false),
                            row_bytes,
                        )?;
                        let copy = DispatchLaunch {
                            launch,
                            from: only(results),
                            to: only(buffer.address()),
                            mode: DISPATCH_COPY,
                            ..self.blank_dispatch(shape, call.handle, call.tokens, only(row_bytes))
                        };
                        emit(Work::Dispatch(config, copy));
                        (results, shifts) = (buffer.address(), *table);
                    }
                }
            }
            Workspace::Relayed { outgoing, lists, .. } => {
                let list = |index: u32| lists.address() + 8 * u64::from(index * ranks);
                let shares = UnevenLaunch {
                    launch: Launch {
                        input: results,
                        output: outgoing.address(),
                        stamp,
                        ..Launch::default()
                    },
                    sent_counts: handle_list(call.handle, handle_received(ranks, 0)),
                    received_counts: list(1),
                    received_offsets: list(2),
                    row_bytes,
                    input_rows: rows,
                    capacity: (self.ranks * shape.config.max_tokens) as u64,
                    ..UnevenLaunch::default()
                };
                (results, rows, starts, greets) =
                    (outgoing.address(), shares.capacity, list(2), false);
                emit(self.relayed(state, &dispatcher.routed, signed.1, shares)?);
            }
        }
        let (config, launch) = match eager {
            Some(eager) => {
                let grid = eager.combine_grid(row_bytes);
                let config = self.route_uneven(state, Routine::EagerCombine, grid)?;
                (config, self.uneven_launch(state, signed.1, &config))
            }
            None => self.expert_launch(state, signed, (Routine::Combine, greets), row_bytes)?,
        };
        let flags = launch.flags | if eager.is_some() { 0 } else { LAUNCH_OFFERS_BUFFERS };
        // A worker's stretches of many tokens even out how many ranks each has. It takes as many
        // tokens as one batch of its threads holds.
        let (top_k, tokens) = (shape.config.top_k as u32, call.tokens as u32);
        let (workers, threads) = (config.grid.blocks - u32::from(greets), config.grid.threads);
        let terms = top_k.next_multiple_of(TERMS_AT_ONCE);
        let parts = (workers / tokens.div_ceil(threads / terms).max(1)).max(1);
        let sum = CombineLaunch {
            launch: Launch {
                input: results,
                input_peer_offsets: shifts,
                output: call.output,
                stamp,
                flags,
                ..launch
            },
            handle: call.handle,
            label: dispatcher.label(call.tokens),
            starts,
            weights: call.weights.unwrap_or(0),
            row_bytes,
            rows: rows as u32,
            row_stride: row_bytes as u32,
            tokens,
            top_k,
            by_terms: Divisor::of(terms),
            parts,
            by_parts: Divisor::of(parts),
            group_tokens: tokens.div_ceil(workers / parts),
            element: call.dtype as u32,
            greets: greets.into(),
            ..CombineLaunch::default()
        };
        emit(Work::Combine(config, eager.map_or(sum, |it| it.combine(sum))));
        Ok(())
    }
}
