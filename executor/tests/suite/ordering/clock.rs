//! What a thread knows of other threads' accesses: a sparse vector clock.
//!
//! Threads are numbered so that a warp, a block and all of a GPU's ended launches are each a range. One
//! entry speaks for a whole range, so a clock has a few entries where a plain one would have thousands.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

pub type Thread = u64;
/// Starts at one, and grows wherever a clock gets a new entry.
pub type Time = u32;

/// What can be known of an access.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fact {
    /// It happens before, as PTX defines that. This orders it before any later access.
    Visible,
    /// If it is a load, it has its value.
    Loaded,
    /// If it is a store, it has been released at system scope.
    Flushed,
    /// Its launch has ended.
    Ended,
}

#[derive(Clone, PartialEq, Eq)]
struct Entry {
    threads: Range<Thread>,
    /// For each fact, the time up to which it holds of those threads' accesses.
    until: [Time; 4],
}

/// The entries are sorted by their first thread, the wider first. Two ranges never overlap in part.
#[derive(Clone, Default)]
pub struct Clock(Option<Arc<Vec<Entry>>>);

impl Clock {
    pub fn of(threads: Range<Thread>, time: Time, facts: &[Fact]) -> Clock {
        let mut until = [0; 4];
        facts.iter().for_each(|&fact| until[fact as usize] = time);
        Clock(Some(Arc::new(vec![Entry { threads, until }])))
    }

    fn entries(&self) -> &[Entry] {
        self.0.as_ref().map_or(&[], |it| it)
    }

    /// Clocks with one identity are equal. Most threads of a block share theirs.
    pub fn identity(&self) -> usize {
        self.0.as_ref().map_or(0, |it| Arc::as_ptr(it) as usize)
    }

    /// Whether one of the facts is known of an access that these threads made at `time`.
    pub fn knows(&self, threads: &Range<Thread>, time: Time, facts: &[Fact]) -> bool {
        let mut candidates =
            self.entries().iter().take_while(|it| it.threads.start <= threads.start);
        candidates.any(|it| {
            threads.end <= it.threads.end
                && facts.iter().any(|&fact| it.until[fact as usize] >= time)
        })
    }

    /// What gets through where memory is not made visible: by a relaxed access, or a warp's vote.
    pub fn without_visibility(&self) -> Clock {
        self.changed(|until| until[Fact::Visible as usize] = 0)
    }

    /// After a release at system scope.
    pub fn flushed(&self) -> Clock {
        let (visible, flushed) = (Fact::Visible as usize, Fact::Flushed as usize);
        self.changed(|until| until[flushed] = until[flushed].max(until[visible]))
    }

    fn changed(&self, change: impl Fn(&mut [Time; 4])) -> Clock {
        let mut entries = self.entries().to_vec();
        entries.iter_mut().for_each(|it| change(&mut it.until));
        Clock(Some(Arc::new(entries)))
    }

    fn join(&self, other: &Clock) -> Clock {
        let mut sorted = [self.entries(), other.entries()].concat();
        sorted.sort_by_key(|it| (it.threads.start, Reverse(it.threads.end)));
        let mut kept: Vec<Entry> = Vec::with_capacity(sorted.len());
        // The kept entries that contain the one at hand, as indices.
        let mut outer: Vec<usize> = Vec::new();
        for mut entry in sorted {
            while outer.pop_if(|it| kept[*it].threads.end <= entry.threads.start).is_some() {}
            let known = outer.last().map_or([0; 4], |&it| kept[it].until);
            entry.until = std::array::from_fn(|fact| entry.until[fact].max(known[fact]));
            match kept.last_mut() {
                _ if entry.until == known => {}
                Some(last) if last.threads == entry.threads => *last = entry,
                _ => {
                    outer.push(kept.len());
                    kept.push(entry);
                }
            }
        }
        let unchanged = [self, other].into_iter().find(|it| it.entries() == kept);
        unchanged.cloned().unwrap_or_else(|| Clock(Some(Arc::new(kept))))
    }
}

/// Remembers recent joins, since the lanes of a warp make the same ones. They then share the result.
pub struct Joins(Vec<[Clock; 3]>);

impl Default for Joins {
    fn default() -> Self {
        Joins(vec![Default::default(); 251])
    }
}

impl Joins {
    pub fn add(&mut self, clock: &mut Clock, more: &Clock) {
        let key = [clock.identity(), more.identity()];
        if key[1] == 0 || key[0] == key[1] {
            return;
        }
        let place = (key[0] ^ key[1].rotate_left(17)) % self.0.len();
        // The operands are kept too, so that no other clock can get their identities.
        let [one, other, joined] = &mut self.0[place];
        if [one.identity(), other.identity()] != key {
            (*joined, *one, *other) = (clock.join(more), clock.clone(), more.clone());
        }
        if joined.identity() != key[0] {
            *clock = joined.clone();
        }
    }
}
