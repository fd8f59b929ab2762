//! Hands out the *places* in a GPU's memory that have the slots for the sends between this rank and one peer.
//!
//! A peer's first message may come before this rank's first receive, and the proxy may not call the GPU's driver. So
//! the places are part of the memory that start-up registers, and a large job has fewer of them than it has peers.
//!
//! Whichever rank first uses a pair takes a place and names it to the other, whose proxy answers with a place of its
//! own. If both start at once, each one's offer is the other's answer. A put needs both ends, so if either has no place
//! left, the pair's data is staged in host memory for good. Without GPUDirect no rank has any places.

use rustc_hash::FxHashMap;

/// Places are offsets in their rank's [`super::messages::Region::GpuInbox`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    /// The peer has yet to answer.
    Offered(u64),
    Put {
        ours: u64,
        theirs: u64,
    },
    Staged {
        is_own_pool_empty: bool,
    },
}

#[derive(Default)]
pub(super) struct PairPool {
    free: Vec<u64>,
    by_peer: FxHashMap<usize, Standing>,
}

impl PairPool {
    pub fn new(places: impl Iterator<Item = u64>) -> PairPool {
        PairPool { free: places.collect(), ..PairPool::default() }
    }

    /// `None` until either rank has used the pair.
    pub fn standing(&self, peer: usize) -> Option<Standing> {
        self.by_peer.get(&peer).copied()
    }

    /// Gives what the peer is to be told, if it needs to be told anything.
    pub fn offer(&mut self, peer: usize) -> Option<Option<u64>> {
        self.standing(peer).is_none().then(|| {
            let place = self.free.pop();
            let staged = Standing::Staged { is_own_pool_empty: true };
            self.by_peer.insert(peer, place.map_or(staged, Standing::Offered));
            place
        })
    }

    /// Takes the peer's offer or answer, and gives what [`PairPool::offer`] does.
    pub fn hear(&mut self, peer: usize, theirs: Option<u64>) -> Option<Option<u64>> {
        let answer = self.offer(peer);
        if let Some(Standing::Offered(ours)) = self.standing(peer) {
            self.free.extend(theirs.is_none().then_some(ours));
            let staged = Standing::Staged { is_own_pool_empty: false };
            self.by_peer
                .insert(peer, theirs.map_or(staged, |theirs| Standing::Put { ours, theirs }));
        }
        // A peer that has no place awaits no answer.
        answer.filter(|_| theirs.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each rank has one place or none, and either one starts, or both do.
    #[test]
    fn both_ends_agree_and_a_place_that_is_of_no_use_is_free_again() {
        for counts in [[0, 0], [0, 1], [1, 0], [1, 1]] {
            for starters in [&[0][..], &[1], &[0, 1]] {
                let mut pools =
                    [0, 1].map(|it| PairPool::new([10 + it as u64].into_iter().take(counts[it])));
                let mut in_flight: Vec<_> =
                    starters.iter().map(|&it| (it, pools[it].offer(1 - it).unwrap())).collect();
                while let Some((from, place)) = in_flight.pop() {
                    in_flight.extend(pools[1 - from].hear(from, place).map(|it| (1 - from, it)));
                }
                for (rank, pool) in pools.iter_mut().enumerate() {
                    let (ours, theirs) = (10 + rank as u64, 11 - rank as u64);
                    let (standing, spare) = match counts {
                        [1, 1] => (Standing::Put { ours, theirs }, None),
                        _ if counts[rank] == 0 => {
                            (Standing::Staged { is_own_pool_empty: true }, None)
                        }
                        _ => (Standing::Staged { is_own_pool_empty: false }, Some(ours)),
                    };
                    assert_eq!(pool.standing(1 - rank), Some(standing), "{counts:?} {starters:?}");
                    assert_eq!([pool.offer(1 - rank), pool.offer(2)], [None, Some(spare)]);
                }
            }
        }
    }
}
