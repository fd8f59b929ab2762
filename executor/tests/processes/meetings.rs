//! A rank that dies in a meeting on the host is named at once, whatever the others are doing.

use crate::*;
use msccl_executor::internal::{Interrupt, Lifecycle, Start};

const VICTIM: usize = 3;
const CALLS: [&str; 6] = ["suspend", "resume", "window", "split", "shrink", "grow"];

fn make(call: &str, comm: &Communicator) -> Result<()> {
    let start = Start { options: comm.options().clone(), interrupt: Interrupt::default() };
    match call {
        "suspend" => comm.suspend(),
        "resume" => comm.resume(),
        "window" => {
            let buffer = cpu().allocate_shared(4096)?;
            comm.register_window(buffer.address(), buffer.len()).map(drop)
        }
        "split" => comm.split(Some(0), 0).map(drop),
        "shrink" => comm.shrink(&[], &start).map(drop),
        _ => comm.grow((comm.rank() == 0).then(UniqueId::new).transpose()?, 5, &start).map(drop),
    }
}

/// Each call is made on two communicators, and in each one rank is late. Rank 0 leads the meetings,
/// and comes once it can know of the death. Rank 2 comes only when the others have their errors.
fn kill_within_each_call(me: &Rank, host: &str) {
    let options = options(&[("NCCL_HOSTID", host), ("MSCCL_TIMEOUT", "60")]);
    let join = |(call, late)| {
        let comm = me.join(&format!("{call}{late}"), &options).unwrap();
        if call == "resume" {
            comm.suspend().unwrap();
        }
        (call, late, comm)
    };
    let cases = CALLS.into_iter().flat_map(|call| [(call, 0), (call, 2)]);
    let cases: Vec<_> = cases.map(join).collect();
    me.meet("joined");
    let attend = |(call, late, comm): &(&str, usize, Communicator)| {
        let ended = |rank: usize| me.folder.join(format!("{call}{late}-ended.{rank}"));
        let may_come = || match late {
            0 if comm.path_to(VICTIM).is_network() => comm.check().is_err(),
            0 => me.folder.join(format!("{VICTIM}.dies")).exists(),
            _ => ended(0).exists() && ended(1).exists(),
        };
        let start = Instant::now();
        while me.rank == *late && !may_come() && start.elapsed() < TIMEOUT {
            std::thread::sleep(Duration::from_millis(5));
        }
        // A meeting that the leader joins in the instant before the death may still succeed.
        let error = make(call, comm).and_then(|()| comm.share(())).unwrap_err().to_string();
        std::fs::write(ended(me.rank), []).unwrap();
        let blames = |it: &str| error.contains(&it.replace('N', &VICTIM.to_string()));
        assert!(blames("lost rank N") || blames("rank N has left"), "{call}, {late} late: {error}");
        assert!(!error.contains("MSCCL_TIMEOUT"), "{call}, {late} late: {error}");
    };
    std::thread::scope(|scope| {
        cases.iter().for_each(|case| _ = scope.spawn(|| attend(case)));
        if me.rank == VICTIM {
            // By then it has given its records to the leader, which therefore does not miss it.
            std::thread::sleep(Duration::from_millis(500));
            me.die();
        }
    });
    me.meet_among("end", VICTIM);
}

#[test]
fn a_rank_that_is_killed_in_a_meeting_is_named() {
    on_ranks(4, |me| kill_within_each_call(&me, "a"));
}

#[test]
#[ignore = "needs UCX"]
fn hosts_name_a_rank_that_is_killed_in_a_meeting() {
    on_ranks(4, |me| kill_within_each_call(&me, ["a", "a", "b", "b"][me.rank]));
}

#[test]
fn a_rank_that_has_failed_is_not_awaited_but_can_still_split() {
    on_ranks(3, |me| {
        for failed in [0, 2] {
            let join = |name| me.join(&format!("{name}{failed}"), &options(&[])).unwrap();
            let (suspended, split) = (join("suspended"), join("split"));
            if me.rank == failed {
                suspended.revoke().and(split.revoke()).unwrap();
            }
            assert_says(suspended.suspend(), &[&format!("rank {failed} was aborted")]);
            small_sum(&split.split(Some(0), 0).unwrap().unwrap(), 10).unwrap();
            me.meet(&format!("end{failed}"));
        }
    });
}
