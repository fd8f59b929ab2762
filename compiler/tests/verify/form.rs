//! Any value of `Program` gets a diagnostic, not a panic or an allocation of what it claims.

use crate::build::{at, custom, input, link, output, program, slot, step};
use crate::rejected;
use msccl_compiler::{Block, Buffer, Code, Collective, Program, Rank, Step, Transfer, limits};

fn copy() -> Program {
    program(Collective::AllReduce, 1, vec![vec![vec![step(&[input(0, 0)], &[output(0, 0)])]]])
}

fn only_step(program: &mut Program) -> &mut Step {
    &mut program.ranks[0].blocks[0].steps[0]
}

fn transfer(program: &mut Program) -> &mut Transfer {
    &mut only_step(program).transfers[0]
}

#[track_caller]
fn refused(code: Code, words: &str, edit: impl FnOnce(&mut Program)) {
    let mut program = copy();
    edit(&mut program);
    rejected(&program, code, words);
}

#[test]
fn a_header_must_fit_its_program() {
    refused(Code::Shape, "no ranks", |it| it.header.shape.ranks = 0);
    refused(Code::Shape, "declares 2 ranks but describes 1", |it| it.header.shape.ranks = 2);
    refused(Code::Shape, "no chunks", |it| it.header.shape.segment_chunks = 0);
    let rooted = Collective::Reduce { root: Rank(1) };
    refused(Code::Shape, "the root is rank 1", |it| it.header.shape.collective = rooted);
    refused(Code::Shape, "has 2 chunks", |it| it.header.shape.collective = custom(2, None));
}

#[test]
fn a_postcondition_must_name_chunks_that_exist() {
    let (source, result) = (slot(Buffer::Input, 0, 0), slot(Buffer::Output, 0, 0));
    for clause in [
        (result, vec![]),
        (source, vec![source]),
        (result.plus(1), vec![source]),
        (result, vec![slot(Buffer::Input, 1, 0)]),
    ] {
        let collective = custom(1, Some(vec![clause]));
        refused(Code::Shape, "the postcondition", |it| it.header.shape.collective = collective);
    }
}

#[test]
fn sizes_past_the_limits_are_refused() {
    refused(Code::Limit, "ranks", |it| it.header.shape.ranks = usize::MAX);
    refused(Code::Limit, "in a buffer", |it| it.header.shape.segment_chunks = u32::MAX);
    refused(Code::Limit, "in a buffer", |it| it.ranks[0].scratch_chunks = u32::MAX);
    refused(Code::Limit, "blocks", |it| {
        it.ranks[0].blocks = vec![Block::default(); limits::BLOCKS + 1]
    });
    refused(Code::Limit, "reads and writes", |it| transfer(it).count = u32::MAX);
    refused(Code::Limit, "all its buffers", |it| {
        *it = program(Collective::AllReduce, limits::CHUNKS, vec![Vec::new(); limits::RANKS]);
    });
}

#[test]
fn a_step_must_name_things_that_exist() {
    refused(Code::Shape, "no chunks", |it| transfer(it).count = 0);
    refused(Code::Shape, "without a source", |it| transfer(it).sources.clear());
    refused(Code::Shape, "without a destination", |it| transfer(it).destinations.clear());
    refused(Code::Connection, "names rank 1", |it| transfer(it).sources[0] = link(1, 0));
    refused(Code::OutOfBounds, "names rank 1", |it| transfer(it).sources[0] = input(1, 0));
    refused(Code::OutOfBounds, "4294967295..4294967297", |it| {
        *it = program(
            Collective::AllReduce,
            2,
            vec![it.ranks[0].blocks.drain(..).map(|it| it.steps).collect()],
        );
        *transfer(it) = crate::build::transfer(&[input(0, u32::MAX as usize)], &[output(0, 0)], 2);
    });
    for absent in [at(1, 0, 0), at(0, 1, 0), at(0, 0, 1)] {
        refused(Code::Deadlock, "does not exist", |it| only_step(it).waits.push(absent));
    }
}
