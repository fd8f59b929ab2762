//! Turns expressions into transfers. Each value is made by one operation, which hands it straight to
//! everything that needs it, so no value is copied twice on a rank and no place is written twice.

use super::authors::Authors;
use super::graph::{Graph, Node, Value};
use super::rounding::Fate;
use crate::{Buffer, Channel, Operand, Rank, Slot, Transfer};
use smallvec::{SmallVec, smallvec};

/// A one-chunk transfer that is not yet in a step.
pub(super) struct Operation {
    pub rank: Rank,
    pub transfer: Transfer,
    /// The operations that make its sources. Each comes earlier in the list.
    pub producers: SmallVec<[usize; 2]>,
}

pub(super) struct Operations {
    pub list: Vec<Operation>,
    pub scratch_chunks: Vec<u32>,
}

#[derive(Clone, Default)]
struct Uses {
    outputs: SmallVec<[Slot; 1]>,
    moves: SmallVec<[Value; 1]>,
    sums: u32,
}

impl Uses {
    fn leaves_rank_or_ends(&self) -> bool {
        !self.outputs.is_empty() || !self.moves.is_empty()
    }

    fn only_one_sum(&self) -> bool {
        self.sums == 1 && !self.leaves_rank_or_ends()
    }
}

/// Where a value can be read on its rank, and which operation puts it there.
type Home = (Operand, Option<usize>);

struct Former<'a> {
    graph: &'a Graph,
    authors: &'a mut Authors,
    uses: Vec<Uses>,
    homes: Vec<Option<Home>>,
    fates: &'a [Fate],
    /// Whether two ranks are to touch each other's buffers.
    direct: &'a dyn Fn(Rank, Rank) -> bool,
    grain: u32,
    channels: u32,
    done: Operations,
}

pub(super) fn form(
    graph: &Graph,
    (outputs, fates): (&[(Slot, Value)], &[Fate]),
    grain: u32,
    direct: &dyn Fn(Rank, Rank) -> bool,
    ranks: usize,
    authors: &mut Authors,
) -> Operations {
    let count = graph.nodes.len();
    let mut former = Former {
        graph,
        authors,
        uses: vec![Uses::default(); count],
        homes: vec![None; count],
        fates,
        direct,
        grain,
        channels: 0,
        done: Operations { list: Vec::new(), scratch_chunks: vec![0; ranks] },
    };
    former.find_uses(outputs);
    for value in (0..count as u32).map(Value) {
        let uses = &former.uses[value.index()];
        if (uses.sums > 0 || uses.leaves_rank_or_ends()) && !former.is_inlined(value) {
            former.make(value);
        }
    }
    former.done
}

impl Former<'_> {
    fn coarse(&self, slot: Slot) -> Slot {
        Slot { offset: slot.offset / self.grain, ..slot }
    }

    fn find_uses(&mut self, outputs: &[(Slot, Value)]) {
        for &(slot, value) in outputs.iter().filter(|(slot, _)| slot.offset % self.grain == 0) {
            let slot = self.coarse(slot);
            self.uses[value.index()].outputs.push(slot);
        }
        for (index, node) in self.graph.nodes.iter().enumerate().rev() {
            if self.uses[index].sums == 0 && !self.uses[index].leaves_rank_or_ends() {
                continue;
            }
            match *node {
                Node::Input(_) => {}
                Node::Moved(from, _) => self.uses[from.index()].moves.push(Value(index as u32)),
                Node::Sum(a, b) => {
                    self.uses[a.index()].sums += 1;
                    self.uses[b.index()].sums += 1;
                }
            }
        }
    }

    /// Whether it is no operation of its own, but the start of a longer one.
    fn is_inlined(&self, value: Value) -> bool {
        self.fates[value.index()] == Fate::Unrounded
    }

    fn make(&mut self, value: Value) {
        let mut uses = std::mem::take(&mut self.uses[value.index()]);
        let sources = match self.graph.nodes[value.index()] {
            Node::Sum(a, b) => {
                self.authors.adds(value);
                self.terms(a, b)
            }
            Node::Input(slot) => {
                let home = (Operand::Chunks(self.coarse(slot)), None);
                self.homes[value.index()] = Some(home);
                self.let_peers_pull(slot.rank, home, &mut uses);
                smallvec![home]
            }
            Node::Moved(..) => smallvec![self.home(value)],
        };
        // A message can be read only once; memory can be read where it lies.
        let readable = match sources[..] {
            [(Operand::Link { .. }, _)] => uses.only_one_sum(),
            [(Operand::Chunks(_), _)] => true,
            _ => false,
        };
        if !readable || uses.leaves_rank_or_ends() {
            self.emit(value, &sources, &uses, readable);
        }
    }

    fn home(&self, value: Value) -> Home {
        self.homes[value.index()].expect("operands are made before the values that use them")
    }

    /// The home of a value that the next operation reads.
    fn read(&mut self, value: Value) -> Home {
        self.authors.reads(value);
        // An input that is pulled may have no operation of its own to stand for its copies.
        if let Node::Moved(from, _) = self.graph.nodes[value.index()]
            && self.home(value).1.is_none()
        {
            self.authors.reads(from);
        }
        self.home(value)
    }

    fn terms(&mut self, mut a: Value, mut b: Value) -> SmallVec<[Home; 2]> {
        let mut terms = SmallVec::new();
        loop {
            let (head, term) = if self.is_inlined(b) { (b, a) } else { (a, b) };
            terms.push(self.read(term));
            match self.graph.nodes[head.index()] {
                Node::Sum(x, y) if self.is_inlined(head) => {
                    self.authors.adds(head);
                    (a, b) = (x, y);
                }
                _ => {
                    terms.push(self.read(head));
                    terms.reverse();
                    return terms;
                }
            }
        }
    }

    /// An input is pulled unless pushing saves a read: the owner reads it anyway, or several peers
    /// want it in their outputs.
    fn let_peers_pull(&mut self, owner: Rank, home: Home, uses: &mut Uses) {
        let sole_reader = uses.moves.len() == 1 && uses.outputs.is_empty();
        uses.moves.retain(|moved| {
            let pulled = (self.direct)(owner, self.graph.ranks[moved.index()])
                && (sole_reader || self.uses[moved.index()].outputs.is_empty());
            if pulled {
                self.homes[moved.index()] = Some(home);
            }
            !pulled
        });
    }

    fn emit(&mut self, value: Value, sources: &[Home], uses: &Uses, readable: bool) {
        let (rank, producer) = (self.graph.ranks[value.index()], Some(self.done.list.len()));
        match self.graph.nodes[value.index()] {
            Node::Sum(..) => {}
            Node::Input(_) if !uses.outputs.is_empty() => {
                self.authors.copies(value);
                self.authors.reads(value);
            }
            _ => _ = self.read(value),
        }
        let mut destinations: SmallVec<[Operand; 2]> =
            uses.outputs.iter().copied().map(Operand::Chunks).collect();
        if uses.sums > 0 && !readable {
            if destinations.is_empty() {
                destinations.push(Operand::Chunks(self.done.new_scratch(rank)));
            }
            self.homes[value.index()] = Some((destinations[0], producer));
        }

        // Starting from the next rank keeps all ranks from storing to one peer at once.
        let mut moves = uses.moves.clone();
        moves.sort_by_key(|moved| self.graph.ranks[moved.index()].0.wrapping_sub(rank.0));
        for moved in &moves {
            let peer = self.graph.ranks[moved.index()];
            let pushed = if (self.direct)(rank, peer) {
                self.uses[moved.index()].outputs.pop()
            } else {
                None
            };
            if pushed.is_some() {
                self.authors.pushes(*moved)
            } else {
                self.authors.sends(*moved)
            }
            let channel = Channel(self.channels);
            self.channels += u32::from(pushed.is_none());
            destinations.push(pushed.map_or(Operand::Link { peer, channel }, Operand::Chunks));
            let arrival = pushed.map_or(Operand::Link { peer: rank, channel }, Operand::Chunks);
            self.homes[moved.index()] = Some((arrival, producer));
        }

        self.done.list.push(Operation {
            rank,
            transfer: Transfer {
                sources: sources.iter().map(|home| home.0).collect(),
                destinations,
                count: 1,
                attribution: self.authors.finish(value),
            },
            producers: sources.iter().filter_map(|home| home.1).collect(),
        });
    }
}

impl Operations {
    pub fn new_scratch(&mut self, rank: Rank) -> Slot {
        let used = &mut self.scratch_chunks[rank.index()];
        *used += 1;
        Slot { rank, buffer: Buffer::Scratch, offset: *used - 1 }
    }
}
