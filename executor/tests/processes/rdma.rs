//! Two posed hosts over Soft-RoCE, in the emulated machine of `scripts/cluster/guest`, one test at a time.

use crate::*;

const COUNT: usize = 1 << 18;

/// Its log goes to standard error.
fn join(me: &Rank, name: &str, variables: &[(&str, &str)]) -> Result<Communicator> {
    let common = [("NCCL_HOSTID", ["a", "b"][me.rank]), ("NCCL_DEBUG", "INFO")];
    me.join(name, &options(&[variables, &common].concat()))
}

fn packets_sent_on(device: &str) -> usize {
    let counter = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/sent_pkts");
    std::fs::read_to_string(counter).unwrap().trim().parse().unwrap()
}

/// What the ranks of `body` print, and whether each device has carried a good part of a sum's bytes.
fn traffic_of(body: impl FnOnce(Rank)) -> (String, [bool; 2]) {
    let before = ["rxe0", "rxe1"].map(|it| (it, packets_sent_on(it)));
    let printed = on_ranks(2, body);
    // A packet has at most 1 KiB, and each rank sends four bytes for each element.
    (printed, before.map(|(device, before)| packets_sent_on(device) - before > 2 * COUNT / 1024))
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn the_named_port_carries_the_data_and_the_log_says_so() {
    let (printed, are_used) = traffic_of(|me| {
        let comm = join(&me, "id", &[("NCCL_IB_HCA", "rxe1")]).unwrap();
        [1, 1000, COUNT].into_iter().for_each(|count| small_sum(&comm, count).unwrap());
    });
    assert_eq!(are_used, [false, true]);
    assert!(printed.contains("connected to rank 1 on b by rc_verbs/rxe1:1"), "{printed}");
    assert!(!printed.contains("WARN"), "{printed}");
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn traffic_stays_on_its_rail_where_rails_do_not_meet() {
    let (printed, are_used) = traffic_of(|me| {
        let comm = join(&me, "id", &[("NCCL_CROSS_NIC", "0")]).unwrap();
        (0..2).for_each(|_| small_sum(&comm, COUNT).unwrap());
    });
    assert_eq!(are_used, [true, true], "{printed}");
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn ports_that_do_not_reach_each_other_are_an_error() {
    on_ranks(2, |me| {
        let variables = [("NCCL_IB_HCA", ["rxe0", "rxe1"][me.rank]), ("MSCCL_TIMEOUT", "10")];
        let outcome = join(&me, "id", &variables).and_then(|comm| small_sum(&comm, 1));
        assert_says(outcome, &["lost rank", "NCCL_CROSS_NIC"]);
        me.meet("failed");
    });
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_killed_rank_is_named() {
    on_ranks(2, |me| {
        let comm = join(&me, "id", &[("NCCL_IB_HCA", "rxe0")]).unwrap();
        small_sum(&comm, 1000).unwrap();
        me.meet("summed");
        if me.rank == 1 {
            me.die();
        }
        assert_says(small_sum(&comm, COUNT), &["rank 0 lost rank 1 on b"]);
    });
}
