//! A peer that fails gives the others an error that names it.

use crate::*;
use msccl_executor::ErrorKind;

/// A communicator with the shortest timeout within which this machine, however loaded, can start
/// one and make a call.
fn join_hastily(me: &Rank) -> Communicator {
    let attempt = |turn: u32| {
        let seconds = (1 << turn).to_string();
        let comm = me.join(&format!("id{turn}"), &options(&[("MSCCL_TIMEOUT", &seconds)]));
        let comm = comm.ok().filter(|comm| small_sum(comm, 50).is_ok());
        me.post(&format!("joined{turn}.{}", me.rank), &[comm.is_some().into()]);
        let joined = |rank| me.await_post(&format!("joined{turn}.{rank}")) == [1];
        comm.filter(|_| (0..me.ranks).all(joined))
    };
    (0..6).find_map(attempt).expect("the ranks never met")
}

fn assert_rank_2_is_missed(me: &Rank, comm: &Communicator) {
    let error = small_sum(comm, 50).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Remote);
    let waiter = format!("rank {} waited", me.rank);
    assert_says(comm.check(), &[&waiter, "(MSCCL_TIMEOUT)", "step 0", "for rank 2"]);
    assert_says(small_sum(comm, 50), &[&error.to_string()]);
}

#[test]
fn a_peer_that_dies_is_named() {
    on_ranks(3, |me| {
        let comm = join_hastily(&me);
        if me.rank == 2 {
            me.die();
        }
        assert_rank_2_is_missed(&me, &comm);
    });
}

#[test]
fn a_peer_that_never_calls_is_named() {
    on_ranks(3, |me| {
        let comm = join_hastily(&me);
        if me.rank != 2 {
            assert_rank_2_is_missed(&me, &comm);
        }
        me.meet("end");
    });
}

#[test]
fn a_peer_that_dies_within_a_call_is_named_with_the_step() {
    on_ranks(2, |me| {
        let comm = join_hastily(&me);
        if me.rank == 0 {
            return assert_says(small_sum(&comm, 50), &["rank 0 block 0 step ", "for rank 1"]);
        }
        me.post("1.dies", &[]);
        let call = Operation::all_reduce(64, 64, 50, DataType::U32, ReduceOp::Sum);
        // SAFETY: nothing is ever mapped there, so the process ends after its greeting.
        let outcome = unsafe { comm.enqueue(&call, Stream::DEFAULT) };
        panic!("it lived, with {outcome:?}");
    });
}

#[test]
fn a_sender_that_dies_is_named() {
    on_ranks(2, |me| {
        let comm = join_hastily(&me);
        if me.rank == 0 {
            me.die();
        }
        let buffer = cpu().allocate(8).unwrap();
        let call = Operation::receive(buffer.address(), 8, DataType::U8, 0);
        // SAFETY: the buffer is of that size, and the call ends at once.
        let outcome = unsafe { comm.enqueue(&call, Stream::DEFAULT) };
        assert_says(outcome, &["rank 1 waited", "for rank 0 to send"]);
    });
}

#[test]
fn another_count_fails_on_every_rank() {
    on_ranks(3, |me| {
        // The second pair of counts also gives the ranks different plans.
        for (usual, odd) in [(1000, 1001), (10, 2_000_000)] {
            let comm = me.join(&odd.to_string(), &options(&[])).unwrap();
            let (own, other, count) = if me.rank == 1 { (odd, 0, usual) } else { (usual, 1, odd) };
            let found = format!("found rank {other} in a different call, with count {count};");
            assert_says(small_sum(&comm, own), &["at step 0", &found]);
        }
    });
}
