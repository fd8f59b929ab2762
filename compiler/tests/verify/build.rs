//! Shorthand for writing programs, and two schedules of any size.

use msccl_compiler::{
    Block, BlockId, Buffer, Channel, Collective, Custom, Header, Operand, Placement, Program,
    Protocol, Rank, RankProgram, Shape, SizeRange, Slot, Span, Step, StepRef, Transfer,
};
use std::sync::Arc;

pub fn slot(buffer: Buffer, rank: usize, offset: usize) -> Slot {
    Slot { rank: Rank::new(rank), buffer, offset: offset as u32 }
}

pub fn input(rank: usize, offset: usize) -> Operand {
    Operand::Chunks(slot(Buffer::Input, rank, offset))
}

pub fn output(rank: usize, offset: usize) -> Operand {
    Operand::Chunks(slot(Buffer::Output, rank, offset))
}

pub fn scratch(rank: usize, offset: usize) -> Operand {
    Operand::Chunks(slot(Buffer::Scratch, rank, offset))
}

pub fn link(peer: usize, channel: usize) -> Operand {
    Operand::Link { peer: Rank::new(peer), channel: Channel(channel as u32) }
}

pub fn at(rank: usize, block: usize, step: usize) -> StepRef {
    StepRef { rank: Rank::new(rank), block: BlockId::new(block), step: step as u32 }
}

pub fn transfer(sources: &[Operand], destinations: &[Operand], count: usize) -> Transfer {
    Transfer {
        sources: sources.into(),
        destinations: destinations.into(),
        count: count as u32,
        attribution: Default::default(),
    }
}

/// A step that moves one chunk.
pub fn step(sources: &[Operand], destinations: &[Operand]) -> Step {
    wide_step(sources, destinations, 1)
}

pub fn wide_step(sources: &[Operand], destinations: &[Operand], count: usize) -> Step {
    Step { transfers: [transfer(sources, destinations, count)].into(), ..Step::default() }
}

pub fn after(waits: &[StepRef], step: Step) -> Step {
    Step { waits: waits.into(), ..step }
}

pub fn step_mut(program: &mut Program, at: StepRef) -> &mut Step {
    &mut program.ranks[at.rank.index()].blocks[at.block.index()].steps[at.step as usize]
}

/// A collective of `chunks` in and `chunks` out.
pub fn custom(chunks: u32, postcondition: Option<Vec<(Slot, Vec<Slot>)>>) -> Collective {
    let custom = Custom { input_chunks: chunks, output_chunks: chunks, postcondition };
    Collective::Custom(Arc::new(custom))
}

/// An out-of-place program, from steps by rank and block, with as much scratch as a buffer holds.
pub fn program(collective: Collective, segment_chunks: u32, ranks: Vec<Vec<Vec<Step>>>) -> Program {
    let shape = Shape { collective, ranks: ranks.len(), segment_chunks };
    let span = Span::NONE;
    let rank = |blocks: Vec<Vec<Step>>| RankProgram {
        scratch_chunks: shape.loop_chunks(),
        blocks: blocks.into_iter().map(|steps| Block { steps, span }).collect(),
        span,
    };
    let ranks = ranks.into_iter().map(rank).collect();
    let (protocol, sizes) = (Protocol::Simple, SizeRange::default());
    let header = Header {
        name: "test".into(),
        shape,
        authored_chunks: None,
        stages: 1,
        protocol,
        sizes,
        span,
    };
    Program {
        header,
        placements: vec![Placement::OutOfPlace],
        ranks,
        attributions: Default::default(),
    }
}

/// An in-place ring all-reduce with one block for each of its two laps, and no waits. Only a chunk's
/// trip round the ring orders a rank's read of it before the write of its sum.
pub fn ring(ranks: usize) -> Program {
    let rank = |me: usize| {
        let (from, to) = ((me + ranks - 1) % ranks, (me + 1) % ranks);
        let chunk = |hop: usize| input(me, (me + 2 * ranks - hop) % ranks);
        let mut summing = vec![step(&[chunk(0)], &[link(to, 0)])];
        summing
            .extend((1..ranks - 1).map(|hop| step(&[link(from, 0), chunk(hop)], &[link(to, 0)])));
        let last = chunk(ranks - 1);
        summing.push(step(&[link(from, 0), last], &[last, link(me, 2)]));
        let mut sharing = vec![step(&[link(me, 2)], &[link(to, 1)])];
        sharing
            .extend((0..ranks - 2).map(|hop| step(&[link(from, 1)], &[chunk(hop), link(to, 1)])));
        sharing.push(step(&[link(from, 1)], &[chunk(ranks - 2)]));
        vec![summing, sharing]
    };
    let program = program(Collective::AllReduce, ranks as u32, (0..ranks).map(rank).collect());
    Program { placements: vec![Placement::InPlace], ..program }
}

/// An all-to-all in which each node first gathers, on its GPU h, all that it has for GPU h of
/// another node. It has a block for each connection end, and a step for each wait.
pub fn two_step_alltoall(nodes: usize, gpus: usize) -> Program {
    let rank = |me: usize| {
        let (node, gpu) = (me / gpus, me % gpus);
        let mut blocks: Vec<Vec<Step>> = Vec::new();
        for g in 0..gpus {
            let staging = |m| step(&[link(node * gpus + g, 0)], &[scratch(me, m * gpus + g)]);
            blocks.push((0..nodes).map(staging).collect());
        }
        for h in 0..gpus {
            let offering = |m| step(&[input(me, m * gpus + h)], &[link(node * gpus + h, 0)]);
            blocks.push((0..nodes).map(offering).collect());
        }
        for m in 0..nodes {
            let peer = link(m * gpus + gpu, 1);
            let wait = |g| after(&[at(me, g, m)], Step::default());
            let send = after(&[at(me, 0, m)], wide_step(&[scratch(me, m * gpus)], &[peer], gpus));
            blocks.push((1..gpus).map(wait).chain([send]).collect());
            blocks.push(vec![wide_step(&[peer], &[output(me, m * gpus)], gpus)]);
        }
        blocks
    };
    program(Collective::AllToAll, 1, (0..nodes * gpus).map(rank).collect())
}
