//! Finds blocks for the copies and sums that have no message and no hint.
//!
//! Such work goes where it saves a wait: to the block that wrote its newest operand, or to one that
//! reads its result. The rest goes to a block that has time for it, or to a block of its own.

use super::Work;
use super::memory::Memory;
use rustc_hash::FxHashMap;

/// Completes `fixed`, the block of each piece of work. `instances` says which one each block serves.
pub(super) fn place(
    work: &[Work],
    fixed: Vec<Option<usize>>,
    instances: Vec<u16>,
    memory: &Memory,
) -> Vec<usize> {
    if let Some(homes) = fixed.iter().copied().collect() {
        return homes;
    }
    let readers = readers(work, &fixed, memory);
    let mut spares = Spares::new(work, &fixed, instances);
    let mut writers = vec![None::<u32>; memory.len()];
    let mut homes: Vec<usize> = Vec::with_capacity(work.len());
    for (index, it) in work.iter().enumerate() {
        let home = fixed[index].unwrap_or_else(|| {
            let newest = memory.reads(&it.transfer).filter_map(|chunk| writers[chunk]).max();
            let near = newest.map(|writer| homes[writer as usize]).into_iter();
            let mut near = near.chain(readers[index].map(|block| block as usize));
            let same_instance = near.find(|&block| spares.instances[block] == it.lane.instance);
            same_instance.unwrap_or_else(|| spares.take(it))
        });
        homes.push(home);
        memory.writes(&it.transfer).for_each(|chunk| writers[chunk] = Some(index as u32));
    }
    homes
}

/// For each piece of work, a block that is known to read its result.
fn readers(work: &[Work], fixed: &[Option<usize>], memory: &Memory) -> Vec<Option<u32>> {
    let mut next_readers = vec![None; memory.len()];
    let mut readers = vec![None; work.len()];
    for ((it, block), reader) in work.iter().zip(fixed).zip(&mut readers).rev() {
        for chunk in memory.writes(&it.transfer) {
            *reader = reader.or(next_readers[chunk].take());
        }
        if let Some(block) = *block {
            memory.reads(&it.transfer).for_each(|chunk| next_readers[chunk] = Some(block as u32));
        }
    }
    readers
}

struct Spares {
    instances: Vec<u16>,
    /// By instance, the block to try, and the chunks that it can take on.
    room: FxHashMap<u16, (usize, u32)>,
}

impl Spares {
    /// An instance's only block takes everything. Otherwise its idlest may grow to a quarter more
    /// than its busiest.
    fn new(work: &[Work], fixed: &[Option<usize>], instances: Vec<u16>) -> Self {
        let mut loads = vec![0; instances.len()];
        for (it, &block) in work.iter().zip(fixed) {
            block.into_iter().for_each(|block| loads[block] += it.transfer.count);
        }
        let mut blocks = Vec::from_iter(0..instances.len());
        blocks.sort_by_key(|&block| (instances[block], loads[block]));
        let room = blocks.chunk_by(|&a, &b| instances[a] == instances[b]).map(|blocks| {
            let (idlest, most) = (blocks[0], loads[blocks[blocks.len() - 1]]);
            let room = if blocks.len() == 1 { u32::MAX } else { most + most / 4 - loads[idlest] };
            (instances[idlest], (idlest, room))
        });
        Spares { room: room.collect(), instances }
    }

    fn take(&mut self, it: &Work) -> usize {
        let (block, room) = self.room.entry(it.lane.instance).or_default();
        if *room < it.transfer.count {
            (*block, *room) = (self.instances.len(), u32::MAX);
            self.instances.push(it.lane.instance);
        }
        *room -= it.transfer.count;
        *block
    }
}
