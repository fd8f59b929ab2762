//! Wires a proved program.
//!
//! 1. [`messages`] pairs sends with receives, and gives each message its protocol and slots.
//! 2. [`moves`] turns each transfer into one move for each chunk.
//! 3. [`values`] follows the data, to learn each move's position and where sums start and end.
//! 4. [`flags`] turns every ordering that the proof relies on into waits, signals and fences, and
//!    adds the credits.
//! 5. [`peers`] finds the ranks with which each one swaps call headers.
//! 6. [`proxy`] lists what crosses the network, and [`zero_copy`] what need not be copied for that.
//!
//! None of it is trusted. The time is linear in the chunks moved, but for sorting within a rank.

mod flags;
mod messages;
mod moves;
pub(crate) mod peers;
mod proxy;
mod values;
mod zero_copy;

use crate::wired::{Operand, Place, Scope, Step, Wired, WiredRank};
use crate::{Footprint, Paths};
use msccl_compiler::{Protocol, Rank, Variant};
use std::sync::Arc;

/// The progress words of a slice start on a cache line.
const WORDS_IN_LINE: u32 = 16;

/// Each connection gets `protocol` if its path allows that, and otherwise Simple. `paths` must be
/// for the program's ranks.
pub fn wire(variant: &Arc<Variant>, protocol: Protocol, paths: &Paths) -> Wired {
    let program = variant.program();
    let (messages, sent) = messages::pair(program, protocol, paths);
    let visits = moves::Visits::of(program);
    let mut wired = Wired {
        variant: Arc::clone(variant),
        paths: paths.clone(),
        ranks: moves::expand(program, &sent, visits),
        messages,
        footprint: Footprint { protocol, ..Footprint::default() },
        values: Default::default(),
    };
    values::follow(&mut wired);
    flags::add(&mut wired, visits);
    peers::add(&mut wired);
    if paths.any(|path| path.is_network()) {
        let shortcuts = zero_copy::mark(&mut wired);
        proxy::add_routes(&mut wired, &shortcuts);
    }
    wired.footprint = measure(&wired);
    wired
}

fn measure(wired: &Wired) -> Footprint {
    let most =
        |of: &dyn Fn(&WiredRank) -> usize| wired.ranks.iter().map(of).max().unwrap_or(0) as u32;
    let blocks = || wired.ranks.iter().flat_map(|rank| &rank.blocks);
    let steps = || blocks().flat_map(|block| &block.steps);
    let scratch = wired.variant.program().ranks.iter().map(|rank| rank.scratch_chunks);
    let slots =
        wired.messages.iter().map(|it| it.slot.max(it.outbox_slot.unwrap_or(0)) + it.chunks);
    let slots = slots.chain(scratch).max().unwrap_or(0);
    let waits_to_move = |step: &Step| !step.waits.is_empty() && !step.moves.is_empty();
    Footprint {
        protocol: wired.footprint.protocol,
        blocks: most(&|rank| rank.blocks.len()).max(1),
        slots,
        progress_words: most(&|rank| rank.words.len().max(rank.routes.len()))
            .next_multiple_of(WORDS_IN_LINE),
        steps: blocks().map(|block| block.steps.len() as u32).max().unwrap_or(0),
        width: steps().map(|step| step.moves.len() as u32).max().unwrap_or(0).max(1),
        operands: most(&|rank| rank.operands.len()),
        buffer_chunks: wired.variant.program().shape().loop_chunks(),
        busy_blocks: busy_blocks(wired),
        block_entries: most(&crate::encode::longest_block),
        move_operands: most(&|rank| {
            rank.moves.iter().map(|it| it.operand_range().len()).max().unwrap_or(0)
        }),
        fences: steps().any(|step| step.release == Scope::System),
        pipelines: slots > 0 || steps().any(waits_to_move),
        short_loads: crate::encode::short_loads(wired),
    }
}

/// The ranks go at the pace of the busiest slow link, and the one with the most to do needs the most blocks.
fn busy_blocks(wired: &Wired) -> u32 {
    let slow_operands = |(rank, body): (usize, &WiredRank)| {
        let rank = Rank::new(rank);
        let is_slow = |it: &&Operand| {
            let (one, other) = match it.place {
                Place::Chunk(slot) => (rank, slot.rank),
                Place::Message { index, .. } => {
                    let message = &wired.messages[index as usize];
                    (message.from.at.rank, message.to.at.rank)
                }
            };
            one != other && wired.paths.between(one, other).is_slow()
        };
        body.operands.iter().filter(is_slow).count() as u64
    };
    let all = wired.ranks.iter().map(|it| it.operands.len() as u64).max().unwrap_or(0);
    crate::budget::blocks_for_links(
        all,
        wired.ranks.iter().enumerate().map(slow_operands).max().unwrap_or(0),
    )
}
