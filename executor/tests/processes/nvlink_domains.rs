//! Processes that pose as hosts of NVLink domains, over the stand-in driver as a machine with NVSwitches.

use crate::gpus::join_with;
use crate::*;
use msccl_compiler::{Form, Protocol};
use msccl_executor::internal::{Lifecycle, Mechanism};
use msccl_executor::{Algorithm, Dispatcher};
use msccl_harness::{Counts, ExpertTrial, Rig, ShareTrial, Trial};
use msccl_wiring::{Crossing, Path};

const COUNT: usize = 5003;
const NVLINK: Path = Path::ACROSS_NVLINK_DOMAIN;
const NETWORK: Path = Path::Network(Crossing::Staged);
const WARNING: &str = "the network carries data between hosts that share an NVLink domain";

fn set(name: &str, value: Option<&str>) {
    // SAFETY: a rank poses only while it has no communicator, and so no thread that reads variables.
    unsafe { value.map_or_else(|| std::env::remove_var(name), |it| std::env::set_var(name, it)) }
}

/// Comes before the rank's first communicator. `domain` is a cluster and a clique.
fn pose(host: usize, domain: &str) {
    set("STAND_IN_HOST", Some(&host.to_string()));
    set("STAND_IN_NVLINK_DOMAIN", Some(domain));
    set("STAND_IN_IMEX_CHANNEL", Some("0"));
}

/// With a timeout that outlasts the test, only word from a peer can end a wait.
fn posed_options(me: &Rank, name: &str, variables: &[(&str, &str)]) -> Options {
    let host = format!("tray{}", std::env::var("STAND_IN_HOST").unwrap());
    let log = format!("{name}{}.log", me.rank);
    let own = [("NCCL_HOSTID", &*host), ("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_FILE", &log)];
    let mut options = options(&[variables, &own].concat());
    options.timeout = 2 * TIMEOUT;
    options
}

fn join(me: &Rank, name: &str, variables: &[(&str, &str)]) -> Communicator {
    join_with(me, name, posed_options(me, name, variables))
}

fn log(me: &Rank, name: &str) -> String {
    std::fs::read_to_string(format!("{name}{}.log", me.rank)).unwrap()
}

fn gpu_sum(comm: &Communicator) -> Result<()> {
    sum(comm, &comm.device().allocate(4 * COUNT)?, COUNT)
}

fn all_reduce(ranks: usize) -> Trial {
    Trial::of(&Algorithm::load("allreduce_allpairs", Some(ranks)).unwrap(), COUNT)
}

/// Makes a checked call of each kind, and gives the mechanisms that they ran by.
fn make_every_call(rig: &Rig, salt: u64) -> Vec<Mechanism> {
    let ranks = rig.comm.ranks();
    let experts = ExpertTrial::new((0..ranks).map(|it| 3 * it).collect(), 64, 2, 2 * ranks);
    let shares = ShareTrial::new(Counts::of(ranks, |from, to| [0, 3, 20_001][(from + 2 * to) % 3]));
    let dispatcher = Dispatcher::new(&rig.comm, &experts.config()).unwrap();
    for findings in [
        rig.run_checked(&all_reduce(ranks), salt),
        rig.exchange_checked(100, salt),
        rig.exchange_checked(40_000, salt),
        shares.run_checked(rig, salt),
        experts.run_checked(rig, &dispatcher, salt),
    ] {
        let findings = findings.unwrap();
        assert_eq!(findings.first, None);
    }
    rig.comm.share(()).unwrap();
    rig.comm.take_mechanisms()
}

#[test]
#[ignore = "needs the stand-in CUDA driver and UCX"]
fn every_call_crosses_by_nvlink_before_and_after_a_suspension() {
    on_ranks(4, |me| {
        // The hosts take turns, so that a rank's numbers on its host and in its domain differ.
        pose(me.rank % 2, "1.1");
        let rig = Rig::new(join(&me, "id", &[]), 1 << 20, false).unwrap();
        let comm = &rig.comm;
        assert_eq!([comm.path_to(me.rank ^ 1), comm.path_to(me.rank ^ 2)], [NVLINK, Path::IDEAL]);
        assert!(log(&me, "id").contains("in one NVLink domain; schedules get nodes = 1, gpus = 4"));
        let trial = all_reduce(4);
        let replay = rig.capture(&trial, 1).unwrap();
        let messages = comm.network_traffic().unwrap().messages;
        for salt in 0..2 {
            let ran = make_every_call(&rig, salt);
            assert!(ran.contains(&Mechanism::Ll128Send), "{ran:?}");
            assert!(ran.contains(&Mechanism::EagerDispatch), "{ran:?}");
            assert!(!ran.contains(&Mechanism::Network) && !ran.contains(&Mechanism::HostMemory));
            comm.suspend().and_then(|()| comm.resume()).unwrap();
            assert_eq!(rig.run_checked_by(&trial, salt, &replay).unwrap().first, None);
        }
        // On a slow machine, one heartbeat may have gone to each of the three others.
        assert!(comm.network_traffic().unwrap().messages <= messages + 3);
        me.meet("end");
    });
}

#[test]
#[ignore = "needs the stand-in CUDA driver and UCX"]
fn every_form_and_protocol_is_right_in_one_domain_and_between_two() {
    on_ranks(4, |me| {
        // Rank 3 is in another clique of the same cluster.
        let host = [0, 0, 1, 2][me.rank];
        pose(host, if host == 2 { "1.2" } else { "1.1" });
        for (form, protocol) in [
            (Form::Staged, Protocol::Ll),
            (Form::Staged, Protocol::Ll128),
            (Form::Direct, Protocol::Simple),
        ] {
            let mut options = posed_options(&me, protocol.name(), &[]);
            (options.settings.form, options.settings.protocol) = (Some(form), Some(protocol));
            let both = join_with(&me, protocol.name(), options);
            let one = both.split((me.rank < 3).then_some(0), 0).unwrap();
            if me.rank == 0 {
                assert_eq!([1, 2, 3].map(|it| both.path_to(it)), [Path::IDEAL, NVLINK, NETWORK]);
            }
            for comm in one.into_iter().chain([both]) {
                let (ranks, rig) = (comm.ranks(), Rig::new(comm, 1 << 20, true).unwrap());
                // Shared memory is mapped from the third call on.
                for salt in 0..3 {
                    assert_eq!(rig.run_checked(&all_reduce(ranks), salt).unwrap().first, None);
                }
                let ran = make_every_call(&rig, 3);
                assert_eq!(ran.contains(&Mechanism::Network), ranks == 4, "{ran:?}");
                assert_eq!(ran.contains(&Mechanism::Direct), form == Form::Direct, "{ran:?}");
            }
        }
    });
}

#[test]
#[ignore = "needs the stand-in CUDA driver and UCX"]
fn the_network_serves_where_imex_fails_or_a_variable_asks_for_it() {
    on_ranks(2, |me| {
        pose(me.rank, "1.1");
        for (name, channel, variables, cause) in [
            ("no-channel", None, &[][..], "rank 1 on tray1 cannot export its memory: cuMemCreate"),
            ("other-channel", Some("1"), &[], "rank 0 on tray0 cannot import from rank 1 on tray1"),
            ("disabled", Some("0"), &[("NCCL_MNNVL_ENABLE", "0")], ""),
            ("no-peers", Some("0"), &[("NCCL_P2P_DISABLE", "1")], ""),
        ] {
            // Rank 1 alone differs, and rank 0 must follow.
            set("STAND_IN_IMEX_CHANNEL", if me.rank == 1 { channel } else { Some("0") });
            let comm = join(&me, name, if me.rank == 1 { variables } else { &[] });
            gpu_sum(&comm).unwrap();
            assert_eq!(comm.path_to(1 - me.rank), NETWORK);
            assert!(comm.take_mechanisms().contains(&Mechanism::Network));
            let log = log(&me, name);
            let warning = log.lines().find(|it| it.contains(WARNING) && it.contains("IMEX"));
            assert_eq!(warning.is_some_and(|it| it.contains(cause)), !cause.is_empty(), "{log}");
        }
    });
}

#[test]
#[ignore = "needs the stand-in CUDA driver and UCX"]
fn selection_prices_the_paths_that_the_job_has_found() {
    on_ranks(2, |me| {
        pose(me.rank, "1.1");
        for (name, machine, enable, path) in [
            ("detected", "", "", NVLINK),
            ("undescribed", "dgx-b200", "", NVLINK),
            ("described", "nvl72", "", NVLINK),
            ("disabled", "nvl72", "0", NETWORK),
        ] {
            let comm =
                join(&me, name, &[("MSCCL_TOPOLOGY", machine), ("NCCL_MNNVL_ENABLE", enable)]);
            let priced = msccl_cost::paths_on(comm.selector().topology(), 2);
            let [one, other] = [0, 1].map(msccl_compiler::Rank);
            assert_eq!(
                [comm.path_to(1 - me.rank), priced.between(one, other)],
                [path; 2],
                "{name}"
            );
        }
    });
}

#[test]
#[ignore = "needs the stand-in CUDA driver and UCX"]
fn only_gpus_that_have_registered_with_one_cluster_share_a_domain() {
    on_ranks(5, |me| {
        // An HGX board has the cluster UUID zero.
        pose(me.rank, ["0.1", "0.1", "1.1", "2.1", "1.1"][me.rank]);
        set("STAND_IN_FABRIC_STARTING", (me.rank == 4).then_some("1"));
        let (comm, log) = (join(&me, "id", &[]), log(&me, "id"));
        assert!((0..5).all(|peer| peer == me.rank || comm.path_to(peer) == NETWORK));
        assert!(!log.contains(WARNING), "{log}");
        assert_eq!(log.contains("WARN found no NVLink domain"), me.rank == 4, "{log}");
    });
}

/// Rank 3 is no neighbour of rank 0 in the tree of connections, and no data ever crosses the network.
#[test]
#[ignore = "needs the stand-in CUDA driver and UCX"]
fn a_peer_that_leaves_fails_or_is_killed_is_named() {
    on_ranks(4, |me| {
        pose(me.rank, "1.1");
        for (fate, words) in [
            ("leaves", "lost rank 3 on tray3, which has left"),
            ("fails", "rank 3"),
            ("is-killed", "lost rank 3 on tray3"),
        ] {
            let comm = join(&me, fate, &[]);
            let buffer = comm.device().allocate(4 * COUNT).unwrap();
            sum(&comm, &buffer, COUNT).unwrap();
            assert_eq!(comm.path_to(me.rank ^ 1), NVLINK);
            me.meet(&format!("{fate}-used"));
            let transfer = |call: Operation| {
                // SAFETY: the buffer is longer than any message, and outlives the wait.
                unsafe { comm.enqueue(&call, Stream::DEFAULT) }.and_then(|()| comm.synchronize())
            };
            let at = buffer.address();
            match (fate, me.rank) {
                ("is-killed", 3) => me.die(),
                ("leaves", 3) => drop(comm),
                // Only rank 3 can see that the message is not of the size that it expects.
                ("fails", 3) => {
                    assert!(transfer(Operation::receive(at, 8, DataType::U8, 2)).is_err())
                }
                ("fails", _) => {
                    (me.rank == 2).then(|| transfer(Operation::send(at, 16, DataType::U8, 3)));
                    assert_says(transfer(Operation::receive(at, 8, DataType::U8, 3)), &[words]);
                }
                _ => assert_says(sum(&comm, &buffer, COUNT), &[words]),
            }
            me.meet_among(&format!("{fate}-told"), 3);
        }
    });
}
