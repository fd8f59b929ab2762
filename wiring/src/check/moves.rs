//! The moves are the proved transfers, chunk by chunk, and each receive reads what its send wrote.
//!
//! The proof has as many sends as receives on a connection. So if each message has one of each on
//! one connection, and messages are received in the order in which they are sent, they are paired
//! as the proof pairs them. Afterwards every index of a move, an operand or a message is valid.

use super::{Verdict, each_step, refuse, require};
use crate::wired::{End, Move, Place, Wired, WiredRank};
use msccl_compiler::{Channel, Operand, Transfer};

/// A page counts its entries in 16 bits.
const MOST_OPERANDS: usize = 60_000;

/// A send or a receive: its channel, and its number among all links in the program's order.
type Link = Option<(Channel, u32)>;

pub(super) fn check(wired: &Wired) -> Verdict {
    let program = wired.variant.program();
    let same_steps = wired.ranks.len() == program.ranks.len()
        && wired.ranks.iter().zip(&program.ranks).all(|(ours, proved)| {
            let steps = ours.blocks.iter().map(|block| block.steps.len());
            steps.eq(proved.blocks.iter().map(|block| block.steps.len()))
        });
    require!(same_steps, Moves, "the blocks and steps are not those that were proved");

    let mut ends = Ends { wired, links: vec![[None; 2]; wired.messages.len()], count: 0 };
    for (at, body, step) in each_step(wired) {
        let mut moves =
            body.moves.get(step.moves.start as usize..step.moves.end as usize).unwrap_or_default();
        for (transfer, proved) in (0..).zip(&program.step(at).transfers) {
            require!(moves.len() >= proved.count as usize, Moves, "{at} lacks a move");
            let own;
            (own, moves) = moves.split_at(proved.count as usize);
            ends.check_transfer(End { at, transfer }, proved, body, own)?;
        }
        require!(moves.is_empty(), Moves, "{at} has a move too many");
    }
    check_pairs(wired, &ends.links)
}

struct Ends<'a> {
    wired: &'a Wired,
    /// For each message, its receive and its send.
    links: Vec<[Link; 2]>,
    count: u32,
}

impl Ends<'_> {
    fn check_transfer(
        &mut self,
        end: End,
        proved: &Transfer,
        body: &WiredRank,
        moves: &[Move],
    ) -> Verdict {
        let (at, sources) = (end.at, proved.sources.len());
        let width = sources + proved.destinations.len();
        require!(width <= MOST_OPERANDS, Limit, "{at} has over {MOST_OPERANDS} operands");
        for (chunk, it) in (0..).zip(moves) {
            let operands = body.operands.get(it.operand_range()).unwrap_or_default();
            let same_sides = (it.sources as usize, operands.len()) == (sources, width);
            require!(same_sides, Moves, "{at} has other operands than were proved");
            for (side, &named) in proved.sources.iter().chain(&proved.destinations).enumerate() {
                let first = body.operands[moves[0].first_operand as usize + side].place;
                let expected = match (named, first) {
                    (Operand::Chunks(slot), _) => Some(Place::Chunk(slot.plus(chunk))),
                    (Operand::Link { peer, channel }, Place::Message { index, .. }) => {
                        let sends = side >= sources;
                        let fits = self.wired.messages.get(index as usize).is_some_and(|it| {
                            let (own, other) =
                                if sends { (it.from, it.to) } else { (it.to, it.from) };
                            (own, other.at.rank, it.chunks) == (end, peer, proved.count)
                        });
                        let is_sole_end = fits && (chunk > 0 || self.claim(index, sends, channel));
                        is_sole_end.then_some(Place::Message { index, chunk })
                    }
                    (Operand::Link { .. }, Place::Chunk(_)) => None,
                };
                let found = operands[side].place;
                require!(expected == Some(found), Moves, "{at} has {found:?} for {named:?}");
            }
        }
        Ok(())
    }

    /// False if another operand is that end of the message.
    fn claim(&mut self, message: u32, sends: bool, channel: Channel) -> bool {
        self.count += 1;
        self.links[message as usize][usize::from(sends)].replace((channel, self.count)).is_none()
    }
}

fn check_pairs(wired: &Wired, links: &[[Link; 2]]) -> Verdict {
    let mut arrivals = vec![Vec::new(); wired.ranks.len()];
    for (index, (message, &[receive, send])) in wired.messages.iter().zip(links).enumerate() {
        let ends = receive.zip(send).filter(|(receive, send)| receive.0 == send.0);
        let Some(((channel, receive), (_, send))) = ends else {
            refuse!(Moves, "message {index} has no two ends on one channel")
        };
        arrivals[message.to.at.rank.index()].push(((message.from.at.rank, channel), receive, send));
    }
    for (rank, mut arrivals) in arrivals.into_iter().enumerate() {
        arrivals.sort_unstable();
        for pair in arrivals.windows(2) {
            let ((connection, _, send), (next, _, next_send)) = (pair[0], pair[1]);
            let in_order = connection != next || send < next_send;
            require!(
                in_order,
                Moves,
                "rank {rank} gets the messages of rank {} out of order",
                next.0
            );
        }
    }
    Ok(())
}
