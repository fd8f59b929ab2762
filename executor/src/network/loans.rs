//! Finds the messages that the CPU back end need not copy through the mailbox.
//!
//! In an out-of-place call, a chunk of the input, or one of the output that is written only once, is
//! *settled*: no step gives it a second value. So it can be lent to the network, to be sent from
//! until the call ends, or to be received into as soon as the call starts.

use crate::plan::RankPlan;
use bytemuck::cast;
use msccl_kernels::records::*;
use rustc_hash::FxHashMap;

/// A smaller chunk is copied sooner than its receiver can say that it lends.
pub const LEAST_LENT_BYTES: u64 = 64 << 10;

/// A chunk of a rank's input or output.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Place {
    pub is_output: bool,
    segment: u64,
    position: u32,
}

impl Place {
    fn of(entry: &Entry) -> Option<Place> {
        let place = Place {
            is_output: entry.kind == KIND_OUTPUT,
            segment: entry.address,
            position: entry.index,
        };
        matches!(entry.kind, KIND_INPUT | KIND_OUTPUT).then_some(place)
    }

    /// Of a column, in the chunk's buffer. A ragged chunk's columns stop at its segment's end.
    pub fn offset(self, launch: &Launch, column: u64) -> u64 {
        let in_segment = u64::from(self.position) * launch.chunk_bytes + column;
        self.segment * launch.segment_bytes + in_segment.min(launch.segment_bytes)
    }
}

/// One rank's.
#[derive(Default)]
pub(super) struct Loans {
    /// By the index of a destination: a settled chunk with the same bytes.
    pub sources: FxHashMap<usize, Place>,
    /// By the slot of a message: the settled chunk that it is copied to.
    pub targets: FxHashMap<u32, Place>,
}

impl Loans {
    /// Marks the operands that the loans stand for. `is_far` takes a peer.
    pub fn find(plan: &mut RankPlan, is_far: impl Fn(usize) -> bool) -> Loans {
        let entries = &mut plan.entries;
        let operands = |(at, entry): (usize, &Entry)| {
            let it: MoveEntry = cast(*entry);
            let first = at - at % plan.page_entries as usize + usize::from(it.first);
            let middle = first + usize::from(it.sources);
            (it.kind == KIND_MOVE)
                .then(|| (first..middle, middle..middle + usize::from(it.destinations)))
        };
        let moves: Vec<_> = entries.iter().enumerate().filter_map(operands).collect();
        let mut writes = FxHashMap::default();
        for place in moves.iter().flat_map(|it| &entries[it.1.clone()]).filter_map(Place::of) {
            *writes.entry(place).or_insert(0) += 1;
        }
        let settled = |entry: &Entry| {
            Place::of(entry)
                .filter(|it| writes.get(it).copied().unwrap_or(0) == u32::from(it.is_output))
        };
        let crosses = |entry: &Entry| entry.kind == KIND_STAGING && is_far(entry.peer.into());

        let mut loans = Loans::default();
        for (sources, destinations) in moves {
            let copied = (sources.len() == 1).then(|| entries[sources.start]);
            let kept = destinations.clone().find_map(|at| Some((at, settled(&entries[at])?)));
            if let Some((message, (at, place))) = copied.filter(crosses).zip(kept) {
                loans.targets.insert(message.index, place);
                entries[sources.start].flags |= OPERAND_LENT;
                entries[at].flags |= OPERAND_LENT;
            }
            let Some(place) = kept.map(|it| it.1).or(copied.as_ref().and_then(settled)) else {
                continue;
            };
            for at in destinations {
                if crosses(&entries[at]) {
                    loans.sources.insert(at, place);
                    entries[at].flags |= OPERAND_LENT;
                }
            }
        }
        loans
    }
}
