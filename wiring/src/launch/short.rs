//! Checks a short routine's arguments against the pages that the interpreter would run in its place.
//!
//! A short routine makes its moves in an order of its own. Each move of the pages must be found in the
//! arguments, with the same operands. Nothing else may be there, and a move of a later step must not
//! come before one of an earlier step.

use super::{LaunchPlan, Site};
use crate::check::{Verdict, refuse, require};
use crate::{Executable, Linked};
use bytemuck::cast;
use msccl_compiler::Protocol;
use msccl_kernels::Routine;
use msccl_kernels::records::*;
use smallvec::SmallVec;

/// More entries than this are no short program's: its moves, their operands, its flags and its steps.
const MOST_ENTRIES: usize = 96;

/// One step of a page.
struct Step<'a> {
    page: &'a [Entry],
    waits: &'a [Entry],
    moves: &'a [Entry],
    signals: &'a [Entry],
    flags: u8,
}

struct Move<'a> {
    sources: &'a [Entry],
    destinations: &'a [Entry],
    position: u32,
    flags: u8,
}

impl<'a> Step<'a> {
    /// Credits are left out, since a launch of one tile neither awaits nor gives any.
    fn all(page: &'a [Entry]) -> impl Iterator<Item = Step<'a>> {
        let mut next = Some(0);
        std::iter::from_fn(move || {
            let at = next?;
            let step: StepEntry = cast(page[at]);
            let part = |first: usize, count: u16| &page[first..][..count.into()];
            let end = step.first_signal + step.signals + step.credit_signals;
            next = (step.flags & STEP_ENDS_BLOCK == 0).then_some(end.into());
            Some(Step {
                page,
                waits: part(at + 1, step.waits),
                moves: part(at + 1 + usize::from(step.waits + step.credit_waits), step.moves),
                signals: part(step.first_signal.into(), step.signals),
                flags: step.flags,
            })
        })
    }

    fn moves(&self) -> impl Iterator<Item = Move<'a>> {
        self.moves.iter().map(|&entry| {
            let it: MoveEntry = cast(entry);
            let (sources, rest) = self.page[it.first.into()..].split_at(it.sources.into());
            let destinations = &rest[..it.destinations.into()];
            Move { sources, destinations, position: it.extent, flags: it.flags }
        })
    }
}

pub(super) fn check(
    linked: &Linked,
    plan: &LaunchPlan,
    program: &Executable,
    site: &Site<'_>,
) -> Verdict {
    let (launch, entries) = (&plan.launch, &program.pages.entries);
    let is_one_page = entries.len() == launch.first.page_entries as usize;
    let is_short = is_one_page && launch.first.tiles == 1 && site.layout.processor.gpu().is_some();
    require!(is_short, Short, "a short routine runs one page of one block, on one tile");
    let page: SmallVec<[Entry; MOST_ENTRIES]> =
        entries.iter().map(|it| program.place_entry(it, site.layout, site.arenas)).collect();
    match (linked, program.footprint.protocol) {
        (Linked::Messages(Routine::ShortLl, short), Protocol::Ll)
        | (Linked::Messages(Routine::ShortLl128, short), Protocol::Ll128) => {
            check_messages(short, plan, &page)
        }
        (Linked::Direct(short), Protocol::Simple) => check_visits(short, plan, &page),
        (_, protocol) => refuse!(Short, "the short routine is not the one for {protocol}"),
    }
}

/// Where an operand's chunk starts in its buffer.
fn offset(launch: &Launch, chunk: &Entry) -> u64 {
    chunk.address * launch.segment_bytes + u64::from(chunk.index) * launch.chunk_bytes
}

fn extent(launch: &Launch, it: &Move<'_>) -> u64 {
    let before = u64::from(it.position) * launch.chunk_bytes;
    launch.segment_bytes.saturating_sub(before).min(launch.chunk_bytes)
}

/// The parts of a [`ShortPlan`], in the order in which a thread runs them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Sends,
    Middle,
    Receive(usize),
}

/// Finds the pages' moves in a [`ShortPlan`], and notes what of the plan they account for.
struct Matcher<'a> {
    launch: &'a Launch,
    plan: &'a ShortPlan,
    /// A bit for each send, and for each receive.
    sends: u32,
    receives: u32,
    has_middle: bool,
}

impl Matcher<'_> {
    fn is_slot(&self, address: u64, message: &Entry) -> bool {
        let slot = u64::from(message.index) * u64::from(self.launch.first.slot_bytes);
        message.kind == KIND_FLAGGED && address == message.address + slot
    }

    fn is_chunk(&self, span: Span, (chunk, kind): (&Entry, u8), of: &Move<'_>) -> bool {
        let bytes = extent(self.launch, of);
        (chunk.kind, chunk.flags & OPERAND_ON_PEER) == (kind, 0)
            && [span.offset, span.bytes].map(u64::from) == [offset(self.launch, chunk), bytes]
            && (self.plan.whole == 0 || bytes == self.launch.chunk_bytes)
    }

    fn find(&mut self, it: &Move<'_>) -> Option<Part> {
        // A send and a receive only copy, and a send's source is an input that is yet to be scaled.
        match (it.sources, it.destinations, it.flags & MOVE_COMPLETES) {
            ([source], _, 0) if self.take_sends(source, it) => Some(Part::Sends),
            ([source], [destination], 0) if source.kind == KIND_FLAGGED => {
                self.take_receive(source, destination, it).or_else(|| self.take_middle(it))
            }
            _ => self.take_middle(it),
        }
    }

    fn take_sends(&mut self, source: &Entry, it: &Move<'_>) -> bool {
        let (plan, mut taken) = (self.plan, self.sends);
        let are_sent = it.destinations.iter().all(|message| {
            let is_it = |&k: &usize| {
                taken >> k & 1 == 0
                    && self.is_slot(plan.sends[k], message)
                    && self.is_chunk(plan.sent[k], (source, KIND_INPUT), it)
                    && (plan.sends_own == 0 || plan.sent[k] == plan.own)
            };
            (0..plan.send_count as usize).find(is_it).inspect(|k| taken |= 1 << k).is_some()
        });
        let is_send = are_sent && source.flags == OPERAND_FRESH;
        if is_send {
            self.sends = taken;
        }
        is_send
    }

    fn take_receive(&mut self, source: &Entry, destination: &Entry, it: &Move<'_>) -> Option<Part> {
        let plan = self.plan;
        let index = (0..SHORT_MESSAGES as usize).find(|&k| {
            self.receives >> k & 1 == 0
                && self.is_slot(plan.receives.slots[k], source)
                && self.is_chunk(plan.received[k], (destination, KIND_OUTPUT), it)
        })?;
        self.receives |= 1 << index;
        Some(Part::Receive(index))
    }

    fn take_middle(&mut self, it: &Move<'_>) -> Option<Part> {
        let plan = self.plan;
        let is_term = |(k, source): (usize, &Entry)| {
            source.flags == plan.term_flags[k]
                && match plan.terms.present >> k & 1 {
                    0 => self.is_chunk(plan.own, (source, KIND_INPUT), it),
                    _ => self.is_slot(plan.terms.slots[k], source),
                }
        };
        let has_terms = it.sources.len() == plan.term_count as usize
            && plan.term_count <= BATCH_SOURCES
            && plan.terms.present >> plan.term_count == 0
            && it.sources.iter().enumerate().all(is_term);
        let forwards = plan.forwards.get(..plan.forward_count.into())?;
        let (messages, chunks) = it.destinations.split_at_checked(forwards.len())?;
        let has_results = forwards.iter().zip(messages).all(|(&at, it)| self.is_slot(at, it))
            && match chunks {
                [] => plan.result.bytes == 0,
                [chunk] => self.is_chunk(plan.result, (chunk, KIND_OUTPUT), it),
                _ => false,
            };
        let is_it = has_terms && has_results && plan.move_flags == u16::from(it.flags);
        (is_it && !std::mem::replace(&mut self.has_middle, true)).then_some(Part::Middle)
    }

    fn accounts_for_all(&self) -> bool {
        let plan = self.plan;
        let is_idle = |k: usize| self.receives >> k & 1 == 1 || plan.received[k].bytes == 0;
        self.sends.count_ones() == plan.send_count
            && self.receives == plan.receives.present
            && (0..SHORT_MESSAGES as usize).all(is_idle)
            && (self.has_middle
                || (plan.terms.present, plan.forward_count, plan.result.bytes) == (0, 0, 0))
    }
}

fn check_messages(short: &ShortPlan, plan: &LaunchPlan, page: &[Entry]) -> Verdict {
    let (launch, tiling) = (&plan.launch, &plan.launch.first);
    let has_lines = u64::from(short.chunk_bytes) == launch.chunk_bytes
        && short.tile_lines * LINE_BYTES == tiling.slot_bytes
        && short.tile_lines <= plan.grid.threads
        && short.slice_bytes == tiling.slots * tiling.slot_bytes
        && plan.grid.workers == tiling.slices
        && short.send_count <= SHORT_MESSAGES
        && (short.whole == 0 || (launch.segment_bytes | launch.chunk_bytes).is_multiple_of(8));
    require!(has_lines, Short, "the short routine's threads do not have a line each of every tile");

    let mut matcher = Matcher { launch, plan: short, sends: 0, receives: 0, has_middle: false };
    let mut reached = Part::Sends;
    for (number, step) in Step::all(page).enumerate() {
        let has_flags = !step.waits.is_empty()
            || !step.signals.is_empty()
            || step.flags & STEP_AWAITS_HEADERS != 0;
        require!(!has_flags, Short, "the short routine would skip the flags of step {number}");
        // The moves of one step have no order among themselves.
        let earlier = reached;
        for it in step.moves() {
            let Some(part) = matcher.find(&it) else {
                refuse!(Short, "the short routine lacks a move of step {number}");
            };
            require!(part >= earlier, Short, "the short routine runs step {number} too early");
            reached = reached.max(part);
        }
    }
    require!(matcher.accounts_for_all(), Short, "the short routine moves more than the program");
    Ok(())
}

/// The routine makes its moves, then signals, and then waits. So the moves and the signals must all
/// be in the first step, and no wait may come before either.
fn check_visits(short: &DirectPlan, plan: &LaunchPlan, page: &[Entry]) -> Verdict {
    let (launch, tiling) = (&plan.launch, &plan.launch.first);
    let has_lines = short.tile_bytes == tiling.tile_bytes
        && short.bytes.is_multiple_of(LINE_BYTES)
        && short.word_bytes as usize == tiling.progress_words as usize * size_of::<u64>()
        && VISITS + launch.ranks <= plan.grid.threads;
    require!(has_lines, Short, "the short routine's tiles are not the launch's");

    let (sources, destinations) = short.visits.split_at(BATCH_SOURCES as usize);
    let mut sources = sources.iter().take(short.sources as usize);
    let mut destinations = destinations.iter().take(short.destinations as usize);
    let mut signals = short.signals.iter().take(short.signal_count.into());
    let mut waits = short.waits.iter().take(short.wait_count.into());
    let is_visited = |chunk: &Entry, visit: Option<&Visit>| {
        let kind = |it: &Visit| if it.is_output == 0 { KIND_INPUT } else { KIND_OUTPUT };
        visit.is_some_and(|it| {
            (kind(it), it.peer, it.flags) == (chunk.kind, chunk.peer, chunk.flags)
                && u64::from(it.offset) == offset(launch, chunk)
                && it.offset.is_multiple_of(LINE_BYTES)
        })
    };
    for (number, step) in Step::all(page).enumerate() {
        let acts = !step.moves.is_empty() || !step.signals.is_empty();
        let is_in_order = !acts || (number == 0 && step.waits.is_empty());
        require!(is_in_order, Short, "the short routine runs step {number} too early");
        for it in step.moves() {
            let is_alike = match short.copies {
                0 => step.moves.len() == 1 && short.move_flags == it.flags,
                _ => (it.sources.len(), it.destinations.len()) == (1, 1),
            };
            let is_made = is_alike
                && extent(launch, &it) == u64::from(short.bytes)
                && it.sources.iter().all(|it| is_visited(it, sources.next()))
                && it.destinations.iter().all(|it| is_visited(it, destinations.next()));
            require!(is_made, Short, "the short routine lacks a move of step {number}");
        }
        let releases = step.flags & (STEP_RELEASES_DEVICE | STEP_RELEASES_SYSTEM);
        let has_flags = step.signals.iter().all(|it| signals.next() == Some(it))
            && step.waits.iter().all(|it| waits.next() == Some(it))
            && (step.signals.is_empty() || short.step_flags == releases);
        require!(has_flags, Short, "the short routine lacks a flag or a fence of step {number}");
    }
    let surplus = sources.chain(destinations).count() + signals.chain(waits).count();
    require!(surplus == 0, Short, "the short routine does more than the program");
    Ok(())
}
