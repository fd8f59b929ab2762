//! Whether programs end on connections of bounded size.

use crate::accepted;
use crate::build::{custom, input, link, output, program, ring, step, wide_step};
use crate::random::correct_program;
use msccl_compiler::{Program, Step};

/// Two ranks with one block each, made by `steps` from the own rank and the other.
fn pair(steps: impl Fn(usize, usize) -> Vec<Step>) -> Program {
    program(custom(8, None), 8, vec![vec![steps(0, 1)], vec![steps(1, 0)]])
}

fn exchange(me: usize, other: usize) -> Vec<Step> {
    let peer = [link(other, 0)];
    vec![wide_step(&[input(me, 0)], &peer, 7), wide_step(&peer, &[output(me, 0)], 7)]
}

#[test]
fn ranks_that_both_send_first_need_room_for_all_of_it() {
    let proof = accepted(&pair(exchange));
    assert_eq!(proof.fifo_depth(), 7);
    let ends = |piece_chunks| proof.ends_with_fifos(piece_chunks, 2);
    assert_eq!([1, 3, 4, 71].map(ends), [false, false, true, true]);
}

#[test]
fn a_message_streams_through_a_small_fifo_if_one_rank_receives_first() {
    let in_turn = pair(|me, other| {
        let mut steps = exchange(me, other);
        steps.rotate_left(me);
        steps
    });
    assert_eq!(accepted(&in_turn).fifo_depth(), 1);
}

#[test]
fn a_ring_of_forwarding_steps_needs_two_places() {
    assert_eq!(accepted(&ring(5)).fifo_depth(), 2);
}

#[test]
fn a_program_without_messages_needs_none() {
    let local = pair(|me, _| vec![step(&[input(me, 0)], &[output(me, 0)])]);
    assert_eq!(accepted(&local).fifo_depth(), 0);
}

#[test]
fn the_depth_is_the_least_that_works() {
    for seed in 0..40 {
        let proof = accepted(&correct_program(&mut fastrand::Rng::with_seed(seed)));
        for capacity in 0..12 {
            assert_eq!(proof.ends_with_fifos(1, capacity), capacity >= proof.fifo_depth());
        }
    }
}
