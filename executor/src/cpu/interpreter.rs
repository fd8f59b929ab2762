//! One rank's collective on the CPU: `kernels/device/interpreter.h`, with the blocks as coroutines and
//! one slice.

use super::handshake::Handshake;
use super::moves::{Arithmetic, Move};
use super::{Task, Turn, fault, half, now_ns, tell_mechanism, word};
use crate::Address;
use bytemuck::cast;
use msccl_kernels::KernelSpec;
use msccl_kernels::records::*;
use msccl_wiring::{Tile, progress};
use smallvec::SmallVec;
use std::sync::atomic::Ordering::{Acquire, Release};

/// Where a block has got to.
#[derive(Clone, Copy, Default)]
struct Cursor {
    tile: u32,
    page: usize,
    at: usize,
    step: u32,
    traced: u32,
    began: u64,
}

/// A tile, in the half of the arena that this call uses.
type Site = (Tile, u64);

pub(crate) struct Interpreter<'a> {
    launch: &'a Launch,
    arithmetic: Arithmetic,
    handshake: Handshake<'a>,
    all_offered: bool,
    /// By rank, the peers' inputs and outputs in a direct run.
    buffers: SmallVec<[[Address; 2]; 8]>,
    cursors: SmallVec<[Cursor; 1]>,
}

impl Task for Interpreter<'_> {
    fn watch(&self) -> Watch {
        self.launch.watch
    }

    unsafe fn awaited(&self, peer: &mut dyn FnMut(usize)) {
        // SAFETY: as for `advance`.
        unsafe { self.handshake.awaited(peer) }
    }

    unsafe fn advance(&mut self) -> Turn {
        // SAFETY: the launch names live memory, and the program was checked to stay inside it and to
        // order all conflicting accesses.
        unsafe {
            let epoch = self.handshake.start();
            if self.launch.scalar_address != 0 {
                let (from, bytes) = (self.launch.scalar_address, self.arithmetic.dtype.size());
                std::ptr::copy(from as *const u8, (&raw mut self.arithmetic.scalar).cast(), bytes);
            }
            // Data may go before the headers have come, unless it needs the credits or the addresses in them.
            if (self.all_offered || self.handshake.lacks_credits())
                && let Some(turn) = self.hear()
            {
                return turn;
            }
            if self.all_offered && self.launch.notices != 0 && self.launch.second.pages != 0 {
                let notice = (self.launch.notices as *const Notice).add(epoch as usize & 1);
                match word(&raw const (*notice).outcome as Address).load(Acquire) {
                    outcome if outcome >> 1 == epoch => self.all_offered = outcome & 1 == 1,
                    _ => return Turn::Blocked(fault(CAUSE_STALLED, self.launch.rank as usize)),
                }
            }
            if self.launch.flags & LAUNCH_DIRECT != 0 {
                tell_mechanism(
                    self.launch,
                    if self.all_offered { RAN_DIRECT } else { RAN_FALLBACK },
                );
            }
            let (mut moved, mut blocked) = (false, None);
            for block in 0..self.tiling().blocks as usize {
                while self.cursors[block].tile < self.tiling().tiles {
                    if let Err(report) = self.step(block, epoch) {
                        // A wait for another block of this rank tells the user nothing of who is late.
                        blocked.take_if(|it: &mut Report| it.peer == u64::from(self.launch.rank));
                        blocked.get_or_insert(report);
                        break;
                    }
                    moved = true;
                }
            }
            match (self.hear(), blocked) {
                (None, None) => Turn::Ended,
                (Some(failed @ Turn::Failed(_)), _) => failed,
                _ if moved => Turn::Moved,
                (Some(absent), _) => absent,
                (None, Some(report)) => Turn::Blocked(report),
            }
        }
    }
}

impl<'a> Interpreter<'a> {
    pub fn new(launch: &'a Launch, spec: KernelSpec) -> Self {
        let blocks = launch.first.blocks.max(launch.second.blocks);
        Interpreter {
            launch,
            arithmetic: Arithmetic {
                dtype: spec.dtype,
                reduction: spec.reduction,
                scalar: launch.scalar,
            },
            handshake: Handshake::new(launch),
            all_offered: launch.flags & LAUNCH_OFFERS_BUFFERS != 0,
            buffers: SmallVec::new(),
            cursors: smallvec::smallvec![Cursor::default(); blocks as usize],
        }
    }

    fn tiling(&self) -> &'a Tiling {
        let withheld = self.launch.flags & LAUNCH_DIRECT != 0 && !self.all_offered;
        if withheld { &self.launch.second } else { &self.launch.first }
    }

    /// `None` once every peer's header has come.
    unsafe fn hear(&mut self) -> Option<Turn> {
        let Interpreter { handshake, all_offered, buffers, .. } = self;
        let take = |rank: usize, heard: CallHeader| {
            *all_offered &= heard.program & u64::from(LAUNCH_OFFERS_BUFFERS) != 0;
            if *all_offered {
                buffers.resize(buffers.len().max(rank + 1), [0; 2]);
                buffers[rank] = [heard.input, heard.output];
            }
        };
        // SAFETY: as for `advance`.
        unsafe { handshake.hear(take) }
    }

    /// Runs a block's next step, or says what it waits for.
    unsafe fn step(&mut self, block: usize, epoch: u64) -> Result<(), Report> {
        let (tiling, half, tracing) =
            (self.tiling(), half(self.launch, epoch), self.launch.trace_records > 0);
        let cursor = &mut self.cursors[block];
        if tracing && cursor.began == 0 {
            cursor.began = now_ns();
        }
        let mut cursor = *cursor;
        let page = (tiling.pages as *const Entry)
            .wrapping_add(block * tiling.block_entries as usize + cursor.page);
        // SAFETY: a block is whole pages, and they never change.
        let page = unsafe { std::slice::from_raw_parts(page, tiling.page_entries as usize) };
        // SAFETY: as for `advance`.
        let flag = |entry: &Entry| unsafe { word(entry.address + half) };
        let step: StepEntry = cast(page[cursor.at]);
        let round = (epoch >> 8) + u64::from(cursor.tile);
        let in_flight = u32::from(tiling.in_flight);

        // A peer in another call could have written a credit as well as a message.
        let awaits_headers = match cursor.tile {
            // SAFETY: as for `advance`.
            0 if step.flags & STEP_ONLY_ARENA_PEERS != 0 => unsafe {
                !self.handshake.has_heard_arena_peers()
            },
            0 => step.flags & STEP_AWAITS_HEADERS != 0,
            tile => tile == in_flight && step.credit_waits != 0,
        };
        // SAFETY: as for `advance`.
        let unheard = awaits_headers.then(|| unsafe { self.hear() }).flatten();
        if let Some(Turn::Blocked(report) | Turn::Failed(report)) = unheard {
            return Err(report);
        }
        let (waits, rest) = page[cursor.at + 1..].split_at(step.waits.into());
        let (credits, moves) = rest.split_at(step.credit_waits.into());
        let credits =
            credits.iter().filter(|_| cursor.tile >= in_flight).map(|it| (it, in_flight.into()));
        for (wait, lag) in waits.iter().map(|it| (it, 0)).chain(credits) {
            if flag(wait).load(Acquire) < progress(round - lag, wait.index) {
                let (block, step) = (block as u64, cursor.step.into());
                return Err(Report { block, step, ..fault(CAUSE_STALLED, wait.peer.into()) });
            }
        }
        let started = if tracing { now_ns() } else { 0 };
        let site = (Tile::cut(self.launch, tiling, 0, cursor.tile), half);
        let raise = |signal: &Entry| flag(signal).store(progress(round, signal.index), Release);
        let (signals, credits) = page[step.first_signal.into()..].split_at(step.signals.into());
        // Unseen moves fill the time in which the signals travel. No other block of this rank can run
        // before they end, since all share this thread.
        for (unseen, signals) in [(0, signals), (MOVE_UNSEEN, &[])] {
            let moves = moves[..step.moves.into()].iter();
            for entry in moves.filter(|it| it.flags & MOVE_UNSEEN == unseen) {
                // SAFETY: as for `advance`.
                unsafe { self.move_chunk(cast(*entry), page, site) };
            }
            signals.iter().for_each(raise);
        }
        if cursor.tile + in_flight < tiling.tiles {
            credits[..step.credit_signals.into()].iter().for_each(raise);
        }

        if cursor.traced < self.launch.trace_records {
            let index = block * self.launch.trace_records as usize + cursor.traced as usize;
            let Cursor { began, step, tile, .. } = cursor;
            let record = TraceRecord { began, started, ended: now_ns(), step, tile };
            // SAFETY: the trace has this many records for each block.
            unsafe { (self.launch.trace as *mut TraceRecord).add(index).write(record) };
            (cursor.traced, cursor.began) = (cursor.traced + 1, 0);
        }
        cursor.step += u32::from(step.flags & STEP_GOES_ON == 0);
        cursor.at = (step.first_signal + step.signals + step.credit_signals).into();
        if step.flags & STEP_ENDS_BLOCK != 0 {
            cursor = Cursor { tile: cursor.tile + 1, traced: cursor.traced, ..Cursor::default() };
        } else if step.flags & STEP_ENDS_PAGE != 0 {
            (cursor.page, cursor.at) = (cursor.page + page.len(), 0);
        }
        self.cursors[block] = cursor;
        Ok(())
    }

    #[inline(always)]
    unsafe fn move_chunk(&self, entry: MoveEntry, page: &[Entry], site: Site) {
        let launch = self.launch;
        let bytes = site.0.extent(entry.extent) as usize;
        if bytes == 0 {
            return;
        }
        let (sources, rest) = page[entry.first.into()..].split_at(entry.sources.into());
        let destinations = &rest[..entry.destinations.into()];
        let plain = launch.flags & LAUNCH_ZERO_COPY == 0 && !self.arithmetic.reduction.scales();
        // While a store to a peer's line is under way, few others fit in the processor's queue. So a
        // plain copy is worth making without any lists.
        if let ([source], [destination], true) = (sources, destinations, plain) {
            let (from, to) = (self.address(source, site), self.address(destination, site));
            if from != to {
                // SAFETY: as for `advance`.
                unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes) };
            }
        } else {
            let completes = entry.flags & MOVE_COMPLETES != 0;
            // SAFETY: as for `advance`.
            unsafe { self.move_many((sources, destinations), site, bytes, completes) }
        }
    }

    #[inline(never)]
    unsafe fn move_many(
        &self,
        (sources, destinations): (&[Entry], &[Entry]),
        site: Site,
        bytes: usize,
        completes: bool,
    ) {
        let zero_copy = self.launch.flags & LAUNCH_ZERO_COPY != 0;
        let skipped = |it: &&Entry| zero_copy && it.flags & OPERAND_ZERO_COPY != 0;
        let landed = destinations.iter().filter(skipped).find(|it| it.kind == KIND_OUTPUT);
        // Collecting would copy the whole lists.
        let (mut from, mut to) = (SmallVec::<[_; 16]>::new(), SmallVec::<[_; 16]>::new());
        for source in landed.map_or(sources, std::slice::from_ref) {
            from.push((self.address(source, site), source.flags));
        }
        destinations
            .iter()
            .filter(|it| !skipped(it))
            .for_each(|it| to.push(self.address(it, site)));
        // SAFETY: as for `advance`.
        unsafe { Move { sources: &from, destinations: &to, bytes, completes }.run(self.arithmetic) }
    }

    #[inline(always)]
    fn address(&self, operand: &Entry, (tile, half): Site) -> Address {
        let launch = self.launch;
        if operand.kind == KIND_STAGING {
            return operand.address + half + tile.slot_offset(operand.index);
        }
        let buffer = match (operand.flags & OPERAND_ON_PEER != 0, operand.kind == KIND_OUTPUT) {
            (false, false) => launch.input,
            (false, true) => launch.output,
            (true, is_output) => self.buffers[usize::from(operand.peer)][usize::from(is_output)],
        };
        buffer + tile.buffer_offset(operand.address, operand.index)
    }
}
