//! From a dispatch or a combine to its launches.
//!
//! Where all ranks reach each other and the schedule relays nothing, one launch writes or reads the
//! peers' arrays. A rank whose arrays its peers cannot reach lends its workspace instead, and copies.
//! Everywhere else the rows go through [exchanges](exchange), which are uneven all-to-alls of [packs](packing).
//! Calls of a few tokens that take one hop are [`Eager`] instead, on any paths. Rows that are wanted by expert arrive
//! in the workspace, and are sorted from there.

mod combine;
mod dispatch;
mod eager;
mod exchange;
mod halves;
mod packing;

use super::Communicator;
use super::launcher::{Handshake, LaunchConfig, Work};
use super::routes::{LoadedFlows, Routed};
use super::uneven::fxhash;
use super::watch::{Signature, UnevenKind};
use super::world::{Context, World};
use crate::experts::{ExpertShape, packed, words};
use crate::{Address, Algorithm, Buffer, DataType, Dispatcher, DispatcherConfig};
use crate::{Error, Result, Stream};
use eager::Eager;
use halves::Halves;
use msccl_base::lock;
use msccl_kernels::Routine;
use msccl_kernels::records::*;
use msccl_wiring::flows::Lengths;
use msccl_wiring::{Budget, Grid, OVERLAPPING_THREADS};
use packing::Packing;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

/// Up to this many bytes of results on a rank, some are still in the cache when a combine reads them.
/// It then drops what it has read first, which keeps the rest there.
const PARTLY_CACHED_BYTES: u64 = 32 << 20;
/// What a thread has under way at once. A call takes no more threads than have that much to move.
const THREAD_BYTES: u64 = 64;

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
    /// Zeros unless all ranks have windows to each other.
    window_rings: PairRings,
    /// `None` unless the calls are small enough for the rings.
    eager: Option<Eager>,
    pub(super) halves: Halves,
}

enum Workspace {
    /// Every rank reaches any memory of every other, and the rows stay as they arrive.
    Needless,
    /// Room for the capacity, which the peers use in place of the caller's arrays, and the table of what each peer
    /// adds to its address to reach it.
    Lent(Buffer, Address),
    /// Ranks cannot all reach each other, so rows travel as uneven all-to-alls.
    Packed(Box<Packing>),
}

impl DispatcherState {
    pub fn workspace_bytes(&self) -> usize {
        match &self.workspace {
            Workspace::Needless => 0,
            Workspace::Lent(buffer, _) => buffer.len(),
            Workspace::Packed(packing) => packing.bytes(),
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

fn handle_list(handle: Address, first_word: u32) -> Address {
    handle + 8 * u64::from(first_word)
}

impl Communicator {
    pub(crate) fn make_dispatcher(
        &self,
        config: &DispatcherConfig,
        algorithm: Option<&Algorithm>,
    ) -> Result<Dispatcher> {
        self.check()?;
        let World { rank, ranks, nodes, ref device, .. } = self.world;
        let shape = ExpertShape::new(config, ranks, nodes)?;
        let bytes = shape.capacity * shape.record(shape.widest()).bytes as usize;
        let (routed, loaded, windows, eager) = {
            let state = &mut *lock(&self.state);
            let (mut cx, calls) = self.begin(state, algorithm)?;
            let call = ("dispatch and combine", bytes as u64);
            let (routed, loaded) = calls.uneven.choose(&mut cx, algorithm, call, Lengths::Any)?;
            let windows = loaded.flows.window_rings();
            let eager = Eager::of(&mut cx, &routed, &shape, windows.is_some())?;
            (routed, loaded, windows, eager)
        };
        // Peers with a window read packed rows in place, whatever the other pairs have.
        let allocate = |bytes| match loaded.table.has_windows() {
            true => device.allocate_shared(bytes),
            false => device.allocate(bytes),
        };
        // Both kinds of workspace have this buffer. Freeing it when it cannot be lent would wait for the whole
        // GPU, and so for the next call of a rank that shares the GPU, which in turn waits for this rank.
        let packing = |incoming| {
            Packing::new((device, allocate), &shape, (&loaded.flows, rank), incoming)
                .map(|it| Workspace::Packed(it.into()))
        };
        let workspace = match windows {
            Some(_) if !self.world.may_withhold() && shape.alignment().is_none() => {
                Workspace::Needless
            }
            Some(_) => match self.lend_workspace(bytes)? {
                (buffer, Some(offsets)) => Workspace::Lent(buffer, offsets),
                (buffer, None) => packing(buffer)?,
            },
            None => packing(allocate(bytes)?)?,
        };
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
            window_rings: windows.unwrap_or_default(),
            eager,
            halves: Halves::new(self)?,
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
            let DispatcherConfig { top_k, experts, max_tokens, layout, crossing, .. } = shape.config;
            let (name, capacity, slots) = (&routed.name, shape.capacity, shape.rank_slots);
            let weights = if has_weights { ", weights" } else { "" };
            format!("{name}, {top_k} of {experts} experts in {slots} slots a rank, {max_tokens} tokens, capacity {capacity}, {layout:?}, {crossing:?}, {scale_bytes} bytes of scales{weights}")
        });
        Ok(Signature::of_uneven(kind, count, dtype, fingerprint))
    }

    /// The grid for `bytes` of rows, which is the same on all ranks. Only a direct call has a handshake.
    fn grid_for_rows(&self, budget: &Budget, bytes: u64, is_direct: bool) -> Grid {
        let largest = match is_direct {
            true => budget.largest_grid(bytes, 1),
            false => Grid { workers: budget.blocks, threads: budget.widest(), is_gated: false },
        };
        let most = largest.workers.min(self.loaded.table.ring_words);
        // Every worker has done words of its own to store, so each is given two turns' worth.
        let lanes = bytes.div_ceil(2 * THREAD_BYTES);
        let threads = lanes.div_ceil(most.into()).next_power_of_two();
        let threads = threads.clamp((OVERLAPPING_THREADS / 2).into(), MAX_THREADS.into()) as u32;
        let threads =
            threads.min(largest.threads).max((self.shape.config.top_k as u32).next_power_of_two());
        let workers = lanes.div_ceil(threads.into()).clamp(1, most.into());
        Grid { workers: workers as u32, threads, ..largest }
    }
}

/// A dispatch or a combine whose launches are being made.
struct Call<'a, 'context> {
    dispatcher: &'a DispatcherState,
    cx: &'a mut Context<'context>,
    signature: Signature,
    stream: Stream,
    handle: Address,
    label: u64,
    emit: &'a mut dyn FnMut(Work),
}

impl<'a> Call<'a, '_> {
    fn shape(&self) -> &'a ExpertShape {
        &self.dispatcher.shape
    }

    fn launch(
        &self,
        (routine, is_direct): (Routine, bool),
        grid: Grid,
    ) -> Result<(LaunchConfig, Launch)> {
        let (cx, loaded) = (&self.cx, &self.dispatcher.loaded);
        let handshake = match is_direct {
            true => Handshake::with(loaded.peers.0.len(), cx.world),
            false => Handshake::None,
        };
        let mut launch = cx.uneven_launch((loaded, self.signature));
        if !is_direct {
            // Of a call's launches, only one with a handshake is recorded.
            launch.flags &= !cx.tally;
        }
        Ok((cx.general_config(routine, grid, handshake)?, launch))
    }

    /// A launch of `routine` that moves rows of `row_bytes`.
    fn launch_for_rows(
        &self,
        (routine, is_direct): (Routine, bool),
        row_bytes: u64,
    ) -> Result<(LaunchConfig, Launch)> {
        let bytes = self.dispatcher.traffic(row_bytes);
        let on_cpu = Grid { threads: MAX_THREADS, ..Grid::CPU };
        let on_gpu = |budget| self.dispatcher.grid_for_rows(&budget, bytes, is_direct);
        let (config, mut launch) =
            self.launch((routine, is_direct), self.cx.world.budget().map_or(on_cpu, on_gpu))?;
        if bytes <= PARTLY_CACHED_BYTES {
            launch.flags |= LAUNCH_STREAMS;
        }
        Ok((config, launch))
    }

    fn sort(&mut self, sort: SortLaunch) -> Result<()> {
        // A sort that moves no rows still reads their ids.
        let row_bytes = packed(sort.widths).1.max(self.shape().widest().ids);
        let (config, launch) = self.launch_for_rows((Routine::Sort, false), row_bytes)?;
        let (by_key_slots, by_top_k) = (Divisor::of(sort.key_slots), Divisor::of(sort.top_k));
        (self.emit)(Work::Sort(config, SortLaunch { launch, by_key_slots, by_top_k, ..sort }));
        Ok(())
    }

    /// A handshake that moves nothing. When it ends, all peers have ended their earlier launches.
    fn handshake_alone(&mut self, stamp: Address) -> Result<()> {
        let alone = Grid { workers: 0, threads: MAX_DIRECT_RANKS, is_gated: false };
        let (config, launch) = self.launch((Routine::Flows, true), alone)?;
        let flows = FlowLaunch { launch: Launch { stamp, ..launch }, ..FlowLaunch::default() };
        (self.emit)(Work::Flows(config, flows, Default::default()));
        Ok(())
    }
}
