//! Uneven calls between processes, whose buffers their peers may or may not reach, and their log.

use crate::*;
use msccl_executor::internal::Specialise;
use msccl_executor::{Dispatcher, Group};
use msccl_harness::{Counts, ExpertTrial, Rig, ShareTrial};

fn shares(ranks: usize, on_device: bool) -> ShareTrial {
    let counts = Counts::of(ranks, |from, to| [0, 3, 70_001][(from + 2 * to) % 3]);
    ShareTrial { on_device, ..ShareTrial::new(counts) }
}

/// Gives the bytes of the dispatcher's workspace.
fn make_every_call(rig: &Rig) -> usize {
    let experts = ExpertTrial { scale_bytes: 12, ..ExpertTrial::new(vec![9, 0, 40], 200, 3, 7) };
    let dispatcher = Dispatcher::new(&rig.comm, &experts.config()).unwrap();
    // Memory that is only shared is mapped from the third call on.
    for salt in 0..4 {
        let mut findings = experts.run_checked(rig, &dispatcher, salt).unwrap();
        for on_device in [false, true] {
            findings.add(shares(3, on_device).run_checked(rig, salt).unwrap());
        }
        assert_eq!((findings.first, findings.checked > 0), (None, true));
    }
    rig.comm.share(()).unwrap();
    dispatcher.workspace_bytes()
}

#[test]
fn uneven_calls_are_right() {
    on_ranks(3, |me| {
        for (name, variables) in
            [("direct", vec![]), ("bruck", vec![("MSCCL_ALGO", "alltoall_bruck")])]
        {
            make_every_call(
                &Rig::new(me.join(name, &options(&variables)).unwrap(), 1 << 20, false).unwrap(),
            );
        }
    });
}

#[test]
fn emulated_gpus_reach_what_is_registered_and_lend_their_workspace_otherwise() {
    on_ranks(3, |me| {
        let (device, mut options) =
            (emulated::device(32, 8, 16, msccl_kernels::Fp8Flavour::Ocp), options(&[]));
        (options.max_blocks, options.specialise) = (Some(3), Specialise::Never);
        for (name, registered) in [("none", false), ("all", true)] {
            let comm =
                Communicator::join(&me.id(name), me.rank, me.ranks, &device, &options).unwrap();
            let workspace = make_every_call(&Rig::new(comm, 1 << 20, registered).unwrap());
            // Rows that are relayed would need room on their way out too.
            assert_eq!(workspace, 3 * 40 * (400 + 16 + 16 + 16 + 16));
        }
    });
}

/// The ranks of each host are in both processes, so they map each other's buffers.
#[test]
#[ignore = "needs UCX"]
fn hosts_keep_their_windows_in_a_job_of_over_64_ranks() {
    use msccl_executor::internal::Mechanism::*;
    const RANKS: usize = 66;
    const HOST_RANKS: usize = 6;
    on_ranks(2, |me| {
        let device = emulated::device(32, 8, RANKS as u32, msccl_kernels::Fp8Flavour::Ocp);
        let id = me.id("id");
        let counts = Counts::of(RANKS, |from, to| match from / HOST_RANKS == to / HOST_RANKS {
            true => 9000 + from,
            false => usize::from(to == RANKS - 1 - from),
        });
        let shares = ShareTrial::new(counts);
        let experts = ExpertTrial::new(vec![2; RANKS], 64, 4, RANKS);
        let experts = ExpertTrial { node_ranks: HOST_RANKS, ..experts };
        let run = |rank: usize| {
            let host = (rank / HOST_RANKS).to_string();
            let mut options = options(&[
                ("NCCL_HOSTID", &host),
                ("NCCL_DEBUG", "INFO"),
                ("NCCL_DEBUG_FILE", "log"),
                ("MSCCL_ALGO", "alltoall_three_step"),
            ]);
            (options.max_blocks, options.specialise) = (Some(1), Specialise::Never);
            (options.copied_bytes, options.cuts_as_for_rdma) = (Some(0), true);
            let comm = Communicator::join(&id, rank, RANKS, &device, &options)?;
            let rig = Rig::new(comm, shares.bytes().max(experts.bytes()), true)?;
            let dispatcher = Dispatcher::new(&rig.comm, &experts.config())?;
            for on_device in [false, true] {
                let trial = ShareTrial { on_device, ..shares.clone() };
                assert_eq!(trial.run_checked(&rig, 0)?.first, None);
                assert!(rig.comm.take_mechanisms().contains(&WindowShare), "rank {rank}");
            }
            let (trial, mut group) =
                (ShareTrial { on_device: false, ..shares.clone() }, Group::new());
            for half in trial.transfers(&rig)? {
                let has_share = |&(peer, _): &(usize, _)| trial.counts.0[rank][peer] != 0;
                let transfers = half.into_iter().enumerate().filter(has_share);
                transfers.for_each(|it| group.push(&rig.comm, it.1, rig.stream.stream()));
            }
            trial.fill(&rig, 1)?;
            // SAFETY: the operations are on the rig's buffers.
            unsafe { group.submit() }.and_then(|()| rig.wait())?;
            assert_eq!(trial.check(&rig, 1)?.first, None);
            assert!(rig.comm.take_mechanisms().contains(&WindowSend), "rank {rank}");
            for salt in 0..3 {
                assert_eq!(experts.run_checked(&rig, &dispatcher, salt)?.first, None);
            }
            let ran = rig.comm.take_mechanisms();
            assert!(ran.contains(&ReferringDispatch) && ran.contains(&ReferringCombine), "{ran:?}");
            rig.comm.share(())
        };
        std::thread::scope(|scope| {
            let own = (me.rank..RANKS).step_by(2);
            let threads: Vec<_> = own.map(|rank| scope.spawn(move || run(rank))).collect();
            threads.into_iter().for_each(|it| _ = it.join().unwrap().unwrap());
        });
    });
}

#[test]
fn a_loaded_file_carries_uneven_shares_and_the_log_says_so() {
    const VIA_ZERO: &str = "algorithm via_zero(ranks = 3): alltoall {
        scratch held[ranks][ranks]
        for r in 0..ranks, p in 0..ranks {
            held[0][r][p] = input[r][p]
            output[p][r] = held[0][r][p]
        }
    }";
    on_ranks(3, |me| {
        me.post("via_zero.msccl", VIA_ZERO.as_bytes());
        me.meet("written");
        for (turn, (names, expected)) in [
            ("", "via_zero (via_zero.msccl), relayed"),
            ("alltoall:alltoall_direct", "alltoall_direct (built-in), in one hop"),
        ]
        .into_iter()
        .enumerate()
        {
            let file = format!("{turn}-{}.log", me.rank);
            let variables = [
                ("MSCCL_XML_FILES", "via_zero.msccl"),
                ("MSCCL_ALGO", names),
                ("NCCL_DEBUG", "INFO"),
                ("NCCL_DEBUG_FILE", &file),
            ];
            let rig =
                Rig::new(me.join(&turn.to_string(), &options(&variables)).unwrap(), 1 << 20, false)
                    .unwrap();
            for salt in 0..2 {
                assert_eq!(shares(3, false).run_checked(&rig, salt).unwrap().first, None);
            }
            let log = std::fs::read_to_string(&file).unwrap();
            let line = format!(
                "INFO alltoallv, chosen as for a call of 4194304 bytes: {expected}; Simple rings to "
            );
            assert_eq!(log.matches(&line).count(), 1, "{log}");
        }
    });
}

/// A group as PyTorch makes it for an all-to-all with splits. `spoil` may change its operations.
fn exchange_by_sends(rig: &Rig, salt: u64, spoil: impl Fn(&mut Vec<Operation>)) -> Result<()> {
    let counts = Counts::of(rig.comm.ranks(), |from, to| (from + 2 * to) % 3 * 50);
    let trial = ShareTrial { on_device: false, ..ShareTrial::new(counts) };
    trial.fill(rig, salt)?;
    let (mut operations, mut group) = (trial.transfers(rig)?.concat(), Group::new());
    spoil(&mut operations);
    operations.into_iter().for_each(|it| group.push(&rig.comm, it, Stream::DEFAULT));
    // SAFETY: on the CPU the calls have ended when this returns.
    unsafe { group.submit() }?;
    trial.check(rig, salt).map(|findings| assert_eq!(findings.first, None))
}

fn rig_with(me: &Rank, name: &str, variables: &[(&str, &str)]) -> Rig {
    Rig::new(me.join(name, &options(variables)).unwrap(), 1 << 16, false).unwrap()
}

#[test]
fn a_group_of_sends_follows_the_users_schedule_or_the_log_says_how_it_could() {
    on_ranks(4, |me| {
        for (name, algorithm, setting, routes, warnings) in [
            ("plain", "allreduce_ring", "", None, 0),
            ("bypassed", "alltoall_bruck", "", None, 1),
            ("followed", "alltoall_bruck", "1", Some("alltoall_bruck"), 0),
        ] {
            let log = format!("{name}{}.log", me.rank);
            let variables = [
                ("MSCCL_ALGO", algorithm),
                ("MSCCL_GROUPS_ARE_ALLTOALLS", setting),
                ("NCCL_DEBUG_FILE", &log),
            ];
            let rig = rig_with(&me, name, &variables);
            (0..2).for_each(|salt| exchange_by_sends(&rig, salt, |_| ()).unwrap());
            assert_eq!(rig.comm.last_routes().as_deref(), routes);
            let log = std::fs::read_to_string(log).unwrap();
            assert_eq!(log.matches("set MSCCL_GROUPS_ARE_ALLTOALLS=1").count(), warnings, "{log}");
        }
    });
}

#[test]
fn a_refused_group_of_sends_is_not_answered_by_the_next() {
    on_ranks(2, |me| {
        let rig = rig_with(&me, "id", &[("MSCCL_GROUPS_ARE_ALLTOALLS", "1")]);
        if me.rank == 1 {
            let spoil = |all: &mut Vec<_>| all[0] = Operation::send(0, 1, DataType::U8, 0);
            assert_says(exchange_by_sends(&rig, 0, spoil), &["no buffer for rank 0"]);
        }
        assert_says(exchange_by_sends(&rig, 1, |_| ()), &["rank 1 refused"]);
        me.meet("failed");
    });
}
