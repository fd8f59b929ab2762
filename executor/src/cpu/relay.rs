//! An uneven all-to-all on the CPU: `kernels/device/relay.h`, with one slice.

use super::{Task, Turn, copy, fault, list, list_mut, word};
use crate::Address;
use msccl_kernels::records::*;
use msccl_wiring::uneven::Routes;
use std::mem::offset_of;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const LENGTHS: u64 = 0;
const STARTS: u64 = 1;
const RESTS: u64 = 2;
const HEADER: u64 = RELAY_HEADER_BYTES as u64;

pub(crate) struct Relaying<'a> {
    call: &'a UnevenLaunch,
    /// The lengths and the starts take a turn each, and the rests `passes` turns.
    turn: u64,
    passes: u64,
    /// The next one. Before the first, the turn has yet to be prepared.
    stage: Option<usize>,
}

/// A call's tables and states. Making one vouches for all the memory that the call names.
struct Tables<'a> {
    call: &'a UnevenLaunch,
    stages: &'a [Stage],
    bundles: &'a [Bundle],
    legs: &'a [Leg],
    shares: &'a mut [ShareState],
    leg_states: &'a mut [LegState],
    bundle_states: &'a mut [BundleState],
}

/// One end of a FIFO.
struct End {
    head: Address,
    slots: Address,
}

impl End {
    fn field(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the head is in a live arena.
        unsafe { word(self.head + offset as u64) }
    }

    fn flag(&self, number: u64) -> &AtomicU64 {
        self.field([offset_of!(Fifo, even_flag), offset_of!(Fifo, odd_flag)][number as usize % 2])
    }

    fn counter(&self, is_incoming: bool) -> &AtomicU64 {
        self.field(if is_incoming { offset_of!(Fifo, received) } else { offset_of!(Fifo, sent) })
    }
}

fn failure(cause: u32, peer: usize, detail: u64, more_detail: u64) -> Turn {
    Turn::Failed(Report { detail, more_detail, ..fault(cause, peer) })
}

impl<'a> Relaying<'a> {
    pub fn new(call: &'a UnevenLaunch) -> Self {
        Relaying { call, turn: LENGTHS, passes: 1, stage: None }
    }

    fn step(&mut self, tables: &mut Tables<'_>) -> Result<Turn, Turn> {
        if self.stage.is_none() {
            match self.turn {
                LENGTHS => tables.find_sent_shares()?,
                STARTS => {
                    tables.place_received_shares()?;
                    tables.measure_legs(RESTS);
                    self.passes = tables.count_passes();
                    tables.lay_out(STARTS, 1);
                }
                RESTS => tables.lay_out(RESTS, self.passes),
                _ => {}
            }
        }
        let (index, pass) = (*self.stage.get_or_insert(0), self.turn.min(RESTS));
        let stage = &tables.stages[index];
        self.passes = self.passes.max(tables.open(stage, pass)?);
        match pass {
            LENGTHS => tables.pass_lengths_on(stage),
            _ => tables.pass_pieces_on(stage, self.turn - pass),
        }
        tables.close(stage, pass, self.passes);
        self.stage = Some(index + 1).filter(|&it| it < tables.stages.len());
        self.turn += u64::from(self.stage.is_none());
        Ok(Turn::Moved)
    }
}

impl Task for Relaying<'_> {
    fn watch(&self) -> Watch {
        self.call.launch.watch
    }

    unsafe fn awaited(&self, peer: &mut dyn FnMut(usize)) {
        // SAFETY: as the caller promises.
        let tables = unsafe { Tables::of(self.call) };
        let stage = &tables.stages[self.stage.unwrap_or(0)];
        let late = tables.active(stage, self.turn.min(RESTS)).filter(|&it| !tables.is_ready(it));
        late.for_each(|(index, _)| peer(tables.bundles[index].peer as usize));
    }

    unsafe fn advance(&mut self) -> Turn {
        if self.turn == RESTS + self.passes {
            return Turn::Ended;
        }
        // SAFETY: as the caller promises.
        self.step(&mut unsafe { Tables::of(self.call) }).unwrap_or_else(|stopped| stopped)
    }
}

impl<'a> Tables<'a> {
    /// # Safety
    /// The memory that the call names is live, and no other call uses its scratch.
    unsafe fn of(call: &'a UnevenLaunch) -> Self {
        let (relay, ranks) = (&call.relay, call.launch.ranks as usize);
        let (legs, bundles) = (relay.leg_count as usize, relay.bundle_count as usize);
        let leg_states = relay.scratch + (ranks * size_of::<ShareState>()) as u64;
        // SAFETY: as the caller promises.
        unsafe {
            Tables {
                call,
                stages: list(relay.stages, relay.stage_count as usize),
                bundles: list(relay.bundles, bundles),
                legs: list(relay.legs, legs),
                shares: list_mut(relay.scratch, ranks),
                leg_states: list_mut(leg_states, legs),
                bundle_states: list_mut(
                    leg_states + (legs * size_of::<LegState>()) as u64,
                    bundles,
                ),
            }
        }
    }

    /// A word of one of the call's lists, or of a slot that is this rank's for now.
    fn load(&self, table: Address, index: usize) -> u64 {
        // SAFETY: see `Tables`.
        unsafe { list(table, index + 1)[index] }
    }

    fn store(&self, table: Address, index: usize, value: u64) {
        // SAFETY: see `Tables`.
        unsafe { list_mut(table, index + 1)[index] = value }
    }

    fn members(&self, bundle: &Bundle) -> &'a [u32] {
        let start = self.call.relay.members + 4 * u64::from(bundle.first_member);
        // SAFETY: see `Tables`.
        unsafe { list(start, bundle.members as usize) }
    }

    fn end(&self, peer: u32, is_ours: bool) -> End {
        let UnevenLaunch { launch, relay, .. } = self.call;
        let table = if is_ours { launch.inboxes } else { launch.arenas };
        let arena = if table == 0 { launch.arena } else { self.load(table, peer as usize) };
        let fifo = u64::from(if is_ours || arena == relay.outbox { peer } else { launch.rank });
        End {
            head: arena + relay.heads + fifo * u64::from(FIFO_HEAD_BYTES),
            slots: arena + relay.slots + fifo * 2 * u64::from(relay.slot_bytes),
        }
    }

    fn find_sent_shares(&mut self) -> Result<(), Turn> {
        let (call, mut next) = (self.call, 0);
        for peer in 0..self.shares.len() {
            let count = self.load(call.sent_counts, peer);
            let offset =
                if call.sent_offsets == 0 { next } else { self.load(call.sent_offsets, peer) };
            if count != 0 && (count > call.input_rows || offset > call.input_rows - count) {
                return Err(failure(CAUSE_SHARE, peer, count, offset));
            }
            let share = &mut self.shares[peer];
            share.sent_address =
                call.launch.input.wrapping_add(offset.wrapping_mul(call.row_bytes));
            share.sent_bytes = count * call.row_bytes;
            next = offset.wrapping_add(count);
        }
        Ok(())
    }

    fn place_received_shares(&mut self) -> Result<(), Turn> {
        let (call, mut next, mut outcome) = (self.call, 0, Ok(()));
        for peer in 0..self.shares.len() {
            let (count, mut offset) = (self.shares[peer].received_bytes / call.row_bytes, next);
            if call.flags & UNEVEN_PLACED != 0 {
                let expected = self.load(call.received_counts, peer);
                if count != expected {
                    return Err(failure(CAUSE_MESSAGE_SIZE, peer, count, expected));
                }
                offset = self.load(call.received_offsets, peer);
            } else {
                self.store(call.received_counts, peer, count);
                if call.received_offsets != 0 {
                    self.store(call.received_offsets, peer, offset);
                }
                next += count;
                if next > call.capacity {
                    let (step, report) = (call.launch.rank.into(), fault(CAUSE_CAPACITY, peer));
                    let report = Report { step, detail: count, more_detail: offset, ..report };
                    outcome = outcome.and(Err(Turn::Failed(report)));
                }
            }
            self.shares[peer].received_address = call.launch.output + offset * call.row_bytes;
        }
        outcome
    }

    fn measure_legs(&mut self, pass: u64) {
        let relay = &self.call.relay;
        for (leg, state) in self.legs.iter().zip(&mut *self.leg_states) {
            let part =
                Routes::part(state.share_bytes, leg.first_chunk..leg.end_chunk, relay.chunks);
            let middle = part.end.min(part.start + u64::from(relay.even_piece_bytes));
            let (start, end) =
                if pass == STARTS { (part.start, middle) } else { (middle, part.end) };
            (state.start, state.bytes) = (start, end - start);
        }
    }

    fn count_passes(&self) -> u64 {
        let relay = &self.call.relay;
        let needed = |bundle: &Bundle| {
            let bytes: u64 =
                self.members(bundle).iter().map(|&it| self.leg_states[it as usize].bytes).sum();
            bytes.div_ceil(u64::from(relay.slot_bytes - bundle.members * relay.grain) - HEADER)
        };
        self.bundles.iter().map(needed).fold(1, u64::max)
    }

    fn lay_out(&mut self, pass: u64, passes: u64) {
        self.measure_legs(pass);
        for state in &mut *self.leg_states {
            state.piece_bytes =
                state.bytes.div_ceil(passes).next_multiple_of(self.call.relay.grain.into());
        }
        for (index, bundle) in self.bundles.iter().enumerate() {
            let mut offset = RELAY_HEADER_BYTES;
            for &member in self.members(bundle) {
                let state = &mut self.leg_states[member as usize];
                match self.legs[member as usize].from as usize == index {
                    true => state.from_offset = offset,
                    false => state.to_offset = offset,
                }
                offset += state.piece_bytes as u32;
            }
            let is_idle = pass == RESTS && offset == RELAY_HEADER_BYTES;
            self.bundle_states[index].bytes = if is_idle { 0 } else { offset.into() };
        }
    }

    /// The stage's bundles that have a message in this pass, each with whether it comes in.
    fn active(&self, stage: &Stage, pass: u64) -> impl Iterator<Item = (usize, bool)> {
        let Stage { first_bundle, incoming, outgoing, .. } = *stage;
        let all =
            (0..incoming + outgoing).map(move |k| ((first_bundle + k) as usize, k < incoming));
        all.filter(move |it| pass != RESTS || self.bundle_states[it.0].bytes != 0)
    }

    fn is_ready(&self, (index, is_incoming): (usize, bool)) -> bool {
        let ours = self.end(self.bundles[index].peer, true);
        let number = ours.counter(is_incoming).load(Relaxed);
        match is_incoming {
            true => {
                (ours.flag(number).load(Acquire) ^ (number + 1) << MESSAGE_SIZE_BITS)
                    >> MESSAGE_SIZE_BITS
                    == 0
            }
            false => ours.field(offset_of!(Fifo, taken)).load(Acquire) + 2 > number,
        }
    }

    fn slot(&self, (index, is_incoming): (usize, bool)) -> Address {
        let peer = self.bundles[index].peer;
        let number = self.end(peer, true).counter(is_incoming).load(Relaxed);
        self.end(peer, is_incoming).slots + number % 2 * u64::from(self.call.relay.slot_bytes)
    }

    /// Gives the most passes that the incoming messages ask for, once the stage can run.
    fn open(&self, stage: &Stage, pass: u64) -> Result<u64, Turn> {
        let (watch, mut outcome) = (self.call.launch.watch, Ok(0));
        for bundle @ (index, is_incoming) in self.active(stage, pass) {
            let peer = self.bundles[index].peer as usize;
            if !self.is_ready(bundle) {
                let cause = if is_incoming { CAUSE_RECEIVE_STALLED } else { CAUSE_SEND_STALLED };
                outcome = outcome.and(Err(Turn::Blocked(fault(cause, peer))));
            } else if is_incoming && pass != RESTS {
                let header = [0, 1].map(|k| self.load(self.slot(bundle), k));
                if pass == STARTS {
                    outcome = outcome.map(|it: u64| it.max(header[0]));
                } else if header != [watch.call, watch.program] {
                    return Err(failure(CAUSE_MISMATCH, peer, header[0], header[1]));
                }
            }
        }
        outcome
    }

    fn close(&self, stage: &Stage, pass: u64, passes: u64) {
        let watch = self.call.launch.watch;
        for bundle @ (index, is_incoming) in self.active(stage, pass) {
            let (Bundle { peer, members, .. }, slot) = (self.bundles[index], self.slot(bundle));
            let number = self.end(peer, true).counter(is_incoming).fetch_add(1, Relaxed);
            let theirs = self.end(peer, false);
            if is_incoming {
                theirs.field(offset_of!(Fifo, taken)).store(number + 1, Release);
                continue;
            }
            let (header, bytes) = match pass {
                LENGTHS => ([watch.call, watch.program], HEADER + 8 * u64::from(members)),
                _ => ([passes, 0], self.bundle_states[index].bytes),
            };
            (0..2).for_each(|k| self.store(slot, k, header[k]));
            theirs.flag(number).store((number + 1) << MESSAGE_SIZE_BITS | bytes, Release);
        }
    }

    /// The slots that a leg reads and writes, where it has such.
    fn slots_of(&self, leg: &Leg) -> [Option<Address>; 2] {
        [(leg.from, true), (leg.to, false)].map(|(bundle, is_incoming)| {
            (bundle != NO_BUNDLE).then(|| self.slot((bundle as usize, is_incoming)))
        })
    }

    fn pass_lengths_on(&mut self, stage: &Stage) {
        for index in (stage.first_leg..stage.first_leg + stage.legs).map(|it| it as usize) {
            let leg = &self.legs[index];
            let [from, to] = self.slots_of(leg);
            let own = self.shares[leg.destination as usize].sent_bytes;
            let bytes = from.map_or(own, |slot| self.load(slot + HEADER, leg.from_seat as usize));
            self.leg_states[index].share_bytes = bytes;
            match to {
                Some(slot) => self.store(slot + HEADER, leg.to_seat as usize, bytes),
                None => self.shares[leg.source as usize].received_bytes = bytes,
            }
        }
    }

    fn pass_pieces_on(&self, stage: &Stage, piece: u64) {
        for index in (stage.first_leg..stage.first_leg + stage.legs).map(|it| it as usize) {
            let (leg, state) = (&self.legs[index], &self.leg_states[index]);
            let at = piece * state.piece_bytes;
            if at >= state.bytes {
                continue;
            }
            let ([from, to], start) = (self.slots_of(leg), state.start + at);
            let input = || self.shares[leg.destination as usize].sent_address + start;
            let output = || self.shares[leg.source as usize].received_address + start;
            let from = from.map_or_else(input, |slot| slot + u64::from(state.from_offset));
            let to = to.map_or_else(output, |slot| slot + u64::from(state.to_offset));
            // SAFETY: see `Tables`. The shares have been checked, and the slots are this rank's for now.
            unsafe { copy(from, to, state.piece_bytes.min(state.bytes - at)) };
        }
    }
}
