//! Instances of a finished program, such as one read from XML.
//!
//! The program keeps its waits, so each copy must touch only its own parts of the chunks. Those do
//! not adjoin from one chunk to the next, so a step over several chunks becomes several steps.
//! Where all operands are whole groups of chunks, a group counts as one chunk.

use super::check::{self, gcd};
use super::instances::{scale, scale_shape};
use super::local_slots;
use crate::{
    Block, BlockId, Channel, Code, Diagnostic, Operand, Program, RankProgram, Step, StepRef,
    Transfer, limits,
};

/// Steps in all copies together.
const STEPS: u64 = 1 << 25;

/// Makes `instances` copies of every block, each with its own channels and part of every chunk.
///
/// The program must have passed the verifier, and the result has to pass it again.
pub fn replicate(program: &Program, instances: u16) -> Result<Program, Vec<Diagnostic>> {
    match instances {
        0 => return Err(vec![check::no_instances()]),
        1 => return Ok(program.clone()),
        _ => {}
    }
    let copier = Copier::new(program, instances.into())?;
    let ranks = program.ranks.iter().map(|rank| {
        let copies = (0..copier.instances).flat_map(|instance| {
            let copier = &copier;
            rank.blocks.iter().map(move |block| copier.block(block, instance))
        });
        let scratch_chunks = rank.scratch_chunks * copier.instances;
        RankProgram { scratch_chunks, blocks: copies.collect(), span: rank.span }
    });
    let shape = scale_shape(program.shape(), copier.instances);
    Ok(Program {
        header: program.header.rechunked(shape),
        placements: program.placements.clone(),
        ranks: ranks.collect(),
        attributions: program.attributions.clone(),
    })
}

struct Copier {
    instances: u32,
    channels: u32,
    /// Divides every offset and count.
    group: u32,
    /// By rank, block and step, the position of the last step that it becomes.
    last_pieces: Vec<Vec<Vec<u32>>>,
}

fn operands(transfer: &Transfer) -> impl Iterator<Item = &Operand> {
    transfer.sources.iter().chain(&transfer.destinations)
}

/// The steps that `step` becomes.
fn pieces(step: &Step, group: u32) -> u32 {
    step.transfers.iter().map(|it| it.count / group).max().unwrap_or(0).max(1)
}

impl Copier {
    fn new(program: &Program, instances: u32) -> Result<Self, Vec<Diagnostic>> {
        let (mut group, mut channels) = (program.shape().segment_chunks, 1u64);
        for transfer in program.steps().flat_map(|(_, step)| &step.transfers) {
            let slots = local_slots(&transfer.sources).chain(local_slots(&transfer.destinations));
            group = slots.map(|slot| slot.offset).fold(gcd(group, transfer.count), gcd);
            for operand in operands(transfer) {
                if let Operand::Link { channel, .. } = operand {
                    channels = channels.max(u64::from(channel.0) + 1);
                }
            }
        }
        let group = group.max(1);

        let header = &program.header;
        let copies = |of: u64| of * u64::from(instances);
        check::buffers(header, |rank| program.ranks[rank].scratch_chunks.into(), instances)?;
        let blocks = program.ranks.iter().map(|rank| rank.blocks.len()).max().unwrap_or(0);
        check::at_most(header, "blocks on a rank", copies(blocks as u64), limits::BLOCKS as u64)?;
        check::at_most(header, "channels", copies(channels), u32::MAX.into())?;
        let steps = program.steps().map(|(_, step)| u64::from(pieces(step, group))).sum();
        check::at_most(header, "steps", copies(steps), STEPS)?;
        if let Some((at, step)) = program.steps().find(|(_, step)| !can_cut(step, group)) {
            let message = format!("{at} cannot be cut into instances: it moves several messages");
            let fault = Diagnostic::error(Code::Shape, message).label(step.span, "this step");
            return Err(vec![fault.help("make instances of the schedule before it is optimised")]);
        }

        let last_pieces = |block: &Block| {
            let ends = block.steps.iter().scan(0, |end, step| {
                *end += pieces(step, group);
                Some(*end - 1)
            });
            ends.collect()
        };
        let ranks = program.ranks.iter().map(|rank| rank.blocks.iter().map(last_pieces).collect());
        Ok(Copier { instances, channels: channels as u32, group, last_pieces: ranks.collect() })
    }

    fn block(&self, block: &Block, instance: u32) -> Block {
        let steps = block.steps.iter().flat_map(|step| {
            (0..pieces(step, self.group)).map(move |piece| {
                let waits = if piece == 0 { &step.waits[..] } else { &[] };
                let transfers = step.transfers.iter().filter(|it| piece * self.group < it.count);
                Step {
                    waits: waits.iter().map(|&wait| self.wait(wait, instance)).collect(),
                    transfers: transfers.map(|it| self.transfer(it, instance, piece)).collect(),
                    span: step.span,
                }
            })
        });
        Block { steps: steps.collect(), span: block.span }
    }

    fn wait(&self, wait: StepRef, instance: u32) -> StepRef {
        let blocks = &self.last_pieces[wait.rank.index()];
        let block = BlockId::new(instance as usize * blocks.len() + wait.block.index());
        StepRef { block, step: blocks[wait.block.index()][wait.step as usize], ..wait }
    }

    fn transfer(&self, transfer: &Transfer, instance: u32, piece: u32) -> Transfer {
        let operand = |operand: &Operand| match *operand {
            Operand::Chunks(slot) => {
                let group = slot.plus(piece * self.group);
                Operand::Chunks(scale(group, self.instances, instance * self.group))
            }
            Operand::Link { peer, channel } => {
                Operand::Link { peer, channel: Channel(channel.0 + instance * self.channels) }
            }
        };
        Transfer {
            sources: transfer.sources.iter().map(operand).collect(),
            destinations: transfer.destinations.iter().map(operand).collect(),
            count: self.group,
            attribution: transfer.attribution,
        }
    }
}

/// Cutting a step that uses one connection twice would interleave the two messages.
fn can_cut(step: &Step, group: u32) -> bool {
    let mut links = rustc_hash::FxHashSet::default();
    let mut uses = step.transfers.iter().flat_map(|transfer| {
        operands(transfer).enumerate().map(|(index, it)| (index < transfer.sources.len(), it))
    });
    pieces(step, group) == 1
        || uses.all(|it| matches!(it.1, Operand::Chunks(_)) || links.insert(it))
}
