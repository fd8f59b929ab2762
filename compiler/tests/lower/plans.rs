//! The size and form of plans.

use crate::flows::{self, Flow, input, output, scratch};
use crate::{has_plain_connections, instances, proved};
use msccl_compiler::{
    Collective, Custom, Dataflow, LowerOptions, Placement, Program, Rank, RankProgram, lower,
    replicate, verify,
};
use std::sync::Arc;

fn most(program: &Program, measure: impl Fn(&RankProgram) -> usize) -> usize {
    program.ranks.iter().map(measure).max().unwrap()
}

/// The most blocks, steps and scratch chunks on a rank. A step counts once more for each `nop` and
/// `re` that XML would add for its further waits and operands.
fn size(program: &Program) -> [usize; 3] {
    let steps = |rank: &RankProgram| {
        let steps = rank.blocks.iter().flat_map(|block| &block.steps);
        let further_operands = |sources: usize| if sources > 2 { sources - 1 } else { 0 };
        steps
            .map(|it| it.waits.len().max(1) + further_operands(it.transfers[0].sources.len()))
            .sum()
    };
    let scratch = most(program, |rank| rank.scratch_chunks as usize);
    [most(program, |rank| rank.blocks.len()), most(program, steps), scratch]
}

fn sizes(dataflow: &Dataflow) -> [[usize; 3]; 2] {
    Placement::ALL.map(|placement| size(&proved(dataflow, placement, &instances(1))))
}

#[test]
fn plans_are_no_larger_than_those_of_msccl_tools() {
    let (both, out_of_place) = (&Placement::ALL[..], &[Placement::OutOfPlace][..]);
    let table = [
        (flows::ring_allreduce(64), 1, both, [1, 127, 0]),
        (flows::ring_allreduce(128), 1, both, [1, 255, 0]),
        (flows::allpairs_allreduce(8), 8, both, [64, 1336, 448]),
        // In place an all-to-all needs more waits, which msccl-tools does not track.
        (flows::two_step_alltoall(8, 8), 1, out_of_place, [28, 183, 56]),
        (flows::two_step_alltoall(32, 8), 1, out_of_place, [76, 759, 248]),
    ];
    for (dataflow, count, placements, theirs) in table {
        for &placement in placements {
            let ours = size(&proved(&dataflow, placement, &instances(count)));
            let fits = ours.iter().zip(theirs).all(|(&ours, theirs)| ours <= theirs);
            assert!(fits, "{placement}: {ours:?} against {theirs:?}");
        }
    }
}

#[test]
fn a_ring_stores_no_partial_sum() {
    let program = proved(&flows::ring_allreduce(4), Placement::OutOfPlace, &instances(1));
    let steps = program.ranks[0].blocks[0].steps.iter().map(|step| &step.transfers[0]);
    let forms: Vec<_> = steps.map(|it| (it.sources.len(), it.destinations.len())).collect();
    // s, rrs, rrs, rrcs, rcs, rcs, r
    assert_eq!(forms, [(1, 1), (2, 1), (2, 1), (2, 2), (1, 2), (1, 2), (1, 1)]);
}

#[test]
fn an_exchange_in_place_needs_no_scratch_and_no_copy() {
    assert_eq!(sizes(&flows::direct_alltoall(8, 1)), [[8, 15, 0], [7, 14, 0]]);
}

#[test]
fn neighbouring_chunks_travel_as_one_message() {
    assert_eq!(sizes(&flows::direct_alltoall(8, 4)).map(|size| size[1]), [15, 14]);
}

#[test]
fn chunks_on_a_long_path_stay_apart_for_pipelining() {
    let mut flow = Flow::new(Collective::Broadcast { root: Rank(0) }, 4, 5);
    flow.set_range(output(0, 0), &[input(0, 0)], 5);
    for (rank, c) in (0..15).map(|it| (1 + it / 5, it % 5)) {
        flow.set(output(rank, c), &[output(rank - 1, c)]);
    }
    let program = proved(&flow.dataflow, Placement::InPlace, &instances(1));
    assert!(program.ranks.iter().all(|rank| rank.blocks[0].steps.len() == 5));
}

#[test]
fn only_an_input_that_would_be_lost_is_staged() {
    let postcondition =
        [(0, 1), (1, 0), (2, 2)].map(|(to, from)| (output(0, to), vec![input(0, from)]));
    let swap =
        Custom { input_chunks: 3, output_chunks: 3, postcondition: Some(postcondition.to_vec()) };
    let mut flow = Flow::new(Collective::Custom(Arc::new(swap)), 1, 3);
    for (output, inputs) in postcondition {
        flow.set(output, &inputs);
    }
    assert_eq!(sizes(&flow.dataflow), [[1, 3, 0], [1, 3, 1]]);
}

#[test]
fn dead_and_needless_copies_go() {
    let mut flow = Flow::new(Collective::Reduce { root: Rank(0) }, 2, 1);
    flow.set(scratch(1, 900), &[input(0, 0)]);
    flow.set(output(0, 0), &[input(1, 0)]);
    flow.set(scratch(0, 7), &[input(0, 0), input(1, 0)]);
    flow.set(scratch(0, 8), &[scratch(0, 7)]);
    flow.set(output(0, 0), &[scratch(0, 8)]);
    assert_eq!(sizes(&flow.dataflow), [[1, 1, 0]; 2]);
}

#[test]
fn scratch_that_has_served_is_used_again() {
    let mut flow = Flow::new(Collective::Broadcast { root: Rank(0) }, 2, 1);
    let mut place = input(0, 0);
    for hop in 1..20 {
        flow.set(scratch(hop % 2, hop), &[place]);
        place = scratch(hop % 2, hop);
    }
    flow.set(output(0, 0), &[place]);
    flow.set(output(1, 0), &[output(0, 0)]);
    assert_eq!(sizes(&flow.dataflow).map(|size| size[2]), [1, 1]);
}

#[test]
fn a_wait_that_others_imply_is_left_out() {
    let program = proved(&flows::allpairs_allreduce(8), Placement::InPlace, &instances(1));
    // The sum waits for six blocks, and each of those for the sum, once. The receive that
    // overwrites an input follows the send of that input in its own block.
    let waits = program.steps().filter(|(at, _)| at.rank == Rank(0)).map(|it| it.1.waits.len());
    assert_eq!(waits.sum::<usize>(), 12);

    let mut flow = Flow::new(Collective::Broadcast { root: Rank(0) }, 1, 1);
    for (block, sources) in
        [[input(0, 0); 2], [scratch(0, 0); 2], [scratch(0, 0), scratch(0, 1)]].iter().enumerate()
    {
        flow.hints.block = Some(block as u16);
        flow.set(if block == 2 { output(0, 0) } else { scratch(0, block as u32) }, sources);
    }
    let program = lower(&flow.dataflow, Placement::OutOfPlace, &instances(1)).unwrap();
    let waits: Vec<_> = program.steps().map(|(_, step)| step.waits.len()).collect();
    assert_eq!(waits, [0, 1, 1]);
}

#[test]
fn blocks_take_several_connections_only_past_the_budget() {
    let blocks = |dataflow: &Dataflow, block_budget| {
        let options = LowerOptions { block_budget, ..LowerOptions::default() };
        let program = proved(dataflow, Placement::InPlace, &options);
        let blocks = &program.ranks[0].blocks;
        (blocks.len(), blocks.iter().all(has_plain_connections))
    };
    let two_step = flows::two_step_alltoall(4, 4);
    assert_eq!(blocks(&two_step, 128), (12, true));
    assert_eq!(blocks(&two_step, 6), (6, true));
    assert_eq!(blocks(&two_step, 2), (2, false));
}

#[test]
fn a_two_step_exchange_fits_the_fifos_of_msccl_at_every_size() {
    for placement in Placement::ALL {
        let program = proved(&flows::two_step_alltoall(4, 8), placement, &instances(1));
        assert!(verify(program, placement).unwrap().ends_with_fifos(1, 2), "{placement}");
    }
}

#[test]
fn an_instance_hint_multiplies_only_its_part() {
    let mut flow = Flow::new(Collective::Broadcast { root: Rank(0) }, 3, 1);
    flow.set(output(0, 0), &[input(0, 0)]);
    flow.set(output(1, 0), &[input(0, 0)]);
    flow.hints.instances = Some(3);
    flow.set(output(2, 0), &[input(0, 0)]);
    let program = proved(&flow.dataflow, Placement::InPlace, &instances(2));
    assert_eq!(program.shape().segment_chunks, 6);
    assert_eq!(program.ranks.iter().map(|it| it.blocks.len()).collect::<Vec<_>>(), [8, 2, 6]);
}

#[test]
fn block_hints_get_channels_of_their_own() {
    let mut flow = Flow::new(Collective::AllGather, 2, 3);
    for (rank, c) in (0..6).map(|it| (it / 3, it % 3)) {
        flow.hints.block = Some(c as u16);
        flow.set(output(rank, 3 * rank + c), &[input(rank, c)]);
        flow.set(output(1 - rank, 3 * rank + c), &[input(rank, c)]);
    }
    let program = proved(&flow.dataflow, Placement::OutOfPlace, &instances(1));
    let steps: Vec<_> = program.ranks[0].blocks.iter().map(|block| block.steps.len()).collect();
    assert_eq!(steps, [3, 3, 3]);
}

#[test]
fn copies_keep_whole_groups_of_chunks_in_one_step() {
    let dataflow = flows::direct_alltoall(3, 4);
    let program = proved(&dataflow, Placement::OutOfPlace, &instances(1));
    let copies = crate::prove(&dataflow, replicate(&program, 2).unwrap());
    assert_eq!(copies.steps().count(), 2 * program.steps().count());
}
