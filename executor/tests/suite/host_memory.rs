//! However many warps wait for a word in host memory, only a few of them may poll it.

use super::*;
use crate::ordering::Machine;
use msccl_executor::Crossing;
use msccl_harness::{Counts, ExpertTrial, ShareTrial};

const RANKS: usize = 4;

fn options(var: impl Fn(&str) -> Option<String>, way: Option<Way>) -> Options {
    changed(Target::Lanes32.options_under(var, way), |it| it.usual_blocks = Some(8))
}

/// Makes each kind of call. None laps its rings.
fn assert_few_warps_poll(machine: &Machine, comms: Vec<Communicator>) {
    let rigs = rigs(comms, 4 << 20, false).unwrap();
    let mut crowded = Vec::new();
    let mut count = |call: &str, most: usize, make: &dyn Fn()| {
        machine.take_crowd();
        make();
        let crowd = machine.take_crowd();
        assert!(crowd.warps > 0, "{call} did not use host memory");
        crowded.extend(
            (crowd.warps > most)
                .then(|| format!("{call}: {} warps at {}", crowd.warps, crowd.place)),
        );
    };
    let on_all = |call: &(dyn Fn(&Rig) -> msccl_executor::Result<Findings> + Sync)| {
        assert!(on_each(&rigs, call).unwrap().iter().all(|it| it.first.is_none()));
    };
    for elements in [1000, 20_000] {
        let shares = ShareTrial::new(Counts::of(RANKS, |_, _| elements));
        let on_host = ShareTrial { on_device: false, ..shares.clone() };
        let algorithm = Some(builtin("alltoall_bruck", RANKS));
        let relayed = ShareTrial { algorithm, ..shares.clone() };
        count("counts on the device", 1, &|| on_all(&|rig| shares.run_checked(rig, 0)));
        count("counts on the host", 1, &|| on_all(&|rig| on_host.run_checked(rig, 0)));
        count("relayed shares", 1, &|| on_all(&|rig| relayed.run_checked(rig, 0)));
        // The counts of a pair's started sends and receives are in one sector.
        count("sends", 2, &|| on_all(&|rig| rig.exchange_checked(4 * elements, 0)));
    }
    for (call, tokens) in [("eager experts", 8), ("packed experts", experts::FEWEST_PACKED_TOKENS)]
    {
        let experts = ExpertTrial::new(vec![tokens; RANKS], 2048, 2, 8);
        let experts = ExpertTrial { crossing: Crossing::OncePerRank, ..experts };
        count(call, 1, &|| _ = experts::assert_experts(&rigs, &experts, None));
    }
    // A sector has four progress words, and each is one block's.
    let sum = Trial::of(&builtin("allreduce_allpairs", RANKS), 1 << 18);
    count("an all-reduce", 4, &|| assert_right(&rigs, std::slice::from_ref(&sum)));
    assert_eq!(crowded, Vec::<String>::new());
}

#[test]
fn few_warps_poll_a_word_without_peer_access() {
    let machine = Machine::new(32, 0);
    let options = options(|it| (it == "NCCL_P2P_DISABLE").then(|| "1".into()), None);
    assert_few_warps_poll(&machine, Communicator::local(&machine.gpus(RANKS), &options).unwrap());
    machine.assert_ordered();
}

/// So long a flow has 32 long slots in its ring, and here four times as many warps that could wait for them.
#[test]
fn few_warps_poll_a_ring_that_laps() {
    const BYTES: usize = 16 << 20;
    let machine = Machine::new(32, 0);
    let options = options(|it| (it == "NCCL_P2P_DISABLE").then(|| "1".into()), None);
    let comms = Communicator::local(&machine.gpus(2), &options).unwrap();
    let shares = ShareTrial::new(Counts::of(2, |from, to| usize::from(from < to) * BYTES / 4));
    let rigs = rigs(comms, 2 * BYTES, false).unwrap();
    let crowd = |call: &(dyn Fn(&Rig) -> msccl_executor::Result<Findings> + Sync)| {
        machine.take_crowd();
        assert!(on_each(&rigs, call).unwrap().iter().all(|it| it.first.is_none()));
        machine.take_crowd().warps
    };
    // A share's first lap has warps of its own, and a sector has the counts of both started sends and receives.
    let crowds = [
        crowd(&|rig| shares.run_checked(rig, 0)),
        crowd(&|rig| rig.exchange_checked(BYTES / 2, 0)),
    ];
    assert!(crowds.iter().all(|it| (1..=2).contains(it)), "{crowds:?}");
}

mod hosts {
    use super::*;

    /// In the direct form, the blocks also wait for the proxies' vote.
    #[test]
    #[ignore = "needs UCX"]
    fn few_warps_poll_a_word_of_the_proxy() {
        let machine = Machine::new(32, 0);
        let options = options(|_| None, Some((Form::Direct, Protocol::Simple)));
        let comms = crate::hosts::join_on(&machine.gpus(RANKS), "aabb", &options).unwrap();
        assert_few_warps_poll(&machine, comms);
    }
}
