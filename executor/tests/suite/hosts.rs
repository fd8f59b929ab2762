//! Ranks that pose as several hosts, and so talk over UCX. These tests are ignored unless asked for.

use super::*;
use msccl_algorithms::{Builtin, LoadOptions};
use msccl_compiler::{Collective, CollectiveKind, Placement, Rank, Shape};
use msccl_executor::internal::Mechanism;
use msccl_executor::{DataType, ErrorKind, Operation, UniqueId};
use msccl_harness::{Counts, ShareTrial};
use msccl_wiring::{Connection, Crossing, Path};
use std::cell::Cell;
use std::collections::BTreeSet;

thread_local! {
    /// Whether the test on this thread puts half its ranks on a second host.
    pub(super) static POSING: Cell<bool> = const { Cell::new(false) };
}

/// A rank for each letter, on the host of that name.
pub(super) fn join(
    target: Target,
    hosts: &str,
    options: &Options,
) -> msccl_executor::Result<Vec<Communicator>> {
    join_on(&target.devices(hosts.len()), hosts, options)
}

pub(super) fn join_on(
    devices: &[Device],
    hosts: &str,
    options: &Options,
) -> msccl_executor::Result<Vec<Communicator>> {
    let id = UniqueId::new()?;
    std::thread::scope(|scope| {
        let start = |((rank, host), device): ((_, char), _)| {
            let options = changed(options.clone(), |it| it.host = Some(host.into()));
            scope.spawn(move || Communicator::join(&id, rank, hosts.len(), device, &options))
        };
        let threads: Vec<_> = hosts.char_indices().zip(devices).map(start).collect();
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    })
}

fn rigs_on(target: Target, hosts: &str, bytes: usize) -> Vec<Rig> {
    rigs(join(target, hosts, &target.options(None)).unwrap(), bytes, false).unwrap()
}

fn call_of(collective: Collective, ranks: usize, count: usize) -> Trial {
    Trial::new(Shape { collective, ranks, segment_chunks: 1 }, count)
}

on_targets!(hosts_may_be_uneven_and_interleaved: hosts);
fn hosts_may_be_uneven_and_interleaved(target: Target) {
    let (calls, bytes) = if target.is_emulated() { (10, 1 << 14) } else { (40, 4 << 20) };
    let mut random = fastrand::Rng::with_seed(2);
    for hosts in ["abab", "abbb", "abcab"] {
        let trial = |_| calls::random_trial(&mut random, hosts.len(), bytes);
        assert_right(&rigs_on(target, hosts, bytes), &(0..calls).map(trial).collect::<Vec<_>>());
    }
}

/// Runs a hierarchical all-reduce on two hosts of two ranks. Gives how each rank reached its
/// neighbour, having checked that it sent LL or Simple messages to the other host, as the call's protocol has it.
fn reach_within_hosts(target: Target, way: Option<Way>, count: usize) -> Vec<Connection> {
    let options = LoadOptions { ranks: Some(4), nodes: Some(2), ..LoadOptions::default() };
    let schedule = msccl_algorithms::load("allreduce_hierarchical", &options).unwrap().schedule;
    let trial = Trial::of(&Algorithm::of(schedule.into()), count);
    let rigs =
        rigs(join(target, "aabb", &target.options(way)).unwrap(), trial.bytes(), false).unwrap();
    // The third call uses the first one's half of the arena again.
    assert_right(&rigs, &[trial.clone(), trial.clone(), trial]);
    let within = |rig: &Rig| {
        let (rank, choice) = (rig.comm.rank(), rig.comm.last_choice().unwrap());
        let is_ll = choice.protocol == Protocol::Ll && target != Target::Cpu;
        let across = if is_ll { Protocol::Ll } else { Protocol::Simple };
        let (near, far): (Vec<_>, Vec<_>) =
            choice.connections.into_iter().partition(|it| it.0.index() / 2 == rank / 2);
        assert_eq!(far, [(Rank::new(rank ^ 2), Connection::Messages(across))]);
        near.into_iter().map(|it| it.1)
    };
    rigs.iter().flat_map(within).collect()
}

on_targets!(a_small_hierarchical_sum_uses_ll_within_each_host: hosts);
fn a_small_hierarchical_sum_uses_ll_within_each_host(target: Target) {
    // The CPU back end has no protocol but Simple.
    let protocol = if target == Target::Cpu { Protocol::Simple } else { Protocol::Ll };
    assert_eq!(reach_within_hosts(target, None, 250), [Connection::Messages(protocol); 4]);
}

on_targets!(every_form_and_protocol_holds_within_each_host: hosts);
fn every_form_and_protocol_holds_within_each_host(target: Target) {
    for (form, protocol) in target.ways() {
        let count = if target.is_emulated() { 5003 } else { 3_000_001 };
        let found = reach_within_hosts(target, Some((form, protocol)), count);
        let expected =
            if form == Form::Direct { Connection::Direct } else { Connection::Messages(protocol) };
        assert_eq!(
            found.iter().filter(|&&it| it == expected).count(),
            4,
            "{form} {protocol}: {found:?}"
        );
    }
}

on_targets!(a_sender_runs_four_tiles_ahead_across_the_network: hosts);
fn a_sender_runs_four_tiles_ahead_across_the_network(target: Target) {
    for puts in [false, true] {
        let mut options = target.options_under(
            |name| (name == "NCCL_DEBUG").then(|| "INFO".into()),
            Some((Form::Staged, Protocol::Simple)),
        );
        (options.max_blocks, options.puts_to_host_memory) = (Some(2), puts);
        // Each of two slices has ten tiles, so all four sets of slots are used again.
        let trial = call_of(Collective::AllGather, 2, 2_500_001);
        let rigs = rigs(join(target, "ab", &options).unwrap(), trial.bytes(), false).unwrap();
        assert_right(&rigs, &[trial.clone(), trial.clone(), trial]);
        assert!(rigs[0].comm.take_mechanisms().contains(&Mechanism::SeveralTiles));
    }
}

on_targets!(grown_pieces_go_round_the_short_rings_of_tcp: hosts);
fn grown_pieces_go_round_the_short_rings_of_tcp(target: Target) {
    const LONGEST: usize = 2_500_001;
    let options = changed(target.options(None), |it| it.cuts_as_for_rdma = false);
    let rigs = rigs(join(target, "ab", &options).unwrap(), 16 * LONGEST, false).unwrap();
    let priced = msccl_cost::paths_on(rigs[0].comm.selector().topology(), 2);
    let is_tcp = |path| path == Path::Network(Crossing::Tcp);
    assert_eq!([is_tcp(rigs[0].comm.path_to(1)), priced.any(is_tcp)], [target != Target::Cpu; 2]);
    for (salt, bytes) in (0..).zip([30_001, 300_001, LONGEST]) {
        let shares = ShareTrial::new(Counts::of(2, |_, _| bytes / 4));
        let both =
            |rig: &Rig| Ok([rig.exchange_checked(bytes, salt)?, shares.run_checked(rig, salt)?]);
        for findings in on_each(&rigs, both).unwrap().into_iter().flatten() {
            assert!(findings.first.is_none() && findings.checked > 0, "{bytes}: {findings:?}");
        }
    }
}

on_targets!(ll_crosses_in_many_tiles_and_past_the_wrap_of_its_flags: hosts);
fn ll_crosses_in_many_tiles_and_past_the_wrap_of_its_flags(target: Target) {
    let mut options = target.options_under(
        |name| (name == "NCCL_DEBUG").then(|| "INFO".into()),
        Some((Form::Staged, Protocol::Ll)),
    );
    (options.first_round, options.puts_to_host_memory) = ((1 << 31) - 4, true);
    let trials = [1, 5003, 1_000_001, 3, 5003].map(|it| call_of(Collective::AllGather, 2, it));
    let rigs = rigs(join(target, "ab", &options).unwrap(), trials[2].bytes(), false).unwrap();
    let put_bytes = || rigs[0].comm.network_traffic().unwrap().put_bytes;
    let at_start = put_bytes();
    assert_right(&rigs, &trials);
    let (ran, is_gpu) = (rigs[0].comm.take_mechanisms(), target != Target::Cpu);
    assert_eq!(ran.contains(&Mechanism::NetworkLl), is_gpu, "{ran:?}");
    // Lines stay in host memory, where the proxy can read them.
    assert!(
        !is_gpu || (ran.contains(&Mechanism::SeveralTiles) && put_bytes() == at_start),
        "{ran:?}"
    );
}

on_targets!(what_a_rank_sent_outlives_it: hosts);
fn what_a_rank_sent_outlives_it(target: Target) {
    let mut rigs = rigs_on(target, "ab", 0);
    let data: Vec<_> = (0..300_000).map(|at| (at % 251) as u8).collect();
    let buffers = [0, 1].map(|rank| rigs[rank].comm.device().allocate(data.len()).unwrap());
    buffers[0].write(0, &data).unwrap();
    for operation in [
        Operation::send(buffers[0].address(), data.len(), DataType::U8, 1),
        Operation::receive(buffers[1].address(), data.len(), DataType::U8, 0),
    ] {
        let rig = rigs.remove(0);
        // SAFETY: the buffers outlive the wait.
        unsafe { rig.comm.enqueue(&operation, rig.stream.stream()) }
            .and_then(|()| rig.wait())
            .unwrap();
    }
    let mut received = vec![0; data.len()];
    buffers[1].read(0, &mut received).unwrap();
    assert!(received == data);
}

on_targets!(a_rank_that_has_left_is_named_to_all: hosts);
fn a_rank_that_has_left_is_named_to_all(target: Target) {
    let options = changed(target.options(None), |it| it.timeout = Duration::from_secs(3600));
    let mut rigs = rigs(join(target, "aabb", &options).unwrap(), 4096, false).unwrap();
    let trial = call_of(Collective::AllGather, 4, 9);
    assert_right(&rigs, std::slice::from_ref(&trial));
    let _ = rigs.pop();
    for error in on_each(&rigs, |rig| Ok(rig.run_checked(&trial, 1).unwrap_err())).unwrap() {
        assert_eq!(error.kind(), ErrorKind::Remote);
        assert!(error.to_string().starts_with("rank 3 on b has left"), "{error}");
    }
}

on_targets!(ranks_in_different_calls_both_fail: hosts);
fn ranks_in_different_calls_both_fail(target: Target) {
    let rigs = rigs_on(target, "ab", 1 << 16);
    let call = |rig: &Rig| {
        let trial = call_of(Collective::AllGather, 2, [64, 4000][rig.comm.rank()]);
        Ok(rig.run_checked(&trial, 1).unwrap_err())
    };
    for error in on_each(&rigs, call).unwrap() {
        assert!(error.to_string().contains("in a different call"), "{error}");
    }
}

/// Posed hosts of equally many CPU ranks, and a built-in for them.
fn cluster(hosts: usize, host_ranks: usize) -> (Vec<Rig>, impl Fn(&str) -> Algorithm) {
    let names: String =
        (0..hosts * host_ranks).map(|rank| char::from(b'A' + (rank / host_ranks) as u8)).collect();
    let options =
        LoadOptions { ranks: Some(names.len()), nodes: Some(hosts), ..LoadOptions::default() };
    let builtin = move |name: &str| {
        Algorithm::of(msccl_algorithms::load(name, &options).unwrap().schedule.into())
    };
    // No heartbeat is then due while messages are counted.
    let options = changed(Target::Cpu.options(Some((Form::Staged, Protocol::Simple))), |it| {
        it.timeout = Duration::from_secs(3600)
    });
    (rigs(join(Target::Cpu, &names, &options).unwrap(), 1 << 16, false).unwrap(), builtin)
}

/// The pairs of ranks on different hosts between which the schedule sends. These schedules need one message for each.
fn network_messages(algorithm: &Algorithm, host_ranks: usize) -> BTreeSet<(usize, usize)> {
    let variant =
        msccl_compiler::optimize(&algorithm.schedule.proofs()[0], Form::Staged, &Placement::ALL)
            .unwrap();
    let wired = msccl_wiring::wire(
        &variant.into(),
        Protocol::Simple,
        &msccl_wiring::Paths::one_host(algorithm.ranks()),
    );
    let pairs = wired.messages.iter().map(|it| (it.from.at.rank.index(), it.to.at.rank.index()));
    pairs.filter(|it| it.0 / host_ranks != it.1 / host_ranks).collect()
}

#[test]
#[ignore = "needs UCX"]
fn messages_and_connections_follow_the_schedule() {
    const CALLS: u64 = 4;
    for (name, is_uneven) in
        [("alltoall_three_step", false), ("alltoall_three_step", true), ("allreduce_tree", false)]
    {
        let (rigs, builtin) = cluster(8, 4);
        let (algorithm, counts) = (builtin(name), Counts::of(32, |from, to| (from + to) % 3));
        let (even, uneven) = (
            Trial::of(&algorithm, 2),
            ShareTrial { algorithm: Some(algorithm.clone()), ..ShareTrial::new(counts) },
        );
        let messages_after = |calls: u64| -> u64 {
            let call = |rig: &Rig, salt| {
                if is_uneven { uneven.run_checked(rig, salt) } else { rig.run_checked(&even, salt) }
            };
            let findings = on_each(&rigs, |rig| {
                (0..calls).map(|salt| call(rig, salt)).collect::<Result<Vec<_>, _>>()
            });
            assert!(
                findings.unwrap().iter().flatten().all(|it| it.first.is_none() && it.checked > 0)
            );
            rigs.iter().map(|it| it.comm.network_traffic().unwrap().messages).sum()
        };
        let (first, needed) = (messages_after(1), network_messages(&algorithm, 4));
        let (each_call, least) =
            ((messages_after(CALLS) - first).div_ceil(CALLS), needed.len() as u64);
        println!("{name}: {each_call} messages in a call, of which the schedule has {least}");
        assert!(name != "alltoall_three_step" || least == 56);
        assert!((least..=3 * least).contains(&each_call), "{name}: {each_call} for {least}");
        for (rank, rig) in rigs.iter().enumerate() {
            let mut others = rig.comm.network_traffic().unwrap().connections;
            others
                .retain(|&peer| !needed.contains(&(rank, peer)) && !needed.contains(&(peer, rank)));
            assert!(others.len() <= 3, "{name}: rank {rank} is also connected to {others:?}");
        }
    }
}

#[test]
#[ignore = "needs UCX"]
fn thirty_two_hosts_of_eight_ranks_run_on_one_machine() {
    let (rigs, builtin) = cluster(32, 8);
    assert_right(
        &rigs,
        &["alltoall_three_step", "allreduce_tree"].map(|name| Trial::of(&builtin(name), 2)),
    );
}

#[test]
#[ignore = "needs UCX"]
fn a_large_sum_goes_by_host() {
    let rigs = rigs_on(Target::Cpu, "aaaabbbb", 8 << 20);
    assert_right(&rigs, &[call_of(Collective::AllReduce, 8, 2 << 20)]);
    assert_eq!(rigs[0].comm.last_choice().unwrap().algorithm, "allreduce_rails");
}

#[test]
#[ignore = "needs UCX"]
fn every_builtin_is_right_with_zero_copy() {
    let options = LoadOptions { ranks: Some(4), nodes: Some(2), ..LoadOptions::default() };
    let trial = |builtin: &Builtin| {
        let schedule = msccl_algorithms::load(builtin.name, &options).unwrap().schedule;
        let algorithm = Algorithm::of(schedule.into());
        let chunk = msccl_executor::LEAST_ZERO_COPY_BYTES as usize / 4 + 33;
        Trial::of(&algorithm, chunk * algorithm.shape().segment_chunks as usize - 1)
    };
    let trials: Vec<_> = Builtin::all().iter().map(trial).collect();
    let bytes = trials.iter().map(Trial::bytes).max().unwrap();
    POSING.set(true);
    for way in Target::Cpu.ways() {
        assert_right(&Target::Cpu.rigs(4, bytes, Some(way)), &trials);
    }
}

/// Three tiles, so that slots are used again.
#[test]
#[ignore = "needs UCX"]
fn ranks_that_lend_work_with_ranks_that_do_not() {
    let options = Target::Cpu.options(Some((Form::Staged, Protocol::Simple)));
    let rigs = rigs(join(Target::Cpu, "abb", &options).unwrap(), 16 << 20, false).unwrap();
    let algorithm = builtin("allreduce_ring", 3);
    for in_place in 0..3 {
        let run = |rig: &Rig| {
            let lends = rig.comm.rank() != in_place;
            let placement = if lends { Placement::OutOfPlace } else { Placement::InPlace };
            rig.run_checked(
                &Trial { placement, ..Trial::of(&algorithm, 4_000_001) },
                in_place as u64,
            )
        };
        for findings in on_each(&rigs, run).unwrap() {
            assert_eq!((findings.first, findings.checked), (None, 4_000_001));
        }
    }
}

#[test]
#[ignore = "needs UCX and a GPU"]
fn a_graph_replays_on_a_device() {
    let _alone = gpu::alone();
    POSING.set(true);
    gpu::a_graph_replays_on_new_data(Target::Gpu);
}

/// Selection sets stages only where each rank has a GPU of its own, which no other test between hosts poses.
#[test]
#[ignore = "needs UCX"]
fn the_stages_that_selection_sets_are_right_directly_and_by_the_fallback() {
    use CollectiveKind::*;
    for (unreachable, expected) in [(None, Mechanism::Direct), (Some(3), Mechanism::Fallback)] {
        let gpu = |rank: usize| {
            let mut gpu = emulated::Emulated::new(32, 8, 16, Ocp);
            (gpu.info.identity, gpu.is_reachable) =
                (format!("GPU {rank}"), unreachable != Some(rank));
            Device::over(std::sync::Arc::new(gpu))
        };
        let (options, log) = uneven::telling(Target::Lanes32);
        let comms = join_on(&[0, 1, 2, 3].map(gpu), "aabb", &options).unwrap();
        let rigs = rigs(comms, 1 << 18, false).unwrap();
        for kind in [AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast, Reduce] {
            let mut trials = Vec::new();
            for placement in Placement::ALL {
                let selection =
                    rigs[0].comm.selector().select_all(kind, Rank(1), placement).unwrap();
                for (index, candidate) in selection.candidates().iter().enumerate() {
                    if candidate.stages().is_some() {
                        let algorithm = Algorithm::pinned(&selection, index).unwrap();
                        trials.push(Trial { placement, ..Trial::of(&algorithm, 5003) });
                    }
                }
            }
            assert!(!trials.is_empty(), "{kind}");
            assert_right(&rigs, &trials);
        }
        assert!(rigs[0].comm.take_mechanisms().contains(&expected));
        assert!(std::fs::read_to_string(&log).unwrap().contains(" stages, Simple"));
    }
}
