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

fn assert_sum_fails(me: &Rank, comm: &Communicator, parts: &[&str]) {
    let error = small_sum(comm, 50).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Remote);
    assert_says(comm.check(), &[&format!("rank {} waited", me.rank)]);
    assert_says(comm.check(), parts);
    assert_says(small_sum(comm, 50), &[&error.to_string()]);
}

/// With a timeout that outlasts the test, only the peer's departure can end a wait.
fn join_patiently(me: &Rank, name: &str) -> Communicator {
    let mut options = options(&[("NCCL_HOSTID", "here")]);
    options.timeout = 2 * TIMEOUT;
    let comm = me.join(name, &options).unwrap();
    small_sum(&comm, 50).unwrap();
    me.meet(&format!("{name}-used"));
    comm
}

#[test]
fn a_peer_that_is_killed_or_exits_is_named() {
    on_ranks(4, |me| {
        let (all, survivors) = (join_patiently(&me, "all"), join_patiently(&me, "more"));
        let survivors = survivors.split((me.rank != 3).then_some(0), 0).unwrap();
        if me.rank == 3 {
            me.die();
        }
        let call = "call 2 (allreduce of 50 u32, sum; schedule allreduce_";
        assert_sum_fails(&me, &all, &[call, "lost rank 3 on here, whose process ", " has ended"]);
        me.meet_among("failed", 3);
        if me.rank == 2 {
            std::process::exit(PASSED);
        }
        assert_sum_fails(&me, &survivors.unwrap(), &["lost rank 2 on here, whose process "]);
    });
}

/// Rank 0 neither talks to rank 5 nor is its neighbour in the tree of connections.
#[test]
#[ignore = "needs UCX"]
fn hosts_learn_of_a_dead_rank_that_they_never_talk_to() {
    on_ranks(6, |me| {
        let mut options = options(&[("NCCL_HOSTID", &format!("host{}", me.rank))]);
        options.timeout = 2 * TIMEOUT;
        let (comm, buffer) = (me.join("id", &options).unwrap(), cpu().allocate(8).unwrap());
        me.meet("joined");
        if me.rank == 5 {
            me.die();
        }
        // No rank sends, so only word of the death can end this wait.
        let call = Operation::receive(buffer.address(), 8, DataType::U8, usize::from(me.rank == 0));
        // SAFETY: the buffer is of that size, and the call has ended when it returns.
        assert_says(unsafe { comm.enqueue(&call, Stream::DEFAULT) }, &["lost rank 5 on host5"]);
        me.meet_among("told", 5);
    });
}

#[test]
fn a_peer_that_aborts_or_destroys_is_named() {
    on_ranks(3, |me| {
        for fate in ["aborted", "destroyed"] {
            let mut comm = Some(join_patiently(&me, fate));
            match (me.rank, fate) {
                (2, "aborted") => comm.iter().for_each(Communicator::abort),
                (2, _) => comm = None,
                _ => assert_sum_fails(
                    &me,
                    comm.as_ref().unwrap(),
                    &[&format!("lost rank 2 on here, which has {fate}")],
                ),
            }
            me.meet(&format!("{fate}-end"));
            drop(comm);
        }
    });
}

#[test]
fn a_peer_that_leaves_after_its_part_fails_nobody() {
    on_ranks(3, |me| {
        let (comm, buffer) = (join_patiently(&me, "id"), cpu().allocate(8).unwrap());
        let transfer = |make: fn(u64, usize, DataType, usize) -> Operation, peer| {
            // SAFETY: the buffer is of that size, and the call ends at once.
            unsafe { comm.enqueue(&make(buffer.address(), 8, DataType::U8, peer), Stream::DEFAULT) }
                .unwrap()
        };
        if me.rank == 1 {
            std::thread::sleep(Duration::from_millis(1500));
        }
        match me.rank {
            0 => [1, 2].into_iter().for_each(|peer| transfer(Operation::receive, peer)),
            _ => transfer(Operation::send, 0),
        }
    });
}

#[test]
fn a_peer_that_never_calls_is_named() {
    on_ranks(3, |me| {
        let comm = join_hastily(&me);
        if me.rank != 2 {
            let call = "in call 2 (allreduce of 50 u32, sum; schedule allreduce_";
            assert_sum_fails(
                &me,
                &comm,
                &["(MSCCL_TIMEOUT)", "step 0", "for rank 2", call, "on communicator "],
            );
        }
        me.meet("end");
    });
}

#[test]
fn a_peer_that_dies_within_a_call_is_named() {
    on_ranks(2, |me| {
        let comm = join_patiently(&me, "id");
        if me.rank == 0 {
            return assert_sum_fails(&me, &comm, &["lost rank 1 on here"]);
        }
        me.post("1.dies", &[]);
        let call = Operation::all_reduce(64, 64, 50, DataType::U32, ReduceOp::Sum);
        // SAFETY: nothing is ever mapped there, so the process ends after it has sent its header.
        let outcome = unsafe { comm.enqueue(&call, Stream::DEFAULT) };
        panic!("it lived, with {outcome:?}");
    });
}

#[test]
fn a_sender_that_dies_is_named() {
    on_ranks(2, |me| {
        let comm = join_patiently(&me, "id");
        if me.rank == 0 {
            me.die();
        }
        let buffer = cpu().allocate(8).unwrap();
        let call = Operation::receive(buffer.address(), 8, DataType::U8, 0);
        // SAFETY: the buffer is of that size, and the call ends at once.
        let outcome = unsafe { comm.enqueue(&call, Stream::DEFAULT) };
        assert_says(
            outcome,
            &["rank 1 waited", "sends and receives of 8 bytes after call 1", "lost rank 0 on here"],
        );
    });
}

#[test]
fn another_count_fails_on_every_rank() {
    on_ranks(3, |me| {
        // The second pair of counts also gives the ranks different plans.
        for (usual, odd) in [(1000, 1001), (10, 2_000_000)] {
            let comm = me.join(&odd.to_string(), &options(&[])).unwrap();
            // Rank 1 names whichever of the others it hears first.
            let (own, other, count) =
                if me.rank == 1 { (odd, "", usual) } else { (usual, "found rank 1", odd) };
            let found = format!("{other} in a different call, with count {count};");
            assert_says(small_sum(&comm, own), &["at step 0", &found]);
        }
    });
}
