//! From a dispatch or a combine to its launches.
//!
//! Where all ranks reach each other and the schedule relays nothing, one launch writes or reads the
//! peers' arrays. A rank whose arrays its peers cannot reach lends its workspace instead, and copies.
//! Calls of a few tokens are [`Eager`] there. Everywhere else the rows are packed, and travel as an
//! uneven all-to-all.

use super::Communicator;
use super::eager_experts::Eager;
use super::launcher::{Handshake, LaunchConfig, Work};
use super::routes::{LoadedFlows, Routed};
use super::uneven::fxhash;
use super::watch::{Signature, UnevenKind};
use super::world::{Context, World};
use crate::experts::{ExpertShape, packed, words};
use crate::mechanism::Mechanism;
use crate::{
    Address, Algorithm, Buffer, Combine, DataType, Dispatch, Dispatcher, DispatcherConfig,
};
use crate::{Error, Result, Stream};
use msccl_base::lock;
use msccl_kernels::Routine;
use msccl_kernels::records::*;
use msccl_record::CallKind;
use msccl_wiring::flows::Lengths;
use msccl_wiring::{Budget, Grid, OVERLAPPING_THREADS};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

/// Up to this many bytes of results on a rank, some are still in the cache when a combine reads them.
/// It then drops what it has read first, which keeps the rest there.
const PARTLY_CACHED_BYTES: u64 = 32 << 20;
/// What a thread has under way at once. A call takes no more threads than have that much to move.
const THREAD_BYTES: u64 = 64;
/// A direct call has a gate only if it is so many times larger than others need be. It would otherwise swap its counts
/// during the handshake, so a gate costs it nearly 3 µs.
const GATE_DISCOUNT: u64 = 4;

pub(crate) struct DispatcherState {
    pub shape: ExpertShape,
    /// Tells the communicator that it was made for.
    owner: (Weak<super::team::Team>, usize),
    /// No other dispatcher of this process has it. Its handles are labelled with it.
    number: u32,
    /// The size of call that selection chose the routes for.
    selected_bytes: u64,
    routed: Arc<Routed>,
    loaded: Arc<LoadedFlows>,
    /// Keeps the tables of those routes on the device.
    _algorithm: Option<Algorithm>,
    workspace: Workspace,
    /// `None` unless the calls are small enough for the rings.
    eager: Option<Eager>,
}

enum Workspace {
    /// Every rank reaches any memory of every other.
    Needless,
    /// Room for the capacity, and the peer offsets with which the peers reach it.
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
        let World { rank, ranks, ref device, .. } = self.world;
        let shape = ExpertShape::new(config, ranks)?;
        let record_bytes = packed(shape.widest()).1 as usize;
        let bytes = shape.capacity * record_bytes;
        let (routed, loaded) = {
            let state = &mut *lock(&self.state);
            let (mut cx, calls) = self.begin(state, algorithm)?;
            calls.uneven.choose(
                &mut cx,
                algorithm,
                ("dispatch and combine", bytes as u64),
                Lengths::Any,
            )?
        };
        let windows = self.world.budget().zip(loaded.table.pair_rings);
        // Both kinds of workspace have this buffer. Freeing it when it cannot be lent would wait for the whole
        // GPU, and so for the next call of a rank that shares the GPU, which in turn waits for this rank.
        let relayed = |incoming| {
            let lists = device.allocate(3 * 8 * ranks)?;
            let starts: Vec<_> = (0..ranks).map(|rank| (rank * config.max_tokens) as u64).collect();
            lists.write(0, bytemuck::cast_slice(&starts))?;
            let outgoing = device.allocate(ranks * config.max_tokens * record_bytes)?;
            Ok::<_, Error>(Workspace::Relayed { outgoing, incoming, lists })
        };
        let workspace = match windows {
            Some(_) if !self.world.may_withhold() => Workspace::Needless,
            Some(_) => match self.lend_workspace(bytes)? {
                (buffer, Some(offsets)) => Workspace::Lent(buffer, offsets),
                (buffer, None) => relayed(buffer)?,
            },
            None => relayed(device.allocate(bytes)?)?,
        };
        let eager = windows
            .filter(|_| !matches!(workspace, Workspace::Relayed { .. }))
            .and_then(|(budget, rings)| Eager::of(budget, rings, &shape));
        // Zeroed memory must not pass for a handle.
        static MADE: AtomicU32 = AtomicU32::new(1);
        let (owner, number) =
            ((Arc::downgrade(&self.team), rank), MADE.fetch_add(1, Ordering::Relaxed));
        let _algorithm = algorithm.cloned();
        Ok(Dispatcher(Arc::new(DispatcherState {
            _algorithm,
            shape,
            owner,
            number,
            selected_bytes: bytes as u64,
            routed,
            loaded,
            workspace,
            eager,
        })))
    }

    /// Gives a buffer and its peer offsets. No rank has offsets unless every one's buffer is mapped by all its peers.
    fn lend_workspace(&self, bytes: usize) -> Result<(Buffer, Option<Address>)> {
        let buffer = self.world.device.allocate_shared(bytes.max(1));
        if lock(&self.state).resources.windows.is_none() {
            return Ok((buffer?, Some(0)));
        }
        let offer = || {
            let buffer = buffer.as_ref().map_err(Error::clone)?;
            let range = buffer.address()..buffer.address() + buffer.len() as u64;
            self.parts(&mut lock(&self.state)).0.offer_one(range, Stream::DEFAULT)
        };
        // The first turn posts it, the second maps the peers', and the third finds their replies.
        let (mut offsets, mut mapped) = (None, Vec::new());
        for _ in 0..3 {
            let outcome = offer().map(|found| (found, found.is_some()));
            (offsets, mapped) =
                msccl_transport::bootstrap::share_part(&mut *self.bootstrap()?, outcome)?;
        }
        Ok((buffer?, offsets.filter(|_| !mapped.contains(&false))))
    }
}

impl DispatcherState {
    /// `terms` are what the ranks must agree on, besides the dispatcher.
    fn sign(
        &self,
        cx: &Context<'_>,
        (kind, count, dtype): (UnevenKind, u64, DataType),
        (scale_bytes, has_weights): (usize, bool),
    ) -> Result<Signature> {
        let DispatcherState { shape, owner, routed, .. } = self;
        if (owner.0.as_ptr(), owner.1) != (std::ptr::from_ref(cx.team), cx.world.rank) {
            return Err(Error::argument("the dispatcher was made for another communicator"));
        }
        let fingerprint = routed.fingerprint ^ fxhash(&(shape, scale_bytes, has_weights));
        cx.faults.learn_name(fingerprint, || {
            let DispatcherConfig { top_k, experts, max_tokens, .. } = shape.config;
            let (name, capacity) = (&routed.name, shape.capacity);
            let weights = if has_weights { ", weights" } else { "" };
            format!("{name}, {top_k} of {experts} experts, {max_tokens} tokens, capacity {capacity}, {scale_bytes} bytes of scales{weights}")
        });
        Ok(Signature::of_uneven(kind, count, dtype, fingerprint))
    }

    fn rings(&self) -> PairRings {
        self.loaded.table.pair_rings.unwrap_or_default()
    }

    fn launch(
        &self,
        cx: &Context<'_>,
        signature: Signature,
        (routine, is_direct): (Routine, bool),
        grid: Grid,
    ) -> Result<(LaunchConfig, Launch)> {
        let handshake = if is_direct {
            Handshake::with(self.loaded.peers.0.len(), cx.world)
        } else {
            Handshake::None
        };
        let mut launch = cx.uneven_launch((&self.loaded, signature));
        if !is_direct {
            // Of a call's launches, only the one with the handshake is recorded.
            launch.flags &= !cx.tally;
        }
        Ok((cx.general_config(routine, grid, handshake)?, launch))
    }

    /// The grid for `bytes` of rows, which is the same on all ranks. Only a direct call has a handshake.
    fn grid_for_rows(&self, budget: &Budget, bytes: u64, is_direct: bool) -> Grid {
        let largest = match is_direct {
            true => budget.largest_grid(bytes / GATE_DISCOUNT, 1),
            false => Grid { workers: budget.blocks, threads: budget.widest(), is_gated: false },
        };
        let most = largest.workers.min(self.loaded.table.ring_words);
        // Every worker has done words of its own to store, so each is given two turns' worth.
        let lanes = bytes.div_ceil(2 * THREAD_BYTES);
        let threads = lanes.div_ceil(most.into()).next_power_of_two();
        let threads = threads.clamp((OVERLAPPING_THREADS / 2).into(), MAX_THREADS.into()) as u32;
        let threads =
            threads.min(largest.threads).max((self.shape.config.top_k as u32).next_power_of_two());
        let workers = lanes.div_ceil(threads.into()).max(self.shape.ranks as u64).min(most.into());
        Grid { workers: workers as u32, threads, ..largest }
    }

    /// A launch of `routine` that moves rows of `row_bytes`.
    fn launch_for_rows(
        &self,
        cx: &Context<'_>,
        signature: Signature,
        (routine, is_direct): (Routine, bool),
        row_bytes: u64,
    ) -> Result<(LaunchConfig, Launch)> {
        let bytes = self.traffic(row_bytes);
        let on_cpu = Grid { threads: MAX_THREADS, ..Grid::CPU };
        let grid = cx.world.budget().map_or(on_cpu, |it| self.grid_for_rows(&it, bytes, is_direct));
        let (config, mut launch) = self.launch(cx, signature, (routine, is_direct), grid)?;
        if bytes <= PARTLY_CACHED_BYTES {
            launch.flags |= LAUNCH_STREAMS;
        }
        Ok((config, launch))
    }

    pub(super) fn prepare_dispatch(
        &self,
        cx: &mut Context<'_>,
        call: &Dispatch,
        stream: Stream,
        mut emit: impl FnMut(Work),
    ) -> Result<()> {
        let shape = &self.shape;
        let widths = shape.check_dispatch(call)?;
        let terms = (UnevenKind::Dispatch, widths.tokens, DataType::U8);
        let signature = self.sign(cx, terms, (call.scale_bytes, call.has_weights))?;
        cx.record_uneven(CallKind::Dispatch, self.selected_bytes, &self.routed);
        let (parts, record_bytes) = packed(widths);
        let whole = DispatchLaunch {
            from: call.sent.fields(),
            to: call.received.fields(),
            counts: call.received_counts,
            label: self.label(call.tokens),
            ..self.blank_dispatch(call.handle, call.tokens, widths)
        };
        if let Some(eager) = &self.eager {
            let (call, grid) = eager.dispatch(whole);
            let (config, launch) =
                self.launch(cx, signature, (Routine::EagerDispatch, true), grid)?;
            emit(Work::Dispatch(config, DispatchLaunch { launch, ..call }));
            return Ok(());
        }
        let work = |cx: &Context<'_>, it: DispatchLaunch| {
            let (config, launch) = self.launch_for_rows(
                cx,
                signature,
                (Routine::Dispatch, it.mode == DISPATCH_DIRECT),
                record_bytes,
            )?;
            Ok::<_, Error>(Work::Dispatch(config, DispatchLaunch { launch, ..it }))
        };
        let bytes = each(widths, |it| it * shape.capacity as u64);
        match &self.workspace {
            Workspace::Needless => emit(work(cx, whole)?),
            Workspace::Lent(buffer, table) => {
                let arrays =
                    [0, 1, 2, 3].map(|k| words(whole.to)[k]..words(whole.to)[k] + words(bytes)[k]);
                if let Some(offsets) = cx.offer(arrays, stream)? {
                    emit(work(
                        cx,
                        DispatchLaunch { peer_offsets: bytemuck::cast(offsets), ..whole },
                    )?);
                } else {
                    cx.faults.note(Mechanism::LentWorkspace);
                    let lent = each(packed(bytes).0, |it| buffer.address() + it);
                    emit(work(
                        cx,
                        DispatchLaunch { to: lent, peer_offsets: each(lent, |_| *table), ..whole },
                    )?);
                    emit(work(cx, DispatchLaunch { from: lent, mode: DISPATCH_COPY, ..whole })?);
                }
            }
            Workspace::Relayed { outgoing, incoming, lists } => {
                let [to, from] =
                    [outgoing, incoming].map(|it| each(parts, |part| it.address() + part));
                let records = DispatchLaunch { strides: each(parts, |_| record_bytes), ..whole };
                emit(work(cx, DispatchLaunch { to, mode: DISPATCH_PACK, ..records })?);
                let shares = FlowLaunch {
                    launch: Launch {
                        input: to.tokens,
                        output: from.tokens,
                        chunk_bytes: record_bytes,
                        ..Launch::default()
                    },
                    sent_counts: handle_list(call.handle, handle_sent(0)),
                    sent_offsets: lists.address(),
                    received_counts: handle_list(
                        call.handle,
                        handle_received(shape.ranks as u32, 0),
                    ),
                    input_rows: (shape.ranks * shape.config.max_tokens) as u64,
                    capacity: shape.capacity as u64,
                    ..self.loaded.blank
                };
                emit(cx.counted_on_device((&self.loaded, signature), shares, stream)?);
                emit(work(cx, DispatchLaunch { from, mode: DISPATCH_COPY, ..records })?);
            }
        }
        Ok(())
    }

    fn blank_dispatch(&self, handle: Address, tokens: usize, widths: Fields) -> DispatchLaunch {
        let (shape, config) = (&self.shape, &self.shape.config);
        let [row_segments, scale_segments] =
            [widths.tokens, widths.scales].map(|it| it.div_ceil(SEGMENT_BYTES.into()) as u32);
        let rank_experts = config.experts.div_ceil(shape.ranks) as u32;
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
            rank_bits: (shape.ranks as u32).clamp(8, MAX_DIRECT_RANKS).next_power_of_two().ilog2(),
            id_bytes: config.id_type.size() as u32,
            mode: DISPATCH_DIRECT,
            rings: self.rings(),
            ..DispatchLaunch::default()
        }
    }

    pub(super) fn prepare_combine(
        &self,
        cx: &mut Context<'_>,
        call: &Combine,
        stream: Stream,
        mut emit: impl FnMut(Work),
    ) -> Result<()> {
        let (shape, ranks) = (&self.shape, self.shape.ranks as u32);
        let row_bytes = shape.check_combine(call)?;
        let signature =
            self.sign(cx, (UnevenKind::Combine, call.row_elements as u64, call.dtype), (0, false))?;
        let stamp = handle_list(call.handle, HANDLE_STAMP);
        if row_bytes == 0 {
            // A peer whose rows are not empty must learn that ours are, so the handshake runs alone.
            let alone = Grid { workers: 0, threads: MAX_DIRECT_RANKS, is_gated: false };
            let (config, launch) = self.launch(cx, signature, (Routine::Flows, true), alone)?;
            let call = FlowLaunch { launch: Launch { stamp, ..launch }, ..FlowLaunch::default() };
            emit(Work::Flows(config, call, Default::default()));
            return Ok(());
        }
        cx.record_uneven(CallKind::Combine, self.selected_bytes, &self.routed);
        let (mut results, mut offsets, mut rows) = (call.results, 0, shape.capacity as u64);
        let (mut starts, mut is_direct) = (0, true);
        let eager = self.eager.as_ref().filter(|it| it.suits_combine(row_bytes));
        match &self.workspace {
            _ if eager.is_some() => {}
            Workspace::Needless => {}
            Workspace::Lent(buffer, table) => match cx
                .offer_one(results..results + rows * row_bytes, stream)?
            {
                Some(own) => offsets = own,
                None => {
                    cx.faults.note(Mechanism::LentWorkspace);
                    let only = |tokens| Fields { tokens, ..Fields::default() };
                    let (config, launch) =
                        self.launch_for_rows(cx, signature, (Routine::Dispatch, false), row_bytes)?;
                    let blank = self.blank_dispatch(call.handle, call.tokens, only(row_bytes));
                    let (from, to) = (only(results), only(buffer.address()));
                    emit(Work::Dispatch(
                        config,
                        DispatchLaunch { launch, from, to, mode: DISPATCH_COPY, ..blank },
                    ));
                    (results, offsets) = (buffer.address(), *table);
                }
            },
            Workspace::Relayed { outgoing, lists, .. } => {
                let list = |index: u32| lists.address() + 8 * u64::from(index * ranks);
                let shares = FlowLaunch {
                    launch: Launch {
                        input: results,
                        output: outgoing.address(),
                        chunk_bytes: row_bytes,
                        stamp,
                        ..Launch::default()
                    },
                    sent_counts: handle_list(call.handle, handle_received(ranks, 0)),
                    received_counts: list(1),
                    received_offsets: list(2),
                    input_rows: rows,
                    capacity: (shape.ranks * shape.config.max_tokens) as u64,
                    ..self.loaded.blank
                };
                (results, rows, starts, is_direct) =
                    (outgoing.address(), shares.capacity, list(2), false);
                emit(cx.counted_on_device((&self.loaded, signature), shares, stream)?);
            }
        }
        let (config, launch) = match eager {
            Some(eager) => self.launch(
                cx,
                signature,
                (Routine::EagerCombine, true),
                eager.combine_grid(row_bytes),
            )?,
            None => {
                self.launch_for_rows(cx, signature, (Routine::Combine, is_direct), row_bytes)?
            }
        };
        let flags = launch.flags | if eager.is_some() { 0 } else { LAUNCH_OFFERS_BUFFERS };
        // A worker's stretches of many tokens even out how many ranks each has. It takes as many
        // tokens as one batch of its threads holds.
        let (top_k, tokens) = (shape.config.top_k as u32, call.tokens as u32);
        let Grid { workers, threads, .. } = config.grid;
        let terms = top_k.next_multiple_of(TERMS_AT_ONCE);
        let parts = (workers / tokens.div_ceil(threads / terms).max(1)).max(1);
        let sum = CombineLaunch {
            launch: Launch {
                input: results,
                input_peer_offsets: offsets,
                output: call.output,
                stamp,
                flags,
                ..launch
            },
            handle: call.handle,
            label: self.label(call.tokens),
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
            is_direct: is_direct.into(),
            rings: self.rings(),
            ..CombineLaunch::default()
        };
        emit(Work::Combine(config, eager.map_or(sum, |it| it.combine(sum))));
        Ok(())
    }
}
