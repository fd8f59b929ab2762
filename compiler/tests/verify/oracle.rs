//! A verifier for tiny programs that follows the definitions: the full transitive closure, every
//! pair of accesses, and a sorted list of inputs in every chunk.

use msccl_compiler::{Buffer, Code, Collective, Operand, Placement, Program, Rank, Slot, StepRef};
use std::collections::{BTreeMap, BTreeSet};

/// An operand: its step, transfer, and position among the sources or the destinations.
type Port = (StepRef, usize, usize);

/// One chunk of one operand.
#[derive(Clone, Copy)]
pub struct Touch {
    pub step: StepRef,
    pub chunk: Slot,
    pub writes: bool,
    /// The transfer, and the chunk's position in the operand.
    lane: (usize, u32),
}

/// By step, all that it happens before.
pub struct Order(BTreeMap<StepRef, BTreeSet<StepRef>>);

impl Order {
    pub fn holds(&self, earlier: StepRef, later: StepRef) -> bool {
        self.0[&earlier].contains(&later)
    }

    fn comparable(&self, one: StepRef, other: StepRef) -> bool {
        self.holds(one, other) || self.holds(other, one)
    }
}

pub struct Oracle<'a>(pub &'a Program);

impl Oracle<'_> {
    /// The faults of the first stage that has any: single steps and connections, then deadlock,
    /// races, uninitialised reads and the result.
    pub fn faults(&self) -> BTreeSet<Code> {
        let mut faults = self.step_faults();
        faults.extend(self.senders().is_none().then_some(Code::Connection));
        if !faults.is_empty() {
            return faults;
        }
        let order = self.order(true);
        if self.0.steps().any(|(at, _)| order.holds(at, at)) {
            return [Code::Deadlock].into();
        }
        if !self.races(&order).is_empty() || !self.outliving(&order).is_empty() {
            return [Code::Race].into();
        }
        let Some(memory) = self.run() else { return [Code::Uninitialized].into() };
        let right = self.postcondition().into_iter().all(|(output, mut inputs)| {
            inputs.sort();
            memory.get(&self.home(output)) == Some(&inputs)
        });
        (!right).then_some(Code::WrongResult).into_iter().collect()
    }

    pub fn home(&self, slot: Slot) -> Slot {
        self.0.shape().canonical(self.0.placements[0], slot)
    }

    fn size(&self, rank: Rank, buffer: Buffer) -> u32 {
        match buffer {
            Buffer::Input => self.0.shape().input_chunks(rank),
            Buffer::Output => self.0.shape().output_chunks(rank),
            Buffer::Scratch => self.0.ranks[rank.index()].scratch_chunks,
        }
    }

    pub fn slots(&self, buffer: Buffer) -> impl Iterator<Item = Slot> {
        self.0.shape().all_ranks().flat_map(move |rank| {
            (0..self.size(rank, buffer)).map(move |offset| Slot { rank, buffer, offset })
        })
    }

    fn postcondition(&self) -> Vec<(Slot, Vec<Slot>)> {
        let shape = self.0.shape();
        if let Collective::Custom(custom) = &shape.collective {
            return custom.postcondition.clone().expect("the oracle's programs state a result");
        }
        let inputs = |slot: Slot| shape.contributions(slot.rank, slot.offset).collect();
        self.slots(Buffer::Output).map(|slot| (slot, inputs(slot))).collect()
    }

    /// Every operand, with whether it is a destination and its count.
    fn operands(&self) -> Vec<(Port, Operand, bool, u32)> {
        let mut all = Vec::new();
        for (at, step) in self.0.steps() {
            for (index, transfer) in step.transfers.iter().enumerate() {
                for (side, writes) in [(&transfer.sources, false), (&transfer.destinations, true)] {
                    let ports = side.iter().enumerate();
                    all.extend(ports.map(|(n, &it)| ((at, index, n), it, writes, transfer.count)));
                }
            }
        }
        all
    }

    fn touches(&self) -> Vec<Touch> {
        let mut all = Vec::new();
        for ((step, transfer, _), operand, writes, count) in self.operands() {
            let Operand::Chunks(start) = operand else { continue };
            let touch = |n| Touch { step, chunk: start.plus(n), writes, lane: (transfer, n) };
            all.extend((0..count).map(touch));
        }
        all
    }

    pub fn conflicts(&self) -> Vec<(Touch, Touch)> {
        let touches = self.touches();
        let mut all = Vec::new();
        for (index, &one) in touches.iter().enumerate() {
            let same =
                touches[..index].iter().filter(|it| self.home(it.chunk) == self.home(one.chunk));
            all.extend(same.filter(|it| it.writes || one.writes).map(|&other| (other, one)));
        }
        all
    }

    pub fn step_faults(&self) -> BTreeSet<Code> {
        let mut faults = BTreeSet::new();
        for Touch { step, chunk, writes, .. } in self.touches() {
            let private = chunk.buffer == Buffer::Scratch && chunk.rank != step.rank;
            if private || chunk.offset >= self.size(chunk.rank, chunk.buffer) {
                return [Code::OutOfBounds].into();
            }
            let protected =
                self.0.placements[0] == Placement::OutOfPlace && chunk.buffer == Buffer::Input;
            faults.extend((writes && protected).then_some(Code::ClobberedInput));
        }
        let overlaps = |(a, b): &(Touch, Touch)| {
            a.step == b.step && (a.lane != b.lane || a.writes == b.writes)
        };
        faults.extend(self.conflicts().iter().any(overlaps).then_some(Code::Race));
        faults
    }

    /// The send of each receive, or `None` if some connection is faulty.
    fn senders(&self) -> Option<BTreeMap<Port, Port>> {
        let mut connections = BTreeMap::<_, [Vec<(Port, u32)>; 2]>::new();
        for (port, operand, sends, count) in self.operands() {
            let Operand::Link { peer, channel } = operand else { continue };
            let name =
                if sends { (port.0.rank, peer, channel) } else { (peer, port.0.rank, channel) };
            connections.entry(name).or_default()[usize::from(sends)].push((port, count));
        }
        let mut senders = BTreeMap::new();
        for ends in connections.values() {
            let owned =
                ends.iter().all(|end| end.iter().all(|it| it.0.0.block == end[0].0.0.block));
            if !owned || !ends[0].iter().map(|it| it.1).eq(ends[1].iter().map(|it| it.1)) {
                return None;
            }
            senders.extend(ends[0].iter().zip(&ends[1]).map(|(receive, send)| (receive.0, send.0)));
        }
        Some(senders)
    }

    pub fn order(&self, with_messages: bool) -> Order {
        let mut edges = Vec::new();
        for (at, step) in self.0.steps() {
            edges.extend(step.waits.iter().map(|&awaited| (awaited, at)));
            edges.extend(at.step.checked_sub(1).map(|step| (StepRef { step, ..at }, at)));
        }
        if with_messages {
            edges.extend(self.senders().unwrap().iter().map(|(receive, send)| (send.0, receive.0)));
        }
        let reached_from = |start: StepRef| {
            let (mut reached, mut stack) = (BTreeSet::new(), vec![start]);
            while let Some(at) = stack.pop() {
                stack.extend(
                    edges.iter().filter(|it| it.0 == at && reached.insert(it.1)).map(|it| it.1),
                );
            }
            reached
        };
        Order(self.0.steps().map(|(at, _)| (at, reached_from(at))).collect())
    }

    pub fn races(&self, order: &Order) -> Vec<(StepRef, StepRef)> {
        let pairs = self.conflicts().into_iter().map(|(one, other)| (one.step, other.step));
        pairs.filter(|&(one, other)| one != other && !order.comparable(one, other)).collect()
    }

    /// Accesses to a peer that come before none of that peer's steps.
    pub fn outliving(&self, order: &Order) -> Vec<(StepRef, Rank)> {
        let touched = self.touches().into_iter().map(|it| (it.step, it.chunk.rank));
        let escapes = |&(at, owner): &(StepRef, Rank)| {
            at.rank != owner && order.0[&at].iter().all(|later| later.rank != owner)
        };
        touched.filter(escapes).collect()
    }

    /// What each chunk holds in the end, or `None` after a read of one that holds nothing.
    pub fn run(&self) -> Option<BTreeMap<Slot, Vec<Slot>>> {
        let (order, senders) = (self.order(true), self.senders()?);
        let mut steps: Vec<_> = self.0.steps().collect();
        steps.sort_by_key(|(at, _)| std::cmp::Reverse(order.0[at].len()));
        let mut memory: BTreeMap<_, _> =
            self.slots(Buffer::Input).map(|it| (self.home(it), vec![it])).collect();
        let mut results = BTreeMap::<_, Vec<Slot>>::new();
        let transfers =
            steps.iter().flat_map(|(at, step)| (0..).zip(&step.transfers).map(|it| (*at, it)));
        for (at, (index, transfer)) in transfers {
            for chunk in 0..transfer.count {
                let mut sum = Vec::new();
                for (position, source) in transfer.sources.iter().enumerate() {
                    sum.extend(match *source {
                        Operand::Chunks(slot) => memory.get(&self.home(slot.plus(chunk)))?,
                        Operand::Link { .. } => {
                            let (sender, index, _) = senders[&(at, index, position)];
                            &results[&(sender, index, chunk)]
                        }
                    });
                }
                sum.sort();
                for destination in &transfer.destinations {
                    if let Operand::Chunks(slot) = *destination {
                        memory.insert(self.home(slot.plus(chunk)), sum.clone());
                    }
                }
                results.insert((at, index, chunk), sum);
            }
        }
        Some(memory)
    }
}
