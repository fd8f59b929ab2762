//! Two posed hosts over Soft-RoCE, in the emulated machine of `scripts/cluster/guest`, one test at a time.

use crate::*;
use msccl_wiring::Path;

const COUNT: usize = 1 << 18;
/// Over Soft-RoCE UCX reports no error for a peer that was killed, so only its silence tells.
const SHORT_TIMEOUT: (&str, &str) = ("MSCCL_TIMEOUT", "20");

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
        let comm = join(&me, "id", &[("NCCL_IB_HCA", "rxe0"), SHORT_TIMEOUT]).unwrap();
        small_sum(&comm, 1000).unwrap();
        me.meet("summed");
        if me.rank == 1 {
            me.die();
        }
        assert_says(small_sum(&comm, COUNT), &["rank 0 lost rank 1 on b"]);
    });
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn puts_take_each_port_in_turn() {
    let (printed, are_used) = traffic_of(|me| {
        let mut options = options(&[("NCCL_HOSTID", ["a", "b"][me.rank])]);
        options.puts_to_host_memory = true;
        let comm = me.join("id", &options).unwrap();
        assert_eq!(comm.path_to(1 - me.rank), Path::GPU_DIRECT);
        [1, COUNT, COUNT].into_iter().for_each(|count| small_sum(&comm, count).unwrap());
        assert!(comm.network_traffic().unwrap().put_bytes >= 8 * COUNT as u64);
    });
    assert_eq!(are_used, [true, true], "{printed}");
}

/// The stand-in driver's memory is the host's, so Soft-RoCE can register it once UCX believes that it may.
mod with_cuda {
    use crate::gpu_direct::*;
    use crate::*;

    const ONE_PORT: [(&str, &str); 1] = [("NCCL_IB_HCA", "rxe0")];
    /// UCX takes this file to mean that NICs can register a GPU's memory.
    const WITH_PEER_MEMORY: [&str; 6] = [
        "unshare",
        "--mount",
        "sh",
        "-ec",
        "mount -t tmpfs none /sys/kernel/mm; install -D /dev/null /sys/kernel/mm/memory_peers/nv_mem/version; exec \"$@\"",
        "sh",
    ];

    #[test]
    #[ignore = "needs Soft-RoCE, the stand-in CUDA driver, and UCX with its CUDA module"]
    fn a_nic_writes_their_memory() {
        on_ranks_under(&WITH_PEER_MEMORY, 2, |me| {
            let comm = join(&me, "id", &ONE_PORT);
            assert!(log(&me, "id").contains("rc_verbs/rxe0:1"));
            check_puts(&me, comm, &[5003, 1]);
        });
    }

    #[test]
    #[ignore = "needs Soft-RoCE, the stand-in CUDA driver, and UCX with its CUDA module"]
    fn a_killed_rank_is_named() {
        on_ranks_under(&WITH_PEER_MEMORY, 2, |me| {
            check_a_killed_rank(&me, &join(&me, "id", &[ONE_PORT[0], super::SHORT_TIMEOUT]))
        });
    }

    #[test]
    #[ignore = "needs Soft-RoCE, the stand-in CUDA driver, and UCX with its CUDA module"]
    fn a_killed_receiver_is_named() {
        on_ranks_under(&WITH_PEER_MEMORY, 2, |me| {
            check_a_killed_receiver(&me, join(&me, "id", &[ONE_PORT[0], super::SHORT_TIMEOUT]))
        });
    }

    /// The stand-in would end the process if UCX emulated a put.
    #[test]
    #[ignore = "needs Soft-RoCE, the stand-in CUDA driver, and UCX with its CUDA module"]
    fn data_is_staged_with_a_warning_if_no_nic_can_register_their_memory() {
        on_ranks(2, |me| {
            let comm = join(&me, "id", &ONE_PORT);
            assert_eq!(comm.path_to(1 - me.rank), STAGED);
            gpu_sum(&comm, 5003).unwrap();
            let log = log(&me, "id");
            let says =
                ["WARN data for other hosts is staged", "no transport can write its GPU's memory"];
            assert!(says.iter().all(|it| log.contains(it)), "{log}");
        });
    }
}
