//! Runs a standard collective's schedule on the ranks in another order, so that its rings, trees
//! and groups follow a machine's links. The result is proved like any other source's.

use msccl_compiler::{Assignment, Buffer, Collective, Dataflow, Rank, Slot};
use msccl_dsl::Argument;

/// For each place in the schedule, the rank that takes it.
pub struct Order(Vec<Rank>);

impl Order {
    pub fn new(argument: &Argument) -> Result<Order, String> {
        let items = match argument {
            Argument::List(items) => &items[..],
            number => std::slice::from_ref(number),
        };
        let rank = |item: &Argument| u16::try_from(item.number()?).ok().map(Rank);
        let ranks: Vec<_> = items.iter().map_while(rank).collect();
        let mut sorted = ranks.clone();
        sorted.sort_unstable();
        if !sorted.iter().map(|rank| rank.index()).eq(0..items.len()) {
            return Err(format!("`order` must list each rank once, and is {argument}"));
        }
        Ok(Order(ranks))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn place_of(&self, rank: i64) -> Option<i64> {
        (0..).zip(&self.0).find(|(_, it)| i64::from(it.0) == rank).map(|(place, _)| place)
    }

    /// A rank's share of a buffer moves with the rank, so ranges are cut at the shares' borders.
    pub fn apply(&self, dataflow: &mut Dataflow) -> Result<(), String> {
        let shape = &mut dataflow.header.shape;
        if shape.ranks != self.len() {
            return Err(format!("`order` lists {} ranks of {}", self.len(), shape.ranks));
        }
        let kind = shape.collective.kind();
        let root = self.0[shape.collective.root().unwrap_or_default().index()];
        shape.collective =
            Collective::standard(kind, root).ok_or("a custom collective takes no `order`")?;
        let (share, (inputs, outputs)) = (shape.segment_chunks, kind.segments(shape.ranks));
        let has_shares = |slot: &Slot| match slot.buffer {
            Buffer::Input => inputs > 1,
            Buffer::Output => outputs > 1,
            Buffer::Scratch => false,
        };
        let moved = |slot: Slot| {
            let owner = || u32::from(self.0[(slot.offset / share) as usize].0);
            let offset =
                if has_shares(&slot) { owner() * share + slot.offset % share } else { slot.offset };
            Slot { rank: self.0[slot.rank.index()], offset, ..slot }
        };
        for whole in std::mem::take(&mut dataflow.assignments) {
            let mut done = 0;
            while done < whole.count {
                let slots =
                    whole.sources.iter().chain([&whole.destination]).filter(|it| has_shares(it));
                let rests = slots.map(|slot| share - (slot.offset + done) % share);
                let count = rests.fold(whole.count - done, u32::min);
                dataflow.assignments.push(Assignment {
                    destination: moved(whole.destination.plus(done)),
                    sources: whole.sources.iter().map(|it| moved(it.plus(done))).collect(),
                    count,
                    ..whole
                });
                done += count;
            }
        }
        Ok(())
    }
}
