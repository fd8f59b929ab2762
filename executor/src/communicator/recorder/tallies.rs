//! Gives each class of calls its place in a fixed amount of device memory.

use msccl_kernels::records::*;
use msccl_record::{CallKind, Class};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// For all of a rank's tallies. They follow the counters and their word for each rank.
pub(crate) const TALLY_BYTES: usize = 768 << 10;
/// Beyond so many kinds and sizes, further sizes are counted by powers of two. Those of sends always are. They are
/// not among these, since ranks differ in their sends, and all must put a collective in the same class.
const EXACT_CLASSES: usize = 256;
pub(super) const OTHER: Class =
    Class { kind: CallKind::Other, root: 0, min_bytes: 0, max_bytes: 0, named: false };

/// All offsets are from the counters.
pub(super) struct Tallies {
    offsets: FxHashMap<Class, u32>,
    exact_classes: usize,
    unused: Range<u32>,
    /// The size of a tally that has shares.
    uneven_bytes: u32,
}

impl Tallies {
    pub fn new(ranks: usize) -> Tallies {
        let start = (size_of::<Counters>() + 8 * ranks) as u32;
        Tallies {
            offsets: FxHashMap::default(),
            exact_classes: 0,
            unused: start.next_multiple_of(TALLY_ALIGNMENT)..start + TALLY_BYTES as u32,
            uneven_bytes: shares_offset(CALLS_WITH_SHARES, ranks as u32),
        }
    }

    /// The offset of the tally that counts such calls. If that is new, `announce` gets its class and its place.
    #[inline]
    pub fn find(&mut self, class: Class, announce: impl FnOnce(Class, Range<u32>)) -> u32 {
        self.offsets.get(&class).copied().unwrap_or_else(|| self.seek_room(class, announce))
    }

    #[cold]
    fn seek_room(&mut self, mut class: Class, announce: impl FnOnce(Class, Range<u32>)) -> u32 {
        if self.exact_classes == EXACT_CLASSES {
            class = class.widened();
        } else if class.kind != CallKind::SendRecv {
            self.exact_classes += 1;
        }
        let is_uneven = class.kind.is_uneven();
        let mut bytes = if is_uneven { self.uneven_bytes } else { timing_offset(TIMED_CALLS) };
        // An uneven call stores its shares in whichever tally it has, so the last must have room for them.
        let is_full = (self.unused.len() as u32) < bytes + self.uneven_bytes;
        if is_full && !self.offsets.contains_key(&class) {
            (class, bytes) = (OTHER, self.uneven_bytes);
        }
        *self.offsets.entry(class).or_insert_with(|| {
            let offset = self.unused.start;
            self.unused.start += bytes;
            announce(class, offset..self.unused.start);
            offset
        })
    }
}

#[test]
fn tallies_stay_apart_and_within_their_memory_however_many_calls_differ() {
    use msccl_compiler::{CollectiveKind, limits};
    for ranks in [1, 7, limits::RANKS] {
        let (mut tallies, mut places) = (Tallies::new(ranks), Vec::new());
        let memory = tallies.unused.clone();
        let kinds = [CallKind::Collective(CollectiveKind::Reduce), CallKind::AllToAllV];
        for (root, kind) in (0..2000).zip(kinds.into_iter().cycle()) {
            let class = Class::exact(kind, root, 1000);
            let offset = tallies.find(class, |class, place| places.push((class, place)));
            assert_eq!(tallies.find(class, |_, _| panic!("{class:?} is known")), offset);
            let place = &places.iter().find(|it| it.1.start == offset).unwrap().1;
            let slots = if kind.is_uneven() { CALLS_WITH_SHARES } else { 0 };
            assert!(offset + shares_offset(slots, ranks as u32) <= place.end);
            assert!(offset.is_multiple_of(TALLY_ALIGNMENT) && place.end <= memory.end);
        }
        assert!(places.is_sorted_by(|one, next| one.1.end == next.1.start));
        assert_eq!(places.iter().filter(|it| it.0 == OTHER).count(), 1);
    }
}
