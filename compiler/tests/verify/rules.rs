//! What orders steps, what a step may overlap, and what counts as a result.

use crate::build::{
    after, at, custom, input, link, output, program, ring, scratch, slot, step, step_mut, transfer,
    wide_step,
};
use crate::{accepted, placed, rejected, verdict};
use msccl_compiler::{
    Buffer, Code, Collective, CollectiveKind, Operand, Placement, Program, Rank, Step,
};

/// One rank, four chunks, and no postcondition.
fn alone(blocks: Vec<Vec<Step>>) -> Program {
    program(custom(4, None), 4, vec![blocks])
}

#[test]
fn a_message_orders_the_sender_before_the_receiver() {
    let send = step(&[input(0, 0)], &[output(0, 0), link(0, 0)]);
    let mut program = alone(vec![vec![send], vec![step(&[link(0, 0)], &[output(0, 0)])]]);
    assert_eq!(accepted(&program).implied_waits(), [(at(0, 0, 0), at(0, 1, 0))]);
    step_mut(&mut program, at(0, 1, 0)).waits.push(at(0, 0, 0));
    assert!(accepted(&program).implied_waits().is_empty());
}

#[test]
fn sends_are_not_ordered_after_receives_however_many_there_are() {
    let mut sender = vec![step(&[input(0, 0)], &[link(0, 0)]); 100];
    sender.push(step(&[output(0, 0)], &[output(0, 1)]));
    let mut receiver = vec![step(&[link(0, 0)], &[scratch(0, 0)]); 99];
    receiver.insert(0, step(&[link(0, 0)], &[output(0, 0)]));
    let fault = rejected(&alone(vec![sender, receiver]), Code::Race, "output[0][0]");
    assert_eq!(fault.steps, [at(0, 1, 0), at(0, 0, 100)]);
}

#[test]
fn waits_through_another_rank_need_no_implied_wait() {
    let write = step(&[input(0, 0)], &[output(0, 0), link(0, 0)]);
    let overwrite = after(&[at(1, 0, 0)], step(&[link(0, 0)], &[output(0, 0)]));
    let relay = after(&[at(0, 0, 0)], Step::default());
    let ranks = vec![vec![vec![write], vec![overwrite]], vec![vec![relay]]];
    assert!(accepted(&program(custom(1, None), 1, ranks)).implied_waits().is_empty());
}

#[test]
fn a_ring_implies_a_wait_for_each_chunk_that_goes_round() {
    assert_eq!(accepted(&ring(64)).implied_waits().len(), 64 * 63);
}

#[test]
fn a_step_that_receives_from_itself_never_runs() {
    let program = alone(vec![vec![step(&[link(0, 0)], &[link(0, 0)])]]);
    assert_eq!(rejected(&program, Code::Deadlock, "itself").steps, [at(0, 0, 0)]);
}

#[test]
fn a_step_may_use_thousands_of_channels() {
    let links: Vec<_> = (0..4000).map(|channel| link(0, channel * 1000)).collect();
    let block = vec![step(&[input(0, 0)], &links), step(&links, &[output(0, 0)])];
    assert_eq!(accepted(&alone(vec![block])).fifo_depth(), 1);
}

#[test]
fn only_a_source_of_the_same_transfer_may_be_a_destination() {
    let in_place = |step| placed(alone(vec![vec![step]]), Placement::InPlace);
    accepted(&in_place(wide_step(&[input(0, 0), input(0, 2)], &[output(0, 0)], 2)));
    let swap = [
        transfer(&[input(0, 0)], &[output(0, 1)], 1),
        transfer(&[input(0, 1)], &[output(0, 0)], 1),
    ];
    let overlapping = [
        wide_step(&[input(0, 0)], &[output(0, 1)], 2),
        step(&[input(0, 1)], &[input(0, 0), output(0, 0)]),
        Step { transfers: swap.into_iter().collect(), ..Step::default() },
    ];
    for step in overlapping {
        rejected(&in_place(step.clone()), Code::Race, "overlap");
        accepted(&alone(vec![vec![step]]));
    }
}

#[test]
fn without_a_postcondition_the_input_may_be_written() {
    let mut program = alone(vec![vec![step(&[input(0, 0)], &[input(0, 1), output(0, 0)])]]);
    let proof = accepted(&program);
    assert!(proof.clobbers_input() && !proof.result_checked());
    let postcondition = vec![(slot(Buffer::Output, 0, 0), vec![slot(Buffer::Input, 0, 0)])];
    program.header.shape.collective = custom(4, Some(postcondition));
    rejected(&program, Code::ClobberedInput, "input[0][1]");
    let proof = accepted(&placed(program, Placement::InPlace));
    assert!(!proof.clobbers_input() && proof.result_checked());
}

#[test]
fn a_sum_doubled_past_every_integer_is_still_wrong() {
    let mut block = vec![step(&[input(0, 0)], &[scratch(0, 0)])];
    block.extend(vec![step(&[scratch(0, 0); 2], &[scratch(0, 0)]); 200]);
    block.push(step(&[scratch(0, 0), input(0, 0)], &[output(0, 0)]));
    let program = program(Collective::AllReduce, 1, vec![vec![block]]);
    rejected(&program, Code::WrongResult, "step 1 adds input[0][0] a second time");
}

#[test]
fn independent_faults_are_all_reported_and_their_consequences_are_not() {
    let copy = |from, to| step(&[from], &[to]);
    let first = vec![
        copy(input(0, 0), scratch(0, 0)),
        copy(scratch(0, 1), output(0, 1)),
        copy(input(0, 3), output(0, 2)),
        copy(input(0, 3), output(0, 3)),
    ];
    let blocks = vec![vec![copy(scratch(0, 0), output(0, 0))], first];
    let faults = verdict(&program(Collective::AllReduce, 4, vec![blocks])).unwrap_err();
    let codes: Vec<_> = faults.iter().map(|it| it.code).collect();
    assert_eq!(codes, [Code::Race, Code::Uninitialized, Code::WrongResult]);
    assert!(faults.iter().all(|it| !it.help.as_ref().unwrap().contains("the same fault")));
}

/// Rank 0 gathers every output chunk's inputs in scratch, and then writes all outputs.
fn by_definition(collective: Collective, placement: Placement) -> Program {
    let wait = vec![vec![after(&[at(0, 0, 1)], Step::default())]];
    let mut program =
        program(collective, 2, vec![vec![vec![Step::default(); 2]], wait.clone(), wait]);
    let shape = program.shape().clone();
    let outputs =
        shape.all_ranks().flat_map(|rank| (0..shape.output_chunks(rank)).map(move |it| (rank, it)));
    for (index, (rank, chunk)) in outputs.enumerate() {
        let inputs: Vec<_> = shape.contributions(rank, chunk).map(Operand::Chunks).collect();
        let (staged, done) = ([scratch(0, index)], [output(rank.index(), chunk as usize)]);
        step_mut(&mut program, at(0, 0, 0)).transfers.push(transfer(&inputs, &staged, 1));
        step_mut(&mut program, at(0, 0, 1)).transfers.push(transfer(&staged, &done, 1));
        program.ranks[0].scratch_chunks += 1;
    }
    placed(program, placement)
}

#[test]
fn each_collective_is_checked_in_both_placements() {
    for collective in
        CollectiveKind::ALL.into_iter().filter_map(|it| Collective::standard(it, Rank(1)))
    {
        for placement in Placement::ALL {
            let mut program = by_definition(collective.clone(), placement);
            assert!(accepted(&program).result_checked());
            step_mut(&mut program, at(0, 0, 1)).transfers[1].sources[0] = scratch(0, 0);
            rejected(&program, Code::WrongResult, "instead");
        }
    }
}
