//! Makes small correct programs that use the whole representation.
//!
//! Steps are drawn one after another, as a sequential program. Waits are then added until the oracle
//! finds no race, and whatever the program computes becomes its postcondition.

use crate::build::{after, at, custom, link, program, slot, step_mut, transfer};
use crate::oracle::Oracle;
use fastrand::Rng;
use msccl_compiler::{Buffer, Operand, Placement, Program, Slot, Step, StepRef, Transfer};
use std::collections::BTreeSet;

const CHUNKS: usize = 4;
const BLOCKS: usize = 3;

pub fn correct_program(rng: &mut Rng) -> Program {
    let ranks = vec![vec![Vec::new(); BLOCKS]; rng.usize(1..=3)];
    let blank = program(custom(CHUNKS as u32, Some(Vec::new())), CHUNKS as u32, ranks);
    let program = crate::placed(blank, Placement::ALL[rng.usize(..2)]);
    let filled =
        Oracle(&program).slots(Buffer::Input).map(|it| Oracle(&program).home(it)).collect();
    let mut draft = Draft { program, filled, sequence: Vec::new(), in_flight: Vec::new(), rng };
    while draft.sequence.len() < 14 || !draft.in_flight.is_empty() {
        draft.try_step();
    }
    draft.remove_races();
    let mut program = draft.program;
    let oracle = Oracle(&program);
    let memory = oracle.run().expect("only filled chunks are read");
    let outputs = oracle.slots(Buffer::Output);
    let computed =
        outputs.filter_map(|it| Some((it, memory.get(&oracle.home(it))?.clone()))).collect();
    program.header.shape.collective = custom(CHUNKS as u32, Some(computed));
    program
}

#[derive(Clone, Copy)]
struct Message {
    /// The receiver's rank and block.
    to: (usize, usize),
    source: Operand,
    count: usize,
}

struct Draft<'a> {
    program: Program,
    filled: BTreeSet<Slot>,
    sequence: Vec<StepRef>,
    in_flight: Vec<Message>,
    rng: &'a mut Rng,
}

impl Draft<'_> {
    /// Draws a step, and keeps it if it is sound.
    fn try_step(&mut self) {
        let place = self.place();
        let mut in_flight = self.in_flight.clone();
        let mut sent = Vec::new();
        let transfers = (0..[1, 1, 1, 2][self.rng.usize(..4)])
            .map(|_| self.transfer(place, &mut in_flight, &mut sent))
            .collect();
        let step = Step { transfers, ..Step::default() };
        let mut alone = self.program.clone();
        alone.ranks.iter_mut().flat_map(|it| &mut it.blocks).for_each(|it| it.steps.clear());
        alone.ranks[place.0].blocks[0].steps.push(step.clone());
        let readable =
            |it| self.chunks(it, &it.sources).iter().all(|chunk| self.filled.contains(chunk));
        if !step.transfers.iter().all(readable) || !Oracle(&alone).step_faults().is_empty() {
            return;
        }
        for transfer in &step.transfers {
            self.filled.extend(self.chunks(transfer, &transfer.destinations));
        }
        self.in_flight = [in_flight, sent].concat();
        let last = self.push(place, step);
        self.sequence.push(last);
    }

    fn place(&mut self) -> (usize, usize) {
        (self.rng.usize(..self.program.ranks.len()), self.rng.usize(..BLOCKS))
    }

    fn push(&mut self, (rank, block): (usize, usize), step: Step) -> StepRef {
        let steps = &mut self.program.ranks[rank].blocks[block].steps;
        steps.push(step);
        at(rank, block, steps.len() - 1)
    }

    fn chunks(&self, transfer: &Transfer, operands: &[Operand]) -> Vec<Slot> {
        let starts = operands.iter().filter_map(|it| match *it {
            Operand::Chunks(start) => Some(Oracle(&self.program).home(start)),
            Operand::Link { .. } => None,
        });
        starts.flat_map(|start| (0..transfer.count).map(move |n| start.plus(n))).collect()
    }

    fn transfer(
        &mut self,
        place: (usize, usize),
        in_flight: &mut Vec<Message>,
        sent: &mut Vec<Message>,
    ) -> Transfer {
        let next = |in_flight: &[Message]| in_flight.iter().position(|it| it.to == place);
        let count = next(in_flight).map_or(self.rng.usize(1..=2), |it| in_flight[it].count);
        let (mut sources, mut destinations) = (Vec::new(), Vec::new());
        for _ in 0..self.rng.usize(1..=2) {
            sources.push(match next(in_flight).filter(|&it| in_flight[it].count == count) {
                Some(message) => in_flight.remove(message).source,
                None => self.memory(place.0, count),
            });
        }
        for _ in 0..self.rng.usize(1..=2) {
            if self.sequence.len() < 12 && self.rng.bool() {
                let to = self.place();
                let channel = place.1 * BLOCKS + to.1;
                sent.push(Message { to, source: link(place.0, channel), count });
                destinations.push(link(to.0, channel));
            } else {
                destinations.push(self.memory(place.0, count));
            }
        }
        transfer(&sources, &destinations, count)
    }

    fn memory(&mut self, rank: usize, count: usize) -> Operand {
        let buffer = [Buffer::Input, Buffer::Output, Buffer::Scratch][self.rng.usize(..3)];
        let owner = if self.rng.u8(..6) == 0 { self.place().0 } else { rank };
        Operand::Chunks(slot(buffer, owner, self.rng.usize(..=CHUNKS - count)))
    }

    fn remove_races(&mut self) {
        let turn = |step: StepRef| self.sequence.iter().position(|&it| it == step);
        loop {
            let oracle = Oracle(&self.program);
            let races = oracle.races(&oracle.order(true)).into_iter();
            let in_turn = races.map(|(a, b)| if turn(a) < turn(b) { (a, b) } else { (b, a) });
            // The closest pair first, which leaves the others to be ordered through chains.
            let closest = in_turn.min_by_key(|&(a, b)| (turn(b), std::cmp::Reverse(turn(a))));
            let Some((earlier, later)) = closest else { break };
            step_mut(&mut self.program, later).waits.push(earlier);
        }
        loop {
            let oracle = Oracle(&self.program);
            let Some((access, owner)) = oracle.outliving(&oracle.order(true)).pop() else { break };
            self.push((owner.index(), 0), after(&[access], Step::default()));
        }
    }
}
