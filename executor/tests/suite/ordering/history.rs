//! The latest accesses to each byte of memory, and which of them a new one must be ordered after.

use super::clock::{Clock, Fact, Thread, Time};
use crate::emulated::shim::Site;
use msccl_base::Address;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

/// No access by a kernel crosses a multiple of this.
pub const LINE_BYTES: u64 = 16;
const PAGE_BYTES: u64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// What PTX calls weak. The other two are strong, and may meet each other without a race.
    Plain,
    /// A flag or a counter. Its reader needs only some recent value.
    Word,
    /// Data that carries its own flag. Its reader needs this very value.
    Line,
}

/// What a strong store tells those who read it.
pub struct Message {
    /// All of them learn this.
    pub relaxed: Clock,
    /// What was released at each scope, which takes an acquire to learn.
    pub released: [Clock; 3],
}

#[derive(Clone)]
pub struct Access {
    /// One thread, or a warp whose lanes have all loaded the same bytes.
    pub first_thread: Thread,
    pub threads: u8,
    pub time: Time,
    pub site: Site,
    /// A bit for each of the line's bytes.
    pub bytes: u16,
    pub kind: Kind,
    pub is_store: bool,
    pub message: Option<Arc<Message>>,
}

impl Access {
    fn is_known(&self, clock: &Clock, facts: &[Fact]) -> bool {
        clock.knows(
            &(self.first_thread..self.first_thread + u64::from(self.threads)),
            self.time,
            facts,
        )
    }

    pub fn precedes(&self, later: &Access, clock: &Clock, facts: &[Fact]) -> bool {
        (self.first_thread, self.threads) == (later.first_thread, 1) || self.is_known(clock, facts)
    }
}

/// Two accesses that need an order and have none, in the order in which they ran.
pub struct Conflict {
    pub line: Address,
    pub accesses: [Access; 2],
}

fn conflict(line: Address, earlier: &Access, later: &Access) -> Result<(), Box<Conflict>> {
    Err(Box::new(Conflict { line, accesses: [earlier.clone(), later.clone()] }))
}

/// The latest store to each of a line's bytes, and the loads since.
type Accesses = SmallVec<[Access; 1]>;

struct Page {
    lines: Vec<Accesses>,
    is_uncached: bool,
}

#[derive(Default)]
pub struct History {
    pages: FxHashMap<Address, Page>,
    /// The ends of the allocations that no GPU caches, by their starts.
    uncached: BTreeMap<Address, Address>,
    /// Strong stores that may yet be overwritten by an earlier one, by their line.
    contested: FxHashMap<Address, [Access; 2]>,
}

impl History {
    pub fn add_uncached(&mut self, memory: Range<Address>) {
        self.uncached.insert(memory.start, memory.end);
    }

    /// Takes a whole allocation, which shares no page with another.
    pub fn forget(&mut self, memory: Range<Address>) {
        self.uncached.remove(&memory.start);
        self.pages.retain(|page, _| !memory.contains(page));
        self.contested.retain(|line, _| !memory.contains(line));
    }

    fn at(&mut self, line: Address) -> (&mut Accesses, bool) {
        let page = self.pages.entry(line - line % PAGE_BYTES).or_insert_with(|| Page {
            lines: (0..PAGE_BYTES / LINE_BYTES).map(|_| Accesses::new()).collect(),
            is_uncached: self.uncached.range(..=line).next_back().is_some_and(|it| line < *it.1),
        });
        (&mut page.lines[(line % PAGE_BYTES / LINE_BYTES) as usize], page.is_uncached)
    }

    /// The stores whose values a load of these bytes gets.
    pub fn stores(&mut self, line: Address, bytes: u16) -> impl Iterator<Item = &Access> {
        self.at(line).0.iter().filter(move |it| it.is_store && it.bytes & bytes != 0)
    }

    /// A load must see the stores before it, unless both are strong.
    pub fn check_load(
        &mut self,
        line: Address,
        load: &Access,
        clock: &Clock,
    ) -> Result<(), Box<Conflict>> {
        let races = |store: &&Access| {
            (store.kind == Kind::Plain || load.kind == Kind::Plain)
                && !store.precedes(load, clock, &[Fact::Visible])
        };
        self.stores(line, load.bytes)
            .find(races)
            .map_or(Ok(()), |store| conflict(line, store, load))
    }

    /// Notes a load whose value is used. `warp` is that of its thread.
    pub fn add_load(
        &mut self,
        line: Address,
        mut load: Access,
        warp: Range<Thread>,
        clock: &Clock,
    ) -> Result<(), Box<Conflict>> {
        if let Some([earlier, later]) =
            self.contested.get(&line).filter(|it| it[1].bytes & load.bytes != 0)
        {
            return conflict(line, earlier, later);
        }
        let accesses = self.at(line).0;
        let (bytes, kind) = (load.bytes, load.kind);
        let is_alike = |it: &Access| !it.is_store && (it.bytes, it.kind) == (bytes, kind);
        // Whole blocks load one word, and a list of all their threads would be slow to search.
        if let Some(other) =
            accesses.iter_mut().rfind(|it| is_alike(it) && warp.contains(&it.first_thread))
        {
            if !other.precedes(&load, clock, &[Fact::Loaded]) {
                (load.first_thread, load.threads) = (warp.start, (warp.end - warp.start) as u8);
                load.time = load.time.max(other.time);
            }
            *other = load;
        } else {
            accesses.retain(|it| !(is_alike(it) && it.is_known(clock, &[Fact::Loaded])));
            accesses.push(load);
        }
        Ok(())
    }

    /// Checks and notes a store. `is_harmless` says that an earlier store needs no order before it.
    pub fn add_store(
        &mut self,
        line: Address,
        store: Access,
        clock: &Clock,
        is_harmless: impl Fn(&Access) -> bool,
    ) -> Result<(), Box<Conflict>> {
        let (accesses, is_uncached) = self.at(line);
        // A cache may hold a store back beyond the end of its launch, and then write it over a later one.
        let landed = &[Fact::Visible, Fact::Flushed, Fact::Ended][..2 + usize::from(is_uncached)];
        let overlapping = || accesses.iter().filter(|it| it.bytes & store.bytes != 0);
        let is_over = |load: &Access| load.precedes(&store, clock, &[Fact::Loaded]);
        let mut rival = None;
        for earlier in overlapping() {
            let are_strong = earlier.kind != Kind::Plain && store.kind != Kind::Plain;
            if !earlier.is_store {
                let may_meet = are_strong && (earlier.kind, store.kind) != (Kind::Line, Kind::Line);
                if !may_meet && !is_over(earlier) {
                    return conflict(line, earlier, &store);
                }
            } else if !earlier.precedes(&store, clock, landed) && !is_harmless(earlier) {
                if !are_strong {
                    return conflict(line, earlier, &store);
                }
                // A store has landed if a load has had its value.
                let has_read_it = |it: &Access| !it.is_store && it.bytes & earlier.bytes != 0;
                if !overlapping().any(|it| has_read_it(it) && is_over(it)) {
                    rival = Some([earlier.clone(), store.clone()]);
                }
            }
        }
        accesses.retain(|it| {
            it.bytes &= !store.bytes;
            it.bytes != 0
        });
        let bytes = store.bytes;
        accesses.push(store);
        // Either of two strong stores may win. That is a fault only if some thread relies on the later.
        if let Some(rivals) = rival {
            self.contested.insert(line, rivals);
        } else if self.contested.get(&line).is_some_and(|it| it[1].bytes & bytes != 0) {
            self.contested.remove(&line);
        }
        Ok(())
    }
}
